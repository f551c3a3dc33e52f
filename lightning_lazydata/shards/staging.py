"""Staging: copies shards from a slow shared disk to the node's own in the background, and then reads the copies."""

import contextlib
import os
import shutil
import threading
from pathlib import Path
from typing import Any

from lightning_lazydata.errors import LazyDataError, counted, log
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.shards.copying import CopyThreads, checked_mark, copying
from lightning_lazydata.shards.format import flush_to_disk, remove, size_of
from lightning_lazydata.shards.locators import Locator
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.storage.base import Record
from lightning_lazydata.system import free_disk

#: What staging leaves free on the local disk.
RESERVE_BYTES = 10**9


class StagedReader(ShardReader):
    """Reads each shard from below `local_dir` if it has been copied there, and else from where `locator` has it."""

    def __init__(self, locator: Locator, local_dir: Path) -> None:
        super().__init__(locator)
        files = locator.files()
        self._local_dir, self._origin = local_dir, files[0][0].parent
        self._folder = local_dir / hash_of(str(self._origin))
        self._local = ShardReader(locator.moved_to(self._folder))
        self._names = [(data.name, table.name) for data, table in files]
        self._failure: OSError | None = None
        #: Whether a shard's copy can be read, for those that have one.
        self._sound: dict[int, bool] = {}
        self._copier: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StagedReader, (self.locator, self._local_dir)

    def read(self, shard: int, row: int) -> Record:
        if shard not in self._sound and all(map(self._is_staged, self._names[shard])):
            self._sound[shard] = True
        if self._sound.get(shard):
            try:
                return self._local.read(shard, row)
            except LazyDataError:
                # Scratch disks get purged.
                self._sound[shard] = False
        return super().read(shard, row)

    def start(self, after: threading.Thread | None) -> threading.Thread:
        """Starts the thread that copies, which waits for `after` to end. A node's processes share the work."""
        if self._copier is None:
            self._copier = threading.Thread(target=self._stage, args=(after,), name="lazydata-staging", daemon=True)
            self._copier.start()
        return self._copier

    def _stage(self, after: threading.Thread | None) -> None:
        if after:
            after.join()
        threads = CopyThreads(self._copy_file)
        missing = [name for names in self._names for name in names if not self._is_staged(name)]
        for name in missing:
            threads.request(name)
        threads.close(wait=True)
        if self._failure:
            log.warning("staging in %s has stopped, and training goes on without it: %s", self._folder, self._failure)
        elif missing:
            log.info("staged %s in %s", counted(len(self._names), "shard"), self._folder)

    def _is_staged(self, name: str) -> bool:
        # The first test is the quick one, which every read makes until the copy is there.
        with contextlib.suppress(OSError):
            return os.path.exists(f"{self._folder}/{name}") and checked_mark(self._folder / name, self._folder).exists()
        return False

    def _copy_file(self, name: str) -> None:
        original, target = self._origin / name, self._folder / name
        try:
            with copying(target) as partial:
                if self._failure or self._is_staged(name):
                    return
                remove(target)
                if free_disk(self._folder) - size_of(original) < RESERVE_BYTES:
                    raise OSError("some shards did not fit. Set data.local_cache_dir to a larger disk.")
                _copy(original, partial)
                if not self.locator.is_intact(partial, name):
                    log.warning("the copy of %s fails its checksum, so that shard is read where it lies", original)
                    return
                flush_to_disk(partial)
                os.replace(partial, target)
                checked_mark(target, self._folder).touch()
        except OSError as error:
            self._failure = error


def _copy(original: Path, copy: Path) -> None:
    if original.is_symlink():
        raise OSError(f"{original} is a link, which may lead anywhere. Put the file itself there.")
    if original.is_dir():
        shutil.copytree(original, copy, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(original, copy)
