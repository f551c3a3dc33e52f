"""Concatenates several sources into one, whether they are given as a list or one for each split."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.errors import LazyDataError, SourceError, some
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.categories import numberings_of, with_numberings
from lightning_lazydata.index.groups import DRAW_GROUP, shared_file_groups
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.concatenation import concatenate, renumbered_column
from lightning_lazydata.sources.datasets.map_style import Dataset
from lightning_lazydata.sources.labels.cells import is_missing
from lightning_lazydata.sources.labels.checks import check_spellings, check_val_has_targets, spelt_alike
from lightning_lazydata.sources.labels.classes import TextLabelSource
from lightning_lazydata.sources.labels.parse import BACKGROUND
from lightning_lazydata.sources.table.features import joined_features


@contextlib.contextmanager
def errors_at(where: str) -> Iterator[None]:
    """Replaces `data.source` in errors by `where`, the config key of one source among several."""
    try:
        yield
    except LazyDataError as error:
        if where not in str(error):
            error.args = (str(error).replace("data.source", where),)
        raise


class Joined(Source):
    """The concatenation of several sources, with their classes matched by name.

    Args:
        parts: each source, and the split that all its samples belong to, or None if it keeps its own splits.
        keys: each source's config key, for errors.
    """

    def __init__(self, parts: Sequence[tuple[Source, str | None]], keys: Sequence[str]) -> None:
        self.parts, self._keys = list(parts), list(keys)
        self.sources = sources = [source for source, _ in parts]
        #: The numbers of the parts that `train` comes from.
        self._training = [part for part, (_, split) in enumerate(parts) if split in (None, "train")]
        self.preset = sources[0].preset
        self.thread_safe = all(source.thread_safe for source in sources)
        self.reads_scenes = any(source.reads_scenes for source in sources)
        self.in_place = all(source.in_place for source in sources)
        self.field_kinds = {name: kind for source in sources for name, kind in source.field_kinds.items()}

    def with_parts(self, change: Callable[[Source], Source]) -> "Joined":
        """The same join of each source's `change`. It is `self` if that leaves them all as they are."""
        parts = [(change(source), split) for source, split in self.parts]
        is_same = all(new is old for (new, _), old in zip(parts, self.sources, strict=True))
        return self if is_same else Joined(parts, self._keys)

    def with_kinds(self, kinds: Mapping[str, str]) -> "Joined":
        return self.with_parts(lambda source: source.with_kinds(kinds))

    def with_scenes(self, wanted: bool) -> "Joined":
        return self.with_parts(lambda source: source.with_scenes(wanted))

    def for_trained(self, classes: Sequence[str]) -> "Joined":
        return self.with_parts(lambda source: source.for_trained(classes))

    def flip_pairs(self) -> list[tuple[int, int]] | None:
        known = [pairs for source in self.sources if (pairs := source.flip_pairs()) is not None]
        if any(pairs != known[0] for pairs in known):
            raise SourceError("The sources differ in their left and right keypoints. Join only sources that agree.")
        return known[0] if known else None

    def identity(self) -> Any:
        return [source.identity() for source in self.sources]

    @property
    def anchor(self) -> Path | None:
        return self.sources[0].anchor

    def place(self) -> str:
        return " + ".join(source.place() for source in self.sources)

    def decoding(self) -> dict[str, Any]:
        options = [source.decoding() for source in self.sources]
        merged: dict[str, Any] = {}
        for name in {name: None for option in options for name in option}:
            values = [option[name] for option in options if name in option]
            merged[name] = values[0] if all(value == values[0] for value in values) else values
        return merged

    def read(self, row: Mapping[str, Any]) -> Sample:
        return self.sources[int(row["_part"])].read(_own_row(row))

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return self.sources[int(row["_part"])].image_files(_own_row(row))

    def keys_are_positions(self, index: Index) -> Array:
        flags = np.array([source.keys_are_positions(index)[0] for source in self.sources])
        return np.broadcast_to(flags[0], len(index)) if len(set(flags)) == 1 else flags[index.columns["_part"]]

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        parts = index.columns["_part"][rows]
        fields: dict[str, list[Any]] = {}
        for part in np.unique(parts).tolist():
            places = np.flatnonzero(parts == part)
            for name, values in self.sources[part].read_many(index, rows[places]).items():
                own = fields.setdefault(name, [None] * len(rows))
                for place, value in zip(places.tolist(), values, strict=True):
                    own[place] = value
        return fields

    def _scanned(self, words: frozenset[str] = frozenset()) -> list[Index]:
        """Each part's index.

        Among numbers, a word such as `none` means no label. If one part has it as a class, all parts must, so it is
        added to `words` and the earlier parts are scanned again.
        """
        indexes: list[Index] = []
        for (given, split), where in zip(self.parts, self._keys, strict=True):
            source = given if split in (None, "train") else given.as_held_out()
            if words and isinstance(source, TextLabelSource):
                source = source.with_class_words(words)
            with errors_at(where):
                index = source.scan()
            if not len(index):
                raise SourceError(f"{where} ({source.place()}) has no samples. Correct it, or leave it out.")
            if new := set(filter(is_missing, index.classes)) - words:
                words |= new
                if any(isinstance(earlier, TextLabelSource) for earlier in self.sources[: len(indexes)]):
                    return self._scanned(words)
            indexes.append(index)
        return indexes

    def _with_ids_as_names(self, indexes: list[Index]) -> list[Index]:
        """If one part's classes are numbers, names a Hugging Face Dataset's classes by their ids too, to match."""
        named = [isinstance(source, Dataset) and source.has_label_names for source in self.sources]
        if not any("".join(index.classes).isdecimal() for index, own in zip(indexes, named, strict=True) if not own):
            return indexes
        return [
            index.with_meta(classes=list(map(str, range(index.columns["label"].max() + 1)))) if own else index
            for index, own in zip(indexes, named, strict=True)
        ]

    def _with_common_labels(self, indexes: list[Index]) -> list[Index]:
        """The indexes with the classes of each extra named label matched by name, as those of the main one are."""
        fields = [index.meta.label_fields for index in indexes if index.meta.labels or "label" in index.columns]
        if any(own != fields[0] for own in fields):
            raise SourceError("The sources differ in their named labels. Give all the same data.source.label, or none.")
        if not any(fields):
            return indexes
        labels: dict[str, list[str] | None] = dict.fromkeys(fields[0])
        tables = [dict(index.columns) for index in indexes]
        for name, field in fields[0].items():
            if field != "label":
                own = [index.with_meta(classes=index.meta.labels.get(name) or []) for index in indexes]
                labels[name] = classes = self._classes(own)
                for table, index in zip(tables, own, strict=True):
                    if field in table:
                        table[field] = renumbered_column(table[field], index.classes, classes)
        return [Index.of_columns(t, replace(i.meta, labels=labels)) for t, i in zip(tables, indexes, strict=True)]

    def scan(self) -> Index:
        indexes = self._with_common_labels(self._with_ids_as_names(self._scanned()))
        index, firsts = self._joined(indexes), np.cumsum([0, *map(len, indexes)]).tolist()
        if any(split for _, split in self.parts):
            check_val_has_targets(index, self.place())
        # Each part has checked its own classes, so only spellings that differ between parts are left.
        for group in spelt_alike(index.classes) if all(index.classes != own.classes for own in indexes) else ():
            if not any(set(group) <= set(own.classes) for own in indexes):
                check_spellings(group, self.place())
        if any(own.meta.category_ids for own in indexes):
            # The category ids of the training parts come first.
            parts = sorted(range(len(indexes)), key=lambda part: part not in self._training)
            index = with_numberings(index, [n for part in parts for n in numberings_of(indexes[part], firsts[part])])
        if (groups := self._shared_files(indexes, firsts)) is not None:
            index.columns[DRAW_GROUP] = groups
        unused = (indexes[part].meta.unused_splits for part in self._training)
        return index.with_meta(unused_splits=next(filter(None, unused), None))

    def _shared_files(self, indexes: list[Index], firsts: list[int]) -> Array | None:
        """The groups of rows that share image files, if several training parts are tables. Parts start at `firsts`."""
        files = {part: fields for part in self._training if (fields := self.sources[part].image_paths(indexes[part]))}
        if len(files) < 2:
            return None
        names, *links = np.zeros((2 + max(map(len, files.values())), firsts[-1]), np.uint64)
        for part, index in enumerate(indexes):
            rows = slice(firsts[part], firsts[part + 1])
            names[rows] = hash_texts(index.columns["_image"]) if part in files else index.hashes
            links[-1][rows] = 0 if part in files else index.columns.get(DRAW_GROUP, 0)
            for link, paths in zip(links, files.get(part, ()), strict=False):
                link[rows] = hash_texts(paths)
        return shared_file_groups(names, links)

    def _joined(self, indexes: list[Index]) -> Index:
        splits = []
        for index, (source, split) in zip(indexes, self.parts, strict=True):
            if split not in (None, "predict") and len(own := index.meta.splits) > 1:
                raise SourceError(
                    f"data.source.{split} is {source.place()}, which has splits of its own ({', '.join(own)}). "
                    "Point it at one of them, or give it as the whole source. For a table, split=false ignores its own."
                )
            splits.append([split] if split else index.meta.splits or ["train"])
        self._check_masks(indexes, splits)
        if len({index.meta.image_name for index in indexes} - {None}) > 1:
            raise SourceError("The sources differ in the name of their first image. Give each the same one first.")
        has_splits = any(split for _, split in self.parts) or any(index.meta.splits for index in indexes)
        meta = replace(
            indexes[0].meta,
            classes=self._classes(indexes),
            splits=list({name: None for own in splits for name in own}) if has_splits else [],
            features=joined_features(index.meta.features for index in indexes),
        )
        return concatenate(indexes, splits, meta)

    def _check_masks(self, indexes: Sequence[Index], splits: Sequence[list[str]]) -> None:
        """Refuses a split in which only some parts' boxes have masks."""
        parts = list(zip(indexes, splits, self._keys, strict=True))
        masked = {split for index, own, _ in parts if "_segmentations" in index.columns for split in own}
        for index, own, where in parts:
            if "_boxes" in index.columns and "_segmentations" not in index.columns and masked.intersection(own):
                raise SourceError(f"{where} has no masks, but another source of its split has. Set masks in each.")

    def _classes(self, indexes: Sequence[Index]) -> list[str]:
        """The classes of the training parts: in the order of a part that has them all, or else sorted."""
        deciding = [indexes[part].classes for part in self._training if indexes[part].classes]
        deciding = deciding or [index.classes for index in indexes]
        every = {name for classes in deciding for name in classes}
        of_objects = any(index.columns.keys() & {"_box_labels", "_shape_labels"} for index in indexes)
        first = [BACKGROUND] if of_objects and BACKGROUND in every else []
        known = next((c for c in deciding if set(c) == every), None) or first + _sorted(every - set(first))
        for index, where in zip(indexes, self._keys, strict=True):
            if unknown := [repr(name) for name in index.classes if name not in every]:
                raise SourceError(
                    f"{where} has the class {some(unknown)}, which train lacks. Rename or remove it, or list every "
                    "class in the `classes` of train's source."
                )
            # A mask file's pixels are class ids, which cannot be renumbered as labels are.
            of_files = "_mask_classes" in index.columns and "_shape_labels" not in index.columns
            if of_files and index.classes != known[: len(index.classes)]:
                raise SourceError(
                    f"{where} numbers the classes of its masks differently from the other sources. Give each the same "
                    "`classes`, and `mask_values` where the masks differ."
                )
        return known


def _own_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with the key that its own source gave it."""
    return {**row, "key": row.get("_own_key") or row["key"]}


def _sorted(names: set[str]) -> list[str]:
    numbers = all(name.isdecimal() and name == str(int(name)) for name in names)
    return sorted(names, key=int) if numbers else sorted(names)
