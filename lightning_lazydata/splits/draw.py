"""Draws a share of the samples by their hashes, so that listing order plays no part and new data moves few."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lightning_lazydata.index import mix
from lightning_lazydata.sample import Array


@dataclass(frozen=True)
class Units:
    """What is placed as a whole: a sample, or a group of them. Choices are masks over the units."""

    hashes: Array
    sizes: Array
    strata: Array
    of_sample: Array

    @classmethod
    def of(cls, hashes: Array, strata: Array, seed: int) -> Self:
        """Samples with one hash form a unit, which falls in the stratum that most of them are in."""
        unique, of_sample, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
        width = int(strata.max(initial=0)) + 1
        pairs, counts = np.unique(of_sample * width + strata, return_counts=True)
        by_count = pairs[np.lexsort((counts, pairs // width))]
        commonest = by_count[np.diff(by_count // width, append=len(unique)) > 0] % width
        return cls(mix(unique, seed), sizes, commonest, of_sample)

    def fractions(self, salt: int) -> Array:
        """A number from 0 to 1 for each unit, which depends on nothing but the unit."""
        return np.asarray((mix(self.hashes, salt) >> np.uint64(11)) / 2**53)

    def exact(
        self, target: int, free: Array, turns: Array, among: Array | None = None, spare: bool = True, leave: int = 0
    ) -> Array:
        """`target` samples of the free units, each stratum within one of its share of `among`.

        With `spare`, a stratum's last unit goes only when nothing else is left, so that training sees every class.
        `leave` units stay free, whatever the target.
        """
        rows, before, last = self._queue(free, turns)
        among = free if among is None else among
        totals = np.bincount(self.strata[among], self.sizes[among], int(self.strata.max()) + 1)
        past_quota = before + self.sizes[rows] / 2 - (target * totals / totals.sum())[self.strata[rows]]
        rows = rows[np.lexsort((self.hashes[rows], past_quota.round(9), last & spare))]
        return self._first(target, rows[: len(rows) - leave])

    def nested(self, target: int, free: Array, turns: Array) -> Array:
        """As `exact`, but a larger target keeps all that a smaller one chose, and each stratum soon has a sample."""
        rows, before, _ = self._queue(free, turns)
        totals = np.bincount(self.strata[rows], self.sizes[rows])[self.strata[rows]]
        progress = (before + self.sizes[rows] / 2) / totals
        return self._first(target, rows[np.lexsort((self.hashes[rows], progress, before > 0))])

    def _queue(self, free: Array, turns: Array) -> tuple[Array, Array, Array]:
        """The free units by stratum and turn; the samples ahead of each in its stratum; and which come last."""
        rows = np.flatnonzero(free)
        rows = rows[np.lexsort((turns[rows], self.strata[rows]))]
        strata, before = self.strata[rows], np.cumsum(self.sizes[rows]) - self.sizes[rows]
        return rows, before - before[np.searchsorted(strata, strata)], np.diff(strata, append=-1) != 0

    def _first(self, target: int, rows: Array) -> Array:
        """The leading units, at least one, whose sizes come nearest to the target."""
        sizes = self.sizes[rows]
        chosen = np.zeros(len(self.hashes), bool)
        chosen[rows[: max(1, int((np.cumsum(sizes) - sizes / 2 < target).sum()))]] = True
        return chosen
