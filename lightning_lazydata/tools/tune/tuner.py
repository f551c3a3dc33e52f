"""Runs `tune`: measures, on a subset and within a time limit, where loading is slow and which settings are faster."""

import contextlib
import logging
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from lightning_lazydata import system
from lightning_lazydata.batching import dry_run
from lightning_lazydata.cache.recipe import recipe_of
from lightning_lazydata.cache.store import Store
from lightning_lazydata.errors import ConfigError, LazyDataWarning, MissingExtraError, log
from lightning_lazydata.shards.format import TABLE, size_in
from lightning_lazydata.state.listing import draft_listing, scan_source
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.storage.parse import STORAGES, name_of, parse_storage
from lightning_lazydata.system import free_disk
from lightning_lazydata.tools.subset import Part, at_random
from lightning_lazydata.tools.tune import timing, tune_report
from lightning_lazydata.tools.tune.timing import StepTime
from lightning_lazydata.tools.tune.trials import TrialRunner
from lightning_lazydata.tools.tune.tune_report import Trial, TuneReport, advise, bottleneck, choices, with_best_workers

MOST_SAMPLED = 2048
#: The share of the time limit that one trial takes.
TRIAL_SHARE = 1 / 40
# A build preprocesses about this many extra samples, for its estimate and its check for randomness.
_EXTRA_SAMPLES = 20
# The rest of the RAM is for the model and the workers.
_CACHE_SHARE_OF_RAM = 0.8
_NO_TIME = "for lack of time (raise --seconds)"


def tune(settings: Settings, seconds: float, listed: Collection[str]) -> TuneReport:
    """Runs the trials, without touching the real cache. `listed` names the arguments in the user's config."""
    if "train" in settings.streams or not settings.has_index:
        raise ConfigError(
            "tune draws a sample at random, which a stream does not allow. To see whether training waits for it, use "
            "the DataMonitor callback."
        )
    with tempfile.TemporaryDirectory(prefix="lazydata-tune-") as folder:
        tuner = _Tuner(settings, seconds, Path(folder, "cache"))
        log.info("measuring, for up to %g s", seconds)
        with _quiet():
            return tuner.run(listed)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences logs and warnings, which would be about the trial caches and not the user's."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=LazyDataWarning):
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield
    finally:
        log.setLevel(level)


