"""Reads a source of image files as videos: each video file is one, and so is each folder of frames."""

import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.errors import SourceError, UnreadableError
from lightning_lazydata.fields.frames import Video
from lightning_lazydata.fields.sample import Array, Sample, digest
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.decoding.formats import EXTENSIONS
from lightning_lazydata.sources.decoding.video import VIDEOS, video_frames
from lightning_lazydata.sources.decoding.volumes import VolumeData
from lightning_lazydata.sources.folders.base import ARRAYS, ImageSource
from lightning_lazydata.sources.folders.image_folder import ImageFolder
from lightning_lazydata.sources.folders.paths import file_stamps
from lightning_lazydata.sources.joined import Joined

# For a folder of frames, this column has as JSON what its frames' rows hold, by column.
_FRAMES = "_frames"


class VideoFolder(ImageFolder):
    """Videos in a folder for each class. A video is a file, or a folder of its frames."""

    field_kinds: Mapping[str, str] = {"image": "clip"}


def as_videos(source: Source) -> Source:
    """The source with a sample for each video. Arrays and Datasets, whose samples are clips already, stay."""
    if isinstance(source, Joined):
        return source.with_parts(as_videos)
    return Videos(source) if isinstance(source, ImageSource) else source


class Videos(Source):
    """The videos among the files of another source."""

    def __init__(self, files: ImageSource) -> None:
        self.inner = files.with_kinds({"image": "clip"})
        self.root, self.preset, self.thread_safe = files.root, files.preset, files.thread_safe
        self.field_kinds, self.meaning = self.inner.field_kinds, getattr(files, "meaning", None)

    def with_kinds(self, kinds: Mapping[str, str]) -> "Videos":
        return Videos(self.inner.with_kinds(kinds))

    def identity(self) -> Any:
        return "videos", self.inner.identity()

    def decoding(self) -> dict[str, Any]:
        return self.inner.decoding()

    def place(self) -> str:
        return self.inner.place()

    @property
    def anchor(self) -> Path | None:
        return self.inner.anchor

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {} if row.get(_FRAMES) else self.inner.image_files(row)

    def scan(self) -> Index:
        index = self.inner.scan()
        if self._lists_images(paths := list(index.columns.get("_image", index.keys))):
            return self._gathered(index, paths)
        # A table may name each video's folder.
        anchor, files = self.inner.anchor, self.inner.files
        folders = {
            row: sorted((f"{path}/{name}" for name in files.images_in(anchor / path)), key=_in_number_order)
            for row, path in enumerate(paths)
            if anchor and not path.lower().endswith(VIDEOS) and (anchor / path).is_dir()
        }
        if not (anchor and folders):
            return index
        stamps, frames = np.array(index.columns["_stamp"]), [""] * len(index)
        for row, names in folders.items():
            stamps[row], frames[row] = _joint_stamp(file_stamps(anchor, names)), json.dumps({"_image": names})
        return Index.of_columns(index.columns | {"_stamp": stamps, _FRAMES: Texts.of(frames)}, index.meta)

    def _lists_images(self, paths: list[str]) -> bool:
        """Whether the files are single frames: images, or what a `loader` reads. A set of GIFs is a set of videos."""
        files, names = self.inner.files, list(map(str.lower, paths))
        frames = files.any_extension if files.loader else (*EXTENSIONS, *ARRAYS)
        are_images = all(name.endswith(frames) and not name.endswith(VIDEOS) for name in names)
        return are_images and not all(name.endswith(".gif") for name in names)

    def _gathered(self, frames: Index, paths: list[str]) -> Index:
        """The index with a row for each folder, which has the label and the split of its frames."""
        listed = defaultdict(list)
        for row in sorted(range(len(paths)), key=lambda row: _in_number_order(paths[row])):
            listed[paths[row].rpartition("/")[0] or "."].append(row)
        folders = {name: frames.take(np.array(rows)) for name, rows in listed.items()}
        for name, own in folders.items():
            for column, what in (("label", "label"), ("_split", "split")):
                if column in own.columns and len(np.unique(own.columns[column], axis=0)) > 1:
                    raise SourceError(
                        f"{self.place()}: the images in {name} are the frames of one video, but differ in their "
                        f"{what}. Give each video a folder of its own, or leave data.clip out."
                    )
        keys, index = Texts.of(folders), frames.take(np.array([rows[0] for rows in listed.values()]))
        columns: dict[str, Any] = {
            "key": keys,
            "_hash": hash_texts(keys),
            "_stamp": np.array([_joint_stamp(own.columns["_stamp"]) for own in folders.values()], np.uint64),
            _FRAMES: Texts.of(map(_as_json, folders.values())),
        }
        return Index.of_columns(index.columns | columns, index.meta)

    def read(self, row: Mapping[str, Any]) -> Sample:
        hasher = xxhash.xxh3_128()
        if row.get(_FRAMES):
            frames = functools.partial(self._frames_in_folder, row)
            for frame in frames():
                hasher.update(digest(frame))
        else:
            if not (path := self.inner.image_files(row).get("image")):
                raise UnreadableError("a video is read only from a file of its own; unpack it")
            if self.inner.files.loader:
                return {"image": VolumeData(self.inner.files.read(path.parent, path.name)).voxels()}
            frames = functools.partial(self._frames_in_file, path)
            with open_file(path) as file:
                hashlib.file_digest(file, lambda: hasher)  # type: ignore[call-overload]
        return {"image": Video(hasher.digest(), frames)}

    def _frames_in_file(self, path: Path) -> Iterator[Sample]:
        return ({"image": image} for image in video_frames(os.fspath(path), self.inner.color))

    def _frames_in_folder(self, row: Mapping[str, Any]) -> Iterator[Sample]:
        if not all((columns := json.loads(row[_FRAMES])).values()):
            raise UnreadableError("its folder has no frames")
        for values in zip(*columns.values(), strict=True):
            yield self.inner.read({**row, **dict(zip(columns, values, strict=True))})


def frame_keys(row: Mapping[str, Any], length: int) -> list[str]:
    """A key for each frame of a video: the video's own, and the frame's file name or number."""
    columns = json.loads(row.get(_FRAMES) or "{}")
    paths = columns.get("key") or columns.get("_image") or [f"{number:05d}" for number in range(length)]
    return [f"{row['key']}/{path.rpartition('/')[2]}" for path in paths]


def _joint_stamp(stamps: Array) -> Any:
    """A stamp that changes with any frame's, and with their order. It is 0, for unknown, if one of them is."""
    return mix(stamps, np.arange(len(stamps))).sum() * stamps.all()


def _in_number_order(path: str) -> list[str | int]:
    """A sort key by which frame2 comes before frame10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", path))]


def _as_json(frames: Index) -> str:
    """The key of each frame, and the paths of its other files."""
    paths = (name for name, column in frames.columns.items() if isinstance(column, Texts) and name.startswith("_"))
    return json.dumps({name: list(frames.columns[name]) for name in ("key", *paths)})
