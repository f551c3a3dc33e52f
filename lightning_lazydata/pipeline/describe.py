"""Writes stock transforms as the config that makes them, so that a checkpoint can hold them without pickle."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lazydata import config
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.libraries.describe import arguments_of, public_path
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.views import Views, every_step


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
        for step in every_step(steps, with_views=True):
            yield stage, step.name, step.takes, step.box_limits
            for inner in traits_of(step).parts:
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
    if type(value).__module__.startswith("lightning_lazydata.libraries"):
        # A transform that we add to a library has no public path, but a config can name it.
        return {type(value).__name__: _described(arguments_of(value))}
    target = {"_target_": "lightning_lazydata.Views" if type(value) is Views else public_path(type(value))}
    if isinstance(value, enum.Enum):
        return target | {"_args_": [value.value]}
    return target | {name: _described(item) for name, item in arguments_of(value).items()}
