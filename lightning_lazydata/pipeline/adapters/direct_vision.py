"""Direct steps for torchvision's transforms, v1 and v2, which give what those give for a PIL image.

Each takes the same numbers from torch's global generator as its transform does, but into a tensor that it keeps.
"""

import functools
import math
from typing import Any

import cv2
import numpy as np
import torch

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import convolution, pillow
from lightning_lazydata.pipeline.adapters.batch_planners import NoKernel
from lightning_lazydata.pipeline.normalize import Normalization, write_image
from lightning_lazydata.pipeline.ops import Direct, Flip

_FILTERS = {"nearest": pillow.NEAREST, "bilinear": pillow.BILINEAR, "bicubic": pillow.BICUBIC}
_ATTEMPTS = 10
_ENHANCEMENTS = {
    "Brightness": pillow.brightness,
    "Contrast": pillow.contrast,
    "Color": pillow.saturation,
    "Sharpness": pillow.sharpness,
}


class Draws:
    """Single numbers from torch's global generator."""

    def __init__(self) -> None:
        with torch.inference_mode(False), torch.device("cpu"):
            self._real, self._whole = torch.empty(1), torch.empty(1, dtype=torch.int64)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return self._real.uniform_(low, high).item()

    def exp_of_uniform(self, low: float, high: float) -> float:
        return self._real.uniform_(low, high).exp_().item()

    def below(self, end: int) -> int:
        return int(self._whole.random_(0, end).item())


def _is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


def pillow_filter(interpolation: Any, nearest_too: bool = False) -> int:
    """Pillow's number for an interpolation in any of torchvision's forms."""
    number = _FILTERS.get(getattr(interpolation, "value", interpolation), interpolation)
    if number not in (pillow.BILINEAR, pillow.BICUBIC) and not (nearest_too and number == pillow.NEAREST):
        raise NoKernel
    return int(number)


