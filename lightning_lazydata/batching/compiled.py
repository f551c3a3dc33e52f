"""Executes a batch's plan with the compiled kernels, from the fetched records straight into the batch's arrays."""

from typing import Any

import cv2
import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.fields.kinds import IMAGE, MAP, MASK, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, Array, LazyImage, Sample, mirror_keypoints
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
_OPENCV_DTYPES = ("uint8", "uint16", "int16", "float32")


def check_sample(stage: CompiledStage, schema: Schema, sample: Sample) -> None:
    """Raises NoKernel unless the kernels can take samples like this one through the stage."""
    image: Any = sample.get("image")
    if not isinstance(image, np.ndarray | LazyImage) or image.dtype != _UINT8 or image.shape[2:] not in _CHANNELS:
        raise NoKernel("kernels take uint8 images of 1, 3 or 4 channels")
    if stuck := stuck_fields(stage, schema, sample):
        raise NoKernel(f"kernels cannot move {' and '.join(stuck)} here")


def stuck_fields(stage: CompiledStage, schema: Schema, sample: Sample) -> list[str]:
    """The fields that cannot follow a batch's plan."""

    def follows(name: str) -> bool:
        if name in ("boxes", "keypoints"):
            return not stage.limits_boxes if "boxes" in sample else sample[name].ndim == 2
        fills = not (stage.mask_fill % 1 or abs(stage.mask_fill) >= 2**31)
        kind, takes = schema.named[name], sample[name].dtype.name in _OPENCV_DTYPES and sample[name].shape[2:] <= (4,)
        return takes and (kind in (IMAGE, MAP) or (kind == MASK and fills))

    return [name for name in sorted(schema.spatial & sample.keys()) if stage.has_views or not follows(name)]


def kernel_report(stage: Stage, sample: Sample | None, at_hand: bool = True) -> str:
    """Says whether the kernels make a stage's batches, or why not. `at_hand`: a batch can be fetched whole."""
    try:
        compiled = stage.compiled()
        if not at_hand:
            raise NoKernel("its samples are not in mapped files, so only its resizes are")
        if sample is not None:
            check_sample(compiled, stage.schema, sample)
    except NoKernel as reason:
        if (called := stage.called_transforms(sample)) is not None:
            but = f" but for {', '.join(dict.fromkeys(called + DIFFERING))}" if called or DIFFERING else ""
            return f"{stage.name} is compiled step by step{but}"
        return f"{stage.name} is not compiled ({reason})"
    return f"{stage.name} is compiled"


