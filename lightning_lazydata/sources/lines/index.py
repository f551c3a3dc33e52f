"""The cached offsets and labels of every line of some files, and the lazy columns of an index made from them."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.errors import SourceError, byte_size, counted, log
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import Append, DiskArrays
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import NO_LABEL
from lightning_lazydata.index.lazy_columns import LazyColumn, blocks, by_part, part_of
from lightning_lazydata.sources.derived_files import file_version
from lightning_lazydata.sources.lines.formats import LineFormat
from lightning_lazydata.sources.lines.scan import MOST_FILE_BYTES, MOST_LINE_BYTES, LabelCodes, fault_message, scan

MOST_MALFORMED = 10_000


def file_state(status: os.stat_result) -> int:
    """A hash of a file's size and mtime, by which a reader checks that the indexed offsets still hold."""
    return hash((status.st_size, status.st_mtime_ns))


@dataclass(frozen=True)
class LineFile:
    """One file of lines, as it was when it was listed. `name` is its path from the source's folder."""

    name: str
    path: Path
    status: os.stat_result
    version: int

    @classmethod
    def at(cls, name: str, path: Path) -> "LineFile":
        try:
            status = path.stat()
            if status.st_size >= MOST_FILE_BYTES:
                raise SourceError(f"{path} is larger than {byte_size(MOST_FILE_BYTES)}. Split it into several files.")
            with open_file(path):
                return cls(name, path, status, file_version(path))
        except OSError as error:
            raise SourceError(f"{path} cannot be read ({error.strerror}). Mend it, or move it away.") from error


class LineIndex:
    """The offsets and labels of the files' lines, in one cached file. Only new or changed files are scanned."""

    def __init__(self, files: list[LineFile], form: LineFormat, folder: Path, place: str) -> None:
        subject = f"the lines of {place} ({', '.join(map(str, vars(form).values()))})"
        version = [[file.name, file.version] for file in files]
        self.kept = DiskArrays.of(
            folder, subject, version, lambda append: _fill(append, files, form, DiskArrays.latest(folder, subject))
        )
        counts = [count for _, _, count in self.kept.meta["files"]]
        self.count, self.firsts = sum(counts), np.cumsum(counts) - counts
        self.names: list[str] = self.kept.meta["labels"]
        self.malformed: Array = self.kept.arrays["malformed"]
        self._files, self._name_hashes = files, hash_texts(file.name for file in files)

    def per_file(self, values: list[Any], dtype: Any) -> LazyColumn:
        """A lazy column that has each file's value in all of its rows."""
        return by_part(self.count, self.firsts, np.array(values, dtype))

    def stored(self, name: str) -> LazyColumn:
        """A lazy column of one cached array."""
        return LazyColumn(self.count, functools.partial(self._stored, name))

    def columns(self) -> dict[str, Any]:
        files = self._files
        return {
            "key": LazyColumn(self.count, self._keys),
            "_hash": LazyColumn(self.count, self._hashes),
            "_file": self.per_file([file.name for file in files], object),
            "_state": self.per_file([file_state(file.status) for file in files], np.int64),
            "_stamp": self.per_file([file.version for file in files], np.uint64),
            "_span": self.stored("spans"),
            "_length": self.stored("lengths") if "lengths" in self.kept.arrays else LazyColumn(self.count, self._sizes),
        }

    def labels(self, values: Array | None) -> LazyColumn:
        """A lazy column of labels.

        `values` has the label for each code, and a last one for no label. It is None if the cache holds numbers.
        """
        return LazyColumn(self.count, functools.partial(self._labels, values))

    def _stored(self, name: str, rows: Array) -> Array:
        return np.asarray(self.kept.arrays[name][rows])

    def _sizes(self, rows: Array) -> Array:
        return (self._stored("spans", rows) & np.uint64(MOST_LINE_BYTES)).astype(np.uint32)

    def _labels(self, values: Array | None, rows: Array) -> Array:
        labels = self._stored("labels", rows)
        labels = labels if values is None else values[labels]
        # A malformed line is left out after splitting. With no label, it would make a predict split of its own.
        if len(self.malformed):
            labels[self._sizes(rows) == 0] = 0
        return labels

    def _keys(self, rows: Array) -> Array:
        parts = part_of(self.firsts, rows)
        numbered = zip(parts.tolist(), (rows - self.firsts[parts] + 1).tolist(), strict=True)
        return np.array([f"{self._files[part].name}:{number}" for part, number in numbered], object)

    def _hashes(self, rows: Array) -> Array:
        parts = part_of(self.firsts, rows)
        return mix(rows - self.firsts[parts], self._name_hashes[parts])


def _fill(append: Append, files: list[LineFile], form: LineFormat, old: DiskArrays | None) -> Mapping[str, Any]:
    """Writes the arrays of a `LineIndex`. Those of unchanged files are copied from the `old` version."""
    known, first = {}, 0
    for name, version, count in old.meta["files"] if old else ():
        known[name, version], first = (first, count), first + count
    unread = [file for file in files if (file.name, file.version) not in known]
    if unread:
        size = byte_size(sum(file.status.st_size for file in unread))
        which = unread[0].path if len(unread) == 1 else counted(len(unread), "file")
        log.info("indexing the lines of %s (%s)%s", which, size, ", new or changed" if old else "")
    labels, listed, total, malformed = LabelCodes(form), [], 0, 0
    append("spans", np.zeros(0, np.uint64))
    append("malformed", np.zeros(0, np.int64))
    for file in files:
        first, place, example = total, known.get((file.name, file.version)), ""
        for block in _copied(old, *place, labels, form) if old and place else scan(file.path, form, labels):
            for name, array in block.items():
                append(name, array)
            if len(bad := np.flatnonzero(block["spans"] & np.uint64(MOST_LINE_BYTES) == 0)):
                append("malformed", total + bad)
                malformed, example = malformed + len(bad), example or fault_message(int(block["spans"][bad[0]]), form)
            if malformed > MOST_MALFORMED:
                raise SourceError(f"{file.path}, {example}; over {MOST_MALFORMED:,} lines are malformed. Mend them.")
            total += len(block["spans"])
        listed.append([file.name, file.version, total - first])
    return {"files": listed, "labels": list(labels.names)}


def _copied(
    old: DiskArrays, first: int, count: int, labels: LabelCodes, form: LineFormat
) -> Iterator[dict[str, Array]]:
    """Blocks of one file's rows in an old version, with their label codes changed to those of `labels`."""
    names = old.meta["labels"]
    for rows in blocks(count):
        block = {name: array[first:][rows] for name, array in old.arrays.items() if name != "malformed"}
        if "labels" in block and not form.regression:
            codes, places = np.unique(block["labels"], return_inverse=True)
            new = [NO_LABEL if code == NO_LABEL else labels[names[code]] for code in codes.tolist()]
            block["labels"] = np.array(new, np.int32)[places]
        yield block
