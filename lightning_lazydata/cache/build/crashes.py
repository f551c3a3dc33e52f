"""Finds the samples that crash a build's worker, by running the lost tasks again in halves, one process at a time.

Such a sample counts as unreadable. The store remembers it, so that the main process never touches it, and later runs
try it again in a worker of its own.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TypeVar

import cloudpickle
import numpy as np

from lightning_lazydata import system
from lightning_lazydata.cache.build.cluster import WorkerDiedError
from lightning_lazydata.cache.build.executors import BuildExecutor, WorkersStalledError
from lightning_lazydata.cache.build.trial import TRIAL_SAMPLES, BuildEstimate, estimate_build, evenly_spaced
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
# With only our own decoders and stock steps, fewer samples are built in less time than a trial's worker would take.
_FEW = 100
#: How long the trial's worker may use no CPU before it counts as hung.
STALL_S = 15.0


@dataclass(frozen=True)
class Crash:
    """A sample that crashed a worker even when it ran alone."""

    #: The digest of its content, or of its key if reading it is what crashes.
    digest: bytes
    reason: str


def is_crash(reason: str) -> bool:
    return reason.startswith(_CRASHED)


def commit_crash(crash: Crash, store: Store) -> bytes:
    """Lists the sample in the store as unreadable, and returns its digest."""
    store.commit_unreadable({crash.digest: crash.reason})
    return crash.digest


@dataclass(frozen=True)
class _Attempt(system.CloudPickleMixin):
    """Work that is tried in a worker, in case it crashes. Its exceptions are left for the build to report."""

    preprocessor: Preprocessor

    def estimate(self, index: Index) -> bytes | None:
        with contextlib.suppress(Exception):
            estimate = estimate_build(self.preprocessor, index, np.arange(len(index)))
            return cloudpickle.dumps(estimate) if estimate.samples else None
        return None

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


def run_trial(
    executor: BuildExecutor, preprocessor: Preprocessor, index: Index, missing: Array
) -> tuple[BuildEstimate, dict[int, Crash]]:
    """Runs the trial for a build of these rows, and returns its estimate with the rows that crash it.

    Where the build may fork, the trial runs in a worker too: a library that starts threads at its first call, as video
    decoders do, hangs in a process that is forked after that call. If that call has been made already, the
    trial's worker hangs, and the build runs in this process.
    """
    rows = evenly_spaced(missing, TRIAL_SAMPLES)
    is_stock = preprocessor.source.thread_safe and not preprocessor.step_watcher.name
    if not (len(rows) and executor.may_fork) or (is_stock and executor.backend is None and len(missing) < _FEW):
        return estimate_build(preprocessor, index, rows), {}
    attempt, crashed = _Attempt(preprocessor), {}
    try:
        watched = dataclasses.replace(executor, patience_s=STALL_S)
        results = list(run_surviving(watched, attempt.estimate, preprocessor, index, [rows], 1))
    except WorkersStalledError:
        log.info("a forked worker hangs, as it does if this process has started a library's threads; building here")
        return dataclasses.replace(estimate_build(preprocessor, index, rows), survives_fork=False), {}
    for task, result in results:
        if isinstance(result, Crash):
            crashed[int(task[0])] = result
        elif len(task) == len(rows) and result:
            estimate: BuildEstimate = cloudpickle.loads(result)
            estimate.samples = {int(rows[at]): sample for at, sample in estimate.samples.items()}
            return estimate, {}
    if crashed:
        return run_trial(executor, preprocessor, index, np.setdiff1d(rows, list(crashed)))[0], crashed
    # It failed there, as CUDA does after a fork. Any other failure is raised here, with its traceback.
    return estimate_build(preprocessor, index, rows), {}


def crashes_again(executor: BuildExecutor, preprocessor: Preprocessor, index: Index, row: int) -> bool:
    """Whether the sample still crashes a worker on this machine. True also where no worker can be started."""
    if system.can_start_workers():
        with contextlib.suppress(WorkerDiedError):
            local = dataclasses.replace(executor, backend=1)
            list(local.run(_Attempt(preprocessor).estimate, index, [np.array([row])], 1))
            return False
    return True
