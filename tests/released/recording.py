"""Saves batches, and compares batches with saved ones."""

import importlib
import io
import json
import lzma
import platform
import re
from pathlib import Path

import torch

from .corrections import assert_only_corrected
from .digests import APPROXIMATE

DATA = Path(__file__).with_name("data")
RECORDED = Path(__file__).with_name("recorded")

LIBRARIES = ("albumentations", "cv2", "numpy", "PIL", "simplejpeg", "tokenizers", "torch", "torchvision")


def environment():
    versions = {name: importlib.import_module(name).__version__.partition("+")[0] for name in LIBRARIES}
    return {"machine": platform.machine(), "python": ".".join(platform.python_version_tuple()[:2]), **versions}


INSTALLED = environment()


def recorded_environment():
    return json.loads((RECORDED / "environment.json").read_text())


def changed(names):
    """Those of these parts of the environment that are not as they were for the recording."""
    return [name for name in names if INSTALLED[name] != recorded_environment()[name]]


def leaves(value, path=""):
    """Each tensor and plain value by its path, and the type of each container. A mapping's order does not count."""
    if isinstance(value, dict | list | tuple):
        found = {path: type(value).__name__}
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            found |= leaves(part, f"{path}/{key}")
        return found
    if isinstance(value, torch.Tensor):
        order = {f"{path} is contiguous": value.is_contiguous()} if value.ndim == 4 else {}
        return {path: value.clone(), **order}
    return {path: f"{type(value).__name__} {value!r}"}


def record(name, batches):
    torch.save(leaves(batches), content := io.BytesIO())
    (file := RECORDED / f"{name}.pt.xz").parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(lzma.compress(content.getvalue()))


def assert_as_recorded(name, batches):
    """Structure, dtypes, shapes and whole numbers are equal, and floats within 1e-6."""
    content = lzma.decompress((RECORDED / f"{name}.pt.xz").read_bytes())
    expected, found = torch.load(io.BytesIO(content), weights_only=True), leaves(batches)
    differences = {path: "is new" for path in found if path not in expected and not is_added(path, expected)}
    differences |= {path: how for path in expected if (how := difference(path, found.get(path), expected[path]))}
    assert_only_corrected(name, found, differences)


def difference(path, found, expected):
    """Says how a leaf differs from the recorded one, or gives None."""
    if form(found) != form(expected):
        return f"is {form(found)}, and was {form(expected)}"
    if not torch.is_tensor(expected):
        return None
    off = (found.double() - expected.double()).abs()
    if APPROXIMATE and is_image(path, expected):
        close = off.mean() <= 0.01 * (expected.double().max() - expected.double().min())
    elif expected.is_floating_point():
        close = torch.allclose(found, expected, rtol=1e-6, atol=1e-6)
    else:
        close = torch.equal(found, expected)
    return None if close else f"is off by up to {off.max():.3g}"


def is_added(path, expected):
    """Whether it is one of the keys that later releases put beside the boxes of a target or a dict batch."""
    parent, _, key = re.sub(r"(/area)/\d+$", r"\1", path).rpartition("/")
    return key in ("image_id", "index", "original_size", "area") and f"{parent}/boxes" in expected


def form(leaf):
    return (leaf.dtype, leaf.shape) if torch.is_tensor(leaf) else leaf


def is_image(path, tensor):
    return tensor.ndim >= 3 and tensor.numel() and tensor.dtype != torch.int64 and "keypoints" not in path
