"""Gives each sample its own randomness, and leaves the caller's alone."""

import contextlib
import random
from collections.abc import Iterator

import cv2
import numpy as np
import torch

from lightning_lazydata.index import mix
from lightning_lazydata.sample import Array

_SPREAD = 0x2360ED051FC65DA44385DF649FCCF645


def sample_seeds(key_hashes: Array, seed: int, epoch: int, repeats: Array | int = 0) -> list[int]:
    seeds: list[int] = mix(key_hashes, seed, epoch, repeats).tolist()
    return seeds


class Draws:
    """The two generators that a stage's albumentations transforms share. Reseeding costs less than making new ones."""

    def __init__(self) -> None:
        self.python = random.Random(0)
        self.numpy = np.random.Generator(np.random.PCG64(0))

    def reseed(self, seed: int, numpy_too: bool = True) -> None:
        self.python.seed(seed)
        if numpy_too:
            self.numpy.bit_generator.state = {
                "bit_generator": "PCG64",
                "state": {"state": seed * _SPREAD % 2**128, "inc": seed << 1 | 1},
                "has_uint32": 0,
                "uinteger": 0,
            }


def seed_globals(seed: int) -> None:
    """Seeds the generators that torchvision and users' code draw from, each differently: all are Mersenne Twisters."""
    random.seed(seed + 2**64)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 2])
    torch.default_generator.manual_seed(seed)
    cv2.setRNGSeed(seed >> 33)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    python, numpy, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch_state)
