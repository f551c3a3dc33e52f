"""Parses the arguments of the `table` source that name columns."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources.labels.parse import Labeller, normalized_classes
from lightning_lazydata.sources.table.templates import Template

_FIELD_NAME = re.compile("[a-zA-Z][a-zA-Z0-9_]*")


def column_name(value: Any, option: str) -> str | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int) or value == ""):
        raise ConfigError(f"data.source.{option} cannot be {value!r}. Give a column's name; in YAML, put it in quotes.")
    return None if value is None else str(value)


def column_names(value: Any, option: str) -> list[str]:
    given = config.plain(value)
    names = [column_name(name, option) for name in (given if isinstance(given, list | tuple) else [given])]
    return [name for name in names if name is not None]


def file_template(value: Any, option: str) -> Template | None:
    name = column_name(value, option)
    return None if name is None else Template(name, option)


def image_templates(value: Any, taken: Collection[str]) -> dict[str, Template]:
    """The `image` argument, by each image's field.

    Each of several has its column's name. Where that is `taken` or is no name, they are `image`, `image_2` and so on.
    """
    texts, templates = column_names(value, "image"), dict[str, Template]()
    for number, text in enumerate(texts, 1):
        is_named = len(texts) > 1 and _FIELD_NAME.fullmatch(text) and text not in taken
        if (name := text if is_named else f"image_{number}" if templates else "image") in templates:
            raise ConfigError(f"data.source.image has {name!r} twice. List each column once.")
        templates[name] = Template(text, "image")
    return templates


def named_labellers(types: Mapping[Any, Any], place: object) -> dict[str, Labeller]:
    """The labeller of each column, for a `label` that maps columns to `class`, `regression` or a list of classes."""
    if not types:
        raise ConfigError("data.source.label is empty. Map each label's column to class or regression.")
    labellers = {}
    for name, given in types.items():
        classes = normalized_classes(given) if isinstance(given, list | tuple) else None
        kind = "class" if classes else config.one_of(given, ("class", "regression"), f"data.source.label.{name}")
        labellers[str(name)] = Labeller(kind, None, classes, place, takes_tags=False)
    return labellers
