"""Makes the ops that were drawn for one image into ops for every slice of a volume, or every frame of a clip."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_lazydata.fields.kinds import IMAGE, Motion
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.store import copy_to, with_dense_rows
from lightning_lazydata.ops.annotations import StepEnd
from lightning_lazydata.ops.apply import Op, move_field
from lightning_lazydata.ops.geometry import Aligned, Crop, Flip, Pad, Resize, Size, Transpose
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.replay import Replay
from lightning_lazydata.ops.simplify import PixelOp, size_after


def on_each_plane(drawn: Sequence[Op], size: Size) -> Sequence[PixelOp]:
    """The ops for a stack of this size that do these to each of its planes."""
    ops = [op for op in drawn if not isinstance(op, StepEnd)]
    geometry = [op for op in ops if not isinstance(op, Paint)]
    lifted = _with_depth(geometry, size[0])
    if lifted is not None and all(isinstance(op, Crop | Flip | Transpose) for op in ops):
        # These give views, and so cost nothing.
        return lifted
    if not geometry:
        return [Paint(_painted_stack, (ops,), all(op.is_pointwise for op in ops if isinstance(op, Paint)))]
    return [Replay(functools.partial(_moved_stack, ops, size[1:]), (size[0], *size_after(ops, size[1:])), lifted)]


def _with_depth(ops: Sequence[PixelOp], depth: int) -> list[Aligned] | None:
    """The same geometry with a first axis that stays as it is. None if the ops warp the planes."""
    lifted: list[Aligned] = []
    for op in ops:
        if isinstance(op, Crop):
            lifted.append(Crop((0, *op.corner), (depth, *op.size)))
        elif isinstance(op, Pad):
            lifted.append(Pad((0, *op.before), (0, *op.after), op.border))
        elif isinstance(op, Flip):
            lifted.append(Flip((0, *op.axes)))
        elif isinstance(op, Transpose):
            lifted.append(Transpose((0, *(axis + 1 for axis in op.order))))
        elif isinstance(op, Resize):
            lifted.append(Resize((depth, *op.size), op.filters))
        elif isinstance(op, Replay) and op.ops is not None and (inner := _with_depth(op.ops, depth)) is not None:
            lifted += inner
        else:
            return None
    return lifted


def _moved_stack(ops: Sequence[PixelOp], size: Size, stack: Array, motion: Motion, partners: Any = ()) -> Array:
    planes = (move_field(ops, size, "field", plane, motion) for plane in stack)
    first = next(planes)
    moved = np.empty((len(stack), *first.shape), first.dtype)
    moved[0] = first
    for out, plane in zip(moved[1:], planes, strict=True):
        copy_to(out, plane)
    return moved


def _painted_stack(stack: Array, out: Array | None, ops: Sequence[PixelOp]) -> Array:
    assert IMAGE.motion
    if stack.dtype == np.float32 and all(isinstance(op, Paint) and op.is_pointwise for op in ops):
        rows = with_dense_rows(stack).reshape(-1, *stack.shape[2:])
        return move_field(ops, rows.shape[:2], "field", rows, IMAGE.motion).reshape(*stack.shape[:3], -1)
    return _moved_stack(ops, stack.shape[1:3], stack, IMAGE.motion)
