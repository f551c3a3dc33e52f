"""What the DataModule's arguments mean for a split that is a stream."""

import dataclasses

import numpy as np

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.dry_run import LOOKED_AT
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.output import Output
from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.loading.stream.reader import ShardInfo, StreamConfig, StreamReader
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.splits.names import stage_of

_ENDLESS = 1 << 62


def sharded_by(stream: Stream, split: str) -> str | None:
    """Whether the user's dataset is trusted to shard itself among `ranks`, `workers` or `both`. None for neither."""
    # Uneven shards lose their ends under DDP. A score must not, so evaluation divides the whole where it can.
    given = stream.sharded_by
    return given if split == "train" else {"workers": None, "both": "ranks"}.get(given or "", given)


def workers(stream: Stream, split: str, options: LoaderOptions, ranks_on_node: int) -> int:
    count = options.workers(_ENDLESS, lambda: 0, ranks_on_node)
    # Each extra worker would read the whole stream again.
    rereads = options.num_workers == "auto" and sharded_by(stream, split) not in ("workers", "both")
    return min(count, 1) if rereads else count


def stream_config(
    stream: Stream, pipeline: Pipeline, split: str, stage: str, batch_size: int, options: LoaderOptions
) -> StreamConfig:
    trains = split == stage == "train"
    return StreamConfig(
        stream,
        pipeline.stage("fixed"),
        pipeline.stage(stage),
        batch_size,
        Output(options.as_dict, options.collate_fn, schema=pipeline.schema),
        shuffle=trains and bool(options.shuffle),
        drop_last=trains and options.drop_last,
        limit=options.samples_per_epoch if trains else None,
        pipeline=pipeline,
    )


def first_items(
    stream: Stream, pipeline: Pipeline, split: str, image_format: ImageFormat, seed: int
) -> tuple[Collator, Array]:
    """A collator that holds the first few items of a stream, and their rows."""
    stages = pipeline.stage("fixed"), pipeline.stage(stage_of(split))
    few = StreamConfig(stream, *stages, LOOKED_AT, Output(schema=pipeline.schema))
    reader = StreamReader(few, ShardInfo(), seed, 0, image_format)
    reader.open()
    if not (part := reader.part()):
        raise SourceError(f"{stream.place()} gave no samples. Make its __iter__ start afresh for each pass.")
    return dataclasses.replace(few.collator(part), original_sizes=None), np.arange(len(part))
