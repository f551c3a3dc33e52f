"""Runs a step, which takes one image, on a sample that has several."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, Array, Sample
from lightning_lazydata.pipeline.adapters import albu, planners, vision
from lightning_lazydata.pipeline.rng import Snapshot
from lightning_lazydata.pipeline.step import Step

#: Runs a step on a sample. It may make the image in the buffer that it is given.
Runner = Callable[[Sample, Array | None], Sample]


def on_each_image(run: Runner, step: Step, schema: Schema, generators: Sequence[Any]) -> Runner:
    """Has `run` make every image of a sample. Aligned images each start from the same state of the `generators`."""
    transform, in_albumentations = step.transform, step.takes == "keywords"
    moves = albu.moves_pixels(transform) if in_albumentations else vision.moves_pixels(transform)
    only_resizes = bool(planners.resize_plan(transform)) or vision.stock_name(transform) == "Resize"
    mosaic = albu.mosaic_field(transform)
    # Some steps place their crop or their holes by the annotations, so each aligned image is shown them.
    draws_by_them = schema.aligned and not (only_resizes or planners.planner(transform))
    hidden = {*schema.followers, "masks", *(() if draws_by_them else ("mask", "boxes", *BOX_FIELDS))}

    def alone(sample: Sample, name: str, hidden: set[str]) -> Sample:
        shown = {key: value for key, value in sample.items() if key not in hidden and key not in schema.images}
        return {**shown, "image": sample[name]}

    def run_on_each(sample: Sample, out: Array | None) -> Sample:
        if not (names := [name for name in schema.images if name in sample]):
            return run(sample, out)
        start = Snapshot(generators) if schema.aligned else None
        result = run(alone(sample, "image", set()), out)
        end = Snapshot(generators) if schema.aligned else None
        for name in names:
            fits = sample[name].shape[:2] == sample["image"].shape[:2]
            if start and moves and not (fits or only_resizes):
                raise ValueError(
                    f"{name!r} is {sample[name].shape[:2]} and not of the image's size, so they cannot share a draw; "
                    "resize both first, give it the kind map, or set data.aligned=false"
                )
            other = alone(sample, name, hidden if fits else hidden | {"mask", "boxes", *BOX_FIELDS})
            if mosaic in other:
                other[mosaic] = albu.Drawn(alone(partner, name, hidden) for partner in sample[mosaic])
            if start:
                start.restore()
            result[name] = run(other, None)["image"]
            if end and moves and not end.is_current():
                raise ValueError(
                    f"it draws other numbers for {name!r} than for the image, so they may not stay aligned; make its "
                    "geometric transforms steps of their own"
                )
        if end:
            end.restore()
        return result

    return run_on_each
