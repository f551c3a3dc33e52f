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

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import pillow
from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.kernels.tables import LEVELS, as_table
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision.draws import blank_image, gets_pil, pillow_filter
from lightning_lazydata.ops.geometry import Filters, Resize, Size, window
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.replay import Replay
from lightning_lazydata.ops.simplify import PixelOp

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
    require(gets_pil(form) and not form.fields)
    filter = _filter_draw(transform.interpolation)

    def draw(size: Size) -> list[PixelOp]:
        top, left, down, across = transform.get_params(blank_image(size), transform.scale, transform.ratio)
        resize = Resize(tuple(transform.size), Filters(Filter("pillow", filter())))
        return [*window(size, (top, left), (down, across)), resize]

    return Rule(draw)


@rule("timm.MaybePILToTensor", {})
def _to_tensor(transform: Any, form: Form) -> Rule:
    require(gets_pil(form) and not form.fields)
    return Rule(lambda size: ())


def _paint_with(kernel: Callable[..., Array]) -> Callable[..., Paint]:
    return lambda *amounts: Paint(kernel, amounts)


# The op for some amounts, by the name of timm's function.
_COLOURS: dict[str, Callable[..., Paint]] = {
    "auto_contrast": _paint_with(pillow.autocontrast),
    "equalize": _paint_with(pillow.equalize),
    "invert": lambda: Paint.table(pillow.solarizing(0)),
    "solarize": lambda threshold: Paint.table(pillow.solarizing(threshold)),
    "solarize_add": lambda added: Paint.table(as_table(LEVELS + added * (LEVELS < 128))),
    "posterize": lambda bits: Paint.table(pillow.posterizing(bits)),
    "contrast": _paint_with(pillow.contrast),
    "color": _paint_with(pillow.saturation),
    "brightness": _paint_with(pillow.brightness),
    "sharpness": _paint_with(pillow.sharpness),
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


def _warp(kernel: Callable[..., Array], size: Size, *arguments: Any) -> Replay:
    return Replay(lambda image, motion, partners: kernel(image, None, *arguments), size)


def _operation(op: Any, form: Form) -> Callable[[Size], list[PixelOp]]:
    """Draws the op of one `AugmentOp`."""
    require(gets_pil(form) and form.is_rgb and not form.fields)
    name = getattr(getattr(op, "aug_fn", None), "__name__", "")
    is_stock = name in (*_COLOURS, *_MATRICES, "rotate") and op.aug_fn.__module__ == type(op).__module__
    require(is_stock and type(op).__module__.startswith("timm."))
    require(np.shape(colour := op.kwargs["fillcolor"]) == (3,) and all(0 <= level <= 255 for level in colour))
    filter, fill = _filter_draw(op.kwargs["resample"], nearest_too=True), tuple(map(int, colour))

    def draw(size: Size) -> list[PixelOp]:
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
            return [_COLOURS[name](*amounts)]
        if name == "rotate":
            return [_warp(pillow.rotate, size, amounts[0], filter(), fill)]
        return [_warp(pillow.affine, size, _MATRICES[name](amounts[0], *size), filter(), fill)]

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
    operations, weights = [_operation(op, form) for op in transform.ops], transform.choice_weights

    def draw(size: Size) -> list[PixelOp]:
        chosen = np.random.choice(len(operations), transform.num_layers, weights is None, weights).tolist()
        return [op for at in chosen for op in operations[at](size)]

    return Rule(draw)


@rule(
    "timm.AutoAugment",
    *(
        lambda kind, name=name: sys.modules[kind.__module__].auto_augment_transform(name, {"translate_const": 9})
        for name in ("original-mstd0.5", "v0")
    ),
)
def _auto_augment(transform: Any, form: Form) -> Rule:
    policies = [[_operation(op, form) for op in policy] for policy in transform.policy]
    return Rule(lambda size: [op for operation in random.choice(policies) for op in operation(size)])
