"""The `labelme` source: a JSON file of shapes for each image, as labelme and AnyLabeling write it."""

import base64
import math
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lightning_lazydata.errors import MissingFileError, SourceError, UnreadableError, counted, log, some
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.box_index import BoxIndexBuilder
from lightning_lazydata.sources.annotated.boxes import DetectionSource
from lightning_lazydata.sources.annotated.corners import crowd_of
from lightning_lazydata.sources.annotated.instances import Bitmap, Place
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.walk import walk
from lightning_lazydata.sources.json_text import decode_json
from lightning_lazydata.sources.labels.parse import BACKGROUND, normalize_class_name
from lightning_lazydata.splits.path_ends import is_foreign

_USUAL_IMAGES = ("images/{split}", "{split}/images", "{split}")
# The two labels that labelme keeps for itself.
_BACKGROUND, _IGNORE = "_background_", "__ignore__"
_POLYGONS = (None, "polygon", "oriented_rectangle", "rotation", "quadrilateral")
_NO_AREA = ("point", "points", "line", "linestrip")
_CIRCLE = np.linspace(0, 2 * np.pi, 128, endpoint=False)


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    #: A PNG in base64, for the type `mask`.
    mask: bytes | None = None
    flags: dict[str, Any] | None = None
    difficult: Any = None

    @property
    def has_area(self) -> bool:
        return self.shape_type not in _NO_AREA and len(self.points) >= (3 if self.shape_type in _POLYGONS else 1)


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape] | None = None
    image_path: str | None = None
    image_data: str | None = None
    image_width: int | None = None
    image_height: int | None = None


class Labelme(DetectionSource):
    """Images with labelme's shapes, as boxes, as instance masks, or with `masks="classes"` as one mask of classes.

    `root` has the images with their JSON files beside them, at any depth. Shapes of one label and `group_id` are one
    instance. `overlap="planes"` gives a plane for each class, and `ignore_index` is the id of `__ignore__`.
    """

    def _parse_classes(self, classes: Any) -> list[str] | None:
        names = super()._parse_classes(classes)
        return names and [name for name in names if name not in (_BACKGROUND, _IGNORE)]

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {} if _is_json(row["key"]) else super().image_files(row)

    def _photo(self, key: str) -> bytes:
        if _is_json(key):
            return base64.b64decode(_parse(self.anchor / key).image_data or "")
        return super()._photo(key)

    def scan(self) -> Index:
        if not require(self.root).is_dir():
            raise SourceError(f"data.source.root: {self.root} is a file. Give the folder of labelme's JSON files.")
        # A lone folder such as `test`, beside others, is not all of the data.
        usual = [place for place in _USUAL_IMAGES if "train" in paths.find_splits(self.root, place)]
        template, words = self._image_folders([*usual, "."])
        builder, files, skipped = BoxIndexBuilder(self), list[str](), 0
        for split, word in words.items():
            folder = paths.fill_path(self.root, self.annotations or template, word)
            photos = _Photos(self, paths.fill_path(self.root, template, word))
            before, prefix = len(files), paths.key_prefix(self.root, folder)
            for name in (prefix + own for own in walk(require(folder, "data.source.annotations"), (".json",))):
                if (file := _parse(self.root / name)).shapes is not None:
                    builder.add_image(photos.take(name, file), split, (file.image_width, file.image_height))
                    self._add_shapes(builder, file.shapes, self.root / name)
                    files.append(name)
                    skipped += sum(not shape.has_area for shape in file.shapes)
            if len(files) == before and split != "test":
                raise MissingFileError(
                    f"{folder} has no JSON file with labelme's shapes. Set data.source.annotations to their folder."
                )
            for key in photos.untaken:
                builder.add_image(key, split, None, annotated=False)
                files.append("")
        if skipped:
            log.info("%s: skipping %s with no area: points and lines", self.root, counted(skipped, "shape"))
        return self._finished(builder.index(columns={"_segmentation_file": files} if self.masks else {}))

    def _add_shapes(self, builder: BoxIndexBuilder, shapes: Sequence[_Shape], path: Path) -> None:
        for number, (name, corners, crowd, segmentation) in enumerate(self._instances(shapes, path)):
            place = Place.of(number, segmentation) if self.masks else ()
            if name not in (_BACKGROUND, _IGNORE):
                builder.add_box(name, corners, crowd, place=place)
            elif self.masks == "classes" and name == _IGNORE:
                builder.add_shape_to_ignore(corners, place, path)
            elif self.masks == "classes":
                builder.add_box(BACKGROUND, corners, place=place)

    def _instances(self, shapes: Sequence[_Shape], path: Path) -> Iterator[tuple[str, Sequence[float], int, bytes]]:
        """The class, corners, crowd value and segmentation of each instance: the shapes of a label and `group_id`."""
        groups = defaultdict(list)
        for number, shape in enumerate(shapes):
            if not (name := normalize_class_name(str(shape.label))):
                raise SourceError(f"{path} has a shape with no label. Give it its class.")
            # In a mask of classes, each shape keeps its turn to be painted.
            alone = shape.group_id is None or self.masks == "classes"
            if shape.has_area:
                groups[name, number if alone else str(shape.group_id)].append(shape)
        for (name, _), group in groups.items():
            outlines, parts = zip(*(_outline(shape, path) for shape in group), strict=True)
            points = np.concatenate(outlines)
            crowd = max(crowd_of({"difficult": shape.difficult} | (shape.flags or {})) for shape in group)
            yield name, (*points.min(axis=0), *points.max(axis=0)), crowd, msgspec.json.encode(parts)

    def _read_segmentations(self, path: Path, places: Sequence[Place]) -> list[bytes]:
        texts = [segmentation for *_, segmentation in self._instances(_parse(path).shapes or (), path)]
        return [texts[place.start] for place in places if place.start < len(texts)]


