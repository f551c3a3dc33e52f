"""Reads a function's bytecode, to find its instructions and the outside values that it uses."""

import contextlib
import dis
import importlib
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
# These only write to a list or set, so what it already holds cannot change the function's result.
_ONLY_WRITES = {(list, "append"), (list, "extend"), (set, "add")}


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object, and those of the lambdas, comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def instructions(code: types.CodeType, describe: Callable[[Any], Any]) -> list[Any]:
    """The code's signature and instructions, without its file, line numbers, name or docstring."""

    def argument(instruction: dis.Instruction) -> Any:
        # `dis` does not look up every constant: in Python 3.11 it leaves out a call's keyword names.
        value = code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else instruction.argval
        return None if isinstance(value, types.CodeType) else describe(value)

    signature = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable.hex()]
    return [signature, *((instruction.opname, argument(instruction)) for instruction in dis.get_instructions(code))]


def closure_values(function: types.FunctionType) -> dict[str, Any]:
    """The values that the function closes over, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found


def referenced_values(function: types.FunctionType, is_opaque: Callable[[Any], bool]) -> dict[str, Any]:
    """The globals, closed-over values and imports that the function uses, by name.

    Of `cfg.size` or `cfg["size"]` only that member counts, because the rest of a config, or of the model that a lambda
    was made in, differs from run to run. A value for which `is_opaque` holds counts as a whole.
    """
    found: dict[str, Any] = {}
    scopes = dict.fromkeys(_LOADS_GLOBAL, function.__globals__) | dict.fromkeys(_LOADS_CELL, closure_values(function))
    for code in code_objects(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in scopes and step.argval in scopes[step.opname]:
                name, value = _follow_members(step.argval, scopes[step.opname][step.argval], steps[at + 1 :], is_opaque)
                found[name] = value
            elif step.opname == "IMPORT_NAME":
                level, members = steps[at - 2].argval, steps[at - 1].argval
                # Imported here, so that the answer does not depend on whether the function has run yet.
                with contextlib.suppress(ImportError):
                    module = importlib.__import__(step.argval, function.__globals__, None, members or (), level)
                    found[f"import {'.' * level}{step.argval}"] = module
    return dict(sorted(found.items()))


def _follow_members(
    name: str, value: Any, steps: list[dis.Instruction], is_opaque: Callable[[Any], bool]
) -> tuple[str, Any]:
    """Follows the attribute and key look-ups that `steps` start with. Returns the dotted name and its value."""
    pairs = itertools.pairwise(steps)
    for step, following in pairs:
        if is_opaque(value):
            break
        try:
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                value = None if (type(value), step.argval) in _ONLY_WRITES else getattr(value, step.argval)
            elif step.opname == "LOAD_CONST" and _is_subscript(following) and _has_key(value, step.argval):
                value = value[step.argval]
                next(pairs, None)
            else:
                break
        except Exception:
            break
        name = f"{name}.{step.argval}"
    return name, value


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _has_key(value: Any, key: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(key, str) and key in value
