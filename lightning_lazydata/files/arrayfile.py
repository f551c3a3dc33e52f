"""Memory-mapped files of NumPy arrays. A *bundle* is such a file with named arrays, JSON metadata and a checksum.

The first release wrote no checksums, so a bundle that has none is accepted.
"""

import ctypes
import functools
import json
import math
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_lazydata.errors import CacheError
from lightning_lazydata.files.atomic import atomic_write, hash_file
from lightning_lazydata.files.npy import read_npy_header

_ALIGNMENT = 64
#: A larger file would slow each start down, so only `lazydata cache verify` reads all of it.
CHECKED_AT_OPEN_BYTES = 256 << 20
# A bundle's JSON starts with this text and then 16 hex digits, the checksum of every byte after them.
_CHECKSUM_KEY, _CHECKSUM_DIGITS = b'{"checksum": "', 16


@functools.cache
def _libc() -> Any:
    libc, address, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype, libc.mmap.argtypes = address, [address, size, number, number, number, ctypes.c_long]
    libc.munmap.argtypes = [address, size]
    return libc


class _Map:
    """A read-only map of a file, in a form that NumPy takes. It lasts as long as any array on it.

    Python's `mmap` keeps a descriptor open for each map. torch's is writable, so it is charged as memory.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(path: Path) -> np.ndarray[Any, Any]:
    """Memory-maps a file as read-only bytes. It keeps no descriptor open, so thousands of files can be mapped."""
    with open(path, "rb", buffering=0) as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.frombuffer(b"", np.uint8)
        try:
            if os.name == "nt":
                # On Windows a map holds a handle, of which a process may have millions.
                return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
            return np.asarray(_Map(file.fileno(), size))
        except OSError as error:
            raise CacheError(
                f"{path} cannot be mapped into memory: {error.strerror}. Check ulimit -v and vm.max_map_count, and "
                "that its file system can map files."
            ) from error


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of a `.npy` block that `write_array` wrote. Raises ValueError if its header is damaged."""
    shape, order, dtype = read_npy_header(file)
    if order != "C" or dtype.hasobject:
        raise ValueError("the header of an array is damaged")
    return shape, dtype


def map_arrays(path: Path) -> list[np.ndarray[Any, Any]]:
    """Memory-maps the `.npy` arrays that follow one another in a file. Raises ValueError if it is cut short."""
    data = map_file(path)
    arrays: list[np.ndarray[Any, Any]] = []
    with open(path, "rb") as file:
        while file.tell() < len(data) or not arrays:
            shape, dtype = read_header(file)
            start = file.tell()
            end = start + math.prod(shape) * dtype.itemsize
            if end > len(data):
                raise ValueError(f"{path} is damaged")
            arrays.append(data[start:end].view(dtype).reshape(shape))
            file.seek(end + -end % _ALIGNMENT)
    return arrays


def write_array(file: IO[bytes], array: np.ndarray[Any, Any]) -> None:
    """Writes an array in `.npy` format. `np.save` bypasses the file object, so it can miss that the disk is full."""
    array = np.ascontiguousarray(array)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)


def save_bundle(path: Path, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    """Writes a JSON header and then each array, all as `.npy` blocks that start at multiples of 64 bytes."""
    text = json.dumps({"checksum": "0" * _CHECKSUM_DIGITS, **meta, "arrays": list(arrays)}).encode()
    with atomic_write(path) as file:
        write_array(file, np.frombuffer(text, np.uint8))
        at = file.tell() - len(text) + len(_CHECKSUM_KEY)
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            write_array(file, array)
        file.seek(at)
        file.write(hash_file(Path(file.name), at + _CHECKSUM_DIGITS).encode())


def check_bundle(path: Path) -> bool:
    """Raises ValueError if the file fails its checksum. Returns False if it has none."""
    with open(path, "rb") as file:
        read_header(file)
        key, stated, start = file.read(len(_CHECKSUM_KEY)), file.read(_CHECKSUM_DIGITS), file.tell()
    if (stated == hash_file(path, start).encode()) != (key == _CHECKSUM_KEY):
        raise ValueError(f"{path} fails its checksum")
    return key == _CHECKSUM_KEY


def load_bundle(path: Path, *, check: bool = True) -> tuple[dict[str, Any], dict[str, np.ndarray[Any, Any]]]:
    """The header and mapped arrays that `save_bundle` wrote. Raises OSError or ValueError if absent or damaged."""
    if check and os.path.getsize(path) <= CHECKED_AT_OPEN_BYTES:
        check_bundle(path)
    header, *arrays = map_arrays(path)
    meta = json.loads(header.tobytes())
    if header.dtype != np.uint8 or not isinstance(meta, dict) or "arrays" not in meta:
        raise ValueError(f"{path} is damaged")
    meta.pop("checksum", None)
    return meta, dict(zip(meta.pop("arrays"), arrays, strict=True))
