"""Turns what users write, in Python or in a Hydra config, into checked values and objects."""

import functools
import importlib
import importlib.resources
import inspect
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra.utils
from omegaconf import DictConfig, ListConfig, OmegaConf

from lightning_lazydata.errors import ConfigError, LazyDataError, MissingExtraError, suggest

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

MISSING = "???"


def plain(value: Any) -> Any:
    """The value with every Hydra container in it replaced by a dict or a list."""
    if isinstance(value, DictConfig | ListConfig):
        return OmegaConf.to_container(value, resolve=True)
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(item) for item in value)
    return value


def shipped(name: str) -> dict[str, Any]:
    """A config of this package, such as `pipeline/imagenet`, as it is written."""
    file = importlib.resources.files("lightning_lazydata.conf").joinpath(f"data/{name}.yaml")
    return cast(dict[str, Any], plain(OmegaConf.create(file.read_text(encoding="utf-8"))))


def shipped_names(group: str) -> list[str]:
    folder = importlib.resources.files("lightning_lazydata.conf").joinpath(f"data/{group}")
    return sorted(file.name.removesuffix(".yaml") for file in folder.iterdir() if file.name.endswith(".yaml"))


DEFAULTS = shipped("lazy")
# Keys that are often given one level too high.
_HOMES = {
    **dict.fromkeys(DEFAULTS["split"], "split"),
    **dict.fromkeys(("root", "classes", "color"), "source"),
    **dict.fromkeys(("size", "stored_size", "normalize"), "pipeline"),
}


def absolute(path: Any, where: str) -> Path:
    """A path as the user meant it: from the folder that they started in, even after Hydra's chdir."""
    if not isinstance(path, str | int | os.PathLike) or path in ("", MISSING):
        raise ConfigError(f"{where} is not set to a path (it is {path!r}). Set it, as in {where}=data/photos.")
    return Path(hydra.utils.to_absolute_path(os.path.expanduser(str(path))))


def check_keys(given: Iterable[Any], known: Collection[str], where: str) -> None:
    for key in given:
        if key not in known:
            parent = _HOMES.get(key) if where == "data" else None
            hint = f"Did you mean data.{parent}.{key}?" if parent else suggest(key, known)
            raise ConfigError(f"{where}.{key} is not a known option. {hint}")


def one_of(value: T, options: Collection[Any], where: str) -> T:
    if not any(value is option or (isinstance(value, str) and value == option) for option in options):
        raise ConfigError(f"{where} cannot be {value!r}. {suggest(value, map(str, options))}")
    return value


def flag(value: Any, where: str) -> bool:
    return bool(one_of(value, (True, False), where))


def whole_number(value: Any, where: str, least: int = 1, most: int | None = None) -> int:
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not integral or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ConfigError(f"{where} cannot be {value!r}. Give a whole number {bounds}.")
    return int(value)


def locate(target: Any, where: str) -> Any:
    try:
        return hydra.utils.get_object(target) if isinstance(target, str) else target
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{where}._target_ {target!r} cannot be imported. Give its full dotted path.") from error


def call(factory: Callable[..., T], options: Mapping[str, Any], where: str) -> T:
    """Calls a class or function with the user's options, and names the config key if they do not suit it."""
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys(options, parameters, where)
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not variadic and name not in options:
            raise ConfigError(f"{where}.{name} is required. Set it.")
    for name, value in options.items():
        if isinstance(value, str) and value == MISSING:
            raise ConfigError(f"{where}.{name} is required. Set it, as in {where}.{name}=...")
    try:
        return factory(**options)
    except LazyDataError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{where} has an argument that it cannot use: {error}") from error


def instantiate(spec: Any, where: str) -> Any:
    """The value with each `{_target_: ...}` in it made into its object, innermost first."""
    if isinstance(spec, list):
        return [instantiate(item, f"{where}.{position}") for position, item in enumerate(spec)]
    if not isinstance(spec, dict):
        return spec
    options = {key: instantiate(item, f"{where}.{key}") for key, item in spec.items()}
    if "_target_" not in options:
        return options
    factory = locate(options.pop("_target_"), where)
    options.pop("_convert_", None)
    options.pop("_recursive_", None)
    factory = functools.partial(factory, *options.pop("_args_")) if "_args_" in options else factory
    return functools.partial(factory, **options) if options.pop("_partial_", False) else call(factory, options, where)


def build(spec: Any, kinds: Mapping[str, Callable[..., T]], base: Any, where: str) -> T:
    """A source, storage or codec from a name, `{name: ..., options}`, `{_target_: ...}` or the object itself."""
    spec = {"name": spec} if isinstance(spec, str) else spec
    if isinstance(spec, dict):
        # Hydra merges a user's `_target_` into the default group, whose name then stays behind.
        options = {key: value for key, value in spec.items() if key != "name"}
        if "_target_" in spec:
            spec = instantiate(options, where)
        else:
            spec = call(kinds[one_of(spec.get("name", ""), kinds, f"{where}.name")], options, where)
    if not isinstance(spec, base):
        raise ConfigError(f"{where} cannot be {spec!r}. Give an object of its kind, or one of: {', '.join(kinds)}.")
    return cast(T, spec)


def suggests_arguments(where: str) -> Callable[[F], F]:
    """Makes a misspelt keyword argument an error that offers the nearest name."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        known = [name for name in signature.parameters if name != "self"]

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            check_keys(kwargs, known, where)
            return function(*args, **kwargs)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(F, checked)

    return decorate


def extra(module: str, name: str) -> Any:
    """Imports an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs the {package} package (the extra [{name}]). Install it with: pip install {package}"
        ) from error


def function(spec: Any, where: str) -> Any:
    """A callable or None, given as itself or as `{_target_: ...}`. A function's options are bound, not called with."""
    if isinstance(spec, dict) and "_target_" in spec:
        target = locate(spec["_target_"], where)
        bare = not isinstance(target, type) and set(spec) == {"_target_"}
        spec = target if bare else instantiate({"_partial_": not isinstance(target, type), **spec}, where)
    if spec is not None and not callable(spec):
        raise ConfigError(f"{where} cannot be {spec!r}. Give a function, or {{_target_: its.dotted.path}}.")
    return spec
