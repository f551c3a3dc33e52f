"""All that this package knows of torchvision's transforms."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from lightning_lazydata.pipeline.step import Step, Takes
from lightning_lazydata.sample import Array, Sample, keep_boxes, move_keypoints, with_channels

_NEEDS_TENSOR = {"RandomErasing", "JPEG"}
_NEEDS_FLOATS = {"GaussianNoise", "LinearTransformation", "Normalize"}
# The first version of the transforms knows only images, but these leave masks and boxes valid.
_PIXELS_ONLY = {"ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize"}
_PIXELS_ONLY |= {"RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomApply"}
_PIXELS_ONLY |= {"Compose", "RandomChoice", "RandomOrder", "RandomErasing", "Normalize"}


def stock_name(transform: Any) -> str | None:
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.") else None


def _descends_from(transform: Any, module: str) -> bool:
    return any(kind.__module__.startswith(module) for kind in type(transform).__mro__)


def is_transform(value: Any) -> bool:
    return _descends_from(value, "torchvision.")


def _nested(transform: Any) -> Iterator[Any]:
    yield transform
    for inner in getattr(transform, "transforms", ()):
        yield from _nested(inner)


def conversion(transform: Any) -> Takes | None:
    """For a step that only changes how the image is held, what the steps after it take."""
    name = stock_name(transform)
    if name == "ToTensor":
        return "float"
    if name in ("ToDtype", "ConvertImageDtype"):
        scales = name == "ConvertImageDtype" or transform.scale
        return None if not scales else "tensor" if transform.dtype == torch.uint8 else "float"
    if name in ("ToImage", "PILToTensor"):
        return "tensor"
    return "pil" if name == "ToPILImage" else None


def does_nothing_here(transform: Any) -> bool:
    """Batches are plain tensors, and boxes with no area are dropped after every step."""
    return stock_name(transform) in ("ToPureTensor", "SanitizeBoundingBoxes")


def form(transform: Any, offered: Takes) -> Takes:
    """What to call the transform with, where a Compose would have offered it this."""
    names = {stock_name(inner) for inner in _nested(transform)}
    return "float" if names & _NEEDS_FLOATS else "tensor" if offered == "pil" and names & _NEEDS_TENSOR else offered


class Runner:
    """Runs a step that takes an image, or in torchvision's second version, the image with its mask and boxes."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._takes_all = _descends_from(step.transform, "torchvision.transforms.v2")
        self._moves_pixels = any(stock_name(inner) not in _PIXELS_ONLY for inner in _nested(step.transform))

    def __call__(self, sample: Sample) -> Sample:
        image = self._offer(sample["image"])
        annotated = "mask" in sample or "boxes" in sample
        if annotated and self._takes_all:
            return self._with_annotations(sample, image)
        if annotated and self._moves_pixels:
            raise TypeError(
                "it sees only the image, so masks and boxes would not follow; use torchvision.transforms.v2"
            )
        return {**sample, "image": _to_array(self._step.transform(image))}

    def _offer(self, image: Array) -> Any:
        if self._step.takes == "pil" and image.dtype == np.uint8 and image.shape[2] in (1, 3):
            return Image.fromarray(image[:, :, 0] if image.shape[2] == 1 else image)
        tensor = torch.from_numpy(image.transpose(2, 0, 1).copy())
        if self._step.takes == "float" and not tensor.is_floating_point():
            return tensor.float() / np.iinfo(image.dtype).max
        return tensor

    def _with_annotations(self, sample: Sample, image: Any) -> Sample:
        from torchvision import tv_tensors

        canvas = sample["image"].shape[:2]
        data = {"image": tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image}
        if "mask" in sample:
            data["mask"] = tv_tensors.Mask(sample["mask"].astype(np.int32))
        if "boxes" in sample:
            data["boxes"] = tv_tensors.BoundingBoxes(sample["boxes"].copy(), format="XYXY", canvas_size=canvas)
        if "keypoints" in sample:
            data["points"] = tv_tensors.KeyPoints(sample["keypoints"][..., :2].copy(), canvas_size=canvas)
        result = self._step.transform(data)
        moved = {**sample, "image": _to_array(result["image"])}
        if "mask" in sample:
            moved["mask"] = result["mask"].numpy().astype(sample["mask"].dtype)
        if "keypoints" in sample:
            moved["keypoints"] = move_keypoints(moved, result["points"].numpy())
        return (
            keep_boxes(moved, result["boxes"].numpy(), np.arange(len(sample["boxes"]))) if "boxes" in sample else moved
        )


def _to_array(image: Any) -> Any:
    if isinstance(image, list | tuple):
        return [_to_array(view) for view in image]
    if isinstance(image, torch.Tensor):
        return np.ascontiguousarray(image.detach().cpu().numpy().transpose(1, 2, 0))
    return with_channels(np.asarray(image))
