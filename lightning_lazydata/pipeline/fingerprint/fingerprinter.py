"""Fingerprints: describes any object, users' code included, as JSON that is the same in every process.

The cache compares fingerprints to tell whether a step has changed. Users' functions and classes are described by their
bytecode and by all that it refers to, never by their file or line, so a notebook cell works and a comment changes
nothing. Installed libraries are described by name and version.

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
import json
import logging
import math
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_lazydata.core.sample import as_bytes
from lightning_lazydata.pipeline.adapters import albu
from lightning_lazydata.pipeline.fingerprint import bytecode
from lightning_lazydata.pipeline.generators import GENERATORS

_INSTALL_FOLDERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
_OWN_PACKAGE = __name__.partition(".")[0]
# These libraries' code changes only with their version. Any other installed package may be the user's own, reinstalled
# under the same version, so its source file is hashed too.
_VERSIONED_LIBRARIES = {"albumentations", "albucore", "cv2", "numpy", "PIL", "scipy", "torch", "torchvision"}
_METHODS = (types.FunctionType, property, staticmethod, classmethod)
_SCRIPTS = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch.ScriptMethod)
_STATEFUL = (*GENERATORS, logging.Logger)
# Longer descriptions are hashed. Dicts get more room, since their keys say what has changed.
_MAX_JSON_LENGTH: dict[type, int] = {list: 2_000, dict: 20_000}


def hash_of(description: Any) -> str:
    """A 64-bit hash of a JSON value, as hex digits."""
    return xxhash.xxh3_64_hexdigest(json.dumps(description).encode())


def _module_name(value: Any) -> str:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return module if isinstance(module, str) else "builtins"


@functools.cache
def _is_installed(file: str) -> bool:
    # On clusters, environment modules put further site-packages folders on the path.
    return os.path.realpath(file).startswith(_INSTALL_FOLDERS) or "site-packages" in Path(file).parts


def _is_library(module_name: str) -> bool:
    """Whether a module is this package's, the standard library's or an installed one, and so not the user's own."""
    top = module_name.partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if isinstance(file, str) and top not in (_OWN_PACKAGE, *_VERSIONED_LIBRARIES):
        return _is_installed(file)
    return top in (_OWN_PACKAGE, *_VERSIONED_LIBRARIES) or top in sys.stdlib_module_names


def _is_library_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and _is_library(value.__name__)


def _names_in_user_methods(kind: type) -> set[str]:
    """The attributes and globals that the user's own methods of this class name."""
    members = [member for base in kind.__mro__ if not _is_library(base.__module__) for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]
    bodies = [function.__code__ for function in functions if isinstance(function, types.FunctionType)]
    return {name for body in bodies for code in bytecode.code_objects(body) for name in code.co_names}


