"""A volume's affine, the 4 x 4 matrix from a voxel's (depth, row, column, 1) to millimetres, as ops change it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.ops.annotations import StepEnd
from lightning_lazydata.ops.geometry import Aligned, Crop, Size
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.replay import Replay

# An affine counts from the centre of the first voxel, and an op from its corner.
_TO_CORNERS, _TO_CENTRES = (np.eye(4) + np.outer([half, half, half, 0], [0, 0, 0, 1]) for half in (0.5, -0.5))
# Headers hold affines in float32.
_DIGITS = 4


def moved_affine(affine: Array, ops: Sequence[Any], size: Size) -> Array:
    """The affine after the ops. A warp moves what lies in the grid, and leaves the grid where it is."""
    for op in (op for op in ops if not isinstance(op, Paint | StepEnd)):
        if isinstance(op, Replay) and op.ops is not None:
            affine = moved_affine(affine, op.ops, size)
        elif isinstance(op, Aligned):
            affine = affine @ (_shift(op.corner) if type(op) is Crop else _way_back(op, size))
        size = op.size_after(size)
    return affine


def _shift(corner: Size) -> Array:
    """`_way_back` for a crop, which is seldom the same twice."""
    matrix = np.eye(4)
    matrix[:3, 3] = corner
    return matrix


@functools.lru_cache(maxsize=256, typed=True)
def _way_back(op: Aligned, size: Size) -> Array:
    """The matrix from a voxel's indices after the op to those before it."""
    return np.asarray(_TO_CENTRES @ np.linalg.inv(op.matrix(size)) @ _TO_CORNERS)


class Regrid(NamedTuple):
    """What a step did to a volume, as the change of its affine tells. It is a record for `Placement`, not to apply."""

    edges: Array
    size: Size
    mirrors: bool = False

    @classmethod
    def between(cls, before: Array, after: Array, size: Size) -> Self | None:
        """None if the second grid is tilted against the first."""
        edges = _TO_CORNERS @ np.linalg.inv(after) @ before @ _TO_CENTRES
        is_used = edges[:3, :3].round(_DIGITS) != 0
        edges[:3, :3] *= is_used
        return cls(edges.round(9), size) if is_used.sum() == 3 else None

    def size_after(self, size: Size) -> Size:
        return self.size

    def matrix(self, size: Size, last: int = 0) -> Array:
        return self.edges
