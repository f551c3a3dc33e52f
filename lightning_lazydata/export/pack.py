"""Writes the shards and the index of an export, in memory that does not grow with the data."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.fields.scene import scenes_of
from lightning_lazydata.files.derived import Append, DiskArrays
from lightning_lazydata.index.columns import Column, ColumnWriter, Ragged, Texts
from lightning_lazydata.index.index import CONTENT
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.samples.stored import Samples, ShardSamples
from lightning_lazydata.sampling.samplers import RUN
from lightning_lazydata.shards.format import TABLE
from lightning_lazydata.shards.manifest import COPY_ROWS, COPY_SHARDS, ROW, SHARD
from lightning_lazydata.shards.writer import Draft, ShardWriter
from lightning_lazydata.splits import Splits
from lightning_lazydata.splits.assign import groups_of
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.storage import HDF5, LMDB, Codec, Files, Memmap, Pt, Storage, WebDataset
from lightning_lazydata.storage.base import Record
from lightning_lazydata.storage.parse import CODECS, name_of

#: A shard ends after a run of shuffle="shards" once it has LEAST_BYTES, which is worth a request, and anywhere at
#: MOST_BYTES. Small is good, because a shard is fetched whole for any one of its runs.
LEAST_BYTES, MOST_BYTES = 1 << 20, 64 << 20
# An export is read by offsets alone, so an LMDB or a folder is written as a tar file with the same members.
_WRITTEN_AS: dict[type, Callable[[], Storage]] = {
    HDF5: HDF5,
    Pt: Pt,
    **dict.fromkeys((WebDataset, LMDB, Files), WebDataset),
}
_PLACES = (SHARD, ROW, COPY_SHARDS, COPY_ROWS)
# The other private columns lead to the original files or to the cache, or hold text that goes into the shards.
_EXPORTED_COLUMNS = re.compile(
    r"[^_]|_(hash|group|draw_group|annotated|length|mask_classes|box_labels|box_iscrowd|box_area|image_id)$|_category"
)


class ExportPacker:
    """Writes samples into shards, split by split. `upload` gets each file and its suffix, and returns its name."""

    def __init__(self, samples: Samples, cache: Cache, drafts: Path, upload: Callable[[Path, str], str]) -> None:
        self._samples, self._drafts, self._upload = samples, drafts, upload
        self._storage = _WRITTEN_AS.get(type(cache.storage), Memmap)()
        codec = samples.codec if isinstance(samples, ShardSamples) else cache.codec
        # Only its own class could decode what a user's codec made, so those images are exported decoded.
        self._is_builtin_codec = type(codec) in CODECS.values()
        self._codec = codec if self._is_builtin_codec else Codec()
        self.codec_name: Any = name_of(self._codec)
        #: The name of each shard's data file and of its table.
        self.names: list[tuple[str, str]] = []
        #: The index's columns of each sample's shard and row.
        self.columns: dict[str, Array] = {}

    def pack(self, splits: Splits) -> None:
        index = self._samples.index
        # A table of features needs no shards: all of its data is in the index.
        if self._samples.read_many(np.asarray(next(iter(splits.rows.values()))[:1])) == {}:
            return
        self.columns = {name: _column_on_disk(self._drafts, len(index), np.int32) for name in (SHARD, ROW)}
        self._pack(self._samples, list(splits.rows.values()), 0, self.columns[SHARD], self.columns[ROW])

    def pack_copies(self, copies: Samples, rows: Array) -> None:
        """Writes the offline copies of these rows. A shard has one copy of its samples, so an epoch needs only some."""
        shape = len(copies.index), copies.copies
        self.columns |= {name: _column_on_disk(self._drafts, shape, np.int32) for name in (COPY_SHARDS, COPY_ROWS)}
        for copy in range(copies.copies):
            self._pack(copies, [rows], copy, self.columns[COPY_SHARDS][:, copy], self.columns[COPY_ROWS][:, copy])

    def _pack(self, samples: Samples, parts: list[Array], copy: int, shards: Array, places: Array) -> None:
        """Writes each part's rows into shards of their own, and notes where they are in `shards` and `places`."""

        def written(draft: Draft, rows: list[int]) -> None:
            shards[rows], places[rows] = len(self.names), np.arange(len(rows))
            self.names.append((self._upload(draft.data, self._storage.suffix), self._upload(draft.table, TABLE)))

        writer = ShardWriter(self._drafts, self._storage, MOST_BYTES, written)
        with progress("exporting", sum(map(len, parts))) as advance:
            for rows in parts:
                for first in range(0, len(rows), RUN):
                    run = np.asarray(rows[first : first + RUN])
                    # Rows that have a shard are left out: a sample with no label is in predict and another split.
                    new = run[shards[run] < 0]
                    for row, record in zip(
                        new.tolist(), self._records(samples, samples.copy_rows(new, copy)), strict=True
                    ):
                        # Copied, since a view keeps all that it is a part of alive. A large one is written at once.
                        is_large = sum(array.nbytes for array in record.values()) >= MOST_BYTES
                        writer.add(row, record if is_large else {n: np.array(array) for n, array in record.items()})
                    writer.flush(LEAST_BYTES)
                    advance(len(run))
                writer.flush()

    def _records(self, samples: Samples, rows: Array) -> Iterator[Record]:
        fields = samples.read_many(rows) if len(rows) else None
        for at, row in enumerate(rows.tolist()):
            if fields:
                yield self._codec.to_record({name: values[at] for name, values in fields.items()})
            elif isinstance(samples, ShardSamples) and self._is_builtin_codec and samples.is_whole(row):
                # As it is stored, so that a lossy image is not encoded a second time.
                yield samples.record(row)
            else:
                sample = samples.read(row)
                spooled = {name: scene.on_disk(self._drafts) for name, scene in scenes_of(sample).items()}
                yield self._codec.to_record(sample | spooled)


