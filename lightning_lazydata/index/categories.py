"""The ids that COCO files give the classes. Two files may number them differently, so a sample keeps its own file's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import CategoryId, Index, category_ids_of

#: The index's column that is 0 for a sample with `category_ids`, and else counts in `own_category_ids` from 1.
_OWN = "_category_ids"


class Numbering(NamedTuple):
    """The rows of one file's samples, and each class with its id in that file."""

    rows: Array
    categories: Iterable[tuple[str | None, CategoryId]]


def with_numberings(index: Index, numberings: Sequence[Numbering]) -> Index:
    """The index with its category ids. Where files differ, a class has the id of the first that has one."""
    classes = index.classes
    ids = [category_ids_of(classes, numbering.categories) for numbering in numberings]
    tables = [{name: id_ for name, id_ in zip(classes, own, strict=False) if id_ is not None} for own in ids]
    usual = {name: id_ for table in reversed(tables) for name, id_ in table.items()}
    others, codes = list[dict[str, CategoryId]](), np.zeros(len(index), np.int16)
    for numbering, table in zip(numberings, tables, strict=True):
        if not table.items() <= usual.items():
            others.append({**table})
            codes[numbering.rows] = len(others)
    index = Index.of_columns(index.columns | ({_OWN: codes} if others else {}), index.meta)
    return index.with_meta(category_ids=tuple(map(usual.get, classes)) if any(ids) else (), own_category_ids=others)


def numberings_of(index: Index, first_row: int) -> list[Numbering]:
    """An index's numberings, for another in which its rows start at `first_row`."""
    codes = index.columns.get(_OWN, np.zeros(len(index), np.int16))
    tables = [index.meta.categories, *(table.items() for table in index.meta.own_category_ids)]
    return [Numbering(first_row + np.flatnonzero(codes == code), table) for code, table in enumerate(tables)]


def category_ids_in_row(index: Index, row: int, classes: Sequence[str], usual: list[CategoryId]) -> list[CategoryId]:
    """Each class's id in this sample's file. One that the file lacks keeps its `usual` id, if that is free there."""
    if _OWN not in index.columns or not (code := int(index.columns[_OWN][row])):
        return usual
    own = index.meta.own_category_ids[code - 1]
    return list(map(own.get, classes, (None if id_ in own.values() else id_ for id_ in usual)))
