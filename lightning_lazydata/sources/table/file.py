"""`TableFile`, the base of the readers that give a table's cells as text, a chunk of rows at a time."""

import codecs
import contextlib
import csv
import functools
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import SourceError, some, suggest
from lightning_lazydata.files.user_files import parsing, read_whole, text_lines
from lightning_lazydata.sources.derived_files import file_version
from lightning_lazydata.sources.labels.cells import TextCell, TextColumn

#: A chunk has at most so many rows, and so many cells.
CHUNK_ROWS, CHUNK_CELLS = 16384, 1 << 18
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Numbers stay as they are written, as in a CSV; Arrow would turn a text that looks like a date into one.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str).decode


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
    """A table's columns and rows. A subclass for each format finds the `columns`, and gives the `_rows`."""

    #: Whether the file has no header, and whether it also seems to have more than a path and a label on each line.
    is_list = has_extra_columns = False
    decimal_comma = False
    #: The columns whose lists and dicts are read as text, in the form that pandas gives them in a CSV.
    nested: Collection[str] = ()

    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        self.path, self._encoding = path, encoding
        self._codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        self.columns: list[str] = []
        #: The rows that seem to be no samples, as far as the file has been read.
        self.findings: dict[Check, str] = {}

    def version(self) -> object:
        """A value that changes with the table's content."""
        return file_version(self.path)

    def position(self, name: str, where: str = "data.source") -> int:
        """The position of the column with this name, or else with one that differs only in case and spaces."""
        found = [at for at, column in enumerate(self.columns) if column == name]
        found = found or [at for at, column in enumerate(self.columns) if folded(column) == folded(name)]
        if len(found) > 1:
            raise SourceError(f"{where}: {self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        if not found:
            hint = suggest(name, self.columns)
            raise SourceError(
                f"{where}: {self.path} has no column {name!r}. Its columns are: {some(self.columns, 50) or 'none'}. "
                f"{hint if hint.endswith('?') else 'Name one, or if it has no header, set data.source.columns.'}"
            )
        return found[0]

    def own_name(self, name: str) -> str:
        """A column's name as the file spells it."""
        return self.columns[self.position(name)]

    def has_column(self, name: str) -> bool:
        return folded(name) in map(folded, self.columns)

    def short_text_columns(self) -> list[str]:
        """The columns that may hold short texts, less any whose name is there twice."""
        return [name for name in self.columns if self.columns.count(name) == 1]

    def chunks(self, names: Iterable[str]) -> Iterator[TableChunk]:
        """Reads these columns, a chunk at a time. Blank rows are left out."""
        positions = {name: self.position(name) for name in names}
        with self._as_source_errors():
            for rows, *columns in self._chunks(list(positions.values())):
                yield TableChunk(rows, dict(zip(positions, columns, strict=True)), self)

    def column(self, name: str, cells: Sequence[TextCell], rows: Sequence[int]) -> TextColumn:
        """These cells as a column whose errors name this file and their `rows` in it."""
        column = TextColumn(name, lambda at: f"{self.path}, row {rows[at]}", self.decimal_comma)
        column.extend(cells)
        return column

    def _chunks(self, positions: list[int]) -> Iterator[list[list[Any]]]:
        """For each chunk: its rows' numbers, and then the cells of each of these columns."""
        rows, width = self._rows(positions), len(positions) + 1
        count = min(CHUNK_ROWS, CHUNK_CELLS // width + 1)
        # In one flat list, since holding a tuple for each row would keep the garbage collector busy.
        while flat := list(itertools.chain.from_iterable(itertools.islice(rows, count))):
            yield [flat[at::width] for at in range(width)]

    def _rows(self, positions: list[int]) -> Iterator[tuple[Any, ...]]:
        """For each row: its number, and then its cells in these columns."""
        raise NotImplementedError

    def _lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, with their numbers."""
        lines = enumerate(text_lines(self.path, self._codec), 1)
        return ((number, line.rstrip("\n")) for number, line in lines if line.strip())

    def _cell(self, value: Any, name: str) -> TextCell:
        """A value of JSON or Parquet as a cell."""
        if name in self.nested and isinstance(value, list | dict):
            return str(value)
        if isinstance(value, list):
            return tuple([self._text(item, name) for item in value])
        return self._text(value, name)

    def _text(self, value: Any, name: str) -> str:
        if isinstance(value, dict | list | bytes):
            raise SourceError(f"{self.path}: the column {name!r} holds {type(value).__name__}. Give text or numbers.")
        # NaN is how pandas writes a missing value.
        if value is None or value != value:
            return ""
        return str(value).lower() if isinstance(value, bool) else str(value).strip()

    @contextlib.contextmanager
    def _as_source_errors(self, shard: str | None = None) -> Iterator[None]:
        try:
            with parsing(self.path):
                yield
        except SourceError:
            raise
        except UnicodeError as error:
            raise SourceError(
                f"{self.path} is not {self._encoding} text. Set data.source.encoding to its encoding, such as cp1252 "
                "for a CSV from Excel on Windows, or utf-16."
            ) from error
        except (ValueError, OSError, csv.Error) as error:
            place = self.path if shard in (None, self.path.name) else f"{self.path}: {shard}"
            raise SourceError(f"{place} cannot be read as a table ({error}). Mend it, or save it again.") from error

    def _empty(self) -> SourceError:
        return SourceError(f"{self.path} is empty. Give a table with a row for each sample.")


class JsonTable(TableFile):
    """JSONL, or a JSON array of objects. An object may omit keys, so it is read until each `wanted` one is seen."""

    def __init__(self, path: Path, wanted: Sequence[str], encoding: str) -> None:
        super().__init__(path, encoding)
        with self._as_source_errors():
            if not (first := next(self._lines(), None)):
                raise self._empty()
            # A .json file may be JSONL too.
            is_array = path.suffix.lower() == ".json" and first[1].lstrip().startswith("[")
            self._array: list[Any] | None = _decode_json(read_whole(path).decode(self._codec)) if is_array else None
            if self._array == []:
                raise self._empty()
            names, seen = set(map(folded, wanted)), set[str]()
            for _, record in self._records():
                self.columns += [key for key in record if folded(key) not in seen]
                seen.update(map(folded, record))
                if names <= seen:
                    break

    def short_text_columns(self) -> list[str]:
        _, first = next(self._records())
        return [name for name in self.columns if isinstance(first.get(name), str)]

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

    def _rows(self, positions: list[int]) -> Iterator[tuple[Any, ...]]:
        names = [self.columns[position] for position in positions]
        for number, record in self._records():
            yield number, *[self._cell(_value(record, name), name) for name in names]


def _value(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if folded(key) == folded(name)), None)


@functools.lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """A column's name as it is compared: without regard to case, underscores or runs of spaces."""
    return " ".join(name.replace("_", " ").split()).casefold()
