"""Finds randomness in `fixed`, which the cache would freeze, and randomness in `offline` that no seed controls."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np

from lightning_lazydata.errors import ConfigError, RandomStepError, StepError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Array, Sample, same
from lightning_lazydata.libraries.interface import drawn_numbers, traits_of
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.checks.alignment import check_alignment
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.pipeline.views import Views
from lightning_lazydata.seeds import Snapshot

_WHERE = "data.pipeline.fixed"
# A step may fire rarely, so it is tried many times, within a time limit. Users' code that drew from no known
# generator is tried too, with the shorter limit: it may make a generator of its own.
_FEW_TRIES, _MANY_TRIES, _TIME_LIMIT_S, _SHORT_TIME_LIMIT_S = 3, 300, 2.0, 0.25
_SEED = 0x9E3779B97F4A7C15


def _random_step_error(where: str, reason: str, fix: str) -> RandomStepError:
    return RandomStepError(
        f"{where} is random ({reason}), so the cache would keep one outcome for ever. "
        f"Move it to data.pipeline.train, or {fix}. If it is too slow for every epoch, data.pipeline.offline caches "
        "several outcomes."
    )


def check_declared(steps: Sequence[Step]) -> None:
    """Refuses a step whose own arguments say that it is random."""
    for step in steps:
        where = f"{_WHERE}.{step.name}"
        if isinstance(step.transform, Views):
            raise _random_step_error(where, "it draws several views", "remove it")
        if chance := traits_of(step).chance:
            raise _random_step_error(where + chance[0], f"p={chance[1]:g}", "set p=1")


def check_by_running(steps: Sequence[Step], sample: Sample, schema: Schema) -> Sample:
    """Runs the steps, and refuses one whose result depends on the seed. A range of one value is not random."""
    check_alignment(steps, "fixed", sample, schema)
    for step in steps:
        stage = Stage([step], "fixed", schema, fast=False)
        with stage.isolated():
            result = stage(sample, _SEED)
            _check_one_image(result, f"{_WHERE}.{step.name}")
            drew, is_users = _has_drawn(stage), traits_of(step).is_opaque
            if drew or is_users:
                _compare_runs(stage, sample, _TIME_LIMIT_S if drew else _SHORT_TIME_LIMIT_S)
            if drew and not is_users and "image" in sample:
                with contextlib.suppress(StepError):
                    _compare_runs(stage, {"image": _larger_noise(sample["image"])}, _SHORT_TIME_LIMIT_S)
        sample = result
    return sample


def check_seeded(steps: Sequence[Step], sample: Sample, seed: int, schema: Schema) -> None:
    """Runs the steps of `offline`, and refuses one that gives two results for one seed."""
    check_alignment(steps, "offline", sample, schema)
    for step in steps:
        stage, where = Stage([step], "offline", schema), f"data.pipeline.offline.{step.name}"
        with stage.isolated():
            _check_one_image(result := stage(sample, seed), where)
            if traits_of(step).is_opaque and not all(
                same(result, stage(sample, seed), 1e-5) for _ in range(_FEW_TRIES)
            ):
                raise RandomStepError(
                    f"{where} gives two results for one sample and seed, so its copies could not be checked or made "
                    "again. Let it draw from random, np.random, torch's CPU generator, or a generator that it keeps as "
                    "an attribute. On a GPU, also call torch.use_deterministic_algorithms(True)."
                )
        sample = result


def _check_one_image(sample: Sample, where: str) -> None:
    if isinstance(sample.get("image"), list):
        raise ConfigError(
            f"{where} makes several images of one, and the cache keeps one. Move it to data.pipeline.train or eval."
        )


def _larger_noise(image: Array) -> Array:
    """A larger image of noise to test with. A blank image hides a rotation, and a small one hides a random crop."""
    least = 256 if image.ndim == 3 else 16
    size = [max(side + 8, least) for side in image.shape[:-1]]
    noise = np.random.default_rng(0).integers(0, 256, (*size, image.shape[-1]), np.uint8)
    return (noise / 255 if image.dtype.kind == "f" else noise).astype(image.dtype)


def _compare_runs(stage: Stage, sample: Sample, time_limit: float) -> None:
    step, deadline = stage.steps[0], time.monotonic() + time_limit
    # CLAHE, for one, draws a strength that small images do not show.
    first, numbers = stage(sample, _SEED), drawn_numbers(step)
    for attempt in range(_MANY_TRIES):
        if attempt >= _FEW_TRIES and time.monotonic() > deadline:
            return
        if not same(first, stage(sample, (attempt + 2) * _SEED % 2**64), 1e-5) or drawn_numbers(step) != numbers:
            fix = "take the chance out of it" if traits_of(step).is_opaque else "give each range one value"
            raise _random_step_error(f"{_WHERE}.{step.name}", "two runs on one sample differ", fix)


def _has_drawn(stage: Stage) -> bool:
    after = Snapshot(stage.generators)
    stage.seed(_SEED)
    return not after.is_current()
