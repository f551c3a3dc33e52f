"""Carries out a table of `Warps` on uint8 images, straight into a batch's arrays: by the kernel, or by OpenCV."""

from collections.abc import Sequence

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import available
from lightning_lazydata.kernels.resizing import LINEAR, resize
from lightning_lazydata.kernels.store import FLIP_CODES, Scaling, kernel_constants, write_image


def by_kernel(
    images: Sequence[Array],
    outs: Sequence[Array],
    table: Array,
    fill: tuple[int, ...],
    scaling: Scaling | None,
    streaming: bool = False,
) -> None:
    """`outs` are channels x height x width, in either memory order. `streaming` writes past the CPU's cache."""
    available.native.warp_images(images, outs, table, fill, kernel_constants(scaling), streaming)


def by_opencv(
    images: Sequence[Array],
    outs: Sequence[Array],
    table: Array,
    fill: tuple[int, ...],
    scaling: Scaling | None,
    streaming: bool = False,
) -> None:
    """Gives the same bytes as `by_kernel`."""
    for image, out, (down, across) in zip(images, outs, table.tolist(), strict=True):
        top, height, scaled_height, first_row, rows, flips_rows, above, full_height = down
        left, width, scaled_width, first_column, columns, flips_columns, before, full_width = across
        is_direct = scaling is None and out.strides[::2] == (1, len(out))
        made = out.transpose(1, 2, 0) if is_direct else np.empty((full_height, full_width, len(out)), np.uint8)
        if not (rows and columns):
            part, rows, columns, above, before = np.full_like(made[:1, :1], fill[: len(out)]), 1, 1, 0, 0
        elif scaled_height == height and scaled_width == width:
            top, left = top + first_row, left + first_column
            part = image[top : top + rows, left : left + columns]
        else:
            window, kept = image[top : top + height, left : left + width], ((first_row, first_column), (rows, columns))
            part = resize(window, (scaled_height, scaled_width), LINEAR, kept)
        below, after = full_height - above - rows, full_width - before - columns
        # The flip comes last, since memory is read fastest in order and a flip in place then costs little.
        above, below = (below, above) if flips_rows else (above, below)
        before, after = (after, before) if flips_columns else (before, after)
        cv2.copyMakeBorder(part, above, below, before, after, cv2.BORDER_CONSTANT, made, fill)
        if flips_rows or flips_columns:
            cv2.flip(made, FLIP_CODES[flips_rows, flips_columns], made)
        if not is_direct:
            write_image(made, out, scaling, streaming)
