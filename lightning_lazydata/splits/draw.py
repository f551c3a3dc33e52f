"""Draws a share of the samples by their hashes, so that listing order plays no part and new data moves few."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from lightning_lazydata.index import mix
from lightning_lazydata.sample import Array
from lightning_lazydata.splits.partition import Partition

TURN_BITS = 53


def turns_of(hashes: Array, line: int) -> Array:
    """Each unit's place in a line, which depends on nothing but the unit. A negative line is the same one reversed."""
    turns = (mix(hashes, abs(line)) >> np.uint64(64 - TURN_BITS)).view(np.int64)
    return turns if line > 0 else 2**TURN_BITS - 1 - turns


class Units:
    """What is placed as a whole: a sample, or a group of them. Choices are masks over the units."""

    def __init__(self, partition: Partition, seed: int, groups: Array | None) -> None:
        empty = np.arange(0), np.zeros(0, np.uint64), np.arange(0)
        self.rows, hashes, strata = map(np.concatenate, zip(empty, *partition.pool_blocks(), strict=True))
        hashes = hashes if groups is None else groups[self.rows]
        unique, self.of_sample, self.sizes = np.unique(hashes, return_inverse=True, return_counts=True)
        self.hashes = mix(unique, seed)
        # A group falls in the stratum that most of its samples are in.
        width = int(strata.max(initial=0)) + 1
        pairs, counts = np.unique(self.of_sample * width + strata, return_counts=True)
        by_count = pairs[np.lexsort((counts, pairs // width))]
        self.strata = by_count[np.diff(by_count // width, append=len(unique)) > 0] % width
        self.everything = np.ones(len(unique), bool)

    def size(self, choice: Array) -> int:
        """In samples, where `count` is in units."""
        return int(self.sizes[choice].sum())

    def count(self, choice: Array) -> int:
        return int(choice.sum())

    def without(self, free: Array, chosen: Array) -> Array:
        return np.asarray(free & ~chosen)

    def where(self, free: Array, line: int, test: Callable[[Array], Array]) -> Array:
        """The free units whose places in the line, from 0 to 1, pass the test."""
        return np.asarray(free & test(turns_of(self.hashes, line) / 2**TURN_BITS))

    def exact(
        self, target: int, free: Array, line: int, among: Array | None = None, spare: bool = True, leave: int = 0
    ) -> Array:
        """`target` samples of the free units, each stratum within one of its share of `among`.

        With `spare`, a stratum's last unit goes only when nothing else is left, so that training sees every class.
        `leave` units stay free, whatever the target.
        """
        rows, before, last = self._queue(free, line)
        among = free if among is None else among
        totals = np.bincount(self.strata[among], self.sizes[among], int(self.strata.max()) + 1)
        past_quota = before + self.sizes[rows] / 2 - (target * totals / totals.sum())[self.strata[rows]]
        rows = rows[np.lexsort((self.hashes[rows], past_quota.round(9), last & spare))]
        return self._first(target, rows[: len(rows) - leave])

    def nested(self, target: int, free: Array, line: int) -> Array:
        """As `exact`, but a larger target keeps all that a smaller one chose, and each stratum soon has a sample."""
        rows, before, _ = self._queue(free, line)
        totals = np.bincount(self.strata[rows], self.sizes[rows])[self.strata[rows]]
        progress = (before + self.sizes[rows] / 2) / totals
        return self._first(target, rows[np.lexsort((self.hashes[rows], progress, before > 0))])

    def row_blocks(self, chosen: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        return ((name, self.rows[mask[self.of_sample]]) for name, mask in chosen.items())

    def _queue(self, free: Array, line: int) -> tuple[Array, Array, Array]:
        """The free units by stratum and turn; the samples ahead of each in its stratum; and which come last."""
        rows = np.flatnonzero(free)
        rows = rows[np.lexsort((turns_of(self.hashes[rows], line), self.strata[rows]))]
        strata, before = self.strata[rows], np.cumsum(self.sizes[rows]) - self.sizes[rows]
        return rows, before - before[np.searchsorted(strata, strata)], np.diff(strata, append=-1) != 0

    def _first(self, target: int, rows: Array) -> Array:
        """The leading units, at least one, whose sizes come nearest to the target."""
        sizes = self.sizes[rows]
        chosen = np.zeros(len(self.hashes), bool)
        chosen[rows[: max(1, int((np.cumsum(sizes) - sizes / 2 < target).sum()))]] = True
        return chosen
