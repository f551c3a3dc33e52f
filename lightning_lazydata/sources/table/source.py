"""The `table` source: a CSV, TSV, JSONL or Parquet file with a row for each sample."""

import codecs
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata import config
from lightning_lazydata.core.derived import DiskArrays
from lightning_lazydata.core.index import Index
from lightning_lazydata.core.lazy_columns import blocks
from lightning_lazydata.core.sample import BOX_FIELDS, Array, Sample
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError, counted, log, some
from lightning_lazydata.sources import paths
from lightning_lazydata.sources.annotated.masks import MaskOptions
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.decode import COLORS, ImageFile
from lightning_lazydata.sources.labels import (
    LABEL_TYPES,
    Labeller,
    TextLabelSource,
    normalized_classes,
)
from lightning_lazydata.sources.scratch import file_version
from lightning_lazydata.sources.table.features import FeatureOptions
from lightning_lazydata.sources.table.file import LIST_COLUMNS, TableFile
from lightning_lazydata.sources.table.scanner import TableScanner, check_keys
from lightning_lazydata.sources.table.templates import Template

_RESERVED = ("image", "mask", "label", "key", "index", "text", "features", "boxes", *BOX_FIELDS)
#: The version of the format in which features and text are cached.
_FORMAT = 1
#: An index's file is named by a hash of its content, so the order of its columns may not change.
_FIRST_COLUMNS = ("key", "_hash", "label", "_split", "_group", "_stamp")


