"""Checks that steps and `normalize` suit the values that they get, such as floats in 0-1, or depth with holes.

One image proves little: it may be blank, or have a hot spot. So a few samples are run before training, each gives its
findings, and a finding that many of them share is refused.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.accept import Accepted, Check
from lightning_lazydata.errors import LazyDataError, StepError
from lightning_lazydata.fields.kinds import MAP, Schema
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.libraries.interface import clipping_part, traits_of
from lightning_lazydata.libraries.on_batches import is_transform
from lightning_lazydata.libraries.step import Step, Traits
from lightning_lazydata.pipeline.normalize import UNIT, WHERE, Normalization
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.running.draft import Draft
from lightning_lazydata.pipeline.running.node import Node
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.pipeline.views import every_step, is_function

#: How many samples are run.
JUDGED_SAMPLES = 8
# Normalized values stay below this, and so do floats that were scaled to about 0-1.
_UNSCALED = 16
# Noise or a sharp resize takes floats in 0-1 no further than this. Photos in -1 to 1 go lower.
_NEARLY_UNIT = -0.5, 2
# Floats in 0-1 keep their mean within these and their deviation below this, also with noise. Few normalized photos do.
_UNIT_MEANS, _MOST_UNIT_STD = (-0.1, 1.1), 0.75
# Around a hole, depth drops to 0 from at least this level. A photo fades into black.
_LEAST_RIM = 64
_PIXELS_LOOKED_AT = 64


class Finding(NamedTuple):
    """What is wrong with one sample."""

    #: The same for all samples that have this fault.
    topic: str
    message: str
    #: What lets it through, where no other setting does.
    check: Check | None = None


def refuse_common(findings: Sequence[Iterable[Finding]], accept: Accepted) -> None:
    """Raises for a finding that a third of the samples have, and two at least. It takes each sample's findings."""
    by_topic = [{finding.topic: finding for finding in own} for own in findings]
    for topic, count in Counter(topic for own in by_topic for topic in own).items():
        if count >= max(min(2, len(findings)), len(findings) / 3):
            _, message, check = next(own[topic] for own in by_topic if topic in own)
            if check is None:
                raise StepError(message)
            check.refuse(message, accept, StepError)


