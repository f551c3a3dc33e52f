"""Reads CSV, TSV, and lists that have no header, such as `images/a.jpg cat`."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import SourceError
from lightning_lazydata.files.user_files import MOST_LINE, text_lines
from lightning_lazydata.sources.decoding.formats import EXTENSIONS
from lightning_lazydata.sources.decoding.video import VIDEOS
from lightning_lazydata.sources.decoding.volumes import NIFTI
from lightning_lazydata.sources.labels.cells import ANY_NUMBER, TOTAL, parse_number
from lightning_lazydata.sources.table.file import TableFile, folded
from lightning_lazydata.splits.names import SPLIT_CELLS

#: The columns of a list that has no header, unless the argument `columns` names others.
LIST_COLUMNS = ("path", "label")
NAME_COLUMNS = "Name each of its columns, as in data.source.columns=[path, label, x, y]."
_DELIMITERS = ",;\t|"
# How near to the top of a table its header is looked for, and how near to the end a row of totals.
_HEADER_WITHIN, _TOTAL_WITHIN = 50, 6
_TOTAL = re.compile(TOTAL)
# A number with a decimal comma, one with a point, and one whose point may stand between thousands.
_WITH_COMMA, _WITH_POINT = re.compile(r"-?[\d.]+,\d+"), re.compile(r"-?\d+\.\d+")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
# Dashes make a rule below a header, and Ctrl-Z ends a DOS file.
_BLANK = "-\x1a"
_ENDINGS = (*EXTENSIONS, ".npy", *NIFTI[::-1], *VIDEOS)
# A line that starts with an image's path. The groups are the path, what follows it at once, and the rest.
_IMAGE_FIRST = re.compile(rf'"?(.*?(?:{"|".join(map(re.escape, _ENDINGS))}))"?(?:([\s,;]+)(.*))?', re.IGNORECASE)


class DelimitedTable(TableFile):
    """A table in a text file. Its header and delimiter are those that give the most of the `wanted` columns.

    `columns` names those of a file that has no header. Without a delimiter, white space divides the cells.
    """

    def __init__(self, path: Path, wanted: Sequence[str], encoding: str, columns: Sequence[str] = ()) -> None:
        super().__init__(path, encoding)
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
            raise SourceError(f"{path} cannot be read as a table. Save it as CSV, TSV, JSON, JSONL or Parquet.")
        # The default, 131,072 characters, is too few for the run lengths of one large mask.
        csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE))
        self._are_named, self._delimiter, self._lines_above = bool(columns), "", 0
        with self._as_source_errors():
            if not (top := list(itertools.islice(self._lines(), _HEADER_WITHIN))):
                raise self._empty()
            uncommented = [(number, line) for number, line in top if line[0] != "#"]
            if columns:
                self._take_columns(columns, *next(iter(uncommented), top[0]))
            else:
                self._find_header(top, set(map(folded, wanted)))
        self.decimal_comma = self._delimiter == ";"
        if self.decimal_comma:
            self._check_points([_cells(line, ";") for _, line in top], set(map(folded, wanted)))
        if self.is_list:
            lines = [bare for _, line in uncommented if (bare := _bare(line))]
            self.has_extra_columns = not columns and _has_extra_columns(lines)
            names_image = [bool(_IMAGE_FIRST.fullmatch(line)) for line in lines]
            if any(names_image) and not names_image[0] and all(names_image[names_image.index(True) :]):
                self.findings[Check.HEADER_ROW] = (
                    f"{path}, row {uncommented[0][0]} names no image, so it looks like a header. Remove it."
                )
        rows = [_cells(line, self._delimiter) for _, line in uncommented] if columns and self._delimiter else []
        if _starts_with_header(rows) and not self._is_header(rows[0]):
            self.findings[Check.HEADER_ROW] = (
                f"{path}, row {uncommented[0][0]} has words above numbers, so it looks like a header. Leave out "
                "data.source.columns, or remove that row."
            )

    def _check_points(self, rows: list[list[str]], wanted: set[str]) -> None:
        """Finds a column with numbers such as 3.750 in a file that has decimal commas, where that likely means 3750."""
        comma = next(filter(_WITH_COMMA.fullmatch, itertools.chain(*rows)), None)
        for name, *cells in zip(self.columns, *(row for row in rows if len(row) == len(self.columns)), strict=True):
            points = list(filter(_WITH_POINT.fullmatch, cells)) if folded(name) in wanted else []
            if comma and points and all(map(_MAYBE_THOUSANDS.fullmatch, points)):
                self.findings[Check.FORMATTED_NUMBERS] = (
                    f"{self.path}: {name} has {points[0]!r}, whose point would be read as a decimal mark, though the "
                    f"file also has {comma!r}. Write no mark between thousands."
                )

    def _find_header(self, top: list[tuple[int, str]], wanted: set[str]) -> None:
        def fit(reading: tuple[int, str, list[str]]) -> tuple[int, int]:
            found = len(wanted & set(map(folded, reading[2])))
            # If no line has a wanted name, the fullest one is taken, so that the error lists its columns.
            return found, len(reading[2]) > 1 if found else sum(map(bool, reading[2]))

        best = max(((number, one, _cells(line, one)) for number, line in top for one in _DELIMITERS), key=fit)
        may_be_list = self.path.suffix.lower() not in (".csv", ".tsv") or _IMAGE_FIRST.fullmatch(top[0][1].strip())
        if may_be_list and not fit(best)[0] and wanted <= set(LIST_COLUMNS):
            self.columns, self.is_list = list(LIST_COLUMNS), True
        else:
            self._lines_above, self._delimiter, self.columns = best

    def _take_columns(self, columns: Sequence[str], number: int, line: str) -> None:
        """For a file with no header: takes the delimiter that gives its first row a cell for each column, if any."""
        counts = {delimiter: len(_cells(line, delimiter)) for delimiter in _DELIMITERS}
        self.columns, self.is_list, self._lines_above = list(columns), True, number - 1
        # Each row may end with its delimiter.
        self.columns += [""] if counts.get(line[-1]) == len(columns) + 1 else []
        # A file of tabs with more cells is refused for that, row by row.
        otherwise = "\t" if counts["\t"] > len(self.columns) else ""
        self._delimiter = next((one for one, count in counts.items() if count == len(self.columns) > 1), otherwise)

    def _rows(self, positions: list[int]) -> Iterator[tuple[Any, ...]]:
        totals, last_rows = list[int](), collections.deque[int](maxlen=_TOTAL_WITHIN)
        count, words = len(self.columns), re.findall(r"[^\s_]+", next(filter(None, self.columns), ""))
        # As `folded` compares names, but quick to fail on a long text.
        first_name = re.compile(r'[\s_"\ufeff]*'.join(["", *map(re.escape, words), ""]), re.IGNORECASE)
        for number, cells in self._delimited() if self._delimiter else self._listed():
            # The first cell that is filled tells most rows from those that are blank, a header or totals.
            first = next(filter(None, map(str.strip, cells)), "")
            is_plain = len(cells) == count and not first_name.fullmatch(first) and first.strip(_BLANK)
            if not is_plain and not self._is_data(number, [cell.strip() for cell in cells]):
                continue
            if _TOTAL.fullmatch(first):
                totals.append(number)
            last_rows.append(number)
            yield number, *map(str.strip, map(cells.__getitem__, positions))
        # A word that starts several rows is a value, such as a class.
        if len(totals) == 1 and totals[0] in list(last_rows)[1:]:
            self.findings[Check.TOTAL_ROW] = f"{self.path}, row {totals[0]} looks like a row of totals. Remove it."

    def _is_data(self, number: int, cells: list[str]) -> bool:
        """False for a blank row, and for a repeat of the header, which concatenated files have."""
        if not "".join(cells).strip(_BLANK):
            return False
        if len(cells) != len(self.columns):
            raise SourceError(
                f"{self.path}, row {number}: {(self._delimiter or ' ').join(cells)[:80]!r} has {len(cells)} cells, "
                f"where {'data.source.columns' if self._are_named else 'the header'} has {len(self.columns)}. Give "
                "every row each cell, with quotes around any that holds the delimiter."
            )
        if not self._is_header(cells):
            return True
        # A header such as 0,1,2 could also be data, unless it follows a BOM.
        has_words = len(cells) > 1 and any(len(name.encode()) > 1 and name[0].isalpha() for name in cells)
        if cells[0].startswith("\ufeff") or (has_words and self._delimiter):
            return False
        self.findings.setdefault(Check.HEADER_ROW, f"{self.path}, row {number} repeats the header. Remove it.")
        return True

    def _is_header(self, cells: list[str]) -> bool:
        """Whether these cells are the names of the columns, in any letter case and spacing."""
        return [folded(cell.strip('\ufeff"')) for cell in cells] == list(map(folded, self.columns))

    def _delimited(self) -> Iterator[tuple[int, list[str]]]:
        below = itertools.islice(text_lines(self.path, self._codec, newline=""), self._lines_above, None)
        # With a blank line at the end, a quote that stays open in the last row also takes in another line.
        lines, again = itertools.tee(itertools.chain(below, ["\n"]))
        rows, lines_read = _reader(lines, self._delimiter), 0
        for number, cells in enumerate(rows, self._lines_above + 1):
            own, lines_read = list(itertools.islice(again, rows.line_num - lines_read)), rows.line_num
            if len(own) > 1 and not _is_well_quoted(own, self._delimiter):
                raise SourceError(f"{self.path}, row {number}: a quote is never closed. Close it, or remove it.")
            yield number, cells

    def _listed(self) -> Iterator[tuple[int, list[str]]]:
        lines = ((number, _bare(line)) for number, line in self._lines() if line[0] != "#")
        for number, line in lines:
            yield number, _split(line, len(self.columns)) if self._are_named else _path_and_label(line)


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    # People type a space after a comma, but not after a tab. There, a quote that follows a space is text.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    """Whether each quoted cell of a row ends with its quote. A stray one swallows the rows up to any other quote."""
    try:
        next(_reader(lines, delimiter, strict=True))
    except csv.Error:
        return False
    return True


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(_reader([line], delimiter))]


def _bare(line: str) -> str:
    """A line of a list without the empty cells that a spreadsheet adds."""
    line = line.strip()
    is_delimiter = line[-1] in ",;" and (line[-1] in line[:-1] or len(line) == 1)
    return line.rstrip(line[-1]) if is_delimiter else line


def _split(line: str, count: int) -> list[str]:
    """A line's cells, which white space divides. An image's path may have spaces, and so may the second of two."""
    if not (match := _IMAGE_FIRST.fullmatch(line)) or (count > len(LIST_COLUMNS) and len(line.split()) == count):
        return line.split()
    rest = match[3] or ""
    return [match[1], *([rest.strip('"')] if count == len(LIST_COLUMNS) else rest.split())]


def _path_and_label(line: str) -> list[str]:
    """Splits a line of a list after the image's extension, or failing that, before the last word."""
    cells = _split(line, len(LIST_COLUMNS)) if _IMAGE_FIRST.fullmatch(line) else line.rsplit(maxsplit=1)
    return [*cells, "", ""][: len(LIST_COLUMNS)]


def _starts_with_header(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is all words, though in the others some column has only numbers."""
    if len(rows) < 3 or any(parse_number(cell, decimal_comma=True) is not None for cell in rows[0]):
        return False
    return any(all(map(ANY_NUMBER.fullmatch, column)) for column in zip(*rows[1:], strict=False))


def _has_extra_columns(lines: Sequence[str]) -> bool:
    """Whether several columns follow the paths in these lines, and not one label with spaces in it."""
    rows = []
    for line in lines:
        if not (match := _IMAGE_FIRST.fullmatch(line)) or not match[3]:
            return False
        if delimiter := match[2].strip(" ")[:1]:
            return len(_cells(match[3], delimiter)) > 1
        if second := _IMAGE_FIRST.fullmatch(match[3]):
            return bool(second[3])
        rows.append(_cells(match[3], " "))
    if max(map(len, rows), default=0) < 2:
        return False
    if len(set(map(len, rows))) > 1:
        return all(ANY_NUMBER.fullmatch(cell) for row in rows for cell in row)
    columns = zip(*rows, strict=True)
    return any(all(ANY_NUMBER.fullmatch(cell) or cell in SPLIT_CELLS for cell in column) for column in columns)
