"""Carries out ops on a sample. Each field follows the image as its kind says."""

from collections.abc import Sequence

import numpy as np

from lightning_lazydata.fields.kinds import Motion, Schema
from lightning_lazydata.fields.sample import Array, LazyImage, Sample, box_rows, scale_of
from lightning_lazydata.kernels.jpeg import decode_around
from lightning_lazydata.kernels.store import copy_to
from lightning_lazydata.ops.affine import Affine
from lightning_lazydata.ops.annotations import Annotations, StepEnd, move_annotations
from lightning_lazydata.ops.geometry import Aligned, Crop, Resize, Size
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.replay import Replay, linear_part
from lightning_lazydata.ops.simplify import PixelOp, simplify, size_after
from lightning_lazydata.ops.voxel_grid import moved_affine

Op = PixelOp | StepEnd


class Misfit(ValueError):
    """A field's size does not let it stay aligned with the image."""

    def __init__(self, name: str, array: Array, size: Sequence[int]) -> None:
        own, images = ("x".join(map(str, sides)) for sides in (array.shape[: len(size)], size))
        super().__init__(
            f"its {name} is {own} and its image {images}, so they cannot stay "
            "aligned; only a map may be a whole multiple of the image's size, so resize both in data.pipeline.fixed"
        )


def apply(ops: Sequence[Op], sample: Sample, schema: Schema) -> Sample:
    """The sample after the ops, in a new dict. Its arrays may be views of the given ones, which are never changed."""
    size, moved = sample["image"].shape[:-1], dict(sample)
    has_coordinates = "boxes" in sample or "keypoints" in sample
    if has_coordinates and (geometry := [op for op in ops if type(op) is not Paint]):
        given = Annotations(sample.get("boxes"), sample.get("keypoints"))
        boxes, keypoints, kept = move_annotations(geometry, np.array(size), given, schema.flip_pairs)
        moved |= {name: rows for name, rows in (("boxes", boxes), ("keypoints", keypoints)) if rows is not None}
        if not np.all(kept):
            moved = box_rows(moved, kept)
    simple = simplify((op for op in ops if not isinstance(op, StepEnd)), size)
    for name, motion in schema.motions(sample).items():
        moved[name] = move_field(simple, size, name, moved[name], motion)
    if len(size) == 3 and "affine" in sample:
        moved["affine"] = moved_affine(sample["affine"], ops, size)
    return moved


def move_field(ops: Sequence[PixelOp], size: Size, name: str, array: Array | LazyImage, motion: Motion) -> Array:
    """One field that has a value for each pixel, after the ops. `size` is the image's before them."""
    if isinstance(array, LazyImage):
        crop, ops = (ops[0], ops[1:]) if ops and isinstance(ops[0], Crop) else (Crop((0, 0), size), ops)
        decoded, top, left = decode_around(array, *crop)
        array, size = Crop((crop.corner[0] - top, crop.corner[1] - left), crop.size).apply(decoded, motion), crop.size
    if motion.painted:
        return _run_ops(ops, size, name, array, motion)
    geometry = [op for op in ops if not isinstance(op, Paint)]
    if motion.leading_axes:
        return _each_plane(geometry, size, name, array, motion)
    array = _run_ops(geometry, size, name, array, motion)
    if motion.revalue is None:
        return array
    if (linear := linear_part(geometry, size)) is None:
        raise ValueError(f"it bends the image, so it is not known how the values of {name!r} change; leave it out")
    return motion.revalue(array, linear)


def _each_plane(ops: Sequence[PixelOp], size: Size, name: str, array: Array, motion: Motion) -> Array:
    leading = array.shape[: motion.leading_axes]
    moved = np.empty((*leading, *size_after(ops, size), *array.shape[len(leading) + len(size) :]), array.dtype)
    for at in np.ndindex(leading):
        copy_to(moved[at], _run_ops(ops, size, name, array[at], motion))
    return moved


def _run_ops(ops: Sequence[PixelOp], size: Size, name: str, given: Array, motion: Motion) -> Array:
    array, axes = given, len(size)
    for op in ops:
        if isinstance(op, Paint):
            is_own = array is not given and array.flags.carray and not np.may_share_memory(array, given)
            array = op.kernel(array, array if is_own else None, *op.arguments)
            continue
        for own in (op,) if array.shape[:axes] == size else _ops_for_own_size(op, size, name, array, motion):
            array = own.apply(array, motion)
        size = op.size_after(size)
    return array


def _ops_for_own_size(
    op: Aligned | Affine | Replay, size: Size, name: str, array: Array, motion: Motion
) -> Sequence[Aligned]:
    """The op for an array whose size is not the image's. It must be a whole multiple, unless the op only resizes."""
    ops = op.ops if isinstance(op, Replay) else None if isinstance(op, Affine) else (op,)
    if ops is not None and motion.scalable and (scale := scale_of(array, size)):
        return [own.times(scale) for own in ops]
    if ops is not None and all(type(own) is Resize for own in ops):
        return ops
    raise Misfit(name, array, size)
