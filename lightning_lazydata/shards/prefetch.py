"""Fetches the shards of coming batches in threads, so that the workers find them on the disk."""

import contextlib
import functools
import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator

from lightning_lazydata.errors import byte_size, warn
from lightning_lazydata.sample import Array
from lightning_lazydata.shards.fetch import Files
from lightning_lazydata.shards.format import size_in
from lightning_lazydata.shards.manifest import Manifest

_THREADS = 4
# Two windows of shuffle="shards", each of which needs nearly all of its shards in its first few batches.
_SAMPLES_AHEAD = 16384
_WASTEFUL = 4

# A thread holds one while it fetches. A fork takes them all, so that no child inherits a lock of the HTTP client's.
_fetching = [threading.Lock() for _ in range(_THREADS)]
_forking = threading.Lock()


def _before_fork() -> None:
    for lock in (_forking, *_fetching):
        lock.acquire()


def _after_fork() -> None:
    for lock in (*_fetching, _forking):
        lock.release()


@functools.cache
def _guard_forks() -> None:
    """Late, so that ours runs first: the hooks of logging and concurrent.futures take locks that a fetch needs."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class _Fetchers:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._wanted: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._asked: set[str] = set()
        self._started = False

    def ask(self, name: str) -> None:
        if not self._started:
            self._started = True
            _guard_forks()
            for lock in _fetching:
                threading.Thread(target=self._work, args=(lock,), daemon=True).start()
        if name not in self._asked:
            self._asked.add(name)
            self._wanted.put(name)

    def drop(self, name: str) -> None:
        """Its batches have been served, so it is too late."""
        self._asked.discard(name)

    def close(self) -> None:
        self._asked.clear()
        for _ in _fetching:
            self._wanted.put(None)

    def _work(self, lock: threading.Lock) -> None:
        while (name := self._wanted.get()) is not None:
            with _forking:
                pass
            # Whoever needs the file tries again, and reports the failure with the batch.
            with lock, contextlib.suppress(Exception):
                if name in self._asked:
                    self._files.opened(name, os.stat)
            self._asked.discard(name)


def fetch_ahead(files: Files, manifest: Manifest, nbytes: int, batches: Iterator[Array]) -> Generator[None, None, None]:
    """`batches` gives the shard of each sample of each batch. Take one item before each batch is used."""
    fetchers, sample_bytes = _Fetchers(files), nbytes / sum(manifest.splits.values())
    # Half of the cache, so that what was fetched for a batch is not evicted for a later one.
    room = nbytes if nbytes <= files.limit else files.limit // 2
    line: deque[tuple[int, set[str]]] = deque()
    needed: Counter[str] = Counter()
    samples = held = 0
    # What is fetched beyond _WASTEFUL times the samples' own size, once the cache has been filled twice.
    excess: float | None = -2.0 * files.limit
    coming = ((len(batch), {name for n in set(batch.tolist()) for name in manifest.shards[n]}) for batch in batches)
    waiting = next(coming, None)
    with contextlib.closing(fetchers):
        while waiting or line:
            while waiting and samples < _SAMPLES_AHEAD:
                count, names = waiting
                more = sum(size_in(name) for name in names if name not in needed)
                if line and held + more > room:
                    break
                absent = [name for name in names if not files.keep(name) and name not in needed]
                for name in absent if held + more <= room else ():
                    fetchers.ask(name)
                if excess is not None:
                    excess += sum(map(size_in, absent)) - _WASTEFUL * count * sample_bytes
                line.append(waiting)
                needed.update(names)
                samples, held, waiting = samples + count, held + more, next(coming, None)
            if excess is not None and excess > 0:
                excess = None
                warn(
                    f"{files.place.url} has {byte_size(nbytes)} of shards and the cache holds "
                    f"{byte_size(files.limit)}, so each is fetched many times an epoch. Raise data.source.cache_gb, "
                    "or set data.shuffle=shards."
                )
            yield
            count, names = line.popleft()
            samples -= count
            for name in names:
                needed[name] -= 1
                if not needed[name]:
                    del needed[name]
                    held -= size_in(name)
                    fetchers.drop(name)
