"""Cuts huge images into windows: a grid for evaluation, and as many at random places for training."""

import copy
import functools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.cache.preprocess import with_sample_key
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.fields.kinds import MASK, Schema
from lightning_lazydata.fields.sample import Array, Sample, mask_dtype
from lightning_lazydata.fields.scene import is_large, scenes_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.ops.annotations import StepEnd, fit_boxes_to_masks
from lightning_lazydata.ops.apply import Misfit, apply
from lightning_lazydata.ops.geometry import Crop
from lightning_lazydata.pipeline.checks import refuse_fields_left_behind
from lightning_lazydata.samples.foreground import Centres, Foreground
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.shards.madvise import will_need
from lightning_lazydata.splits import Splits

_WORTH_A_WARNING = 16


@dataclass(frozen=True)
class Grid:
    """The `patches` argument: the size and stride of the windows, each as (height, width)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    foreground: Foreground | None = None

    @classmethod
    def parse(cls, spec: Any) -> Self:
        def pair(value: Any, where: str) -> tuple[int, int]:
            height, width = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
            return config.whole_number(height, where), config.whole_number(width, where)

        spec = spec if isinstance(spec, dict) else {"size": spec}
        config.check_keys(spec, ("size", "stride", "foreground"), "data.patches")
        size = pair(spec.get("size"), "data.patches.size")
        stride = size if spec.get("stride") is None else pair(spec["stride"], "data.patches.stride")
        return cls(size, stride, Foreground.parse(spec.get("foreground")))

    def corners(self, shape: tuple[int, ...], key: str) -> Array:
        """The top and left of each window. The last of a row or column moves in, to end at the image's edge."""
        if shape[0] < self.size[0] or shape[1] < self.size[1]:
            raise ConfigError(
                f"{key} is {shape[0]}x{shape[1]}, smaller than data.patches. Lower the size, or add PadIfNeeded to "
                "data.pipeline.fixed."
            )
        axes = zip(shape[:2], self.size, self.stride, strict=True)
        tops, lefts = ([*range(0, length - size, stride), length - size] for length, size, stride in axes)
        return np.array([(top, left) for top in tops for left in lefts], np.int32)

    def repeated(self, corner: tuple[int, int]) -> list[int]:
        """How many rows of the window at this corner the one above it has too, and columns the one to its left."""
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
        if not whole.maps_images and most_of_one_array >= _WORTH_A_WARNING:
            warn(
                "With this storage and codec, each patch reads its whole image. To read only the window, use codec=raw "
                "with the storage memmap, lmdb, pt, webdataset or uncompressed hdf5."
            )
        images, windows = np.repeat(readable, list(map(len, corners))), np.concatenate(corners)
        taken = whole.index.take(images)
        keys = Texts.of(f"{key}@{top},{left}" for key, (top, left) in zip(taken.keys, windows.tolist(), strict=True))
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
        return Splits(
            {name: np.flatnonzero(np.isin(images, rows)) for name, rows in splits.rows.items()}, splits.from_source
        )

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
        will_need(window[name] for window in windows for name in self._pixels if name in window)
        return iter(windows)

    @functools.cached_property
    def lazy(self) -> bool:
        # A window of a scene has to be read, but is small enough to hold.
        return self._has_scenes or (self._whole.lazy and self._whole.maps_images)

    def read(self, row: int, seed: int | None = None) -> Sample:
        image, row = int(self._images(row)), row % len(self.index)
        sample = self._whole.read(image)
        if not self._has_scenes:
            return self._cut(sample, image, row, seed)
        with with_sample_key(self._whole.index.keys[image]):
            return self._cut(sample, image, row, seed)

    def _cut(self, sample: Sample, image: int, row: int, seed: int | None) -> Sample:
        """The window of the sample that `image` is the row of. With a seed, it is drawn anew."""
        (height, width), shape = self._grid.size, sample["image"].shape
        top, left = self.index.columns["_window"][row].tolist()
        if shape[0] < height or shape[1] < width:
            raise ConfigError(
                f"data.pipeline.offline leaves the image of {self.index.keys[row]} {shape[0]}x{shape[1]}, smaller than "
                "data.patches. Lower the size, or keep the image larger."
            )
        if seed is not None:
            top, left = (seed >> 32) % (shape[0] - height + 1), (seed & 0xFFFFFFFF) % (shape[1] - width + 1)
            if centre := self._centres and self._centres.draw(image, sample, seed):
                top = min(max(0, centre[0] - height // 2), shape[0] - height)
                left = min(max(0, centre[1] - width // 2), shape[1] - width)
        try:
            cut = apply([Crop((top, left), (height, width)), StepEnd()], sample, self._schema)
        except Misfit as misfit:
            raise ConfigError(f"data.patches cannot cut {self.index.keys[row]}: {misfit}.") from None
        sample = fit_boxes_to_masks(sample, cut, warped=False)
        if self._repeats_as is not None:
            rows, columns = self._grid.repeated((top, left))
            for name in (name for name in sample if self._schema.named.get(name) is MASK):
                mask = sample[name] = sample[name].astype(mask_dtype(sample[name].dtype, [self._repeats_as]))
                mask[:rows] = mask[:, :columns] = self._repeats_as
        if self._has_scenes or not self.lazy:
            # A view would keep a whole decoded image alive.
            sample |= {name: np.array(sample[name]) for name in self._pixels if name in sample}
        return {**sample, "window": np.array([top, left])}
