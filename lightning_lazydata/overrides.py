"""Refuses a choice that Hydra has lost in composing the config, and that would do nothing in silence."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError

_GROUPS = ("source", "storage", "pipeline")


def check_arguments(pipeline: Any, split: Any) -> None:
    """Checks the Hydra app that is running, if any, and these two arguments of a module, as they were given."""
    if (data := _saved_data()) is not None:
        check_choices(data, HydraConfig.get().overrides.task)
        saved = data.get("pipeline")
        if not (isinstance(saved, dict) and isinstance(pipeline, DictConfig) and saved.keys() == set(pipeline)):
            # An interpolation or the app's own code has given this pipeline.
            return
    check_pipeline_node(pipeline, split)


def _saved_data() -> dict[Any, Any] | None:
    """The `data` of the running Hydra app, unresolved, read back from where Hydra has saved it."""
    app = HydraConfig.get() if HydraConfig.initialized() else None
    if not (app and app.output_subdir) or OmegaConf.is_missing(app.runtime, "output_dir"):
        return None
    file = Path(app.runtime.output_dir, app.output_subdir, "config.yaml")
    saved = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else None
    return data if isinstance(saved, dict) and isinstance(data := saved.get("data"), dict) else None


def check_choices(data: Mapping[str, Any], overrides: Iterable[str]) -> None:
    """Raises unless `data` has each value that these overrides give it, and each group that they choose."""
    last = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    for key, value in last.items():
        inner = next((other for other in last if other.startswith(f"{key}.")), None)
        if inner and key.startswith("data.") and re.fullmatch(r"(?!null$)[\w./-]+", value):
            group = key.removeprefix("data.")
            is_choice = group in _GROUPS and value in config.shipped_names(group)
            fix = f"data/{group}={value}, with a slash" if is_choice else f"both as keys under {key}"
            raise ConfigError(f"Of {key}={value} and {inner}={last[inner]}, Hydra keeps only the later. Write {fix}.")
    for group in _GROUPS:
        node, shipped = data.get(group), config.shipped_names(group)
        name = node.get("name") if isinstance(node, dict) else node
        if (chosen := last.get(f"data/{group}")) in shipped and isinstance(name, str) and name != chosen:
            instead = f"data.source.root={name}" if group == "source" and name not in shipped else ""
            raise ConfigError(
                f"data/{group}={chosen} does nothing, since data.{group} is then set to {name}. Remove that, and in "
                f"its place write {instead or f'`- override data/{group}: {name}` in the defaults of your YAML'}."
            )


def check_pipeline_node(pipeline: Any, split: Any) -> None:
    """Raises if an edit may have replaced a preset's name, as `+data.pipeline.size=28` does after `pipeline: cifar`.

    It takes the nodes as Hydra composed them, so it also sees what YAML files did, and needs no running app. The flag
    on `split` tells that they come from our config.
    """
    if not _has_flag(split) or _has_flag(pipeline) or not isinstance(pipeline, DictConfig):
        return
    is_whole = set(pipeline) & {"name", "_target_", "fixed", "train", "eval"}
    # A copy of the group `auto` has lost the flag too.
    if pipeline and not is_whole and pipeline.get("normalize") != "auto":
        raise ConfigError(
            "data.pipeline names no preset, and has replaced another value. Hydra drops a name such as "
            "data.pipeline=cifar when a key is added under it. Write data/pipeline=NAME, with a slash, or add "
            "+data.pipeline.name=NAME (in YAML, name: NAME). The source's own preset is auto."
        )


def _has_flag(node: Any) -> bool:
    """Whether this is still the node that `data: lazy` made. `conf/__init__.py` sets the flag."""
    return isinstance(node, DictConfig) and bool(node._get_flag("lazydata_composed"))  # noqa: SLF001
