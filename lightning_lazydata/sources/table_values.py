"""From text cells, of a table or of lines, to labels and numbers."""

import array
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import numpy as np

from lightning_lazydata.errors import SourceError
from lightning_lazydata.index import Column, Texts
from lightning_lazydata.sample import Array

#: Text without the spaces around it, empty for no value; or, in JSONL and Parquet, a list of such.
TextCell = str | tuple[str, ...]

# Without a leading zero: 010 is a code.
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
ANY_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


def is_missing(text: str) -> bool:
    """NA and its like, which among numbers stand for no value."""
    return text.lower() in _NO_NUMBER


def parse_number(text: str, decimal_comma: bool) -> float | None:
    """NaN for a missing value, and None for what is no number."""
    if is_missing(text):
        return math.nan
    text = text.replace(",", ".") if decimal_comma else text
    return float(text) if ANY_NUMBER.fullmatch(text) else None


class TextColumn:
    """A column as its distinct cells and a code for each row, so that each distinct cell is looked at once."""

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
        for cell in self._distinct:
            if not isinstance(cell, str):
                self.refuse(cell, "Give one value, not a list.")
        return list(map(str, self._distinct))

    def each_row(self, optional: bool = False) -> list[str]:
        texts = self.texts()
        if "" in self._distinct and not optional:
            self.refuse("", "Fill it in, or remove the row.")
        return [texts[code] for code in self._codes]

    def refuse(self, cell: TextCell, fix: str) -> NoReturn:
        value = f"is {cell if isinstance(cell, str) else list(cell)!r}" if cell != "" else "is empty"
        raise SourceError(f"{self._place(self._codes.index(self._distinct[cell]))}: {self.name} {value}. {fix}")

    def number(self, text: str) -> float | None:
        return parse_number(text, self._decimal_comma)

    def numbers(self, fix: str) -> Array:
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
        """Whole numbers, real numbers or text: the first that suits every row."""
        if any(isinstance(cell, tuple) for cell in self._distinct):
            return self.numbers("A list that rides along must hold numbers.")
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
