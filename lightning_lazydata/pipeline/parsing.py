"""A stage, from a list or a mapping, in Python or config, to its steps."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.pipeline import albu, vision
from lightning_lazydata.pipeline.step import Step, Takes, Views

_Named = tuple[str | None, Any]


def parse_stage(spec: Any, where: str) -> tuple[Step, ...]:
    steps: dict[str, Step] = {}
    for step in _steps(_transforms(config.plain(spec), where), where, in_torchvision=False):
        name, number = step.name, 1
        while name in steps:
            name = f"{step.name}_{(number := number + 1)}"
        steps[name] = dataclasses.replace(step, name=name)
    return tuple(steps.values())


def _transforms(spec: Any, where: str) -> list[_Named]:
    """The stage's objects, each with its config key if it has one."""
    if spec is None:
        return []
    if isinstance(spec, list | tuple):
        return [named for item in spec for named in _transforms(item, where)]
    if isinstance(spec, str):
        spec = {spec: {}}
    if not isinstance(spec, dict):
        return [(None, spec)]
    if "_target_" in spec:
        return [(None, config.function(spec, where))]
    return [
        (str(name), _from_entry(str(name), entry, f"{where}.{name}"))
        for name, entry in spec.items()
        if entry is not None
    ]


def _from_entry(name: str, entry: Any, where: str) -> Any:
    if callable(entry) or isinstance(entry, Views | Step):
        return entry
    if not isinstance(entry, dict):
        raise ConfigError(
            f"{where} cannot be {entry!r}. Give its arguments as a mapping, {{}} for none, or null for off."
        )
    if "_target_" in entry:
        return config.function(entry, where)
    name = re.sub(r"_\d+$", "", name)
    if name == "Views":
        return config.call(Views, entry, where)
    kind, options = albu.transform_class(name, where), dict(entry)
    for key in {"transforms", "first", "second"} & set(options):
        inner = [transform for _, transform in _transforms(options[key], f"{where}.{key}")]
        options[key] = inner if key == "transforms" else inner[0] if len(inner) == 1 else albu.in_turn(inner)
    return config.call(kind, config.instantiate(options, where), where)


def _steps(transforms: list[_Named], where: str, in_torchvision: bool) -> Iterator[Step]:
    """Steps for copies of the transforms, with each Compose opened up and each mere conversion left out."""
    offered: Takes = "pil"
    for key, transform in transforms:
        name = key or getattr(transform, "__name__", type(transform).__name__).strip("<>")
        if isinstance(transform, Step):
            yield transform
        elif unpacked := albu.unpack(transform):
            inner = _steps([(None, inner) for inner in unpacked[0]], where, in_torchvision=False)
            yield from (dataclasses.replace(step, box_limits=unpacked[1]) for step in inner)
        elif vision.stock_name(transform) == "Compose":
            yield from _steps([(None, inner) for inner in transform.transforms], where, in_torchvision=True)
        elif converts_to := vision.conversion(transform):
            offered = converts_to
        elif albu.stock_name(transform) == "ToTensorV2" or vision.does_nothing_here(transform):
            continue
        elif isinstance(transform, Views):
            branches = [parse_stage(steps, f"{where}.{name}") for steps in transform.transforms]
            yield Step(name, Views(branches, transform.count), "sample")
        else:
            yield _step(
                name,
                transform,
                f"{where}.{name}",
                offered if in_torchvision or vision.is_transform(transform) else None,
            )


def _step(name: str, transform: Any, where: str, offered: Takes | None) -> Step:
    if isinstance(transform, type):
        raise ConfigError(f"{where} is a class, not a transform. Call it: {transform.__name__}(...).")
    if not callable(transform):
        raise ConfigError(f"{where} cannot be {transform!r}. Give a transform, or a function of the sample dict.")
    try:
        transform = copy.deepcopy(transform)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(
            f"{where} cannot be copied for workers ({error}). Let it open such things when called."
        ) from error
    if albu.is_transform(transform):
        albu.adopt(transform, where)
        return Step(name, transform, "keywords")
    if offered is None and isinstance(transform, torch.nn.Sequential):
        offered = "tensor"
    return Step(name, transform, "sample" if offered is None else vision.form(transform, offered))
