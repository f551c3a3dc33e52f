"""Runs a step that takes one image on a sample that has more: extra images, or the planes of a volume or a clip.

The step runs once for each, every time from the same random state, so that all get the same draw.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_lazydata.fields.frames import planes_of, stacked
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, PartnerList, Sample
from lightning_lazydata.libraries.step import Traits
from lightning_lazydata.ops.apply import Op
from lightning_lazydata.ops.geometry import Aligned
from lightning_lazydata.ops.planes import on_each_plane
from lightning_lazydata.ops.replay import Replay
from lightning_lazydata.ops.voxel_grid import moved_affine
from lightning_lazydata.seeds import Snapshot

_ANNOTATIONS = frozenset({"mask", "boxes", *BOX_FIELDS})


class Repeater(NamedTuple):
    """Repeats one step. Its methods return the new sample, and add the ops of its `image` to `log`."""

    #: Runs the step on a sample with one image, and adds its ops to a log.
    run: Callable[[Sample, list[Op] | None], Sample]
    traits: Traits
    schema: Schema
    #: All that the step may draw from.
    generators: Sequence[Any]

    def on_images(self, sample: Sample, log: list[Op] | None) -> Sample:
        """Runs it on `image` and on each extra image. Images that are not aligned get draws of their own."""
        run, traits, schema, generators = self
        # Some steps place their crop or their holes by the annotations, so each aligned image is shown them.
        hidden = {*schema.followers, "masks", *(() if schema.aligned and not traits.only_resizes else _ANNOTATIONS)}
        start = Snapshot(generators) if schema.aligned else None
        result = run(self._alone(sample, "image", set()), log)
        end = Snapshot(generators) if schema.aligned else None
        for name in (name for name in schema.images if name in sample):
            fits = sample[name].shape[:2] == sample["image"].shape[:2]
            if start and traits.moves and not (fits or traits.only_resizes):
                raise ValueError(
                    f"{name!r} is {sample[name].shape[:2]} and not of the image's size, so they cannot share a draw; "
                    "resize both first, give it the kind map, or set data.aligned=false"
                )
            other = self._alone(sample, name, hidden if fits else hidden | _ANNOTATIONS)
            if (mosaic := traits.mosaic_field) and mosaic in other:
                other[mosaic] = PartnerList(self._alone(partner, name, hidden) for partner in sample[mosaic])
            if start:
                start.restore()
            result[name] = run(other, None)["image"]
            if end and traits.moves and not end.is_current():
                raise ValueError(
                    f"it draws other numbers for {name!r} than for the image, so they may not stay aligned; make its "
                    "geometric transforms steps of their own"
                )
        if end:
            end.restore()
        return result

    def _alone(self, sample: Sample, name: str, hidden: set[str]) -> Sample:
        """The sample with the field `name` as its only image, and without the `hidden` fields."""
        shown = {key: value for key, value in sample.items() if key not in hidden and key not in self.schema.images}
        return {**shown, "image": sample[name]}

    def on_planes(self, sample: Sample, log: list[Op] | None) -> Sample:
        """Runs it on every slice of a volume, or every frame of a clip."""
        if self.traits.partners:
            raise TypeError("it mixes images, and takes no volumes or clips")
        start, size = Snapshot(self.generators), sample["image"].shape[:3]
        logs: list[list[Op]] = []

        def with_one_draw(plane: Sample) -> Sample:
            start.restore()
            logs.append([])
            made = self.run(plane, logs[-1])
            if _geometry(logs[-1]) != _geometry(logs[0]):
                raise ValueError("it places each slice or frame by its content, so they would not stay aligned")
            return made

        planes = planes_of({name: sample[name] for name in sample if name != "affine"}, self.schema)
        made, ops = sample | stacked(map(with_one_draw, planes), self.schema), on_each_plane(logs[0], size)
        if "affine" in sample:
            made["affine"] = moved_affine(sample["affine"], ops, size)
        if log is not None:
            log += ops
        return made


def _geometry(log: list[Op]) -> list[Any]:
    return [op.ops if isinstance(op, Replay) else op for op in log if isinstance(op, Aligned | Replay)]
