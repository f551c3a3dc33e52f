"""Makes an export's files available on this machine, after checking them.

A local export's shards are read where they lie. Those at a URL are fetched on demand into a folder of bounded size,
which all processes share, and from which the least recently needed are evicted.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from lightning_lazydata.errors import CacheError, LazyDataError
from lightning_lazydata.files.arrayfile import CHECKED_AT_OPEN_BYTES
from lightning_lazydata.files.cache_paths import FETCHING, FetchedPaths
from lightning_lazydata.files.locks import locked
from lightning_lazydata.shards.copying import checked_mark, copying
from lightning_lazydata.shards.format import checksum, flush_to_disk, size_in
from lightning_lazydata.shards.manifest import NAME, checksum_in
from lightning_lazydata.shards.transfer import ExportLocation
from lightning_lazydata.system import free_disk

T = TypeVar("T")

# Room is made for many files at a time, because that takes a listing of the folder.
_FILLED_AFTER_EVICTION = 0.9


@dataclass(frozen=True)
class ExportFiles:
    """One export's files. `folder` is its part of the cache, which may hold `limit` bytes of shards."""

    location: ExportLocation
    folder: Path
    limit: int

    @property
    def _paths(self) -> FetchedPaths:
        return FetchedPaths(self.folder)

    def open_with(self, name: str, opener: Callable[[Path], T]) -> T:
        """Calls `opener` with a local path of the file, which is fetched if need be and may be evicted afterwards."""
        if self.location.folder and not name.endswith(".index"):
            return opener(self._verified_path(self.location.folder, name))
        with contextlib.suppress(OSError):
            return self._open_if_whole(name, opener)
        try:
            with copying(self.folder / name) as partial:
                with contextlib.suppress(OSError):
                    return self._open_if_whole(name, opener)
                with self._reserve(name, partial) as file:
                    self.location.fetch(name, file)
                flush_to_disk(partial)
                # Nothing is evicted between these steps, so each fetch serves its caller however small the limit is.
                with locked(self._paths.eviction_lock):
                    os.replace(partial, self.folder / name)
                    self.touch(name)
                    return opener(self.folder / name)
        except LazyDataError:
            raise
        except OSError as error:
            raise CacheError(
                f"{self.folder} cannot take the files of {self.location.url} ({error}). Lower data.source.cache_gb, or "
                "set data.cache_dir to a folder with room."
            ) from error

    def touch(self, name: str) -> bool:
        """Marks the file as just needed, so that it is evicted last. Returns False if it has not been fetched."""
        try:
            # The kernel's own time stamps are too coarse to tell one batch from the next.
            os.utime(self.folder / name, ns=(time.time_ns(),) * 2)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def _open_if_whole(self, name: str, opener: Callable[[Path], T]) -> T:
        # Reading a map past the end of its file would kill the process.
        if (self.folder / name).stat().st_size != size_in(name):
            raise FileNotFoundError(name)
        is_checked = name.endswith(".index") and size_in(name) <= CHECKED_AT_OPEN_BYTES
        if is_checked and checksum(self.folder / name) != checksum_in(name):
            raise FileNotFoundError(name)
        return opener(self.folder / name)

    def _verified_path(self, export: Path, name: str) -> Path:
        """The path of a local export's file. Its checksum is verified once, and again whenever its stamp changes."""
        try:
            mark = checked_mark(path := export / name, self.folder)
        except FileNotFoundError as error:
            raise self.location.missing_file(name) from error
        if not mark.exists():
            self.location.fetch(name, None)
            with contextlib.suppress(OSError):
                mark.touch()
        return path

    def _reserve(self, name: str, partial: Path) -> IO[bytes]:
        """Opens `partial` at its full size, which counts against the limit from now on.

        If other fetches in progress take up the limit, it waits for them.
        """
        while True:
            with locked(self._paths.eviction_lock):
                if name.endswith(".index") or self._claim(size_in(name)):
                    file = open(partial, "xb")  # noqa: SIM115
                    file.truncate(size_in(name))
                    return file
            time.sleep(0.02)

    def _claim(self, size: int) -> bool:
        """Reserves `size` bytes of the limit, evicting files if need be. Returns False if there is no room yet."""
        # The count is never too low: what a killed process or a user removes is found at the next eviction.
        counter = self._paths.bytes_used
        try:
            used = int(counter.read_text())
        except (OSError, ValueError):
            used = self.limit
        if used + size > self.limit:
            used = self._evict(min(self.limit - size, int(self.limit * _FILLED_AFTER_EVICTION)))
        if fits := used + size <= self.limit:
            counter.write_text(str(used + size))
        return fits

    def _evict(self, target: int) -> int:
        """Removes the files that were needed longest ago, and returns the bytes that are left."""
        files = sorted(_shard_files(self.folder))
        used = sum(size for _, size, _ in files)
        for _, size, name in files:
            if used <= target:
                break
            # Only a process that died leaves a partial file whose lock is free.
            lock = locked(self._paths.fetch_lock(name), 0) if name.endswith(FETCHING) else contextlib.nullcontext()
            with contextlib.suppress(TimeoutError), lock:
                # Windows keeps a file that is still mapped, until a later eviction.
                with contextlib.suppress(PermissionError):
                    (self.folder / name).unlink(missing_ok=True)
                used -= size
        return used


def _shard_files(folder: Path) -> Iterator[tuple[int, int, str]]:
    """The modification time, size and name of each shard's file in the folder, whole or partial."""
    for name in os.listdir(folder) if folder.is_dir() else ():
        if (match := NAME.match(name.removesuffix(FETCHING))) and match[1] != "index":
            with contextlib.suppress(FileNotFoundError):
                status = (folder / name).stat()
                yield status.st_mtime_ns, status.st_size, name


def default_limit(folder: Path) -> int:
    """Half of the disk's free space, counting as free what the folder holds already."""
    return (free_disk(folder) + sum(size for _, size, _ in _shard_files(folder))) // 2
