"""Atomic file writes, and files of JSON or of memory-mapped NumPy arrays that carry their own checksum.

The first release wrote no checksums. Its files are read without one.
"""

import contextlib
import ctypes
import functools
import io
import json
import math
import mmap
import os
import sys
import uuid
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from lightning_lazydata.errors import CacheError

_ALIGNMENT = 64
#: A larger file would slow each start down, so only `lazydata cache verify` reads all of it.
CHECKED_AT_OPEN_BYTES = 256 << 20
# A bundle's JSON starts with this text and then 16 hex digits, the checksum of every byte after them.
_CHECKSUM_KEY, _CHECKSUM_DIGITS = b'{"checksum": "', 16
#: The name of a file that `atomic_write` has not finished.
PARTIAL = r"\.[0-9a-f]{32}\.partial"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `path` once it is complete, so that no reader sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def hash_file(path: Path, start: int = 0, hasher: xxhash.xxh3_64 | None = None) -> str:
    """XXH3-64 of a file from byte `start` on, after whatever `hasher` has been given."""
    hasher, buffer = hasher or xxhash.xxh3_64(), memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
    return hasher.hexdigest()


def hash_of(value: Any) -> str:
    """A 64-bit hash of a JSON value, as hex digits."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def write_json(path: Path, value: Mapping[str, Any], *, checksum: bool = True) -> None:
    content = json.dumps({**value, "checksum": hash_of(value)} if checksum else value, indent=1).encode()
    try:
        with atomic_write(path) as file:
            file.write(content)
    except PermissionError:
        if sys.platform != "win32":
            raise
        # There a file that is marked as in use cannot be replaced. Half of it is no JSON, so it reads as absent.
        path.write_bytes(content)


def read_json(path: Path, *, check: bool = True) -> dict[str, Any]:
    """What `write_json` wrote, or an empty dict if the file is absent or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(value, dict):
        return {}
    stated = value.pop("checksum", None)
    return value if not check or stated in (None, hash_of(value)) else {}


def mark_in_use(path: Path, user: object) -> None:
    """Protects a file from cache cleaning: sets its time stamp to now, and takes a shared lock while `user` lives.

    It waits for a cleaner that has the file locked. It does what the system allows, and never fails.
    """
    with contextlib.suppress(OSError):
        os.utime(path)
    with contextlib.suppress(OSError, ImportError):
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(user, os.close, descriptor)
        # On Windows, an open file cannot be deleted anyway.
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_unless_in_use(path: Path) -> None:
    # Windows refuses by itself to remove a file that is open.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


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
                # There a map holds a handle, of which a process may have millions.
                return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
            return np.asarray(_Map(file.fileno(), size))
        except OSError as error:
            raise CacheError(
                f"{path} cannot be mapped into memory: {error.strerror}. Check ulimit -v and vm.max_map_count, and "
                "that its file system can map files."
            ) from error


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Reads the header of a `.npy` block, and returns its shape and dtype. Raises ValueError if it is damaged."""
    start = file.read(10)
    return _parsed_header(start + file.read(int.from_bytes(start[8:], "little")))


# Parsing takes longer than reading a shard's table, and most tables have the same header.
@functools.lru_cache(256)
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        version = np.lib.format.read_magic(file := io.BytesIO(header))
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
    # NumPy evaluates the header as Python, which can fail in many ways.
    except Exception as error:
        raise ValueError("the header of an array is damaged") from error
    if version != (1, 0) or by_columns or dtype.hasobject or min(shape, default=0) < 0:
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
