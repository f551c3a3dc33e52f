"""Direct steps, which do what a library's transform does to a uint8 RGB array, without calling it.

A direct step draws the transform's parameters from the same generator in the same order, and calls the operations in
`kernels`. A new version of a library could draw in another way, so on first use an example of each class is run both
ways, and a class that differs is left to its library.
"""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_lazydata.errors import warn
from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.pipeline.adapters import albu, direct_albu, direct_timm, direct_vision, vision
from lightning_lazydata.pipeline.adapters.albu_runner import AlbumentationsRunner
from lightning_lazydata.pipeline.adapters.batch_planners import NoKernel
from lightning_lazydata.pipeline.ops import Direct
from lightning_lazydata.pipeline.rng import StageRng, globals_kept, seed_globals
from lightning_lazydata.pipeline.step import Step

#: By the top-level module of a transform's class. A subclass in the user's own module has no direct step.
MAKERS = {"albumentations": direct_albu.MAKERS, "torchvision": direct_vision.MAKERS, "timm": direct_timm.MAKERS}
_TRIAL_SHAPE, _TRIALS = (24, 40, 3), 8


def direct_step(step: Step) -> tuple[Direct, list[str]] | None:
    """The step's direct form if it has one, and the names of the transforms inside it that are still called."""
    name = vision.stock_name(step.transform)
    # On tensors, torchvision has other arithmetic.
    if step.takes not in (("float",) if name == "Normalize" else ("keywords", "pil")):
        return None
    if albu.further_fields(step.transform) or any(map(_is_hooked, vision.nested(step.transform))):
        return None
    if name == "RandomApply":
        return _random_apply(step)
    if albu.stock_name(step.transform) == "OneOf":
        return _one_of(step.transform)
    if (direct := _checked(step.transform)) is None:
        return None
    return _when_it_fires(step.transform, direct), []


def _is_hooked(transform: Any) -> bool:
    return any(getattr(transform, hooks, None) for hooks in ("_forward_hooks", "_forward_pre_hooks"))


def _when_it_fires(transform: Any, direct: Direct) -> Direct:
    if not albu.is_transform(transform):
        return direct
    return lambda image, out: direct(image, out) if transform.should_apply() else image


def _random_apply(step: Step) -> tuple[Direct, list[str]]:
    transforms = list(step.transform.transforms)
    # A stage seeds only torch for a direct step of torchvision, so another library's transform in it is called.
    directs = list(filter(None, map(_checked, filter(vision.stock_name, transforms))))
    if len(directs) < len(transforms):
        # They are called as the container would call them, but no PIL image is made unless it fires.
        call = vision.TorchvisionRunner(Step(step.name, functools.reduce(vision.in_turn, transforms), step.takes))
        inner = direct_vision.random_apply(step.transform, lambda image, out: call({"image": image})["image"])
        return inner, [type(transform).__name__ for transform in transforms]

    def in_turn(image: Array, out: Array | None) -> Array:
        for direct in directs:
            image = direct(image, out)
        return image

    return direct_vision.random_apply(step.transform, in_turn), []


def _one_of(container: Any) -> tuple[Direct, list[str]] | None:
    directs = list(map(_checked, container.transforms))
    if not any(directs):
        return None

    def run(image: Array, out: Array | None) -> Array:
        if not container.py_random.random() < container.p:
            return image
        at: int = container.random_generator.choice(len(directs), p=container.transforms_ps)
        if direct := directs[at]:
            return direct(image, out)
        return with_channels(container.transforms[at](force_apply=True, image=image)["image"])

    return run, [type(t).__name__ for t, direct in zip(container.transforms, directs, strict=True) if not direct]


def _checked(transform: Any) -> Direct | None:
    kind: type = type(transform)
    entry: tuple[Callable[[Any], Direct], Any] | None
    entry = MAKERS.get(kind.__module__.partition(".")[0], {}).get(kind.__name__)
    if entry and _agrees(kind, *entry):
        # An argument that a direct step does not expect is left for the library to use or to refuse.
        with contextlib.suppress(NoKernel, TypeError, ValueError):
            return entry[0](transform)
    return None


@functools.cache
def _agrees(kind: type, make: Callable[[Any], Direct], example: Any) -> bool:
    """Whether an example of the class gives the same pixels both ways, and leaves the same numbers for later steps."""
    rng, image = StageRng(), np.random.default_rng(0).integers(0, 256, _TRIAL_SHAPE, np.uint8)

    def outcome(run: Callable[[], Array], seed: int) -> tuple[Any, ...]:
        rng.reseed(seed)
        seed_globals(seed)
        result = run()
        later = random.random(), np.random.random(), torch.rand(1).item()
        return result.shape, result.tobytes(), rng.python.random(), rng.numpy.random(), *later

    with globals_kept(), contextlib.suppress(Exception):
        transform = example(kind) if callable(example) else kind(*example)
        direct = _when_it_fires(transform, make(transform))
        library: Any = (
            AlbumentationsRunner(Step("", transform, "keywords"), rng)
            if albu.is_transform(transform)
            else vision.TorchvisionRunner(Step("", transform, vision.form(transform, "pil")))
        )
        ways = (lambda: direct(image, None), lambda: library({"image": image})["image"])
        if all(outcome(ways[0], seed) == outcome(ways[1], seed) for seed in range(_TRIALS)):
            return True
    warn(f"This version of {kind.__module__}.{kind.__name__} differs from its kernel, which is off. Batches are right.")
    return False
