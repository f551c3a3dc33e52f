"""The `image_folder` source: `root/class/**/image`, with or without split folders above the classes."""

import array
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.core.index import Index, Texts
from lightning_lazydata.core.sample import Sample
from lightning_lazydata.errors import MissingFileError, SourceError, counted, some, warn
from lightning_lazydata.sources.base import Source, class_names, file_stamp, require, settle_classes
from lightning_lazydata.sources.decode import COLORS, EXTENSIONS, ImageFile
from lightning_lazydata.sources.guess import suggest_source
from lightning_lazydata.sources.labels import class_ids
from lightning_lazydata.sources.paths import read_image, words_in
from lightning_lazydata.sources.walk import by_folder, entries, holds_images
from lightning_lazydata.splits.names import LABELLED_SPLITS, SPLIT_FOLDERS, SPLIT_WORDS

_HELD_OUT_WORDS = {"eval", *(word for word, split in SPLIT_WORDS.items() if split != "train")}
# Image folders of annotated data sets, such as `JPEGImages` and `train2017`, which are unlikely to be classes.
_NO_CLASS = re.compile(r"(jpeg|train_|test_)?images|(train|val|test)\d{4}", re.IGNORECASE)


@dataclass
class _ImageRun:
    """Consecutive images of the index that share a split and a class (`name`), below the folder `prefix`."""

    split: str
    name: str | None
    prefix: str
    count: int = 0


class ImageFolder(Source):
    """Images in a folder for each class. A folder without classes is unlabelled data."""

    preset = "imagenet"
    thread_safe = True
    root: Path

    def __init__(self, root: str | Path, *, classes: Sequence[str] | None = None, color: str = "rgb") -> None:
        self.root = config.absolute(root, "data.source.root")
        self.classes = class_names(classes)
        self.color = config.one_of(color, COLORS, "data.source.color")

    def decoding(self) -> dict[str, Any]:
        return {"color": self.color}

    def read(self, row: Mapping[str, Any]) -> Sample:
        return {"image": ImageFile(read_image(self.root, row["key"]), self.color)}

    def scan(self) -> Index:
        if not require(self.root).is_dir():
            fix = suggest_source(self.root) or f"Or choose another data/source: {_other_names()}."
            raise SourceError(f"data.source.root: {self.root} is a file. Give a folder of images. {fix}")
        top = self._contents("")
        if splits := self._split_folders(*top):
            runs = [
                run for split, name in splits.items() for run in self._runs(split, f"{name}/", *self._contents(name))
            ]
        else:
            runs = self._runs("the root", "", *top)
        stamps = array.array("Q")

        def keys() -> Iterator[list[str]]:
            for run in runs:
                for prefix, files in by_folder(os.path.join(self.root, run.prefix), run.prefix, root=self.root):
                    stamps.extend([file_stamp(entry.path) for entry in files])
                    run.count += len(files)
                    yield [prefix + entry.name for entry in files]

        texts = Texts.of(itertools.chain.from_iterable(keys()))
        if not len(texts):
            fix = suggest_source(self.root) or (
                f"Point it at a folder of {', '.join(EXTENSIONS)} files, or choose another data/source: "
                f"{_other_names()}."
            )
            raise MissingFileError(f"data.source.root: {self.root} holds no images. {fix}")
        if self.classes is None and not any(run.name for run in runs) and (fix := suggest_source(self.root)):
            warn(f"{self.root} is read without labels. {fix} If you want none, set data.source.classes=[].")
        found = {
            split: [run.name for run in runs if run.split == split and run.name] for split in {r.split for r in runs}
        }
        classes = settle_classes(dict(sorted(found.items())), self.classes, self.root)
        labels = np.repeat(class_ids((run.name for run in runs), classes), [run.count for run in runs])
        return Index(
            texts,
            labels=labels if any(found.values()) else None,
            classes=classes,
            splits=(split for run in runs for split in itertools.repeat(run.split, run.count)) if splits else None,
            stamps=stamps,
        )

    def _contents(self, prefix: str) -> tuple[int, list[str]]:
        """How many images lie directly in a folder, and its subfolders that hold any."""
        here = (self.root / prefix).resolve()
        files, folders = entries(os.path.join(self.root, prefix))
        # A link back up the tree would make a class of every image.
        inside = (entry for entry in folders if not (entry.is_symlink() and here.is_relative_to(Path(entry).resolve())))
        return len(files), [entry.name for entry in inside if holds_images(entry.path)]

    def _split_folders(self, loose: int, folders: list[str]) -> dict[str, str]:
        """Each split's folder, if the root's folders are splits and not classes. `loose` counts images beside them."""
        named = [name for name in folders if name.lower() in SPLIT_FOLDERS]
        if len(named) < len(folders):
            if self.classes is None:
                self._check_are_classes(folders, named)
            return {}
        if not named or (loose and self.classes == []) or set(named) <= set(self.classes or ()):
            return {}
        splits: dict[str, str] = {}
        for name in named:
            if (first := splits.setdefault(SPLIT_FOLDERS[name.lower()], name)) != name:
                raise SourceError(f"{self.root} has both {first} and {name}, which are one split. Merge them.")
        self._warn_of_loose_images(loose, "")
        return {split: splits[split] for split in LABELLED_SPLITS if split in splits}

    def _check_are_classes(self, folders: list[str], named: list[str]) -> None:
        """Raises if the folders look like splits with unusual names. `train` alone may be a class: the vehicle."""
        likely = len(named) > 1
        for train in (name for name in folders if "train" in map(SPLIT_WORDS.get, words_in(name))):
            if len(classes := set(self._contents(train)[1])) > 1:
                others = (name for name in folders if name != train)
                likely |= any(
                    _HELD_OUT_WORDS & words_in(n) or len(classes & {*self._contents(n)[1]}) > 1 for n in others
                )
        if likely:
            raise SourceError(
                f"The folders of {self.root} ({some(folders)}) look like splits, but are not only train, val and "
                "test. Rename or move the others, or name each split's folder: source={'train': ..., 'val': ...}. "
                f"If they are classes, list them in data.source.classes. {suggest_source(self.root)}".rstrip()
            )

    def _runs(self, split: str, prefix: str, loose: int, names: list[str]) -> list[_ImageRun]:
        if not names or self.classes == []:
            return [_ImageRun(split, None, prefix)]
        if self.classes is None and any(map(_NO_CLASS.fullmatch, names)) and (fix := suggest_source(self.root)):
            raise SourceError(
                f"{self.root} does not look like a folder for each class: its classes would be {some(names)}. {fix} "
                "If they are classes, list them in data.source.classes."
            )
        self._warn_of_loose_images(loose, prefix)
        if len(names) == 1 and self.classes is None and len(below := self._contents(prefix + names[0])[1]) > 1:
            warn(
                f"{self.root / prefix} has the one class {names[0]!r}, with the folders {some(below)} in it. If those "
                f"are the classes or splits, give {self.root / prefix / names[0]} as the root."
            )
        return [_ImageRun(split, name, f"{prefix}{name}/") for name in names]

    def _warn_of_loose_images(self, loose: int, prefix: str) -> None:
        if loose:
            warn(f"Passing over {counted(loose, 'image')} beside the folders in {self.root / prefix}, in no class.")


def _other_names() -> str:
    return ", ".join(name for name in config.shipped_names("source") if name not in ("image_folder", "splits"))
