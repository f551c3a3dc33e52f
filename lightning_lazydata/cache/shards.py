"""A shard is a storage's file, and a table beside it with a row for each record.

Its name is `<hash of the table>-<bytes>-<checksum>`, so a listing of the folder tells whether it is whole. The table
has each record's `digest`, and for each field its `dtype`, `shape` and, if the file can be mapped, `offset`.
"""

import os
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.arrayfile import write_array
from lightning_lazydata.errors import CacheError, LazyDataError, byte_size
from lightning_lazydata.storage.base import Record, Storage
from lightning_lazydata.storage.parse import STORAGES, name_of
from lightning_lazydata.system import free_disk, nearest_existing

DIGEST = np.dtype("S16")
TABLE = ".rows.npy"


@dataclass(frozen=True)
class Draft:
    """A shard that is written, under a temporary name, and has yet to be committed."""

    name: str
    data: Path
    table: Path


def write_draft(folder: Path, storage: Storage, digests: Sequence[bytes], records: Sequence[Record]) -> Draft:
    stem = uuid.uuid4().hex
    data, table_path = folder / f"{stem}{storage.suffix}", folder / f"{stem}{TABLE}"
    try:
        offsets = storage.write(data, records)
        columns: dict[str, Any] = {"digest": np.array(digests, DIGEST)}
        for field, first in records[0].items():
            columns[f"{field}:dtype"] = np.full(len(records), first.dtype.str, "S8")
            columns[f"{field}:shape"] = np.array([record[field].shape for record in records], np.int64)
            if offsets is not None:
                columns[f"{field}:offset"] = np.asarray(offsets[field], np.int64)
        table = np.zeros(len(records), [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
        for name, column in columns.items():
            table[name] = column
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
    existing = nearest_existing(folder)
    return CacheError(
        f"The cache cannot be written in {existing}, which has {byte_size(free_disk(existing))} free: "
        f"{error}. Finished shards are kept. Free some space, or set data.cache_dir to a folder that can be written."
    )


def table_hash(table: Any) -> str:
    return xxhash.xxh3_64_hexdigest(table.tobytes())


def files_of(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


def size_of(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    with os.scandir(path) as files:
        return sum(file.stat().st_size for file in files)


def checksum(path: Path) -> str:
    """XXH3-64 of the file, or of a folder's files in the order of their names."""
    hasher, buffer = xxhash.xxh3_64(), memoryview(bytearray(1 << 18))
    for part in files_of(path):
        with open(part, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                hasher.update(buffer[:count])
    return hasher.hexdigest()


def size_in(name: str) -> int:
    return int(name.split("-")[1])


def is_whole(path: Path, name: str) -> bool:
    try:
        return size_of(path) == size_in(name)
    except OSError:
        return False


def is_intact(path: Path, name: str) -> bool:
    return is_whole(path, name) and checksum(path) == name.split("-")[2]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
