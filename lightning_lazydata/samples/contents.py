"""Finds the content of each sample of an index: the hash of its inputs that `sources/inputs.py` defines.

Each sample is read once, and its hash is then trusted while its stamp is unchanged. Of an image file, only three small
pieces are read, unless another file has the same length and the same pieces.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.cache.build.crashes import Crash, run_surviving
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import CacheError, UnreadableError
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.files.derived import Append, DiskArrays
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.hashing import mix, nearest
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import BLOCK, LazyColumn, blocks
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.shards.reader import Prebuilt
from lightning_lazydata.sources import inputs
from lightning_lazydata.sources.base import Source
from lightning_lazydata.system import CloudPickleMixin

#: The index's column of contents, which an index in the cache or in an export has.
CONTENT = "_content"
_FORMAT, _THREADS, _ROWS_A_TASK = 1, 4, 256
# A guess at the time and the memory that a user's `read` takes, by which to choose a number of processes.
_READ_SECONDS, _READ_BYTES = 1e-3, 64 << 20
_EVEN = ~np.uint64(1)


def contents_of(preprocessor: Preprocessor, index: Index, cache: Cache, saves: bool) -> Any:
    """Each sample's content, as an array or a lazy column. With `saves`, what is read of files is kept in the cache."""
    source = preprocessor.source
    if CONTENT in index.columns:
        return index.columns[CONTENT]
    if isinstance(source, Prebuilt):
        # An earlier release's export, which may be far away. Its keys stand in.
        return mix(index.hashes, index.columns["_split"]) & _EVEN
    if source.in_place:
        return _of_data_in_place(source, index, cache)
    read = _of_read_inputs(preprocessor, index, cache, saves)
    return inputs.joined(read, _of_indexed_inputs(index, slice(0, len(index)), ["image"] * bool((read & ~_EVEN).any())))


def _of_indexed_inputs(index: Index, block: slice, read: Collection[str]) -> Array:
    """The hash of the inputs that the index itself holds. `read` names the fields that the source reads."""
    columns = {"text" if name == "_text" else name: column for name, column in index.columns.items()}
    names = [name for name in inputs.input_names([*columns, *read], ()) if name not in read]
    total, rows = np.zeros(block.stop - block.start, np.uint64), np.arange(block.start, block.stop)
    for name in names + [name for name in columns if name.startswith("_category_hash:")]:
        values = columns[name].take(rows) if isinstance(columns[name], Ragged) else columns[name][block]
        total = inputs.joined(total, inputs.hash_column(name, values))
    return total


def _reading(source: Source) -> int:
    """A hash of the source's options and code, since other ones may read something else from the same file."""
    return int(hash_of(Fingerprinter()(source.identity())), 16)


# Data that is read in place, such as lines and features. It may be far larger than memory.


def _of_data_in_place(source: Source, index: Index, cache: Cache) -> Any:
    def each_block() -> Iterator[Array]:
        with progress("hashing", len(index)) as advance:
            for block in blocks(len(index)):
                yield _of_block(source, index, block)
                advance(block.stop - block.start)

    def fill(append: Append) -> dict[str, Any]:
        for block in each_block():
            append(CONTENT, block)
        return {}

    if len(index) > BLOCK and (version := _version(source, index)):
        with contextlib.suppress(CacheError):
            kept = DiskArrays.of(cache.derived.folder, f"the contents of {source.place()}", [_FORMAT, version], fill)
            return LazyColumn(len(index), functools.partial(_stored, kept))
    return np.concatenate(list(each_block()))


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


def _version(source: Source, index: Index) -> str | None:
    """A text that changes whenever a sample's inputs may have, or None if the index cannot tell."""
    if index.path:
        return index.path.name
    hasher = xxhash.xxh3_64()
    for block in blocks(len(index)):
        if "_stamp" not in index.columns or not (stamps := index.columns["_stamp"][block]).all():
            return None
        hasher.update(as_bytes(stamps).data)
        # A table's stamps are of its texts alone.
        hasher.update(as_bytes(_of_indexed_inputs(index, block, ["text"])).data)
    return f"{hasher.hexdigest()} {_reading(source)}"


# Data that is read sample by sample.


