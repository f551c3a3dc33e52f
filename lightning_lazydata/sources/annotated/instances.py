"""Segmentations: the polygons and run-length encodings (RLE) that become the masks of boxes, through pycocotools.

They make up most of an annotation file, so they stay there. The index has only the `Place` of each.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import cv2
import msgspec
import numpy as np
import xxhash

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan
from lightning_lazydata.sources.annotated.orientation import Canvas
from lightning_lazydata.sources.decoding.formats import opened, upright

# pycocotools walks along a polygon's whole outline, so a point may lie only so many image sizes away.
_FARTHEST = 10
# It holds about 80 bytes for each pixel of an outline, counts them in 32 bits, and merges the parts one by one.
_MOST_POINTS, _MOST_PARTS, _LONGEST_OUTLINE = 200_000, 10_000, 2_000_000
# A number of a compressed RLE is some characters that say `more follows`, and one that does not.
_COMPRESSED = re.compile(r"(?:[P-o]{0,6}[0-O])++")
_Side = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class Place(NamedTuple):
    """Where a segmentation is in its file, in the format's own units, and its hash. All are 0 for none."""

    start: int = 0
    length: int = 0
    hash: int = 0

    @classmethod
    def of(cls, start: int, text: Any) -> "Place":
        return cls(start, len(text), xxhash.xxh3_64_intdigest(text))


class _Rle(msgspec.Struct):
    size: tuple[_Side, _Side]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0)]]


class Bitmap(msgspec.Struct):
    """A part of a segmentation that is a small PNG, whose first pixel lies at x and y."""

    x: int
    y: int
    png: bytes

    def pixels(self) -> Array:
        with opened(self.png) as image:
            return np.asarray(image.convert("L")) > 0

    def corners(self) -> Array:
        """The x and y of the two corners of the box around its pixels."""
        left, top, width, height = cv2.boundingRect(self.pixels().astype(np.uint8))
        return np.add([(left, top), (left + width, top + height)], (self.x, self.y))

    def paint(self, plane: Array) -> None:
        rows, columns = (np.argwhere(self.pixels()) + np.array([self.y, self.x])).T
        inside = (rows >= 0) & (rows < plane.shape[0]) & (columns >= 0) & (columns < plane.shape[1])
        plane[rows[inside], columns[inside]] = 1


# Some tools write a single polygon without the list around it.
_DECODER = msgspec.json.Decoder(list[_Rle | list[list[float] | float | Bitmap] | None], strict=False)


def mask_api() -> Any:
    return config.extra("pycocotools.mask", "coco")


@dataclass(frozen=True)
class Shapes(Encoded):
    """The pixels of each of an image's objects. They decode to objects x height x width, for the upright photo."""

    canvas: Canvas

    def decode(self, resize: ResizePlan | None = None) -> Array:
        masks = np.zeros((len(shapes := self._parsed()), *self.canvas.upright_shape), np.uint8)
        for mask, plane in zip(masks, map(self._upright_plane, shapes), strict=True):
            # Rows that are never written to take no memory.
            rows = plane.any(axis=1)
            mask[rows] = plane[rows]
        return masks

    def planes(self) -> Iterator[Array]:
        """What `decode` gives, a plane at a time."""
        return map(self._upright_plane, self._parsed())

    def _upright_plane(self, shape: Any) -> Array:
        return upright(self._plane(shape), self.canvas.orientation)

    @abstractmethod
    def _parsed(self) -> list[Any]: ...

    @abstractmethod
    def _plane(self, shape: Any) -> Array: ...


