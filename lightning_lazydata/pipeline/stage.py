"""`Stage`: runs a list of steps on one sample, in two parts. `plan` draws, and `execute` touches the pixels."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lazydata.errors import LazyDataError, StepError
from lightning_lazydata.fields.kinds import Schema, refuse_volumes, with_channel_axes
from lightning_lazydata.fields.sample import BOX_FIELDS, Array, LazyImage, Sample, with_channels
from lightning_lazydata.fingerprint.generators import held_generators
from lightning_lazydata.kernels import available
from lightning_lazydata.pipeline.adapters import albu, albu_moves, vision
from lightning_lazydata.pipeline.adapters.albu_runner import AlbumentationsRunner
from lightning_lazydata.pipeline.adapters.batch_planners import NoKernel
from lightning_lazydata.pipeline.adapters.direct import direct_step
from lightning_lazydata.pipeline.adapters.planners import Planner, planner, refuse_sliver, resize_plan
from lightning_lazydata.pipeline.batch_plan import CompiledStage
from lightning_lazydata.pipeline.checks import RangeCheck, channels_last
from lightning_lazydata.pipeline.images import Runner, on_each_image
from lightning_lazydata.pipeline.moves import run_with_followers
from lightning_lazydata.pipeline.normalize import may_normalize
from lightning_lazydata.pipeline.ops import Direct, ImageOp
from lightning_lazydata.pipeline.rng import GLOBALS, StageRng, globals_kept, seed_globals
from lightning_lazydata.pipeline.step import Step, Views, every_step
from lightning_lazydata.pipeline.tokenize import Tokenize

_UINT8 = np.dtype(np.uint8)


class Plan(NamedTuple):
    """What a stage will do to one sample."""

    seed: int
    #: None if the steps are to be run by their libraries, which then draw from the seed.
    ops: list[ImageOp] | None


class Stage:
    """Runs steps on one sample, with its own copy of them and its own generators. `name` is fixed, train or eval.

    With `fast=False`, every step is run by its library.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        name: str,
        schema: Schema | None = None,
        fast: bool = True,
        range_check: RangeCheck | None = None,
    ) -> None:
        self.rng, self._range_check = StageRng(), range_check
        # albumentations' transforms are about to be given the stage's generator, and their own are slow to copy.
        replaced = {id(t.py_random): self.rng.python for step in every_step(steps) for t in albu.leaves(step.transform)}
        self.steps, self.name, self._fast = copy.deepcopy(tuple(steps), replaced), name, fast
        self.schema = dataclasses.replace(schema or Schema())
        self._spatial = self.schema.spatial
        #: By the id of each step that has a direct form: the transforms inside it that are still called, and whether
        #: it can run beside masks and boxes.
        self._direct: dict[int, tuple[list[str], bool]] = {}
        runners = [self._runner(step) for step in self.steps]
        planners = [(step.transform.should_apply, plan) for step in self.steps if (plan := self._planner(step))]
        self._planners = planners if len(planners) == len(self.steps) else None
        inner = [step for step in every_step(self.steps) if not isinstance(step.transform, Views)]
        users = [step.transform for step in inner if _may_use_globals(step)]
        self.uses_globals = bool(users)
        # Seeding every generator takes as long as a resize, and torchvision's direct steps need only torch's.
        self._needs_only_torch = bool(inner) and all(
            vision.stock_name(step.transform) and id(step) in self._direct and not self._direct[id(step)][0]
            for step in inner
        )
        self._has_views = len(inner) != len(list(every_step(self.steps)))
        self.held = held_generators(users, but=(self.rng.python, self.rng.numpy))
        #: For each step, the function that runs it.
        self.runners = list(map(self._on_each_image, self.steps, runners))
        #: The other samples that steps need, by the field in which they look for them.
        self.partners = {name: need for step in inner for name, need in albu.partners_needed(step.transform).items()}
        #: Whether a step may look at fields other than the image and what moves with it.
        self.sees_every_field = any(step.takes == "sample" or albu.further_fields(step.transform) for step in inner)
        self.uses_numpy = not all(planner(step.transform) for step in inner)
        converting = [step for step in self.steps if not planner(step.transform)]
        converting = [step for step in converting if may_normalize([step])] or converting
        self._last_to_convert = converting[-1].name if converting else None
        self.resize_plan = resize_plan(self.steps[0].transform) if self.steps else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, (self.steps, self.name, self.schema, self._fast, self._range_check)

    def with_steps(self, steps: Sequence[Step]) -> "Stage":
        """A stage for the same fields that runs other steps."""
        return Stage(steps, self.name, self.schema)

    @property
    def may_mirror(self) -> bool:
        """Whether a step may swap left and right."""
        inside = [
            inner for step in self.steps for inner in (*albu.leaves(step.transform), *vision.nested(step.transform))
        ]
        return any(albu_moves.may_mirror(inner) or "Flip" in type(inner).__name__ for inner in inside)

    @functools.cached_property
    def _compiled(self) -> CompiledStage | str:
        try:
            return CompiledStage(self.steps) if self._fast else "fast paths are off"
        except NoKernel as reason:
            return str(reason)

    def compiled(self) -> CompiledStage:
        """The stage as the kernels run it, a batch at a time. Raises NoKernel with the reason if they cannot."""
        if isinstance(compiled := available.why_off() or self._compiled, str):
            raise NoKernel(compiled)
        return compiled

    def called_transforms(self, sample: Sample | None) -> list[str] | None:
        """The transforms that run in their libraries for such a sample. None if no step runs as a direct step."""
        called: list[str] = []
        any_direct, takes_ops = False, sample is None or self._takes_ops(sample)
        for step in every_step(self.steps):
            inside, beside_annotations = self._direct.get(id(step), (None, False))
            if inside is not None and (sample is None or self._takes_direct(sample, beside_annotations)):
                called, any_direct = called + inside, True
            elif not (isinstance(step.transform, Views) or (takes_ops and planner(step.transform))):
                called.append(step.name)
        return called if any_direct else None

    def isolated(self) -> contextlib.AbstractContextManager[None]:
        """A context for calls, which restores the caller's Python, NumPy and torch random state afterwards."""
        return globals_kept(self.held) if self.uses_globals else contextlib.nullcontext()

    def __call__(self, sample: Sample, seed: int, out: Array | None = None) -> Sample:
        """Plans and executes, and leaves the given dict as it is."""
        return self.execute(dict(sample), self.plan(sample, seed), out)

    def plan(self, sample: Sample, seed: int) -> Plan:
        """Makes the sample's random draws, from the shape of its image alone, and returns them as image ops.

        If any step has no planner, the plan has no ops: steps share one generator, so each draw depends on the
        earlier ones, and a step without a planner draws only as it runs.
        """
        if not (self._planners and self._takes_ops(sample)):
            return Plan(seed, None)
        self.rng.python.seed(seed)
        plan: list[ImageOp] = []
        shape = sample["image"].shape
        try:
            for fires, draw in self._planners:
                if fires():
                    ops, shape = draw(shape)
                    plan += ops
        except Exception:
            # Fall back to running step by step, which raises the same error with the step's name.
            return Plan(seed, None)
        return Plan(seed, plan)

    def execute(self, sample: Sample, plan: Plan, out: Array | None = None) -> Sample:
        """Carries out a plan. It may change the dict, but not its arrays, of which the result may hold views.

        `out` is an optional uint8 buffer for the image. It may be ignored, so use the returned image.
        """
        image: Any = sample.get("image")
        if type(image) is LazyImage:
            # In a new dict, since the caller may keep the given one for a whole batch.
            sample = {**sample, "image": (image := image.decode(image.stored))}
        if plan.ops is None:
            return self._run_steps(sample, plan.seed, out) if self.steps else sample
        try:
            for op in plan.ops:
                image = op.apply(image, out)
        except Exception:
            return self._run_steps(sample, plan.seed, out)
        sample["image"] = image
        return sample

    def _takes_ops(self, sample: Sample) -> bool:
        """Whether the sample has one uint8 image that OpenCV can take, and nothing that would have to move with it."""
        image: Any = sample.get("image")
        return (
            type(image) in (np.ndarray, LazyImage)
            and image.dtype == _UINT8
            and len(image.shape) == 3
            and image.shape[2] <= 4
            and self._spatial.isdisjoint(sample)
        )

    def _takes_direct(self, sample: Sample, beside_annotations: bool) -> bool:
        image: Any = sample.get("image")
        return (
            type(image) in (np.ndarray, LazyImage)
            and image.dtype == _UINT8
            and image.shape[2:] == (3,)
            and (beside_annotations or self._spatial.isdisjoint(sample))
            # albumentations' adapter makes such a mask uint8.
            and not ("mask" in sample and sample["mask"].dtype == np.bool_)
        )

    def _run_steps(self, sample: Sample, seed: int, out: Array | None) -> Sample:
        if self._needs_only_torch:
            torch.default_generator.manual_seed(seed)
        else:
            self.rng.reseed(seed, self.uses_numpy)
            if self.uses_globals:
                seed_globals(seed, self.held)
        if self._has_views:
            # `out` is the first view's place, so it cannot hold an image that other views are made from.
            out = None
        given = sample.get("image")
        for step, runner in zip(self.steps, self.runners, strict=True):
            if step.takes != "sample":
                refuse_volumes(sample, self.schema.named)
            try:
                sample = _on_each_view(runner, sample, out)
            except (LazyDataError, MemoryError):
                raise
            except Exception as error:
                raise StepError(self._failure(step.name, sample, error)) from error
        if self._range_check and self._last_to_convert and isinstance(given, np.ndarray):
            for image in views if type(views := sample.get("image", [])) is list else [views]:
                self._range_check(self._last_to_convert, given, image)
        return sample

    def _planner(self, step: Step) -> Planner | None:
        return planner(step.transform) if self._fast else None

    def _failure(self, step: str, sample: Sample, error: Exception) -> str:
        image = sample.get("image")
        given = f"a {image.dtype} image of shape {image.shape}" if isinstance(image, np.ndarray) else "a sample"
        fix = "Change the step, or the steps before it."
        if isinstance(error, KeyError) and self.name == "fixed":
            fix = f"Steps in fixed get only {', '.join(sample)}. Move one that needs more to train and eval."
        return f"data.pipeline.{self.name}.{step} failed on {given}: {type(error).__name__}: {error}. {fix}"

    def _on_each_image(self, step: Step, run: Runner) -> Runner:
        """A function gets the whole sample. Any other step takes one image."""
        if not self.schema.images or step.takes == "sample":
            return run
        generators = [self.rng.python, self.rng.numpy, *((*GLOBALS, *self.held) if _may_use_globals(step) else ())]
        return on_each_image(run, step, self.schema, generators)

    def _runner(self, step: Step) -> Runner:
        if isinstance(step.transform, Views):
            return self._views(step.transform)
        run = self._library_runner(step)
        if (draw := self._planner(step)) is None:
            return run
        fires = step.transform.should_apply

        def run_as_ops(sample: Sample, out: Array | None) -> Sample:
            if not self._takes_ops(sample):
                return run(sample, out)
            image = sample["image"]
            for op in draw(image.shape)[0] if fires() else ():
                image = op.apply(image, out)
            return {**sample, "image": image}

        return run_as_ops

    def _library_runner(self, step: Step) -> Runner:
        """Runs a step as a direct step where it can, and else by calling it."""
        call: Callable[[Sample], Sample] = functools.partial(_call_function, step.transform, self.schema)
        beside_annotations = False
        if step.takes != "sample":
            library = (
                AlbumentationsRunner(step, self.rng)
                if step.takes == "keywords"
                else vision.TorchvisionRunner(step, self._spatial)
            )
            beside_annotations = library.leaves_annotations
            call = library if beside_annotations else functools.partial(run_with_followers, library, schema=self.schema)
        side = albu.shorter_side(step.transform) or vision.shorter_side(step.transform)
        direct: Direct | None = None
        if self._fast and not available.why_absent() and (found := direct_step(step)):
            direct, self._direct[id(step)] = found[0], (found[1], beside_annotations)

        def checked(sample: Sample, out: Array | None) -> Sample:
            if not isinstance(given := sample.get("image"), np.ndarray):
                return call(sample)
            refuse_sliver(given.shape[0], given.shape[1], side)
            result: Sample
            if direct and self._takes_direct(sample, beside_annotations):
                result = {**sample, "image": direct(given, out)}
                if not self._direct[id(step)][0]:
                    return result
            else:
                result = call(sample)
            if "image" in result:
                result["image"] = channels_last(given, result["image"])
            return result

        return checked

    def _views(self, views: Views) -> Runner:
        branches = [[self._runner(step) for step in steps] for steps in views.transforms]

        def one_view(sample: Sample, runners: list[Runner]) -> Any:
            for runner in runners:
                sample = runner(sample, None)
            return sample["image"]

        def run(sample: Sample, out: Array | None) -> Sample:
            if spatial := sorted(self._spatial & sample.keys()):
                raise TypeError(
                    f"a mask or boxes cannot follow several views, nor can any field such as {spatial[0]!r}"
                )
            pairs = zip(branches, views.count, strict=True)
            return {**sample, "image": [one_view(sample, runners) for runners, count in pairs for _ in range(count)]}

        return run


def _may_use_globals(step: Step) -> bool:
    if isinstance(step.transform, Tokenize):
        return step.transform.runs_user_code
    return step.takes != "keywords" or albu.runs_user_code(step.transform)


def _on_each_view(runner: Runner, sample: Sample, out: Array | None) -> Sample:
    if type(sample.get("image")) is not list:
        return runner(sample, out)
    results = [runner({**sample, "image": view}, None) for view in sample["image"]]
    return {**results[0], "image": [result["image"] for result in results]}


def _call_function(function: Callable[[Sample], Any], schema: Schema, sample: Sample) -> Sample:
    # The function may write to what it gets, which could be the memory-mapped cache or the user's own array.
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
    result = with_channel_axes(result, schema)
    if uneven := [
        f for f in BOX_FIELDS if "boxes" in result and f in result and len(result[f]) != len(result["boxes"])
    ]:
        raise ValueError(f"it left {uneven[0]!r} with another length than the boxes; keep the same rows of both")
    return result
