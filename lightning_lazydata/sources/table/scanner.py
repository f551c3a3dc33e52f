"""The table scanner: one pass over a table's file, a chunk of rows at a time, that makes the columns of an index."""

import array
import contextlib
import dataclasses
import io
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import Append
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.index.columns import Column, ColumnWriter, Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import LABEL_PREFIX, Index, IndexMeta
from lightning_lazydata.sources.labels.cells import TextCell, TextColumn
from lightning_lazydata.sources.labels.parse import Labeller
from lightning_lazydata.sources.table.checks import stray_text
from lightning_lazydata.sources.table.features import FeatureOptions, FeatureParser
from lightning_lazydata.sources.table.file import TableChunk, TableFile
from lightning_lazydata.sources.table.templates import PathResolver, Template
from lightning_lazydata.splits.names import SPLIT_CELLS

#: The most hashes that are sorted in memory at once, in the search for a repeated key.
MOST_HASHES_SORTED = 1 << 22

_LABEL_ARGUMENT = re.compile(r"data\.source\.(label_type|classes(, where [^.]*)?)")

#: Adds a block of rows to the index's column of this name.
_Write = Callable[[str, Column], None]


@dataclasses.dataclass(frozen=True)
class TableScanner:
    """Which columns of a table to read, and as what. The fields are `Table`'s arguments of the same names."""

    features: FeatureOptions
    text: str | None
    #: Whether to read what lists the samples: keys, groups, splits, labels and extras. If not, only features and text.
    listed: bool
    key: str | None
    group: str | None
    split: str | None
    label: list[str]
    several_labels: bool
    extra: list[str]
    labeller: Labeller
    #: For several named labels, each one's labeller. The one that `label` and `labeller` describe has None.
    labellers: Mapping[str, Labeller | None] = dataclasses.field(default_factory=dict)
    #: The templates of a row's files, by the index's columns for their paths.
    files: Mapping[str, Template] = dataclasses.field(default_factory=dict)
    resolve: PathResolver | None = None

    def signature(self) -> str:
        """The options as text. What `to_disk` wrote is filed under a hash of it, so its wording may never change."""
        features, labeller = self.features, self.labeller
        return (
            f"Rows(features=FeatureOptions(columns={features.columns!a}, categorical={features.categorical!a}, "
            f"standardize={features.standardize!a}, missing={features.missing!a}), text={self.text!a}, "
            f"listed={self.listed}, key={self.key!a}, group={self.group!a}, split={self.split!a}, "
            f"label={self.label!a}, several_labels={self.several_labels}, extra={self.extra!a}, "
            f"labeller=Labeller(kind={labeller.kind!a}, separator={labeller.separator!a}, "
            f"classes={labeller.classes!a}, place={labeller.place!a}, takes_tags=True, words={labeller.words!a}))"
        ) + "".join(f" {name!a} {own and (own.kind, own.classes)!a}" for name, own in self.labellers.items())

    def to_memory(self, file: TableFile) -> Index:
        """Scans the table into an index in memory."""
        blocks: dict[str, list[Any]] = defaultdict(list)
        meta = self._scan(file, lambda name, block: blocks[name].append(block), io.BytesIO)
        return Index.of_columns({name: _concatenated(blocks.pop(name)) for name in list(blocks)}, meta)

    def to_disk(self, file: TableFile, folder: Path, append: Append) -> Mapping[str, Any]:
        """Scans the table into `DiskArrays`, in memory that does not grow with its rows, unless it has extras."""
        with contextlib.ExitStack() as stack:

            def new_spool() -> IO[bytes]:
                return stack.enter_context(tempfile.TemporaryFile(dir=folder))

            return self._scan(file, ColumnWriter(append), new_spool).to_stored()

    def _scan(self, file: TableFile, write: _Write, new_spool: Callable[[], IO[bytes]]) -> IndexMeta:
        labels = _Labels(file, self, new_spool(), write)
        others = {
            name: _Labels(file, dataclasses.replace(self, label=[name], labeller=own), new_spool(), write, name)
            for name, own in self.labellers.items()
            if own and self.listed
        }
        parser = FeatureParser(self.features, file.decimal_comma)
        count, lines, split_codes, begun = 0, array.array("q"), dict[str, int](), set[str]()
        # An extra's dtype depends on all of its rows.
        extras = {name: file.column(name, [], lines) for name in self.extra if self.listed}
        for chunk in file.chunks(self._names()):
            columns = self._contents(chunk, parser)
            if self.listed:
                splits = _split_names(chunk.column(self.split)) if self.split else [""] * len(chunk.rows)
                columns |= self._listing(chunk, count)
                if self.split:
                    codes = [split_codes.setdefault(name, len(split_codes)) for name in splits]
                    columns["_split"] = np.array(codes, np.int16)
                for one in (labels, *others.values()) if self.label else ():
                    one.add(chunk, splits)
                lines.extend(chunk.rows if extras else ())
                for name, values in extras.items():
                    values.extend(chunk.cells[name])
            for name, block in columns.items():
                # A column that first turns up after some rows is blank in those.
                _write_blanks(write, name, block, 0 if name in begun else count)
                write(name, block)
            begun.update(columns)
            count += len(chunk.rows)
        if not count:
            raise SourceError(f"{file.path} has no rows below its header. Give a row for each sample.")
        classes = labels.finish()
        for name, values in extras.items():
            write(name, column := values.as_extra())
            if isinstance(column, Texts) and (stray := stray_text(values)):
                file.findings[Check.FORMATTED_NUMBERS] = (
                    f"{file.path}: {name} has {stray[:200]!r}, so its numbers would arrive as text. Write plain ones "
                    "such as 1234.5, or leave the cell empty."
                )
        named = {name: others[name].finish() if name in others else None for name in self.labellers if self.listed}
        features = parser.meta() if self.features.columns else None
        return IndexMeta(classes, list(split_codes), features=features, labels=named)

    def _names(self) -> list[str]:
        """The table's columns that are read."""
        names = [*self.features.columns, self.text]
        if self.listed:
            names += [name for template in self.files.values() for name in template.columns]
            names += [self.key, self.group, self.split, *self.label, *self.labellers, *self.extra]
        return [name for name in names if name]

    def _contents(self, chunk: TableChunk, parser: FeatureParser) -> dict[str, Column]:
        """The index's columns for a chunk's features and text."""
        columns: dict[str, Column] = {**parser(chunk)} if self.features.columns else {}
        columns["_stamp"] = np.ones(len(chunk.rows), np.uint64)
        if self.text:
            texts = chunk.column(self.text).each_row(optional=True)
            packed = Texts.of(texts)
            columns |= {"_text": packed, "_length": np.diff(packed.offsets), "_stamp": hash_texts(texts) | np.uint64(1)}
        return columns

    def _listing(self, chunk: TableChunk, first: int) -> dict[str, Column]:
        """The index's columns for a chunk's files, keys and groups. `first` is the number of samples before it."""
        columns: dict[str, Column] = {}
        keys = list(map(str, range(first, first + len(chunk.rows))))
        if self.resolve:
            found = {name: template.paths(chunk, self.resolve) for name, template in self.files.items()}
            keys, columns = found["_image"], {name: Texts.of(paths) for name, paths in found.items()}
        if self.key:
            keys = chunk.column(self.key).each_row()
        columns |= {"key": Texts.of(keys), "_hash": hash_texts(keys), "_line": np.array(chunk.rows, np.int64)}
        if self.group:
            columns["_group"] = hash_texts(chunk.column(self.group).each_row())
        return columns


