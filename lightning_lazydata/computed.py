"""Columns that are worked out from the row when they are asked for, and so take no memory however long they are."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.sample import Array

BLOCK = 1 << 16
#: What needs memory for every sample is refused on a computed index with more rows than this.
MOST_IN_MEMORY = 5_000_000


def blocks(count: int) -> Iterator[slice]:
    return (slice(first, min(first + BLOCK, count)) for first in range(0, count, BLOCK))


class Computed:
    """Indexed as an array is, by a row, a slice or an array of rows. Text has the dtype `object`.

    `function` gets an array of rows, and must be picklable.
    """

    def __init__(self, length: int, function: Callable[[Array], Array]) -> None:
        self._length, self._function = length, function
        model = function(np.arange(0))
        self.dtype, self.ndim, self.shape = model.dtype, model.ndim, (length, *model.shape[1:])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self._function(np.array([range(self._length)[rows]]))[0]
        if isinstance(rows, slice):
            return self._function(np.arange(*rows.indices(self._length)))
        rows = np.asarray(rows)
        if rows.dtype.kind == "b":
            rows = np.flatnonzero(rows)
        return self._function(rows.astype(np.int64, copy=False))

    def __iter__(self) -> Iterator[Any]:
        return (value for block in blocks(self._length) for value in self[block])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        whole = np.empty(self.shape, dtype or self.dtype)
        for block in blocks(self._length):
            whole[block] = self[block]
        return whole


def part_of(firsts: Array, rows: Array) -> Array:
    """The part that each row is in, given each part's first row."""
    return np.zeros(len(rows), np.int64) if len(firsts) == 1 else np.searchsorted(firsts, rows, "right") - 1


def by_part(length: int, firsts: Array, values: Array) -> Computed:
    """A column with one value for all the rows of each part."""
    return Computed(length, functools.partial(_by_part, firsts, values))


def _by_part(firsts: Array, values: Array, rows: Array) -> Array:
    return np.asarray(values[part_of(firsts, rows)])


def mapped_through(column: Any, function: Callable[[Array], Array]) -> Computed:
    return Computed(len(column), functools.partial(_through, column, function))


def _through(column: Any, function: Callable[[Array], Array], rows: Array) -> Array:
    return function(column[rows])


def chained(columns: Sequence[Any]) -> Computed:
    """The columns end to end."""
    ends = np.cumsum([len(column) for column in columns])
    model = np.concatenate([column[:0] for column in columns])
    return Computed(int(ends[-1]), functools.partial(_chained, list(columns), np.r_[0, ends[:-1]], model))


def _chained(columns: Sequence[Any], firsts: Array, model: Array, rows: Array) -> Array:
    parts, values = part_of(firsts, rows), np.empty((len(rows), *model.shape[1:]), model.dtype)
    for part in np.flatnonzero(np.bincount(parts)).tolist():
        inside = parts == part
        values[inside] = columns[part][rows[inside] - firsts[part]]
    return values


def leaving_out(column: Any, places: Array) -> Computed:
    """The column less these places in it, which are sorted."""
    return Computed(len(column) - len(places), functools.partial(_past, column, places - np.arange(len(places))))


def _past(column: Any, gaps: Array, rows: Array) -> Array:
    return np.asarray(column[rows + np.searchsorted(gaps, rows, "right")])


def places_of(values: Array, column: Any) -> Array:
    """The places at which a column of any length holds one of a few values."""
    found = (block.start + np.flatnonzero(np.isin(column[block], values)) for block in blocks(len(column)))
    return np.concatenate([np.arange(0), *found])
