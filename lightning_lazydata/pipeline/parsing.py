"""Parses a stage, given as a list or a mapping in Python or a config, into its steps."""

import dataclasses
import difflib
import re
from collections.abc import Iterable
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.libraries.parsing import Named, StepParser, class_names, from_config
from lightning_lazydata.libraries.step import Step, Takes
from lightning_lazydata.libraries.volume_steps import VOLUME_STEPS
from lightning_lazydata.pipeline.tokenize import Tokenize
from lightning_lazydata.pipeline.views import Views

_ONE_VIEWS = "Use one, with a count for each list of steps."


def parse_stage(spec: Any, where: str, on_image: bool = False) -> tuple[Step, ...]:
    return parse_with_output_type(spec, where, on_image)[0]


def parse_with_output_type(spec: Any, where: str, on_image: bool = False) -> tuple[tuple[Step, ...], Takes]:
    """The steps, and the image type (PIL, tensor or float) that a Compose of them would return.

    With `on_image`, a function takes the image, as it does in a torchvision Compose.
    """
    parser = StepParser(where, _views_step)
    parser.add_all(_transforms(config.plain(spec), where), on_image, {})
    if sum(isinstance(step.transform, Views) for step in parser.steps) > 1:
        raise ConfigError(f"{where} has a second Views, which would make views of views. {_ONE_VIEWS}")
    return numbered(parser.steps), parser.offered


def _views_step(name: str, transform: Any, where: str) -> Step | None:
    if not isinstance(transform, Views):
        return None
    branches = [parse_stage(steps, where) for steps in transform.transforms]
    if any(isinstance(step.transform, Views) for steps in branches for step in steps):
        raise ConfigError(f"{where} has a Views inside it. {_ONE_VIEWS}")
    return Step(name, Views(branches, transform.count), "sample")


def numbered(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps with unique names: a second Blur becomes Blur_2."""
    named: dict[str, Step] = {}
    for step in steps:
        name, number = step.name, 1
        while name in named:
            name = f"{step.name}_{(number := number + 1)}"
        named[name] = dataclasses.replace(step, name=name)
    return tuple(named.values())


def _transforms(spec: Any, where: str) -> list[Named]:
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
    on = [name for name, entry in stage.items() if entry is not None and name in class_names()]
    for name in (str(name) for name, entry in stage.items() if entry is None):
        if _class_name(name) not in class_names() and (near := difflib.get_close_matches(name, on, 1, 0.85)):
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
    name = _class_name(name)
    if name == "Views":
        return config.call(Views, entry, where)
    if name in VOLUME_STEPS:
        return config.call(VOLUME_STEPS[name], entry, where)
    if name == "Tokenize":
        return config.call(Tokenize, config.instantiate(entry, where), where)
    return from_config(name, entry, where, _transforms)
