"""Joins what was predicted for the patches of one image. The patches come in the order of their grid."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from lightning_lazydata.fields.sample import Array

# Boxes of one class from two patches are one object if they overlap by more.
_SAME_OBJECT_IOU = 0.5


class _Patch(NamedTuple):
    top: int
    left: int
    values: Array
    #: The weights of its rows and of its columns.
    down: Array
    across: Array

    def cut(self, top: int, bottom: int, left: int, right: int) -> "_Patch":
        rows, columns = slice(top - self.top, bottom - self.top), slice(left - self.left, right - self.left)
        return _Patch(top, left, self.values[..., rows, columns], self.down[rows], self.across[columns])


class MaskStitcher:
    """Blends patches of class ids (height x width) or scores (classes x height x width) into a mask.

    Only the parts that a later patch overlaps are held. The mask itself is mapped from a temporary file in `folder`.
    It has the dtype of `fill`, the NumPy integer for pixels that no patch covers. If that `is_ignored`, it is also
    what targets have where they repeat a neighbour, so it never outvotes a class.
    """

    def __init__(
        self, corners: Array, size: tuple[int, ...], fill: Any, folder: Path, is_ignored: bool = False
    ) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            self.mask = np.asarray(np.memmap(file, fill.dtype, "w+", shape=size))
        # For each top and each left, that of the next patch.
        self._next = [
            dict(zip(starts, [*starts[1:], side], strict=True))
            for starts, side in zip((np.unique(axis).tolist() for axis in corners.T), size, strict=True)
        ]
        self.fill, self._is_ignored = fill, is_ignored
        self._held: list[_Patch] = []

    def add(self, top: int, left: int, values: Array, seen: tuple[slice, slice]) -> None:
        """Takes the next patch, of which the model has `seen` a part, and finishes the cell at its corner.

        That cell ends where the next patches start, so none of those reaches it.
        """
        height, width = values.shape[-2:]
        self._held.append(_Patch(top, left, values, _weights(height, seen[0]), _weights(width, seen[1])))
        next_top, next_left = self._next[0][top], self._next[1][left]
        parts, held = [], []
        for patch in self._held:
            if patch.left <= left < patch.left + width:
                parts.append(patch.cut(top, next_top, left, next_left))
                if patch.left + width <= next_left:
                    # This row of cells is past it, so only what lies below is still needed.
                    below = patch.cut(next_top, top + height, patch.left, next_left)
                    held += [below._replace(values=below.values.copy())] if len(below.down) else []
                    continue
            held.append(patch)
        self._held = held
        if values.ndim == 2 and values.itemsize > self.mask.itemsize:
            self.mask = self.mask.astype(values.dtype)
        cell = self.mask[top:next_top, left:next_left]
        # A stride above the size leaves gaps.
        cell[...] = self.fill
        cell[:height, :width] = _blended(parts, self.fill, self._is_ignored)


def _weights(length: int, seen: slice) -> Array:
    """A patch's weights along one axis. They fall towards its edges, where the model has the least context."""
    places = np.arange(length, dtype=np.float32)
    return np.asarray(np.minimum(places - seen.start + 1, seen.stop - places).clip(0))


def _blended(parts: list[_Patch], fill: int, is_ignored: bool) -> Array:
    """The class with the highest weighted score, or vote, at each pixel of a cell.

    All parts start at the cell's corner, and the last one covers all of it.
    """
    last = parts[-1].values
    votes = last.ndim == 2
    ids = np.unique(np.concatenate([np.unique(part.values) for part in parts])) if votes else np.arange(len(last))
    total, seen = np.zeros((len(ids), *last.shape[-2:]), np.float32), np.zeros(last.shape[-2:], bool)
    for _, _, values, down, across in parts:
        weights = np.outer(down, across) * (values != fill if votes and is_ignored else 1)
        total[:, : len(down), : len(across)] += (values == ids[:, None, None] if votes else values) * weights
        seen[: len(down), : len(across)] |= weights > 0
    return np.where(seen, ids[total.argmax(axis=0)], fill)


class BoxStitcher:
    """Collects the COCO results of an image's patches. Of two that show one object, the lower score is dropped.

    A patch's boxes are paired one to one with earlier ones, so two that a patch keeps apart are never merged.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._kept: list[dict[str, Any]] = []
        #: The places in `_kept` of the results of the patches whose corners are in each cell, of a patch's size.
        self._cells: defaultdict[tuple[int, int], set[int]] = defaultdict(set)

    def add(self, top: int, left: int, new: list[dict[str, Any]]) -> None:
        row, column = top // self._size[0], left // self._size[1]
        cells = (self._cells.get((row + down, column + across), ()) for down in (-1, 0) for across in (-1, 0, 1))
        near = sorted(set[int]().union(*cells))
        paired = _paired(new, [self._kept[place] for place in near])
        for at, result in enumerate(new):
            place = near[paired[at]] if at in paired else len(self._kept)
            if at not in paired:
                self._kept.append(result)
            elif result["score"] > self._kept[place]["score"]:
                self._kept[place] = result
            self._cells[row, column].add(place)

    def results(self) -> list[dict[str, Any]]:
        return self._kept


def _paired(new: list[dict[str, Any]], old: list[dict[str, Any]]) -> dict[int, int]:
    """For each new result that shows an old one's object, that one's position. The closest pairs are taken first."""
    pairs: dict[int, int] = {}
    if new and old:
        overlaps, taken = box_iou(_boxes(new), _boxes(old)).numpy(), set()
        for one, other in sorted(np.argwhere(overlaps > _SAME_OBJECT_IOU).tolist(), key=lambda at: -overlaps[*at]):
            if one not in pairs and other not in taken and new[one]["category_name"] == old[other]["category_name"]:
                pairs[one] = other
                taken.add(other)
    return pairs


def _boxes(results: list[dict[str, Any]]) -> torch.Tensor:
    boxes = torch.tensor([result["bbox"] for result in results], dtype=torch.float64)
    return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)
