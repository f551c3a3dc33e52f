"""Samplers, which say which sample stands at each place of an epoch.

A sampler is a pure function of the seed, the epoch and the place, so any step can be worked out without the earlier
ones. To add one, write a class with `size` and `at`, name it in `parse.py`, and make it in `training.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import mix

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


class SamplerLike(Protocol):
    """All that ranks, batching and resume know of a sampler."""

    @property
    def size(self) -> int:
        """The number of places in an epoch."""

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        """The samples at these places, and how many times each has been drawn before in the epoch."""


class _Blocks:
    """Looks places up in blocks, for a sampler that works out many places at once. It keeps the last two blocks."""

    def __init__(self) -> None:
        self._recent: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def at(
        self, seed: int, epoch: int, places: Array, size: int, make: Callable[[int, int, int], tuple[Array, Array]]
    ) -> tuple[Array, Array]:
        """`make(seed, epoch, number)` gives the samples and repeats of a block of `size` places."""

        def block(number: int) -> tuple[Array, Array]:
            if (seed, epoch, number) not in self._recent:
                if len(self._recent) > 1:
                    del self._recent[next(iter(self._recent))]
                self._recent[seed, epoch, number] = make(seed, epoch, number)
            return self._recent[seed, epoch, number]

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
    _blocks: _Blocks = field(default_factory=_Blocks, repr=False)

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        return self._blocks.at(seed, epoch, places, BLOCK, self._block)

    def _block(self, seed: int, epoch: int, block: int) -> tuple[Array, Array]:
        places = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.size))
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


@dataclass(frozen=True, eq=False)
class LengthGroupedSampler:
    """Sorts another sampler's draws within pools of steps, so that a step has samples of like length."""

    inner: SamplerLike
    #: A column with the length of each sample.
    lengths: Any
    #: The samples of one step, on all ranks.
    step: int
    shuffle: bool
    _pools: _Blocks = field(default_factory=_Blocks, repr=False)

    @property
    def size(self) -> int:
        return self.inner.size

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        return self._pools.at(seed, epoch, places, _POOLED_STEPS * self.step, self._pool)

    def _pool(self, seed: int, epoch: int, pool: int) -> tuple[Array, Array]:
        first = pool * _POOLED_STEPS * self.step
        places = np.arange(first, min(first + _POOLED_STEPS * self.step, self.size))
        samples, repeats = self.inner.at(seed, epoch, places)
        # A last, short step is left as it was drawn, or drop_last would always drop the longest.
        moved, steps = np.arange(len(samples)), len(samples) // self.step
        ranked = np.argsort(self.lengths[samples[: steps * self.step]], kind="stable").reshape(steps, self.step)
        step_order = permute(np.arange(steps), steps, _key(seed, epoch, 2, pool)) if self.shuffle else slice(None)
        moved[: ranked.size] = ranked[step_order].ravel()
        return samples[moved], repeats[moved]


@dataclass(frozen=True, eq=False)
class RepeatedSampler:
    """Gives each draw of another sampler `times` places in a row. Ranks take turns, so the repeats spread over them."""

    inner: SamplerLike
    size: int
    times: int

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        samples, repeats = self.inner.at(seed, epoch, places // self.times)
        return samples, repeats * self.times + places % self.times


@dataclass(frozen=True, eq=False)
class SubsetSampler:
    """Runs another sampler over some of a split's samples: its sample i is the split's `positions[i]`."""

    inner: SamplerLike
    positions: Array

    @property
    def size(self) -> int:
        return self.inner.size

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        samples, repeats = self.inner.at(seed, epoch, places)
        return self.positions[samples], repeats


class ListedSampler:
    """One epoch's order, given whole."""

    def __init__(self, samples: Array) -> None:
        self.size, self._samples = len(samples), samples
        order = np.argsort(samples, kind="stable")
        self._repeats = np.empty_like(order)
        self._repeats[order] = np.arange(self.size) - np.searchsorted(samples[order], samples[order])

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        return self._samples[places], self._repeats[places]


class PKSampler:
    """Fills each rank's batch with groups of `per_class` samples of one class, no two groups of the same class.

    Steps take their classes from a shuffle of all classes, which is a *round*. A step with more groups than there are
    classes goes through its round again. Each class goes through its own shuffled samples, and then starts over.
    Which groups a step has depends only on the batch size times the ranks.

    Args:
        classes: each sample's class, numbered from 0 with no gaps.
    """

    def __init__(self, classes: Array, size: int, per_class: int, batch_size: int, world: int) -> None:
        self.size, self._classes, self._per_class, self._world = size, classes, per_class, world
        self._counts, self._step, self._rounds = np.bincount(classes), batch_size * world, _Blocks()
        self._starts = np.cumsum(self._counts) - self._counts
        self._round_steps = max(1, len(self._counts) * per_class // self._step)
        self._shuffled: dict[int, Array] = {}

    def at(self, seed: int, epoch: int, places: Array) -> tuple[Array, Array]:
        # A rank takes every `world`-th place, and has to get whole groups.
        inside = places % self._step
        by_rank = inside % self._world * (self._step // self._world) + inside // self._world
        return self._rounds.at(seed, epoch, places - inside + by_rank, self._round_steps * self._step, self._round)

    def _round(self, seed: int, epoch: int, number: int) -> tuple[Array, Array]:
        if (key := _key(seed, epoch)) not in self._shuffled:
            members = np.lexsort((mix(np.arange(len(self._classes)), key), self._classes))
            self._shuffled = {key: members.astype(np.min_scalar_type(-len(members)))}
        groups, within = np.divmod(np.arange(self._round_steps * self._step), self._per_class)
        laps, turns = np.divmod(groups, len(self._counts))
        classes = permute(turns, len(self._counts), _key(seed, epoch, 3, number))
        draws = (number * (laps[-1] + 1) + laps) * self._per_class + within
        repeats, members = np.divmod(draws, self._counts[classes])
        return self._shuffled[key][self._starts[classes] + members], repeats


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
