"""The `yolo` source: a text file of boxes for each image, and a YAML file that names the classes and splits."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from lightning_lazydata import config
from lightning_lazydata.errors import MissingFileError, SourceError, log, some
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.box_index import BoxIndexBuilder, check_repeated_names
from lightning_lazydata.sources.annotated.boxes import DetectionSource
from lightning_lazydata.sources.annotated.corners import corners_of
from lightning_lazydata.sources.annotated.instances import Place
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import Loader
from lightning_lazydata.sources.folders.file_lists import moved_files
from lightning_lazydata.sources.folders.walk import entries
from lightning_lazydata.sources.labels.classes import Classes
from lightning_lazydata.sources.labels.parse import BACKGROUND, normalize_class_name
from lightning_lazydata.splits.names import SPLIT_WORD, SPLIT_WORDS

_USUAL_IMAGES = ("images/{split}", "{split}/images", "images", "{split}", ".")
_NAME_FILES = ("classes.txt", "obj.names", "labels/classes.txt")
_MOST_CLASSES = 100_000
_SAY_WHICH = "Set data.source.line_format to box to skip all that follows the box, or to polygon"


class Yolo(DetectionSource):
    """Images with boxes in YOLO's format. `root` is a folder in YOLO's layout, or its YAML file.

    `line_format` says what a line with more than four numbers after its class is: a `box` with extra columns, or a
    `polygon`. Left at `auto`, it is a pose if the YAML file has `kpt_shape`. With `masks`, polygons give masks.
    """

    line_format = "auto"

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        annotations: str | None = None,
        lists: str | bool | None = None,
        line_format: str = "auto",
        masks: bool | str = False,
        overlap: str | None = None,
        ignore_index: int | None = None,
        drawn_on: str = "auto",
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
    ) -> None:
        self._set_paths(root, images, annotations, lists)
        self._set_objects(classes, masks, overlap, ignore_index, "auto", drawn_on)
        self._set_files(color, bands, extensions, loader)
        self._set_options(line_format=config.one_of(line_format, ("auto", "box", "polygon"), "data.source.line_format"))

    def _has_keypoints(self) -> bool:
        return bool(self._pose_shape(*self._settings()))

    def flip_pairs(self) -> list[tuple[int, int]] | None:
        path, settings = self._settings()
        if not (shape := self._pose_shape(path, settings)) or "flip_idx" not in settings:
            return None
        order, positions = _whole_numbers(settings["flip_idx"]), list(range(shape[0]))
        if sorted(order) != positions or [order[other] for other in order] != positions:
            raise SourceError(
                f"{path}: flip_idx must give each of the {shape[0]} keypoints the position of its mirror image, as "
                "[0, 2, 1] does for a nose and two eyes. Correct it."
            )
        return [(one, other) for one, other in enumerate(order) if one < other]

    def scan(self) -> Index:
        path, settings = self._settings()
        declared = self._declared_names(path, settings)
        # Without names, the classes are named by their ids, up to the highest that is used.
        names = declared or [str(number) for number in range(_MOST_CLASSES)]
        form = "box" if "kpt_shape" in settings else self.line_format
        lines = _LabelLines(form, len(names), self._pose_shape(path, settings))
        builder, used, folder, files = BoxIndexBuilder(self), set[int](), str(self.anchor), list[str]()
        for split, places in self._places(path, settings).items():
            pairs = [pair for place, word in places for pair in self._pairs(place, word)]
            if not pairs:
                raise MissingFileError(f"{places[0][0]} holds no images. Correct {path or 'data.source.images'}.")
            found = [_label_file(folder, stem) for _, stem in pairs]
            if not (annotated := any(found)) and split != "test":
                raise MissingFileError(
                    f"{self.anchor}: no {split + ' ' if split else ''}image has a label file; {pairs[0][0]} looks for "
                    f"{pairs[0][1]}.txt. Set data.source.annotations to the folder that holds them."
                )
            files += found
            for (key, _), labels in zip(pairs, found, strict=True):
                builder.add_image(key, split, None, annotated, fractions=True)
                for line in lines.objects(os.path.join(folder, labels)) if labels else ():
                    place = line.place() if self.masks else ()
                    builder.add_box(names[line.kind], line.corners, points=line.points, place=place)
                    used.add(line.kind)
        lines.check_triangles()
        check_repeated_names((names[kind] for kind in sorted(used)), path or self.root)
        columns = {"_segmentation_file": files} if self.masks else {}
        return self._finished(builder.index(declared or names[: max(used, default=0) + 1], columns))

    def _read_segmentations(self, path: Path, places: Sequence[Place]) -> list[bytes]:
        lines = dict(paths.read_lines(path))
        return [msgspec.json.encode(list(map(float, lines.get(place.start, "").split()[1:]))) for place in places]

    def _pose_shape(self, path: Path | None, settings: dict[str, Any]) -> list[int] | None:
        """How many keypoints a line has and how many numbers for each, if the lines are read as poses."""
        if "kpt_shape" not in settings or self.line_format != "auto":
            return None
        if len(shape := _whole_numbers(settings["kpt_shape"])) != 2 or not shape[0] or shape[1] not in (2, 3):
            raise SourceError(f"{path}: kpt_shape must be the number of keypoints and 2 or 3, as in [17, 3]. Mend it.")
        return shape

    def _settings(self) -> tuple[Path | None, dict[str, Any]]:
        """The YAML file's path and content, if there is one."""
        if require(self.root).is_file():
            return self.root, _load(self.root)
        files = {Path(entry.path): _load(Path(entry.path)) for entry in entries(str(self.root), (".yaml", ".yml"))[0]}
        fitting = [(path, settings) for path, settings in files.items() if "names" in settings or "train" in settings]
        if len(fitting) > 1:
            raise SourceError(
                f"{self.root} has {some([path.name for path, _ in fitting])}. Give one of them as data.source.root."
            )
        fitting = fitting or [(path, settings) for path, settings in files.items() if settings.keys() == {"nc"}]
        fitting = fitting or [(path, {}) for path in files if path.stem in ("data", "dataset") and not files[path]]
        return fitting[0] if fitting else (None, {})

    def _declared_names(self, path: Path | None, settings: dict[str, Any]) -> list[str]:
        """The name of each class id, from the YAML file, a file of names, `classes`, or else the number `nc`."""
        names, (count,) = settings.get("names"), _whole_numbers([settings.get("nc")]) or [0]
        if not names and (file := next(filter(Path.is_file, (self.anchor / name for name in _NAME_FILES)), None)):
            names = list(filter(str.strip, paths.read_text(file).splitlines()))
        elif not names:
            names = [name for name in self.classes or () if name != BACKGROUND]
        if isinstance(names, dict):
            names = [names.get(str(number)) for number in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
            raise SourceError(f"{path}: names must be a list of names, or give one for each id from 0 on. Correct it.")
        if names and count not in (0, len(names)):
            log.info("%s has nc: %d, but its %d names are the classes", path, count, len(names))
        if path and not (names or count) and (not settings or "names" in settings):
            raise SourceError(f"{path} names no classes. Give their names there, or in data.source.classes.")
        return list(map(normalize_class_name, names)) or list(map(str, range(count)))

    def _places(self, path: Path | None, settings: dict[str, Any]) -> dict[str, list[tuple[Path, str]]]:
        """Each split's folders and list files, with the word that `{split}` stands for."""
        unset = ("", "null", "~", list[str]())
        given = {split: settings[word] for word, split in SPLIT_WORDS.items() if settings.get(word, "") not in unset}
        if self.images or not given:
            template, words = self._image_folders(_USUAL_IMAGES)
            return {split: [(paths.fill_path(self.anchor, template, word), word)] for split, word in words.items()}
        places: dict[str, list[tuple[Path, str]]] = {}
        for split, entry in given.items():
            try:
                named = [self._find(path, settings, split, e) for e in (entry if isinstance(entry, list) else [entry])]
            except MissingFileError as error:
                # Roboflow names a test folder even where it exports none.
                if split != "test" or len(given) == 1:
                    raise
                log.info("%s Until then it is left out", str(error))
                continue
            own = [(place, place.parent.name if place.name == "images" else place.stem) for place in named]
            if same := next((other for other in places if places[other] == own), None):
                log.info("%s gives the same images for %s and %s, so they count as %s only", path, same, split, same)
            else:
                places[split] = own
        return places

    def _find(self, path: Path | None, settings: dict[str, Any], split: str, entry: Any) -> Path:
        """The existing folder or list file that an entry of the YAML file stands for."""
        # Published files keep the `path` of their maker's machine, and Roboflow's start each split with `../`.
        name, top = paths.normalize_path(str(entry)), paths.normalize_path(str(settings.get("path") or "."))
        places = [paths.fill_path(self.anchor, p) for p in (os.path.join(top, name), name.removeprefix("../"), name)]
        # A path from another machine is found by its end, as long as that says which split it is.
        parts = name.split("/")
        ends = ("/".join(parts[first:]) for first in range(1, len(parts)))
        places += [paths.fill_path(self.anchor, end) for end in ends if re.search(SPLIT_WORD, end)]
        if found := next((place for place in places if place.exists()), None):
            return found
        raise MissingFileError(f"{path} gives {entry!r} for {split}, but {places[0]} does not exist. Correct it there.")

    def _pairs(self, place: Path, word: str) -> Iterator[tuple[str, str]]:
        """The key of each image in a folder or list file, and the path of its labels from the root, less `.txt`."""
        given = self.annotations and paths.key_prefix(self.anchor, paths.fill_path(self.anchor, self.annotations, word))
        if place.is_file():
            above = paths.key_prefix(self.anchor, place.parent)
            lines = (paths.normalize_path(line) for _, line in paths.read_lines(place))
            keys = [line if os.path.isabs(line) else paths.normalize_path(above + line) for line in lines]
            moved = moved_files(self.anchor, keys, self.files.any_extension, place)
            named = [(moved.get(key, key), moved.get(key, key).rpartition("/")[2]) for key in keys]
        else:
            prefix = paths.key_prefix(self.anchor, place)
            named = [(prefix + name, name) for name in self.files.images_in(place)]
        is_folder = functools.cache(lambda path: (self.anchor / path).is_dir())
        for key, name in named:
            before, images, after = f"/{key}".rpartition("/images/")
            usual = labels + after if images and is_folder(labels := f"{before}/labels/"[1:]) else key
            yield key, self.files.stem(usual if given is None else given + name)


def _label_file(folder: str, stem: str) -> str:
    """The path of a label file from the folder, or "" if there is none."""
    return next((path for path in (f"{stem}.txt", f"{stem}.TXT") if os.path.isfile(os.path.join(folder, path))), "")


def _load(path: Path) -> dict[str, Any]:
    try:
        # Every value stays text, so that a class may be named `no` or `010`.
        with paths.reading(path):
            settings = yaml.load(paths.read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SourceError(f"{path} is not valid YAML. Mend it.\n{error}") from error
    return settings if isinstance(settings, dict) else {}


def _whole_numbers(value: Any) -> list[int]:
    """A list of numbers in the YAML file, or an empty one if it is anything else."""
    whole = isinstance(value, list) and all(re.fullmatch(r"[0-9]{1,5}", str(item)) for item in value)
    return list(map(int, value)) if whole else []


class _Object(NamedTuple):
    """What a line of a label file says."""

    line: int
    kind: int
    corners: Sequence[float]
    #: x, y and visibility for each keypoint.
    points: Sequence[float] = ()
    polygon: Sequence[float] = ()

    def place(self) -> Place:
        return Place.of(self.line, msgspec.json.encode(self.polygon)) if self.polygon else Place()


class _LabelLines:
    """Parses the label files of one source. `form` is its `line_format`, and `classes` their number.

    With `pose`, which is the `kpt_shape`, keypoints follow each box.
    """

    def __init__(self, form: str, classes: int, pose: Sequence[int] | None) -> None:
        self._form, self._classes, self._pose = form, classes, pose
        # Six numbers may be a triangle, or a box with its confidence and its track. Other lines tell which.
        self._has_polygons, self._first_six = False, ""

    def objects(self, path: str) -> Iterator[_Object]:
        """The object on each line. A polygon's box is the one around it."""
        for number, line in paths.read_lines(path):
            try:
                kind, *values = map(float, line.split()[: 5 if self._form == "box" else None])
            except ValueError:
                kind, values = 0, []
            if problem := self._problem(kind, values):
                raise SourceError(f"{path}, line {number}: {line[:80]!r} {problem}.")
            if len(values) == 4:
                points = self._keypoints(line, f"{path}, line {number}", *self._pose) if self._pose else ()
                yield _Object(number, int(kind), corners_of(values, "cxcywh"), points)
                continue
            if len(values) == 6:
                self._first_six = self._first_six or f"{path}, line {number}: {line[:80]!r}"
            self._has_polygons |= len(values) > 6
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            yield _Object(number, int(kind), corners, polygon=values)

    @staticmethod
    def _keypoints(line: str, where: str, count: int, width: int) -> Sequence[float]:
        """The keypoints after a line's box. Where the file has no visibility, all are visible but those at 0, 0."""
        with contextlib.suppress(ValueError):
            values = list(map(float, line.split()[5:])) or [0] * count * width
            pairs = list(zip(values[::width], values[1::width], strict=True))
            if len(values) == count * width and all(-1 <= x <= 2 and -1 <= y <= 2 for x, y in pairs):
                return values if width == 3 else [v for x, y in pairs for v in (x, y, 2 if x or y else 0)]
        raise SourceError(
            f"{where}: {line[:80]!r} does not end in {count} keypoints of {width} numbers, in fractions of the image, "
            "as kpt_shape says. Correct it, or set data.source.line_format=box to read only the boxes."
        )

    def check_triangles(self) -> None:
        """Raises if lines were read as triangles, and no line is surely a polygon."""
        if self._form == "auto" and self._first_six and not self._has_polygons:
            raise SourceError(f"{self._first_six} may be a triangle, or a box with two extra columns. {_SAY_WHICH}.")

    def _problem(self, kind: float, values: list[float]) -> str | None:
        """What is wrong with a line of a label file, if anything."""
        if len(values) < 4 or len(values) % 2 or math.isnan(sum(values)):
            more = f". {_SAY_WHICH}" if len(values) > 4 and self._form == "auto" else ""
            return f"is not a class id and 4 numbers. Write it as: 0 0.5 0.5 0.2 0.1{more}"
        if not (0 <= kind < self._classes and kind == int(kind)):
            return f"has a class id that is not one of 0 to {self._classes - 1}. Correct it, or name that class"
        if self._form == "auto" and 2 in values[6::3]:
            return "has the visibility of keypoints, so it is no polygon. Give kpt_shape in the YAML file"
        is_box = min(values[:4]) >= -1 and max(values[:4]) <= 2
        if self._form == "auto" and is_box and any(v.is_integer() and v not in (0, 1) for v in values[4:]):
            return f"has a number such as a track's id after its box, so it is no polygon. {_SAY_WHICH}"
        if min(values) < -1 or max(values) > 2:
            return "is not in fractions of the image. Divide by its width and height"
        return None