def _of_read_inputs(preprocessor: Preprocessor, index: Index, cache: Cache, saves: bool) -> Array:
    """The hash of the inputs that the source reads. A sample that cannot be read gets one of its key."""
    source, count = preprocessor.source, len(index)
    subject, stamps = f"the contents of {source.place()}", index.columns.get("_stamp", np.zeros(count, np.uint64))
    states = mix(index.hashes ^ stamps, _reading(source)) * (stamps != 0) if stamps.any() else stamps
    # For each sample: its quick hash, and its whole one or 0. A Dataset has hashed its items as it listed them.
    hashes = np.stack([index.columns.get("_inputs", np.zeros(count, np.uint64))] * 2)
    known = hashes[0] != 0
    if not known.all() and (saved := cache.derived.load_listing(subject, _FORMAT)):
        at: Any = slice(None)
        if not np.array_equal(saved["states"], states):
            order = np.argsort(saved["states"])
            at = order[nearest(saved["states"][order], states)]
        unchanged = (saved["states"][at] == states) & (states != 0)
        hashes, known = np.where(unchanged, saved["hashes"][:, at], hashes), known | unchanged

    new = np.flatnonzero(~known)
    hashes[:, new], known[new] = _read(_Hasher(preprocessor, whole=False), index, new, cache.executor)
    # Files that were read in part, and look like another, are read whole.
    partial = np.flatnonzero(known & (hashes[0] != hashes[1]))
    ordered = np.sort(hashes[0][partial])
    alike = partial[np.isin(hashes[0][partial], ordered[1:][ordered[1:] == ordered[:-1]])]
    unsure = alike[hashes[1][alike] == 0]
    whole, known[unsure] = _read(_Hasher(preprocessor, whole=True), index, unsure, cache.executor)
    hashes[1][unsure] = whole[1]
    if saves and (states * known)[np.concatenate([new, unsure])].any():
        cache.derived.save_listing(subject, _FORMAT, {"states": states * known, "hashes": hashes})

    # Copies keep their quick hash, so that a file's content is the same with its copy there and without.
    quick, kinds = np.unique(np.unique(hashes[:, alike], axis=1)[0], return_counts=True)
    differing = alike[np.isin(hashes[0][alike], quick[kinds > 1])]
    hashes[0][differing] = hashes[1][differing]
    return np.where(known, hashes[0], index.hashes & _EVEN)


@dataclass
class _Hasher(CloudPickleMixin):
    preprocessor: Preprocessor
    whole: bool

    @functools.cached_property
    def _has_loader(self) -> bool:
        return "loader" in self.preprocessor.source.decoding()

    def files(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The sample's image files, if they can be hashed without calling the source's `read`."""
        # A loader may get the pixels from elsewhere, as for a header with the data beside it.
        return {} if self.whole and self._has_loader else self.preprocessor.source.image_files(row)

    def run(self, index: Index) -> tuple[Array, Array]:
        """For each sample: its hash, then that again if it is of all the bytes and else 0; and whether it was read."""
        hashes, read = np.zeros((2, len(index)), np.uint64), np.zeros(len(index), bool)
        images = self.preprocessor.stage.schema.images
        for number in range(len(index)):
            row = index.row(number)
            # The build reports what cannot be read.
            with contextlib.suppress(UnreadableError, OSError, MemoryError):
                fields = files = self.files(row)
                if not files:
                    raw = self.preprocessor.read(row)
                    fields = {name: raw[name] for name in inputs.input_names([*row, *raw], images) if name in raw}
                value, complete = inputs.hash_fields(fields, images, self.whole)
                complete &= not (files and self._has_loader)
                hashes[0, number], hashes[1, number], read[number] = value, value * complete, True
        return hashes, read


def _read(hasher: _Hasher, index: Index, rows: Array, executor: BuildExecutor) -> tuple[Array, Array]:
    """What `hasher.run` gives for these rows, from several threads or processes."""
    hashes, read = np.zeros((2, len(rows)), np.uint64), np.zeros(len(rows), bool)
    if not len(rows):
        return hashes, read
    source, tasks = hasher.preprocessor.source, np.array_split(rows, -(-len(rows) // _ROWS_A_TASK))
    with contextlib.ExitStack() as stack:
        done: Iterator[tuple[Array, Any]]
        if source.thread_safe or hasher.files(index.row(int(rows[0]))):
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
            if not isinstance(result, Crash):
                places = np.searchsorted(rows, task)
                hashes[:, places], read[places] = result
            advance(len(task))
    return hashes, read
