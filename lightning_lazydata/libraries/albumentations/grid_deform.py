"""`GridElasticDeform` with a fill for masks, which albumentations' own lacks."""

from typing import Any

import albumentations as A
import numpy as np

from lightning_lazydata.fields.sample import Array


class GridElasticDeform(A.GridElasticDeform):  # type: ignore[misc]
    """Gives a mask `fill_mask` in the gaps between the warped cells, where the library leaves class 0."""

    fill_mask: float = 0

    @classmethod
    def convert(cls, transform: Any) -> None:
        """Makes our private copy of the library's transform one of this class."""
        transform.__class__ = cls
        # The library has looked its methods up already.
        transform._key2func["mask"] = transform.apply_to_mask  # noqa: SLF001

    def apply_to_mask(self, mask: Array, **params: Any) -> Array:
        warped: Array = super().apply_to_mask(mask, **params)
        warped[super().apply_to_mask(np.ones(mask.shape, np.uint8), **params) == 0] = self.fill_mask
        return warped
