"""Small parts of the data, which stand in for the whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.core.index import Index
from lightning_lazydata.core.sample import Array, Sample
from lightning_lazydata.sources.base import Source


def at_random(among: int, count: int) -> Array:
    """Up to `count` places, the same each time, in an order of which any start is a fair sample too."""
    return np.random.default_rng(0).choice(among, min(count, among), replace=False)


def index_of(index: Index, rows: Sequence[int]) -> Index:
    """Some readable rows, in no split or group."""
    taken = index.take(np.array(rows))
    columns = {name: column for name, column in taken.columns.items() if name != "_group"}
    return Index.of_columns(columns, taken.meta).with_meta(splits=[], unreadable={})


class Part(Source):
    """Some rows of a source that is already listed."""

    def __init__(self, whole: Source, index: Index, rows: Sequence[int]) -> None:
        self._whole, self._index = whole, index_of(index, sorted(rows))
        self.in_place, self._rows = whole.in_place, np.sort(rows)
        # Its `read_many` expects the columns as it listed them. Any other index would only weigh on spawned workers.
        self._listed = index if whole.in_place else self._index

    def scan(self) -> Index:
        return self._index

    def read(self, row: Mapping[str, Any]) -> Sample:
        return self._whole.read(row)

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        return self._whole.read_many(self._listed, self._rows[rows])

    def identity(self) -> Any:
        return self._whole.identity()

    def place(self) -> str:
        return self._whole.place()
