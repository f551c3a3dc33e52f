"""Rules for torchvision's augmentation policies, such as RandAugment, in v1 and v2."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torchvision.transforms import InterpolationMode as Mode

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import pillow
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision import draws
from lightning_lazydata.libraries.torchvision.traits import is_v2
from lightning_lazydata.ops.apply import Op
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.replay import Replay

# The op for an amount, by the operation's name.
_PAINTS: dict[str, Callable[[float], Paint]] = {
    "Brightness": lambda amount: Paint(pillow.brightness, (1.0 + amount,)),
    "Contrast": lambda amount: Paint(pillow.contrast, (1.0 + amount,)),
    "Color": lambda amount: Paint(pillow.saturation, (1.0 + amount,)),
    "Sharpness": lambda amount: Paint(pillow.sharpness, (1.0 + amount,)),
    "Posterize": lambda amount: Paint(pillow.posterize, (int(amount),)),
    "Solarize": lambda amount: Paint(pillow.solarize, (amount,)),
    "AutoContrast": lambda amount: Paint(pillow.autocontrast),
    "Equalize": lambda amount: Paint(pillow.equalize),
}


def warp(kernel: Callable[..., Array], size: Size, *arguments: Any) -> Replay:
    """The op for a kernel that warps an image, in a step that refuses every field but images."""
    return Replay(lambda image, motion, partners: kernel(image, None, *arguments), size)


def _ops(name: str, amount: float, size: Size, filter: int, fill: Any) -> list[Op]:
    """One of the operations that the policies choose from."""
    if name == "Identity":
        return []
    if name in _PAINTS:
        return [_PAINTS[name](amount)]
    if name == "Rotate":
        return [warp(pillow.rotate, size, amount, filter, fill)]
    # torchvision takes a shear through degrees and back, which may change its last bit.
    angle = math.radians(math.degrees(math.atan(amount)))
    matrices = {
        "ShearX": (1, math.tan(angle), 0, 0, 1, 0),
        "ShearY": (1, 0, 0, math.sin(angle) / math.cos(angle), 1, 0),
        "TranslateX": (1, 0, -int(amount), 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, -int(amount)),
    }
    return [warp(pillow.affine, size, matrices[name], filter, fill)]


@rule(
    "torchvision.RandAugment",
    {"num_ops": 8},
    {"num_ops": 3, "magnitude": 30, "interpolation": Mode.BICUBIC, "fill": (1, 2, 3)},
    {"magnitude": 0, "interpolation": Mode.BILINEAR, "fill": 77},
)
@rule("torchvision.TrivialAugmentWide", {}, {"interpolation": Mode.BILINEAR, "fill": 77})
def _policy(transform: Any, form: Form) -> Rule:
    """RandAugment, or TrivialAugmentWide, which takes one operation and draws its magnitude."""
    draws.require_pillow_kernels(form)
    require(not form.fields)
    numbers, in_v2, bins = draws.Draws(), is_v2(transform), transform.num_magnitude_bins
    filter, fill = draws.pillow_filter(transform.interpolation, nearest_too=True), draws.rgb_fill(transform.fill)
    count, magnitude = getattr(transform, "num_ops", 1), getattr(transform, "magnitude", None)

    @functools.lru_cache(64)
    def choices(size: Size) -> list[tuple[str, list[float], bool]]:
        """Each operation's name, its amounts if it has any, and whether they may be negated."""
        if in_v2:
            space = {name: (of(bins, *size), signed) for name, (of, signed) in transform._AUGMENTATION_SPACE.items()}  # noqa: SLF001
            space["Solarize"] = space["Solarize"][0].double() * 255, False
        else:
            space = transform._augmentation_space(bins, *[size] * (magnitude is not None))  # noqa: SLF001
        return [(name, all_.tolist() if np.ndim(all_) else [], signed) for name, (all_, signed) in space.items()]

    def draw(size: Size) -> list[Op]:
        known, ops = choices(size), []
        for _ in range(count):
            name, amounts, signed = known[numbers.below(len(known))]
            amount = amounts[numbers.below(bins) if magnitude is None else magnitude] if amounts else 0.0
            if signed and (numbers.uniform() <= 0.5 if in_v2 else numbers.below(2)):
                amount = -amount
            ops += _ops(name, amount, size, filter, fill)
        return ops

    return Rule(draw)
