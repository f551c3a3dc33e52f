"""The arguments of the `table` source: checks them, and matches them with a file's columns."""

import codecs
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, counted, some
from lightning_lazydata.fields.sample import BOX_FIELDS
from lightning_lazydata.sources.annotated.boxes import BoxSource
from lightning_lazydata.sources.annotated.class_masks import RunCode
from lightning_lazydata.sources.annotated.corners import box_format_option
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding.extra_fields import target_color_option, target_kind_option
from lightning_lazydata.sources.folders.base import Loader
from lightning_lazydata.sources.labels.classes import Classes, TextLabelSource
from lightning_lazydata.sources.labels.parse import LABEL_TYPES, Labeller, normalized_classes
from lightning_lazydata.sources.paired.masks import MaskOptions
from lightning_lazydata.sources.table import checks, parquet
from lightning_lazydata.sources.table.delimited import LIST_COLUMNS, NAME_COLUMNS
from lightning_lazydata.sources.table.features import FeatureOptions
from lightning_lazydata.sources.table.file import TableFile
from lightning_lazydata.sources.table.objects import ObjectColumns, box_format_of
from lightning_lazydata.sources.table.templates import Template

_RESERVED = ("image", "mask", "label", "key", "index", "text", "features", "boxes", *(set(BOX_FIELDS) - {"masks"}))
_FIELD_NAME = re.compile("[a-zA-Z][a-zA-Z0-9_]*")


