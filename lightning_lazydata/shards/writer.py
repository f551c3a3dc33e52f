"""Writes records into shards, for a cache or for an export."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from lightning_lazydata.errors import CacheError, LazyDataError, byte_size
from lightning_lazydata.files.arrayfile import write_array
from lightning_lazydata.shards.format import TABLE, checksum, make_table, size_of, table_hash
from lightning_lazydata.storage.base import Record, Storage, schema
from lightning_lazydata.storage.parse import STORAGES, name_of
from lightning_lazydata.system import free_disk, nearest_existing

Key = TypeVar("Key")

_TABLE_ROW_BYTES = 40


@dataclass(frozen=True)
class Draft:
    """A shard whose files are written under temporary names. `name` is the one that it will have in a cache."""

    name: str
    data: Path
    table: Path


class ShardWriter(Generic[Key]):
    """Buffers records, and writes them into `folder` as one draft for each set of fields and dtypes.

    It writes when it holds `most_bytes`, and on `flush`. `written` gets each draft with the keys of its rows.
    """

    def __init__(
        self, folder: Path, storage: Storage, most_bytes: int, written: Callable[[Draft, list[Key]], None]
    ) -> None:
        self._folder, self._storage, self._most_bytes, self._written = folder, storage, most_bytes, written
        self._buffers: dict[Hashable, dict[Key, tuple[bytes, Record]]] = {}
        self._buffered_bytes = 0

    def add(self, key: Key, record: Record, digest: bytes = b"") -> None:
        """The record is not copied. It replaces a buffered one with the same key."""
        self._buffers.setdefault(schema(record), {})[key] = digest, record
        self._buffered_bytes += _TABLE_ROW_BYTES + sum(array.nbytes for array in record.values())
        self.flush(self._most_bytes)

    def flush(self, least_bytes: int = 0) -> None:
        """Writes what is buffered, unless that is less than `least_bytes`."""
        if self._buffered_bytes < least_bytes:
            return
        for buffer in self._buffers.values():
            digests, records = map(list, zip(*buffer.values(), strict=True))
            self._written(write_draft(self._folder, self._storage, digests, records), list(buffer))
        self._buffers, self._buffered_bytes = {}, 0


def write_draft(folder: Path, storage: Storage, digests: Sequence[bytes], records: Sequence[Record]) -> Draft:
    """Writes one shard. The records must agree in their fields and dtypes."""
    stem = uuid.uuid4().hex
    data, table_path = folder / f"{stem}{storage.suffix}", folder / f"{stem}{TABLE}"
    try:
        table = make_table(digests, records, storage.write(data, records))
        with open(table_path, "wb") as file:
            write_array(file, table)
        return Draft(f"{table_hash(table)}-{size_of(data)}-{checksum(data)}", data, table_path)
    except (LazyDataError, MemoryError):
        raise
    except Exception as error:
        # torch and lmdb report a full disk as errors of their own.
        if isinstance(error, OSError) or name_of(storage) in STORAGES:
            raise write_failure(folder, error) from error
        raise CacheError(
            f"data.storage: {name_of(storage)}.write failed with {type(error).__name__}: {error}. Mend the class."
        ) from error


def write_failure(folder: Path, error: Exception) -> CacheError:
    """The error to raise when a write into the cache has failed."""
    existing = nearest_existing(folder)
    return CacheError(
        f"The cache cannot be written in {existing}, which has {byte_size(free_disk(existing))} free: "
        f"{error}. Finished shards are kept. Free some space, or set data.cache_dir to a folder that can be written."
    )
