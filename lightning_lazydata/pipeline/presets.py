"""Reads pipeline configs: loads the presets in `conf/data/pipeline`, and fills in `$size` and `$stored_size`."""

import functools
from typing import Any, Literal

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError

AUTO = "auto"
#: For editors. The files in `conf/data/pipeline` decide.
PresetName = Literal[
    "cifar", "detection", "imagenet", "imagenet_strong", "keypoints", "plain", "segmentation", "text", "whole"
]
STAGES = ("fixed", "train", "eval")
_SIZES = ("size", "stored_size")


def preset_config(name: str) -> dict[str, Any]:
    names = [known for known in config.shipped_names("pipeline") if known != AUTO]
    own = config.shipped(f"pipeline/{config.one_of(name, names, 'data.pipeline')}")
    bases = [preset_config(base) for base in own.pop("defaults", []) if base != "_self_"]
    return functools.reduce(_merged, [*bases, own])


def without_unset(spec: dict[str, Any]) -> dict[str, Any]:
    """The config without the placeholder values that the config group `auto` puts in it."""
    return {
        key: value
        for key, value in spec.items()
        if not (key in _SIZES and value is None) and not (isinstance(value, str) and value == AUTO)
    }


def _merged(base: Any, edit: Any) -> Any:
    """Merges two configs as Hydra does: mappings merge, all else replaces. Unlike OmegaConf, it takes any object."""
    if not (isinstance(base, dict) and isinstance(edit, dict)) or "_target_" in edit:
        return edit
    return base | {key: _merged(base.get(key), value) for key, value in edit.items()}


def arguments(spec: dict[str, Any], source_preset: str) -> dict[str, Any]:
    """`Pipeline`'s arguments for a config, merged over the preset it names, or if it has no steps, the source's."""
    config.check_keys(spec, (*STAGES, "batch", *_SIZES, "normalize", "name"), "data.pipeline")
    spec = without_unset(spec)
    if "name" in spec or not any(stage in spec for stage in STAGES):
        spec = _merged(preset_config(spec.pop("name", source_preset)), spec)
    given = {
        key: config.whole_number(size, f"data.pipeline.{key}")
        for key in _SIZES
        if (size := spec.pop(key, None)) is not None
    }
    sizes = {"stored_size": round(given["size"] * 256 / 224), **given} if "size" in given else given
    if sizes.get("stored_size", 0) < sizes.get("size", 0):
        raise ConfigError(f"data.pipeline.stored_size={sizes['stored_size']} is below size={sizes['size']}. Raise it.")
    seen: set[Any] = set()
    filled: dict[str, Any] = _fill(spec, sizes, seen)
    for key, size in given.items():
        # A size may also have come in through Hydra's own interpolation.
        if not seen & {f"${key}", size} and not (key == "size" and "$stored_size" in seen):
            raise ConfigError(f"data.pipeline.{key}={size} is used by no step. Remove it, or write ${key} in a step.")
    return filled


def _fill(value: Any, sizes: dict[str, int], seen: set[Any]) -> Any:
    if isinstance(value, dict):
        return {key: _fill(item, sizes, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fill(item, sizes, seen) for item in value]
    if isinstance(value, str | int):
        seen.add(value)
    if isinstance(value, str) and value in ("$size", "$stored_size"):
        if value[1:] not in sizes:
            raise ConfigError(f"A step uses {value}, but data.pipeline.{value[1:]} is not set. Set it.")
        return sizes[value[1:]]
    return value
