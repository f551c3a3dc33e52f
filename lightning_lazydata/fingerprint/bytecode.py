"""Reads a function's bytecode, to find its instructions and the outside values that it uses."""

import contextlib
import dis
import importlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
# These only write to a list or set, so what it already holds cannot change the function's result.
_ONLY_WRITES = {(list, "append"), (list, "extend"), (set, "add")}
# The builtins and modules by which code can reach what it does not name.
_READS_GLOBALS, _IMPORTS_BY_NAME = ("globals", "eval", "exec"), ("__import__", "eval", "exec")
_IMPORT_MACHINERY = ("importlib", "pkgutil", "pydoc", "runpy")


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


class Reach:
    """What a function uses from outside itself.

    Of `cfg.size` or `cfg["size"]` only that member counts, because the rest of a config, or of the model that a lambda
    was made in, differs from run to run. A value for which `is_opaque` holds counts as a whole.
    """

    def __init__(self, function: types.FunctionType, is_opaque: Callable[[Any], bool]) -> None:
        #: The globals, closed-over values and imports, by name.
        self.values: dict[str, Any] = {}
        #: The modules that it does something with besides looking up a member that it names.
        self.passed_on: dict[str, Any] = {}
        #: Whether it may use any of its globals, and whether it may use any module.
        self.reads_globals = self.imports_by_name = False
        self._function, self._is_opaque = function, is_opaque
        self._scopes = dict.fromkeys(_LOADS_GLOBAL, function.__globals__)
        self._scopes |= dict.fromkeys(_LOADS_CELL, closure_values(function))
        #: The values of the local names that its own imports have set.
        self._imported: dict[str, Any] = {}
        bodies = [
            [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for code in code_objects(function.__code__)
        ]
        for read in (self._read_import, self._read_load):
            for steps in bodies:
                for at in range(len(steps)):
                    read(steps, at)
        self.values = dict(sorted(self.values.items()))

    def _read_import(self, steps: list[dis.Instruction], at: int) -> None:
        if steps[at].opname != "IMPORT_NAME":
            return
        name, level, members = steps[at].argval, steps[at - 2].argval, steps[at - 1].argval
        value: Any
        # Imported here, so that the answer does not depend on whether the function has run yet.
        with contextlib.suppress(ImportError):
            value = module = importlib.__import__(name, self._function.__globals__, None, members or (), level)
            self.values[f"import {'.' * level}{name}"] = module
            left = len(members or [name])
            for step in steps[at + 1 :]:
                if step.opname == "IMPORT_FROM":
                    value = getattr(module if members else value, step.argval, None)
                elif step.opname.startswith("STORE_"):
                    self._imported[step.argval[0] if isinstance(step.argval, tuple) else step.argval] = value
                    if not (left := left - 1):
                        break

    def _read_load(self, steps: list[dis.Instruction], at: int) -> None:
        step = steps[at]
        if step.opname in self._scopes and step.argval in self._scopes[step.opname]:
            name, value = self._use(step.argval, self._scopes[step.opname][step.argval], steps[at + 1 :])
            self.values[name] = value
        elif step.opname in _LOADS_GLOBAL:
            self.reads_globals |= step.argval in _READS_GLOBALS
            self.imports_by_name |= step.argval in _IMPORTS_BY_NAME
        elif "LOAD_FAST" in step.opname or step.opname in _LOADS_CELL:
            # From Python 3.13, one instruction may load two names, or store one and load another.
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            for place, name in enumerate(names, 1):
                if name in self._imported and (place > 1 or step.opname.startswith("LOAD")):
                    self._use(name, self._imported[name], steps[at + 1 :] if place == len(names) else [])

    def _use(self, name: str, value: Any, following: list[dis.Instruction]) -> tuple[str, Any]:
        name, value = _follow_members(name, value, following, self._is_opaque)
        if isinstance(value, types.ModuleType):
            self.passed_on[name] = value
        is_registry = value is sys.modules or (value is sys and following[0].argval == "modules")
        self.imports_by_name |= is_registry or _is_import_machinery(value)
        return name, value


def _is_import_machinery(value: Any) -> bool:
    if not isinstance(value, types.ModuleType | types.FunctionType):
        return False
    module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(module).partition(".")[0] in _IMPORT_MACHINERY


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
