"""Concatenates several indexes, for `Joined`: class ids are matched by name, and keys made unique."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Column, Ragged, Texts
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import LABEL_PREFIX, NO_LABEL, Index, IndexMeta
from lightning_lazydata.index.lazy_columns import LazyColumn, by_part, lazy_concatenate, lazy_map
from lightning_lazydata.sources.folders.paths import joint_stamps
from lightning_lazydata.sources.labels.parse import class_ids

# Columns of class ids, which are renumbered so that classes match by name.
_CLASS_COLUMNS = ("label", "_box_labels", "_shape_labels")
_Table = dict[str, Any]


def renumbered(index: Index, classes: list[str]) -> dict[str, Any]:
    """The index's columns, with each class id changed to that of the same name in `classes`."""
    columns = {
        name: renumbered_column(column, index.classes, classes) if name in _CLASS_COLUMNS else column
        for name, column in index.columns.items()
    }
    if "_shape_labels" in columns and classes != index.classes:
        # These ids are painted into the cached masks.
        columns["_mask_classes"] = np.full(len(index), len(classes), np.int32)
        columns["_stamp"] = joint_stamps(columns["_stamp"], hash_texts([repr(classes)]).repeat(len(index)))
    return columns


def renumbered_column(column: Any, own: list[str], classes: list[str]) -> Any:
    """A column of ids of the classes `own`, or of flags for them, as one of `classes`."""
    if isinstance(column, Ragged):
        return Ragged(np.asarray(renumbered_column(column.values, own, classes)), column.offsets)
    if not own or own == classes:
        return column
    if isinstance(column, LazyColumn):
        return lazy_map(column, functools.partial(renumbered_column, own=own, classes=classes))
    new_ids = class_ids([*own, None], classes)
    if column.ndim == 1:
        return np.asarray(new_ids[column])
    flags = np.zeros((len(column), len(classes)), column.dtype)
    flags[:, new_ids[:-1]] = column
    flags[np.isnan(column).all(axis=1)] = np.nan
    return flags


def concatenate(indexes: Sequence[Index], splits: Sequence[list[str]], meta: IndexMeta) -> Index:
    """One index with the classes and splits of `meta`, which is lazy if all parts are. `splits` has each part's."""
    is_lazy = all(index.is_lazy for index in indexes)
    indexes = indexes if is_lazy else [index.whole() for index in indexes]
    tables, unreadable, first = [], dict[int, str](), 0
    for part, (index, own) in enumerate(zip(indexes, splits, strict=True)):
        table = renumbered(index, meta.classes)
        codes = np.array([(meta.splits or ["train"]).index(name) for name in own], np.int16)
        table["_part"] = _constant(index, np.int16(part))
        table["_split"] = lazy_map(table["_split"], codes.take) if len(own) > 1 else _constant(index, codes[0])
        tables.append(table)
        unreadable |= {first + row: reason for row, reason in index.meta.unreadable.items()}
        first += len(index)
    columns = _lazy_columns(indexes, splits, tables) if is_lazy else _packed_columns(indexes, tables)
    return Index.of_columns(columns, replace(meta, unreadable=unreadable))


def _constant(index: Index, value: np.generic) -> LazyColumn:
    return by_part(len(index), np.zeros(1, np.int64), np.array([value]))


def _lazy_columns(indexes: Sequence[Index], splits: Sequence[list[str]], tables: list[_Table]) -> _Table:
    """If a part has the same file name as an earlier one in the same split, its keys get the part's number in front."""
    labels = [table["label"].dtype for table in tables if "label" in table]
    if len(set(labels)) > 1:
        raise SourceError("The sources differ in the kind or shape of 'label'. Join only sources that agree on it.")
    seen = set[tuple[str, str]]()
    for part, (index, own, table) in enumerate(zip(indexes, splits, tables, strict=True)):
        if labels:
            table.setdefault("label", _constant(index, labels[0].type(np.nan if labels[0].kind == "f" else NO_LABEL)))
        if seen & (files := {(split, file) for split in own for file in index.meta.files}):
            table["key"] = lazy_map(table["key"], functools.partial(np.add, np.array(f"{part}:", object)))
            table["_hash"] = lazy_map(table["_hash"], functools.partial(_salted, part))
        seen |= files
    return {name: lazy_concatenate([table[name] for table in tables]) for name in tables[0]}


def _salted(salt: int, hashes: Array) -> Array:
    return mix(hashes, salt)


def _packed_columns(indexes: Sequence[Index], tables: list[_Table]) -> _Table:
    names = {name for table in tables for name in table}
    for part, (index, table) in enumerate(zip(indexes, tables, strict=True)):
        if "_group" in names:
            table.setdefault("_group", mix(index.hashes, part))
        if "_annotated" in names:
            table.setdefault("_annotated", index.labelled())
    columns: _Table = {name: _column(name, tables) for name in {name: None for table in tables for name in table}}
    ids, shown = columns.get("_image_id"), columns.get("image_id")
    if isinstance(ids, np.ndarray) and isinstance(shown, np.ndarray):
        # Dict batches show this column, so an image without an id gets its number there too.
        lacks = np.repeat(["image_id" not in table for table in tables], list(map(len, indexes)))
        columns["image_id"] = np.where(lacks, np.where(ids == -1, np.arange(len(ids)), ids), shown)
    # A key that its split has already gets its part's number in front, as in `1:cat/a.jpg`.
    if (repeated := repeats(np.rec.fromarrays([columns["_split"], columns["_hash"]]))).any():
        rows = list(zip(columns["key"], repeated, columns["_part"], strict=True))
        columns["_own_key"] = Texts.of(key if again else "" for key, again, _ in rows)
        columns["key"] = Texts.of(f"{part}:{key}" if again else key for key, again, part in rows)
        columns["_hash"] = hash_texts(columns["key"])
    return columns


def _column(name: str, tables: Sequence[Mapping[str, Column]]) -> Column:
    """Concatenates one column of all the parts. Parts that lack it get rows that are empty, or mean `no value`."""

    def form(column: Column) -> tuple[Any, ...]:
        values = column.values if isinstance(column, Ragged) else column
        return type(column), values.shape[1:], values.dtype.kind == "f" and name == "label"

    present = [table[name] for table in tables if name in table]
    if len({form(column) for column in present}) > 1:
        raise SourceError(f"The sources differ in the kind or shape of {name!r}. Join only sources that agree on it.")
    model = present[0]
    if isinstance(model, Ragged):
        ragged = [table.get(name) for table in tables]
        lengths = [np.diff(c.offsets) if isinstance(c, Ragged) else np.zeros(len(t["key"]), int)
                   for c, t in zip(ragged, tables, strict=True)]  # fmt: skip
        values = np.concatenate([column.values for column in ragged if isinstance(column, Ragged)])
        return model.of_lengths(values, np.concatenate(lengths))
    is_id = name in ("label", "_image_id") or name.startswith(LABEL_PREFIX)
    blank = np.nan if model.dtype.kind == "f" else NO_LABEL if is_id else 0
    shapes = ((len(table["key"]), *model.shape[1:]) for table in tables)
    blanks = (np.broadcast_to(np.array(blank, model.dtype), shape) for shape in shapes)
    return np.concatenate([table.get(name, none) for table, none in zip(tables, blanks, strict=True)])


def repeats(values: Array) -> Array:
    """Whether each value is one that came earlier too."""
    repeated = np.ones(len(values), bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    return repeated
