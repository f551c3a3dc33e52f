"""What a checkpoint holds of a DataModule: its state, and its arguments as hyperparameters.

Both are plain values only, so that checkpoints load with `weights_only=True`.
"""

import os
import traceback
from typing import Any, Self, cast

import numpy as np
from lightning.fabric.utilities.cloud_io import _load as pl_load
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from omegaconf.errors import OmegaConfBaseException

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.pipeline import presets
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.sampling.batch_sampler import Position
from lightning_lazydata.sampling.history import Conditions, History, Span
from lightning_lazydata.sampling.resume import ResumeState
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.folders.single_images import file_options, names_images
from lightning_lazydata.splits.names import SPLITS
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.trained import Trained

#: Format 2 is format 1 with a selection, which a release that cannot follow one must refuse.
STATE_FORMAT = 2
_NOT_SAVED = "<an object, not saved>"
# These change no batch, so a restored module can do without them.
_DISPENSABLE = ("executor", "multiprocessing_context", "worker_init_fn")


class RestoredAnywhere:
    """A mixin for a DataModule, whose checkpoint then loads in any working folder, and for data with no `train`."""

    @_restricted_classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Makes the module again from a checkpoint. Keyword arguments replace those that it holds.

        A relative path that leads nowhere from the working folder starts from the one that the module was made in.
        """
        weights_only = args[2] if len(args) > 2 else kwargs.get("weights_only")
        saved, state = _read_ahead(checkpoint_path, weights_only, cls.__qualname__)
        kwargs = _with_whole_pipelines(saved) | kwargs
        source = config.plain(kwargs.get("source"))
        if isinstance(source, dict) and source.keys() <= set(SPLITS) - {"train"}:
            source = _read_as_trained(source, state.get("files", {}))
            kwargs = _without_training(saved, state) | kwargs | {"source": source}
        with config.starting_from(state.get("folders", ())):
            return cast(Self, super().load_from_checkpoint(checkpoint_path, *args, **kwargs))  # type: ignore[misc]


def _read_ahead(file: Any, weights_only: bool | None, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's arguments, and its state for the class of this name, which Lightning hands over too late."""
    start = file.tell() if hasattr(file, "seek") else None
    contents = pl_load(file, "cpu", weights_only)
    if start is not None:
        file.seek(start)
    return contents.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {}), contents.get(name, {})


def _with_whole_pipelines(arguments: dict[str, Any]) -> dict[str, Any]:
    """What must replace a saved pipeline with stages and no `normalize`, which earlier releases took as whole."""
    spec = arguments.get("pipeline")
    if presets.is_unnamed_with_steps(spec) and "source" in arguments:
        return {"pipeline": {"normalize": "unit"} | presets.without_unset(arguments["pipeline"])}
    parts = {name: part for name, part in arguments.items() if isinstance(part, dict) and "source" in part}
    return {name: part | _with_whole_pipelines(part) for name, part in parts.items()}


