"""The `source` argument, in each of its forms."""

import os
from collections.abc import Callable
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.image_folder import ImageFolder
from lightning_lazydata.sources.joined import Joined

KINDS: dict[str, Callable[..., Source]] = {
    "image_folder": ImageFolder,
}
_SPLITS = ("train", "val", "test", "predict")


def parse_source(spec: Any) -> Source:
    where = "data.source"
    if not isinstance(spec, dict) or _is_one_source(spec):
        parts: list[tuple[Source, str | None]] = [(source, None) for source in _listed(spec, where)]
        return parts[0][0] if len(parts) == 1 else Joined(parts)
    config.check_keys(spec, (*_SPLITS, "name", "root"), where)
    parts = []
    for split in _SPLITS:
        given = spec.get(split)
        if split in ("val", "test") and isinstance(given, dict) and not _is_one_source(given):
            sets = {f"{split}/{name}": one for name, one in given.items()}
        else:
            sets = {} if given is None else {split: given}
        for name, one in sets.items():
            parts += [(source, name) for source in _listed(one, f"{where}.{name.replace('/', '.')}")]
    if not parts:
        raise ConfigError(f"{where} is empty. Give a source under train, val, test or predict.")
    return Joined(parts)


def _is_one_source(spec: dict[str, Any]) -> bool:
    return any(key in spec for key in ("name", "_target_", "root"))


def _listed(spec: Any, where: str) -> list[Source]:
    if not isinstance(spec, list | tuple):
        return [_one(spec, where)]
    if not spec:
        raise ConfigError(f"{where} is an empty list. Give at least one source.")
    return [source for position, item in enumerate(spec) for source in _listed(item, f"{where}.{position}")]


def _one(spec: Any, where: str) -> Source:
    if isinstance(spec, str | os.PathLike):
        if spec in KINDS and not os.path.exists(spec):
            raise ConfigError(
                f"{where} is only the name {spec!r}. Choose it with data/source={spec}, and set its root."
            )
        spec = {"root": spec}
    if isinstance(spec, dict) and "_target_" not in spec:
        if "name" in spec and any(split in spec for split in _SPLITS):
            raise ConfigError(f"{where} has both a name and splits. In Hydra, start from data/source=splits.")
        spec = {"name": "image_folder", **spec}
    return config.build(spec, KINDS, Source, where)
