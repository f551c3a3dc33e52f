"""Makes the sampler of the training split from the DataModule's arguments and its selection."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.errors import ConfigError, counted, suggest
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import NO_LABEL, Index
from lightning_lazydata.index.lazy_columns import MOST_IN_MEMORY, blocks, lazy_map
from lightning_lazydata.sampling.parse import PK, WHERE, Custom, Repeated, SamplerChoice, SamplerOptions
from lightning_lazydata.sampling.samplers import (
    LengthGroupedSampler,
    ListedSampler,
    PKSampler,
    RepeatedSampler,
    Sampler,
    SamplerLike,
    SubsetSampler,
)
from lightning_lazydata.sampling.selection import Selected, check_weights

#: A sampler, and the settings and arrays that it depends on besides the samples' keys.
_Made = tuple[SamplerLike, str, list[Array]]


@dataclass
class TrainingSamplers:
    """Makes a training loader's sampler, and makes it again when the selection or the ranks change."""

    index: Index
    #: The training split.
    rows: Array
    options: SamplerOptions
    choice: SamplerChoice
    batch_size: int
    _latest: dict[tuple[Any, ...], tuple[SamplerLike, str]] = field(default_factory=dict, repr=False)

    @property
    def is_function(self) -> bool:
        """Whether the order comes from the user's function, so that each epoch may have another length."""
        return isinstance(self.choice, Custom)

    def get(self, world: int, selected: Selected | None, seed: int, epoch: int) -> tuple[SamplerLike, str]:
        """The sampler, and its fingerprint: a hash of all that it depends on but the seed and the epoch.

        A function of the user's is called here, for this seed and epoch. Its fingerprint has the order that it gave.
        """
        key = world, selected and selected.digest, self.is_function and (seed, epoch)
        if key not in self._latest:
            self._latest = {key: self._make(world, selected or Selected(), seed, epoch)}
        return self._latest[key]

    def _make(self, world: int, selected: Selected, seed: int, epoch: int) -> tuple[SamplerLike, str]:
        index, step = self.index, self.batch_size * world
        positions, weights = selected.within(index, self.rows)
        rows = self.rows if positions is None else self.rows[positions]
        if isinstance(self.choice, Custom):
            sampler, settings, arrays = self._listed(self.choice, rows, seed, epoch)
        elif isinstance(self.choice, PK):
            sampler, settings, arrays = self._pk(self.choice, rows, world)
        else:
            sampler, settings, arrays = self._drawn(self.choice, rows, weights)
        hasher, lengths = xxhash.xxh3_64(settings.encode()), None
        if self.options.group_by_length:
            if "_length" not in index.columns:
                raise ConfigError(
                    "data.group_by_length needs texts, from lines or a table's text column. Leave it out."
                )
            lengths = lazy_map(rows, index.columns["_length"].__getitem__)
            sampler = LengthGroupedSampler(sampler, lengths, step, bool(self.options.shuffle))
            hasher.update(f"in steps of {step}".encode())
        for block in blocks(len(rows)):
            hasher.update(as_bytes(index.hashes[rows[block]]).data)
            if lengths is not None:
                hasher.update(as_bytes(lengths[block]).data)
        for array in arrays:
            hasher.update(as_bytes(array).data)
        return sampler if positions is None else SubsetSampler(sampler, positions), hasher.hexdigest()

    def _drawn(self, choice: Repeated | None, rows: Array, weights: Array | None) -> _Made:
        options, strata = self.options, None
        if options.balance:
            self._check_fits("data.balance", rows, "Weigh the loss with dm.class_weights instead.")
            weights, strata = _balanced(self.index, rows, options.balance, weights)
        size, times = options.samples_per_epoch or len(rows), choice.times if choice else 1
        sampler = Sampler(len(rows), -(-size // times), options.shuffle, weights, strata)
        settings, arrays = f"{size} {options.shuffle}", [] if weights is None else [weights]
        if times == 1:
            return sampler, settings, arrays
        return RepeatedSampler(sampler, size, times), f"{settings} repeated {times}", arrays

    def _pk(self, choice: PK, rows: Array, world: int) -> _Made:
        self._check_fits(f"{WHERE}=pk", rows, "Train on fewer.")
        if self.index.class_ids is None or (labels := self.index.class_ids[rows]).min() == NO_LABEL:
            raise ConfigError(f"{WHERE}=pk needs one class for each sample. Give the source labels, or leave it out.")
        per_class, step, asked = choice.per_class, self.batch_size * world, self.options.samples_per_epoch
        if self.batch_size % per_class:
            raise ConfigError(
                f"data.batch_size={self.batch_size} is no multiple of {WHERE}.per_class={per_class}. Make it one."
            )
        if asked and asked % step and not self.options.drop_last:
            raise ConfigError(
                f"{WHERE}=pk makes only full steps, of {step} samples, so it cannot draw data.samples_per_epoch="
                f"{asked}. Give a multiple of {step}, or set data.drop_last."
            )
        found, classes = np.unique(labels, return_inverse=True)
        if len(found) < self.batch_size // per_class:
            raise ConfigError(
                f"{WHERE}=pk puts {self.batch_size // per_class} classes in a batch, but training has only "
                f"{len(found)}. Lower data.batch_size to {len(found) * per_class}, or raise {WHERE}.per_class."
            )
        size = max(1, (asked or len(rows)) // step) * step
        sampler = PKSampler(classes.astype(np.min_scalar_type(len(found))), size, per_class, self.batch_size, world)
        return sampler, f"{size} pk {per_class} in steps of {step}", [labels]

    def _listed(self, choice: Custom, rows: Array, seed: int, epoch: int) -> _Made:
        self._check_fits(f"A function as {WHERE}", rows, "Train on fewer.")
        columns = self.index.columns
        labels = np.asarray(columns["label"][rows]) if "label" in columns else np.full(len(rows), NO_LABEL)
        given = choice.function(labels, epoch, np.random.default_rng([seed, epoch]))
        order = np.asarray(list(given) if isinstance(given, Iterator) else given)
        fix = f"Return a flat list of one or more whole numbers from 0 to {len(rows) - 1}: positions in labels."
        if order.ndim != 1 or not len(order) or order.dtype.kind not in "iu":
            raise ConfigError(f"For epoch {epoch}, {WHERE} returned {order.dtype} of shape {order.shape}. {fix}")
        if len(outside := order[(order < 0) | (order >= len(rows))]):
            raise ConfigError(
                f"For epoch {epoch}, {WHERE} returned {outside[0]} for {counted(len(rows), 'sample')}. {fix}"
            )
        order = order.astype(np.int64)
        return ListedSampler(order), "listed", [order]

    def _check_fits(self, what: str, rows: Array, fix: str) -> None:
        if self.index.is_lazy and len(rows) > MOST_IN_MEMORY:
            raise ConfigError(
                f"{what} holds a number for each sample in memory, so it takes up to {MOST_IN_MEMORY:,} lines, not "
                f"{len(rows):,}. {fix}"
            )


def _balanced(index: Index, rows: Array, balance: str, given: Array | None) -> tuple[Array, Array | None]:
    """The weights and strata for `balance`. `select`'s `given` weights scale a field's, or divide a class's share."""
    if balance == "classes":
        if (ids := index.class_ids) is None:
            raise ConfigError(
                "data.balance=classes needs one class for each sample. Give a field of weights, or leave it out."
            )
        strata = (ids[rows] + 1).astype(np.min_scalar_type(int(np.max(ids)) + 1))
        totals = np.bincount(strata, given)
        return (1 if given is None else given) / np.where(totals > 0, totals, 1)[strata], strata
    numeric = [
        n for n, c in index.columns.items() if not n.startswith("_") and not isinstance(c, Ragged) and c.ndim == 1
    ]
    if balance not in numeric:
        raise ConfigError(
            f"data.balance={balance!r} is not a field of numbers. {suggest(balance, ['classes', *numeric])}"
        )
    weights = index.columns[balance][rows].astype(np.float64) * (1 if given is None else given)
    check_weights(weights, index, rows, "data.balance")
    return weights, None
