"""Draws splits from a pool that fits in memory, by sorting its samples by their hashes.

A hash depends only on the sample's key, so the order of listing plays no part, and new data moves few old samples.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.splits.partition import Partition

SORT_KEY_BITS = 53


def sort_keys(hashes: Array, salt: int) -> Array:
    """A pseudo-random sort key for each sample or group, from its hash and `salt`. `-salt` reverses the order."""
    keys = (mix(hashes, abs(salt)) >> np.uint64(64 - SORT_KEY_BITS)).view(np.int64)
    return keys if salt > 0 else 2**SORT_KEY_BITS - 1 - keys


class InMemoryPool:
    """A `SplitPool` held in arrays. A subset is a boolean mask over its units.

    `groups` has a hash of the group for each row of the index, or is None if each sample is a unit by itself.
    """

    def __init__(self, partition: Partition, seed: int, groups: Array | None) -> None:
        empty = np.arange(0), np.zeros(0, np.uint64), np.arange(0)
        self.rows, hashes, strata = map(np.concatenate, zip(empty, *partition.pool_blocks(), strict=True))
        hashes = hashes if groups is None else groups[self.rows]
        unique, self.unit_of_sample, self.sizes = np.unique(hashes, return_inverse=True, return_counts=True)
        self.hashes = mix(unique, seed)
        # A group falls in the stratum that most of its samples are in.
        width = int(strata.max(initial=0)) + 1
        pairs, counts = np.unique(self.unit_of_sample * width + strata, return_counts=True)
        by_count = pairs[np.lexsort((counts, pairs // width))]
        self.strata = by_count[np.diff(by_count // width, append=len(unique)) > 0] % width
        self.everything = np.ones(len(unique), bool)

    def size(self, subset: Array) -> int:
        return int(self.sizes[subset].sum())

    def count(self, subset: Array) -> int:
        return int(subset.sum())

    def without(self, free: Array, chosen: Array) -> Array:
        return np.asarray(free & ~chosen)

    def where(self, free: Array, salt: int, test: Callable[[Array], Array]) -> Array:
        return np.asarray(free & test(sort_keys(self.hashes, salt) / 2**SORT_KEY_BITS))

    def exact(
        self, target: int, free: Array, salt: int, among: Array | None = None, keep_last: bool = True, leave: int = 0
    ) -> Array:
        rows, before, last = self._sorted_units(free, salt)
        among = free if among is None else among
        totals = np.bincount(self.strata[among], self.sizes[among], int(self.strata.max()) + 1)
        past_quota = before + self.sizes[rows] / 2 - (target * totals / totals.sum())[self.strata[rows]]
        rows = rows[np.lexsort((self.hashes[rows], past_quota.round(9), last & keep_last))]
        return self._take_leading(target, rows[: len(rows) - leave])

    def nested(self, target: int, free: Array, salt: int) -> Array:
        rows, before, _ = self._sorted_units(free, salt)
        totals = np.bincount(self.strata[rows], self.sizes[rows])[self.strata[rows]]
        progress = (before + self.sizes[rows] / 2) / totals
        return self._take_leading(target, rows[np.lexsort((self.hashes[rows], progress, before > 0))])

    def row_blocks(self, chosen: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        return ((name, self.rows[mask[self.unit_of_sample]]) for name, mask in chosen.items())

    def _sorted_units(self, free: Array, salt: int) -> tuple[Array, Array, Array]:
        """The free units, sorted by stratum and then by sort key.

        Also returns, for each, how many samples come before it in its stratum, and whether it is the last there.
        """
        rows = np.flatnonzero(free)
        rows = rows[np.lexsort((sort_keys(self.hashes[rows], salt), self.strata[rows]))]
        strata, before = self.strata[rows], np.cumsum(self.sizes[rows]) - self.sizes[rows]
        return rows, before - before[np.searchsorted(strata, strata)], np.diff(strata, append=-1) != 0

    def _take_leading(self, target: int, rows: Array) -> Array:
        """The first of these units, at least one, whose total size comes nearest to the target."""
        sizes = self.sizes[rows]
        chosen = np.zeros(len(self.hashes), bool)
        chosen[rows[: max(1, int((np.cumsum(sizes) - sizes / 2 < target).sum()))]] = True
        return chosen
