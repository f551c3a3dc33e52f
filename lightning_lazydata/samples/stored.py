"""Access to samples after `fixed`: read from shards or, with no storage, preprocessed on demand."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from lightning_lazydata.cache.preprocess import FIELDS, Preprocessor, with_sample_key, with_scenes
from lightning_lazydata.errors import StepError, UnreadableError, counted
from lightning_lazydata.fields.sample import Array, LazyImage, Sample, size_of
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards.madvise import will_need
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.sources.base import Source
from lightning_lazydata.storage.base import Record
from lightning_lazydata.storage.codecs import SPANS, Codec, Jpeg, jpeg_shape

_MOST_LISTED = 50
# A source's size is estimated from 16 of its samples. One with fewer than 1,000 is taken to fit into memory.
_WEIGHED, _WORTH_WEIGHING = 16, 1000


class Samples(ABC):
    """Reads the samples of an index by row. Their arrays may be read-only views of the cache."""

    #: How many offline copies each sample has. Copy k of a row is read as the row `row + k * len(index)`.
    copies = 1
    #: Whether `fetch` decodes and copies no pixels, so that holding a whole batch's samples takes little memory.
    lazy = False

    def __init__(self, index: Index) -> None:
        self.index = index

    @abstractmethod
    def read(self, row: int, seed: int | None = None) -> Sample:
        """One sample. `seed` is given in training, for samples that are drawn at random, as patches are."""

    def fetch(self, rows: Array, seeds: Iterable[int | None]) -> Iterator[Sample]:
        """As `read` for each row, but an image may be a `LazyImage`, which is decoded when its pixels are needed."""
        return (self.read(row, seed) for row, seed in zip(rows.tolist(), seeds, strict=True))

    def copy_rows(self, rows: Array, turns: Array | int) -> Array:
        """The rows to read for these samples' offline copies. `turns`, such as the epoch, chooses the copy."""
        return rows if self.copies == 1 else rows + np.asarray(turns, np.int64) % self.copies * len(self.index)

    def read_many(self, rows: Array) -> dict[str, list[Any]] | None:
        """The values of these rows by field, or None if they have to be read one by one."""
        return None

    def stored_bytes(self) -> int:
        """About how much a pass over all the samples reads, or 0 if that is not known."""
        return 0

    def expect(self, rows: Array) -> None:  # noqa: B027
        """A hint that these rows are about to be read."""

    def prefetch(self, batches: Iterator[Array]) -> Generator[None, None, None]:
        """Downloads shards ahead of these batches of rows. Call `next` on it before each batch."""
        yield from ()

    def maps_pixels(self, axes: int) -> bool:
        """Whether only the part of an image (2 `axes`) or a stack (3) that is used is ever read."""
        return False

    def record_name(self, row: int) -> str | None:
        """A name for the row's cached pixels, which no other content ever has. None if they are not cached."""
        return None

    @property
    def unreadable(self) -> dict[int, str]:
        """Why samples cannot be read, by their rows."""
        return self.index.meta.unreadable


class ShardSamples(Samples):
    """Samples that are read from shards, those of a cache or of an export."""

    def __init__(self, index: Index, reader: ShardReader, codec: Codec) -> None:
        super().__init__(index)
        self.codec, self.reader, self._locator = codec, reader, reader.locator
        self._shard_column, self._row_column = reader.locator.columns
        # An export of a table of features has no shards: its index is all there is to it.
        self.has_records = self._shard_column in index.columns

    def places(self, rows: Any) -> tuple[Any, Any]:
        """The shard that has each row's record, and the record's number in it. `rows` is one row or an array."""
        return self.index.columns[self._shard_column][rows], self.index.columns[self._row_column][rows]

    def maps_pixels(self, axes: int) -> bool:
        # A codec encodes each plane of a volume or a clip apart.
        return self._locator.maps_large_arrays and (axes == 3 or (self.codec.field == "image" and not self.codec.lossy))

    def record_name(self, row: int) -> str | None:
        shard, row = self.places(row)
        return f"{self._locator.names[shard]} {row}"

    @functools.cached_property
    def lazy(self) -> bool:  # type: ignore[override]
        return is_lazy(self.codec, self._locator.is_mapped) and self._locator.files_stay

    def stored_bytes(self) -> int:
        return self._locator.nbytes // self.copies

    def expect(self, rows: Array) -> None:
        if self.has_records and self._locator.files_stay and self._locator.is_mapped:
            records = map(self.reader.read, *(column.tolist() for column in self.places(rows)))
            will_need(array for record in records for array in record.values())

    def prefetch(self, batches: Iterator[Array]) -> Generator[None, None, None]:
        return self._locator.prefetch(self.places(rows)[0] for rows in batches)

    def read_many(self, rows: Array) -> dict[str, list[Any]] | None:
        return None if self.has_records else {}

    def read(self, row: int, seed: int | None = None) -> Sample:
        return self.codec.to_sample(self.record(row))

    def fetch(self, rows: Array, seeds: Iterable[int | None]) -> Iterator[Sample]:
        if not self.has_records:
            return super().fetch(rows, seeds)
        places = (column.tolist() for column in self.places(rows))
        to_sample = self._with_lazy_image if type(self.codec) is Jpeg else self.codec.to_sample
        return (to_sample(self.reader.read(shard, row)) for shard, row in zip(*places, strict=True))

    def _with_lazy_image(self, record: Record) -> Sample:
        if Jpeg.field in record and SPANS not in record:
            # If its header is damaged, decoding it says so.
            with contextlib.suppress(ValueError):
                shape = jpeg_shape(record[Jpeg.field])
                image = LazyImage(shape, np.dtype(np.uint8), record.pop(Jpeg.field), self.codec.decode)
                return {**self.codec.to_sample(record), "image": image}
        return self.codec.to_sample(record)

    def record(self, row: int) -> Record:
        """The sample as it is stored, before the codec decodes it."""
        if not self.has_records:
            return {}
        shard, row = self.places(row)
        return self.reader.read(int(shard), int(row))

    def is_whole(self, row: int) -> bool:
        """Whether the row's record has all of the sample's fields. A scene's pixels stay in the source."""
        return True


