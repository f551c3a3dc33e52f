"""Chooses the sampler of the training split from the DataModule's arguments."""

from typing import Protocol

import numpy as np
import xxhash

from lightning_lazydata.core.index import Index, Ragged
from lightning_lazydata.core.lazy_columns import MOST_IN_MEMORY, blocks, lazy_map
from lightning_lazydata.core.sample import Array, as_bytes
from lightning_lazydata.errors import ConfigError, suggest
from lightning_lazydata.sampling.samplers import LengthGroupedSampler, Sampler


class SamplerOptions(Protocol):
    """The arguments of `LazyDataModule` that choose the sampler."""

    shuffle: bool | str
    balance: str | None
    samples_per_epoch: int | None
    group_by_length: bool


def training_sampler(index: Index, rows: Array, options: SamplerOptions, step: int = 1) -> tuple[Sampler, str]:
    """The sampler, and its fingerprint: a hash of all that it depends on but the seed. `step` is the global batch."""
    weights, strata = _weights(index, rows, options.balance) if options.balance else (None, None)
    drawn = len(rows), options.samples_per_epoch or len(rows), options.shuffle, weights, strata
    sampler = Sampler(*drawn)
    hasher = xxhash.xxh3_64(f"{sampler.size} {sampler.shuffle}".encode())
    if options.group_by_length:
        if "_length" not in index.columns:
            raise ConfigError("data.group_by_length needs texts, from lines or a table's text column. Leave it out.")
        sampler = LengthGroupedSampler(*drawn, lengths=lazy_map(rows, index.columns["_length"].__getitem__), step=step)
        hasher.update(f"in steps of {step}".encode())
    for block in blocks(len(rows)):
        hasher.update(as_bytes(index.hashes[rows[block]]).data)
        if isinstance(sampler, LengthGroupedSampler):
            hasher.update(as_bytes(sampler.lengths[block]).data)
    if weights is not None:
        hasher.update(as_bytes(weights).data)
    return sampler, hasher.hexdigest()


def _weights(index: Index, rows: Array, balance: str) -> tuple[Array, Array | None]:
    if index.is_lazy and len(rows) > MOST_IN_MEMORY:
        raise ConfigError(
            f"data.balance holds a weight for each sample in memory, so it takes up to {MOST_IN_MEMORY:,} lines, not "
            f"{len(rows):,}. Weigh the loss with dm.class_weights instead."
        )
    if balance == "classes":
        if (ids := index.class_ids) is None:
            raise ConfigError(
                "data.balance=classes needs one class for each sample. Give a field of weights, or leave it out."
            )
        strata = (ids[rows] + 1).astype(np.min_scalar_type(int(np.max(ids)) + 1))
        return 1 / np.bincount(strata)[strata], strata
    numeric = [
        n for n, c in index.columns.items() if not n.startswith("_") and not isinstance(c, Ragged) and c.ndim == 1
    ]
    if balance not in numeric:
        raise ConfigError(
            f"data.balance={balance!r} is not a field of numbers. {suggest(balance, ['classes', *numeric])}"
        )
    weights = index.columns[balance][rows].astype(np.float64)
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any() or not weights.any():
        row = int(bad.argmax())
        raise ConfigError(
            f"data.balance: {index.keys[rows[row]]} has the weight {weights[row]}. "
            "Weights must be 0 or more, and not all 0."
        )
    return weights, None
