"""COCO's JSON, and what the fields that different tools add to an annotation mean."""

import codecs
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
import numpy as np

from lightning_lazydata.errors import SourceError, UnreadableError, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.index import IGNORED_BOX
from lightning_lazydata.sources.annotated import corners
from lightning_lazydata.sources.annotated.instances import Place, corners_around
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.json_text import decode_json

_Name = Annotated[str, msgspec.Meta(max_length=32_768)]
Id = int | _Name
_T = TypeVar("_T")
# Tools write a missing segmentation as null, [], [[]] or {}, none of which has a digit.
_DIGIT = re.compile(rb"\d")


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: _Name
    width: int | None = None
    height: int | None = None


class Category(msgspec.Struct, gc=False):
    id: Id
    name: Id
    keypoints: Any = None


class Annotation(msgspec.Struct, gc=False):
    """An object. Its polygons, which make up most of a file, stay text, which is not even copied."""

    image_id: Id
    category_id: Id
    bbox: Annotated[tuple[float, ...], msgspec.Meta(max_length=5)] | None = None
    bbox_mode: Id | None = None
    bbox_format: Id | None = None
    ignore: Any = None
    is_crowd: Any = None
    rotation: Any = None
    angle: Any = None
    theta: Any = None
    #: CVAT's, among which is a box's rotation.
    attributes: Any = None
    iscrowd: bool | float | None = False
    area: Any = None
    keypoints: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()

    @property
    def marked_format(self) -> Id | None:
        return self.bbox_format if self.bbox_mode is None else self.bbox_mode

    @property
    def has_segmentation(self) -> bool:
        return bool(_DIGIT.search(memoryview(self.segmentation)))

    @property
    def is_painted(self) -> bool:
        """Whether it is a mask from CVAT, which gives every shape `occluded`, and every mask `iscrowd` and an RLE."""
        is_from_cvat = isinstance(self.attributes, dict) and "occluded" in self.attributes
        return bool(self.iscrowd) and is_from_cvat and b'"counts"' in bytes(self.segmentation)

    @property
    def is_ignored(self) -> bool:
        """Whether a flag other than `iscrowd` says that it is no training target."""
        if (self.ignore or self.is_crowd) and any(map(corners.is_set, (self.ignore, self.is_crowd))):
            return True
        return isinstance(self.attributes, dict) and corners.crowd_of(self.attributes) == IGNORED_BOX

    def box(self, mark: Id | None, size: tuple[int, int], path: Path) -> Sequence[float]:
        """Its corners, given the format that it is marked with, and the size of its image, or zeros."""
        if not any(self.bbox or ()) and self.has_segmentation:
            try:
                return corners_around(self.segmentation)
            except UnreadableError as error:
                raise SourceError(f"{path}: the image_id {self.image_id} has no bbox, and {error}. Mend it.") from error
        if not self.bbox:
            raise SourceError(f"{path}: the image_id {self.image_id} has an object with no bbox. Fill it in.")
        box_format, in_fractions = corners.format_of_mark("xywh" if mark is None else mark) or ("", False)
        if corners.BOX_FORMATS.get(box_format) != len(self.bbox):
            raise SourceError(
                f"{path}: the image_id {self.image_id} has the bbox {list(self.bbox)}, in the format {mark or 'xywh'}. "
                f"Set data.source.box_format to the one of {some(list(corners.BOX_FORMATS))} that it is. The last "
                "starts with the centre, and ends in degrees."
            )
        box = corners.corners_of(self.bbox, box_format)
        if in_fractions and all(size):
            box = np.multiply(box, size * 2).tolist()
        if self.rotation or self.angle or self.theta:
            corners.read_flags(msgspec.structs.asdict(self), path)
        degrees = corners.degrees_of(self.attributes.get("rotation")) if isinstance(self.attributes, dict) else 0
        # The box of a segmentation, such as a rotated ellipse's, already lies around its pixels.
        return corners.around_rotated(box, degrees) if degrees and not self.has_segmentation else box


class CocoFile(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] = []
    bbox_format: Id | None = None
    info: Any = None

    @classmethod
    def read(cls, path: Path) -> Self:
        return _parse(path, cls)

    @property
    def marked_format(self) -> Id | None:
        return self.bbox_format or (self.info.get("bbox_format") if isinstance(self.info, dict) else None)

    def looks_like_corners(self) -> bool:
        """Whether boxes that are marked with no format are x0, y0, x1, y1."""
        images, overruns = {str(image.id): image for image in self.images}, 0
        for annotation in self.annotations or ():
            if len(box := annotation.bbox or ()) < 4:
                continue
            (left, top, right, bottom, *_), image = box, images[str(annotation.image_id)]
            width, height = image.width or 0, image.height or 0
            if annotation.marked_format is not None or not (left < right <= width and top < bottom <= height):
                return False
            overruns += left + right > 1.1 * width or top + bottom > 1.1 * height
        return self.marked_format is None and overruns > max(1, len(self.annotations or ()) / 10)

    def has_crowds(self, path: Path) -> bool:
        """Whether `iscrowd` marks crowds. It does not where CVAT has set it on every object of a class."""
        annotations = self.annotations or ()
        painted = {one.category_id for one in annotations if one.is_painted}
        if painted and any(one.category_id in painted and not one.is_painted for one in annotations):
            raise SourceError(
                f"{path} has masks with iscrowd among other shapes of their class. CVAT writes that both for crowds "
                "and for objects that were painted. If they are single objects, set data.source.crowds=false; if they "
                "are crowds, which training drops, set it to true."
            )
        return not painted

    def places(self, path: Path) -> Array:
        """The `Place` of each annotation's segmentation, in bytes."""
        content: Any = _mapped(path).obj
        places, end = np.zeros((len(self.annotations or ()), 3), np.uint64), 0
        for number, annotation in enumerate(self.annotations or ()):
            if annotation.has_segmentation:
                # They are in the file's order, so each search is short.
                if (start := content.find(text := memoryview(annotation.segmentation), end)) < 0:
                    raise SourceError(
                        f"{path}: a segmentation of the image_id {annotation.image_id} has NaN. Remove it."
                    )
                places[number], end = Place.of(start, text), start + len(text)
        return places


class _Categories(msgspec.Struct):
    categories: list[Category] = []


def keypoint_names(path: Path) -> list[list[str]]:
    """The names of each category's keypoints, for which the annotations are not parsed."""
    categories = _parse(path, _Categories).categories
    return [list(map(str, one.keypoints)) for one in categories if one.keypoints and isinstance(one.keypoints, list)]


def has_keypoints(path: Path) -> bool:
    return bool(re.search(rb'"keypoints"\s*:\s*\[\s*[^\s\]]', _mapped(path)))


def _mapped(path: Path) -> memoryview:
    """The file without its BOM. It is mapped and not read, since a sound one may be a single line of gigabytes."""
    with open_file(path) as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b"")
    return data[len(codecs.BOM_UTF8) :] if bytes(data[: len(codecs.BOM_UTF8)]) == codecs.BOM_UTF8 else data


def _parse(path: Path, form: type[_T]) -> _T:
    try:
        with paths.reading(path):
            data = _mapped(path)
            codecs.getincrementaldecoder("utf-8")().decode(data[:1024])
            # Not strict: exporters write 640.0 and "640" for a width.
            return decode_json(msgspec.json.Decoder(form, strict=False).decode, data)
    except msgspec.DecodeError as error:
        raise SourceError(f"{path} is not COCO JSON with boxes: {error}. Mend it, or export it again.") from error
