"""Rules for torchvision's colour and blur transforms, in v1 and v2, and for Normalize."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms import _functional_tensor
from torchvision.transforms.v2.functional import _misc

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import convolution, pillow
from lightning_lazydata.kernels.store import Scaling, write_image
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision import draws
from lightning_lazydata.libraries.torchvision.traits import is_v2
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.paint import Paint


@rule(
    "torchvision.ColorJitter",
    {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
    {"brightness": 0.5, "hue": 0.5},
)
def _colour_jitter(transform: Any, form: Form) -> Rule:
    draws.require_pillow_kernels(form)
    uniform = draws.Draws().uniform
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    kernels = pillow.brightness, pillow.contrast, pillow.saturation, pillow.hue

    def draw(size: Size) -> list[Paint]:
        order, factors = torch.randperm(4).tolist(), [limits and uniform(*limits) for limits in ranges]
        factors[-1] = factors[-1] and int(factors[-1] * 255)
        return [Paint(kernels[at], (factors[at],)) for at in order if factors[at] is not None]

    return Rule(draw)


@rule("torchvision.RandomGrayscale", {"p": 0.5})
def _grey(transform: Any, form: Form) -> Rule:
    draws.require_pillow_kernels(form)
    return draws.sometimes(transform, Paint(pillow.saturation, (0.0,)))


@rule("torchvision.RandomSolarize", {"threshold": 99}, {"threshold": 200.5, "p": 1})
def _solarize(transform: Any, form: Form) -> Rule:
    draws.require_pillow_kernels(form)
    return draws.sometimes(transform, Paint(pillow.solarize, (transform.threshold,)))


@rule("torchvision.GaussianBlur", {"kernel_size": (3, 7)}, {"kernel_size": 9})
def _gaussian_blur(transform: Any, form: Form) -> Rule:
    draws.require_pillow_kernels(form)
    bell = (_misc if is_v2(transform) else _functional_tensor)._get_gaussian_kernel1d  # noqa: SLF001
    uniform, (width, height) = draws.Draws().uniform, draws.pair(transform.kernel_size)

    def draw(size: Size) -> list[Paint]:
        sigma = uniform(*transform.sigma)
        weights = {taps: bell(taps, sigma, torch.float32, "cpu").numpy() for taps in {height, width}}
        return [Paint(convolution.blur, (weights[height], weights[width]))]

    return Rule(draw)


def _normalized(image: Array, out: Array | None, scaling: Scaling) -> Array:
    """Gives float32, with its channels apart in memory, as a tensor has them."""
    write_image(image, planes := np.empty((3, *image.shape[:2]), np.float32), scaling, streaming=False)
    return planes.transpose(1, 2, 0)


@rule("torchvision.Normalize", {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)})
def _normalize(transform: Any, form: Form) -> Rule:
    mean, std = np.ravel(transform.mean), np.ravel(transform.std)
    require(form.is_rgb and form.takes == "float" and {len(mean), len(std)} <= {1, 3} and std.min() > 0)
    paint = Paint(_normalized, (Scaling(255.0, *(tuple(np.resize(row, 3).tolist()) for row in (mean, std))),))
    return Rule(lambda size: [paint], converts=True)