class TableArguments(TextLabelSource, BoxSource):
    """The base of `Table`, which holds its checked arguments."""

    #: The columns of a file that has no header.
    columns: Sequence[str] = ()
    #: For a table with a row for each object.
    objects: ObjectColumns | None = None
    run_code = RunCode()
    #: A DataFrame, as Parquet.
    frame: bytes | None = None
    flag_values: Mapping[float | str, float] = MappingProxyType({})
    #: The files of the fields besides `image` and `mask`.
    extra_files: Mapping[str, Template] = MappingProxyType({})
    image_name: str | None = None
    #: Whether to look for a column of splits, if `split` names none.
    seeks_split = True
    target_color: str | None = None
    #: For several named labels, each one's labeller. The one that `label` and `labeller` describe has None.
    labellers: Mapping[str, Labeller | None] = MappingProxyType({})

    def __init__(
        self,
        root: Any,
        *,
        image: str | Sequence[str] | None = None,
        mask: str | None = None,
        target: str | None = None,
        boxes: str | Sequence[str] | None = None,
        rle: str | None = None,
        text: str | None = None,
        features: Sequence[str] = (),
        label: str | Sequence[str] | Mapping[str, Any] | None = None,
        key: str | None = None,
        group: str | None = None,
        split: str | bool | None = None,
        extra: Sequence[str] = (),
        columns: Sequence[str] = (),
        categorical: Sequence[str] = (),
        standardize: bool = False,
        missing: str | float = "mean",
        label_type: str = "auto",
        label_separator: str | None = None,
        flag_values: Mapping[Any, float | None] | None = None,
        mask_values: Mapping[Any, int | str] | None = None,
        ignore_index: int | None = None,
        overlap: str | None = None,
        box_format: str | None = None,
        unit: str = "auto",
        rle_order: str = "columns",
        rle_start: int | str = 1,
        image_size: Sequence[str] | bool | None = None,
        drawn_on: str = "auto",
        classes: Classes = None,
        color: str = "rgb",
        target_color: str | None = None,
        target_kind: str = "map",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
        mask_loader: Loader | None = None,
        encoding: str = "utf-8",
    ) -> None:
        if parquet.is_frame(root):
            # Its paths start at the working folder.
            self.frame, root = parquet.frame_as_parquet(root), f"DataFrame({counted(len(root), 'row')})"
        self.root = config.absolute(root, "data.source.root")
        self._set_templates(image, mask, target, target_kind_option(target_kind))
        self._set_options(target_color=target_color_option(target_color), seeks_split=split is not False)
        self._set_options(columns=tuple(_column_names(columns, "columns")))
        self._set_box_options("classes" if rle is not None else False, unit, drawn_on)
        if (box_columns := _column_names(boxes, "boxes")) or rle is not None:
            if mask or target or (box_columns and rle is not None):
                raise ConfigError("data.source has several of boxes, rle, mask and target. Keep one.")
            if mask_values:
                raise ConfigError("data.source.mask_values is for mask files. For rle or boxes, set classes instead.")
            self.objects = ObjectColumns(
                _column_name(config.plain(label), "label"),
                box_columns,
                box_format_of(box_columns, box_format_option(box_format)) if box_columns else "",
                _column_name(rle, "rle"),
                _size_columns(image_size),
            )
            self.run_code, label = RunCode.of(rle_order, rle_start, "data.source"), None
        if isinstance(types := config.plain(label), Mapping):
            if (label_type, label_separator, flag_values) != ("auto", None, None):
                raise ConfigError(
                    "data.source.label gives each label its type, so leave out label_type, label_separator and "
                    "flag_values."
                )
            label, label_type, classes = self._set_labellers(types, classes)
        self.label, self.several_labels = _column_names(label, "label"), isinstance(config.plain(label), list | tuple)
        self.key, self.group = _column_name(key, "key"), _column_name(group, "group")
        self.split = _column_name(None if split is False else split, "split")
        self.text, self.extra = _column_name(text, "text"), _column_names(extra, "extra")
        self.features = FeatureOptions(
            _column_names(features, "features"), _column_names(categorical, "categorical"), standardize, missing
        )
        if leaked := [name for name in (*self.label, *self.labellers) if name in self.features.columns]:
            raise ConfigError(f"data.source.features has {leaked[0]!r}, which is the label. Take it out of features.")
        has_files = self.image or self.mask or self.extra_files or self.objects
        self.in_place = bool(self.text or self.features.columns) and not has_files
        if taken := [name for name in self.extra if name in (*_RESERVED, *self.field_kinds) or name.startswith("_")]:
            raise ConfigError(
                f"data.source.extra cannot have {taken[0]!r}: that name is kept for another field. Write it in another "
                "letter case, or rename the column."
            )
        if flag_values is not None:
            self.flag_values = checks.flag_values(flag_values)
            if not self.several_labels:
                raise ConfigError("data.source.flag_values is for flags in columns. Give data.source.label as a list.")
        self._set_classes(classes, normalized_classes)
        kind = config.one_of(label_type, LABEL_TYPES, "data.source.label_type")
        may_separate = isinstance(label_separator, str) and label_separator and kind != "regression"
        if label_separator is not None and not may_separate:
            raise ConfigError(
                f"data.source.label_separator cannot be {label_separator!r} here. Give the text between classes."
            )
        labeller = self._labeller(kind, label_separator, self.root)
        self.labeller = replace(labeller, classes=None) if self.mask else labeller
        self.meaning = MaskOptions(mask_values, ignore_index, self.classes, overlap)
        if overlap and (target or not (self.mask or self.masks)):
            raise ConfigError("data.source.overlap is for mask or rle, without a target. Leave it out.")
        self._set_options(field_kinds={**self.field_kinds, **self.meaning.field_kinds})
        if self.mask and self.label:
            raise ConfigError("data.source has both mask and label. Move the label's column to data.source.extra.")
        self._set_files(color, bands, extensions, loader, mask_loader)
        try:
            self.encoding = codecs.lookup(str(encoding)).name
        except LookupError as error:
            raise ConfigError(f"data.source.encoding cannot be {encoding!r}. Give one such as cp1252.") from error
        usual = "plain" if self.in_place else "imagenet"
        if self.mask or self.masks:
            self.preset = "segmentation"
        else:
            self.preset = "detection" if self.objects else "pairs" if target else usual

    def _set_templates(self, image: Any, mask: Any, target: Any, target_kind: str) -> None:
        extra_files = _image_templates(image, (*_RESERVED, "window", "masks", "target" if target else ""))
        kinds = {name: "image" for name in extra_files if name != "image"}
        first = next(iter(extra_files), "image")
        self.image, self.mask = extra_files.pop(first, None), _file_template(mask, "mask")
        if template := _file_template(target, "target"):
            extra_files["target"], kinds["target"] = template, target_kind
        if extra_files:
            self.extra_files, self.field_kinds, self.image_name = extra_files, kinds, first if first in kinds else None

    def _set_labellers(self, types: Mapping[Any, Any], classes: Classes) -> tuple[str, str, Classes]:
        """Returns the column, type and classes of the main label: the first with classes, or else the first."""
        own = _named_labellers(types, self.root)
        main = min(own, key=lambda name: own[name].kind != "class")
        if classes is not None and (own[main].classes or own[main].kind != "class"):
            raise ConfigError(
                "data.source.classes is for the first label whose type is class, and that has no list of its own. "
                "Leave it out."
            )
        self.labellers = {**own, main: None}
        return main, own[main].kind, own[main].classes or classes

    def _add_declared_files(self, file: TableFile) -> None:
        """Reads each of the table's columns that `kinds` names as the paths of files."""
        for name in array_fields.declared_arrays(self.field_kinds, self.field_kinds) if not self.in_place else ():
            if name in (*self.extra_files, self.image_name, *self.meaning.field_kinds) or not file.has_column(name):
                continue
            if not array_fields.has_pixels(kind := self.field_kinds[name]):
                raise ConfigError(f"data.kinds.{name} is {kind}, which a table cannot hold. Read it in a Dataset.")
            if kind == "image" and self.image and self.image.columns == [name]:
                self.image_name = name
            else:
                template = Template(name, kind if kind in ("image", "mask") else "target")
                self.extra_files = {**self.extra_files, name: template}
        self.extra = [name for name in self.extra if name not in self.extra_files]

    def _check_columns(self, file: TableFile) -> None:
        """Checks that the file has every column that is named. A list's columns are its image and label by default."""
        if file.has_extra_columns and not self.labeller.separator:
            raise SourceError(
                f"{self.root} has no header, and over two columns. {NAME_COLUMNS} If all that follows a path is its "
                "label, give [path, label]; if it is several labels, set data.source.label_separator."
            )
        if file.is_list and not self.in_place:
            has_label = file.has_column(LIST_COLUMNS[1]) and not (self.mask or self.extra_files or self.objects)
            self.image = self.image or Template(LIST_COLUMNS[0], "image")
            self.label = self.label or ([LIST_COLUMNS[1]] if has_label else [])
        elif not self.image and not self.in_place:
            raise ConfigError(
                f"data.source.image is not set. {self.root} has the columns: {some(file.columns, 50)}. Set it to the "
                "one with the images' paths, or to a template such as 'images/{id}.jpg'; or set data.source.features "
                "or data.source.text."
            )
        for option, names in self._options().items():
            for name in names:
                file.position(name, f"data.source.{option}")

    def _options(self) -> dict[str, list[str]]:
        """The columns that each argument names."""
        options = defaultdict[str, list[str]](list)
        for template in filter(None, [self.image, self.mask, *self.extra_files.values()]):
            options[template.option] += template.columns
        options |= {"features": self.features.columns, "label": list(self.labellers or self.label), "extra": self.extra}
        single = {"text": self.text, "key": self.key, "group": self.group, "split": self.split}
        options |= {option: [name] for option, name in single.items() if name}
        return options | (self.objects.options() if self.objects else {})