def _without_training(arguments: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """What must replace the saved arguments when the training source is left out."""
    # There is nothing to divide, and `auto` has to stay the preset that the model was trained with.
    changed: dict[str, Any] = dict.fromkeys(arguments.keys() & {"split", "exclude", "schedule"})
    if "pipeline" in arguments and state.get("preset"):
        spec = {} if arguments["pipeline"] in (None, presets.AUTO) else arguments["pipeline"]
        if isinstance(spec, dict) and not presets.without_unset(spec).keys() & {"name", "_target_", *presets.STAGES}:
            changed["pipeline"] = spec | {"name": state["preset"]}
    return changed


def _read_as_trained(source: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """The splits' sources, with each that is only a path, or a list of files, read as the training images were."""

    def one(given: Any) -> Any:
        files = isinstance(given, list | tuple) and names_images(given, options)
        if not (options and (files or isinstance(given, str | os.PathLike))):
            return given
        if "loader" in options:
            raise ConfigError(
                "The training images were read by a loader, which the checkpoint does not hold. Pass it again, as in "
                f"source={{'predict': {{'root': {given!r:.80}, 'loader': ...}}}}, with training's color and bands."
            )
        return {"root": given, **options}

    return {split: one(given) for split, given in source.items()}


def save_state(state: ModuleState, trainer: Trainer | None) -> dict[str, Any]:
    """The module's `state_dict`."""
    settings, epochs = state.settings, state.epochs
    options, cursor = file_options(settings.any_source), epochs.resume.state(trainer)
    return {
        "format": STATE_FORMAT if epochs.order.has_selection else 1,
        "folders": list(settings.folders),
        # An export's default is its own pipeline, and no preset.
        "preset": None if isinstance(settings.indexed, Exported) else settings.preset,
        "files": _plain(options | {"loader": _NOT_SAVED} if "loader" in options else options),
        **state.to_save().to_stored(),
        "cursor": cursor,
        "seed": cursor["seed"] if cursor else epochs.seed,
        "order": epochs.order.to_stored(),
        "next_epoch": epochs.next_epoch["train"],
        "history": epochs.history.to_stored(),
        "pipelines": {steps: storable(arguments) for steps, arguments in state.pipelines.items()},
        "set_in_fit": state.set_in_fit,
    }


def check_format(state: dict[str, Any], key: str, owner: str, newest: int) -> None:
    """Raises unless this is a state that `owner` can read. `key` is one that only its states have."""
    if state.get("format", 0) > newest:
        raise ConfigError(
            f"The checkpoint's data state has format {state['format']}, from a later release. Upgrade this package."
        )
    if key not in state:
        raise ConfigError(f"This is not the state of a {owner}. Give what its state_dict() returned.")


def load_state(state: ModuleState, stored: dict[str, Any]) -> None:
    """Restores what `save_state` returned."""
    check_format(stored, "cursor", "LazyDataModule", STATE_FORMAT)
    state.restore(Trained.from_stored(stored))
    epochs = state.epochs
    # `validate(ckpt_path=...)` loads the state too, and must not move the next fit.
    if trainer := epochs.fitting:
        epochs.resume.load(trainer, stored["cursor"])
    if not epochs.trainer or (epochs.fitting and not stored["cursor"]):
        epochs.restore_seed((stored["cursor"] or stored).get("seed"))
    if epochs.fitting or not epochs.trainer:
        epochs.order.load(stored.get("order"))
        epochs.history = _history(stored, state.settings.batch_size)
        whole = {steps: one for steps, one in stored.get("pipelines", {}).items() if _NOT_SAVED not in one.values()}
        state.pipelines = whole | state.pipelines
    if not epochs.trainer:
        epochs.next_epoch["train"] = stored["next_epoch"]


def _history(stored: dict[str, Any], batch_size: int) -> History:
    """The run's history. An earlier release kept only the position, which tells of the epochs since any selection."""
    if "history" in stored:
        return History.from_stored(stored["history"])
    if not stored["cursor"]:
        return History()
    saved = ResumeState.from_stored(stored["cursor"])
    steps, latest = saved.epoch_steps, saved.position.epoch
    first = latest if stored["format"] > 1 else 0
    conditions = Conditions(saved.seed, max(1, steps.batch // batch_size), batch_size, steps.limit)
    return History((Span(conditions, first, 0, Position(first)),), latest, is_fit=True)


def pipeline_set_in_fit(stored: dict[str, Any]) -> Any:
    """The config of a pipeline that was set during the checkpoint's fit. None if there is none, or it was an object."""
    spec = (stored.get("set_in_fit") or {}).get("config")
    return None if spec == _NOT_SAVED else spec


def storable(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as plain values. An object becomes a marker, so that its default never silently replaces it."""
    saved = {}
    for name, value in arguments.items():
        try:
            saved[name] = _plain(value)
        except TypeError:
            saved[name] = None if name in _DISPENSABLE else _NOT_SAVED
    return saved


def save_arguments(module: LightningDataModule, arguments: dict[str, Any]) -> None:
    """Saves the arguments as the module's hyperparameters."""
    # Lightning compares them with each argument of an `__init__` above `frame`, which fails for an array.
    *_, (outermost, _) = traceback.walk_stack(None)
    module.save_hyperparameters(storable(arguments), frame=outermost)


def check_restored(arguments: dict[str, Any]) -> None:
    if lost := [name for name, value in arguments.items() if isinstance(value, str) and value == _NOT_SAVED]:
        raise ConfigError(
            f"The checkpoint does not hold {' or '.join(lost)}, which was a Python object and not a config. "
            f"Pass it again: load_from_checkpoint(path, {', '.join(f'{name}=...' for name in lost)})."
        )


def comparable(value: Any) -> Any:
    """A stand-in by which to compare an argument, without keeping an object that may not pickle."""
    try:
        return _plain(config.plain(value))
    except (TypeError, OmegaConfBaseException):
        return type(value).__name__, id(value)


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Pipeline) and (spec := value.to_config()) is not None:
        return _plain(spec)
    raise TypeError(type(value))
