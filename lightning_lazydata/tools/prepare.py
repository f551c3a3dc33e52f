"""`lazydata prepare`: reports the cache's state, estimates the remaining work, and builds the cache."""

import dataclasses
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.cache.build.shards import workers_for
from lightning_lazydata.cache.build.trial import TABLE_BYTES, TRIAL_SAMPLES, estimate_build, evenly_spaced, try_storage
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.store import ABSENT, RecordLocations
from lightning_lazydata.cache.sync import CacheSync, without_stamps
from lightning_lazydata.errors import byte_size, counted, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.cache_paths import StorePaths
from lightning_lazydata.index.index import Index
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.samples.copies import CachedCopies, CopySource, Offline
from lightning_lazydata.samples.stored import LiveSamples, Samples
from lightning_lazydata.shards import format as shards
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.base import Record, Storage
from lightning_lazydata.storage.parse import name_of
from lightning_lazydata.tools.text import duration


@dataclass(frozen=True)
class CacheState:
    """Where the cache is, its format and size, and how many samples it holds and lacks."""

    storage: str = "none"
    codec: str = "raw"
    folder: Path | None = None
    #: complete, partial, not built, or none if nothing is cached.
    state: str = "none"
    cached: int = 0
    to_build: int = 0
    unreadable: int = 0
    #: The size of the shards that hold this data.
    bytes: int = 0
    why_none: str | None = None

    def __str__(self) -> str:
        if self.why_none:
            return f"There is no cache: {self.why_none}."
        counts = {"cached": self.cached, "to build": self.to_build, "unreadable": self.unreadable}
        parts = [f"{count:,} {what}" for what, count in counts.items() if count]
        size = f", {byte_size(self.bytes)}" if self.bytes else ""
        return f"Cache: {self.state} ({', '.join(parts)}){size}, {self.storage} with {self.codec}, in {self.folder}"


def _caches(cache: CacheState, copies: CacheState | None) -> str:
    return f"{cache}\n{str(copies).replace('Cache', 'Offline copies', 1)}" if copies else str(cache)


@dataclass(frozen=True)
class BuildPlan:
    """The report of `lazydata prepare --dry-run`: the work to do, and its estimated size and time."""

    cache: CacheState
    #: The cache of offline copies, if there is one.
    copies: CacheState | None = None
    work: str | None = None
    #: Estimates from a few samples.
    bytes: int = 0
    seconds: float = 0.0
    processes: int = 0
    free_bytes: int | None = None

    @property
    def failed(self) -> bool:
        return self.free_bytes is not None and self.bytes > self.free_bytes

    def __str__(self) -> str:
        caches = _caches(self.cache, self.copies)
        if self.work is None:
            return f"{caches}\nNothing to do."
        room = "That does NOT fit in" if self.failed else "The disk has"
        return (
            f"{caches}\nTo do: {self.work}.\nAbout {byte_size(self.bytes)} and {duration(self.seconds)}, "
            f"{self.processes} at a time. {room} {byte_size(self.free_bytes or 0)} free. Nothing was built."
        )


@dataclass(frozen=True)
class PrepareReport:
    """The report of `lazydata prepare`."""

    cache: CacheState
    copies: CacheState | None
    seconds: float
    #: The keys that `on_error=skip` left out, each with its reason.
    skipped: dict[str, str]

    def __str__(self) -> str:
        skipped = f" Left out as unreadable: {some(list(self.skipped))}." if self.skipped else ""
        return f"{_caches(self.cache, self.copies)}\nReady in {duration(self.seconds)}.{skipped}"


def space_for_one(storage: Storage, record_bytes: float, like: list[Record]) -> float:
    """The disk space that a record takes in a large shard."""
    with tempfile.TemporaryDirectory(prefix="lazydata-") as folder:
        return record_bytes * try_storage(storage, like, Path(folder)) + TABLE_BYTES


def no_cache(settings: Settings) -> CacheState:
    in_place = not settings.has_index or settings.given_cache.storage or isinstance(settings.source, Exported)
    return CacheState(why_none="this source is read where it lies" if in_place else "the storage is none")


def look(cache: Cache, preprocessor: Preprocessor, index: Index) -> tuple[CacheState, RecordLocations, str]:
    """The cache's state, where its records are, and why it lacks the others. Nothing is written."""
    assert cache.storage
    store, found, work = CacheSync(preprocessor, cache.storage, index, cache.folder).dry_run()
    counts = int((found.shard != ABSENT).sum()), len(found.missing()), len(found.unreadable)
    return _state(cache, store.folder, found.names, *counts), found, work


