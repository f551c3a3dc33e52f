"""What is known of Kornia's modules. They are recognized by their classes' names, so Kornia is not imported."""

from typing import Any

from lightning_lazydata.libraries.containers import nested

_MOVING = {"GeometricAugmentationBase2D", "RandomElasticTransform", "RandomFisheye", "RandomThinPlateSpline"}
_CLIPPING = {"ColorJiggle", "ColorJitter", "RandomBrightness", "RandomContrast", "RandomGamma", "RandomSharpness"}
_CLIPPING |= {"RandomSolarize", "RandomPosterize", "RandomEqualize", "RandomAutoContrast", "RandomRGBShift"}


def _parts(transform: Any, names: set[str]) -> list[Any]:
    """The modules in a step that are of the Kornia classes with these names."""
    return [
        part
        for part in nested(transform, submodules=True)
        if any(kind.__name__ in names and kind.__module__.startswith("kornia.") for kind in type(part).__mro__)
    ]


def clipping(transform: Any) -> list[Any]:
    """The modules in a step that cut floats down to 0-1."""
    return _parts(transform, _CLIPPING)


def augmentations(transform: Any) -> list[Any]:
    """Kornia's random modules in a step."""
    return _parts(transform, {"_BasicAugmentationBase"})


def moves(transform: Any) -> bool:
    return bool(_parts(transform, _MOVING))
