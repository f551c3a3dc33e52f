"""From text cells, of a table or of lines, to labels and numbers."""

import array
import copy
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, Self

import numpy as np

from lightning_lazydata.errors import SourceError, some, warn
from lightning_lazydata.index import NO_LABEL, Column, Texts
from lightning_lazydata.sample import Array
from lightning_lazydata.sources.base import settle_classes
from lightning_lazydata.sources.layout import class_name
from lightning_lazydata.sources.scratch import ScratchSource
from lightning_lazydata.sources.table_file import Cell

LABEL_TYPES = ("auto", "class", "regression")

# Without a leading zero: 010 is a code.
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FRACTION = re.compile(r"[\W\d]*[.,]\d[\W\d]*|[-+\d.,]+[eE][-+]\d+")
_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


def is_gap(text: str) -> bool:
    """NA and its like, which among numbers stand for no value."""
    return text.lower() in _NO_NUMBER


def parse_number(text: str, decimal_comma: bool) -> float | None:
    """NaN for a missing value, and None for what is no number."""
    if is_gap(text):
        return math.nan
    text = text.replace(",", ".") if decimal_comma else text
    return float(text) if _NUMBER.fullmatch(text) else None


class Values:
    """A column as its distinct cells and a code for each row, so that each distinct cell is looked at once."""

    def __init__(self, name: str, place: Callable[[int], str], decimal_comma: bool) -> None:
        self.name, self._place, self._decimal_comma = name, place, decimal_comma
        self._codes, self._distinct = array.array("q"), dict[Cell, int]()

    def extend(self, cells: Iterable[Cell]) -> None:
        self._codes.extend(self._distinct.setdefault(cell, len(self._distinct)) for cell in cells)

    @property
    def codes(self) -> Array:
        return np.asarray(self._codes)

    @property
    def cells(self) -> list[Cell]:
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

    def refuse(self, cell: Cell, fix: str) -> NoReturn:
        value = f"is {cell if isinstance(cell, str) else list(cell)!r}" if cell != "" else "is empty"
        raise SourceError(f"{self._place(self._codes.index(self._distinct[cell]))}: {self.name} {value}. {fix}")

    def number(self, text: str) -> float | None:
        return parse_number(text, self._decimal_comma)

    def numbers(self, fix: str) -> Array:
        def parsed(text: str) -> float:
            if (number := self.number(text)) is None:
                self.refuse(text, fix)
            return number

        rows = [[parsed(text) for text in _items(cell)] for cell in self._distinct]
        if all(isinstance(cell, str) for cell in self._distinct):
            return np.array(rows, np.float32).ravel()[self.codes]
        width = max(map(len, rows))
        for cell, row in zip(self._distinct, rows, strict=True):
            if cell != "" and len(row) != width:
                self.refuse(cell, f"Give {width} numbers, as other rows do.")
        vectors = np.array([row if len(row) == width else row * width for row in rows], np.float32)
        return vectors[self.codes]

    def field(self) -> Column:
        """Whole numbers, real numbers or text: the first that suits every row."""
        if any(isinstance(cell, tuple) for cell in self._distinct):
            return self.numbers("A list that rides along must hold numbers.")
        texts = self.texts()
        if all(_WHOLE.fullmatch(text) for text in texts):
            return np.array(list(map(int, texts)), np.int64)[self.codes]
        numbers = [self.number(text) for text in texts]
        codes = any(text.isdigit() and not _WHOLE.fullmatch(text) for text in texts)
        if not codes and None not in numbers and any(number == number for number in numbers):
            return np.array(numbers, np.float32)[self.codes]
        return Texts.of(texts).take(self.codes)


