"""The base of the COCO, VOC and YOLO sources. Each parses its format into a `BoxIndexBuilder`.

The boxes and keypoints are then columns of the index, so reading a sample without masks opens only its image.
"""

import array
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.errors import MissingFileError, SourceError, UnreadableError, counted, log, some
from lightning_lazydata.fields.sample import Array, Sample, as_bytes
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import NO_LABEL, CategoryId, Index, category_ids_of
from lightning_lazydata.sources.annotated.instances import Place, Segmentations, mask_api
from lightning_lazydata.sources.base import file_stamp, settle_classes
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import ImageSource, Loader
from lightning_lazydata.sources.folders.file_lists import listed_splits, lists_option
from lightning_lazydata.sources.folders.own_splits import unused_splits_of_annotated
from lightning_lazydata.sources.labels.checks import check_spellings, check_val_has_targets
from lightning_lazydata.sources.labels.classes import Classes, ClassSource
from lightning_lazydata.sources.labels.parse import BACKGROUND, class_ids, normalized_classes

#: Given as an image's size, it says that the coordinates of its boxes are fractions of the image.
FRACTIONS = (0, 0)
# A thinner box counts as empty. Even as a fraction of the image, one this wide has an area in float32 pixels.
_LEAST_SIDE = 1e-6


class DetectionSource(ImageSource, ClassSource):
    """Images with boxes. `images` and `annotations` default to the format's usual places, and may contain `{split}`."""

    preset = "detection"
    thread_safe = True
    root: Path
    lists: str | None = None
    masks = False

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        annotations: str | None = None,
        lists: str | bool | None = None,
        masks: bool = False,
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
    ) -> None:
        self.root = config.absolute(root, "data.source.root")
        self.images = paths.path_option(images, "images")
        self.annotations = paths.path_option(annotations, "annotations")
        self._set_classes(classes, normalized_classes)
        self._set_files(color, bands, extensions, loader)
        self._set_options(lists=lists_option(lists), masks=config.flag(masks, "data.source.masks"))
        if masks:
            mask_api()

    @property
    def anchor(self) -> Path:
        return self.root.parent if self.root.is_file() else self.root

    def _finished(self, index: Index) -> Index:
        """Applies `lists`. The builder has already applied a mapping of classes, since that may drop boxes."""
        if self.lists:
            splits = listed_splits(self.anchor, self.lists, list(index.keys))
            names = list(dict.fromkeys(splits.values()))
            index = index.take(np.array(list(splits))).with_meta(splits=names)
            index.columns["_split"] = np.array(list(map(names.index, splits.values())), np.int16)
        elif self.lists is None and not index.meta.splits and not (self.images or self.root.suffix == ".json"):
            index = index.with_meta(unused_splits=unused_splits_of_annotated(self.anchor, index.keys, True))
        check_val_has_targets(index, self.root)
        if self.classes is None and not self.class_map:
            check_spellings(index.classes[1:], self.root)
        return index

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {"image": self.anchor / row["key"]}

    def read(self, row: Mapping[str, Any]) -> Sample:
        photo = self.files.read(self.anchor, row["key"])
        sample: Sample = {"image": self._image(photo, row)}
        if not row["_annotated"]:
            return sample
        header, size = paths.ImageHeader.of(photo), tuple(row["_size"].tolist())
        width, height = header[:2] if size == FRACTIONS else size
        orientation = header.annotation_orientation(width, height, "its annotations are for")
        scale = np.array((width, height) if size == FRACTIONS else 1, np.float32)
        corners = np.array(row["_boxes"], np.float32).reshape(-1, 2, 2) * scale
        corners = np.sort(_upright_points(corners, orientation, header.width, header.height), axis=1)
        sample["boxes"] = corners.reshape(-1, 4)
        if "_keypoints" in row:
            # A joined source has this column if any of its parts has.
            points = np.zeros((len(corners), *row["_keypoints"].shape[1:]), np.float32)
            points[: len(row["_keypoints"])] = row["_keypoints"]
            points[..., :2] *= scale
            seen = points[..., 2] > 0
            # A keypoint is the index of a pixel, whereas a box's corner lies between pixels, hence the - 1.
            points[seen, :2] = _upright_points(points[seen, :2], orientation, header.width - 1, header.height - 1)
            sample["keypoints"] = points
        if self.masks:
            sample["masks"] = Segmentations(self._segmentations(row), width, height, orientation, size == FRACTIONS)
        return sample

    def _segmentations(self, row: Mapping[str, Any]) -> bytes:
        """The segmentation of each of the sample's boxes, as a JSON list without white space."""
        path, places = self.anchor / row["_segmentation_file"], [Place(*p) for p in row["_segmentations"].tolist()]
        present = [place for place in places if place.length]
        with contextlib.suppress(ValueError):
            texts = self._read_segmentations(path, present) if present else []
            found = {Place.of(place.start, text): text for place, text in zip(present, texts, strict=True)}
            if found.keys() == set(present):
                return msgspec.json.format(b"[%b]" % b",".join(found.get(p, b"null") for p in places), indent=-1)
        raise UnreadableError(f"{path} has changed since the data was listed")

    def _read_segmentations(self, path: Path, places: Sequence[Place]) -> list[bytes]:
        """For a format that has `masks`: the segmentations at these places of the file, as COCO's JSON."""
        raise NotImplementedError


