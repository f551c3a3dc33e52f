"""Atomic file writes, and files of NumPy arrays that are read by memory mapping."""

import contextlib
import json
import math
import os
import sys
import uuid
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_lazydata.errors import CacheError

_ALIGNMENT = 64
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


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode())


def read_json(path: Path) -> Any:
    """The file's value, or None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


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


def map_file(path: Path) -> np.ndarray[Any, Any]:
    """Memory-maps a file as read-only bytes.

    Unlike `mmap`, torch keeps no descriptor open, so thousands of files can be mapped.
    """
    import torch

    size = os.path.getsize(path)
    try:
        data = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8).numpy()
    except RuntimeError as error:
        raise CacheError(f"{path} cannot be mapped into memory: {error}") from error
    data.flags.writeable = False
    return data


def map_arrays(path: Path) -> list[np.ndarray[Any, Any]]:
    """Memory-maps the `.npy` arrays that follow one another in a file. Raises ValueError if it is cut short."""
    data = map_file(path)
    arrays: list[np.ndarray[Any, Any]] = []
    with open(path, "rb") as file:
        while file.tell() < len(data) or not arrays:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            start = file.tell()
            end = start + math.prod(shape) * dtype.itemsize
            if dtype.hasobject or end > len(data):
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
    header = np.frombuffer(json.dumps({**meta, "arrays": list(arrays)}).encode(), np.uint8)
    with atomic_write(path) as file:
        for array in (header, *arrays.values()):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            write_array(file, array)


def load_bundle(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray[Any, Any]]]:
    """The header and mapped arrays that `save_bundle` wrote. Raises OSError or ValueError if absent or damaged."""
    header, *arrays = map_arrays(path)
    meta = json.loads(header.tobytes())
    return meta, dict(zip(meta.pop("arrays"), arrays, strict=True))
