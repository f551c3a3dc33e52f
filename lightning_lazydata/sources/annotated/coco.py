"""The `coco` source: boxes, keypoints if there are any, and masks if they are asked for, from COCO's JSON."""

import codecs
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, log, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.index import IGNORED_BOX, Index
from lightning_lazydata.sources.annotated.box_index import BoxIndexBuilder, check_repeated_names
from lightning_lazydata.sources.annotated.boxes import DetectionSource
from lightning_lazydata.sources.annotated.corners import (
    BOX_FORMATS,
    around_rotated,
    box_format_option,
    corners_of,
    crowd_of,
    is_set,
    refuse_rotation,
)
from lightning_lazydata.sources.annotated.flip_pairs import pairs_by_name
from lightning_lazydata.sources.annotated.instances import Place
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import Loader
from lightning_lazydata.sources.folders.file_lists import moved_files
from lightning_lazydata.sources.json_text import decode_json
from lightning_lazydata.sources.labels.cells import ANY_NUMBER
from lightning_lazydata.sources.labels.classes import Classes
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.splits.names import SPLIT_WORD

_USUAL_ANNOTATIONS = (
    *("annotations/instances_{split}.json", "annotations/{split}.json", "{split}/_annotations.coco.json"),
    *("{split}.json", "annotations/instances_default.json", "_annotations.coco.json", "annotations.json"),
)

_Name = Annotated[str, msgspec.Meta(max_length=32_768)]
_Id = int | _Name
_T = TypeVar("_T")
# Tools write a missing segmentation as null, [], [[]] or {}, none of which has a digit.
_DIGIT = re.compile(rb"\d")
# detectron2's `BoxMode`, in the order of its numbers: the `box_format` of each, and whether it is in fractions.
_BOX_MODES = {
    "xyxy_abs": ("xyxy", False),
    "xywh_abs": ("xywh", False),
    "xyxy_rel": ("xyxy", True),
    "xywh_rel": ("xywh", True),
    "xywha_abs": ("cxcywha", False),
}
_MARKS = {**_BOX_MODES, **{str(number): mode for number, mode in enumerate(_BOX_MODES.values())}}
_MARKS |= {name: (name, False) for name in BOX_FORMATS} | {"coco": ("xywh", False), "pascal_voc": ("xyxy", False)}


# Only these fields are parsed. The polygons that make up most of a file stay text, which is not even copied.
class _CocoImage(msgspec.Struct, gc=False):
    id: _Id
    file_name: _Name
    width: int | None = None
    height: int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: Annotated[tuple[float, ...], msgspec.Meta(min_length=4, max_length=5)]
    bbox_mode: _Id | None = None
    bbox_format: _Id | None = None
    ignore: Any = None
    rotation: Any = None
    angle: Any = None
    theta: Any = None
    #: CVAT's, among which is a box's rotation.
    attributes: Any = None
    iscrowd: bool | float | None = False
    area: Any = None
    keypoints: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct, gc=False):
    id: _Id
    name: _Id


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_Annotation] | None = None
    categories: list[_Category] = []
    bbox_format: _Id | None = None
    info: Any = None


class _Skeleton(msgspec.Struct):
    keypoints: tuple[_Id, ...] | None = None


class _Skeletons(msgspec.Struct):
    categories: list[_Skeleton] = []


