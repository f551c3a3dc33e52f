"""Finds what a step may depend on where its bytecode does not name it, so that its fingerprint can include that.

For `shrink(sample, config)` or `globals()`, that is all `members` of the module. For `import_module(name)`, it is the
user's `modules_named` by a string in the step. For an object that hides its state, such as `np.frompyfunc(f)`, it is
the user's `code_in` it.
"""

import ast
import contextlib
import gc
import importlib.machinery
import importlib.util
import pkgutil
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint.ownership import OWN_PACKAGE, is_installed, is_library, is_users_module

# What Python and IPython keep among a module's globals.
_BOOKKEEPING = re.compile(r"__\w+__|_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|@.*")
# A Trainer, a model or a DataModule changes as it runs, and so would rebuild the cache at each stage.
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "torch.optim.", "torch.utils.data.")
# How many references away from an object its code is looked for.
_DEPTH = 3


def members(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """A module's globals, without those that differ between runs, such as `__file__` or a Trainer."""
    return {
        name: value
        for name, value in sorted(namespace.items())
        if (name == "__getattr__" or not _BOOKKEEPING.fullmatch(name))
        and not any(str(base.__module__).startswith(_FRAMEWORKS) for base in type(value).__mro__)
    }


def code_in(*values: Any) -> list[Any]:
    """The user's functions, classes and modules that these objects are or hold, as the garbage collector sees them."""
    found: dict[int, Any] = {}
    level = list(values)
    for _ in range(_DEPTH + 1):
        holders = []
        for value in level:
            if not issubclass(type(value), types.FunctionType | type | types.ModuleType):
                # A frame or a module's globals lead to everything.
                if not (isinstance(value, types.FrameType) or (type(value) is dict and "__builtins__" in value)):
                    holders.append(value)
            elif _is_users(value):
                found[id(value)] = value
        level = gc.get_referents(*holders)
    return list(found.values())


def _is_users(code: Any) -> bool:
    if isinstance(code, types.ModuleType):
        return is_users_module(code)
    home = str(code.__module__ if isinstance(code, type) else code.__globals__.get("__name__") or "__main__")
    # The standard library writes a named tuple's `__new__`, under this name.
    return not (is_library(home) or is_library(home.partition(".")[0]) or home.startswith("namedtuple_"))


def modules_named(texts: Iterable[str]) -> dict[str, Any]:
    """The user's modules that these strings name, and those that they import, each with a hash of its source.

    Nothing is imported, since a string such as "train" may name a script by chance. A module with no source file of
    its own is given as it is.
    """
    found: dict[str, Any] = {}
    waiting = [match[0] for text in texts if len(text) < 200 and (match := re.match(r"[^\W\d][\w.]*(?=$|:)", text))]
    seen = set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        loaded = sys.modules.get(name)
        if is_users_module(loaded) and (name == "__main__" or getattr(loaded, "__spec__", None) is None):
            found[name] = loaded
            continue
        specs = list(_specs_along(name))
        for spec in specs:
            if spec.name not in found and (tree := _syntax_of(spec)):
                found[spec.name] = hash_of(ast.dump(tree))
                waiting += _imports_in(tree, spec)
        if specs and specs[-1].submodule_search_locations:
            # The rest of the name is computed, so it may be any module of the package.
            inside = pkgutil.iter_modules(specs[-1].submodule_search_locations, f"{specs[-1].name}.")
            waiting += [module.name for module in inside]
    return dict(sorted(found.items()))


def _specs_along(name: str) -> Iterator[ModuleSpec]:
    """Finds `a`, `a.b` and so on, for as long as they are modules of the user's."""
    top, *rest = name.split(".")
    try:
        spec = None if top == OWN_PACKAGE or top in sys.stdlib_module_names else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return
    while spec and not any(map(is_installed, spec.submodule_search_locations or [spec.origin or ""])):
        yield spec
        if not (rest and rest[0] and spec.submodule_search_locations):
            return
        # Asked by its last name alone, the finder does not need the package to be imported.
        folders, part, parent = list(spec.submodule_search_locations), rest.pop(0), spec.name
        if spec := importlib.machinery.PathFinder.find_spec(part, folders):
            inside = [path for folder in folders if (path := Path(folder, part)).is_dir()]
            spec = ModuleSpec(f"{parent}.{part}", None, origin=spec.origin)
            spec.submodule_search_locations = list(map(str, inside)) or None


def _syntax_of(spec: ModuleSpec) -> ast.Module | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if spec.origin and spec.origin.endswith(".py"):
            return ast.parse(Path(spec.origin).read_bytes())
    return None


def _imports_in(tree: ast.Module, spec: ModuleSpec) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (f"{module}.{alias.name}" for alias in node.names)
