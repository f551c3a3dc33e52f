"""The `segmentation` source: a folder of images and a folder of masks, paired by their relative names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError, log
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.groups import DRAW_GROUP
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import class_names
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import Loader
from lightning_lazydata.sources.folders.file_lists import find_lists, lists_option
from lightning_lazydata.sources.paired.base import USUAL_IMAGES, Counterparts, PairedFolders
from lightning_lazydata.sources.paired.masks import MaskOptions, mask_stamps
from lightning_lazydata.sources.scans import decathlon_classes

# The layout of Pascal VOC, which DAVIS and others follow. Each has its own folders for masks and lists.
_VOC_IMAGES, _VOC_MASKS, _VOC_VOID = "JPEGImages", "SegmentationClass", 255
_VOC_LISTS = tuple(f"ImageSets/{name}/{paths.SPLIT}.txt" for name in ("Segmentation", "2017", "2016", "480p"))


class Segmentation(PairedFolders):
    """Images with a mask of class ids each. `images` and `masks` are folders, and may contain `{split}`.

    `missing_masks="empty"` gives an image with no mask file a mask of zeros. `overlap="planes"` reads files that have a
    band for each class.
    """

    preset = "segmentation"

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        masks: str | None = None,
        image_suffix: str = "",
        mask_suffix: str = "",
        mask_values: Mapping[Any, int | str] | None = None,
        ignore_index: int | None = None,
        overlap: str | None = None,
        missing_masks: str = "error",
        lists: str | bool | None = None,
        classes: Sequence[str] | Path | None = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
        mask_loader: Loader | None = None,
    ) -> None:
        self.root = config.absolute(root, "data.source.root")
        self.images, self.masks = paths.path_option(images, "images"), paths.path_option(masks, "masks")
        self.image_suffix, self.mask_suffix = str(image_suffix or ""), str(mask_suffix or "")
        missing_masks = config.one_of(missing_masks, ("error", "empty"), "data.source.missing_masks")
        self._set_options(lists=lists_option(lists), may_lack=missing_masks == "empty")
        if ignore_index is None and not mask_values and self._voc_masks() == _VOC_MASKS:
            ignore_index = _VOC_VOID
        if classes is None and not mask_values and not mask_loader:
            classes = decathlon_classes(self.root)
        self.meaning = MaskOptions(mask_values, ignore_index, class_names(classes), overlap)
        self._set_options(field_kinds=self.meaning.field_kinds)
        self._set_files(color, bands, extensions, loader, mask_loader)
        self._check_folders()

    @property
    def _counterparts(self) -> Counterparts:
        return Counterparts("mask", self.masks, self.mask_suffix)

    def _voc_masks(self) -> str | None:
        """The masks' folder, if the root has VOC's layout and nothing says to read it otherwise."""
        if self.images or not (self.root / _VOC_IMAGES).is_dir() or paths.first_found(self.root, USUAL_IMAGES):
            return None
        return self.masks or (_VOC_MASKS if (self.root / _VOC_MASKS).is_dir() else "Annotations")

    def read(self, row: Mapping[str, Any]) -> Sample:
        photo = self.files.read(self.root, row["key"])
        sample: Sample = {"image": self._image(photo, row)}
        if path := row["_mask"]:
            try:
                mask = self.files.read(self.root, path, mask=True)
            except FileNotFoundError as error:
                raise UnreadableError(
                    f"its mask {path} does not exist; if images with no object have none, set "
                    "data.source.missing_masks=empty"
                ) from error
            sample[self.meaning.field] = self.meaning.file(mask, int(row["_mask_classes"]), photo, row)
        elif self.may_lack:
            sample[self.meaning.field] = self.meaning.empty(photo, row)
        return sample

    def scan(self) -> Index:
        lists, voc = self.lists, self._voc_masks()
        if voc and lists is None:
            lists = next((template for template in _VOC_LISTS if find_lists(self.root, template)), None)
        keys, masks, splits = self._listed(lists)
        if voc or self.may_lack:
            # VOC's layout has masks for only some of its images.
            masks = [mask if (self.root / mask).is_file() else "" for mask in masks]
        classes, columns = self.meaning.index_columns(
            Texts.of(masks), lambda path: self.files.read(self.root, path, mask=True), self.root
        )
        columns["_annotated"] |= self.may_lack
        if voc and lists != "" and len(videos := set(folders := [key.split("/")[-2] for key in keys])) > 1:
            # DAVIS has a folder for each video, whose frames are nearly copies of each other.
            columns[DRAW_GROUP] = hash_texts(folders)
            log.info("%s: a random split keeps each of its %d folders of frames together", self.root, len(videos))
        stamps = mask_stamps(self.root, columns["_mask"]), columns["_mask_classes"]
        return self._index(keys, splits, stamps, columns, lists).with_meta(classes=classes)

    def _folders(self) -> tuple[str, str, dict[str, str]]:
        return (_VOC_IMAGES, masks, {"": ""}) if (masks := self._voc_masks()) else super()._folders()
