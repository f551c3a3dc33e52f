"""Fetches an export's shards for the coming batches in threads, so that the workers find them on the disk."""

import contextlib
import functools
import math
import os
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator

from lightning_lazydata.errors import byte_size, warn
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.shards.copying import THREADS, CopyThreads
from lightning_lazydata.shards.fetch import ExportFiles
from lightning_lazydata.shards.format import size_in
from lightning_lazydata.shards.manifest import ExportManifest

# Two windows of shuffle="shards", each of which needs nearly all of its shards in its first few batches.
_SAMPLES_AHEAD = 16384
# Fetching more than this many times the samples' own size gets a warning.
_WASTEFUL = 4

# A thread holds one place while it fetches. A fork takes them all, so that no child inherits a lock of the HTTP client.
_fetching = threading.Semaphore(THREADS)
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    for _ in range(THREADS):
        _fetching.acquire()


def _after_fork() -> None:
    _fetching.release(THREADS)
    _forking.release()


@functools.cache
def _guard_forks() -> None:
    """Makes a fork wait for running fetches.

    The hook is registered late so that it runs first: those of logging and concurrent.futures take locks that a fetch
    needs.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _fetch(files: ExportFiles, name: str) -> None:
    # Lets a fork that is waiting go first.
    with _forking:
        _fetching.acquire()
    # Whoever needs the file tries again, and reports the failure with the batch.
    with contextlib.suppress(Exception):
        files.open_with(name, os.stat)
    _fetching.release()


def prefetch_shards(
    files: ExportFiles, manifest: ExportManifest, nbytes: int, batches: Iterator[Array]
) -> Generator[None, None, None]:
    """Downloads the shards that the next batches need. Call `next` on it before each batch is used.

    `batches` gives the shard of each sample, batch by batch, and `nbytes` is the size of all the shards. It warns once
    if the cache is so small that shards are fetched many times over.
    """
    _guard_forks()
    fetchers, sample_bytes = CopyThreads(functools.partial(_fetch, files)), nbytes / sum(manifest.splits.values())
    # Half of the cache, so that what was fetched for a batch is not evicted for a later one.
    budget = nbytes if nbytes <= files.limit else files.limit // 2
    # The batches ahead, each as its number of samples and its files; and how many of them need each file.
    ahead: deque[tuple[int, set[str]]] = deque()
    needed: Counter[str] = Counter()
    samples_ahead = bytes_ahead = 0
    # The bytes fetched beyond the wasteful rate, less an allowance of two fills of the cache.
    excess = -2.0 * files.limit
    coming = ((len(batch), {name for n in set(batch.tolist()) for name in manifest.shards[n]}) for batch in batches)
    upcoming = next(coming, None)
    with contextlib.closing(fetchers):
        while upcoming or ahead:
            while upcoming and samples_ahead < _SAMPLES_AHEAD:
                count, names = upcoming
                more = sum(size_in(name) for name in names if name not in needed)
                fits = bytes_ahead + more <= budget
                if ahead and not fits:
                    break
                absent = [name for name in names if not files.touch(name) and name not in needed]
                for name in absent if fits else ():
                    fetchers.request(name)
                excess += sum(map(size_in, absent)) - _WASTEFUL * count * sample_bytes
                ahead.append(upcoming)
                needed.update(names)
                samples_ahead, bytes_ahead, upcoming = samples_ahead + count, bytes_ahead + more, next(coming, None)
            if excess > 0:
                excess = -math.inf
                warn(
                    f"{files.location.url} has {byte_size(nbytes)} of shards and the cache holds "
                    f"{byte_size(files.limit)}, so each is fetched many times an epoch. Raise data.source.cache_gb, "
                    "or set data.shuffle=shards."
                )
            yield
            count, names = ahead.popleft()
            samples_ahead -= count
            needed.subtract(names)
            for name in (name for name in names if not needed[name]):
                del needed[name]
                bytes_ahead -= size_in(name)
                fetchers.cancel(name)
