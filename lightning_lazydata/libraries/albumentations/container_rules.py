"""Rules for albumentations' containers. Each draws which of its transforms run, and those take their own way."""

from typing import Any

import albumentations as A
import numpy as np

from lightning_lazydata.libraries.albumentations.traits import leaves
from lightning_lazydata.libraries.rules import Choice, Form, require, rule


def _only_paints(container: Any) -> bool:
    return all(isinstance(leaf, A.ImageOnlyTransform) for leaf in leaves(container))


def _check(container: Any, form: Form, runs_one: bool = True) -> None:
    """Raises Unsupported if its transforms, run as steps of their own, would not give what they give inside it."""
    # The library rounds boxes and marks lost keypoints once for the whole container.
    require(runs_one or not form.has_coordinates or _only_paints(container))
    # On other dtypes, the library's call converts to floats once for the whole container.
    require(form.dtype in (np.uint8, np.float32))
    require("scaled" not in form.fields or _only_paints(container))


@rule(
    "albumentations.OneOf",
    lambda kind: kind([A.VerticalFlip(p=0.2), A.InvertImg()]),
    lambda kind: kind([A.Sharpen(), kind([A.ColorJitter(), A.RandomCrop(9, 9)]), A.NoOp(p=0)], p=1),
)
def _one_of(container: Any, form: Form) -> Choice:
    _check(container, form)
    # What `Generator.choice` does with one number, which there takes 20 microseconds.
    ends = np.cumsum(container.transforms_ps)

    def draw(forced: bool) -> list[int]:
        if not (len(ends) and (forced or container.py_random.random() < container.p)):
            return []
        return [int((ends / ends[-1]).searchsorted(container.random_generator.random(), "right"))]

    return Choice(draw, forces=True)


def _three() -> list[Any]:
    return [A.RandomGamma(), A.Transpose(), A.Sharpen(p=0.8)]


@rule("albumentations.OneOrOther", lambda kind: kind(*_three()[:2]))
def _one_or_other(container: Any, form: Form) -> Choice:
    _check(container, form)
    return Choice(lambda forced: [0 if container.py_random.random() < container.p else -1], forces=True)


@rule("albumentations.SomeOf", lambda kind: kind(_three(), 2, p=0.8), lambda kind: kind(_three(), 4, replace=True))
@rule("albumentations.RandomOrder", lambda kind: kind(_three(), 3))
def _some_of(container: Any, form: Form) -> Choice:
    _check(container, form, runs_one=False)
    return Choice(lambda forced: container._get_idx().tolist() if container.py_random.random() < container.p else [])  # noqa: SLF001


@rule("albumentations.Sequential", lambda kind: kind(_three()), lambda kind: A.OneOf([kind(_three(), p=0.1)]))
@rule("albumentations.Compose", lambda kind: kind(_three(), p=0.7))
def _in_turn(container: Any, form: Form) -> Choice:
    _check(container, form, runs_one=False)
    every = range(len(container.transforms))
    return Choice(lambda forced: every if forced or container.py_random.random() < container.p else ())
