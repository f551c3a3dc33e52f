"""Builds the index of images with boxes. What is particular to no format is checked and mended here."""

import array
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import MissingFileError, SourceError, counted, log, some
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.categories import Numbering, with_numberings
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import NO_LABEL, CategoryId, Index
from lightning_lazydata.sources.annotated import orientation
from lightning_lazydata.sources.annotated.boxes import FAR_EDGES, FRACTIONS, BoxSource
from lightning_lazydata.sources.base import settle_classes
from lightning_lazydata.sources.decoding.images import ImageHeader
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.labels.parse import BACKGROUND, class_ids

# A thinner box counts as empty. Even as a fraction of the image, one this wide has an area in float32 pixels.
_LEAST_SIDE = 1e-6
# No coordinate in fractions is greater, even if a centre was read as a corner.
_MOST_FRACTION = 2
# On an image with a side this long, few boxes in pixels have only coordinates of up to 100.
_LARGE_SIDE = 200
# In sound data, a far smaller share of the boxes has its centre outside the image.
_MOST_OUTSIDE = 0.2


class BoxIndexBuilder:
    """Collects images and their boxes, and builds their index. `read_header` takes an image's number."""

    def __init__(self, source: BoxSource, read_header: Callable[[int], ImageHeader] | None = None) -> None:
        self._source, self._read_header = source, read_header
        self._keys: dict[str, str] = {}
        self._names: dict[str, int] = {}
        #: Each annotation file's name, by the number of its first image.
        self._files: dict[int, object] = {0: source.root}
        self._annotated, self._in_fractions = array.array("B"), array.array("B")
        self._sizes, self._counts = array.array("i"), array.array("q")
        self._corners, self._codes, self._crowds = array.array("f"), array.array("q"), array.array("B")
        self._places, self._areas = array.array("Q"), array.array("d")
        #: The keypoints of each box that has any, by its number.
        self._points: dict[int, Sequence[float]] = {}

    def begin_file(self, path: object) -> None:
        """Says that the next images are those of another annotation file, which another tool may have written."""
        self._files[len(self._keys)] = path

    def add_image(
        self, key: str, split: str, size: Sequence[int | None] | None, annotated: bool = True, fractions: bool = False
    ) -> None:
        """Adds an image. `size` is the width and height that its annotations give, and `fractions` their unit."""
        if key in self._keys:
            where = f"in both {self._keys[key]} and {split}" if self._keys[key] != split else "listed twice"
            raise SourceError(f"{self._source.root}: {key} is {where}. Keep one.")
        self._keys[key] = split
        self._annotated.append(annotated)
        self._in_fractions.append(fractions or self._source.unit in FAR_EDGES)
        width, height = (side or 0 for side in size or (0, 0))
        # Some tools write 0 by 0.
        known = 0 < width < 2**31 and 0 < height < 2**31 and not self._in_fractions[-1]
        self._sizes.extend((width, height) if known else FRACTIONS)
        self._counts.append(0)

    def add_box(
        self,
        name: str,
        corners: Iterable[float],
        crowd: int = 0,
        points: Sequence[float] = (),
        place: Sequence[int] = (),
        area: float = 0,
    ) -> None:
        """Adds a box to the image that was added last.

        `points` has x, y and visibility for each keypoint. With `masks`, `place` is the `Place` of its segmentation.
        `area` is the object's in pixels, if the annotation has one.
        """
        self._places.extend(place)
        if points:
            self._points[len(self._codes)] = array.array("f", points)
        self._corners.extend(corners)
        self._codes.append(self._names.setdefault(name, len(self._names)))
        self._crowds.append(crowd)
        self._areas.append(0 if self._in_fractions[-1] else area)
        self._counts[-1] += 1

    def add_shape_to_ignore(self, corners: Iterable[float], place: Sequence[int], file: object) -> None:
        """For a mask of classes, adds a shape whose pixels get `ignore_index`."""
        if self._source.meaning.ignore_index is None:
            raise SourceError(f"{file} has a shape to ignore. Set data.source.ignore_index, as to 255.")
        self.add_box(BACKGROUND, corners, crowd=1, place=place)

    def index(
        self,
        declared: Sequence[str] | None = None,
        columns: Mapping[str, Any] | None = None,
        categories: Mapping[str, Sequence[tuple[str, CategoryId]]] | None = None,
        stamps: Array | None = None,
    ) -> Index:
        """Builds the index, without empty boxes.

        `declared` are the classes that the format lists, in its order, and `categories` their ids in each split.
        `stamps` are by default those of the images' files.
        """
        keys, splits = list(self._keys), np.array(list(self._keys.values()))
        if not keys:
            raise MissingFileError(f"{self._source.root} lists no images. Check data.source.images and annotations.")
        stamps = paths.file_stamps(self._source.anchor, keys) if stamps is None else stamps
        owners = np.repeat(np.arange(len(keys)), self._counts)
        # A box that was dragged up or to the left has its corners in reverse.
        boxes = np.sort(np.asarray(self._corners).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        boxes /= FAR_EDGES.get(self._source.unit, 1)
        sizes, on_stored = self._drawn_in(keys, stamps, boxes, owners)
        if self._source.unit == "auto":
            self._check_pixels(boxes, sizes, owners)
        limits = np.maximum(sizes, 1)[owners]
        self._check_inside(boxes, limits, owners)
        boxes = np.clip(boxes, 0, np.tile(limits, 2))
        has_area = (boxes[:, 2:] - boxes[:, :2] > _LEAST_SIDE).all(axis=1)
        if not has_area.all():
            log.info("%s: dropped %s", self._source.root, self._describe(owners[~has_area], "an empty box"))
        classes, renamed = self._classes(declared, splits[owners])
        ids = class_ids([renamed[name] for name in self._names], classes)[np.asarray(self._codes)]
        has_area &= ids != NO_LABEL
        counts = np.bincount(owners[has_area], minlength=len(keys))
        geometry = {"_boxes": Ragged.of_lengths(boxes[has_area].astype(np.float32), counts)}
        if self._points:
            geometry["_keypoints"] = Ragged.of_lengths(self._keypoints(limits)[has_area], counts)
        hashed = list(geometry.values())
        if self._source.masks:
            places = np.asarray(self._places).reshape(-1, 3)[has_area]
            self._check_segmentations(places[:, 1] > 0, owners[has_area])
            geometry["_segmentations"] = Ragged.of_lengths(places, counts)
            # Not their places, which an edit earlier in the file moves.
            hashed.append(Ragged.of_lengths(places[:, 2], counts))
        given = np.asarray(self._areas)
        # As shares of their images, whose sizes are not known yet where boxes are fractions.
        areas = np.where(given > 0, given, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) / limits.prod(axis=1)
        annotated = np.asarray(self._annotated, bool)
        if len(rest := np.flatnonzero(~annotated & np.isin(splits, splits[annotated]))):
            count, where = counted(len(rest), "image"), some([keys[row] for row in rest], 3)
            log.info("%s has no annotation file for %s, left for predict: %s", self._source.root, count, where)
        # `on_stored` is in the stamp, since the size does not show it for a photo that is square or upside down.
        stamps = paths.joint_stamps(stamps, *map(_hashes, hashed), *(sizes.T + 1), annotated + 1 + 2 * on_stored)
        index = Index(
            keys,
            classes=classes,
            splits=splits.tolist() if any(splits) else None,
            stamps=stamps,
            columns={
                **geometry,
                "_size": sizes,
                "_annotated": annotated,
                "_box_labels": Ragged.of_lengths(ids[has_area], counts),
                "_box_iscrowd": Ragged.of_lengths(np.asarray(self._crowds, np.int64)[has_area], counts),
                "_box_area": Ragged.of_lengths(areas[has_area], counts),
                **({"_on_stored": on_stored} if on_stored.any() else {}),
                **(columns or {}),
            },
        )
        if self._source.masks == "classes":
            return _of_class_masks(index, self._source.meaning.overlap == "planes")
        numberings = [
            Numbering(np.flatnonzero(splits == split), [(renamed[name], id_) for name, id_ in own])
            for split, own in (categories or {}).items()
        ]
        return with_numberings(index, numberings)

    def _drawn_in(self, keys: list[str], stamps: Array, boxes: Array, owners: Array) -> tuple[Array, Array]:
        """The size that each image was annotated in, and whether on its stored pixels and not the upright photo."""
        source, sizes = self._source, np.array(self._sizes).reshape(-1, 2)
        in_fractions, extents = np.asarray(self._in_fractions, bool), np.zeros((len(keys), 2), np.float32)
        np.maximum.at(extents, owners, boxes[:, 2:])
        in_pixels = np.asarray(self._annotated, bool) & ~in_fractions
        # What a loader returns has no orientation, so it is called only for a size that is missing.
        rows = np.flatnonzero(in_pixels & (~sizes.any(axis=1) | (source.files.loader is None)))
        headers = orientation.image_headers(
            self._read_header or (lambda row: source.header(keys[row])),
            rows,
            stamps[rows],
            source.derived,
            f"the image headers of {source.root}, from {keys[0]}",
            hash_of(Fingerprinter()(source.files.loader)),
        )
        on_stored = in_fractions & (source.drawn_on == "stored")
        for (first, end), file in zip(itertools.pairwise([*self._files, len(keys)]), self._files.values(), strict=True):
            own = rows[within := (first <= rows) & (rows < end)]
            sizes[own], on_stored[own] = orientation.settle_sizes(
                sizes[own], headers[within], extents[own], source.drawn_on, [keys[row] for row in own], file
            )
        return sizes, on_stored

    def _check_pixels(self, boxes: Array, sizes: Array, owners: Array) -> None:
        """Refuses boxes that are taken for pixels, and look like fractions or percent. Those are rarely whole."""
        ends, has_decimals = boxes[:, 2:].max(axis=1), (boxes % 1).max(axis=1) > 0
        keys, sides = list(self._keys), sizes.max(axis=1)[owners]
        tiny = np.setdiff1d(owners[has_decimals & (sides > 0)], owners[ends > _MOST_FRACTION])
        large = sides >= _LARGE_SIDE
        could_be_percent = len(np.unique(boxes[large][:1000], axis=0)) > 2 and has_decimals[large].mean() > 0.5
        if len(tiny):
            finding, unit = f"the boxes of {keys[tiny[0]]} lie within its first pixels", "fractions"
        elif could_be_percent and 50 < ends[large].max() <= 101:
            finding, unit = "all boxes lie within the first 100 pixels of much larger images", "percent"
        else:
            return
        raise SourceError(
            f"{self._source.root}: {finding}. If coordinates are {unit} of the image, set data.source.unit={unit}. If "
            "not, set it to pixels."
        )

    def _check_inside(self, boxes: Array, limits: Array, owners: Array) -> None:
        """Refuses boxes of which many have their centres past their images. A few may, and are clipped or dropped."""
        outside = (boxes[:, :2] + boxes[:, 2:] > 2 * limits).any(axis=1)
        if len(np.unique(owners[outside])) > 1 and outside.mean() > _MOST_OUTSIDE:
            key = list(self._keys)[owners[first := outside.argmax()]]
            Check.OUTSIDE_BOXES.refuse(
                f"{self._source.root}: {outside.sum():,} of {len(boxes):,} boxes lie outside their images, such as "
                f"{boxes[first].tolist()} in {key}, which ends at {limits[first].tolist()}. If the images were "
                "resized, give the originals, or scale the boxes. Otherwise check the boxes' format and unit."
            )

    def _check_segmentations(self, present: Array, owners: Array) -> None:
        if len(present) and not present.any():
            raise SourceError(
                f"data.source.masks is set, but {self._source.root} has only boxes, with no polygons or RLE. Export it "
                "with its segmentations, or leave masks out."
            )
        if not present.all():
            Check.MISSING_SEGMENTATION.refuse(
                f"{self._source.root} has {self._describe(owners[~present], 'a box and no segmentation')}, which would "
                "get an empty mask. Draw or remove those."
            )

    def _describe(self, owners: Array, fault: str) -> str:
        """Counts the annotations that have a fault, given the image of each, and names some of those images."""
        keys = list(self._keys)
        return f"{counted(len(owners), 'annotation')} with {fault}, in {some([keys[r] for r in np.unique(owners)], 3)}"

    def _classes(self, declared: Sequence[str] | None, box_splits: Array) -> tuple[list[str], dict[str, str | None]]:
        """The classes in id order, and the class of each name in the data, or None if it is left out."""
        source, every, codes = self._source, list(self._names), np.asarray(self._codes)
        # In a mask of classes, a shape may paint the background over another.
        allowed = {BACKGROUND: BACKGROUND} if source.masks == "classes" else {}
        names = [name for name in every if name not in allowed]
        if source.class_map:
            own = list(dict.fromkeys([*(declared or ()), *sorted(names)]))
            classes, mapped = source.class_map.resolve(own, names, source)
            renamed = dict(zip(own, mapped, strict=True))
        else:
            found = {
                split or "the data": {every[code] for code in np.unique(codes[box_splits == split])} - {*allowed}
                for split in dict.fromkeys(self._keys.values())
            }
            renamed, classes = {name: name for name in (*(declared or ()), *names)}, []
        if BACKGROUND in map(renamed.get, names) and not allowed:
            raise SourceError(
                f"{source.root} has boxes of the class {BACKGROUND!r}, the name of label 0, which detectors keep "
                "for no object. Rename that class, or remove its boxes."
            )
        classes = classes or settle_classes(found, declared if source.classes is None else source.classes, source.root)
        return list(dict.fromkeys([BACKGROUND, *classes])), renamed | allowed

    def _keypoints(self, sizes: Array) -> Array:
        """Each box's keypoints, padded to one count. Those that are absent or off the image are (0, 0, 0)."""
        points = np.zeros((len(sizes), max(map(len, self._points.values())) // 3, 3), np.float32)
        for box, own in self._points.items():
            points[box].flat[: len(own)] = own
        points[..., :2] /= FAR_EDGES.get(self._source.unit, 1)
        seen = points[points[..., 2] > 0, :2]
        if (seen % 1).any() and (seen.max() <= _MOST_FRACTION) != (sizes.max() == 1):
            raise SourceError(
                f"{self._source.root} has its boxes in pixels and its keypoints in fractions of the image, or the "
                "reverse. Write both alike."
            )
        inside = ((points[..., :2] >= 0) & (points[..., :2] <= sizes[:, None])).all(axis=-1)
        points[~inside | (points[..., 2] <= 0)] = 0
        return points


def _of_class_masks(index: Index, planes: bool) -> Index:
    """An index of boxes as one of masks, in which `_shape_labels` has what each segmentation is painted with."""
    labels, crowds = index.columns["_box_labels"], index.columns["_box_iscrowd"]
    # The background has no plane. A shape to ignore comes as a crowd of the background.
    ids = labels.values - 1 if planes else np.where((labels.values == 0) & (crowds.values > 0), NO_LABEL, labels.values)
    classes = index.classes[1:] if planes else index.classes
    columns = {name: column for name, column in index.columns.items() if not name.startswith(("_box", "_keypoints"))}
    columns["_shape_labels"] = painted = Ragged(ids, labels.offsets)
    columns["_mask_classes"] = np.full(len(index), len(classes), np.int32)
    columns["_stamp"] = paths.joint_stamps(columns["_stamp"], _hashes(painted), columns["_mask_classes"])
    return Index.of_columns(columns, index.meta).with_meta(classes=classes)


def _hashes(column: Ragged) -> Array:
    """A hash of each row of a ragged column."""
    width = int(np.prod(column.values.shape[1:])) * column.values.itemsize
    packed, bounds = as_bytes(column.values).data, (column.offsets * width).tolist()
    hashes = (xxhash.xxh3_64_intdigest(packed[start:end], width) for start, end in itertools.pairwise(bounds))
    return np.fromiter(hashes, np.uint64)


def check_repeated_names(used: Iterable[str], place: object) -> None:
    """Refuses a name that two of a format's own class ids have. `used` has the name of each id that has boxes."""
    if twice := [repr(name) for name, count in Counter(used).items() if count > 1]:
        Check.REPEATED_CLASS_NAME.refuse(
            f"{place} has the name {some(twice)} twice, so two ids would become one class. If they are two classes, "
            "rename one there."
        )
