"""Samples after `fixed`, from the cache or, with no storage, made when they are asked for."""

import contextlib
import functools
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from lightning_lazydata import config
from lightning_lazydata.arrayfile import hold
from lightning_lazydata.cache.advice import will_need
from lightning_lazydata.cache.crew import Crew
from lightning_lazydata.cache.estimate import trial
from lightning_lazydata.cache.maker import Maker, naming
from lightning_lazydata.cache.reader import Reader
from lightning_lazydata.cache.shards import size_in
from lightning_lazydata.cache.update import Preflight, Update
from lightning_lazydata.errors import StepError, UnreadableError, counted
from lightning_lazydata.index import Index
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.sample import Array, Sample, size_of
from lightning_lazydata.sources.base import Source
from lightning_lazydata.storage.base import Record, Storage
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.storage.memmap import Memmap

# With no storage, a smaller index is not worth a file.
_WORTH_SHARING_BYTES = 1 << 20
_MOST_LISTED, _MOST_TRIED = 50, 4096
_WEIGHED, _WORTH_WEIGHING = 16, 1000


def cache_folder(given: Any) -> Path:
    default = os.environ.get("LAZYDATA_CACHE") or platformdirs.user_cache_dir("lightning-lazydata", appauthor=False)
    return config.absolute(default if given is None else given, "data.cache_dir")


class Samples(ABC):
    """The rows of an index, as samples. Their arrays may be read-only views of the cache."""

    def __init__(self, index: Index) -> None:
        self.index = index

    @abstractmethod
    def read(self, row: int, seed: int | None = None) -> Sample:
        """`seed` is given in training, for samples that are themselves drawn at random."""

    def read_many(self, rows: Array) -> dict[str, list[Any]] | None:
        """Each field of these rows, or None if they are to be read one by one."""
        return None

    def stored_bytes(self) -> int:
        """About how much a pass over all the samples reads, or 0 if that is not known."""
        return 0

    def expect(self, rows: Array) -> None:  # noqa: B027
        """These rows are about to be read."""

    @property
    def maps_images(self) -> bool:
        """Whether an image is a view of its shard, so that only the part that is used is ever read."""
        return False

    @property
    def unreadable(self) -> dict[int, str]:
        return self.index.meta.unreadable


class CachedSamples(Samples):
    def __init__(self, index: Index, cache_dir: Path, storage: Storage, codec: Codec) -> None:
        super().__init__(index)
        self.reader = Reader(cache_dir / str(index.meta.store) / "shards", index.meta.shards, storage)
        self.codec = codec

    @functools.cached_property
    def _mapped_fields(self) -> list[str]:
        columns = self.reader.table(0).dtype.names if self.index.meta.shards else ()
        return [column.removesuffix(":offset") for column in columns if column.endswith(":offset")]

    @property
    def maps_images(self) -> bool:
        return not self.codec.lossy and "image" in self._mapped_fields

    def stored_bytes(self) -> int:
        return sum(map(size_in, self.index.meta.shards))

    def expect(self, rows: Array) -> None:
        if self._mapped_fields:
            columns = self.index.columns
            places = zip(columns["_shard"][rows].tolist(), columns["_row"][rows].tolist(), strict=True)
            will_need(array for place in places for array in self.reader.read(*place).values())

    def read(self, row: int, seed: int | None = None) -> Sample:
        return self.codec.to_sample(self.record(row))

    def record(self, row: int) -> Record:
        columns = self.index.columns
        return self.reader.read(columns["_shard"].item(row), columns["_row"].item(row))


class LiveSamples(Samples):
    def __init__(self, index: Index, maker: Maker) -> None:
        super().__init__(index)
        self._maker = maker

    def stored_bytes(self) -> int:
        sizes = []
        for row in range(0, len(self.index), len(self.index) // _WEIGHED) if len(self.index) >= _WORTH_WEIGHING else ():
            with contextlib.suppress(UnreadableError):
                sizes.append(size_of(self._maker.read(self.index.row(row))))
        return sum(sizes) * len(self.index) // max(1, len(sizes))

    def read_many(self, rows: Array) -> dict[str, list[Any]] | None:
        if not self._maker.source.in_place:
            return None
        try:
            read = self._maker.source.read_many(self.index, rows)
        except StopIteration:
            # It would end the epoch. Read one by one, the sample is named as unreadable.
            return None
        if not self._maker.stage.steps:
            return read
        # Read one by one, a sample that fails or differs from the rest gets its name in the error.
        with contextlib.suppress(StepError):
            made = [self._maker.transform({name: read[name][at] for name in read}) for at in range(len(rows))]
            if all(sample.keys() == made[0].keys() for sample in made):
                return {name: [sample[name] for sample in made] for name in made[0]}
        return None

    def read(self, row: int, seed: int | None = None) -> Sample:
        try:
            with naming(self.index.keys[row]):
                return self._maker.transform(self._maker.decode(self._maker.read(self.index.row(row))))
        except UnreadableError as error:
            raise UnreadableError(f"{error}. Mend or remove it, or set data.on_error=skip.") from error.__cause__


@dataclass(frozen=True)
class Cache:
    """The arguments that say where and how samples are kept."""

    folder: Path
    storage: Storage | None
    codec: Codec
    crew: Crew
    skip_unreadable: bool

    def prepare(self, source: Source, fixed: Stage, index: Index, preflight: Preflight) -> Samples:
        maker = Maker(source, fixed, self.codec)
        if self.storage is not None:
            # The name keeps the update, and so its hold on the store, until the samples hold their index.
            update = Update(maker, self.storage, index, self.folder)
            index = update.run(self.crew, preflight)
        else:
            rows = np.linspace(0, len(index) - 1, min(len(index), _MOST_TRIED)).astype(int)
            preflight(trial(Maker(source, fixed, Codec(), keeps_pixels=False), index, rows).samples)
            if self.skip_unreadable and not source.in_place:
                decoder = Maker(source, Stage((), "fixed"), Codec(), keeps_pixels=False)
                update = Update(decoder, Memmap(), index, self.folder)
                index = update.run(self.crew, lambda samples: None)
            elif not (index.is_computed or index.path) and index.nbytes > _WORTH_SHARING_BYTES:
                index = Index.of_columns({k: v for k, v in index.columns.items() if k != "_stamp"}, index.meta)
                index = index.shared(self.folder / "indexes")
        samples = self.open(source, fixed, index)
        if samples.unreadable and not self.skip_unreadable:
            raise UnreadableError(
                f"{list_unreadable(samples, source)}\n"
                "The rest is cached. Mend or remove these, or set data.on_error=skip."
            )
        return samples

    def open(self, source: Source, fixed: Stage, index: Index) -> Samples:
        """The samples of an index that `prepare` made, in this process or another."""
        samples = (
            LiveSamples(index, Maker(source, fixed, self.codec))
            if self.storage is None
            else CachedSamples(index, self.folder, self.storage, self.codec)
        )
        if index.path:
            hold(index.path, samples)
        return samples


def list_unreadable(samples: Samples, source: Source) -> str:
    reasons = list(samples.unreadable.items())
    lines = [f"  {samples.index.keys[row]}: {reason}" for row, reason in reasons[:_MOST_LISTED]]
    if len(reasons) > _MOST_LISTED:
        lines.append(f"  and {len(reasons) - _MOST_LISTED:,} more; with on_error=skip, dm.skipped has them all")
    return "\n".join([f"{counted(len(reasons), 'sample')} of {source.place()} cannot be read:", *lines])
