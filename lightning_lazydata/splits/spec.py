"""Parses and checks the arguments `split` and `exclude`."""

import numbers
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.splits.names import LABELLED_SPLITS

AUTO = "auto"
#: The fraction that `auto` holds out for val, and again for test.
DEFAULT_FRACTION = 0.1
#: How far fractions may be off when they are compared: wide enough for those that were float32.
TOLERANCE = 1e-6

#: What one split takes: a fraction, a count (0 for none), AUTO, a key pattern or list file, or the keys themselves.
Share = float | int | str | tuple[str, ...]


def _parse_share(value: Any, where: str) -> Share:
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Sequence) and all(isinstance(key, str) for key in value):
        return tuple(value)
    if value is None or value is False:
        return 0
    if isinstance(value, numbers.Real) and value is not True:
        if isinstance(value, numbers.Integral) and int(value) >= 0:
            return int(value)
        if 0 <= float(value) <= 1:
            return float(value) or 0
    raise ConfigError(f"{where} cannot be {value!r}. Give a fraction up to 1, a count, a key pattern or a list file.")


@dataclass(frozen=True)
class SplitSpec:
    """The checked `split` argument. `shares` holds its `train`, `val` and `test`."""

    shares: dict[str, Share]
    seed: int
    stratify: bool
    group: re.Pattern[str] | None
    stable: bool
    folds: int | None
    fold: int

    @classmethod
    def parse(cls, given: Any) -> Self:
        defaults = config.DEFAULTS["split"]
        if not isinstance(given, dict | None):
            raise ConfigError(f"data.split cannot be {given!r}. Give a mapping, such as {{val: 0.1, test: 0.1}}.")
        config.check_keys(given or {}, defaults, "data.split")
        options = {**defaults, **(given or {})}
        try:
            group = None if options["group"] is None else re.compile(options["group"])
        except (re.error, TypeError) as error:
            raise ConfigError(f"data.split.group is not a regular expression ({error}). Correct it.") from error
        folds = None if options["folds"] is None else config.whole_number(options["folds"], "data.split.folds", 2)
        if folds is None and options["fold"] != 0:
            raise ConfigError("data.split.fold is set without data.split.folds. Say how many folds there are.")
        spec = cls(
            shares={name: _parse_share(options[name], f"data.split.{name}") for name in LABELLED_SPLITS},
            seed=config.whole_number(options["seed"], "data.split.seed", 0),
            stratify=config.flag(options["stratify"], "data.split.stratify"),
            group=group,
            stable=config.flag(options["stable"], "data.split.stable"),
            folds=folds,
            fold=config.whole_number(options["fold"], "data.split.fold", 0, (folds or 1) - 1),
        )
        if folds and spec.shares["val"] != AUTO:
            raise ConfigError("data.split has both val and folds, but the fold is the validation set. Leave out val.")
        if spec.stable and any(type(share) is int and share > 0 for share in spec.shares.values()):
            raise ConfigError(
                "data.split.stable places each sample by itself, so it cannot meet a count. Give fractions."
            )
        check_fractions(spec.shares)
        return spec

    @property
    def by_key(self) -> list[str]:
        """The splits that are given as a pattern or a list."""
        return [name for name, share in self.shares.items() if isinstance(share, str | tuple) and share != AUTO]

    def to_stored(self) -> str:
        """The text by whose hash a stored split is named. Any change to it makes every such split be drawn again."""
        return (
            f"shares={self.shares}, seed={self.seed}, stratify={self.stratify}, group={self.group}, "
            f"stable={self.stable}, folds={self.folds}, fold={self.fold}"
        )


def check_fractions(shares: dict[str, Share], defaulted: Collection[str] = ()) -> None:
    """Refuses fractions that add up to more than 1. `train: 1.0` means all that is left, and is not counted."""
    fractions = {name: share for name, share in shares.items() if isinstance(share, float)}
    if fractions.get("train") == 1:
        del fractions["train"]
    if (total := sum(fractions.values())) > 1 + TOLERANCE:
        listed = ", ".join(
            f"{name}={share:g}{' by default' * (name in defaulted)}" for name, share in fractions.items()
        )
        raise ConfigError(f"The fractions of data.split add up to {total:g} ({listed}). Lower one, or set it to 0.")


def parse_exclude(given: Any) -> tuple[str, ...]:
    """The `exclude` argument's keys, patterns and list files. YAML reads a table's keys as numbers, so those count."""
    is_one = isinstance(given, str | os.PathLike | numbers.Integral) or not hasattr(given, "__iter__")
    entries = () if given is None else [given] if is_one else list(given)
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, str | os.PathLike | numbers.Integral) or entry == "":
            raise ConfigError(
                f"data.exclude cannot hold {entry!r}. Give keys, patterns such as 'dog/*', or a list file."
            )
    return tuple(map(str, entries))
