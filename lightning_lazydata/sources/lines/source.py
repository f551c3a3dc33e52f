"""The `lines` source: text files with one sample on each line. They are read in place, however large they are."""

import contextlib
import itertools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, UnreadableError
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import NO_LABEL, Index, IndexMeta
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.sources.folders.own_splits import file_splits, names_several_splits
from lightning_lazydata.sources.folders.walk import files_at, nearest_folder
from lightning_lazydata.sources.labels.cells import ANY_NUMBER, TOTAL, TextColumn, is_missing
from lightning_lazydata.sources.labels.classes import Classes, TextLabelSource
from lightning_lazydata.sources.labels.parse import LABEL_TYPES, normalized_classes
from lightning_lazydata.sources.lines.formats import FORMATS, LineFormat, line_encoding
from lightning_lazydata.sources.lines.index import LineFile, LineIndex, file_state
from lightning_lazydata.sources.lines.scan import MOST_LINE_BYTES, SIZE_BITS, fault_message

AUTO = "auto"
_EXTENSIONS = {".txt": "plain", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_NOT_DATA = ("readme", "license", "licence")
# By format, the rest of the error for texts that all have a tab.
_TABS = {
    "plain": "would be plain text with no labels, but its lines have tabs. For label<TAB>text, set "
    "data.source.format=tsv; if the tabs are part of the text, plain.",
    "tsv": "has over two columns, but a tsv of lines is label<TAB>text. Read it with data/source=table; if the tabs "
    "are part of the text, set data.source.format=tsv.",
}
#: How many of the first lines tell a file's format.
_LOOKED_AT = 20
_MANY_LINES = 100
#: A class with so many lines is not a rare one.
_COMMON = 3


class Lines(TextLabelSource):
    """Samples that are the lines of text files.

    `root` is a file, a folder of them, or a pattern such as `part-*.jsonl`. A key is `file:number`.

    Args:
        format: plain, tsv (`label<TAB>text`) or jsonl. By default it follows the extension, or else the first
            lines.
        text: the JSON key of the text.
        label: the JSON key of the label. None, in any format, for no labels.
        label_type: class or regression. By default it is told from the labels, as in a table.
        header: whether each file's first line is skipped. By default, if it is a tsv's and names `label`.
    """

    in_place = thread_safe = positional_keys = True

    def __init__(
        self,
        root: str | Path,
        *,
        format: str = AUTO,
        text: str = "text",
        label: str | None = "label",
        label_type: str = AUTO,
        header: bool | None = None,
        classes: Classes = None,
        encoding: str = "utf-8",
    ) -> None:
        self.root: Path = config.absolute(root, "data.source.root")
        if not isinstance(text, str) or not isinstance(label, str | None) or text == label:
            raise ConfigError(f"data.source.text and label cannot be {text!r} and {label!r}. Give two JSON keys.")
        if (usual := line_encoding(encoding)) is None:
            raise ConfigError(
                f"data.source.encoding cannot be {encoding!r}. Give one that extends ASCII, such as utf-8 or cp1252, "
                "or save the file as UTF-8."
            )
        self._guesses_format = format == AUTO
        if format == AUTO and self.root.suffix.lower() in _EXTENSIONS and not self.root.is_dir():
            format = _EXTENSIONS[self.root.suffix.lower()]
        elif format == AUTO and self.root.is_file() and _starts_with_labels(self.root):
            format = "tsv"
        self.format = config.one_of(format, (AUTO, *FORMATS), "data.source.format")
        self.label_type = config.one_of(label_type, LABEL_TYPES, "data.source.label_type")
        self.header = config.one_of(header, (None, True, False), "data.source.header")
        self.text, self.label, self.encoding = text, label, usual
        self._set_classes(classes, normalized_classes)
        self.labeller = self._labeller(self.label_type, None, self.root, takes_tags=False)

    @property
    def anchor(self) -> Path:
        return nearest_folder(self.root)

    def _format_of(self, name: str) -> str:
        return _EXTENSIONS.get(os.path.splitext(name)[1].lower(), "plain") if self.format == AUTO else self.format

    def _line_format(self, name: str) -> LineFormat:
        regression = self.label_type == "regression"
        return LineFormat(self._format_of(name), self.encoding, self.text, self.label, self.header, regression)

    def _names(self) -> list[str]:
        """The files' paths, relative to `anchor`."""
        found = files_at(self.root, tuple(_EXTENSIONS))
        if self.root.is_dir() and not (found := [name for name in found if Path(name).stem.lower() not in _NOT_DATA]):
            raise MissingFileError(f"data.source.root: {self.root} has only a README or a licence. Correct it.")
        if other := [name for name in found if self._format_of(name) != self._format_of(found[0])]:
            raise SourceError(
                f"{self.root} has files of two formats, {found[0]} and {other[0]}. Give a pattern that matches one "
                "kind, or set data.source.format."
            )
        return found

    def scan(self) -> Index:
        names, folder = self._names(), self.anchor
        form = self._line_format(names[0])
        files = [LineFile.at(name, folder / name) for name in names]
        listing = LineIndex(files, form, self.derived.folder, self.place())
        if not listing.count:
            raise SourceError(f"{self.root} has no lines with text. Check data.source.root.")
        columns, classes = listing.columns(), list(self.classes or ())
        if form.labelled and form.regression:
            numbers = listing.stored("labels")
            if not all(np.isnan(numbers[block]).all() for block in blocks(listing.count)):
                columns["label"], classes = listing.labels(None), []
        elif self.labeller.has_labels(listing.names):
            values, classes = self._label_values(listing.names)
            columns["label"] = listing.labels(values)
        lacks_key = "label" not in columns and not (listing.names or len(listing.malformed))
        if lacks_key and self.label not in (None, "label"):
            raise SourceError(f"No line of {self.root} has a label under {self.label!r}. Correct data.source.label.")
        splits = file_splits(names, self.root) if self.root.is_dir() or names_several_splits(names) else []
        if distinct := list(dict.fromkeys(splits)):
            sizes = np.diff(listing.firsts, append=listing.count)
            if empty := set(splits) - set(itertools.compress(splits, sizes)):
                raise SourceError(f"{folder / names[splits.index(min(empty))]} has no lines. Fill it, or move it away.")
            columns["_split"] = listing.per_file([distinct.index(split) for split in splits], np.int16)
        faults = {row: fault_message(int(columns["_span"][row]), form) for row in listing.malformed.tolist()}
        index = Index.of_columns(columns, IndexMeta(classes, distinct, faults, names))
        self._check_numbers(index, str(self.root))
        self._check_layout(index, listing, form.format)
        return self._finished(index)

    def _check_layout(self, index: Index, listing: LineIndex, format: str) -> None:
        """Refuses lines that seem to have other columns than their format, or to be no samples."""
        guessed = self.label_type == AUTO and self.classes is None
        # In a few lines, each may well have a class of its own, but hardly one of several words.
        are_phrases = listing.count > _COMMON and not self.held_out and any(" " in name for name in index.classes)
        if guessed and (are_phrases or listing.count >= _MANY_LINES) and len(index.classes) > 0.9 * listing.count:
            raise SourceError(
                f"{self.root}: nearly every line has a label of its own, such as {min(listing.names)!r}. For text "
                "before the label, use the table source; else set data.source.label_type to class or regression."
            )
        rows = np.setdiff1d(np.arange(min(len(index), _LOOKED_AT)), listing.malformed)
        texts = self.read_many(index, rows)["text"] if len(rows) and format != "jsonl" else []
        if self._guesses_format and len(texts) > 1 and all("\t" in text.strip() for text in texts):
            raise SourceError(f"{self.root} {_TABS[format]}")
        if format == "tsv" and index.class_ids is not None:
            self._check_ends(listing, starts_with_title=texts[:1] == [""])

    def _check_ends(self, listing: LineIndex, starts_with_title: bool) -> None:
        """Refuses a tsv's first line if it looks like a header, and its last if it looks like a total."""
        codes, names = listing.stored("labels"), listing.names
        first, last = codes[0], codes[-1]
        if last != NO_LABEL and re.fullmatch(TOTAL, names[last]) and _counts(listing)[last] == 1 < listing.count:
            Check.TOTAL_ROW.refuse(f"{self.root}: only its last line has the label {names[last]!r}. Remove that line.")
        is_named = first != NO_LABEL and not is_missing(names[first])
        # A file of one line has no header.
        if self.header is not None or not is_named or len(names) < 3 or 1 in listing.firsts:
            return
        for block in blocks(listing.count):
            if not np.isin(block.start + np.flatnonzero(codes[block] == first), listing.firsts).all():
                return
        # A class of one sample is no sign where others are as rare.
        others = np.delete(np.arange(len(names)), first)
        only_word = not ANY_NUMBER.fullmatch(names[first]) and all(ANY_NUMBER.fullmatch(names[n]) for n in others)
        if starts_with_title or only_word or _counts(listing)[others].min() >= _COMMON:
            raise SourceError(
                f"{self.root}: only a file's first line has the label {names[first]!r}. If that line is a header, set "
                "data.source.header=true; if it is data, false."
            )

    def _label_values(self, names: list[str]) -> tuple[Array, list[str]]:
        """The label for each code of `LabelCodes`, with a last one for no label, and the classes."""
        column = TextColumn("a label", lambda row: str(self.root), decimal_comma=False)
        column.extend([*names, ""])
        return self.labeller([column], False, np.full(len(names) + 1, "the data"))

    def read(self, row: Mapping[str, Any]) -> Sample:
        return {"text": self._texts(self.anchor, row["_file"], int(row["_state"]), [int(row["_span"])])[0]}

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        columns, folder = index.columns, self.anchor
        names = list(files.take(rows) if isinstance(files := columns["_file"], Texts) else files[rows])
        states, spans = (columns[name][rows].tolist() for name in ("_state", "_span"))
        if names.count(names[0]) == len(names):
            return {"text": self._texts(folder, names[0], states[0], spans)}
        places, texts = defaultdict(list), [""] * len(names)
        for place, name in enumerate(names):
            places[name].append(place)
        for name, own in places.items():
            for at, text in zip(own, self._texts(folder, name, states[own[0]], [spans[at] for at in own]), strict=True):
                texts[at] = text
        return {"text": texts}

    def _texts(self, folder: Path, name: str, state: int, spans: list[int]) -> list[str]:
        """Reads the texts at these spans of one file. Raises if the file has changed since it was indexed."""
        path, form = os.path.join(folder, name), self._line_format(name)
        sizes = [span & MOST_LINE_BYTES for span in spans]
        if 0 in sizes:
            raise UnreadableError(fault_message(spans[sizes.index(0)], form))
        try:
            # Not memory-mapped, which would kill the process if the file shrank.
            with open(path, "rb", buffering=0) as file:
                lines = _read(file.fileno(), sizes, [span >> SIZE_BITS for span in spans])
                if file_state(os.fstat(file.fileno())) == state:
                    return form.texts(lines)
        except FileNotFoundError:
            pass
        raise SourceError(f"{path} has changed since its lines were indexed. Run again, and it is indexed anew.")


def _counts(listing: LineIndex) -> Array:
    """How many lines have each of the listing's labels."""
    codes, count = listing.stored("labels"), len(listing.names) + 1
    return np.asarray(sum(np.bincount(codes[block] + 1, minlength=count) for block in blocks(listing.count)))[1:]


def _starts_with_labels(path: Path) -> bool:
    """Whether each of a file's first lines has a tab, and the texts before those repeat, as labels do."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        lines = [line.partition(b"\t") for line in file.read(1 << 16).splitlines()[:_LOOKED_AT] if line.strip()]
        return all(tab for _, tab, _ in lines) and 0 < 2 * len({label for label, _, _ in lines}) <= len(lines)
    return False


if sys.platform == "linux":
    import resource

    _last_disk_reads = [0]

    def _read(descriptor: int, sizes: list[int], starts: list[int]) -> list[bytes]:
        before, _last_disk_reads[0] = _last_disk_reads[0], resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        # If the last batch missed the page cache, ask the disk for all of these lines at once.
        if before != _last_disk_reads[0]:
            for start, size in zip(starts, sizes, strict=True):
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
        return list(map(os.pread, itertools.repeat(descriptor), sizes, starts))

else:

    def _read(descriptor: int, sizes: list[int], starts: list[int]) -> list[bytes]:
        lines = []
        for start, size in zip(starts, sizes, strict=True):
            os.lseek(descriptor, start, os.SEEK_SET)
            lines.append(os.read(descriptor, size))
        return lines
