"""`Node`: one step, ready to run. It draws ops by its rule if it has one for the sample, and else calls its library."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.fields.frames import is_stack
from lightning_lazydata.fields.kinds import Schema, check_axes
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.libraries.containers import children
from lightning_lazydata.libraries.interface import call_of, traits_of
from lightning_lazydata.libraries.rules import Choice, Form, MakeRule, Rule, Unsupported, rule_of
from lightning_lazydata.libraries.step import Call, Step, Traits, refuse_sliver
from lightning_lazydata.ops.annotations import StepEnd
from lightning_lazydata.ops.apply import Misfit, Op
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.planes import on_each_plane
from lightning_lazydata.ops.simplify import PixelOp
from lightning_lazydata.pipeline.checks.alignment import channels_last
from lightning_lazydata.pipeline.running.draft import Draft
from lightning_lazydata.pipeline.running.each_image import Repeater
from lightning_lazydata.pipeline.running.followers import call_with_followers
from lightning_lazydata.pipeline.views import Views
from lightning_lazydata.seeds import GLOBALS, StageRng


class Context(NamedTuple):
    """What the nodes of a stage share."""

    schema: Schema
    rng: StageRng
    #: The generators that users' code holds.
    held: Sequence[Any]
    #: Looks up a step's rule. If it is None, every step is called in its library.
    find_rule: Callable[[Step, Traits], MakeRule | None] | None


class Node:
    """Runs one step on drafts."""

    def __init__(self, step: Step, context: Context) -> None:
        self.step, self.traits, self._context = step, traits_of(step), context
        #: The op that follows its others, at which boxes are clipped. None if it leaves boxes and keypoints alone.
        self.end = None if self.traits.leaves_annotations else StepEnd(step.takes == "keywords", step.box_limits)
        #: For a `Views`, the nodes of each view.
        self.views: list[list[Node]] = []
        if isinstance(step.transform, Views):
            branches = [[Node(inner, context) for inner in steps] for steps in step.transform.transforms]
            self.views = [
                nodes for nodes, count in zip(branches, step.transform.count, strict=True) for _ in range(count)
            ]
        # A 3-D step has no other way to run.
        find_rule = rule_of if self.traits.is_3d else context.find_rule
        self._make_rule = find_rule and find_rule(step, self.traits)
        self._fires = find_rule and self.traits.fires
        self._rules: dict[Form, Rule | Choice | Unsupported] = {}
        is_container = len(self.traits.parts) > 1
        #: For a container that has a rule, the nodes of its transforms.
        self.children = [
            Node(dataclasses.replace(step, name=type(inner).__name__, transform=inner), context)
            for inner in (children(step.transform) if is_container and self._make_rule else ())
        ]

    def rule_for(self, form: Form) -> Rule | Choice | Unsupported:
        """Its rule for samples of this form, or the reason why it has none."""
        if (found := self._rules.get(form)) is None:
            found = Unsupported("it has no kernel")
            if self._make_rule:
                try:
                    found = self._make_rule(self.step.transform, form._replace(takes=self.step.takes))
                except Unsupported as reason:
                    found = Unsupported(str(reason))
            if isinstance(found, Rule) and form.axes == 3 and not self.traits.is_3d:
                found = found._replace(draw=functools.partial(_drawn_for_planes, found))
            self._rules[form] = found
        return found

    def run(self, draft: Draft, forced: bool = False) -> None:
        """`forced` makes it run whatever its `p`, as inside a OneOf."""
        if (form := draft.form) is None:
            return self._call(draft, forced)
        if self.traits.shorter_side:
            refuse_sliver(draft.size[-2], draft.size[-1], self.traits.shorter_side)
        rule = self.rule_for(form)
        # A warp beside a larger map goes on to its call, which refuses it, even if it would not fire this time.
        if self._fires and not (self.traits.warping and "scaled" in form.fields):
            if not self._fires(forced):
                return draft.add(self.step.name, (), self.end)
            forced = True
        if isinstance(rule, Rule) and rule.draw_by_boxes:
            draft.restart(draft.result())
            draft.add(self.step.name, rule.draw_by_boxes(draft.size, draft.sample["boxes"]), self.end)
        elif isinstance(rule, Rule):
            draft.add(self.step.name, rule.draw(draft.size), self.end)
            if rule.gives:
                draft.restart(draft.result())
        elif isinstance(rule, Choice):
            chosen = [self.children[at] for at in rule.draw(forced)]
            for child in chosen:
                child.run(draft, rule.forces)
            if not any(child.end for child in chosen):
                draft.add(self.step.name, (), self.end)
        else:
            self._call(draft, forced)

    def _call(self, draft: Draft, forced: bool) -> None:
        """Runs it on finished pixels. A sample with several images is taken apart, since a library takes one."""
        draft.restart(sample := draft.result())
        schema = self._context.schema
        if self.traits.is_3d and type(sample.get("image")) is not list:
            reason = self.rule_for(draft.form) if draft.form else "it takes uint8, uint16, int16 or float32"
            raise TypeError(str(reason) if self._make_rule else "give each 3-D transform as a step of its own")

        def alone(one: Sample, log: list[Op] | None = None) -> Sample:
            self.run(own := Draft(one, schema, log), forced)
            return own.result()

        if type(sample.get("image")) is list:
            results = [alone({**sample, "image": view}) for view in sample["image"]]
            made = {**results[0], "image": [result["image"] for result in results]}
        elif self.views:
            made = self._make_views(sample)
        elif self.step.takes != "sample" and schema.axes == 3 and is_stack(sample):
            made = Repeater(alone, self.traits, schema, self._generators).on_planes(sample, draft.log)
        elif self.step.takes != "sample" and any(name in sample for name in schema.images):
            made = Repeater(alone, self.traits, schema, self._generators).on_images(sample, draft.log)
        else:
            made = self._in_library(sample, forced, draft.log)
        draft.restart(made)

    def _make_views(self, sample: Sample) -> Sample:
        if spatial := sorted(self._context.schema.spatial & sample.keys()):
            raise TypeError(f"a mask or boxes cannot follow several views, nor can any field such as {spatial[0]!r}")
        images = []
        for nodes in self.views:
            draft = Draft(sample, self._context.schema)
            for node in nodes:
                node.run(draft)
            images.append(draft.result()["image"])
        return {**sample, "image": images}

    def _in_library(self, sample: Sample, forced: bool, log: list[Op] | None) -> Sample:
        given, schema = sample.get("image"), self._context.schema
        if self.step.takes != "sample":
            check_axes(sample, schema.named, 2)
        if isinstance(given, np.ndarray):
            refuse_sliver(given.shape[0], given.shape[1], self.traits.shorter_side)
            needs_fit = self.traits.moves and not self.traits.only_resizes
            if needs_fit and "mask" in sample and sample["mask"].shape[:2] != given.shape[:2]:
                raise Misfit("mask", sample["mask"], given.shape[:2])
        if self.step.takes == "sample" or self.traits.leaves_annotations:
            made = self._library(sample, None, forced)
        else:
            made = call_with_followers(self._library, self.traits, sample, schema, forced, log)
        if self.traits.is_opaque and isinstance(given, np.ndarray) and "image" in made:
            made["image"] = channels_last(given, made["image"])
        return made

    @functools.cached_property
    def _library(self) -> Call:
        schema, rng, held, _ = self._context
        return call_of(self.step, self.traits, schema, rng, held)

    @functools.cached_property
    def _generators(self) -> list[Any]:
        _, rng, held, _ = self._context
        return [rng.python, rng.numpy, *(() if self.traits.generators == "stage" else (*GLOBALS, *held))]


def _drawn_for_planes(rule: Rule, size: Size) -> Sequence[PixelOp]:
    """One draw of a rule for images, as ops for every slice or frame of a stack."""
    return on_each_plane(rule.draw(size[1:]), size)


def ways(nodes: Sequence[Node], form: Form | None) -> list[tuple[str, bool]]:
    """The name of each transform in the nodes, and whether it runs by a rule for samples of this form."""
    found: list[tuple[str, bool]] = []
    for node in nodes:
        rule = form and node.rule_for(form)
        if node.views:
            found += [way for view in node.views for way in ways(view, form)]
        elif isinstance(rule, Choice):
            found += ways(node.children, form)
        else:
            found.append((node.step.name, isinstance(rule, Rule)))
        if isinstance(rule, Rule) and rule.gives:
            form = rule.gives
    return found
