"""Runs the real loader on a part of the data, with one setting after another, until the time is up."""

import contextlib
import copy
import dataclasses
import itertools
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from lightning_lazydata.cache.crew import Crew
from lightning_lazydata.cache.samples import Cache, CachedSamples
from lightning_lazydata.inspection.preparing import space_for_one
from lightning_lazydata.inspection.sampling import Part
from lightning_lazydata.loading.clock import Clock
from lightning_lazydata.loading.data import Data
from lightning_lazydata.loading.dataset import SplitDataset
from lightning_lazydata.loading.factory import Factory
from lightning_lazydata.sample import size_of
from lightning_lazydata.splits import SplitSpec
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec

# An epoch of this many draws from the part never ends, so no measurement holds an epoch's start.
_ENDLESS = 1 << 24
_TRIED = 8


@dataclass(frozen=True)
class Speed:
    samples_per_second: float
    #: The CPU time that a sample takes in the process that receives it.
    receiving_seconds: float


class Bench:
    """Keeps one cache at a time in `folder`, which is the caller's to remove."""

    def __init__(self, like: Factory, part: Part, stage: str, folder: Path) -> None:
        self._like, self._part, self._folder = like, part, folder
        self._pipeline = copy.copy(like.data.pipeline)
        self._pipeline._stages = {**self._pipeline._stages, "train": self._pipeline._stages[stage]}
        # It runs on the Trainer's device, where no setting of the loader changes its speed.
        self._pipeline._batch = ()
        self._factory: Factory | None = None

    def use(self, storage: Storage | None, codec: Codec) -> SplitDataset:
        """Builds the part's cache, unless it is the one in use."""
        cache = Cache(self._folder, storage, codec, Crew(0, None), skip_unreadable=False)
        if self._factory is None or self._factory.data.cache != cache:
            self._factory = None
            shutil.rmtree(self._folder, ignore_errors=True)
            data = Data(self._part, SplitSpec.parse({"val": 0, "test": 0}), self._pipeline, cache, self._like.data.grid)
            data.prepare()
            options = dataclasses.replace(
                self._like.options, shuffle=True, balance=None, samples_per_epoch=_ENDLESS, persistent_workers=False
            )
            self._factory = Factory(data, options, Clock(SimpleNamespace(trainer=None), 0))
        return self._factory.dataset("train", "train")

    def bytes_a_sample(self) -> float:
        """Not from the files' sizes: the part's shards are so small that their headers would count."""
        assert self._factory is not None
        samples, storage = self._factory.data._whole, self._factory.data.cache.storage
        assert isinstance(samples, CachedSamples)
        assert storage is not None
        shards = samples.index.columns["_shard"].tolist()
        sizes = [size_of(samples.record(row)) for row in range(len(shards))]
        like = [samples.record(row) for row, shard in enumerate(shards) if shard == shards[0]][:_TRIED]
        return space_for_one(storage, sum(sizes) / len(sizes), like)

    def given_workers(self, scale: float, batch_size: int) -> int:
        """What the user's `num_workers` comes to, on a split that is `scale` times the part."""
        assert self._factory is not None
        data, given = self._factory.data, self._like.options
        epoch = given.samples_per_epoch or round(scale * len(data.prepared()[1]["train"]))
        options = dataclasses.replace(given, samples_per_epoch=epoch)
        return Factory(data, options, self._factory.clock)._workers("train", "train", batch_size)

    def speed(self, workers: int, batch_size: int, seconds: float) -> Speed:
        """In the steady state: each worker's first batches, which pay for its start and its buffers, are not timed."""
        assert self._factory is not None
        options = self._factory.options
        options.num_workers, turn = workers, max(1, workers)
        loader = self._factory.loader("train", "train", {"train": batch_size, "eval": batch_size})
        with contextlib.closing(iter(loader)) as batches:  # type: ignore[type-var]
            for _ in itertools.islice(batches, turn * (options.prefetch_factor + 1)):
                pass
            started, cpu, count = time.perf_counter(), time.process_time(), 0
            for count, _ in enumerate(batches, 1):
                if count % turn == 0 and time.perf_counter() - started >= seconds:
                    break
            samples = count * batch_size
            return Speed(samples / (time.perf_counter() - started), (time.process_time() - cpu) / samples)
