"""Reads a table's file in chunks of text cells, without interpreting them."""

import codecs
import contextlib
import csv
import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.errors import SourceError, byte_size, some, suggest
from lightning_lazydata.files.user_files import parsing, read_whole, text_lines
from lightning_lazydata.sources.labels.cells import TOTAL, TextCell, TextColumn
from lightning_lazydata.sources.table import lists
from lightning_lazydata.sources.table.lists import IMAGE_FIRST, LIST_COLUMNS

_DELIMITERS = ",;\t|"
_CELL_SEPARATOR = "\x1f"
#: How near to the top of a table its header is looked for, and how near to the end a row of totals.
_HEADER_WITHIN, _TOTAL_WITHIN = 50, 6
_TOTAL_ROW = f"^{_CELL_SEPARATOR}*{TOTAL}({_CELL_SEPARATOR}|$)"
#: The size of a chunk: in rows for JSONL, Parquet and lists, and in bytes for CSV.
CHUNK_ROWS, CHUNK_BYTES = 16384, 1 << 22
# Numbers stay as they are written, as in a CSV; Arrow would turn a text that looks like a date into one.
_decode_json: Callable[[str], Any] = json.JSONDecoder(parse_int=str, parse_float=str).decode


@dataclass(frozen=True)
class TableChunk:
    """Some consecutive rows of a table, as the cells of each column that was asked for."""

    #: Each row's number as an editor or a spreadsheet shows it.
    rows: list[int]
    cells: dict[str, list[TextCell]]
    file: "TableFile"

    def column(self, name: str) -> TextColumn:
        return self.file.column(name, self.cells[name], self.rows)


