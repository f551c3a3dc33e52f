"""What a DataModule says of itself, in its log line and its `repr`."""

from lightning_lazydata import system
from lightning_lazydata.batching.compiled import kernel_report
from lightning_lazydata.data_state import DataState
from lightning_lazydata.errors import byte_size, log
from lightning_lazydata.pipeline.batch import erases_to_black
from lightning_lazydata.pipeline.normalize import UNIT
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.storage.parse import name_of


def holdings(data: DataState) -> str:
    """The splits, the storage and the steps, as far as they are known without looking at the source."""
    splits = [f"{split} streams from {stream.place()}" for split, stream in data.streams.items()]
    if not data.has_index:
        return f"{', '.join(splits)}; {data.pipeline}"
    splits += [f"{split} {size:,}" for split, size in data.known_sizes.items()] or ["not listed yet"]
    cache = data.config.cache
    return f"{', '.join(splits)}; storage {name_of(cache.storage)} ({name_of(cache.codec)}); {data.pipeline}"


def kernel_reports(data: DataState) -> list[str]:
    """For each live stage that works on images, whether it is compiled."""
    sample, at_hand = None, True
    if data.has_index:
        samples, rows = data.prepared().samples, next(iter(data.prepared().splits.rows.values()))
        sample = next(samples.fetch(rows[:1], [None])) if samples.lazy else None
        at_hand = samples.lazy or (data.config.source.in_place and not data.config.cache.storage)
    stages = [data.pipeline.stage(name) for name in ("train", "eval")]
    has_images = "image" in sample if sample else any(step.takes != "sample" for s in stages for step in s.steps)
    return [kernel_report(stage, sample, at_hand) for stage in stages if has_images]


def describe(data: DataState, batch_size: int) -> str:
    place = [data.source.place()] if data.has_index else []
    classes = [f"{len(data.known_classes):,} classes"] if data.known_classes else []
    return "; ".join([*place, *classes, holdings(data), f"batch size {batch_size}"])


def explain_erasing(pipeline: Pipeline) -> None:
    if pipeline.normalization not in (None, UNIT) and erases_to_black(pipeline.batch_steps):
        log.info(
            "RandomErasing in the batch stage comes before normalize, so it erases to black; torchvision's recipe "
            "erases to the mean, which RandomErasing(value=dm.mean) gives"
        )


def suggest_shards(samples: Samples) -> None:
    if (size := samples.stored_bytes()) > (memory := system.usable_memory()):
        log.info(
            "the data takes about %s, more than the %s of RAM, so a global shuffle will wait for the disk; "
            "data.shuffle=shards keeps reads close together",
            byte_size(size),
            byte_size(memory),
        )
