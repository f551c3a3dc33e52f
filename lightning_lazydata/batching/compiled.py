"""Makes a batch whole, from its plan: from the fetched records straight into the batch's arrays.

uint8 images and masks are written in one pass. Any other array takes the same plan as ops.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.fields.frames import Frames
from lightning_lazydata.fields.kinds import Motion, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, Array, LazyImage, Sample
from lightning_lazydata.kernels import available, checks, warp_images
from lightning_lazydata.kernels.jpeg import decode_around
from lightning_lazydata.kernels.resizing import mask_kernel
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.kernels.warp import Warps
from lightning_lazydata.libraries.rules import require
from lightning_lazydata.ops.annotations import Annotations, for_each_box, move_annotations
from lightning_lazydata.ops.apply import move_field
from lightning_lazydata.ops.geometry import Border, Filters, unfolded
from lightning_lazydata.pipeline.running.batch_plan import BatchPlanner
from lightning_lazydata.storage.codecs import Jpeg

_UINT8 = np.dtype(np.uint8)


class CompiledBatch:
    """A planned batch. `columns` has each field's values. The constructor raises Unsupported if samples are unlike."""

    def __init__(
        self, planner: BatchPlanner, schema: Schema, columns: dict[str, list[Any]], seeds: list[int], stacked: bool
    ) -> None:
        self._schema, self.columns, self._stacked, self._has_views = schema, columns, stacked, planner.has_views
        self._filters, self._border = planner.filters or Filters(), planner.border or Border()
        self._motions, self._resizes = schema.motions(columns), planner.filters is not None
        sizes = {name: _sizes(name, columns[name], motion.leading_axes) for name, motion in self._motions.items()}
        kinds_of_points = {points.shape["boxes" in columns :] for points in columns.get("keypoints", ())}
        require(len(kinds_of_points) < 2, "the keypoints are not alike")
        self._sizes = sizes["image"]
        unaligned = [] if schema.aligned else [name for name in schema.images if name in columns]
        if unaligned:
            plans = planner.plan_unaligned([sizes[name] for name in ("image", *unaligned)], seeds)
            self._views = plans[:1]
            self._warps = {name: plan.warps for name, plan in zip(unaligned, plans[1:], strict=True)}
        else:
            self._views, self._warps = planner.plan(self._sizes, seeds), {}
        for name in (name for name in self._motions if name not in ("image", *unaligned)):
            scales = sizes[name][:, 0] // self._sizes[:, 0] if self._motions[name].scalable else np.ones(1, int)
            require((sizes[name] == self._sizes * scales[:, None]).all(), f"{name} does not fit the image")
            self._warps[name] = self._views[0].warps.times(scales)
        every = (*(view.warps for view in self._views), *self._warps.values())
        are_alike = all((warps.size == warps.size[0]).all() for warps in every)
        require(are_alike or not stacked, "the images end up with different sizes")

    def execute(self, image_format: ImageFormat, allocator: Allocator) -> Sample:
        """Returns the fields of pixels as the batch has them. Boxes and keypoints are moved in `columns`."""
        if self._views[0].ops and ("boxes" in self.columns or "keypoints" in self.columns):
            self._move_annotations()
        fields = {"image": self._image(image_format, allocator)}
        for name, warps in self._warps.items():
            if self._motions[name].leading_axes:
                fields[name] = self._instance_masks(name, warps, allocator)
            elif own_format := image_format.for_kind(self._schema.named[name]):
                fields[name], outs = self._allocate_images(name, warps, own_format, allocator)
                self._write_images(name, [warps], [outs], own_format)
            else:
                fields[name] = self._masks(name, warps, allocator, image_format.finish_later)
        return fields

    def _image(self, image_format: ImageFormat, allocator: Allocator) -> Any:
        views = [view.warps for view in self._views]
        tensors, outs = zip(*(self._allocate_images("image", w, image_format, allocator) for w in views), strict=True)
        self._write_images("image", views, list(outs), image_format)
        if not self._has_views:
            return tensors[0]
        return list(tensors) if self._stacked else list(map(list, zip(*tensors, strict=True)))

    def _allocate_images(
        self, name: str, warps: Warps, image_format: ImageFormat, allocator: Allocator
    ) -> tuple[Any, list[Array]]:
        channels, dtype = self.columns[name][0].shape[2], self.columns[name][0].dtype
        return self._allocate(
            warps, lambda count, size: image_format.allocate(allocator, count, (*size, channels), dtype), first_axis=1
        )

    def _allocate(
        self, warps: Warps, allocate: Callable[[int, list[int]], Array], first_axis: int = 0
    ) -> tuple[Any, list[Array]]:
        """The field as the batch has it, and each sample's array in it, whose size starts at `first_axis`."""
        if self._stacked:
            array = allocate(len(warps.size), warps.size[0].tolist())
            return torch.from_numpy(array), list(array)
        arrays = [allocate(1, size)[0] for size in warps.size.tolist()]
        return list(map(torch.from_numpy, arrays)), arrays

    def _by_ops(self, name: str, views: list[Warps], outs: list[list[Array]], write: Callable[..., None]) -> None:
        motion, plans = self._motions[name], [unfolded(warps, self._filters, self._border) for warps in views]
        for at, source in enumerate(self.columns[name]):
            if len(views) > 1 and type(source) is LazyImage:
                source = source.decode(source.stored)
            size = source.shape[motion.leading_axes :][:2]
            for ops, own in zip(plans, outs, strict=True):
                write(move_field(ops[at], size, name, source, motion), own[at])

    def _write_images(self, name: str, views: list[Warps], outs: list[list[Array]], image_format: ImageFormat) -> None:
        images, motion = self.columns[name], self._motions[name]
        has_channels = images[0].shape[2] in available.CHANNELS
        if not (_kernel_can_move(images[0], motion) and has_channels and motion.interpolated):
            return self._by_ops(name, views, outs, image_format.write)
        has_kernel = checks.LINEAR_RESIZE if self._resizes else not available.why_absent()
        warp = warp_images.by_kernel if has_kernel else warp_images.by_opencv
        fill, scaling = tuple(map(int, self._border.fill(motion))), image_format.scaling(_UINT8, images[0].shape[2])
        if LazyImage not in map(type, images):
            for warps, own in zip(views, outs, strict=True):
                _call_kernel(warp, images, own, warps.table(), fill, scaling)
            return
        # One image at a time, so that each is still in the CPU's cache. Only the part that some view needs is decoded.
        tables = np.stack([warps.tightened().table() for warps in views], axis=1)
        starts, lengths = tables[..., 0], tables[..., 1]
        corners = starts.min(axis=1)
        windows = zip(images, corners.tolist(), ((starts + lengths).max(axis=1) - corners).tolist(), strict=True)
        for at, (image, corner, size) in enumerate(windows):
            if type(image) is LazyImage:
                image, *decoded_from = decode_around(image, corner, size)
                starts[at] -= decoded_from
            own = [view[at] for view in outs]
            warp([image] * len(own), own, tables[at], fill, scaling, streaming=True)

    def _masks(self, name: str, warps: Warps, allocator: Allocator, narrow: bool) -> Any:
        sources, motion = self.columns[name], self._motions[name]
        first, fill = sources[0], self._border.fill(motion)[0]
        stays = first.dtype.kind == "f" or (narrow and first.dtype == _UINT8 and fill in range(256))
        dtype = first.dtype if stays else np.int64
        field, outs = self._allocate(
            warps, lambda count, size: allocator.empty((count, *size, *first.shape[2:]), dtype)
        )
        nearest = None if available.why_absent() else mask_kernel(self._filters.mask)
        if _kernel_can_move(first, motion) and first.ndim == 2 and nearest is not None:
            _call_kernel(available.native.warp_masks, sources, outs, warps.table(), int(fill), nearest)
        else:
            self._by_ops(name, [warps], [outs], _copy)
        return field

    def _instance_masks(self, name: str, warps: Warps, allocator: Allocator) -> list[torch.Tensor]:
        sizes = zip(self.columns[name], warps.size.tolist(), strict=True)
        outs = [allocator.empty((len(planes), *size), np.uint8) for planes, size in sizes]
        self._by_ops(name, [warps], [outs], _copy)
        return list(map(torch.from_numpy, outs))

    def _move_annotations(self) -> None:
        columns, has_boxes = self.columns, "boxes" in self.columns
        # Keypoints that have no boxes are moved as those of one box for each sample.
        counts = list(map(len, columns["boxes"])) if has_boxes else [1] * len(self._sizes)
        owner, ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts)[:-1]
        join = np.concatenate if has_boxes else np.stack
        given = Annotations(*(join(columns[name]) if name in columns else None for name in ("boxes", "keypoints")))
        ops, sizes = for_each_box(self._views[0].ops, owner), self._sizes[owner, None]
        boxes, keypoints, kept = move_annotations(ops, sizes, given, self._schema.flip_pairs)
        if keypoints is not None:
            columns["keypoints"] = np.split(keypoints, ends) if has_boxes else list(keypoints)
        if boxes is not None:
            columns["boxes"] = np.split(boxes, ends)
            for name in ("boxes", *BOX_FIELDS) if not kept.all() else ():
                if name in columns:
                    columns[name] = [rows[own] for rows, own in zip(columns[name], np.split(kept, ends), strict=True)]


