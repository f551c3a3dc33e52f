"""The `segmentation` source: a folder of images and a folder of masks, paired by their relative names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.core.index import Index, Texts
from lightning_lazydata.core.sample import Sample
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, UnreadableError
from lightning_lazydata.sources import paths
from lightning_lazydata.sources.annotated.masks import MaskOptions
from lightning_lazydata.sources.base import class_names, require
from lightning_lazydata.sources.classes import warn_if_val_lacks_targets
from lightning_lazydata.sources.image_source import ARRAYS, ImageSource, Loader
from lightning_lazydata.sources.listed_files import find_lists, listed_splits, lists_option, warn_of_unused_splits
from lightning_lazydata.sources.walk import walk

_USUAL_IMAGES = ("images/{split}", "{split}/images", "images")
# The layout of Pascal VOC, which DAVIS and others follow. Each has its own folders for masks and lists.
_VOC_IMAGES, _VOC_MASKS, _VOC_VOID = "JPEGImages", "SegmentationClass", 255
_VOC_LISTS = tuple(f"ImageSets/{name}/{paths.SPLIT}.txt" for name in ("Segmentation", "2017", "2016", "480p"))


class Segmentation(ImageSource):
    """Images with a mask of class ids each. `images` and `masks` are folders, and may contain `{split}`."""

    preset = "segmentation"
    thread_safe = True
    root: Path
    # An instance has its own only if one is given, since its attributes make up its `identity`.
    lists: str | None = None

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
        if lists is not None:
            self.lists = lists_option(lists)
        if ignore_index is None and not mask_values and self._voc_masks() == _VOC_MASKS:
            ignore_index = _VOC_VOID
        self.meaning = MaskOptions(mask_values, ignore_index, class_names(classes))
        self._set_files(color, bands, extensions, loader, mask_loader)
        if self.images and self.masks and paths.SPLIT in self.masks and paths.SPLIT not in self.images:
            raise ConfigError("data.source.masks has {split}, but data.source.images has not. Put it in both.")

    def _voc_masks(self) -> str | None:
        """The masks' folder, if the root has VOC's layout and nothing says to read it otherwise."""
        if self.images or not (self.root / _VOC_IMAGES).is_dir() or paths.first_found(self.root, _USUAL_IMAGES):
            return None
        return self.masks or (_VOC_MASKS if (self.root / _VOC_MASKS).is_dir() else "Annotations")

    def read(self, row: Mapping[str, Any]) -> Sample:
        photo = self.files.read(self.root, row["key"])
        sample: Sample = {"image": self._image(photo, row["key"])}
        if row["_mask"]:
            try:
                data = self.files.read(self.root, row["_mask"], mask=True)
            except FileNotFoundError as error:
                raise UnreadableError(f"its mask {row['_mask']} does not exist") from error
            sample["mask"] = self.meaning.file(data, int(row["_mask_classes"]), photo)
        return sample

    def scan(self) -> Index:
        image_folder, mask_folder, words = self._folders()
        keys, masks, splits = [], [], []
        for split, word in words.items():
            folders = (paths.fill_path(self.root, folder, word) for folder in (image_folder, mask_folder))
            for key, mask in self._pairs(split, *folders):
                keys.append(key)
                masks.append(mask)
                splits.append(split)
        lists, voc = self.lists, self._voc_masks()
        if voc:
            usual = (template for template in _VOC_LISTS if find_lists(self.root, template))
            lists = next(usual, None) if lists is None else lists
            # This layout has masks for only some of its images.
            masks = [mask if (self.root / mask).is_file() else "" for mask in masks]
        if lists:
            rows = listed_splits(self.root, lists, keys)
            keys, masks, splits = [keys[row] for row in rows], [masks[row] for row in rows], list(rows.values())
        elif lists is None and "" in words:
            warn_of_unused_splits(self.root, () if self.images else keys)
        classes, columns, stamps = self.meaning.list_files(self.root, Texts.of(masks), self.files, self.root)
        index = Index(
            keys,
            classes=classes,
            splits=splits if any(splits) else None,
            stamps=paths.joint_stamps(paths.file_stamps(self.root, keys), *stamps),
            columns=columns,
        )
        warn_if_val_lacks_targets(index, self.root)
        return index

    def _folders(self) -> tuple[str, str, dict[str, str]]:
        """The templates of the image folder and the mask folder, and each split's word for `{split}`."""
        if masks := self._voc_masks():
            return _VOC_IMAGES, masks, {"": ""}
        usual = _USUAL_IMAGES[-1:] if self.masks and paths.SPLIT not in self.masks else _USUAL_IMAGES
        if not (found := paths.first_found(require(self.root), [self.images] if self.images else usual)):
            raise MissingFileError(
                f"{self.root} has no folder {self.images or 'images'}. Set data.source.images and data.source.masks "
                "to the two folders; {split} in them stands for train, val and test."
            )
        before, word, after = found[0].rpartition("images")
        return found[0], self.masks or (f"{before}masks{after}" if word else "masks"), found[1]

    def _pairs(self, split: str, images: Path, masks: Path) -> Iterator[tuple[str, str]]:
        """The paths of each image and its mask. The mask's is "" in a test split with none, and may not exist."""
        if images == masks and self.image_suffix == self.mask_suffix:
            raise ConfigError(f"Images and masks are both in {images}. Tell them apart with data.source.mask_suffix.")
        image_prefix, mask_prefix = paths.key_prefix(self.root, images), paths.key_prefix(self.root, masks)
        mask_names = [name for name, _ in walk(str(masks), "", self.files.any_extension)] if masks.is_dir() else []
        # Beside an image file of the same name, an npy file is something else.
        pictures = {self.files.stem(name) for name in mask_names if not name.lower().endswith(ARRAYS)}
        mask_names = [n for n in mask_names if not (n.lower().endswith(ARRAYS) and self.files.stem(n) in pictures)]
        by_stem: dict[str, str] = {}
        for name in mask_names:
            stem = self.files.stem(name)
            if not stem.endswith(self.mask_suffix) or (images == masks and self._is_image(stem)):
                continue
            if (other := by_stem.setdefault(stem.removesuffix(self.mask_suffix), name)) != name:
                raise SourceError(f"{masks} has both {other} and {name}. Keep one mask for each image.")
        taken = {mask_prefix + name for name in by_stem.values()}
        stems = {
            image_prefix + name: self.files.stem(name).removesuffix(self.image_suffix)
            for name in self.files.images_in(images)
            if image_prefix + name not in taken and self.files.stem(name).endswith(self.image_suffix)
        }
        if not stems:
            ending = f" whose names end in {self.image_suffix}" if self.image_suffix else ""
            raise MissingFileError(f"{images} holds no images{ending}. Correct data.source.images.")
        if split == "test" and not (by_stem if images == masks else mask_names):
            return ((key, "") for key in stems)
        if not any(stem in by_stem for stem in stems.values()):
            require(masks, "data.source.masks")
            raise MissingFileError(
                f"No image in {images} has a mask: {next(iter(stems))} looks for {next(iter(stems.values()))}"
                f"{self.mask_suffix}.* in {masks}, which has {mask_names[0] if mask_names else 'no images'}. Set "
                "data.source.mask_suffix and data.source.image_suffix to the endings that the names do not share."
            )
        extension = os.path.splitext(next(iter(by_stem.values())))[1]
        return (
            (key, mask_prefix + by_stem.get(stem, f"{stem}{self.mask_suffix}{extension}"))
            for key, stem in stems.items()
        )

    def _is_image(self, stem: str) -> bool:
        """Whether a file is an image, in a folder that also holds masks. The longer suffix decides."""
        return stem.endswith(self.image_suffix) and len(self.image_suffix) > len(self.mask_suffix)
