"""`classes` as a mapping that merges, renames or drops classes, and the bases of the sources that take one."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, SourceError, some, suggest
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import NO_LABEL, Index
from lightning_lazydata.sources.base import Source, class_names
from lightning_lazydata.sources.derived_files import DerivedFilesSource
from lightning_lazydata.sources.labels.cells import is_missing
from lightning_lazydata.sources.labels.checks import check_not_quantities, check_spellings, check_val_has_targets
from lightning_lazydata.sources.labels.parse import (
    BACKGROUND,
    Labeller,
    MappedLabeller,
    class_ids,
    normalize_class_name,
    parse_label_array,
)

#: The `classes` argument: names, a file of names, or a mapping.
Classes = Sequence[str] | Mapping[Any, Any] | Path | None
#: As a key of the mapping, every class that it does not name. As a value, the class's own name.
OTHERS = "*"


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

    def resolve(self, own: Sequence[str], used: Collection[str], source: Source) -> tuple[list[str], list[str | None]]:
        """The classes in id order, and the class that each of the data's `own` names becomes.

        Raises if the mapping lacks one of the `used` names, which are those that samples have.
        """
        spelt, place = {name: normalize_class_name(name) for name in own}, source.place()
        if OTHERS not in self.names and (left := [name for name in used if spelt[name] not in self.names]):
            raise SourceError(
                f"{place} has the class {some([repr(name) for name in left])}, which the mapping in "
                "data.source.classes lacks. Add it, or add '*': '*' to keep all others, or '*': null to leave them out."
            )
        # With `*`, the class that a misspelt name was meant for would be mapped as one of the others.
        absent = sorted(self.names.keys() - {OTHERS, *spelt.values()})
        if absent and OTHERS in self.names and not source.held_out:
            Check.ABSENT_CLASS.refuse(
                f"{place} has no class {absent[0]!r}, which data.source.classes maps. {suggest(absent[0], own)}"
            )

        def new(old: str) -> str | None:
            target = self.names.get(spelt.get(old, old), self.names.get(OTHERS))
            return spelt.get(old, old) if target == OTHERS else target

        in_order = (new(old) for key in self.names for old in (own if key == OTHERS else [key]))
        if not (classes := [name for name in dict.fromkeys(in_order) if name is not None]):
            raise SourceError(f"data.source.classes leaves no class of {place}. Map one to a name.")
        return classes, list(map(new, own))

    def apply(self, index: Index, source: Source) -> Index:
        """The index with its labels mapped, and without the samples whose class is left out."""
        own, boxes, labels, place = index.classes, index.box_labels, index.columns.get("label"), source.place()
        if "_mask_classes" in index.columns:
            raise ConfigError("data.source.classes cannot be a mapping for masks. Give it as data.source.mask_values.")
        if boxes is not None:
            own, labels = own[1:], boxes.values - 1
        if labels is None:
            return index.with_meta(classes=self.resolve([], [], source)[0] if OTHERS not in self.names else [])
        if not own:
            raise SourceError(f"The labels of {place} are quantities, so data.source.classes cannot map them.")
        blocks = lazy_columns.blocks(len(labels))
        used = range(len(own)) if labels.ndim > 1 else {n for rows in blocks for n in np.unique(labels[rows]).tolist()}
        classes, targets = self.resolve(own, [own[number] for number in sorted(used) if number >= 0], source)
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

    def as_held_out(self) -> Self:
        return self._with_options(held_out=True)

    def _parse_labels(self, values: Array, place: object, names: Sequence[str] = ()) -> tuple[Array, list[str]]:
        """The labels and classes of stored values, as `parse_label_array` gives them."""
        if values.dtype.kind == "i" and self.class_map and str(NO_LABEL) in self.class_map.names:
            values = values.astype(str)
        labels, classes = parse_label_array(values, self.classes, place, names)
        if labels.dtype.kind == "i" and not (self.classes or names) and np.unique(labels).tolist() == [NO_LABEL, 1]:
            raise SourceError(
                f"{place}: the labels are -1 and 1, but -1 stands for no label. If it is a class, set "
                "data.source.classes=[-1, 1]. If not, name the ids 0 and 1 there."
            )
        return labels, classes

    def _finished(self, index: Index) -> Index:
        """The last step of `scan`: checks the labels, and applies a mapping of classes."""
        check_val_has_targets(index, self.place())
        if self.class_map:
            return self.class_map.apply(index, self)
        if self.classes is None:
            check_spellings(index.classes, self.place())
        return index


class TextLabelSource(DerivedFilesSource, ClassSource):
    """A source whose labels are text that a `Labeller` parses."""

    labeller: Labeller

    def _labeller(self, kind: str, separator: str | None, place: object, takes_tags: bool = True) -> Labeller:
        if self.class_map:
            words = tuple(filter(is_missing, self.class_map.names))
            return MappedLabeller("class" if kind == "auto" else kind, separator, None, place, takes_tags, words)
        return Labeller(kind, separator, self.classes, place, takes_tags)

    def with_class_words(self, words: Iterable[str]) -> Self:
        """A copy of the source that reads these words, such as `none`, as classes and not as missing values."""
        twin = copy.copy(self)
        twin.labeller = replace(self.labeller, words=tuple(sorted(words)))
        return twin

    def _check_numbers(self, index: Index, what: str) -> None:
        """Refuses classes that look like quantities, unless an argument says what they are."""
        guessed = self.labeller.kind == "auto" and self.labeller.classes is None
        if guessed and index.class_ids is not None and not self.held_out:
            check_not_quantities(index.classes, what, "Set data.source.label_type to class or regression.")