class _Tuner:
    """One run of `tune`: picks a subset, times each step, then tries worker counts, storages and codecs."""

    def __init__(self, settings: Settings, seconds: float, folder: Path) -> None:
        self._deadline, self._trial_seconds = time.monotonic() + seconds, seconds * TRIAL_SHARE
        self._settings, self._batch_size = settings, settings.batch_size
        # Copies are cached even for a source that is read in place.
        self._cache = settings.given_cache if settings.pipeline.offline else settings.cache
        self._in_place = settings.source.in_place and not (settings.pipeline.fixed or settings.pipeline.offline)
        self._left_out: dict[str, str] = {}
        #: The storages and codecs that have been tried, by their names.
        self._formats: dict[tuple[str, str], tuple[Storage | None, Codec]] = {}
        #: The CPU seconds that receiving a sample from a worker has taken.
        self._receiving: list[float] = []
        self._longest_trial = 0.0

        listing = draft_listing(settings, scan_source(settings, Trained()))
        # Listing millions of files can use up the time limit, so keep at least half of it for measuring.
        self._deadline = max(self._deadline, time.monotonic() + seconds / 2)
        index, (split, rows) = listing.index, next(iter(listing.splits.rows.items()))
        self._stage, self._count, self._in_split = "train" if split == "train" else "eval", len(index), len(rows)
        self._subset = timing.time_subset(settings, index, rows[at_random(len(rows), MOST_SAMPLED)], seconds)
        self._steps = self._subset.watch.times(timing.ONCE if self._cache.storage else timing.EACH_EPOCH)
        self._preprocess_seconds = sum(step.microseconds for step in self._steps) / 1e6
        self._build_seconds = self._preprocess_seconds * (len(self._subset.rows) + _EXTRA_SAMPLES)
        self._runner = TrialRunner(settings, Part(settings.source, index, self._subset.rows), self._stage, folder)

    def run(self, listed: Collection[str]) -> TuneReport:
        trials: list[Trial] = []
        chosen: list[Trial] = []
        if self._has_time(self._build_seconds):
            trials = self._try_workers(self._time_live_steps())
            [base] = self._confirmed(trials, 0, lambda: [with_best_workers(trials, min(self._receiving, default=0))])
            at, first_format = trials.index(base), len(trials)
            trials += [] if self._in_place else self._try_formats(base.workers)
            chosen = self._confirmed(trials, at, lambda: choices(trials[at], trials[first_format:]))
        else:
            self._left_out["the loader"] = _NO_TIME
        if self._receiving:
            when = timing.EACH_EPOCH if trials[0].workers else timing.WITH_WORKERS
            self._steps.append(StepTime(timing.HAND_OVER, when, 1e6 * min(self._receiving)))
        steps = sorted(self._steps, key=lambda step: step.when == timing.ON_DEVICE)
        advice = [advise(trials[0], trial, self._count, listed) for trial in chosen if trial is not trials[0]]
        sizes = self._count, len(self._subset.rows), self._batch_size
        return TuneReport(*sizes, steps, bottleneck(steps, not self._in_place), trials, self._left_out, advice)

    def _has_time(self, seconds: float) -> bool:
        return time.monotonic() + seconds < self._deadline

    def _time_live_steps(self) -> int:
        """Times the steps that run each epoch. Returns the size of a batch in bytes."""
        dataset = self._runner.use(self._cache.storage, self._cache.codec)
        started = time.monotonic()
        collator = dataset.collator
        batch_bytes = self._batch_size * dry_run.sample_bytes(collator, dataset.rows, dataset.image_format)
        # A trial needs several batches, so where one would take seconds they are made smaller.
        once = time.monotonic()
        dry_run.sample_bytes(collator, dataset.rows, dataset.image_format)
        each = min(once - started, time.monotonic() - once)
        self._batch_size = max(1, min(self._batch_size, int(self._trial_seconds / 4 / max(each, 1e-6))))
        cached = self._cache.storage is not None
        live = timing.live_times(dataset, self._stage, cached, self._batch_size, self._trial_seconds)
        # An in-place source is read a batch at a time and not decoded, so the earlier timings do not apply.
        self._steps = live if self._in_place else self._steps + live
        if self._stage == "train":
            self._steps += timing.batch_times(dataset, self._settings.pipeline.batch_steps, self._batch_size)
        return batch_bytes

    def _try_workers(self, batch_bytes: int) -> list[Trial]:
        options, cpus = self._settings.options, system.usable_cpus()
        yours = self._runner.given_workers(self._in_split / len(self._subset.rows), self._settings.batch_size)
        storage, codec = self._cache.storage, self._cache.codec
        trials = [self._trial(yours, storage, codec)]
        in_flight = (options.prefetch_factor + 2) * batch_bytes
        forked = system.process_context(options.multiprocessing_context).get_start_method() == "fork"
        counts = {0, cpus, *(2**power for power in range(cpus.bit_length()))} if system.can_start_workers() else set()
        for count in sorted(counts - {yours}):
            name = f"workers {count}"
            if count * (in_flight + (0 if forked else system.SPAWNED_WORKER_BYTES)) > system.usable_memory() / 4:
                self._left_out[name] = "as they would take over a quarter of the RAM"
            elif os.path.isdir("/dev/shm") and count * in_flight > shutil.disk_usage("/dev/shm").free:
                self._left_out[name] = "as their batches would not fit in /dev/shm"
            elif not self._has_time(self._longest_trial):
                self._left_out[name] = _NO_TIME
            else:
                trials.append(self._trial(count, storage, codec))
        return trials

    def _try_formats(self, workers: int) -> list[Trial]:
        """Tries storages and codecs. Those that differ most come first, in case the time runs out."""
        dtype = self._subset.image_dtype
        codecs = [] if dtype is None else ["float16"] if dtype.kind == "f" else ["jpeg", "png"]
        lossy = name_of(self._cache.codec) if self._cache.codec.lossy else "raw"
        names = [("memmap", "raw"), *(("memmap", codec) for codec in codecs), ("none", "raw")]
        trials = []
        for storage_name, codec_name in [*names, *((storage, lossy) for storage in STORAGES)]:
            name = storage_name if codec_name == lossy else f"{storage_name} with {codec_name}"
            if (storage_name, codec_name) in self._formats:
                continue
            # With no storage, the trial's own batches are preprocessed too. Two more trials confirm the winner.
            live_seconds = self._preprocess_seconds * 5 * self._batch_size if storage_name == "none" else 0
            if not self._has_time(self._build_seconds + live_seconds + 3 * self._longest_trial):
                self._left_out[name] = _NO_TIME
                continue
            # The user's codec keeps its options.
            codec = self._cache.codec if codec_name == name_of(self._cache.codec) else codec_name
            try:
                trials.append(self._trial(workers, *parse_storage(storage_name, codec)))
            except MissingExtraError:
                self._left_out[name] = "as its package is not installed"
            except ConfigError:
                self._left_out[name] = "as it cannot hold these samples"
        return trials

    def _confirmed(self, trials: list[Trial], baseline: int, choose: Callable[[], list[Trial]]) -> list[Trial]:
        """Measures each winner and the baseline again, then chooses: the best short trial may just have been lucky."""
        remeasured: set[int] = set()
        while winners := {trials.index(trial) for trial in choose()} - remeasured - {baseline}:
            for position in sorted((winners | {baseline}) - remeasured):
                old = trials[position]
                if self._has_time(self._longest_trial):
                    trials[position] = self._trial(old.workers, *self._formats[old.storage, old.codec])
                remeasured.add(position)
        return choose()

    def _written(self, storage: Storage) -> int:
        """The bytes of the user's own cache that are on the disk already."""
        recipe = recipe_of(self._settings.preprocessor(), storage)
        shards = Store.generations(self._cache.folder, recipe, storage)[0].shard_folder
        return sum(size_in(table.name) for table in shards.glob(f"*-*-*{TABLE}"))

    def _trial(self, workers: int, storage: Storage | None, codec: Codec) -> Trial:
        started = time.monotonic()
        self._runner.use(storage, codec)
        speed = self._runner.speed(workers, self._batch_size, self._trial_seconds)
        self._longest_trial = max(self._longest_trial, time.monotonic() - started)
        names = name_of(storage), name_of(codec)
        self._formats[names] = storage, codec
        yours = self._cache
        if workers and storage is yours.storage:
            self._receiving.append(speed.receiving_seconds)
        copies = (self._settings.pipeline.copies or 0) * self._in_split / self._count
        size = round(self._count * (self._runner.bytes_a_sample(copies) if storage else self._subset.source_bytes))
        obstacle = None
        if storage and size > free_disk(yours.folder) + (self._written(storage) if storage is yours.storage else 0):
            obstacle = tune_report.TOO_LARGE_FOR_DISK
        elif size > _CACHE_SHARE_OF_RAM * system.usable_memory():
            obstacle = tune_report.TOO_LARGE_FOR_RAM
        changes_pixels = codec is not yours.codec and (codec.lossy or yours.codec.lossy)
        return Trial(workers, *names, speed.samples_per_second, size, obstacle, changes_pixels)
