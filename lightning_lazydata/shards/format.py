"""The format of a shard: a storage's data file, and a table beside it with a row for each record.

The table has each record's `digest`, and for each field its `dtype`, `shape` and, if the file can be mapped, `offset`.

Names carry a size and a checksum, so a listing of the folder tells whether a file is whole. In a cache, both files of
a shard are named `<hash of the table>-<bytes>-<checksum>`. In an export, each file is named `<checksum>-<bytes>`.
"""

import functools
import gc
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.arrayfile import read_header
from lightning_lazydata.files.atomic import hash_file
from lightning_lazydata.storage.base import Offsets, Record

DIGEST = np.dtype("S16")
#: The suffix of a table's file.
TABLE = ".rows.npy"

#: A shard's table, as a structured array.
ShardTable = Any
#: Where a shard's records lie in its data file: each field's name, dtype, shapes and offsets.
Placement = list[tuple[str, np.dtype[Any], Array, Array]]


def make_table(digests: Sequence[bytes], records: Sequence[Record], offsets: Offsets | None) -> ShardTable:
    columns: dict[str, Any] = {"digest": np.array(digests, DIGEST)}
    for field, first in records[0].items():
        columns[f"{field}:dtype"] = np.full(len(records), first.dtype.str, "S8")
        columns[f"{field}:shape"] = np.array([record[field].shape for record in records], np.int64)
        if offsets is not None:
            columns[f"{field}:offset"] = np.asarray(offsets[field], np.int64)
    table = np.zeros(len(records), [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        table[name] = column
    return table


def fields_in(table: ShardTable) -> list[str]:
    return [column.removesuffix(":dtype") for column in table.dtype.names if column.endswith(":dtype")]


def has_offsets(table: ShardTable) -> bool:
    """Whether the records can be read from a map of the data file, with no parser of its format."""
    return any(column.endswith(":offset") for column in table.dtype.names)


def placement_in(table: ShardTable) -> Placement:
    return [
        (field, np.dtype(table[f"{field}:dtype"][0].decode()), table[f"{field}:shape"], table[f"{field}:offset"])
        for field in fields_in(table)
    ]


def record_at(placement: Placement, data: Array, row: int) -> Record:
    """A record's arrays, as views of the mapped data file."""
    return {
        field: np.ndarray(shapes[row].tolist(), dtype, data, offsets[row])
        for field, dtype, shapes, offsets in placement
    }


def stacked_records(placement: Placement, data: Array) -> list[tuple[str, Array]] | None:
    """Each field of all records as one array on the mapped file. None unless they have one shape and spacing."""
    stacks = []
    for field, dtype, shapes, offsets in placement:
        gaps = np.diff(offsets)
        if not (len(gaps) and shapes.shape[1] and (shapes == shapes[0]).all() and (gaps == gaps[0]).all()):
            return None
        first = np.ndarray(shapes[0].tolist(), dtype, data, offsets[0])
        stacks.append(
            (field, np.ndarray((len(shapes), *first.shape), dtype, data, offsets[0], (gaps[0], *first.strides)))
        )
    return stacks


def table_hash(table: ShardTable) -> str:
    return xxhash.xxh3_64_hexdigest(table.tobytes())


def load_table(path: Path, name: str) -> ShardTable | None:
    """Reads a cached shard's table into memory. None if it is damaged: its hash must be the one in `name`."""
    try:
        with open(path, "rb") as file:
            shape, dtype = read_header(file)
            table = np.frombuffer(file.read(), dtype)
    except ValueError:
        return None
    return table if table.shape == shape and _is_table(dtype) and name.startswith(table_hash(table)) else None


@functools.lru_cache(64)
def _is_table(dtype: np.dtype[Any]) -> bool:
    """Whether these are the columns of `make_table`. The hash in a shard's name covers the rows, not the header."""
    found = [(name, dtype[name].base.str) for name in dtype.names or ()]
    fields = [name.removesuffix(":dtype") for name, _ in found if name.endswith(":dtype")]
    parts = [("dtype", "|S8"), ("shape", "<i8"), ("offset", "<i8")]
    return any(
        found == [("digest", DIGEST.str), *((f"{field}:{part}", kind) for field in fields for part, kind in columns)]
        for columns in (parts, parts[:2])
    )


def files_of(path: Path) -> list[Path]:
    """The files of a shard's data, which some storages write as a folder."""
    return sorted(path.iterdir()) if path.is_dir() else [path]


def size_of(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    with os.scandir(path) as files:
        return sum(file.stat().st_size for file in files)


def checksum(path: Path) -> str:
    """XXH3-64 of the file, or of a folder's files in the order of their names."""
    hasher = xxhash.xxh3_64()
    for part in files_of(path):
        hash_file(part, hasher=hasher)
    return hasher.hexdigest()


def size_in(name: str) -> int:
    """The size that a name states, in a cache or in an export."""
    return int(name.split("-")[1].partition(".")[0])


def is_whole(path: Path, name: str) -> bool:
    """Whether a cached shard's data has the size that its name states."""
    try:
        return size_of(path) == size_in(name)
    except OSError:
        return False


def is_intact(path: Path, name: str) -> bool:
    """Whether a cached shard's data has the size and the checksum that its name states. This reads all of it."""
    return is_whole(path, name) and checksum(path) == name.split("-")[2]


def flush_to_disk(path: Path) -> None:
    """Call it before a shard's file gets its name, or a power cut could leave it at its full size but with zeros."""
    for file in files_of(path):
        with open(file, "rb+", buffering=0) as written:
            os.fsync(written.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
        return
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        # On Windows, a module that was dropped keeps its files mapped until it is collected.
        gc.collect()
        path.unlink(missing_ok=True)
