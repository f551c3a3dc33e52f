"""Columns of text cells, from a table or a file of lines, and how a cell is read as a number."""

import array
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import numpy as np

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

    def numbers(self, fix: str) -> Array:
        """Each row's number as float32, or its vector if the cells are lists."""

        def parsed(text: str, cell: TextCell) -> float:
            if (number := self.number(text)) is None:
                self.refuse(cell, fix)
            return number

        rows = [[parsed(text, cell) for text in cell_items(cell)] for cell in self._distinct]
        if all(isinstance(cell, str) for cell in self._distinct):
            return np.array(rows, np.float32).ravel()[self.codes]
        width = max(map(len, rows))
        for cell, row in zip(self._distinct, rows, strict=True):
            if cell != "" and len(row) != width:
                self.refuse(cell, f"Give {width} numbers, as other rows do.")
        vectors = np.array([row if len(row) == width else row * width for row in rows], np.float32)
        return vectors[self.codes]

    def as_extra(self) -> Column:
        """The column as an extra field: int64, float32 or text, whichever first suits every row."""
        if any(isinstance(cell, tuple) for cell in self._distinct):
            return self.numbers("A list in an extra column must hold numbers.")
        texts = self.texts()
        if all(WHOLE_NUMBER.fullmatch(text) for text in texts):
            return np.array(list(map(int, texts)), np.int64)[self.codes]
        numbers = [self.number(text) for text in texts]
        codes = any(text.isdigit() and not WHOLE_NUMBER.fullmatch(text) for text in texts)
        if not codes and None not in numbers and any(number == number for number in numbers):
            return np.array(numbers, np.float32)[self.codes]
        return Texts.of(texts).take(self.codes)


def cell_items(cell: TextCell) -> Sequence[str]:
    return (cell,) if isinstance(cell, str) else cell


def written_items(cell: TextCell, separator: str) -> Sequence[str]:
    """As `cell_items`, and also the items of a list that pandas wrote into a CSV, as `['a', 'b']`."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        return [piece.strip().strip("'\"") for piece in cell[1:-1].split(separator)]
    return cell_items(cell)
