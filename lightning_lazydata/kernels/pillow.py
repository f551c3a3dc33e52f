"""The operations of Pillow that torchvision's and timm's transforms come down to, on uint8 RGB or grey arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.available import PILLOW, PILLOW_FUSED, native
from lightning_lazydata.kernels.operation import Operation
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.kernels.tables import FLOAT_LEVELS, LEVELS, as_table, look_up

NEAREST, BILINEAR, BICUBIC = 0, 2, 3
#: The factors with which brightness and the like are compared with their library.
TRIAL_FACTORS = [(0.0,), (0.7,), (1.3,)]
# Some versions resize an image that is this many times as high as wide in another order.
_TALL = 100
# Coordinates from here on do not fit Pillow's fixed point.
_FIXED_POINT_END = 32768


def _as_pil(image: Array) -> Image.Image:
    return Image.fromarray(with_dense_rows(image)[:, :, 0] if image.shape[2] == 1 else with_dense_rows(image))


def _fill_colour(image: Array, fill: Sequence[int]) -> Any:
    return fill[0] if image.shape[2] == 1 else fill


def _resized(image: Array, kept: Sequence[int], corner: Sequence[int], size: Sequence[int], filter: int) -> Array:
    whole = np.asarray(_as_pil(image).resize((size[1], size[0]), filter))
    return whole[corner[0] : corner[0] + kept[0], corner[1] : corner[1] + kept[1]]


@functools.cache
def _chooses_order() -> bool:
    """Whether Pillow starts with the vertical pass where that saves work, as its newer versions do."""
    image = np.random.default_rng(0).integers(0, 256, (30, 8, 3), np.uint8)
    native.resample(image, out := np.empty((9, 7, 3), np.uint8), (9, 7), (0, 0), BILINEAR, PILLOW, True)
    return np.array_equal(out, _resized(image, (9, 7), (0, 0), (9, 7), BILINEAR))


def _resize(image: Array, out: Array, kept: Any, corner: Sequence[int], size: Sequence[int], filter: int) -> None:
    height, width = image.shape[:2]
    if height > _TALL * width:
        raise NotImplementedError
    vertical_first = height - size[0] > max(0, 2 * (width - size[1])) and _chooses_order()
    native.resample(image, out, size, corner, filter, PILLOW, vertical_first)


RESIZE_TRIALS = [(size, (0, 0), size, f) for size in ((80, 111), (23, 90), (50, 31)) for f in (BILINEAR, BICUBIC)]
#: Its arguments are the size and corner of the part that is kept, the size of the whole result, and the filter.
resize = Operation("Pillow's resize", _resized, _resize, RESIZE_TRIALS, resizes=True)


def _transformed(image: Array, matrix: Sequence[float], filter: Any, fill: Any) -> Image.Image:
    picture = _as_pil(image)
    return picture.transform(picture.size, Image.Transform.AFFINE, matrix, filter, fillcolor=_fill_colour(image, fill))


def _affine(image: Array, out: Array, matrix: Sequence[float], filter: int, fill: Sequence[int]) -> None:
    if filter == NEAREST:
        # Without a turn or a shear, Pillow steps in doubles, which is the same only for whole numbers.
        in_doubles = matrix[1] == matrix[3] == 0 and any(number % 1 for number in matrix)
        height, width = image.shape[:2]
        reach = max(abs(by_x) * width + abs(by_y) * height + abs(by) for by_x, by_y, by in (matrix[:3], matrix[3:]))
        if in_doubles or reach >= _FIXED_POINT_END:
            raise NotImplementedError
    native.affine(image, out, matrix, filter, PILLOW, fill)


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
    lambda image, degrees, filter, fill: _as_pil(image).rotate(degrees, filter, fillcolor=_fill_colour(image, fill)),
    _rotate,
    [(-21.3, NEAREST, (1, 2, 3)), (9.0, BICUBIC, (0, 0, 0))],
)


def solarizing(threshold: float) -> Array:
    """The table that inverts the levels from this one on."""
    return np.where(threshold > LEVELS, LEVELS, 255 - LEVELS).astype(np.uint8)


def posterizing(bits: int) -> Array:
    dropped = 8 - min(max(bits, 0), 8)
    return (LEVELS >> dropped << dropped).astype(np.uint8)


def _enhancement(name: str, by_kernel: Any) -> Operation:
    def by_library(image: Array, factor: float) -> Any:
        return getattr(ImageEnhance, name)(_as_pil(image)).enhance(factor)

    return Operation(f"Pillow's {name}", by_library, by_kernel, TRIAL_FACTORS)


def _blended_level(base: int, value: int, factor: float) -> Any:
    return Image.blend(Image.new("L", (1, 1), base), Image.new("L", (1, 1), value), factor).getpixel((0, 0))


@functools.cache
def _blend() -> tuple[int, bool]:
    """Whose arithmetic Pillow's blend has here, and whether it rounds, as from 13.1 on, or truncates.

    On ARM its compiler fuses the product and the sum. Too few pixels show that for a trial to find it.
    """
    rounds = _blended_level(0, 1, 0.75) == 1
    # 200 - 1.1 * 175 reaches 7.5, and 200 - 1.1 * 180 reaches 2, only if the product is rounded first.
    value, unfused = (25, 8) if rounds else (20, 2)
    return PILLOW if _blended_level(200, value, 1.1) == unfused else PILLOW_FUSED, rounds


def _blend_with_level(image: Array, out: Array, factor: float, level: int = 0) -> None:
    library, rounds = _blend()
    # In doubles the product is exact, as in a fused step.
    levels = FLOAT_LEVELS if library == PILLOW else LEVELS.astype(float)
    table = ((levels - level) * np.float32(factor) + level).astype(np.float32, copy=False)
    look_up(image, out, as_table(table + np.float32(0.5) if rounds else table))


def _contrast(image: Array, out: Array, factor: float) -> None:
    total = cv2.sumElems(image)[0] if image.shape[2] == 1 else native.sum_grey(image, PILLOW)
    _blend_with_level(image, out, factor, int(total / (image.shape[0] * image.shape[1]) + 0.5))


brightness = _enhancement("Brightness", _blend_with_level)
contrast = _enhancement("Contrast", _contrast)
saturation = _enhancement("Color", lambda image, out, factor: native.saturate(image, out, factor, *_blend()))
sharpness = _enhancement("Sharpness", lambda image, out, factor: native.sharpen(image, out, factor, *_blend()))


def _hue_shifted(image: Array, turns: float) -> Image.Image:
    if image.shape[2] == 1:
        return _as_pil(image)
    hue, *others = _as_pil(image).convert("HSV").split()
    return Image.merge("HSV", (hue.point(((LEVELS + int(turns * 255)) % 256).tolist()), *others)).convert("RGB")


#: Its argument is in turns.
hue = Operation(
    "Pillow's HSV",
    _hue_shifted,
    lambda image, out, turns: native.shift_hsv(image, out, 0, (int(turns * 255) % 256, 0, 0), PILLOW, 0),
    [(0,), (-0.08,)],
)


def histograms(image: Array) -> Array:
    return np.frombuffer(native.count_levels(image), np.int64).reshape(3, 256)


@functools.lru_cache(maxsize=4096)
def _stretching(low: int, high: int) -> Array:
    """The table of autocontrast for this range of levels. Pillow makes it, since its versions round differently."""
    ramp = Image.fromarray(LEVELS.clip(low, high).astype(np.uint8)[None])
    return np.asarray(ImageOps.autocontrast(ramp)).ravel()


def _autocontrast(image: Array, out: Array) -> None:
    used = (counts.nonzero()[0] for counts in histograms(image))
    look_up(image, out, np.array([_stretching(int(levels[0]), int(levels[-1])) for levels in used]))


def _equalize(image: Array, out: Array) -> None:
    tables = []
    for counts in histograms(image):
        step = (image.size // 3 - int(counts[counts.nonzero()[0][-1]])) // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else LEVELS)
    look_up(image, out, as_table(tables))


autocontrast = Operation(
    "Pillow's autocontrast", lambda image: ImageOps.autocontrast(_as_pil(image)), _autocontrast, [()]
)
equalize = Operation("Pillow's equalize", lambda image: ImageOps.equalize(_as_pil(image)), _equalize, [()])
