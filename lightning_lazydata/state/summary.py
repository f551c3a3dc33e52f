"""What a DataModule says of itself, in its log line and its `repr`."""

from collections.abc import Iterator

from lightning_lazydata import system
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.route import Route
from lightning_lazydata.errors import byte_size
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.libraries.on_batches import erases_to_black
from lightning_lazydata.pipeline.normalize import UNIT
from lightning_lazydata.state.loaders import workers
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.storage.parse import name_of


def describe(state: ModuleState) -> str:
    """The text of the module's `repr`. The source is not looked at."""
    settings, classes = state.settings, state.known_classes
    place = [settings.source.place()] if settings.has_index else []
    counted = [f"{len(classes):,} classes"] if classes else []
    return "; ".join([*place, *counted, _holdings(state), f"batch size {settings.batch_size}"])


def announce(state: ModuleState) -> None:
    """Logs the line of `setup`, with any advice, unless the module has logged it before."""
    settings = state.settings
    count = workers(state, next(iter(state.known_sizes or settings.streams)))
    line = "; ".join([_holdings(state), *map(str, routes(state)), f"workers {count}"])
    for text in (line, *_advice(state)):
        state.epochs.log_once(text)


def _holdings(state: ModuleState) -> str:
    """The splits, the storage and the steps, as far as they are known without looking at the source."""
    settings, cache = state.settings, state.settings.cache
    splits = [f"{split} streams from {stream.place()}" for split, stream in settings.streams.items()]
    if not settings.has_index:
        return f"{', '.join(splits)}; {settings.pipeline}"
    splits += [f"{split} {size:,}" for split, size in state.known_sizes.items()] or ["not listed yet"]
    return f"{', '.join(splits)}; storage {name_of(cache.storage)} ({name_of(cache.codec)}); {settings.pipeline}"


def routes(state: ModuleState, example: Sample | None = None) -> list[Route]:
    """The route of each live stage, if they work on images. Before the data is prepared, an `example` stands in."""
    settings, stages = state.settings, [state.settings.pipeline.stage(name) for name in ("train", "eval")]
    if not settings.has_index:
        found = [Route.of(stage, example) for stage in stages]
    elif state.is_prepared:
        samples, rows = state.prepared().samples, next(iter(state.prepared().splits.rows.values()))
        found = [Collator.of(samples, rows[:1], stage).route(rows) for stage in stages]
    else:
        found = [Route.of(stage, example, settings.cache.holds_batches(settings.source)) for stage in stages]
    return found if any(route.has_images for route in found) else []


def _advice(state: ModuleState) -> Iterator[str]:
    settings, pipeline = state.settings, state.settings.pipeline
    if pipeline.normalization not in (None, UNIT) and erases_to_black(pipeline.batch_steps):
        yield (
            "RandomErasing in the batch stage comes before normalize, so it erases to black; torchvision's recipe "
            "erases to the mean, which RandomErasing(value=dm.mean) gives"
        )
    size = state.prepared().samples.stored_bytes() if settings.has_index and settings.options.shuffle is True else 0
    if size > (memory := system.usable_memory()):
        yield (
            f"the data takes about {byte_size(size)}, more than the {byte_size(memory)} of RAM, so a global shuffle "
            "will wait for the disk; data.shuffle=shards keeps reads close together"
        )
