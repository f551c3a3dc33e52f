"""Follows a sample through a stage, to learn its `Placement` from the moves that the steps record."""

import copy
from typing import Any

import cv2
import numpy as np
from torchvision.transforms import InterpolationMode

from lightning_lazydata.errors import StepError
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.pipeline.adapters import albu, planners, vision
from lightning_lazydata.pipeline.adapters.albu_runner import AlbumentationsRunner
from lightning_lazydata.pipeline.checks import moves_pixels
from lightning_lazydata.pipeline.moves import Move, Recorder, Size, Window
from lightning_lazydata.pipeline.placement import Placement
from lightning_lazydata.pipeline.rng import GLOBALS, Snapshot, globals_kept, seed_globals
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.pipeline.step import Step, Views


def window_move(before: Size, top: int, left: int, size: Size, after: Size | None = None) -> Move:
    """The move that cuts out a window of this size, and perhaps resizes it."""
    window = Window(top, top + size[0], left, left + size[1])
    return Move(before, after or size, lambda array, *_: window.apply(array, 1, after or size), window)


def cannot_undo(stage: str, step: str, why: str) -> StepError:
    return StepError(
        f"data.pipeline.{stage}.{step} cannot be undone, since {why}. Predictions go back only through the crops, "
        "pads, resizes, flips and right-angle turns of albumentations and torchvision.transforms.v2."
    )


class GeometryTracer:
    """Traces the steps of one stage."""

    def __init__(self, stage: Stage) -> None:
        moving = [at for at, step in enumerate(stage.steps) if moves_pixels(step) or _is_opaque(step)]
        # Earlier steps that move nothing still run, since they draw from the same generators.
        self._stage = stage.with_steps(stage.steps[: max(moving, default=-1) + 1])
        self._recorders = [self._recorder(copy.deepcopy(step)) for step in self._stage.steps]
        #: Whether the steps may look at more than the image's size.
        self.needs_sample = not all(planners.planner(step.transform) for step in self._stage.steps)

    def _recorder(self, step: Step) -> Recorder | None:
        if step.takes == "keywords":
            return AlbumentationsRunner(step, self._stage.rng)
        records = step.takes != "sample" and type(step.transform).__module__.startswith("torchvision.transforms.v2")
        return vision.TorchvisionRunner(step, frozenset({"mask"})) if records else None

    def __call__(self, placement: Placement, sample: Sample | None, seed: int) -> Placement:
        """The placement after the stage. The sample may be None, unless the tracer `needs_sample`."""
        stage = self._stage
        if not stage.steps:
            return placement
        sample = sample or {"image": np.zeros((*placement.size, 3), np.uint8)}
        with globals_kept(stage.held):
            stage.rng.reseed(seed)
            seed_globals(seed, stage.held)
            for step, run, recorder in zip(stage.steps, stage.runners, self._recorders, strict=True):
                sample, moves = self._traced(step, run, recorder, sample)
                for move in moves:
                    placement = placement.then(move, albu.stock_name(step.transform), _mask_interpolation(step))
        return placement

    def _traced(self, step: Step, run: Any, recorder: Recorder | None, sample: Sample) -> tuple[Sample, list[Move]]:
        """Runs the step as the stage does, and with the same draws again to see what it did."""
        stage, image = self._stage, sample["image"]
        generators = [stage.rng.python, stage.rng.numpy, *GLOBALS, *stage.held]
        start, moves = Snapshot(generators), list[Move]()
        if isinstance(step.transform, Views):
            raise cannot_undo(stage.name, step.name, "it makes several views")
        if recorder and moves_pixels(step):
            try:
                # torchvision records moves only beside a mask.
                recorder({"mask": np.zeros(image.shape[:2], np.uint8), **sample}, moves)
            except (TypeError, ValueError) as error:
                raise cannot_undo(stage.name, step.name, f"a mask cannot follow it ({error})") from error
            if recorder.warping and any(move.window is None for move in moves):
                raise cannot_undo(stage.name, step.name, f"{recorder.warping[0]} warps the image")
            start.restore()
        if _is_opaque(step) and not moves:
            spot, marked = _marked(image)
            other = run({**sample, "image": marked}, None).get("image")
            start.restore()
        result = run(sample, None)
        if not isinstance(made := result.get("image"), np.ndarray):
            raise cannot_undo(stage.name, step.name, "it does not give one image")
        before, after = image.shape[:2], made.shape[:2]
        if not recorder and vision.stock_name(step.transform) == "Resize":
            moves = [window_move(before, 0, 0, before, after)]
        if (moves[-1].after if moves else before) != after:
            raise cannot_undo(stage.name, step.name, "it changes the image's size and does not tell how")
        if not moves and (_has_moved(spot, made, other) if _is_opaque(step) else moves_pixels(step) and not recorder):
            raise cannot_undo(stage.name, step.name, "it moves pixels and does not tell where")
        return result, moves


def _mask_interpolation(step: Step) -> int:
    """OpenCV's name for how the step resizes masks."""
    is_exact = any(
        getattr(inner, "mask_interpolation", None) == cv2.INTER_NEAREST_EXACT
        or getattr(inner, "interpolation", None) in ("nearest-exact", InterpolationMode.NEAREST_EXACT)
        for inner in (*albu.leaves(step.transform), *vision.nested(step.transform))
    )
    return int(cv2.INTER_NEAREST_EXACT if is_exact else cv2.INTER_NEAREST)


def _is_opaque(step: Step) -> bool:
    """Whether the step runs code of which nothing is known, such as a user's function."""
    if step.takes == "keywords":
        return albu.runs_user_code(step.transform)
    return step.takes == "sample" or any(map(vision.is_users, vision.nested(step.transform)))


def _marked(image: Array) -> tuple[tuple[int, int], Array]:
    """A pixel that no flip or turn leaves in place, and a copy of the image in which that pixel stands out."""
    spot, marked = (image.shape[0] // 3, image.shape[1] // 5), image.copy()
    low, high = np.nanmin(image), np.nanmax(image)
    marked[spot] = np.where(image[spot] > low / 2 + high / 2, low, high) if low < high else not low
    return spot, marked


def _has_moved(spot: tuple[int, int], made: Array, of_marked: Array) -> bool:
    """Whether the marked pixel has changed the result mainly somewhere else."""
    if made.shape != of_marked.shape:
        return True
    change = np.nan_to_num(np.abs(made.astype(np.float32) - of_marked)).sum(axis=2)
    return bool(change[spot] < change.max() / 2)
