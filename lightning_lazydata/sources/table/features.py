"""Parses a table's feature columns: numbers as they are, and categories as their names and hashes.

Nothing here depends on the split, or on the table's other rows. Codes and statistics are fitted later.
"""

import functools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, suggest
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import FeatureColumns
from lightning_lazydata.sources.labels.cells import TextColumn, parse_number
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.sources.table.file import TableChunk

NUMBER, CATEGORY = "number", "category"
# Such as 1,250 or $12 or 45% or a date. These are refused: as categories, each would silently get its own code.
_FORMATTED_NUMBER = re.compile(r"[\W\d]*\d[\W\d]*|[-+]?inf(inity)?", re.IGNORECASE)
# pandas writes whole numbers so in a column that has gaps.
_WHOLE_WITH_MARK = re.compile(r"(-?[0-9]+)\.0")
_USUAL_MISSING = {"": "nan", "NA": "nan"}


@dataclass(frozen=True)
class FeatureOptions:
    """A table's `features`, `categorical`, `standardize` and `missing` arguments, checked."""

    columns: list[str]
    categorical: list[str]
    standardize: bool
    missing: str | float

    def __post_init__(self) -> None:
        config.flag(self.standardize, "data.source.standardize")
        given: Any = self.missing
        if given not in ("mean", "keep") and (isinstance(given, bool) or not isinstance(given, numbers.Real)):
            raise ConfigError(f"data.source.missing cannot be {given!r}. Give mean, keep, or a number.")
        for name in self.columns:
            if self.columns.count(name) > 1:
                raise ConfigError(f"data.source.features has {name!r} twice. List each column once.")
        for name in self.categorical:
            if name not in self.columns:
                raise ConfigError(
                    f"data.source.categorical has {name!r}, which data.source.features lacks. List it there too. "
                    f"{suggest(name, self.columns) if self.columns else ''}".strip()
                )


NO_FEATURES = FeatureOptions([], [], False, "mean")


class FeatureParser:
    """Parses the feature columns of one chunk after another.

    A column's first values decide whether it holds numbers or categories, and the rest must agree.
    """

    def __init__(self, options: FeatureOptions, decimal_comma: bool) -> None:
        self._options, self._decimal_comma = options, decimal_comma
        self._kinds: dict[str, str] = dict.fromkeys(options.categorical, CATEGORY)
        #: For each column, the length of its lists, or 0 if its cells are single values.
        self._widths: dict[str, int] = {}
        #: For each decimal mark that the file has, where it first does.
        self._marks: dict[str, str] = {}

    def meta(self) -> FeatureColumns:
        names, kinds = [], []
        for name, width in self._widths.items():
            names += [f"{name}[{place}]" for place in range(width)] or [name]
            kinds += [self._kinds.get(name)] * (width or 1)
        options = self._options
        return {"names": names, "kinds": kinds, "standardize": options.standardize, "missing": options.missing}

    def __call__(self, chunk: TableChunk) -> dict[str, Array | Texts]:
        """The chunk's columns of the index. A missing number is NaN, and a missing category has the hash 0."""
        columns: dict[str, Array | Texts] = {}
        parts = []
        for name in self._options.columns:
            texts, width = self._flat(name, chunk)
            refuse = functools.partial(_refuse, chunk, name, texts)
            if (values := self._numbers(name, texts, refuse)) is None:
                columns[f"_category:{name}"], columns[f"_category_hash:{name}"] = _categories(chunk.column(name))
                values = np.full(len(texts), np.nan)
            elif self._decimal_comma:
                self._check_marks(name, texts, refuse)
            parts.append(values.reshape(-1, width))
        # float32 would round a time stamp to minutes before it could be standardized.
        return {"features": np.hstack(parts), **columns}

    def _flat(self, name: str, chunk: TableChunk) -> tuple[list[str], int]:
        """A column's texts with any lists flattened, and how many there are to a row."""
        cells: list[Any] = chunk.cells[name]
        if name not in self._widths:
            self._widths[name] = next((len(cell) for cell in cells if isinstance(cell, tuple)), 0)
        width = self._widths[name]
        if not width and tuple not in set(map(type, cells)):
            return cells, 1
        for cell in cells:
            if name in self._options.categorical or (cell and (len(cell) if isinstance(cell, tuple) else 0) != width):
                wanted = f"{width} numbers" if width and name not in self._options.categorical else "one value"
                chunk.column(name).refuse(cell, f"Give {wanted} in every row.")
        self._kinds[name] = NUMBER
        if not width:
            return [cell or "" for cell in cells], 1
        return [text for cell in cells for text in cell or [""] * width], width

    def _numbers(self, name: str, texts: list[str], refuse: Callable[[str, str], NoReturn]) -> Array | None:
        """The texts as float64, or None if the column holds categories."""
        if name in self._options.categorical:
            return None
        if self._kinds.get(name) != CATEGORY and (plain := _plain_numbers(texts, self._decimal_comma)) is not None:
            self._kinds[name] = NUMBER
            return plain
        parsed = {text: parse_number(text, self._decimal_comma) for text in dict.fromkeys(texts)}
        words = [text for text, number in parsed.items() if number is None or math.isinf(number)]
        figures = [text for text, number in parsed.items() if number is not None and math.isfinite(number)]
        if name not in self._kinds and (words or figures):
            formatted = sum(1 for word in words if _FORMATTED_NUMBER.fullmatch(word))
            self._kinds[name] = CATEGORY if len(words) - formatted > len(figures) + formatted else NUMBER
        listing = f"If {name} holds categories, list it in data.source.categorical."
        if self._kinds.get(name) == CATEGORY:
            if figures:
                refuse(figures[0], f"Other rows have text there. {listing} If not, write plain numbers in all.")
            return None
        if words:
            refuse(words[0], f"Write a plain number such as 1234.5, or leave the cell empty. {listing}")
        return np.fromiter(map(parsed.__getitem__, texts), np.float64, len(texts))

    def _check_marks(self, name: str, texts: list[str], refuse: Callable[[str, str], NoReturn]) -> None:
        """Raises if the file has both `,` and `.` in numbers: beside 39,1 the cell 3.750 most likely means 3750."""
        for mark in ",.":
            if mark not in self._marks and (text := next((text for text in texts if mark in text), None)):
                self._marks[mark] = f"{name} has {text!r}"
                if len(self._marks) > 1:
                    other = next(iter(self._marks.values()))
                    refuse(text, f"But {other}. Write one decimal mark throughout, and no mark between thousands.")


