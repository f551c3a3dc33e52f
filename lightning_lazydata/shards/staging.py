"""Staging: copies shards from a slow shared disk to the node's own in the background, and reads each copy once there.

A copy that passes its checksum gets a mark: an empty file whose name has the copy's sizes and times. So a reader has
only to see that the mark exists, and a copy that was changed since has none.
"""

import itertools
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_lazydata.errors import LazyDataError, byte_size, counted, log
from lightning_lazydata.files.arrayfile import hash_of
from lightning_lazydata.files.locks import locked
from lightning_lazydata.shards.format import files_of, remove, size_in
from lightning_lazydata.shards.locators import Locator
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.storage.base import Record
from lightning_lazydata.system import free_disk

#: What staging leaves free on the local disk.
RESERVE_BYTES = 10**9
# One stream gets only a part of a network file system's rate.
_STREAMS = 4


class StagedReader(ShardReader):
    """Reads each shard from below `local_dir` if it has been copied there, and else from where `locator` has it."""

    def __init__(self, locator: Locator, local_dir: Path) -> None:
        super().__init__(locator)
        self._local_dir, self._files = local_dir, locator.files()
        self._folder = local_dir / hash_of(str(self._files[0][0].parent))
        self._local = ShardReader(locator.moved_to(self._folder))
        self._tables = [str(self._folder / table.name) for _, table in self._files]
        #: Whether a shard's copy can be read, for those that have one.
        self._sound: dict[int, bool] = {}
        self._copier: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StagedReader, (self.locator, self._local_dir)

    def read(self, shard: int, row: int) -> Record:
        if shard not in self._sound and self._is_staged(shard):
            self._sound[shard] = True
        if self._sound.get(shard):
            try:
                return self._local.read(shard, row)
            except LazyDataError:
                # Scratch disks get purged.
                self._sound[shard] = False
        return super().read(shard, row)

    def start(self, after: threading.Thread | None) -> threading.Thread:
        """The thread that copies, once `after` has ended. Of a node's processes, one copies at a time."""
        if self._copier is None:
            self._copier = threading.Thread(target=self._stage, args=(after,), name="lazydata-staging", daemon=True)
            self._copier.start()
        return self._copier

    def _stage(self, after: threading.Thread | None) -> None:
        if after:
            after.join()
        errors: list[OSError] = []
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with locked(self._folder / "staging.lock"):
                remove(self._folder / "partial")
                missing = [shard for shard in range(len(self._files)) if not self._is_staged(shard)]
                for file in (file for shard in missing for file in self._files[shard]):
                    remove(self._folder / file.name)
                room = free_disk(self._folder) - RESERVE_BYTES
                sizes = itertools.accumulate(size_in(self._files[shard][0].name) for shard in missing)
                fitting = [shard for shard, size in zip(missing, sizes, strict=True) if size <= room]
                # Not a pool's threads, which the program would wait for as it ends.
                work = (iter(fitting), errors)
                streams = [threading.Thread(target=self._copy_each, args=work, daemon=True) for _ in range(_STREAMS)]
                for stream in streams:
                    stream.start()
                for stream in streams:
                    stream.join()
                remove(self._folder / "partial")
            if copied := sum(map(self._is_staged, fitting)):
                log.info("staged %s in %s", counted(copied, "shard"), self._folder)
            if left := len(missing) - len(fitting):
                raise OSError(f"{counted(left, 'shard')} did not fit. Set data.local_cache_dir to a larger disk.")
        except OSError as error:
            errors.append(error)
        if errors:
            log.warning("staging in %s has stopped, and training goes on without it: %s", self._folder, errors[0])

    def _mark(self, shard: int) -> Path:
        data, table = (self._folder / file.name for file in self._files[shard])
        stamp = hash_of([(status.st_size, status.st_mtime_ns) for status in map(os.stat, (table, *files_of(data)))])
        return self._folder / f"{data.name}.{stamp}.staged"

    def _is_staged(self, shard: int) -> bool:
        try:
            # The first test is the quick one, which every read makes until the copy is there.
            return os.path.exists(self._tables[shard]) and self._mark(shard).exists()
        except OSError:
            return False

    def _copy_each(self, shards: Iterator[int], errors: list[OSError]) -> None:
        try:
            while not errors and (shard := next(shards, None)) is not None:
                # Others may fill the disk too.
                if (free := free_disk(self._folder)) < RESERVE_BYTES:
                    raise OSError(f"only {byte_size(free)} is free. Set data.local_cache_dir to a larger disk.")
                self._copy_shard(shard)
        except OSError as error:
            errors.append(error)

    def _copy_shard(self, shard: int) -> None:
        files, partial = self._files[shard], self._folder / "partial" / str(shard)
        partial.mkdir(parents=True)
        for file in files:
            _copy(file, partial / file.name)
        if not self.locator.moved_to(partial).is_intact(shard):
            log.warning("the copy of %s fails its checksum, so that shard is read where it lies", files[0])
            return
        for file in files:
            os.replace(partial / file.name, self._folder / file.name)
        self._mark(shard).touch()


def _copy(original: Path, copy: Path) -> None:
    if original.is_symlink():
        raise OSError(f"{original} is a link, which may lead anywhere. Put the file itself there.")
    if original.is_dir():
        shutil.copytree(original, copy, copy_function=shutil.copyfile)
        return
    shutil.copyfile(original, copy)
    # Without this, a power cut could leave a file that has the right size and holds zeros.
    with open(copy, "rb+", buffering=0) as written:
        os.fsync(written.fileno())
