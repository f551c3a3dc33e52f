"""Gives each sample its split: the source's own first, then those that are named, then those that are drawn."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.errors import ConfigError, UnreadableError, suggest, warn
from lightning_lazydata.index import Index, hash_texts
from lightning_lazydata.sample import Array
from lightning_lazydata.splits import named
from lightning_lazydata.splits.draw import Units
from lightning_lazydata.splits.spec import AUTO, HELD_OUT, TOLERANCE, Share, SplitSpec, check_fractions

NAMES = ("train", "val", "test", "predict")
_HOLD_OUT, _FOLDS, _SUBSET = 1, 2, 3


@dataclass(frozen=True)
class Splits:
    """Each split's rows of the index, in evaluation order. Several sets of one kind are `val/a`, `val/b`."""

    rows: dict[str, Array]
    from_source: tuple[str, ...]

    def sets(self, kind: str) -> list[str]:
        return [name for name in self.rows if name.partition("/")[0] == kind]

    def __getitem__(self, name: str) -> Array:
        if name in self.rows:
            return self.rows[name]
        if sets := self.sets(name):
            raise ConfigError(f"There are several {name} sets. Ask for one of: {', '.join(sets)}.")
        if name not in NAMES:
            raise ConfigError(f"There is no split named {name!r}. {suggest(name, self.rows)}")
        carve = f"Set data.split.{name} to a fraction such as 0.1, or give" if name in ("val", "test") else "Give"
        raise ConfigError(f"There is no {name} split. {carve} it a source: source={{'train': ..., '{name}': ...}}.")

    def without(self, dropped: Array) -> "Splits":
        rows = {name: rows[~np.isin(rows, dropped)] for name, rows in self.rows.items()}
        for name in rows:
            if not len(rows[name]):
                raise UnreadableError(f"No sample of the {name} split can be read. Mend them, or change data.split.")
        return Splits(rows, self.from_source)

    def save(self, index: Index, folder: Path) -> dict[str, Any]:
        """Writes a list file for each split, and returns the `split` argument that reads them."""
        folder.mkdir(parents=True, exist_ok=True)
        argument: dict[str, Any] = {}
        for name in NAMES[:3]:
            if name in self.rows:
                named.write_list(folder / f"{name}.txt", index.keys.take(self.rows[name]))
            if name == "train" or name not in self.from_source:
                argument[name] = str(folder / f"{name}.txt") if name in self.rows else 0
        return argument


def assign(index: Index, spec: SplitSpec, folder: Path | None = None) -> Splits:
    """`folder` is where list files are looked for, beside the working folder."""
    rows = {name: np.flatnonzero(index.columns["_split"] == code) for code, name in enumerate(index.meta["splits"])}
    from_source = tuple(name for name in NAMES if any(given.partition("/")[0] == name for given in rows))
    pool = rows.pop("train", np.arange(0)) if from_source else np.arange(len(index))
    groups, labelled = _groups(index, spec.group, rows.get("predict")), _has_target(index)
    if len(pool):
        shares = _shares(spec, from_source, len(pool))
        chosen, pool = _take_named(index, pool, shares, folder)
        rows |= chosen | _take_drawn(index, _alike(pool, labelled), shares, spec, groups)
    rows = {name: part if name == "predict" else _alike(part, labelled) for name, part in rows.items()}
    _check_asked_for(spec, rows, from_source)
    if groups is not None:
        _check_groups(index, groups, rows)
    if "predict" not in from_source and len(unlabelled := np.flatnonzero(~labelled)):
        rows["predict"] = unlabelled
    ordered = sorted(rows, key=lambda name: NAMES.index(name.partition("/")[0]))
    return Splits(
        {name: rows[name].astype(np.int32 if len(index) < 2**31 else np.int64) for name in ordered}, from_source
    )


def _alike(rows: Array, labelled: Array) -> Array:
    """Among labelled samples, one without a label could be neither trained on nor scored."""
    return rows[labelled[rows]] if labelled[rows].any() else rows


def _check_asked_for(spec: SplitSpec, rows: dict[str, Array], from_source: tuple[str, ...]) -> None:
    for name, share in {**spec.shares, "folds": spec.folds}.items():
        split = "val" if name == "folds" else name
        if share and share != AUTO and split not in rows and split not in from_source:
            cause = (
                "the source has no train split" if from_source and "train" not in from_source else "the rest take all"
            )
            raise ConfigError(f"data.split.{name} finds no samples to take, because {cause}. Leave it out.")


def _has_target(index: Index) -> Array:
    # Masks and boxes are not labels in the index, so their sources say which samples have them.
    return np.asarray(index.columns["_annotated"] if "_annotated" in index.columns else index.labelled())


def _shares(spec: SplitSpec, from_source: tuple[str, ...], pool: int) -> dict[str, Share]:
    """The shares with `auto` settled, and 0 for those that the source or the folds decide."""
    if spec.folds and "val" in from_source:
        raise ConfigError(
            "data.split.folds is set, but the source has its own val. Point the root at its train folder."
        )
    shares = dict(spec.shares)
    for name in ("val", "test"):
        if name in from_source and shares[name] != AUTO:
            warn(f"data.split.{name}={shares[name]!r} is not used, because the source has its own {name} split.")
        if name in from_source:
            shares[name] = 0
        elif shares[name] == AUTO:
            carved = not spec.folds and pool >= 3 and (name == "val" or not from_source)
            shares[name] = HELD_OUT if carved else 0
    check_fractions(shares, [name for name, share in spec.shares.items() if share == AUTO])
    return shares | {"train": 1.0} if shares["train"] == AUTO else shares


