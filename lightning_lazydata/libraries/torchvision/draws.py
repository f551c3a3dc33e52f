"""What torchvision's rules share: numbers from torch's generator, and the reading of a transform's arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import pillow
from lightning_lazydata.libraries.rules import Form, Rule, require
from lightning_lazydata.libraries.torchvision import tensor_kernels
from lightning_lazydata.libraries.torchvision.traits import is_v2
from lightning_lazydata.ops.simplify import PixelOp
from lightning_lazydata.seeds import Uniforms

# A float32 from 0 to 1 is made of 24 bits.
_FLOAT_STEPS = 2**24
_FILTERS = {"nearest": pillow.NEAREST, "bilinear": pillow.BILINEAR, "bicubic": pillow.BICUBIC}


class Draws:
    """Single numbers from torch's global generator, the same that a transform takes, but into a tensor that is kept."""

    def __init__(self) -> None:
        with torch.inference_mode(False), torch.device("cpu"):
            self._real, self._whole = torch.empty(1), torch.empty(1, dtype=torch.int64)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return self._real.uniform_(low, high).item()

    def exp_of_uniform(self, low: float, high: float) -> float:
        return self._real.uniform_(low, high).exp_().item()

    def below(self, end: int) -> int:
        return int(self._whole.random_(0, end).item())


def coins(transform: Any, uniforms: Uniforms) -> Array:
    """Draws for a batch what `coin` draws for one sample, from each sample's next 32 bits."""
    drawn: Array = uniforms.take(1, True) % _FLOAT_STEPS / _FLOAT_STEPS
    return drawn < float(np.float32(transform.p))


def coin(transform: Any) -> Callable[[], bool]:
    """Draws whether a transform with a `p` runs. torch compares the draw with `p` in the draw's precision."""
    uniform, threshold = Draws().uniform, float(np.float32(transform.p))
    if type(transform).__name__ == "RandomApply" and not is_v2(transform):
        # It also runs for a draw that equals p.
        threshold = math.nextafter(threshold, 2)
    return lambda: uniform() < threshold


def sometimes(transform: Any, *ops: PixelOp) -> Rule:
    """The rule that gives these ops with the transform's `p`."""
    fires = coin(transform)
    return Rule(lambda size: ops if fires() else ())


def gets_pil(form: Form) -> bool:
    """Whether the library would be given a PIL image. On tensors, torchvision has other arithmetic."""
    return form.takes == "pil" and form.dtype == np.uint8 and form.channels in (1, 3)


def kernels_for(transform: Any, form: Form) -> ModuleType:
    """The kernels with the arithmetic that the library would use: Pillow's, or that of v2 on uint8 tensors."""
    if gets_pil(form):
        return pillow
    require(form.takes == "tensor" and form.dtype == np.uint8 and form.channels in (1, 3) and is_v2(transform))
    return tensor_kernels


@functools.lru_cache(64)
def blank_image(size: tuple[int, ...], channels: int = 1) -> torch.Tensor:
    """An image for a transform that draws its parameters from nothing but the size. It takes no memory."""
    return torch.zeros((), device="cpu").expand(channels, *size)


def require_unconverted(form: Form) -> None:
    """Raises if the library's call would first make floats of the image."""
    require(form.takes != "float" or form.dtype == np.float32)


def pillow_filter(interpolation: Any, nearest_too: bool = False) -> int:
    """Pillow's number for an interpolation in any of torchvision's forms."""
    number = _FILTERS.get(getattr(interpolation, "value", interpolation), interpolation)
    require(number in (pillow.BILINEAR, pillow.BICUBIC) or (nearest_too and number == pillow.NEAREST))
    return int(number)


def pair(size: Sequence[Any]) -> tuple[int, int]:
    require(len(size) == 2 and all(type(side) is int and side > 0 for side in size))
    return size[0], size[1]
