"""The base of the sources that pair each image of one folder with the file of the same name in another."""

import os
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import ARRAYS, FLOAT_MAPS, ImageSource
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
    #: Whether an image with no counterpart is sound, so that a whole split may have none.
    may_lack = False

    @property
    @abstractmethod
    def _counterparts(self) -> Counterparts: ...

    def some_paths(self) -> list[Path]:
        images, _, words = self._folders()
        return [paths.fill_path(self.root, images, word) for word in words.values()]

    def _check_folders(self) -> None:
        what, folder, _ = self._counterparts
        if self.images and folder and paths.SPLIT in folder and paths.SPLIT not in self.images:
            raise ConfigError(f"data.source.{what}s has {{split}}, but data.source.images has not. Put it in both.")

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        return {"image": self.root / row["key"]}

    def _listed(self, lists: str | None) -> tuple[list[str], list[str], list[str]]:
        """The path of each image, that of its counterpart, and its split, which may come from `lists`."""
        *folders, words = self._folders()
        keys, others, splits, unpaired = list[str](), list[str](), list[str](), list[MissingFileError]()
        for split, word in words.items():
            pairs, error = self._pairs(split, *(paths.fill_path(self.root, folder, word) for folder in folders))
            keys += pairs
            others += pairs.values()
            splits += [split] * len(pairs)
            unpaired += [error] if error else []
        if unpaired and not (self.may_lack and any(others)):
            raise unpaired[0]
        if lists:
            rows = listed_splits(self.root, lists, keys)
            return [keys[row] for row in rows], [others[row] for row in rows], list(rows.values())
        return keys, others, splits

    def _index(
        self, keys: list[str], splits: list[str], stamps: Iterable[Array], columns: dict[str, Any], lists: str | None
    ) -> Index:
        """The index of what `_listed` gave for these `lists`. `stamps` and `columns` are those of the counterparts."""
        joint = paths.joint_stamps(paths.file_stamps(self.root, keys), *stamps)
        index = Index(keys, splits=splits if any(splits) else None, stamps=joint, columns=columns)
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
        names = ["masks", "annotations"] if what == "mask" else ["targets"]
        defaults = [f"{before}{name}{after}" if word else name for name in names]
        return found[0], folder or (paths.first_found(self.root, defaults) or defaults)[0], found[1]

    def _pairs(self, split: str, images: Path, others: Path) -> tuple[dict[str, str], MissingFileError | None]:
        """Each image's path with that of its counterpart, which may not exist.

        If no image has one, all are "". An error that says why comes with them, unless the split is `test`.
        """
        what, _, suffix = self._counterparts
        if images == others and self.image_suffix == suffix:
            raise ConfigError(
                f"Images and {what}s are both in {images}. Tell them apart with data.source.{what}_suffix, such as "
                f"_{what} or .png."
            )
        image_prefix, prefix = paths.key_prefix(self.root, images), paths.key_prefix(self.root, others)
        names = self._counterpart_files(others)
        # In a folder that holds both, the longer suffix decides what a file is.
        images_first = images == others and len(self.image_suffix) > len(suffix)
        by_stem: dict[str, str] = {}
        for name in names:
            stem = self._stem_before(name, suffix)
            if stem is None or (images_first and self._stem_before(name, self.image_suffix) is not None):
                continue
            if (other := by_stem.setdefault(stem, name)) != name:
                raise SourceError(
                    f"{others} has both {other} and {name}. Keep one {what} for each image, or end "
                    f"data.source.{what}_suffix with its extension."
                )
        taken = {prefix + name for name in by_stem.values()}
        stems = {
            image_prefix + name: stem
            for name in self.files.images_in(images)
            if image_prefix + name not in taken and (stem := self._stem_before(name, self.image_suffix)) is not None
        }
        if not stems:
            ending = f" whose names end in {self.image_suffix}" if self.image_suffix else ""
            raise MissingFileError(f"{images} holds no images{ending}. Correct data.source.images.")
        if split == "test" and not (by_stem if images == others else names):
            return dict.fromkeys(stems, ""), None
        if not any(stem in by_stem for stem in stems.values()):
            return dict.fromkeys(stems, ""), self._unpaired(stems, images, others, names)
        first_stem, first = next(iter(by_stem.items()))
        return {key: prefix + by_stem.get(stem, stem + first[len(first_stem) :]) for key, stem in stems.items()}, None

    def _stem_before(self, name: str, suffix: str) -> str | None:
        """A file's name up to a suffix, which may include the extension. None if it does not end in that suffix."""
        if suffix.lower().endswith(self.files.any_extension):
            return name[: -len(suffix)] if name.lower().endswith(suffix.lower()) else None
        return stem.removesuffix(suffix) if (stem := self.files.stem(name)).endswith(suffix) else None

    def _counterpart_files(self, folder: Path) -> list[str]:
        """The files that may be counterparts. Of a picture and an array with one name, only one is."""
        names = list(walk(folder, self.files.any_extension)) if folder.is_dir() else []
        if self._counterparts.suffix.lower().endswith(self.files.any_extension):
            return names
        # Beside an array of depth or flow, a picture is its preview. Beside any other, the array is something else.
        wants_arrays = self.field_kinds.get("target") in ("depth", "flow")
        preferred = {name for name in names if name.lower().endswith((*ARRAYS, *FLOAT_MAPS)) == wants_arrays}
        stems = set(map(self.files.stem, preferred))
        return [name for name in names if name in preferred or self.files.stem(name) not in stems]

    def _unpaired(self, stems: Mapping[str, str], images: Path, others: Path, names: list[str]) -> MissingFileError:
        """The error for images of which none has a counterpart among these names."""
        what, _, suffix = self._counterparts
        try:
            require(others, f"data.source.{what}s")
        except MissingFileError as error:
            return error
        if not names:
            return MissingFileError(
                f"{others} has no images. For files such as .exr, list the extensions of the images and the {what}s in "
                f"data.source.extensions, and if Pillow cannot read them, set data.source.{what}_loader."
            )
        whole = [self.files.stem(key).removeprefix(paths.key_prefix(self.root, images)) for key in stems]
        files = {self.files.stem(name): name for name in names}
        closest, advice = _suffix_advice(whole, files.keys() - set(whole), what)
        return MissingFileError(
            f"No image in {images} has a {what}: {next(iter(stems))} looks for {next(iter(stems.values()))}{suffix}.* "
            f"in {others}, which has {files.get(closest, names[0])}. Set data.source.{what}_suffix and "
            f"data.source.image_suffix to the endings that the names do not share{advice}."
        )


def _suffix_advice(images: list[str], others: Collection[str], what: str) -> tuple[str, str]:
    """The other name that is closest to the first image's, and the suffixes that would pair most files as those two."""

    def shared(other: str) -> int:
        return len(os.path.commonprefix([images[0], other]))  # noqa: RUF071

    # Of Cityscapes' files for one image, `labelIds` has the classes, and `color` and `instanceIds` have not.
    nearest = max(sorted(others), key=lambda other: (shared(other), "label" in other[shared(other) :]), default="")
    own, other = images[0][shared(nearest) :], nearest[shared(nearest) :]
    if 2 * sum(stem.endswith(own) and stem.removesuffix(own) + other in others for stem in images) > len(images):
        return nearest, f": image_suffix={own!r} and {what}_suffix={other!r}"
    return nearest, ". If they differ in another way, list the pairs in a CSV, for data/source=table"
