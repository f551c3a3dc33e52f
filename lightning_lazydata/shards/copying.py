"""Copies shards' files to this machine's disk, for an export at a URL and for `local_cache_dir`.

All the processes of a node share a folder of copies. A copy appears by rename, once it has passed its checksum.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.files.cache_paths import FETCHING, FetchedPaths
from lightning_lazydata.files.locks import locked
from lightning_lazydata.shards.format import files_of, remove

#: One stream gets only a part of a network's rate.
THREADS = 4


@contextlib.contextmanager
def copying(target: Path) -> Iterator[Path]:
    """Waits until no other process is copying this file, and gives the temporary path to write it to."""
    partial = target.with_name(f"{target.name}{FETCHING}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with locked(FetchedPaths(target.parent).fetch_lock(target.name)):
        remove(partial)
        try:
            yield partial
        finally:
            remove(partial)


def checked_mark(path: Path, folder: Path) -> Path:
    """The empty file in `folder` that says that `path` has passed its checksum. Raises OSError if `path` is absent.

    Its name has the file's size and times, so a file that has changed since has no mark.
    """
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.lstat, files_of(path))]
    return FetchedPaths(folder).checked(path.name, hash_of(stamps))


class CopyThreads:
    """Threads that call `copy` with each requested name, in order. They start at the first request.

    They are daemons, since a program would wait for a pool's threads as it ends.
    """

    def __init__(self, copy: Callable[[str], None]) -> None:
        self._threads = [threading.Thread(target=self._work, args=(copy,), daemon=True) for _ in range(THREADS)]
        self._queue: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._requested: set[str] = set()

    def request(self, name: str) -> None:
        for thread in self._threads:
            if thread.ident is None:
                thread.start()
        if name not in self._requested:
            self._requested.add(name)
            self._queue.put(name)

    def cancel(self, name: str) -> None:
        """Withdraws a request, if its copy has not begun."""
        self._requested.discard(name)

    def close(self, wait: bool = False) -> None:
        """Ends the threads. With `wait`, they first finish every request."""
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            if wait and thread.is_alive():
                thread.join()
        self._requested.clear()

    def _work(self, copy: Callable[[str], None]) -> None:
        while (name := self._queue.get()) is not None:
            if name in self._requested:
                copy(name)
            self._requested.discard(name)