class Coco(DetectionSource):
    """Images with boxes in COCO's format. `root` is a folder in COCO's layout, or one JSON file.

    With `masks`, each box also has the mask of its `segmentation`. `box_format` is for a file whose boxes are not x, y,
    width and height, and that does not say so.
    """

    box_format: str | None = None

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        annotations: str | None = None,
        lists: str | bool | None = None,
        box_format: str | None = None,
        masks: bool | str = False,
        overlap: str | None = None,
        ignore_index: int | None = None,
        fractions: bool = False,
        drawn_on: str = "auto",
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
    ) -> None:
        super().__init__(
            root,
            images=images,
            annotations=annotations,
            lists=lists,
            masks=masks,
            overlap=overlap,
            ignore_index=ignore_index,
            fractions=fractions,
            drawn_on=drawn_on,
            classes=classes,
            color=color,
            bands=bands,
            extensions=extensions,
            loader=loader,
        )
        self._set_options(box_format=box_format_option(box_format))

    def _has_keypoints(self) -> bool:
        return bool(re.search(rb'"keypoints"\s*:\s*\[\s*[^\s\]]', _mapped(next(iter(self._files().values())))))

    def flip_pairs(self) -> list[tuple[int, int]] | None:
        path = next(iter(self._files().values()))
        skeletons = {category.keypoints for category in _parse(path, _Skeletons).categories}
        found = {tuple(pairs_by_name(list(map(str, names)), path)) for names in skeletons if names}
        if len(found) > 1:
            raise ConfigError(
                f"data.flip_pairs is auto, but the categories of {path} have their left and right keypoints at "
                "different positions. Give them one order, or do not flip."
            )
        return next((list(pairs) for pairs in found if pairs), None)

    def scan(self) -> Index:
        builder = BoxIndexBuilder(self)
        classes: list[str] = []
        category_ids: dict[str, list[tuple[str, _Id]]] = {}
        image_ids: list[_Id] = []
        files: list[str] = []
        for split, path in self._files().items():
            file = _parse(path, _CocoFile)
            categories = sorted(file.categories, key=lambda category: (len(str(category.id)), str(category.id)))
            names = {str(category.id): normalize_class_name(str(category.name)) for category in categories}
            if len(names) < len(categories):
                raise SourceError(f"{path} gives two categories the same id. Give each its own.")
            used = {str(annotation.category_id) for annotation in file.annotations or ()}
            check_repeated_names((name for number, name in names.items() if number in used), path)
            classes += names.values()
            category_ids[split] = [(names[str(category.id)], category.id) for category in categories]
            image_ids += [image.id for image in file.images]
            files += [self._name_of(path)] * len(file.images)
            self._add_file(file, path, split, names, builder)
        whole = all(isinstance(number, int) and abs(number) < 2**63 for number in image_ids)
        columns = {"image_id": image_ids if whole else list(map(str, image_ids))}
        index = builder.index(classes, columns | ({"_segmentation_file": files} if self.masks else {}), category_ids)
        # Any source may have a field `image_id`. This column says that the ids are those of a COCO file.
        index.columns["_image_id"] = index.columns["image_id"]
        if self.classes is None and not self.class_map and index.box_labels is not None:
            self._log_unused_classes(index)
        return self._finished(index)

    def _read_segmentations(self, path: Path, places: Sequence[Place]) -> list[bytes]:
        texts = []
        with open_file(path) as file:
            for place in places:
                file.seek(place.start)
                texts.append(file.read(place.length))
        return texts

    def _name_of(self, path: Path) -> str:
        """A file's path from the anchor."""
        return f"{paths.key_prefix(self.anchor, path.parent)}{path.name}"

    def _log_unused_classes(self, index: Index) -> None:
        """Logs the categories that have no boxes and move later ones up, as Roboflow's parent category does."""
        classes, used = index.classes, set(np.unique(index.columns["_box_labels"].values).tolist())
        unused = [repr(classes[number]) for number in range(1, max(used, default=0)) if number not in used]
        # Many gaps mark a part of a larger set, which is meant to keep that set's labels.
        if unused and (1 not in used or len(unused) <= 3):
            kept = [classes[number] for number in sorted(used)]
            setting = f"data.source.classes={kept}" if len(kept) <= 25 else "data.source.classes to the others"
            log.info("%s: %s has no boxes, but keeps its label. To drop it, set %s", self.root, some(unused), setting)

    def _files(self) -> dict[str, Path]:
        """Each split's JSON file. The split is "" if the data has none."""
        if require(self.root).is_file() and not self.annotations:
            return {"": self.root}
        if found := paths.first_found(self.anchor, [self.annotations] if self.annotations else _USUAL_ANNOTATIONS):
            return {split: paths.fill_path(self.anchor, found[0], word) for split, word in found[1].items()}
        raise MissingFileError(
            f"{self.anchor} has no {self.annotations or _USUAL_ANNOTATIONS[0]}. Set data.source.annotations to the "
            "JSON file; {split} in it stands for train, val and test, with or without a year."
        )

    def _add_file(
        self, file: _CocoFile, path: Path, split: str, names: dict[str, str], builder: BoxIndexBuilder
    ) -> None:
        annotations, of_image = file.annotations or [], defaultdict[str, list[int]](list)
        for number, annotation in enumerate(annotations):
            of_image[str(annotation.image_id)].append(number)
        places = _places(path, annotations) if self.masks else None
        ids = {str(image.id) for image in file.images}
        if len(ids) < len(file.images):
            raise SourceError(f"{path} gives two images the same id. Give each its own.")
        if strays := sorted(of_image.keys() - ids):
            raise SourceError(f"{path} has annotations for the image_id {strays[0]}, which it does not list. Add it.")
        files = [paths.normalize_path(image.file_name) for image in file.images]
        prefix, files = self._located(path, files)
        annotated = bool(file.annotations) or (file.annotations is not None and split != "test")
        builder.begin_file(path)
        box_format = file.bbox_format or (file.info.get("bbox_format") if isinstance(file.info, dict) else None)
        if not (self.box_format or box_format) and _look_like_corners(file):
            raise SourceError(
                f"{path}: many boxes overrun their images as x, y, width and height, and all fit as two corners. Set "
                "data.source.box_format to xyxy, or to xywh."
            )
        for image, name in zip(file.images, files, strict=True):
            key = name if name.startswith("/") else prefix + name
            builder.add_image(key, split, (image.width, image.height), annotated)
            for number in of_image.get(str(image.id), ()):
                annotation, place = annotations[number], () if places is None else places[number].tolist()
                if (category := names.get(str(annotation.category_id))) is None:
                    raise SourceError(
                        f"{path}: {name} has the category_id {annotation.category_id}, which it does not list. Add it."
                    )
                if len(points := annotation.keypoints or ()) % 3:
                    raise SourceError(
                        f"{path}: {name} has keypoints of {len(points)} numbers. Give x, y and visibility for each."
                    )
                corners = self._corners(annotation, image, box_format, path)
                builder.add_box(category, corners, _is_crowd(annotation), points, place, _area(annotation))

    def _corners(self, annotation: _Annotation, image: _CocoImage, usual: Any, path: Path) -> Sequence[float]:
        """An annotation's box, with the fields that change its meaning applied. `usual` is its file's format."""
        box_format, in_fractions, numbers = "xywh", False, annotation.bbox
        mark = annotation.bbox_mode if annotation.bbox_mode is not None else annotation.bbox_format
        if (mark := self.box_format or (usual if mark is None else mark)) is not None:
            box_format, in_fractions = _MARKS.get(str(mark).lower().removeprefix("boxmode."), ("", False))
        if BOX_FORMATS.get(box_format) != len(numbers):
            raise SourceError(
                f"{path}: {image.file_name} has the bbox {list(numbers)}, in the format {mark or 'xywh'}. Set "
                f"data.source.box_format to the one of {some(list(BOX_FORMATS))} that it is. The last starts "
                "with the centre, and ends in degrees."
            )
        corners = corners_of(numbers, box_format)
        if in_fractions and not self.fractions and image.width and image.height:
            corners = np.multiply(corners, [image.width, image.height] * 2).tolist()
        if annotation.rotation or annotation.angle or annotation.theta:
            refuse_rotation(path, "a rotation or an angle")
        degrees = annotation.attributes.get("rotation") if isinstance(annotation.attributes, dict) else None
        # The box of a segmentation, such as a rotated ellipse's, already lies around its pixels.
        if degrees and ANY_NUMBER.fullmatch(str(degrees)) and not _DIGIT.search(memoryview(annotation.segmentation)):
            return around_rotated(corners, float(degrees))
        return corners

    def _located(self, path: Path, files: list[str]) -> tuple[str, list[str]]:
        """Finds the folder of one JSON file's images. Returns it as the prefix of their keys, and their paths in it."""
        name = self._name_of(path)
        words = [match[0] for match in re.finditer(rf"(?<![a-zA-Z]){SPLIT_WORD}(?![a-zA-Z])", name)]
        word = words[-1] if words else "default"
        if self.images:
            folders = [paths.fill_path(self.anchor, self.images, word)]
        else:
            near = dict.fromkeys(
                [self.anchor, path.parent, *[path.parent.parent] * (path.parent.name == "annotations")]
            )
            folders = [
                paths.fill_path(top, place, word)
                for place in ("{split}", "images/{split}", "{split}/images", "images", ".")
                for top in near
            ]
        folders = list(dict.fromkeys(folders))
        usual = next(
            (f for f in folders if not files or (f.is_dir() and any(os.path.isfile(f / n) for n in files[:100]))), None
        )
        for folder in [usual] if usual else filter(Path.is_dir, folders):
            if (moved := moved_files(folder, files, self.files.any_extension, path)) or usual:
                return paths.key_prefix(self.anchor, folder), [moved.get(file, file) for file in files]
        raise MissingFileError(
            f"{path} lists {files[0]}, which is not in {folders[0] if self.images else 'any of the usual folders'}. "
            "Set data.source.images to the folder where its file names start."
        )


