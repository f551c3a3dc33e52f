"""Turns what users write, in Python or in a Hydra config, into checked values and objects.

Throughout, `where` is the config key that an error message names, such as `data.split.seed`.
"""

import contextlib
import contextvars
import functools
import importlib
import importlib.resources
import inspect
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra.utils
from omegaconf import DictConfig, ListConfig, OmegaConf

from lightning_lazydata.errors import ConfigError, LazyDataError, MissingExtraError, suggest

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

#: What Hydra configs hold for a value that the user must set.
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
    """Loads one of this package's YAML configs, such as `pipeline/imagenet`, without composing it with others."""
    file = importlib.resources.files("lightning_lazydata.conf").joinpath(f"data/{name}.yaml")
    return cast(dict[str, Any], plain(OmegaConf.create(file.read_text(encoding="utf-8"))))


def shipped_names(group: str) -> list[str]:
    """The names of this package's configs in a group, such as `pipeline`."""
    folder = importlib.resources.files("lightning_lazydata.conf").joinpath(f"data/{group}")
    return sorted(file.name.removesuffix(".yaml") for file in folder.iterdir() if file.name.endswith(".yaml"))


DEFAULTS = shipped("lazy")
# Keys that are often given directly under `data`, each with the key that it belongs under.
PARENT_OF = {
    **dict.fromkeys(DEFAULTS["split"], "split"),
    **dict.fromkeys(("root", "classes", "color"), "source"),
    **dict.fromkeys(("size", "stored_size", "normalize"), "pipeline"),
}

_IN_MEMORY = (
    "The default storage, memmap, is read through the system's page cache, so what fits in RAM stays "
    "there, shared by all workers."
)
# What other libraries call things, where the nearest name of ours means something else. A value follows a `=`.
_ANSWERS = {
    **dict.fromkeys(
        (f"{parent}.{key}" for parent in ("data", "data.pipeline") for key in ("image_size", "img_size", "crop_size")),
        "Set data.pipeline.size, as in pipeline={'size': 160}.",
    ),
    **dict.fromkeys(("data.in_memory", "data.keep_in_memory", "data.preload"), _IN_MEMORY),
    **{f"data.storage.name={name}": f"Leave it out. {_IN_MEMORY}" for name in ("ram", "memory", "in_memory")},
    "data.batch_sampler": "Give data.sampler: repeated, pk, or a function that returns an epoch's order.",
}

_earlier_folders = contextvars.ContextVar[tuple[str, ...]]("earlier_folders", default=())


def start_folders() -> tuple[str, ...]:
    """Where relative paths may start: the folder that the user ran in, even after Hydra's chdir, then earlier ones."""
    return tuple(dict.fromkeys([hydra.utils.to_absolute_path("."), *_earlier_folders.get()]))


@contextlib.contextmanager
def starting_from(folders: Iterable[str]) -> Iterator[None]:
    """In this block, a relative path may also start from these folders, in which a checkpoint's module was made."""
    token = _earlier_folders.set(tuple(folders))
    try:
        yield
    finally:
        _earlier_folders.reset(token)


def absolute(path: Any, where: str) -> Path:
    """Makes a path absolute. A relative one starts from the first of `start_folders` that has it, else the first."""
    if not isinstance(path, str | int | os.PathLike) or path in ("", MISSING):
        raise ConfigError(f"{where} is not set to a path (it is {path!r}). Set it, as in {where}=data/photos.")
    given = Path(os.path.expanduser(str(path)))
    if given.is_absolute():
        return given
    places = [Path(folder, given) for folder in start_folders()]
    # What comes before a wildcard or a {split} has to exist.
    found = (place for place in places if os.path.exists(re.split(r"[^/\\]*[*?\[{]", str(place))[0]))
    return next((place for place in places if os.path.exists(place)), None) or next(found, places[0])


def check_keys(given: Iterable[Any], known: Collection[str], where: str) -> None:
    """Refuses the first of the given keys that is not known, and suggests the one that was meant."""
    for key in given:
        if key not in known:
            parent = PARENT_OF.get(key) if where == "data" else None
            hint = f"Did you mean data.{parent}.{key}?" if parent else suggest(key, known)
            raise ConfigError(f"{where}.{key} is not a known option. {_ANSWERS.get(f'{where}.{key}', hint)}")


def one_of(value: T, options: Collection[Any], where: str) -> T:
    """Returns the value if it is one of the options. Only text is compared by equality, so 1 is not True."""
    if not any(value is option or (isinstance(value, str) and value == option) for option in options):
        hint = _ANSWERS.get(f"{where}={value}".lower()) or suggest(value, map(str, options))
        raise ConfigError(f"{where} cannot be {value!r}. {hint}")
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
    """Imports the object that a `_target_` names by its dotted path. An object is returned as it is."""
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
    """Replaces each `{_target_: ...}` in a value with the object that it describes, innermost first."""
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
    """Makes a source, storage or codec from a name in `kinds`, `{name: ..., options}` or `{_target_: ...}`.

    An instance of `base` is returned as it is.
    """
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
    """A decorator that makes a misspelt keyword argument an error that suggests the nearest name."""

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
    """Imports an optional dependency. If it is missing, the error names the extra `name` and the install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs the {package} package (the extra [{name}]). Install it with: pip install {package}"
        ) from error


def function(spec: Any, where: str) -> Any:
    """Parses an argument that is a callable, None or `{_target_: ...}`.

    A `_target_` that is a class is instantiated with the options beside it. A function gets them as a partial.
    """
    if isinstance(spec, dict) and "_target_" in spec:
        target = locate(spec["_target_"], where)
        bare = not isinstance(target, type) and set(spec) == {"_target_"}
        spec = target if bare else instantiate({"_partial_": not isinstance(target, type), **spec}, where)
    if spec is not None and not callable(spec):
        raise ConfigError(f"{where} cannot be {spec!r}. Give a function, or {{_target_: its.dotted.path}}.")
    return spec
