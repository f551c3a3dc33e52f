"""The `image_folder` source: `root/class/**/image`, with or without split folders above the classes."""

import array
import glob
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, counted, log, some
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import require, settle_classes
from lightning_lazydata.sources.folders.base import ImageSource, Loader
from lightning_lazydata.sources.folders.listing import DiskTree, ZipTree, is_zip, read_member
from lightning_lazydata.sources.folders.own_splits import unused_splits_of_classes
from lightning_lazydata.sources.folders.paths import words_in
from lightning_lazydata.sources.folders.stray_masks import check_no_masks
from lightning_lazydata.sources.guess import is_export, suggest_source
from lightning_lazydata.sources.labels.checks import check_not_quantities
from lightning_lazydata.sources.labels.classes import Classes, ClassSource
from lightning_lazydata.sources.labels.parse import class_ids
from lightning_lazydata.splits.names import LABELLED_SPLITS, SPLIT_FOLDERS, SPLIT_WORDS

_HELD_OUT_WORDS = {"eval", *(word for word, split in SPLIT_WORDS.items() if split != "train")}
# Image folders of annotated data sets, such as `JPEGImages` and `train2017`, which are unlikely to be classes.
_NO_CLASS = re.compile(r"(jpeg|train_|test_)?images|(train|val|test)\d{4}", re.IGNORECASE)
# People sort photos into folders by age. Folders with higher numbers are classes, named by their ids or years.
_HIGHEST_AGE = 120


@dataclass
class _ImageRun:
    """Consecutive images of the index that share a split and a class (`name`), below the folder `prefix`."""

    split: str
    name: str | None
    prefix: str
    count: int = 0


