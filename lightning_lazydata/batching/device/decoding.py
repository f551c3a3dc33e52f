"""`decode="device"`: workers send each batch's JPEGs and its plan, and the Trainer's device executes the plan.

The plan is the one that the compiled kernels get, so crops and flips are drawn as by default. Pixels differ a little,
since the decoder and the rounding are others. All other fields are moved in the worker.
"""

from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.compiled import CompiledBatch
from lightning_lazydata.batching.device.jpeg import decode_jpegs
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.route import planner_for
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array, LazyImage, Sample
from lightning_lazydata.kernels.warp import Warps
from lightning_lazydata.libraries.rules import Unsupported
from lightning_lazydata.pipeline.running.batch_plan import BatchPlanner
from lightning_lazydata.pipeline.running.stage import Stage


class Undecoded(ImageFormat):
    """The format that asks a worker for `EncodedImages`."""


def refusal(reason: str, fix: str) -> ConfigError:
    return ConfigError(f"data.decode=device {reason}. {fix}, or set data.decode=workers.")


def planner_of(stage: Stage) -> BatchPlanner:
    """The stage as a batch plan. Raises, with the step's name, if the device cannot run it."""
    try:
        return planner_for(stage, None)
    except Unsupported as reason:
        raise refusal(
            f"cannot run data.pipeline.{stage.name}.{reason}",
            "It runs albumentations' crops, flips and constant pads, and one bilinear resize. Move other steps to "
            "data.pipeline.batch",
        ) from None


def not_jpeg() -> ConfigError:
    return refusal("needs images that are stored as JPEG", "Set data.codec=jpeg, with a storage and no patches")


def check_decodable(stage: Stage, sample: Sample) -> BatchPlanner:
    """The planner for samples like this one. Raises unless the device can decode them, and every field can follow."""
    planner_of(stage)
    if type(sample.get("image")) is not LazyImage:
        raise not_jpeg()
    try:
        return planner_for(stage, sample)
    except Unsupported as reason:
        fields = " and ".join(sorted(stage.schema.spatial & sample.keys()))
        raise refusal(f"cannot move {fields} with these images ({reason})", "Change that") from None


class EncodedImages:
    """A batch's JPEGs end to end, with the warps of each view: what a worker sends in place of the images."""

    def __init__(
        self,
        jpegs: list[Array],
        views: list[Warps],
        fill: tuple[int, ...],
        has_views: bool,
        stacked: bool,
        allocator: Allocator,
    ) -> None:
        self._lengths = list(map(len, jpegs))
        self._data = torch.from_numpy(np.concatenate(jpegs, out=allocator.empty((sum(self._lengths),), np.uint8)))
        self._tables = [warps.tightened().table() for warps in views]
        self._fill, self._has_views, self._stacked = fill, has_views, stacked

    def decode(self, device: torch.device) -> Any:
        """The batch's `image` as uint8 on the device, in the form that a worker would have given it."""
        images = decode_jpegs(list(torch.split(self._data, self._lengths)), device)
        views: list[Any] = [_warped(images, table, self._fill, device) for table in self._tables]
        if not self._stacked:
            sizes = (table[..., -1].tolist() for table in self._tables)
            views = [[i[:, :h, :w] for i, (h, w) in zip(*pair, strict=True)] for pair in zip(views, sizes, strict=True)]
            return list(map(list, zip(*views, strict=True))) if self._has_views else views[0]
        return views if self._has_views else views[0]


def _warped(images: list[torch.Tensor], table: Array, fill: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Carries out a table of warps on images of channels x height x width. The batch is as large as its largest."""
    windows, channels = table[..., :2].tolist(), len(images[0])
    batch = images[0].new_zeros((len(images), channels, *table[..., 1].max(axis=0).tolist()))
    for out, image, ((top, height), (left, width)) in zip(batch, images, windows, strict=True):
        out[:, :height, :width] = image[:, top : top + height, left : left + width]
    # Nothing here may use the default dtype, which Lightning changes for the whole process during a step.
    batch, numbers, padding = batch.to(device), torch.from_numpy(table.astype(np.float32)).to(device), []
    for axis, size in enumerate(table[..., -1].max(axis=0).tolist()):
        # Each has a row for each sample, and is broadcast along the places of the output.
        _, length, scaled, first, kept, flipped, before, _ = numbers[:, axis, :, None].unbind(1)
        place = torch.arange(size, dtype=torch.float32, device=device) - before
        centre = first + torch.where(flipped > 0, kept - 1 - place, place) + 0.5
        source = (centre * (length / scaled) - 0.5).clamp_(min=0).minimum(length - 1)
        along = (len(images), 1, size, 1) if axis == 0 else (len(images), 1, 1, size)
        shape = [size if at == axis + 2 else count for at, count in enumerate(batch.shape)]
        low, high = (batch.gather(axis + 2, tap.long().view(along).expand(shape)) for tap in (source, source.ceil()))
        batch = low.float().lerp_(high.float(), source.frac().view(along))
        padding.append(((place < 0) | (place >= kept)).view(along))
    colour = torch.tensor(fill[:channels], dtype=torch.uint8, device=device).view(-1, 1, 1)
    return torch.where(padding[0] | padding[1], colour, batch.round_().to(torch.uint8))


class DeviceBatch(CompiledBatch):
    """A planned batch whose images are left for the device."""

    def _image(self, image_format: ImageFormat, allocator: Allocator) -> Any:
        jpegs, views = [image.stored for image in self.columns["image"]], [view.warps for view in self._views]
        fill = tuple(map(int, self._border.fill(self._motions["image"])))
        return EncodedImages(jpegs, views, fill, self._has_views, self._stacked, allocator)