class CompiledBatch:
    """A planned batch. `columns` has each field's values. The constructor raises NoKernel if samples are unlike."""

    def __init__(self, stage: CompiledStage, schema: Schema, columns: dict[str, list[Any]], seeds: list[int]) -> None:
        self._stage, self._schema, self.columns, self._stacked = stage, schema, columns, not schema.detection
        self._pixels = [name for name in (*schema.images, "mask", *schema.followers) if name in columns]
        for name in ("image", *self._pixels):
            if len({(array.dtype, array.shape[2:]) for array in columns[name]}) > 1:
                raise NoKernel(f"the samples' {name} is not alike")
        if len({points.shape["boxes" in columns :] for points in columns.get("keypoints", ())}) > 1:
            raise NoKernel("the keypoints are not alike")
        apart = [] if schema.aligned else [name for name in schema.images if name in columns]
        sizes = {name: np.array([array.shape[:2] for array in columns[name]]) for name in ("image", *self._pixels)}
        if apart:
            plans = stage.plan_apart([sizes[name] for name in ("image", *apart)], seeds)
            self._views = plans[:1]
            self._warps = {name: plan.warps for name, plan in zip(apart, plans[1:], strict=True)}
        else:
            self._views, self._warps = stage.plan(sizes["image"], seeds), {}
        for name in (name for name in self._pixels if name not in apart):
            scales = sizes[name][:, 0] // sizes["image"][:, 0] if schema.named[name] == MAP else np.ones(1, int)
            if (sizes[name] != sizes["image"] * scales[:, None]).any():
                raise NoKernel(f"{name} does not fit the image")
            self._warps[name] = self._views[0].warps.times(scales)
        planes = zip(columns["masks"], columns["image"], strict=True) if {"masks", "boxes"} <= columns.keys() else ()
        if any((masks.dtype, masks.shape[1:]) != (_UINT8, image.shape[:2]) for masks, image in planes):
            raise NoKernel("masks does not fit the image")
        every = (*(view.warps for view in self._views), *self._warps.values())
        if self._stacked and any((warps.size != warps.size[0]).any() for warps in every):
            raise NoKernel("the images end up with different sizes")

    def execute(self, image_format: ImageFormat, allocator: Allocator) -> Sample:
        """Returns the images, maps and masks as the batch has them. Boxes and keypoints are moved in `columns`."""
        fields = {"image": self._image(image_format, allocator)}
        for name in self._pixels:
            own_format = image_format.for_kind(self._schema.named[name])
            fields[name] = self._further(name, own_format, allocator) if own_format else self._masks(name, allocator)
        if self._views[0].steps and ("boxes" in self.columns or "keypoints" in self.columns):
            self._move_annotations(self._views[0])
        if "masks" in self.columns and "boxes" in self.columns:
            fields["masks"] = self._instances(self._views[0].warps, allocator)
        return fields

    def _image(self, image_format: ImageFormat, allocator: Allocator) -> Any:
        made = [self._images("image", view.warps, image_format, allocator) for view in self._views]
        self._write_images([outs for _, outs in made], image_format)
        if not self._stage.has_views:
            return made[0][0]
        tensors = [tensor for tensor, _ in made]
        return tensors if self._stacked else list(map(list, zip(*tensors, strict=True)))

    def _images(
        self, name: str, warps: Warps, image_format: ImageFormat, allocator: Allocator
    ) -> tuple[Any, list[Array]]:
        def allocate(count: int, size: list[int]) -> Array:
            first = self.columns[name][0]
            return image_format.allocate(allocator, count, (*size, first.shape[2]), first.dtype)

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
        constants = kernel_constants(image_format.normalization_for(_UINT8), images[0].shape[2])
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

    def _further(self, name: str, image_format: ImageFormat, allocator: Allocator) -> Any:
        """A further image or a map. OpenCV makes those that are not uint8."""
        sources, warps = self.columns[name], self._warps[name]
        field, outs = self._images(name, warps, image_format, allocator)
        channels, dtype = sources[0].shape[2], sources[0].dtype
        fill = available.NO_FILL if self._schema.named[name] == MAP else self._stage.fill
        if dtype == _UINT8 and channels in available.CHANNELS and not available.why_off():
            constants = kernel_constants(image_format.normalization_for(_UINT8), channels)
            _with_dense_rows(available.native.warp_images, sources, outs, warps.table(), fill, constants, False)
            return field
        for at, (source, out) in enumerate(zip(sources, outs, strict=True)):
            made = np.empty((*out.shape[1:], channels), dtype)
            warps.apply(at, source, made, cv2.INTER_LINEAR, np.resize(fill, channels))
            image_format.write(made, out)
        return field

    def _masks(self, name: str, allocator: Allocator) -> Any:
        sources, warps = self.columns[name], self._warps[name]
        first = sources[0]
        dtype = first.dtype if first.dtype.kind == "f" else np.int64
        field, outs = self._allocated(
            warps, lambda count, size: allocator.empty((count, *size, *first.shape[2:]), dtype)
        )
        fill, interpolation = int(self._stage.mask_fill), self._stage.mask_interpolation
        in_kernel = first.dtype == _UINT8 and first.ndim == 2 and not available.why_off()
        if in_kernel and (interpolation is None or available.masks_match(interpolation)):
            centred = interpolation == cv2.INTER_NEAREST_EXACT
            _with_dense_rows(available.native.warp_masks, sources, outs, warps.table(), fill, centred)
            return field
        for at, (source, out) in enumerate(zip(sources, outs, strict=True)):
            warps.apply(at, source, out, interpolation or cv2.INTER_NEAREST, fill)
        return field

    def _instances(self, warps: Warps, allocator: Allocator) -> list[torch.Tensor]:
        sources = self.columns["masks"]
        sizes = zip(sources, warps.size.tolist(), strict=True)
        outs = [allocator.empty((len(masks), *size), np.uint8) for masks, size in sizes]
        for at, (masks, planes) in enumerate(zip(sources, outs, strict=True)):
            for source, out in zip(masks, planes, strict=True):
                warps.apply(at, source, out, self._stage.mask_interpolation or cv2.INTER_NEAREST, 0)
        return list(map(torch.from_numpy, outs))

    def _move_annotations(self, plan: ViewPlan) -> None:
        columns, has_boxes = self.columns, "boxes" in self.columns
        points = columns.get("keypoints")
        # Keypoints that have no boxes are moved as those of one blank box for each sample.
        boxes = columns["boxes"] if has_boxes else [np.zeros((1, 4))] * len(plan.warps.size)
        counts = list(map(len, boxes))
        owner, ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts)[:-1]
        joined = None if points is None else np.concatenate(points) if has_boxes else np.stack(points)
        left, moved, joined = move_annotations(plan.steps, owner, np.concatenate(boxes), joined)
        if joined is not None:
            if self._schema.flip_pairs:
                mirrored = plan.warps.flipped.sum(axis=1)[owner] == 1
                joined[mirrored] = mirror_keypoints(joined[mirrored], self._schema.flip_pairs)
            columns["keypoints"] = np.split(joined, ends) if has_boxes else list(joined)
        if has_boxes:
            columns["boxes"] = np.split(moved, ends)
            for name in ("boxes", *BOX_FIELDS) if not left.all() else ():
                if name in columns:
                    columns[name] = [rows[own] for rows, own in zip(columns[name], np.split(left, ends), strict=True)]


def _with_dense_rows(kernel: Any, sources: list[Array], *arguments: Any) -> None:
    try:
        kernel(sources, *arguments)
    except NotImplementedError:
        # Such as a view of a file that has its channels first.
        kernel(list(map(np.ascontiguousarray, sources)), *arguments)
