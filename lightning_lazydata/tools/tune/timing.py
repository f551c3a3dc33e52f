"""The time that one sample takes in each step of loading."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.cache.build.trial import try_samples
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Sample, size_of
from lightning_lazydata.fields.scene import scenes_of
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.codecs import Codec

T = TypeVar("T")

ONCE, EACH_EPOCH, WITH_WORKERS, ON_DEVICE = "once", "each epoch", "with workers", "on the device"
READ, DECODE, READ_CACHE, READ_PARTNERS = "read", "decode", "read the cache", "read partners"
COLLATE, HAND_OVER = "normalize and collate", "hand-over"
MOST_LIVE = 200
# The subset takes at most this share of the time limit to preprocess, and so many bytes after `fixed`.
_SUBSET_SHARE, _MOST_SUBSET_BYTES = 1 / 50, 128 << 20


@dataclass(frozen=True)
class StepTime:
    """The time that one step of loading takes, and when it runs."""

    step: str
    when: str
    #: For one sample, on one core.
    microseconds: float


class Stopwatch:
    """Times calls, and keeps the times by step name."""

    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def time(self, step: str, function: Callable[..., T], *arguments: Any, samples: int = 1) -> T:
        started = time.perf_counter()
        result = function(*arguments)
        self.add(step, (time.perf_counter() - started) / samples)
        return result

    def add(self, step: str, seconds: float) -> None:
        self._seconds[step].append(seconds)

    def through(self, stages: Sequence[Stage], sample: Sample, seed: int) -> Sample:
        for number, stage in enumerate(stages):
            with stage.isolated():
                sample = self.time(f"{stage.name}.{stage.steps[0].name}", stage, sample, seed ^ number)
        return sample

    def times(self, when: str) -> list[StepTime]:
        """Each step's mean time. Its first call is left out, since it pays for imports and lookup tables."""
        steps = sorted(self._seconds.items(), key=lambda item: item[0] not in (READ, DECODE))
        return [StepTime(step, when, 1e6 * float(np.mean(all_[1:] or all_))) for step, all_ in steps]


def _stage_per_step(stage: Stage, name: str) -> list[Stage]:
    return [Stage((step,), name, stage.schema) for step in stage.steps]


class Subset(NamedTuple):
    """The readable rows that `tune` measures on, and what was seen of them on their way through the cached stages."""

    rows: list[int]
    watch: Stopwatch
    #: The mean size of a sample as the source reads it.
    source_bytes: float
    image_dtype: np.dtype[Any] | None


def time_subset(settings: Settings, index: Index, rows: Array, time_limit: float) -> Subset:
    """Times reading, decoding and each step of `fixed` and `offline`, on as many rows as suit `tune`'s time limit."""
    preprocessor, watch = Preprocessor(settings.source, settings.pipeline.stage("fixed"), Codec()), Stopwatch()
    fixed, offline = (_stage_per_step(settings.pipeline.stage(name), name) for name in ("fixed", "offline"))
    taken, read_bytes, fixed_bytes, unreadable = list[int](), 0, 0, dict[int, str]()
    deadline = time.monotonic() + time_limit / 2
    for tried in try_samples(preprocessor, index, rows, unreadable, lambda sample: watch.through(fixed, sample, 0)):
        watch.add(READ, tried.seconds[0])
        watch.add(DECODE, tried.seconds[1])
        with with_sample_key(index.keys[tried.row]):
            watch.through(offline, tried.sample, tried.row)
        if not taken:
            # The first sample may pay for imports, so the subset's share of the time starts after it.
            deadline = min(deadline, time.monotonic() + time_limit * _SUBSET_SHARE)
        taken.append(tried.row)
        sample = tried.sample | {name: scene[:1, :1] for name, scene in scenes_of(tried.sample).items()}
        read_bytes, fixed_bytes = read_bytes + size_of(tried.raw), fixed_bytes + size_of(sample)
        if time.monotonic() > deadline or fixed_bytes > _MOST_SUBSET_BYTES:
            break
    if not taken:
        raise UnreadableError(f"None of the samples that were tried can be read. {unreadable.popitem()[1]}")
    dtype = np.asarray(sample["image"]).dtype if "image" in sample else None
    return Subset(taken, watch, read_bytes / len(taken), dtype)


