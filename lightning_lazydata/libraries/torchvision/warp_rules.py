"""Rules for torchvision's rotation and affine transform, in v1 and v2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2.functional import _geometry as v2

from lightning_lazydata.fields.kinds import Motion
from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.kernels import pillow
from lightning_lazydata.libraries.rules import Form, Rule, require, rule
from lightning_lazydata.libraries.torchvision import draws, tensor_kernels
from lightning_lazydata.libraries.torchvision.geometry_rules import check_fields, checked_fills
from lightning_lazydata.libraries.torchvision.traits import is_v2
from lightning_lazydata.ops.geometry import Border, Size
from lightning_lazydata.ops.replay import Replay


class Warper:
    """Makes the ops that do what torchvision's `affine` and `rotate` do, with one transform's interpolation and fill.

    An image is warped by Pillow's arithmetic or by torch's, as it would be given to the library. A mask is by torch's.
    """

    def __init__(self, transform: Any, form: Form) -> None:
        check_fields(transform, form)
        require(form.fields <= {"mask"})
        self._by_pillow = draws.kernels_for(transform, form) is pillow
        self._filter = draws.pillow_filter(transform.interpolation, nearest_too=True)
        require(self._by_pillow or self._filter == pillow.NEAREST)
        fill, mask_fill = checked_fills(transform, form)
        self._fill, self._border = tuple(np.resize(fill, 3).astype(int).tolist()), Border(mask=mask_fill)
        self._inverse = (v2 if is_v2(transform) else v1)._get_inverse_affine_matrix  # noqa: SLF001

    def affine(
        self, size: Size, angle: float, shift: Sequence[int], scale: float, shear: Sequence[float], centre: Any = None
    ) -> Replay:
        middle = [size[1] * 0.5, size[0] * 0.5]
        centre, rest = centre or middle, (angle, list(shift), scale, list(shear))
        from_middle = [centre[0] - middle[0], centre[1] - middle[1]]
        return self._op(size, self._inverse(from_middle, *rest), pillow.affine, self._inverse(centre, *rest))

    def rotate(self, size: Size, angle: float) -> Replay:
        return self._op(size, self._inverse([0, 0], -(angle % 360), [0, 0], 1, [0, 0]), pillow.rotate, angle)

    def _op(self, size: Size, matrix: Sequence[float], in_pillow: Any, for_pillow: Any) -> Replay:
        def call(array: Array, motion: Motion, partners: Sequence[Array]) -> Array:
            if motion.interpolated:
                kernel, how = (in_pillow, for_pillow) if self._by_pillow else (tensor_kernels.affine, matrix)
                return kernel(array, None, how, self._filter, self._fill)
            array, fill = self._border.widened(array, motion), (int(self._border.fill(motion)[0]),) * 3
            # torch has few kernels for other integers.
            planes = with_channels(array if array.dtype == np.uint8 else array.astype(np.float32))
            made = tensor_kernels.affine(planes, None, matrix, pillow.NEAREST, fill)
            return made.astype(array.dtype, copy=False).reshape(array.shape)

        return Replay(call, size)


@rule(
    "torchvision.RandomRotation",
    {"degrees": 40},
    {"degrees": (0, 360), "interpolation": Mode.BILINEAR, "fill": 77},
    {"degrees": (90, 90), "fill": 255},
)
def _rotation(transform: Any, form: Form) -> Rule:
    require(not transform.expand and transform.center is None)
    warper, uniform = Warper(transform, form), draws.Draws().uniform
    return Rule(lambda size: [warper.rotate(size, uniform(*transform.degrees))])


@rule(
    "torchvision.RandomAffine",
    {"degrees": 30, "translate": (0.1, 0.2), "scale": (0.7, 1.3), "shear": (-10, 10, -5, 5)},
    {"degrees": 0, "translate": (0.1, 0.1), "fill": 77},
    {"degrees": 0, "scale": (0.8, 1.2), "shear": 9, "interpolation": Mode.BILINEAR, "center": (5, 9)},
)
def _affine(transform: Any, form: Form) -> Rule:
    warper, uniform = Warper(transform, form), draws.Draws().uniform
    shears = [(transform.shear or ())[at : at + 2] for at in (0, 2)]

    def draw(size: Size) -> list[Replay]:
        angle, reaches = uniform(*transform.degrees), np.multiply(transform.translate or 0, size[::-1]).tolist()
        shift = [round(uniform(-reach, reach)) if transform.translate else 0 for reach in reaches]
        scale = uniform(*transform.scale) if transform.scale else 1.0
        shear = [uniform(*limits) if limits else 0.0 for limits in shears]
        return [warper.affine(size, angle, shift, scale, shear, transform.center)]

    return Rule(draw)
