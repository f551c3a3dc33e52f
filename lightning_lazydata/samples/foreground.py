"""Draws the labelled pixel on which a training window is centred.

Each mask is read once, to count its labelled pixels in cells. A draw then picks a cell by those counts, and reads only
that cell.
"""

from typing import Any

import numpy as np

from lightning_lazydata.fields import scene
from lightning_lazydata.fields.frames import is_stack
from lightning_lazydata.fields.kinds import MASK, PLANES, Schema
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.samples.grids import Grid
from lightning_lazydata.samples.stored import Samples

_FORMAT, _SALT, _MOST_KEPT = 1, 0xF06E, 1 << 14


class Foreground:
    """Finds labelled pixels in the masks or boxes of these samples."""

    def __init__(self, samples: Samples, grid: Grid, schema: Schema) -> None:
        self._samples, self._grid, self._ignore_index, index = samples, grid, schema.ignore_index, samples.index
        # Beside labels or boxes, the classes are not those of the masks.
        self._classes = 0 if {"label", "_box_labels"} & index.columns.keys() else len(index.classes)
        self._masks = ["mask", *(name for name in schema.followers if schema.named[name] in (MASK, PLANES))]
        self._totals: dict[int, Array] = {}

    def mask_of(self, sample: Sample) -> Any:
        """The sample's `mask`, or else its first field of that kind, or None. A volume's slices are joined as rows."""
        mask = next((sample[name] for name in self._masks if name in sample), None)
        return mask.reshape(-1, *mask.shape[2:]) if mask is not None and is_stack(sample) else mask

    def centre(self, row: int, sample: Sample, seed: int) -> tuple[int, ...] | None:
        """The place of a labelled pixel. None if this seed's window may lie anywhere, or nothing is labelled."""
        chance, which, down, across = (mix(np.arange(4), seed, _SALT) >> np.uint64(11)) / 2**53
        if chance >= self._grid.foreground:
            return None
        if (mask := self.mask_of(sample)) is None:
            if not len(boxes := sample.get("boxes", ())):
                return None
            left, top, right, bottom = boxes[int(which * len(boxes))].tolist()
            return int(top + down * (bottom - top)), int(left + across * (right - left))
        if not (totals := self.totals(row, mask))[-1]:
            return None
        cell = int(totals.searchsorted(int(which * totals[-1]), "right"))
        top, left = (scene.CELL * number for number in divmod(cell, -(-mask.shape[1] // scene.CELL)))
        labelled = self._labelled(mask[top : top + scene.CELL, left : left + scene.CELL])
        # There are none if the file has been edited since it was counted.
        if not len(pixels := np.flatnonzero(labelled)):
            return None
        y, x = divmod(int(pixels[int(down * len(pixels))]), labelled.shape[1])
        y, x = top + y, left + x
        return (*divmod(y, sample["image"].shape[1]), x) if is_stack(sample) else (y, x)

    def totals(self, row: int, mask: Array | scene.Scene) -> Array:
        """The running total of labelled pixels over the mask's cells, row by row."""
        if (totals := self._totals.get(row)) is None:
            if len(self._totals) >= _MOST_KEPT:
                self._totals.clear()
            totals = self._totals[row] = self._stored(row, mask)
        return totals

    def _stored(self, row: int, mask: Any) -> Array:
        """The totals of a large mask are kept from run to run, so that a start need not read every one."""
        is_scene = isinstance(mask, scene.Scene)
        name, stamp = (mask.name, mask.stamp()) if is_scene else (self._samples.record_name(row), 1)
        if not (name and stamp and (derived := self._grid.derived) and scene.is_large(mask.shape, mask.dtype)):
            return self._counted(mask)
        version = [_FORMAT, scene.CELL, stamp]
        subject = f"the labelled pixels of {name} {self._classes} {self._ignore_index}"
        with derived.lock(subject):
            if (listing := derived.load_listing(subject, version)) is None:
                derived.save_listing(subject, version, listing := {"totals": self._counted(mask)})
        return listing["totals"]

    def _counted(self, mask: Array | scene.Scene) -> Array:
        side = scene.CELL
        counts = np.zeros([-(-length // side) for length in mask.shape[:2]], np.int64)
        for rows, columns, block in scene.blocks_of(mask):
            labelled, own = self._labelled(block), counts[rows.start // side :, columns.start // side :]
            for y, x in np.ndindex(*(-(-length // side) for length in labelled.shape)):
                own[y, x] = np.count_nonzero(labelled[y * side : (y + 1) * side, x * side : (x + 1) * side])
        return np.cumsum(counts)

    def _labelled(self, ids: Array) -> Array:
        labelled: Any = ids > 0
        if self._ignore_index is not None:
            labelled &= ids != self._ignore_index
        if ids.ndim == 3:
            # A plane for each class.
            return np.asarray(labelled.any(axis=2))
        return np.asarray(labelled & (ids < self._classes) if self._classes > 1 else labelled)
