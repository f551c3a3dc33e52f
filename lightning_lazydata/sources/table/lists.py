"""Splits the lines of a list that has no header, such as `images/a.jpg cat`."""

import csv
import re
from collections.abc import Sequence

from lightning_lazydata.sources.decoding.formats import EXTENSIONS
from lightning_lazydata.sources.decoding.video import VIDEOS
from lightning_lazydata.sources.decoding.volumes import NIFTI
from lightning_lazydata.sources.labels.cells import ANY_NUMBER
from lightning_lazydata.splits.names import SPLIT_CELLS

#: The columns of a list that has no header, unless the argument `columns` names others.
LIST_COLUMNS = ("path", "label")
NAME_COLUMNS = "Name each of its columns, as in data.source.columns=[path, label, x, y]."
_ENDINGS = (*EXTENSIONS, ".npy", *NIFTI[::-1], *VIDEOS)
#: A line that starts with an image's path. The groups are the path, what follows it at once, and the rest.
IMAGE_FIRST = re.compile(rf'"?(.*?(?:{"|".join(map(re.escape, _ENDINGS))}))"?(?:([\s,;]+)(.*))?', re.IGNORECASE)


def split_line(line: str, count: int) -> list[str]:
    """A line's cells, which white space divides. An image's path may have spaces, and so may the second of two."""
    if not (match := IMAGE_FIRST.fullmatch(line)) or (count > len(LIST_COLUMNS) and len(line.split()) == count):
        return line.split()
    rest = match[3] or ""
    return [match[1], *([rest.strip('"')] if count == len(LIST_COLUMNS) else rest.split())]


def path_and_label(line: str) -> list[str]:
    """Splits a line of a list after the image's extension, or failing that, before the last word."""
    cells = split_line(line, len(LIST_COLUMNS)) if IMAGE_FIRST.fullmatch(line) else line.rsplit(maxsplit=1)
    return [*cells, ""][: len(LIST_COLUMNS)]


def has_extra_columns(lines: Sequence[str]) -> bool:
    """Whether several columns follow the paths in these lines, and not one label with spaces in it."""
    rows = []
    for line in lines:
        if not (match := IMAGE_FIRST.fullmatch(line)) or not match[3]:
            return False
        if delimiter := match[2].strip(" ")[:1]:
            return len(next(csv.reader([match[3]], delimiter=delimiter, skipinitialspace=True))) > 1
        if second := IMAGE_FIRST.fullmatch(match[3]):
            return bool(second[3])
        rows.append(next(csv.reader([match[3]], delimiter=" ", skipinitialspace=True)))
    if max(map(len, rows), default=0) < 2:
        return False
    if len(set(map(len, rows))) > 1:
        return all(ANY_NUMBER.fullmatch(cell) for row in rows for cell in row)
    columns = zip(*rows, strict=True)
    return any(all(ANY_NUMBER.fullmatch(cell) or cell in SPLIT_CELLS for cell in column) for column in columns)
