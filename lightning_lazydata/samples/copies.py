"""Offline copies: the results of the pipeline's `offline` stage, several for each training sample.

They are the samples of a second, ordinary cache. Its source is the result of `fixed`, with a seed for each copy. The
seed comes from that result's content and the copy's number, so neither the run's seed nor the split changes a copy.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.cache.preprocess import SEED, Preprocessor, with_sample_key
from lightning_lazydata.errors import ConfigError, UnreadableError
from lightning_lazydata.fields.sample import Array, Sample, digest
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import Index, IndexMeta
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.cache import Cache, PendingSync
from lightning_lazydata.samples.stored import Samples, ShardSamples, list_unreadable
from lightning_lazydata.shards.manifest import COPY_ROWS, COPY_SHARDS
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.exported import Exported


def _seeded(sample: Sample, copy: int) -> Sample:
    return {**sample, SEED: np.uint64(xxhash.xxh3_64_intdigest(digest(sample), copy))}


class CopySource(Source):
    """The source of the copies' cache: each of these `rows` of `samples`, once for each copy.

    It lists every sample's first copy, then every second one, and so on, so that an epoch reads few of the shards.
    """

    def __init__(self, original: Source, samples: Samples, rows: Array, copies: int) -> None:
        self._samples, self._rows, self._copies = samples, np.sort(rows), copies
        self._place, self.root = f"{original.place()} + offline copies", original.anchor
        # Data in memory is told apart by its stamps alone, and describing it may be dear.
        is_stored = original.anchor or isinstance(original, Exported)
        self._identity = original.identity() if is_stored else None, samples.index.meta.store

    def place(self) -> str:
        return self._place

    def identity(self) -> Any:
        return self._identity

    def scan(self) -> Index:
        index, count = self._samples.index, self._copies
        keys = Texts.of(f"{index.keys[row]} (copy {copy})" for copy in range(count) for row in self._rows.tolist())
        copies, stamps = np.repeat(np.arange(count, dtype=np.int32), len(self._rows)), np.tile(self._stamps(), count)
        columns: dict[str, Any] = {"key": keys, "_hash": hash_texts(keys), "_copy": copies}
        columns |= {"_sample": np.tile(self._rows, count), "_stamp": np.where(stamps, mix(stamps, copies), stamps)}
        return Index.of_columns(columns, IndexMeta())

    def _stamps(self) -> Array:
        """A number for each sample that changes when its record does, or 0 if it is read from the source.

        Shards never change, so the shard's name and the row in it are enough.
        """
        if not isinstance(self._samples, ShardSamples) or not self._samples.has_records:
            return np.zeros(len(self._rows), np.uint64)
        shards, rows = self._samples.places(self._rows)
        return mix(hash_texts(self._samples.reader.locator.names)[shards], rows)

    def read(self, row: Mapping[str, Any]) -> Sample:
        return _seeded(self._samples.read(int(row["_sample"])), int(row["_copy"]))


class CachedCopies(ShardSamples):
    """The copies in a cache, numbered by the rows of `index`. `stored` is the cache of a `CopySource`."""

    def __init__(self, index: Index, stored: ShardSamples) -> None:
        super().__init__(index, stored.reader, stored.codec)
        self.stored, self.has_records = stored, True
        self.copies = int(stored.index.columns["_copy"][-1]) + 1

    def places(self, rows: Any) -> tuple[Any, Any]:
        copies, rows = divmod(rows, len(self.index))
        each = len(self.stored.index) // self.copies
        return self.stored.places(copies * each + self.stored.index.columns["_sample"][:each].searchsorted(rows))


class ExportedCopies(ShardSamples):
    """The first `copies` of the copies in an export. Its index has their places, in a column for each copy."""

    def __init__(self, index: Index, export: Exported, copies: int) -> None:
        super().__init__(index, *export.prebuilt_shards())
        self.copies = copies

    def places(self, rows: Any) -> tuple[Any, Any]:
        copies, rows = divmod(rows, len(self.index))
        return self.index.columns[COPY_SHARDS][rows, copies], self.index.columns[COPY_ROWS][rows, copies]


class LiveCopies(Samples):
    """Copies that are made each time they are read. With `encodes`, they go through the codec as cached ones do."""

    def __init__(self, samples: Samples, preprocessor: Preprocessor, copies: int, encodes: bool) -> None:
        super().__init__(samples.index)
        self._samples, self._preprocessor, self.copies, self._encodes = samples, preprocessor, copies, encodes

    def read(self, row: int, seed: int | None = None) -> Sample:
        copy, row = divmod(row, len(self.index))
        raw, make = _seeded(self._samples.read(row), copy), self._preprocessor
        with with_sample_key(f"{self.index.keys[row]} (copy {copy})"):
            return make.codec.to_sample(make.record(raw)) if self._encodes else make.transform(make.decode(raw))


@dataclasses.dataclass(frozen=True)
class Offline:
    """Makes or opens the copies of a source's samples. If `stage` has no steps, the source is an export with copies."""

    source: Source
    stage: Stage
    copies: int
    cache: Cache

    @property
    def is_cached(self) -> bool:
        return bool(self.stage.steps and self.cache.storage)

    def unbuilt(self, samples: Samples, rows: Array) -> Samples:
        """The copies of these rows, with no cache built: an export's own, or else ones that are made when read."""
        if self.stage.steps:
            preprocessor = Preprocessor(self.source, self.stage, self.cache.codec)
            return LiveCopies(samples, preprocessor, self.copies, self.is_cached)
        assert isinstance(self.source, Exported)
        if len(lacking := rows[samples.index.columns[COPY_SHARDS][rows, 0] < 0]):
            raise ConfigError(
                f"{self.source.place()} has no offline copies of {samples.index.keys[lacking[0]]}, which was not in "
                "its train split. Keep the export's split, export again, or set data.pipeline.copies=0."
            )
        return ExportedCopies(samples.index, self.source, self.copies)

    @contextlib.contextmanager
    def sync(self, samples: Samples, rows: Array) -> Iterator[PendingSync]:
        """As `Cache.sync`, for the copies of these rows. Those that were `tried` are given by their samples' rows."""
        if not self.is_cached:
            yield PendingSync(None, lambda: self.unbuilt(samples, rows))
            return
        source = CopySource(self.source, samples, rows, self.copies)
        index, cache = source.scan(), dataclasses.replace(self.cache, skip_unreadable=True)
        with cache.sync(source, self.stage, index) as sync:
            sync.tried = sync.tried and {int(index.columns["_sample"][row]): one for row, one in sync.tried.items()}
            yield PendingSync(sync.tried, lambda: self._open_readable(samples, sync.finish().index, source))

    def _open_readable(self, samples: Samples, index: Index, source: Source) -> Samples:
        if index.meta.unreadable:
            raise UnreadableError(
                f"{list_unreadable(index, source)}\nThe other copies are cached. Mend data.pipeline.offline, or take "
                "these samples out of the train split."
            )
        return self.open(samples, index)

    def open(self, samples: Samples, index: Index) -> Samples:
        """The copies with this index, which `sync` made in this process or another."""
        stored = self.cache.open(CopySource(self.source, samples, np.zeros(0, int), 0), self.stage, index)
        assert isinstance(stored, ShardSamples)
        return CachedCopies(samples.index, stored)
