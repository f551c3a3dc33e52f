"""The label parser: from labels as the data holds them to class ids, multi-label flags or regression targets.

Labels come in two forms, which differ in what a whole number means:

- Text that people write, in a table or a file of lines, goes to `Labeller`. A whole number is the name of a class, so
  the labels 2, 10 and 33 get the ids 0, 1 and 2.
- Values that a program stored, in arrays, a Dataset, an LMDB or a tar, go to `parse_label_array`. A whole number is
  a class id already, and -1 is no label.
"""

import dataclasses
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from lightning_lazydata.errors import SourceError, log, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import NO_LABEL
from lightning_lazydata.sources.base import class_names, settle_classes
from lightning_lazydata.sources.containers.array_fields import as_texts
from lightning_lazydata.sources.labels.cells import (
    ANY_NUMBER,
    FORMULA_ERRORS,
    WHOLE_NUMBER,
    TextCell,
    TextColumn,
    cell_items,
    is_missing,
    written_items,
)

LABEL_TYPES = ("auto", "class", "regression")
#: The name of class 0 of boxes, which detectors keep for "no object".
BACKGROUND = "background"
MOST_CLASSES = 10_000_000

_FRACTION = re.compile(r"[\W\d]*[.,]\d[\W\d]*|[-+\d.,]+[eE][-+]\d+")


