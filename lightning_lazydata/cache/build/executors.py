"""Runs a function over parts of an index: in this process, in local ones, on a user's executor, or on Dask."""

import contextlib
import ctypes
import itertools
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import psutil

from lightning_lazydata import config, system
from lightning_lazydata.cache.build.cluster import DaskCluster, WorkerDiedError
from lightning_lazydata.errors import ConfigError, StepError, WorkerError, log
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import Index
from lightning_lazydata.seeds import globals_kept

T = TypeVar("T")
_Work = Callable[[Index], Any]
_Submit = Callable[[Index], Future[Any]]
# A check that raises if the running tasks will never finish. A pool that dies needs none: its futures say so.
_Check = Callable[[], object]

# Shorter jobs run in this process: a spawned worker needs seconds to import torch.
_WORTH_WORKERS_S = {"fork": 0.3, "forkserver": 15.0, "spawn": 15.0}
_CHECK_EVERY_S = 0.5
# An idle worker uses less than this while it is watched.
_IDLE_CPU_S = 0.1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class WorkersStalledError(WorkerError):
    """Workers that have tasks are using no CPU, as when they wait for a thread that the fork did not copy."""


@dataclass(frozen=True)
class BuildExecutor:
    """Runs the tasks of a build. `backend` is the `executor` argument, and `context` starts local processes."""

    backend: Executor | DaskCluster | int | None
    context: Any
    #: If set, `run` raises `WorkersStalledError` once local workers have been idle with a task for so many seconds.
    patience_s: float | None = None

    @classmethod
    def parse(cls, backend: Any, context: Any) -> "BuildExecutor":
        backend = config.instantiate(backend, "data.executor")
        if isinstance(backend, str):
            if "://" not in backend:
                raise ConfigError(
                    f"data.executor cannot be {backend!r}. Give a number of processes, an Executor, or the address "
                    "of a Dask scheduler, as in tcp://host:8786."
                )
            backend = DaskCluster(backend)
        elif address := _scheduler_of(backend):
            raise ConfigError(f"data.executor takes Dask by its scheduler's address. Give {address!r}.")
        elif not isinstance(backend, Executor | None):
            backend = config.whole_number(backend, "data.executor (an Executor, or a number of processes)", 0)
        return cls(backend, context)

    @property
    def is_external(self) -> bool:
        """Whether the workers are not our own, and so may be on other machines."""
        return isinstance(self.backend, Executor | DaskCluster)

    @property
    def reimports_modules(self) -> bool:
        """Whether workers import the user's modules again, and so may have other code or globals. Forks do not."""
        return self.is_external or system.process_context(self.context).get_start_method() != "fork"

    @property
    def may_fork(self) -> bool:
        return self.backend != 0 and not self.reimports_modules and system.can_start_workers()

    def size(self, seconds: float, task_bytes: float) -> int:
        """How many workers to use for a job that would take one process `seconds`; 0 to run it in this process."""
        if isinstance(self.backend, DaskCluster):
            # Twice its threads, so that none idles while its next task is on the way.
            return 2 * self.backend.threads()
        if isinstance(self.backend, Executor):
            return max(system.usable_cpus(), int(getattr(self.backend, "_max_workers", 32)))
        if self.backend is not None:
            return self.backend
        method = system.process_context(self.context).get_start_method()
        if seconds < _WORTH_WORKERS_S[method] or not system.can_start_workers():
            return 0
        each = task_bytes + (0 if method == "fork" else system.SPAWNED_WORKER_BYTES)
        return max(1, min(system.usable_cpus(), int(system.usable_memory() / 2 / each)))

    def run(
        self, work: Callable[[Index], T], index: Index, tasks: Iterable[Array], workers: int
    ) -> Generator[tuple[Array, T], None, None]:
        """Runs `work` on each task's part of the index, and yields the task's rows and result as each finishes.

        Closing the generator stops the workers. `work` must be picklable, as a method of a `CloudPickleMixin` is.
        """
        waiting = iter(tasks)
        running: dict[Future[T], Array] = {}
        unsent: list[Array] = []
        try:
            with self._submitter(work, workers) as (submit, check):
                try:
                    while True:
                        # Two tasks for each worker, so that none idles while the caller handles a result.
                        unsent += itertools.islice(waiting, max(1, 2 * workers) - len(running))
                        while unsent:
                            future = submit(index.take(unsent[0]))
                            running[future] = unsent.pop(0)
                        if not running:
                            return
                        while not (done := wait(running, _CHECK_EVERY_S, FIRST_COMPLETED).done):
                            if check:
                                check()
                        # Successes come first, so that their shards are kept when a failure is raised.
                        for future in sorted(done, key=_failed):
                            yield running[future], future.result()
                            del running[future]
                finally:
                    # A user's executor outlives the job. Our own pool is stopped instead.
                    for future in running if isinstance(self.backend, Executor) else ():
                        future.cancel()
        except WorkerDiedError as death:
            # Tasks that failed come first: on a cluster, the others are not to blame.
            order = sorted(running, key=lambda future: not (future.done() and not future.cancelled()))
            death.lost = [running[future] for future in order] + unsent
            raise
        except StepError:
            if not workers or self.reimports_modules:
                raise
        # CUDA, for one, does not survive a fork. A step that is itself at fault fails here too.
        log.info("a step failed in a forked worker, as one that uses CUDA does; going on in this process")
        failed_first = sorted(running, key=lambda future: not (future.done() and _failed(future)))
        yield from self.run(work, index, itertools.chain(map(running.pop, failed_first), unsent, waiting), 0)

    @contextlib.contextmanager
    def _submitter(self, work: _Work, workers: int) -> Iterator[tuple[_Submit, _Check | None]]:
        """Starts the workers, and gives the function that submits a task and the one that checks their health."""
        try:
            if isinstance(backend := self.backend, DaskCluster):
                with backend.session() as session:
                    shared = session.shared(cloudpickle.dumps(work))
                    yield lambda index: session.submit(_run_packed, shared, index), session.check
            elif isinstance(backend, Executor):
                packed = cloudpickle.dumps(work)
                # Threads would each restore a random state that another had seeded.
                with globals_kept():
                    yield lambda index: backend.submit(_run_packed, packed, index), None
            elif workers:
                with _local_pool(work, system.process_context(self.context), workers) as (submit, processes):
                    yield submit, _stall_check(processes, self.patience_s) if self.patience_s else None
            else:
                yield lambda index: _finished(work(index)), None
        except BrokenExecutor as error:
            raise WorkerDiedError("A process of data.executor died while it was preprocessing samples.") from error


