"""Splits that are given by their samples' keys: matches key patterns, and reads and writes list files."""

import fnmatch
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.core.arrayfile import atomic_write
from lightning_lazydata.core.index import Texts
from lightning_lazydata.core.sample import Array
from lightning_lazydata.core.user_files import text_lines
from lightning_lazydata.errors import ConfigError, MissingFileError

#: The list files' format. Format 1 is bare keys, as people and other tools write them. Later ones start with a header.
FORMAT = 1
_HEADER = re.compile(r"# lazydata split list, format (\d{1,9})\s*")
_AMBIGUOUS = -1


def find_list(share: str, folder: Path | None, where: str) -> Path | None:
    """The list file that `share` names, in the source's root `folder` or the working folder, or None."""
    places = {path.resolve() for path in (config.absolute(share, where), folder and folder / share) if path}
    found = sorted(path for path in places if path.is_file())
    if len(found) > 1:
        raise ConfigError(f"{where}={share!r} could be {found[0]} or {found[1]}. Give its full path.")
    return found[0] if found else None


def match_pattern(keys: Texts, pattern: str, where: str) -> Array:
    """A mask of the keys that match an `fnmatch` pattern. At least one must."""
    matches = re.compile(fnmatch.translate(_normalize(pattern))).match
    chosen = np.fromiter((matches(_normalize(key)) is not None for key in keys), bool)
    if chosen.any():
        return chosen
    if not any(wildcard in pattern for wildcard in "*?["):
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


def save_lists(lists: Mapping[Path, Texts | None], known: Texts, overwrite: bool) -> None:
    """Writes each file with its keys. For None it removes the file, as an old list would overlap the new ones.

    `known` is every key of the data. A file that lists none of them is never replaced.
    """
    wanted = {path: None if keys is None else _list_content(keys) for path, keys in lists.items()}
    # Each file is read only once, since other ranks may be saving the same split.
    existing = {path: _read_if_present(path) for path in wanted}
    changed = {path: content for path, content in wanted.items() if content != existing[path]}
    replaced = {path: content for path in changed if (content := existing[path]) is not None}
    for path, content in replaced.items():
        # The data itself is often called train.txt.
        lines = set(content.decode("utf-8-sig", "replace").split("\n")) - {""}
        if lines and lines.isdisjoint(known):
            raise ConfigError(f"{path} lists no key of this data, so it is never replaced. Choose another folder.")
    if replaced and not overwrite:
        raise ConfigError(f"{next(iter(replaced))} holds another split. Choose another folder, or pass overwrite=True.")
    # All old lists are removed before any is written, so that a crash leaves no mix of two splits.
    for path in replaced:
        path.unlink(missing_ok=True)
    for path, content in changed.items():
        if content is not None:
            with atomic_write(path) as file:
                file.write(content)


def _list_content(keys: Texts) -> bytes:
    if broken := next((key for key in keys if "\n" in key or "\r" in key), None):
        raise ConfigError(f"The key {broken!r} has a line break, so a list file cannot hold it. Rename the sample.")
    return "".join(f"{key}\n" for key in keys).encode("utf-8", "backslashreplace")


def _read_if_present(path: Path) -> bytes | None:
    # Read as lines, since Git on Windows changes their ends.
    return "".join(text_lines(path, "latin-1")).encode("latin-1") if path.exists() else None


def match_list(keys: Texts, lines: Iterable[str], folder: Path | None, origin: str) -> Array:
    """A mask of the keys that the lines name. A line may start with the source's root, `folder`."""

    @functools.cache
    def table(form: Callable[[str], str]) -> dict[str, int]:
        rows: dict[str, int] = {}
        for row, text in enumerate(map(form, keys)):
            rows[text] = _AMBIGUOUS if text in rows else row
        return rows

    roots = [_normalize(os.path.join(root, "")) for root in _root_spellings(folder)] if folder else []

    def find(line: str) -> int | None:
        if line in table(str):
            return table(str)[line]
        text = _normalize(line.strip().strip('"'))
        spellings = (_normalize(line), text, *(text.removeprefix(root) for root in roots))
        return next((table(form)[text] for form in _KEY_FORMS for text in spellings if text in table(form)), None)

    chosen = np.zeros(len(keys), bool)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        found = find(line)
        if found is None:
            raise ConfigError(
                f"{origin}, line {number}: {line.strip()[:200]!r} is not a sample that this split can take. "
                f"Remove the line, or give a key such as {keys[0]!r} or a file name."
            )
        if found == _AMBIGUOUS:
            raise ConfigError(
                f"{origin}, line {number}: several samples are named {line.strip()!r}. Give the whole key."
            )
        chosen[found] = True
    if not chosen.any():
        raise ConfigError(f"{origin} lists no samples. Fill it, or set the split to 0.")
    return chosen


def _normalize(key: str) -> str:
    """A path in one spelling, whether Windows, macOS or `find` wrote it."""
    if not key.isascii():
        key = unicodedata.normalize("NFC", key.encode("utf-8", "backslashreplace").decode())
    return key.replace("\\", "/").removeprefix("./")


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
    lambda key: os.path.splitext(_normalize(key))[0],
    lambda key: os.path.splitext(_file_name(key))[0],
)
