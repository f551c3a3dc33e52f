"""A trial on a few samples before a build. It checks that `fixed` is not random, and that the cache will fit."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.errors import CacheError, ConfigError, UnreadableError, byte_size, warn
from lightning_lazydata.fields.sample import Array, Sample, same
from lightning_lazydata.fields.scene import Scene, scenes_of
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.checks import values
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.reader import read_draft
from lightning_lazydata.shards.writer import write_draft
from lightning_lazydata.storage.base import Record, Storage, schema
from lightning_lazydata.storage.codecs import Jpeg
from lightning_lazydata.storage.parse import name_of

# A trial makes up to TRIAL_SAMPLES and probes the first _PROBED for randomness. It stops early at a time or a size.
TRIAL_SAMPLES, _PROBED, _PATIENCE_S, _MOST_KEPT_BYTES = 12, 2, 2.0, 128 << 20
TABLE_BYTES, _BLOCK_BYTES, _MOST_WRITTEN_BYTES = 100, 4096, 1 << 20
_MOST_TRIED_BYTES = 4 << 20


@dataclass
class BuildEstimate:
    """The time and the memory that one sample takes to build, as a trial measured them."""

    seconds: float = 1e-3
    record_bytes: float = 0
    decoded_bytes: float = 0
    #: False if the trial hung in a forked worker.
    survives_fork: bool = True
    #: The samples that were tried, after `fixed`, by their row in the index.
    samples: dict[int, Sample] = field(default_factory=dict)
    #: A few of their records that agree in fields and dtypes, so that they can be written as one shard.
    records: list[Record] = field(default_factory=list)


def evenly_spaced(rows: Array, count: int) -> Array:
    """Up to `count` of the rows, evenly spaced."""
    return np.take(rows, np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int))


@dataclass(frozen=True)
class Tried:
    """One sample on its way through `fixed`."""

    row: int
    #: As the source read it, after decoding, and after the stage.
    raw: Sample
    decoded: Sample
    sample: Sample
    #: The time that each of those three took.
    seconds: tuple[float, ...]


def try_samples(
    preprocessor: Preprocessor,
    index: Index,
    rows: Array,
    unreadable: dict[int, str],
    transform: Callable[[Sample], Sample] | None = None,
) -> Iterator[Tried]:
    """Reads, decodes and transforms these rows one by one, for as long as the caller goes on.

    A row that cannot be read is skipped, and its error goes into `unreadable`. `transform` replaces the stage.
    """
    for row in rows.tolist():
        try:
            with with_sample_key(index.keys[row]):
                forms, clock = [index.row(row)], [time.perf_counter()]
                for step in (preprocessor.read, preprocessor.decode, transform or preprocessor.transform):
                    forms.append(step(forms[-1]))
                    clock.append(time.perf_counter())
        except UnreadableError as error:
            unreadable[row] = str(error)
        else:
            yield Tried(row, forms[1], forms[2], forms[3], tuple(np.diff(clock).tolist()))


def estimate_build(preprocessor: Preprocessor, index: Index, rows: Array) -> BuildEstimate:
    """Preprocesses a few of the rows and measures them. Raises if a step is random or does not suit their values."""
    estimate, findings = BuildEstimate(), []
    seconds: list[float] = []
    sizes: list[int] = []
    for tried in try_samples(preprocessor, index, evenly_spaced(rows, TRIAL_SAMPLES), {}):
        estimate.samples[tried.row] = tried.sample
        with with_sample_key(index.keys[tried.row]), contextlib.suppress(UnreadableError):
            started = time.perf_counter()
            record = preprocessor.encode(tried.sample)
            seconds.append(sum(tried.seconds) + time.perf_counter() - started)
            sizes.append(sum(array.nbytes for array in record.values()))
            if not estimate.records or (
                sum(sizes) < _MOST_WRITTEN_BYTES and schema(record) == schema(estimate.records[0])
            ):
                estimate.records.append({name: _start_of(array) for name, array in record.items()})
            held = sum(np.asarray(value).nbytes for value in tried.decoded.values() if not isinstance(value, Scene))
            estimate.decoded_bytes = max(estimate.decoded_bytes, held)
            if len(sizes) <= _PROBED:
                preprocessor.check_repeatable(tried.decoded)
        findings.append(values.cached_findings(preprocessor.stage, tried.decoded))
        if len(sizes) >= _PROBED and (sum(seconds) > _PATIENCE_S or sum(sizes) > _MOST_KEPT_BYTES):
            break
    # A file or two that join a cache do not speak for the data.
    if len(rows) >= min(3, len(index)):
        values.refuse_common(findings, preprocessor.stage.schema.accept)
    if sizes:
        estimate.seconds, estimate.record_bytes = float(np.median(seconds)), float(np.mean(sizes))
    return estimate


def check_values(preprocessor: Preprocessor, index: Index, decoded: Sample) -> None:
    """Judges data that is cached already, as a trial would, if this sample of it does not suit the steps."""
    if values.cached_findings(preprocessor.stage, decoded):
        estimate_build(preprocessor, index, np.arange(len(index)))


def _start_of(array: Array) -> Array:
    """A large array's first rows, which try a storage as well as all of a scan or a video would."""
    if array.nbytes <= _MOST_TRIED_BYTES:
        return array
    return array[: max(1, len(array) * _MOST_TRIED_BYTES // array.nbytes)]


def try_storage(storage: Storage, records: list[Record], folder: Path) -> float:
    """Checks that the storage reads back what it wrote, and returns the disk space that it takes per byte."""
    if not (content := sum(array.nbytes for record in records for array in record.values())):
        return 1.0
    # Subtracting the sizes of two shards cancels a shard's fixed overhead.
    once, twice = (write_draft(folder, storage, [b""] * len(held), held) for held in (records, 2 * records))
    try:
        if not all(same(record, read_draft(once, storage, row)) for row, record in enumerate(records)):
            raise CacheError(
                f"data.storage: {name_of(storage)} does not give back the arrays that it was given. Mend its offsets "
                "or its open(), so that values, shapes and dtypes are kept."
            )
        return max(_disk_space(twice.data) - _disk_space(once.data), 0) / content or 1.0
    finally:
        for path in (once.data, once.table, twice.data, twice.table):
            shards.remove(path)


def _disk_space(shard: Path) -> int:
    sizes = [file.stat().st_size for file in shards.files_of(shard)]
    return sum(size + -size % _BLOCK_BYTES for size in sizes) if shard.is_dir() else sizes[0]


def check_disk_space(estimate: BuildEstimate, storage: Storage, to_build: int, in_all: int, drafts: Path) -> float:
    """Returns the bytes that the build will write. Raises if the disk cannot hold them, and warns if RAM cannot."""
    each, free = estimate.record_bytes, shutil.disk_usage(drafts).free
    if free > 4 * max(each, _MOST_WRITTEN_BYTES):
        each *= try_storage(storage, estimate.records, drafts)
    if (needed := to_build * (each + TABLE_BYTES)) > free:
        raise CacheError(
            f"The cache needs about {byte_size(needed)}, but {drafts.parent.parent} has {byte_size(free)} free. Set "
            "data.cache_dir to a larger disk, or make images smaller in data.pipeline.fixed."
            f"{_jpeg_hint(estimate, to_build)}"
        )
    if (whole := in_all * each) > (memory := system.usable_memory()):
        warn(
            f"The cache will take about {byte_size(whole)}, more than the {byte_size(memory)} of RAM here, so epochs "
            f"will read from the disk.{_jpeg_hint(estimate, in_all)}"
        )
    return needed


def _jpeg_hint(estimate: BuildEstimate, count: int) -> str:
    """A sentence with the size of `count` samples under codec=jpeg, if that is much smaller."""
    if not estimate.samples or any(map(scenes_of, estimate.samples.values())):
        return ""
    try:
        size = np.mean([sum(a.nbytes for a in Jpeg().to_record(s).values()) for s in estimate.samples.values()])
    except ConfigError:
        return ""
    is_smaller = size < 0.8 * estimate.record_bytes
    return f" With data.codec=jpeg it would take about {byte_size(size * count)}." if is_smaller else ""
