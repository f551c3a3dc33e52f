"""The DataModule's arguments as a checkpoint can hold them: plain values that load with `weights_only=True`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from omegaconf.errors import OmegaConfBaseException

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.pipeline.pipeline import Pipeline

_NOT_SAVED = "<an object, not saved>"
# These change no batch, so a restored module can do without them.
_DISPENSABLE = ("executor", "multiprocessing_context", "worker_init_fn")


def storable(arguments: dict[str, Any]) -> dict[str, Any]:
    """An argument that is an object is saved as a marker, so that it is never silently replaced by its default."""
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


def mark_of(value: Any) -> Any:
    """What tells an argument from another value, without keeping an object that may not pickle."""
    try:
        return _plain(config.plain(value))
    except (TypeError, OmegaConfBaseException):
        return type(value).__name__, id(value)


def mind_late_change(marks: Mapping[str, Any], name: str, value: Any) -> None:
    """Only a warning, since a subclass may keep a value of its own under an argument's name."""
    if name in marks and mark_of(value) != marks[name]:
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
    if isinstance(value, Pipeline) and value._config is not None:
        return _plain(value._config)
    raise TypeError(type(value))
