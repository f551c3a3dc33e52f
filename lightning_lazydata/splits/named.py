"""Finds the samples that `split` and `exclude` name: by keys, key patterns and list files."""

import fnmatch
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, MissingFileError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.user_files import text_lines
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import MOST_IN_MEMORY
from lightning_lazydata.splits.path_ends import match_ends

#: The list files' format. Format 1 is bare keys, as people and other tools write them. Later ones start with a header.
FORMAT = 1
_HEADER = re.compile(r"# lazydata split list, format (\d{1,9})\s*")
AMBIGUOUS = -1
_SEPARATOR, _EXTENSION, _NUMBERS = map(re.compile, (r"[\s,;]+", r"\.[A-Za-z]\w{1,4}$", r"[-+.\d\s,;]+"))
_LONGEST_NAME = 4096


def load_whole(index: Index, what: str, fix: str) -> Index:
    """The index with all its columns in memory, for the option `what`. An index too large for that is refused."""
    if index.is_lazy and len(index) > MOST_IN_MEMORY:
        raise ConfigError(
            f"{what} holds every key in memory, so it takes up to {MOST_IN_MEMORY:,} lines, not {len(index):,}. {fix}"
        )
    return index.whole()


def find_list(share: str, folder: Path | None, where: str) -> Path | None:
    """The list file that `share` names, in the source's root `folder` or the working folder, or None."""
    places = {path.resolve() for path in (config.absolute(share, where), folder and folder / share) if path}
    found = sorted(path for path in places if path.is_file())
    if len(found) > 1:
        raise ConfigError(f"{where}={share!r} could be {found[0]} or {found[1]}. Give its full path.")
    return found[0] if found else None


def has_wildcard(text: str) -> bool:
    return any(wildcard in text for wildcard in "*?[")


def match_pattern(keys: Texts, pattern: str, where: str) -> Array:
    """A mask of the keys that match an `fnmatch` pattern. At least one must."""
    matches = re.compile(fnmatch.translate(_normalize(pattern))).match
    chosen = np.fromiter((matches(_normalize(key)) is not None for key in keys), bool)
    if chosen.any():
        return chosen
    if not has_wildcard(pattern):
        raise MissingFileError(
            f"{where}={pattern!r} is not a file, in the working folder or at the root. "
            "Give a list file, a pattern such as 'dog/*', or a number such as 0.1."
        )
    raise ConfigError(f"{where}={pattern!r} matches no key. Write it for keys such as {keys[0]!r}.")


def read_list(path: Path, where: str) -> list[str]:
    """The lines of a list file. A header line is made blank, so that the others keep their numbers."""
    try:
        lines = [line.removesuffix("\n") for line in text_lines(path)] or [""]
    except UnicodeDecodeError as error:
        raise ConfigError(f"{where}: {path} is not UTF-8 text. Save it as UTF-8.") from error
    if header := _HEADER.fullmatch(lines[0]):
        if int(header[1]) > FORMAT:
            raise ConfigError(f"{where}: {path} is in format {header[1]}, from a later release. Upgrade this package.")
        lines[0] = ""
    return lines


def find_rows(keys: Texts | Sequence[str], lines: Sequence[str], folder: Path | None) -> list[int | None]:
    """The row of the key that each line names: None for none, and `AMBIGUOUS` for several.

    A line may start with the source's root, `folder`, or with the folders of another machine, and end in a label.
    """

    @functools.cache
    def table(form: Callable[[str], str]) -> dict[str, int]:
        rows: dict[str, int] = {}
        for row, text in enumerate(map(form, keys)):
            rows[text] = AMBIGUOUS if text in rows else row
        return rows

    roots = [_normalize(os.path.join(root, "")) for root in _root_spellings(folder)] if folder else []

    def find(line: str) -> int | None:
        if line in table(str):
            return table(str)[line]
        text = _normalize(line.strip().strip('"'))
        spellings = (_normalize(line), text, *(text.removeprefix(root) for root in roots), without_decimal_zero(text))
        return next((table(form)[text] for form in _KEY_FORMS for text in spellings if text in table(form)), None)

    rows = list(map(find, lines))
    if None not in rows:
        return rows
    labelled = all(_SEPARATOR.search(line.strip()) for line in lines)
    names = {at: _names_in(lines[at], labelled) for at, row in enumerate(rows) if row is None}
    for at, own in names.items():
        rows[at] = next((row for row in map(find, own) if row is not None), None)
    for form in (_normalize, _stem):
        if lost := {at: own for at, own in names.items() if rows[at] is None}:
            taken = [form(keys[row]) for row in rows if row is not None and row != AMBIGUOUS]
            ends = match_ends(itertools.chain(*lost.values()), table(form), taken)
            for at, own in lost.items():
                if found := next(filter(None, map(ends.get, own)), None):
                    rows[at] = table(form)[found[0]] if len(found) == 1 else AMBIGUOUS
    return rows


