"""Splits a train and an eval Compose into `fixed`, `train` and `eval` stages that give the same results."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from lightning_lazydata.errors import ConfigError, LazyDataError, StepError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.libraries.interface import declared_kinds, traits_of
from lightning_lazydata.libraries.parsing import box_filter, sequential
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline.checks import randomness
from lightning_lazydata.pipeline.normalize import UNIT, Setting, Stages, common, split_normalize
from lightning_lazydata.pipeline.parsing import numbered, parse_stage, parse_with_output_type
from lightning_lazydata.pipeline.running.stage import Stage


def split_composes(train: Any, eval: Any, first: Any = None) -> tuple[Stages, Setting]:
    """The stages and their `normalize`. `first` has steps that `fixed` is to start with."""
    leading = parse_stage(first, "data.pipeline.fixed", on_image=True)
    randomness.check_declared(leading)
    given = {"train": train, "eval": eval}
    parsed = [parse_with_output_type(given[name], f"data.pipeline.{name}", on_image=True) for name in given]
    live, output_types = zip(*parsed, strict=True)
    shorter, finals = zip(*(split_normalize(steps, literally=True) for steps in live), strict=True)
    # Without scaling, ToTensorV2 and PILToTensor give uint8.
    setting: Setting = None if set(output_types) == {"tensor"} else UNIT
    if shared := common(finals):
        live, setting = shorter, shared
    fixed = _fixed_prefix(*live)
    rest = {name: _rest(steps, fixed) for name, steps in zip(given, live, strict=True)}
    if fixed and not leading and traits_of(fixed[0]).resize_plan:
        # Wrap a leading resize, or large JPEGs would be decoded at a reduced scale and differ from the Compose's.
        fixed = (dataclasses.replace(fixed[0], transform=sequential([fixed[0].transform])), *fixed[1:])
    return {"fixed": numbered(leading + fixed), **rest}, setting


def size_advice(stages: Stages) -> str:
    """A remark for the log if photos would be cached whole, although evaluation shrinks them."""

    def shrinks(name: str) -> bool:
        stage, photo = Stage(stages[name], name), _photo()
        with stage.isolated(), contextlib.suppress(LazyDataError):
            image = stage(photo, 0)["image"]
            return bool((image[0] if isinstance(image, list) else image).size < photo["image"].size)
        return False

    if shrinks("fixed") or not shrinks("eval"):
        return ""
    return (
        "; images are cached at full size, which for large photos is slow and takes much disk. To shrink them once, "
        "give fixed=, such as fixed=v2.Resize(256)"
    )


def _photo() -> Sample:
    return {"image": np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)}


def _fixed_prefix(train: tuple[Step, ...], eval: tuple[Step, ...]) -> tuple[Step, ...]:
    """The leading steps that both share and that are not random. It stops before floats, which are 4 times larger."""
    sample = _photo()
    prefix = []
    for pair in zip(train, eval, strict=False):
        traits = traits_of(pair[0])
        # A step that leaves every box in full view can be cached whatever limits each Compose puts on boxes.
        if pair[0].box_limits != pair[1].box_limits and traits.keeps_boxes:
            pair = dataclasses.replace(pair[0], box_limits={}), dataclasses.replace(pair[1], box_limits={})
        needs_fields = traits.extra_fields or declared_kinds(pair[0].transform)
        if needs_fields or Fingerprinter()(pair[0]) != Fingerprinter()(pair[1]):
            break
        try:
            randomness.check_declared(pair[:1])
            sample = randomness.check_by_running(pair[:1], sample, Schema())
        except (ConfigError, StepError):
            break
        if sample["image"].dtype != np.uint8:
            break
        prefix.append(pair[0])
    return tuple(prefix)


def _rest(steps: tuple[Step, ...], fixed: tuple[Step, ...]) -> tuple[Step, ...]:
    """The steps after the fixed ones. If those lost their box size limits, a filter that applies them comes first."""
    limits: dict[str, float] = {}
    for step, shared in zip(steps, fixed, strict=False):
        if step.box_limits != shared.box_limits:
            limits = {name: limit for name, limit in step.box_limits.items() if name != "min_visibility"}
    return numbered([box_filter(limits)] * bool(limits) + [*steps[len(fixed) :]])
