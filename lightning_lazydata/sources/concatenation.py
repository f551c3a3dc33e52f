"""Concatenates the columns of several indexes, for `Joined`: class ids are matched by name, and keys made unique."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.index.columns import Column, Ragged, Texts
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import LABEL_PREFIX, NO_LABEL, Index
from lightning_lazydata.sources.folders.paths import joint_stamps
from lightning_lazydata.sources.labels.parse import class_ids

# Columns of class ids, which are renumbered so that classes match by name.
_CLASS_COLUMNS = ("label", "_box_labels", "_shape_labels")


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


def renumbered_column(column: Column, own: list[str], classes: list[str]) -> Column:
    if isinstance(column, Ragged):
        return Ragged(np.asarray(renumbered_column(column.values, own, classes)), column.offsets)
    if not own or own == classes:
        return column
    new_ids = class_ids([*own, None], classes)
    if column.ndim == 1:
        return np.asarray(new_ids[column])
    flags = np.zeros((len(column), len(classes)), column.dtype)
    flags[:, new_ids[:-1]] = column
    flags[np.isnan(column).all(axis=1)] = np.nan
    return flags


def joined_unreadable(indexes: Sequence[Index]) -> dict[int, str]:
    """Why samples cannot be read, by their rows in the joined index."""
    found, first = dict[int, str](), 0
    for index in indexes:
        found |= {first + row: reason for row, reason in index.meta.unreadable.items()}
        first += len(index)
    return found


def concatenate_lazily(
    indexes: Sequence[Index], splits: list[list[str]], names: list[str], classes: list[str]
) -> dict[str, Any]:
    """Concatenates the columns of lazy indexes, lazily.

    If a part has the same file name as an earlier one in the same split, its keys get the part's number in front.
    """
    labels = [index.columns["label"].dtype for index in indexes if "label" in index.columns]
    if len(set(labels)) > 1:
        raise SourceError("The sources differ in the kind or shape of 'label'. Join only sources that agree on it.")
    tables, seen = [], set[tuple[str, str]]()
    for part, (index, own) in enumerate(zip(indexes, splits, strict=True)):
        table, codes = dict(index.columns), np.array([names.index(name) for name in own], np.int16)
        constant = functools.partial(lazy_columns.by_part, len(index), np.zeros(1, np.int64))
        table["_part"] = constant(np.array([part], np.int16))
        table["_split"] = lazy_columns.lazy_map(table["_split"], codes.take) if len(own) > 1 else constant(codes)
        if "label" in table:
            renumber: Any = functools.partial(renumbered_column, own=index.classes, classes=classes)
            table["label"] = lazy_columns.lazy_map(table["label"], renumber)
        elif labels:
            table["label"] = constant(np.array([np.nan if labels[0].kind == "f" else NO_LABEL], labels[0]))
        if seen & (files := {(split, file) for split in own for file in index.meta.files}):
            table["key"] = lazy_columns.lazy_map(table["key"], functools.partial(np.add, np.array(f"{part}:", object)))
            table["_hash"] = lazy_columns.lazy_map(table["_hash"], functools.partial(_salted, part))
        seen |= files
        tables.append(table)
    return {name: lazy_columns.lazy_concatenate([table[name] for table in tables]) for name in tables[0]}


def _salted(salt: int, hashes: Array) -> Array:
    return mix(hashes, salt)


def concatenate_column(name: str, tables: Sequence[Mapping[str, Column]]) -> Column:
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
    return np.concatenate(
        [
            np.asarray(t[name]) if name in t else np.full((len(t["key"]), *model.shape[1:]), blank, model.dtype)
            for t in tables
        ]
    )


def prefix_repeated_keys(columns: dict[str, Any]) -> None:
    """Makes keys unique within a split: a repeated one gets its part's number in front, as in `1:cat/a.jpg`."""
    pairs: Array = np.rec.fromarrays([columns["_split"], columns["_hash"]])
    repeated = np.ones(len(pairs), bool)
    repeated[np.unique(pairs, return_index=True)[1]] = False
    if repeated.any():
        own = columns["key"]
        columns["_own_key"] = Texts.of(key if again else "" for key, again in zip(own, repeated, strict=True))
        rows = zip(own, repeated, columns["_part"], strict=True)
        columns["key"] = Texts.of(f"{part}:{key}" if again else key for key, again, part in rows)
        columns["_hash"] = hash_texts(columns["key"])
