"""The `arrays` source: arrays with a row for each sample, in HDF5, npz or npy files, or in memory."""

import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, some
from lightning_lazydata.fields.kinds import spatial_axes
from lightning_lazydata.fields.sample import DECLARE_STACK, Array, Sample
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.containers.array_files import ArrayLocation, array_names, close_open_arrays
from lightning_lazydata.sources.containers.large_rows import LargeRow
from lightning_lazydata.sources.decoding.channels import CHANNELS, channel_place
from lightning_lazydata.sources.derived_files import DerivedFilesSource
from lightning_lazydata.sources.labels.classes import Classes, ClassSource
from lightning_lazydata.sources.paired.masks import MaskOptions


class Arrays(DerivedFilesSource, ClassSource):
    """Samples that are rows of arrays.

    Each field is an array's name in the HDF5 or npz file at `root`, the path of an npy file, or an array in memory.
    `target` is a map, and `extra` maps the names of extra fields to arrays. `channels` is first or last, for shapes
    that do not tell. `ignore_index` is the id of a mask's pixels that have no class.
    """

    thread_safe = positional_keys = True

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        image: Any = None,
        mask: Any = None,
        target: Any = None,
        features: Any = None,
        label: Any = None,
        group: Any = None,
        extra: Mapping[str, Any] | Sequence[str] | None = None,
        classes: Classes = None,
        channels: str = "auto",
        ignore_index: int | None = None,
    ) -> None:
        self.root = None if root is None else config.absolute(root, "data.source.root")
        self._set_classes(classes)
        self.channels = config.one_of(channels, CHANNELS, "data.source.channels")
        self._mask_options = MaskOptions(None, ignore_index, None)
        if image is None and features is None and self.root is not None and self.root.suffix == ".npy":
            image = self.root
        given = {"image": image, "mask": mask, "features": features, "label": label, "group": group}
        if target is not None:
            if image is None:
                raise ConfigError("data.source.target is a map for each image. Give numbers as data.source.label.")
            given["target"], self.field_kinds = target, {"target": "map"}
        more = array_fields.extra_fields(extra, given)
        self.arrays = {name: self._locate(name, one) for name, one in (given | more).items() if one is not None}

    def _locate(self, field: str, given: Any) -> ArrayLocation | Array:
        if isinstance(given, str | os.PathLike):
            path = Path(given).expanduser()
            if self.root is not None and path.suffix != ".npy" and not self.root.is_dir():
                return ArrayLocation(self.root, str(given))
            return ArrayLocation(self.anchor / path if self.anchor else config.absolute(path, f"data.source.{field}"))
        # These two are kept as paths: an h5py Dataset cannot be pickled for a worker, and a memmap is copied whole.
        if isinstance(given, h5py.Dataset) and given.file.mode == "r" and os.path.isfile(given.file.filename):
            return ArrayLocation(Path(given.file.filename).absolute(), given.name)
        if isinstance(given, np.memmap) and isinstance(given.base, mmap.mmap) and given.mode == "r" and given.filename:
            layout = given.dtype, given.offset, given.shape, "C" if given.flags.c_contiguous else "F"
            return ArrayLocation(Path(given.filename), layout=layout)
        try:
            return array_fields.to_numpy(given)
        except ValueError as error:
            raise ConfigError(f"The rows of data.source.{field} differ in shape. Give them as a Dataset.") from error

    def place(self) -> str:
        first = next(iter(self.arrays.values()), self.root)
        return str(first) if isinstance(first, ArrayLocation | Path) else "the data in memory"

    def _read_by_row(self) -> dict[str, str]:
        """The kind of each field that is read a row at a time. Others are read whole, into the index."""
        own = {name: name for name in ("image", "mask", "features") if name in self.arrays}
        declared = array_fields.declared_arrays(self.arrays, self.field_kinds)
        return own | {name: self.field_kinds[name] for name in declared}

    def _rows(self, field: str) -> Any:
        array = self.arrays[field]
        return array.rows(self.derived) if isinstance(array, ArrayLocation) else array

    def _describe(self, field: str) -> str:
        """A field's config key and file, for errors."""
        array = self.arrays[field]
        return f"data.source.{field} ({array})" if isinstance(array, ArrayLocation) else f"data.source.{field}"

    def read(self, row: Mapping[str, Any]) -> Sample:
        return {field: self._field(field, kind, int(row["key"])) for field, kind in self._read_by_row().items()}

    def _field(self, field: str, kind: str, number: int) -> Array | LargeRow:
        array, large, axes = self.arrays[field], None, spatial_axes(self.field_kinds)
        if self.reads_scenes and isinstance(array, ArrayLocation):
            large = LargeRow.of(array, self.derived, number, field, kind, self.channels)
        return large or array_fields.as_field(field, np.asarray(self._rows(field)[number]), self.channels, kind, axes)

    def with_scenes(self, wanted: bool) -> Self:
        return self if wanted == self.reads_scenes else self._with_options(reads_scenes=wanted)

    def scan(self) -> Index:
        close_open_arrays()
        count, by_row = self._checked_length(), self._read_by_row()
        whole = {field: np.asarray(self._rows(field)[:]) for field in self.arrays if field not in by_row}
        labels, classes = None, self.classes or []
        if "label" in whole:
            labels, classes = self._parse_labels(whole.pop("label"), self._describe("label"))
        groups = array_fields.as_texts(whole.pop("group"), self._describe("group")) if "group" in whole else None
        columns: dict[str, Any] = {field: self._column(field, values) for field, values in whole.items()}
        if "mask" in self.arrays:
            columns |= array_fields.mask_columns(count, classes)
        elif "target" in by_row and labels is None:
            columns["_annotated"] = np.ones(count, bool)
        read = [self.arrays[field] for field in by_row]
        stamps = tuple(array.stamp(self.derived) if isinstance(array, ArrayLocation) else 0 for array in read)
        stamp = hash(stamps) % 2**63 if all(stamps) else 0
        keys, same = map(str, range(count)), np.full(count, stamp, np.uint64)
        return self._finished(Index(keys, labels=labels, classes=classes, groups=groups, stamps=same, columns=columns))

    def identity(self) -> object:
        read = {field: self.arrays[field] for field in self._read_by_row()}
        files = {field: array.signature() for field, array in read.items() if isinstance(array, ArrayLocation)}
        return type(self), files, self.channels, *["scenes"] * self.reads_scenes, *self.field_kinds.items()

    def _column(self, field: str, values: Array) -> Any:
        if values.dtype.kind in "biuf":
            return array_fields.as_numbers(values, field)
        return Texts.of(array_fields.as_texts(values, self._describe(field)))

    def _checked_length(self) -> int:
        """The number of samples. Raises if an array is absent, or has the wrong shape or length."""
        if "image" not in self.arrays and "features" not in self.arrays:
            names = array_names(self.root) if self.root else []
            hint = f" {self.root} has: {some(names, 25)}." if names else ""
            raise ConfigError(f"data.source.image or data.source.features must name an array.{hint}")
        lengths, kinds, axes = {}, self._read_by_row(), spatial_axes(self.field_kinds)
        for field, array in self.arrays.items():
            if isinstance(array, ArrayLocation) and require(array.path, f"data.source.{field}").is_dir():
                raise SourceError(f"{self._describe(field)} is a folder. Name an npy file.")
            rows, kind = self._rows(field), kinds.get(field, "")
            has_pixels = array_fields.has_pixels(kind)
            lacks_numbers = (has_pixels or kind == "features") and rows.dtype.kind not in "biuf"
            if not rows.shape or lacks_numbers or (has_pixels and len(rows.shape) not in (axes + 1, axes + 2)):
                hint = f"; {DECLARE_STACK}" * (axes == 2 and len(rows.shape) > 4)
                raise SourceError(
                    f"{self._describe(field)} is {rows.dtype} of shape {rows.shape}. Give an array with one "
                    f"{kind or field} for each sample along its first axis{hint}."
                )
            is_image = axes == 2 and array_fields.has_channels(kind)
            if is_image and self.channels == "auto" and not channel_place(rows.shape[1:]):
                raise SourceError(
                    f"{self._describe(field)} has the shape {rows.shape}, whose channels may come first or last. "
                    "Set data.source.channels to first or last."
                )
            lengths[field] = int(rows.shape[0])
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{self._describe(field)} has {length:,}" for field, length in lengths.items())
            raise SourceError(f"The arrays differ in length: {found}. Name arrays with a row for each sample.")
        return next(iter(lengths.values()))
