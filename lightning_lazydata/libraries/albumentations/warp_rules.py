"""Rules for albumentations' affine transforms. Each has its transform draw the matrices."""

import warnings
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from lightning_lazydata.libraries.albumentations.geometry_rules import border_of, drawn, filters_of
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.ops.affine import Affine
from lightning_lazydata.ops.geometry import Size

_IDENTITY = np.eye(3)
# The library skips a matrix that `np.allclose` finds equal to the identity.
_NEGLIGIBLE = 1e-8 + 1e-5 * _IDENTITY


def _without_warning(kind: Any) -> Any:
    """Makes a transform whose constructor advises using another."""
    with warnings.catch_warnings(action="ignore"):
        return kind()


@rule(
    "albumentations.Affine",
    {"scale": (0.7, 1.3), "rotate": (-40, 40), "shear": (-9, 9), "translate_percent": (-0.2, 0.2), "p": 0.8},
    {"scale": {"x": (-1, -1), "y": (1, 2)}, "fill": 77, "fill_mask": -100, "fit_output": True, "p": 1},
    {"translate_px": (-1, 1), "border_mode": cv2.BORDER_REFLECT_101, "interpolation": cv2.INTER_CUBIC},
)
@rule("albumentations.ShiftScaleRotate", _without_warning)
@rule("albumentations.SafeRotate", {"limit": 40})
@rule("albumentations.Rotate", {"fill": (1, 2, 3), "fill_mask": 255}, {"border_mode": cv2.BORDER_REPLICATE, "p": 1})
def _affine(transform: Any, form: Form) -> Rule:
    require("scaled" not in form.fields and not getattr(transform, "crop_border", False))
    require(transform.rotate_method == "largest_box" or "boxes" not in form.fields)
    filters, border = filters_of(transform), border_of(transform, form)

    def draw(size: Size) -> Sequence[Affine]:
        params = drawn(transform, size)
        if (np.abs(params["matrix"] - _IDENTITY) <= _NEGLIGIBLE).all():
            return ()
        made = tuple(round(side) for side in params.get("output_shape", size)[:2])
        return [Affine(params["matrix"], params["bbox_matrix"], made, filters, border)]

    return Rule(draw)
