"""Finds the column of a table that holds its own splits, where the `split` argument does not name one."""

import contextlib
import re
from collections.abc import Collection

from lightning_lazydata.errors import SourceError, some
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.sources.derived_files import pack_texts, unpack_texts
from lightning_lazydata.sources.table.file import TableFile
from lightning_lazydata.splits.names import SPLIT_CELLS

_MOST_VALUES = 8
_SPLIT_OF = {**SPLIT_CELLS, "eval": "val", "holdout": "test"}
_SPLIT_HEADERS = ("subset", "set", "partition", "usage")
# These hold splits even as flags or numbers, as fastai's `is_valid` does.
_FLAG_HEADER = re.compile("split|is[ _]?(train|val|valid|validation|test)", re.IGNORECASE)
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")


def find_split_column(file: TableFile, taken: Collection[str], derived: DerivedFiles) -> tuple[str | None, str | None]:
    """The one column whose values are all split names, or else the `IndexMeta.unused_splits` of any that come close.

    `taken` are the columns that cannot be it, such as the label. The table is read once for each version.
    """
    subject, version = f"the split columns of {file.path} among {file.columns}", file.version()
    if (listing := derived.load_listing(subject, version)) is None:
        listing = {}
        for name, values in _candidates(file).items():
            listing |= pack_texts(name, Texts.of(sorted(values)))
        derived.save_listing(subject, version, listing)
    others = set(file.columns) - set(map(file.own_name, taken))
    found = {name: list(unpack_texts(name, listing)) for name in file.columns if name in listing and name in others}
    plain = [name for name, values in found.items() if all(value.lower() in SPLIT_CELLS for value in values)]
    if len(plain) == 1 or not found:
        return next(iter(plain), None), None
    name = next(iter(plain or found))
    return None, (
        f"{file.path} has splits of its own in the column {some(list(map(repr, plain or found)))}, which a random "
        f"split would mix. To use them, set data.source.split={name!r}"
        f"{'' if plain else f', and write train, val or test in place of {some(list(map(repr, found[name])))}'}; to "
        "ignore them, data.source.split=false."
    )


def _candidates(file: TableFile) -> dict[str, set[str]]:
    """The distinct values of each column that seems to hold splits."""
    names = [*file.short_text_columns(), *filter(_FLAG_HEADER.fullmatch, file.columns)]
    values: dict[str, set[str]] = {name: set() for name in names}
    # The scan that follows reports what is wrong with the table.
    with contextlib.suppress(SourceError):
        first = next(file.chunks(values), None)
        values = {name: set() for name in values if first and _may_be_splits(name, set(map(str, first.cells[name])))}
        for chunk in file.chunks(values) if values else ():
            for name, seen in values.items():
                seen.update(map(str, chunk.cells[name]) if len(seen) <= _MOST_VALUES else ())
    return {name: seen for name, seen in values.items() if len(seen) > 1 and _are_splits(name, seen)}


def _are_splits(name: str, values: set[str]) -> bool:
    """Whether the values name two splits, or their header says so. `control` and `test` alone do not."""
    is_named = name.lower() in _SPLIT_HEADERS or _FLAG_HEADER.fullmatch(name)
    return _may_be_splits(name, values) and bool(is_named or len(_roles(values)) > 1)


def _may_be_splits(name: str, values: set[str]) -> bool:
    return len(values) <= _MOST_VALUES and bool(_roles(values) or _FLAG_HEADER.fullmatch(name))


def _roles(values: set[str]) -> set[str]:
    """The splits that words in the values stand for, as in `Training` or `PublicTest`."""
    words = {word.lower() for value in values for word in _WORD.findall(value)}
    return {_SPLIT_OF[word] for word in words & _SPLIT_OF.keys()}
