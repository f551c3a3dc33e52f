"""`lazydata prepare`: reports the cache's state, estimates the remaining work, and builds the cache."""

import dataclasses
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from lightning_lazydata.cache.build import workers_for
from lightning_lazydata.cache.estimate import TABLE_BYTES, estimate_build, try_storage
from lightning_lazydata.cache.store import ABSENT
from lightning_lazydata.cache.sync import CacheSync
from lightning_lazydata.core import system
from lightning_lazydata.core.cache_paths import StorePaths
from lightning_lazydata.core.index import Index
from lightning_lazydata.core.sample import Array
from lightning_lazydata.errors import byte_size, some
from lightning_lazydata.loading.builder import LoaderBuilder
from lightning_lazydata.prepared import DataConfig, DataState
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.reader import Prebuilt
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
    JSON_KEYS = ("storage", "codec", "folder", "state", "cached", "to_build", "unreadable", "bytes", "why_none")

    def __str__(self) -> str:
        if self.why_none:
            return f"There is no cache: {self.why_none}."
        counts = {"cached": self.cached, "to build": self.to_build, "unreadable": self.unreadable}
        parts = [f"{count:,} {what}" for what, count in counts.items() if count]
        size = f", {byte_size(self.bytes)}" if self.bytes else ""
        return f"Cache: {self.state} ({', '.join(parts)}){size}, {self.storage} with {self.codec}, in {self.folder}"


@dataclass(frozen=True)
class BuildPlan:
    """The report of `lazydata prepare --dry-run`: the work to do, and its estimated size and time."""

    cache: CacheState
    work: str | None = None
    #: Estimates from a few samples.
    bytes: int = 0
    seconds: float = 0.0
    processes: int = 0
    free_bytes: int | None = None
    JSON_KEYS = ("cache", "work", "bytes", "seconds", "processes", "free_bytes")

    @property
    def failed(self) -> bool:
        return self.free_bytes is not None and self.bytes > self.free_bytes

    def __str__(self) -> str:
        if self.work is None:
            return f"{self.cache}\nNothing to do."
        room = "That does NOT fit in" if self.failed else "The disk has"
        return (
            f"{self.cache}\nTo do: {self.work}.\nAbout {byte_size(self.bytes)} and {duration(self.seconds)}, "
            f"{self.processes} at a time. {room} {byte_size(self.free_bytes or 0)} free. Nothing was built."
        )


@dataclass(frozen=True)
class PrepareReport:
    """The report of `lazydata prepare`."""

    cache: CacheState
    seconds: float
    #: The keys that `on_error=skip` left out, each with its reason.
    skipped: dict[str, str]
    JSON_KEYS = ("cache", "seconds", "skipped")

    def __str__(self) -> str:
        skipped = f" Left out as unreadable: {some(list(self.skipped))}." if self.skipped else ""
        return f"{self.cache}\nReady in {duration(self.seconds)}.{skipped}"


def storage_of(data: DataState) -> Storage | None:
    return data.config.cache.storage if data.has_index else None


def space_for_one(storage: Storage, record_bytes: float, like: list[Record]) -> float:
    """The disk space that a record takes in a large shard."""
    with tempfile.TemporaryDirectory(prefix="lazydata-") as folder:
        return record_bytes * try_storage(storage, like, Path(folder)) + TABLE_BYTES


def no_cache(data: DataState) -> CacheState:
    in_place = not data.has_index or data.config.given_cache.storage or isinstance(data.source, Prebuilt)
    return CacheState(why_none="this source is read where it lies" if in_place else "the storage is none")


def look(data: DataConfig, storage: Storage, index: Index) -> tuple[CacheState, Array, str]:
    """The cache's state, the rows that it lacks, and why it lacks them. Nothing is written."""
    store, found, work = CacheSync(data.preprocessor(), storage, index, data.cache.folder).dry_run()
    missing, cached = found.missing(), int((found.shard != ABSENT).sum())
    state = dataclasses.replace(
        _state_of_shards(data, storage, store.folder, found.names),
        state="complete" if not len(missing) else "partial" if cached else "not built",
        cached=cached,
        to_build=len(missing),
        unreadable=len(found.unreadable),
    )
    return state, missing, work


def _state_of_shards(data: DataConfig, storage: Storage, folder: Path, names: list[str]) -> CacheState:
    files = (StorePaths(folder).shard(name, suffix) for name in names for suffix in (storage.suffix, shards.TABLE))
    return CacheState(name_of(storage), name_of(data.cache.codec), folder, bytes=sum(map(shards.size_of, files)))


def plan(data_state: DataState) -> BuildPlan:
    if (storage := storage_of(data_state)) is None:
        return BuildPlan(no_cache(data_state))
    data, index = data_state.config, data_state.scan()[0].index
    state, missing, work = look(data, storage, index)
    if not len(missing):
        return BuildPlan(state)
    estimate = estimate_build(data.preprocessor(), index, missing)
    each = space_for_one(storage, estimate.record_bytes, estimate.records)
    seconds = estimate.seconds * len(missing)
    executor = data.cache.executor
    processes = max(1, workers_for(executor, estimate, len(missing)))
    # More local processes than CPUs are no faster.
    speedup = min(processes, system.usable_cpus()) if isinstance(executor.backend, int) else processes
    size = round(len(missing) * each)
    return BuildPlan(state, work, size, seconds / speedup, processes, system.free_disk(data.cache.folder))


def prepare(builder: LoaderBuilder) -> PrepareReport:
    started, data = time.monotonic(), builder.data
    builder.prepare()
    state, skipped = no_cache(data), data.skipped if data.is_prepared else {}
    if storage := storage_of(data):
        index = data.prepared().whole.index
        state = dataclasses.replace(
            _state_of_shards(data.config, storage, data.config.cache.folder / str(index.meta.store), index.meta.shards),
            state="complete",
            cached=len(index) - len(skipped),
            unreadable=len(skipped),
        )
    return PrepareReport(state, time.monotonic() - started, skipped)
