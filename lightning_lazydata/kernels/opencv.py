"""The operations of OpenCV that albumentations' colour steps come down to, on uint8 RGB arrays."""

import functools
import math

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.available import native
from lightning_lazydata.kernels.operation import LEVELS, Operation

_HUES = 180
_FLOAT_LEVELS = LEVELS.astype(np.float32)


def _grey(image: Array) -> Array:
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def _scaled_levels(factor: float, offset: float = 0.0) -> Array:
    return np.asarray(np.minimum(np.maximum(_FLOAT_LEVELS * factor + offset, 0), 255), np.uint8)


def _contrast_levels(mean: float, factor: float) -> Array:
    # With a Python float the table's sum stays float32, as the library's does.
    return _scaled_levels(factor, float(mean) * (1 - factor) if factor else int(mean + 0.5))


brightness = Operation(
    "OpenCV's lookup",
    lambda image, factor: cv2.LUT(image, _scaled_levels(factor)),
    lambda image, out, factor: native.look_up(image, out, _scaled_levels(factor).tobytes()),
    [(1.3,)],
)


def _contrast(image: Array, out: Array, factor: float) -> None:
    native.look_up(image, out, _contrast_levels(native.sum_grey(image, True) / (image.size // 3), factor).tobytes())


contrast = Operation(
    "OpenCV's grey",
    lambda image, factor: cv2.LUT(image, _contrast_levels(_grey(image).mean(), factor)),
    _contrast,
    [(0.3,), (1.7,)],
)

saturation = Operation(
    "OpenCV's addWeighted",
    lambda image, factor: cv2.addWeighted(image, factor, cv2.merge([_grey(image)] * 3), 1 - factor, 0),
    lambda image, out, factor: native.saturate(image, out, factor, True),
    [(0.0,), (0.7,), (1.1,)],
)


def _hue_shifted(image: Array, turns: float) -> Array:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = cv2.LUT(hsv[..., 0], np.mod(LEVELS + _HUES * turns, _HUES).astype(np.uint8))
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


@functools.cache
def _hsv_group() -> int:
    """How many pixels OpenCV takes from HSV at once, which depends on its version and on the CPU."""
    # A row of one short of 256 leaves the longest rest, whose pixels are rounded as the last one is.
    row = cv2.cvtColor(np.full((1, 255, 3), (10, 100, 200), np.uint8), cv2.COLOR_HSV2RGB)[0]
    return min(int((row == row[-1]).all(axis=1).sum()) + 1, 255)


def _hue(image: Array, out: Array, turns: float) -> None:
    shift = _HUES * turns
    if shift + 2 * _HUES == math.ceil(shift) + 2 * _HUES and shift % 1:
        # So nearly whole that adding some hues rounds it up, and adding others does not.
        raise NotImplementedError
    native.shift_hue(image, out, math.floor(shift) % _HUES, _hsv_group())


hue = Operation("OpenCV's HSV", _hue_shifted, _hue, [(0.07,), (-0.31,), (0.44,)])
