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
from lightning_lazydata.sources.base import Source, class_names, require
from lightning_lazydata.sources.decode import COLORS, ImageFile
from lightning_lazydata.sources.walk import walk

_USUAL_IMAGES = ("images/{split}", "{split}/images", "images")


class Segmentation(Source):
    """Images with a mask of class ids each. `images` and `masks` are folders, and may contain `{split}`."""

    preset = "segmentation"
    thread_safe = True
    root: Path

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
        classes: Sequence[str] | None = None,
        color: str = "rgb",
    ) -> None:
        self.root = config.absolute(root, "data.source.root")
        self.images, self.masks = paths.path_option(images, "images"), paths.path_option(masks, "masks")
        self.image_suffix, self.mask_suffix = str(image_suffix or ""), str(mask_suffix or "")
        self.meaning = MaskOptions(mask_values, ignore_index, class_names(classes))
        self.color = config.one_of(color, COLORS, "data.source.color")
        if self.images and self.masks and paths.SPLIT in self.masks and paths.SPLIT not in self.images:
            raise ConfigError("data.source.masks has {split}, but data.source.images has not. Put it in both.")

    def decoding(self) -> dict[str, Any]:
        return {"color": self.color}

    def read(self, row: Mapping[str, Any]) -> Sample:
        photo = paths.read_image(self.root, row["key"])
        sample: Sample = {"image": ImageFile(photo, self.color)}
        if row["_mask"]:
            try:
                data = paths.read_image(self.root, row["_mask"])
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
        classes, columns, stamps = self.meaning.list_files(self.root, Texts.of(masks), self.root)
        return Index(
            keys,
            classes=classes,
            splits=None if "" in words else splits,
            stamps=paths.joint_stamps(paths.file_stamps(self.root, keys), *stamps),
            columns=columns,
        )

    def _folders(self) -> tuple[str, str, dict[str, str]]:
        """The templates of the image folder and the mask folder, and each split's word for `{split}`."""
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
        mask_names = [name for name, _ in walk(str(masks))] if masks.is_dir() else []
        by_stem: dict[str, str] = {}
        for name in mask_names:
            stem = paths.stem(name)
            if not stem.endswith(self.mask_suffix) or (images == masks and self._is_image(stem)):
                continue
            if (other := by_stem.setdefault(stem.removesuffix(self.mask_suffix), name)) != name:
                raise SourceError(f"{masks} has both {other} and {name}. Keep one mask for each image.")
        taken = {mask_prefix + name for name in by_stem.values()}
        stems = {
            image_prefix + name: paths.stem(name).removesuffix(self.image_suffix)
            for name, _ in walk(str(images))
            if image_prefix + name not in taken and paths.stem(name).endswith(self.image_suffix)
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
