"""The formats of a line (plain, tsv and jsonl), and how its text and label are taken from it."""

import codecs
import functools
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from lightning_lazydata.errors import SourceError
from lightning_lazydata.sources.json_text import decode_json

FORMATS = ("plain", "tsv", "jsonl")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def unquoted(cell: str) -> str:
    """A cell as it was before a spreadsheet or a CSV writer put it in quotes."""
    return cell[1:-1].replace('""', '"') if cell[:1] == '"' and _QUOTED.fullmatch(cell) else cell


@functools.cache
def _json_decoder(text: str, label: str | None) -> Any:
    fields: list[Any] = [("text", str), ("label", str | int | float | bool | None, None)]
    names = {"text": text, "label": label or f"no {text}"}
    return msgspec.json.Decoder(msgspec.defstruct("Line", fields, rename=names, gc=False)).decode


@dataclass(frozen=True)
class LineFormat:
    """The options of `Lines` that decide how a line is parsed.

    Their values, in this order, are part of the name of the cached `LineIndex`.
    """

    format: str
    encoding: str
    text: str
    label: str | None
    header: bool | None
    regression: bool

    @property
    def labelled(self) -> bool:
        return self.format != "plain" and self.label is not None

    def texts(self, lines: list[bytes]) -> list[str]:
        if self.format == "jsonl":
            return [record.text for record in self.records(lines)]
        texts = [line.decode(self.encoding) for line in lines]
        if self.format == "tsv":
            texts = [text.partition("\t")[2].rstrip("\t") for text in texts]
            return [unquoted(text) if text[:1] == '"' else text for text in texts]
        return texts

    def records(self, lines: list[bytes]) -> list[Any]:
        given = lines if self.encoding == "utf-8" else [line.decode(self.encoding) for line in lines]
        decode = _json_decoder(self.text, self.label)
        try:
            return list(map(decode, given))
        except msgspec.DecodeError:
            return [decode_json(decode, line.decode(self.encoding).encode()) for line in lines]

    def header_lines(self, first: list[bytes], place: object) -> int:
        """How many of a file's first lines are not data: a tsv's line that names `label`, and any titles above it."""
        if self.header is not None or self.format != "tsv":
            return int(bool(self.header))
        for count, line in enumerate(first, 1):
            cells = [unquoted(cell.strip()).lower() for cell in line.decode(self.encoding, "replace").split("\t")]
            if "label" not in cells or (count > 1 and "text" not in cells):
                continue
            if cells[0] != "label" or any(cells[2:]):
                raise SourceError(
                    f"{place} has the columns {cells}, but a tsv of lines is label<TAB>text. Read it with "
                    "data/source=table, or if that line is data, set data.source.header=false."
                )
            return count
        return 0

    def faults(self) -> tuple[str, ...]:
        """The message for each fault code of `scan.py`."""
        labelled = f", and a name or a number under {self.label!r}" if self.label else ""
        return (
            f"is not {self.encoding} text (data.source.encoding)",
            "has no tab between a label and a text (data.source.format=tsv)",
            "has too long a label before its first tab (data.source.format=tsv)",
            f"is not a JSON object with a string under {self.text!r} (data.source.text){labelled}",
            "has a label that is not a number (data.source.label_type=regression)",
        )


def line_encoding(name: str) -> str | None:
    """The encoding's usual name, or None if lines in it cannot be told apart by their bytes."""
    try:
        name = codecs.lookup(name).name.removesuffix("-sig")
        return name if "\t\r\n".encode(name) == b"\t\r\n" else None
    except (LookupError, TypeError):
        return None
