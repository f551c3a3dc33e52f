"""Reads back how a stock transform was made: where its library exports its class, and its arguments."""

import importlib
import inspect
from typing import Any

import albumentations as A
import cv2
import numpy as np
from torchvision import transforms
from torchvision.transforms import v2

from lightning_lazydata.kernels.resizing import Filter
from lightning_lazydata.ops.geometry import Filters, Resize, Size

#: The classes that only resize.
RESIZES = (A.Resize, A.LongestMaxSize, A.SmallestMaxSize, v2.Resize, transforms.Resize)
# For the resizes that scale keypoints by one factor, the side that decides it.
_SIDES: dict[str | None, Any] = {"LongestMaxSize": np.argmax, "SmallestMaxSize": np.argmin}
# Where each library exports its transforms. Their inner modules are no part of its interface.
_EXPORTERS = ("albumentations", "albumentations.pytorch", "torchvision.transforms.v2", "torchvision.transforms")


def resize_made_by(name: str | None, attributes: dict[str, Any], before: Size, after: Size) -> Resize:
    """The op of one of the `RESIZES`, of which only its class's name and its attributes are left, as in an export."""
    scale = (np.divide(after, before)[_SIDES[name](before)],) * 2 if name in _SIDES else None
    return Resize(after, Filters(mask=Filter("opencv", attributes.get("mask_interpolation", cv2.INTER_NEAREST))), scale)


def arguments_of(value: Any) -> dict[str, Any]:
    """What an object was made with, less the defaults."""
    held = value.get_transform_init_args() if isinstance(value, A.BasicTransform) else {}
    if isinstance(value, A.Compose) and "bboxes" in value.processors:
        held = {"bbox_params": value.processors["bboxes"].params}
    arguments = {}
    for name, parameter in list(inspect.signature(type(value).__init__).parameters.items())[1:]:
        item = held.get(name, getattr(value, name, parameter.default))
        # torchvision's ColorJitter keeps None for a strength of 0.
        if item is not parameter.default and not (item is None and parameter.default == 0):
            arguments[name] = item
    return arguments


def public_path(kind: type) -> str:
    """The dotted name of a library's class. Raises TypeError for any other class."""
    for module in _EXPORTERS:
        of_library = kind.__module__.partition(".")[0] == module.partition(".")[0]
        if of_library and getattr(importlib.import_module(module), kind.__name__, None) is kind:
            return f"{module}.{kind.__name__}"
    raise TypeError(kind)
