"""Finds randomness in the `fixed` stage, which the cache would freeze."""

import pickle
import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_lazydata.errors import RandomStepError
from lightning_lazydata.pipeline import albu
from lightning_lazydata.pipeline.seeding import seed_globals
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.pipeline.step import Step, Views
from lightning_lazydata.sample import Sample, same

_WHERE = "data.pipeline.fixed"
# A step that touches a generator may fire rarely, so it is tried more often, for as long as that stays quick.
_FEW_TRIES, _MANY_TRIES, _PATIENCE_S = 3, 500, 2.0
_SEED = 0x9E3779B97F4A7C15


def _refuse(where: str, reason: str, fix: str) -> RandomStepError:
    return RandomStepError(
        f"{where} is random ({reason}), so the cache would keep one outcome for ever. "
        f"Move it to data.pipeline.train, or {fix}."
    )


def check_declared(steps: Sequence[Step]) -> None:
    """Refuses a step whose own arguments say that it is random."""
    for step in steps:
        where = f"{_WHERE}.{step.name}"
        if isinstance(step.transform, Views):
            raise _refuse(where, "it draws several views", "remove it")
        if step.takes == "keywords" and (found := albu.chance(step.transform, where)):
            raise _refuse(found[0], f"p={found[1]:g}", "set p=1")


def check_by_running(steps: Sequence[Step], sample: Sample) -> Sample:
    """Runs the steps, and refuses one whose result depends on the seed. A range of one value is not random."""
    for step in steps:
        stage = Stage([step], "fixed", shortcuts=False)
        with stage.isolated():
            first, numbers = stage(sample, _SEED), _numbers(stage)
            deadline = time.monotonic() + _PATIENCE_S
            tries = _MANY_TRIES if _has_drawn(stage) else _FEW_TRIES if stage.uses_globals else 0
            for attempt in range(tries):
                if attempt >= _FEW_TRIES and time.monotonic() > deadline:
                    break
                result = stage(sample, (attempt + 2) * _SEED % 2**64)
                if not same(first, result, 1e-5) or _numbers(stage) != numbers:
                    raise _refuse(f"{_WHERE}.{step.name}", "two runs on one sample differ", "give each range one value")
        sample = first
    return sample


def _numbers(stage: Stage) -> list[float]:
    # CLAHE, for one, draws a strength that small images do not show.
    return albu.drawn_numbers(stage.steps[0].transform) if stage.steps[0].takes == "keywords" else []


def _has_drawn(stage: Stage) -> bool:
    def states() -> list[Any]:
        own = [stage.draws.python.getstate(), stage.draws.numpy.bit_generator.state]
        return [*own, random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()]

    after = states()
    stage.draws.reseed(_SEED, stage.uses_numpy)
    if stage.uses_globals:
        seed_globals(_SEED)
    return states() != after
