"""Rules for torchvision's colour, blur and erasing transforms, in v1 and v2, and for Normalize."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms import _functional_tensor
from torchvision.transforms.v2.functional import _misc

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import convolution, pillow
from lightning_lazydata.kernels.store import Scaling, with_channels_in, write_image
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision import draws
from lightning_lazydata.libraries.torchvision.traits import is_v2
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.paint import Paint

# The kernel's name for each of Pillow's enhancements, and whether it changes each pixel by itself.
_ENHANCEMENTS = {
    "Brightness": ("brightness", True),
    "Contrast": ("contrast", False),
    "Color": ("saturation", True),
    "Sharpness": ("sharpness", False),
}


class Painter:
    """Makes the ops of torchvision's colour functions, with Pillow's arithmetic or with that of tensors."""

    def __init__(self, transform: Any, form: Form) -> None:
        self._kernels = draws.kernels_for(transform, form)
        self.autocontrast, self.equalize = Paint(self._kernels.autocontrast), Paint(pillow.equalize)
        self.invert, self.grey = self.solarize(0), self.enhance("Color", 0.0)

    def enhance(self, name: str, factor: float) -> Paint:
        kernel, is_pointwise = _ENHANCEMENTS[name]
        return Paint(getattr(self._kernels, kernel), (factor,), is_pointwise)

    def hue(self, turns: float) -> Paint:
        return Paint(self._kernels.hue, (turns,), is_pointwise=True)

    def solarize(self, threshold: float) -> Paint:
        return Paint.table(pillow.solarizing(threshold if self._kernels is pillow else float(np.float32(threshold))))

    def posterize(self, bits: int) -> Paint:
        return Paint.table(pillow.posterizing(bits))

    def jitter(self, at: int, amount: float) -> Paint:
        """Brightness, contrast, saturation or hue, by its place in that list."""
        return self.hue(amount) if at == 3 else self.enhance(("Brightness", "Contrast", "Color")[at], amount)


@rule(
    "torchvision.ColorJitter",
    {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
    {"brightness": 0.5, "hue": 0.5},
)
def _colour_jitter(transform: Any, form: Form) -> Rule:
    uniform, paint = draws.Draws().uniform, Painter(transform, form)
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue

    def draw(size: Size) -> list[Paint]:
        order, amounts = torch.randperm(4).tolist(), [limits and uniform(*limits) for limits in ranges]
        return [paint.jitter(at, amounts[at]) for at in order if amounts[at] is not None]

    return Rule(draw)


@rule("torchvision.RandomPhotometricDistort", {}, {"p": 1})
def _photometric(transform: Any, form: Form) -> Rule:
    numbers, fires, paint = draws.Draws(), draws.coin(transform), Painter(transform, form)
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue

    def draw(size: Size) -> list[Paint]:
        amounts = [numbers.uniform(*limits) if fires() else None for limits in ranges]
        order = (0, 1, 2, 3) if numbers.uniform() < 0.5 else (0, 2, 3, 1)
        ops = [paint.jitter(at, amount) for at in order if (amount := amounts[at]) is not None]
        if fires():
            ops.append(Paint(with_channels_in, (torch.randperm(form.channels).tolist(),), is_pointwise=True))
        return ops

    return Rule(draw)


@rule("torchvision.RandomGrayscale", {"p": 0.5})
@rule("torchvision.RandomInvert", {})
@rule("torchvision.RandomAutocontrast", {})
@rule("torchvision.RandomEqualize", {})
@rule("torchvision.RandomPosterize", {"bits": 3})
@rule("torchvision.RandomSolarize", {"threshold": 99}, {"threshold": 200.5, "p": 1})
@rule("torchvision.RandomAdjustSharpness", {"sharpness_factor": 2}, {"sharpness_factor": 0.3})
def _one_function(transform: Any, form: Form) -> Rule:
    paint, name = Painter(transform, form), type(transform).__name__.removeprefix("Random")
    if name == "Posterize":
        require(transform.bits in range(9))
        return draws.sometimes(transform, paint.posterize(transform.bits))
    if name == "Solarize":
        require(transform.threshold <= 255)
        return draws.sometimes(transform, paint.solarize(transform.threshold))
    if name == "AdjustSharpness":
        return draws.sometimes(transform, paint.enhance("Sharpness", transform.sharpness_factor))
    return draws.sometimes(transform, paint.grey if name == "Grayscale" else getattr(paint, name.lower()))


@rule("torchvision.Grayscale", {"num_output_channels": 3}, {})
def _grey(transform: Any, form: Form) -> Rule:
    ops, channels = [Painter(transform, form).grey], transform.num_output_channels
    require(channels in (1, 3))
    if channels == form.channels:
        return Rule(lambda size: ops)
    ops.append(Paint(with_channels_in, ([0] * channels,), is_pointwise=True))
    return Rule(lambda size: ops, gives=form._replace(channels=channels))


@rule("torchvision.GaussianBlur", {"kernel_size": (3, 7)}, {"kernel_size": 9})
def _gaussian_blur(transform: Any, form: Form) -> Rule:
    require(form.is_rgb and form.takes != "float")
    bell = (_misc if is_v2(transform) else _functional_tensor)._get_gaussian_kernel1d  # noqa: SLF001
    uniform, (width, height) = draws.Draws().uniform, draws.pair(transform.kernel_size)

    def draw(size: Size) -> list[Paint]:
        sigma = uniform(*transform.sigma)
        weights = {taps: bell(taps, sigma, torch.float32, "cpu").numpy() for taps in {height, width}}
        return [Paint(convolution.blur, (weights[height], weights[width]))]

    return Rule(draw)


def _erased(image: Array, out: Array | None, part: tuple[slice, slice], values: torch.Tensor) -> Array:
    image = image if image is out else image.copy(order="K")
    image[part] = values.to(torch.uint8 if image.dtype == np.uint8 else torch.float32).permute(1, 2, 0).numpy()
    return image


@rule("torchvision.RandomErasing", {"p": 0.8}, {"value": 1}, {"value": "random", "scale": (0.5, 1)})
def _erasing(transform: Any, form: Form) -> Rule:
    draws.require_unconverted(form)
    require(form.dtype in (np.uint8, np.float32) and not draws.gets_pil(form))
    value = None if transform.value in (None, "random") else np.ravel(transform.value).astype(float).tolist()
    require(value is None or len(value) in (1, form.channels))
    fires = draws.coin(transform)

    def draw(size: Size) -> list[Paint]:
        if not fires():
            return []
        image = draws.blank_image(size, form.channels)
        top, left, down, across, values = transform.get_params(image, transform.scale, transform.ratio, value)
        return [] if values is image else [Paint(_erased, (np.s_[top : top + down, left : left + across], values))]

    return Rule(draw)


def _normalized(image: Array, out: Array | None, scaling: Scaling) -> Array:
    """Gives float32, with its channels apart in memory, as a tensor has them."""
    write_image(image, planes := np.empty((image.shape[2], *image.shape[:2]), np.float32), scaling, streaming=False)
    return planes.transpose(1, 2, 0)


@rule("torchvision.Normalize", {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}, {"mean": [0.5], "std": [0.25]})
def _normalize(transform: Any, form: Form) -> Rule:
    rows = np.ravel(transform.mean), np.ravel(transform.std)
    require(
        form.dtype == np.uint8 and form.takes == "float" and {*map(len, rows)} <= {1, form.channels} and all(rows[1])
    )
    paint = Paint(
        _normalized, (Scaling(255.0, *(tuple(np.resize(row, form.channels).tolist()) for row in rows)),), True
    )
    return Rule(lambda size: [paint], gives=form._replace(dtype=np.dtype(np.float32)))
