"""`Scene`: an image, map or mask that is too large to hold, and is read from the user's file a window at a time."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array, Sample

#: An array of more bytes than this is worth reading by window.
LARGE_BYTES = 32 << 20
#: A pass over an array takes it in blocks of about this size, whose corners are multiples of CELL.
BLOCK_BYTES, CELL = 4 << 20, 256
#: What is said of a scene's file that no longer fits the windows that were listed.
RESHAPED = "has changed its size or layout since the data was prepared; run again"


def _pixel_bytes(shape: Sequence[int], dtype: Any) -> int:
    # At least 4, so that an RGB image and its mask are large together.
    return max(4, math.prod(shape[2:]) * np.dtype(dtype).itemsize)


def is_large(shape: Sequence[int], dtype: Any) -> bool:
    """Whether an array that starts with its height and width is worth reading by window."""
    return shape[0] * shape[1] * _pixel_bytes(shape, dtype) > LARGE_BYTES


class Scene:
    """Stands for an array, and reads only the rows and columns that it is indexed by. It keeps no file open.

    Args:
        size: the height and width.
        read: gives the pixels in a slice of rows and a slice of columns.
        name: tells it from every other scene, and from the same file decoded in another way.
        stamp: gives a number that changes with its file, or 0 if that is not known.
    """

    def __init__(
        self, size: Sequence[int], read: Callable[[slice, slice], Array], name: str, stamp: Callable[[], int]
    ) -> None:
        self._read, self.name, self.stamp = read, name, stamp
        corner = read(slice(0, 1), slice(0, 1))
        self.shape, self.dtype, self.ndim = (*size, *corner.shape[2:]), corner.dtype, corner.ndim
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        """Rows, columns and perhaps channels, each a slice or rising numbers as from `np.ix_`."""
        axes = list(zip(key, self.shape, strict=False))
        if all(isinstance(axis, slice) and axis.step is None for axis, _ in axes):
            return self._read(*(slice(*axis.indices(length)[:2]) for axis, length in axes[:2]))[:, :, *key[2:]]
        return _gathered(self, *(tuple(np.arange(length)[axis].ravel().tolist()) for axis, length in axes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:, :], dtype)

    def then(self, convert: Callable[[Array], Array]) -> "Scene":
        """The scene whose windows are this one's, converted."""
        return Scene(self.shape[:2], lambda rows, columns: convert(self._read(rows, columns)), self.name, self.stamp)

    def overview(self, side: int) -> Array:
        """Evenly spaced pixels of it, at most so many each way."""
        step = -(-max(self.shape[:2]) // side)
        return self[::step, ::step]

    def on_disk(self, folder: Path, dtype: Any = None) -> Array:
        """All of it, as an array that is mapped from a temporary file in this folder."""
        with tempfile.TemporaryFile(dir=folder) as file:
            whole = np.memmap(file, dtype or self.dtype, "w+", shape=self.shape)
        for rows, columns, block in blocks_of(self):
            # A window of a mask has the smallest dtype that holds its own ids.
            if not np.can_cast(block.dtype, whole.dtype):
                return self.on_disk(folder, block.dtype)
            whole[rows, columns] = block
        return whole


def scenes_of(sample: Sample) -> dict[str, Scene]:
    return {name: value for name, value in sample.items() if isinstance(value, Scene)}


def _block_slices(array: Array | Scene) -> list[list[slice]]:
    """The rows of each row of blocks, and the columns of each column."""
    cells = max(1, BLOCK_BYTES // (CELL * CELL * _pixel_bytes(array.shape, array.dtype)))
    sides = CELL * min(2, cells), CELL * max(1, cells // 2)
    return [
        [slice(first, min(first + side, length)) for first in range(0, length, side)]
        for side, length in zip(sides, array.shape[:2], strict=True)
    ]


def blocks_of(array: Array | Scene) -> Iterator[tuple[slice, slice, Array]]:
    """The rows, columns and pixels of each block of an array or a scene."""
    down, across = _block_slices(array)
    return ((rows, columns, array[rows, columns]) for rows in down for columns in across)


# A preview draws a scene's image and mask twice, and each time would be a pass over their files.
@functools.lru_cache(maxsize=3)
def _gathered(scene: Scene, *wanted: tuple[int, ...]) -> Array:
    """The pixels at these rows, columns and perhaps channels, read block by block."""
    down, across = (
        [(part, [at - part.start for at in numbers if part.start <= at < part.stop]) for part in parts]
        for parts, numbers in zip(_block_slices(scene), wanted, strict=False)
    )
    strips = (
        np.concatenate([scene[rows, columns][np.ix_(ys, xs, *wanted[2:])] for columns, xs in across if xs], axis=1)
        for rows, ys in down
        if ys
    )
    return np.concatenate(list(strips))
