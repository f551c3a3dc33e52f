"""Rules for timm's transforms. They draw from Python's and NumPy's global generators, as those do.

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
from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision.draws import gets_pil, pillow_filter, require_pillow_kernels, rgb_fill
from lightning_lazydata.libraries.torchvision.policy_rules import warp
from lightning_lazydata.ops.apply import Op
from lightning_lazydata.ops.geometry import Filters, Resize, Size, window
from lightning_lazydata.ops.paint import Paint

_TOP_MAGNITUDE = 10.0


def _filter_draw(given: Any, nearest_too: bool = False) -> Callable[[], int]:
    """Gives the filter, which timm chooses anew each time if it has several."""
    if isinstance(given, list | tuple):
        return functools.partial(random.choice, [pillow_filter(one, nearest_too) for one in given])
    filter = pillow_filter(given, nearest_too)
    return lambda: filter


@rule(
    "timm.RandomResizedCropAndInterpolation",
    {"size": 20, "scale": (0.5, 1.2), "ratio": (0.7, 1.3), "interpolation": "random"},
    {"size": 24, "interpolation": "bicubic"},
)
def _resized_crop(transform: Any, form: Form) -> Rule:
    require_pillow_kernels(form)
    require(not form.fields)
    filter = _filter_draw(transform.interpolation)
    # `get_params` wants an image, but only for its size.
    stand_in = functools.lru_cache(64)(lambda height, width: torch.empty(0, height, width))

    def draw(size: Size) -> list[Op]:
        top, left, down, across = transform.get_params(stand_in(*size), transform.scale, transform.ratio)
        resize = Resize(tuple(transform.size), Filters(Filter("pillow", filter())))
        return [*window(size, (top, left), (down, across)), resize]

    return Rule(draw)


@rule("timm.MaybePILToTensor", {})
def _to_tensor(transform: Any, form: Form) -> Rule:
    require(gets_pil(form) and not form.fields)
    return Rule(lambda size: ())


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


def _operation(op: Any) -> Callable[[Size], list[Op]]:
    """Draws the op of one `AugmentOp`."""
    name = getattr(getattr(op, "aug_fn", None), "__name__", "")
    is_stock = name in (*_COLOURS, *_MATRICES, "rotate") and op.aug_fn.__module__ == type(op).__module__
    require(is_stock and type(op).__module__.startswith("timm.") and np.shape(op.kwargs["fillcolor"]) == (3,))
    filter, fill = _filter_draw(op.kwargs["resample"], nearest_too=True), rgb_fill(op.kwargs["fillcolor"])

    def draw(size: Size) -> list[Op]:
        if op.prob < 1 and random.random() > op.prob:
            return []
        magnitude = op.magnitude
        if op.magnitude_std == math.inf:
            magnitude = random.uniform(0, magnitude)
        elif op.magnitude_std > 0:
            magnitude = random.gauss(magnitude, op.magnitude_std)
        magnitude = max(0.0, min(magnitude, op.magnitude_max or _TOP_MAGNITUDE))
        amounts: Any = op.level_fn(magnitude, op.hparams) if op.level_fn else ()
        if name in _COLOURS:
            return [Paint(_COLOURS[name], tuple(amounts))]
        if name == "rotate":
            return [warp(pillow.rotate, size, amounts[0], filter(), fill)]
        return [warp(pillow.affine, size, _MATRICES[name](amounts[0], *size), filter(), fill)]

    return draw


def _policy(config: str, **hparams: Any) -> Callable[[Any], Any]:
    """The example of a RandAugment, which timm makes from a string."""
    return lambda kind: sys.modules[kind.__module__].rand_augment_transform(config, dict(hparams))


@rule(
    "timm.RandAugment",
    _policy("rand-m7-n8-mstd2", translate_const=9),
    _policy("rand-m7-n4-mstd101-inc1", interpolation=pillow.NEAREST, img_mean=(1, 2, 3)),
    *map(_policy, ["rand-m9-mstd0.5", "rand-m14-mmax15-p1", "rand-tweights", "rand-t3a"]),
)
def _rand_augment(transform: Any, form: Form) -> Rule:
    require_pillow_kernels(form)
    require(not form.fields)
    operations, weights = list(map(_operation, transform.ops)), transform.choice_weights

    def draw(size: Size) -> list[Op]:
        chosen = np.random.choice(len(operations), transform.num_layers, weights is None, weights).tolist()
        return [op for at in chosen for op in operations[at](size)]

    return Rule(draw)
