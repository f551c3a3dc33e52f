"""The base of the sources of annotated objects. Each parses its format into a `BoxIndexBuilder`.

The boxes and keypoints are then columns of the index, so reading a sample without masks opens only its image.
"""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, LazyDataError, MissingFileError, UnreadableError
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.class_masks import ClassMask
from lightning_lazydata.sources.annotated.instances import Place, Segmentations, Shapes, mask_api
from lightning_lazydata.sources.annotated.orientation import DRAWN_ON, Canvas
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.decoding.channels import channels_of
from lightning_lazydata.sources.decoding.images import ImageHeader
from lightning_lazydata.sources.derived_files import DerivedFilesSource
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import ImageSource, Loader
from lightning_lazydata.sources.folders.file_lists import listed_splits, lists_option
from lightning_lazydata.sources.folders.own_splits import unused_splits_of_annotated
from lightning_lazydata.sources.labels.checks import check_spellings, check_val_has_targets
from lightning_lazydata.sources.labels.classes import Classes, ClassSource
from lightning_lazydata.sources.labels.parse import normalized_classes
from lightning_lazydata.sources.paired.masks import MaskOptions

#: As an image's size in the index, it says that the coordinates of its boxes are fractions of the image.
FRACTIONS = (0, 0)
#: For each `unit` but pixels, the coordinate of an image's right and bottom edges.
FAR_EDGES = {"fractions": 1, "percent": 100}
# A JPEG's header is nearly always within this many bytes of its start.
_JPEG_HEAD = 1 << 17


class BoxSource(DerivedFilesSource, ImageSource, ClassSource):
    """A source whose images may have objects: boxes, their masks, or with `masks="classes"` one mask of them all."""

    root: Path
    masks: bool | str = False
    #: With `masks="classes"`, it holds `overlap` and `ignore_index`.
    meaning = MaskOptions(None, None, None)
    unit = "auto"
    drawn_on = "auto"

    @property
    def anchor(self) -> Path:
        return self.root.parent if self.root.is_file() else self.root

    def _set_box_options(self, masks: Any, unit: Any, drawn_on: Any) -> None:
        self._set_options(
            masks=config.one_of(masks, (False, True, "classes"), "data.source.masks"),
            unit=config.one_of(unit, ("auto", "pixels", *FAR_EDGES), "data.source.unit"),
            drawn_on=config.one_of(drawn_on, DRAWN_ON, "data.source.drawn_on"),
        )

    def _photo(self, key: str) -> bytes:
        return self.files.read(self.anchor, key)

    def header(self, key: str) -> ImageHeader:
        """The header of an image, for which only the start of a JPEG is read."""
        if key.lower().endswith((".jpg", ".jpeg")) and not self.files.loader:
            with contextlib.suppress(UnreadableError), open_file(self.anchor / key) as file:
                return ImageHeader.of(file.read(_JPEG_HEAD))
        return ImageHeader.of(self._photo(key))

    def _objects(self, row: Mapping[str, Any], photo: bytes) -> Sample:
        """The fields of a sample's objects, in the coordinates of the upright photo."""
        if not row["_annotated"]:
            return {}
        header, size = ImageHeader.of(photo, channels_of(row, "image")), tuple(row["_size"].tolist())
        orientation = header.orientation if row.get("_on_stored") else 1
        canvas = Canvas(*(header[1::-1] if orientation > 4 else header[:2]), orientation)
        if size not in (FRACTIONS, canvas[:2]):
            raise UnreadableError(
                f"its image is {header.width}x{header.height}, but its annotations are for {size[0]}x{size[1]}"
            )
        if self.masks == "classes":
            shapes, labels = self._shapes(row, header, canvas), tuple(row["_shape_labels"].tolist())
            options = int(row["_mask_classes"]), self.meaning.overlap, self.meaning.ignore_index
            return {self.meaning.field: ClassMask(shapes.data, shapes, labels, *options)}
        scale = np.array(canvas[:2] if size == FRACTIONS else 1, np.float32)
        corners = canvas.upright_points(np.array(row["_boxes"], np.float32).reshape(-1, 2, 2) * scale)
        sample: Sample = {"boxes": np.sort(corners, axis=1).reshape(-1, 4)}
        if "_keypoints" in row:
            # A joined source has this column if any of its parts has.
            points = sample["keypoints"] = np.zeros((len(corners), *row["_keypoints"].shape[1:]), np.float32)
            points[: len(row["_keypoints"])] = row["_keypoints"]
            seen = points[..., 2] > 0
            # A keypoint is the index of a pixel, whereas a box's corner lies between pixels.
            points[seen, :2] = canvas.upright_points(points[seen, :2] * scale, inset=1)
        if self.masks:
            sample["masks"] = self._shapes(row, header, canvas)
        return sample

    def _shapes(self, row: Mapping[str, Any], header: ImageHeader, canvas: Canvas) -> Shapes:
        """The pixels of each of the sample's objects, undecoded."""
        return Segmentations(self._segmentations(row), canvas, 0 if row["_size"].any() else FAR_EDGES.get(self.unit, 1))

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