class Table(TextLabelSource):
    """Samples that are the rows of a table: CSV, TSV, JSONL or Parquet, or a `path label` list.

    Most arguments name columns. `image` and `mask` may also be templates, such as `images/{id}.jpg`. `features` are
    columns of numbers or categories. `standardize` and `missing` (mean, keep or a number) apply to the numbers, and
    `categorical` lists the columns whose numbers are really categories.
    """

    thread_safe = True
    root: Path

    def __init__(
        self,
        root: str | Path,
        *,
        image: str | None = None,
        mask: str | None = None,
        text: str | None = None,
        features: Sequence[str] = (),
        label: str | Sequence[str] | None = None,
        key: str | None = None,
        group: str | None = None,
        split: str | None = None,
        extra: Sequence[str] = (),
        categorical: Sequence[str] = (),
        standardize: bool = False,
        missing: str | float = "mean",
        label_type: str = "auto",
        label_separator: str | None = None,
        mask_values: Mapping[Any, int | str] | None = None,
        ignore_index: int | None = None,
        classes: Sequence[str] | None = None,
        color: str = "rgb",
        encoding: str = "utf-8",
    ) -> None:
        self.root = config.absolute(root, "data.source.root")
        self.image, self.mask = _template(image, "image"), _template(mask, "mask")
        self.label, self.several_labels = _names(label, "label"), isinstance(config.plain(label), list | tuple)
        self.key, self.group, self.split = _name(key, "key"), _name(group, "group"), _name(split, "split")
        self.text, self.extra = _name(text, "text"), _names(extra, "extra")
        self.features = FeatureOptions(
            _names(features, "features"), _names(categorical, "categorical"), standardize, missing
        )
        if leaked := [name for name in self.label if name in self.features.columns]:
            raise ConfigError(f"data.source.features has {leaked[0]!r}, which is the label. Take it out of features.")
        self.in_place = bool(self.text or self.features.columns) and not (self.image or self.mask)
        if taken := [name for name in self.extra if name in _RESERVED or name.startswith("_")]:
            raise ConfigError(
                f"data.source.extra cannot have {taken[0]!r}: that name is kept for another field. Write it in another "
                "letter case, or rename the column."
            )
        self.classes = normalized_classes(classes)
        kind = config.one_of(label_type, LABEL_TYPES, "data.source.label_type")
        if label_separator is not None and (
            not isinstance(label_separator, str) or not label_separator or kind == "regression"
        ):
            raise ConfigError(
                f"data.source.label_separator cannot be {label_separator!r} here. Give the text between classes."
            )
        self.labeller = Labeller(kind, label_separator, None if self.mask else self.classes, self.root)
        self.meaning = MaskOptions(mask_values, ignore_index, self.classes)
        if self.mask and self.label:
            raise ConfigError("data.source has both mask and label. Move the label's column to data.source.extra.")
        self.color = config.one_of(color, COLORS, "data.source.color")
        try:
            self.encoding = codecs.lookup(str(encoding)).name
        except LookupError as error:
            raise ConfigError(f"data.source.encoding cannot be {encoding!r}. Give one such as cp1252.") from error
        self.preset = "segmentation" if self.mask else "plain" if self.in_place else "imagenet"

    def decoding(self) -> dict[str, Any]:
        return {"color": self.color}

    def read(self, row: Mapping[str, Any]) -> Sample:
        def content(path: str) -> bytes:
            try:
                return paths.read_image(self.root.parent, path)
            except FileNotFoundError as error:
                raise UnreadableError(f"{self.root.name}, row {row['_line']}: {path} does not exist") from error

        sample: Sample = {"text": row["_text"]} if self.text else {}
        if self.in_place:
            return sample
        photo = content(row["_image"])
        sample["image"] = ImageFile(photo, self.color)
        if self.mask and row["_mask"]:
            sample["mask"] = self.meaning.file(content(row["_mask"]), int(row["_mask_classes"]), photo)
        return sample

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        return {"text": list(index.columns["_text"].take(rows))} if self.text else {}

    def scan(self) -> Index:
        file, label = self._open()
        index = self._converted(file) if self.in_place else self._of_images(file, label)
        if self.key or not self.in_place:
            check_keys(index, self.root)
        self._log_unlabelled(index)
        return index

    def _scanner(self) -> TableScanner:
        listing = (self.key, self.group, self.split, self.label, self.several_labels, self.extra, self.labeller)
        return TableScanner(self.features, self.text, self.in_place, *listing)

    def _converted(self, file: TableFile) -> Index:
        """The features and text, mapped from a file in the cache. Without images, that is the whole index."""
        scanner, folder = self._scanner(), self.scratch.folder
        options = xxhash.xxh3_64_hexdigest(f"[{_FORMAT}, {scanner.signature()}, {self.encoding!a}]".encode())
        fill = functools.partial(scanner.to_disk, file, folder)
        kept = DiskArrays.of(folder, f"the columns ({options}) of {self.root}", file_version(self.root), fill)
        return Index.load(kept.path)

    def _of_images(self, file: TableFile, label: list[str]) -> Index:
        """The index of a table of images. It depends on the image files too, so only features and text are cached."""
        image, folder = self.image or Template(LIST_COLUMNS[0], "image"), self.root.parent
        no_contents: dict[str, Any] = {"features": replace(self.features, columns=[], categorical=[]), "text": None}
        scanner = replace(self._scanner(), **no_contents, listed=True, label=label, image=image, mask=self.mask)
        listed = scanner.to_memory(file)
        columns, meta, masks = listed.columns, listed.meta, listed.columns.pop("_mask", None)
        image.check_any_exists(self.root, columns["_image"], columns["_line"])
        stamps = [paths.file_stamps(folder, columns["_image"])]
        if self.text or self.features.columns:
            contents = self._converted(file)
            stamps.append(contents.columns.pop("_stamp"))
            columns, meta = columns | contents.columns, replace(meta, features=contents.meta.features)
        if self.mask:
            self.mask.check_any_exists(self.root, masks, columns["_line"])
            classes, mask_columns, mask_stamps = self.meaning.list_files(folder, masks, self.root)
            columns, meta = columns | mask_columns, replace(meta, classes=classes)
            stamps += mask_stamps
        columns["_stamp"] = paths.joint_stamps(*stamps)
        return Index.of_columns({name: columns[name] for name in (*_FIRST_COLUMNS, *columns) if name in columns}, meta)

    def _log_unlabelled(self, index: Index) -> None:
        """Logs the rows that lack a label or mask where others have one, since they are left out of training."""
        held_out = [code for code, name in enumerate(index.meta.splits) if name in ("test", "predict")]
        columns, count, first, any_annotated = index.columns, 0, list[int](), False
        for rows in blocks(len(index)):
            annotated = columns["_annotated"][rows] if self.mask else index.labelled(rows)
            unlabelled = ~annotated & ~np.isin(columns["_split"][rows], held_out) if held_out else ~annotated
            first += columns["_line"][rows][unlabelled][: 5 - len(first)].tolist()
            count, any_annotated = count + int(unlabelled.sum()), any_annotated or bool(annotated.any())
        if count and any_annotated:
            what = f"{counted(count, 'row')} with no {'mask' if self.mask else 'label'}"
            more = f" and {count - len(first):,} more" if count > len(first) else ""
            log.warning("%s: %s, left for predict: %s%s", self.root, what, ", ".join(map(str, first)), more)

    def _open(self) -> tuple[TableFile, list[str]]:
        """Opens the file, and checks that it has every column that is named. Also returns the label's columns."""
        if not require(self.root).is_file():
            raise SourceError(f"data.source.root: {self.root} is a folder. Give the table's file.")
        single = {"text": self.text, "key": self.key, "group": self.group, "split": self.split}
        options = {
            "image": self.image.columns if self.image else [],
            "mask": self.mask.columns if self.mask else [],
            "features": self.features.columns,
            "label": self.label,
            **{option: [name] for option, name in single.items() if name},
            "extra": self.extra,
        }
        wanted = [name for names in options.values() for name in names] or LIST_COLUMNS[:1]
        file = TableFile(self.root, wanted, self.encoding, long_cells=bool(self.text) or not self.in_place)
        if file.kind == "list" and not self.in_place:
            options["image"] = options["image"] or [LIST_COLUMNS[0]]
            options["label"] = self.label or ([] if self.mask else [LIST_COLUMNS[1]])
        elif not self.image and not self.in_place:
            raise ConfigError(
                f"data.source.image is not set. {self.root} has the columns: {some(file.columns, 50)}. Set it to the "
                "one with the images' paths, or to a template such as 'images/{id}.jpg'; or set data.source.features "
                "or data.source.text."
            )
        for option, names in options.items():
            for name in names:
                file.position(name, f"data.source.{option}")
        return file, options["label"]


def _name(value: Any, option: str) -> str | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int) or value == ""):
        raise ConfigError(f"data.source.{option} cannot be {value!r}. Give a column's name; in YAML, put it in quotes.")
    return None if value is None else str(value)


def _names(value: Any, option: str) -> list[str]:
    given = config.plain(value)
    names = [_name(name, option) for name in (given if isinstance(given, list | tuple) else [given])]
    return [name for name in names if name is not None]


def _template(value: Any, option: str) -> Template | None:
    name = _name(value, option)
    return None if name is None else Template(name, option)
