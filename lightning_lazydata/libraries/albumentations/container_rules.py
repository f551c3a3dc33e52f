"""Rules for albumentations' containers. Each draws which of its transforms run, and those take their own way."""

from typing import Any

import albumentations as A
import numpy as np

from lightning_lazydata.libraries.albumentations.traits import leaves
from lightning_lazydata.libraries.rules import Choice, Form, require, rule


def _check(container: Any, form: Form) -> None:
    # On other dtypes, the library's call converts to floats once for the whole container.
    require(form.dtype in (np.uint8, np.float32))
    require("scaled" not in form.fields or all(isinstance(leaf, A.ImageOnlyTransform) for leaf in leaves(container)))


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
