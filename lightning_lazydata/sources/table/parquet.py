"""Reads Parquet as a table: one file, the shards of a Hugging Face data set, or a DataFrame."""

import functools
import io
import json
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata import config
from lightning_lazydata.errors import CacheError, ConfigError, MissingFileError, SourceError, UnreadableError, byte_size
from lightning_lazydata.files.derived import Append, DiskArrays
from lightning_lazydata.index.columns import ColumnWriter, Ragged
from lightning_lazydata.sources.derived_files import file_version
from lightning_lazydata.sources.folders.own_splits import file_splits
from lightning_lazydata.sources.folders.walk import files_at, nearest_folder
from lightning_lazydata.sources.table.file import CHUNK_ROWS, TableFile

SUFFIXES = (".parquet", ".pq")
#: The name of the column that gives each row the split that its shard is named for.
SHARD_SPLIT = "(split)"
# A row group is read whole for any one of its images. The images of a file with larger ones are unpacked instead.
_GROUP_BYTES, _GROUP_ROWS, _UNPACKED_AT_ONCE = 32 << 20, 1024, 16
# A cell is read whole, and only then is its size known. Before that, a giant one shows in how well it compressed.
_MOST_CELL_BYTES, _MOST_COMPRESSION = 256_000_000, 1000
_SHORT_BYTES = 32
_TEXT_TYPE = re.compile(r"(dictionary<values=)?(large_)?string")

#: A Parquet file, or its content.
Shard = Path | bytes


def _opened(shard: Shard) -> Any:
    file = io.BytesIO(shard) if isinstance(shard, bytes) else shard
    return config.extra("pyarrow.parquet", "table").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def find_shards(root: Path) -> dict[str, Shard]:
    """The Parquet files by their paths from the root's folder, or none if the table is in another format."""
    folder, names = nearest_folder(root), [name for name in files_at(root, SUFFIXES) if name.lower().endswith(SUFFIXES)]
    if not names and not root.is_file():
        raise MissingFileError(
            f"data.source.root: {root} matches no Parquet file. Correct it; for other formats, give a list of sources."
        )
    return {name: folder / name for name in names}


def is_frame(value: Any) -> bool:
    """Whether it is a DataFrame of pandas or Polars, or an Arrow table."""
    return hasattr(value, "__arrow_c_stream__")


def frame_as_parquet(frame: Any) -> bytes:
    arrow = config.extra("pyarrow", "table")
    if hasattr(frame, "reset_index"):
        frame = frame.reset_index() if any(frame.index.names) and not set(frame.index.names) & set(frame) else frame
        names = list(map(str, frame.columns))
        table = arrow.table([_pandas_column(frame.iloc[:, at]) for at in range(len(names))], names=names)
    else:
        table = arrow.table(frame)
    try:
        config.extra("pyarrow.parquet", "table").write_table(table, content := io.BytesIO())
    except arrow.ArrowException as error:
        raise ConfigError(f"data.source.root has a column that cannot be read ({error}). Drop it.") from error
    return content.getvalue()


def _pandas_column(column: Any) -> Any:
    arrow = config.extra("pyarrow", "table")
    try:
        return arrow.array(column, from_pandas=True)
    except (arrow.ArrowException, OverflowError):
        # Paths, or numbers among text: as they would be in a CSV.
        return arrow.array([None if gap else str(cell) for cell, gap in zip(column, column.isna(), strict=True)])


