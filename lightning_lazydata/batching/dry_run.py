"""Makes a few samples or a batch ahead of loading, to learn their shapes and size, or to raise an error early."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.cache.build.trial import evenly_spaced
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.index import LABEL_PREFIX, Index
from lightning_lazydata.index.lazy_columns import rows_with
from lightning_lazydata.pipeline.normalize import UNIT
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.splits import Splits

#: How many samples decide which lengths of a field vary.
LOOKED_AT = 8


@dataclass(frozen=True)
class Field:
    """One field of a sample, as a batch has it less the batch's own dimension. None stands for a length that varies."""

    shape: tuple[int | None, ...]
    dtype: Any
    #: For class ids, how many classes there are. For a table's features, how many codes each column has, with 0
    #: for a column of numbers.
    categories: int | tuple[int, ...] | None = None


def fields(collator: Collator, rows: Array, image_format: ImageFormat, classes: int) -> dict[str, Field]:
    """The shape and dtype of each field, from a few of these rows."""
    items = collator.items(BatchRequest.once(evenly_spaced(rows, LOOKED_AT)), image_format)
    columns = {name: [item[name] for item in items] for name in items[0] if name != "index"}
    found = {}
    for name, kind in collator.schema.kinds(columns).items():
        if isinstance(first := columns[name][0], str):
            found[name] = Field((), str)
            continue
        values = [torch.as_tensor(value[0] if isinstance(first, list) else value) for value in columns[name]]
        axes = zip(*(value.shape for value in values), strict=False)
        shape = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
        if kind.ragged and shape:
            shape[0] = None
        categories = classes or None if name in ("label", "labels", "mask") and not kind.has_channels else None
        found[name] = Field(tuple(shape), values[0].dtype, categories)
    meta = collator.samples.index.meta
    for name, own in meta.label_fields.items():
        if own in found:
            found[LABEL_PREFIX + name] = replace(found.pop(own), categories=len(meta.label_classes[name]) or None)
    return collator.output.named(found)


def sample_bytes(collator: Collator, rows: Array, image_format: ImageFormat) -> int:
    values = collator.items(BatchRequest.once(rows[:1]), image_format)[0].values()
    tensors = (tensor for value in values for tensor in (value if isinstance(value, list) else [value]))
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def dry_run_batch(index: Index, splits: Splits, tried: dict[int, Sample], stage: Stage, stacked: bool) -> None:
    """Puts a few samples through a live stage and into a batch, to raise now what would be raised after the build."""
    rows = np.array(list(tried), np.int64)
    served = [name for name in splits.rows if (name == "train") == (stage.name == "train")]
    from_source = [name for name in splits.rows if name != "train" and name.partition("/")[0] in splits.from_source]
    pools = [[name] for name in served if name in from_source]
    if len(pools) < len(served):
        # Splits that were drawn from one pool are alike, so any of its samples can stand in for them.
        pools.append([name for name in splits.rows if name not in (*from_source, "predict")])
    encoding = Encoding.for_trial(index, splits) if stage.steps else None
    for pool in pools:
        parts = (splits.rows[name] for name in pool)
        among = rows[np.isin(rows, [row for part in parts for row in part[rows_with(rows, part)]])]
        if not len(among):
            continue
        collator = Collator.of(InMemorySamples(index, tried), among, stage, encoding)
        # A detector takes photos of several sizes, and only a checkpoint that is restored later may tell of it.
        if stacked and pool != ["predict"]:
            image_format = ImageFormat(UNIT, channels_last=True, finish_later=True)
            collator.batch(BatchRequest.once(among), image_format, Allocator())
        else:
            collator.items(BatchRequest.once(among[:1]), ImageFormat(None, channels_last=True))
