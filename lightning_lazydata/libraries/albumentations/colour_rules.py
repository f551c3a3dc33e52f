"""Rules for albumentations' colour, blur and dropout transforms. Each has its transform draw the parameters."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import available, opencv
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.libraries.albumentations.geometry_rules import drawn
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.paint import Paint

# Each operation of a ColorJitter, with the amount for which it is left out.
_JITTER = (
    ("brightness", opencv.brightness, 1),
    ("contrast", opencv.contrast, 1),
    ("saturation", opencv.saturation, 1),
    ("hue", opencv.hue, 0),
)


@rule(
    "albumentations.ColorJitter",
    {},
    {"brightness": 0.5, "contrast": 0, "saturation": 0.5, "hue": 0, "p": 1},
    {"brightness": (0, 0), "contrast": (0, 0), "saturation": (0, 0), "hue": (0.35, 0.35), "p": 0.1},
)
def _colour_jitter(transform: Any, form: Form) -> Rule:
    require(form.is_rgb and not available.why_absent())

    def draw(size: Size) -> list[Paint]:
        params = transform.get_params()
        in_order = (_JITTER[at] for at in params["order"])
        return [Paint(kernel, (params[name],)) for name, kernel, neutral in in_order if params[name] != neutral]

    return Rule(draw)


@rule("albumentations.ToGray", {}, {"method": "max"})
def _to_grey(transform: Any, form: Form) -> Rule:
    require(form.is_rgb and not available.why_absent())
    require(transform.method == "weighted_average" and transform.num_output_channels == 3)
    return Rule(lambda size: [Paint(opencv.saturation, (0.0,))])


def _filtered(image: Array, out: Array | None, weights: Array) -> Array:
    # OpenCV's own filter is as fast as a kernel with the same roundings can be.
    return np.asarray(cv2.sepFilter2D(with_dense_rows(image), -1, weights, weights))


@rule("albumentations.GaussianBlur", {}, {"blur_limit": (3, 7), "p": 1})
def _gaussian_blur(transform: Any, form: Form) -> Rule:
    require(form.is_rgb)
    return Rule(lambda size: [Paint(_filtered, (drawn(transform, size)["kernel"],))])


def _with_holes(image: Array, out: Array | None, holes: Sequence[Sequence[int]], fill: float) -> Array:
    image = image if image is out else with_dense_rows(image).copy()
    for left, top, right, bottom in holes:
        image[top:bottom, left:right] = fill
    return image


@rule("albumentations.CoarseDropout", {}, {"num_holes_range": (1, 3), "fill": 9, "p": 1}, {"fill": "random"})
def _coarse_dropout(transform: Any, form: Form) -> Rule:
    require(transform.fill in range(256) and "boxes" not in form.fields)
    require(transform.fill_mask is None or "mask" not in form.fields)
    return Rule(lambda size: [Paint(_with_holes, (drawn(transform, size)["holes"].tolist(), transform.fill))])
