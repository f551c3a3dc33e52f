"""What is known of Kornia's modules. They are recognized by their classes' names, so Kornia is not imported."""

from typing import Any

import torch

_MOVING = {"GeometricAugmentationBase2D", "RandomElasticTransform", "RandomFisheye", "RandomThinPlateSpline"}
_PADDING = {"RandomRotation", "RandomPerspective", "RandomAffine", "RandomShear", "RandomTranslate"}


def _parts(transform: Any, names: set[str]) -> list[Any]:
    """The modules in a step that are of the Kornia classes with these names."""
    parts = transform.modules() if isinstance(transform, torch.nn.Module) else ()
    return [
        part
        for part in parts
        if any(kind.__name__ in names and kind.__module__.startswith("kornia.") for kind in type(part).__mro__)
    ]


def moves(transform: Any) -> bool:
    return bool(_parts(transform, _MOVING))


def mask_fill_advice(transform: Any) -> str | None:
    modes = (getattr(part.flags.get("padding_mode"), "name", "ZEROS") for part in _parts(transform, _PADDING))
    advice = "fill={{tv_tensors.Mask: {}, 'others': 0}} in torchvision's v2 form of this step"
    return advice if "ZEROS" in modes else None
