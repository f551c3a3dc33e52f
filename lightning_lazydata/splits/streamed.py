"""Draws shares of a pool too large for memory, in passes over blocks of it.

It chooses as `draw.Units` does. There the samples are sorted by their turns; here each class gets a cut, the turn of
its last chosen sample, which histograms find.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_lazydata.index import mix
from lightning_lazydata.sample import Array
from lightning_lazydata.splits.draw import TURN_BITS, turns_of
from lightning_lazydata.splits.partition import Partition

_MOST_CELLS, _MOST_SORTED = 1 << 20, 1 << 18


class Block:
    """Some samples of the pool, by their rows in the index."""

    def __init__(self, rows: Array, hashes: Array, strata: Array, seed: int) -> None:
        self.rows, self.strata = rows, strata
        self.turns = functools.cache(functools.partial(turns_of, mix(hashes, seed)))


@dataclass(frozen=True)
class Choice:
    """Some of the pool: a test for the samples of a block, and how many of each stratum pass it."""

    has: Callable[[Block], Array]
    counts: Array


class Stream:
    """The pool of a partition, which is read anew for each pass."""

    def __init__(self, partition: Partition, seed: int) -> None:
        self._partition, self._seed = partition, seed
        counts = np.zeros(1, np.int64)
        for _, _, strata in partition.pool_blocks():
            more = np.bincount(strata, minlength=len(counts))
            more[: len(counts)] += counts
            counts = more
        self.everything = Choice(lambda block: np.ones(len(block.rows), bool), counts)

    def size(self, choice: Choice) -> int:
        return int(choice.counts.sum())

    count = size

    def without(self, free: Choice, chosen: Choice) -> Choice:
        return Choice(lambda block: free.has(block) & ~chosen.has(block), free.counts - chosen.counts)

    def where(self, free: Choice, line: int, test: Callable[[Array], Array]) -> Choice:
        def has(block: Block) -> Array:
            return np.asarray(free.has(block) & test(block.turns(line) / 2**TURN_BITS))

        counts = np.zeros_like(free.counts)
        for block in self._blocks():
            np.add.at(counts, block.strata[has(block)], 1)
        return Choice(has, counts)

    def exact(
        self, target: int, free: Choice, line: int, among: Choice | None = None, spare: bool = True, leave: int = 0
    ) -> Choice:
        target, totals = min(max(1, target), self.size(free) - leave), (among or free).counts
        quotas, spared = target * totals / totals.sum(), np.maximum(free.counts - spare, 0)
        least, most = (0 * spared, spared) if target <= spared.sum() else (spared, free.counts)
        return self._leading(_shared_out(target, least, most, -target, target, lambda at: at + quotas), free, line)

    def nested(self, target: int, free: Choice, line: int) -> Choice:
        target, ones = min(max(1, target), self.size(free)), np.minimum(free.counts, 1)
        least, most = (0 * ones, ones) if target <= ones.sum() else (ones, free.counts)
        return self._leading(_shared_out(target, least, most, 0, 1, lambda at: at * free.counts), free, line)

    def row_blocks(self, chosen: Mapping[str, Choice]) -> Iterator[tuple[str, Array]]:
        return ((name, block.rows[choice.has(block)]) for block in self._blocks() for name, choice in chosen.items())

    def _blocks(self) -> Iterator[Block]:
        return (Block(*arrays, self._seed) for arrays in self._partition.pool_blocks())

    def _leading(self, counts: Array, free: Choice, line: int) -> Choice:
        """So many of each stratum's free samples, those with the lowest turns."""
        strata = len(counts)
        bits = max(1, (_MOST_CELLS // strata).bit_length() - 1)
        # The cut's leading bits, its rank among the turns that share them, and how many those are.
        prefixes, shift = np.zeros(strata, np.int64), TURN_BITS
        ranks, sizes = np.maximum(counts - 1, 0), free.counts

        def candidates() -> Iterator[tuple[Array, Array]]:
            for block in self._blocks():
                turns = block.turns(line)
                near = free.has(block) & (turns >> shift == prefixes[block.strata])
                yield block.strata[near], turns[near]

        while sizes.sum() > _MOST_SORTED and shift >= bits:
            histogram = np.zeros(strata << bits, np.int64)
            for own, turns in candidates():
                np.add.at(histogram, own << bits | (turns >> (shift - bits)) & ((1 << bits) - 1), 1)
            cells = histogram.reshape(strata, -1)
            reached = np.cumsum(cells, axis=1)
            place = np.arange(strata), (reached > ranks[:, None]).argmax(axis=1)
            sizes, ranks = cells[place], ranks - (reached[place] - cells[place])
            prefixes, shift = prefixes << bits | place[1], shift - bits
        own, turns = map(np.concatenate, zip(*candidates(), strict=True))
        cuts = np.full(strata, -1, np.int64)
        cuts[counts > 0] = turns[np.lexsort((turns, own))][(np.cumsum(sizes) - sizes + ranks)[counts > 0]]
        return Choice(lambda block: free.has(block) & (block.turns(line) <= cuts[block.strata]), counts)


def _shared_out(
    target: int, least: Array, most: Array, low: float, high: float, due: Callable[[float], Array]
) -> Array:
    """Counts within the bounds that sum to the target: `due`, rounded, at the level from low to high that fits."""

    def counts(level: float) -> Array:
        return np.asarray(np.clip(np.floor(due(level) + 0.5), least, most), np.int64)

    low, high = low - 1, high + 1
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if counts(middle).sum() <= target else (low, middle)
    # Strata that tie for the last samples get them in turn.
    found, tied = counts(low), counts(high) - counts(low)
    return np.asarray(found + np.diff(np.minimum(np.cumsum(tied), target - found.sum()), prepend=0))
