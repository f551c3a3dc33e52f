"""Helpers for sources that are folders of files: paths with `{split}` in them, text files and stamps."""

import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.user_files import parsing, read_whole, text_lines
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.sources.base import file_stamp
from lightning_lazydata.splits.names import LABELLED_SPLITS, SPLIT_WORD, SPLIT_WORDS

SPLIT = "{split}"


def path_option(value: Any, name: str) -> str | None:
    """Checks an option that is a path relative to the root, and gives it forward slashes."""
    if value is None:
        return None
    if not isinstance(value, str | int | os.PathLike) or value in ("", config.MISSING):
        raise ConfigError(
            f"data.source.{name} cannot be {value!r}. Give a path; in YAML, put quotes around one that has braces."
        )
    return os.path.expanduser(str(value)).replace("\\", "/")


def find_splits(folder: Path, template: str) -> dict[str, str]:
    """Which splits have a path that fits the template, each with the word that stands for `{split}` in it.

    For `images/{split}`, that may be `{"train": "train2017", "val": "val2017"}`. A template without `{split}` gives the
    one entry `"": ""`, if it exists.
    """
    template = posixpath.normpath(template)
    if SPLIT not in template:
        return {"": ""} if (folder / template).exists() else {}
    first, *rest = template.split(SPLIT)
    pattern = re.compile(f"{re.escape(first)}({SPLIT_WORD})" + r"(?:\1)".join(map(re.escape, rest)))
    words: dict[str, str] = {}
    for path in sorted(glob.glob("*".join(map(glob.escape, [first, *rest])), root_dir=folder)):
        if match := pattern.fullmatch(path.replace(os.sep, "/")):
            split = SPLIT_WORDS[match[2].lower()]
            if (other := words.setdefault(split, match[1])) != match[1]:
                raise SourceError(
                    f"{folder / template} fits both {other} and {match[1]}, which are one split. Write out what "
                    "tells them apart, as in {split}2017, or move one away."
                )
    return {split: words[split] for split in LABELLED_SPLITS if split in words}


def first_found(folder: Path, templates: Iterable[str]) -> tuple[str, dict[str, str]] | None:
    """The first of the templates that fits an existing path, and its `find_splits`."""
    return next(((template, words) for template in templates if (words := find_splits(folder, template))), None)


def fill_path(folder: Path, path: str, word: str = "") -> Path:
    """The path within the folder, with `word` in place of `{split}`."""
    return Path(os.path.normpath(folder / path.replace(SPLIT, word)))


def key_prefix(folder: Path, below: Path) -> str:
    """The path from `folder` to `below`, with a final `/`: the start of the keys of the files in `below`."""
    relative = os.path.relpath(below, folder).replace(os.sep, "/")
    return "" if relative == "." else f"{relative}/"


def normalize_path(path: str) -> str:
    """A path from a user's file with forward slashes and no `.` parts, whichever system wrote it."""
    return posixpath.normpath(path.replace("\\", "/"))


def words_in(name: str) -> set[str]:
    """The words in a file's or folder's name, in lower case, such as `imdb`, `train` and `set` in `IMDB_TrainSet2`."""
    return set(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)))


def stem(path: str) -> str:
    """The path without its extension, which it must have."""
    return path.rpartition(".")[0]


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turns a failure to read a text file in the block into an error that names the file."""
    try:
        with parsing(path):
            yield
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise SourceError(f"{path} cannot be read ({error.strerror}). Mend it.") from error


def read_text(path: str | Path) -> str:
    with reading(path):
        return read_whole(path).decode("utf-8-sig")


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    with reading(path):
        lines = enumerate(map(str.strip, text_lines(path)), 1)
        return [(number, line) for number, line in lines if line and not line.startswith("#")]


def file_stamps(folder: Path, paths: Iterable[str]) -> Array:
    """The `file_stamp` of each path from the folder. An empty path stands for no file, and gets 1."""
    start = str(folder)
    return np.fromiter((file_stamp(os.path.join(start, path)) if path else 1 for path in paths), np.uint64)


def joint_stamps(first: Any, *others: Any) -> Array:
    """Combines several stamps for each sample into one. It is 0, for unknown, where any of them is."""
    stamps = [np.asarray(part, np.uint64) for part in (first, *others)]
    return np.where(np.all(stamps, axis=0), mix(np.zeros_like(stamps[0]), *stamps), np.uint64(0))
