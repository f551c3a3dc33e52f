"""Turns a table into columns of an index a chunk at a time, so that memory does not follow its length."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_lazydata.derived import Append
from lightning_lazydata.errors import SourceError
from lightning_lazydata.index import ColumnWriter, Index, IndexMeta, Texts, hash_texts
from lightning_lazydata.sample import Array
from lightning_lazydata.sources.labels import Labeller
from lightning_lazydata.sources.table_features import FeatureOptions, FeatureReader
from lightning_lazydata.sources.table_file import Chunk, TableFile
from lightning_lazydata.sources.table_values import Cell, Values
from lightning_lazydata.splits.names import SPLIT_CELLS

_BLOCK = 1 << 16
_HASHES_AT_ONCE = 1 << 22


def split_names(column: Values) -> Array:
    for text in column.texts():
        if text.lower() not in SPLIT_CELLS:
            column.refuse(text, "Give train, val, test or predict.")
    return np.array([SPLIT_CELLS[text.lower()] for text in column.texts()])[column.codes]


def repeated_key(table: Path, lines: Sequence[int], key: str) -> SourceError:
    return SourceError(
        f"{table}, rows {lines[0]} and {lines[1]}: both are {key!r}. Keep one row for each sample, or set "
        "data.source.key to a column that tells them apart."
    )


def no_rows(table: Path) -> SourceError:
    return SourceError(f"{table} has no rows below its header. Give a row for each sample.")


def _values(file: TableFile, name: str, cells: Sequence[Cell], lines: Sequence[int]) -> Values:
    values = Values(name, lambda row: f"{file.path}, row {lines[row]}", file.decimal_comma)
    values.extend(cells)
    return values


def _write_blanks(write: ColumnWriter, name: str, like: Array | Texts, count: int) -> None:
    for first in range(0, count, _BLOCK):
        zeros = np.zeros(min(_BLOCK, count - first), np.int64)
        write(
            name,
            Texts.of_lengths(np.zeros(0, np.uint8), zeros) if isinstance(like, Texts) else zeros.astype(like.dtype),
        )


class _Labels:
    """Classes are known only at the end. Until then each row has a code, on disk, for its label cells and its split."""

    def __init__(self, file: TableFile, rows: "Rows", write: ColumnWriter, codes: IO[bytes]) -> None:
        self._file, self._rows, self._write, self._codes = file, rows, write, codes
        self._labeller, self._most = rows.labeller, _BLOCK
        self._distinct: dict[tuple[Cell, ...], int] = {}
        self._lines: list[int] = []
        self._shape: tuple[int, ...] | None = None

    def add(self, chunk: Chunk, splits: list[str]) -> None:
        codes = []
        for line, cells in zip(
            chunk.rows, zip(splits, *(chunk.cells[n] for n in self._rows.label), strict=True), strict=True
        ):
            codes.append(self._distinct.setdefault(cells, len(self._lines)))
            if codes[-1] == len(self._lines):
                self._lines.append(line)
        self._codes.write(np.array(codes, np.int64).data)
        if len(self._lines) > self._most:
            self._let_go()

    def _let_go(self) -> None:
        """Quantities are nearly all distinct, and need no look at the other rows."""
        try:
            labels, classes = self._settled()
        except SourceError:
            # Later rows may mend it, as train's do for a class that only test has had. If not, the end raises it.
            classes = ["unknown"]
        if classes:
            self._most *= 4
        else:
            self._labeller = dataclasses.replace(self._labeller, kind="regression")
            self._flush(labels)

    def _settled(self) -> tuple[Array, list[str]]:
        splits, *cells = zip(*self._distinct, strict=True)
        columns = [_values(self._file, *own, self._lines) for own in zip(self._rows.label, cells, strict=True)]
        return self._labeller(columns, self._rows.several_labels, np.array(splits))

    def _flush(self, labels: Array) -> None:
        self._shape = labels.shape[1:] if self._shape is None else self._shape
        if labels.shape[1:] != self._shape:
            if not np.isnan(labels).all():
                raise SourceError(f"{self._file.path}: the labels differ in length. Give each row as many numbers.")
            labels = np.full((len(labels), *self._shape), np.nan, np.float32)
        self._codes.seek(0)
        while block := self._codes.read(8 * max(1, _BLOCK // labels[0].size)):
            self._write("label", labels[np.frombuffer(block, np.int64)])
        self._codes.seek(0)
        self._codes.truncate()
        self._distinct, self._lines = {}, []

    def finish(self) -> list[str]:
        cells = (cell for own in self._distinct for cell in own[1:])
        if not self._lines or (self._shape is None and not self._labeller.finds_any(cells)):
            return list(self._labeller.classes or ())
        labels, classes = self._settled()
        self._flush(labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64))
        return classes


@dataclasses.dataclass(frozen=True)
class Rows:
    """The columns to convert. Unless `listed`, only features and text are: the table's images list the samples."""

    features: FeatureOptions
    text: str | None
    listed: bool
    key: str | None
    group: str | None
    split: str | None
    label: list[str]
    several_labels: bool
    extra: list[str]
    labeller: Labeller

    def convert(self, file: TableFile, folder: Path, append: Append) -> Mapping[str, Any]:
        """Appends the index's arrays, and returns its `meta`."""
        write, reader = ColumnWriter(append), FeatureReader(self.features, file.path, file.decimal_comma)
        names = [*self.features.columns, self.text]
        names += [self.key, self.group, self.split, *self.label, *self.extra] if self.listed else []
        count, splits, lines = 0, dict[str, int](), list[int]()
        extras = {name: _values(file, name, [], lines) for name in self.extra if self.listed}
        with tempfile.TemporaryFile(dir=folder) as codes:
            labels = _Labels(file, self, write, codes)
            for chunk in file.chunks(name for name in names if name):
                if not chunk.rows:
                    continue
                columns = self._contents(file, chunk, reader)
                if self.listed:
                    own = self._list(file, chunk, count, columns, splits)
                    if self.label:
                        labels.add(chunk, own)
                    lines += chunk.rows if extras else ()
                    for name, values in extras.items():
                        values.extend(chunk.cells[name])
                for name, block in columns.items():
                    # A column that first turns up after some rows has nothing in those.
                    _write_blanks(write, name, block, 0 if name in write.ends else count)
                    write(name, block)
                count += len(chunk.rows)
            if not count:
                raise no_rows(file.path)
            classes = labels.finish()
        for name, values in extras.items():
            column: Any = values.field()
            write(name, column)
        return IndexMeta(classes, list(splits), features=reader.meta() if self.features.columns else None).to_stored()

    def _contents(self, file: TableFile, chunk: Chunk, reader: FeatureReader) -> dict[str, Array | Texts]:
        columns = reader(chunk) if self.features.columns else {}
        columns["_stamp"] = np.ones(len(chunk.rows), np.uint64)
        if self.text:
            texts = _values(file, self.text, chunk.cells[self.text], chunk.rows).each_row(optional=True)
            packed = Texts.of(texts)
            columns |= {"_text": packed, "_length": np.diff(packed.offsets), "_stamp": hash_texts(texts) | np.uint64(1)}
        return columns

    def _list(
        self, file: TableFile, chunk: Chunk, before: int, columns: dict[str, Array | Texts], splits: dict[str, int]
    ) -> list[str]:
        """Adds the columns that name and place the chunk's samples, and returns each one's split."""

        def column(name: str) -> Values:
            return _values(file, name, chunk.cells[name], chunk.rows)

        keys = column(self.key).each_row() if self.key else list(map(str, range(before, before + len(chunk.rows))))
        columns |= {"key": Texts.of(keys), "_hash": hash_texts(keys), "_line": np.array(chunk.rows, np.int64)}
        if self.group:
            columns["_group"] = hash_texts(column(self.group).each_row())
        if not self.split:
            return [""] * len(keys)
        own: list[str] = split_names(column(self.split)).tolist()
        columns["_split"] = np.array([splits.setdefault(name, len(splits)) for name in own], np.int16)
        return own


def check_keys(index: Index, table: Path) -> None:
    """Sorts a part of the hashes at a time."""
    hashes, parts = index.hashes, -(-len(index) // _HASHES_AT_ONCE)
    blocks = [hashes[first : first + _BLOCK] for first in range(0, len(index), _BLOCK)]
    for part in range(parts):
        own = np.concatenate([block[block % np.uint64(parts) == part] for block in blocks])
        own.sort()
        if len(twice := own[1:][own[1:] == own[:-1]]):
            rows = np.flatnonzero(hashes == twice[0])
            raise repeated_key(table, index.columns["_line"][rows], index.keys[rows[0]])