class CompiledClips(CompiledBatch):
    """A batch of clips, planned as a batch of all their frames, in which those of a clip have its seed."""

    def __init__(
        self, planner: BatchPlanner, schema: Schema, columns: dict[str, list[Any]], seeds: list[int], stacked: bool
    ) -> None:
        self._clips, self._length, names = columns, len(columns["image"][0]), schema.motions(columns)
        require(stacked and all(len(clip) == self._length for name in names for clip in columns[name]))
        frames = {name: [frame for clip in columns[name] for frame in _frames_of(clip)] for name in names}
        super().__init__(planner, schema, frames, [seed for seed in seeds for _ in range(self._length)], stacked)

    def execute(self, image_format: ImageFormat, allocator: Allocator) -> Sample:
        fields, self.columns = super().execute(image_format, allocator), self._clips
        return fields

    def _allocate(
        self, warps: Warps, allocate: Callable[[int, list[int]], Array], first_axis: int = 0
    ) -> tuple[Any, list[Array]]:
        array = allocate(len(warps.size) // self._length, [self._length, *warps.size[0].tolist()])
        return torch.from_numpy(array), [frame for clip in array for frame in clip.swapaxes(0, first_axis)]


def _frames_of(clip: Array | Frames) -> Iterable[Any]:
    if not isinstance(clip, Frames):
        return clip
    require(type(clip.codec) is Jpeg, "only raw and JPEG frames are decoded for a whole batch")
    return (LazyImage(clip.shape[1:], clip.dtype, stored, clip.codec.decode) for stored in clip.encoded())


def _sizes(name: str, arrays: list[Array], first_axis: int) -> Array:
    """A row of height and width for each array. Raises Unsupported unless all have one dtype and the same channels."""
    forms = {(array.dtype, array.shape[first_axis:]) for array in arrays}
    require(len({(dtype, shape[2:]) for dtype, shape in forms}) == 1, f"the samples' {name} is not alike")
    size = slice(first_axis, first_axis + 2)
    if len(forms) == 1:
        return np.full((len(arrays), 2), arrays[0].shape[size])
    return np.array([array.shape[size] for array in arrays])


def _kernel_can_move(array: Array, motion: Motion) -> bool:
    """Whether it is uint8, and keeps its values when it moves, unlike optical flow."""
    return array.dtype == _UINT8 and not motion.revalue


def _copy(array: Array, out: Array) -> None:
    out[...] = array


def _call_kernel(kernel: Any, sources: list[Array], *arguments: Any) -> None:
    try:
        kernel(sources, *arguments)
    except NotImplementedError:
        # Kernels refuse a source whose pixels are not side by side, such as a view of a channels-first file.
        kernel(list(map(with_dense_rows, sources)), *arguments)
