"""COCO's JSON, and what the fields that different tools add to an annotation mean."""

import codecs
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
import numpy as np

from lightning_lazydata.errors import SourceError, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.index import IGNORED_BOX
from lightning_lazydata.sources.annotated import corners
from lightning_lazydata.sources.annotated.instances import Place
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.json_text import decode_json

_Name = Annotated[str, msgspec.Meta(max_length=32_768)]
Id = int | _Name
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
_MARKS |= {name: (name, False) for name in corners.BOX_FORMATS} | {"coco": _MARKS["1"], "pascal_voc": _MARKS["0"]}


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
    bbox: Annotated[tuple[float, ...], msgspec.Meta(min_length=4, max_length=5)]
    bbox_mode: Id | None = None
    bbox_format: Id | None = None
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

    @property
    def marked_format(self) -> Id | None:
        return self.bbox_format if self.bbox_mode is None else self.bbox_mode

    @property
    def has_segmentation(self) -> bool:
        return bool(_DIGIT.search(memoryview(self.segmentation)))

    def is_crowd(self) -> bool:
        if self.ignore and corners.is_set(self.ignore):
            return True
        if not isinstance(self.attributes, dict):
            return bool(self.iscrowd)
        # CVAT gives every shape `occluded`, and sets `iscrowd` on every mask that it writes as an RLE.
        is_brushed = self.iscrowd and "occluded" in self.attributes and b'"counts"' in bytes(self.segmentation)
        return bool(self.iscrowd and not is_brushed) or corners.crowd_of(self.attributes) == IGNORED_BOX

    def box(self, mark: Id | None, size: tuple[int, int], path: Path) -> Sequence[float]:
        """Its corners, given the format that it is marked with, and the size of its image, or zeros."""
        box_format, in_fractions = _MARKS.get(str("xywh" if mark is None else mark).lower().split(".")[-1], ("", False))
        if corners.BOX_FORMATS.get(box_format) != len(self.bbox):
            raise SourceError(
                f"{path}: the image_id {self.image_id} has the bbox {list(self.bbox)}, in the format {mark or 'xywh'}. "
                f"Set data.source.box_format to the one of {some(list(corners.BOX_FORMATS))} that it is. The last "
                "starts with the centre, and ends in degrees."
            )
        if not any(self.bbox) and self.has_segmentation:
            raise SourceError(
                f"{path}: the image_id {self.image_id} has a segmentation whose bbox is all 0. Fill it in."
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
            (left, top, right, bottom, *_), image = annotation.bbox, images[str(annotation.image_id)]
            width, height = image.width or 0, image.height or 0
            if annotation.marked_format is not None or not (left < right <= width and top < bottom <= height):
                return False
            overruns += left + right > 1.1 * width or top + bottom > 1.1 * height
        return self.marked_format is None and overruns > max(1, len(self.annotations or ()) / 10)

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