def _refuse(chunk: TableChunk, name: str, texts: list[str], text: str, fix: str) -> NoReturn:
    """Raises an error that names the first row with this text. `texts` are the column's, with lists flattened."""
    chunk.file.column(name, texts, np.repeat(chunk.rows, len(texts) // len(chunk.rows)).tolist()).refuse(text, fix)


def _categories(column: TextColumn) -> tuple[Texts, Array]:
    names = Texts.of(map(_category, column.texts()))
    hashes = np.where(np.diff(names.offsets) > 0, hash_texts(names), np.uint64(0))
    return names.take(column.codes), hashes[column.codes]


def _category(text: str) -> str:
    if (number := parse_number(text, False)) is not None and math.isnan(number):
        return ""
    return whole[1] if (whole := _WHOLE_WITH_MARK.fullmatch(text)) else normalize_class_name(text)


def _plain_numbers(texts: Sequence[str], decimal_comma: bool) -> Array | None:
    """A fast path for texts that are plain numbers, empty or NA. None if they need the full parser."""
    if not (joined := "".join(texts)).isascii() or "_" in joined:
        return None
    texts = [text.replace(",", ".") for text in texts] if decimal_comma else texts
    try:
        values = np.fromiter(map(float, map(_USUAL_MISSING.get, texts, texts)), np.float64, len(texts))
    except ValueError:
        return None
    return None if np.isinf(values).any() or np.isnan(values).all() else values


def joined_features(features: Iterable[FeatureColumns | None]) -> FeatureColumns | None:
    """The features of joined sources. The first one's options hold for all."""
    first, *others = features
    if any((other and other["names"]) != (first and first["names"]) for other in others):
        raise SourceError("The sources differ in their features. Give each the same list, in the same order.")
    if not first:
        return None
    kinds: list[str | None] = []
    for name, *own in zip(first["names"], *(meta["kinds"] for meta in (first, *others) if meta), strict=True):
        if {NUMBER, CATEGORY} <= set(own):
            raise SourceError(
                f"{name} holds numbers in one source and text in another. Mend it, or list it in the `categorical` of "
                "each."
            )
        kinds.append(next(filter(None, own), None))
    return {**first, "kinds": kinds}
