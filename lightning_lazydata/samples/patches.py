"""Serves the windows of images, scans and videos as samples: a grid for evaluation, and random ones for training."""

import copy
import functools
from collections.abc import Generator, Iterable, Iterator
from typing import Self

import numpy as np

from lightning_lazydata.cache.preprocess import with_sample_key
from lightning_lazydata.errors import ConfigError, UnreadableError, warn
from lightning_lazydata.fields.frames import Frames
from lightning_lazydata.fields.kinds import MASK, Schema
from lightning_lazydata.fields.sample import Array, Sample, mask_dtype
from lightning_lazydata.fields.scene import is_large, scenes_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.ops.apply import Misfit
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.pipeline.checks.alignment import refuse_fields_left_behind
from lightning_lazydata.samples.foreground import Foreground
from lightning_lazydata.samples.grids import Grid
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.shards.madvise import will_need
from lightning_lazydata.splits import Splits

# Reading a whole image for each patch gets a warning if it has so many.
_MANY_WINDOWS = 16
_WHOLE = {"image": "image", "volume": "scan", "clip": "video"}
# An odd number whose product with a seed has other high bits than the seed.
_SCRAMBLE = 0x9E3779B97F4A7C15


class Patches(Samples):
    """The windows of some images, as samples. A key is like `slide.tif@512,1024`, and `window` is its top and left."""

    #: The id that replaces the part of a mask which an earlier window has too, if any.
    _repeats_as: int | None = None

    def __init__(self, whole: Samples, grid: Grid, schema: Schema) -> None:
        self._whole, self._grid, self._schema = whole, grid, schema
        self._pixels = "image", "mask", *schema.images, *schema.followers
        self._foreground = Foreground(whole, grid, schema)
        self._has_scenes = self._has_targets = self._is_wasteful = False
        #: The rows whose masks are too large for every worker to count.
        self._large_masks: list[int] = []
        readable = np.setdiff1d(np.arange(len(whole.index)), list(whole.unreadable))
        corners = list(map(self._survey, readable.tolist()))
        first = int(readable[0])
        refuse_fields_left_behind({**whole.index.row(first), **whole.read(first)}, "data.patches", schema.named)
        if self._is_wasteful and not whole.maps_pixels(schema.axes):
            cause, codec = ("storage and codec", "codec=raw with ") if schema.axes == 2 else ("storage", "")
            warn(
                f"With this {cause}, each patch reads its whole {_WHOLE[schema.image_kind]}. To read only the window, "
                f"use {codec}any built-in storage without compression."
            )
        images, windows = np.repeat(readable, list(map(len, corners))), np.concatenate(corners)
        taken = whole.index.take(images)
        keys = Texts.of(f"{key}@{','.join(map(str, at))}" for key, at in zip(taken.keys, windows.tolist(), strict=True))
        columns = {**taken.columns, "key": keys, "_hash": hash_texts(keys), "_image": images, "_window": windows}
        super().__init__(Index.of_columns(columns, taken.meta).with_meta(unreadable={}))

    def _survey(self, row: int) -> Array:
        """Notes what an image has, and returns the corners of its windows."""
        if "image" not in (sample := self._whole.read(row)):
            raise ConfigError("data.patches is set, but the samples have no image to cut. Leave it out.")
        corners = self._grid.corners(sample["image"].shape, self._whole.index.keys[row])
        mask = self._foreground.mask_of(sample) if self._grid.foreground else None
        has_arrays = any(isinstance(sample.get(name), np.ndarray) for name in self._pixels)
        self._is_wasteful |= self._schema.axes == 3 or (has_arrays and len(corners) >= _MANY_WINDOWS)
        self._has_scenes |= bool(scenes_of(sample))
        self._has_targets |= mask is not None or "boxes" in sample
        if mask is not None and is_large(mask.shape, mask.dtype):
            self._large_masks.append(row)
        return corners

    def find_foreground(self, rows: Array) -> None:
        """Counts the labelled pixels in the large masks of these training images, once for all workers."""
        if self._grid.foreground and len(rows) and not self._has_targets:
            raise ConfigError("data.patches.foreground needs masks or boxes, and the samples have none. Leave it out.")
        for row in np.intersect1d(rows, self._large_masks).astype(int).tolist():
            mask = self._foreground.mask_of(self._whole.read(row))
            with with_sample_key(self._whole.index.keys[row]):
                self._foreground.totals(row, mask)

    def divided(self, splits: Splits) -> Splits:
        """The images' splits, as splits of their windows: no image has windows in two."""
        images = self.index.columns["_image"]
        windows = {name: np.flatnonzero(np.isin(images, rows)) for name, rows in splits.rows.items()}
        if self._grid.trains_on_one and "train" in windows:
            windows["train"] = windows["train"][np.diff(images[windows["train"]], prepend=-1) > 0]
        return Splits(windows, splits.from_source)

    def of_copies(self, copies: Samples) -> Self:
        """The same windows, cut from the images' offline copies."""
        patches, foreground = copy.copy(self), Foreground(copies, self._grid, self._schema)
        vars(patches).update(_whole=copies, copies=copies.copies, _foreground=foreground)
        vars(patches).update(lazy=copies.lazy and copies.maps_pixels(self._schema.axes))
        return patches

    def for_scoring(self) -> Self:
        """The same windows, with masks that count each pixel of an image once: its repeats get `ignore_index`."""
        patches = copy.copy(self)
        vars(patches).update(_repeats_as=self._schema.ignore_index)
        return patches

    def _images(self, rows: Array | int) -> Array:
        copies, rows = divmod(rows, len(self.index))
        return np.asarray(self.index.columns["_image"][rows] + copies * len(self._whole.index))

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
    def lazy(self) -> bool:  # type: ignore[override]
        # A window of a scene has to be read, but is small enough to hold.
        return self._has_scenes or (self._whole.lazy and self._whole.maps_pixels(self._schema.axes))

    def read(self, row: int, seed: int | None = None) -> Sample:
        """With a seed, the window is drawn anew."""
        image, row = int(self._images(row)), row % len(self.index)
        sample = self._whole.read(image)
        if self._grid.is_too_small(shape := sample["image"].shape):
            raise ConfigError(
                f"data.pipeline.offline leaves the image of {self.index.keys[row]} {shape[0]}x{shape[1]}, smaller than "
                "data.patches. Lower the size, or keep the image larger."
            )
        try:
            if seed is None:
                return self._cut(sample, tuple(self.index.columns["_window"][row].tolist()))
            return self._cut(sample, self._drawn_corner(sample, image, seed))
        except Misfit as misfit:
            raise ConfigError(f"data.patches cannot cut {self.index.keys[row]}: {misfit}.") from None
        except (UnreadableError, MemoryError):
            with with_sample_key(self._whole.index.keys[image % len(self._whole.index)]):
                raise

    def _cut(self, whole: Sample, corner: Size) -> Sample:
        sample = self._grid.cut(whole, corner, self._schema)
        if self._repeats_as is not None:
            for name in (name for name in sample if self._schema.named.get(name) is MASK):
                mask = sample[name] = sample[name].astype(mask_dtype(sample[name].dtype, [self._repeats_as]))
                for axis, repeats in enumerate(self._grid.repeats(corner, whole["image"].shape)):
                    mask.swapaxes(0, axis)[repeats] = self._repeats_as
        if self._has_scenes or not self.lazy:
            # A view would keep a whole decoded image alive.
            sample |= {name: np.array(sample[name]) for name in self._pixels if name in sample}
        return {**sample, "window": np.array(corner)}

    def _drawn_corner(self, sample: Sample, image: int, seed: int) -> Size:
        last = self._grid.last_corner(sample["image"].shape)
        if centre := self._grid.foreground and self._foreground.centre(image, sample, seed):
            axes = zip(centre, self._grid.size, last, strict=True)
            return tuple(min(max(0, at - size // 2), most) for at, size, most in axes)
        numbers = seed >> 32, seed & 0xFFFFFFFF, seed * _SCRAMBLE % 2**64 >> 32
        return tuple(number % (most + 1) for number, most in zip(numbers, last, strict=False))
