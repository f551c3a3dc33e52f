"""`classes` as a mapping that merges, renames or drops classes, and warnings about a source's classes and labels."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, some, suggest, warn
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import NO_LABEL, Index
from lightning_lazydata.sources.base import Source, class_names
from lightning_lazydata.sources.labels.cells import is_missing
from lightning_lazydata.sources.labels.parse import (
    BACKGROUND,
    Labeller,
    MappedLabeller,
    class_ids,
    normalize_class_name,
)
from lightning_lazydata.splits.names import split_of

#: The `classes` argument: names, a file of names, or a mapping.
Classes = Sequence[str] | Mapping[Any, Any] | Path | None
#: As a key of the mapping, every class that it does not name. As a value, the class's own name.
OTHERS = "*"
_MOST_COMPARED = 100_000


@dataclass(frozen=True)
class ClassMap:
    """Maps the names in the data to classes. None leaves a name's samples, boxes or tags out."""

    names: dict[str, str | None]

    @classmethod
    def of(cls, given: Mapping[Any, Any]) -> "ClassMap":
        def name(value: Any) -> str:
            if isinstance(value, bool) or not isinstance(value, str | int | float | np.number):
                raise ConfigError(
                    f"data.source.classes has {value!r} in its mapping. Map each name in the data to one class, or to "
                    "null. Put quotes around names such as 'no' and 'on'."
                )
            return normalize_class_name(str(value))

        return cls({name(old): None if new is None else name(new) for old, new in given.items()})

    def resolve(self, own: Sequence[str], used: Collection[str], place: object) -> tuple[list[str], list[str | None]]:
        """The classes in id order, and the class of each of the data's `own` names. Those `used` must be mapped."""
        spelt = {name: normalize_class_name(name) for name in own}
        if OTHERS not in self.names and (left := [name for name in used if spelt[name] not in self.names]):
            raise SourceError(
                f"{place} has the class {some([repr(name) for name in left])}, which the mapping in "
                "data.source.classes lacks. Add it, or add '*': '*' to keep all others, or '*': null to leave them out."
            )
        if OTHERS in self.names and (absent := sorted(self.names.keys() - {OTHERS, *spelt.values()})):
            warn(f"{place} has no class {absent[0]!r}, which data.source.classes maps. {suggest(absent[0], own)}")

        def new(old: str) -> str | None:
            target = self.names.get(spelt.get(old, old), self.names.get(OTHERS))
            return spelt.get(old, old) if target == OTHERS else target

        in_order = (new(old) for key in self.names for old in (own if key == OTHERS else [key]))
        if not (classes := [name for name in dict.fromkeys(in_order) if name is not None]):
            raise SourceError(f"data.source.classes leaves no class of {place}. Map one to a name.")
        return classes, list(map(new, own))

    def apply(self, index: Index, place: object) -> Index:
        """The index with its labels mapped, and without the samples whose class is left out."""
        own, boxes, labels = index.classes, index.box_labels, index.columns.get("label")
        if "_mask_classes" in index.columns:
            raise ConfigError("data.source.classes cannot be a mapping for masks. Give it as data.source.mask_values.")
        if boxes is not None:
            own, labels = own[1:], boxes.values - 1
        if labels is None:
            return index.with_meta(classes=self.resolve([], [], place)[0] if OTHERS not in self.names else [])
        if not own:
            raise SourceError(f"The labels of {place} are quantities, so data.source.classes cannot map them.")
        blocks = lazy_columns.blocks(len(labels))
        used = range(len(own)) if labels.ndim > 1 else {n for rows in blocks for n in np.unique(labels[rows]).tolist()}
        classes, targets = self.resolve(own, [own[number] for number in sorted(used) if number >= 0], place)
        ids = class_ids([*targets, None], classes)
        dropped = [number for number in used if number >= 0 and ids[number] == NO_LABEL] if labels.ndim == 1 else []
        columns = dict(index.columns)
        if boxes is not None:
            if dropped:
                raise SourceError(f"data.source.classes cannot leave boxes out of {place}. Drop them in the Dataset.")
            columns["_box_labels"], classes = Ragged(ids[labels] + 1, boxes.offsets), [BACKGROUND, *classes]
        elif labels.ndim > 1:
            columns["label"] = _merged_flags(labels, ids[:-1], len(classes))
        else:
            columns["label"] = lazy_columns.lazy_map(labels, ids.take) if index.is_lazy else ids[labels]
        mapped = Index.of_columns(columns, index.meta).with_meta(classes=classes)
        return _without(mapped, lazy_columns.rows_with(np.array(dropped), labels)) if dropped else mapped


