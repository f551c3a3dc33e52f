"""Executes a batch's plan with the compiled kernels, from the fetched records straight into the batch's arrays."""

from typing import Any

import cv2
import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.core.fields import spatial_fields
from lightning_lazydata.core.sample import BOX_FIELDS, Array, LazyImage, Sample
from lightning_lazydata.kernels import available
from lightning_lazydata.kernels.operation import DIFFERING
from lightning_lazydata.kernels.warp import Warps
from lightning_lazydata.pipeline.adapters.batch_planners import NoKernel
from lightning_lazydata.pipeline.batch_ops import move_annotations
from lightning_lazydata.pipeline.batch_plan import CompiledStage, ViewPlan
from lightning_lazydata.pipeline.normalize import kernel_constants
from lightning_lazydata.pipeline.stage import Stage

_UINT8 = np.dtype(np.uint8)
_CHANNELS = [(count,) for count in available.CHANNELS]


def check_sample(stage: CompiledStage, sample: Sample) -> None:
    """Raises NoKernel unless the kernels can take samples like this one through the stage."""
    image: Any = sample.get("image")
    if not isinstance(image, np.ndarray | LazyImage) or image.dtype != _UINT8 or image.shape[2:] not in _CHANNELS:
        raise NoKernel("kernels take uint8 images of 1, 3 or 4 channels")
    spatial = spatial_fields() & sample.keys()
    if spatial - {"mask", "boxes", "keypoints"} or (spatial and stage.has_views):
        raise NoKernel(f"kernels cannot move {' and '.join(sorted(spatial))} here")
    if "mask" in sample:
        if (
            sample["mask"].dtype != _UINT8
            or sample["mask"].ndim != 2
            or stage.mask_fill % 1
            or abs(stage.mask_fill) >= 2**31
        ):
            raise NoKernel("kernels take uint8 masks")
        if stage.mask_interpolation is not None and not available.masks_match(stage.mask_interpolation):
            raise NoKernel("this version of OpenCV resizes masks in another way")
    if ("boxes" in sample and stage.limits_boxes) or ("keypoints" in sample and "boxes" not in sample):
        raise NoKernel("kernels take no limits on boxes, and no keypoints without boxes")


def kernel_report(stage: Stage, sample: Sample | None, at_hand: bool = True) -> str:
    """Says whether the kernels make a stage's batches, or why not. `at_hand`: a batch can be fetched whole."""
    try:
        compiled = stage.compiled()
        if not at_hand:
            raise NoKernel("its samples are not in mapped files, so only its resizes are")
        if sample is not None:
            check_sample(compiled, sample)
    except NoKernel as reason:
        if (called := stage.called_transforms(sample)) is not None:
            but = f" but for {', '.join(dict.fromkeys(called + DIFFERING))}" if called or DIFFERING else ""
            return f"{stage.name} is compiled step by step{but}"
        return f"{stage.name} is not compiled ({reason})"
    return f"{stage.name} is compiled"


