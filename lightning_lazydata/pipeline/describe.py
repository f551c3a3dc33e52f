"""Writes stock transforms as the config that makes them, so that a checkpoint can hold them without pickle."""

import enum
import importlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import albumentations as A
import numpy as np
import torch

from lightning_lazydata import config
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.pipeline.adapters import albu, vision
from lightning_lazydata.pipeline.step import Step, Views, every_step

# Where each library exports its transforms. Their inner modules are no part of its interface.
_EXPORTERS = ("albumentations", "albumentations.pytorch", "torchvision.transforms.v2", "torchvision.transforms")


def as_config(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments with each object as a `{_target_: ...}`, or None if one is not a stock transform.

    A constructor's arguments are read from the attributes of the same names. That is a guess, so check the result.
    """
    try:
        return {name: _described(config.plain(value)) for name, value in arguments.items()}
    except (TypeError, RecursionError):
        return None


def fingerprints(stages: Mapping[str, Sequence[Step]]) -> Iterator[Any]:
    """What has to be equal for two pipelines' stages to do the same.

    Each transform is taken by itself, since a long fingerprint is a hash, for which 0 is not 0.0.
    """
    for stage, steps in stages.items():
        for step in every_step(steps):
            yield stage, step.name, step.takes, step.box_limits
            of_albumentations = (inner for inner, _ in albu.nested(step.transform, ""))
            for inner in of_albumentations if step.takes == "keywords" else vision.nested(step.transform):
                holds_others = hasattr(inner, "transforms")
                yield (type(inner), getattr(inner, "p", None)) if holds_others else Fingerprinter()(inner)


def _described(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return [_described(item) for item in value]
    if isinstance(value, dict):
        return {_described(key): _described(item) for key, item in value.items()}
    if isinstance(value, torch.dtype):
        return {"_target_": "hydra.utils.get_object", "path": str(value)}
    target = {"_target_": _public_path(type(value))}
    if isinstance(value, enum.Enum):
        return target | {"_args_": [value.value]}
    return target | {name: _described(item) for name, item in _arguments(value).items()}


def _arguments(value: Any) -> dict[str, Any]:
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


def _public_path(kind: type) -> str:
    if kind is Views:
        return "lightning_lazydata.Views"
    for module in _EXPORTERS:
        of_library = kind.__module__.partition(".")[0] == module.partition(".")[0]
        if of_library and getattr(importlib.import_module(module), kind.__name__, None) is kind:
            return f"{module}.{kind.__name__}"
    raise TypeError(kind)
