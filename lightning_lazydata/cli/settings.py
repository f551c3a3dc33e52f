"""Composes the Hydra config from a command's arguments, and builds the DataModule from it."""

import argparse
import os
import re
import shlex
import sys
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, MissingFileError, suggest
from lightning_lazydata.overrides import check_choices, check_pipeline_node

if TYPE_CHECKING:
    from lightning_lazydata.datamodule import LazyDataModule

_SHIPPED = "lightning_lazydata.conf"
_ARGUMENTS = ["source", "storage", "pipeline", *(key for key in config.DEFAULTS if key[0] != "_" and key != "defaults")]
# `key=value` with its prefixes, or `~key`. A home folder, `~/photos`, is neither.
_OVERRIDE = re.compile(r"(\+{0,2}|~)[A-Za-z_][\w./@-]*=.*|~[A-Za-z_][\w./@-]*", re.ASCII | re.DOTALL)


def has_source(data: dict[str, Any]) -> bool:
    source = data.get("source")
    return not (source == config.MISSING or (isinstance(source, dict) and source.get("root") == config.MISSING))


def require_source(data: dict[str, Any]) -> None:
    if not has_source(data):
        raise ConfigError("No data was named. Give its path, as in: lazydata info data/photos")


def build(data: dict[str, Any]) -> "LazyDataModule":
    """The DataModule of a composed `data` node."""
    # A project's `_target_`s are found from its folder, as they are by `python train.py`.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())

    from lightning_lazydata.datamodule import LazyDataModule

    target = config.locate(data.get("_target_", LazyDataModule), "data")
    if isinstance(target, type) and not issubclass(target, LazyDataModule):
        raise ConfigError(f"data._target_ is {data['_target_']}, not a LazyDataModule. Choose it with data=lazy.")
    # Not Hydra's instantiate, which would bury the error's message and read a `${` in a path a second time.
    module: LazyDataModule = target(**{key: value for key, value in data.items() if not re.fullmatch("_.+_", key)})
    return module


def compose(args: argparse.Namespace) -> dict[str, Any]:
    """The `data` node that training would get, as plain values."""
    paths = [word for word in args.overrides if _is_path(word)]
    if len(paths) > 1:
        raise ConfigError(
            f"Both {paths[0]!r} and {paths[1]!r} were taken as the data's path. Give one path, in quotes if it has "
            "spaces, and write overrides as key=value."
        )
    overrides = [word for word in args.overrides if word not in paths]
    try:
        composed = _compose(args, overrides)
        if not isinstance(composed.get("data"), DictConfig):
            raise ConfigError("The config has no `data` node. Add `- data: lazy` to its defaults, or pass +data=lazy.")
        if args.config_dir is None and args.config_name is None:
            for key in composed.keys() - {"data", "hydra"}:
                if not any(f"${{{key!s}" in word for word in overrides):
                    hint = _prefix_hint(str(key)) or " Leave it out, or give your config with --config-name."
                    raise ConfigError(f"{key!s} is not under `data`, so it would have no effect.{hint}")
        if paths:
            _set_root(composed, paths[0])
        check_choices(data := _resolved(composed), overrides)
        if "pipeline" in data and not OmegaConf.is_interpolation(composed.data, "pipeline"):
            check_pipeline_node(composed.data.pipeline, composed.data.get("split"))
        return data
    except OverrideParseException as error:
        key, _, value = error.override.partition("=")
        quoted = shlex.quote(key + '="' + value.replace('"', r"\"") + '"')
        raise ConfigError(
            f"Hydra cannot parse the override {error.override!r}. Put its value in inner quotes: {quoted}"
        ) from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise ConfigError(_error_message(error, args, overrides)) from error


def _is_path(word: str) -> bool:
    return os.path.lexists(os.path.expanduser(word)) or not _OVERRIDE.fullmatch(word)


