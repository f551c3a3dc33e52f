"""Runs a stage with a log, to learn from its ops where the source's image ends up: its `Placement`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_lazydata.errors import StepError
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.libraries.rules import RGB
from lightning_lazydata.ops.apply import Op
from lightning_lazydata.ops.geometry import Aligned, Resize
from lightning_lazydata.ops.paint import Paint
from lightning_lazydata.ops.placement import Placement
from lightning_lazydata.ops.replay import Replay
from lightning_lazydata.ops.voxel_grid import Regrid
from lightning_lazydata.pipeline.running.draft import Draft
from lightning_lazydata.pipeline.running.node import Node, ways
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.seeds import Snapshot


def cannot_undo(stage: str, step: str, why: str) -> StepError:
    return StepError(
        f"data.pipeline.{stage}.{step} cannot be undone, since {why}. Predictions go back only through the crops, "
        "pads, resizes, flips and right-angle turns of albumentations and torchvision.transforms.v2."
    )


class GeometryTracer:
    """Traces the steps of one stage."""

    def __init__(self, stage: Stage) -> None:
        moving = [at for at, node in enumerate(stage.nodes) if node.traits.moves or node.traits.is_opaque]
        # Earlier steps that move nothing still run, since they draw from the same generators.
        self._stage = stage.with_steps(stage.steps[: max(moving, default=-1) + 1])
        draws_for_each_image = bool(self._stage.steps and stage.schema.images and not stage.schema.aligned)
        form = RGB._replace(fields=frozenset({"mask"}), axes=stage.schema.axes)
        #: Whether the steps may look at more than the image's size.
        self.needs_sample = draws_for_each_image or not all(
            node.traits.moves and all(by_rule for _, by_rule in ways([node], form)) for node in self._stage.nodes
        )

    def __call__(self, placement: Placement, sample: Sample | None, seed: int) -> Placement:
        """The placement after the stage. The sample may be None, unless the tracer `needs_sample`."""
        stage = self._stage
        draft = Draft(sample or {"image": np.zeros((*placement.size, 3), np.uint8)}, stage.schema)
        with stage.isolated():
            stage.seed(seed)
            for node in stage.nodes:
                placement = placement.then(self._geometry(node, draft))
        return placement

    def _geometry(self, node: Node, draft: Draft) -> Sequence[Aligned | Regrid]:
        """Runs a step, and returns what it did to the image's geometry."""
        traits, before = node.traits, _size(draft)

        def refusal(why: str) -> StepError:
            return cannot_undo(self._stage.name, node.step.name, why)

        if node.views:
            raise refusal("it makes several views")
        marked = self._run_with_marked_pixel(node, draft) if traits.is_opaque else None
        # A function says what it did to a volume by changing its affine.
        affine = draft.result().get("affine") if node.step.takes == "sample" and len(before or ()) == 3 else None
        draft.log = log = list[Op]()
        # Only the rules that a mask could follow are taken, so that what can be undone is the same with and without.
        draft.form = draft.form and draft.form._replace(fields=draft.form.fields | {"mask"})
        try:
            node.run(draft)
        except (TypeError, ValueError) as error:
            raise refusal(f"a mask cannot follow it ({error})") from error
        if (after := _size(draft)) is None or before is None:
            raise refusal("it does not give one image")
        if affine is not None and not np.allclose(affine, new := draft.sample["affine"]):
            if (regrid := Regrid.between(affine, new, after)) is None:
                raise refusal("it tilts the volume's grid")
            return [regrid]
        ops: list[Aligned] = [Resize(after)] if traits.only_resizes and not log else []
        for op in log:
            if isinstance(op, Aligned):
                ops.append(op)
            elif isinstance(op, Replay) and op.ops is not None:
                ops += op.ops
            elif not isinstance(op, Paint):
                raise refusal(f"{(*traits.warping, 'it')[0]} warps the image")
        if Placement.of(before).then(ops).size != after:
            raise refusal("it changes the image's size and does not tell how")
        moves_unseen = traits.moves and not traits.records and affine is None
        if not ops and (_has_moved(*marked, draft.result()["image"]) if marked else moves_unseen):
            raise refusal("it moves pixels and does not tell where")
        return ops

    def _run_with_marked_pixel(self, node: Node, draft: Draft) -> tuple[tuple[int, ...], object]:
        """Runs a step on a copy of the image in which one pixel stands out. Returns that pixel and the result."""
        sample, start = draft.result(), Snapshot(self._stage.generators)
        image = sample["image"].copy()
        # No flip or turn leaves this pixel in place.
        spot = tuple(side // share for side, share in zip(image.shape[:-1], (3, 5, 7), strict=False))
        low, high = np.nanmin(image), np.nanmax(image)
        image[spot] = np.where(image[spot] > low / 2 + high / 2, low, high) if low < high else not low
        node.run(marked := Draft({**sample, "image": image}, self._stage.schema))
        start.restore()
        return spot, marked.result().get("image")


def _size(draft: Draft) -> Any:
    image = draft.sample.get("image")
    return draft.size or (image.shape[:-1] if isinstance(image, np.ndarray) else None)


def _has_moved(spot: tuple[int, ...], of_marked: object, made: Array) -> bool:
    """Whether the marked pixel has changed the result mainly somewhere else."""
    if not isinstance(of_marked, np.ndarray) or made.shape != of_marked.shape:
        return True
    change = np.nan_to_num(np.abs(made.astype(np.float32) - of_marked)).sum(axis=-1)
    return bool(change[spot] < change.max() / 2)
