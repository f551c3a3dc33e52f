"""Saves batches, and compares batches with saved ones."""

import importlib
import io
import json
import lzma
import platform
from pathlib import Path

import torch

DATA = Path(__file__).with_name("data")
RECORDED = Path(__file__).with_name("recorded")

LIBRARIES = ("albumentations", "cv2", "numpy", "PIL", "simplejpeg", "tokenizers", "torch", "torchvision")
#: What decides the last bit of a pixel.
PIXEL_MAKERS = ("machine", "cv2", "PIL", "simplejpeg", "torchvision")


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
    """Structure, dtypes, shapes and whole numbers are equal, and floats within 1e-6.

    Another release of an image library may round otherwise. Then, and only then, images need only be as close as
    rounding leaves them, which a different draw is not.
    """
    content = lzma.decompress((RECORDED / f"{name}.pt.xz").read_bytes())
    expected, found = torch.load(io.BytesIO(content), weights_only=True), leaves(batches)
    found = {path: leaf for path, leaf in found.items() if path in expected or not is_added(path, expected)}
    assert forms(found) == forms(expected)
    rounds_otherwise = changed(PIXEL_MAKERS)
    for path, tensor in expected.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if rounds_otherwise and is_image(path, tensor):
            difference = (found[path].double() - tensor.double()).abs().mean()
            assert difference <= 0.01 * (tensor.double().max() - tensor.double().min()), path
        else:
            tolerance = 1e-6 if tensor.is_floating_point() else 0
            torch.testing.assert_close(
                found[path], tensor, rtol=tolerance, atol=tolerance, msg=lambda text, path=path: f"{path}: {text}"
            )


def is_added(path, expected):
    """Whether it is one of the keys that later releases put beside the boxes of a target or a dict batch."""
    parent, _, key = path.rpartition("/")
    return key in ("image_id", "index", "original_size") and f"{parent}/boxes" in expected


def forms(found):
    return {path: (leaf.dtype, leaf.shape) if torch.is_tensor(leaf) else leaf for path, leaf in found.items()}


def is_image(path, tensor):
    return tensor.ndim >= 3 and tensor.dtype != torch.int64 and "keypoints" not in path