class SceneSamples(ShardSamples):
    """Cached samples whose scenes are not in the shards, but are read from the source."""

    def __init__(self, index: Index, reader: ShardReader, preprocessor: Preprocessor) -> None:
        super().__init__(index, reader, preprocessor.codec)
        self._preprocessor = preprocessor
        self._scenes: dict[int, Sample] = {}

    def read(self, row: int, seed: int | None = None) -> Sample:
        sample = super().read(row)
        if FIELDS not in sample:
            return sample
        if row not in self._scenes:
            names = [name for name in sample[FIELDS].split() if name not in sample]
            with with_sample_key(self.index.keys[row]):
                raw = self._preprocessor.read(self.index.row(row))
                self._scenes[row] = self._preprocessor.decode({name: raw[name] for name in names})
        return with_scenes(sample, self._scenes[row])

    def fetch(self, rows: Array, seeds: Iterable[int | None]) -> Iterator[Sample]:
        return Samples.fetch(self, rows, seeds)

    def is_whole(self, row: int) -> bool:
        return not any(name.startswith(FIELDS) for name in self.record(row))


class LiveSamples(Samples):
    """Samples that are read from the source and put through `fixed` each time."""

    def __init__(self, index: Index, preprocessor: Preprocessor) -> None:
        super().__init__(index)
        self._preprocessor = preprocessor

    def stored_bytes(self) -> int:
        sizes = []
        for row in range(0, len(self.index), len(self.index) // _WEIGHED) if len(self.index) >= _WORTH_WEIGHING else ():
            with contextlib.suppress(UnreadableError):
                sizes.append(size_of(self._preprocessor.read(self.index.row(row))))
        return sum(sizes) * len(self.index) // max(1, len(sizes))

    def read_many(self, rows: Array) -> dict[str, list[Any]] | None:
        if not self._preprocessor.source.in_place:
            return None
        # If a sample fails or differs from the rest, they are read one by one, which names it in the error.
        with contextlib.suppress(StopIteration, StepError):
            read = self._preprocessor.source.read_many(self.index, rows)
            if not self._preprocessor.stage.steps:
                return read
            made = [self._preprocessor.transform({name: read[name][at] for name in read}) for at in range(len(rows))]
            if all(sample.keys() == made[0].keys() for sample in made):
                return {name: [sample[name] for sample in made] for name in made[0]}
        return None

    def read(self, row: int, seed: int | None = None) -> Sample:
        try:
            with with_sample_key(self.index.keys[row]):
                make = self._preprocessor
                sample = make.transform(make.decode(make.read(self.index.row(row))))
                return make.as_cached(sample) if make.codec.lossy else sample
        except UnreadableError as error:
            raise UnreadableError(f"{error}. Mend or remove it, or set data.on_error=skip.") from error.__cause__


def is_lazy(codec: Codec, is_mapped: bool) -> bool:
    """Whether fetching a record of this codec touches no pixels. A JPEG is small enough to hold even as a copy."""
    return type(codec) is Jpeg or (type(codec) is Codec and is_mapped)


def list_unreadable(index: Index, source: Source) -> str:
    """A message that lists the unreadable samples with their reasons."""
    reasons = list(index.meta.unreadable.items())
    lines = [f"  {index.keys[row]}: {reason}" for row, reason in reasons[:_MOST_LISTED]]
    if len(reasons) > _MOST_LISTED:
        lines.append(f"  and {len(reasons) - _MOST_LISTED:,} more; with on_error=skip, dm.skipped has them all")
    return "\n".join([f"{counted(len(reasons), 'sample')} of {source.place()} cannot be read:", *lines])
