"""Staging: copies shards from a slow shared disk to the node's own in the background, and reads each copy once there.

A copy is checked before it gets its name, and its table goes last, so a reader has only to see that the table exists.
"""

import itertools
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_lazydata.core.arrayfile import hash_of
from lightning_lazydata.core.locks import locked
from lightning_lazydata.core.system import free_disk
from lightning_lazydata.errors import LazyDataError, byte_size, counted, log
from lightning_lazydata.shards.format import is_whole, remove, size_in
from lightning_lazydata.shards.locators import Locator
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.storage.base import Record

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
        self.copier: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StagedReader, (self.locator, self._local_dir)

    def read(self, shard: int, row: int) -> Record:
        if shard not in self._sound and os.path.exists(self._tables[shard]):
            self._sound[shard] = True
        if self._sound.get(shard):
            try:
                return self._local.read(shard, row)
            except LazyDataError:
                # Scratch disks get purged.
                self._sound[shard] = False
        return super().read(shard, row)

    def start(self) -> None:
        """Starts copying, unless it has begun. Of a node's processes, one copies, and another goes on if that dies."""
        if self.copier is None:
            self.copier = threading.Thread(target=self._stage, name="lazydata-staging", daemon=True)
            self.copier.start()

    def _stage(self) -> None:
        errors: list[OSError] = []
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with locked(self._folder / "staging.lock"):
                remove(self._folder / "partial")
                missing = [shard for shard in range(len(self._files)) if not self._is_staged(shard)]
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

    def _is_staged(self, shard: int) -> bool:
        name = self._files[shard][0].name
        return os.path.exists(self._tables[shard]) and is_whole(self._folder / name, name)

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
            remove(self._folder / file.name)
            os.replace(partial / file.name, self._folder / file.name)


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
