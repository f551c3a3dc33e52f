"""Finds the content of each sample of an index: the hash of its inputs that `sources/inputs.py` defines.

Each sample is read at most once, and its hash is then trusted while its stamp is unchanged. A cache hands over the
hashes of the samples that it reads anyway. Otherwise a file is read only as deep as it takes to tell it from others.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_lazydata.cache.build.crashes import Crash, run_surviving
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import CacheError, UnreadableError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.files.derived import DiskArrays
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.hashing import among, checksum, mix, nearest
from lightning_lazydata.index.index import CONTENT, Index
from lightning_lazydata.index.lazy_columns import BLOCK, LazyColumn, blocks
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.sources import inputs
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.inputs import DEPTHS, PIECES, SIZE, WHOLE
from lightning_lazydata.system import CloudPickleMixin

_FORMAT, _THREADS, _ROWS_A_TASK = 2, 4, 256
# A guess at the time and the memory that a user's `read` takes, by which to choose a number of processes.
_READ_SECONDS, _READ_BYTES = 1e-3, 64 << 20
_EVEN = ~np.uint64(1)


def contents_of(preprocessor: Preprocessor, index: Index, cache: Cache, saves: bool) -> Any:
    """A column with each sample's content. With `saves`, what is read of files is kept in the cache."""
    source = preprocessor.source
    if CONTENT in index.columns:
        return index.columns[CONTENT]
    if isinstance(source, Exported):
        # An earlier release's export, which may be far away. Its keys stand in.
        return mix(index.hashes, index.columns["_split"]) & _EVEN
    if source.in_place:
        return _of_data_in_place(source, index, cache)
    return ContentReader(preprocessor, index, cache, saves)


def with_contents(index: Index, contents: Any) -> Index:
    """The index with the column `CONTENT`, by which contents reach other ranks and later runs."""
    columns = {name: column for name, column in index.columns.items() if name != "_inputs"}
    return Index.of_columns(columns | {CONTENT: np.asarray(contents[:])}, index.meta)


def _indexed_inputs(index: Index, read: Collection[str]) -> dict[str, Any]:
    """The index's columns that hold inputs. `read` names the fields that the source reads."""
    columns = {"text" if name == "_text" else name: column for name, column in index.columns.items()}
    names = inputs.input_names([*columns, *read], ())
    names += [name for name in columns if name.startswith("_category_hash:")]
    return {name: columns[name] for name in names if name not in read}


def _of_indexed_inputs(index: Index, block: slice, read: Collection[str]) -> Array:
    """The hash of the inputs that the index itself holds."""
    total = np.zeros(block.stop - block.start, np.uint64)
    for name, column in _indexed_inputs(index, read).items():
        values = column.take(np.arange(block.start, block.stop)) if isinstance(column, Ragged) else column[block]
        total = inputs.joined(total, inputs.hash_column(name, values))
    return total


def _reading(source: Source) -> int:
    """A hash of the source's options and code, since other ones may read something else from the same file."""
    return int(hash_of(Fingerprinter()(source.identity())), 16)


# Data that is read in place, such as lines and features. It may be far larger than memory.


def _of_data_in_place(source: Source, index: Index, cache: Cache) -> Any:
    def each_block() -> Iterator[tuple[str, Array]]:
        with progress("hashing", len(index)) as advance:
            for block in blocks(len(index)):
                yield CONTENT, _of_block(source, index, block)
                advance(block.stop - block.start)

    if len(index) > BLOCK and (version := _version(source, index)):
        with contextlib.suppress(CacheError):
            subject = f"the contents of {source.place()}"
            kept = DiskArrays.of_blocks(cache.derived.folder, subject, [_FORMAT, version], each_block())
            return LazyColumn(len(index), functools.partial(_stored, kept))
    return np.concatenate([block for _, block in each_block()])


def _stored(kept: DiskArrays, rows: Array) -> Array:
    return np.asarray(kept.arrays[CONTENT][rows])


