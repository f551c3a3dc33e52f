"""Seeds random number generators for each sample, and restores the caller's state afterwards."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import mix

_SPREAD = 0x2360ED051FC65DA44385DF649FCCF645
GLOBALS = (random, np.random, torch.default_generator)


def sample_seeds(key_hashes: Array, seed: int, epoch: int, repeats: Array | int = 0) -> list[int]:
    """Each sample's seed, which depends on its key and not on its batch, worker or rank."""
    seeds: list[int] = mix(key_hashes, seed, epoch, repeats).tolist()
    return seeds


class StageRng:
    """The two generators that a stage's albumentations transforms share. Reseeding costs less than making new ones."""

    def __init__(self) -> None:
        self.python = random.Random(0)
        self.numpy = np.random.Generator(np.random.PCG64(0))

    def reseed(self, seed: int) -> None:
        self.python.seed(seed)
        self.numpy.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": seed * _SPREAD % 2**128, "inc": seed << 1 | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }


class Uniforms:
    """Each sample's random numbers, drawn beforehand: Python's in 0-1, or torch's of 32 bits.

    Samples take them at their own pace.
    """

    def __init__(self, numbers: Array) -> None:
        self._numbers, self._next = numbers.reshape(-1), np.arange(len(numbers)) * numbers.shape[1]

    def ahead(self, count: int) -> Array:
        """Each sample's next numbers, which are not used up."""
        return np.asarray(self._numbers[self._next[:, None] + np.arange(count)])

    def skip(self, counts: Array) -> None:
        self._next += counts

    def take(self, count: int, takers: Any) -> Array:
        """Each sample's next numbers, which are used up where `takers` is true."""
        numbers = self.ahead(count)
        self.skip(count * takers)
        return numbers


def seed_globals(seed: int, held: Sequence[Any] = ()) -> None:
    """Seeds the generators that torchvision and users' code draw from, each differently so that none are tied."""
    random.seed(seed + 2**64)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 2])
    torch.default_generator.manual_seed(seed)
    cv2.setRNGSeed(seed >> 33)
    if not held:
        return
    for generator, generator_seed in zip(held, mix(np.arange(len(held)), seed).tolist(), strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(generator_seed).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed([generator_seed & 0xFFFFFFFF, generator_seed >> 32, 3])
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(generator_seed)
        else:
            generator.seed(generator_seed)


@contextlib.contextmanager
def globals_kept(held: Sequence[Any] = ()) -> Iterator[None]:
    """A context that restores the state of the global generators, and of those in `held`, when it ends."""
    before = Snapshot((*GLOBALS, *held))
    try:
        yield
    finally:
        before.restore()


class Snapshot:
    """The state of some generators at one moment."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators, self._states = generators, [_access(generator)[0]() for generator in generators]

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            _access(generator)[1](state)

    def is_current(self) -> bool:
        """Whether the generators are in this state now."""
        now = [_access(generator)[0]() for generator in self._generators]
        return _comparable(self._states) == _comparable(now)


def _comparable(states: list[Any]) -> bytes:
    return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])


def _access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The functions that get and set a generator's state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state
