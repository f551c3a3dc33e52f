"""Matches paths that were written on another machine to this one's files or keys, by how they end."""

import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable

from lightning_lazydata.splits.names import SPLIT_WORD, SPLIT_WORDS

_Folder = tuple[str, ...]
# Absolute paths, drives, URLs and paths that climb out: their folders say nothing of how the files lie here.
_FOREIGN = re.compile(r"/|\.\./|~/|[A-Za-z][\w+.-]*:/")


def is_foreign(path: str) -> bool:
    return bool(_FOREIGN.match(path))


def match_ends(written: Iterable[str], known: Iterable[str], taken: Iterable[str] = ()) -> dict[str, list[str]]:
    """For each written path that has any, the `known` paths that share the longest end with it.

    A file that is really missing must not pass for another of the same name. So it is looked for only in the folders
    that fit its own best, and not in one that other paths fit better, or that holds a path in `taken`.
    """
    files: dict[str, dict[_Folder, str]] = defaultdict(dict)
    by_end: dict[_Folder, set[_Folder]] = defaultdict(set)
    for path in known:
        folder, name = _parts(path)
        files[name][folder] = path
        if folder not in by_end[()]:
            for start in range(len(folder) + 1):
                by_end[folder[start:]].add(folder)
    best_fit: dict[_Folder, float] = {_parts(path)[0]: float("inf") for path in taken}
    found: dict[str, tuple[int, str, list[_Folder]]] = {}
    for path in written:
        folder, name = _parts(path)
        if name not in files and is_foreign(path):
            folder, name = _parts(urllib.parse.unquote(path.partition("?")[0]))
        if name not in files:
            continue
        end = next(folder[start:] for start in range(len(folder) + 1) if folder[start:] in by_end)
        shorter, longer = sorted((files[name], by_end[end]), key=len)
        fitting = [own for own in shorter if own in longer and _may_be(folder, own, len(end), is_foreign(path))]
        found[path] = len(end), name, fitting
        best_fit |= {own: max(best_fit.get(own, 0), len(end)) for own in fitting}
    matches = {
        path: sorted(files[name][own] for own in fitting if best_fit[own] == fit)
        for path, (fit, name, fitting) in found.items()
    }
    return {path: own for path, own in matches.items() if own}


def _parts(path: str) -> tuple[_Folder, str]:
    *folder, name = unicodedata.normalize("NFC", path).split("/")
    return tuple(folder), name


def _may_be(written: _Folder, own: _Folder, shared: int, foreign: bool) -> bool:
    """Whether two folders that end in `shared` equal names may be the same."""
    if shared in (len(written), len(own)):
        return True
    words = [re.fullmatch(SPLIT_WORD, folder[-shared - 1]) for folder in (written, own)]
    return (foreign or shared > 0) and len({SPLIT_WORDS[word[1].lower()] for word in words if word}) < 2
