"""Runs a loader's work in torch's worker processes, and brings the results back through shared memory.

Only this file uses the private parts of torch's DataLoader iterator.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_lazydata import system
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.errors import LazyDataError, WorkerError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.loading.shared_memory import Lease, Loan, Packed, SharedSlots

_DYING_SECONDS = 1.0
#: How many shared buffers a worker has beyond those of its prefetched tasks, for batches that are in use.
_SPARE_SLOTS = 6


@dataclass(frozen=True)
class Work(system.CloudPickleMixin):
    """What each worker does: `start` once, with the worker's number, and then `make` for each item of each task."""

    start: Callable[[int], None] | None
    make: Callable[[Any, Allocator], Any]


class _Outcome(NamedTuple):
    """What `Work.make` returned, or the error that it raised with its traceback."""

    #: None for an error that cannot be pickled.
    packed: Packed | None
    trace: str = ""


class Result(NamedTuple):
    """An item's outcome in the main process. An error is raised only if the item is asked for."""

    outcome: _Outcome
    lease: Lease

    def get(self) -> Any:
        packed, trace = self.outcome
        if packed and not trace:
            return self.lease.loads(packed)
        error: BaseException = WorkerError(f"A data worker failed:\n{trace}")
        with contextlib.suppress(Exception):
            assert packed
            error = self.lease.loads(packed)
            if not isinstance(error, LazyDataError) or "direct cause" in trace:
                error.add_note(f"\nIn the worker:\n{trace}")
        raise error


class TaskResults(NamedTuple):
    """The results of one task, with the worker's time and the shared memory that they took."""

    results: list[Result]
    seconds: float
    nbytes: int


class _Worker(Dataset[Any]):
    """The dataset in each of torch's workers. It is indexed by a task, which is a list of items."""

    def __init__(self, work: Work, slots: SharedSlots) -> None:
        self._work, self._slots = work, slots
        self._failed_start: _Outcome | None = None

    def start(self, number: int) -> None:
        self._allocator = self._slots.allocator(number)
        try:
            if self._work.start is not None:
                self._work.start(number)
        except Exception as error:
            self._failed_start = self._failure(error)

    def __getitem__(self, task: list[Any]) -> tuple[list[_Outcome], Loan, float]:
        started = time.perf_counter()
        outcomes = [self._failed_start or self._make(item) for item in task]
        return outcomes, self._allocator.end_task(), time.perf_counter() - started

    def _make(self, item: Any) -> _Outcome:
        try:
            return _Outcome(self._allocator.dumps(self._work.make(item, self._allocator)))
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> _Outcome:
        trace, packed = traceback.format_exc(), None
        with contextlib.suppress(Exception):
            packed = self._allocator.dumps(error)
        return _Outcome(packed, trace)


def _start_worker(number: int) -> None:
    # A program that the worker starts, such as torch's shared-memory manager, must not hold its pipes open.
    for descriptor in range(3, 1024) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, False)
    system.become_worker()
    info: Any = torch.utils.data.get_worker_info()
    info.dataset.start(number)


def _as_it_is(result: Any) -> Any:
    return result


class WorkerProcesses:
    """Workers that take `tasks` in turn, and whose results come in order. They end when this is closed or freed.

    `options` are a DataLoader's `num_workers`, `prefetch_factor`, `timeout` and `multiprocessing_context`.
    """

    def __init__(
        self, work: Work, tasks: Iterable[list[Any]], ranks_on_node: int, warn: Callable[[str], None], **options: Any
    ) -> None:
        context = system.process_context(options.pop("multiprocessing_context"))
        each = options["prefetch_factor"] + _SPARE_SLOTS
        self._slots = SharedSlots(context, options["num_workers"], each, ranks_on_node)
        self._buffers: dict[int, Array] = {}
        self._timeout, self._warn = options["timeout"], warn
        self._results = _started(context, dataset=_Worker(work, self._slots), sampler=tasks, **options)
        self._workers: list[Any] = self._results._workers
        # torch would raise a worker's death from a signal handler, at whatever line the training step has reached.
        torch._C._remove_worker_pids(id(self._results))
        self._results._worker_pids_set = False
        # A worker that dies halfway through a message leaves its reader waiting until no one can write the rest.
        self._results._worker_result_queue._writer.close()
        self._ending, self._dead = threading.Event(), list[Any]()
        self._watcher = threading.Thread(target=_watch, args=(self._workers, self._ending, self._dead), daemon=True)
        self._watcher.start()
        # Unlike __del__, this keeps the queues working while a cycle is collected, and a forked child never runs it.
        self._stop = multiprocessing.util.Finalize(
            self, _end, (self._results, self._ending, self._dead), exitpriority=20
        )

    def close(self) -> None:
        self._stop()
        self._buffers.clear()

    def receive(self) -> TaskResults:
        outcomes, loan, seconds = self._next()
        lease = self._slots.lease(loan, self._buffers, self._warn)
        return TaskResults([Result(outcome, lease) for outcome in outcomes], seconds, loan.size)

    def _next(self) -> Any:
        try:
            return next(self._results)
        except Exception as error:
            self._watcher.join(_DYING_SECONDS)
            if self._dead:
                raise WorkerError(_death(self._dead[0])) from error
            if "timed out" not in str(error):
                raise
            self._dead += self._workers
            raise WorkerError(
                f"No batch came from the data workers in {self._timeout} seconds. Raise data.timeout, or set "
                "data.num_workers=0 to see where they are stuck."
            ) from error


def _started(context: Any, **options: Any) -> Any:
    others = set(multiprocessing.active_children())
    # The outer loader has given torch's advice on the worker count. A generator of its own spares the caller's.
    with warnings.catch_warnings(), system.starting_workers(context):
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            batch_size=None,
            collate_fn=_as_it_is,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),
            multiprocessing_context=context,
            **options,
        )
        try:
            return iter(loader)
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _watch(workers: list[Any], ending: threading.Event, dead: list[Any]) -> None:
    ended = multiprocessing.connection.wait([worker.sentinel for worker in workers])
    if not ending.is_set():
        dead += [worker for worker in workers if worker.sentinel in ended]
        for worker in workers:
            if worker not in dead:
                worker.kill()


def _end(results: Any, ending: threading.Event, dead: list[Any]) -> None:
    ending.set()
    try:
        # A worker that is dead or stuck may hold a lock that torch's own shutdown would wait for.
        if not dead:
            results._shutdown_workers()
    finally:
        results._shutdown = True
        for worker, queue in zip(results._workers, results._index_queues, strict=True):
            worker.kill()
            worker.join()
            queue.close()


def _death(worker: Any) -> str:
    worker.join()
    who, code = f"A data worker (pid {worker.pid})", worker.exitcode
    if code == -getattr(signal, "SIGKILL", 9):
        return (
            f"{who} was killed, most often for lack of memory. Lower data.num_workers, data.prefetch_factor or "
            "data.batch_size."
        )
    if code < 0:
        return f"{who} crashed: {signal.strsignal(-code)}. With data.num_workers=0, the crash shows its cause."
    return (
        f"{who} exited with code {code}; any error of its own is printed above. On Windows and macOS, a script must "
        "start its work under `if __name__ == '__main__':`. With data.num_workers=0, no worker is needed."
    )
