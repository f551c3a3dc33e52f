"""Makes the shards that a store lacks, in parallel, and commits each as it is finished."""

import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from lightning_lazydata import config, system
from lightning_lazydata.cache.estimate import Estimate
from lightning_lazydata.cache.maker import Maker, naming
from lightning_lazydata.cache.progress import progress
from lightning_lazydata.cache.shards import Draft, write_draft
from lightning_lazydata.cache.store import Store
from lightning_lazydata.errors import UnreadableError, WorkerError
from lightning_lazydata.index import Index
from lightning_lazydata.sample import Array, digest
from lightning_lazydata.storage.base import Record, Storage, schema

# A task is at most this much, and at most a sixteenth of a worker's share, so that a crash loses little.
SHARD_BYTES, _TASK_SECONDS, _TASK_SAMPLES, _TASKS_A_WORKER = 64 << 20, 10.0, 16384, 16
# Shorter builds run in this process: a spawned worker needs seconds to import torch.
_WORTH_WORKERS_S = {"fork": 0.3, "forkserver": 15.0, "spawn": 15.0}


@dataclass
class Outcome:
    """What a task made. Positions count the samples that it was given."""

    digests: list[bytes] = field(default_factory=list)
    drafts: list[Draft] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job(system.Portable):
    maker: Maker
    storage: Storage
    folder: Path

    def run(self, index: Index) -> Outcome:
        outcome = Outcome()
        waiting: dict[Any, dict[bytes, Record]] = {}
        held = 0
        for position in range(len(index)):
            outcome.digests.append(b"")
            with naming(index.keys[position]):
                try:
                    raw = self.maker.read(index.row(position))
                    # Filed under the bytes that were really decoded, even if the file has changed since it was listed.
                    outcome.digests[position] = digest(raw)
                    record = self.maker.record(raw)
                except UnreadableError as error:
                    outcome.unreadable[position] = str(error)
                    continue
            # A small view would keep its whole decoded image alive.
            record = {name: np.array(array) if _is_part(array) else array for name, array in record.items()}
            waiting.setdefault(schema(record), {})[outcome.digests[position]] = record
            if (held := held + sum(array.nbytes for array in record.values())) >= 2 * SHARD_BYTES:
                self._flush(waiting, outcome)
                held = 0
        self._flush(waiting, outcome)
        return outcome

    def _flush(self, waiting: dict[Any, dict[bytes, Record]], outcome: Outcome) -> None:
        for records in waiting.values():
            outcome.drafts.append(write_draft(self.folder, self.storage, list(records), list(records.values())))
        waiting.clear()


def _is_part(array: Array) -> bool:
    return isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes


@dataclass(frozen=True)
class Crew:
    """Where a build runs: the `executor` argument, and the start method of local processes."""

    executor: Executor | int | None
    context: Any

    @classmethod
    def parse(cls, executor: Any, context: Any) -> "Crew":
        executor = config.instantiate(executor, "data.executor")
        if not isinstance(executor, Executor | None):
            executor = config.whole_number(executor, "data.executor (an Executor, or a number of processes)", 0)
        return cls(executor, context)

    def size(self, seconds: float, task_bytes: float) -> int:
        """How many tasks run at once; 0 for none but this process."""
        if isinstance(self.executor, Executor):
            return max(system.usable_cpus(), int(getattr(self.executor, "_max_workers", 32)))
        if self.executor is not None:
            return self.executor
        method = system.process_context(self.context).get_start_method()
        if seconds < _WORTH_WORKERS_S[method] or not system.can_start_workers():
            return 0
        each = task_bytes + (0 if method == "fork" else system.SPAWNED_WORKER_BYTES)
        return max(1, min(system.usable_cpus(), int(system.usable_memory() / 2 / each)))


def build(
    job: Job, store: Store, index: Index, rows: Array, digests: Array, estimate: Estimate, crew: Crew
) -> dict[int, str]:
    """Builds these rows of the index, and writes their digests into `digests`. Returns why any could not be read."""
    workers = crew.size(estimate.seconds * len(rows), 3 * SHARD_BYTES + 4 * estimate.decoded_bytes)
    share = len(rows) / (_TASKS_A_WORKER * max(1, workers))
    size = math.ceil(
        min(share, SHARD_BYTES / max(1, estimate.record_bytes), _TASK_SECONDS / estimate.seconds, _TASK_SAMPLES)
    )
    tasks = (rows[first : first + size] for first in range(0, len(rows), size))
    unreadable: dict[int, str] = {}
    running: dict[Future[Outcome], Array] = {}
    with _submitter(job, crew, workers) as submit, progress("caching", len(rows)) as advance:

        def start(count: int) -> None:
            for task in itertools.islice(tasks, count):
                running[submit(index.take(task))] = task

        try:
            start(workers + 1)
            while running:
                # What has succeeded is committed before a failure is raised.
                for future in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=_failed):
                    task, outcome = running.pop(future), future.result()
                    _commit(outcome, store)
                    digests[task] = outcome.digests
                    unreadable |= {int(task[at]): why for at, why in outcome.unreadable.items()}
                    advance(len(task))
                start(workers + 1 - len(running))
        finally:
            # A user's executor outlives the build. Our own pool is stopped instead.
            for future in running if isinstance(crew.executor, Executor) else ():
                future.cancel()
    return unreadable


def _failed(future: Future[Outcome]) -> bool:
    return future.exception() is not None


def _commit(outcome: Outcome, store: Store) -> None:
    for draft in outcome.drafts:
        store.commit(draft)
    # A file that could not be opened has no digest, and may open next time.
    if undecodable := {outcome.digests[at]: why for at, why in outcome.unreadable.items() if outcome.digests[at]}:
        store.commit_unreadable(undecodable)


@contextlib.contextmanager
def _submitter(job: Job, crew: Crew, workers: int) -> Iterator[Callable[[Index], Future[Outcome]]]:
    try:
        if isinstance(executor := crew.executor, Executor):
            packed = cloudpickle.dumps(job)
            yield lambda index: executor.submit(_run_packed, packed, index)
        elif workers:
            with _local_pool(job, system.process_context(crew.context), workers) as submit:
                yield submit
        else:
            yield lambda index: _finished(job.run(index))
    except BrokenExecutor as error:
        raise WorkerError(
            "A process that was building the cache died, most often for lack of memory. Finished shards are kept: "
            "run again, if need be with fewer processes (data.executor=1). On Windows and macOS, a script must "
            "start its work under `if __name__ == '__main__':`."
        ) from error


@contextlib.contextmanager
def _local_pool(job: Job, context: Any, workers: int) -> Iterator[Callable[[Index], Future[Outcome]]]:
    stop = context.RawValue("b", 0)
    with ProcessPoolExecutor(workers, context, _start_worker, (job, stop)) as pool:
        try:
            with system.starting_workers():
                pool.submit(int)
            yield lambda index: pool.submit(_run_in_worker, index)
        except BaseException:
            stop.value = 1
            raise


def _finished(outcome: Outcome) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    future.set_result(outcome)
    return future


_worker_job: list[Job] = []


def _start_worker(job: Job, stop: Any) -> None:
    # On Ctrl-C the parent stops us; a handler inherited from a Trainer must not keep us alive.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    system.become_worker(lambda: bool(stop.value))
    _worker_job[:] = [job]


def _run_in_worker(index: Index) -> Outcome:
    return _worker_job[0].run(index)


def _run_packed(packed: bytes, index: Index) -> Outcome:
    # Each task gets its own copy, because a stage's generators cannot be shared among threads.
    job: Job = cloudpickle.loads(packed)
    return job.run(index)
