"""Calls a torchvision transform on a sample, or any other transform that takes the image alone."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Array, Sample, keep_boxes, mask_dtype, move_keypoints, with_channels
from lightning_lazydata.libraries.step import Step, Traits
from lightning_lazydata.libraries.torchvision import record
from lightning_lazydata.libraries.torchvision.traits import descends_from, fill_for, fills, is_processor, stock_name
from lightning_lazydata.ops.replay import Replay


class TorchvisionCall:
    """Calls a torchvision step on a sample. A v2 transform also gets the mask, boxes and keypoints."""

    def __init__(self, step: Step, traits: Traits, schema: Schema) -> None:
        self._step, self._traits, self._spatial = step, traits, schema.spatial
        self._takes_all = descends_from(step.transform, "torchvision.transforms.v2")
        self._is_processor = is_processor(step.transform)
        self._for_annotations = record.with_mask_fills(step.transform)
        self._mask_fills = [fill for part in traits.parts for fill in fills(part).values()]

    def __call__(self, sample: Sample, replays: list[Replay] | None = None, forced: bool = False) -> Sample:
        if stock_name(self._step.transform) == "SanitizeBoundingBoxes":
            return self._sanitized(sample) if "boxes" in sample else sample
        image = self._as_input(sample["image"])
        annotated = not self._traits.leaves_annotations and (
            replays is not None or not self._spatial.isdisjoint(sample)
        )
        if annotated and self._takes_all:
            return self._with_annotations(sample, image, replays)
        if annotated:
            raise TypeError(
                "it sees only the image, so masks, maps and boxes would not follow; use torchvision.transforms.v2, "
                "or a function of the sample dict"
            )
        if self._is_processor:
            return {**sample, "image": _to_array(self._step.transform(image, return_tensors="pt")["pixel_values"][0])}
        # Floats that came with their channels apart stay so, since each transposition costs more than most steps.
        in_planes = sample["image"].dtype == np.float32 and sample["image"].transpose(2, 0, 1).flags.c_contiguous
        return {**sample, "image": _to_array(self._step.transform(image), in_planes)}

    def _sanitized(self, sample: Sample) -> Sample:
        # The transform itself would look for labels where the user's old Dataset kept them.
        sides, limits = sample["boxes"][:, 2:] - sample["boxes"][:, :2], self._step.transform
        rows = np.flatnonzero((sides >= limits.min_size).all(axis=1) & (sides.prod(axis=1) >= limits.min_area))
        return keep_boxes(sample, sample["boxes"][rows], rows)

    def _as_input(self, image: Array) -> Any:
        if self._step.takes == "pil" and image.dtype == np.uint8 and image.shape[2] in (1, 3):
            return Image.fromarray(image[:, :, 0] if image.shape[2] == 1 else image)
        tensor = torch.from_numpy(image.transpose(2, 0, 1).copy())
        if self._step.takes == "float" and not tensor.is_floating_point():
            return tensor.float() / np.iinfo(image.dtype).max
        return tensor

    def _with_annotations(self, sample: Sample, image: Any, replays: list[Replay] | None) -> Sample:
        canvas = sample["image"].shape[:2]
        data = {"image": tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image}
        if "mask" in sample:
            # The library takes the last two axes for the height and the width.
            planes = np.moveaxis(sample["mask"], (0, 1), (-2, -1))
            data["mask"] = tv_tensors.Mask(planes.astype(np.float32 if planes.dtype.kind == "f" else np.int32, "C"))
        if "boxes" in sample:
            data["boxes"] = tv_tensors.BoundingBoxes(sample["boxes"].copy(), format="XYXY", canvas_size=canvas)
        if "keypoints" in sample:
            data["points"] = tv_tensors.KeyPoints(sample["keypoints"][..., :2].copy(), canvas_size=canvas)
        if replays is not None:
            fill = next((fill_for(part, tv_tensors.Mask) for part in self._traits.parts if fills(part)), 0)
            data["recorder"] = record.recording_mask(canvas, replays, fill)
        result = self._for_annotations(data)
        if replays is not None and getattr(result["recorder"], "replays", None) is not replays:
            raise TypeError(
                "it changes masks by code of its own, which maps and extra masks cannot follow; call v2.functional "
                "in it, let it skip all but images, or use a function of the sample dict"
            )
        moved = {**sample, "image": _to_array(result["image"])}
        if "mask" in sample:
            mask = np.moveaxis(result["mask"].numpy(), (-2, -1), (0, 1))
            moved["mask"] = mask.astype(mask_dtype(sample["mask"].dtype, self._mask_fills), "C")
        if "keypoints" in sample:
            points = result["points"].numpy()
            moved["keypoints"] = move_keypoints(sample["keypoints"], points, canvas, moved["image"].shape[:2])
        if "boxes" in sample:
            moved = keep_boxes(moved, result["boxes"].numpy(), np.arange(len(sample["boxes"])))
        return moved


def _to_array(image: Any, in_planes: bool = False) -> Any:
    if isinstance(image, list | tuple) or (isinstance(image, torch.Tensor) and image.ndim == 4):
        return [_to_array(view) for view in image]
    if isinstance(image, torch.Tensor):
        image = (image.movedim(0, -1) if image.ndim == 3 else image).detach().cpu()
        image = (image if in_planes else image.contiguous()).numpy()
    array = np.asarray(image)
    if array.ndim not in (2, 3):
        raise TypeError(f"it returned the shape {array.shape}, which is not an image; reshape in the model")
    return with_channels(array)
