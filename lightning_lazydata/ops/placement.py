"""`Placement`: where a source image lies in what the steps made of it, and so the way back for predictions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.ops.geometry import Aligned, Resize, Size
from lightning_lazydata.ops.voxel_grid import Regrid


@dataclass(frozen=True)
class Placement:
    """A chain of crops, pads, resizes, flips and right-angle turns. Its matrices take the source's (y, x, 1) along.

    A volume's have one more axis.
    """

    source: Size
    size: Size
    #: For the edges between pixels, which is what boxes have.
    edges: Array
    #: For keypoints. Libraries flip those as the indices of pixels, but scale them as edges.
    points: Array
    #: For masks of ids, which most resizes shift by up to half a pixel.
    ids: Array
    #: The corners of the part of the source that no crop has cut off: (top, left) and (bottom, right).
    seen: Array
    #: Whether a step has swapped left and right keypoints.
    mirrored: bool = False

    @classmethod
    def of(cls, size: Size) -> Self:
        """An image that nothing has been done to."""
        same = np.eye(len(size) + 1)
        return cls(size, size, same, same, same, _corners(size))

    def then(self, ops: Iterable[Aligned | Regrid]) -> Self:
        """The placement after more ops."""
        for op in ops:
            self = self._then(op)
        return self

    def _then(self, op: Aligned | Regrid) -> Self:
        size, own, shift = op.size_after(self.size), op.matrix(self.size), np.eye(len(self.edges))
        if isinstance(op, Resize) and op.filters.mask.takes_corners:
            # By a whole factor, it takes a pixel's own block, and so shifts nothing.
            common = np.gcd(size, self.size)
            shift[:-1, -1] = (common < np.minimum(size, self.size)) * (1 - common / self.size) / 2
        edges, points, ids = own @ self.edges, op.matrix(self.size, last=1) @ self.points, shift @ own @ self.ids
        held = np.sort(_mapped(np.linalg.inv(edges), _corners(size)), axis=0)
        seen = self.seen.clip(held[0], held[1])
        return type(self)(self.source, size, edges, points, ids, seen, self.mirrored != bool(op.mirrors))

    def stacked(self, count: int) -> Self:
        """The placement of a clip, each of whose `count` frames has this one."""
        edges, points, ids = (np.pad(matrix, (1, 0)) for matrix in (self.edges, self.points, self.ids))
        edges[0, 0] = points[0, 0] = ids[0, 0] = 1
        seen = np.column_stack([(0, count), self.seen])
        return type(self)((count, *self.source), (count, *self.size), edges, points, ids, seen)

    @property
    def region(self) -> tuple[slice, ...]:
        """The source's pixels whose centres are seen."""
        return tuple(map(slice, *np.rint(self.seen).astype(int).tolist()))

    def boxes(self, boxes: Array) -> Array:
        """Rows of x0, y0, x1, y1 in the source, clipped to the part that is seen."""
        corners = _mapped(np.linalg.inv(self.edges), boxes.reshape(-1, 2, 2)[..., ::-1])
        return np.sort(corners, axis=1).clip(self.seen[0], self.seen[1])[..., ::-1].reshape(boxes.shape)

    def keypoints(self, keypoints: Array) -> Array:
        """Rows of x, y and perhaps visibility in the source. (0, 0, 0) stays, since it marks a point as absent."""
        moved = keypoints.astype(float)
        moved[..., 1::-1] = _mapped(np.linalg.inv(self.points), keypoints[..., 1::-1])
        if keypoints.shape[-1] > 2:
            moved[~keypoints.any(axis=-1)] = 0
        return moved

    def pixels(self, planes: Array, fill: float, as_ids: bool = True) -> Array:
        """The planes of `in_region` at the source's size. Where nothing is seen, they are `fill`."""
        planes, axes = self.in_region(planes, as_ids), len(self.source)
        if planes.shape[-axes:] == self.source:
            return planes
        whole = np.full((*planes.shape[:-axes], *self.source), fill, planes.dtype)
        seen: Any = (..., *self.region)
        whole[seen] = planes
        return whole

    def in_region(self, planes: Array, as_ids: bool) -> Array:
        """Planes (..., height, width) that cover the result at any resolution, for the source's pixels in `region`.

        Floats are interpolated, and anything else takes the nearest value. Without `as_ids`, they are taken to have
        been resized as the image was.
        """
        axes = len(self.size)
        # For each of the source's axes, the one that it has become.
        order = np.abs(self.edges[:-1, :-1]).argmax(axis=0)
        to_planes = np.diag([*np.divide(planes.shape[-axes:], self.size), 1])[[*order, axes]]
        planes = np.moveaxis(planes, order - axes, range(-axes, 0))
        matrix = to_planes @ (self.ids if as_ids else self.edges)
        # Beyond the centres of these pixels lies padding.
        first, last = np.sort(_mapped(to_planes @ self.edges, self.seen), axis=0).round(6)
        first, last = np.floor(first) + 0.5, np.ceil(last) - 0.5
        for axis, part in enumerate(self.region):
            centres = (np.arange(part.start, part.stop) + 0.5) * matrix[axis, axis] + matrix[axis, -1]
            planes = _sampled(planes, centres.clip(first[axis], last[axis]), axis - axes)
        return planes


def _corners(size: Size) -> Array:
    return np.array([np.zeros(len(size)), size])


def _mapped(matrix: Array, places: Array) -> Array:
    return np.asarray(places @ matrix[:-1, :-1].T + matrix[:-1, -1])


def _sampled(planes: Array, places: Array, axis: int) -> Array:
    """The values at these distances from the planes' first edge, along an axis that counts from the last."""
    count = planes.shape[axis]
    if np.array_equal(places, np.arange(count) + 0.5):
        return planes
    if planes.dtype.kind != "f":
        return planes.take(places.astype(np.intp), axis, mode="clip")
    shares, before = np.modf((places - 0.5).clip(0, count - 1))
    weights = shares.astype(planes.dtype).reshape(-1, *[1] * (-1 - axis))
    # Where a pixel is hit exactly, its neighbour is left out, which may be NaN.
    first, second = (planes.take(at.astype(np.intp), axis, mode="clip") for at in (before, before + (shares > 0)))
    return np.asarray(first + (second - first) * weights)
