"""The worker pool: keeps torch's own worker processes supplied with tasks, and returns their batches in order.

The workers see one endless queue. So they can start on the next epoch before this one ends, and what an abandoned
pass left in flight is simply received and dropped: no buffer is reused while a worker may still be writing to it.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.loading.processes import Result, Work, WorkerProcesses
from lightning_lazydata.sampling.batch_sampler import BatchRequest, BatchSampler, Position

# A task costs about a millisecond of CPU in queues, so batches travel several to a task, within these bounds.
_TASK_SECONDS, _TASK_BYTES, MOST_BATCHES_A_TASK = 0.02, 4 << 20, 32


@dataclass(frozen=True)
class EpochPlan:
    """What decides the batches of a pass: the batch sampler, the format of their images, and the collator."""

    batch_sampler: BatchSampler
    image_format: ImageFormat
    #: The collator's key: the epoch from which the schedule has it.
    since: int = 0

    def request(self, rows: Array, position: Position) -> BatchRequest:
        samples, repeats = self.batch_sampler.samples(position)
        return BatchRequest(rows[samples], repeats, self.batch_sampler.seed, position.epoch)


_Item = tuple[int, BatchRequest, ImageFormat]


def _make_batch(collators: Mapping[int, Collator], item: _Item, allocator: Allocator) -> Any:
    since, request, image_format = item
    return collators[since].batch(request, image_format, allocator)


class _Tasks:
    """The endless sampler of tasks. Batches are numbered as they are issued; from `until` on, tasks are empty."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.plan: EpochPlan | None = None
        self.position = Position()
        self.issued = self.until = 0
        self.batches_a_task = 1

    def __iter__(self) -> Iterator[list[_Item]]:
        while True:
            task: list[_Item] = []
            while self.plan and self.issued < self.until and len(task) < self.batches_a_task:
                task.append((self.plan.since, self.plan.request(self._rows, self.position), self.plan.image_format))
                self.position = self.plan.batch_sampler.epoch_steps.after(self.position)
                self.issued += 1
            yield task


class WorkerPool:
    """A set of workers, which serves one pass at a time. They end when it is freed."""

    def __init__(
        self,
        collators: Mapping[int, Collator],
        rows: Array,
        like: DataLoader[Any],
        prefetch: int,
        ranks: int,
        warn: Callable[[str], None],
    ) -> None:
        """`like` is the loader whose workers these are."""
        self._tasks = _Tasks(rows)
        self._start = functools.partial(
            WorkerProcesses,
            Work(like.worker_init_fn, functools.partial(_make_batch, collators)),
            self._tasks,
            ranks,
            warn,
            num_workers=like.num_workers,
            prefetch_factor=prefetch,
            timeout=like.timeout,
            multiprocessing_context=like.multiprocessing_context,
        )
        self._processes: WorkerProcesses | None = None
        self._ready: deque[Result] = deque()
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
        return self._ready.popleft().get()

    def _receive(self) -> None:
        self._processes = self._processes or self._start()
        results, seconds, nbytes = self._processes.receive()
        self._ready.extend(results[max(0, self._served - self._received) :])
        self._received += len(results)
        if results:
            load = max(seconds / _TASK_SECONDS, nbytes / _TASK_BYTES)
            self._tasks.batches_a_task = max(1, min(MOST_BATCHES_A_TASK, int(len(results) / load)))

    def close(self) -> None:
        """Ends the workers now: a traceback would keep them alive for as long as it is kept."""
        if self._processes is not None:
            self._processes.close()
        self._processes = None
        self._ready.clear()
