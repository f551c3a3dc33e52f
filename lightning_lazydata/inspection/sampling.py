"""Small parts of the data, which stand in for the whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.cache.samples import Samples
from lightning_lazydata.index import Index, mix
from lightning_lazydata.sample import Array, Sample
from lightning_lazydata.sources.base import Source


def at_random(index: Index, rows: Array, count: int) -> Array:
    """Up to `count` of the rows, the same each time, in an order of which any start is a fair sample too."""
    turns = mix(index.hashes[rows], 1)
    first = np.argpartition(turns, count)[:count] if count < len(rows) else np.arange(len(rows))
    return np.asarray(rows[first[np.argsort(turns[first])]])


class Part(Source):
    """Some rows of a source that is already listed, in no split or group."""

    def __init__(self, whole: Source, index: Index, rows: Sequence[int]) -> None:
        taken = index.take(np.sort(rows))
        columns = {name: column for name, column in taken.columns.items() if name != "_group"}
        self._whole, self._index = whole, Index.of_columns(columns, {**taken.meta, "splits": []})

    def scan(self) -> Index:
        return self._index

    def read(self, row: Mapping[str, Any]) -> Sample:
        return self._whole.read(row)

    def identity(self) -> Any:
        return self._whole.identity()

    def place(self) -> str:
        return self._whole.place()


class Held(Samples):
    """Samples that are already made, by their rows."""

    def __init__(self, index: Index, samples: Mapping[int, Sample]) -> None:
        super().__init__(index)
        self._samples = samples

    @property
    def maps_images(self) -> bool:
        return True

    def read(self, row: int, seed: int | None = None) -> Sample:
        return dict(self._samples[row])
