"""A table with a row for each sample."""

import codecs
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata import config
from lightning_lazydata.derived import DiskArrays
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError, counted, log, some
from lightning_lazydata.index import Index, Texts
from lightning_lazydata.sample import BOX_FIELDS, Array, Sample
from lightning_lazydata.sources import layout
from lightning_lazydata.sources.base import file_stamp, require
from lightning_lazydata.sources.decode import COLORS, ImageFile
from lightning_lazydata.sources.labels import (
    LABEL_TYPES,
    LabelledByText,
    Labeller,
    given_classes,
)
from lightning_lazydata.sources.masks import MaskOptions
from lightning_lazydata.sources.scratch import file_version
from lightning_lazydata.sources.table_features import FeatureOptions
from lightning_lazydata.sources.table_file import LIST_COLUMNS, TableFile
from lightning_lazydata.sources.table_paths import Template
from lightning_lazydata.sources.table_rows import Rows, check_keys, no_rows, repeated_key, split_names
from lightning_lazydata.sources.table_values import Values

_RESERVED = ("image", "mask", "label", "key", "index", "text", "features", "boxes", *BOX_FIELDS)
#: Changes with the form in which features and text are kept.
_FORMAT = 1
_BLOCK = 1 << 20


class Table(LabelledByText):
    """CSV, TSV, JSONL or Parquet, or a `path label` list. `image` and `mask` may be templates: `images/{id}.jpg`.

    `features` are columns of numbers or categories. `standardize` and `missing` (mean, keep or a number) apply to the
    numbers, and `categorical` lists the columns whose numbers are really categories.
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
        self.classes = given_classes(classes)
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
                return layout.read_bytes(self.root.parent, path)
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
        file, options = self._open()
        index = self._converted(file) if self.in_place else self._of_images(file, options)
        if self.in_place and self.key:
            check_keys(index, self.root)
        self._report_bare(index)
        return index

    def _converted(self, file: TableFile) -> Index:
        """The features and text, mapped from a file in the cache. Without images, that is the whole index."""
        listing = (self.key, self.group, self.split, self.label, self.several_labels, self.extra, self.labeller)
        rows = Rows(self.features, self.text, self.in_place, *listing)
        options = xxhash.xxh3_64_hexdigest(ascii([_FORMAT, rows, self.encoding]).encode())
        folder = self.scratch.folder
        fill = functools.partial(rows.convert, file, folder)
        kept = DiskArrays.of(folder, f"the columns ({options}) of {self.root}", file_version(self.root), fill)
        return Index.load(kept.path)

    def _of_images(self, file: TableFile, options: dict[str, list[str]]) -> Index:
        labels = options["label"]
        lines, values = self._read_columns(
            file, [options[name] for name in options if name not in ("text", "features")]
        )
        splits = split_names(values[self.split]) if self.split else np.full(len(lines), "")
        images = (self.image or Template(LIST_COLUMNS[0], "image")).paths(self.root, values, lines)
        stamps: list[Any] = [self._stamps(images)]
        columns = {"_image": Texts.of(images), "_line": lines, **{name: values[name].field() for name in self.extra}}
        targets, classes, features = None, list(self.classes or ()), None
        if self.text or self.features.columns:
            contents = self._converted(file)
            stamps.append(contents.columns.pop("_stamp"))
            columns |= contents.columns
            features = contents.meta.features
        if self.mask:
            masks = self.mask.paths(self.root, values, lines, optional=True)
            packed = Texts.of(masks)
            read = functools.partial(layout.read_bytes, self.root.parent)
            classes = self.meaning.find_classes(packed, read, self.root)
            counts = np.full(len(lines), len(classes), np.int32)
            columns |= {"_mask": packed, "_mask_classes": counts, "_annotated": np.diff(packed.offsets) > 0}
            stamps += [self._stamps(masks), counts]
        elif self.labeller.finds_any(cell for name in labels for cell in values[name].cells):
            targets, classes = self.labeller([values[name] for name in labels], self.several_labels, splits)
        index = Index(
            self._unique(values[self.key].each_row() if self.key else images, lines),
            labels=targets,
            classes=classes,
            splits=splits.tolist() if self.split else None,
            groups=values[self.group].each_row() if self.group else None,
            stamps=layout.joint_stamps(*stamps),
            columns=columns,
        )
        return index.with_meta(features=features)

    def _report_bare(self, index: Index) -> None:
        held_out = [code for code, name in enumerate(index.meta.splits) if name in ("test", "predict")]
        columns, count, first, any_annotated = index.columns, 0, list[int](), False
        for rows in (slice(start, start + _BLOCK) for start in range(0, len(index), _BLOCK)):
            annotated = columns["_annotated"][rows] if self.mask else index.labelled(rows)
            bare = ~annotated & ~np.isin(columns["_split"][rows], held_out) if held_out else ~annotated
            first += columns["_line"][rows][bare][: 5 - len(first)].tolist()
            count, any_annotated = count + int(bare.sum()), any_annotated or bool(annotated.any())
        if count and any_annotated:
            what = f"{counted(count, 'row')} with no {'mask' if self.mask else 'label'}"
            more = f" and {count - len(first):,} more" if count > len(first) else ""
            log.warning("%s: %s, left for predict: %s%s", self.root, what, ", ".join(map(str, first)), more)

    def _open(self) -> tuple[TableFile, dict[str, list[str]]]:
        """The file, and the columns that each option names, which it is seen to have."""
        if not require(self.root).is_file():
            raise SourceError(f"data.source.root: {self.root} is a folder. Give the table's file.")
        options = {
            "image": self.image.columns if self.image else [],
            "mask": self.mask.columns if self.mask else [],
            "features": self.features.columns,
            "label": self.label,
            **{
                option: [name]
                for option, name in (
                    ("text", self.text),
                    ("key", self.key),
                    ("group", self.group),
                    ("split", self.split),
                )
                if name
            },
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
        return file, options

    def _read_columns(self, file: TableFile, wanted: list[list[str]]) -> tuple[Array, dict[str, Values]]:
        """The rows' numbers, and these columns."""
        lines: list[int] = []
        values = {
            name: Values(name, lambda row: f"{self.root}, row {lines[row]}", file.decimal_comma)
            for names in wanted
            for name in names
        }
        for chunk in file.chunks(values):
            lines += chunk.rows
            for name, column in values.items():
                column.extend(chunk.cells[name])
        if not lines:
            raise no_rows(self.root)
        return np.array(lines), values

    def _stamps(self, paths: Sequence[str]) -> list[int]:
        folder = str(self.root.parent)
        return [file_stamp(os.path.join(folder, path)) if path else 1 for path in paths]

    def _unique(self, keys: list[str], lines: Array) -> list[str]:
        seen: dict[str, int] = {}
        for row, key in enumerate(keys):
            if (first := seen.setdefault(key, row)) != row:
                raise repeated_key(self.root, [lines[first], lines[row]], key)
        return keys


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
