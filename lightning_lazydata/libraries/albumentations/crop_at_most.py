"""A centre crop that neither pads nor refuses a small image, which albumentations lacks."""

from typing import Any

import albumentations as A
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.libraries.rules import Form, Rule, rule
from lightning_lazydata.ops.geometry import Crop, Size


class CenterCropAtMost(A.CenterCrop):  # type: ignore[misc]
    """Leaves a side whole that is shorter than the crop. In a config, it is `CenterCrop` with `at_most: true`."""

    def crop(self, size: Array) -> Crop:
        """The op for an image of this size, or for a batch with a row for each size."""
        window = np.minimum(size, (self.height, self.width))
        return Crop((size - window) // 2, window)

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        (top, left), (height, width) = np.array(self.crop(np.array(params["shape"][:2]))).tolist()
        return {"crop_coords": (left, top, left + width, top + height), "pad_params": None}


@rule("albumentations.CenterCropAtMost", {"height": 30, "width": 17})
def _crop_at_most(transform: CenterCropAtMost, form: Form) -> Rule:
    def draw(size: Size) -> list[Crop]:
        return [Crop(*(tuple(numbers.tolist()) for numbers in transform.crop(np.array(size))))]

    return Rule(draw, lambda size, uniforms, fired: [transform.crop(size)])