class DetectionSource(BoxSource):
    """Images with boxes. `images` and `annotations` default to the format's usual places, and may contain `{split}`.

    `masks=True` adds each box's mask. `masks="classes"` gives one mask of class ids in place of boxes, or with
    `overlap="planes"` a plane for each class. `unit` is `pixels`, or `fractions` or `percent` of the image.
    `drawn_on` says whether a photo with an EXIF orientation was annotated `upright` or as it is `stored`.
    """

    thread_safe = True
    lists: str | None = None

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        annotations: str | None = None,
        lists: str | bool | None = None,
        masks: bool | str = False,
        overlap: str | None = None,
        ignore_index: int | None = None,
        unit: str = "auto",
        drawn_on: str = "auto",
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
    ) -> None:
        self._set_paths(root, images, annotations, lists)
        self._set_objects(classes, masks, overlap, ignore_index, unit, drawn_on)
        self._set_files(color, bands, extensions, loader)

    def _set_paths(self, root: Any, images: Any, annotations: Any, lists: Any) -> None:
        self.root = config.absolute(root, "data.source.root")
        self.images = paths.path_option(images, "images")
        self.annotations = paths.path_option(annotations, "annotations")
        self._set_options(lists=lists_option(lists))

    def _set_objects(self, classes: Any, masks: Any, overlap: Any, ignore_index: Any, unit: Any, drawn_on: Any) -> None:
        self._set_classes(classes, self._parse_classes)
        self._set_box_options(masks, unit, drawn_on)
        if masks:
            mask_api()
        if masks == "classes":
            # Annotation tools draw a later shape over an earlier one.
            self.meaning = MaskOptions(None, ignore_index, None, overlap or "last")
            self.field_kinds = self.meaning.field_kinds
        elif overlap is not None or ignore_index is not None:
            raise ConfigError("data.source.overlap and ignore_index are for a mask of classes. Set masks=classes.")

    def _parse_classes(self, classes: Any) -> list[str] | None:
        return normalized_classes(classes)

    @property
    def preset(self) -> str:  # type: ignore[override]
        """`keypoints` if the data has any, and not `detection`, whose flip would turn a left eye into a right one."""
        if self.masks == "classes":
            return "segmentation"
        # `scan` reports what is wrong with the files.
        with contextlib.suppress(LazyDataError, OSError, ValueError):
            if self._has_keypoints():
                return "keypoints"
        return "detection"

    def _has_keypoints(self) -> bool:
        return False

    def _image_folders(self, usual: Sequence[str]) -> tuple[str, dict[str, str]]:
        """`images`, or else the first of these that exists, and each split's word for `{split}` in it."""
        require(self.root)
        if not (found := paths.first_found(self.anchor, [self.images] if self.images else usual)):
            raise MissingFileError(f"{self.anchor} has no folder {self.images}. Correct data.source.images.")
        return found

    def identity(self) -> object:
        # An object, as in the releases whose caches are reused without hashing their images again.
        twin = copy.copy(self)
        vars(twin).pop("derived", None)
        return twin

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
        photo = self._photo(row["key"])
        sample: Sample = {"image": self._image(photo, row)}
        return sample | self._objects(row, photo)
