"""Stands in for a field's arrays with a few bytes, so that hundreds of pipelines can be recorded.

Whole numbers are compared by a hash. A hash cannot allow for rounding, so a digest also has a *sketch*: the values if
they are few, and otherwise some sums of all values, each with other random signs. Errors of rounding mostly cancel in
such a sum, while one pixel that is a level off moves every sum by that level.
"""

import hashlib
import os

import numpy as np
import torch

#: Other versions of the image libraries, and other kinds of CPU, round otherwise. For those, the Makefile asks that
#: images be only within 1% of their range, which another random draw is not.
APPROXIMATE = os.environ.get("LAZYDATA_TEST_APPROXIMATE") == "1"

SUMS = 8
#: So many values or fewer, such as boxes, are their own sketch.
FEW = 200
#: A sum of errors with random signs is past six times their Euclidean norm less than once in 30 million.
SPREAD = 6


def form_of(value, arrays):
    """Describes the containers, dtypes, shapes and plain values, and adds the arrays to the list."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {form_of(value[key], arrays)}' for key in sorted(value))}}}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(form_of(part, arrays) for part in value)})"
    if isinstance(value, torch.Tensor | np.ndarray):
        arrays.append(array := np.asarray(value))
        return f"{value.dtype}{list(array.shape)}{'' if array.ndim < 4 or array.flags.c_contiguous else ' strided'}"
    return repr(value)


def flattened(arrays):
    return np.concatenate([np.zeros(0), *(array.ravel() for array in arrays)], dtype="<f8")


def sketch_of(values):
    if len(values) <= FEW:
        return values
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(SUMS * len(values) // 8), np.uint8))
    return (bits.reshape(SUMS, -1) * 2.0 - 1) @ values


def digest(value):
    form = form_of(value, arrays := [])
    whole = flattened(array for array in arrays if array.dtype.kind != "f")
    sketch = sketch_of(flattened(arrays)).round(7).tolist()
    return {"form": form, "hash": hashlib.sha256(whole.tobytes()).hexdigest()[:16], "sketch": sketch}


def difference(value, recorded):
    """Says how the value differs from the recorded digest, or gives None. Floats may be off by 1e-6."""
    found = digest(value)
    if found["form"] != recorded["form"]:
        return f"is {found['form']}, and was {recorded['form']}"
    if found["hash"] != recorded["hash"] and not APPROXIMATE:
        return "has other whole numbers"
    form_of(value, arrays := [])
    values = flattened(arrays)
    allowed = 1e-6 * (1 + np.abs(values)) + (0.01 * np.ptp(values) if APPROXIMATE and len(values) else 0)
    if len(values) > FEW:
        allowed = SPREAD * np.linalg.norm(allowed)
    off = np.abs(np.subtract(found["sketch"], recorded["sketch"]))
    return None if np.all(off <= allowed) else f"has other values: its sketch is off by up to {off.max():.3g}"
