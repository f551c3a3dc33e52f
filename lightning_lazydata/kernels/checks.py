"""Compares each kernel with its library on first use, which takes a few milliseconds.

The kernels copy the arithmetic that the libraries have on Linux with AVX2. A new version could change it, and
elsewhere some operations round otherwise: OpenCV's linear resize on ARM, and its HSV on Windows. A kernel that differs
is left out, alone.
"""

import functools
import random
import sys
from collections.abc import Callable

import cv2
import numpy as np
import simplejpeg
import torch

from lightning_lazydata.errors import warn
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.available import CHANNELS, NO_FILL, native, why_absent
from lightning_lazydata.kernels.warp import resize_table

#: The operations whose kernel was found to differ from their library in this process, by name.
DIFFERING: list[str] = []
# Heights and widths to try: larger, smaller, mixed, exactly half, and far smaller.
_SOURCE, _TRIED_SIZES = (46, 62), ((64, 96), (41, 53), (33, 85), (23, 31), (9, 7))


def report_difference(name: str) -> None:
    """Warns that the library does this operation, unless that is normal on this platform."""
    if sys.platform == "linux" and native and native.INSTRUCTIONS == "AVX2":
        warn(f"The kernel for {name} differs from its library here, so it is off. Batches are right, but slower.")


class Check:
    """True while one operation's kernel may be used: the kernels are on, and `compare` found its library's results."""

    def __init__(self, name: str, compare: Callable[[], bool], warns: bool = True) -> None:
        self.name, self._compare, self._warns = name, compare, warns

    def __bool__(self) -> bool:
        return not why_absent() and self.matches

    @functools.cached_property
    def matches(self) -> bool:
        if self._compare():
            return True
        DIFFERING.append(self.name)
        if self._warns:
            report_difference(self.name)
        return False


def _noise(channels: int) -> Array:
    return np.random.default_rng(0).integers(0, 256, (*_SOURCE, channels), np.uint8)


def _resizes_match() -> bool:
    for image in map(_noise, CHANNELS):
        for height, width in _TRIED_SIZES:
            out, table = np.empty((height, width, image.shape[2]), np.uint8), resize_table(image.shape, (height, width))
            native.warp_images([image], [out.transpose(2, 0, 1)], table, NO_FILL, None, False)
            if not np.array_equal(out, np.atleast_3d(cv2.resize(image, (width, height)))):
                return False
    return True


def _masks_match(interpolation: int) -> bool:
    mask = _noise(1)[:, :, 0]
    for size in (*_TRIED_SIZES, *((side, 2 * side) for side in range(3, 70, 4))):
        out, centred = np.empty(size, np.int64), interpolation == cv2.INTER_NEAREST_EXACT
        native.warp_masks([mask], [out], resize_table(mask.shape, size), 0, centred)
        if not np.array_equal(out, cv2.resize(mask, size[::-1], interpolation=interpolation)):
            return False
    return True


def _draws_match() -> bool:
    seeds, out = [7, 2**63 + 7], np.empty((2, 3))
    native.uniforms(np.array(seeds, np.uint64), out)
    return bool(out.tolist() == [[rng.random() for _ in range(3)] for rng in map(random.Random, seeds)])


def _torch_draws_match() -> bool:
    native.uniforms(np.array([seed := 2**63 + 7], np.uint64), out := np.empty((1, 3)), True)
    drawn = torch.randint(1000, (3,), generator=torch.Generator().manual_seed(seed), device="cpu")
    return bool((out[0] % 1000).tolist() == drawn.tolist())


def _tiles_match() -> bool:
    jpeg = cv2.imencode(".jpg", _noise(3), [cv2.IMWRITE_JPEG_RST_INTERVAL, 1])[1].reshape(-1)
    if (cut := native.cut_jpeg(jpeg, 17, 31, 17, 47)) is None:
        return False
    data, top, left = cut
    part = simplejpeg.decode_jpeg(data)[17 - top : 31 - top, 17 - left : 47 - left]
    return np.array_equal(part, simplejpeg.decode_jpeg(jpeg)[17:31, 17:47])


# Crops, pads, flips and `normalize` follow no library's rounding, so they need no check.
LINEAR_RESIZE = Check("OpenCV's INTER_LINEAR", _resizes_match)
NEAREST_RESIZE = Check("OpenCV's INTER_NEAREST", functools.partial(_masks_match, cv2.INTER_NEAREST))
# It rounds in another way before OpenCV 5.
EXACT_RESIZE = Check("OpenCV's INTER_NEAREST_EXACT", functools.partial(_masks_match, cv2.INTER_NEAREST_EXACT), False)
PYTHON_DRAWS = Check("Python's random numbers", _draws_match)
TORCH_DRAWS = Check("torch's random numbers", _torch_draws_match)
JPEG_TILES = Check("decoding part of a JPEG", _tiles_match)