def live_times(dataset: SplitDataset, stage_name: str, cached: bool, batch_size: int, seconds: float) -> list[StepTime]:
    """Times a worker's steps after `fixed`: reading the cache, each live transform, and collating."""
    watch, deadline = Stopwatch(), time.monotonic() + seconds
    reader = dataclasses.replace(dataset.collator, stage=Stage((), "train", dataset.collator.schema))
    stages, transformed = _stage_per_step(dataset.collator.stage, stage_name), {}
    request, needs = _request(dataset.rows, MOST_LIVE), dataset.collator.stage.partners
    trains = stage_name == "train"
    for row, seed in zip(request.rows.tolist(), reader.seeds(request), strict=True):
        # The first read may open a shard, which a run does only once.
        sample = next(reader.arrays(BatchRequest.once(np.array([row]))))
        if cached:
            watch.time(READ_CACHE, reader.samples.read, row, seed)
        with with_sample_key(reader.samples.index.keys[row]):
            drawn = watch.time(READ_PARTNERS, reader.partners.drawn, needs, seed, trains) if reader.partners else {}
            made = watch.through(stages, drawn | sample, seed)
        transformed[row] = {name: value for name, value in made.items() if name not in drawn}
        if len(transformed) > batch_size:
            del transformed[next(iter(transformed))]
        if time.monotonic() > deadline:
            break
    in_memory: Samples = InMemorySamples(reader.samples.index, transformed)
    request = _request(np.array(list(transformed)), batch_size)
    bulk = reader.samples.read_many(request.rows)
    if bulk is not None and not stages and reader.output.collate_fn is None:
        in_memory = _BulkSamples(reader.samples.index, bulk)
    collator = dataclasses.replace(reader, samples=in_memory)
    for _ in range(4):
        if bulk is not None:
            watch.time(READ, reader.samples.read_many, request.rows, samples=batch_size)
        watch.time(COLLATE, collator.batch, request, dataset.image_format, collator.allocator, samples=batch_size)
        if time.monotonic() > deadline + seconds:
            break
    return sorted(watch.times(EACH_EPOCH), key=lambda step: step.step != READ)


def batch_times(dataset: SplitDataset, steps: Sequence[Any], batch_size: int) -> list[StepTime]:
    """Times each step of the `batch` stage, with the conversions around it, on this process's CPU."""
    watch, request = Stopwatch(), _request(dataset.rows, batch_size)
    for step in steps:
        stage = BatchStage((step,), len(dataset.collator.samples.index.classes), dataset.collator.schema)
        prefetcher = DevicePrefetcher(dataset.collator.output, dataset.image_format, stage, None, False)
        collated = [dataset.collator.batch(request, prefetcher.image_format, Allocator()) for _ in range(2)]
        batches = prefetcher([Collated(batch, dataset.collator.seeds(request)) for batch in collated])
        for _ in collated:
            watch.time(f"batch.{step.name}", next, batches, samples=batch_size)
    return watch.times(ON_DEVICE)


def _request(rows: Array, count: int) -> BatchRequest:
    """A request for `count` samples, which repeats the rows as often as needed."""
    return BatchRequest(np.resize(rows, count), np.arange(count) // len(rows), 0, 0)


class _BulkSamples(InMemorySamples):
    """One batch from an in-place source, kept as `read_many` returned it, so it is collated in bulk."""

    def __init__(self, index: Index, fields: dict[str, list[Any]]) -> None:
        super().__init__(index, {})
        self._fields = fields

    def read_many(self, rows: Array) -> dict[str, list[Any]]:
        return self._fields
