"""The `pairs` source: a folder of images and a folder of targets, such as clean images, larger ones or depth maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.decoding.extra_fields import field_file, target_color_option, target_kind_option
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import Loader
from lightning_lazydata.sources.folders.file_lists import lists_option
from lightning_lazydata.sources.paired.base import Counterparts, PairedFolders


class Pairs(PairedFolders):
    """Images with a map each, the field `target`. `images` and `targets` are folders, and may contain `{split}`.

    `target_kind` is `map`, `depth`, which is never blended, or `flow`, whose vectors turn with the image.
    """

    preset = "pairs"

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        targets: str | None = None,
        image_suffix: str = "",
        target_suffix: str = "",
        lists: str | bool | None = None,
        color: str = "rgb",
        target_color: str | None = None,
        target_kind: str = "map",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
        target_loader: Loader | None = None,
    ) -> None:
        self.root = config.absolute(root, "data.source.root")
        self.images, self.targets = paths.path_option(images, "images"), paths.path_option(targets, "targets")
        self.image_suffix, self.target_suffix = str(image_suffix or ""), str(target_suffix or "")
        self.lists, self.target_color = lists_option(lists), target_color_option(target_color)
        self.field_kinds = {"target": target_kind_option(target_kind)}
        target_loader = config.function(config.plain(target_loader), "data.source.target_loader")
        self._set_files(color, bands, extensions, loader, mask_loader=target_loader)
        self._check_folders()

    @property
    def _counterparts(self) -> Counterparts:
        return Counterparts("target", self.targets, self.target_suffix)

    def read(self, row: Mapping[str, Any]) -> Sample:
        sample: Sample = {"image": self._image(self.files.read(self.root, row["key"]), row)}
        if path := row["_target"]:
            try:
                data = self.files.read(self.root, path, mask=True)
            except FileNotFoundError as error:
                raise UnreadableError(f"its target {path} does not exist") from error
            except UnreadableError as error:
                raise UnreadableError(f"its target {path}: {error}".replace(".mask_", ".target_")) from error
            sample["target"] = field_file(self, "target", data, path, row, self.target_color)
        return sample

    def scan(self) -> Index:
        keys, targets, splits = self._listed(self.lists)
        columns = {"_target": Texts.of(targets), "_annotated": np.array(targets, object) != ""}
        return self._index(keys, splits, [paths.file_stamps(self.root, targets)], columns, self.lists)
