"""Compares each rule with its library on first use.

A new version of a library could draw or round in another way. So an example of each class is run both ways, and a class
that differs is left to its library.
"""

import functools
import random
from typing import Any, cast

import numpy as np
import torch

from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.kernels import available, checks
from lightning_lazydata.libraries.interface import use_generators
from lightning_lazydata.libraries.rules import RULES, MakeRule, Unsupported, rule_of
from lightning_lazydata.libraries.step import Step, Takes, Traits
from lightning_lazydata.pipeline.running.draft import Draft, form_of
from lightning_lazydata.pipeline.running.node import Context, Node
from lightning_lazydata.seeds import StageRng, globals_kept, seed_globals

_TRIAL_SHAPE, _TRIALS = (24, 40, 3), 8
# What a rule raises when its library has renamed an attribute or changed a signature.
_CHANGED_INTERFACE = (AttributeError, LookupError, TypeError, ValueError)


def checked_rule(step: Step, traits: Traits) -> MakeRule | None:
    """The function that makes the step's rule, if its class has one that agrees with the library."""
    make, kind = rule_of(step, traits), cast(type, type(step.transform))
    return make if make and _agrees(traits.rule_name, kind, step.takes, available.why_absent()) else None


@functools.cache
def _agrees(name: str, kind: type, takes: Takes, without_kernels: str | None) -> bool:
    """`without_kernels` is only a key of the cache, since rules run other code then."""
    with globals_kept():
        try:
            if _same_both_ways(Step(name, RULES[name].example(kind), takes)):
                return True
        except _CHANGED_INTERFACE:
            pass
    checks.report_difference(f"{kind.__module__}.{kind.__name__}")
    return False


def _same_both_ways(step: Step) -> bool:
    """Whether the step gives the same pixels both ways, and leaves the same numbers for later steps."""
    rng, schema = StageRng(), Schema()
    use_generators(step, rng)
    ruled, called = (Node(step, Context(schema, rng, (), find)) for find in (rule_of, None))

    def outcome(node: Node, sample: Sample, seed: int) -> tuple[Any, ...]:
        rng.reseed(seed)
        seed_globals(seed)
        node.run(draft := Draft(sample, schema))
        later = rng.python.random(), rng.numpy.random(), random.random(), np.random.random(), torch.rand(1).item()
        return [(array.shape, array.tobytes()) for array in draft.result().values()], later

    image = np.random.default_rng(0).integers(0, 256, _TRIAL_SHAPE, np.uint8)
    samples: list[Sample] = [{"image": image}, {"image": image, "mask": image[:, :, 0].copy()}]
    samples += [{"image": image / np.float32(255)}] * (step.takes == "float")
    samples = [
        one for one in samples if (form := form_of(one, schema)) and type(ruled.rule_for(form)) is not Unsupported
    ] or [{"image": image, "boxes": np.array([[9, 6, 20, 14]], np.float32)}] * (step.takes == "keywords")
    trials = enumerate((samples * _TRIALS)[:_TRIALS])
    return all(outcome(ruled, sample, seed) == outcome(called, sample, seed) for seed, sample in trials)
