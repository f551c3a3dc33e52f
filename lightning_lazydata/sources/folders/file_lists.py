"""Finds the files that tables, lists and annotations name, and the splits that a source's list files give."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata.errors import MissingFileError, SourceError, counted, log, some
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.walk import walk
from lightning_lazydata.splits import named
from lightning_lazydata.splits.names import LABELLED_SPLITS, SPLIT_WORD, SPLIT_WORDS
from lightning_lazydata.splits.path_ends import is_foreign, match_ends

_LOOKED_FOR = 100


def moved_files(folder: Path, written: Sequence[str], extensions: tuple[str, ...], origin: object) -> dict[str, str]:
    """For each written path whose folder is not on this machine, the file below `folder` that it stands for, if any."""
    by_parent = defaultdict(list)
    for path in filter(None, written):
        by_parent[path.rpartition("/")[0]].append(path)

    def is_here(parent: str, files: list[str]) -> bool:
        if not is_foreign(files[0]):
            return os.path.isdir(os.path.join(folder, parent))
        return any(os.path.isfile(os.path.normpath(os.path.join(folder, path))) for path in files[:_LOOKED_FOR])

    here = {parent for parent, files in by_parent.items() if not parent or is_here(parent, files)}
    suspects = (path for parent, files in by_parent.items() if parent not in here for path in files)
    if not (lost := [path for path in suspects if not os.path.isfile(os.path.join(folder, path))]):
        return {}
    taken = [own[0] for parent in here if os.path.isfile(os.path.join(folder, (own := by_parent[parent])[0]))]
    named_by: dict[str, str] = {}
    for path, (file, *others) in match_ends(lost, walk(folder, extensions), taken).items():
        if others:
            raise SourceError(
                f"{origin} lists {path}, which is not on this machine. In {folder}, it could be "
                f"{some([file, *others])}. Correct the path, or move all but one away."
            )
        if (other := named_by.setdefault(file, path)) != path:
            raise SourceError(f"{origin} lists {other} and {path}, and {folder} has only {file} for both. Mend them.")
    for file, path in list(named_by.items())[:1]:
        log.info("%s: found %s by the ends of paths, as %s for %s", origin, counted(len(named_by), "file"), file, path)
    return {path: file for file, path in named_by.items()}


def lists_option(value: Any) -> str | None:
    """Checks the `lists` argument. False, for no lists, becomes ""."""
    return "" if value is False else paths.path_option(value, "lists")


def find_lists(root: Path, template: str) -> dict[str, list[Path]]:
    """Each split's list files. In the template, `{split}` stands for the split, and `*` for any text."""
    pattern = re.escape(template).replace(r"\*", "[^/]*").replace(re.escape(paths.SPLIT), SPLIT_WORD)
    found = defaultdict(list)
    for path in sorted(glob.glob(template.replace(paths.SPLIT, "*"), root_dir=root)):
        if (match := re.fullmatch(pattern, path.replace(os.sep, "/"))) and match.groups():
            found[SPLIT_WORDS[match[1].lower()]].append(root / path)
    return {split: found[split] for split in LABELLED_SPLITS if split in found}


def listed_splits(root: Path, template: str, keys: Sequence[str]) -> dict[int, str]:
    """The split of each row that the lists name. Without a list for train, it has the rows that they do not name.

    A line names an image, as in any split list, or a folder of images, such as the frames of a video.
    """
    if not (lists := find_lists(root, template)):
        raise MissingFileError(f"data.source.lists: {root} has no {template}. Give a path such as '{{split}}.txt'.")
    by_folder = defaultdict(list)
    for row, key in enumerate(keys):
        by_folder[key.rpartition("/")[0].rpartition("/")[2]].append(row)
    splits: dict[int, str] = {}
    for split, path in ((split, path) for split, files in lists.items() for path in files):
        lines = paths.read_lines(path)
        for (number, line), found in zip(lines, named.find_rows(keys, [line for _, line in lines], root), strict=True):
            if not (rows := by_folder.get(line) if found is None else [found] * (found != named.AMBIGUOUS)):
                count = "no image" if found is None else "several images"
                raise SourceError(f"{path}, line {number}: {root} has {count} named {line[:200]!r}. Correct the line.")
            for row in rows:
                if (other := splits.setdefault(row, split)) != split:
                    raise SourceError(f"{path}, line {number}: {keys[row]} is in both {other} and {split}. Keep one.")
    if "train" not in lists:
        splits = dict.fromkeys(range(len(keys)), "train") | splits
    if len(splits) < len(keys):
        log.info("%s: leaving out %s that no %s lists", root, counted(len(keys) - len(splits), "image"), template)
    return dict(sorted(splits.items()))
