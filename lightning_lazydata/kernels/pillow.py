"""The operations of Pillow that torchvision's and timm's transforms come down to, on uint8 RGB arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.available import native
from lightning_lazydata.kernels.operation import LEVELS, Operation

NEAREST, BILINEAR, BICUBIC = 0, 2, 3
_FLOAT_LEVELS = LEVELS.astype(np.float32)
_FACTORS = [(0.0,), (0.7,), (1.3,)]
# Some versions resize an image that is this many times as high as wide in another order.
_TALL = 100
# Coordinates from here on do not fit Pillow's fixed point.
_FIXED_POINT_END = 32768


def _resized(image: Array, size: Sequence[int], filter: int) -> Image.Image:
    return Image.fromarray(image).resize((size[1], size[0]), filter)


@functools.cache
def _chooses_order() -> bool:
    """Whether Pillow starts with the vertical pass where that saves work, as its newer versions do."""
    image = np.random.default_rng(0).integers(0, 256, (30, 8, 3), np.uint8)
    native.resample(image, out := np.empty((9, 7, 3), np.uint8), BILINEAR, True)
    return np.array_equal(out, np.asarray(_resized(image, (9, 7), BILINEAR)))


def _resize(image: Array, out: Array, size: Sequence[int], filter: int) -> None:
    height, width = image.shape[:2]
    if height > _TALL * width:
        raise NotImplementedError
    native.resample(image, out, filter, height - size[0] > max(0, 2 * (width - size[1])) and _chooses_order())


_SIZES = ((80, 111), (23, 90), (50, 31))
resize = Operation(
    "Pillow's resize", _resized, _resize, [(size, f) for size in _SIZES for f in (BILINEAR, BICUBIC)], resizes=True
)


def _transformed(image: Array, matrix: Sequence[float], filter: Any, fill: Any) -> Image.Image:
    picture = Image.fromarray(image)
    return picture.transform(picture.size, Image.Transform.AFFINE, matrix, filter, fillcolor=fill)


def _affine(image: Array, out: Array, matrix: Sequence[float], filter: int, fill: Sequence[int]) -> None:
    if filter == NEAREST:
        # Without a turn or a shear, Pillow steps in doubles, which is the same only for whole numbers.
        in_doubles = matrix[1] == matrix[3] == 0 and any(number % 1 for number in matrix)
        height, width = image.shape[:2]
        reach = max(abs(by_x) * width + abs(by_y) * height + abs(by) for by_x, by_y, by in (matrix[:3], matrix[3:]))
        if in_doubles or reach >= _FIXED_POINT_END:
            raise NotImplementedError
    native.affine(image, out, matrix, filter, fill)


_MATRICES = ((0.9, 0.31, -5.2, -0.4, 0.87, 9.1), (1, 0, 7, 0, 1, -3))
affine = Operation(
    "Pillow's affine transform",
    _transformed,
    _affine,
    [(matrix, filter, (1, 2, 3)) for matrix in _MATRICES for filter in (NEAREST, BILINEAR, BICUBIC)],
)


def _rotate(image: Array, out: Array, degrees: float, filter: int, fill: Sequence[int]) -> None:
    angle, x, y = -math.radians(degrees % 360.0), image.shape[1] / 2, image.shape[0] / 2
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
    _affine(image, out, (cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y), filter, fill)


rotate = Operation(
    "Pillow's rotation",
    lambda image, degrees, filter, fill: Image.fromarray(image).rotate(degrees, filter, fillcolor=fill),
    _rotate,
    [(-21.3, NEAREST, (1, 2, 3)), (9.0, BICUBIC, (0, 0, 0))],
)

#: Its argument is a uint8 table with an entry for each level.
look_up = Operation(
    "Pillow's lookup",
    lambda image, table: Image.fromarray(image).point(table.tolist() * 3),
    lambda image, out, table: native.look_up(image, out, table.tobytes()),
    [((LEVELS * 7).astype(np.uint8),)],
)


def invert(image: Array, out: Array | None) -> Array:
    return solarize(image, out, 0)


def solarize(image: Array, out: Array | None, threshold: float) -> Array:
    return look_up(image, out, np.where(threshold > LEVELS, LEVELS, 255 - LEVELS).astype(np.uint8))


def posterize(image: Array, out: Array | None, bits: int) -> Array:
    return look_up(image, out, (LEVELS & -(2 ** (8 - min(max(bits, 0), 8)))).astype(np.uint8))


def _enhancement(name: str, by_kernel: Any) -> Operation:
    def by_library(image: Array, factor: float) -> Any:
        return getattr(ImageEnhance, name)(Image.fromarray(image)).enhance(factor)

    return Operation(f"Pillow's {name}", by_library, by_kernel, _FACTORS)


def _blend_with_level(image: Array, out: Array, factor: float, level: int = 0) -> None:
    table = (_FLOAT_LEVELS - level) * np.float32(factor) + level
    native.look_up(image, out, np.minimum(np.maximum(table, 0), 255).astype(np.uint8).tobytes())


def _contrast(image: Array, out: Array, factor: float) -> None:
    _blend_with_level(image, out, factor, int(native.sum_grey(image, False) / (image.size // 3) + 0.5))


brightness = _enhancement("Brightness", _blend_with_level)
contrast = _enhancement("Contrast", _contrast)
saturation = _enhancement("Color", lambda image, out, factor: native.saturate(image, out, factor, False))
sharpness = _enhancement("Sharpness", lambda image, out, factor: native.sharpen(image, out, factor))


def _hue_shifted(image: Array, shift: int) -> Image.Image:
    hue, *others = Image.fromarray(image).convert("HSV").split()
    return Image.merge("HSV", (hue.point(((LEVELS + shift) % 256).tolist()), *others)).convert("RGB")


#: Its argument is in 255ths of a turn.
hue = Operation(
    "Pillow's HSV",
    _hue_shifted,
    lambda image, out, shift: native.shift_hue(image, out, shift % 256, 0),
    [(0,), (-20,)],
)


def _histograms(image: Array) -> Array:
    return np.frombuffer(native.count_levels(image), np.int64).reshape(3, 256)


def _autocontrast(image: Array, out: Array) -> None:
    tables = []
    for counts in _histograms(image):
        used = counts.nonzero()[0]
        low, high = int(used[0]), int(used[-1])
        scale = 255.0 / max(high - low, 1)
        tables.append(LEVELS * scale - low * scale if high > low else LEVELS)
    native.look_up(image, out, np.clip(tables, 0, 255).astype(np.uint8).tobytes())


def _equalize(image: Array, out: Array) -> None:
    tables = []
    for counts in _histograms(image):
        step = (image.size // 3 - int(counts[counts.nonzero()[0][-1]])) // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else LEVELS)
    native.look_up(image, out, np.minimum(tables, 255).astype(np.uint8).tobytes())


autocontrast = Operation(
    "Pillow's autocontrast", lambda image: ImageOps.autocontrast(Image.fromarray(image)), _autocontrast, [()]
)
equalize = Operation("Pillow's equalize", lambda image: ImageOps.equalize(Image.fromarray(image)), _equalize, [()])
