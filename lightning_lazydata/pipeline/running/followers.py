"""Moves maps, extra masks and instance masks as a library's call has moved the image.

Libraries move an image, its mask, boxes and keypoints. Their call is recorded as `Replay` ops, which the other fields
then take, in the same way for every library.
"""

from typing import Any

import numpy as np

from lightning_lazydata.fields.kinds import INSTANCES, Motion, Schema
from lightning_lazydata.fields.sample import Array, Sample, mirror_keypoints
from lightning_lazydata.libraries.step import Call, Traits
from lightning_lazydata.ops.apply import Op, move_field
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.replay import Replay


def call_with_followers(
    call: Call, traits: Traits, sample: Sample, schema: Schema, forced: bool, log: list[Op] | None
) -> Sample:
    """Calls a step in its library, and has the other fields follow the image. What it did is added to `log`."""
    motions = {name: motion for name, motion in schema.motions(sample).items() if name in schema.followers}
    has_instances, swaps = "masks" in sample and "boxes" in sample, schema.flip_pairs and "keypoints" in sample
    logs = log is not None and traits.records and traits.moves
    if not (motions or has_instances or swaps or logs):
        return call(sample, None, forced)
    size, mosaic = sample["image"].shape[:2], traits.mosaic_field
    partners = list(sample.get(mosaic, ())) if mosaic else []
    _check_followers(traits, sample, motions, partners)
    given = dict(sample)
    if has_instances:
        # Masks are replaced by their numbers until it is known which boxes survive.
        owners = [(at, row) for at, one in enumerate([sample, *partners]) for row in range(len(one.get("masks", ())))]
        given, *numbered = (
            {**one, "masks": np.flatnonzero([owner == at for owner, _ in owners])}
            for at, one in enumerate([sample, *partners])
        )
        given |= {mosaic: numbered} if mosaic and partners else {}
    replays: list[Replay] = []
    moved = call(given, replays, forced)
    if log is not None:
        log += replays
    if mosaic and partners:
        moved[mosaic] = sample[mosaic]
    for name, motion in motions.items():
        moved[name] = _replayed(replays, size, name, [one[name] for one in (sample, *partners)], motion)
    if has_instances:
        kept = [owners[number] for number in moved["masks"]]
        moved["masks"] = _instance_masks(replays, [sample, *partners], kept, moved)
    if swaps and partners and any(replay.mirrors for replay in replays[:-1]):
        raise ValueError("it flips some parts of a mosaic only, so keypoints cannot swap; make the flip its own step")
    if swaps and sum(replay.mirrors for replay in replays) % 2:
        moved["keypoints"] = mirror_keypoints(moved["keypoints"], schema.flip_pairs)
    return moved


def _check_followers(traits: Traits, sample: Sample, motions: dict[str, Motion], partners: list[Sample]) -> None:
    size = sample["image"].shape[:2]
    if traits.warping and (scaled := [name for name in motions if sample[name].shape[:2] != size]):
        raise ValueError(
            f"{traits.warping[0]} cannot keep {scaled[0]!r} aligned, which is not of the image's size; only crops, "
            "pads, flips, right-angle turns and resizes can"
        )
    if lacking := [name for name in motions for one in partners if name not in one]:
        raise ValueError(f"its partners have no {lacking[0]!r}; add that field in fixed, or after this step")
    maps = [name for name, motion in motions.items() if motion.interpolated]
    if unlike := [name for name in maps for one in partners if one[name].dtype != sample[name].dtype]:
        raise ValueError(f"its partners' {unlike[0]!r} has another dtype; convert it in fixed, or after this step")


def _replayed(replays: list[Replay], size: Size, name: str, arrays: list[Array], motion: Motion) -> Array:
    """A field after the recorded calls. `arrays` has the sample's own, and then that of each partner in a mosaic."""
    return move_field([replay._replace(partners=arrays[1:]) for replay in replays], size, name, arrays[0], motion)


def _instance_masks(replays: list[Replay], group: list[Sample], kept: list[tuple[int, int]], moved: Sample) -> Array:
    """The mask of each box that is left. `kept` says which sample of the group each came from, and from which row."""
    if not replays:
        return np.asarray(group[0]["masks"][[row for _, row in kept]], np.uint8)
    assert INSTANCES.motion
    blanks = [np.zeros(one["image"].shape[:2], np.uint8) for one in group]
    masks = np.zeros((len(kept), *moved["image"].shape[:2]), np.uint8)
    for out, box, (owner, row) in zip(masks, moved["boxes"], kept, strict=True):
        planes = [*blanks[:owner], np.asarray(group[owner]["masks"][row], np.uint8), *blanks[owner + 1 :]]
        plane = _replayed(replays, blanks[0].shape, "masks", [planes[0][None], *planes[1:]], INSTANCES.motion)[0]
        part: Any = np.s_[:, :]
        if kept.count((owner, row)) > 1:
            # A reflecting border repeats objects. Each copy of a box takes only the pixels that it holds.
            part = np.s_[int(box[1]) : int(np.ceil(box[3])), int(box[0]) : int(np.ceil(box[2]))]
        out[part] = plane[part]
    return masks
