"""Whether the compiled kernels can be used here.

They copy the arithmetic of OpenCV, libjpeg and of Python's and torch's random numbers, which a new version could
change. So on first use they are compared with those, which takes a few milliseconds, and turned off if they differ.
"""

import functools
import os
import random
from typing import Any

import cv2
import numpy as np
import simplejpeg
import torch

from lightning_lazydata.errors import warn
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.warp import resize_table

native: Any
try:
    from lightning_lazydata.kernels import _native as native

    _NOT_LOADED = None
except ImportError as error:
    native = None
    _NOT_LOADED = (
        str(error) if "AVX2" in str(error) else "the kernels were not built, which takes x86-64 and GCC or Clang"
    )

SWITCH = "LAZYDATA_KERNELS"
#: Set to 1, this environment variable has every step called in its library, with no kernel and no rule.
LIBRARIES_ONLY = "LAZYDATA_LIBRARIES_ONLY"
#: The numbers by which a kernel is told whose arithmetic to follow.
PILLOW, OPENCV, TORCH, TORCH_FUSED = range(4)
#: No kernel for one image takes a longer side.
MOST_SIDE = 1 << 14
NO_FILL = (0, 0, 0, 0)
#: The channel counts that the kernels take.
CHANNELS = (1, 3, 4)
# Heights and widths to try: larger, smaller, mixed, exactly half, and far smaller.
_SOURCE, _TRIED_SIZES = (46, 62), ((64, 96), (41, 53), (33, 85), (23, 31), (9, 7))


def libraries_only() -> bool:
    return os.environ.get(LIBRARIES_ONLY) == "1"


def why_absent() -> str | None:
    """The reason why no kernel can run, or None."""
    if libraries_only():
        return f"{LIBRARIES_ONLY}=1"
    return f"{SWITCH}=0" if os.environ.get(SWITCH) == "0" else _NOT_LOADED


def why_off() -> str | None:
    """The reason why the kernels that make whole batches are not used, or None if they are."""
    return why_absent() or ((library := library_that_differs()) and f"the kernels differ from {library}")


def _noise(channels: int) -> Array:
    return np.random.default_rng(0).integers(0, 256, (*_SOURCE, channels), np.uint8)


@functools.cache
def library_that_differs() -> str | None:
    comparisons = {
        "OpenCV's resize": _resizes_match,
        "Python's random": _draws_match,
        "torch's random": _torch_draws_match,
        "simplejpeg": _tiles_match,
    }
    for library, matches in comparisons.items():
        if not matches():
            warn(f"The compiled kernels differ from {library} here, so they are off. Batches are right, but slower.")
            return library
    return None


def _resizes_match() -> bool:
    for image in map(_noise, CHANNELS):
        for height, width in _TRIED_SIZES:
            out, table = np.empty((height, width, image.shape[2]), np.uint8), resize_table(image.shape, (height, width))
            native.warp_images([image], [out.transpose(2, 0, 1)], table, NO_FILL, None, False)
            if not np.array_equal(out, np.atleast_3d(cv2.resize(image, (width, height)))):
                return False
    return True


@functools.cache
def masks_match(interpolation: int) -> bool:
    """Whether masks are resized as OpenCV does it. Its INTER_NEAREST_EXACT rounds in another way before version 5."""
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
