"""Measures the real loader's speed on a subset of the data, with one setting at a time."""

import contextlib
import dataclasses
import itertools
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.fields.sample import size_of
from lightning_lazydata.pipeline.pipeline import replaced
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.samples.stored import Samples, ShardSamples
from lightning_lazydata.splits import SplitSpec
from lightning_lazydata.state import loaders
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.tools.prepare import space_for_one
from lightning_lazydata.tools.subset import Part

# An epoch of this many samples outlasts any trial, so no measurement includes the start of an epoch.
_ENDLESS = 1 << 24
_SIZING_RECORDS = 8


@dataclass(frozen=True)
class Speed:
    """The measured throughput of a loader."""

    samples_per_second: float
    #: The CPU time that a sample takes in the process that receives it.
    receiving_seconds: float


class TrialRunner:
    """Builds caches of a subset, one at a time, and times loaders on them. The caller removes `folder`."""

    def __init__(self, like: Settings, part: Part, stage: str, folder: Path) -> None:
        self._options, self._folder = like.options, folder
        # The batch stage runs on the Trainer's device, where no setting of the loader changes its speed.
        steps = {**like.pipeline.steps, "train": like.pipeline.steps[stage]}
        # One copy loads as fast as many. An export's own copies load like its samples.
        copies = int(stage == "train" and "offline" in steps)
        pipeline = replaced(like.pipeline, steps=steps, batch_steps=(), copies=copies)
        options = dataclasses.replace(
            like.options, shuffle=True, balance=None, samples_per_epoch=_ENDLESS, persistent_workers=False
        )
        split = SplitSpec.parse({"val": 0, "test": 0})
        self._settings = dataclasses.replace(
            like, indexed=part, streams={}, split=split, options=options, sampler=None, seed=0
        ).with_pipeline(pipeline)
        #: A module's state over the cache that is in use.
        self.state = ModuleState(self._settings)

    def use(self, storage: Storage | None, codec: Codec) -> SplitDataset:
        """Switches to this storage and codec, building the cache if needed. Returns the training dataset."""
        cache = Cache(self._folder, storage, codec, BuildExecutor(0, None), skip_unreadable=False)
        if self.state.settings.given_cache != cache:
            self.state = ModuleState(dataclasses.replace(self._settings, given_cache=cache))
            shutil.rmtree(self._folder, ignore_errors=True)
        return loaders.make_dataset(self.state, "train")

    def bytes_a_sample(self, copies: float) -> float:
        """The disk space of a sample and of so many offline copies."""
        return self._bytes_a_record(self.state.prepared().whole) + copies * self._bytes_a_record(self.state.copies())

    def _bytes_a_record(self, samples: Samples | None) -> float:
        """The disk space of one record in a full-size shard, without the headers that dominate a trial's small ones."""
        storage = self.state.settings.given_cache.storage
        if not isinstance(samples, ShardSamples) or storage is None:
            return 0
        shards = samples.places(np.arange(len(samples.index)))[0].tolist()
        sizes = [size_of(samples.record(row)) for row in range(len(shards))]
        like = [samples.record(row) for row, shard in enumerate(shards) if shard == shards[0]][:_SIZING_RECORDS]
        return space_for_one(storage, sum(sizes) / len(sizes), like)

    def given_workers(self, scale: float, batch_size: int) -> int:
        """The number of workers that the user's settings give, on a split `scale` times the size of the subset."""
        epoch = self._options.samples_per_epoch or round(scale * len(self.state.prepared().splits["train"]))
        options = dataclasses.replace(self._options, samples_per_epoch=epoch)
        self.state.set_loading(batch_size=batch_size, options=options)
        return loaders.workers(self.state, "train")

    def speed(self, workers: int, batch_size: int, seconds: float) -> Speed:
        """Measures the steady-state speed. Each worker's first batches, which pay for its start, are not timed."""
        options, round_size = dataclasses.replace(self._settings.options, num_workers=workers), max(1, workers)
        self.state.set_loading(batch_size=batch_size, options=options)
        loader = loaders.make_loader(self.state, "train", "train")
        with contextlib.closing(iter(loader)) as batches:
            for _ in itertools.islice(batches, round_size * (options.prefetch_factor + 1)):
                pass
            started, cpu, count = time.perf_counter(), time.process_time(), 0
            for count, _ in enumerate(batches, 1):
                if count % round_size == 0 and time.perf_counter() - started >= seconds:
                    break
            samples = count * batch_size
            return Speed(samples / (time.perf_counter() - started), (time.process_time() - cpu) / samples)
