"""Cuts huge images and volumes into windows: a grid for evaluation, and as many at random places for training."""

import copy
import functools
import itertools
import operator
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.cache.preprocess import with_sample_key
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.fields.frames import Frames
from lightning_lazydata.fields.kinds import MASK, Schema
from lightning_lazydata.fields.sample import Array, Sample, mask_dtype
from lightning_lazydata.fields.scene import is_large, scenes_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.ops.annotations import StepEnd, fit_boxes_to_masks
from lightning_lazydata.ops.apply import Misfit, apply
from lightning_lazydata.ops.geometry import Border, Crop, Pad, Size
from lightning_lazydata.pipeline.checks.alignment import refuse_fields_left_behind
from lightning_lazydata.samples.foreground import Centres, Foreground
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.shards.madvise import will_need
from lightning_lazydata.splits import Splits

_WORTH_A_WARNING = 16
_WHOLE = {"image": "image", "volume": "scan", "clip": "video"}
# An odd number whose product with a seed has other high bits than the seed.
_SCRAMBLE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Grid:
    """The `patches` argument: the size and stride of the windows, each with a number for every axis that is cut."""

    size: Size
    stride: Size
    foreground: Foreground | None = None
    argument: ClassVar[str] = "patches"
    #: Whether an epoch takes one window of a training sample, and not as many as its grid has.
    trains_on_one: ClassVar[bool] = False

    @classmethod
    def parse(cls, spec: Any, axes: int = 2) -> Self:
        def sides(value: Any, where: str) -> Size:
            if len(given := value if isinstance(value, list | tuple) else [value] * axes) != axes:
                form = "[height, width]" if axes == 2 else "[depth, height, width]"
                raise ConfigError(f"{where} cannot be {value!r} for these samples. Give a whole number or {form}.")
            return tuple(config.whole_number(side, where) for side in given)

        spec = spec if isinstance(spec, dict) else {"size": spec}
        config.check_keys(spec, ("size", "stride", "foreground"), "data.patches")
        size = sides(spec.get("size"), "data.patches.size")
        stride = size if spec.get("stride") is None else sides(spec["stride"], "data.patches.stride")
        return cls(size, stride, Foreground.parse(spec.get("foreground")))

    def last_corner(self, shape: tuple[int, ...]) -> Size:
        """The furthest that a window may start along each axis."""
        return tuple(max(0, length - size) for length, size in zip(shape, self.size, strict=False))

    def is_too_small(self, shape: tuple[int, ...]) -> bool:
        """Scans are often thinner than a patch, so only an image is."""
        return len(self.size) == 2 and (shape[0] < self.size[0] or shape[1] < self.size[1])

    def corners(self, shape: tuple[int, ...], key: str) -> Array:
        """The top and left of each window. The last of a row or column moves in, to end at the image's edge."""
        if self.is_too_small(shape):
            raise ConfigError(
                f"{key} is {shape[0]}x{shape[1]}, smaller than data.patches. Lower the size, or add PadIfNeeded to "
                "data.pipeline.fixed."
            )
        axes = zip(self.last_corner(shape), self.stride, strict=True)
        return np.array(list(itertools.product(*([*range(0, last, stride), last] for last, stride in axes))), np.int32)

    def cut(self, sample: Sample, corner: Size, schema: Schema) -> Sample:
        """The window at this corner. Where it is larger than a volume, it is padded."""
        kept = tuple(map(min, self.size, sample["image"].shape))
        lacking, border = tuple(map(operator.sub, self.size, kept)), Border(mask=schema.ignore_index or 0)
        pads = [Pad((0,) * len(kept), lacking, border)] if any(lacking) else []
        return fit_boxes_to_masks(sample, apply([Crop(corner, kept), *pads, StepEnd()], sample, schema), warped=False)

    def repeated(self, corner: Size) -> list[int]:
        """How many rows of the window at this corner the one above it has too, and so on for each axis."""
        axes = zip(corner, self.size, self.stride, strict=True)
        return [max(0, size - 1 - (start - 1) % stride) if start else 0 for start, size, stride in axes]


