"""The two layouts that the built-in storages share.

HDF5 and `.pt` shards hold each field as one flat array. Folders, tar files and LMDB hold a *member* for each field of
each record, which is an `.npy` file or an encoded file such as a JPEG.
"""

import io
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_lazydata.fields import frames
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.files.npy import read_npy_header

_MOST_HEADER_BYTES = 4096


def is_large(array: Array) -> bool:
    """Whether the array may be a whole video, which must not be copied into memory."""
    return array.nbytes > frames.MOST_IN_MEMORY


def joined(arrays: Sequence[Array], folder: Path) -> Array:
    """Arrays of one dtype, flat and end to end. If one is large, that is a map of a temporary file in the folder."""
    if not any(map(is_large, arrays)):
        return np.concatenate([array.reshape(-1) for array in arrays])
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(as_bytes(array).data for array in arrays)
        file.flush()
        return np.memmap(file, arrays[0].dtype, "c")


def flatten_field(arrays: Sequence[Array], folder: Path) -> dict[str, Array]:
    """One field of a shard as three arrays: record i is `data[offsets[i]:offsets[i + 1]].reshape(shapes[i])`."""
    return {
        "data": joined(arrays, folder),
        "offsets": np.cumsum([0, *(array.size for array in arrays)], dtype=np.int64),
        "shapes": np.array([array.shape for array in arrays], np.int64),
    }


def member_name(row: int, field: str) -> str:
    """A member's file name or key, such as `000012.image.npy` or `000012.image.jpg`."""
    return f"{row:06d}.{field}{'' if '.' in field else '.npy'}"


def member_header(field: str, array: Array) -> bytes:
    """The bytes before the array's own in a member: an `.npy` header, or none for an encoded file."""
    header = io.BytesIO()
    if "." not in field:
        np.lib.format.write_array_header_1_0(
            header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        )
    return header.getvalue()


def parse_member(field: str, data: bytes | memoryview) -> Array:
    """The array in a member's bytes, without a copy."""
    if "." in field:
        return np.frombuffer(data, np.uint8)
    shape, _, dtype = read_npy_header(file := io.BytesIO(data[:_MOST_HEADER_BYTES]))
    return np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape)
