"""Reads a stream in one worker: shuffles it, keeps the worker's share, and makes batches of that."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data._utils import worker as torch_worker

from lightning_lazydata.accept import accepting
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.device.transfer import Collated
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.output import Output
from lightning_lazydata.cache.preprocess import with_sample_key
from lightning_lazydata.fields.sample import digest
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.checks import randomness, values
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.sampling.batch_sampler import BatchRequest, EpochSteps
from lightning_lazydata.seeds import globals_kept, seed_globals
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.system import CloudPickleMixin

# Items are read so many at a time, since swapping the random state costs more than a small item does.
_BLOCK = 32
_HEAD = 4

#: An item's place in what the dataset gave, and the item.
Numbered = tuple[int, Any]


@dataclass(frozen=True)
class ShardInfo:
    """A reader's rank and worker, and whether the user's dataset divides itself among those."""

    rank: int = 0
    world: int = 1
    worker: int = 0
    workers: int = 1
    sharded_by: str | None = None

    @property
    def shard(self) -> tuple[int, int]:
        """The number of the shard that the user's dataset gives this reader, and the count of shards."""
        if self.sharded_by == "ranks":
            return self.rank, self.world
        return (self.rank * self.workers + self.worker, self.world * self.workers) if self.sharded_by else (0, 1)

    @property
    def worker_info(self) -> tuple[int, int]:
        """The `id` and `num_workers` that `get_worker_info()` gives the user's dataset."""
        return {"workers": self.shard, "both": (self.worker, self.workers)}.get(self.sharded_by or "", (0, 1))


@dataclass(frozen=True)
class StreamConfig(CloudPickleMixin):
    """A stream with its stages and batching options, which are the same for every reader and every pass."""

    stream: Stream
    fixed: Stage
    stage: Stage
    batch_size: int
    output: Output
    shuffle: bool = False
    drop_last: bool = False
    limit: int | None = None
    #: If given, the values of the first items are checked against it in the first epoch.
    pipeline: Pipeline | None = None

    def check_values(self, head: list[Numbered]) -> None:
        """Raises if `color`, the steps or `normalize` do not suit the values of these items."""
        if not (head and self.pipeline):
            return
        with accepting(self.fixed.schema.accept):
            self.stream.form.check_color(dict(head))
        findings = [values.cached_findings(self.fixed, self.stream.sample(item, number)) for number, item in head]
        values.refuse_common(findings, self.fixed.schema.accept)
        stages = [name for name in ("train", "eval") if self.pipeline.steps[name] or name == self.stage.name]
        samples = self.collator(head).inputs(BatchRequest.once(np.arange(len(head))))
        values.check_live_stages(self.pipeline, stages, samples)

    def collator(self, part: list[Numbered], shard: int = 0) -> Collator:
        """A collator over these items after `fixed`. They are the rows of a small index of their own."""
        keys, samples = [f"item {number} of shard {shard}" if shard else f"item {number}" for number, _ in part], []
        sizes: list[tuple[int, ...]] = []
        with self.fixed.isolated():
            for key, (number, item) in zip(keys, part, strict=True):
                with with_sample_key(key):
                    samples.append(self.fixed(given := self.stream.sample(item, number), 0))
                sizes.append(np.shape(given.get("image", ()))[:2])
        pad_id = pad_id_of(self.stage.steps) or pad_id_of(self.fixed.steps)
        schema = dataclasses.replace(self.stage.schema, detection="boxes" in samples[0], pad_id=pad_id)
        if schema.images:
            # A stream's first image is `image` in batches too, whatever name was declared for it.
            schema = dataclasses.replace(schema, required=schema.required - {self.stream.form.image_name(part[0][1])})
        numbers = np.array([number for number, _ in part])
        held, original = InMemorySamples(Index(keys), samples), np.array(sizes) if schema.detection else None
        return Collator(held, self.stage, schema, self.output, numbers=numbers, original_sizes=original)


