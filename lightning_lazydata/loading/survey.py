"""What can be learnt of the data by looking at some of it: fields, weights, statistics, and trouble ahead."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from lightning_lazydata import system
from lightning_lazydata.cache.estimate import spread
from lightning_lazydata.cache.samples import Samples
from lightning_lazydata.computed import MOST_IN_MEMORY, blocks, mapped_through, places_of
from lightning_lazydata.errors import ConfigError, byte_size, log, suggest
from lightning_lazydata.index import Index, Ragged
from lightning_lazydata.loading.batches import Collator
from lightning_lazydata.loading.buffers import Memory
from lightning_lazydata.loading.encoding import Encoding
from lightning_lazydata.loading.held import Held
from lightning_lazydata.loading.layout import Layout
from lightning_lazydata.loading.options import Options
from lightning_lazydata.loading.order import ByLength, Order
from lightning_lazydata.loading.schedule import Draw
from lightning_lazydata.pipeline.normalize import UNIT, Normalization
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.sample import Array, Sample, as_bytes
from lightning_lazydata.splits import Splits

MEASURED_SAMPLES = 2048
_LOOKED_AT = 8


@dataclass(frozen=True)
class Field:
    """One field of a sample, as a batch has it less the batch's own dimension. None stands for a length that varies."""

    shape: tuple[int | None, ...]
    dtype: Any
    #: For class ids, how many classes there are. For a table's features, how many codes each column has, with 0
    #: for a column of numbers.
    categories: int | tuple[int, ...] | None = None


def fields(maker: Collator, rows: Array, layout: Layout, classes: int) -> dict[str, Field]:
    items = maker.items(Draw.once(spread(rows, _LOOKED_AT)), layout)
    columns = {name: [item[name] for item in items] for name in items[0] if name != "index"}
    found = {}
    for name, kind in maker.schema.kinds(columns).items():
        if isinstance(first := columns[name][0], str):
            found[name] = Field((), str)
            continue
        values = [torch.as_tensor(value[0] if isinstance(first, list) else value) for value in columns[name]]
        axes = zip(*(value.shape for value in values), strict=False)
        shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
        if kind.ragged:
            shape[0] = None
        categories = classes or None if name in ("label", "labels", "mask") else None
        found[name] = Field(tuple(shape), values[0].dtype, categories)
    return found


def sample_bytes(maker: Collator, rows: Array, layout: Layout) -> int:
    values = maker.items(Draw.once(rows[:1]), layout)[0].values()
    tensors = (tensor for value in values for tensor in (value if isinstance(value, list) else [value]))
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def measure(maker: Collator, rows: Array) -> Normalization:
    """The mean and deviation of the images that evaluation would make of these rows, or of a fair part of them."""
    hashes = maker.samples.index.hashes
    rows = np.sort(rows[np.argsort(hashes[rows])[:MEASURED_SAMPLES]])
    with maker.stage.isolated():
        images = (sample["image"] for sample in maker.arrays(Draw.once(rows)))
        return Normalization.measure(image[0] if isinstance(image, list) else image for image in images)


def class_weights(samples: Samples, rows: Array, classes: int) -> torch.Tensor:
    """Weights that give each class the same total, and average 1 over the labels. A class with none gets 0."""
    index = samples.index
    counts: Any
    if index.box_labels is not None:
        counts = np.bincount(index.box_labels.take(rows).values, minlength=classes)
    elif (ids := index.class_ids) is not None and classes:
        counts = sum(np.bincount(ids[rows[block]] + 1, minlength=classes + 1)[1:] for block in blocks(len(rows)))
    elif "label" in index.columns and classes:
        counts = np.nansum(index.columns["label"][rows], axis=0)
    elif classes and "mask" in samples.read(int(rows[0])):
        masks = (samples.read(row)["mask"].ravel() for row in spread(rows, MEASURED_SAMPLES).tolist())
        counts = sum(np.bincount(mask[(mask >= 0) & (mask < classes)], minlength=classes) for mask in masks)
    else:
        raise ConfigError("This data has no classes, so it has no class weights. Give the source labels.")
    weights = np.divide(counts.sum() / np.count_nonzero(counts), counts, out=np.zeros(classes), where=counts > 0)
    return torch.tensor(weights, dtype=torch.float32)


def training_order(index: Index, rows: Array, options: Options, step: int = 1) -> tuple[Order, str]:
    """The order of training, and a hash of all that it depends on besides the seed. `step` is the global batch."""
    weights, strata = _weights(index, rows, options.balance) if options.balance else (None, None)
    drawn = len(rows), options.samples_per_epoch or len(rows), options.shuffle, weights, strata
    order = Order(*drawn)
    hasher = xxhash.xxh3_64(f"{order.size} {order.shuffle}".encode())
    if options.group_by_length:
        if "_length" not in index.columns:
            raise ConfigError("data.group_by_length needs texts, from lines or a table's text column. Leave it out.")
        order = ByLength(*drawn, lengths=mapped_through(rows, index.columns["_length"].__getitem__), step=step)
        hasher.update(f"in steps of {step}".encode())
    for block in blocks(len(rows)):
        hasher.update(as_bytes(index.hashes[rows[block]]).data)
        if isinstance(order, ByLength):
            hasher.update(as_bytes(order.lengths[block]).data)
    if weights is not None:
        hasher.update(as_bytes(weights).data)
    return order, hasher.hexdigest()


def suggest_shards(samples: Samples, options: Options) -> None:
    if options.shuffle is True and (size := samples.stored_bytes()) > (memory := system.usable_memory()):
        log.info(
            "the data takes about %s, more than the %s of RAM, so a global shuffle will wait for the disk; "
            "data.shuffle=shards keeps reads close together",
            byte_size(size),
            byte_size(memory),
        )


def _weights(index: Index, rows: Array, balance: str) -> tuple[Array, Array | None]:
    if index.is_computed and len(rows) > MOST_IN_MEMORY:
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


def rehearse(index: Index, splits: Splits, tried: dict[int, Sample], stage: Stage, stacked: bool) -> None:
    """Puts a few samples through a live stage and into a batch, to raise now what would be raised after the build."""
    rows = np.array(list(tried), np.int64)
    names = [name for name in splits.rows if (name == "train") == (stage.name == "train")]
    # Splits that were carved from one pool are alike, so any of its samples can stand in for them.
    carved = [
        splits.rows[name] for name in splits.rows if name == "train" or name.partition("/")[0] not in splits.from_source
    ]
    pools = [[splits.rows[name]] for name in names if name != "train" and name.partition("/")[0] in splits.from_source]
    if len(pools) < len(names):
        pools.append([part for part in carved if part is not splits.rows.get("predict")])
    encoding = Encoding.for_trial(index, splits) if stage.steps else None
    for pool in pools:
        if len(among := rows[np.isin(rows, [row for part in pool for row in part[places_of(rows, part)]])]):
            maker = Collator.of(Held(index, tried), among, stage, encoding)
            if stacked:
                maker.batch(Draw.once(among), Layout(UNIT, channels_last=True, finish_later=True), Memory())
            else:
                maker.items(Draw.once(among[:1]), Layout(None, channels_last=True))
