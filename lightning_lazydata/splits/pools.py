"""The two kinds of `SplitPool`, which choose samples by a sort key that is a hash of the sample's key.

So the order of listing plays no part, and new data moves few old samples. `InMemoryPool` sorts the samples.
`BlockwisePool` makes the same choice in several passes, for a pool too large for memory: it works out how many samples
each stratum gives, and then finds the stratum's cut-off, the sort key of the last of them, with histograms.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.splits.partition import Partition

SORT_KEY_BITS = 53
#: The size of a pass's histogram, over all strata.
MAX_HISTOGRAM_CELLS = 1 << 20
#: The most sort keys that are held in memory and sorted to find the cut-offs.
MAX_CANDIDATES = 1 << 18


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


class PoolBlock:
    """One block of the pool: its rows of the index, their strata, and `sort_keys(salt)`."""

    def __init__(self, rows: Array, hashes: Array, strata: Array, seed: int) -> None:
        self.rows, self.strata = rows, strata
        self.sort_keys = functools.cache(functools.partial(sort_keys, mix(hashes, seed)))


@dataclass(frozen=True)
class LazySubset:
    """A subset of the pool that is never held in memory: a test for a block's samples, and its size by stratum."""

    contains: Callable[[PoolBlock], Array]
    counts: Array


class BlockwisePool:
    """A `SplitPool` that reads the index again for each pass. Each sample is a unit: it takes no groups."""

    def __init__(self, partition: Partition, seed: int) -> None:
        self._partition, self._seed = partition, seed
        counts = np.zeros(1, np.int64)
        for _, _, strata in partition.pool_blocks():
            more = np.bincount(strata, minlength=len(counts))
            more[: len(counts)] += counts
            counts = more
        self.everything = LazySubset(lambda block: np.ones(len(block.rows), bool), counts)

    def size(self, subset: LazySubset) -> int:
        return int(subset.counts.sum())

    count = size

    def without(self, free: LazySubset, chosen: LazySubset) -> LazySubset:
        return LazySubset(lambda block: free.contains(block) & ~chosen.contains(block), free.counts - chosen.counts)

    def where(self, free: LazySubset, salt: int, test: Callable[[Array], Array]) -> LazySubset:
        def contains(block: PoolBlock) -> Array:
            return np.asarray(free.contains(block) & test(block.sort_keys(salt) / 2**SORT_KEY_BITS))

        counts = np.zeros_like(free.counts)
        for block in self._blocks():
            np.add.at(counts, block.strata[contains(block)], 1)
        return LazySubset(contains, counts)

    def exact(
        self,
        target: int,
        free: LazySubset,
        salt: int,
        among: LazySubset | None = None,
        keep_last: bool = True,
        leave: int = 0,
    ) -> LazySubset:
        target, totals = min(max(1, target), self.size(free) - leave), (among or free).counts
        quotas, spared = target * totals / totals.sum(), np.maximum(free.counts - keep_last, 0)
        least, most = (0 * spared, spared) if target <= spared.sum() else (spared, free.counts)
        return self._take_leading(_apportion(target, least, most, -target, target, lambda at: at + quotas), free, salt)

    def nested(self, target: int, free: LazySubset, salt: int) -> LazySubset:
        target, ones = min(max(1, target), self.size(free)), np.minimum(free.counts, 1)
        least, most = (0 * ones, ones) if target <= ones.sum() else (ones, free.counts)
        return self._take_leading(_apportion(target, least, most, 0, 1, lambda at: at * free.counts), free, salt)

    def row_blocks(self, chosen: Mapping[str, LazySubset]) -> Iterator[tuple[str, Array]]:
        return (
            (name, block.rows[subset.contains(block)]) for block in self._blocks() for name, subset in chosen.items()
        )

    def _blocks(self) -> Iterator[PoolBlock]:
        return (PoolBlock(*arrays, self._seed) for arrays in self._partition.pool_blocks())

    def _take_leading(self, counts: Array, free: LazySubset, salt: int) -> LazySubset:
        """The `counts[s]` free samples of each stratum `s` that have the lowest sort keys.

        Each pass fixes further leading bits of the cut-offs, until the keys that share them are few enough to sort.
        """
        strata = len(counts)
        bits = max(1, (MAX_HISTOGRAM_CELLS // strata).bit_length() - 1)
        # For each stratum: its cut-off's leading bits, its rank among the keys that share them, and their number.
        prefixes, shift = np.zeros(strata, np.int64), SORT_KEY_BITS
        ranks, sizes = np.maximum(counts - 1, 0), free.counts

        def candidates() -> Iterator[tuple[Array, Array]]:
            for block in self._blocks():
                keys = block.sort_keys(salt)
                near = free.contains(block) & (keys >> shift == prefixes[block.strata])
                yield block.strata[near], keys[near]

        while sizes.sum() > MAX_CANDIDATES and shift >= bits:
            histogram = np.zeros(strata << bits, np.int64)
            for own, keys in candidates():
                np.add.at(histogram, own << bits | (keys >> (shift - bits)) & ((1 << bits) - 1), 1)
            cells = histogram.reshape(strata, -1)
            reached = np.cumsum(cells, axis=1)
            place = np.arange(strata), (reached > ranks[:, None]).argmax(axis=1)
            sizes, ranks = cells[place], ranks - (reached[place] - cells[place])
            prefixes, shift = prefixes << bits | place[1], shift - bits
        own, keys = map(np.concatenate, zip(*candidates(), strict=True))
        cuts = np.full(strata, -1, np.int64)
        cuts[counts > 0] = keys[np.lexsort((keys, own))][(np.cumsum(sizes) - sizes + ranks)[counts > 0]]
        return LazySubset(lambda block: free.contains(block) & (block.sort_keys(salt) <= cuts[block.strata]), counts)


def _apportion(target: int, least: Array, most: Array, low: float, high: float, due: Callable[[float], Array]) -> Array:
    """A count for each stratum, between `least` and `most`, such that the counts add up to `target`.

    The counts are `due(level)`, rounded, at a level between `low` and `high` that bisection finds.
    """

    def counts(level: float) -> Array:
        return np.asarray(np.clip(np.floor(due(level) + 0.5), least, most), np.int64)

    low, high = low - 1, high + 1
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if counts(middle).sum() <= target else (low, middle)
    # Strata that tie for the last samples get them in the order of their class ids.
    found, tied = counts(low), counts(high) - counts(low)
    return np.asarray(found + np.diff(np.minimum(np.cumsum(tied), target - found.sum()), prepend=0))
