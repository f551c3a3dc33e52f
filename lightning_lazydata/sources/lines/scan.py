"""Finds the lines of a file and their labels, a block of bytes at a time."""

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_lazydata.errors import SourceError, byte_size
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import NO_LABEL
from lightning_lazydata.sources.labels.cells import is_missing
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.sources.lines.formats import LineFormat, unquoted

# A span is a uint64 that locates a line: its size in the low SIZE_BITS, and its offset in the rest. A malformed line
# has the size 0, and in place of an offset, its line number shifted by FAULT_BITS plus one of the fault codes below.
SIZE_BITS, FAULT_BITS = 24, 3
MOST_LINE_BYTES, MOST_FILE_BYTES = (1 << SIZE_BITS) - 1, 1 << (64 - SIZE_BITS)
MOST_LABELS, _MOST_LABEL_BYTES = 100_000, 255
_ENCODING, _NO_TAB, _LONG_LABEL, _JSON, _NO_NUMBER = range(5)
_NO_FAULT = -1
#: How much of a file is scanned at once.
BLOCK_BYTES = 1 << 20
_MOST_HEADER_LINES = 5
# Entry n is the bit mask that keeps the first n bytes of a little-endian uint64.
_LEADING = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_TAB, _LF, _CR, _SPACE = b"\t\n\r "


def fault_message(span: int, form: LineFormat) -> str:
    """The line's number and what is wrong with it, from the span of a malformed line."""
    number, fault = divmod(span >> SIZE_BITS, 1 << FAULT_BITS)
    return f"line {number:,} {form.faults()[fault]}"


class LabelCodes(dict[Any, int]):
    """Maps each label, as the file has it, to a code. Codes count up in the order in which labels are met."""

    def __init__(self, form: LineFormat) -> None:
        self._encoding = form.encoding
        self.names: dict[str, int] = {}
        self._hashes, self._codes = np.zeros(1, np.uint64), np.full(1, NO_LABEL, np.int32)

    def name(self, label: Any) -> str:
        if isinstance(label, bytes):
            return unquoted(label.decode(self._encoding, "replace").strip()).strip()
        return "" if label is None else str(label).strip()

    def __missing__(self, label: Any) -> int:
        name = normalize_class_name(self.name(label))
        code = self[label] = self.names.setdefault(name, len(self.names)) if name else NO_LABEL
        return code

    def of_cells(self, data: bytes, starts: Array, widths: Array) -> Array:
        """The codes of the labels at these byte ranges. They are looked up by hash, to make no object for each."""
        words = np.ndarray(len(data), "<u8", data + bytes(8), strides=1)
        hashes = words[starts] & _LEADING[np.minimum(widths, 8)]
        for at in range(8, int(widths.max()), 8):
            long = np.flatnonzero(widths > at)
            word = words[starts[long] + at] & _LEADING[np.minimum(widths[long] - at, 8)]
            hashes[long] = mix(hashes[long], at, word)
        places = np.searchsorted(self._hashes, hashes, "right") - 1
        if len(unknown := np.flatnonzero(self._hashes[places] != hashes)):
            new, firsts = np.unique(hashes[unknown], return_index=True)
            codes = [self[data[starts[at] : starts[at] + widths[at]]] for at in unknown[firsts].tolist()]
            gaps = np.searchsorted(self._hashes, new)
            self._hashes, self._codes = np.insert(self._hashes, gaps, new), np.insert(self._codes, gaps, codes)
            places = np.searchsorted(self._hashes, hashes)
        return np.asarray(self._codes[places])


@dataclass
class _LineBlock:
    """Some whole lines of a file. `starts` and `ends` are the offsets in `data` of those that are not blank."""

    data: bytes
    offset: int
    first_number: int

    def __post_init__(self) -> None:
        array = np.frombuffer(self.data, np.uint8)
        controls = np.flatnonzero(array <= _CR)
        kinds = array[controls]
        self.tabs = controls.compress(kinds == _TAB)
        self.breaks = ends = controls.compress((kinds == _LF) | (kinds == _CR))
        starts = np.append(0, ends[:-1] + 1)
        if _CR in kinds:
            # The LF of a CRLF closes an empty stretch, which is no line.
            self.breaks = ends.compress((array[ends] == _CR) | (ends == 0) | (array[ends - 1] != _CR))
        if not self.data.isascii():
            for at in np.flatnonzero(array[starts] == codecs.BOM_UTF8[0]).tolist():
                starts[at] += len(codecs.BOM_UTF8) * self.data.startswith(codecs.BOM_UTF8, starts[at])
        filled = starts < ends
        spaced = np.flatnonzero(filled & (array.take(starts) <= _SPACE))
        for at in spaced[array[ends[spaced] - 1] <= _SPACE].tolist():
            filled[at] = not self.data[starts[at] : ends[at]].isspace()
        self.starts, self.ends = starts.compress(filled), ends.compress(filled)

    def lines(self, most: int | None = None) -> list[bytes]:
        bounds = zip(self.starts[:most].tolist(), self.ends[:most].tolist(), strict=True)
        return [self.data[start:end] for start, end in bounds]

    def numbers(self, starts: Array) -> Array:
        return self.first_number + np.searchsorted(self.breaks, starts)


