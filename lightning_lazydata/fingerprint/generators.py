"""Finds the random generators that users' code holds, such as a module's `rng` or a wrapped Compose's, to seed them."""

import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_lazydata.fingerprint import bytecode

_OWN_PREFIX = "lightning_lazydata."
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# These libraries' code is not searched: it draws only from the global generators and from the objects that it is given.
_LIBRARIES = frozenset({"albumentations", "cv2", "monai", "numpy", "PIL", "scipy", "torch", "torchvision"})
# The search stops at this depth and skips longer containers: those hold data or other packages, not augmentations.
_MAX_DEPTH, _MAX_ITEMS = 12, 200


def held_generators(transforms: Iterable[Any], but: Iterable[Any] = ()) -> list[Any]:
    """The generators that the transforms can reach, in an order that is the same in every process.

    The search is breadth-first, and skips the objects in `but`.
    """
    seen = {id(value): value for value in but}
    found, level = [], list(transforms)
    for _ in range(_MAX_DEPTH):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen |= fresh
        found += [value for value in fresh.values() if _is_generator(value)]
        level = [part for value in fresh.values() for part in _children(value)]
    return found


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)


def _is_library(module: Any) -> bool:
    top = str(module).partition(".")[0]
    return top in _LIBRARIES or top in sys.stdlib_module_names


def _children(value: Any) -> Iterable[Any]:
    """The values that an object refers to, and that may be or hold a generator."""
    # `type` and not `isinstance`, which would make a lazy proxy load its object.
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        return () if len(value) > _MAX_ITEMS else value.values() if issubclass(kind, dict) else value
    if kind is types.FunctionType:
        return _function_children(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is types.BuiltinMethodType:
        return (value.__self__,)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if issubclass(kind, type):
        return () if _is_library(value.__module__) else (*value.__bases__, *vars(value).values())
    if issubclass(kind, types.ModuleType) or not kind.__dictoffset__ or str(kind.__module__).startswith(_OWN_PREFIX):
        return ()
    # From Python 3.13 on, some built-in objects have room for a dict and do not show it.
    return kind, *getattr(value, "__dict__", {}).values()


def _function_children(function: types.FunctionType) -> Iterator[Any]:
    """A function's closure and, if it is the user's own, its defaults and the globals that it names."""
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents
    if _is_library(function.__globals__.get("__name__")):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    names = [name for code in bytecode.code_objects(function.__code__) for name in code.co_names]
    for value in (function.__globals__.get(name) for name in names):
        if type(value) is types.ModuleType and not _is_library(value.__name__):
            yield from (vars(value).get(name) for name in names)
        yield value