def _names_in(line: str, labelled: bool) -> list[str]:
    """The line, and if it may end in labels, each start of it that has an extension or is followed by numbers."""
    line = line.strip()[:_LONGEST_NAME]
    cuts = [(line[: gap.start()].strip('"'), line[gap.end() :]) for gap in _SEPARATOR.finditer(line) if labelled]
    names = [name for name, rest in reversed(cuts) if _EXTENSION.search(name) or _NUMBERS.fullmatch(rest)]
    return list(map(_normalize, [line.strip('"'), *names]))


def without_decimal_zero(text: str) -> str:
    """`1` for `1.0`, as pandas writes whole numbers in a column that has gaps. Other text stays as it is."""
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal() else text


def match_list(keys: Texts, lines: Iterable[str], folder: Path | None, origin: str) -> Array:
    """A mask of the keys that the lines name, as `find_rows` reads them."""
    chosen = np.zeros(len(keys), bool)
    filled = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    for (number, line), found in zip(filled.items(), find_rows(keys, list(filled.values()), folder), strict=True):
        if found is None:
            raise ConfigError(
                f"{origin}, line {number}: {line.strip()[:200]!r} is not a sample that this split can take. "
                f"Remove the line, or give a key such as {keys[0]!r} or a file name."
            )
        if found == AMBIGUOUS:
            raise ConfigError(
                f"{origin}, line {number}: several samples are named {line.strip()!r}. Give the whole key."
            )
        chosen[found] = True
    if not chosen.any():
        raise ConfigError(f"{origin} lists no samples. Fill it, or set the split to 0.")
    return chosen


def excluded_rows(index: Index, entries: tuple[str, ...], folder: Path | None) -> frozenset[int]:
    """The rows that the entries name. Each entry must name some, but for a list file that is empty."""
    if not entries:
        return frozenset()
    where = "data.exclude"
    keys = load_whole(index, where, "Remove the lines from the file, or leave them out with dm.select.").keys
    chosen = np.zeros(len(keys), bool)
    for entry, row in zip(entries, find_rows(keys, entries, folder), strict=True):
        if row == AMBIGUOUS:
            raise ConfigError(f"{where}: several samples are named {entry!r}. Give the whole key.")
        if row is not None:
            chosen[row] = True
        elif path := find_list(entry, folder, where):
            if any(map(str.strip, lines := read_list(path, where))):
                chosen |= match_list(keys, lines, folder, f"{where}: {path}")
        elif has_wildcard(entry):
            chosen |= match_pattern(keys, entry, where)
        else:
            raise ConfigError(f"{where} has {entry!r}, which is no sample and no file. Give keys such as {keys[0]!r}.")
    return frozenset(np.flatnonzero(chosen).tolist())


def _normalize(key: str) -> str:
    """A path in one spelling, whether Windows, macOS or `find` wrote it."""
    if not key.isascii():
        key = unicodedata.normalize("NFC", key.encode("utf-8", "backslashreplace").decode())
    return key.replace("\\", "/").removeprefix("./")


def _stem(key: str) -> str:
    return os.path.splitext(_normalize(key))[0]


def _file_name(key: str) -> str:
    return _normalize(key).rpartition("/")[2]


def _root_spellings(folder: Path) -> list[str]:
    """The folder's absolute path and, if it is inside the working folder, its relative one."""
    starts = (start for start in config.start_folders() if folder.is_relative_to(start))
    return [str(folder), *(str(folder.relative_to(start)) for start in starts)]


# How a line may name a key, in order of precedence. Lists such as VOC's and Food-101's leave out the extension.
_KEY_FORMS: tuple[Callable[[str], str], ...] = (
    _normalize,
    _file_name,
    _stem,
    lambda key: os.path.splitext(_file_name(key))[0],
)
