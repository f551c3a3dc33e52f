"""A trial on a few samples before a build: is `fixed` really fixed, how large will the cache be, and will it fit."""

import contextlib
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.cache.maker import Maker, naming
from lightning_lazydata.errors import CacheError, ConfigError, UnreadableError, byte_size, warn
from lightning_lazydata.index import Index
from lightning_lazydata.pipeline import probe
from lightning_lazydata.sample import Array, Sample
from lightning_lazydata.storage.codecs import Jpeg

_SAMPLES, _PROBED, _PATIENCE_S, _MOST_KEPT_BYTES = 12, 2, 2.0, 128 << 20
_TABLE_BYTES = 100


@dataclass
class Estimate:
    """Figures are for one sample."""

    seconds: float = 1e-3
    record_bytes: float = 0
    decoded_bytes: float = 0
    #: The samples that were tried, after `fixed`, by their row in the index.
    samples: dict[int, Sample] = field(default_factory=dict)


def spread(rows: Array, count: int) -> Array:
    """Up to `count` of the rows, from all over them."""
    return np.take(rows, np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int))


def trial(maker: Maker, index: Index, rows: Array) -> Estimate:
    estimate = Estimate()
    seconds: list[float] = []
    sizes: list[int] = []
    for row in spread(rows, _SAMPLES).tolist():
        if len(sizes) >= _PROBED and (sum(seconds) > _PATIENCE_S or sum(sizes) > _MOST_KEPT_BYTES):
            break
        with naming(index.keys[row]), contextlib.suppress(UnreadableError):
            started = time.perf_counter()
            decoded = maker.decode(maker.read(index.row(row)))
            sample = estimate.samples[row] = maker.transform(decoded)
            record = maker.encode(sample)
            seconds.append(time.perf_counter() - started)
            sizes.append(sum(array.nbytes for array in record.values()))
            estimate.decoded_bytes = max(estimate.decoded_bytes, sum(np.asarray(v).nbytes for v in decoded.values()))
            if len(sizes) <= _PROBED:
                probe.check_by_running(maker.stage.steps, decoded)
    if sizes:
        estimate.seconds, estimate.record_bytes = float(np.median(seconds)), float(np.mean(sizes))
    return estimate


def check_room(estimate: Estimate, to_build: int, in_all: int, folder: Path) -> float:
    """The bytes that the build will write. It is refused if the disk cannot hold them."""
    needed, free = to_build * (estimate.record_bytes + _TABLE_BYTES), shutil.disk_usage(folder).free
    if needed > free:
        raise CacheError(
            f"The cache needs about {byte_size(needed)}, but {folder} has {byte_size(free)} free. Set data.cache_dir "
            f"to a larger disk, or make images smaller in data.pipeline.fixed.{_as_jpeg(estimate, to_build)}"
        )
    if (whole := in_all * estimate.record_bytes) > (memory := system.usable_memory()):
        warn(
            f"The cache will take about {byte_size(whole)}, more than the {byte_size(memory)} of RAM here, so epochs "
            f"will read from the disk.{_as_jpeg(estimate, in_all)}"
        )
    return needed


def _as_jpeg(estimate: Estimate, count: int) -> str:
    try:
        size = np.mean([sum(a.nbytes for a in Jpeg().to_record(s).values()) for s in estimate.samples.values()])
    except ConfigError:
        return ""
    return (
        f" With data.codec=jpeg it would take about {byte_size(size * count)}."
        if size < 0.8 * estimate.record_bytes
        else ""
    )
