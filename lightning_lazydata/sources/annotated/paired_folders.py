"""The base of the sources that pair each image of one folder with the file of the same name in another."""

import os
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import ARRAYS, ImageSource
from lightning_lazydata.sources.folders.file_lists import listed_splits
from lightning_lazydata.sources.folders.own_splits import unused_splits_of_annotated
from lightning_lazydata.sources.folders.walk import walk
from lightning_lazydata.sources.labels.checks import check_val_has_targets

USUAL_IMAGES = ("images/{split}", "{split}/images", "images")


class Counterparts(NamedTuple):
    """Where the masks or targets are. `what` is `mask` or `target`, which starts their arguments' names."""

    what: str
    folder: str | None
    suffix: str


class PairedFolders(ImageSource):
    """Images and their counterparts, paired by their paths below two folders that may contain `{split}`."""

    thread_safe = True
    root: Path
    images: str | None
    image_suffix: str
    lists: str | None = None

    @property
    @abstractmethod
    def _counterparts(self) -> Counterparts: ...

    def _check_folders(self) -> None:
        what, folder, _ = self._counterparts
        if self.images and folder and paths.SPLIT in folder and paths.SPLIT not in self.images:
            raise ConfigError(f"data.source.{what}s has {{split}}, but data.source.images has not. Put it in both.")

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {"image": self.root / row["key"]}

    def _listed(self, lists: str | None) -> tuple[list[str], list[str], list[str]]:
        """The path of each image, that of its counterpart, and its split, which may come from `lists`."""
        *folders, words = self._folders()
        keys, others, splits = [], [], []
        for split, word in words.items():
            for key, other in self._pairs(split, *(paths.fill_path(self.root, folder, word) for folder in folders)):
                keys.append(key)
                others.append(other)
                splits.append(split)
        if lists:
            rows = listed_splits(self.root, lists, keys)
            return [keys[row] for row in rows], [others[row] for row in rows], list(rows.values())
        return keys, others, splits

    def _finished(self, index: Index, lists: str | None) -> Index:
        """The last step of `scan`: checks the splits. `lists` is what `_listed` got."""
        check_val_has_targets(index, self.root)
        if lists is not None or index.meta.splits:
            return index
        return index.with_meta(unused_splits=unused_splits_of_annotated(self.root, index.keys, not self.images))

    def _folders(self) -> tuple[str, str, dict[str, str]]:
        """The templates of the two folders, and each split's word for `{split}`."""
        what, folder, _ = self._counterparts
        usual = USUAL_IMAGES[-1:] if folder and paths.SPLIT not in folder else USUAL_IMAGES
        if not (found := paths.first_found(require(self.root), [self.images] if self.images else usual)):
            raise MissingFileError(
                f"{self.root} has no folder {self.images or 'images'}. Set data.source.images and data.source.{what}s "
                "to the two folders; {split} in them stands for train, val and test."
            )
        before, word, after = found[0].rpartition("images")
        return found[0], folder or (f"{before}{what}s{after}" if word else f"{what}s"), found[1]

    def _pairs(self, split: str, images: Path, others: Path) -> Iterator[tuple[str, str]]:
        """The paths of each image and its counterpart, which is "" in a test split with none, and may not exist."""
        what, _, suffix = self._counterparts
        if images == others and self.image_suffix == suffix:
            raise ConfigError(
                f"Images and {what}s are both in {images}. Tell them apart with data.source.{what}_suffix."
            )
        image_prefix, prefix = paths.key_prefix(self.root, images), paths.key_prefix(self.root, others)
        names = [name for name, _ in walk(str(others), "", self.files.any_extension)] if others.is_dir() else []
        # Beside an image file of the same name, an npy file is something else.
        pictures = {self.files.stem(name) for name in names if not name.lower().endswith(ARRAYS)}
        names = [name for name in names if not (name.lower().endswith(ARRAYS) and self.files.stem(name) in pictures)]
        # In a folder that holds both, the longer suffix decides what a file is.
        images_first = images == others and len(self.image_suffix) > len(suffix)
        by_stem: dict[str, str] = {}
        for name in names:
            stem = self.files.stem(name)
            if not stem.endswith(suffix) or (images_first and stem.endswith(self.image_suffix)):
                continue
            if (other := by_stem.setdefault(stem.removesuffix(suffix), name)) != name:
                raise SourceError(f"{others} has both {other} and {name}. Keep one {what} for each image.")
        taken = {prefix + name for name in by_stem.values()}
        stems = {
            image_prefix + name: self.files.stem(name).removesuffix(self.image_suffix)
            for name in self.files.images_in(images)
            if image_prefix + name not in taken and self.files.stem(name).endswith(self.image_suffix)
        }
        if not stems:
            ending = f" whose names end in {self.image_suffix}" if self.image_suffix else ""
            raise MissingFileError(f"{images} holds no images{ending}. Correct data.source.images.")
        if split == "test" and not (by_stem if images == others else names):
            return ((key, "") for key in stems)
        if not any(stem in by_stem for stem in stems.values()):
            require(others, f"data.source.{what}s")
            if not names:
                raise MissingFileError(
                    f"{others} has no images. For files such as .pfm or .exr, list the extensions of the images and "
                    f"the {what}s in data.source.extensions, and if Pillow cannot read them, set data.source."
                    f"{what}_loader."
                )
            whole = [stem + self.image_suffix for stem in stems.values()]
            raise MissingFileError(
                f"No image in {images} has a {what}: {next(iter(stems))} looks for {next(iter(stems.values()))}"
                f"{suffix}.* in {others}, which has {names[0]}. Set "
                f"data.source.{what}_suffix and data.source.image_suffix to the endings that the names do not share"
                f"{_suffix_advice(whole, set(map(self.files.stem, names)) - set(whole), what)}."
            )
        extension = os.path.splitext(next(iter(by_stem.values())))[1]
        return ((key, prefix + by_stem.get(stem, f"{stem}{suffix}{extension}")) for key, stem in stems.items())


def _suffix_advice(images: list[str], others: Collection[str], what: str) -> str:
    """Suggests suffixes that would pair most files, by comparing the first image's name with the closest other."""

    def shared(other: str) -> int:
        return len(os.path.commonprefix([images[0], other]))  # noqa: RUF071

    nearest = max(sorted(others), key=shared, default="")
    own, other = images[0][shared(nearest) :], nearest[shared(nearest) :]
    if 2 * sum(stem.endswith(own) and stem.removesuffix(own) + other in others for stem in images) > len(images):
        return f": image_suffix={own!r} and {what}_suffix={other!r}"
    return ". If they differ in another way, list the pairs in a CSV, for data/source=table"