class _Range(NamedTuple):
    """The values of an image, without the most extreme hundredth at each end."""

    low: float
    high: float
    mean: float
    std: float

    @classmethod
    def of(cls, image: Any) -> "_Range":
        """Unsigned integers count as 0-1, which they are scaled to, and so does a sample with no image."""
        if not isinstance(image, np.ndarray) or image.dtype.kind not in "if":
            return cls(0, 1, 0.5, 0)
        rows, columns = (max(1, side // _PIXELS_LOOKED_AT) for side in image.shape[:2])
        pixels = np.nan_to_num(image[::rows, ::columns].astype(np.float64), posinf=0, neginf=0)
        low, high = np.quantile(pixels, [0.01, 0.99])
        return cls(low, high, pixels.mean(), pixels.std())

    @property
    def is_nearly_unit(self) -> bool:
        return _NEARLY_UNIT[0] <= self.low and self.high <= _NEARLY_UNIT[1]

    @property
    def is_normalized(self) -> bool:
        unlike_unit = not _UNIT_MEANS[0] <= self.mean <= _UNIT_MEANS[1] or self.std > _MOST_UNIT_STD
        return -_UNSCALED < self.low < 0 and self.high < _UNSCALED and unlike_unit

    def __str__(self) -> str:
        return f"about {self.low:.4g} to {self.high:.4g}"


def _may_be_wrong(steps: Sequence[Step], sample: Sample, schema: Schema) -> bool:
    """False for the common case, which needs no run: integer pixels that no step rescales, and no undeclared target."""
    dtype = getattr(sample.get("image"), "dtype", np.dtype(np.uint8))
    if dtype.kind != "u" or any(array.dtype != np.uint8 for array in _undeclared(sample, schema).values()):
        return True
    return "image" in sample and _rescales(steps)


def _rescales(steps: Sequence[Step]) -> bool:
    return any(traits_of(step).may_rescale for step in every_step(steps))


def _may_normalize(steps: Sequence[Step]) -> bool:
    return any(traits_of(step).may_normalize for step in every_step(steps))


def _undeclared(sample: Sample, schema: Schema) -> dict[str, Array]:
    """The fields that count as maps only by the source's default. They may really be depth or flow."""
    names = (name for name in schema.assumed if schema.named.get(name) == MAP)
    return {name: sample[name] for name in names if isinstance(sample.get(name), np.ndarray)}


def _has_holes(depth: Array) -> bool:
    plane = depth[..., 0]
    is_rim = (plane[:, 1:] == 0) != (plane[:, :-1] == 0)
    rim = np.maximum(plane[:, 1:], plane[:, :-1])[is_rim]
    return bool(rim.size and np.median(rim) >= max(_LEAST_RIM, np.median(plane[plane != 0]) / 4))


def _target_findings(traits: Traits, where: str, sample: Sample, schema: Schema) -> Iterator[Finding]:
    for name, array in _undeclared(sample, schema).items():
        fix = f"Say what it is: data.kinds={{{name}: %s}}, or {{{name}: map}} to move it as it is."
        if traits.blends and array.dtype in (np.uint16, np.int16) and array.shape[-1] == 1 and _has_holes(array):
            what = f"{name!r} has 16 bits and holes of 0, as depth does, and {where} would invent values around them."
            yield Finding(f"{name} holes", f"{what} {fix % 'depth'}")
        if (traits.mirrors or traits.warping) and array.dtype.kind == "f" and array.shape[-1] == 2:
            what = f"{name!r} has two float channels, as optical flow does, and {where} would not turn its vectors."
            yield Finding(f"{name} vectors", f"{what} {fix % 'flow'}")


def _clipping_findings(step: Step, stage: str, image: Any) -> Iterator[Finding]:
    if (values := _Range.of(image)).is_nearly_unit or image.dtype.kind != "f":
        return
    if part := clipping_part(step, image.shape[-1]):
        where = f"data.pipeline.{stage}.{step.name}"
        message = f"{where} gets floats of {values}, and {part} takes them for 0-1 and clips them."
        fix = "Scale the image to 0-1 in a step before it, and normalize last."
        yield Finding(where, f"{message} {fix}", Check.FLOAT_RANGE)


def _run_steps(nodes: Sequence[Node], stage: Stage, sample: Sample, findings: list[Finding]) -> Sample:
    """Runs steps one by one, and adds what is wrong with the input of each. Of several views, the first goes on."""
    for node in nodes:
        if node.views:
            views = {id(view): view for view in node.views}.values()
            sample = [_run_steps(view, stage, sample, findings) for view in views][0]  # noqa: RUF015
            continue
        findings += _clipping_findings(node.step, stage.name, sample.get("image"))
        findings += _target_findings(node.traits, f"data.pipeline.{stage.name}.{node.step.name}", sample, stage.schema)
        node.run(draft := Draft(sample, stage.schema))
        if type((sample := draft.result()).get("image")) is list:
            sample["image"] = sample["image"][0]
    return sample


def _try_steps(stage: Stage, nodes: Sequence[Node], sample: Sample, findings: list[Finding]) -> Sample | None:
    """The sample after some of a stage's steps. None if a step fails, which the stage reports when it runs for real."""
    with stage.isolated(), contextlib.suppress(Exception):
        stage.seed(0)
        return _run_steps(nodes, stage, Draft(sample, stage.schema).result(), findings)
    return None


def cached_findings(stage: Stage, sample: Sample) -> list[Finding]:
    """What is wrong with a sample on its way through `fixed` or `offline`."""
    findings: list[Finding] = []
    # These steps may be slow, so those after the last that could be at fault are not run.
    suspects = [
        at
        for at, node in enumerate(stage.nodes)
        if not is_function(node.step) and (stage.schema.assumed or not node.traits.moves or len(node.traits.parts) > 1)
    ]
    if suspects and _may_be_wrong(stage.steps[: suspects[-1]], sample, stage.schema):
        _try_steps(stage, stage.nodes[: suspects[-1] + 1], sample, findings)
    return findings


def check_live_stages(pipeline: Pipeline, names: Sequence[str], samples: Iterable[Sample]) -> None:
    """Refuses what these live stages, `batch` and `normalize` would make of a few cached samples.

    Only the first sample is read, unless it or the steps give reason to look further.
    """
    schema, findings = pipeline.schema, list[list[Finding]]()
    steps = [step for name in names for step in pipeline.steps[name]]
    stage = functools.cache(pipeline.stage)
    # The loader reports a sample that cannot be read.
    with contextlib.suppress(LazyDataError):
        for sample in samples:
            if not (findings or _may_be_wrong(steps, sample, schema)):
                return
            findings.append(_live_findings(pipeline, list(map(stage, names)), sample))
    refuse_common(findings, schema.accept)


def _live_findings(pipeline: Pipeline, stages: Sequence[Stage], sample: Sample) -> list[Finding]:
    findings: list[Finding] = []
    made = {}
    for stage in stages:
        if result := _try_steps(stage, stage.nodes, sample, findings):
            # A fill is no part of the data's range.
            made[stage.name] = (result if _rescales(stage.steps) else sample).get("image")
    ranges = {name: _Range.of(image) for name, image in made.items()}
    for name, values in ranges.items():
        for step in pipeline.batch_steps if name == "train" else ():
            if not is_transform(step.transform):
                # A function may rescale the batch.
                break
            findings += _clipping_findings(step, "batch", made[name])
        else:
            findings += _normalize_findings(pipeline, name, values)
    return findings + list(_one_stage_findings(pipeline.steps, ranges))


def _normalize_findings(pipeline: Pipeline, stage: str, values: _Range) -> Iterator[Finding]:
    if not isinstance(setting := pipeline.normalization, Normalization) or not values.std:
        return
    if setting == UNIT and pipeline.schema.image_kind == "volume":
        # A scan's values are measurements, such as Hounsfield units, which stay as they are unless a step scales them.
        return
    ends = np.array([[values.low], [values.high]]) / setting.white(np.float32)
    where = f"After data.pipeline.{stage}, images"
    if np.abs((ends - setting.mean) / setting.std).max(axis=0).min() > _UNSCALED:
        yield Finding(
            f"{stage} range",
            f"{where} have values of {values}, far outside what {WHERE}={pipeline.normalize} assumes: only uint8 and "
            f"uint16 are scaled to 0-1. Scale them in a step, or set {WHERE} to dataset, to their own mean and std, or "
            "to null.",
        )
    # A mean and std for floats in 0-1 have a std of a half at most.
    elif values.is_normalized and setting != UNIT and max(setting.std) <= 0.5:
        yield Finding(
            f"{stage} twice",
            f"{where} are already normalized ({values}), and {WHERE}, or a Normalize that closes a stage, would "
            "normalize them again. Normalize in one way only.",
            Check.FLOAT_RANGE,
        )


def _one_stage_findings(steps: Mapping[str, Sequence[Step]], ranges: dict[str, _Range]) -> Iterator[Finding]:
    for (name, own), (other, others) in zip(ranges.items(), reversed(ranges.items()), strict=True):
        is_plain = others.low >= _UNIT_MEANS[0] or others.high > _UNSCALED
        if own.is_normalized and is_plain and _may_normalize(steps[name]):
            yield Finding(
                "one stage",
                f"data.pipeline.{name} normalizes images ({own}) and data.pipeline.{other} does not, so a model would "
                f"get different ranges from them. Normalize in both stages, or only by {WHERE}.",
                Check.FLOAT_RANGE,
            )
