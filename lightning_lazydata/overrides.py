"""Refuses a choice on Hydra's command line that the composed config has lost, and that would do nothing in silence."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError


def check_running_app() -> None:
    """Checks the Hydra app that is running, if any. Its config is read back from where Hydra has saved it."""
    app = HydraConfig.get() if HydraConfig.initialized() else None
    if app and app.overrides.task and app.output_subdir and not OmegaConf.is_missing(app.runtime, "output_dir"):
        file = Path(app.runtime.output_dir, app.output_subdir, "config.yaml")
        saved = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else None
        if isinstance(saved, dict) and isinstance(data := saved.get("data"), dict):
            check_choices(data, app.overrides.task)


def check_choices(data: Mapping[str, Any], overrides: Iterable[str]) -> None:
    """Raises unless `data` has each source, storage and pipeline that these overrides choose by name."""
    last = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    for group in ("source", "storage", "pipeline"):
        node, shipped = data.get(group), config.shipped_names(group)
        name = node.get("name") if isinstance(node, dict) else node
        if (chosen := last.get(f"data.{group}")) in shipped and name != chosen:
            raise ConfigError(
                f"data.{group}={chosen} is lost, since a later override replaces that text with a mapping. Write "
                f"data/{group}={chosen}, with a slash."
            )
        if (chosen := last.get(f"data/{group}")) in shipped and isinstance(name, str) and name != chosen:
            instead = f"data.source.root={name}" if group == "source" and name not in shipped else ""
            raise ConfigError(
                f"data/{group}={chosen} does nothing, since data.{group} is then set to {name}. Remove that, and in "
                f"its place write {instead or f'`- override data/{group}: {name}` in the defaults of your YAML'}."
            )
