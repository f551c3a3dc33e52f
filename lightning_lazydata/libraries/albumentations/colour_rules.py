"""Rules for albumentations' colour, noise, blur and dropout transforms. Each has its transform draw the parameters."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import opencv
from lightning_lazydata.kernels.resizing import in_channel_groups
from lightning_lazydata.kernels.store import with_channels_in, with_dense_rows
from lightning_lazydata.kernels.tables import LEVELS
from lightning_lazydata.libraries.albumentations.geometry_rules import drawn
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.paint import Paint, dropout
from lightning_lazydata.ops.simplify import PixelOp

_FOR_SCANS = ("RandomBrightnessContrast", "RandomGamma")


@rule("albumentations.NoOp", {})
def _nothing(transform: Any, form: Form) -> Rule:
    return Rule(lambda size: ())


@rule("albumentations.RandomBrightnessContrast", {}, {"ensure_safe_range": True, "p": 1}, {"brightness_by_max": False})
@rule("albumentations.RandomGamma", {})
@rule("albumentations.InvertImg", {})
@rule("albumentations.Solarize", {"threshold_range": (0.2, 0.8)})
@rule("albumentations.Posterize", {"num_bits": (2, 6)})
@rule("albumentations.RGBShift", {})
@rule("albumentations.RandomToneCurve", {}, {"per_channel": True})
@rule("albumentations.MultiplicativeNoise", {}, {"per_channel": True}, {"elementwise": True})
def _table(transform: Any, form: Form) -> Rule:
    """For a transform that changes each value by itself. Running it on the 256 levels gives its table."""
    require(getattr(transform, "brightness_by_max", True) and not getattr(transform, "elementwise", False))
    if form.axes == 3 and form.dtype == np.float32 and type(transform).__name__ in _FOR_SCANS:
        return _on_floats(transform)
    require(form.dtype == np.uint8 and form.channels in (1, 3))
    by_channel = getattr(transform, "per_channel", False) or isinstance(getattr(transform, "num_bits", 0), list)
    channels = form.channels if by_channel or type(transform).__name__ == "RGBShift" else 1
    # Two rows, since the library takes an image's shape for that of a parameter if they are equal.
    levels = np.ascontiguousarray(np.broadcast_to(LEVELS.astype(np.uint8).reshape(2, -1, 1), (2, 128, channels)))

    def draw(size: Size) -> list[Paint]:
        params = transform.get_params()
        params |= transform.get_params_dependent_on_data(params, {"image": levels})
        return [Paint.table(transform.apply(levels.copy(), **params).reshape(len(LEVELS), -1).T)]

    return Rule(draw)


def _on_floats(transform: Any) -> Rule:
    """Floats have no table, so the transform's own arithmetic is the kernel. A scan then needs one call in all."""

    def kernel(image: Array, out: Array | None, params: dict[str, Any]) -> Array:
        return np.asarray(transform.apply(with_dense_rows(image), **params)).reshape(image.shape)

    def draw(size: Size) -> list[Paint]:
        params = transform.get_params()
        params |= transform.get_params_dependent_on_data(params, {"image": np.zeros((1, 1, 1), np.float32)})
        return [Paint(kernel, (params,), is_pointwise=True)]

    return Rule(draw)


@rule(
    "albumentations.ColorJitter",
    {},
    {"brightness": 0.5, "contrast": 0, "saturation": 0.5, "hue": 0, "p": 1},
    {"brightness": (0, 0), "contrast": (0, 0), "saturation": (0, 0), "hue": (0.35, 0.35), "p": 0.1},
)
def _colour_jitter(transform: Any, form: Form) -> Rule:
    require(form.is_rgb)

    def draw(size: Size) -> list[Paint]:
        params = transform.get_params()
        brightness, contrast, saturation, hue = map(params.get, ("brightness", "contrast", "saturation", "hue"))
        # An amount that changes nothing leaves its operation out.
        ops = (
            brightness != 1 and Paint.table(opencv.scaled_levels(brightness)),
            contrast != 1 and Paint(opencv.contrast, (contrast,)),
            saturation != 1 and Paint(opencv.saturation, (saturation,), is_pointwise=True),
            hue != 0 and Paint(opencv.shift_hsv, (opencv.HUES * hue, 0, 0)),
        )
        return [op for at in params["order"] if (op := ops[at])]

    return Rule(draw)