class _Labels:
    """Collects the label cells of all rows, and parses them at the end, when the classes can be known.

    Memory holds only the distinct combinations of a split and label cells. Each row's code for its combination waits
    in the file `spool`. `name` is for one of several named labels, other than the main one.
    """

    def __init__(self, file: TableFile, scanner: TableScanner, spool: IO[bytes], write: _Write, name: str = "") -> None:
        self._file, self._scanner, self._spool, self._write, self._name = file, scanner, spool, write, name
        self._labeller, self._most = scanner.labeller, lazy_columns.BLOCK
        self._distinct: dict[tuple[TextCell, ...], int] = {}
        self._lines: list[int] = []
        self._shape: tuple[int, ...] | None = None

    def add(self, chunk: TableChunk, splits: list[str]) -> None:
        codes = []
        combinations = zip(splits, *(chunk.cells[name] for name in self._scanner.label), strict=True)
        for line, cells in zip(chunk.rows, combinations, strict=True):
            codes.append(self._distinct.setdefault(cells, len(self._lines)))
            if codes[-1] == len(self._lines):
                self._lines.append(line)
        self._spool.write(np.array(codes, np.int64).data)
        if len(self._lines) > self._most:
            self._flush_if_regression()

    def finish(self) -> list[str]:
        cells = (cell for own in self._distinct for cell in own[1:])
        if not self._lines or (self._shape is None and not self._labeller.has_labels(cells)):
            return list(self._labeller.classes or ())
        labels, classes = self._parse()
        self._flush(labels)
        return classes

    def _flush_if_regression(self) -> None:
        """Writes regression targets early: they are nearly all distinct, and do not depend on the other rows."""
        try:
            labels, classes = self._parse()
        except SourceError:
            # Later rows may mend it, as train's do for a class that only test has had. If not, `finish` raises it.
            classes = ["unknown"]
        if classes:
            self._most *= 4
        else:
            self._labeller = dataclasses.replace(self._labeller, kind="regression")
            self._flush(labels)

    def _parse(self) -> tuple[Array, list[str]]:
        splits, *cells = zip(*self._distinct, strict=True)
        columns = [self._file.column(*own, self._lines) for own in zip(self._scanner.label, cells, strict=True)]
        try:
            return self._labeller(columns, self._scanner.several_labels, np.array(splits))
        except SourceError as error:
            if not self._name:
                raise
            # A named label has its type and its classes in an argument of its own.
            raise SourceError(_LABEL_ARGUMENT.sub(lambda _: f"data.source.label.{self._name}", str(error))) from error

    def _flush(self, labels: Array) -> None:
        """Writes the label of each row in the spool, given that of each combination, and empties both."""
        self._shape = labels.shape[1:] if self._shape is None else self._shape
        if labels.shape[1:] != self._shape:
            if not np.isnan(labels).all():
                raise SourceError(f"{self._file.path}: the labels differ in length. Give each row as many numbers.")
            labels = np.full((len(labels), *self._shape), np.nan, np.float32)
        self._spool.seek(0)
        while block := self._spool.read(8 * max(1, lazy_columns.BLOCK // labels[0].size)):
            self._write(LABEL_PREFIX + self._name if self._name else "label", labels[np.frombuffer(block, np.int64)])
        self._spool.seek(0)
        self._spool.truncate()
        self._distinct, self._lines = {}, []


def _split_names(column: TextColumn) -> list[str]:
    for text in column.texts():
        if text.lower() not in SPLIT_CELLS:
            column.refuse(text, "Give train, val, test or predict.")
    names = [SPLIT_CELLS[text.lower()] for text in column.texts()]
    return [names[code] for code in column.codes.tolist()]


def _write_blanks(write: _Write, name: str, like: Any, count: int) -> None:
    for rows in lazy_columns.blocks(count):
        zeros = np.zeros(rows.stop - rows.start, np.int64)
        blank = Texts.of_lengths(np.zeros(0, np.uint8), zeros) if isinstance(like, Texts) else zeros.astype(like.dtype)
        write(name, blank)


def _concatenated(blocks: list[Any]) -> Column:
    if not isinstance(blocks[0], Texts):
        return np.concatenate(blocks)
    lengths = np.concatenate([np.diff(block.offsets) for block in blocks])
    return Texts.of_lengths(np.concatenate([block.values for block in blocks]), lengths)


def check_keys(index: Index, table: Path) -> None:
    """Raises if two rows have the same key. To bound memory, it sorts a part of the hashes at a time."""
    hashes, parts = index.hashes, -(-len(index) // MOST_HASHES_SORTED)
    blocks = [hashes[rows] for rows in lazy_columns.blocks(len(index))]
    for part in range(parts):
        own = np.concatenate([block[block % np.uint64(parts) == part] for block in blocks])
        own.sort()
        if len(twice := own[1:][own[1:] == own[:-1]]):
            rows = np.flatnonzero(hashes == twice[0])
            first, second = index.columns["_line"][rows[:2]]
            raise SourceError(
                f"{table}, rows {first} and {second}: both are {index.keys[rows[0]]!r}. Keep one row for each sample, "
                "or set data.source.key to a column that tells them apart. For a row for each object, set data.source."
                "boxes or rle."
            )
