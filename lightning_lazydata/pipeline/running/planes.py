"""Runs a step, which takes one image, on every slice of a volume or every frame of a clip, with one draw."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_lazydata.fields.frames import planes_of, stacked
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.libraries.step import Traits
from lightning_lazydata.ops.apply import Op
from lightning_lazydata.ops.geometry import Aligned
from lightning_lazydata.ops.planes import on_each_plane
from lightning_lazydata.ops.replay import Replay
from lightning_lazydata.ops.voxel_grid import moved_affine
from lightning_lazydata.seeds import Snapshot


def call_on_planes(
    run: Callable[[Sample, list[Op] | None], Sample],
    traits: Traits,
    sample: Sample,
    schema: Schema,
    generators: Sequence[Any],
    log: list[Op] | None,
) -> Sample:
    """Has `run` make every plane, each from the same state of the `generators`."""
    if traits.partners:
        raise TypeError("it mixes images, and takes no volumes or clips")
    start, size = Snapshot(generators), sample["image"].shape[:3]
    logs: list[list[Op]] = []

    def with_one_draw(plane: Sample) -> Sample:
        start.restore()
        logs.append([])
        made = run(plane, logs[-1])
        if _geometry(logs[-1]) != _geometry(logs[0]):
            raise ValueError("it places each slice or frame by its content, so they would not stay aligned")
        return made

    planes = planes_of({name: sample[name] for name in sample if name != "affine"}, schema)
    made, ops = sample | stacked(map(with_one_draw, planes), schema), on_each_plane(logs[0], size)
    if "affine" in sample:
        made["affine"] = moved_affine(sample["affine"], ops, size)
    if log is not None:
        log += ops
    return made


def _geometry(log: list[Op]) -> list[Any]:
    return [op.ops if isinstance(op, Replay) else op for op in log if isinstance(op, Aligned | Replay)]
