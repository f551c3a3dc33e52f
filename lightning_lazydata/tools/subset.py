"""Small subsets of the data, on which the tools measure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.groups import DRAW_GROUP
from lightning_lazydata.index.index import Index
from lightning_lazydata.samples.patches import Patches
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sources.base import Source
from lightning_lazydata.state.settings import Settings


def at_random(among: int, count: int) -> Array:
    """Up to `count` random indices below `among`, the same each time. Any prefix is a uniform sample too."""
    return np.random.default_rng(0).choice(among, min(count, among), replace=False)


def index_of(index: Index, rows: Sequence[int]) -> Index:
    """An index of just these rows, which must be readable. It has no splits or groups."""
    taken = index.take(np.array(rows))
    columns = {name: column for name, column in taken.columns.items() if name not in ("_group", DRAW_GROUP)}
    return Index.of_columns(columns, taken.meta).with_meta(splits=[], unreadable={})


def as_served(settings: Settings, whole: Samples, rows: Array, with_copies: bool) -> tuple[Samples, Samples]:
    """What `train` and `eval` get of these whole samples: any patches, and for `train`, offline copies of `rows`."""
    copies = offline.unbuilt(whole, rows) if with_copies and (offline := settings.offline) else whole
    if not settings.grid:
        return copies, whole
    patches = Patches(whole, settings.grid, settings.pipeline.schema)
    return patches.of_copies(copies), patches


class Part(Source):
    """A source made of some rows of another, which is already scanned."""

    def __init__(self, whole: Source, index: Index, rows: Sequence[int]) -> None:
        self._whole, self._index = whole, index_of(index, sorted(rows))
        self.in_place, self._rows = whole.in_place, np.sort(rows)
        self.reads_scenes = whole.reads_scenes
        # An in-place source's `read_many` needs its full index. Others drop it, or spawned workers would copy it.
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
