"""What a checkpoint holds of a DataModule: its state, and its arguments as hyperparameters.

Both are plain values only, so that checkpoints load with `weights_only=True`.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from omegaconf.errors import OmegaConfBaseException

from lightning_lazydata import config
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.loading.builder import LoaderBuilder
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.pipeline.pipeline import Pipeline

STATE_FORMAT = 1
_NOT_SAVED = "<an object, not saved>"
# These change no batch, so a restored module can do without them.
_DISPENSABLE = ("executor", "multiprocessing_context", "worker_init_fn")


def save_state(builder: LoaderBuilder, trainer: Trainer | None) -> dict[str, Any]:
    fitted, epochs = builder.fitted, builder.epochs
    return {
        "format": STATE_FORMAT,
        "classes": builder.data.known_classes,
        "split": builder.data.trained_split,
        "normalization": fitted.statistics and fitted.statistics.to_stored(),
        "features": fitted.encoding and fitted.encoding.to_stored(),
        "cursor": epochs.resume.state(trainer),
        "next_epoch": epochs.next_epoch["train"],
    }


def load_state(builder: LoaderBuilder, state: dict[str, Any]) -> None:
    if "format" not in state:
        raise ConfigError("This is not the state of a LazyDataModule. Give what its state_dict() returned.")
    if state["format"] > STATE_FORMAT:
        raise ConfigError(
            f"The checkpoint's data state has format {state['format']}, from a later release. Upgrade this package."
        )
    fitted, epochs = builder.fitted, builder.epochs
    builder.data.expect_classes(state["classes"])
    builder.data.trained_split = state.get("split")
    if state["normalization"]:
        fitted.statistics = Normalization.of(**state["normalization"])
    if state.get("features"):
        fitted.encoding = Encoding.from_stored(state["features"])
    # `validate(ckpt_path=...)` loads the state too, and must not move the next fit.
    if trainer := epochs.fitting:
        epochs.resume.load(trainer, state["cursor"])
    # A stream has no position to go back to, so a resumed run opens the pass after the one that it left.
    if not epochs.trainer or (epochs.fitting and "train" in builder.data.streams):
        epochs.next_epoch["train"] = state["next_epoch"]


def storable(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments as plain values. An object becomes a marker, so that its default never silently replaces it."""
    saved = {}
    for name, value in arguments.items():
        try:
            saved[name] = _plain(value)
        except TypeError:
            saved[name] = None if name in _DISPENSABLE else _NOT_SAVED
    return saved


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


def warn_if_reassigned(given: Mapping[str, Any], name: str, value: Any) -> None:
    """Warns of `dm.<argument> = ...`. It is no error, since a subclass may keep its own value under that name."""
    if name in given and comparable(value) != given[name]:
        warn(f"Setting dm.{name} changes nothing once the module is made. Pass it to LazyDataModule.")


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
    if isinstance(value, Pipeline) and value.spec is not None:
        return _plain(value.spec)
    raise TypeError(type(value))
