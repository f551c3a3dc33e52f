"""Splits that name their samples: key patterns and list files."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, MissingFileError
from lightning_lazydata.index import Texts
from lightning_lazydata.sample import Array

_AMBIGUOUS = -1


def find_list(share: str, folder: Path | None, where: str) -> Path | None:
    """The list file that a share names, at the source's root or from the working folder."""
    places = {path.resolve() for path in (config.absolute(share, where), folder and folder / share) if path}
    found = sorted(path for path in places if path.is_file())
    if len(found) > 1:
        raise ConfigError(f"{where}={share!r} could be {found[0]} or {found[1]}. Give its full path.")
    return found[0] if found else None


def matching(keys: Texts, pattern: str, where: str) -> Array:
    matches = re.compile(fnmatch.translate(_tidy(pattern))).match
    chosen = np.fromiter((matches(_tidy(key)) is not None for key in keys), bool)
    if chosen.any():
        return chosen
    if not any(wildcard in pattern for wildcard in "*?["):
        raise MissingFileError(f"{where}={pattern!r} is not a file. Give a list file, or a pattern such as 'dog/*'.")
    raise ConfigError(f"{where}={pattern!r} matches no key. Write it for keys such as {keys[0]!r}.")


def read_list(path: Path, where: str) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{where}: {path} is not UTF-8 text. Save it as UTF-8.") from error


def write_list(path: Path, keys: Iterable[str]) -> None:
    path.write_text("".join(f"{key}\n" for key in keys), encoding="utf-8", errors="backslashreplace", newline="\n")


def listed(keys: Texts, lines: Iterable[str], origin: str) -> Array:
    """The keys that the lines name, each by the whole key or by a file name that only one key has."""
    by_key: dict[str, int] = {}
    by_name: dict[str, int] = {}
    for row, key in enumerate(map(_tidy, keys)):
        by_key[key] = row
        name = key.rpartition("/")[2]
        by_name[name] = _AMBIGUOUS if name in by_name else row
    chosen = np.zeros(len(keys), bool)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        spellings = (_tidy(line), _tidy(line.strip().strip('"')))
        found = next((table[text] for text in spellings for table in (by_key, by_name) if text in table), None)
        if found is None:
            raise ConfigError(
                f"{origin}, line {number}: {line.strip()!r} is not a sample that this split can take. "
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


def _tidy(key: str) -> str:
    """One spelling for a path, whether Windows, macOS or `find` wrote it."""
    printable = key.encode("utf-8", "backslashreplace").decode()
    return unicodedata.normalize("NFC", printable).replace("\\", "/").removeprefix("./")
