"""Lazy columns of an index: their values are computed from row numbers on demand, so they take no memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.fields.sample import Array

#: How many rows of a long column are worked on at once.
BLOCK = 1 << 16
#: On a lazy index with more rows than this, options that need memory for every sample are refused.
MOST_IN_MEMORY = 5_000_000


def blocks(count: int) -> Iterator[slice]:
    """Slices of at most `BLOCK` rows that cover `count` rows."""
    return (slice(first, min(first + BLOCK, count)) for first in range(0, count, BLOCK))


class LazyColumn:
    """A lazy, read-only column. Index it as an array: by a row, a slice or an array of rows.

    `function` gives the values for an array of row numbers, and must be picklable. Text has the dtype `object`.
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
    """For rows that are divided into consecutive parts, the part of each. `firsts` has each part's first row."""
    return np.zeros(len(rows), np.int64) if len(firsts) == 1 else np.searchsorted(firsts, rows, "right") - 1


def by_part(length: int, firsts: Array, values: Array) -> LazyColumn:
    """A lazy column that has `values[i]` in every row of part i."""
    return LazyColumn(length, functools.partial(_by_part, firsts, values))


def _by_part(firsts: Array, values: Array, rows: Array) -> Array:
    return np.asarray(values[part_of(firsts, rows)])


def lazy_map(column: Any, function: Callable[[Array], Array]) -> LazyColumn:
    """A lazy column of `function` applied to the column's values."""
    return LazyColumn(len(column), functools.partial(_through, column, function))


def _through(column: Any, function: Callable[[Array], Array], rows: Array) -> Array:
    return function(column[rows])


def lazy_concatenate(columns: Sequence[Any]) -> LazyColumn:
    """A lazy concatenation of the columns."""
    ends = np.cumsum([len(column) for column in columns])
    model = np.concatenate([column[:0] for column in columns])
    return LazyColumn(int(ends[-1]), functools.partial(_chained, list(columns), np.r_[0, ends[:-1]], model))


def _chained(columns: Sequence[Any], firsts: Array, model: Array, rows: Array) -> Array:
    parts, values = part_of(firsts, rows), np.empty((len(rows), *model.shape[1:]), model.dtype)
    for part in np.flatnonzero(np.bincount(parts)).tolist():
        inside = parts == part
        values[inside] = columns[part][rows[inside] - firsts[part]]
    return values


def without_rows(column: Any, places: Array) -> LazyColumn:
    """A lazy column without the rows at `places`, which must be sorted."""
    return LazyColumn(len(column) - len(places), functools.partial(_past, column, places - np.arange(len(places))))


def _past(column: Any, gaps: Array, rows: Array) -> Array:
    return np.asarray(column[rows + np.searchsorted(gaps, rows, "right")])


def rows_with(values: Array, column: Any) -> Array:
    """The rows whose value is one of `values`. The column is read a block at a time."""
    found = (block.start + np.flatnonzero(np.isin(column[block], values)) for block in blocks(len(column)))
    return np.concatenate([np.arange(0), *found])
