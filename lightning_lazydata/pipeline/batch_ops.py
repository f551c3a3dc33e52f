"""The ops of `ops.py` for a whole batch, as arrays with a row of (y, x) for each sample.

An op adds itself to the samples' warps, and moves boxes and keypoints. It does so in albumentations' own steps and
dtypes, so that coordinates round as they do there: a box is float64 in 0-1, and a point is float32 in pixels. Both come
as arrays of boxes x points x (y, x), with `owner` giving each box's sample, and `size` its image's size before the op.
"""

from typing import NamedTuple

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.warp import Warps


class BatchCrop(NamedTuple):
    corner: Array
    size: Array

    def warp(self, warps: Warps) -> Warps:
        return warps.crop(self.corner, self.size)

    def move_boxes(self, boxes: Array, owner: Array, size: Array) -> Array:
        return np.asarray((boxes.astype(np.float32) * size - self.corner[owner, None]) / self.size[owner, None])

    def move_points(self, points: Array, owner: Array, size: Array) -> Array:
        return np.asarray(points - self.corner[owner, None].astype(np.float32))


class BatchResize(NamedTuple):
    size: Array
    #: The factor for keypoints, which for a resize to a longest or shortest side is not rounded to whole pixels.
    scale: Array

    def warp(self, warps: Warps) -> Warps:
        return warps.resize(self.size)

    def move_boxes(self, boxes: Array, owner: Array, size: Array) -> Array:
        return boxes

    def move_points(self, points: Array, owner: Array, size: Array) -> Array:
        return np.asarray(points * self.scale[owner, None].astype(np.float32))


class BatchPad(NamedTuple):
    before: Array
    after: Array

    def warp(self, warps: Warps) -> Warps:
        return warps.pad(self.before, self.after)

    def move_boxes(self, boxes: Array, owner: Array, size: Array) -> Array:
        before, after = self.before[owner, None], self.after[owner, None]
        moved = (boxes * size + before) / (before + size + after)
        return np.where((before + after).any(axis=2, keepdims=True), moved, boxes)

    def move_points(self, points: Array, owner: Array, size: Array) -> Array:
        return np.asarray(points + self.before[owner, None].astype(np.float32))


class BatchFlip(NamedTuple):
    #: 1 for each axis that is reversed.
    axes: Array

    def warp(self, warps: Warps) -> Warps:
        return warps.flip(self.axes)

    def move_boxes(self, boxes: Array, owner: Array, size: Array) -> Array:
        return np.where(self.axes[owner, None], 1 - boxes[:, ::-1], boxes)

    def move_points(self, points: Array, owner: Array, size: Array) -> Array:
        return np.where(self.axes[owner, None], (size - 1).astype(np.float32) - points, points)


BatchOp = BatchCrop | BatchResize | BatchPad | BatchFlip


class Applied(NamedTuple):
    """What one step did to a batch."""

    ops: list[BatchOp]
    #: The images' sizes before each op, and after the step.
    sizes: list[Array]
    #: The samples that it ran on.
    fired: Array


# albumentations drops a box that has fewer square pixels.
_LEAST_AREA = 1e-7


def move_annotations(
    steps: list[Applied], owner: Array, boxes: Array, keypoints: Array | None
) -> tuple[Array, Array, Array | None]:
    """Takes all of a batch's boxes through its steps. Returns which of them are left, and them and their keypoints."""
    left = np.ones(len(boxes), bool)
    corners = boxes.astype(np.float32).reshape(-1, 2, 2)[..., ::-1]
    keypoints = None if keypoints is None else keypoints.astype(np.float32)
    for ops, sizes, fired in steps:
        old, new, moves = sizes[0][owner, None], sizes[-1][owner, None], fired[owner, None, None]
        unit = (corners / old).astype(np.float32).clip(0, 1)
        left &= _has_area(unit, old)
        moved = unit = _clipped(unit, old)
        for op, size in zip(ops, sizes, strict=False):
            moved = op.move_boxes(moved, owner, size[owner, None])
        unit = np.where(moves, moved, unit)
        left &= _has_area(unit, new)
        corners = (_clipped(_clipped(unit, new), new) * new).astype(np.float32)
        left &= (corners[:, 1] > corners[:, 0]).all(axis=1)
        if keypoints is not None:
            moved = points = keypoints[..., 1::-1]
            for op, size in zip(ops, sizes, strict=False):
                moved = op.move_points(moved, owner, size[owner, None])
            points = np.where(moves, moved, points)
            keypoints[..., 1::-1] = points
            if keypoints.shape[-1] > 2:
                keypoints[..., 1::-1] = points.clip(0)
                keypoints[~((points > -1) & (points < new)).all(axis=2) | (keypoints[..., 2] == 0)] = 0
    return left, corners[..., ::-1].reshape(-1, 4), keypoints


def _has_area(unit: Array, size: Array) -> Array:
    sides = (unit[:, 1] - unit[:, 0]) * size[:, 0]
    return np.asarray((sides.prod(axis=1) >= _LEAST_AREA) & (sides > 0).all(axis=1))


def _clipped(unit: Array, size: Array) -> Array:
    return np.asarray((unit * size).clip(0, size) / size)
