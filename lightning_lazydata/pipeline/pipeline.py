"""`Pipeline`: the stages that a sample goes through, and how it is normalized."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn, Self, TypeVar

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, log
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.libraries.interface import declared_kinds
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.pipeline import compose, presets
from lightning_lazydata.pipeline.batch import parse_batch
from lightning_lazydata.pipeline.checks import randomness
from lightning_lazydata.pipeline.describe import as_config, fingerprints
from lightning_lazydata.pipeline.normalize import (
    IMAGENET,
    UNIT,
    Normalization,
    move_normalize,
    normalizes,
    parse_normalize,
)
from lightning_lazydata.pipeline.parsing import parse_stage, parse_with_output_type
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.pipeline.views import every_step

_P = TypeVar("_P", bound="Pipeline")
_FROM_COMPOSE = "lightning_lazydata.Pipeline.from_compose"
MOST_COPIES = 1000


def _unchangeable(edit: str) -> ConfigError:
    return ConfigError(
        f"{edit} would change nothing, since a Pipeline is fixed once it is made. Assign a new one, as in "
        "dm.pipeline = Pipeline.preset(name, size=48), or Pipeline(fixed=old.fixed, train=[*old.train, step], "
        "eval=old.eval, normalize=old.normalize)."
    )


class _Transforms(list[Any]):
    """A list of a stage's transforms. It is a copy, so it refuses edits."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _unchangeable("Editing this list of steps")

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    @classmethod
    def of(cls, steps: Iterable[Step]) -> Self:
        return cls(step.transform for step in steps)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


