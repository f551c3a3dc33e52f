"""The contract of a storage."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from lightning_lazydata.sample import Array

#: Arrays by field. A field whose name has an extension, such as `image.jpg`, holds the bytes of such a file.
Record = dict[str, Array]
#: For each field, where each record's bytes start in the shard's file.
Offsets = dict[str, Sequence[int] | Array]


class Shard(Protocol):
    """An open shard."""

    def read(self, row: int, fields: Sequence[str]) -> Record:
        """The arrays as they were written. They must outlive `close`."""

    def close(self) -> None: ...


class Storage(ABC):
    """The file format of the cache's shards. It knows nothing of sources or transforms.

    The cache names shards, checks them, and keeps a bounded number open in each process. A storage's attributes are
    part of the cache's identity.
    """

    #: How a shard's name ends.
    suffix: str = ".shard"

    @abstractmethod
    def write(self, path: Path, records: Sequence[Record]) -> Offsets | None:
        """Writes a shard, as a file or a folder. The records agree in their fields, dtypes and dimension counts.

        If every array lies in the file whole and in C order, return where: the cache then maps the file, and never
        calls `open`.
        """

    def open(self, path: Path) -> Shard:
        """Opens a shard for which `write` returned no offsets."""
        raise NotImplementedError(f"{type(self).__name__}.write returned no offsets, so the class needs an open().")


def schema(record: Record) -> Hashable:
    """What the records of a shard agree in."""
    return tuple((name, array.dtype, array.ndim) for name, array in record.items())


def end_to_end(arrays: Sequence[Array]) -> dict[str, Array]:
    """One field of a shard as three arrays: record i is `data[offsets[i]:offsets[i + 1]].reshape(shapes[i])`."""
    return {
        "data": np.concatenate([array.reshape(-1) for array in arrays]),
        "offsets": np.cumsum([0, *(array.size for array in arrays)], dtype=np.int64),
        "shapes": np.array([array.shape for array in arrays], np.int64),
    }


def member_name(row: int, field: str) -> str:
    """A field's name where each is a file of its own, such as `000012.image.npy` or `000012.image.jpg`."""
    return f"{row:06d}.{field}{'' if '.' in field else '.npy'}"


def member_header(field: str, array: Array) -> bytes:
    """What stands before the array's bytes in such a file."""
    header = io.BytesIO()
    if "." not in field:
        np.lib.format.write_array_header_1_0(
            header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        )
    return header.getvalue()


_LAYOUTS: dict[bytes, tuple[tuple[int, ...], np.dtype[np.generic]]] = {}


def parse_member(field: str, data: bytes) -> Array:
    if "." in field:
        return np.frombuffer(data, np.uint8)
    start = 10 + int.from_bytes(data[8:10], "little")
    # NumPy parses a header as Python source, which takes longer than reading the record.
    if (header := data[8:start]) not in _LAYOUTS:
        if len(_LAYOUTS) >= 4096:
            _LAYOUTS.clear()
        shape, _, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
        _LAYOUTS[header] = shape, dtype
    shape, dtype = _LAYOUTS[header]
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
