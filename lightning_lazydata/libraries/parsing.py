"""Turns what a user gave into steps: the libraries' objects and Composes, and the classes that configs name."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import albumentations as A
import torch
from torchvision.transforms import Compose, v2

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, suggest
from lightning_lazydata.libraries.albumentations import configs
from lightning_lazydata.libraries.albumentations import traits as albu
from lightning_lazydata.libraries.step import Step, Takes
from lightning_lazydata.libraries.torchvision import traits as vision

#: A transform, with its config key if it has one.
Named = tuple[str | None, Any]


def class_names() -> Collection[str]:
    """The classes that a config may name without a `_target_`."""
    return configs.classes().keys()


def from_config(name: str, entry: Mapping[str, Any], where: str, parse: Callable[[Any, str], list[Named]]) -> Any:
    """The transform that a config's entry describes. `parse` gives the transforms that a container holds."""
    options = dict(entry)
    if name not in class_names():
        fix = suggest(name, [*class_names(), "Views", "Tokenize"])
        if isinstance(getattr(v2, name, None), type):
            fix = f"For torchvision's, add _target_: torchvision.transforms.v2.{name}."
        raise ConfigError(f"{where} is not an albumentations transform. {fix}")
    for key in {"transforms", "first", "second"} & set(options):
        inner = [transform for _, transform in parse(options[key], f"{where}.{key}")]
        if foreign := [transform for transform in inner if not albu.is_transform(transform)]:
            raise ConfigError(
                f"{where}.{key} holds only albumentations transforms. Move {_name(foreign[0])} out of it."
            )
        options[key] = inner if key == "transforms" else inner[0] if len(inner) == 1 else sequential(inner)
    return configs.make(name, config.instantiate(options, where), where)


def sequential(transforms: list[Any]) -> Any:
    """One albumentations transform that runs these."""
    return A.Sequential(transforms, p=1)


def box_filter(limits: Mapping[str, float]) -> Step:
    """A step that only drops the boxes below these limits."""
    return Step("BboxParams", A.NoOp(p=1), "keywords", limits)


def _name(transform: Any) -> str:
    function = transform.func if isinstance(transform, functools.partial) else transform
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class StepParser:
    """Turns copies of transforms into steps. It flattens each Compose, and drops mere conversions such as ToTensor.

    `own_step` makes the step of an object that the caller knows, and gives None for any other.
    """

    def __init__(self, where: str, own_step: Callable[[str, Any, str], Step | None]) -> None:
        self.where, self._own_step = where, own_step
        self.steps: list[Step] = []
        #: The image type that a torchvision Compose would have at this point.
        self.offered: Takes = "pil"
        self._last_returns_anything = False

    def add_all(self, transforms: Iterable[Named], on_image: bool, box_limits: Mapping[str, float]) -> None:
        for key, transform in transforms:
            if (inside := configs.unpack(transform)) is not None:
                self.add_all(((None, inner) for inner in inside), False, box_limits or configs.box_limits(transform))
            elif (inside := vision.unpack(transform)) is not None:
                if isinstance(transform, torch.nn.Sequential) and self.offered == "pil":
                    self.offered = "tensor"
                self.add_all(((None, inner) for inner in inside), True, {})
            else:
                self._add(key or _name(transform), transform, on_image, box_limits)

    def _add(self, name: str, transform: Any, on_image: bool, box_limits: Mapping[str, float]) -> None:
        where = f"{self.where}.{name}"
        follows_anything, self._last_returns_anything = self._last_returns_anything, False
        vision.check(transform, where)
        if isinstance(transform, Step):
            self.steps.append(transform)
        elif own := self._own_step(name, transform, where):
            self.steps.append(own)
        elif albu.stock_name(transform) == "ToTensorV2":
            self.offered = "tensor"
        elif converts_to := vision.conversion(transform):
            self._convert(name, transform, converts_to)
        elif vision.timm_name(transform) == "MaybeToTensor" and not self.where.endswith(".fixed"):
            # In `fixed` it stays a step, since the steps there identify caches that exist.
            self.offered = "float" if self.offered == "pil" else self.offered
        elif albu.is_transform(transform):
            copied = _copy(transform, where)
            limits = box_limits or configs.box_limits(copied)
            configs.adopt(copied, where)
            self.steps.append(Step(name, copied, "keywords", limits))
        elif not (on_image or vision.is_transform(transform)):
            self.steps.append(Step(name, _copy(transform, where), "sample"))
        elif not vision.is_redundant(transform):
            step = Step(name, _copy(transform, where), vision.input_type(transform, self.offered))
            if follows_anything and on_image and vision.is_users(transform):
                # It expects just what the step before it returns, which may be an array or a tuple of crops.
                last = self.steps.pop()
                step = Step(f"{last.name}+{name}", Compose([last.transform, step.transform]), last.takes)
            self.steps.append(step)
            self._last_returns_anything = vision.may_return_anything(step.transform)
            if vision.timm_name(transform) == "MaybePILToTensor" and self.offered == "pil":
                self.offered = "tensor"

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