class _Photos:
    """The images below a folder, each of which one JSON file may take."""

    def __init__(self, source: Labelme, folder: Path) -> None:
        self._root, prefix = source.root, paths.key_prefix(source.root, folder)
        self.untaken = dict.fromkeys(prefix + name for name in source.files.images_in(folder))
        self._by_stem = defaultdict[str, list[str]](list)
        for key in self.untaken:
            stem = source.files.stem(key)
            self._by_stem[stem].append(key)
            self._by_stem[f"*/{posixpath.basename(stem)}"].append(key)

    def take(self, name: str, file: _File) -> str:
        """The key of a JSON file's image. Its own name counts before `imagePath`, which renaming leaves behind."""
        written, stem = paths.normalize_path(file.image_path or ""), paths.stem(name)
        named = paths.normalize_path(posixpath.join(posixpath.dirname(name), written))
        is_there = (not is_foreign(named) or paths.stem(named) in self._by_stem) and (self._root / named).is_file()
        elsewhere = [named] if is_there else self._by_stem.get(f"*/{posixpath.basename(stem)}", [])
        found = self._by_stem.get(stem, elsewhere)
        if len(found) > 1:
            found = [key for key in found if posixpath.basename(key) == posixpath.basename(written)] or found
        if len(found) > 1:
            raise SourceError(f"{self._root / name} could be for {some(found)}. Correct its imagePath.")
        if not found and not file.image_data:
            raise MissingFileError(
                f"{self._root / name} is for {written}, which does not exist. Set data.source.images to the folder "
                "of the images, or remove the JSON file."
            )
        self.untaken.pop(key := found[0] if found else name, None)
        return key


def _is_json(key: str) -> bool:
    """Whether a sample's image is in its JSON file, since it has no file of its own."""
    return key.lower().endswith(".json")


def _outline(shape: _Shape, path: Path) -> tuple[Any, Bitmap | list[float]]:
    """Points around a shape, and the shape as a part of a segmentation."""
    points = np.array(shape.points)
    if shape.shape_type == "mask" and shape.mask:
        try:
            x, y = points.min(axis=0).astype(int).tolist()
            return (bitmap := Bitmap(x, y, shape.mask)).corners(), bitmap
        except UnreadableError as error:
            raise SourceError(f"{path}: the mask of a {shape.label} is {error}. Draw it again.") from error
    if shape.shape_type == "rectangle":
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    elif shape.shape_type == "circle":
        points = points[0] + math.dist(points[0], points[-1]) * np.stack([np.cos(_CIRCLE), np.sin(_CIRCLE)], axis=1)
    elif shape.shape_type not in _POLYGONS:
        raise SourceError(f"{path} has a {shape.shape_type!r} that cannot be read. Draw it as a polygon.")
    return points, points.round(6).ravel().tolist()


def _parse(path: Path) -> _File:
    """A JSON file. One that is not labelme's has no `shapes`."""
    text = paths.read_text(path)
    if '"shapes"' not in text and text.rstrip().endswith(("}", "]")):
        return _File()
    try:
        return decode_json(msgspec.json.Decoder(_File, strict=False).decode, text.encode())
    except msgspec.DecodeError as error:
        raise SourceError(f"{path} is not labelme's JSON: {error}. Mend it, or save it again.") from error
