"""Looks inside transforms that hold others, such as Compose and OneOf."""

from collections.abc import Iterator
from typing import Any

import torch

_LISTS = (list, tuple, torch.nn.ModuleList, torch.nn.Sequential)


def children(transform: Any, submodules: bool = False) -> list[Any]:
    """The transforms that a container holds. With `submodules`, any `nn.Module` counts as one, as Kornia's are."""
    held = transform if isinstance(transform, torch.nn.Sequential) else getattr(transform, "transforms", None)
    found = list(held) if isinstance(held, _LISTS) else []
    if submodules and isinstance(transform, torch.nn.Module) and held is not transform:
        found += transform.children()
    return found


def nested(transform: Any, submodules: bool = False) -> Iterator[Any]:
    """The transform and all those inside it, however deep."""
    yield transform
    for inner in children(transform, submodules):
        yield from nested(inner, submodules)
