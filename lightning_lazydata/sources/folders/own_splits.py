"""Finds the splits that data has of its own, in the names of its files and folders or in list files.

Where they are plain, a source uses them. Otherwise it reports them as `IndexMeta.unused_splits`, and a random split,
which would train on the data's own test set, is refused.
"""

import contextlib
import glob
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lightning_lazydata.errors import SourceError, some
from lightning_lazydata.index.columns import Texts, encode_text
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.file_lists import find_lists
from lightning_lazydata.splits.names import HELD_OUT_SPLITS, SPLIT_WORD, SPLIT_WORDS

_SPLIT_WITHIN = re.compile(rf"(?<![a-zA-Z]){SPLIT_WORD}(?![a-zA-Z])")
_LIST_NAMES = ("{split}.txt", "*_{split}.txt", "{split}_*.txt")
_LIST_FOLDERS = ("", "meta/", "splits/")
_LINES_COMPARED = 5


def file_splits(names: list[str], root: Path, shards: bool = False) -> list[str]:
    """Each file's split, where `root` has `train.txt` and `test.txt`, or `train/` and `test/`. Otherwise empty.

    `shards` says that the names are no titles, so that `test-0001.parquet` surely names a split.
    """
    if len(names) == 1:
        return []
    splits = [SPLIT_WORDS.get(name.partition("/")[0].partition(".")[0].lower(), "") for name in names]
    # A word within a title, as in imdb_train.tsv, counts only if every file has one.
    within = [split or _split_within(name) for name, split in zip(names, splits, strict=True)]
    if root.is_dir():
        _check_one_config([name for name, split in zip(names, within, strict=True) if split], root)
    if len(set(within) - {""}) > 1 and (shards or (all(within) and "train" in within)):
        splits = within
    if not any(splits):
        return []
    if not all(splits):
        raise SourceError(
            f"{root} has {names[splits.index('')]} beside files that are named for splits. Move it, or give "
            "each split its source: source={'train': ..., 'val': ...}."
        )
    return splits


def names_several_splits(names: Iterable[str]) -> bool:
    return len(set(map(_split_within, names)) - {""}) > 1


def _split_within(name: str) -> str:
    found = {SPLIT_WORDS[word] for word in paths.words_in(name) if word in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else ""


def _check_one_config(names: list[str], root: Path) -> None:
    """Refuses several folders that each have splits, as a Hugging Face repository has one for each config."""
    # A folder such as `year=2020` is a partition of one table.
    above = {name[: match.start()].rpartition("/")[0] for name in names if (match := _SPLIT_WITHIN.search(name))}
    if len(configs := sorted(folder or "." for folder in above if "=" not in folder)) > 1:
        files = f"*{Path(names[0]).suffix}"
        raise SourceError(
            f"{root} has several data sets, each with its own splits: {some(configs)}. Set data.source.root to the "
            f"files of one, such as {root / configs[0] / files}, or to merge them, to {root / '**' / files}."
        )


def unused_splits_of_annotated(root: Path, keys: Texts, by_folders: bool) -> str | None:
    """For a source with `images` and `lists`: the splits that list files, or if `by_folders` folders, give."""
    templates = defaultdict(set)
    for folder in {key.rpartition("/")[0] for key in keys} if by_folders else ():
        if match := _SPLIT_WITHIN.search(folder):
            template = f"{folder[: match.start()]}{paths.SPLIT}{folder[match.end() :].partition('/')[0]}"
            templates[template].add(SPLIT_WORDS[match[1].lower()])
    settings = [f"images={template!r}" for template, splits in sorted(templates.items()) if len(splits) > 1]
    settings = settings or [f"lists={template!r}" for template in _held_out_lists(root, keys)]
    return _finding(root, f"data.source.{settings[0]}; to ignore them, data.source.lists=false") if settings else None


def unused_splits_of_classes(root: Path, keys: Texts, inner_folders: Iterable[str]) -> str | None:
    """For class folders: the splits that list files give, or folders inside the classes, such as `cat/test/`.

    `inner_folders` have `*` in place of their class's folder.
    """
    shares = {
        split: f"{name}/*" if folder.startswith(f"{name}/") else f"*/{name}/*"
        for folder in sorted(inner_folders)
        for name in folder.split("/")
        if (split := SPLIT_WORDS.get(name.lower())) in HELD_OUT_SPLITS
    }
    for lists in _held_out_lists(root, keys).values() if root.is_dir() and not shares else ():
        shares |= {split: files[0].relative_to(root).as_posix() for split, files in lists.items() if split != "train"}
    settings = " and ".join(f"data.split.{split}={share!r}" for split, share in shares.items())
    return _finding(root, settings) if settings else None


def _finding(root: Path, settings: str) -> str:
    return f"{root} has splits of its own, which a random split would mix. To use them, set {settings}."


def _held_out_lists(root: Path, keys: Texts) -> dict[str, dict[str, list[Path]]]:
    """The `find_lists` of each usual template under which a list for val or test names some of the keys."""
    folders = (*_LIST_FOLDERS, *(f"ImageSets/{folder.name}/" for folder in sorted(root.glob("ImageSets/*"))))
    # The root may hold a million images, so it is listed only once unless it has text files.
    with_texts = [folder for folder in folders if glob.glob(f"{glob.escape(folder)}*.txt", root_dir=root)]
    found = {folder + name: find_lists(root, folder + name) for name in _LIST_NAMES for folder in with_texts}
    return {
        template: lists
        for template, lists in found.items()
        if any(_lists_keys(file, keys) for split in HELD_OUT_SPLITS for file in lists.get(split, ()))
    }


def _lists_keys(file: Path, keys: Texts) -> bool:
    """Whether most of a file's first lines name a file or folder that some key has."""
    with contextlib.suppress(SourceError):
        lines, packed = paths.read_lines(file)[:_LINES_COMPARED], keys.values.tobytes()
        names = (paths.normalize_path(re.sub(r"[\s,;]+\S+$", "", line)).rpartition("/")[2] for _, line in lines)
        stems = (encode_text(paths.stem(name) or name).strip(b'"') for name in names)
        return 2 * sum(stem in packed for stem in stems) > len(lines)
    return False
