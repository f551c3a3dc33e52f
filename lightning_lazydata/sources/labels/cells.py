"""Columns of text cells, from a table or a file of lines, and how a cell is read as a number."""

import array
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Column, Texts

#: A cell's text, stripped, and empty for no value. In JSONL and Parquet, it may be a list of such texts.
TextCell = str | tuple[str, ...]

# No leading zero: 010 is an identifier, such as a postcode, and stays text.
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
ANY_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
#: What a spreadsheet's row of sums starts with.
TOTAL = r"(?i:(grand |sub ?)?totals?|sum):?"
_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
#: What a spreadsheet writes where a formula fails.
FORMULA_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}


def is_missing(text: str) -> bool:
    """Whether the text is empty, or a word such as NA that stands for a missing number."""
    return text.lower() in _NO_NUMBER


def parse_number(text: str, decimal_comma: bool) -> float | None:
    """The text as a number: NaN if it is a missing value, and None if it is not a number."""
    if is_missing(text):
        return math.nan
    text = text.replace(",", ".") if decimal_comma else text
    return float(text) if ANY_NUMBER.fullmatch(text) else None


class TextColumn:
    """A column of cells, stored as its distinct `cells` and a code for each row, so each is parsed only once.

    `place` says where a row is, for errors.
    """

    def __init__(self, name: str, place: Callable[[int], str], decimal_comma: bool) -> None:
        self.name, self._place, self._decimal_comma = name, place, decimal_comma
        self._codes, self._distinct = array.array("q"), dict[TextCell, int]()

    def extend(self, cells: Iterable[TextCell]) -> None:
        self._codes.extend(self._distinct.setdefault(cell, len(self._distinct)) for cell in cells)

    @property
    def codes(self) -> Array:
        return np.asarray(self._codes)

    @property
    def cells(self) -> list[TextCell]:
        return list(self._distinct)

    def texts(self) -> list[str]:
        """The distinct cells. Raises if one is a list."""
        for cell in self._distinct:
            if not isinstance(cell, str):
                self.refuse(cell, "Give one value, not a list.")
        return list(map(str, self._distinct))

    def each_row(self, optional: bool = False) -> list[str]:
        """Each row's text. Unless `optional`, an empty cell is an error."""
        texts = self.texts()
        if "" in self._distinct and not optional:
            self.refuse("", "Fill it in, or remove the row.")
        return [texts[code] for code in self._codes]

    def refuse(self, cell: TextCell, fix: str) -> NoReturn:
        """Raises an error that names the first row with this cell, and ends with `fix`."""
        value = f"is {cell[:200] if isinstance(cell, str) else list(cell[:20])!r}" if cell != "" else "is empty"
        raise SourceError(f"{self._place(self._codes.index(self._distinct[cell]))}: {self.name} {value}. {fix}")

    def number(self, text: str) -> float | None:
        return parse_number(text, self._decimal_comma)

    def numbers(self, fix: str, dtype: DTypeLike = np.float32) -> Array:
        """Each row's number, or its vector if the cells are lists."""

        def parsed(text: str, cell: TextCell) -> float:
            if (number := self.number(text)) is None:
                self.refuse(cell, fix)
            return number

        rows = [[parsed(text, cell) for text in cell_items(cell)] for cell in self._distinct]
        if all(isinstance(cell, str) for cell in self._distinct):
            return np.array(rows, dtype).ravel()[self.codes]
        width = max(map(len, rows))
        for cell, row in zip(self._distinct, rows, strict=True):
            if cell != "" and len(row) != width:
                self.refuse(cell, f"Give {width} numbers, as other rows do.")
        vectors = np.array([row if len(row) == width else row * width for row in rows], dtype)
        return vectors[self.codes]

    def as_extra(self) -> Column:
        """The column as an extra field: int64, float32, float64 or text, whichever first suits every row."""
        if any(isinstance(cell, tuple) for cell in self._distinct):
            return _narrowed(self.numbers("A list in an extra column must hold numbers.", np.float64))
        texts = self.texts()
        if all(WHOLE_NUMBER.fullmatch(text) for text in texts):
            return np.array(list(map(int, texts)), np.int64)[self.codes]
        numbers = [float(text) if _INFINITY.fullmatch(text) else self.number(text) for text in texts]
        if None not in numbers and not any(map(is_code, texts)):
            values = np.array(numbers, np.float64)
            if np.isfinite(values).any():
                return _narrowed(values)[self.codes]
        return Texts.of(texts).take(self.codes)


def is_code(text: str) -> bool:
    """Whether these are digits that a float would not keep: with a leading zero, or an id too long for float64."""
    return text.isdigit() and not (WHOLE_NUMBER.fullmatch(text) and int(text) <= 2**53)


def _narrowed(values: Array) -> Array:
    """The values as float32, unless one is so large that float32 skips whole numbers, as for ids and Unix times."""
    return values if (np.isfinite(values) & (np.abs(values) > 2**24)).any() else values.astype(np.float32)


def cell_items(cell: TextCell) -> Sequence[str]:
    return (cell,) if isinstance(cell, str) else cell


def written_items(cell: TextCell, separator: str) -> Sequence[str]:
    """As `cell_items`, and also the items of a list that pandas wrote into a CSV, as `['a', 'b']`."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        return [piece.strip().strip("'\"") for piece in cell[1:-1].split(separator)]
    return cell_items(cell)