class Fingerprinter:
    """A callable that returns a value's fingerprint, as a JSON value.

    `libraries` collects the version of each installed package that the described values use.
    """

    def __init__(self) -> None:
        self.libraries: dict[str, str] = {}
        self._descriptions: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)
        if id(value) not in self._descriptions:
            # The value is kept beside its description, so that its id cannot be used again.
            self._descriptions[id(value)] = value, "(itself)"
            description = self._describe(value)
            if (
                type(description) in _MAX_JSON_LENGTH
                and len(json.dumps(description)) > _MAX_JSON_LENGTH[type(description)]
            ):
                description = {"hash": hash_of(description)}
            self._descriptions[id(value)] = value, description
        return self._descriptions[id(value)][1]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            return self(value.item())
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_64_hexdigest(value)
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
            return f"{value.dtype} {tuple(value.shape)} {xxhash.xxh3_64_hexdigest(content.data)}"
        if isinstance(value, np.ma.MaskedArray):
            return self([np.ma.getdata(value), np.ma.getmaskarray(value), value.fill_value])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {xxhash.xxh3_64_hexdigest(as_bytes(value).data)}"
        if isinstance(value, enum.Enum):
            return self._enum(value)
        if _module_name(type(value)).startswith("numba.") and hasattr(value, "__wrapped__"):
            # Its pickle holds a new UUID in each process.
            self.libraries["numba"] = sys.modules["numba"].__version__
            return {"numba": self(value.__wrapped__), "options": self(getattr(value, "targetoptions", None))}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, DictConfig | ListConfig):
            # A node refers to its parent, so describing it as an object would take in the whole config.
            try:
                return self(OmegaConf.to_container(value, resolve=True))
            except OmegaConfBaseException:
                return self(OmegaConf.to_container(value))
        if not _is_library(type(value).__module__) and not isinstance(value, type):
            return self._object(value)
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self(item)) for item in value)
        if isinstance(value, dict | types.MappingProxyType):
            items = {k if type(k) is str else json.dumps(self(k)): self(item) for k, item in list(value.items())}
            return [items, self(value.default_factory)] if isinstance(value, collections.defaultdict) else items
        if isinstance(value, _STATEFUL) or value is os.environ:
            return type(value).__name__
        return self._code_or_object(value)

    def _enum(self, member: enum.Enum) -> Any:
        methods = {
            f"{kind.__name__}.{name}": method
            for kind in type(member).__mro__
            if not _is_library(kind.__module__)
            for name, method in vars(kind).items()
            if isinstance(method, _METHODS) and name not in vars(enum.Enum)
        }
        name = f"{type(member).__name__}.{member.name}={self(member.value)}"
        attributes = {key: item for key, item in vars(member).items() if not (key[0] == key[-1] == "_")}
        return [name, self(methods), self(attributes)] if methods or attributes else name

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
            "tensors": self([output.toIValue() for output in outputs if output.type().kind() == "TensorType"]),
            "attributes": self(attributes),
        }

    def _code_or_object(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return {"method": self(value.__func__), "of": self(value.__self__)}
        if isinstance(value, staticmethod | classmethod):
            return self(value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, functools.partial):
            return {"function": self(value.func), "args": self(value.args), "keywords": self(value.keywords)}
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | None):
            return {"method": value.__name__, "of": self(value.__self__)}
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
            return self._by_name(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, _SCRIPTS) and hasattr(value, "inlined_graph"):
            return self._torchscript(value)
        if hasattr(type(value), "cache_info"):
            return self(value.__wrapped__)
        return self._object(value)

    def _by_name(self, value: Any) -> str:
        """Describes a library's module, class or function by its name, and records the library's version."""
        module = _module_name(value)
        top = module.partition(".")[0]
        name = (
            module if isinstance(value, types.ModuleType) else f"{top}.{getattr(value, '__qualname__', value.__name__)}"
        )
        if top == _OWN_PACKAGE or top in sys.stdlib_module_names or not _is_library(module):
            return name
        self.libraries[top] = str(getattr(sys.modules.get(top), "__version__", "unknown"))
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return (
            f"{name} {self(Path(file).read_bytes())}"
            if top not in _VERSIONED_LIBRARIES and file.endswith(".py") and os.path.isfile(file)
            else name
        )

    def _function(self, function: types.FunctionType) -> Any:
        # A decorator copies `__module__` from what it wraps; the globals tell whose code this really is.
        if _is_library(function.__globals__.get("__name__") or "__main__"):
            cells = bytecode.closure_values(function)
            return {"name": self._by_name(function), **self(cells)} if cells else self._by_name(function)
        codes = list(bytecode.code_objects(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        referenced = bytecode.referenced_values(function, _is_library_module)
        return {
            "code": hash_of([bytecode.instructions(code, self) for code in codes]),
            "defaults": self([function.__defaults__, function.__kwdefaults__]),
            "uses": {name: self._through_module(value, names, ()) for name, value in referenced.items()},
        }

    def _through_module(self, value: Any, names: list[str], trail: tuple[Any, ...]) -> Any:
        """Describes a value that code uses. Of a user's own module, only the members in `names` count."""
        if not isinstance(value, types.ModuleType) or _is_library(value.__name__) or value in trail:
            return self(value)
        return {
            name: self._through_module(vars(value)[name], names, (*trail, value))
            for name in names
            if name in vars(value)
        }

    def _class(self, kind: type) -> Any:
        if _is_library(kind.__module__):
            return self._by_name(kind)
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if isinstance(member, types.FunctionType)
            or name == "__call__"
            or not (name.startswith(("__", "_abc_")) or name == "InitSchema")
        }
        return {"bases": [self(base) for base in kind.__bases__], **self(members)}

    def _object(self, value: Any) -> Any:
        """Describes an instance by its class and by the state that pickle would save."""
        state: Any
        if albu.is_transform(value):
            state = {name: item for name, item in vars(value).items() if name not in albu.BOOKKEEPING}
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
                if not _is_library(type(value).__module__):
                    recipe = None, (), getattr(value, "__dict__", None)
            if isinstance(recipe, str):
                return recipe
            _, args, state, items, pairs = (*recipe, None, None, None)[:5]
            made_of = [[arg for arg in args or () if arg is not type(value)], list(items or ()), list(pairs or ())]
            state = dict(state) if isinstance(state, Mapping) else {} if state is None else {"state": state}
            if any(made_of):
                state["made_of"] = made_of
        return {"class": self(type(value)), **{str(name): self(state[name]) for name in sorted(state, key=str)}}