def _area(annotation: _Annotation) -> float:
    """0 where a tool has written no number, since training does not need one."""
    return annotation.area if type(annotation.area) in (int, float) else 0


def _look_like_corners(file: _CocoFile) -> bool:
    """Whether boxes that are marked with no format are x0, y0, x1, y1."""
    images, overruns = {str(image.id): image for image in file.images}, 0
    for annotation in file.annotations or ():
        (left, top, right, bottom, *_), image = annotation.bbox, images[str(annotation.image_id)]
        width, height = image.width or 0, image.height or 0
        is_marked = annotation.bbox_mode is not None or annotation.bbox_format is not None
        if is_marked or not (left < right <= width and top < bottom <= height):
            return False
        overruns += left + right > 1.1 * width or top + bottom > 1.1 * height
    return overruns > max(1, len(file.annotations or ()) / 10)


def _is_crowd(annotation: _Annotation) -> bool:
    attributes = annotation.attributes
    if isinstance(attributes, dict) and crowd_of(attributes.items()) == IGNORED_BOX:
        return True
    return bool(annotation.iscrowd or (annotation.ignore and is_set(annotation.ignore)))


def _mapped(path: Path) -> memoryview:
    """The file without its BOM. It is mapped and not read, since a sound one may be a single line of gigabytes."""
    with open_file(path) as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b"")
    return data[len(codecs.BOM_UTF8) :] if bytes(data[: len(codecs.BOM_UTF8)]) == codecs.BOM_UTF8 else data


def _places(path: Path, annotations: Sequence[_Annotation]) -> Array:
    """The `Place` of each annotation's segmentation, in bytes."""
    content: Any = _mapped(path).obj
    places, end = np.zeros((len(annotations), 3), np.uint64), 0
    for number, annotation in enumerate(annotations):
        if _DIGIT.search(text := memoryview(annotation.segmentation)):
            # They are in the file's order, so each search is short.
            if (start := content.find(text, end)) < 0:
                raise SourceError(f"{path}: a segmentation of the image_id {annotation.image_id} has NaN. Remove it.")
            places[number], end = Place.of(start, text), start + len(text)
    return places


def _parse(path: Path, form: type[_T]) -> _T:
    try:
        with paths.reading(path):
            data = _mapped(path)
            codecs.getincrementaldecoder("utf-8")().decode(data[:1024])
            # Not strict: exporters write 640.0 and "640" for a width.
            return decode_json(msgspec.json.Decoder(form, strict=False).decode, data)
    except msgspec.DecodeError as error:
        raise SourceError(f"{path} is not COCO JSON with boxes: {error}. Mend it, or export it again.") from error