class ImageFolder(ImageSource, ClassSource):
    """Images in a folder for each class, on disk or in a zip. A folder without classes is unlabelled data.

    `label` is a regular expression that finds the class in each file's name instead.
    """

    preset = "imagenet"
    thread_safe = True
    root: Path
    label_pattern: re.Pattern[str] | None = None

    def __init__(
        self,
        root: str | Path,
        *,
        label: str | None = None,
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
    ) -> None:
        self.root = config.absolute(root, "data.source.root")
        self._set_classes(classes)
        self._set_files(color, bands, extensions, loader)
        self._set_options(label_pattern=None if label is None else _pattern(label))

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {} if is_zip(self.root) else {"image": self.root / row["key"]}

    def read(self, row: Mapping[str, Any]) -> Sample:
        return {"image": self._image(self._bytes(row["key"]), row)}

    def _bytes(self, key: str) -> bytes:
        return read_member(self.root, key, self.files) if is_zip(self.root) else self.files.read(self.root, key)

    def some_paths(self) -> list[Path]:
        return [self.root]

    def scan(self) -> Index:
        tree, top = self._tree()
        splits = self._split_folders(tree, *top)
        runs = [] if splits else self._runs("the root", "", *top)
        for split, name in splits.items():
            runs += self._runs(split, f"{name}/", *tree.contents(f"{name}/"))
        stamps, inner_folders = array.array("Q"), set[str]()

        def keys() -> Iterator[list[str]]:
            for run in runs:
                for names, own in tree.files(run.prefix):
                    stamps.extend(own)
                    run.count += len(names)
                    inner = (name.replace(run.prefix, "*/", 1) if run.prefix else name for name in names[:1])
                    inner_folders.update(name.rpartition("/")[0] + "/" for name in inner)
                    yield names

        texts = Texts.of(itertools.chain.from_iterable(keys()))
        if self.label_pattern:
            runs = self._named_runs(self.label_pattern, runs, texts)
        elif self._has_default_classes and not self.held_out:
            self._check_has_classes(tree, runs)
        found = {own: [run.name for run in runs if run.split == own and run.name] for own in splits or ["the root"]}
        classes = settle_classes(found, self.classes, self.root, bool(self.class_map))
        if self.label_pattern and self.classes is None and all(map(str.isdecimal, classes)):
            classes.sort(key=int)
        if self.classes is None and not self.class_map and not self.held_out:
            fix = "For classes, set data.source.classes={'*': '*'}. For quantities, list them in a table."
            check_not_quantities(classes, str(self.root), fix, math.inf if self.label_pattern else _HIGHEST_AGE)
        labels = np.repeat(class_ids((run.name for run in runs), classes), [run.count for run in runs])
        index = Index(
            texts,
            labels=labels if any(found.values()) else None,
            classes=classes,
            splits=(split for run in runs for split in itertools.repeat(run.split, run.count)) if splits else None,
            stamps=stamps,
        )
        if not self.files.loader:
            check_no_masks(texts, self._bytes, self.root)
        if not splits:
            index = index.with_meta(unused_splits=unused_splits_of_classes(self.root, texts, inner_folders))
        return self._finished(index)

    def _check_has_classes(self, tree: DiskTree, runs: list[_ImageRun]) -> None:
        """Refuses data with no class or one, if it looks like another format, or the classes seem to lie deeper."""
        names = {run.name for run in runs if run.name}
        if not names and (fix := suggest_source(self.root)):
            raise SourceError(f"{self.root} would have no labels. {fix} If you want none, set data.source.classes=[].")
        for run in runs if len(names) == 1 else ():
            prefix, below = tree.first_fork(run.prefix)
            if run.name and len(below) > 1:
                raise SourceError(
                    f"{self.root} has the one class {run.name!r}, with the folders {some(below)} in it. If those are "
                    f"the classes or splits, give {self.root / prefix} as data.source.root. If not, set "
                    f"data.source.classes={[run.name]}, or [] for no labels."
                )

    @property
    def _has_default_classes(self) -> bool:
        """Whether neither `classes` nor `label` is given, so that the folders' names need checking."""
        return self.classes is None and not self.class_map and not self.label_pattern

    def _tree(self) -> tuple[DiskTree, tuple[int, list[str]]]:
        """The root's images, and their `contents` at the top."""
        if glob.has_magic(str(self.root)) and not self.root.exists() and (fix := suggest_source(self.root)):
            raise MissingFileError(f"data.source.root: {self.root} is no folder of images. {fix}")
        if not require(self.root).is_dir() and not is_zip(self.root):
            fix = suggest_source(self.root) or f"Or choose another data/source: {_other_names()}."
            raise SourceError(f"data.source.root: {self.root} is a file. Give a folder of images. {fix}")
        if is_export(self.root):
            raise SourceError(f"data.source.root: {self.root} is an export. {suggest_source(self.root)}")
        for extensions in self.files.listings:
            tree = (ZipTree if is_zip(self.root) else DiskTree)(self.root, extensions)
            if any(top := tree.contents("")):
                return tree, top
        fix = suggest_source(self.root) or (
            f"Point it at a folder of {', '.join(self.files.listings[0])} files, set data.source.extensions and "
            f"data.source.loader for another type, or choose another data/source: {_other_names()}."
        )
        raise MissingFileError(f"data.source.root: {self.root} holds no images. {fix}")

    def _named_runs(self, pattern: re.Pattern[str], splits: list[_ImageRun], keys: Texts) -> list[_ImageRun]:
        """Divides the run of each split by the class in each file's name. Only a whole test split may have none."""
        runs, rest = [], iter(keys)
        for whole in splits:
            own = list(itertools.islice(rest, whole.count))
            matches = (pattern.search(key if "/" in pattern.pattern else key.rpartition("/")[2]) for key in own)
            names = [(match and match[pattern.groups]) or None for match in matches]
            if None in names and (any(names) or whole.split != "test"):
                raise SourceError(
                    f"data.source.label={pattern.pattern!r} finds no class in the name of {own[names.index(None)]}. "
                    "Correct it, or move that file away."
                )
            runs += [_ImageRun(whole.split, name, "", len(list(same))) for name, same in itertools.groupby(names)]
        return runs

    def _split_folders(self, tree: DiskTree, loose: int, folders: list[str]) -> dict[str, str]:
        """Each split's folder, if the root's folders are splits and not classes. `loose` counts images beside them."""
        named = [name for name in folders if name.lower() in SPLIT_FOLDERS]
        if len(named) < len(folders):
            if self.classes is None and not (self.class_map and set(folders) & set(self.class_map.names)):
                self._check_are_classes(tree, folders, named)
            return {}
        if not named or (loose and self.classes == []) or set(named) <= set(self.classes or ()):
            return {}
        splits: dict[str, str] = {}
        for name in named:
            if (first := splits.setdefault(SPLIT_FOLDERS[name.lower()], name)) != name:
                raise SourceError(f"{self.root} has both {first} and {name}, which are one split. Merge them.")
        self._log_loose_images(loose, "")
        return {split: splits[split] for split in LABELLED_SPLITS if split in splits}

    def _check_are_classes(self, tree: DiskTree, folders: list[str], named: list[str]) -> None:
        """Raises if the folders look like splits with unusual names. `train` alone may be a class: the vehicle."""
        likely = len(named) > 1
        for train in (name for name in folders if "train" in map(SPLIT_WORDS.get, words_in(name))):
            if len(classes := set(tree.first_fork(f"{train}/")[1])) > 1:
                for other in set(folders) - {train}:
                    shared = classes.intersection(tree.first_fork(f"{other}/")[1])
                    likely |= len(shared) > 1 or not _HELD_OUT_WORDS.isdisjoint(words_in(other))
        if likely:
            raise SourceError(
                f"The folders of {self.root} ({some(folders)}) look like splits, but are not only train, val and "
                "test. Rename or move the others, or name each split's folder: source={'train': ..., 'val': ...}. "
                f"If they are classes, list them in data.source.classes. {suggest_source(self.root)}".rstrip()
            )

    def _runs(self, split: str, prefix: str, loose: int, names: list[str]) -> list[_ImageRun]:
        """A run for each class folder of a split, or one for all of it if its folders are no classes."""
        if not names or self.classes == [] or self.label_pattern:
            return [_ImageRun(split, None, prefix)]
        if self._has_default_classes and any(map(_NO_CLASS.fullmatch, names)) and (fix := suggest_source(self.root)):
            raise SourceError(
                f"{self.root} does not look like a folder for each class: its classes would be {some(names)}. {fix} "
                "If they are classes, list them in data.source.classes."
            )
        self._log_loose_images(loose, prefix)
        return [_ImageRun(split, name, f"{prefix}{name}/") for name in names]

    def _log_loose_images(self, loose: int, prefix: str) -> None:
        if loose:
            log.info("skipping %s beside the folders in %s, in no class", counted(loose, "image"), self.root / prefix)


def _pattern(label: Any) -> re.Pattern[str]:
    try:
        if (pattern := re.compile(label)).groups <= 1:
            return pattern
    except (re.error, TypeError):
        pass
    raise ConfigError(
        f"data.source.label cannot be {label!r}. Give a regular expression with at most one group, around the class."
    )


def _other_names() -> str:
    return ", ".join(name for name in config.shipped_names("source") if name not in ("image_folder", "splits"))