def _upright_points(points: Array, orientation: int, right: int, bottom: int) -> Array:
    """Moves points on a photo's stored pixels to where `formats.upright` puts those pixels."""
    x, y = np.moveaxis(points[..., ::-1] if orientation > 4 else points, -1, 0)
    return np.stack(
        [right - x if orientation in (2, 3, 6, 7) else x, bottom - y if orientation in (3, 4, 7, 8) else y], axis=-1
    )


class BoxIndexBuilder:
    """Collects images and their boxes, and builds their index."""

    def __init__(self, source: DetectionSource) -> None:
        self._source, self._folder = source, source.anchor
        self._keys: dict[str, str] = {}
        self._names: dict[str, int] = {}
        self._annotated, self._sizes, self._counts = array.array("B"), array.array("i"), array.array("q")
        self._corners, self._codes, self._crowds = array.array("f"), array.array("q"), array.array("B")
        self._points, self._point_boxes, self._point_counts = array.array("f"), array.array("q"), array.array("q")
        self._places = array.array("Q")

    def add_image(self, key: str, split: str, size: tuple[int, int] | None, annotated: bool = True) -> None:
        """Adds an image. `size` is the width and height at which its boxes were drawn, or None if that is unknown."""
        if key in self._keys:
            where = f"in both {self._keys[key]} and {split}" if self._keys[key] != split else "listed twice"
            raise SourceError(f"{self._source.root}: {key} is {where}. Keep one.")
        self._keys[key] = split
        self._annotated.append(annotated)
        self._sizes.extend(size or (self._measure(key) if annotated else FRACTIONS))
        self._counts.append(0)

    def _measure(self, key: str) -> tuple[int, int]:
        try:
            return paths.ImageHeader.of(self._source.files.read(self._folder, key))[:2]
        except OSError:
            # It is reported when it is read, with the other unreadable samples.
            return 2**31 - 1, 2**31 - 1

    def add_box(
        self,
        name: str,
        corners: Iterable[float],
        crowd: bool = False,
        points: Sequence[float] = (),
        place: Sequence[int] = (),
    ) -> None:
        """Adds a box to the image that was added last.

        `points` has x, y and visibility for each keypoint. With `masks`, `place` is the `Place` of its segmentation.
        """
        self._places.extend(place)
        if points:
            self._points.extend(points)
            self._point_boxes.append(len(self._codes))
            self._point_counts.append(len(points) // 3)
        self._corners.extend(corners)
        self._codes.append(self._names.setdefault(name, len(self._names)))
        self._crowds.append(crowd)
        self._counts[-1] += 1

    def index(
        self,
        declared: Sequence[str] | None = None,
        columns: Mapping[str, Any] | None = None,
        category_ids: Sequence[CategoryId] = (),
    ) -> Index:
        """Builds the index, without empty boxes.

        `declared` are the classes that the format lists, in its order, and `category_ids` its own ids for them.
        """
        keys, splits = list(self._keys), list(self._keys.values())
        if not keys:
            raise MissingFileError(f"{self._source.root} lists no images. Check data.source.images and annotations.")
        sizes = np.asarray(self._sizes).reshape(-1, 2)
        owners = np.repeat(np.arange(len(keys)), self._counts)
        limits = np.maximum(sizes, 1)[owners]
        boxes = np.clip(np.asarray(self._corners).reshape(-1, 4), 0, np.tile(limits, 2))
        has_area = (boxes[:, 2:] - boxes[:, :2] > _LEAST_SIDE).all(axis=1)
        if not has_area.all():
            where = some([keys[row] for row in np.unique(owners[~has_area])], 3)
            count = counted(int((~has_area).sum()), "annotation")
            log.info("%s: dropped %s with an empty box, in %s", self._source.root, count, where)
        classes, renamed = self._classes(declared, np.array(splits)[owners])
        ids = class_ids([renamed[name] for name in self._names], classes)
        categories = zip(map(renamed.get, declared or ()), category_ids, strict=False)
        has_area &= ids[np.asarray(self._codes)] != NO_LABEL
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
        annotated = np.asarray(self._annotated, bool)
        stamps = paths.joint_stamps(
            [file_stamp(f"{self._folder}/{key}") for key in keys],
            *map(_hashes, hashed),
            *(sizes.T + 1),
            annotated + 1,
        )
        return Index(
            keys,
            classes=classes,
            splits=splits if any(splits) else None,
            stamps=stamps,
            columns={
                **geometry,
                "_size": sizes,
                "_annotated": annotated,
                "_box_labels": Ragged.of_lengths(ids[np.asarray(self._codes)[has_area]], counts),
                "_box_iscrowd": Ragged.of_lengths(np.asarray(self._crowds, np.int64)[has_area], counts),
                **(columns or {}),
            },
        ).with_meta(category_ids=category_ids_of(classes, categories))

    def _check_segmentations(self, present: Array, owners: Array) -> None:
        if present.all():
            return
        root, keys = self._source.root, list(self._keys)
        if not present.any():
            raise SourceError(
                f"data.source.masks is set, but {root} has only boxes, with no polygons or RLE. Export it with its "
                "segmentations, or leave masks out."
            )
        count, where = counted(int((~present).sum()), "annotation"), [keys[row] for row in np.unique(owners[~present])]
        Check.MISSING_SEGMENTATION.refuse(
            f"{root} has {count} with a box and no segmentation, in {some(where, 3)}, which would get an empty mask. "
            "Draw or remove those."
        )

    def _classes(self, declared: Sequence[str] | None, box_splits: Array) -> tuple[list[str], dict[str, str | None]]:
        """The classes in id order, and the class of each name in the data, or None if it is left out."""
        source, names, codes = self._source, list(self._names), np.asarray(self._codes)
        if source.class_map:
            own = list(dict.fromkeys([*(declared or ()), *sorted(names)]))
            classes, mapped = source.class_map.resolve(own, names, source)
            renamed = dict(zip(own, mapped, strict=True))
        else:
            found = {
                split or "the data": [names[code] for code in np.unique(codes[box_splits == split])]
                for split in dict.fromkeys(self._keys.values())
            }
            renamed, classes = {name: name for name in (*(declared or ()), *names)}, []
        if BACKGROUND in map(renamed.get, names):
            raise SourceError(
                f"{source.root} has boxes of the class {BACKGROUND!r}, the name of label 0, which detectors keep "
                "for no object. Rename that class, or remove its boxes."
            )
        classes = classes or settle_classes(found, declared if source.classes is None else source.classes, source.root)
        return list(dict.fromkeys([BACKGROUND, *classes])), renamed

    def _keypoints(self, sizes: Array) -> Array:
        """Each box's keypoints, padded to one count. Those that are absent or off the image are (0, 0, 0)."""
        counts = np.asarray(self._point_counts)
        points = np.zeros((len(sizes), counts.max(), 3), np.float32)
        places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        points[np.repeat(self._point_boxes, counts), places] = np.asarray(self._points).reshape(-1, 3)
        inside = ((points[..., :2] >= 0) & (points[..., :2] <= sizes[:, None])).all(axis=-1)
        points[~inside | (points[..., 2] <= 0)] = 0
        return points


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