def _take_named(
    index: Index, pool: Array, shares: dict[str, Share], folder: Path | None
) -> tuple[dict[str, Array], Array]:
    """The val and test rows that patterns and lists name, and the rows that are left to draw from."""
    names = {name: share for name, share in reversed(shares.items()) if isinstance(share, str | tuple)}
    if not names:
        return {}, pool
    keys = index.keys.take(pool)
    masks: dict[str, Array] = {}
    for name, share in names.items():
        where = f"data.split.{name}"
        if isinstance(share, tuple):
            mask = named.listed(keys, share, folder, where)
        elif path := named.find_list(share, folder, where):
            mask = named.listed(keys, named.read_list(path, where), folder, f"{where}: {path}")
        else:
            mask = named.matching(keys, share, where)
            if name == "train":
                mask &= ~np.any(list(masks.values()), axis=0)
        for other, taken in masks.items():
            if (both := mask & taken).any():
                raise ConfigError(f"{keys[int(both.argmax())]!r} is in both {where} and {other}. Take it out of one.")
        masks[name] = mask
    left = masks.pop("train") if "train" in masks else ~np.any(list(masks.values()), axis=0)
    return {name: pool[mask] for name, mask in masks.items()}, pool[left]


def _take_drawn(
    index: Index, pool: Array, shares: dict[str, Share], spec: SplitSpec, groups: Array | None
) -> dict[str, Array]:
    if not len(pool):
        return {}
    labels = index.class_ids
    strata = labels[pool] + 1 if spec.stratify and labels is not None else np.zeros(len(pool), np.int64)
    units = Units.of((index.hashes if groups is None else groups)[pool], strata, spec.seed)
    free = everything = np.ones(len(units.hashes), bool)
    chosen: dict[str, Array] = {}

    def count(share: float) -> int:
        return share if isinstance(share, int) else max(1, round(share * len(pool)))

    # The part of the pool that is not held out, as it was asked for: rounding and groups make the real one differ.
    left = 1.0
    # Test is taken from one end of the line and val from the other, so that neither moves when the other grows.
    turns = units.fractions(_HOLD_OUT)
    for name, line in (("test", turns), ("val", 1 - turns)):
        if isinstance(share := shares[name], int | float) and share:
            _check_count(name, share, int(units.sizes[free].sum()))
            left -= share / len(pool) if isinstance(share, int) else share
            target = count(share) if left > TOLERANCE else len(pool)
            chosen[name] = free & (line < share) if spec.stable else units.exact(target, free, line, everything)
            free = free & ~chosen[name]
    if spec.folds:
        chosen["val"] = _fold(units, free, spec.folds, spec)
        free, left = free & ~chosen["val"], left * (1 - 1 / spec.folds)
    share = shares["train"]
    if isinstance(share, float) and left + TOLERANCE < share < 1:
        raise ConfigError(
            f"data.split.train={share:g} is more than the {left:.3g} that val and test leave. "
            "Lower it, or give 1.0 for all that is left."
        )
    if share and (isinstance(share, int) or (isinstance(share, float) and share < left - TOLERANCE)):
        _check_count("train", share, int(units.sizes[free].sum()))
        turns = units.fractions(_SUBSET)
        free = free & (turns * left < share) if spec.stable else units.nested(count(share), free, turns)
    everything_held_out = any(isinstance(part, float) and part == 1 for name, part in shares.items() if name != "train")
    if share and not everything_held_out:
        chosen["train"] = free
    for name, mask in chosen.items():
        if not mask.any():
            kind = "samples" if groups is None else "groups"
            raise ConfigError(
                f"data.split leaves {name} empty, with {len(mask):,} {kind} to share. "
                f"Change the shares, or set data.split.{name}=0 to do without it."
            )
    return {name: pool[mask[units.of_sample]] for name, mask in chosen.items()}


def _check_count(name: str, share: float, available: int) -> None:
    if isinstance(share, int) and share > available:
        raise ConfigError(f"data.split.{name}={share} asks for more than the {available:,} samples left. Lower it.")


def _fold(units: Units, free: Array, folds: int, spec: SplitSpec) -> Array:
    turns = units.fractions(_FOLDS)
    if spec.stable:
        return np.asarray(free & ((turns * folds).astype(int) == spec.fold))
    if free.sum() < folds:
        raise ConfigError(f"data.split.folds={folds} is more than the {free.sum()} samples or groups. Lower it.")
    chosen = np.zeros_like(free)
    for fold in range(spec.fold + 1):
        free = free & ~chosen
        target = round(units.sizes[free].sum() / (folds - fold))
        chosen = units.exact(target, free, turns, spare=False, leave=folds - fold - 1)
    return chosen


def _groups(index: Index, pattern: re.Pattern[str] | None, exempt: Array | None) -> Array | None:
    if pattern is None:
        return index.columns.get("_group")

    def group(key: str) -> str:
        if not (match := pattern.search(key)):
            raise ConfigError(f"data.split.group={pattern.pattern!r} does not match {key!r}. It must match every key.")
        return "\0".join(match.groups("")) if pattern.groups else match[0]

    grouped = np.ones(len(index), bool)
    grouped[[] if exempt is None else exempt] = False
    return hash_texts(group(key) if wanted else key for key, wanted in zip(index.keys, grouped, strict=True))


def _check_groups(index: Index, groups: Array, rows: dict[str, Array]) -> None:
    names = [name for name in rows if name != "predict"]
    for position, name in enumerate(names):
        for other in names[:position]:
            if name.partition("/")[0] == other.partition("/")[0]:
                continue
            both, here, there = np.intersect1d(groups[rows[name]], groups[rows[other]], return_indices=True)
            if len(both):
                raise ConfigError(
                    f"One group has {index.keys[rows[name][here[0]]]!r} in {name} and "
                    f"{index.keys[rows[other][there[0]]]!r} in {other}. Move one of them, or change the grouping."
                )
