"""Finds the samples that crash a build's worker, by running the lost tasks again in halves, one process at a time.

Such a sample counts as unreadable. The store remembers it, so that the main process never touches it, and later runs
try it again in a worker of its own.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.cache.build.cluster import WorkerDiedError
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.store import Store
from lightning_lazydata.errors import WorkerError, log, some
from lightning_lazydata.fields.sample import Array, digest
from lightning_lazydata.index.columns import encode_text
from lightning_lazydata.index.index import Index

T = TypeVar("T")

# Stores hold this text, so it may never change.
_CRASHED = "it crashed the process that preprocessed it"
# With so many crashes and fewer successes, the samples are not what is wrong.
_MOST_CRASHES = 8


@dataclass(frozen=True)
class Crash:
    """A sample that ended a worker which had nothing else to do."""

    #: The digest of its content, or of its key if reading it is what crashes.
    digest: bytes
    reason: str


def is_crash(reason: str) -> bool:
    return reason.startswith(_CRASHED)


def commit_crash(crash: Crash, store: Store) -> bytes:
    """Has the store remember the sample, and returns its digest."""
    store.commit_unreadable({crash.digest: crash.reason})
    return crash.digest


@dataclass(frozen=True)
class _Attempt(system.CloudPickleMixin):
    """Work whose only purpose is to see whether a worker survives it. Its errors are for the build to report."""

    preprocessor: Preprocessor

    def preprocess(self, index: Index) -> None:
        for row in range(len(index)):
            with contextlib.suppress(Exception):
                self.preprocessor.record(self.preprocessor.read(index.row(row)))

    def digest(self, index: Index) -> bytes | None:
        with contextlib.suppress(Exception):
            return digest(self.preprocessor.read(index.row(0)))
        return None


def run_surviving(
    executor: BuildExecutor,
    work: Callable[[Index], T],
    preprocessor: Preprocessor,
    index: Index,
    tasks: Iterable[Array],
    workers: int,
) -> Generator[tuple[Array, T | Crash], None, None]:
    """As `executor.run`, but it goes on when a worker dies, and yields a `Crash` for each sample that is to blame."""
    waiting, finished = iter(tasks), 0
    crashed: list[str] = []
    while True:
        try:
            with contextlib.closing(executor.run(work, index, waiting, workers)) as results:
                for task, result in results:
                    finished += len(task)
                    yield task, result
            return
        except WorkerDiedError as death:
            suspects = list(death.lost)[::-1]
            if executor.is_external:
                raise WorkerError(
                    f"{death} Unfinished were {some([index.keys[row] for task in death.lost for row in task])}. "
                    "Finished shards are kept. If the workers ran out of memory, give each more. To find a sample "
                    "that crashes them, build on this machine, with data.executor=1."
                ) from death
        _check_workers_start(executor, work, index)
        log.info("a worker died; running its samples again, one process at a time")
        known = len(crashed)
        while suspects:
            task = suspects.pop()
            try:
                yield from list(executor.run(work, index, [task], 1))
                finished += len(task)
            except WorkerDiedError as death:
                if len(task) > 1:
                    suspects += np.array_split(task, 2)[::-1]
                    continue
                crashed.append(index.keys[task[0]])
                if len(crashed) > max(_MOST_CRASHES, finished):
                    raise WorkerError(
                        f"Most samples crash the process that preprocesses them ({death.how or 'cause unknown'}): "
                        f"{some(crashed)}. Mend the source or data.pipeline.{preprocessor.stage.name}, or free some "
                        "memory."
                    ) from death
                yield task, _crash(executor, preprocessor, index, task, death.how)
        if len(crashed) == known:
            # No sample is to blame, so together they probably ran out of memory.
            workers = max(1, workers // 2)


def _check_workers_start(executor: BuildExecutor, work: Callable[[Index], T], index: Index) -> None:
    try:
        list(executor.run(work, index, [np.zeros(0, int)], 1))
    except WorkerDiedError as death:
        raise WorkerError(
            "The processes that build the cache die before they get a sample. On Windows and macOS, a script must "
            "start its work under `if __name__ == '__main__':`. To build in this process, set data.executor=0."
        ) from death


def _crash(executor: BuildExecutor, preprocessor: Preprocessor, index: Index, task: Array, how: str) -> Crash:
    content = None
    with contextlib.suppress(WorkerDiedError):
        ((_, content),) = executor.run(_Attempt(preprocessor).digest, index, [task], 1)
    key = np.frombuffer(encode_text(index.keys[task[0]]), np.uint8)
    hint = ", as happens for lack of memory" if how.startswith("Killed") else ""
    return Crash(content or digest({"key": key}), f"{_CRASHED} ({how or 'cause unknown'}{hint})")


def before_trial(
    executor: BuildExecutor, preprocessor: Preprocessor, index: Index, rows: Array
) -> Iterator[tuple[int, Crash]]:
    """Tries rows in a worker before the main process does, if the user has asked for workers and they start fast."""
    if len(rows) and isinstance(executor.backend, int) and executor.backend and not executor.reimports_modules:
        for task, result in run_surviving(executor, _Attempt(preprocessor).preprocess, preprocessor, index, [rows], 1):
            if isinstance(result, Crash):
                yield int(task[0]), result


def crashes_again(executor: BuildExecutor, preprocessor: Preprocessor, index: Index, row: int) -> bool:
    """Whether the sample still crashes a worker on this machine. True also where no worker can be started."""
    if system.can_start_workers():
        with contextlib.suppress(WorkerDiedError):
            local = dataclasses.replace(executor, backend=1)
            list(local.run(_Attempt(preprocessor).preprocess, index, [np.array([row])], 1))
            return False
    return True
