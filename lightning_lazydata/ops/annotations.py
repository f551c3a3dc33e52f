"""Moves boxes and keypoints through ops, and drops the boxes that are lost.

Boxes are handled as boxes x corners x axes, and keypoints as boxes x points x axes, with the axes in the image's order.
For a whole batch, the boxes of all samples are joined, and an op's numbers have a row for each box.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.fields.sample import Array, Sample, has_area, keep_boxes, mirror_keypoints, move_keypoints

# What albumentations adds to an area that it divides by, and allows a limit to be missed by.
_EPSILON = 1e-7
# A box that has been clipped ends so near to the image's edge, in pixels.
_AT_EDGE = 0.01


class StepEnd(NamedTuple):
    """The op that closes a step which handles annotations. Here boxes are clipped, and lost points are marked."""

    #: Whether the step's library moves boxes as fractions of the image, as albumentations does, or in pixels.
    in_fractions: bool = False
    #: The arguments of albumentations' `BboxParams` below which a box is dropped, such as `min_visibility`.
    limits: Mapping[str, float] = MappingProxyType({})
    #: For a batch, a column that says which samples the step's ops hold for.
    fired: Any = True


class Annotations(NamedTuple):
    """Boxes as rows of x0, y0, x1, y1, and keypoints as rows of x, y and perhaps visibility. Either may be None."""

    boxes: Array | None
    keypoints: Array | None
    #: Which of the boxes are still in the image.
    kept: Any = True


def for_each_box(ops: Sequence[Any], owner: Array) -> list[Any]:
    """A batch's ops with a row for each box, given the sample that each box belongs to."""
    return [type(op)(*(part[owner, None] if isinstance(part, np.ndarray) else part for part in op)) for op in ops]


def move_annotations(ops: Sequence[Any], size: Array, given: Annotations, flip_pairs: Sequence[Any]) -> Annotations:
    """The annotations after geometric ops, which end with a `StepEnd`. `size` is the image's before them."""
    boxes, keypoints, kept = given
    axes, mirrored = size.shape[-1], np.zeros(1, bool)
    corners = None if boxes is None else boxes.astype(np.float32).reshape(-1, 2, axes)[..., ::-1]
    for step, end in _steps(ops):
        sizes = [size]
        for op in step:
            sizes.append(np.asarray(op.size_after(sizes[-1])))
        size = sizes[-1] = np.where(end.fired, sizes[-1], size)
        if corners is not None:
            moved, stay = (_in_fractions if end.in_fractions else _in_pixels)(corners, step, sizes, end)
            was_box = (corners[:, 1] > corners[:, 0]).all(axis=1)
            corners, kept = moved, kept & stay & was_box & has_area(moved[:, 1] - moved[:, 0])
        if keypoints is not None:
            moved = points = keypoints[..., axes - 1 :: -1].astype(np.float32)
            for op, before in zip(step, sizes, strict=False):
                moved = op.move_points(moved, before, 1)
                mirrored = mirrored ^ (np.ravel(op.mirrors) & np.ravel(end.fired))
            keypoints = move_keypoints(keypoints, np.where(end.fired, moved, points)[..., ::-1], sizes[0], size)
    if keypoints is not None and flip_pairs and mirrored.any():
        rows = mirrored.reshape(-1, *[1] * (keypoints.ndim - 1))
        keypoints = np.where(rows, mirror_keypoints(keypoints, flip_pairs), keypoints)
    return Annotations(None if corners is None else corners[..., ::-1].reshape(-1, 2 * axes), keypoints, kept)


def fit_boxes_to_masks(given: Sample, made: Sample, warped: bool) -> Sample:
    """What a step `made` of a sample, with each box that it cut or warped drawn around the box's mask.

    A box whose mask is empty goes. The other boxes keep their annotated corners, which are finer than pixels.
    """
    if not ("masks" in made and "boxes" in made):
        return made
    boxes, masks = np.array(made["boxes"], np.float32), made["masks"]
    if np.shape(given["masks"]) == masks.shape and np.allclose(given["boxes"], boxes, 0, _AT_EDGE):
        return made
    at_edge = ((boxes[:, :2] < _AT_EDGE) | (boxes[:, 2:] > np.subtract(masks.shape[:0:-1], _AT_EDGE))).any(axis=1)
    for row in np.flatnonzero(at_edge | warped):
        down, across = (np.flatnonzero(masks[row].any(axis=axis)) for axis in (1, 0))
        boxes[row] = (across[0], down[0], across[-1] + 1, down[-1] + 1) if len(down) else 0
    return keep_boxes(made, boxes, np.arange(len(boxes)))


def _steps(ops: Sequence[Any]) -> Iterator[tuple[Sequence[Any], StepEnd]]:
    start = 0
    for at, op in enumerate(ops):
        if type(op) is StepEnd:
            yield ops[start:at], op
            start = at + 1


def _in_pixels(corners: Array, step: Sequence[Any], sizes: list[Array], end: StepEnd) -> tuple[Array, Any]:
    for op, before, after in zip(step, sizes, sizes[1:], strict=False):
        corners = np.sort(op.move_points(corners, before, 0), axis=1).clip(0, after.astype(np.float32))
    return corners.clip(0, sizes[-1].astype(np.float32)), True


def as_fractions(corners: Array, size: Array) -> tuple[Array, Array]:
    """Corners as albumentations hands them to a transform, and which of the boxes it keeps."""
    return _filtered((corners / size).astype(np.float32).clip(0, 1), size, {})


def _in_fractions(corners: Array, step: Sequence[Any], sizes: list[Array], end: StepEnd) -> tuple[Array, Any]:
    """Filters as albumentations' Compose does: on the way in, after the transform, and on the way out."""
    unit, on_the_way_in = as_fractions(corners, sizes[0])
    moved = unit
    for op, before in zip(step, sizes, strict=False):
        moved = op.move_boxes(moved, before)
    unit, after_it = _filtered(np.where(end.fired, np.sort(moved, axis=1), unit), sizes[-1], end.limits)
    unit, on_the_way_out = _filtered(unit, sizes[-1], end.limits)
    return (unit * sizes[-1]).astype(np.float32), on_the_way_in & after_it & on_the_way_out


def _filtered(unit: Array, size: Array, limits: Mapping[str, float]) -> tuple[Array, Array]:
    """Corners in 0-1 clipped to the image, and which of the boxes are within the limits."""
    whole = unit * size
    clipped = whole.clip(0, size) / size
    area = (whole[:, 1] - whole[:, 0]).prod(axis=1)
    stay = area >= _EPSILON
    if limits:
        sides = np.diff(clipped * size, axis=1)[:, 0]
        seen, least = sides.prod(axis=1), [limits.get("min_height", 0), limits.get("min_width", 0)]
        stay &= seen >= limits.get("min_area", 0) - _EPSILON
        stay &= seen / (area + _EPSILON) >= limits.get("min_visibility", 0)
        stay &= (sides >= np.subtract(least, _EPSILON)).all(axis=1)
        stay &= (sides / (sides[:, ::-1] + _EPSILON)).max(axis=1) <= limits.get("max_accept_ratio", np.inf)
    return clipped, stay
