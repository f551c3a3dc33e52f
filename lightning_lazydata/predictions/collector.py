"""Writes predictions in the loader's order, and has those of an image's patches stitched first."""

from typing import Any

import numpy as np

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.predictions.files import PredictionFiles
from lightning_lazydata.predictions.results import Prediction, PredictionConverter
from lightning_lazydata.predictions.stitching import BoxStitcher, MaskStitcher, PlaneStitcher

_ALL_PATCHES = "To be stitched, an image needs all of its patches, in the order of dm.keys."


class PredictionCollector:
    """Writes the predictions of all ranks, in the loader's order. A patch waits for the rest of its image."""

    def __init__(self, converter: PredictionConverter, files: PredictionFiles) -> None:
        self._converter, self._index, self.files = converter, converter.index, files
        self._stitcher: MaskStitcher | PlaneStitcher | BoxStitcher | None = None
        #: The rows of the patches that the current image still lacks.
        self._due = range(0)
        #: How many samples have been added.
        self.count = 0

    def add(self, prediction: Prediction) -> None:
        row, cells, masks, patch, results = prediction
        self.count += 1
        if cells is not None:
            headings, values = zip(("key", self._index.keys[row]), *cells, strict=True)
            self.files.add_row(headings, values)
        elif masks is not None:
            for key, mask in masks.items():
                self.files.add_mask(key, mask)
        elif self._converter.grid:
            self._add_patch(row, patch or (results,), self._converter.grid.size)
        else:
            self.files.add_results(results or ())

    def _add_patch(self, row: int, patch: tuple[Any, ...], size: tuple[int, ...]) -> None:
        images, corners = self._index.columns["_image"], self._index.columns["_window"]
        inverse, image = self._converter.inverse, int(images[row])
        if self._stitcher is None:
            self._due = range(*np.searchsorted(images, [image, image + 1]).tolist())
            self._stitcher = self._new_stitcher(patch[0], image, size)
        if row != self._due[0]:
            raise ConfigError(
                f"PredictionWriter got {self._index.keys[row]} in place of {self._index.keys[self._due[0]]}. "
                f"{_ALL_PATCHES}"
            )
        self._stitcher.add(tuple(corners[row].tolist()), *patch)
        self._due = self._due[1:]
        if self._due:
            return
        stitcher, self._stitcher = self._stitcher, None
        if isinstance(stitcher, BoxStitcher):
            self.files.add_results(stitcher.results())
        elif isinstance(stitcher, PlaneStitcher):
            planes = [inverse.of_image(image).pixels(one.mask, 0) for one in stitcher.planes]
            self.files.add_mask(inverse.whole.keys[image], self._converter.encoded_planes(planes))
        else:
            ids = inverse.of_image(image).pixels(stitcher.mask, stitcher.fill)
            self.files.add_mask(inverse.whole.keys[image], self._converter.encoded(ids, image))

    def _new_stitcher(
        self, first: Any, image: int, size: tuple[int, ...]
    ) -> MaskStitcher | PlaneStitcher | BoxStitcher:
        """The stitcher for an image, given what was predicted for its first patch."""
        if not isinstance(first, np.ndarray):
            return BoxStitcher(size)
        inverse = self._converter.inverse
        corners, whole = self._index.columns["_window"][self._due], inverse.of_image(image).size
        if self._converter.has_planes:
            return PlaneStitcher(corners, whole, len(first), self.files.folder)
        fill = self._converter.storable(np.array([inverse.fill, len(first) - 1 if first.ndim > len(size) else 0]))[0]
        return MaskStitcher(corners, whole, fill, self.files.folder, inverse.pipeline.schema.ignore_index is not None)

    def check_whole(self) -> None:
        """Raises if the last image lacks patches."""
        if self._due:
            raise ConfigError(f"PredictionWriter did not get {self._index.keys[self._due[0]]}. {_ALL_PATCHES}")
