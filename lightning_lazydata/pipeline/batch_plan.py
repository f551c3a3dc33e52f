"""Plans a stage for a whole batch, in the form that the compiled kernels carry out."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import available
from lightning_lazydata.kernels.warp import Warps
from lightning_lazydata.pipeline.adapters.batch_planners import BatchPlanner, NoKernel, batch_planner
from lightning_lazydata.pipeline.batch_ops import Applied
from lightning_lazydata.pipeline.rng import Uniforms
from lightning_lazydata.pipeline.step import Step, Views


class ViewPlan(NamedTuple):
    """The plan of one view of every sample."""

    warps: Warps
    #: What each step did, by which boxes and keypoints are moved.
    steps: list[Applied]


class CompiledStage:
    """A stage of which the kernels can run every step. For any other, the constructor raises NoKernel."""

    def __init__(self, steps: Sequence[Step]) -> None:
        #: What images and masks are padded with, and the interpolation of masks if they are resized.
        self.fill: tuple[int, ...] = available.NO_FILL
        self.mask_fill: float = 0
        self.mask_interpolation: int | None = None
        self.limits_boxes = any(step.box_limits for step in steps)
        self._fills: list[object] = []
        at = next((at for at, step in enumerate(steps) if isinstance(step.transform, Views)), len(steps))
        self.has_views = at < len(steps)
        self._shared, self._later = self._planners(steps[:at], []), list[BatchPlanner]()
        self._views: list[list[BatchPlanner]] = [[]]
        if self.has_views:
            views = steps[at].transform
            branches = [self._planners(branch, self._shared) for branch in views.transforms]
            self._views = [branch for branch, count in zip(branches, views.count, strict=True) for _ in range(count)]
            self._later = self._planners(steps[at + 1 :], [p for branch in (self._shared, *branches) for p in branch])
        every = self._shared + [planner for view in self._views for planner in view + self._later]
        self._most_draws = sum(1 + planner.most_draws for planner in every)

    def _planners(self, steps: Sequence[Step], earlier: list[BatchPlanner]) -> list[BatchPlanner]:
        planners: list[BatchPlanner] = []
        for step in steps:
            try:
                planners.append(self._checked(batch_planner(step.transform), earlier + planners))
            except NoKernel as reason:
                raise NoKernel(f"{step.name}: {reason}") from None
        return planners

    def _checked(self, planner: BatchPlanner, earlier: list[BatchPlanner]) -> BatchPlanner:
        if planner.resizes is not None:
            if any(other.resizes is not None or other.fills or other.flips for other in earlier):
                raise NoKernel("a kernel resizes only before any flip, pad or other resize")
            self.mask_interpolation = planner.resizes
        if planner.fills:
            fill, mask_fill = planner.fills
            values = [fill] * 4 if np.ndim(fill) == 0 else [*fill, 0, 0, 0][: max(4, len(fill))]
            if len(values) > 4 or any(value not in range(256) for value in values) or np.ndim(mask_fill):
                raise NoKernel("a kernel pads only with whole numbers from 0 to 255")
            if self._fills and self._fills != [values, mask_fill]:
                raise NoKernel("a kernel pads with one value only")
            self._fills, self.fill, self.mask_fill = [values, mask_fill], tuple(map(int, values)), mask_fill
        return planner

    def plan(self, sizes: Array, seeds: Sequence[int]) -> list[ViewPlan]:
        """Makes every random draw for images of these heights and widths. There is one plan unless it has `Views`."""
        uniforms = _uniforms(seeds, self._most_draws)
        shared = _after(ViewPlan(Warps.whole(sizes), []), self._shared, uniforms)
        views = [_after(shared, planners, uniforms) for planners in self._views]
        for planner in self._later:
            views = [_after(view, [planner], uniforms) for view in views]
        return views

    def plan_apart(self, sizes: Sequence[Array], seeds: Sequence[int]) -> list[ViewPlan]:
        """A plan for each of a sample's images that are not aligned. Each step draws for one after the other."""
        uniforms = _uniforms(seeds, self._most_draws * len(sizes))
        plans = [ViewPlan(Warps.whole(size), []) for size in sizes]
        for planner in self._shared:
            plans = [_after(plan, [planner], uniforms) for plan in plans]
        return plans


def _uniforms(seeds: Sequence[int], count: int) -> Uniforms:
    numbers = np.empty((len(seeds), count))
    if available.why_off():
        # Decoding on the device needs the plan, but no kernel.
        numbers[:] = [[rng.random() for _ in range(count)] for rng in map(random.Random, seeds)]
    else:
        available.native.uniforms(np.array(seeds, np.uint64), numbers)
    return Uniforms(numbers)


def _after(plan: ViewPlan, planners: list[BatchPlanner], uniforms: Uniforms) -> ViewPlan:
    for planner in planners:
        fired = np.full(len(plan.warps.size), planner.p >= 1)
        if 0 < planner.p < 1:
            fired = uniforms.take(1, True)[:, 0] < planner.p
        warps, sizes = plan.warps, []
        for op in (ops := planner.draw(warps.size, uniforms, fired)):
            sizes.append(warps.size)
            warps = op.warp(warps)
        if planner.p < 1:
            pairs = zip(warps, plan.warps, strict=True)
            warps = Warps(*(old if new is old else np.where(fired[:, None], new, old) for new, old in pairs))
        plan = ViewPlan(warps, [*plan.steps, Applied(ops, [*sizes, warps.size], fired)])
    return plan
