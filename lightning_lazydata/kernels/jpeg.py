"""Decodes only the part of a cached JPEG that is needed."""

from collections.abc import Sequence

from lightning_lazydata.fields.sample import Array, LazyImage
from lightning_lazydata.kernels import available, checks


def decode_around(image: LazyImage, corner: Sequence[int], size: Sequence[int]) -> tuple[Array, int, int]:
    """At least the pixels of a window, and the top and left of what was decoded."""
    box = corner[0], corner[0] + size[0], corner[1], corner[1] + size[1]
    cut = available.native.cut_jpeg(image.stored, *box) if checks.JPEG_TILES else None
    data, top, left = cut or (image.stored, 0, 0)
    return image.decode(data), top, left
