"""Rules for torchvision's augmentation policies, such as RandAugment, in v1 and v2."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import AutoAugmentPolicy
from torchvision.transforms import InterpolationMode as Mode

from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision import draws
from lightning_lazydata.libraries.torchvision.colour_rules import Painter
from lightning_lazydata.libraries.torchvision.traits import is_v2
from lightning_lazydata.libraries.torchvision.warp_rules import Warper
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.simplify import PixelOp

# How many magnitudes AutoAugment's policies choose from.
_BINS = 10


class _PolicyOp(NamedTuple):
    """One of the operations that a policy chooses from."""

    #: Gives its ops for an amount.
    ops: Callable[[float], list[PixelOp]]
    #: Its amount for each magnitude, if it has any.
    amounts: list[float]
    #: Whether an amount may be negated.
    is_signed: bool


def _policy_ops(transform: Any, form: Form, bins: int) -> Callable[[Size], dict[str, _PolicyOp]]:
    """Gives a policy's operations by their names, for an image's size."""
    require(not form.fields)
    paint, warp = Painter(transform, form), Warper(transform, form)

    def ops(name: str, size: Size, amount: float) -> list[PixelOp]:
        match name:
            case "Brightness" | "Contrast" | "Color" | "Sharpness":
                return [paint.enhance(name, 1.0 + amount)]
            case "ShearX" | "ShearY":
                shear = [math.degrees(math.atan(amount)), 0.0]
                return [warp.affine(size, 0.0, (0, 0), 1.0, shear if name == "ShearX" else shear[::-1], (0, 0))]
            case "TranslateX" | "TranslateY":
                return [warp.affine(size, 0.0, (int(amount), 0) if name[-1] == "X" else (0, int(amount)), 1.0, (0, 0))]
            case "Rotate":
                return [warp.rotate(size, amount)]
            case "Posterize":
                return [paint.posterize(int(amount))]
            case "Solarize":
                return [paint.solarize(255 * amount if is_v2(transform) else amount)]
        return [] if name == "Identity" else [getattr(paint, name.lower())]

    @functools.lru_cache(64)
    def by_name(size: Size) -> dict[str, _PolicyOp]:
        if is_v2(transform):
            space = {name: (of(bins, *size), signed) for name, (of, signed) in transform._AUGMENTATION_SPACE.items()}  # noqa: SLF001
        else:
            space = transform._augmentation_space(bins, *[size] * ("Trivial" not in type(transform).__name__))  # noqa: SLF001
        return {
            name: _PolicyOp(functools.partial(ops, name, size), amounts.tolist() if np.ndim(amounts) else [], signed)
            for name, (amounts, signed) in space.items()
        }

    return by_name


@rule(
    "torchvision.RandAugment",
    {"num_ops": 8},
    {"num_ops": 3, "magnitude": 30, "interpolation": Mode.BICUBIC, "fill": (1, 2, 3)},
    {"num_ops": 4, "magnitude": 0, "interpolation": Mode.BILINEAR, "fill": 77},
    {"num_ops": 6, "magnitude": 24, "fill": 128},
)
@rule("torchvision.TrivialAugmentWide", {}, {"interpolation": Mode.BILINEAR, "fill": 77})
def _rand_augment(transform: Any, form: Form) -> Rule:
    """RandAugment, or TrivialAugmentWide, which takes one operation and draws its magnitude."""
    numbers, in_v2, bins = draws.Draws(), is_v2(transform), transform.num_magnitude_bins
    choices = _policy_ops(transform, form, bins)
    count, magnitude = getattr(transform, "num_ops", 1), getattr(transform, "magnitude", None)

    def draw(size: Size) -> list[PixelOp]:
        known, ops = list(choices(size).values()), []
        for _ in range(count):
            make, amounts, is_signed = known[numbers.below(len(known))]
            amount = amounts[numbers.below(bins) if magnitude is None else magnitude] if amounts else 0.0
            ops += make(-amount if is_signed and (numbers.uniform() <= 0.5 if in_v2 else numbers.below(2)) else amount)
        return ops

    return Rule(draw)


@rule(
    "torchvision.AutoAugment",
    {},
    {"policy": AutoAugmentPolicy.CIFAR10, "fill": 128},
    {"policy": AutoAugmentPolicy.SVHN, "interpolation": Mode.BILINEAR},
)
def _auto_augment(transform: Any, form: Form) -> Rule:
    numbers, in_v2, choices = draws.Draws(), is_v2(transform), _policy_ops(transform, form, _BINS)
    policies = transform._policies if in_v2 else transform.policies  # noqa: SLF001

    def draw(size: Size) -> list[PixelOp]:
        policy, ops = policies[numbers.below(len(policies))], []
        # v1 draws both chances and both signs beforehand, and v2 each as it needs it.
        chances, signs = ((), ()) if in_v2 else (torch.rand(2).tolist(), torch.randint(2, (2,)).tolist())
        for at, (name, p, magnitude) in enumerate(policy):
            if (numbers.uniform() if in_v2 else chances[at]) <= float(np.float32(p)):
                make, amounts, is_signed = choices(size)[name]
                amount = amounts[magnitude] if amounts else 0.0
                ops += make(-amount if is_signed and (numbers.uniform() <= 0.5 if in_v2 else not signs[at]) else amount)
        return ops

    return Rule(draw)
