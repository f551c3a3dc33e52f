"""Runs a stage's steps on one sample at a time."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.errors import LazyDataError, StepError
from lightning_lazydata.pipeline import albu, fast, vision
from lightning_lazydata.pipeline.held import held_generators
from lightning_lazydata.pipeline.seeding import Draws, globals_kept, seed_globals
from lightning_lazydata.pipeline.step import Step, Views, every_step
from lightning_lazydata.pipeline.tokenize import Tokenize
from lightning_lazydata.sample import BOX_FIELDS, Array, Sample, with_channels

_Runner = Callable[[Sample, Array | None], Sample]


class Stage:
    """A copy of the steps, bound to its own generators. `name` is fixed, train or eval."""

    def __init__(self, steps: Sequence[Step], name: str, shortcuts: bool = True) -> None:
        self.steps, self.name, self._shortcuts = copy.deepcopy(tuple(steps)), name, shortcuts
        self.draws = Draws()
        self._runners = [self._runner(step) for step in self.steps]
        inner = [step for step in every_step(self.steps) if not isinstance(step.transform, Views)]
        users = [step.transform for step in inner if _may_use_globals(step)]
        self.uses_globals = bool(users)
        self.held = held_generators(users, but=(self.draws.python, self.draws.numpy))
        #: Whether a step may look at fields other than the image and what moves with it.
        self.sees_every_field = any(step.takes == "sample" or albu.further_fields(step.transform) for step in inner)
        #: Whether every step has a fast form.
        self.is_quick = all(map(self._shortcut, self.steps))
        self.uses_numpy = not all(fast.shortcut(step.transform) for step in inner)
        self.resize_plan = fast.resize_plan(self.steps[0].transform) if self.steps else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, (self.steps, self.name, self._shortcuts)

    def isolated(self) -> contextlib.AbstractContextManager[None]:
        """Calls go inside this, which gives the caller's Python, NumPy and torch random state back afterwards."""
        return globals_kept(self.held) if self.uses_globals else contextlib.nullcontext()

    def __call__(self, sample: Sample, seed: int, out: Array | None = None) -> Sample:
        """The result may be a view of the input. `out` is a uint8 array that the image is welcome to end up in."""
        if not self._runners:
            return sample
        self.draws.reseed(seed, self.uses_numpy)
        if self.uses_globals:
            seed_globals(seed, self.held)
        for step, runner in zip(self.steps, self._runners, strict=True):
            try:
                sample = _on_each_view(runner, sample, out)
            except (LazyDataError, MemoryError):
                raise
            except Exception as error:
                raise StepError(self._failure(step, sample, error)) from error
        return sample

    def _shortcut(self, step: Step) -> fast.Move | None:
        return fast.shortcut(step.transform) if self._shortcuts else None

    def _failure(self, step: Step, sample: Sample, error: Exception) -> str:
        image = sample.get("image")
        given = f"a {image.dtype} image of shape {image.shape}" if isinstance(image, np.ndarray) else "a sample"
        fix = "Change the step, or the steps before it."
        if isinstance(error, KeyError) and self.name == "fixed":
            fix = f"Steps in fixed get only {', '.join(sample)}. Move one that needs more to train and eval."
        return f"data.pipeline.{self.name}.{step.name} failed on {given}: {type(error).__name__}: {error}. {fix}"

    def _runner(self, step: Step) -> _Runner:
        if isinstance(step.transform, Views):
            return self._views(step.transform)
        if step.takes == "sample":
            return lambda sample, out: _call_function(step.transform, sample)
        run = albu.Runner(step, self.draws) if step.takes == "keywords" else vision.Runner(step)
        if (shortcut := self._shortcut(step)) is None:
            return lambda sample, out: run(sample)
        fires = step.transform.should_apply

        def run_fast(sample: Sample, out: Array | None) -> Sample:
            if not fast.suits(sample):
                return run(sample)
            return {**sample, "image": shortcut(sample["image"], out)} if fires() else sample

        return run_fast

    def _views(self, views: Views) -> _Runner:
        branches = [[self._runner(step) for step in steps] for steps in views.transforms]

        def one_view(sample: Sample, runners: list[_Runner]) -> Any:
            for runner in runners:
                sample = runner(sample, None)
            return sample["image"]

        def run(sample: Sample, out: Array | None) -> Sample:
            if "mask" in sample or "boxes" in sample:
                raise TypeError("a mask or boxes cannot follow several views")
            pairs = zip(branches, views.count, strict=True)
            return {**sample, "image": [one_view(sample, runners) for runners, count in pairs for _ in range(count)]}

        return run


def _may_use_globals(step: Step) -> bool:
    if isinstance(step.transform, Tokenize):
        return step.transform.runs_user_code
    return step.takes != "keywords" or albu.runs_user_code(step.transform)


def _on_each_view(runner: _Runner, sample: Sample, out: Array | None) -> Sample:
    if type(sample.get("image")) is not list:
        return runner(sample, out)
    results = [runner({**sample, "image": view}, None) for view in sample["image"]]
    return {**results[0], "image": [result["image"] for result in results]}


def _call_function(function: Callable[[Sample], Any], sample: Sample) -> Sample:
    # The function may write to what it gets, which could be the cache's map or the user's own array.
    result = function(
        {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in sample.items()}
    )
    if not isinstance(result, dict):
        raise TypeError(f"it returned {type(result).__name__}, but a function must return the sample dict")
    image = result.get("image")
    if isinstance(image, list | tuple):
        result["image"] = [with_channels(np.asarray(view)) for view in image]
    elif image is not None:
        result["image"] = with_channels(np.asarray(image))
    if uneven := [
        f for f in BOX_FIELDS if "boxes" in result and f in result and len(result[f]) != len(result["boxes"])
    ]:
        raise ValueError(f"it left {uneven[0]!r} with another length than the boxes; keep the same rows of both")
    return result
