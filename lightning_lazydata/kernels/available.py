"""Loads the build of the kernels that suits this CPU, or says why there is none."""

import importlib
import os
from pathlib import Path
from typing import Any

import cv2

# OpenCV's numbers for a CPU's features.
_AVX2, _FMA, _NEON = 11, 12, 100


def _load() -> tuple[Any, str | None]:
    """The compiled module, or the reason why it is missing."""
    has = cv2.checkHardwareSupport
    name = "_native" if (has(_AVX2) and has(_FMA)) or has(_NEON) else "_plain"
    try:
        return importlib.import_module(f"{__package__}.{name}"), None
    except ModuleNotFoundError:
        # setup.py leaves this.
        note = Path(__file__).with_name("not_built.txt")
        cause = note.read_text(encoding="utf-8") if note.exists() else "this copy was not installed by pip"
        return None, f"the kernels were not built: {cause}"
    except ImportError as error:
        return None, f"the kernels do not load: {error}"


native, _NOT_LOADED = _load()

SWITCH = "LAZYDATA_KERNELS"
#: Set to 1, this environment variable has every step called in its library, with no kernel and no rule.
LIBRARIES_ONLY = "LAZYDATA_LIBRARIES_ONLY"
#: The numbers by which a kernel is told whose arithmetic to follow.
PILLOW, OPENCV, TORCH, TORCH_FUSED, PILLOW_FUSED = range(5)
#: No kernel for one image takes a longer side.
MOST_SIDE = 1 << 14
NO_FILL = (0, 0, 0, 0)
#: The channel counts that the kernels take.
CHANNELS = (1, 3, 4)


def libraries_only() -> bool:
    return os.environ.get(LIBRARIES_ONLY) == "1"


def why_absent() -> str | None:
    """The reason why no kernel can run, or None."""
    if libraries_only():
        return f"{LIBRARIES_ONLY}=1"
    return f"{SWITCH}=0" if os.environ.get(SWITCH) == "0" else _NOT_LOADED