@dataclass(frozen=True)
class Segmentations(Shapes):
    """A JSON list with the COCO `segmentation` of each box, or null."""

    #: The coordinate of the image's right and bottom edges, such as 1 for fractions. It is 0 for pixels.
    far_edge: int

    def signature(self) -> str:
        return f"segmentations {self.canvas} {bool(self.far_edge)}"

    def _parsed(self) -> list[Any]:
        return _parse(self.data)

    def _plane(self, shape: Any) -> Array:
        parts = shape if isinstance(shape, list) else []
        polygons = [part for part in parts if not isinstance(part, Bitmap)]
        rle = _compressed(shape, *self.canvas[1::-1]) if isinstance(shape, _Rle) else self._of_polygons(polygons)
        plane = _pixels(rle) if rle else np.zeros(self.canvas[1::-1], np.uint8)
        for part in parts:
            if isinstance(part, Bitmap):
                part.paint(plane)
        return plane

    def _of_polygons(self, parts: Sequence[Any]) -> Any:
        """The polygons as one compressed RLE, or None if none has three points."""
        width, height, _ = self.canvas
        parts = parts if any(isinstance(part, list) for part in parts) else [parts]
        if len(parts) > _MOST_PARTS or sum(len(part) for part in parts if isinstance(part, list)) > 2 * _MOST_POINTS:
            raise UnreadableError(
                f"a segmentation is over the limit of {_MOST_POINTS:,} points or {_MOST_PARTS:,} polygons; simplify "
                "it, or give it as an RLE"
            )
        is_list_of_points = len(parts) > 2 and all(np.size(part) == 2 for part in parts)
        if is_list_of_points or any(np.size(part) % 2 for part in parts):
            raise UnreadableError("a segmentation's polygons are not lists of x, y, x, y, ...")
        scale = np.divide((width, height), self.far_edge) if self.far_edge else 1
        polygons = [(np.reshape(part, (-1, 2)) * scale).ravel() for part in parts if len(part) >= 6]
        if not all(np.abs(polygon).max() <= _FARTHEST * max(width, height) for polygon in polygons):
            raise UnreadableError(f"a polygon has a point far outside its image of {width}x{height}")
        if polygons and not self.far_edge and all(polygon.max() <= 1 and (polygon % 1).any() for polygon in polygons):
            raise UnreadableError(
                "a segmentation is in fractions of the image, and its box in pixels; write both alike"
            )
        if sum(map(_outline_length, polygons)) > _LONGEST_OUTLINE:
            raise UnreadableError(
                f"a segmentation's outline is over the limit of {_LONGEST_OUTLINE:,} pixels; give it as an RLE"
            )
        return mask_api().merge(mask_api().frPyObjects(polygons, height, width)) if polygons else None


def corners_around(segmentation: Any) -> Sequence[float]:
    """The box around one COCO `segmentation`, which is given as its JSON."""
    (shape,) = _parse(b"[%b]" % bytes(segmentation))
    if isinstance(shape, _Rle):
        left, top, width, height = mask_api().toBbox(_compressed(shape, *shape.size)).tolist()
        return left, top, left + width, top + height
    if len(numbers := np.hstack(shape)) % 2 or numbers.dtype != float:
        raise UnreadableError("a segmentation's polygons are not lists of x, y, x, y, ...")
    points = numbers.reshape(-1, 2)
    return *points.min(axis=0), *points.max(axis=0)


def _parse(segmentations: bytes) -> list[Any]:
    try:
        return _DECODER.decode(segmentations)
    except msgspec.DecodeError as error:
        raise UnreadableError(f"a segmentation is neither polygons nor an RLE ({error})") from error


def _compressed(given: _Rle, height: int, width: int) -> Any:
    """The RLE in compressed form. pycocotools would fill the rest of a short one with whatever is in memory."""
    if given.size != (height, width):
        raise UnreadableError(
            f"an RLE has the size {list(given.size)}, but its image's height and width are {[height, width]}"
        )
    rle, area = msgspec.structs.asdict(given), height * width
    if isinstance(given.counts, list):
        if sum(given.counts) == area:
            return mask_api().frPyObjects(rle, height, width)
    elif _COMPRESSED.fullmatch(given.counts) and _fits(given.counts, area) and not _fits(given.counts, area - 1):
        return rle
    raise UnreadableError(f"the counts of an RLE are damaged: they do not add up to {width}x{height}")


def _outline_length(polygon: Array) -> float:
    """How many pixels lie along a closed polygon of x, y, x, y, ..."""
    points = polygon.reshape(-1, 2)
    return float(np.abs(points - np.roll(points, 1, axis=0)).max(axis=1).sum())


def _pixels(rle: Any) -> Array:
    return np.asarray(mask_api().decode(rle))


def _fits(counts: str, area: int) -> bool:
    """Whether a compressed RLE has at most so many pixels."""
    try:
        _pixels({"size": [area, 1], "counts": counts})
    except ValueError:
        return False
    return True
