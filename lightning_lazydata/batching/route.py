"""`Route`: how a stage's batches are made. The set-up line and `info` report it.

The collator and `Route` both ask `planner_for`, so what is reported is what runs.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.kernels import available, checks
from lightning_lazydata.libraries.rules import RGB, Unsupported, require
from lightning_lazydata.pipeline.running.batch_plan import BatchPlanner
from lightning_lazydata.pipeline.running.draft import form_of
from lightning_lazydata.pipeline.running.node import ways
from lightning_lazydata.pipeline.running.stage import Stage


def planner_for(stage: Stage, sample: Sample | None) -> BatchPlanner:
    """What plans whole batches of samples like this one, or by default of RGB images. Raises Unsupported if none."""
    require(not available.libraries_only(), "every step is to run in its library")
    require(stage.schema.image_kind != "volume", "volumes are made one by one")
    if sample is None:
        return stage.planner(RGB)
    images = [name for name in stage.schema.images if name in sample]
    form = form_of({name: sample[name] for name in sample if name not in images}, stage.schema)
    if form is None or form.dtype != np.uint8 or form.channels not in available.CHANNELS:
        raise Unsupported("kernels take uint8 images of 1, 3 or 4 channels, and fields that fit them")
    for name in images:
        is_image = form_of({"image": sample[name]}, stage.schema)
        require(is_image and sample[name].shape[-1] <= 4, f"kernels cannot move {name}")
    require("boxes" in sample or np.ndim(sample.get("keypoints", [[]])) == 2, "kernels cannot move these keypoints")
    require(not (stage.cuts and "masks" in sample), "boxes follow their masks after each crop")
    return stage.planner(form._replace(fields=form.fields | {"map"}) if images else form)


@dataclass(frozen=True)
class Route:
    """Either a batch is planned and made whole, or its samples go through the stage one by one."""

    stage: str
    #: Why samples go one by one. None if they do not.
    obstacle: str | None
    #: Each transform's name, and whether it runs by a rule, without its library.
    ways: tuple[tuple[str, bool], ...]
    #: Whether it works on images. Without a sample, that is whether it has a library's step.
    has_images: bool

    @classmethod
    def of(cls, stage: Stage, sample: Sample | None, holds_batches: bool = True) -> Self:
        """The route of samples like this one, or of RGB images. Only mapped samples can be held for a whole batch."""
        obstacle = None if holds_batches else "its samples are not in mapped files"
        try:
            if planner_for(stage, sample).filters and not available.why_absent():
                require(bool(checks.LINEAR_RESIZE), "OpenCV resizes in another way here")
        except Unsupported as reason:
            obstacle = str(reason)
        form = RGB if sample is None else form_of(sample, stage.schema)
        has_images = any(step.takes != "sample" for step in stage.steps) if sample is None else "image" in sample
        return cls(stage.name, obstacle, tuple(ways(stage.nodes, form)), has_images)

    @property
    def is_compiled(self) -> bool:
        """Whether the kernels make each batch in one pass."""
        return self.obstacle is None and not available.why_absent()

    def __str__(self) -> str:
        if self.is_compiled:
            return f"{self.stage} is compiled"
        if available.why_absent() or not any(by_rule for _, by_rule in self.ways):
            return f"{self.stage} is not compiled ({available.why_absent() or self.obstacle})"
        called = dict.fromkeys([name for name, by_rule in self.ways if not by_rule] + checks.DIFFERING)
        return f"{self.stage} is compiled step by step" + (f" but for {', '.join(called)}" if called else "")
