"""Warps: the one form to which a batch's crops, resize, pads and flips reduce, and which the kernels carry out.

Along each axis, a window of the source is resized, a part of that is kept and perhaps reversed, and the part is put
into an output whose rest is padding:

    source    |--- start ---[====== length ======]------|
    scaled                  |- first -[= kept ==]---|
    output                |- before -[= kept ==]-----|        size

A resize can therefore come only before any pad, flip or other resize. Crops, pads and flips can come in any order.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_lazydata.fields.sample import Array


class Warps(NamedTuple):
    """The warp of each sample of a batch. Each field has a row of (y, x) for each sample."""

    start: Array
    length: Array
    scaled: Array
    first: Array
    kept: Array
    flipped: Array
    before: Array
    size: Array

    @classmethod
    def whole(cls, size: Array) -> "Warps":
        """The warps that leave images of these heights and widths as they are."""
        zero = np.zeros_like(size)
        return cls(zero, size, size, zero, size, zero, zero, size)

    def crop(self, corner: Array, size: Array) -> "Warps":
        end, kept_end = corner + size, self.before + self.kept
        low, high = (np.minimum(np.maximum(edge, corner), end) for edge in (self.before, kept_end))
        skipped = np.where(self.flipped, kept_end - high, low - self.before)
        # Where only padding is left, nothing is kept.
        first = (self.first + skipped) * (high > low)
        return self._replace(first=first, kept=high - low, before=low - corner, size=size)

    def resize(self, size: Array) -> "Warps":
        zero = np.zeros_like(size)
        return Warps(self.start + self.first, self.kept, size, zero, size, zero, zero, size)

    def pad(self, before: Array, after: Array) -> "Warps":
        return self._replace(before=self.before + before, size=before + self.size + after)

    def flip(self, axes: Array) -> "Warps":
        """`axes` is 1 for each axis that is reversed."""
        before = np.where(axes, self.size - self.before - self.kept, self.before)
        return self._replace(flipped=self.flipped ^ axes, before=before)

    def times(self, scales: Array) -> "Warps":
        """The same warps for arrays that are so many times as large as the images."""
        return Warps(*(numbers * scales[:, None] for numbers in self))._replace(flipped=self.flipped)

    def tightened(self) -> "Warps":
        """The same warps, whose windows hold only the kept pixels where nothing is resized."""
        tight = (self.scaled == self.length).all(axis=1, keepdims=True) & (self.kept > 0)
        length, moved = np.where(tight, self.kept, self.length), self.first * tight
        scaled = np.where(tight, self.kept, self.scaled)
        return self._replace(start=self.start + moved, length=length, scaled=scaled, first=self.first - moved)

    def table(self) -> Array:
        """The warps as the kernels take them: samples x axes x fields."""
        return np.ascontiguousarray(np.array(self, np.int64).transpose(1, 2, 0))


def resize_table(source: Sequence[int], size: Sequence[int], part: Sequence[Sequence[int]] | None = None) -> Array:
    """The table of one warp that resizes, and keeps all of the result or the `part` with this corner and size."""
    axes = zip(source, size[:2], *(part or ((0, 0), size)), strict=False)
    return np.array([[(0, old, new, first, kept, 0, 0, kept) for old, new, first, kept in axes]], np.int64)


@functools.lru_cache(64)
def whole_table(size: tuple[int, ...], is_flipped: bool) -> Array:
    """The table of one warp that keeps the whole image, and perhaps swaps left and right."""
    return Warps.whole(np.array([size])).flip(np.array([[0, is_flipped]])).table()