def _of_block(source: Source, index: Index, block: slice) -> Array:
    rows = np.arange(block.start, block.stop)
    readable = ~np.isin(rows, list(index.meta.unreadable))
    try:
        read = source.read_many(index, rows[readable]) if readable.any() else {}
    except (StopIteration, UnreadableError):
        # The loader names the sample.
        return np.asarray(index.hashes[block] & _EVEN)
    total = _of_indexed_inputs(index, block, read)
    for name in inputs.input_names(read, ()):
        total[readable] = inputs.joined(total[readable], inputs.hash_column(name, list(read[name])))
    return np.where(readable, total, index.hashes[block] & _EVEN)


def _version(source: Source, index: Index) -> Any:
    """A value that changes whenever a sample's inputs may have, or None if the index cannot tell."""
    if index.path:
        return index.path.name
    stamps = index.columns.get("_stamp")
    if stamps is None or not all(stamps[block].all() for block in blocks(len(index))):
        return None
    # A table's stamps are of its texts alone.
    return [_reading(source), *map(checksum, (stamps, *_indexed_inputs(index, ["text"]).values()))]


# Data that is read sample by sample.


class ContentReader:
    """The column of contents of samples that have to be read. They are read when it is first indexed.

    A file's content is its hash at the depth `PIECES`, unless a file that differs from it has the same pieces.
    """

    def __init__(self, preprocessor: Preprocessor, index: Index, cache: Cache, saves: bool) -> None:
        self._preprocessor, self._index, self._cache, self._saves = preprocessor, index, cache, saves
        source, zeros = preprocessor.source, np.zeros(len(index), np.uint64)
        self._subject, stamps = f"the contents of {source.place()}", index.columns.get("_stamp", zeros)
        #: A hash of each sample's key and stamp, under which its hashes are saved. 0 if they are not to be.
        self._states = mix(index.hashes ^ stamps, _reading(source)) * (stamps != 0) if stamps.any() else zeros
        #: A row for each of the `DEPTHS`, with 0 where it is not known. A Dataset hashes its items as it lists them.
        self._hashes = np.stack([index.columns.get("_inputs", zeros)] * len(DEPTHS))
        self._is_saved = True
        if not self.is_read and (saved := cache.derived.load_listing(self._subject, _FORMAT)):
            if not np.array_equal(saved["states"], self._states):
                order = np.argsort(saved["states"])
                at = order[nearest(saved["states"][order], self._states)]
                saved = {"states": saved["states"][at], "hashes": saved["hashes"][:, at]}
            np.copyto(self._hashes, saved["hashes"], where=(saved["states"] == self._states) & (self._states != 0))

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, rows: Any) -> Any:
        return self._column[rows]

    @property
    def is_read(self) -> bool:
        """Whether every sample's pieces have been hashed."""
        return bool(self._hashes[PIECES].all())

    @functools.cached_property
    def _column(self) -> Array:
        return self._contents(np.arange(len(self)))

    def to_compare(self, first: Array, second: Array) -> Array:
        """A column that tells the copies between two sets of rows. A file whose size only one set has is not read."""
        if self.is_read:
            return self._column
        self._deepen(SIZE, np.concatenate([first, second]))
        sizes = self._hashes[SIZE]
        return self._contents(np.flatnonzero(among(np.intersect1d(sizes[first], sizes[second]), sizes)))

    def add_to(self, index: Index, hashes: Array) -> Index:
        """`with_contents`, given what a cache has read: `inputs.hash_sample` in the rows of those samples, else 0."""
        rows = np.flatnonzero((hashes[:, SIZE] != 0) & (index.columns.get("_inputs", 0) == 0))
        self._take_in(rows, hashes[rows])
        return with_contents(index, self)

    def _contents(self, rows: Array) -> Array:
        """The column, in which all but these rows have only the hash of their size."""
        self._deepen(PIECES, rows)
        contents, (_, pieces, whole) = self._hashes[SIZE].copy(), self._hashes
        contents[rows] = pieces[rows]
        ordered = np.sort(pieces[rows := rows[pieces[rows] != whole[rows]]])
        alike = rows[np.isin(pieces[rows], ordered[1:][ordered[1:] == ordered[:-1]])]
        self._deepen(WHOLE, alike)
        # Copies keep the hash of their pieces, so that a file's content is the same with its copy there and without.
        shared, kinds = np.unique(np.unique(self._hashes[PIECES:, alike], axis=1)[0], return_counts=True)
        differing = alike[np.isin(pieces[alike], shared[kinds > 1])]
        contents[differing] = whole[differing]
        if self._saves and not self._is_saved:
            self._cache.derived.save_listing(self._subject, _FORMAT, {"states": self._states, "hashes": self._hashes})
            self._is_saved = True
        contents[contents == inputs.NO_INPUTS] = 0
        read = ["image"] * bool((contents & ~_EVEN).any())
        return inputs.joined(contents, _of_indexed_inputs(self._index, slice(0, len(self)), read))

    def _deepen(self, depth: int, rows: Array) -> None:
        """Hashes those of the rows that lack a hash at this depth. One that cannot be read gets that of its key."""
        rows = rows[self._hashes[depth][rows] == 0]
        for task, hashes in _read(_Hasher(self._preprocessor, depth), self._index, rows, self._cache.executor):
            failed = task if isinstance(hashes, Crash) else task[hashes[:, SIZE] == 0]
            if not isinstance(hashes, Crash):
                self._take_in(task, hashes)
            self._hashes[:, failed], self._states[failed] = self._index.hashes[failed] & _EVEN, 0

    def _take_in(self, rows: Array, hashes: Array) -> None:
        self._is_saved &= not self._states[rows][(self._hashes[:, rows] != hashes.T).any(axis=0)].any()
        self._hashes[:, rows] = hashes.T