@rule("albumentations.HueSaturationValue", {}, {"hue_shift_limit": 0, "val_shift_limit": 0.2, "p": 1})
def _hue_saturation_value(transform: Any, form: Form) -> Rule:
    require(form.is_rgb)

    def draw(size: Size) -> list[Paint]:
        hue, saturation, value = shifts = tuple(transform.get_params().values())
        return [Paint(opencv.shift_hsv, (hue, int(saturation), int(value)))] if any(shifts) else []

    return Rule(draw)


@rule("albumentations.ToGray", {}, {"method": "max"})
def _to_grey(transform: Any, form: Form) -> Rule:
    require(form.is_rgb and transform.method == "weighted_average" and transform.num_output_channels == 3)
    return Rule(lambda size: [Paint(opencv.saturation, (0.0,), is_pointwise=True)])


@rule("albumentations.ChannelShuffle", {})
def _channel_shuffle(transform: Any, form: Form) -> Rule:
    def draw(size: Size) -> list[Paint]:
        order = drawn(transform, (*size, form.channels))["channels_shuffled"]
        return [Paint(with_channels_in, (order,), is_pointwise=True)]

    require(form.dtype == np.uint8 and form.channels > 1)
    return Rule(draw)


def _noisy(image: Array, out: Array | None, seed: int, mean: float, std: float, planes: int) -> Array:
    # Without a mean, OpenCV's float32 rounds as the library's float64 does once that is cast.
    noise = np.empty((*image.shape[:2], planes), np.float64 if mean else np.float32)
    cv2.setRNGSeed(seed)
    cv2.randn(noise, np.full(planes, mean, np.float32), np.full(planes, std, np.float32))
    noise = noise.astype(np.float32, copy=False)
    steps = np.multiply(noise, np.float32(255), noise).astype(np.int16)
    steps = steps if planes == image.shape[2] else cv2.merge([steps] * image.shape[2])
    return np.asarray(cv2.add(with_dense_rows(image), steps, dtype=cv2.CV_8U)).reshape(image.shape)


@rule("albumentations.GaussNoise", {}, {"mean_range": (-0.1, 0.1), "std_range": (0, 0.1)}, {"per_channel": False})
def _gauss_noise(transform: Any, form: Form) -> Rule:
    require(form.dtype == np.uint8 and form.channels in (1, 3) and transform.noise_scale_factor == 1)
    planes = form.channels if transform.per_channel else 1

    def draw(size: Size) -> list[Paint]:
        std, mean = (transform.py_random.uniform(*limits) for limits in (transform.std_range, transform.mean_range))
        return [Paint(_noisy, (int(transform.random_generator.integers(0, 2**16)), mean, std, planes))]

    return Rule(draw)


def _filtered(image: Array, out: Array | None, weights: Array) -> Array:
    # OpenCV's own filter is as fast as a kernel with the same roundings can be.
    return in_channel_groups(with_dense_rows(image), lambda part: cv2.sepFilter2D(part, -1, weights, weights))


@rule("albumentations.GaussianBlur", {}, {"blur_limit": (3, 7), "p": 1})
def _gaussian_blur(transform: Any, form: Form) -> Rule:
    require(form.dtype == np.uint8)
    return Rule(lambda size: [Paint(_filtered, (drawn(transform, size)["kernel"],))])


@rule(
    "albumentations.CoarseDropout",
    {},
    {"num_holes_range": (1, 3), "fill": 9, "fill_mask": 255, "p": 1},
    {"fill": (1, 2, 3)},
    {"fill": "random"},
)
@rule("albumentations.GridDropout", {}, {"random_offset": False, "fill_mask": -100})
@rule("albumentations.Erasing", {})
def _dropout(transform: Any, form: Form) -> Rule:
    fill: Any = transform.fill
    mask_fill: Any = transform.fill_mask if "mask" in form.fields else None
    require(np.size(fill) in (1, form.channels) and all(value in range(256) for value in np.ravel(fill)))
    require(
        "boxes" not in form.fields and (mask_fill is None or (np.ndim(mask_fill) == 0 and "map" not in form.fields))
    )

    def draw(size: Size) -> Sequence[PixelOp]:
        rows = drawn(transform, size)["holes"].tolist()
        return dropout(size, [np.s_[top:bottom, left:right] for left, top, right, bottom in rows], fill, mask_fill)

    return Rule(draw)