def _state(cache: Cache, folder: Path, names: list[str], cached: int, to_build: int, unreadable: int) -> CacheState:
    """The state of the store in this folder, of which the shards with these names are in use."""
    assert cache.storage
    files = (StorePaths(folder).shard(name, end) for name in names for end in (cache.storage.suffix, shards.TABLE))
    state, size = "complete" if not to_build else "partial" if cached else "not built", sum(map(shards.size_of, files))
    return CacheState(name_of(cache.storage), name_of(cache.codec), folder, state, cached, to_build, unreadable, size)


def plan(module: ModuleState) -> BuildPlan:
    """What `prepare` would do. Nothing is built."""
    settings, cache, offline = module.settings, module.settings.cache, module.settings.offline
    result, has_copies = BuildPlan(no_cache(settings)), offline and offline.is_cached
    if not (cache.storage or has_copies):
        return result
    listing, preprocessor = module.list_anew(), settings.preprocessor()
    index, missing, unreadable = listing.index, np.zeros(0, int), listing.index.meta.unreadable
    if cache.storage:
        state, found, work = look(cache, preprocessor, index)
        missing, unreadable = found.missing(), found.unreadable
        result = _with_work(BuildPlan(state), cache, preprocessor, index, missing, len(missing), work)
        assert state.folder
        index = without_stamps(index, _shard=found.shard, _row=found.row)
        index = index.with_meta(store=state.folder.name, shards=found.names)
    rows = np.setdiff1d(np.asarray(listing.splits.rows.get("train", ()), np.int64), list(unreadable))
    if not (offline and has_copies and len(rows)):
        return result
    if len(cached := np.setdiff1d(rows, missing)):
        return _with_copies(result, offline, cache.open(settings.source, preprocessor.stage, index), cached, len(rows))
    tried = evenly_spaced(rows, TRIAL_SAMPLES)
    return _with_copies(result, offline, LiveSamples(listing.index, preprocessor), tried, len(rows))


def _with_copies(plan: BuildPlan, offline: Offline, samples: Samples, rows: Array, count: int) -> BuildPlan:
    """Adds to the plan the offline copies of `count` samples. Only those of `rows` are looked for in the cache."""
    source = CopySource(offline.source, samples, rows, offline.copies)
    preprocessor, index = Preprocessor(source, offline.stage, offline.cache.codec), source.scan()
    state, found, work = look(offline.cache, preprocessor, index)
    if len(rows) < count:
        assert state.folder
        to_build = count * offline.copies - state.cached - state.unreadable
        state = _state(offline.cache, state.folder, found.names, state.cached, to_build, state.unreadable)
        work = f"offline copies: building {counted(to_build, 'sample')}"
    plan = dataclasses.replace(plan, copies=state)
    return _with_work(plan, offline.cache, preprocessor, index, np.arange(len(index)), state.to_build, work)


def _with_work(
    plan: BuildPlan, cache: Cache, preprocessor: Preprocessor, index: Index, like: Array, count: int, work: str
) -> BuildPlan:
    """Adds to the plan the size and time of `count` samples, estimated from a few of the rows in `like`."""
    if not count:
        return plan
    assert cache.storage
    estimate = estimate_build(preprocessor, index, like)
    processes = max(1, workers_for(cache.executor, estimate, count))
    # More local processes than CPUs are no faster.
    speedup = min(processes, system.usable_cpus()) if isinstance(cache.executor.backend, int) else processes
    return dataclasses.replace(
        plan,
        work=f"{plan.work}; {work}" if plan.work else work,
        bytes=plan.bytes + round(count * space_for_one(cache.storage, estimate.record_bytes, estimate.records)),
        seconds=plan.seconds + estimate.seconds * count / speedup,
        processes=max(plan.processes, processes),
        free_bytes=system.free_disk(cache.folder),
    )


def prepare(module: ModuleState) -> PrepareReport:
    started, settings = time.monotonic(), module.settings
    module.prepare()
    state, skipped, copies = no_cache(settings), module.prepared().skipped if module.is_prepared else {}, None
    if settings.cache.storage:
        state = _built(settings.cache, module.prepared().whole.index)
    if settings.has_index and isinstance(made := module.copies(), CachedCopies):
        copies = _built(settings.given_cache, made.stored.index)
    return PrepareReport(state, copies, time.monotonic() - started, skipped)


def _built(cache: Cache, index: Index) -> CacheState:
    meta, unreadable = index.meta, len(index.meta.unreadable)
    return _state(cache, cache.folder / str(meta.store), meta.shards, len(index) - unreadable, 0, unreadable)
