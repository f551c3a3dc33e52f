"""Finds the files under a folder, in an order that does not depend on the file system."""

import contextlib
import glob
import operator
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from braceexpand import braceexpand

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, log
from lightning_lazydata.files.cache_paths import STORE_NAME, StorePaths
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.decoding.formats import EXTENSIONS

# Folders that archivers, file servers and Windows add to people's data.
SYSTEM_FOLDERS = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "#recycle",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}
#: How deep folders may be nested, and how often links may lead to one folder.
MOST_DEPTH, MOST_VISITS = 100, 1000
_NAME = operator.attrgetter("name")


def entries(folder: str, extensions: tuple[str, ...]) -> tuple[list[os.DirEntry[str]], list[os.DirEntry[str]]]:
    """The files with these extensions and the subfolders directly in a folder, each sorted by name.

    Hidden entries, system folders and caches are left out.
    """
    files, folders = [], []
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if (name := entry.name.lower())[0] == ".":
                    continue
                if entry.is_dir():
                    if name not in SYSTEM_FOLDERS and not _is_store(entry):
                        folders.append(entry)
                elif name.endswith(extensions):
                    files.append(entry)
    except OSError as error:
        raise SourceError(f"{folder} cannot be listed ({error.strerror}). Mend it, or move it away.") from error
    return sorted(files, key=_NAME), sorted(folders, key=_NAME)


def _is_store(folder: os.DirEntry[str]) -> bool:
    """Whether this is a cache's store that lies among the data. Its shards can look like samples."""
    return bool(re.fullmatch(STORE_NAME, folder.name)) and os.path.exists(StorePaths(Path(folder)).manifest)


def walk(folder: str | Path, extensions: tuple[str, ...] = EXTENSIONS) -> Iterator[str]:
    """The path from a folder of each file with these extensions, at any depth below it."""
    return (prefix + entry.name for prefix, files in by_folder(str(folder), "", extensions) for entry in files)


def by_folder(
    folder: str, prefix: str, extensions: tuple[str, ...], root: Path | None = None
) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """For a folder and each one below it: `prefix` plus its relative path, and its files with these extensions.

    Links are followed, except those that lead back up: to a folder that holds the link, or the source's `root`.
    """
    top, visits, repeated = _real(root or folder), Counter[str](), list[str]()

    def below(folder: str, prefix: str, trail: tuple[str, ...]) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
        if len(trail) > MOST_DEPTH:
            raise SourceError(f"{folder} is over the limit of {MOST_DEPTH} nested folders. Move its files up.")
        files, folders = entries(folder, extensions)
        yield prefix, files
        for entry in folders:
            real = _real(entry.path)
            if trail[-1].startswith(real) or top.startswith(real):
                continue
            if any(visited.startswith(real) for visited in trail):
                raise SourceError(
                    f"{entry.path} leads back to {real}: these folders link to each other, so their files would be "
                    "listed many times. Remove the links."
                )
            visits[real] += 1
            if visits[real] == 2 and not repeated:
                repeated.append(real)
                log.info("links lead to %s more than once, so its files are listed again, as in %s", real, entry.path)
            if visits[real] > MOST_VISITS:
                raise SourceError(
                    f"{entry.path} is one of over {MOST_VISITS:,} ways to reach {real} through links. Remove the links."
                )
            yield from below(entry.path, f"{prefix}{entry.name}/", (*trail, real))

    return below(folder, prefix, (_real(folder),))


def _real(folder: str | Path) -> str:
    return os.path.join(os.path.realpath(folder), "")


def nearest_folder(path: Path) -> Path:
    """The path if it is a folder, or else the closest folder above it that exists. The path may be a pattern."""
    return next((folder for folder in (path, *path.parents) if os.path.isdir(folder)), Path(path.anchor))


def files_at(root: Path, extensions: tuple[str, ...]) -> list[str]:
    """The files that a source's `root` stands for, by their paths from its `nearest_folder`.

    It is one file, a folder whose files with these extensions count, or a pattern such as `part-*` or `{00..99}.tar`.
    """
    folder = nearest_folder(root)
    if root == folder:
        names = list(walk(root, extensions))
    elif os.path.exists(root):
        names = [require(root).name]
    else:
        try:
            patterns = list(braceexpand(root.relative_to(folder).as_posix(), escape=False))
        except ValueError as error:
            raise ConfigError(f"data.source.root: the braces in {root} do not pair. Mend them.") from error
        matches = (sorted(glob.glob(pattern, root_dir=folder, recursive=True)) or [pattern] for pattern in patterns)
        names = [Path(name).as_posix() for own in matches for name in own if require(folder / name).is_file()]
    if not names:
        raise MissingFileError(
            f"data.source.root: {root} holds no {', '.join(extensions)} files. For others, give one file, or a pattern "
            "such as 'part-*'."
        )
    return list(dict.fromkeys(names))


def holds_images(folder: str, extensions: tuple[str, ...]) -> bool:
    # Usually the first entry answers, which spares listing a large folder twice.
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        if any(e.name.lower().endswith(extensions) and not e.name.startswith(".") and e.is_file() for e in found):
            return True
    return any(walk(folder, extensions))
