"""The `schedule` argument: edits of the pipeline's training steps, each of which holds from an epoch on.

Only `train` and `batch` can change, so that one cache serves all epochs and evaluation stays comparable.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline import presets
from lightning_lazydata.pipeline.describe import fingerprints
from lightning_lazydata.pipeline.pipeline import Pipeline, parse_pipeline, replaced

#: Each entry's first epoch, with an edit of the config or a pipeline to go on from. They are in the order of epochs.
Schedule: TypeAlias = tuple[tuple[int, dict[str, Any] | Pipeline], ...]

_TRAINING_STAGES = ("train", "batch")
_EDITABLE = ("size", "interpolation", *_TRAINING_STAGES)


def parse_schedule(given: Any) -> Schedule:
    if not isinstance(given, dict | None):
        raise ConfigError(f"data.schedule cannot be {given!r}. Give edits by their first epoch: {{10: {{size: 224}}}}.")
    entries: dict[int, Any] = {}
    for key, entry in (given or {}).items():
        # Hydra's command line gives keys as text, so an override comes beside the YAML's entry and not in it.
        number = int(key) if isinstance(key, str) and key.isdecimal() else key
        epoch = config.whole_number(number, "An epoch in data.schedule", 0)
        if not isinstance(entry, str | dict | Pipeline | None):
            raise ConfigError(f"data.schedule.{key} cannot be {entry!r}. Give an edit such as {{size: 224}}.")
        entries[epoch] = presets.merged(entries.get(epoch), {"name": entry} if isinstance(entry, str) else entry) or {}
    return tuple(
        (epoch, parse_pipeline(entry, "plain") if isinstance(entry, dict) and _is_whole(entry) else entry)
        for epoch, entry in sorted(entries.items())
    )


def _is_whole(entry: dict[str, Any]) -> bool:
    """Whether a config is a pipeline and not an edit, by the same rule as for the module's own."""
    return bool(entry.keys() & {"name", "_target_"}) or (presets.is_unnamed_with_steps(entry) and "normalize" in entry)


def in_force(by_first_epoch: Mapping[int, Any], epoch: int) -> int:
    """The key of the entry that holds in this epoch. There must be one for epoch 0."""
    return max(first for first in by_first_epoch if first <= epoch)


def training_pipelines(own: Pipeline, schedule: Schedule) -> dict[int, Pipeline]:
    """The pipeline that training uses from each epoch on. Each is the module's `own`, but for its training steps."""
    pipelines, current, spec = {0: own}, own, _editable(own)
    for epoch, entry in schedule:
        try:
            spec = _replacement(entry, own) if isinstance(entry, Pipeline) else _edited(spec, current, entry)
            pipelines[epoch] = current = _with_training_steps(own, spec)
        except ConfigError as error:
            raise ConfigError(f"data.schedule.{epoch}: {error}") from error
    return pipelines


def _editable(pipeline: Pipeline) -> dict[str, Any]:
    """The pipeline's config. For one that was made of objects, it holds those."""
    steps = {stage: _steps_by_name(pipeline, stage) for stage in _TRAINING_STAGES}
    return pipeline.template or {**steps, "normalize": pipeline.normalize}


def _steps_by_name(pipeline: Pipeline, stage: str) -> dict[str, Step]:
    return {step.name: step for step in (pipeline.batch_steps if stage == "batch" else pipeline.steps[stage])}


def _edited(spec: dict[str, Any], current: Pipeline, edit: dict[str, Any]) -> dict[str, Any]:
    """The config `spec`, from which `current` was made, with an edit."""
    config.check_keys(edit, (*presets.STAGES, *presets.OPTIONS), "data.pipeline")
    now = spec | presets.sizes_of(spec)
    for key in edit.keys() - _EDITABLE:
        if presets.merged(now.get(key), edit[key]) != now.get(key):
            raise _not_editable(key)
    for stage in (stage for stage in _TRAINING_STAGES if isinstance(edit.get(stage), dict)):
        if not isinstance(steps := spec.get(stage), dict) or "_target_" in steps:
            spec = spec | {stage: _steps_by_name(current, stage)}
        for name, options in edit[stage].items():
            if isinstance(options, dict) and "_target_" not in options and isinstance(spec[stage].get(name), Step):
                raise ConfigError(
                    f"{stage}.{name} was given as an object or in a list, so its arguments cannot be edited. Give a "
                    "new object in its place, or null."
                )
    edited: dict[str, Any] = presets.merged(spec, {key: edit[key] for key in edit.keys() & _EDITABLE})
    return edited | {"stored_size": now.get("stored_size")}


def _replacement(pipeline: Pipeline, own: Pipeline) -> dict[str, Any]:
    """The config of a pipeline that takes the place of `own`. Its cached stages must be the same, or empty."""
    spec, own_spec = _editable(pipeline), _editable(own)
    stored_size = presets.sizes_of(own_spec).get("stored_size")
    if stored_size and spec.get("stored_size") not in (None, stored_size):
        raise _not_editable("stored_size")
    for stage in ("fixed", "offline"):
        # The same config counts as the same steps, whatever `size` has filled in.
        if pipeline.steps.get(stage) and not (spec.get(stage) and spec[stage] == own_spec.get(stage)):
            new, old = (list(fingerprints({stage: one.steps.get(stage, ())})) for one in (pipeline, own))
            if new != old:
                raise _not_editable(stage)
    return spec | {"stored_size": stored_size}


def _with_training_steps(own: Pipeline, spec: dict[str, Any]) -> Pipeline:
    own_spec = _editable(own)
    own_sizes, sizes = presets.sizes_of(own_spec), presets.sizes_of(spec)
    in_training = presets.leaves([spec.get(stage) for stage in _TRAINING_STAGES])
    if (size := sizes.get("size")) not in (None, own_sizes.get("size")) and "$size" not in in_training:
        raise ConfigError(f"size={size} changes only train, where no step has $size. Write $size in a step there.")
    if size and "$stored_size" in presets.leaves(own_spec.get("fixed")) and size > own_sizes["stored_size"]:
        raise ConfigError(
            f"size={size} is above the cache's stored_size, {own_sizes['stored_size']}. Make data.pipeline.size the "
            "largest size, and start the schedule with the smaller one."
        )
    live = {"train": None} | {key: spec[key] for key in spec.keys() & {*_EDITABLE, "eval", "normalize"} - {"size"}}
    made = parse_pipeline(presets.fill(live, sizes), "plain")
    if made.normalize != own.normalize:
        raise ConfigError(f"normalize is {made.normalize}, but evaluation has {own.normalize}. Give the same.")
    return replaced(own, steps=own.steps | {"train": made.steps["train"]}, batch_steps=made.batch_steps, template=spec)


def _not_editable(key: str) -> ConfigError:
    return ConfigError(
        f"{key} cannot change, since all epochs share one cache and one evaluation. Set it in data.pipeline, and "
        f"schedule only {', '.join(_EDITABLE)}."
    )
