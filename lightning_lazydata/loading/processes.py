"""Starts, watches and stops torch's worker processes. Only this file uses the private parts of their iterator."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import threading
import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_lazydata import system
from lightning_lazydata.errors import WorkerError

_DYING_SECONDS = 1.0


def _start_worker(number: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach the whole job. The parent decides what follows: it may save a checkpoint,
    # or be a notebook that goes on.
    for sent_to_all in (signal.SIGINT, signal.SIGTERM):
        signal.signal(sent_to_all, lambda number, frame: None)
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
    """A DataLoader's workers, whose results come in order. They end when this is closed or freed, or at exit."""

    def __init__(self, **options: Any) -> None:
        self._timeout = options["timeout"]
        self._results = _started(options)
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
        self.close = multiprocessing.util.Finalize(
            self, _end, (self._results, self._ending, self._dead), exitpriority=20
        )

    def receive(self) -> Any:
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


def _started(options: dict[str, Any]) -> Any:
    others = set(multiprocessing.active_children())
    # The outer loader has given torch's advice on the worker count. A generator of its own spares the caller's.
    with warnings.catch_warnings(), system.starting_workers():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            batch_size=None, collate_fn=_as_it_is, worker_init_fn=_start_worker, generator=torch.Generator(), **options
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
