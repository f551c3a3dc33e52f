"""Which sample stands at each place of an epoch: a pure function of the seed and the epoch."""

import functools
from dataclasses import dataclass, field

import numpy as np

from lightning_lazydata.index import mix
from lightning_lazydata.sample import Array

BLOCK = 1 << 16
# With shuffle="shards", runs of neighbouring samples are shuffled, and then the samples within a window of runs.
RUN, WINDOW = 128, 8192
_ROUNDS = 6


def _key(*parts: int) -> int:
    return int(mix(np.zeros(1, np.uint64), *parts)[0])


def permute(places: Array, size: int, key: int) -> Array:
    """Where a random permutation of `range(size)` sends these places, in memory that does not grow with `size`."""
    if size <= BLOCK:
        # A Feistel network on a few bits reaches only some permutations.
        return np.argsort(mix(np.arange(size), key))[places]
    half = ((size - 1).bit_length() + 1) // 2
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    result, outside = places.astype(np.uint64), np.arange(len(places))
    while len(outside):
        left, right = result[outside] >> shift, result[outside] & mask
        for number in range(_ROUNDS):
            left, right = right, left ^ (mix(right, _key(key, number)) & mask)
        result[outside] = left << shift | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


def _in_windows(places: Array, size: int, key: int) -> Array:
    mixed = np.empty_like(places)
    for window in np.unique(places // WINDOW).tolist():
        first, inside = window * WINDOW, places // WINDOW == window
        mixed[inside] = first + permute(places[inside] - first, min(WINDOW, size - first), _key(key, window))
    whole = mixed < size // RUN * RUN
    mixed[whole] = permute(mixed[whole] // RUN, size // RUN, key) * RUN + mixed[whole] % RUN
    # Turning the whole keeps the last, short run from always being the same samples.
    return np.asarray((mixed + key % size) % size)


@dataclass(frozen=True, eq=False)
class Order:
    """An epoch of `size` draws from `count` samples. A plain permutation, unless it has weights or another size."""

    count: int
    size: int
    shuffle: bool | str = False
    weights: Array | None = None
    #: Samples of one stratum together get their expected number of draws, to within one.
    strata: Array | None = None
    _recent: dict[tuple[int, ...], tuple[Array, Array]] = field(default_factory=dict, repr=False)

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        """The samples at these places, and for each, how many times it has been drawn besides."""
        samples, repeats = np.empty_like(places), np.empty_like(places)
        for block in set((places // BLOCK).tolist()):
            inside = places // BLOCK == block
            samples[inside], repeats[inside] = (
                part[places[inside] % BLOCK] for part in self._block(seed, epoch, block)
            )
        return samples, repeats

    def _block(self, seed: int, epoch: int, block: int) -> tuple[Array, Array]:
        if (seed, epoch, block) not in self._recent:
            if len(self._recent) > 1:
                del self._recent[next(iter(self._recent))]
            places = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.size))
            if self.shuffle:
                places = (_in_windows if self.shuffle == "shards" else permute)(places, self.size, _key(seed, epoch))
            if self.weights is None and self.size == self.count:
                self._recent[seed, epoch, block] = places, np.zeros_like(places)
            else:
                starts = _first_draws(self, _key(seed, epoch, 1))
                samples = np.searchsorted(starts, places, "right") - 1
                self._recent[seed, epoch, block] = samples, places - starts[samples]
        return self._recent[seed, epoch, block]


@functools.lru_cache(maxsize=1)
def _first_draws(order: Order, key: int) -> Array:
    """The number of draws before each sample's first. Each gets its expected number, rounded up or down at random."""
    weights = np.ones(order.count) if order.weights is None else order.weights
    turns = mix(np.arange(order.count), key)
    line = np.argsort(turns) if order.strata is None else np.lexsort((turns, order.strata))
    reached = np.cumsum(weights[line], dtype=np.float64)
    ends = np.floor(reached / reached[-1] * order.size + key % 2**20 / 2**20).astype(np.int64)
    draws = np.empty(order.count, np.int64)
    draws[line] = np.diff(ends, prepend=0)
    return np.asarray(np.cumsum(draws) - draws)
