"""Joins what was predicted for the patches of one image. The patches come in the order of their grid."""

import functools
import itertools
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


class _Part(NamedTuple):
    """The part of a patch that lies in one cell of the grid."""

    values: Array
    #: Its weights along each axis.
    weights: list[Array]


class MaskStitcher:
    """Blends patches of class ids (height x width) or scores (classes x height x width) into a mask, or a volume's.

    Only the parts that a later patch overlaps are held. The mask itself is mapped from a temporary file in `folder`.
    It has the dtype of `fill`, the NumPy integer for pixels that no patch covers. If that `is_ignored`, it is also
    what targets have where they repeat a neighbour, so it never outvotes a class.
    """

    def __init__(
        self, corners: Array, size: tuple[int, ...], fill: Any, folder: Path, is_ignored: bool = False
    ) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            self.mask = np.asarray(np.memmap(file, fill.dtype, "w+", shape=size))
        # A cell reaches from a patch's corner to where the next patches start. These are its ends along each axis.
        self._ends = [
            dict(zip(starts, [*starts[1:], side], strict=True))
            for starts, side in zip((np.unique(axis).tolist() for axis in corners.T), size, strict=True)
        ]
        self.fill, self._is_ignored = fill, is_ignored
        self._held: defaultdict[tuple[int, ...], list[_Part]] = defaultdict(list)

    def add(self, corner: tuple[int, ...], values: Array, seen: tuple[slice, ...]) -> None:
        """Takes the next patch, of which the model has `seen` a part, and finishes the cell at its corner.

        No later patch reaches that cell.
        """
        extent = values.shape[-len(corner) :]
        weights = list(map(_weights, extent, seen))
        reached = [
            {start: slice(start - first, end - first) for start, end in ends.items() if first <= start < first + length}
            for ends, first, length in zip(self._ends, corner, extent, strict=True)
        ]
        for start in itertools.product(*reached):
            part: list[Any] = [slices[at] for slices, at in zip(reached, start, strict=True)]
            own = [along[where] for along, where in zip(weights, part, strict=True)]
            self._held[start].append(_Part(values[..., *part].copy(), own))
        if values.ndim == len(corner) and values.itemsize > self.mask.itemsize:
            self.mask = self.mask.astype(values.dtype)
        cell = self.mask[tuple(slice(at, ends[at]) for ends, at in zip(self._ends, corner, strict=True))]
        # A stride above the size leaves gaps.
        cell[...] = self.fill
        cell[tuple(map(slice, extent))] = _blended(self._held.pop(corner), self.fill, self._is_ignored)


class PlaneStitcher:
    """Blends patches with a probability for each class (classes x height x width) into a mask of 0 and 1 for each."""

    def __init__(self, corners: Array, size: tuple[int, ...], classes: int, folder: Path) -> None:
        self.planes = [MaskStitcher(corners, size, np.uint8(0), folder) for _ in range(classes)]

    def add(self, corner: tuple[int, ...], values: Array, seen: tuple[slice, ...]) -> None:
        for stitcher, plane in zip(self.planes, values, strict=True):
            stitcher.add(corner, np.stack([1 - plane, plane]), seen)


def _weights(length: int, seen: slice) -> Array:
    """A patch's weights along one axis. They fall towards its edges, where the model has the least context."""
    places = np.arange(length, dtype=np.float32)
    return np.asarray(np.minimum(places - seen.start + 1, seen.stop - places).clip(0))


def _blended(parts: list[_Part], fill: int, is_ignored: bool) -> Array:
    """The class with the highest weighted score, or vote, at each pixel of a cell.

    All parts start at the cell's corner, and the last one covers all of it.
    """
    last, axes = parts[-1].values, len(parts[-1].weights)
    votes, size = last.ndim == axes, last.shape[-axes:]
    ids = np.unique(np.concatenate([np.unique(part.values) for part in parts])) if votes else np.arange(len(last))
    total, seen = np.zeros((len(ids), *size), np.float32), np.zeros(size, bool)
    for values, along in parts:
        weights = functools.reduce(np.multiply.outer, along) * (values != fill if votes and is_ignored else 1)
        where = tuple(map(slice, weights.shape))
        total[:, *where] += (np.equal.outer(ids, values) if votes else values) * weights
        seen[where] |= weights > 0
    return np.where(seen, ids[total.argmax(axis=0)], fill)


class BoxStitcher:
    """Collects the COCO results of an image's patches. Of two that show one object, the lower score is dropped.

    A patch's boxes are paired one to one with earlier ones, so two that a patch keeps apart are never merged.
    """

    def __init__(self, size: tuple[int, ...]) -> None:
        self._size = size
        self._kept: list[dict[str, Any]] = []
        #: The places in `_kept` of the results of the patches whose corners are in each cell, of a patch's size.
        self._cells: defaultdict[tuple[int, int], set[int]] = defaultdict(set)

    def add(self, corner: tuple[int, ...], new: list[dict[str, Any]]) -> None:
        row, column = corner[0] // self._size[0], corner[1] // self._size[1]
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
