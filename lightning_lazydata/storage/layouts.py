"""The two layouts that the built-in storages share.

HDF5 and `.pt` shards hold each field as one flat array. Folders, tar files and LMDB hold a *member* for each field of
each record, which is an `.npy` file or an encoded file such as a JPEG.
"""

import io
import math
from collections.abc import Sequence

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.npy import read_npy_header


def flatten_field(arrays: Sequence[Array]) -> dict[str, Array]:
    """One field of a shard as three arrays: record i is `data[offsets[i]:offsets[i + 1]].reshape(shapes[i])`."""
    return {
        "data": np.concatenate([array.reshape(-1) for array in arrays]),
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


def parse_member(field: str, data: bytes) -> Array:
    """The array in a member's bytes, without a copy."""
    if "." in field:
        return np.frombuffer(data, np.uint8)
    shape, _, dtype = read_npy_header(file := io.BytesIO(data))
    return np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape)