def _column_on_disk(folder: Path, shape: int | tuple[int, int], dtype: Any) -> Array:
    """A column of -1, mapped from a temporary file."""
    # Beside the folder, since Windows removes none that holds a mapped file. The file goes with its last map.
    with tempfile.TemporaryFile(dir=folder.parent) as file:
        column = np.asarray(np.memmap(file, dtype, "w+", shape=shape))
    column[:] = -1
    return column


def write_index(
    listing: Listing, splits: Splits, places: Mapping[str, Array], group: re.Pattern[str] | None, folder: Path
) -> Path:
    """Writes the export's index, with the splits as the source's own, and `places` as extra columns.

    A row that is in no split stays, so that a batch's `index` keeps its meaning, but it is blank: no key, no values.
    """
    index, blank = listing.index, _column_on_disk(folder, len(listing.index), np.int8)
    for rows in listing.splits.rows.values():
        for block in blocks(len(rows)):
            blank[rows[block]] = 0
    # Samples with no label are found again for predict, and may be in another split too.
    names = [name for name in splits.rows if name != "predict" or name in splits.from_source]
    codes = _column_on_disk(folder, len(index), np.int16)
    for code, name in enumerate(names):
        for block in blocks(len(splits.rows[name])):
            codes[splits.rows[name][block]] = code
    columns = {name: column for name, column in index.columns.items() if _EXPORTED_COLUMNS.match(name)}
    columns[CONTENT] = listing.contents
    if group is not None:
        columns["_group"] = groups_of(index, group, splits.rows.get("predict"))
    meta = index.with_meta(splits=names, store=None, shards=[]).meta

    def fill(append: Append) -> dict[str, Any]:
        write = ColumnWriter(append)
        for name, column in {**columns, "_split": codes, **places}.items():
            # Without these, a blank row would be taken for a sample of train, or one to predict.
            _write_column(name, column, write, None if name in ("_split", "_annotated", *_PLACES) else blank)
        return meta.to_stored()

    return DiskArrays.of(folder, "export", 1, fill).path


def _write_column(name: str, column: Any, write: ColumnWriter, blank: Array | None) -> None:
    """Writes a column a block at a time, since it may be computed on demand and too large for memory."""
    for block in blocks(len(column)):
        part = column.take(np.arange(block.start, block.stop)) if isinstance(column, Ragged) else column[block]
        if not isinstance(part, Ragged) and part.dtype.hasobject:
            part = Texts.of(part)
        write(name, part if blank is None else _blanked(part, blank[block] != 0))


def _blanked(column: Column, blank: Array) -> Column:
    """The column with zeros, or for rows of varying length nothing, in the rows that `blank` marks."""
    if isinstance(column, Ragged):
        return column.of_lengths(column.take(np.flatnonzero(~blank)).values, np.diff(column.offsets) * ~blank)
    column = np.array(column)
    column[blank] = 0
    return column