class Pipeline:
    """The transforms that samples go through, in stages, and how images are normalized.

    A step is an albumentations transform, a torchvision transform, a `Views`, or a function from the sample dict to a
    sample dict. A stage is a list of steps, or a mapping as in a config; an omitted stage is empty. Steps are copied,
    never altered.

    Args:
        fixed: runs once for each sample, and its result is cached. It may not be random.
        offline: runs after `fixed` on training samples only, and may be random. It is for steps that are too slow for
            every epoch: `copies` results are cached for each sample, and the epochs take them in turn.
        copies: how many results of `offline` each sample has. 0 turns the stage off.
        train: runs in each worker, every epoch.
        eval: runs in place of `train` for validation, test and prediction.
        batch: runs after `train` on whole batches of floats in 0-1, on the Trainer's device. Its steps are
            torchvision or Kornia modules, or functions of the batch dict.
        normalize: `unit` (floats in 0-1), `imagenet`, `dataset` (measured on the training split), `{mean, std}`, or
            None to keep uint8. A Normalize or ToTensor step that ends the stages is taken as this setting.
    """

    @config.suggests_arguments("data.pipeline")
    def __init__(
        self,
        *,
        fixed: Any = None,
        offline: Any = None,
        copies: int | None = None,
        train: Any = None,
        eval: Any = None,
        batch: Any = None,
        normalize: Any = "unit",
    ) -> None:
        given = {"fixed": fixed, "train": train, "eval": eval}
        parsed = {name: parse_with_output_type(spec, f"data.pipeline.{name}") for name, spec in given.items()}
        setting = parse_normalize(normalize)
        if setting is None and any(output == "float" for _, output in parsed.values()):
            setting = UNIT
        # These attributes are the package's own. Users read the properties below.
        self.steps, self.normalization = move_normalize({name: steps for name, (steps, _) in parsed.items()}, setting)
        # What the DataModule that holds it knows of the fields.
        self._given_schema = Schema()
        # The kinds that `additional_targets` gave, also on a Normalize that is no longer among the steps.
        self._implied_kinds = _kinds_of(step.transform for steps, _ in parsed.values() for step in steps)
        randomness.check_declared(self.steps["fixed"])
        self.batch_steps = parse_batch(batch)
        self.copies = None if copies is None else config.whole_number(copies, "data.pipeline.copies", 0, MOST_COPIES)
        if steps := _parse_offline(offline, self.copies):
            self.steps = {"fixed": (), "offline": steps} | self.steps
        given |= {} if copies is None else {"offline": offline, "copies": copies}
        # The config that makes this pipeline again, if it was made from one.
        self.spec: dict[str, Any] | None = None
        #: That config merged over its preset, with `$size` not yet filled in. A schedule edits it.
        self.template: dict[str, Any] | None = None
        self._described = as_config({**given, "batch": batch, "normalize": normalize})

    def __setattr__(self, name: str, value: Any) -> None:
        # `_described` is the last that the constructor sets. A subclass may have attributes of its own.
        if "_described" in vars(self) and (type(self) is Pipeline or name in (*presets.STAGES, *presets.OPTIONS)):
            raise _unchangeable(f"Setting pipeline.{name}")
        super().__setattr__(name, value)

    @classmethod
    def preset(cls, name: presets.PresetName | str, **options: Any) -> Self:
        """A shipped pipeline.

        Its options are `size` (of crops), `stored_size` (follows `size`), `interpolation` (of the resizes in `train`
        and `eval`), a scan's `spacing` and `window`, and the arguments `offline`, `copies`, `batch` and `normalize`.
        """
        config.check_keys(options, presets.OPTIONS, "data.pipeline")
        presets.preset_config(name)
        spec = {"name": name, **config.plain(options)}
        return replaced(cls(**presets.arguments(spec, "plain")), spec=spec, template=presets.expanded(spec, "plain"))

    @classmethod
    def from_compose(cls, train: Any, eval: Any, *, fixed: Any = None) -> Self:
        """A pipeline that gives the same results as two albumentations or torchvision Composes.

        The non-random steps that both start with are cached, and the stages are logged. As in torchvision, a function
        here takes the image. `fixed` has steps to run before both and to cache, such as a resize of large photos.
        """
        given = {"train": train, "eval": eval} | ({} if fixed is None else {"fixed": fixed})
        pipeline = cls._of_composes(**given)
        log.info("%s%s", pipeline, compose.size_advice(pipeline.steps) if fixed is None else "")
        return replaced(pipeline, _described=as_config({"_target_": _FROM_COMPOSE, **given}))

    @classmethod
    def _of_composes(cls, train: Any, eval: Any, fixed: Any = None) -> Self:
        steps, normalization = compose.split_composes(train, eval, fixed)
        return replaced(cls(), steps=steps, normalization=normalization, _implied_kinds=_kinds_of([train, eval]))

    def to_config(self) -> dict[str, Any] | None:
        """Internal: a config that makes this pipeline again. None if there is none, as with a function for a step."""
        if self.spec is not None or (spec := self._described) is None:
            return self.spec
        try:
            with warnings.catch_warnings(action="ignore"):
                if "_target_" in spec:
                    composes = [spec.get(name) for name in ("train", "eval", "fixed")]
                    again = Pipeline._of_composes(*config.instantiate(composes, "data.pipeline"))
                else:
                    again = parse_pipeline(spec, "plain")
            old, new = (list(fingerprints({**one.steps, "batch": one.batch_steps})) for one in (self, again))
        except Exception:
            # A constructor may refuse its own attributes in any way.
            return None
        return spec if (old, self.normalization) == (new, again.normalization) else None

    def summary(self) -> dict[str, Any]:
        """Internal: its settings by name, to show and compare. A step of the user's own has only its name."""
        if self.template is not None:
            return self.template
        stages = {
            stage: {step.name: (as_config({"": step.transform}) or {}).get("", {}) for step in steps}
            for stage, steps in {**self.steps, "batch": self.batch_steps}.items()
        }
        return {**stages, "copies": self.copies, "normalize": self.normalize}

    def stage(self, name: str) -> Stage:
        """Internal: the steps of `fixed`, `offline`, `train` or `eval`, ready to run."""
        return Stage({"offline": (), **self.steps}[name], name, self.schema)

    @property
    def schema(self) -> Schema:
        """Internal: the kinds of the fields, with those that `additional_targets` give."""
        steps = (step for stage in self.steps.values() for step in every_step(stage))
        implied = {**self._implied_kinds, **_kinds_of(step.transform for step in steps)}
        return dataclasses.replace(self._given_schema, declared={**implied, **self._given_schema.declared})

    def with_schema(self, schema: Schema) -> Self:
        """Internal: the pipeline for samples with these fields."""
        return self if schema == self._given_schema else replaced(self, _given_schema=schema)

    @property
    def fixed(self) -> list[Any]:
        return _Transforms.of(self.steps["fixed"])

    @property
    def offline(self) -> list[Any]:
        return _Transforms.of(self.steps.get("offline", ()))

    @property
    def train(self) -> list[Any]:
        return _Transforms.of(self.steps["train"])

    @property
    def eval(self) -> list[Any]:
        return _Transforms.of(self.steps["eval"])

    @property
    def batch(self) -> list[Any]:
        return _Transforms.of(self.batch_steps)

    @property
    def normalize(self) -> str | dict[str, list[float]] | None:
        if not isinstance(setting := self.normalization, Normalization):
            return setting
        setting = dataclasses.replace(setting, scale=None) if setting.scale == 255 else setting
        return {UNIT: "unit", IMAGENET: "imagenet"}.get(setting, {"mean": list(setting.mean), "std": list(setting.std)})

    def __repr__(self) -> str:
        shown = {**self.steps, "batch": self.batch_steps} if self.batch_steps else self.steps
        stages = (f"{name}=[{', '.join(step.name for step in steps)}]" for name, steps in shown.items())
        copies = f", copies={self.copies}" if self.copies else ""
        return f"Pipeline({', '.join(stages)}{copies}, normalize={self.normalize!r})"