def normalize_class_name(text: str) -> str:
    """The name in NFC with single spaces, so that macOS's accents or a no-break space make no second class."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def normalized_classes(classes: Iterable[Any] | None) -> list[str] | None:
    """The `classes` argument, checked, and normalized as the names in files are."""
    names = class_names(classes)
    return None if names is None else class_names(map(normalize_class_name, names))


def class_ids(names: Iterable[str | None], classes: Sequence[str]) -> Array:
    """The id of each name among the classes, or `NO_LABEL` for one that is not among them."""
    ids: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    return np.array([ids.get(name, NO_LABEL) for name in names], np.int64)


@dataclasses.dataclass(frozen=True)
class Labeller:
    """Parses columns of text into labels: class ids, multi-label flags or regression targets.

    `kind`, `separator` and `classes` are the source's `label_type`, `label_separator` and `classes`. `place` names the
    data in messages.
    """

    kind: str
    separator: str | None
    classes: Sequence[str] | None
    place: object
    #: Whether the source has a `label_separator` to suggest.
    takes_tags: bool = True
    #: Words such as `none` that are classes of a source that is joined to this one.
    words: tuple[str, ...] = ()
    mapped: ClassVar[bool] = False

    def has_labels(self, cells: Iterable[TextCell]) -> bool:
        """Whether any cell is a label, and not empty or a word such as NA."""
        return any(not isinstance(cell, str) or not self._is_blank(cell) for cell in cells)

    def _is_blank(self, text: str) -> bool:
        return is_missing(text) and text not in self.words and text not in (self.classes or ())

    def __call__(self, columns: Sequence[TextColumn], several: bool, splits: Array) -> tuple[Array, list[str]]:
        """Each row's label, and the classes, which are empty for regression.

        `several` says that `label` was given as a list of columns. `splits` has each row's split.
        """
        if several:
            return self._of_columns(columns)
        (column,) = columns
        if self.kind == "regression" or (self.kind == "auto" and self._is_regression(column)):
            fix = "Write a plain number such as 1234.5. For classes set data.source.label_type=class"
            tags = ", and for several in a cell data.source.label_separator" * self.takes_tags
            return column.numbers(f"{fix}{tags}."), []
        if self.separator or any(isinstance(cell, tuple) for cell in column.cells):
            return self._of_tags(column, splits)
        texts = self._without_blanks(column, list(map(normalize_class_name, column.texts())))
        classes = self._classes([[text] if text else [] for text in texts], column, splits)
        return class_ids(texts, classes)[column.codes], classes

    def _is_regression(self, column: TextColumn) -> bool:
        """Whether the cells are quantities: most are numbers, and some have a decimal mark."""
        if self.classes is not None or self.separator:
            return False
        texts = {text for cell in column.cells for text in cell_items(cell)}
        texts = {text for text in texts if not is_missing(text)}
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

    def _without_blanks(self, column: TextColumn, texts: list[str]) -> list[str]:
        """Replaces words such as NA by "", if all other labels are numbers and `classes` does not list them."""
        if any(column.number(text) is None for text in texts):
            return texts
        blanks = set(filter(self._is_blank, texts)) - {""}
        if blanks and self.kind == "auto" and self.classes is None:
            if nones := [cell for cell in column.texts() if cell.lower() == "none" and cell in blanks]:
                column.refuse(
                    nones[0],
                    "Among numbers, that may be a class or no label. For a class, list it in data.source.classes; for "
                    "no label, set data.source.label_type=class.",
                )
            log.info("%s: %s in %s is taken as no label", self.place, some(sorted(map(repr, blanks))), column.name)
        return ["" if text in blanks else text for text in texts]

    def _classes(self, names: Sequence[Sequence[str]], column: TextColumn, splits: Array) -> list[str]:
        """The classes in id order, with numbers in numeric order. `names` has those of each distinct cell."""
        for cell, own in zip(column.cells, names, strict=True):
            if any("\n" in text for text in cell_items(cell)):
                column.refuse(cell, "Close the quote that was left open, or keep the label on one line.")
            if self.classes is None and not self.mapped and FORMULA_ERRORS.intersection(own):
                column.refuse(cell, "That is a spreadsheet's error. Mend the cell, or for no label, empty it.")
        found = {
            str(split) or "the table": {
                name for code in np.unique(column.codes[splits == split]) for name in names[code]
            }
            for split in np.unique(splits)
        }
        classes = settle_classes(found, self.classes, self.place, self.mapped)
        if self.classes is not None:
            return classes
        if all(map(ANY_NUMBER.fullmatch, classes)):
            return sorted(classes, key=float)
        return sorted(classes, key=lambda name: (0, int(name), "") if WHOLE_NUMBER.fullmatch(name) else (1, 0, name))

    def _of_tags(self, column: TextColumn, splits: Array) -> tuple[Array, list[str]]:
        """Multi-label flags from cells that each list their classes."""

        def pieces(cell: TextCell) -> Iterable[str]:
            if not isinstance(cell, str) or not self.separator:
                return cell_items(cell)
            return (piece for item in written_items(cell, self.separator) for piece in item.split(self.separator))

        tags = [[tag for tag in map(normalize_class_name, pieces(cell)) if tag] for cell in column.cells]
        if _are_flags(tags):
            return self._of_flags(column, tags)
        classes = self._classes(tags, column, splits)
        flags = np.zeros((len(tags), len(classes)), np.float32)
        owners = np.repeat(np.arange(len(tags)), list(map(len, tags)))
        flags[owners, class_ids(itertools.chain.from_iterable(tags), classes)] = 1
        labels = flags[column.codes]
        # A row with no tags is a true negative, unless its whole split has none.
        for split in np.unique(splits):
            if not labels[splits == split].any():
                labels[splits == split] = np.nan
        return labels, classes

    def _of_flags(self, column: TextColumn, rows: list[list[str]]) -> tuple[Array, list[str]]:
        """Multi-label flags from cells such as `0 1 0`."""
        classes = list(self.classes or map(str, range(max(map(len, rows)))))
        for cell, row in zip(column.cells, rows, strict=True):
            if row and len(row) != len(classes):
                column.refuse(cell, f"Give a 0 or 1 for each of the {len(classes)} classes.")
        flags = np.array([list(map(float, row)) or [math.nan] * len(classes) for row in rows], np.float32)
        return flags[column.codes], classes

    def _of_columns(self, columns: Sequence[TextColumn]) -> tuple[Array, list[str]]:
        """From several columns: multi-label flags if all values are 0 or 1, and otherwise regression targets."""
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


class MappedLabeller(Labeller):
    """The labeller of a source whose `classes` is a mapping. It finds the names that are then mapped."""

    mapped = True


def _are_flags(rows: list[list[str]]) -> bool:
    """Whether the rows are flags such as `0 1 0`, and not lists of the classes named 0 and 1.

    A list of classes would not name one twice, nor would every row name both.
    """
    if not all(tag in ("0", "1") for row in rows for tag in row):
        return False
    filled = [row for row in rows if row]
    return any(len(set(row)) < len(row) for row in filled) or (len(filled) > 1 and min(map(len, filled)) == 2)


def parse_label_array(
    values: Array, given: Sequence[str] | None, place: object, names: Sequence[str] = ()
) -> tuple[Array, list[str]]:
    """The labels and classes of an index, from an array of names, class ids, flags or regression targets.

    `given` is the `classes` argument, and `names` are the data's own names for its class ids.
    """
    values = values.reshape(len(values), *(length for length in values.shape[1:] if length != 1))
    if values.dtype.kind in "OSUT" and values.ndim == 1:
        texts = as_texts(values, place)
        classes = settle_classes({"the data": texts}, given, place)
        return class_ids(texts, classes), classes
    if values.dtype.kind not in "biuf":
        raise SourceError(f"{place}: the labels are {values.dtype} of shape {values.shape}. Give numbers or names.")
    if values.ndim == 2 and (given or (values.dtype.kind != "f" and np.isin(values, (0, 1)).all())):
        if given and len(given) != values.shape[1]:
            raise SourceError(
                f"{place}: each label has {values.shape[1]} numbers, but data.source.classes has {len(given)} names. "
                "Give a name for each."
            )
        return values.astype(np.float32), list(given or map(str, range(values.shape[1])))
    if values.ndim > 1 or (values.dtype.kind == "f" and not given):
        return values.astype(np.float32), []
    if given and str(NO_LABEL) in given and (values == np.rint(values)).all():
        return parse_label_array(values.astype(np.int64).astype(str), given, place)
    return _parse_ids(values, given, list(names), place)


def _parse_ids(values: Array, given: Sequence[str] | None, names: list[str], place: object) -> tuple[Array, list[str]]:
    """Checks and names class ids. If `given` has the names of all that are used, they are renumbered to its order."""
    if (odd := ~((values >= NO_LABEL) & (values < MOST_CLASSES)) | (values != np.rint(values))).any():
        raise SourceError(
            f"{place}: sample {odd.argmax()} has the label {values[odd.argmax()]}, but a class id is a whole number "
            f"from 0 to {MOST_CLASSES - 1:,}, or -1 for none. For regression, give floats and no classes."
        )
    ids = values.astype(np.int64)
    count = int(ids.max(initial=NO_LABEL)) + 1
    named = len(names) >= max(count, 1)
    names = names if named else [str(number) for number in range(count)]
    if given is None:
        return ids, names
    used = [names[number] for number in np.unique(ids[ids >= 0]).tolist()]
    if set(used) <= set(given):
        return class_ids([*names, None], given)[ids], list(given)
    if named and set(names) & set(given):
        # `given` is the data's own names with some left out. Read as new names by id, it would mislabel samples.
        settle_classes({"the data": used}, given, place)
    if count > len(given):
        raise SourceError(
            f"{place} has the label {count - 1}, but data.source.classes names only the ids 0 to {len(given) - 1}. "
            "List a name for every id."
        )
    return ids, list(given)


def typed_labels(texts: Sequence[str]) -> Array:
    """Stored text labels as an array for `parse_label_array`: ints or floats if all are, and else names.

    A number with a leading zero, such as `010`, is a name.
    """
    distinct, labels = set(texts), np.array(texts, object)
    if all(map(WHOLE_NUMBER.fullmatch, distinct)):
        return labels.astype(np.int64)
    are_numbers = all(ANY_NUMBER.fullmatch(text) and not re.fullmatch("0[0-9]+", text) for text in distinct)
    are_whole = all(text.lstrip("+-").isdecimal() for text in distinct)
    return labels.astype(np.float32) if are_numbers and not are_whole else labels
