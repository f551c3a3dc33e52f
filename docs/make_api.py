"""Writes docs/api.md from the docstrings: python docs/make_api.py"""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser

import lightning_lazydata
from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.sources import Index

HEAD = """\
# API

<!-- Made from the docstrings by `make docs`. Edit those, and not this page. -->

```python
from lightning_lazydata import LazyDataModule

dm = LazyDataModule("data/shapes", batch_size=32)
print(dm.num_classes, len(dm.keys("train")), dm.fields["image"].shape)
```

```text
3 120 (3, 224, 224)
```

`Index` is imported from `lightning_lazydata.sources`, and the rest from `lightning_lazydata`. Defaults are in brackets.
Lightning's own hooks are not listed. [Sources' options](source-reference.md) and [Splits](splits.md) have the keys of
`source` and `split`."""


def members(cls: type) -> dict[str, Any]:
    """The methods and properties that this package gives a class, except those whose docstring says "Internal"."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_lazydata")]
    return {
        name: member
        for base in ours
        for name, member in vars(base).items()
        if not name.startswith("_")
        and not any(hasattr(other, name) for other in cls.__mro__ if other not in ours)
        and (inspect.isroutine(member) or isinstance(member, property | functools.cached_property))
        and not (member.__doc__ or "").startswith("Internal")
    }


def call(function: Any) -> str:
    """A signature without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"]))


def one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip()


def section(cls: type) -> Iterator[str]:
    doc = docstring_parser.parse(inspect.getdoc(cls) or "", docstring_parser.Style.GOOGLE)
    parameters = {} if issubclass(cls, BaseException) else inspect.signature(cls).parameters
    yield f"## {cls.__name__}"
    if parameters and not doc.params:
        yield f"`{cls.__name__}{call(cls)}`"
    yield from map(one_line, (doc.description or "").split("\n\n"))

    arguments = []
    for argument in doc.params:
        default = parameters[argument.arg_name].default
        shown = "" if default is inspect.Parameter.empty else f" (`{default!r}`)"
        arguments.append(f"- `{argument.arg_name}`{shown}: {one_line(argument.description)}")
    if arguments:
        yield "\n".join(arguments)

    lines = []
    for name, member in ({} if cls is Index else members(cls)).items():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        if member.__doc__:
            lines.append(f"- `{name}{call(getattr(cls, name)) if is_method else ''}`: {one_line(member.__doc__)}")
    if lines:
        yield f"### Members of {cls.__name__}"
        yield "\n".join(lines)


def page() -> str:
    exported = [getattr(lightning_lazydata, name) for name in lightning_lazydata.__all__]
    classes = dict.fromkeys([LazyDataModule, Pipeline, *exported, Index])
    return "\n\n".join([HEAD, *(part for cls in classes for part in section(cls))]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