class ParquetTable(TableFile):
    """The rows of some Parquet files, one after another. `path` is their file, folder or pattern, for messages."""

    def __init__(self, path: Path, shards: Mapping[str, Shard]) -> None:
        super().__init__(path)
        self.shards = shards
        self._splits = dict(zip(shards, file_splits(list(shards), path, shards=True), strict=False))
        with self._as_source_errors(), _opened(next(iter(shards.values()))) as file:
            self._schema, self._metadata = file.schema_arrow, file.metadata
        self.columns = [*self._schema.names, SHARD_SPLIT] if self._splits else self._schema.names
        #: The columns to read as images. A cell is then `shard:row` if the image is embedded, and else its path.
        self.images: set[str] = set()
        #: The column whose class ids are read as their names.
        self.named: str | None = None

    def version(self) -> object:
        versions = [[name, shard_version(shard)] for name, shard in self.shards.items()]
        return versions[0][1] if self.path.is_file() else versions

    def image_columns(self) -> list[str]:
        """The columns of bytes, or of the `{bytes, path}` that Hugging Face keeps an image as."""
        binary = {field.name for field in self._schema if str(field.type).endswith(("binary", "binary_view"))}
        return [name for name in self._schema.names if name in binary or _has_bytes(self._schema, name)]

    def short_text_columns(self) -> list[str]:
        texts = [field.name for field in self._schema if _TEXT_TYPE.match(str(field.type))]
        chunks = {name: _column_chunks(self._metadata, name) for name in super().short_text_columns() if name in texts}
        return [name for name, own in chunks.items() if all(map(_has_short_cells, own))]

    def is_embedded(self, name: str) -> bool:
        """False for a column of `{bytes, path}` that has only paths."""
        chunks = _column_chunks(self._metadata, _bytes_of(self._schema, name))
        return not all(chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in chunks)

    def class_names(self, schema: Any = None) -> dict[str, list[str]]:
        """The names of each `ClassLabel` column's ids, from Hugging Face's metadata."""
        try:
            features = json.loads((schema or self._schema).metadata[b"huggingface"])["info"]["features"]
            items = {
                name: one[0] if isinstance(one, list) else one.get("feature", one) for name, one in features.items()
            }
            return {
                name: list(map(str, one["names"])) for name, one in items.items() if one.get("_type") == "ClassLabel"
            }
        except (TypeError, LookupError, ValueError, AttributeError):
            return {}

    def _chunks(self, positions: list[int]) -> Iterator[list[list[Any]]]:
        names, first = [self.columns[position] for position in positions], 1
        embedded = set(filter(self.is_embedded, self.images))
        stored = [f"{name}.path" if name in self.images else name for name in set(names) - {*embedded, SHARD_SPLIT}]
        for shard, content in self.shards.items():
            with self._as_source_errors(shard), _opened(content) as file:
                if lacking := set(names) - {*file.schema_arrow.names, SHARD_SPLIT}:
                    raise SourceError(f"{self.path}: {shard} has no column {min(lacking)!r}. Move that file away.")
                _check_cell_sizes(file.metadata, names, self.path, first)
                classes, start = self.class_names() | self.class_names(file.schema_arrow), 0
                for batch in file.iter_batches(CHUNK_ROWS, columns=stored, use_threads=False):
                    rows, cells = range(start, start := start + len(batch)), []
                    for name in names:
                        if name in embedded:
                            values: list[Any] = [f"{shard}:{row}" for row in rows]
                        elif name == SHARD_SPLIT:
                            values = [self._splits[shard]] * len(rows)
                        elif name in self.images:
                            values = _flat(batch.column(name)).to_pylist()
                        else:
                            values = batch.column(name).to_pylist()
                        if name == self.named:
                            values = [_name_of(value, classes[name]) for value in values]
                        cells.append([self._cell(value, name) for value in values])
                    yield [list(range(first, first := first + len(rows))), *cells]


def _check_cell_sizes(metadata: Any, names: Collection[str], table: Path, first: int) -> None:
    """Refuses a shard whose metadata shows a giant cell in these columns. `first` is the number of its first row."""
    paths = (metadata.schema.column(at).path for at in range(metadata.num_columns))
    wanted = [at for at, path in enumerate(paths) if path in names or path.partition(".")[0] in names]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, wanted):
            size, packed = chunk.total_uncompressed_size, chunk.total_compressed_size
            if size > _MOST_CELL_BYTES and size > min(_MOST_CELL_BYTES * group.num_rows, _MOST_COMPRESSION * packed):
                raise SourceError(
                    f"{table}, rows {first} to {first + group.num_rows - 1}: {chunk.path_in_schema} unpacks from "
                    f"{byte_size(packed)} to {byte_size(size)}, over the limit of {byte_size(_MOST_CELL_BYTES)} for a "
                    "cell. Remove the largest cell, or if none is that large, save the table in smaller row groups."
                )
        first += group.num_rows


