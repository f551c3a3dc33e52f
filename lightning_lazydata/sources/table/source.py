"""The `table` source: a CSV, TSV, JSONL or Parquet file with a row for each sample."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError, log, some
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.files.derived import Append, DiskArrays
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.groups import DRAW_GROUP, shared_file_groups
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.class_masks import RunLengths
from lightning_lazydata.sources.annotated.orientation import SAY_WHICH, Canvas
from lightning_lazydata.sources.decoding.extra_fields import field_file
from lightning_lazydata.sources.decoding.images import ImageHeader
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.file_lists import moved_files
from lightning_lazydata.sources.folders.walk import nearest_folder
from lightning_lazydata.sources.labels.cells import WHOLE_NUMBER
from lightning_lazydata.sources.labels.classes import OTHERS
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.sources.paired.masks import mask_stamps
from lightning_lazydata.sources.table import checks, objects, parquet
from lightning_lazydata.sources.table.arguments import TableArguments
from lightning_lazydata.sources.table.delimited import LIST_COLUMNS, DelimitedTable
from lightning_lazydata.sources.table.features import NO_FEATURES
from lightning_lazydata.sources.table.file import JSON_SUFFIXES, JsonTable, TableFile
from lightning_lazydata.sources.table.parquet import ParquetTable
from lightning_lazydata.sources.table.scanner import TableScanner, check_keys
from lightning_lazydata.sources.table.split_column import find_split_column
from lightning_lazydata.sources.table.templates import PathResolver, Template

#: The version of the format in which features and text are cached. A file of another format is made again and replaced.
_FORMAT = 2
#: An index's file is named by a hash of its content, so the order of its columns may not change.
_FIRST_COLUMNS = ("key", "_hash", "label", "_split", "_group", "_stamp")
#: The index holds the paths of an extra field's files in the column `_file:<field>`.
_FILE_COLUMN = "_file:"


class Table(TableArguments):
    """Samples that are the rows of a table: CSV, TSV, JSON, JSONL, Parquet, a `path label` list, or a DataFrame.

    For Parquet, `root` may also be a folder of shards, or a pattern such as `train-*.parquet`.

    Most arguments name columns. `image`, `mask` and `target` may also be templates, such as `images/{id}.jpg`, and
    `image` a list. `label` may map several columns to `class` or `regression`. `features` are columns of numbers or
    categories. `standardize` and `missing` (mean, keep or a number) apply to the numbers, and `categorical` lists the
    columns whose numbers are really categories. `columns` names those of a file that has no header.

    With `boxes` or `rle`, a row is an object, and an image's rows are one sample. `box_format`, `unit`,
    `rle_order` and `rle_start` say how the numbers are meant, and `image_size` names the columns of the size that each
    image was annotated in. `overlap="planes"` gives a plane for each class.
    """

    thread_safe = True

    @property
    def anchor(self) -> Path:
        return nearest_folder(self.root)

    def identity(self) -> object:
        # What a DataFrame holds is in the stamps, as what a file holds is.
        return type(self), {name: value for name, value in vars(self).items() if name not in ("derived", "frame")}

    def _content(self, row: Mapping[str, Any], column: str = "_image") -> bytes:
        """The bytes of the row's file whose path is in this column. One that the table holds has `shard:row` there."""
        path = row[column]
        if embedded := row.get(f"{column}_column"):
            name, _, number = path.rpartition(":")
            shard, version = self.frame or self.anchor / name, int(row["_shard_version"])
            return parquet.read_embedded(shard, version, embedded, int(number), self.derived.folder)
        try:
            return self.files.read(self.anchor, path, mask=column not in self._image_columns().values())
        except FileNotFoundError as error:
            raise UnreadableError(f"{self.root.name}, row {row['_line']}: {path} does not exist") from error

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        if self.in_place or row.get("_shard_version"):
            return {}
        return {name: self.anchor / row[column] for name, column in self._image_columns().items() if row.get(column)}

    def _image_columns(self) -> dict[str, str]:
        """The index's column for the paths of each field that is an image."""
        extra = {name: _FILE_COLUMN + name for name, kind in self.field_kinds.items() if kind == "image"}
        return extra | {"image": "_image"}

    def keys_are_positions(self, index: Index) -> Array:
        return np.broadcast_to(not self.key and (self.in_place or "_image_column" in index.columns), len(index))

    def read(self, row: Mapping[str, Any]) -> Sample:
        sample: Sample = {"text": row["_text"]} if self.text else {}
        if self.in_place:
            return sample
        photo = self._content(row)
        sample["image"] = self._image(photo, row)
        if self.mask and row["_mask"]:
            mask = self._content(row, "_mask")
            sample[self.meaning.field] = self.meaning.file(mask, int(row["_mask_classes"]), photo, row)
        if self.objects:
            sample |= self._objects(row, photo)
        for name in self.field_kinds:
            if path := row.get(column := _FILE_COLUMN + name):
                sample[name] = field_file(self, name, self._content(row, column), path, row, self.target_color)
        return sample

    def _shapes(self, row: Mapping[str, Any], header: ImageHeader, canvas: Canvas) -> RunLengths:
        if header.orientation > 1 and row["_runs"] and self.drawn_on == "auto" and not row["_size"].any():
            raise UnreadableError(
                f"its photo has an EXIF orientation, so its run lengths can be read in two ways. {SAY_WHICH}"
            )
        lines = row["_runs"].encode().splitlines()
        # `classes` may have left some out.
        return RunLengths(b"\n".join(lines[at] for at in row["_segmentations"][:, 0].tolist()), canvas, self.run_code)

    def image_paths(self, index: Index) -> list[Iterable[str]]:
        folder, columns = os.path.realpath(self.anchor), index.columns
        names = [name for name in self._image_columns().values() if name in columns and f"{name}_column" not in columns]
        return [(os.path.normpath(os.path.join(folder, path)) for path in columns[name]) for name in names]

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        return {"text": list(index.columns["_text"].take(rows))} if self.text else {}

    def some_paths(self) -> list[str]:
        if not self.image or self.frame or not self.root.is_file():
            return []
        with open_file(self.root) as file:
            # Other tables are spared being parsed twice.
            if b".nii" not in (file.read(1 << 16) + self.image.ending.encode()).lower():
                return []
        chunk = next(self._open().chunks(self.image.columns), None)
        return self.image.paths(chunk, PathResolver(self.anchor, self.files)) if chunk else []

    def _open(self) -> TableFile:
        if shards := {"DataFrame": self.frame} if self.frame else parquet.find_shards(self.root):
            return ParquetTable(self.root, shards)
        wanted = [name for names in self._options().values() for name in names] or LIST_COLUMNS[:1]
        if self.root.suffix.lower() in JSON_SUFFIXES:
            return JsonTable(self.root, [*wanted, *self.field_kinds], self.encoding)
        return DelimitedTable(self.root, wanted, self.encoding, self.columns)

    def scan(self) -> Index:
        # The file completes the arguments, but the source itself has to stay as it was given.
        return Table._scan(copy.copy(self), self._open())

    def _add_metadata(self, file: ParquetTable) -> None:
        """Takes image columns, class names and splits from Parquet's metadata, where no argument gives them."""
        images, names = file.image_columns(), file.class_names()
        if not (self.image or self.mask or self.in_place) and len(images) == 1:
            self.image, self.label = (
                Template(images[0], "image"),
                self.label or (list(names) if len(names) == 1 else []),
            )
        named = (name for template in self._templates().values() for name in template.columns)
        file.images = set(map(file.own_name, filter(file.has_column, named))).intersection(images)
        if not self.split and parquet.SHARD_SPLIT in file.columns:
            self.split = parquet.SHARD_SPLIT
        if len(self.label) != 1 or self.several_labels or self.labeller.kind == "regression":
            return
        column = file.columns[file.position(self.label[0], "data.source.label")]
        given = {*(self.classes or ()), *(self.class_map.names if self.class_map else ())} - {OTHERS}
        # Numbers in `classes` ask for the ids themselves, unless they are the names.
        by_id = given and all(map(WHOLE_NUMBER.fullmatch, given)) and not given <= set(names.get(column, ()))
        if column in names and not by_id:
            classes = self.classes or list(map(normalize_class_name, names[column]))
            file.named, self.labeller = column, replace(self.labeller, classes=classes)

    def _templates(self) -> dict[str, Template]:
        """Where each of a row's files is, by the index's column for its path."""
        extra_files = {_FILE_COLUMN + name: template for name, template in self.extra_files.items()}
        return {name: one for name, one in {"_image": self.image, "_mask": self.mask, **extra_files}.items() if one}

    def _scan(self, file: TableFile) -> Index:
        self._add_declared_files(file)
        if isinstance(file, ParquetTable):
            self._add_metadata(file)
        needs_labels, unused_splits = self.label and not self.held_out, None
        self._check_columns(file)
        if self.seeks_split and not self.split and (self.columns or not file.is_list):
            taken = [name for option in ("label", "group") for name in self._options().get(option, ())]
            self.split, unused_splits = find_split_column(file, taken, self.derived)
            if self.split:
                log.info("%s: the column %r gives the splits", self.root, self.split)
        index = self._converted(file) if self.in_place else self._of_images(file)
        for check, finding in file.findings.items():
            check.refuse(finding)
        index = index.with_meta(unused_splits=unused_splits) if unused_splits else index
        if self.objects:
            index = objects.gather(self, self.objects, file, index, self._content)
        if self.key or not self.in_place:
            check_keys(index, self.root)
        if self.objects:
            return index
        has_labels = index.columns.keys() & {"label", *index.meta.label_fields.values()}
        if needs_labels and not has_labels:
            raise SourceError(
                f"{self.root}: the column {some(list(self.labellers or self.label))} is empty in every row. Name "
                "another in data.source.label, or for a table to predict on, none."
            )
        if has_labels and self.several_labels and self.labeller.kind != "regression":
            index = checks.with_flags(index, self.flag_values, self.classes or self.label, self.root)
        self._check_numbers(index, f"{self.root}: {some(self.label)}")
        checks.check_categories(index, self.features.categorical, self.root)
        listed = [name for name, own in self.labellers.items() if own and own.classes]
        checks.check_named_labels(index, listed, self.root)
        targets = ["mask" if self.mask else "", *self._dense_fields(), "label" if self.label else ""]
        checks.log_unlabelled(index, " or ".join(filter(None, targets)), self.root)
        return self._finished(index)

    def _dense_fields(self) -> list[str]:
        """The extra maps and masks."""
        return [name for name in self.extra_files if self.field_kinds[name] != "image"]

    def for_trained(self, classes: Sequence[str]) -> "Table":
        # Earlier releases took the ids of one file's ClassLabel for its classes, so their checkpoints have those.
        is_one_file = self.root.suffix.lower() in parquet.SUFFIXES and self.root.is_file()
        are_ids = classes and all(map(WHOLE_NUMBER.fullmatch, classes))
        file = self._open() if is_one_file and are_ids and not (self.classes or self.class_map) else None
        if not isinstance(file, ParquetTable) or not file.class_names():
            return self
        twin = copy.copy(self)
        twin.classes, twin.labeller = list(classes), replace(self.labeller, classes=list(classes))
        return twin

    def _scanner(self) -> TableScanner:
        listing = (self.key, self.group, self.split, self.label, self.several_labels, self.extra, self.labeller)
        return TableScanner(self.features, self.text, self.in_place, *listing, self.labellers)

    def _converted(self, file: TableFile) -> Index:
        """The features and text, mapped from a file in the cache. Without images, that is the whole index."""
        scanner, folder = self._scanner(), self.derived.folder
        options = xxhash.xxh3_64_hexdigest(
            f"[1, {scanner.signature()}, {self.encoding!a}]{' mapped' * self.labeller.mapped}".encode()
            + "".join(map(ascii, self.columns)).encode()
        )
        version = file.version()

        def fill(append: Append) -> dict[str, Any]:
            return {**scanner.to_disk(file, folder, append), "findings": file.findings}

        # DataFrames of one length have one name, and must not replace each other's files.
        subject = f"the columns ({options}) of {self.root}{f' {version}' if self.frame else ''}"
        kept = DiskArrays.of(folder, subject, [_FORMAT, version], fill)
        file.findings |= {Check(name): finding for name, finding in kept.meta.get("findings", {}).items()}
        return Index.load(kept.path)

    def _of_images(self, file: TableFile) -> Index:
        """The index of a table of images. It depends on the image files too, so only features and text are cached."""
        folder, files = self.anchor, self._templates()
        scanner = replace(self._scanner(), features=NO_FEATURES, text=None, listed=True, files=files)
        listed = replace(scanner, resolve=PathResolver(folder, self.files)).to_memory(file)
        columns, meta = listed.columns, replace(listed.meta, image_name=self.image_name)
        stamps = self._embed(file, columns) if isinstance(file, ParquetTable) else []
        on_disk = {name: template for name, template in files.items() if f"{name}_column" not in columns}
        written = [path for name in on_disk for path in columns[name]]
        moved = moved_files(folder, written, self.files.any_extension, self.root)
        for name, template in on_disk.items():
            if moved:
                columns[name] = Texts.of(moved.get(path, path) for path in columns[name])
            template.check_any_exists(file, folder, columns[name], columns["_line"])
        others = [columns[_FILE_COLUMN + name] for name in self.extra_files if self.field_kinds[name] == "image"]
        if (moved or others) and not self.key:
            keys = _keys(columns["_image"], others)
            columns |= {"key": keys, "_hash": hash_texts(keys)}
        images = [hash_texts(column) for column in (columns["_image"], *others)] if self.key or others else []
        if images and (groups := shared_file_groups(images[0], images)) is not None:
            columns[DRAW_GROUP] = groups
        stamps += [paths.file_stamps(folder, columns[name]) for name in on_disk if name != "_mask"]
        if self.text or self.features.columns:
            contents = self._converted(file)
            stamps.append(contents.columns.pop("_stamp"))
            columns, meta = columns | contents.columns, replace(meta, features=contents.meta.features)
        if self.mask:
            rows = {path: row for row, path in enumerate(columns["_mask"])}
            classes, mask_columns = self.meaning.index_columns(
                columns["_mask"], lambda path: self._content(listed.row(rows[path]), "_mask"), self.root
            )
            masks = columns.pop("_mask")
            columns, meta = columns | mask_columns, replace(meta, classes=classes)
            stamps += [mask_stamps(folder, masks)] if "_mask" in on_disk else []
            stamps.append(columns["_mask_classes"])
        if dense := [np.diff(columns[_FILE_COLUMN + name].offsets) > 0 for name in self._dense_fields()]:
            dense += [columns["_annotated"]] if self.mask else [listed.labelled()] if "label" in columns else []
            columns["_annotated"] = np.all(dense, axis=0)
        columns["_stamp"] = paths.joint_stamps(*stamps)
        return Index.of_columns({name: columns[name] for name in (*_FIRST_COLUMNS, *columns) if name in columns}, meta)

    def _embed(self, file: ParquetTable, columns: dict[str, Any]) -> list[Array]:
        """Adds the index's columns for images and masks that the table holds itself, and returns their stamps."""
        stamps, version_of = [], {name: parquet.shard_version(shard) for name, shard in file.shards.items()}
        for column, template in self._templates().items():
            if (name := file.own_name(template.columns[0])) not in file.images or not file.is_embedded(name):
                continue
            field = column.removeprefix(_FILE_COLUMN).removeprefix("_")
            if self.files.loader if self.field_kinds.get(field, field) == "image" else self.files.mask_loader:
                raise ConfigError(f"A loader reads files, but {self.root} holds each {field} itself. Leave it out.")
            versions = np.fromiter((version_of[path.rpartition(":")[0]] for path in columns[column]), np.uint64)
            columns |= {f"{column}_column": Texts.of([name] * len(versions)), "_shard_version": versions}
            # With `key`, a row keeps its name when it moves, so its place counts too.
            stamps += [versions, hash_texts(columns[column]) | np.uint64(1)]
        return stamps


def _keys(images: Texts, others: list[Texts]) -> Texts:
    """Each row's key: its image's path, or where rows share that image, all of its images: `a.jpg+b.jpg`."""
    _, places, counts = np.unique(hash_texts(images), return_inverse=True, return_counts=True)
    rows = zip(counts[places] > 1, images, *others, strict=True)
    return Texts.of("+".join(files) if shared else files[0] for shared, *files in rows)