def _merged_flags(flags: Array, ids: Array, count: int) -> Array:
    """Multi-label rows in which each class has the highest flag of the columns that map to it."""
    merged = np.zeros((len(flags), count), np.float32)
    for number in np.unique(ids[ids >= 0]):
        merged[:, number] = np.fmax.reduce(flags[:, ids == number], axis=1)
    merged[np.isnan(flags).all(axis=1)] = np.nan
    return merged


def _without(index: Index, rows: Array) -> Index:
    """The index less these rows, which are sorted and are not among its unreadable ones."""
    unreadable = {row - int(np.searchsorted(rows, row)): why for row, why in index.meta.unreadable.items()}
    if index.is_lazy:
        columns: dict[str, Any] = {name: lazy_columns.without_rows(c, rows) for name, c in index.columns.items()}
        return Index.of_columns(columns, index.meta).with_meta(unreadable=unreadable)
    return index.take(np.delete(np.arange(len(index)), rows)).with_meta(unreadable=unreadable)


class ClassSource(Source):
    """A source whose `classes` may be a mapping. It then lists the data's own names, and `_finished` maps them."""

    classes: list[str] | None
    class_map: ClassMap | None = None

    def _set_classes(self, classes: Any, parse: Callable[[Any], list[str] | None] = class_names) -> None:
        if isinstance(given := config.plain(classes), Mapping):
            self.classes, self.class_map = None, ClassMap.of(given)
        else:
            self.classes = parse(given)

    def _labeller(self, kind: str, separator: str | None, place: object, takes_tags: bool = True) -> Labeller:
        if self.class_map:
            words = tuple(filter(is_missing, self.class_map.names))
            return MappedLabeller("class" if kind == "auto" else kind, separator, None, place, takes_tags, words)
        return Labeller(kind, separator, self.classes, place, takes_tags)

    def _finished(self, index: Index) -> Index:
        """The last step of `scan`."""
        warn_if_val_lacks_targets(index, self.place())
        if self.class_map:
            return self.class_map.apply(index, self.place())
        if self.classes is None:
            warn_of_spellings(index.classes, self.place())
        return index


def spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in letter case, spacing or a closing mark. `a` and `A` are left apart."""
    groups = defaultdict(list)
    for name in names:
        if len(folded := " ".join(name.split()).strip(" '\"").rstrip(".,;:").casefold()) > 1:
            groups[folded].append(name)
    return [group for group in groups.values() if len(group) > 1]


def warn_of_spellings(classes: Sequence[str], place: object) -> None:
    if len(classes) > _MOST_COMPARED or not (groups := spelt_alike(classes)):
        return
    plainest = functools.partial(min, key=lambda name: (len(name), not name.islower()))
    merged = {name: plainest(group) for group in groups[:10] for name in group if name != plainest(group)}
    warn(
        f"{place}: {some([' and '.join(map(repr, group)) for group in groups], 3)} may be spellings of one class, but "
        f"each has its own id. To merge them, set data.source.classes={ {**merged, OTHERS: OTHERS} }. To keep them "
        "apart, list every class there."
    )


def warn_if_val_lacks_targets(index: Index, place: object) -> None:
    """Warns if `train` has labels, masks or boxes, and a validation set has none."""
    splits = index.meta.splits
    if "train" not in splits or "val" not in map(split_of, splits) or len(index) > lazy_columns.MOST_IN_MEMORY:
        return
    having: set[str] = set()
    for rows in lazy_columns.blocks(len(index)):
        targets = index.columns["_annotated"][rows] if "_annotated" in index.columns else index.labelled(rows)
        having.update(splits[code] for code in np.unique(index.columns["_split"][rows][targets]))
    if "train" in having and (bare := [name for name in splits if split_of(name) == "val" and name not in having]):
        warn(
            f"{place}: {bare[0]} has no labels, though train has, so validation gets inputs with no targets. Label it, "
            "as with a folder for each class or a table of its own: source={'train': ..., 'val': ...}. Or give it as "
            "predict, and val is split off from train."
        )
