"""`Stage`: runs a list of steps on one sample."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_lazydata.errors import LazyDataError, StepError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import LazyImage, Sample
from lightning_lazydata.fingerprint.generators import held_generators
from lightning_lazydata.kernels import available
from lightning_lazydata.libraries.interface import deepcopy_memo, pad_masks_with, traits_of, use_generators
from lightning_lazydata.libraries.rules import Form, Unsupported
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.ops.annotations import fit_boxes_to_masks
from lightning_lazydata.pipeline.checks.alignment import check_mask_sizes, first_mover, refuse_fields_left_behind
from lightning_lazydata.pipeline.checks.rule_check import checked_rule
from lightning_lazydata.pipeline.running.batch_plan import BatchPlanner
from lightning_lazydata.pipeline.running.draft import Draft
from lightning_lazydata.pipeline.running.node import Context, Node
from lightning_lazydata.pipeline.tokenize import Tokenize
from lightning_lazydata.pipeline.views import every_step, is_function
from lightning_lazydata.seeds import GLOBALS, StageRng, globals_kept, seed_globals


class Stage:
    """Runs steps on one sample, with its own copy of them and its own generators. `name` is fixed, train or eval.

    With `fast=False`, every step is run by its library.
    """

    def __init__(self, steps: Sequence[Step], name: str, schema: Schema | None = None, fast: bool = True) -> None:
        self.rng = StageRng()
        self.steps = copy.deepcopy(tuple(steps), deepcopy_memo(every_step(steps), self.rng))
        self.name, self._fast, self.schema = name, fast, dataclasses.replace(schema or Schema())
        inner = [(step, traits_of(step)) for step in every_step(self.steps)]
        for step, _ in inner:
            use_generators(step, self.rng)
            pad_masks_with(step, self.schema.ignore_index)
        users = [step.transform for step, traits in inner if traits.generators != "stage" and not _draws_nothing(step)]
        self._uses_globals = bool(users)
        # Seeding every generator takes as long as a resize.
        self._uses_only_torch = {traits.generators for _, traits in inner} == {"torch"}
        self._held = held_generators(users, but=(self.rng.python, self.rng.numpy))
        find_rule = checked_rule if fast and not available.libraries_only() else None
        self.nodes = [Node(step, Context(self.schema, self.rng, self._held, find_rule)) for step in self.steps]
        self._planners: dict[Form, BatchPlanner | str] = {}

        #: The other samples that steps need, by the field in which they look for them.
        self.partners = {name: need for _, traits in inner for name, need in traits.partners.items()}
        #: The fields that steps only read, such as FDA's reference images.
        self.metadata_fields = frozenset(name for node in self.nodes for name in node.traits.metadata_fields)
        #: Whether a step may look at fields other than the image and what moves with it.
        self.sees_every_field = any(step.takes == "sample" or traits.extra_fields for step, traits in inner)
        #: Whether a step may swap left and right.
        self.may_mirror = any(node.traits.mirrors for node in self.nodes)
        self.resize_plan = self.nodes[0].traits.resize_plan if self.nodes else None
        #: Whether a step may cut or warp objects, after which their boxes follow their masks.
        self.cuts = any(node.traits.cuts for node in self.nodes)
        # For each function, the next step that moves the image. A field that the function adds has to follow that.
        self._next_mover = {
            step.name: first_mover(self.steps[at + 1 :], name, self.schema)
            for at, step in enumerate(self.steps)
            if is_function(step)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, (self.steps, self.name, self.schema, self._fast)

    def with_steps(self, steps: Sequence[Step]) -> "Stage":
        """A stage for the same fields that runs other steps."""
        return Stage(steps, self.name, self.schema)

    def planner(self, form: Form) -> BatchPlanner:
        """What draws the stage for whole batches of such samples. Raises Unsupported if nothing can."""
        if form not in self._planners:
            try:
                self._planners[form] = BatchPlanner(self.nodes, form)
            except Unsupported as reason:
                self._planners[form] = str(reason)
        if isinstance(found := self._planners[form], str):
            raise Unsupported(found)
        return found

    @property
    def generators(self) -> list[Any]:
        """Every generator that a step could draw from."""
        return [self.rng.python, self.rng.numpy, *GLOBALS, *self._held]

    def isolated(self) -> contextlib.AbstractContextManager[None]:
        """A context for calls, which restores the caller's Python, NumPy and torch random state afterwards."""
        return globals_kept(self._held) if self._uses_globals else contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        """Seeds the generators that its steps draw from."""
        if self._uses_only_torch:
            torch.default_generator.manual_seed(seed)
            return
        self.rng.reseed(seed)
        if self._uses_globals:
            seed_globals(seed, self._held)

    def __call__(self, sample: Sample, seed: int, any_strides: bool = False) -> Sample:
        """The sample after the steps, in a new dict. Its arrays may be views of the given ones, which never change.

        With `any_strides`, the image may be a flipped or transposed view.
        """
        draft, step = Draft(dict(sample), self.schema), ""
        if self.nodes:
            self.seed(seed)
        try:
            for node in self.nodes:
                step = node.step.name
                self._run(node, draft)
            return draft.result(any_strides)
        except (LazyDataError, MemoryError):
            raise
        except Exception as error:
            raise self._failure(step, draft, error) from error

    def _run(self, node: Node, draft: Draft) -> None:
        """Runs a step. After the user's code it checks that fields line up, and after a cut it fits boxes to masks."""
        traits = node.traits
        fits_boxes = (traits.cuts or traits.trims_boxes) and "masks" in draft.sample and "boxes" in draft.sample
        may_misalign = traits.is_opaque and (
            node.step.name in self._next_mover or not self.schema.spatial.isdisjoint(draft.sample)
        )
        if not (fits_boxes or may_misalign):
            return node.run(draft)
        if fits_boxes and traits.repeats_unboxed:
            raise ValueError(
                "its border repeats objects in their masks and gives the copies no boxes; set border_mode=0, or "
                "reflect with Pad or Affine"
            )
        draft.restart(given := draft.result())
        node.run(draft)
        made = draft.result()
        check_mask_sizes(given, made, f"data.pipeline.{self.name}.{node.step.name}", self.schema)
        if mover := self._next_mover.get(node.step.name):
            refuse_fields_left_behind(made, *mover)
        fits_all = bool(traits.warping) or traits.trims_boxes
        draft.restart(fit_boxes_to_masks(given, made, fits_all) if fits_boxes else made)

    def _failure(self, step: str, draft: Draft, error: Exception) -> StepError:
        image, given = draft.sample.get("image"), "a sample"
        if isinstance(image, np.ndarray | LazyImage):
            shape = (*draft.size, image.shape[-1]) if draft.form and not draft.running else image.shape
            given = f"a {image.dtype} image of shape {shape}"
        fix = "Change the step, or the steps before it."
        if isinstance(error, KeyError) and self.name == "fixed":
            fix = f"Steps in fixed get only {', '.join(draft.sample)}. Move one that needs more to train and eval."
        step = " or ".join(draft.running) or step
        return StepError(f"data.pipeline.{self.name}.{step} failed on {given}: {type(error).__name__}: {error}. {fix}")


def _draws_nothing(step: Step) -> bool:
    return isinstance(step.transform, Tokenize) and not step.transform.runs_user_code