def rgb_fill(fill: Any) -> tuple[int, ...]:
    values = [fill or 0] if isinstance(fill, int | float | None) else fill
    if not isinstance(values, list | tuple) or len(values) not in (1, 3) or not all(0 <= v <= 255 for v in values):
        raise NoKernel
    return tuple(map(int, values)) * (3 // len(values))


def threshold_of(transform: Any) -> float:
    """The number below which a uniform draw fires the transform. torch compares the two in the draw's precision."""
    return float(torch.tensor(float(transform.p), device="cpu"))


def sometimes(transform: Any, direct: Direct, threshold: float | None = None) -> Direct:
    uniform, threshold = Draws().uniform, threshold_of(transform) if threshold is None else threshold
    return lambda image, out: direct(image, out) if uniform() < threshold else image


def random_apply(transform: Any, inner: Direct) -> Direct:
    # v1's also fires for a draw that equals p.
    return sometimes(transform, inner, None if _is_v2(transform) else math.nextafter(threshold_of(transform), 2))


def _resized_crop(transform: Any) -> Direct:
    draws, filter, size = Draws(), pillow_filter(transform.interpolation), _pair(transform.size)
    scale, ratio, log_ratio = transform.scale, transform.ratio, torch.tensor(transform.ratio).log().tolist()

    def run(image: Array, out: Array | None) -> Array:
        height, width = image.shape[:2]
        for _ in range(_ATTEMPTS):
            area, aspect = height * width * draws.uniform(*scale), draws.exp_of_uniform(*log_ratio)
            across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < across <= width and 0 < down <= height:
                top, left = draws.below(height - down + 1), draws.below(width - across + 1)
                break
        else:
            down = round(width / min(ratio)) if width / height < min(ratio) else height
            across = round(height * max(ratio)) if width / height > max(ratio) else width
            top, left = (height - down) // 2, (width - across) // 2
        return pillow.resize(image[top : top + down, left : left + across], out, size, filter)

    return run


def _pair(size: Any) -> tuple[int, int]:
    if len(size) != 2 or not all(type(side) is int and side > 0 for side in size):
        raise NoKernel
    return size[0], size[1]


def _resize(transform: Any) -> Direct:
    filter, size = pillow_filter(transform.interpolation), np.ravel(transform.size).tolist()
    if transform.max_size is not None:
        raise NoKernel
    side, _ = _pair(size * 2 if len(size) == 1 else size)

    def run(image: Array, out: Array | None) -> Array:
        shorter = min(image.shape[:2])
        new = tuple(int(side * old / shorter) for old in image.shape[:2]) if len(size) == 1 else tuple(size)
        return image if new == image.shape[:2] else pillow.resize(image, out, new, filter)

    return run


def _centre_crop(transform: Any) -> Direct:
    down, across = _pair(transform.size)

    def run(image: Array, out: Array | None) -> Array:
        lacking = max(down - image.shape[0], 0), max(across - image.shape[1], 0)
        if any(lacking):
            image = np.pad(image, [(count // 2, (count + 1) // 2) for count in (*lacking, 0)])
        top, left = round((image.shape[0] - down) / 2), round((image.shape[1] - across) / 2)
        return image[top : top + down, left : left + across]

    return run


def _random_crop(transform: Any) -> Direct:
    draws, is_v2, (down, across) = Draws(), _is_v2(transform), _pair(transform.size)
    fill, (margin, *others) = rgb_fill(transform.fill), set(np.ravel(transform.padding or 0).tolist())
    if others or margin < 0 or transform.pad_if_needed or transform.padding_mode != "constant":
        raise NoKernel

    def run(image: Array, out: Array | None) -> Array:
        if margin:
            image = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_CONSTANT, None, fill)
        spare = image.shape[0] - down, image.shape[1] - across
        if min(spare) < 0:
            raise ValueError(f"the crop is larger than the image, {image.shape[:2]}")
        top, left = (draws.below(room + 1) if (room if is_v2 else any(spare)) else 0 for room in spare)
        return image[top : top + down, left : left + across]

    return run


def _colour_jitter(transform: Any) -> Direct:
    uniform, ranges = Draws().uniform, (transform.brightness, transform.contrast, transform.saturation, transform.hue)
    operations = (pillow.brightness, pillow.contrast, pillow.saturation, pillow.hue)

    def run(image: Array, out: Array | None) -> Array:
        order, factors = torch.randperm(4).tolist(), [limits and uniform(*limits) for limits in ranges]
        for at in order:
            if (factor := factors[at]) is not None:
                image = operations[at](image, out, int(factor * 255) if operations[at] is pillow.hue else factor)
        return image

    return run


def _gaussian_blur(transform: Any) -> Direct:
    from torchvision.transforms import _functional_tensor
    from torchvision.transforms.v2.functional import _misc

    bell = (_misc if _is_v2(transform) else _functional_tensor)._get_gaussian_kernel1d  # noqa: SLF001
    uniform, (width, height) = Draws().uniform, _pair(transform.kernel_size)

    def run(image: Array, out: Array | None) -> Array:
        sigma = uniform(*transform.sigma)
        weights = {taps: bell(taps, sigma, torch.float32, "cpu").numpy() for taps in {height, width}}
        return convolution.blur(image, out, weights[height], weights[width])

    return run


def _augment(name: str, image: Array, out: Array | None, amount: float, filter: int, fill: Any) -> Array:
    """One of the operations that RandAugment and TrivialAugmentWide choose from."""
    if name in _ENHANCEMENTS:
        return _ENHANCEMENTS[name](image, out, 1.0 + amount)
    # torchvision takes a shear through degrees and back, which may change its last bit.
    angle = math.radians(math.degrees(math.atan(amount)))
    match name:
        case "ShearX":
            return pillow.affine(image, out, (1, math.tan(angle), 0, 0, 1, 0), filter, fill)
        case "ShearY":
            return pillow.affine(image, out, (1, 0, 0, math.sin(angle) / math.cos(angle), 1, 0), filter, fill)
        case "TranslateX":
            return pillow.affine(image, out, (1, 0, -int(amount), 0, 1, 0), filter, fill)
        case "TranslateY":
            return pillow.affine(image, out, (1, 0, 0, 0, 1, -int(amount)), filter, fill)
        case "Rotate":
            return pillow.rotate(image, out, amount, filter, fill)
        case "Posterize":
            return pillow.posterize(image, out, int(amount))
        case "Solarize":
            return pillow.solarize(image, out, amount)
        case "AutoContrast":
            return pillow.autocontrast(image, out)
        case "Equalize":
            return pillow.equalize(image, out)
        case "Identity":
            return image
    raise NoKernel


def _policy(transform: Any) -> Direct:
    """RandAugment, or TrivialAugmentWide, which takes one operation and draws its magnitude."""
    draws, is_v2, bins = Draws(), _is_v2(transform), transform.num_magnitude_bins
    filter, fill = pillow_filter(transform.interpolation, nearest_too=True), rgb_fill(transform.fill)
    count, magnitude = getattr(transform, "num_ops", 1), getattr(transform, "magnitude", None)

    @functools.lru_cache(64)
    def choices(size: tuple[int, int]) -> list[tuple[str, list[float], bool]]:
        """Each operation's name, its amounts if it has any, and whether they may be negated."""
        if is_v2:
            space = {name: (of(bins, *size), signed) for name, (of, signed) in transform._AUGMENTATION_SPACE.items()}  # noqa: SLF001
            space["Solarize"] = space["Solarize"][0].double() * 255, False
        else:
            space = transform._augmentation_space(bins, *[size] * (magnitude is not None))  # noqa: SLF001
        return [(name, all_.tolist() if np.ndim(all_) else [], signed) for name, (all_, signed) in space.items()]

    def run(image: Array, out: Array | None) -> Array:
        known = choices(image.shape[:2])
        for _ in range(count):
            name, amounts, signed = known[draws.below(len(known))]
            amount = amounts[draws.below(bins) if magnitude is None else magnitude] if amounts else 0.0
            if signed and (draws.uniform() <= 0.5 if is_v2 else draws.below(2)):
                amount = -amount
            image = _augment(name, image, out, amount, filter, fill)
        return image

    return run


def _normalize(transform: Any) -> Direct:
    """Gives float32, with its channels apart in memory, as a tensor has them."""
    mean, std = np.ravel(transform.mean), np.ravel(transform.std)
    if {len(mean), len(std)} - {1, 3} or not (std.min() > 0 and mean.max() <= 1):
        raise NoKernel
    normalization = Normalization.of(mean, std)

    def run(image: Array, out: Array | None) -> Array:
        write_image(image, planes := np.empty((3, *image.shape[:2]), np.float32), normalization, streaming=False)
        return planes.transpose(1, 2, 0)

    return run


#: By the name of the class: what makes its direct step, and the arguments of an example to compare that with.
MAKERS: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "RandomResizedCrop": (_resized_crop, (20, (0.5, 1.2))),
    "Resize": (_resize, (17,)),
    "CenterCrop": (_centre_crop, ((13, 43),)),
    "RandomCrop": (_random_crop, (20, 2)),
    "RandomHorizontalFlip": (lambda t: sometimes(t, Flip(1).apply), ()),
    "RandomVerticalFlip": (lambda t: sometimes(t, Flip(0).apply), ()),
    "ColorJitter": (_colour_jitter, (0.4, 0.4, 0.4, 0.1)),
    "RandomGrayscale": (lambda t: sometimes(t, lambda image, out: pillow.saturation(image, out, 0.0)), (0.5,)),
    "RandomSolarize": (lambda t: sometimes(t, lambda image, out: pillow.solarize(image, out, t.threshold)), (99,)),
    "GaussianBlur": (_gaussian_blur, ((3, 7),)),
    "RandAugment": (_policy, (8,)),
    "TrivialAugmentWide": (_policy, ()),
    "Normalize": (_normalize, ((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))),
}
