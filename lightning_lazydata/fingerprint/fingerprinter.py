"""Fingerprints: describes any object, users' code included, as JSON that is the same in every process.

The cache compares fingerprints to tell whether a step has changed. Users' functions and classes are described by their
bytecode and by all that it refers to, never by their file or line, so a notebook cell works and a comment changes
nothing. Installed libraries are described by name and version. Where code cannot be followed, `dynamic_code.py` says
what counts instead.

Fingerprints are stored, so what this module returns is a stored format. A class of this package is described as
`lightning_lazydata.<qualified name>`, and an instance also by its pickled state. The class may move between modules,
but its name and its state's keys count wherever a stored fingerprint reaches it:

- A cache's recipe reaches only public classes: `Tokenize`, and the bases of a user's storage or codec. A change to
  these rebuilds users' caches.
- A source's `identity()` reaches the source and the objects in its attributes, internal ones included. A change to
  these makes the next run read and hash the source's files again, but rebuilds nothing.
"""

import collections
import copyreg
import enum
import functools
import inspect
import io
import json
import logging
import math
import os
import re
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_lazydata.fields.sample import as_bytes
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint import bytecode, dynamic_code
from lightning_lazydata.fingerprint.generators import GENERATORS
from lightning_lazydata.fingerprint.ownership import (
    OWN_PACKAGE,
    VERSIONED_LIBRARIES,
    is_known,
    is_library,
    is_library_module,
    is_users_module,
    module_name,
)
from lightning_lazydata.libraries.interface import state_without_bookkeeping

_METHODS = (types.FunctionType, property, staticmethod, classmethod)
_SCRIPTS = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch.ScriptMethod)
_STATEFUL = (*GENERATORS, logging.Logger)
# Longer descriptions are hashed. Dicts get more room, since their keys say what has changed.
_MAX_JSON_LENGTH: dict[type, int] = {list: 2_000, dict: 20_000}


def _names_in_user_methods(kind: type) -> set[str]:
    """The attributes and globals that the user's own methods of this class name."""
    members = [member for base in kind.__mro__ if not is_library(base.__module__) for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]
    bodies = [function.__code__ for function in functions if isinstance(function, types.FunctionType)]
    return {name for body in bodies for code in bytecode.code_objects(body) for name in code.co_names}


