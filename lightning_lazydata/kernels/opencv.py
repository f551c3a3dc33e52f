"""The operations of OpenCV that albumentations' colour steps come down to, on uint8 RGB arrays."""

import functools
import math

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.available import OPENCV, native
from lightning_lazydata.kernels.operation import Operation
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.kernels.tables import FLOAT_LEVELS, LEVELS, as_table, look_up

HUES = 180


def _grey(image: Array) -> Array:
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def scaled_levels(factor: float, offset: float = 0.0) -> Array:
    return as_table(FLOAT_LEVELS * factor + offset)


def _contrast_levels(mean: float, factor: float) -> Array:
    # With a Python float the table's sum stays float32, as the library's does.
    return scaled_levels(factor, float(mean) * (1 - factor) if factor else int(mean + 0.5))


def _contrast(image: Array, out: Array, factor: float) -> None:
    look_up(image, out, _contrast_levels(native.sum_grey(image, OPENCV) / (image.size // 3), factor))


contrast = Operation(
    "OpenCV's grey",
    lambda image, factor: look_up(image, None, _contrast_levels(_grey(with_dense_rows(image)).mean(), factor)),
    _contrast,
    [(0.3,), (1.7,)],
)


def _saturated(image: Array, factor: float) -> Array:
    grey = cv2.cvtColor(_grey(image := with_dense_rows(image)), cv2.COLOR_GRAY2RGB)
    return np.asarray(cv2.addWeighted(image, factor, grey, 1 - factor, 0) if factor else grey)


saturation = Operation(
    "OpenCV's addWeighted",
    _saturated,
    lambda image, out, factor: native.saturate(image, out, factor, OPENCV),
    [(0.0,), (0.7,), (1.1,)],
)


def _hsv_shifted(image: Array, hue: float, saturation: int, value: int) -> Array:
    # Grey pixels stay grey.
    tables = np.mod(LEVELS + hue, HUES), (LEVELS + saturation) * (LEVELS > 0), LEVELS + value
    hsv = cv2.cvtColor(with_dense_rows(image), cv2.COLOR_RGB2HSV)
    return np.asarray(cv2.cvtColor(look_up(hsv, hsv, as_table(tables)), cv2.COLOR_HSV2RGB))


@functools.cache
def _hsv_group() -> int:
    """How many pixels OpenCV takes from HSV at once, which depends on its version and on the CPU."""
    # A row of one short of 256 leaves the longest rest, whose pixels are rounded as the last one is.
    row = cv2.cvtColor(np.full((1, 255, 3), (10, 100, 200), np.uint8), cv2.COLOR_HSV2RGB)[0]
    return min(int((row == row[-1]).all(axis=1).sum()) + 1, 255)


def _shift_hsv(image: Array, out: Array, hue: float, saturation: int, value: int) -> None:
    # So nearly whole that adding some hues rounds it up, and adding others does not.
    is_doubtful = hue + 2 * HUES == math.ceil(hue) + 2 * HUES and hue % 1
    if is_doubtful or max(abs(saturation), abs(value)) > 255:
        raise NotImplementedError
    native.shift_hsv(image, out, 0, (math.floor(hue) % HUES, saturation, value), OPENCV, _hsv_group())


#: Adds to the 8-bit hue, saturation and value. OpenCV's rounding depends on a pixel's place in its row.
shift_hsv = Operation("OpenCV's HSV", _hsv_shifted, _shift_hsv, [(12.6, 0, 0), (-55.8, 30, -20), (79.2, -41, 17)])
