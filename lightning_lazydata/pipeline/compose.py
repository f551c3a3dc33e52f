"""Splits a train and an eval Compose into `fixed`, `train` and `eval` stages that give the same results."""

import dataclasses
from typing import Any

import numpy as np

from lightning_lazydata.errors import ConfigError, StepError
from lightning_lazydata.pipeline import probe
from lightning_lazydata.pipeline.adapters import albu, planners
from lightning_lazydata.pipeline.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.pipeline.normalize import UNIT, Setting, Stages, common, without_closing
from lightning_lazydata.pipeline.parsing import numbered, parse_with_form
from lightning_lazydata.pipeline.step import Step

# These leave every box in full view, so they can be cached whatever limits each Compose puts on boxes.
_KEEP_BOXES = ("Resize", "SmallestMaxSize", "LongestMaxSize", "Pad", "PadIfNeeded")


def divide(train: Any, eval: Any) -> tuple[Stages, Setting]:
    given = {"train": train, "eval": eval}
    parsed = [parse_with_form(compose, f"data.pipeline.{name}", on_image=True) for name, compose in given.items()]
    live, forms = zip(*parsed, strict=True)
    shorter, closing = zip(*(without_closing(steps, literally=True) for steps in live), strict=True)
    # Without scaling, ToTensorV2 and PILToTensor give uint8.
    setting: Setting = None if set(forms) == {"tensor"} else UNIT
    if shared := common(closing):
        live, setting = shorter, shared
    fixed = _fixed_prefix(*live)
    rest = {name: _rest(steps, fixed) for name, steps in zip(given, live, strict=True)}
    if fixed and planners.resize_plan(fixed[0].transform):
        # Wrap a leading resize, or large JPEGs would be decoded at a reduced scale and differ from the Compose's.
        fixed = (dataclasses.replace(fixed[0], transform=albu.in_turn([fixed[0].transform])), *fixed[1:])
    return {"fixed": fixed, **rest}, setting


def _fixed_prefix(train: tuple[Step, ...], eval: tuple[Step, ...]) -> tuple[Step, ...]:
    """The leading steps that both share and that are not random. It stops before floats, which are 4 times larger."""
    sample = {"image": np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8)}
    prefix = []
    for pair in zip(train, eval, strict=False):
        if pair[0].box_limits != pair[1].box_limits and albu.stock_name(pair[0].transform) in _KEEP_BOXES:
            pair = dataclasses.replace(pair[0], box_limits={}), dataclasses.replace(pair[1], box_limits={})
        if Fingerprinter()(pair[0]) != Fingerprinter()(pair[1]) or albu.further_fields(pair[0].transform):
            break
        try:
            probe.check_declared(pair[:1])
            sample = probe.check_by_running(pair[:1], sample)
        except (ConfigError, StepError):
            break
        if sample["image"].dtype != np.uint8:
            break
        prefix.append(pair[0])
    return tuple(prefix)


def _rest(steps: tuple[Step, ...], fixed: tuple[Step, ...]) -> tuple[Step, ...]:
    """The steps after the fixed ones. If those lost their box size limits, a filter that applies them comes first."""
    dropped_limits = [
        step.box_limits for step, shared in zip(steps, fixed, strict=False) if step.box_limits != shared.box_limits
    ]
    limits = {
        name: limit
        for name, limit in (dropped_limits[-1] if dropped_limits else {}).items()
        if name != "min_visibility"
    }
    return numbered([Step("BboxParams", albu.box_filter(), "keywords", limits)] * bool(limits) + [*steps[len(fixed) :]])
