"""Replaces each level of a uint8 image by its entry in a table."""

from typing import Any

import cv2
import numpy as np
import stringzilla

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import available
from lightning_lazydata.kernels.store import copy_to

#: Every level of a channel, from which tables are computed.
LEVELS = np.arange(256)
FLOAT_LEVELS = LEVELS.astype(np.float32)


def as_table(values: Any) -> Array:
    """New levels, clipped to 0-255 and rounded down. On so few values, `np.clip` is several times slower."""
    return np.asarray(np.minimum(np.maximum(values, 0), 255), np.uint8)


def look_up(image: Array, out: Array | None, table: Array) -> Array:
    """`table` has 256 uint8 entries, or a row of them for each channel. `out` may be the image itself."""
    if out is not image:
        out = copy_to(np.empty(image.shape, np.uint8) if out is None else out, image)
    if table.size == len(LEVELS):
        stringzilla.translate(out.reshape(-1).data, table.tobytes(), inplace=True)
    elif len(table) == 3 and max(image.shape) <= available.MOST_SIDE and not available.why_absent():
        available.native.look_up(out, out, table.tobytes())
    else:
        # This is four times as fast as OpenCV's own table for each channel.
        cv2.merge([look_up(plane, plane, own) for plane, own in zip(cv2.split(out), table, strict=True)], out)
    return out


def combined(first: Array, second: Array) -> Array:
    """The table that does what two do in turn."""
    return np.take_along_axis(np.atleast_2d(second), np.atleast_2d(first), axis=1)
