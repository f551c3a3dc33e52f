"""`Affine`: the op that turns, scales, shears and shifts an image with OpenCV's arithmetic."""

from typing import NamedTuple

import cv2
import numpy as np

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.resizing import in_channel_groups
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.ops.geometry import Border, Filters, Numbers, Size

# For a box's four corners, whether each has the box's first or last y, and its first or last x.
_ROWS, _COLUMNS = [0, 0, 1, 1], [0, 1, 1, 0]


class Affine(NamedTuple):
    """Warps an image of two axes. Its members are those of the ops in `geometry.py`, less `times` and `fold`."""

    #: The 3 x 3 matrices that take (x, y, 1) along: as the index of a pixel, and as a place between pixels.
    of_pixels: Array
    of_edges: Array
    size: Size
    filters: Filters
    border: Border

    @property
    def mirrors(self) -> bool:
        return bool(np.linalg.det(self.of_pixels) < 0)

    def size_after(self, size: Numbers) -> Size:
        return self.size

    def apply(self, array: Array, motion: Motion) -> Array:
        matrix, size, mode = self.of_pixels[:2], self.size[::-1], self.filters.of(motion).mode
        border, fill = self.border.mode, self.border.fill(motion)
        array = with_dense_rows(self.border.widened(array, motion))
        return in_channel_groups(array, lambda part: cv2.warpAffine(part, matrix, size, None, mode, border, fill))

    def matrix(self, size: Size, last: int = 0) -> Array:
        return (self.of_pixels if last else self.of_edges)[np.ix_((1, 0, 2), (1, 0, 2))]

    def move_points(self, points: Array, size: Array, last: int) -> Array:
        if not points.size:
            return points
        moved = cv2.transform(points[..., ::-1].reshape(-1, 1, 2), self.of_pixels[:2])
        return np.asarray(moved.reshape(points.shape)[..., ::-1])

    def move_boxes(self, boxes: Array, size: Array) -> Array:
        """Each box becomes the smallest that holds its four corners."""
        edges = boxes * size
        corners = np.stack([edges[:, _COLUMNS, 1], edges[:, _ROWS, 0]], axis=-1)
        moved = (corners @ self.of_edges[:2, :2].T + self.of_edges[:2, 2])[..., ::-1]
        return np.asarray(np.stack([moved.min(axis=1), moved.max(axis=1)], axis=1) / self.size)
