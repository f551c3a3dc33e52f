"""Parses a stage, given as a list or a mapping in Python or a config, into its steps."""

import copy
import dataclasses
import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, suggest
from lightning_lazydata.pipeline.adapters import albu, vision
from lightning_lazydata.pipeline.step import Step, Takes, Views
from lightning_lazydata.pipeline.tokenize import Tokenize

_Named = tuple[str | None, Any]


def parse_stage(spec: Any, where: str) -> tuple[Step, ...]:
    return parse_with_form(spec, where)[0]


def parse_with_form(spec: Any, where: str, on_image: bool = False) -> tuple[tuple[Step, ...], Takes]:
    """The steps, and the image type (PIL, tensor or float) that a Compose of them would return.

    With `on_image`, a function takes the image, as it does in a torchvision Compose.
    """
    parser = _StageParser(where)
    parser.add_all(_transforms(config.plain(spec), where), on_image, {})
    return numbered(parser.steps), parser.offered


def numbered(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps with unique names: a second Blur becomes Blur_2."""
    named: dict[str, Step] = {}
    for step in steps:
        name, number = step.name, 1
        while name in named:
            name = f"{step.name}_{(number := number + 1)}"
        named[name] = dataclasses.replace(step, name=name)
    return tuple(named.values())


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
    _check_turned_off(spec, where)
    return [
        (str(name), _from_entry(str(name), entry, f"{where}.{name}"))
        for name, entry in spec.items()
        if entry is not None
    ]


def _check_turned_off(stage: dict[Any, Any], where: str) -> None:
    """Refuses a misspelt `HorizontalFlp: null`, which would leave the step on."""
    on = [name for name, entry in stage.items() if entry is not None and name in albu.classes()]
    for name in (str(name) for name, entry in stage.items() if entry is None):
        if _class_name(name) not in albu.classes() and (near := difflib.get_close_matches(name, on, 1, 0.85)):
            raise ConfigError(f"{where}.{name} turns off no step. Did you mean {near[0]!r}?")


def _class_name(key: str) -> str:
    return re.sub(r"_\d+$", "", key)


def _from_entry(name: str, entry: Any, where: str) -> Any:
    if callable(entry) or isinstance(entry, Views | Step):
        return entry
    if not isinstance(entry, dict):
        raise ConfigError(
            f"{where} cannot be {entry!r}. Give its arguments as a mapping, {{}} for none, or null for off."
        )
    if "_target_" in entry:
        return config.function(entry, where)
    name, options = _class_name(name), dict(entry)
    if name == "Views":
        return config.call(Views, entry, where)
    if name == "Tokenize":
        return config.call(Tokenize, config.instantiate(options, where), where)
    if name not in albu.classes():
        fix = suggest(name, [*albu.classes(), "Views", "Tokenize"])
        if vision.is_class_name(name):
            fix = f"For torchvision's, add _target_: torchvision.transforms.v2.{name}."
        raise ConfigError(f"{where} is not an albumentations transform. {fix}")
    for key in {"transforms", "first", "second"} & set(options):
        inner = [transform for _, transform in _transforms(options[key], f"{where}.{key}")]
        if foreign := [transform for transform in inner if not albu.is_transform(transform)]:
            raise ConfigError(
                f"{where}.{key} holds only albumentations transforms. Move {_name(foreign[0])} out of it."
            )
        options[key] = inner if key == "transforms" else inner[0] if len(inner) == 1 else albu.in_turn(inner)
    return albu.make(name, config.instantiate(options, where), where)


def _name(transform: Any) -> str:
    function = transform.func if isinstance(transform, functools.partial) else transform
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class _StageParser:
    """Turns copies of transforms into steps. It flattens each Compose, and drops mere conversions such as ToTensor."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.steps: list[Step] = []
        #: The image type that a torchvision Compose would have at this point.
        self.offered: Takes = "pil"
        self._last_was_untyped = False

    def add_all(self, transforms: Iterable[_Named], on_image: bool, box_limits: Mapping[str, float]) -> None:
        for key, transform in transforms:
            if (inside := albu.unpack(transform)) is not None:
                self.add_all(((None, inner) for inner in inside), False, box_limits or albu.box_limits(transform))
            elif (inside := vision.unpack(transform)) is not None:
                if isinstance(transform, torch.nn.Sequential) and self.offered == "pil":
                    self.offered = "tensor"
                self.add_all(((None, inner) for inner in inside), True, {})
            else:
                self._add(key or _name(transform), transform, on_image, box_limits)

    def _add(self, name: str, transform: Any, on_image: bool, box_limits: Mapping[str, float]) -> None:
        where, follows_untyped, self._last_was_untyped = f"{self.where}.{name}", self._last_was_untyped, False
        vision.check(transform, where)
        if isinstance(transform, Step):
            self.steps.append(transform)
        elif isinstance(transform, Views):
            branches = [parse_stage(steps, where) for steps in transform.transforms]
            if any(isinstance(step.transform, Views) for steps in branches for step in steps):
                raise ConfigError(f"{where} has a Views inside it. Use one, with a count for each list of steps.")
            self.steps.append(Step(name, Views(branches, transform.count), "sample"))
        elif albu.stock_name(transform) == "ToTensorV2":
            self.offered = "tensor"
        elif converts_to := vision.conversion(transform):
            self._convert(name, transform, converts_to)
        elif vision.timm_name(transform) == "MaybeToTensor" and not self.where.endswith(".fixed"):
            # In `fixed` it stays a step, since the steps there identify caches that exist.
            self.offered = "float" if self.offered == "pil" else self.offered
        elif albu.is_transform(transform):
            copied = _copy(transform, where)
            limits = box_limits or albu.box_limits(copied)
            albu.adopt(copied, where)
            self.steps.append(Step(name, copied, "keywords", limits))
        elif not (on_image or vision.is_transform(transform)):
            self.steps.append(Step(name, _copy(transform, where), "sample"))
        elif not vision.does_nothing_here(transform):
            step = Step(name, _copy(transform, where), vision.form(transform, self.offered))
            if follows_untyped and on_image and vision.is_users(transform):
                # It expects just what the step before it returns, which may be an array or a tuple of crops.
                last = self.steps.pop()
                step = Step(f"{last.name}+{name}", vision.in_turn(last.transform, step.transform), last.takes)
            self.steps.append(step)
            self._last_was_untyped = vision.may_return_anything(step.transform)

    def _convert(self, name: str, transform: Any, converts_to: Takes) -> None:
        last = self.steps[-1] if self.steps else None
        holds_floats = last is not None and last.takes == "float" and not vision.conversion(last.transform)
        if vision.stock_name(transform) == "ToImage" and self.offered == "float":
            return
        # After a step that makes floats, a conversion back to uint8 changes values, so it stays a step.
        if holds_floats and converts_to != "float":
            self.steps.append(Step(name, _copy(transform, f"{self.where}.{name}"), "float"))
        self.offered = converts_to


def _copy(transform: Any, where: str) -> Any:
    if isinstance(transform, type):
        raise ConfigError(f"{where} is a class, not a transform. Call it: {transform.__name__}(...).")
    if not callable(transform):
        raise ConfigError(f"{where} cannot be {transform!r}. Give a transform, or a function of the sample dict.")
    try:
        return copy.deepcopy(transform)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise ConfigError(
            f"{where} cannot be copied for workers ({error}). Let it open such things when called."
        ) from error