@dataclasses.dataclass(frozen=True)
class Labeller:
    """The arguments that say what the label columns mean."""

    kind: str
    separator: str | None
    classes: Sequence[str] | None
    place: object
    #: Whether the source has a `label_separator` to suggest.
    takes_tags: bool = True
    #: Words such as `none` that are classes of a source that is joined to this one.
    words: tuple[str, ...] = ()

    def finds_any(self, cells: Iterable[Cell]) -> bool:
        """A column with nothing but empty cells, NA and its like has no labels."""
        return any(not isinstance(cell, str) or not self._is_blank(cell) for cell in cells)

    def _is_blank(self, text: str) -> bool:
        return is_gap(text) and text not in self.words and text not in (self.classes or ())

    def __call__(self, columns: Sequence[Values], several: bool, splits: Array) -> tuple[Array, list[str]]:
        """The labels and the classes. `splits` has each row's split."""
        if several:
            return self._of_columns(columns)
        (column,) = columns
        if self.kind == "regression" or (self.kind == "auto" and self._measures(column)):
            fix = "Write a plain number such as 1234.5. For classes set data.source.label_type=class"
            tags = ", and for several in a cell data.source.label_separator" * self.takes_tags
            return column.numbers(f"{fix}{tags}."), []
        if self.separator or any(isinstance(cell, tuple) for cell in column.cells):
            return self._of_tags(column, splits)
        texts = self._without_blanks(column, list(map(class_name, column.texts())))
        classes = self._settled([[text] if text else [] for text in texts], column, splits)
        if self.kind == "auto" and self.classes is None and all(map(_WHOLE.fullmatch, classes)):
            self._mind_gaps(column.name, classes)
        ids = {name: number for number, name in enumerate(classes)}
        return np.array([ids.get(text, NO_LABEL) for text in texts])[column.codes], classes

    def _measures(self, column: Values) -> bool:
        """Whether the cells are quantities, as most of them having a decimal mark shows."""
        if self.classes is not None or self.separator:
            return False
        texts = {text for cell in column.cells for text in _items(cell)}
        texts = {text for text in texts if not is_gap(text)}
        fractions = [text for text in texts if _FRACTION.fullmatch(text)]
        if not fractions or 2 * (len(fractions) + sum(text.lstrip("-").isdigit() for text in texts)) <= len(texts):
            return False
        numbers = [column.number(text) for text in texts]
        if all(isinstance(cell, str) for cell in column.cells) and all(
            n is not None and n.is_integer() for n in numbers
        ):
            column.refuse(
                min(fractions),
                "Whole numbers with a decimal mark may be classes or quantities. Set data.source.label_type to class "
                "or regression.",
            )
        return True

    def _without_blanks(self, column: Values, texts: list[str]) -> list[str]:
        """Among numbers, NA and its like are no label, unless `classes` lists them. Among names, they are names."""
        if any(column.number(text) is None for text in texts):
            return texts
        blanks = set(filter(self._is_blank, texts)) - {""}
        if blanks and self.kind == "auto" and self.classes is None:
            warn(
                f"{self.place}: {column.name} has {some(sorted(map(repr, blanks)))} among numbers, which is taken as "
                "no label. Set data.source.label_type to class to confirm that, or list it in data.source.classes."
            )
        return ["" if text in blanks else text for text in texts]

    def _mind_gaps(self, name: str, classes: list[str]) -> None:
        if len(classes) > 2 and int(classes[-1]) - int(classes[0]) >= len(classes):
            warn(
                f"{self.place}: {name} has the numbers {some(classes)}, taken as {len(classes):,} classes with the ids "
                f"0 to {len(classes) - 1}. Set data.source.label_type to class to confirm that, or to regression."
            )

    def _settled(self, names: Sequence[Sequence[str]], column: Values, splits: Array) -> list[str]:
        """`names` has the classes in each distinct cell."""
        for cell in column.cells:
            if any("\n" in text for text in _items(cell)):
                column.refuse(cell, "Close the quote that was left open, or keep the label on one line.")
        found = {
            str(split) or "the table": {
                name for code in np.unique(column.codes[splits == split]) for name in names[code]
            }
            for split in np.unique(splits)
        }
        classes = settle_classes(found, self.classes, self.place)
        if self.classes is not None:
            return classes
        if all(map(_NUMBER.fullmatch, classes)):
            return sorted(classes, key=float)
        return sorted(classes, key=lambda name: (0, int(name), "") if _WHOLE.fullmatch(name) else (1, 0, name))

    def _of_tags(self, column: Values, splits: Array) -> tuple[Array, list[str]]:
        def pieces(cell: Cell) -> Iterable[str]:
            if not isinstance(cell, str) or not self.separator:
                return _items(cell)
            # pandas writes a list into a CSV as ['a', 'b'].
            if cell.startswith("[") and cell.endswith("]"):
                return (piece.strip().strip("'\"") for piece in cell[1:-1].split(self.separator))
            return cell.split(self.separator)

        tags = [[tag for tag in map(class_name, pieces(cell)) if tag] for cell in column.cells]
        if _are_flags(tags):
            return self._of_flags(column, tags)
        classes = self._settled(tags, column, splits)
        ids = {name: number for number, name in enumerate(classes)}
        flags = np.zeros((len(tags), len(classes)), np.float32)
        for code, own in enumerate(tags):
            flags[code, [ids[tag] for tag in own]] = 1
        labels = flags[column.codes]
        # A row with no tags is a true negative, unless its whole split has none.
        for split in np.unique(splits):
            if not labels[splits == split].any():
                labels[splits == split] = np.nan
        return labels, classes

    def _of_flags(self, column: Values, rows: list[list[str]]) -> tuple[Array, list[str]]:
        classes = list(self.classes or map(str, range(max(map(len, rows)))))
        for cell, row in zip(column.cells, rows, strict=True):
            if row and len(row) != len(classes):
                column.refuse(cell, f"Give a 0 or 1 for each of the {len(classes)} classes.")
        flags = np.array([list(map(float, row)) or [math.nan] * len(classes) for row in rows], np.float32)
        return flags[column.codes], classes

    def _of_columns(self, columns: Sequence[Values]) -> tuple[Array, list[str]]:
        """Flags for several classes, or several quantities."""
        truth = {"true": "1", "false": "0", "yes": "1", "no": "0"}
        parts = []
        for column in columns:
            numbers = [column.number(truth.get(text.lower(), text)) for text in column.texts()]
            if None in numbers:
                column.refuse(column.cells[numbers.index(None)], "Each of several label columns must hold numbers.")
            parts.append(np.array(numbers, np.float32)[column.codes])
        labels = np.stack(parts, axis=1)
        if self.kind == "regression" or (self.kind == "auto" and not np.isin(labels[~np.isnan(labels)], (0, 1)).all()):
            return labels, []
        if self.classes is not None and len(self.classes) != len(columns):
            raise SourceError(f"data.source.classes must name each of the {len(columns)} label columns. Correct it.")
        return labels, list(self.classes or [column.name for column in columns])


class LabelledByText(ScratchSource):
    labeller: Labeller

    def with_words(self, words: Iterable[str]) -> Self:
        """The source, taking these words for classes and not for missing values."""
        twin = copy.copy(self)
        twin.labeller = dataclasses.replace(self.labeller, words=tuple(sorted(words)))
        return twin


def _are_flags(rows: list[list[str]]) -> bool:
    """Whether these are such as 0 1 0: as classes, none would be named twice, nor both in every row."""
    if not all(tag in ("0", "1") for row in rows for tag in row):
        return False
    filled = [row for row in rows if row]
    return any(len(set(row)) < len(row) for row in filled) or (len(filled) > 1 and min(map(len, filled)) == 2)


def _items(cell: Cell) -> Sequence[str]:
    return (cell,) if isinstance(cell, str) else cell