@dataclass
class _Hasher(CloudPickleMixin):
    preprocessor: Preprocessor
    depth: int

    def calls_source(self, row: dict[str, Any]) -> bool:
        """Whether the source has to read the sample, since its image files, if it has any, do not tell enough."""
        source = self.preprocessor.source
        return not source.image_files(row) or (self.depth == WHOLE and "loader" in source.decoding())

    def run(self, index: Index) -> Array:
        """A row of `inputs.hash_sample` for each sample, or of zeros if it cannot be read."""
        hashes = np.zeros((len(index), len(DEPTHS)), np.uint64)
        for number, row in enumerate(map(index.row, range(len(index)))):
            # The build reports what cannot be read.
            with contextlib.suppress(UnreadableError, MemoryError):
                raw = self.preprocessor.read(row) if self.calls_source(row) else None
                hashes[number] = self.preprocessor.hash_inputs(row, raw, self.depth)
        return hashes


def _read(hasher: _Hasher, index: Index, rows: Array, executor: BuildExecutor) -> Iterator[tuple[Array, Array | Crash]]:
    """The rows, some at a time, with what `hasher.run` gives for them in one of several threads or processes."""
    if not len(rows):
        return
    source, tasks = hasher.preprocessor.source, np.array_split(rows, -(-len(rows) // _ROWS_A_TASK))
    with contextlib.ExitStack() as stack:
        done: Iterator[tuple[Array, Any]]
        if source.thread_safe or not hasher.calls_source(index.row(int(rows[0]))):
            threads = ThreadPoolExecutor(_THREADS if source.thread_safe else 1)
            stack.callback(threads.shutdown, cancel_futures=True)
            done = zip(tasks, threads.map(lambda task: hasher.run(index.take(task)), tasks), strict=True)
        else:
            # The user's own `read` may be slow, crash or start threads, so it runs where a build would run it.
            workers = max(executor.size(_READ_SECONDS * len(rows), _READ_BYTES), executor.may_fork)
            results = run_surviving(executor, hasher.run, hasher.preprocessor, index, tasks, workers)
            done = stack.enter_context(contextlib.closing(results))
        advance = stack.enter_context(progress("hashing", len(rows)))
        for task, result in done:
            yield task, result
            advance(len(task))
