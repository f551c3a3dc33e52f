"""`root/class/**/image`, with or without split folders above the classes."""

import array
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import MissingFileError, SourceError, counted, some, warn
from lightning_lazydata.index import NO_LABEL, Index, Texts
from lightning_lazydata.sample import Sample
from lightning_lazydata.sources.base import Source, class_names, file_stamp, require, settle_classes
from lightning_lazydata.sources.decode import COLORS, EXTENSIONS, ImageFile
from lightning_lazydata.sources.walk import SPLIT_FOLDERS, entries, holds_images, walk


@dataclass
class _Run:
    """Images that follow one another in the index and share a split and a class."""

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
        with open(os.path.join(self.root, row["key"]), "rb", buffering=0) as file:
            return {"image": ImageFile(file.readall(), self.color)}

    def scan(self) -> Index:
        if not require(self.root).is_dir():
            raise SourceError(f"data.source.root: {self.root} is a file. Give a folder, or choose another data/source.")
        splits = self._split_folders()
        runs = [
            run
            for split, folder in splits.items() or [("the root", "")]
            for run in self._runs(split, f"{folder}/" if folder else "")
        ]
        stamps = array.array("Q")

        def keys() -> Iterator[str]:
            for run in runs:
                for key, entry in walk(os.path.join(self.root, run.prefix), run.prefix):
                    stamps.append(file_stamp(entry))
                    run.count += 1
                    yield key

        texts = Texts.of(keys())
        if not len(texts):
            raise MissingFileError(
                f"data.source.root: {self.root} holds no images. Point it at a folder of {', '.join(EXTENSIONS)} files."
            )
        found = {
            split: [run.name for run in runs if run.split == split and run.name] for split in {r.split for r in runs}
        }
        classes = settle_classes(dict(sorted(found.items())), self.classes, self.root)
        ids = {name: number for number, name in enumerate(classes)}
        labels = np.repeat([ids[run.name] if run.name else NO_LABEL for run in runs], [run.count for run in runs])
        return Index(
            texts,
            labels=labels if any(found.values()) else None,
            classes=classes,
            splits=(split for run in runs for split in itertools.repeat(run.split, run.count)) if splits else None,
            stamps=stamps,
        )

    def _contents(self, prefix: str) -> tuple[int, list[str]]:
        """How many images lie directly in a folder, and its subfolders that hold any."""
        files, folders = entries(os.path.join(self.root, prefix))
        return len(files), [folder.name for folder in folders if holds_images(folder.path)]

    def _split_folders(self) -> dict[str, str]:
        loose, folders = self._contents("")
        named = [name for name in folders if name.lower() in SPLIT_FOLDERS]
        if others := [name for name in folders if name not in named]:
            # `train` is also a vehicle, so among other folders these names are classes, unless classes lie below them.
            below = [set(self._contents(name)[1]) for name in named]
            if self.classes is None and len(named) > 1 and set.intersection(*below):
                raise SourceError(
                    f"{self.root} has the split folders {some(named)}, and also images in {some(others)}. Move those "
                    "away, or name each split's folder: source={'train': ..., 'val': ...}. If all of them are "
                    "classes, list them in data.source.classes."
                )
            return {}
        if not named or (self.classes is not None and set(named) <= set(self.classes)):
            return {}
        splits: dict[str, str] = {}
        for name in named:
            if (first := splits.setdefault(SPLIT_FOLDERS[name.lower()], name)) != name:
                raise SourceError(f"{self.root} has both {first} and {name}, which are one split. Merge them.")
        self._pass_over(loose, "")
        return {split: splits[split] for split in ("train", "val", "test") if split in splits}

    def _runs(self, split: str, prefix: str) -> list[_Run]:
        loose, names = self._contents(prefix)
        if not names:
            return [_Run(split, None, prefix)]
        self._pass_over(loose, prefix)
        return [_Run(split, name, f"{prefix}{name}/") for name in names]

    def _pass_over(self, loose: int, prefix: str) -> None:
        if loose:
            warn(f"Passing over {counted(loose, 'image')} beside the folders in {self.root / prefix}, in no class.")