class CompiledBatch:
    """A planned batch. `columns` has each field's values. The constructor raises NoKernel if samples are unlike."""

    def __init__(self, stage: CompiledStage, columns: dict[str, list[Any]], seeds: list[int], stacked: bool) -> None:
        self._stage, self.columns, self._stacked = stage, columns, stacked
        images = columns["image"]
        if len({(image.dtype, image.shape[2:]) for image in images}) > 1:
            raise NoKernel("the images are not alike")
        sizes = [image.shape[:2] for image in images]
        if "mask" in columns and any(
            (m.dtype, m.shape) != (_UINT8, s) for m, s in zip(columns["mask"], sizes, strict=True)
        ):
            raise NoKernel("the masks are not alike")
        if len({points.shape[1:] for points in columns.get("keypoints", ())}) > 1:
            raise NoKernel("the keypoints are not alike")
        self._channels: int = images[0].shape[2]
        self._views = stage.plan(np.array(sizes), seeds)
        if stacked and any((view.warps.size != view.warps.size[0]).any() for view in self._views):
            raise NoKernel("the images end up with different sizes")

    def execute(self, image_format: ImageFormat, allocator: Allocator) -> Sample:
        """Returns the image, and the mask if there is one, as the batch has them. Boxes are moved in `columns`."""
        made = [self._images(view.warps, image_format, allocator) for view in self._views]
        fields = {"image": made[0][0]}
        if self._stage.has_views:
            tensors = [tensor for tensor, _ in made]
            fields["image"] = tensors if self._stacked else list(map(list, zip(*tensors, strict=True)))
        self._write_images([outs for _, outs in made], image_format)
        if "mask" in self.columns:
            fields["mask"] = self._masks(self._views[0].warps, allocator)
        if "boxes" in self.columns and self._views[0].steps:
            self._move_boxes(self._views[0])
        return fields

    def _images(self, warps: Warps, image_format: ImageFormat, allocator: Allocator) -> tuple[Any, list[Array]]:
        def allocate(count: int, size: list[int]) -> Array:
            return image_format.allocate(allocator, count, (*size, self._channels), _UINT8)

        return self._allocated(warps, allocate)

    def _allocated(self, warps: Warps, allocate: Any) -> tuple[Any, list[Array]]:
        """The field as the batch has it, and each sample's array in it."""
        if self._stacked:
            array = allocate(len(warps.size), warps.size[0].tolist())
            return torch.from_numpy(array), list(array)
        arrays = [allocate(1, size)[0] for size in warps.size.tolist()]
        return list(map(torch.from_numpy, arrays)), arrays

    def _write_images(self, outs: list[list[Array]], image_format: ImageFormat) -> None:
        images = self.columns["image"]
        constants = kernel_constants(image_format.normalization_for(_UINT8), self._channels)
        if not any(type(image) is LazyImage for image in images):
            for view, own in zip(self._views, outs, strict=True):
                _with_dense_rows(
                    available.native.warp_images, images, own, view.warps.table(), self._stage.fill, constants, False
                )
            return
        # One image at a time, so that each is still in the CPU's cache. Only the part that some view needs is decoded.
        tables = np.stack([view.warps.tightened().table() for view in self._views], axis=1)
        starts, lengths = tables[..., 0], tables[..., 1]
        boxes = np.stack([starts.min(axis=1), (starts + lengths).max(axis=1)], axis=2).reshape(-1, 4).tolist()
        for at, (image, box) in enumerate(zip(images, boxes, strict=True)):
            if type(image) is LazyImage:
                cut = available.native.cut_jpeg(image.stored, *box)
                if cut:
                    starts[at] -= cut[1:]
                image = image.decode(cut[0] if cut else image.stored)
            own = [view[at] for view in outs]
            available.native.warp_images([image] * len(own), own, tables[at], self._stage.fill, constants, True)

    def _masks(self, warps: Warps, allocator: Allocator) -> Any:
        field, outs = self._allocated(warps, lambda count, size: allocator.empty((count, *size), np.int64))
        fill, centred = int(self._stage.mask_fill), self._stage.mask_interpolation == cv2.INTER_NEAREST_EXACT
        _with_dense_rows(available.native.warp_masks, self.columns["mask"], outs, warps.table(), fill, centred)
        return field

    def _move_boxes(self, plan: ViewPlan) -> None:
        columns = self.columns
        counts = list(map(len, columns["boxes"]))
        owner = np.repeat(np.arange(len(counts)), counts)
        points = np.concatenate(columns["keypoints"]) if "keypoints" in columns else None
        left, boxes, points = move_annotations(plan.steps, owner, np.concatenate(columns["boxes"]), points)
        ends = np.cumsum(counts)[:-1]
        columns["boxes"] = np.split(boxes, ends)
        if points is not None:
            columns["keypoints"] = np.split(points, ends)
        for name in ("boxes", *BOX_FIELDS) if not left.all() else ():
            if name in columns:
                columns[name] = [rows[own] for rows, own in zip(columns[name], np.split(left, ends), strict=True)]


def _with_dense_rows(kernel: Any, sources: list[Array], *arguments: Any) -> None:
    try:
        kernel(sources, *arguments)
    except NotImplementedError:
        # Such as a view of a file that has its channels first.
        kernel(list(map(np.ascontiguousarray, sources)), *arguments)
