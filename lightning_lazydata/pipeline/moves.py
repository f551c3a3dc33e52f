"""Moves: a record of what a step did to the image's geometry, which is replayed on the fields that follow the image.

Libraries move an image, its mask, boxes and keypoints. Maps, further masks and the masks of boxes follow by these
records, and keypoints are swapped by them, in the same way for every library.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from lightning_lazydata.fields.kinds import INSTANCES, MAP, Kind, Schema
from lightning_lazydata.fields.sample import Array, Sample, mirror_keypoints, scale_of, with_channels

Size = tuple[int, int]


class Window(NamedTuple):
    """A crop, pad or resize: the part of the image that fills the result. It reaches outside where it pads."""

    top: int
    bottom: int
    left: int
    right: int
    border_mode: int = cv2.BORDER_CONSTANT
    interpolation: int = cv2.INTER_LINEAR

    def apply(self, array: Array, scale: int, size: Size) -> Array:
        """The same part of an array that is `scale` times as large as the image, at `scale` times `size`."""
        top, bottom, left, right = (scale * edge for edge in self[:4])
        outside = [max(0, extra) for extra in (-top, bottom - array.shape[0], -left, right - array.shape[1])]
        if any(outside):
            above, below, before, after = outside
            array = cv2.copyMakeBorder(array, above, below, before, after, self.border_mode)
        part = array[top + outside[0] : bottom + outside[0], left + outside[2] : right + outside[2]]
        return _resized(part, (scale * size[0], scale * size[1]), self.interpolation)


class Move(NamedTuple):
    """What one transform did to an image."""

    before: Size
    after: Size
    #: Does the same to an array of some kind. A mosaic also takes that field of each of its partners.
    apply: Callable[[Array, Kind, Sequence[Array]], Array]
    window: Window | None = None
    #: Whether left and right have changed places.
    mirrors: bool = False


class Recorder(Protocol):
    """Runs a library's step, and adds what it did to `moves`."""

    #: The field that holds the other samples of a mosaic, if the step makes one.
    mosaic_field: str | None
    #: The transforms in the step that do more than crop, pad, flip, turn by right angles or resize.
    warping: list[str]

    def __call__(self, sample: Sample, moves: list[Move] | None = None) -> Sample: ...


def run_with_followers(step: Recorder, sample: Sample, schema: Schema) -> Sample:
    """Runs the step, and has the fields that its library does not move follow the image."""
    names = [name for name in schema.followers if name in sample]
    has_instances, swaps = "masks" in sample and "boxes" in sample, schema.flip_pairs and "keypoints" in sample
    if not (names or has_instances or swaps):
        return step(sample)
    size = sample["image"].shape[:2]
    if step.warping and (scaled := [name for name in names if sample[name].shape[:2] != size]):
        raise ValueError(
            f"{step.warping[0]} cannot keep {scaled[0]!r} aligned, which is not of the image's size; only crops, pads, "
            "flips, right-angle turns and resizes can"
        )
    partners = list(sample.get(step.mosaic_field, ())) if step.mosaic_field else []
    if lacking := [name for name in names for one in partners if name not in one]:
        raise ValueError(f"its partners have no {lacking[0]!r}; add that field in fixed, or after this step")
    maps = [name for name in names if schema.named[name] == MAP]
    if unlike := [name for name in maps for one in partners if one[name].dtype != sample[name].dtype]:
        raise ValueError(f"its partners' {unlike[0]!r} has another dtype; convert it in fixed, or after this step")
    given = dict(sample)
    if has_instances:
        # Masks are replaced by their numbers until it is known which boxes survive.
        owners = [(at, row) for at, one in enumerate([sample, *partners]) for row in range(len(one.get("masks", ())))]
        given, *numbered = (
            {**one, "masks": np.flatnonzero([owner == at for owner, _ in owners])}
            for at, one in enumerate([sample, *partners])
        )
        given |= {step.mosaic_field: numbered} if step.mosaic_field and partners else {}
    moves: list[Move] = []
    moved = step(given, moves)
    if step.mosaic_field and partners:
        moved[step.mosaic_field] = sample[step.mosaic_field]
    for name in names:
        moved[name] = _follow(moves, name, sample[name], schema.named[name], [one[name] for one in partners])
    if has_instances:
        moved["masks"] = _instances(moves, [sample, *partners], [owners[number] for number in moved["masks"]], moved)
    if swaps and partners and any(move.mirrors for move in moves[:-1]):
        raise ValueError("it flips some parts of a mosaic only, so keypoints cannot swap; make the flip its own step")
    if swaps and sum(move.mirrors for move in moves) % 2:
        moved["keypoints"] = mirror_keypoints(moved["keypoints"], schema.flip_pairs)
    return moved


def _follow(moves: Iterable[Move], name: str, array: Array, kind: Kind, others: Sequence[Array]) -> Array:
    for move in moves:
        window = move.window
        scale = scale_of(array, move.before) if kind == MAP else int(array.shape[:2] == move.before)
        if scale == 1 or (scale and window is None):
            array = move.apply(array, kind, others)
        elif window and scale:
            array = window.apply(array, scale, move.after)
        elif window and window[:4] == (0, move.before[0], 0, move.before[1]):
            array = _resized(array, move.after, window.interpolation if kind == MAP else cv2.INTER_NEAREST)
        else:
            raise ValueError(misfit(name, array, move.before))
    return with_channels(array) if kind == MAP else array


def misfit(name: str, array: Array, size: Sequence[int]) -> str:
    return (
        f"its {name} is {array.shape[0]}x{array.shape[1]} and its image {size[0]}x{size[1]}, so they cannot stay "
        "aligned; only a map may be a whole multiple of the image's size, so resize both in data.pipeline.fixed"
    )


def _instances(moves: list[Move], group: list[Sample], kept: list[tuple[int, int]], moved: Sample) -> Array:
    """The mask of each box that is left. `kept` says which sample of the group each came from, and from which row."""
    if not moves:
        return np.asarray(group[0]["masks"][[row for _, row in kept]], np.uint8)
    blanks = [np.zeros(one["image"].shape[:2], np.uint8) for one in group]
    masks = np.zeros((len(kept), *moved["image"].shape[:2]), np.uint8)
    for out, box, (owner, row) in zip(masks, moved["boxes"], kept, strict=True):
        planes = [*blanks[:owner], np.asarray(group[owner]["masks"][row], np.uint8), *blanks[owner + 1 :]]
        plane = _follow(moves, "masks", planes[0], INSTANCES, planes[1:])
        part: Any = np.s_[:, :]
        if kept.count((owner, row)) > 1:
            # A reflecting border repeats objects. Each copy of a box takes only the pixels that it holds.
            part = np.s_[int(box[1]) : int(np.ceil(box[3])), int(box[0]) : int(np.ceil(box[2]))]
        out[part] = plane[part]
    return masks


def _resized(array: Array, size: Size, interpolation: int) -> Array:
    return array if array.shape[:2] == size else cv2.resize(array, size[::-1], interpolation=interpolation)