def _compose(args: argparse.Namespace, overrides: list[str]) -> DictConfig:
    folder, name = args.config_dir, args.config_name
    if folder is None and name is None:
        ConfigStore.instance().store("lazydata", {"defaults": [{"data": "lazy"}, "_self_"]})
        with hydra.initialize_config_module(_SHIPPED, version_base="1.3"):
            return hydra.compose("lazydata", overrides, return_hydra_config=True)
    if folder is None:
        folder, name = os.path.split(name or "")
    place, name = config.absolute(folder or ".", "--config-dir"), (name or "config").removesuffix(".yaml")
    file = place / f"{name}.yaml"
    if not file.is_file():
        there = sorted(path.stem for path in place.glob("*.yaml"))
        hint = suggest(name, there) if there else "That folder has no .yaml file."
        raise MissingFileError(f"There is no config {file}. Check --config-dir and --config-name. {hint}")
    # Make the shipped config groups available even if the project has no `hydra.searchpath`. A later override wins.
    if not OmegaConf.select(OmegaConf.load(file), "hydra.searchpath"):
        overrides = [f"hydra.searchpath=[pkg://{_SHIPPED}]", *overrides]
    with hydra.initialize_config_dir(str(place), version_base="1.3"):
        return hydra.compose(name, overrides, return_hydra_config=True)


def _set_root(composed: DictConfig, path: str) -> None:
    """Sets the source's path in the composed config. As an override, it would have to fit Hydra's grammar."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    source = composed.data.get("source")
    if source in config.shipped_names("source"):
        raise ConfigError(f"data.source={source} would be taken for a path. Write data/source={source}, with a slash.")
    if not isinstance(source, DictConfig):
        OmegaConf.update(composed, "data.source", literal, force_add=True)
    elif any(key in source.keys() for key in ("root", "name", "_target_")):  # noqa: SIM118, `in` hides a ??? value
        OmegaConf.update(composed, "data.source.root", literal, force_add=True)
    else:
        raise ConfigError(
            f"The path {path!r} stands for data.source.root, but data.source has a source for each split. Say which "
            "one it is, as in +data.source.train=PATH."
        )


def _resolved(composed: DictConfig) -> dict[str, Any]:
    # `${hydra:runtime.cwd}` reads this global.
    running = HydraConfig.instance()
    before = running.cfg
    running.set_config(composed)
    try:
        data: dict[str, Any] = config.plain(composed.data)
        return data
    finally:
        running.cfg = before


def _error_message(error: Exception, args: argparse.Namespace, overrides: list[str]) -> str:
    """An error message from Hydra's, without the search path, and with the nearest name for a misspelt key."""
    message = str(error).partition("Config search path:")[0].strip()
    if unknown := re.match(r"Could not override 'data\.(\w+)'", message):
        config.check_keys([unknown[1]], _ARGUMENTS, "data")
    if unknown := re.match(r"Could not override '([^']*/[^']*)'", message):
        return f"There is no config group {unknown[1]!r}, and no path that starts with '{unknown[1]}='. Correct it."
    # Hydra's advice to add a `+` is of no use for a key that is misspelt, or that lacks its `data.`.
    unknown = re.match(r"Could not override '([\w.]+)'", message)
    if unknown and (hint := _prefix_hint(unknown[1]) or _unknown_key_hint(unknown[1], args, overrides)):
        return f"The config has no {unknown[1]}.{hint}"
    return f"{message}\n{error.__cause__}" if message.startswith("Error merging") and error.__cause__ else message


def _prefix_hint(key: str) -> str:
    """A "Did you mean" hint for a key that was given without its `data.`, or else ""."""
    if key in ("source", "storage", "pipeline"):
        return f" Did you mean data/{key}?"
    if key in config.PARENT_OF and key not in _ARGUMENTS:
        return f" Did you mean data.{config.PARENT_OF[key]}.{key}?"
    return f" Did you mean data.{key}?" if key.partition(".")[0] in _ARGUMENTS else ""


def _unknown_key_hint(key: str, args: argparse.Namespace, overrides: list[str]) -> str:
    if args.config_dir is None and args.config_name is None and not key.startswith("data."):
        return " Its keys start with `data.`; for others, give your own config with --config-name."
    parent, _, name = key.rpartition(".")
    # Only the choices of groups, since the mistake is among the other overrides.
    composed = _compose(args, [word for word in overrides if "/" in word.partition("=")[0]])
    if isinstance(node := OmegaConf.select(composed, parent), str) and parent == "data.codec":
        return f" Give the codec whole, as in 'data.codec={{name:jpeg,{name}:...}}'."
    if not isinstance(node, DictConfig):
        return ""
    if parent == "data.source" and (
        having := [kind for kind in config.shipped_names("source") if name in config.shipped(f"source/{kind}")]
    ):
        return f" Choose a data/source that has it: {', '.join(having)}."
    return f" {suggest(name, map(str, node))} To add it as a new key, write +{key}=..."
