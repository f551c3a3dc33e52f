"""The source behind `source={"predict": "a.jpg"}` and `source={"predict": ["a.jpg", "b.jpg"]}`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import some
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import Source, file_stamp, require
from lightning_lazydata.sources.decoding.video import VIDEOS
from lightning_lazydata.sources.decoding.volumes import NIFTI
from lightning_lazydata.sources.folders.base import FileOptions, ImageSource, parse_extensions
from lightning_lazydata.sources.joined import Joined

FILE_OPTIONS = ("color", "bands", "extensions", "loader")


class ImageFiles(ImageSource):
    """Image files with no labels, in the given order. A key is the path as it was given."""

    preset = "imagenet"
    thread_safe = True

    def __init__(self, files: Sequence[str | os.PathLike[str]], color: str = "rgb", **options: Any) -> None:
        self._keys = [os.fspath(file) for file in files]
        self._files = [config.absolute(file, "data.source.predict") for file in files]
        self._set_files(color, **options)

    def place(self) -> str:
        return some([str(file) for file in self._files], 1)

    def some_paths(self) -> list[Path]:
        return self._files

    def scan(self) -> Index:
        stamps = [file_stamp(require(file, "data.source.predict")) for file in self._files]
        return Index(self._keys, stamps=stamps, columns={"_number": range(len(self._keys))})

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {"image": self._files[row["_number"]]}

    def read(self, row: Mapping[str, Any]) -> Sample:
        file = self._files[row["_number"]]
        return {"image": self._image(self.files.read(file.parent, file.name), row)}


def names_images(paths: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether these are all paths of image files, to go by their extensions and those in `options`."""
    extensions = FileOptions(extensions=parse_extensions(options.get("extensions"))).any_extension + NIFTI + VIDEOS
    return bool(paths) and all(
        isinstance(path, str | os.PathLike)
        and os.fspath(path).lower().endswith(extensions)
        and not config.absolute(path, "data.source.predict").is_dir()
        for path in paths
    )


def file_options(source: object) -> dict[str, Any]:
    """The source's `color`, `bands`, `extensions` and `loader`, where they differ from the defaults."""
    options = {"color": color_of(source), **vars(files_of(source))}
    return {name: options[name] for name in FILE_OPTIONS if options[name] not in (None, "rgb")}


def files_of(source: object) -> FileOptions:
    """How a source reads its image files, or for several sources the first."""
    first = source.parts[0][0] if isinstance(source, Joined) else source
    return first.files if isinstance(first, ImageSource) else FileOptions()


def color_of(source: object) -> str | None:
    """The `color` in which a source decodes files, or for several sources the first's. None if it decodes none."""
    color = source.decoding().get("color") if isinstance(source, Source) else None
    return color[0] if isinstance(color, list) else color
