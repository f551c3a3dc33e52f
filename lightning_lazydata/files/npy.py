"""Parses the header of a `.npy` array, so that its values can be mapped or viewed where they are."""

import functools
import io
from typing import IO, Any, Literal, NamedTuple

import numpy as np

#: How a `.npy` file starts. Two bytes for the format's version follow.
NPY = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 16


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype[Any]


def read_npy_header(file: IO[bytes]) -> NpyHeader:
    """Reads a header, and leaves the file at the array's first byte. Raises ValueError if it is damaged."""
    magic = file.read(len(NPY) + 2)
    length = file.read(2 if magic.endswith(b"\1\0") else 4)
    return _parsed(magic + length + file.read(min(int.from_bytes(length, "little"), _MOST_HEADER_BYTES)))


# NumPy parses a header as Python source, which takes longer than reading a small array. Most headers repeat.
@functools.lru_cache(maxsize=4096)
def _parsed(header: bytes) -> NpyHeader:
    try:
        version = np.lib.format.read_magic(file := io.BytesIO(header))
        parse = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = parse(file)
    # Evaluating damaged text can fail in many ways.
    except Exception as error:
        raise ValueError("the header of an array is damaged") from error
    if min(shape, default=0) < 0:
        raise ValueError("the header of an array is damaged")
    return NpyHeader(shape, "F" if by_columns else "C", dtype)
