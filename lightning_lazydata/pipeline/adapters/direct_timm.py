"""Direct steps for timm's transforms. They draw from Python's and NumPy's global generators, as those do.

timm is never imported here: it is known by its objects.
"""

import functools
import math
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import pillow
from lightning_lazydata.kernels.operation import LEVELS
from lightning_lazydata.pipeline.adapters.batch_planners import NoKernel
from lightning_lazydata.pipeline.adapters.direct_vision import pillow_filter, rgb_fill
from lightning_lazydata.pipeline.ops import Direct

_TOP_MAGNITUDE = 10.0


def _filter_draw(given: Any, nearest_too: bool = False) -> Callable[[], int]:
    """Gives the filter, which timm chooses anew each time if it has several."""
    if isinstance(given, list | tuple):
        return functools.partial(random.choice, [pillow_filter(one, nearest_too) for one in given])
    filter = pillow_filter(given, nearest_too)
    return lambda: filter


def _resized_crop(transform: Any) -> Direct:
    filter = _filter_draw(transform.interpolation)
    # `get_params` wants an image, but only for its size.
    stand_in = functools.lru_cache(64)(lambda height, width: torch.empty(0, height, width))

    def run(image: Array, out: Array | None) -> Array:
        top, left, down, across = transform.get_params(stand_in(*image.shape[:2]), transform.scale, transform.ratio)
        return pillow.resize(image[top : top + down, left : left + across], out, transform.size, filter())

    return run


def _solarize_add(image: Array, out: Array | None, added: int) -> Array:
    return pillow.look_up(image, out, np.where(LEVELS < 128, np.minimum(LEVELS + added, 255), LEVELS).astype(np.uint8))


# By the name of timm's function.
_COLOURS: dict[str, Callable[..., Array]] = {
    "auto_contrast": pillow.autocontrast,
    "equalize": pillow.equalize,
    "invert": pillow.invert,
    "solarize": pillow.solarize,
    "solarize_add": _solarize_add,
    "posterize": pillow.posterize,
    "contrast": pillow.contrast,
    "color": pillow.saturation,
    "brightness": pillow.brightness,
    "sharpness": pillow.sharpness,
}
# The matrix for an amount, and an image's height and width.
_MATRICES: dict[str, Callable[[float, int, int], tuple[float, ...]]] = {
    "shear_x": lambda amount, height, width: (1, amount, 0, 0, 1, 0),
    "shear_y": lambda amount, height, width: (1, 0, 0, amount, 1, 0),
    "translate_x_rel": lambda amount, height, width: (1, 0, amount * width, 0, 1, 0),
    "translate_y_rel": lambda amount, height, width: (1, 0, 0, 0, 1, amount * height),
    "translate_x_abs": lambda amount, height, width: (1, 0, amount, 0, 1, 0),
    "translate_y_abs": lambda amount, height, width: (1, 0, 0, 0, 1, amount),
}


def _operation(op: Any) -> Direct:
    """The direct step of one `AugmentOp`."""
    name = getattr(getattr(op, "aug_fn", None), "__name__", "")
    is_stock = name in (*_COLOURS, *_MATRICES, "rotate") and op.aug_fn.__module__ == type(op).__module__
    if not is_stock or not type(op).__module__.startswith("timm.") or np.shape(op.kwargs["fillcolor"]) != (3,):
        raise NoKernel
    filter, fill = _filter_draw(op.kwargs["resample"], nearest_too=True), rgb_fill(op.kwargs["fillcolor"])

    def run(image: Array, out: Array | None) -> Array:
        if op.prob < 1 and random.random() > op.prob:
            return image
        magnitude = op.magnitude
        if op.magnitude_std == math.inf:
            magnitude = random.uniform(0, magnitude)
        elif op.magnitude_std > 0:
            magnitude = random.gauss(magnitude, op.magnitude_std)
        magnitude = max(0.0, min(magnitude, op.magnitude_max or _TOP_MAGNITUDE))
        amounts: Any = op.level_fn(magnitude, op.hparams) if op.level_fn else ()
        if name in _COLOURS:
            return _COLOURS[name](image, out, *amounts)
        if name == "rotate":
            return pillow.rotate(image, out, amounts[0], filter(), fill)
        return pillow.affine(image, out, _MATRICES[name](amounts[0], *image.shape[:2]), filter(), fill)

    return run


def _rand_augment(transform: Any) -> Direct:
    operations, weights = list(map(_operation, transform.ops)), transform.choice_weights

    def run(image: Array, out: Array | None) -> Array:
        for at in np.random.choice(len(operations), transform.num_layers, weights is None, weights).tolist():
            image = operations[at](image, out)
        return image

    return run


def _rand_augment_example(kind: type) -> Any:
    return sys.modules[kind.__module__].rand_augment_transform("rand-m7-n8-mstd2", {"translate_const": 9})


#: By the name of the class: what makes its direct step, and an example's arguments, or a function that makes one.
MAKERS: dict[str, tuple[Any, Any]] = {
    "RandomResizedCropAndInterpolation": (_resized_crop, (20, (0.5, 1.2), (0.7, 1.3), "random")),
    "RandAugment": (_rand_augment, _rand_augment_example),
    "MaybePILToTensor": (lambda transform: lambda image, out: image, ()),
}
