"""Tells the user's own code from libraries. A fingerprint has the bytecode of the first, and the others' versions."""

import functools
import os
import site
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

_INSTALL_FOLDERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
OWN_PACKAGE = __name__.partition(".")[0]
# These libraries' code changes only with their version. Any other installed package may be the user's own, reinstalled
# under the same version, so its source file is hashed too.
VERSIONED_LIBRARIES = {"albumentations", "albucore", "cv2", "numpy", "PIL", "scipy", "torch", "torchvision"}
_KNOWN = {OWN_PACKAGE, *VERSIONED_LIBRARIES}


def module_name(value: Any) -> str:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return module if isinstance(module, str) else "builtins"


@functools.cache
def is_installed(file: str) -> bool:
    # On clusters, environment modules put extra site-packages folders on the path.
    return os.path.realpath(file).startswith(_INSTALL_FOLDERS) or "site-packages" in Path(file).parts


def is_library(name: str) -> bool:
    """Whether a module is this package's, the standard library's or an installed one, and so not the user's own."""
    top = name.partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return top in _KNOWN or (is_installed(file) if isinstance(file, str) else top in sys.stdlib_module_names)


def is_known(name: str) -> bool:
    """Whether a module is this package's, the standard library's, or of one of the `VERSIONED_LIBRARIES`."""
    top = name.partition(".")[0]
    return is_library(name) and (top in _KNOWN or top in sys.stdlib_module_names)


def is_library_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_library(value.__name__)


def is_users_module(value: Any) -> bool:
    """Whether it is a module of the user's. Parts of libraries may have no file, and are not."""
    if not isinstance(value, types.ModuleType) or is_library(value.__name__):
        return False
    places = [*vars(value).get("__path__", ()), *filter(None, [vars(value).get("__file__")])]
    return not any(map(is_installed, places)) if places else not is_library(value.__name__.partition(".")[0])