def _blocks(file: IO[bytes], path: Path) -> Iterator[_LineBlock]:
    offset, number, wanted = 0, 1, BLOCK_BYTES
    while True:
        file.seek(offset)
        data = file.read(wanted)
        if not offset and b"\0" in data[:1024]:
            raise SourceError(
                f"{path} is compressed, in UTF-16, or not text, so its lines cannot be read in place. "
                "Unpack it, or save it as UTF-8."
            )
        last = len(data) < wanted
        # A CR that closes the block may be the first half of a CRLF.
        end = len(data) if last else (data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1)
        if not (end or last) and wanted <= MOST_LINE_BYTES + 2:
            wanted *= 2
            continue
        block = _LineBlock(data[:end] if end and not last else data + b"\n", offset, number)
        if (long := block.ends - block.starts > MOST_LINE_BYTES).any():
            raise SourceError(
                f"{path}, line {block.numbers(block.starts[long])[0]:,} is longer than {byte_size(MOST_LINE_BYTES)}. "
                "Break it up, or remove it."
            )
        yield block
        if last:
            return
        offset, number, wanted = offset + end, number + len(block.breaks), BLOCK_BYTES


def scan(path: Path, form: LineFormat, labels: LabelCodes) -> Iterator[dict[str, Array]]:
    """Yields arrays for one block of lines after another.

    They are `spans`, and where the format has them, `labels` (codes, or numbers) and the `lengths` of the texts.
    """
    at_start = True
    with open(path, "rb") as file:
        for block in _blocks(file, path):
            if at_start and len(block.starts):
                at_start = False
                skipped = form.header_lines(block.lines(_MOST_HEADER_LINES), path)
                block.starts, block.ends = block.starts[skipped:], block.ends[skipped:]
            if len(block.starts):
                yield _scan_block(block, form, labels)
            if len(labels.names) > MOST_LABELS:
                raise SourceError(
                    f"{path} brings the different labels past {MOST_LABELS:,}. For numbers, set "
                    "data.source.label_type=regression; for none, data.source.label=null."
                )


def _scan_block(block: _LineBlock, form: LineFormat, labels: LabelCodes) -> dict[str, Array]:
    faults = np.full(len(block.starts), _NO_FAULT)
    found: dict[str, Array] = {}
    given: list[Any] = []
    if form.format == "jsonl":
        records = _records(block.lines(), form)
        if None in records:
            faults[[record is None for record in records]] = _JSON
        found["lengths"] = np.array([len(record.text) if record else 0 for record in records], np.uint32)
        # As keys of a dict, True, 1 and 1.0 would be one label.
        given = [None if not record or record.label is None else str(record.label) for record in records]
    elif form.format == "tsv":
        widths = _label_widths(block, faults)
    if not _decodes(block.data, form.encoding):
        faults[[not _decodes(line, form.encoding) for line in block.lines()]] = _ENCODING
    if form.labelled and form.regression:
        given = given or [line.partition(b"\t")[0] for line in block.lines()]
        found["labels"] = _numbers([labels.name(label) for label in given], faults)
    elif form.labelled and form.format == "tsv":
        found["labels"] = labels.of_cells(block.data, block.starts, widths * (faults == _NO_FAULT))
    elif form.labelled:
        for at in np.flatnonzero(faults != _NO_FAULT).tolist():
            given[at] = None
        found["labels"] = np.fromiter(map(labels.__getitem__, given), np.int32, len(given))
    starts, sizes = block.starts + block.offset, block.ends - block.starts
    if (bad := faults != _NO_FAULT).any():
        starts[bad], sizes[bad] = block.numbers(block.starts[bad]) << FAULT_BITS | faults[bad], 0
    return {**found, "spans": starts.astype(np.uint64) << np.uint64(SIZE_BITS) | sizes.astype(np.uint64)}


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        return data.isascii() or bool(data.decode(encoding))
    except UnicodeDecodeError:
        return False


def _records(lines: list[bytes], form: LineFormat) -> list[Any]:
    """Parses JSON lines, with None for each that is malformed. Those are found by bisection."""
    try:
        return form.records(lines)
    except (ValueError, RecursionError):
        half = len(lines) // 2
        return _records(lines[:half], form) + _records(lines[half:], form) if half else [None]


def _label_widths(block: _LineBlock, faults: Array) -> Array:
    """The number of bytes before each line's first tab. Lines with no tab, or too late a one, get a fault."""
    tabs = np.append(block.tabs, len(block.data))[np.searchsorted(block.tabs, block.starts)]
    widths = tabs - block.starts
    faults[widths > _MOST_LABEL_BYTES] = _LONG_LABEL
    faults[tabs > block.ends] = _NO_TAB
    return np.asarray(widths)


def _numbers(names: list[str], faults: Array) -> Array:
    numbers = []
    for at, name in enumerate(names):
        try:
            numbers.append(float(name) if name else math.nan)
        except ValueError:
            numbers.append(math.nan)
            if faults[at] == _NO_FAULT and not is_missing(name):
                faults[at] = _NO_NUMBER
    return np.array(numbers, np.float32)
