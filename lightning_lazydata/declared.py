"""Parses the DataModule's `kinds`, `aligned` and `flip_pairs` arguments into a `Schema`."""

from collections import Counter
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import BY_NAME, DECLARABLE, KINDS, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.exported import Exported

_TAKEN = ("key", "index", "window", "features", "text", *BOX_FIELDS)


def parse_schema(kinds: Any, aligned: Any, flip_pairs: Any, source: Source | None) -> Schema:
    """What the arguments and the source say of the fields. An export has its own defaults."""
    stored = source.manifest if isinstance(source, Exported) else None
    given = _kinds(kinds)
    if str(flip_pairs) == "auto" and (flip_pairs := None if source is None else source.flip_pairs()) is None:
        raise ConfigError(
            "data.flip_pairs is auto, but the source names no left and right keypoints, as COCO's keypoint names or "
            "YOLO's flip_idx do. Give the pairs, as in [[1, 2], [3, 4]]."
        )
    if flip_pairs is None and stored:
        flip_pairs = stored.flip_pairs
    if aligned is None:
        aligned = stored.aligned if stored else True
    return Schema(
        declared={**(source.field_kinds if source is not None else {}), **given},
        required=frozenset(given),
        aligned=config.flag(aligned, "data.aligned"),
        flip_pairs=_pairs(flip_pairs),
    )


def _kinds(given: Any) -> dict[str, str]:
    if not isinstance(given, dict | None):
        raise ConfigError(f"data.kinds cannot be {given!r}. Give a mapping, as in {{depth: map}}.")
    kinds = {name: kind for name, kind in (given or {}).items() if kind is not None}
    for name, kind in kinds.items():
        config.one_of(kind, DECLARABLE, f"data.kinds.{name}")
        if not isinstance(name, str) or name.startswith("_") or (name != kind and name in (*KINDS, *_TAKEN)):
            raise ConfigError(
                f"data.kinds cannot make {name!r} a {kind}, since that name has a meaning of its own. Give the field "
                "another name; for a Dataset, data.source.fields does that."
            )
    if twice := [kind for kind, count in Counter(kinds.values()).items() if count > 1 and kind in BY_NAME]:
        raise ConfigError(
            f"data.kinds has two fields of {twice[0]}, and a sample can have one. Join them in one array."
        )
    return kinds


def _pairs(given: Any) -> tuple[tuple[int, int], ...]:
    pairs = () if given is None else given
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise ConfigError(f"data.flip_pairs cannot be {given!r}. Give auto, or a list of pairs: [[1, 2], [3, 4]].")
    numbers = [config.whole_number(number, "data.flip_pairs", 0) for pair in pairs for number in pair]
    if twice := [number for number, count in Counter(numbers).items() if count > 1]:
        raise ConfigError(f"data.flip_pairs has keypoint {twice[0]} twice. List each pair once.")
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))
