"""The worker pool: keeps torch's own worker processes supplied with tasks, and returns their batches in order.

The workers see one endless queue. So they can start on the next epoch before this one ends, and what an abandoned
pass left in flight is simply received and dropped: no buffer is reused while a worker may still be writing to it.
"""

import contextlib
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_lazydata import system
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.errors import LazyDataError, WorkerError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.loading.processes import WorkerProcesses
from lightning_lazydata.loading.shared_memory import Lease, Loan, Packed, SharedSlots
from lightning_lazydata.sampling.batch_sampler import BatchRequest, BatchSampler, Position

# A task costs about a millisecond of CPU in queues, so batches travel several to a task, within these bounds.
_TASK_SECONDS, _TASK_BYTES, MOST_BATCHES_A_TASK = 0.02, 4 << 20, 32
_SPARE_SLOTS = 6


@dataclass(frozen=True)
class EpochPlan:
    """What decides the batches of a pass: the batch sampler, and the format of their images."""

    batch_sampler: BatchSampler
    image_format: ImageFormat

    def request(self, rows: Array, position: Position) -> BatchRequest:
        samples, repeats = self.batch_sampler.samples(position)
        return BatchRequest(rows[samples], repeats, self.batch_sampler.seed, position.epoch)


@dataclass(frozen=True)
class _Failure:
    """A worker's error, sent in place of a batch. It is raised only if that batch is asked for."""

    packed: Packed | None
    trace: str

    def error(self, lease: Lease) -> BaseException:
        try:
            assert self.packed
            error: BaseException = lease.loads(self.packed)
        except Exception:
            # An error that does not survive pickling is reported by its traceback.
            return WorkerError(f"A data worker failed:\n{self.trace}")
        if not isinstance(error, LazyDataError) or "direct cause" in self.trace:
            error.add_note(f"\nIn the worker:\n{self.trace}")
        return error


@dataclass(frozen=True)
class _TaskOutput:
    """What a worker sends back for one task, with the time that it took."""

    batches: list[Packed | _Failure]
    loan: Loan
    seconds: float


class _Callback(system.CloudPickleMixin):
    """Holds the user's `worker_init_fn`, so that a lambda reaches a spawned worker too."""

    def __init__(self, function: Callable[[int], None] | None) -> None:
        self.function = function


class _TaskDataset(Dataset[_TaskOutput]):
    """The dataset in each of torch's workers. It is indexed by a task, which is a list of batch requests."""

    def __init__(self, collator: Collator, slots: SharedSlots, on_start: _Callback) -> None:
        self._collator, self._slots, self._on_start = collator, slots, on_start
        self._failed_start: _Failure | None = None

    def start(self, number: int) -> None:
        self._allocator = self._slots.allocator(number)
        try:
            if self._on_start.function is not None:
                self._on_start.function(number)
        except Exception as error:
            self._failed_start = self._failure(error)

    def __getitem__(self, task: list[tuple[BatchRequest, ImageFormat]]) -> _TaskOutput:
        started = time.perf_counter()
        batches = [self._failed_start or self._batch(request, image_format) for request, image_format in task]
        return _TaskOutput(batches, self._allocator.end_task(), time.perf_counter() - started)

    def _batch(self, request: BatchRequest, image_format: ImageFormat) -> Packed | _Failure:
        try:
            return self._allocator.dumps(self._collator.batch(request, image_format, self._allocator))
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> _Failure:
        trace, packed = traceback.format_exc(), None
        with contextlib.suppress(Exception):
            packed = self._allocator.dumps(error)
        return _Failure(packed, trace)


class _Tasks:
    """The endless sampler of tasks. Batches are numbered as they are issued; from `until` on, tasks are empty."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.plan: EpochPlan | None = None
        self.position = Position()
        self.issued = self.until = 0
        self.batches_a_task = 1

    def __iter__(self) -> Iterator[list[tuple[BatchRequest, ImageFormat]]]:
        while True:
            task: list[tuple[BatchRequest, ImageFormat]] = []
            while self.plan and self.issued < self.until and len(task) < self.batches_a_task:
                task.append((self.plan.request(self._rows, self.position), self.plan.image_format))
                self.position = self.plan.batch_sampler.epoch_steps.after(self.position)
                self.issued += 1
            yield task


class WorkerPool:
    """A set of workers, which serves one pass at a time. They end when it is freed."""

    def __init__(
        self,
        collator: Collator,
        rows: Array,
        like: DataLoader[Any],
        prefetch: int,
        ranks: int,
        warn: Callable[[str], None],
    ) -> None:
        """`like` is the loader whose workers these are."""
        context = system.process_context(like.multiprocessing_context)
        self._slots = SharedSlots(context, like.num_workers, prefetch + _SPARE_SLOTS, ranks)
        self._tasks, self._warn = _Tasks(rows), warn
        self._options: dict[str, Any] = {
            "dataset": _TaskDataset(collator, self._slots, _Callback(like.worker_init_fn)),
            "num_workers": like.num_workers,
            "prefetch_factor": prefetch,
            "timeout": like.timeout,
            "multiprocessing_context": context,
        }
        self._processes: WorkerProcesses | None = None
        self._buffers: dict[int, Array] = {}
        self._ready: deque[tuple[Packed | _Failure, Lease]] = deque()
        self._received = self._served = 0
        self._next: tuple[EpochPlan, Position] | None = None

    def open(self, plan: EpochPlan, position: Position, count: int) -> None:
        """Starts a pass that may be asked for `count` batches, keeping what was made ahead if it is what comes next."""
        if self._next != (plan, position):
            self._ready.clear()
            self._served = self._tasks.issued
            self._tasks.plan, self._tasks.position, self._next = plan, position, (plan, position)
        self._tasks.until = self._served + count

    def take(self) -> Any:
        """The next batch of the pass."""
        while not self._ready:
            self._receive()
        assert self._next is not None
        plan, position = self._next
        self._next, self._served = (plan, plan.batch_sampler.epoch_steps.after(position)), self._served + 1
        packed, lease = self._ready.popleft()
        if isinstance(packed, _Failure):
            raise packed.error(lease)
        return lease.loads(packed)

    def _receive(self) -> None:
        self._processes = self._processes or WorkerProcesses(sampler=self._tasks, **self._options)
        output: _TaskOutput = self._processes.receive()
        lease = self._slots.lease(output.loan, self._buffers, self._warn)
        self._ready.extend((packed, lease) for packed in output.batches[max(0, self._served - self._received) :])
        self._received += len(output.batches)
        if output.batches:
            load = max(output.seconds / _TASK_SECONDS, output.loan.size / _TASK_BYTES)
            self._tasks.batches_a_task = max(1, min(MOST_BATCHES_A_TASK, int(len(output.batches) / load)))

    def close(self) -> None:
        """Ends the workers now: a traceback would keep them alive for as long as it is kept."""
        if self._processes is not None:
            self._processes.close()
        self._processes = None
        self._buffers.clear()
        self._ready.clear()
