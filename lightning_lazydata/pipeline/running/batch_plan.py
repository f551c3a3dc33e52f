"""Draws a stage's ops for a whole batch at once, and folds them into the form that the compiled kernels carry out."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import available, checks
from lightning_lazydata.kernels.resizing import LINEAR
from lightning_lazydata.kernels.warp import Warps
from lightning_lazydata.libraries.rules import BatchOp, Form, Rule, Unsupported, require
from lightning_lazydata.ops.annotations import StepEnd
from lightning_lazydata.ops.geometry import Border, Crop, Filters, Pad, Resize
from lightning_lazydata.pipeline.running.node import Node
from lightning_lazydata.seeds import Uniforms

# A size that any crop fits. A rule draws the same kinds of op for every size.
_TRIAL_SIZE = np.array([[1 << 20, 1 << 20]])


class ViewPlan(NamedTuple):
    """The plan of one view of every sample."""

    warps: Warps
    #: The ops that the warps were folded from, by which boxes and keypoints are moved.
    ops: list[BatchOp | StepEnd]


class _BatchStep(NamedTuple):
    node: Node
    rule: Rule
    #: The ops that it drew for a trial.
    ops: Sequence[BatchOp]


class BatchPlanner:
    """Plans batches for a stage whose steps all fold into `Warps`. For any other, making one raises Unsupported."""

    def __init__(self, nodes: Sequence[Node], form: Form) -> None:
        self._form = form
        #: How the stage resizes and pads. It has one way of each.
        self.filters: Filters | None = None
        self.border: Border | None = None
        at = next((at for at, node in enumerate(nodes) if node.views), len(nodes))
        self.has_views = at < len(nodes)
        require(not (self.has_views and form.fields), "only the image can have views")
        self._shared = self._steps(nodes[:at], [])
        self._views = [self._steps(view, self._shared) for view in (nodes[at].views if self.has_views else [[]])]
        self._later = self._steps(nodes[at + 1 :], [step for steps in (self._shared, *self._views) for step in steps])
        every = self._shared + [step for view in self._views for step in view + self._later]
        sources = {step.node.traits.generators for step in every}
        #: Whether the steps draw from torch's generator, and not from Python's.
        self._from_torch = "torch" in sources
        require(len(sources) < 2, "its steps draw from two generators")
        require(not self._from_torch or bool(checks.TORCH_DRAWS), "only a kernel draws torch's numbers for a batch")
        self._most_draws = sum(1 + step.rule.most_draws for step in every)

    def _steps(self, nodes: Sequence[Node], earlier: list[_BatchStep]) -> list[_BatchStep]:
        steps: list[_BatchStep] = []
        for node in nodes:
            try:
                steps.append(self._step(node, [op for step in earlier + steps for op in step.ops]))
            except Unsupported as reason:
                raise Unsupported(f"{node.step.name}: {reason}") from None
        return steps

    def _step(self, node: Node, earlier: list[BatchOp]) -> _BatchStep:
        rule = node.rule_for(self._form)
        if not isinstance(rule, Rule) or rule.draw_many is None:
            raise Unsupported(str(rule) if isinstance(rule, Unsupported) else "it has no kernel for whole batches")
        ops = rule.draw_many(_TRIAL_SIZE, Uniforms(np.full((1, rule.most_draws), 0.5)), np.ones(1, bool))
        for op in ops:
            if isinstance(op, Resize):
                require(op.filters.image == LINEAR, "only INTER_LINEAR has a kernel")
                only_crops = all(isinstance(other, Crop) for other in earlier)
                require(only_crops, "a kernel resizes only before any flip, pad or other resize")
                self.filters = op.filters
            elif isinstance(op, Pad):
                require(op.border.mode == cv2.BORDER_CONSTANT, "only constant padding has a kernel")
                are_levels = all(value in range(256) for value in np.ravel(op.border.image))
                is_id = np.ndim(op.border.mask) == 0 and bool(np.mod(op.border.mask, 1) == 0)
                require(are_levels and is_id, "a kernel pads only with whole numbers from 0 to 255")
                require(self.border in (None, op.border), "a kernel pads with one value only")
                self.border = op.border
        return _BatchStep(node, rule, ops)

    def plan(self, sizes: Array, seeds: Sequence[int]) -> list[ViewPlan]:
        """Makes every random draw for images of these heights and widths. There is one plan unless it has `Views`."""
        uniforms = _uniforms(seeds, self._most_draws, self._from_torch)
        shared = _after(ViewPlan(Warps.whole(sizes), []), self._shared, uniforms)
        views = [_after(shared, steps, uniforms) for steps in self._views]
        for step in self._later:
            views = [_after(view, [step], uniforms) for view in views]
        return views

    def plan_unaligned(self, sizes: Sequence[Array], seeds: Sequence[int]) -> list[ViewPlan]:
        """A plan for each image of a sample, where they do not share draws. Each step draws for them in turn."""
        uniforms = _uniforms(seeds, self._most_draws * len(sizes), self._from_torch)
        plans = [ViewPlan(Warps.whole(size), []) for size in sizes]
        for step in self._shared:
            plans = [_after(plan, [step], uniforms) for plan in plans]
        return plans


def _uniforms(seeds: Sequence[int], count: int, from_torch: bool) -> Uniforms:
    numbers = np.empty((len(seeds), count))
    if from_torch or checks.PYTHON_DRAWS:
        available.native.uniforms(np.array(seeds, np.uint64), numbers, from_torch)
    elif count:
        # `random()` makes its 53 bits of the top 27 and 26 of two words. Asking for all words at once saves the calls.
        drawn = b"".join([random.Random(seed).randbytes(8 * count) for seed in seeds])
        words = np.frombuffer(drawn, "<u4").reshape(*numbers.shape, 2)
        numbers[:] = ((words[..., 0] >> 5) * 2.0**26 + (words[..., 1] >> 6)) / 2**53
    return Uniforms(numbers)


def _after(plan: ViewPlan, steps: list[_BatchStep], uniforms: Uniforms) -> ViewPlan:
    """The plan after more steps. A sample on which a step does not fire keeps its warp."""
    for node, rule, _ in steps:
        assert rule.draw_many and node.end
        p, warps = node.traits.p, plan.warps
        fired = uniforms.take(1, True)[:, 0] < p if 0 < p < 1 else np.full(len(warps.size), p >= 1)
        for op in (ops := rule.draw_many(warps.size, uniforms, fired)):
            warps = op.fold(warps)
        if p < 1:
            pairs = zip(warps, plan.warps, strict=True)
            warps = Warps(*(old if new is old else np.where(fired[:, None], new, old) for new, old in pairs))
        plan = ViewPlan(warps, [*plan.ops, *ops, node.end._replace(fired=fired[:, None])])
    return plan