def _kinds_of(transforms: Iterable[Any]) -> dict[str, str]:
    return {name: kind for transform in transforms for name, kind in declared_kinds(transform).items()}


def _parse_offline(spec: Any, copies: int | None) -> tuple[Step, ...]:
    steps = parse_stage(spec, "data.pipeline.offline")
    if steps and copies is None:
        raise ConfigError(
            "data.pipeline.offline has steps, but data.pipeline.copies is not set. Say how many results to cache for "
            "each sample, such as copies=8."
        )
    if normalizes(steps):
        raise ConfigError(
            "data.pipeline.offline has a Normalize, which evaluation would not get. Use data.pipeline.normalize."
        )
    return steps if copies else ()


def replaced(pipeline: _P, **attributes: Any) -> _P:
    """A copy of the pipeline with other values for some attributes."""
    copied = copy.copy(pipeline)
    vars(copied).update(attributes)
    return copied


def parse_pipeline(spec: Any, source_preset: str) -> Pipeline:
    """Parses the `pipeline` argument: a preset's name, a Pipeline, or its config."""
    if isinstance(spec, str | None):
        spec = {"name": spec or presets.AUTO}
    if isinstance(spec, dict) and "_target_" in spec:
        # Hydra merges a user's `_target_` into the group `auto`, whose keys then stay behind.
        spec = presets.without_unset(spec)
        if config.locate(spec["_target_"], "data.pipeline") is Pipeline:
            given = {key: value for key, value in spec.items() if not key.startswith("_")}
            spec = {"fixed": None, "normalize": "unit"} | given
        else:
            spec = config.instantiate(spec, "data.pipeline")
    if isinstance(spec, dict):
        template = presets.expanded(spec, source_preset)
        presets.check_is_whole(spec, source_preset)
        return replaced(Pipeline(**presets.arguments(spec, source_preset)), spec=spec, template=template)
    if not isinstance(spec, Pipeline):
        raise ConfigError(
            f"data.pipeline cannot be a {type(spec).__name__}. Give a preset's name, "
            "Pipeline(train=[...], eval=[...]), or for existing Composes, Pipeline.from_compose(train, eval)."
        )
    return spec