class TableFile:
    """A reader of CSV, TSV, JSONL, a JSON array of objects, or a `path label` list.

    A CSV's header and delimiter are those that give the most of the `wanted` columns. `long_cells` allows for longer
    rows, at a cost in memory. `columns` names those of a file that has no header.
    """

    #: Whether the file has no header, and whether it also seems to have more than a path and a label on each line.
    is_list = has_extra_columns = False
    #: The columns whose lists of lists are read as one list.
    flattened: Collection[str] = ()

    def __init__(
        self, path: Path, wanted: Sequence[str], encoding: str, long_cells: bool = True, columns: Sequence[str] = ()
    ) -> None:
        self.path, self._encoding, self._long_cells = path, encoding, long_cells
        self.delimiter, self._header_row = "", 0
        self.columns, self._are_named = list(columns), bool(columns)
        #: The rows that seem to be no samples, as far as the file has been read.
        self.findings: dict[Check, str] = {}
        suffix = path.suffix.lower()
        self.kind = {".json": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl"}.get(suffix, "csv")
        if suffix in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
            raise SourceError(f"{path} cannot be read as a table. Save it as CSV, TSV, JSON, JSONL or Parquet.")
        with self._as_source_errors():
            self._array = self._json_array() if suffix == ".json" else None
            if not (any(self._lines()) if self._array is None else self._array):
                raise SourceError(f"{path} is empty. Give a table with a row for each sample.")
            elif self.kind == "jsonl":
                self._find_keys(wanted)
            elif columns:
                self._find_delimiter()
            else:
                self._find_header(wanted)

    @property
    def decimal_comma(self) -> bool:
        return self.delimiter == ";"

    def position(self, name: str, where: str = "data.source") -> int:
        """The position of the column with this name, or else with one that differs only in case and spaces."""
        found = [at for at, column in enumerate(self.columns) if column == name]
        found = found or [at for at, column in enumerate(self.columns) if _folded(column) == _folded(name)]
        if len(found) > 1:
            raise SourceError(f"{where}: {self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        if not found:
            hint = suggest(name, self.columns)
            raise SourceError(
                f"{where}: {self.path} has no column {name!r}. Its columns are: {some(self.columns, 50) or 'none'}. "
                f"{hint if hint.endswith('?') else 'Name one of them.'}"
            )
        return found[0]

    def has_column(self, name: str) -> bool:
        return _folded(name) in map(_folded, self.columns)

    def short_text_columns(self) -> list[str]:
        """The columns that may hold short texts, less any whose name is there twice."""
        first = next(self._records())[1] if self.kind == "jsonl" else dict.fromkeys(self.columns, "")
        counts = Counter(self.columns)
        return [name for name in self.columns if counts[name] == 1 and isinstance(first.get(name), str)]

    def chunks(self, names: Iterable[str]) -> Iterator[TableChunk]:
        """Reads these columns, a chunk at a time. Blank rows are left out."""
        positions = {name: self.position(name) for name in names}
        with self._as_source_errors():
            for rows, columns in self._read(list(positions.values())):
                if rows:
                    yield TableChunk(rows, dict(zip(positions, columns, strict=True)), self)

    def _read(self, positions: list[int]) -> Iterator[tuple[list[int], list[list[TextCell]]]]:
        """Each chunk's row numbers, and its cells in these columns."""
        return {"csv": self._csv, "jsonl": self._jsonl, "list": self._list}[self.kind](positions)

    def column(self, name: str, cells: Sequence[TextCell], rows: Sequence[int]) -> TextColumn:
        """These cells as a column whose errors name this file and their `rows` in it."""
        column = TextColumn(name, lambda at: f"{self.path}, row {rows[at]}", self.decimal_comma)
        column.extend(cells)
        return column

    @contextlib.contextmanager
    def _as_source_errors(self) -> Iterator[None]:
        try:
            with parsing(self.path):
                yield
        except SourceError:
            raise
        except (ValueError, OSError, csv.Error) as error:
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise SourceError(
                    f"{self.path} is not {self._encoding} text. Set data.source.encoding to its encoding, such as "
                    "cp1252 for a CSV from Excel on Windows, or utf-16."
                ) from error
            if "straddl" in str(error):
                raise SourceError(
                    f"{self.path} has a row of over {byte_size(self._chunk_bytes())}, or a quote that is never closed. "
                    "Close the quote, or save the table as Parquet or JSONL."
                ) from error
            raise SourceError(f"{self.path} cannot be read as a table ({error}). Mend it, or save it again.") from error

    @property
    def _codec(self) -> str:
        return "utf-8-sig" if codecs.lookup(self._encoding).name == "utf-8" else self._encoding

    def _json_array(self) -> list[Any] | None:
        """The items of a file that is one JSON array. None if it is not, since `.json` files may be JSONL too."""
        with open(self.path, encoding=self._codec) as file:
            start = file.read(1024).lstrip()
        return _decode_json(read_whole(self.path).decode(self._codec)) if start.startswith("[") else None

    def _lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers."""
        lines = enumerate(text_lines(self.path, self._codec), 1)
        return ((number, line.rstrip("\n")) for number, line in lines if line.strip())

    def _find_header(self, wanted: Sequence[str]) -> None:
        top = list(itertools.islice(self._lines(), _HEADER_WITHIN))
        names = set(map(_folded, wanted))
        readings = [
            (
                number,
                delimiter,
                [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))],
            )
            for number, line in top
            for delimiter in _DELIMITERS
        ]

        def fit(reading: tuple[int, str, list[str]]) -> tuple[int, int]:
            found = len(names & set(map(_folded, reading[2])))
            # If no line has a wanted name, the fullest one is taken, so that the error lists its columns.
            return found, sum(map(bool, reading[2])) if not found else len(reading[2]) > 1

        self._header_row, self.delimiter, self.columns = best = max(readings, key=fit)
        bare = self.path.suffix.lower() not in (".csv", ".tsv") or IMAGE_FIRST.fullmatch(top[0][1].strip())
        if not fit(best)[0] and names <= set(LIST_COLUMNS) and bare:
            self.kind, self.columns, self.is_list = "list", list(LIST_COLUMNS), True
            self.has_extra_columns = lists.has_extra_columns([line.strip() for _, line in top if line[0] != "#"])
            are_paths = [bool(IMAGE_FIRST.fullmatch(line.strip())) or line[0] == "#" for _, line in top]
            if are_paths[1:] and not are_paths[0] and all(are_paths[1:]):
                self.findings[Check.HEADER_ROW] = (
                    f"{self.path}, row {top[0][0]} names no image, so it looks like a header. Remove it."
                )

    def _find_delimiter(self) -> None:
        """For a file with no header: the delimiter that gives its first row a cell for each column, or white space."""
        number, line = next(((number, line) for number, line in self._lines() if line[0] != "#"), (1, ""))
        counts = {delimiter: len(next(csv.reader([line], delimiter=delimiter))) for delimiter in _DELIMITERS}
        if counts.get(line[-1:]) == len(self.columns) + 1:
            # Each row ends with its delimiter.
            self.columns.append("")
        self.delimiter = next((one for one, count in counts.items() if count == len(self.columns) > 1), "")
        # A file of tabs with another number of cells is refused for that, row by row.
        self.delimiter = self.delimiter or "\t" * (counts["\t"] > len(self.columns))
        self.kind, self.is_list, self._header_row = "csv" if self.delimiter else "list", True, number - 1

    def _chunk_bytes(self) -> int:
        """The size of a CSV's chunks. A row must fit in one, but Arrow reads 32 ahead, so they are kept small."""
        return max(CHUNK_BYTES if self._long_cells else CHUNK_BYTES // 4, 256 * len(self.columns))

    def _csv(self, positions: list[int]) -> Iterator[tuple[list[int], list[list[TextCell]]]]:
        arrow, reader = config.extra("pyarrow", "table"), config.extra("pyarrow.csv", "table")
        compute = config.extra("pyarrow.compute", "table")
        names = [str(position) for position in range(len(self.columns))]
        uneven: dict[int, Any] = {}

        def note(row: Any) -> str:
            uneven[row.number] = row
            return "skip"

        options = {
            "read_options": reader.ReadOptions(
                use_threads=False,
                block_size=self._chunk_bytes(),
                skip_rows=self._header_row,
                column_names=names,
                encoding=self._encoding,
            ),
            "parse_options": reader.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
            ),
            "convert_options": reader.ConvertOptions(column_types=dict.fromkeys(names, arrow.string())),
        }
        numbers = (number for number in itertools.count(self._header_row + 1) if number not in uneven)
        if not any(number > self._header_row for number, _ in self._lines()):
            return
        dropped = list(self._rows_without_data())
        no_data = arrow.array([_CELL_SEPARATOR.join(cells) for cells in dropped])
        last, seeks_header = "", self.columns not in dropped
        totals, final_rows = list[int](), list[int]()
        with reader.open_csv(str(self.path), **options) as batches:
            for batch in batches:
                self._check_cell_counts(uneven.values())
                last = batch.columns[-1][-1].as_py() if len(batch) else last
                # To Arrow, quotes are part of the text if a space was typed after the delimiter.
                bare = (compute.replace_substring_regex(column, r'^ +"(.*)" *$', r"\1") for column in batch.columns)
                columns = [compute.utf8_trim_whitespace(column) for column in bare]
                joined = compute.binary_join_element_wise(*columns, _CELL_SEPARATOR)
                filled = compute.invert(compute.is_in(joined, no_data))
                rows = list(itertools.compress(itertools.islice(numbers, len(batch)), filled.to_pylist()))
                kept = joined.filter(filled)
                if seeks_header and (at := kept.index(_CELL_SEPARATOR.join(self.columns)).as_py()) >= 0:
                    self.findings[Check.HEADER_ROW] = f"{self.path}, row {rows[at]} repeats the header. Remove it."
                totals += itertools.compress(rows, compute.match_substring_regex(kept, _TOTAL_ROW).to_pylist())
                final_rows = (final_rows + rows)[-_TOTAL_WITHIN:]
                yield rows, [columns[position].filter(filled).to_pylist() for position in positions]
        self._check_cell_counts(uneven.values())
        # A word that starts several rows is a value, such as a class.
        if len(totals) == 1 and totals[0] in final_rows[1:]:
            self.findings[Check.TOTAL_ROW] = f"{self.path}, row {totals[0]} looks like a row of totals. Remove it."
        # Arrow lets a quote that is never closed swallow the rest of the file.
        if self.delimiter in last.partition("\n")[2] and self._open_quote():
            raise SourceError(f"{self.path}, row {rows[-1]}: a quote is never closed. Close it, or remove it.")

    def _rows_without_data(self) -> Iterator[list[str]]:
        """The rows to drop: a blank one, and a repeat of the header, which concatenated files have.

        A header such as 0,1,2 could also be data, so its repeats are dropped only after a BOM.
        """
        yield [""] * len(self.columns)
        first, *others = self.columns
        yield [f"\ufeff{first}", *others]
        # After a BOM, Arrow takes quotes for text.
        yield [f'\ufeff"{first}"', *others]
        if others and any(len(name.encode()) > 1 and name[0].isalpha() for name in self.columns):
            yield self.columns

    def _open_quote(self) -> bool:
        return sum(line.count('"') for number, line in self._lines() if number > self._header_row) % 2 == 1

    def _check_cell_counts(self, rows: Iterable[Any]) -> None:
        for row in list(rows):
            if row.text.strip(f"{self.delimiter} \t\x1a"):
                raise SourceError(
                    f"{self.path}, row {row.number}: {row.text[:80]!r} has {row.actual_columns} cells, where "
                    f"{'data.source.columns' if self._are_named else 'the header'} has {row.expected_columns}. "
                    f"Give every row each cell, with quotes around any that holds "
                    f"{self.delimiter!r}."
                )

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        forms = "Put one object on each line, or all of them in one array in a .json file."
        for number, item in self._lines() if self._array is None else enumerate(self._array, 1):
            try:
                record = _decode_json(item) if self._array is None else item
            except ValueError as error:
                raise SourceError(f"{self.path}, row {number} is not JSON ({error}). Mend it. {forms}") from error
            if not isinstance(record, dict):
                raise SourceError(f"{self.path}, row {number} is not a JSON object. {forms}")
            yield number, record

    def _find_keys(self, wanted: Sequence[str]) -> None:
        """Finds a JSONL file's columns. A record may omit keys, so this reads until each wanted one is seen."""
        names, seen = set(map(_folded, wanted)), set[str]()
        for _, record in self._records():
            self.columns += [key for key in record if _folded(key) not in seen]
            seen.update(map(_folded, record))
            if names <= seen:
                break

    def _jsonl(self, positions: list[int]) -> Iterator[tuple[list[int], list[list[TextCell]]]]:
        names, records = [self.columns[position] for position in positions], self._records()
        while part := list(itertools.islice(records, CHUNK_ROWS)):
            yield (
                [number for number, _ in part],
                [self._cells([_value(r, name) for _, r in part], name) for name in names],
            )

    def _list(self, positions: list[int]) -> Iterator[tuple[list[int], list[list[TextCell]]]]:
        lines = ((number, line.strip()) for number, line in self._lines() if not line.startswith("#"))
        while part := list(itertools.islice(lines, CHUNK_ROWS)):
            rows = [self._split(number, line) for number, line in part]
            yield [number for number, _ in part], [[row[position] for row in rows] for position in positions]

    def _split(self, number: int, line: str) -> list[str]:
        if not self._are_named:
            return lists.path_and_label(line)
        if len(cells := lists.split_line(line, len(self.columns))) != len(self.columns):
            raise SourceError(
                f"{self.path}, row {number}: {line[:80]!r} has {len(cells)} cells, where data.source.columns has "
                f"{len(self.columns)}. Name every column, and give every row each cell."
            )
        if cells == self.columns:
            self.findings[Check.HEADER_ROW] = f"{self.path}, row {number} is a header. Remove it."
        return cells

    def _cells(self, values: list[Any], name: str) -> list[TextCell]:
        flattened = [self.columns[self.position(one)] for one in self.flattened]

        def text(value: Any) -> str:
            if isinstance(value, list) and name in flattened:
                return " ".join(map(text, value))
            if isinstance(value, dict | list | bytes):
                raise SourceError(
                    f"{self.path}: the column {name!r} holds {type(value).__name__}. Give text or numbers."
                )
            # NaN is how pandas writes a missing value.
            return (
                ""
                if value is None or value != value
                else str(value).lower()
                if isinstance(value, bool)
                else str(value).strip()
            )

        return [tuple(map(text, value)) if isinstance(value, list) else text(value) for value in values]


def _value(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if _folded(key) == _folded(name)), None)


@functools.lru_cache(maxsize=4096)
def _folded(name: str) -> str:
    """A column's name as it is compared: without regard to case, underscores or runs of spaces."""
    return " ".join(name.replace("_", " ").split()).casefold()
