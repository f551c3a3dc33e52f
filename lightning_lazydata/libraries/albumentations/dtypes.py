"""Runs albumentations' colour steps on images that are neither uint8 nor float32.

The library is written for those two. On others, many of its steps give wrong values in another dtype, with no error.
Such a step is found by trying it, and then gets the image as float32 in 0-1.
"""

import copy
import warnings
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array

# Noise or a sharp resize takes floats in 0-1 no further than this from the middle.
_FAR_OUTSIDE = 1.5
_TRIED_SIDE, _TOLERANCE = 64, 0.02


def _white(dtype: np.dtype[Any]) -> float:
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def to_floats(image: Array) -> Array:
    if image.dtype.kind not in "uf":
        raise TypeError(f"it gives wrong values for {image.dtype}; scale the image to floats in 0-1 before this step")
    return (image / _white(image.dtype)).astype(np.float32)


def from_floats(image: Array, dtype: np.dtype[Any]) -> Array:
    scaled = image if dtype.kind == "f" else np.rint(image.clip(0, 1) * np.float64(_white(dtype)))
    return scaled.astype(dtype)


def was_clipped(given: Array, made: Array) -> bool:
    """Whether a step has cut floats that lay far outside 0-1, such as a CT scan's, down to that range."""
    return bool(np.abs(given[::4, ::4] - 0.5).max() > _FAR_OUTSIDE and 0 <= made.min() <= made.max() <= 1)


def needs_floats(transform: Any, dtype: np.dtype[Any], channels: int) -> bool:
    """Whether the transform runs on this dtype, but gives another result than it does on the same image as floats."""
    ramp = np.linspace(0, 1, _TRIED_SIDE**2 * channels, dtype=np.float32).reshape(_TRIED_SIDE, _TRIED_SIDE, channels)

    def run(image: Array) -> Array:
        twin = copy.deepcopy(transform)
        twin.set_random_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return np.asarray(twin(image=image, force_apply=True)["image"])

    try:
        own, expected = run(from_floats(ramp, dtype)), run(ramp.copy())
    except Exception:
        # The real call will say what is wrong, if anything is.
        return False
    return own.dtype != dtype or bool(np.abs(own / _white(dtype) - expected).mean() > _TOLERANCE)
