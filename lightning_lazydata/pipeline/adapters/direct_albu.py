"""Direct steps for albumentations' colour, blur and dropout transforms.

Each has its transform draw the parameters. The caller draws whether the step fires.
"""

from typing import Any

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import opencv
from lightning_lazydata.pipeline.adapters.batch_planners import NoKernel
from lightning_lazydata.pipeline.ops import Direct

# Each operation of a ColorJitter, with the amount for which it is left out.
_JITTER = (
    ("brightness", opencv.brightness, 1),
    ("contrast", opencv.contrast, 1),
    ("saturation", opencv.saturation, 1),
    ("hue", opencv.hue, 0),
)


def _colour_jitter(transform: Any) -> Direct:
    def run(image: Array, out: Array | None) -> Array:
        drawn = transform.get_params()
        for at in drawn["order"]:
            name, operation, neutral = _JITTER[at]
            if drawn[name] != neutral:
                image = operation(image, out, drawn[name])
        return image

    return run


def _to_grey(transform: Any) -> Direct:
    if transform.method != "weighted_average" or transform.num_output_channels != 3:
        raise NoKernel
    return lambda image, out: opencv.saturation(image, out, 0.0)


def _gaussian_blur(transform: Any) -> Direct:
    def run(image: Array, out: Array | None) -> Array:
        weights = transform.get_params_dependent_on_data({}, {})["kernel"]
        # OpenCV's own filter is as fast as a kernel with the same roundings can be.
        return np.asarray(cv2.sepFilter2D(image, -1, weights, weights))

    return run


def _coarse_dropout(transform: Any) -> Direct:
    if transform.fill not in range(256):
        raise NoKernel

    def run(image: Array, out: Array | None) -> Array:
        holes = transform.get_params_dependent_on_data({"shape": image.shape}, {})["holes"].tolist()
        image = image if image is out else image.copy()
        for left, top, right, bottom in holes:
            image[top:bottom, left:right] = transform.fill
        return image

    return run


#: By the name of the class: what makes its direct step, and the arguments of an example to compare that with.
MAKERS: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "ColorJitter": (_colour_jitter, ()),
    "ToGray": (_to_grey, ()),
    "GaussianBlur": (_gaussian_blur, ()),
    "CoarseDropout": (_coarse_dropout, ()),
}