@dataclass
class StreamReader:
    """Reads one pass. Readers of one shard see the same items in the same order, so they divide it without talking."""

    config: StreamConfig
    shard_info: ShardInfo
    seed: int
    epoch: int
    image_format: ImageFormat
    #: How many of its rank's batches a resumed run has had already. Their items are read, but no step is run on them.
    done: int = 0

    def __post_init__(self) -> None:
        self._parts: Iterator[list[Numbered]] = iter(())
        self._to_skip = len(range(self.shard_info.worker, self.done, self.shard_info.workers))

    def _salted(self, *salts: int) -> int:
        return int(mix(np.zeros(1), self.seed, self.epoch, *salts)[0])

    @contextlib.contextmanager
    def dataset_context(self, block: int = -1) -> Iterator[None]:
        """A context for the user's dataset, with the worker info and random state that a shard's readers share."""
        number, count = self.shard_info.worker_info
        real, dataset = torch_worker._worker_info, self.config.stream.dataset  # noqa: SLF001
        info: Any = torch_worker.WorkerInfo
        torch_worker._worker_info = info(id=number, num_workers=count, seed=self._salted(number) >> 1, dataset=dataset)  # noqa: SLF001
        try:
            with globals_kept():
                seed_globals(self._salted(number, block))
                yield
        finally:
            torch_worker._worker_info = real  # noqa: SLF001

    def _read(self) -> Iterator[Any]:
        items = self.config.stream.items(self.epoch)
        for block in itertools.count():
            with self.dataset_context(block):
                part = list(itertools.islice(items, _BLOCK))
            yield from part
            if len(part) < _BLOCK:
                return

    def open(self) -> tuple[int, bytes]:
        """Starts the pass. Returns its shard, and a hash of the first items, by which readers can be compared."""
        config, (shard, shards) = self.config, self.shard_info.shard
        items: Iterator[Numbered] = enumerate(self._read())
        head = list(itertools.islice(items, _HEAD))
        items = itertools.chain(head, items)
        if config.shuffle:
            items = _shuffled(items, config.stream.shuffle_buffer, random.Random(self._salted(shard, -2)))
        if config.limit is not None:
            items = itertools.islice(items, len(range(shard, config.limit, shards)))
        self._parts = self._own(items)
        samples = [config.stream.sample(item, number) for number, item in head]
        if samples and config.fixed.steps:
            with with_sample_key("item 0"):
                randomness.check_by_running(config.fixed.steps, samples[0], config.fixed.schema)
        if not (self.epoch or shard):
            config.check_values(head)
        return shard, b"".join(map(digest, samples))

    def _own(self, items: Iterator[Numbered]) -> Iterator[list[Numbered]]:
        info = self.shard_info
        rank, world = (0, 1) if info.sharded_by else (info.rank, info.world)
        worker, workers = (0, 1) if info.sharded_by in ("workers", "both") else (info.worker, info.workers)
        steps = _steps(items, self.config.batch_size, world, self.config.drop_last)
        return (step[rank::world] for step in itertools.islice(steps, worker, None, workers))

    def part(self) -> list[Numbered]:
        """The items of this reader's next batch, or none at the end."""
        return next(self._parts, [])

    def next(self, allocator: Allocator) -> Collated | None:
        if not (part := self.part()):
            return None
        if self._to_skip:
            self._to_skip -= 1
            return Collated(None, [])
        collator = self.config.collator(part, self.shard_info.shard[0])
        request = BatchRequest.once(np.arange(len(part)), self.seed, self.epoch)
        return Collated(collator.batch(request, self.image_format, allocator), collator.seeds(request))


def _shuffled(items: Iterator[Numbered], size: int, draws: random.Random) -> Iterator[Numbered]:
    buffer = list(itertools.islice(items, size))
    for item in items:
        place = draws.randrange(size)
        yield buffer[place]
        buffer[place] = item
    draws.shuffle(buffer)
    yield from buffer


def _steps(items: Iterator[Numbered], batch_size: int, world: int, drop_last: bool) -> Iterator[list[Numbered]]:
    """The samples of all ranks for each step. It reads a step ahead, so that the last two can share a short tail."""
    step, waiting = batch_size * world, list[Numbered]()
    while True:
        waiting += itertools.islice(items, 2 * step - len(waiting))
        # With a sample to a batch, a shared tail would leave ranks idle in two steps and not in one.
        taken = EpochSteps(len(waiting) if batch_size > 1 else min(len(waiting), step), step, drop_last).take(0)
        if not taken:
            return
        yield waiting[:taken]
        del waiting[:taken]