class Fingerprinter:
    """A callable that returns a value's fingerprint, as a JSON value.

    `libraries` collects the version of each installed package that the described values use.
    """

    def __init__(self) -> None:
        self.libraries: dict[str, str] = {}
        #: Whether they hold code that may open any file: the user's, or that of a library that we do not know.
        self.has_unknown_code = False
        #: The open files and the `lru_cache` functions among them, whose contents no fingerprint describes.
        self.holders: list[Any] = []
        self._descriptions: dict[int, tuple[Any, Any]] = {}
        #: The strings that have been met, any of which may name a module if some code imports by name.
        self._texts: set[str] = set()
        self._imports_by_name = False

    def __call__(self, value: Any) -> Any:
        description = self._of(value)
        named = dynamic_code.modules_named(self._texts) if self._imports_by_name else {}
        return self._with(description, "imports", named)

    def _with(self, description: Any, label: str, more: Any) -> Any:
        """The description with `more` under `label`. If that is empty it is unchanged, so stored caches stay valid."""
        return {"value": description, label: self._of(more)} if more else description

    def _with_code_in(self, description: Any, *holders: Any) -> Any:
        """The description with any of the user's code that these objects hold, and that has not been described."""
        hidden = [code for code in dynamic_code.code_in(*holders) if id(code) not in self._descriptions]
        return self._with(description, "holds", hidden)

    def _of(self, value: Any) -> Any:
        if type(value) is str:
            self._texts.add(value)
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)
        if id(value) not in self._descriptions:
            # The value is kept beside its description, so that its id cannot be used again.
            self._descriptions[id(value)] = value, "(itself)"
            self.has_unknown_code |= callable(value) and not is_known(module_name(value))
            if isinstance(value, io.IOBase) or hasattr(type(value), "cache_info"):
                self.holders.append(value)
            description = self._describe(value)
            if (longest := _MAX_JSON_LENGTH.get(type(description))) and len(json.dumps(description)) > longest:
                description = {"hash": hash_of(description)}
            self._descriptions[id(value)] = value, description
        return self._descriptions[id(value)][1]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            return self._of(value.item())
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_64_hexdigest(value)
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
            return f"{value.dtype} {tuple(value.shape)} {xxhash.xxh3_64_hexdigest(content.data)}"
        if isinstance(value, np.ma.MaskedArray):
            return self._of([np.ma.getdata(value), np.ma.getmaskarray(value), value.fill_value])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {xxhash.xxh3_64_hexdigest(as_bytes(value).data)}"
        if isinstance(value, enum.Enum):
            return self._enum(value)
        if module_name(type(value)).startswith("numba.") and hasattr(value, "__wrapped__"):
            # Its pickle holds a new UUID in each process.
            self.libraries["numba"] = sys.modules["numba"].__version__
            return {"numba": self._of(value.__wrapped__), "options": self._of(getattr(value, "targetoptions", None))}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, DictConfig | ListConfig):
            # A node refers to its parent, so describing it as an object would take in the whole config.
            try:
                return self._of(OmegaConf.to_container(value, resolve=True))
            except OmegaConfBaseException:
                return self._of(OmegaConf.to_container(value))
        if not is_library(type(value).__module__) and not isinstance(value, type):
            return self._object(value)
        if isinstance(value, list | tuple):
            return [self._of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self._of(item)) for item in value)
        if isinstance(value, dict | types.MappingProxyType):
            items = {
                k if type(k) is str else json.dumps(self._of(k)): self._of(item) for k, item in list(value.items())
            }
            return [items, self._of(value.default_factory)] if isinstance(value, collections.defaultdict) else items
        if isinstance(value, _STATEFUL) or value is os.environ:
            return type(value).__name__
        return self._code_or_object(value)

    def _enum(self, member: enum.Enum) -> Any:
        methods = {
            f"{kind.__name__}.{name}": method
            for kind in type(member).__mro__
            if not is_library(kind.__module__)
            for name, method in vars(kind).items()
            if isinstance(method, _METHODS) and name not in vars(enum.Enum)
        }
        name = f"{type(member).__name__}.{member.name}={self._of(member.value)}"
        attributes = {key: item for key, item in vars(member).items() if not (key[0] == key[-1] == "_")}
        return [name, self._of(methods), self._of(attributes)] if methods or attributes else name

    def _torchscript(self, script: Any) -> Any:
        """Describes TorchScript by its graph, with calls inlined, and the tensors and attributes that it uses."""
        graph = script.inlined_graph
        outputs = [node.output() for node in graph.findAllNodes("prim::Constant")]
        names = sorted({node.s("name") for node in graph.findAllNodes("prim::GetAttr")})
        attributes = {
            f"{path}.{name}": getattr(module, name)
            for path, module in (script.named_modules() if isinstance(script, torch.nn.Module) else ())
            for name in names
            if hasattr(module, name) and not isinstance(getattr(module, name), torch.nn.Module)
        }
        return {
            # Classes are numbered in the order in which the process compiled them.
            "graph": hash_of(re.sub(r"__torch__[\w.]*", "", graph.str(print_source_ranges=False))),
            "tensors": self._of([output.toIValue() for output in outputs if output.type().kind() == "TensorType"]),
            "attributes": self._of(attributes),
        }

    def _code_or_object(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return {"method": self._of(value.__func__), "of": self._of(value.__self__)}
        if isinstance(value, staticmethod | classmethod):
            return self._of(value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self._with_code_in(self._of(value.fget if isinstance(value, property) else value.func), value)
        if isinstance(value, functools.partial):
            return {
                "function": self._of(value.func),
                "args": self._of(value.args),
                "keywords": self._of(value.keywords),
            }
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | None):
            return {"method": value.__name__, "of": self._of(value.__self__)}
        if is_users_module(value):
            return {"module": self._of(dynamic_code.members(value.__dict__))}
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
            return self._by_name(value)
        if isinstance(value, np.ufunc):
            return self._with_code_in(self._by_name(value), value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, _SCRIPTS) and hasattr(value, "inlined_graph"):
            return self._torchscript(value)
        if hasattr(type(value), "cache_info"):
            return self._of(value.__wrapped__)
        return self._object(value)

    def _by_name(self, value: Any) -> str:
        """Describes a library's module, class or function by its name, and records the library's version."""
        module = module_name(value)
        top = module.partition(".")[0]
        is_module = isinstance(value, types.ModuleType)
        name = module if is_module else f"{top}.{getattr(value, '__qualname__', value.__name__)}"
        if top == OWN_PACKAGE or top in sys.stdlib_module_names or not is_library(module):
            return name
        self.libraries[top] = str(getattr(sys.modules.get(top), "__version__", "unknown"))
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        if top not in VERSIONED_LIBRARIES and file.endswith(".py") and os.path.isfile(file):
            return f"{name} {self._of(Path(file).read_bytes())}"
        return name

    def _function(self, function: types.FunctionType) -> Any:
        # A decorator copies `__module__` from what it wraps; the globals tell whose code this really is.
        if is_library(function.__globals__.get("__name__") or "__main__"):
            cells = bytecode.closure_values(function)
            return {"name": self._by_name(function), **self._of(cells)} if cells else self._by_name(function)
        codes = list(bytecode.code_objects(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        reach = bytecode.Reach(function, is_library_module)
        self._imports_by_name |= reach.imports_by_name
        description = {
            "code": hash_of([bytecode.instructions(code, self._of) for code in codes]),
            "defaults": self._of([function.__defaults__, function.__kwdefaults__]),
            "uses": {name: self._through_module(value, names, ()) for name, value in reach.values.items()},
        }
        whole = {name: module for name, module in reach.passed_on.items() if is_users_module(module)}
        if reach.reads_globals:
            whole["globals()"] = dynamic_code.members(function.__globals__)
        return self._with(description, "all of", whole)

    def _through_module(self, value: Any, names: list[str], trail: tuple[Any, ...]) -> Any:
        """Describes a value that code uses. Of a user's own module, only the members in `names` count."""
        if not isinstance(value, types.ModuleType) or is_library(value.__name__) or value in trail:
            return self._of(value)
        return {
            name: self._through_module(vars(value)[name], names, (*trail, value))
            for name in names
            if name in vars(value)
        }

    def _class(self, kind: type) -> Any:
        if is_library(kind.__module__):
            return self._by_name(kind)
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if isinstance(member, types.FunctionType)
            or name == "__call__"
            or not (name.startswith(("__", "_abc_")) or name == "InitSchema")
        }
        description = {"bases": [self._of(base) for base in kind.__bases__], **self._of(members)}
        special = [m for name, m in sorted(vars(kind).items()) if name not in members and hasattr(type(m), "__get__")]
        return self._with_code_in(description, *special, type(kind))

    def _object(self, value: Any) -> Any:
        """Describes an instance by its class and by the state that pickle would save."""
        state: Any
        opaque = None
        if (state := state_without_bookkeeping(value)) is not None:
            # A Compose writes its seed on all that it holds, but a user's subclass may keep a parameter there.
            if "seed" in _names_in_user_methods(type(value)) and getattr(value, "seed", None) is not None:
                state["seed"] = value.seed
        else:
            try:
                reduce: Any = copyreg.dispatch_table.get(type(value))
                recipe = reduce(value) if reduce else value.__reduce_ex__(4)
            except Exception:
                # TorchScript cannot be pickled; nor can a lock, an open file, or many objects of C libraries.
                recipe = None, (value.state_dict(),) if isinstance(value, torch.jit.ScriptModule) else (), None
                if not is_library(type(value).__module__):
                    recipe = None, (), getattr(value, "__dict__", None)
                elif not isinstance(value, torch.jit.ScriptModule):
                    opaque = value
            if isinstance(recipe, str):
                return self._with_code_in(recipe, value)
            _, args, state, items, pairs = (*recipe, None, None, None)[:5]
            made_of = [[arg for arg in args or () if arg is not type(value)], list(items or ()), list(pairs or ())]
            state = dict(state) if isinstance(state, Mapping) else {} if state is None else {"state": state}
            if any(made_of):
                state["made_of"] = made_of
        described = {
            "class": self._of(type(value)),
            **{str(name): self._of(state[name]) for name in sorted(state, key=str)},
        }
        return self._with_code_in(described, opaque)