def _scheduler_of(given: Any) -> str | None:
    """The scheduler's address if this is a Dask cluster or client, or else None."""
    return getattr(given, "scheduler_address", None) or getattr(getattr(given, "scheduler", None), "address", None)


def _stall_check(processes: set[Any], patience_s: float) -> _Check:
    """A health check that kills the workers, and raises, once they have used next to no CPU for so long."""
    since, used = time.monotonic(), 0.0

    def check() -> None:
        nonlocal since, used
        # A worker's death is reported through its future.
        with contextlib.suppress(psutil.Error):
            workers = [psutil.Process(process.pid) for process in processes]
            family = [member for worker in workers for member in (worker, *worker.children(recursive=True))]
            if (now := sum(sum(member.cpu_times()[:4]) for member in family)) > used + _IDLE_CPU_S:
                since, used = time.monotonic(), now
            elif time.monotonic() - since > patience_s:
                for worker in workers:
                    worker.kill()
                raise WorkersStalledError

    return check


def _failed(future: Future[Any]) -> bool:
    return future.cancelled() or future.exception() is not None


@contextlib.contextmanager
def _local_pool(work: _Work, context: Any, workers: int) -> Iterator[tuple[_Submit, set[Any]]]:
    """Starts worker processes, each of which gets `work` once. An error in the block stops them at once."""
    stop = context.RawValue("b", 0)
    others, ours = set(multiprocessing.active_children()), set()
    try:
        with ProcessPoolExecutor(system.allowed_workers(workers), context, _start_worker, (work, stop)) as pool:
            try:
                with system.starting_workers(context):
                    pool.submit(int)
                ours = set(multiprocessing.active_children()) - others
                yield lambda index: pool.submit(_run_in_worker, index), ours
            except BaseException:
                stop.value = 1
                raise
    except BrokenExecutor as error:
        death = WorkerDiedError("A process that was preprocessing samples died.")
        if len(ours) == 1 and (code := ours.pop().exitcode):
            death.how = f"exit code {code}" if code > 0 else signal.strsignal(-code) or f"signal {-code}"
        raise death from error


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


_worker_job: list[_Work] = []


def _start_worker(work: _Work, stop: Any) -> None:
    system.become_worker(lambda: bool(stop.value))
    # A pool ends its workers with SIGTERM once one of them has died.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Keeps freed memory for the next task. Otherwise glibc gives it back, and every image lands on fresh pages.
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _worker_job[:] = [work]


def _run_in_worker(index: Index) -> Any:
    return _worker_job[0](index)


def _run_packed(packed: bytes, index: Index) -> Any:
    # Each task gets its own copy, because a stage's generators cannot be shared among threads.
    return cloudpickle.loads(packed)(index)