def _shape(sample: Sample) -> tuple[int, ...]:
    if "image" not in sample:
        raise ConfigError("data.patches is set, but the samples have no image to cut. Leave it out.")
    return tuple(sample["image"].shape)


class Patches(Samples):
    """The windows of some images, as samples. A key is like `slide.tif@512,1024`, and `window` is its top and left."""

    #: The id that replaces the part of a mask which an earlier window has too, if any.
    _repeats_as: int | None = None

    def __init__(self, whole: Samples, grid: Grid, schema: Schema) -> None:
        self._whole, self._grid, self._schema = whole, grid, schema
        self._pixels = "image", "mask", *schema.images, *schema.followers
        self._centres = self._new_centres()
        readable = np.setdiff1d(np.arange(len(whole.index)), list(whole.unreadable))
        corners, most_of_one_array = [], 0
        self._has_scenes = self._has_targets = False
        #: The rows whose masks are too large for every worker to count.
        self._large_masks: list[int] = []
        for row in readable.tolist():
            sample = whole.read(row)
            corners.append(grid.corners(_shape(sample), whole.index.keys[row]))
            self._has_scenes |= bool(scenes_of(sample))
            if any(isinstance(sample.get(name), np.ndarray) for name in self._pixels):
                most_of_one_array = max(most_of_one_array, len(corners[-1]))
            mask = self._centres.mask_of(sample) if self._centres else None
            self._has_targets |= mask is not None or "boxes" in sample
            if mask is not None and is_large(mask.shape, mask.dtype):
                self._large_masks.append(row)
            del sample, mask
        first = int(readable[0])
        refuse_fields_left_behind({**whole.index.row(first), **whole.read(first)}, "data.patches", schema.named)
        reads_whole = not whole.maps_images and most_of_one_array >= _WORTH_A_WARNING
        if reads_whole if schema.axes == 2 else not whole.maps_records:
            # A codec encodes each plane of a volume or a clip apart.
            cause, codec = ("storage and codec", "codec=raw with ") if schema.axes == 2 else ("storage", "")
            warn(
                f"With this {cause}, each patch reads its whole {_WHOLE[schema.image_kind]}. To read only the window, "
                f"use {codec}the storage memmap, lmdb, pt, webdataset or uncompressed hdf5."
            )
        images, windows = np.repeat(readable, list(map(len, corners))), np.concatenate(corners)
        taken = whole.index.take(images)
        keys = Texts.of(f"{key}@{','.join(map(str, at))}" for key, at in zip(taken.keys, windows.tolist(), strict=True))
        columns = {**taken.columns, "key": keys, "_hash": hash_texts(keys), "_image": images, "_window": windows}
        super().__init__(Index.of_columns(columns, taken.meta).with_meta(unreadable={}))

    def _new_centres(self) -> Centres | None:
        index, foreground = self._whole.index, self._grid.foreground
        # Beside labels or boxes, the classes are not those of the masks.
        classes = 0 if {"label", "_box_labels"} & index.columns.keys() else len(index.classes)
        return Centres(foreground, self._schema, classes) if foreground else None

    def find_foreground(self, rows: Array) -> None:
        """Counts the labelled pixels in the large masks of these training images, once for all workers."""
        if not self._centres or not len(rows):
            return
        if not self._has_targets:
            raise ConfigError("data.patches.foreground needs masks or boxes, and the samples have none. Leave it out.")
        for row in np.intersect1d(rows, self._large_masks).astype(int).tolist():
            mask = self._centres.mask_of(self._whole.read(row))
            with with_sample_key(self._whole.index.keys[row]):
                self._centres.totals(row, mask)

    def divided(self, splits: Splits) -> Splits:
        """The images' splits, as splits of their windows: no image has windows in two."""
        images = self.index.columns["_image"]
        windows = {name: np.flatnonzero(np.isin(images, rows)) for name, rows in splits.rows.items()}
        if self._grid.trains_on_one and "train" in windows:
            windows["train"] = windows["train"][np.diff(images[windows["train"]], prepend=-1) > 0]
        return Splits(windows, splits.from_source)

    def of_copies(self, copies: Samples) -> Self:
        """The same windows, cut from the images' offline copies."""
        patches = copy.copy(self)
        vars(patches).update(_whole=copies, copies=copies.copies, lazy=copies.lazy and copies.maps_images)
        vars(patches).update(_centres=self._new_centres())
        return patches

    def for_scoring(self) -> Self:
        """The same windows, with masks that count each pixel of an image once: its repeats get `ignore_index`."""
        patches = copy.copy(self)
        vars(patches).update(_repeats_as=self._schema.ignore_index)
        return patches

    def _images(self, rows: Any) -> Any:
        copies, rows = divmod(rows, len(self.index))
        return self.index.columns["_image"][rows] + copies * len(self._whole.index)

    def prefetch(self, batches: Iterator[Array]) -> Generator[None, None, None]:
        return self._whole.prefetch(map(self._images, batches))

    def fetch(self, rows: Array, seeds: Iterable[int | None]) -> Iterator[Sample]:
        if self._has_scenes or not self.lazy:
            return super().fetch(rows, seeds)
        # Which rows of an image are needed is known only once its window is drawn.
        windows = list(super().fetch(rows, seeds))
        fields = (window[name] for window in windows for name in self._pixels if name in window)
        will_need(part for field in fields for part in (field.encoded() if isinstance(field, Frames) else [field]))
        return iter(windows)

    @functools.cached_property
    def lazy(self) -> bool:
        # A window of a scene has to be read, but is small enough to hold.
        return self._has_scenes or (self._whole.lazy and (self._whole.maps_images or self._schema.axes == 3))

    def read(self, row: int, seed: int | None = None) -> Sample:
        image, row = int(self._images(row)), row % len(self.index)
        sample = self._whole.read(image)
        if not self._has_scenes:
            return self._cut(sample, image, row, seed)
        with with_sample_key(self._whole.index.keys[image]):
            return self._cut(sample, image, row, seed)

    def _cut(self, sample: Sample, image: int, row: int, seed: int | None) -> Sample:
        """The window of the sample that `image` is the row of. With a seed, it is drawn anew."""
        grid, shape, corner = self._grid, sample["image"].shape, tuple(self.index.columns["_window"][row].tolist())
        if grid.is_too_small(shape):
            raise ConfigError(
                f"data.pipeline.offline leaves the image of {self.index.keys[row]} {shape[0]}x{shape[1]}, smaller than "
                "data.patches. Lower the size, or keep the image larger."
            )
        if seed is not None:
            corner = self._drawn_corner(sample, image, seed)
        try:
            sample = grid.cut(sample, corner, self._schema)
        except Misfit as misfit:
            raise ConfigError(f"data.patches cannot cut {self.index.keys[row]}: {misfit}.") from None
        if self._repeats_as is not None:
            for name in (name for name in sample if self._schema.named.get(name) is MASK):
                mask = sample[name] = sample[name].astype(mask_dtype(sample[name].dtype, [self._repeats_as]))
                for axis, count in enumerate(grid.repeated(corner)):
                    mask.swapaxes(0, axis)[:count] = self._repeats_as
        if self._has_scenes or not self.lazy:
            # A view would keep a whole decoded image alive.
            sample |= {name: np.array(sample[name]) for name in self._pixels if name in sample}
        return {**sample, "window": np.array(corner)}

    def _drawn_corner(self, sample: Sample, image: int, seed: int) -> Size:
        last = self._grid.last_corner(sample["image"].shape)
        if centre := self._centres and self._centres.draw(image, sample, seed):
            axes = zip(centre, self._grid.size, last, strict=True)
            return tuple(min(max(0, at - size // 2), most) for at, size, most in axes)
        numbers = seed >> 32, seed & 0xFFFFFFFF, seed * _SCRAMBLE % 2**64 >> 32
        return tuple(number % (most + 1) for number, most in zip(numbers, last, strict=False))
