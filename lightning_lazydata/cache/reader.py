"""Reads records from a store's shards, with a bounded number of them open."""

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata.arrayfile import MOST_MAPPED, fields_in, map_arrays, map_file, placement_in, record_at
from lightning_lazydata.cache import shards
from lightning_lazydata.errors import CacheError
from lightning_lazydata.storage.base import Record, Shard, Storage

# Shards that are not mapped may take a quarter of the descriptors.
MOST_OPEN = min(256, os.sysconf("SC_OPEN_MAX") // 4) if hasattr(os, "sysconf") else 64

# One registry for the process: lmdb refuses to open a file twice, even in a forked child that inherited it.
_open: OrderedDict[tuple[int, ...], Shard] = OrderedDict()


def close_shards() -> None:
    while _open:
        _open.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_shards)


class Reader:
    def __init__(self, folder: Path, names: Sequence[str], storage: Storage) -> None:
        self._folder, self._names, self._storage = folder, names, storage
        self._readers: dict[int, Callable[[int], Record]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._folder, self._names, self._storage)

    def read(self, shard: int, row: int) -> Record:
        """The record's arrays, which may be read-only views of the shard."""
        if (read := self._readers.get(shard)) is None:
            if len(self._readers) >= MOST_MAPPED:
                self._readers.popitem()
            read = self._readers[shard] = self._attach(shard)
        return read(row)

    def table(self, shard: int) -> Any:
        try:
            return map_arrays(self._folder / f"{self._names[shard]}{shards.TABLE}")[0]
        except (OSError, ValueError) as error:
            raise _gone(self._folder / self._names[shard]) from error

    def _attach(self, shard: int) -> Callable[[int], Record]:
        name = self._names[shard]
        return attach(self._folder / f"{name}{self._storage.suffix}", name, self.table(shard), self._storage)


@contextlib.contextmanager
def reading(draft: shards.Draft, storage: Storage) -> Iterator[Callable[[int], Record]]:
    """The function that reads a row of a draft. Afterwards the draft is closed, and can be moved or removed."""
    try:
        yield attach(draft.data, draft.name, map_arrays(draft.table)[0], storage)
    finally:
        close_shards()


def attach(path: Path, name: str, table: Any, storage: Storage) -> Callable[[int], Record]:
    """The function that reads a row of this shard."""
    fields = fields_in(table)
    if not fields:
        return lambda row: {}
    _check_whole(path, name)
    if all(f"{field}:offset" in table.dtype.names for field in fields):
        return functools.partial(record_at, placement_in(table), map_file(path))
    status = path.stat()
    identity = status.st_dev, status.st_ino, hash(name)

    def read(row: int) -> Record:
        try:
            if identity not in _open:
                if len(_open) >= MOST_OPEN:
                    _open.popitem(last=False)[1].close()
                _check_whole(path, name)
                _open[identity] = storage.open(path)
            return _open[identity].read(row, fields)
        except (OSError, ValueError, TypeError) as error:
            raise _gone(path) from error

    return read


def _check_whole(path: Path, name: str) -> None:
    # Reading a map past the end of its file would kill the process with SIGBUS.
    if not (path.is_dir() or shards.is_whole(path, name)):
        raise _gone(path)


def _gone(path: Path) -> CacheError:
    return CacheError(f"The shard {path} was removed or damaged while in use. Run again, and it is rebuilt.")
