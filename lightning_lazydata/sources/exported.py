"""The source that reads what `dm.export` wrote: samples after `fixed`, with their labels and splits."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_lazydata.errors import ConfigError, ExportError, MissingFileError, UnreadableError, byte_size
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.files.atomic import write_json
from lightning_lazydata.files.cache_paths import FETCHED, FetchedPaths
from lightning_lazydata.files.in_use import mark_in_use
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards.fetch import ExportFiles, default_limit
from lightning_lazydata.shards.format import size_in
from lightning_lazydata.shards.locators import ExportLocator
from lightning_lazydata.shards.manifest import MANIFEST, ROW, SHARD, ExportManifest
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.shards.transfer import ExportLocation
from lightning_lazydata.sources.base import class_names, require, settle_classes
from lightning_lazydata.sources.concatenation import renumbered
from lightning_lazydata.sources.decoding.images import ImageFile
from lightning_lazydata.sources.derived_files import DerivedFilesSource
from lightning_lazydata.storage.codecs import SPANS, Codec
from lightning_lazydata.storage.parse import CODECS


class Exported(DerivedFilesSource):
    """An export, in a folder or at an fsspec URL such as `s3://bucket/flowers`.

    Args:
        root: what was given to `dm.export`.
        classes: the names in another order, or with more among them.
        cache_gb: the most that shards from a URL may take of this machine's disk. By default, half of what is free.
    """

    def __init__(self, root: Any, *, classes: Iterable[Any] | None = None, cache_gb: float | None = None) -> None:
        self._location, self.classes = ExportLocation.parse(root, "data.source.root"), class_names(classes)
        self.root = self._location.folder
        number = isinstance(cache_gb, numbers.Real) and not isinstance(cache_gb, bool)
        if cache_gb is not None and not (number and 0 < cache_gb < math.inf):
            raise ConfigError(f"data.source.cache_gb cannot be {cache_gb!r}. Give a number of gigabytes, such as 50.")
        self.cache_gb = cache_gb

    def place(self) -> str:
        return self._location.url

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return not self.manifest.shards

    @property
    def field_kinds(self) -> Mapping[str, str]:  # type: ignore[override]
        return self.manifest.kinds

    def with_kinds(self, kinds: Mapping[str, str]) -> "Exported":
        return self

    def flip_pairs(self) -> list[tuple[int, int]] | None:
        return self.manifest.flip_pairs or None

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        return {}

    def identity(self) -> object:
        return self.manifest.index

    @functools.cached_property
    def manifest(self) -> ExportManifest:
        """The export's manifest. It is read once, so that a run keeps to the export that it began with."""
        if self.root:
            require(self.root)
        if (content := self._location.manifest()) is None:
            raise MissingFileError(
                f"data.source.root: {self.place()} has no {MANIFEST}, so it is no export, or one that is not finished. "
                "Give the place that dm.export wrote to."
            )
        return ExportManifest.parse(content, self.place())

    @functools.cached_property
    def _files(self) -> ExportFiles:
        folder = self.derived.path(self.place(), FETCHED)
        limit = default_limit(folder) if self.cache_gb is None else round(self.cache_gb * 1e9)
        largest = max((size_in(data) + size_in(table) for data, table in self.manifest.shards), default=0)
        if limit < largest and not self.root:
            raise ConfigError(
                f"{self.place()} has a shard of {byte_size(largest)}, but the cache may hold only {byte_size(limit)}. "
                "Raise data.source.cache_gb, or set data.cache_dir to a larger disk."
            )
        note = FetchedPaths(folder).note
        with contextlib.suppress(OSError):
            if not note.exists():
                write_json(note, {"format": 1, "place": self.place()})
        files = ExportFiles(self._location, folder, limit)
        mark_in_use(note, files)
        return files

    @functools.cached_property
    def _reader(self) -> ShardReader:
        return ShardReader(ExportLocator(self._files, self.manifest))

    def prebuilt_shards(self) -> tuple[ShardReader, Codec]:
        return self._reader, CODECS[self.manifest.codec]()

    def scan(self) -> Index:
        files = self._files
        try:
            index = files.open_with(self.manifest.index, Index.load)
        except (ValueError, KeyError) as error:
            raise ExportError(
                f"{self.place()}: its index is not as dm.export writes one ({error}). Export it again."
            ) from error
        if self.classes in (None, index.classes):
            return index
        classes = settle_classes({"the export": index.classes}, self.classes, self.place())
        if "_box_labels" in index.columns and classes[0] != index.classes[0]:
            raise ConfigError(f"data.source.classes must start with {index.classes[0]!r}, which is class 0 for boxes.")
        if "_mask_classes" in index.columns and classes[: len(index.classes)] != index.classes:
            raise ConfigError(
                f"The masks of {self.place()} are numbered already. Start data.source.classes with {index.classes}."
            )
        columns = renumbered(index, classes)
        return Index.of_columns(columns, index.meta).with_meta(classes=classes).shared(files.folder)

    def read(self, row: Mapping[str, Any]) -> Sample:
        if SHARD not in row:
            return {}
        if row[SHARD] < 0:
            raise UnreadableError("it was in no split, so it was not exported")
        reader, codec = self.prebuilt_shards()
        record = reader.read(int(row[SHARD]), int(row[ROW]))
        # As from any source, an image in a file format is left for the caller to decode, if it needs the pixels.
        if "." in codec.field and codec.field in record and SPANS not in record:
            return {"image": ImageFile(record.pop(codec.field).tobytes(), "unchanged"), **codec.to_sample(record)}
        return codec.to_sample(record)
