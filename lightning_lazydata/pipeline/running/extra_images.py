"""Runs a step, which takes one image, on a sample that has several."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, PartnerList, Sample
from lightning_lazydata.libraries.step import Traits
from lightning_lazydata.ops.apply import Op
from lightning_lazydata.seeds import Snapshot

_ANNOTATIONS = frozenset({"mask", "boxes", *BOX_FIELDS})


def on_each_image(
    run: Callable[[Sample, list[Op] | None], Sample],
    traits: Traits,
    sample: Sample,
    schema: Schema,
    generators: Sequence[Any],
    log: list[Op] | None,
) -> Sample:
    """Has `run` make every image of a sample. Aligned images each start from the same state of the `generators`."""
    # Some steps place their crop or their holes by the annotations, so each aligned image is shown them.
    hidden = {*schema.followers, "masks", *(() if schema.aligned and not traits.only_resizes else _ANNOTATIONS)}

    def alone(sample: Sample, name: str, hidden: set[str]) -> Sample:
        shown = {key: value for key, value in sample.items() if key not in hidden and key not in schema.images}
        return {**shown, "image": sample[name]}

    start = Snapshot(generators) if schema.aligned else None
    result = run(alone(sample, "image", set()), log)
    end = Snapshot(generators) if schema.aligned else None
    for name in (name for name in schema.images if name in sample):
        fits = sample[name].shape[:2] == sample["image"].shape[:2]
        if start and traits.moves and not (fits or traits.only_resizes):
            raise ValueError(
                f"{name!r} is {sample[name].shape[:2]} and not of the image's size, so they cannot share a draw; "
                "resize both first, give it the kind map, or set data.aligned=false"
            )
        other = alone(sample, name, hidden if fits else hidden | _ANNOTATIONS)
        if (mosaic := traits.mosaic_field) and mosaic in other:
            other[mosaic] = PartnerList(alone(partner, name, hidden) for partner in sample[mosaic])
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
