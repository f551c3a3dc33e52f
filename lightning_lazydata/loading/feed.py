"""Keeps torch's own workers supplied with tasks, and hands their batches over in order.

The workers see one endless stream. So they can start on the next epoch before this one ends, and what an abandoned
pass left in flight is simply received and dropped: no buffer is reused while a worker may still be writing to it.
"""

import pickle
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_lazydata import system
from lightning_lazydata.errors import LazyDataError, WorkerError
from lightning_lazydata.loading.batches import BatchMaker, Layout
from lightning_lazydata.loading.buffers import Lease, Loan, Pool
from lightning_lazydata.loading.schedule import Draw, Position, Schedule
from lightning_lazydata.sample import Array

# A task costs about half a millisecond in queues, so batches that take less than this travel several to a task.
_TASK_SECONDS, _MOST_BATCHES_A_TASK = 0.008, 16
_SPARE_SLOTS = 6
SHORT_OF_SHARED_MEMORY = (
    "Shared memory (/dev/shm) is too small for the batches in flight, so some take a slower way. Give it more, as with "
    "docker run --shm-size=8g, or lower data.num_workers or data.batch_size."
)


@dataclass(frozen=True)
class Route:
    """A pass's batches: which samples, of which rows of the index, and in what layout."""

    schedule: Schedule
    layout: Layout

    def draw(self, rows: Array, position: Position) -> Draw:
        samples, repeats = self.schedule.samples(position)
        return Draw(rows[samples], repeats, self.schedule.seed, position.epoch)


@dataclass(frozen=True)
class _Failure:
    """An error waits in its batch's place, and is raised only if that batch is asked for."""

    pickled: bytes
    trace: str

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            error = WorkerError("A data worker failed.")
        if not isinstance(error, LazyDataError) or "direct cause" in self.trace or not self.pickled:
            error.add_note(f"\nIn the worker:\n{self.trace}")
        return error


@dataclass(frozen=True)
class _Parcel:
    batches: list[bytes | _Failure]
    loan: Loan
    seconds: float


class _Callback(system.Portable):
    def __init__(self, function: Callable[[int], None] | None) -> None:
        self.function = function


class _Worker(Dataset[_Parcel]):
    """The dataset that torch's workers hold: its keys are tasks."""

    def __init__(self, maker: BatchMaker, lent: Any, slots: int, most_bytes: int, on_start: _Callback) -> None:
        self._maker, self._lent, self._slots, self._most_bytes, self._on_start = (
            maker,
            lent,
            slots,
            most_bytes,
            on_start,
        )

    def start(self, number: int) -> None:
        system.become_worker()
        self._pool = Pool(self._lent, range(number * self._slots, (number + 1) * self._slots), self._most_bytes)
        if self._on_start.function is not None:
            self._on_start.function(number)

    def __getitem__(self, task: list[tuple[Draw, Layout]]) -> _Parcel:
        started = time.perf_counter()
        batches = [self._batch(draw, layout) for draw, layout in task]
        return _Parcel(batches, self._pool.end_task(), time.perf_counter() - started)

    def _batch(self, draw: Draw, layout: Layout) -> bytes | _Failure:
        try:
            return self._pool.dumps(self._maker.batch(draw, layout, self._pool))
        except Exception as error:
            trace = traceback.format_exc()
            try:
                return _Failure(pickle.dumps(error), trace)
            except Exception:
                return _Failure(b"", trace)


def _start_worker(number: int) -> None:
    info: Any = torch.utils.data.get_worker_info()
    info.dataset.start(number)


def _as_it_is(parcel: Any) -> Any:
    return parcel


class _Tasks:
    """The endless stream. Batches are numbered as they are issued; from `until` on, tasks are empty."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.route: Route | None = None
        self.position = Position()
        self.issued = self.until = 0
        self.batches_a_task = 1

    def __iter__(self) -> Iterator[list[tuple[Draw, Layout]]]:
        while True:
            task: list[tuple[Draw, Layout]] = []
            while self.route and self.issued < self.until and len(task) < self.batches_a_task:
                task.append((self.route.draw(self._rows, self.position), self.route.layout))
                self.position = self.route.schedule.pace.after(self.position)
                self.issued += 1
            yield task


class Feed:
    """A set of workers, which serves one pass at a time. They end when it is freed."""

    def __init__(
        self, maker: BatchMaker, rows: Array, like: DataLoader[Any], ranks: int, warn: Callable[[str], None]
    ) -> None:
        """`like` is the loader whose workers these are."""
        context = system.process_context(like.multiprocessing_context)
        slots = (like.prefetch_factor or 0) + _SPARE_SLOTS
        self._lent = context.RawArray("b", like.num_workers * slots)
        most_bytes = system.usable_memory() // (4 * like.num_workers * ranks)
        self._tasks, self._warn = _Tasks(rows), warn
        self._options: dict[str, Any] = {
            "dataset": _Worker(maker, self._lent, slots, most_bytes, _Callback(like.worker_init_fn)),
            "num_workers": like.num_workers,
            "prefetch_factor": like.prefetch_factor,
            "timeout": like.timeout,
            "multiprocessing_context": context,
        }
        self._parcels: Any = None
        self._buffers: dict[int, Array] = {}
        self._ready: deque[tuple[bytes | _Failure, Lease]] = deque()
        self._received = self._served = 0
        self._next: tuple[Route, Position] | None = None

    def open(self, route: Route, position: Position, count: int) -> None:
        """Starts a pass that may be asked for `count` batches, keeping what was made ahead if it is what comes next."""
        if self._next != (route, position):
            self._ready.clear()
            self._served = self._tasks.issued
            self._tasks.route, self._tasks.position, self._next = route, position, (route, position)
        self._tasks.until = self._served + count

    def take(self) -> Any:
        while not self._ready:
            self._receive()
        assert self._next is not None
        route, position = self._next
        self._next, self._served = (route, route.schedule.pace.after(position)), self._served + 1
        packed, lease = self._ready.popleft()
        if isinstance(packed, _Failure):
            raise packed.error()
        return lease.loads(packed)

    def _receive(self) -> None:
        if self._parcels is None:
            self._parcels = self._start()
        try:
            parcel: _Parcel = next(self._parcels)
        except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
            raise WorkerError(
                f"A data worker failed: {error} If it was killed, that is most often for lack of memory: lower "
                "data.num_workers, data.prefetch_factor or data.batch_size. With data.num_workers=0, a crash shows "
                "its cause."
            ) from error
        self._buffers |= {slot: tensor.numpy() for slot, tensor in parcel.loan.fresh.items()}
        lease = Lease(self._lent, {slot: self._buffers[slot] for slot in parcel.loan.slots})
        self._ready.extend((packed, lease) for packed in parcel.batches[max(0, self._served - self._received) :])
        self._received += len(parcel.batches)
        if parcel.batches:
            self._tasks.batches_a_task = max(
                1, min(_MOST_BATCHES_A_TASK, int(_TASK_SECONDS * len(parcel.batches) / parcel.seconds))
            )
        if parcel.loan.short:
            self._warn(SHORT_OF_SHARED_MEMORY)

    def _start(self) -> Any:
        # The outer loader has given torch's advice on the worker count. A generator of its own spares the caller's.
        with warnings.catch_warnings(), system.starting_workers():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_as_it_is,
                worker_init_fn=_start_worker,
                generator=torch.Generator(),
                **self._options,
            )
            return iter(loader)

    def close(self) -> None:
        """Ends the workers now: a traceback would keep them alive for as long as it is kept."""
        if self._parcels is not None:
            self._parcels._shutdown_workers()
        self._parcels = None