def _name_of(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_name_of(item, names) for item in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    # Hugging Face marks a sample with no label by -1.
    return names[value] if value >= 0 else None


def _has_short_cells(chunk: Any) -> bool:
    return bool(chunk.total_uncompressed_size <= _SHORT_BYTES * (chunk.num_values + 64))


def _has_bytes(schema: Any, name: str) -> bool:
    kind = schema.field(schema.names.index(name)).type
    return str(kind).startswith("struct<") and {"bytes", "path"} <= {field.name for field in kind}


def _bytes_of(schema: Any, name: str) -> str:
    """Parquet's name for the bytes of an image column."""
    return f"{name}.bytes" if _has_bytes(schema, name) else name


def _column_chunks(metadata: Any, column: str) -> list[Any]:
    """The metadata of a column's part in each row group."""
    at = [metadata.schema.column(at).path for at in range(metadata.num_columns)].index(column)
    return [metadata.row_group(group).column(at) for group in range(metadata.num_row_groups)]


def shard_version(shard: Shard) -> int:
    """A number that changes with the shard."""
    return xxhash.xxh3_64_intdigest(shard) if isinstance(shard, bytes) else file_version(shard)


class _ImageColumn:
    """The embedded images of one column of one shard, read by row."""

    def __init__(self, shard: Shard, name: str, version: int, derived: Path) -> None:
        self._shard, self._name, self._unpacked = shard, name, None
        with _opened(shard) as file:
            self._column = _bytes_of(file.schema_arrow, name)
            chunks = _column_chunks(file.metadata, self._column)
        self._firsts = np.cumsum([0, *(chunk.num_values for chunk in chunks)])
        if any(chunk.total_uncompressed_size > _GROUP_BYTES or chunk.num_values > _GROUP_ROWS for chunk in chunks):
            subject = f"the images ({name}) of {shard if isinstance(shard, Path) else version}"
            self._unpacked = DiskArrays.of(derived, subject, version, self._unpack)

    def _unpack(self, append: Append) -> Mapping[str, Any]:
        write = ColumnWriter(append)
        with _opened(self._shard) as file:
            for batch in file.iter_batches(_UNPACKED_AT_ONCE, columns=[self._column], use_threads=False):
                cells = _flat(batch.column(0))
                # A giant cell is left out, so that it makes only its own row unreadable.
                images = [
                    cell.as_py() if cell.is_valid and len(cell.as_buffer()) <= _MOST_CELL_BYTES else b""
                    for cell in cells
                ]
                write("", Ragged.of_lengths(np.frombuffer(b"".join(images), np.uint8), list(map(len, images))))
        return {}

    def group(self, number: int) -> Any:
        with _opened(self._shard) as file:
            return _flat(file.read_row_group(number, [self._column], use_threads=False).column(0))

    def __getitem__(self, row: int) -> bytes:
        if self._unpacked:
            return bytes(Ragged(self._unpacked.arrays["ragged:"], self._unpacked.arrays["offsets:"])[row])
        number = int(np.searchsorted(self._firsts, row, "right")) - 1
        return _group(self, number)[row - int(self._firsts[number])].as_py() or b""


def _flat(column: Any) -> Any:
    """The one field that was read of a column of `{bytes, path}`. Any other column stays as it is."""
    return column.flatten()[0] if str(column.type).startswith("struct<") else column


_column = functools.lru_cache(maxsize=64)(_ImageColumn)
_group = functools.lru_cache(maxsize=4)(_ImageColumn.group)
# With it, threads that want neighbouring rows read their group once. A forked process takes its own.
_locks: dict[int, threading.Lock] = {}


def read_embedded(shard: Shard, version: int, column: str, row: int, derived: Path) -> bytes:
    """The bytes of an embedded image. `version` changes with the shard, and `derived` is for derived files."""
    with _locks.setdefault(os.getpid(), threading.Lock()):
        try:
            data = _column(shard, column, version, derived)[row]
        except CacheError as error:
            # An OSError would count as a fault of the sample.
            raise SourceError(str(error)) from error
        except (ValueError, LookupError) as error:
            raise UnreadableError(f"its {column} cannot be read ({error})") from error
    if not data:
        raise UnreadableError(f"its {column} has no bytes, or is over the limit of {byte_size(_MOST_CELL_BYTES)}")
    return data
