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

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.batching import dry_run
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.recipe import recipe_of
from lightning_lazydata.cache.store import Store
from lightning_lazydata.errors import ConfigError, LazyDataWarning, MissingExtraError, log
from lightning_lazydata.fields.sample import size_of
from lightning_lazydata.fields.scene import scenes_of
from lightning_lazydata.shards.format import TABLE, size_in
from lightning_lazydata.state.listing import list_unhashed, scan_source
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.storage.parse import CODECS, STORAGES, name_of, parse_storage
from lightning_lazydata.system import free_disk
from lightning_lazydata.tools.subset import Part, at_random
from lightning_lazydata.tools.tune import timing, tune_report
from lightning_lazydata.tools.tune.timing import StepTime
from lightning_lazydata.tools.tune.trials import TrialRunner
from lightning_lazydata.tools.tune.tune_report import Trial, TuneReport

MOST_SAMPLED, MOST_SAMPLED_BYTES = 2048, 128 << 20
# Shares of the time limit: for preprocessing the subset once, and for one trial.
_SAMPLING_SHARE, TRIAL_SHARE = 1 / 50, 1 / 40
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
        self._data, self._options, self._batch_size = settings, settings.options, settings.batch_size
        # Copies are cached even for a source that is read in place.
        self._cache = self._data.given_cache if self._data.pipeline.offline else self._data.cache
        self._left_out: dict[str, str] = {}
        self._formats: dict[tuple[str, str], tuple[Storage | None, Codec]] = {}
        self._receiving: list[float] = []
        self._longest_trial = 0.0

        data = self._data
        listing = list_unhashed(data, scan_source(data, Trained()))
        # Listing millions of files can use up the time limit, so keep at least half of it for measuring.
        self._deadline = max(self._deadline, time.monotonic() + seconds / 2)
        self._in_place = data.source.in_place and not (data.pipeline.fixed or data.pipeline.offline)
        split, rows = next(iter(listing.splits.rows.items()))
        self._stage, self._count = "train" if split == "train" else "eval", len(listing.index)
        self._in_split, self._given_batch_size = len(rows), self._batch_size
        preprocessor, watch = Preprocessor(data.source, data.pipeline.stage("fixed"), Codec()), timing.Stopwatch()
        taken, read_bytes, fixed_bytes = [], 0, 0
        sampling_deadline = time.monotonic() + seconds * _SAMPLING_SHARE
        for row, raw, sample in timing.through_fixed(
            preprocessor, data.pipeline.stage("offline"), listing.index, rows[at_random(len(rows), MOST_SAMPLED)], watch
        ):
            taken.append(row)
            sample = {**sample, **{name: scene[:1, :1] for name, scene in scenes_of(sample).items()}}
            read_bytes, fixed_bytes = read_bytes + size_of(raw), fixed_bytes + size_of(sample)
            self._image_dtype = np.asarray(sample["image"]).dtype if "image" in sample else None
            if time.monotonic() > sampling_deadline or fixed_bytes > MOST_SAMPLED_BYTES:
                break
        self._sampled, self._source_bytes = len(taken), read_bytes / len(taken)
        self._steps = watch.times(timing.ONCE if self._cache.storage else timing.EACH_EPOCH)
        self._preprocess_seconds = sum(step.microseconds for step in self._steps) / 1e6
        self._runner = TrialRunner(data, Part(data.source, listing.index, taken), self._stage, folder)

    def run(self, listed: Collection[str]) -> TuneReport:
        trials: list[Trial] = []
        chosen: list[Trial] = []
        if self._has_time(self._preprocess_seconds * (self._sampled + _EXTRA_SAMPLES)):
            trials = self._try_workers(self._time_live_steps())
            [base] = self._confirmed(
                trials, 0, lambda: [tune_report.with_best_workers(trials, min(self._receiving, default=0))]
            )
            at, first_format = trials.index(base), len(trials)
            trials += [] if self._in_place else self._try_formats(base.workers)
            chosen = self._confirmed(trials, at, lambda: tune_report.choices(trials[at], trials[first_format:]))
        else:
            self._left_out["the loader"] = _NO_TIME
        if self._receiving:
            when = timing.EACH_EPOCH if trials[0].workers else timing.WITH_WORKERS
            self._steps.append(StepTime(timing.HAND_OVER, when, 1e6 * min(self._receiving)))
        steps = sorted(self._steps, key=lambda step: step.when == timing.ON_DEVICE)
        advice = [
            tune_report.advise(trials[0], trial, self._count, listed) for trial in chosen if trial is not trials[0]
        ]
        return TuneReport(
            self._count,
            self._sampled,
            self._batch_size,
            steps,
            tune_report.bottleneck(steps, not self._in_place),
            trials,
            self._left_out,
            advice,
        )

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
            self._steps += timing.batch_times(dataset, self._data.pipeline.batch_steps, self._batch_size)
        return batch_bytes

    def _try_workers(self, batch_bytes: int) -> list[Trial]:
        options, cpus = self._options, system.usable_cpus()
        yours = self._runner.given_workers(self._in_split / self._sampled, self._given_batch_size)
        storage, codec = self._cache.storage, self._cache.codec
        trials = [self._trial(yours, storage, codec)]
        in_flight = (options.prefetch_factor + 2) * batch_bytes
        forked = system.process_context(options.multiprocessing_context).get_start_method() == "fork"
        counts = (
            sorted({0, cpus, *(2**power for power in range(cpus.bit_length()))}) if system.can_start_workers() else []
        )
        for count in (count for count in counts if count != yours):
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
        codecs = [] if self._image_dtype is None else ["float16"] if self._image_dtype.kind == "f" else ["jpeg", "png"]
        lossy = name_of(self._cache.codec) if self._cache.codec.lossy else "raw"
        names = [("memmap", "raw"), *(("memmap", codec) for codec in codecs), ("none", "raw")]
        trials = []
        for storage_name, codec_name in [*names, *((storage, lossy) for storage in STORAGES)]:
            name = storage_name if codec_name == lossy else f"{storage_name} with {codec_name}"
            if (storage_name, codec_name) in self._formats:
                continue
            build_seconds = self._preprocess_seconds * (
                self._sampled + _EXTRA_SAMPLES + (storage_name == "none") * 5 * self._batch_size
            )
            # Two more trials confirm the winner.
            if not self._has_time(3 * self._longest_trial + build_seconds):
                self._left_out[name] = _NO_TIME
                continue
            try:
                same_codec = codec_name == name_of(self._cache.codec) or codec_name not in CODECS
                trials.append(
                    self._trial(workers, *parse_storage(storage_name, self._cache.codec if same_codec else codec_name))
                )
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
        recipe = recipe_of(self._data.preprocessor(), storage)
        shards = Store.generations(self._cache.folder, recipe, storage)[0].shard_folder
        return sum(size_in(table.name) for table in shards.glob(f"*-*-*{TABLE}"))

    def _trial(self, workers: int, storage: Storage | None, codec: Codec) -> Trial:
        started = time.monotonic()
        self._runner.use(storage, codec)
        speed = self._runner.speed(workers, self._batch_size, self._trial_seconds)
        self._longest_trial = max(self._longest_trial, time.monotonic() - started)
        self._formats[name_of(storage), name_of(codec)] = storage, codec
        yours = self._cache
        if workers and storage is yours.storage:
            self._receiving.append(speed.receiving_seconds)
        copies = (self._data.pipeline.copies or 0) * self._in_split / self._count
        size = round(self._count * (self._runner.bytes_a_sample(copies) if storage else self._source_bytes))
        obstacle = None
        if storage and size > free_disk(yours.folder) + (self._written(storage) if storage is yours.storage else 0):
            obstacle = tune_report.TOO_LARGE_FOR_DISK
        elif size > _CACHE_SHARE_OF_RAM * system.usable_memory():
            obstacle = tune_report.TOO_LARGE_FOR_RAM
        changes_pixels = codec is not yours.codec and (codec.lossy or yours.codec.lossy)
        return Trial(
            workers, name_of(storage), name_of(codec), speed.samples_per_second, size, obstacle, changes_pixels
        )
