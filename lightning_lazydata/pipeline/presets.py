"""Reads pipeline configs: loads the presets in `conf/data/pipeline`, and fills in `$size` and `$stored_size`."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import cv2

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError

AUTO = "auto"
#: For editors. The files in `conf/data/pipeline` decide.
PresetName = Literal[
    "cifar",
    "detection",
    "imagenet",
    "imagenet_strong",
    "keypoints",
    "pairs",
    "plain",
    "randaugment",
    "segmentation",
    "simclr",
    "text",
    "volume",
    "whole",
]
BOX_PRESETS = ("detection", "keypoints")
STAGES = ("fixed", "train", "eval")
_SIZES = ("size", "stored_size")
_WITHOUT_STEPS = ("plain", "volume")
#: Each of these options puts a step at the start of `fixed`.
FOR_SCANS = {"spacing": "Resample", "window": "IntensityWindow"}
#: What a config may set besides its stages and the name of its preset.
OPTIONS = (*_SIZES, "interpolation", *FOR_SCANS, "offline", "copies", "batch", "normalize")
_RESIZES = ("Resize", "RandomResizedCrop", "SmallestMaxSize", "LongestMaxSize")
_INTERPOLATIONS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}


def preset_config(name: str) -> dict[str, Any]:
    names = [known for known in config.shipped_names("pipeline") if known != AUTO]
    own = config.shipped(f"pipeline/{config.one_of(name, names, 'data.pipeline')}")
    bases = [preset_config(base) for base in own.pop("defaults", []) if base != "_self_"]
    return functools.reduce(merged, [*bases, own])


def without_unset(spec: dict[str, Any]) -> dict[str, Any]:
    """The config without the placeholder values that the config group `auto` puts in it."""
    return {
        key: value
        for key, value in spec.items()
        if not (key in (*_SIZES, "interpolation") and value is None) and not (isinstance(value, str) and value == AUTO)
    }


def merged(base: Any, edit: Any) -> Any:
    """Merges two configs as Hydra does: mappings merge, all else replaces. Unlike OmegaConf, it takes any object."""
    if not (isinstance(base, dict) and isinstance(edit, dict)) or "_target_" in edit:
        return edit
    return base | {key: merged(base.get(key), value) for key, value in edit.items()}


def is_unnamed_with_steps(spec: Any) -> bool:
    """Whether this is a config with stages that names no preset and no class."""
    keys = without_unset(spec).keys() if isinstance(spec, dict) else set()
    return bool(keys & set(STAGES)) and not keys & {"name", "_target_"}


def name_in(spec: dict[str, Any], source_preset: str) -> str | None:
    """The preset that a config edits: the one that it names, or if it has no steps, the source's."""
    return None if is_unnamed_with_steps(spec) else str(without_unset(spec).get("name", source_preset))


def check_is_whole(spec: dict[str, Any], source_preset: str) -> None:
    """Refuses stages that may be meant as an edit of the source's preset, or as its replacement."""
    if source_preset not in _WITHOUT_STEPS and is_unnamed_with_steps(spec) and "normalize" not in without_unset(spec):
        stage = next(stage for stage in STAGES if stage in spec)
        key = "data/pipeline" if source_preset in config.shipped_names("pipeline") else "+data.pipeline.name"
        raise ConfigError(
            f"data.pipeline.{stage} has steps, but it is not clear whether they edit this source's preset, "
            f"{source_preset}, or replace it. Add one of these lines:\n"
            f"  {key}={source_preset}  to edit the preset (in Python or YAML, name: {source_preset})\n"
            "  data.pipeline.normalize=unit  to run only your steps (or another normalize, such as imagenet)"
        )


def expanded(spec: dict[str, Any], source_preset: str) -> dict[str, Any]:
    """A config merged over the preset that it edits. `$size` stays in it."""
    config.check_keys(spec, (*STAGES, *OPTIONS, "name"), "data.pipeline")
    name, own = name_in(spec, source_preset), without_unset(spec | {"name": AUTO})
    return own if name is None else merged(preset_config(name), own)


def sizes_of(spec: dict[str, Any]) -> dict[str, int]:
    """The `size` and `stored_size` of an expanded config, as far as it has them."""
    given = {key: config.whole_number(spec[key], f"data.pipeline.{key}") for key in _SIZES if spec.get(key) is not None}
    return {"stored_size": round(given["size"] * 256 / 224), **given} if "size" in given else given


def arguments(spec: dict[str, Any], source_preset: str) -> dict[str, Any]:
    """`Pipeline`'s arguments for a config."""
    spec = expanded(spec, source_preset)
    sizes = sizes_of(spec)
    given = {key: size for key in _SIZES if (size := spec.pop(key, None)) is not None}
    if sizes.get("stored_size", 0) < sizes.get("size", 0):
        raise ConfigError(f"data.pipeline.stored_size={sizes['stored_size']} is below size={sizes['size']}. Raise it.")
    if (interpolation := spec.pop("interpolation", None)) is not None:
        spec |= _with_interpolation({stage: spec.get(stage) for stage in ("train", "eval")}, interpolation)
    if first := {step: {key: value} for key, step in FOR_SCANS.items() if (value := spec.pop(key, None)) is not None}:
        spec["fixed"] = [first, spec.get("fixed")]
    seen = set(leaves(spec))
    for key, size in given.items():
        # A size may also have come in through Hydra's own interpolation.
        if not seen & {f"${key}", size} and not (key == "size" and "$stored_size" in seen):
            raise ConfigError(f"data.pipeline.{key}={size} is used by no step. Remove it, or write ${key} in a step.")
    return dict(fill(spec, sizes))


def _with_interpolation(stages: dict[str, Any], name: Any) -> dict[str, Any]:
    """The stages with this interpolation, a name or OpenCV's number, in each resize that does not set its own."""
    known = type(name) is int and name in _INTERPOLATIONS.values()
    number = name if known else _INTERPOLATIONS[config.one_of(name, _INTERPOLATIONS, "data.pipeline.interpolation")]
    resizes = []

    def edited(value: Any, key: str = "") -> Any:
        if isinstance(value, list | tuple):
            return [edited(item) for item in value]
        if not isinstance(value, dict) or "_target_" in value:
            return value
        if key.partition("_")[0] in _RESIZES:
            resizes.append(key)
            return {"interpolation": number} | value
        return {inner: edited(item, str(inner)) for inner, item in value.items()}

    stages = {stage: edited(steps) for stage, steps in stages.items()}
    if not resizes:
        raise ConfigError(
            f"data.pipeline.interpolation={name} is used by no step: train and eval name no albumentations resize. "
            "Remove it, or set it in a step."
        )
    return stages


def leaves(value: Any) -> Iterator[str | int]:
    """Each key, text and whole number in a config."""
    if isinstance(value, str | int):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from leaves(item)


def fill(value: Any, sizes: dict[str, int]) -> Any:
    """The value with numbers for `$size` and `$stored_size`."""
    if isinstance(value, dict):
        return {key: fill(item, sizes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [fill(item, sizes) for item in value]
    if isinstance(value, str) and value in ("$size", "$stored_size"):
        if value[1:] not in sizes:
            raise ConfigError(f"A step uses {value}, but data.pipeline.{value[1:]} is not set. Set it.")
        return sizes[value[1:]]
    return value
