"""The `lmdb` storage: a shard is a one-file LMDB with a key for each field of each sample."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.fields.sample import as_bytes
from lightning_lazydata.storage.base import Offsets, Record, Shard, Storage
from lightning_lazydata.storage.layouts import is_large, joined, member_header, member_name, parse_member

# A value that does not fit beside its key takes whole pages, of up to 16 kB.
_MAX_OVERHEAD_BYTES = 32768


class LMDB(Storage):
    suffix = ".lmdb"

    def __init__(self) -> None:
        config.extra("lmdb", "lmdb")

    def write(self, path: Path, records: Sequence[Record]) -> Offsets:
        size = sum(array.nbytes + _MAX_OVERHEAD_BYTES for record in records for array in record.values()) + 2**20
        # LMDB holds a transaction in memory, unless it writes through its map.
        mapped = any(is_large(array) for record in records for array in record.values())
        options = {"map_size": size, "writemap": mapped, "subdir": False, "lock": False, "sync": False, "mode": 0o666}
        with open(path, "wb") as file:
            with config.extra("lmdb", "lmdb").open(str(path), **options) as environment:
                if mapped and hasattr(os, "posix_fallocate"):
                    # On a full disk, a write through a map would kill the process.
                    os.posix_fallocate(file.fileno(), 0, size)
                _put(environment, records, path.parent)
                offsets = _offsets(environment, records) if records[0] else {}
                used = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
            file.truncate(used)
        return offsets

    def open(self, path: Path) -> Shard:
        """Opens a shard whose table has no offsets, as an earlier release wrote them."""
        return _LmdbShard(path)


def _put(environment: Any, records: Sequence[Record], folder: Path) -> None:
    with environment.begin(write=True) as transaction:
        for row, record in enumerate(records):
            for field, array in record.items():
                header = np.frombuffer(member_header(field, array), np.uint8)
                transaction.put(member_name(row, field).encode(), joined([header, as_bytes(array)], folder))


def _offsets(environment: Any, records: Sequence[Record]) -> Offsets:
    """Where each array lies in the file. LMDB keeps a value in one piece, and hands it out as a view of its map."""
    page_size, offsets = environment.stat()["psize"], {}
    with environment.begin(buffers=True) as transaction:
        # Every page starts with its own number, which tells where the map starts.
        page = _address(next(transaction.cursor().iternext(values=False))) // page_size * page_size
        start = page - ctypes.c_size_t.from_address(page).value * page_size
        for field in records[0]:
            values = [transaction.get(member_name(row, field).encode()) for row in range(len(records))]
            ends = np.array([_address(value) + len(value) - start if value else 0 for value in values])
            offsets[field] = ends - [record[field].nbytes for record in records]
    return dict(offsets)


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


class _LmdbShard:
    def __init__(self, path: Path) -> None:
        self._environment = config.extra("lmdb", "lmdb").open(str(path), subdir=False, readonly=True, lock=False)

    def read(self, row: int, fields: Sequence[str]) -> Record:
        with self._environment.begin() as transaction:
            return {field: parse_member(field, transaction.get(member_name(row, field).encode())) for field in fields}

    def close(self) -> None:
        self._environment.close()
