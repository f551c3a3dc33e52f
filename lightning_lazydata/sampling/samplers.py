"""Samplers, which say which sample stands at each place of an epoch.

A sampler is a pure function of the seed, the epoch and the place, so any step can be worked out without the earlier
ones. To add one, subclass `Sampler`, override `at`, and choose it in `training.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_lazydata.core.index import mix
from lightning_lazydata.core.sample import Array

BLOCK = 1 << 16
# With shuffle="shards", runs of neighbouring samples are shuffled, and then the samples within a window of runs.
RUN, WINDOW = 128, 8192
_ROUNDS = 6
# Past this many samples, an epoch of another size is drawn without a number for each of them.
_MOST_COUNTED = 1 << 20
# With group_by_length, this many steps' samples are sorted together.
_POOLED_STEPS = 50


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
    """As `permute`, for `shuffle="shards"`: samples that are near in the epoch come from few runs of neighbours."""
    mixed = np.empty_like(places)
    for window in np.unique(places // WINDOW).tolist():
        first, inside = window * WINDOW, places // WINDOW == window
        mixed[inside] = first + permute(places[inside] - first, min(WINDOW, size - first), _key(key, window))
    whole = mixed < size // RUN * RUN
    mixed[whole] = permute(mixed[whole] // RUN, size // RUN, key) * RUN + mixed[whole] % RUN
    # Rotating the whole keeps the last, short run from always being the same samples.
    return np.asarray((mixed + key % size) % size)


def _looked_up(places: Array, size: int, block: Callable[[int], tuple[Array, Array]]) -> tuple[Array, Array]:
    """The samples and repeats at these places, given those of each block of this size."""
    numbers, inside = np.divmod(places, size)
    if len(wanted := set(numbers.tolist())) == 1:
        samples, repeats = block(wanted.pop())
        return samples[inside], repeats[inside]
    samples, repeats = np.empty_like(places), np.empty_like(places)
    for number in wanted:
        own = numbers == number
        samples[own], repeats[own] = (part[inside[own]] for part in block(number))
    return samples, repeats


@dataclass(frozen=True, eq=False)
class Sampler:
    """Draws an epoch of `size` from `count` samples. Without weights, and with `size == count`, it is a permutation."""

    count: int
    size: int
    shuffle: bool | str = False
    weights: Array | None = None
    #: Samples of one stratum together get their expected number of draws, to within one.
    strata: Array | None = None
    _recent: dict[tuple[int, ...], tuple[Array, Array]] = field(default_factory=dict, repr=False)

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        """The samples at these places, and for each, which of that sample's draws in the epoch this is."""
        return _looked_up(places, BLOCK, functools.partial(self._block, seed, epoch))

    def _block(self, seed: int, epoch: int, block: int) -> tuple[Array, Array]:
        if (seed, epoch, block) not in self._recent:
            if len(self._recent) > 1:
                del self._recent[next(iter(self._recent))]
            places = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.size))
            self._recent[seed, epoch, block] = self._drawn(seed, epoch, places)
        return self._recent[seed, epoch, block]

    def _drawn(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        shuffled = _in_windows if self.shuffle == "shards" else permute
        if self.weights is None and self.size != self.count and self.shuffle and self.count > _MOST_COUNTED:
            repeats, samples = np.divmod(places, self.count)
            for repeat in np.unique(repeats).tolist():
                samples[repeats == repeat] = shuffled(samples[repeats == repeat], self.count, _key(seed, epoch, repeat))
            return samples, repeats
        if self.shuffle:
            places = shuffled(places, self.size, _key(seed, epoch))
        if self.weights is None and self.size == self.count:
            return places, np.zeros_like(places)
        starts = _first_draws(self, _key(seed, epoch, 1))
        samples = np.searchsorted(starts, places.astype(starts.dtype), "right") - 1
        return samples, places - starts[samples]


@dataclass(frozen=True, eq=False, kw_only=True)
class LengthGroupedSampler(Sampler):
    """Makes the draws of `Sampler`, and sorts them within pools of steps so that a step has samples of like length."""

    #: A column with the length of each sample.
    lengths: Any
    #: The samples of one step, on all ranks.
    step: int
    _pools: dict[tuple[int, ...], tuple[Array, Array]] = field(default_factory=dict, repr=False)

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        return _looked_up(places, _POOLED_STEPS * self.step, functools.partial(self._pool, seed, epoch))

    def _pool(self, seed: int, epoch: int, pool: int) -> tuple[Array, Array]:
        if (seed, epoch, pool) not in self._pools:
            if len(self._pools) > 1:
                del self._pools[next(iter(self._pools))]
            first = pool * _POOLED_STEPS * self.step
            samples, repeats = super().at(
                seed, epoch, np.arange(first, min(first + _POOLED_STEPS * self.step, self.size))
            )
            # A last, short step is left as it was drawn, or drop_last would always drop the longest.
            moved, steps = np.arange(len(samples)), len(samples) // self.step
            ranked = np.argsort(self.lengths[samples[: steps * self.step]], kind="stable").reshape(steps, self.step)
            step_order = permute(np.arange(steps), steps, _key(seed, epoch, 2, pool)) if self.shuffle else slice(None)
            moved[: ranked.size] = ranked[step_order].ravel()
            self._pools[seed, epoch, pool] = samples[moved], repeats[moved]
        return self._pools[seed, epoch, pool]


@functools.lru_cache(maxsize=1)
def _first_draws(sampler: Sampler, key: int) -> Array:
    """The number of draws before each sample's first. Each gets its expected number, rounded up or down at random."""
    weights = np.ones(sampler.count) if sampler.weights is None else sampler.weights
    keys = mix(np.arange(sampler.count), key)
    shuffled = np.argsort(keys) if sampler.strata is None else np.lexsort((keys, sampler.strata))
    reached = np.cumsum(weights[shuffled], dtype=np.float64)
    ends = np.floor(reached / reached[-1] * sampler.size + key % 2**20 / 2**20).astype(np.int64)
    draws = np.empty(sampler.count, np.int64)
    draws[shuffled] = np.diff(ends, prepend=0)
    return np.asarray(np.cumsum(draws) - draws, np.min_scalar_type(-sampler.size - 1))