def _column_name(value: Any, option: str) -> str | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int) or value == ""):
        raise ConfigError(f"data.source.{option} cannot be {value!r}. Give a column's name; in YAML, put it in quotes.")
    return None if value is None else str(value)


def _column_names(value: Any, option: str) -> list[str]:
    given = config.plain(value)
    names = [_column_name(name, option) for name in (given if isinstance(given, list | tuple) else [given])]
    return [name for name in names if name is not None]


def _size_columns(value: Any) -> list[str] | None:
    if value is None or value is False:
        return None if value is None else []
    if len(names := _column_names(value, "image_size")) != 2:
        raise ConfigError(
            f"data.source.image_size cannot be {value!r}. Give the columns of width and height, or false."
        )
    return names


def _file_template(value: Any, option: str) -> Template | None:
    name = _column_name(value, option)
    return None if name is None else Template(name, option)


def _image_templates(value: Any, taken: Collection[str]) -> dict[str, Template]:
    """The `image` argument, by each image's field.

    Each of several has its column's name. Where that is `taken` or is no name, they are `image`, `image_2` and so on.
    """
    texts, templates = _column_names(value, "image"), dict[str, Template]()
    for number, text in enumerate(texts, 1):
        is_named = len(texts) > 1 and _FIELD_NAME.fullmatch(text) and text not in taken
        if (name := text if is_named else f"image_{number}" if templates else "image") in templates:
            raise ConfigError(f"data.source.image has {name!r} twice. List each column once.")
        templates[name] = Template(text, "image")
    return templates


def _named_labellers(types: Mapping[Any, Any], place: object) -> dict[str, Labeller]:
    """The labeller of each column, for a `label` that maps columns to `class`, `regression` or a list of classes."""
    if not types:
        raise ConfigError("data.source.label is empty. Map each label's column to class or regression.")
    labellers = {}
    for name, given in types.items():
        classes = normalized_classes(given) if isinstance(given, list | tuple) else None
        kind = "class" if classes else config.one_of(given, ("class", "regression"), f"data.source.label.{name}")
        labellers[str(name)] = Labeller(kind, None, classes, place, takes_tags=False)
    return labellers
