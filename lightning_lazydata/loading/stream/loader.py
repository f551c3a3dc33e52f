"""The loader of a stream. It has no length, so the ranks tell each other at every step whether they can go on."""

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_lazydata.batching.allocator import Memory
from lightning_lazydata.batching.device import Collated, Delivery
from lightning_lazydata.batching.images import Layout
from lightning_lazydata.core import system
from lightning_lazydata.core.sample import Array
from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.loading.options import Options
from lightning_lazydata.loading.processes import Processes
from lightning_lazydata.loading.shared_memory import Loan, Packed, Pool, Slots
from lightning_lazydata.loading.stream.reader import Reader, Recipe, Seat
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import Clock

_SPARE_SLOTS = 4
_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class _Peers:
    """The ranks, in a group of their own on the CPU, so that asking them never waits for a GPU."""

    def __init__(self, world: int) -> None:
        self._group = None
        if world > 1:
            if not (dist.is_available() and dist.is_initialized()):
                raise ConfigError("A stream's ranks talk through torch.distributed. Use a strategy such as ddp.")
            if dist.group.WORLD not in _groups:
                _groups[dist.group.WORLD] = dist.new_group(backend="gloo")
            self._group = _groups[dist.group.WORLD]

    def gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values

    def share(self, holds: bool) -> float:
        """Of how many of the ranks this holds, from 0 to 1."""
        if self._group is None:
            return float(holds)
        count = torch.tensor(int(holds))
        dist.all_reduce(count, group=self._group)
        return int(count) / dist.get_world_size()


class _Worker(system.Portable, Dataset[tuple[Packed, Loan]]):
    """The dataset that torch's workers hold. They get tasks in turn: each one's first opens its pass."""

    def __init__(self, readers: list[Reader], on_start: Callable[[int], None] | None) -> None:
        self._readers, self._on_start = readers, on_start

    def start(self, number: int, pool: Pool) -> None:
        self._reader, self._pool = self._readers[number], pool

    def __getitem__(self, task: int) -> tuple[Packed, Loan]:
        if task >= len(self._readers):
            return self._pool.dumps(self._reader.next(self._pool)), self._pool.end_task()
        if self._on_start is not None:
            with self._reader.as_shown():
                info: Any = torch.utils.data.get_worker_info()
                self._on_start(info.id)
        return self._pool.dumps(self._reader.open()), self._pool.end_task()


class _Lender(Dataset[tuple[Packed, Loan]]):
    """Gives a worker its buffers. It stands apart because only multiprocessing's own pickler can send `slots`."""

    def __init__(self, worker: _Worker, slots: Slots) -> None:
        self._worker, self._slots = worker, slots

    def start(self, number: int) -> None:
        self._worker.start(number, self._slots.pool(number))

    def __getitem__(self, task: int) -> tuple[Packed, Loan]:
        return self._worker[task]


@dataclass(eq=False)
class Passes(IterableDataset[Any]):
    """Each iteration is a pass of finished batches."""

    split: str
    recipe: Recipe
    layout: Layout
    batch_stage: BatchStage | None
    clock: Clock
    options: Options
    workers: int
    sharded_by: str | None
    chosen: int | None = None

    def choose(self, epoch: int) -> None:
        self.chosen = int(epoch)

    def _epoch(self) -> int:
        if self.recipe.stage.name != "train":
            return 0
        epoch, self.chosen = self.clock.next_epoch[self.split] if self.chosen is None else self.chosen, None
        self.clock.next_epoch[self.split] = epoch + 1
        return epoch

    def __iter__(self) -> Iterator[Any]:
        rank, world = distributed.rank_and_world(self.clock.trainer)
        peers = _Peers(world)
        seed, epoch, workers = peers.gather((self.clock.seed, self._epoch(), self.workers))[0]
        device = distributed.accelerator(self.clock.trainer)
        delivery = Delivery(self.recipe.output, self.layout, self.batch_stage, device, self.options.pins(device))
        seats = [Seat(rank, world, number, workers or 1, self.sharded_by) for number in range(workers or 1)]
        overfits = (trainer := self.clock.fitting) and vars(trainer)["overfit_batches"] > 0
        recipe = replace(self.recipe, shuffle=False) if overfits else self.recipe
        readers = [Reader(recipe, seat, seed, epoch, delivery.layout) for seat in seats]
        with contextlib.closing(self._from_workers(readers) if workers else _from_here(readers[0])) as results:
            heads = peers.gather(list(itertools.islice(results, len(readers))))
            self._check([head for of_rank in heads for head in of_rank])
            yield from delivery(self._in_step(_until_all_end(results, len(readers)), peers))

    def _from_workers(self, readers: list[Reader]) -> Generator[Any, None, None]:
        options, count = self.options, len(readers)
        context = system.process_context(options.multiprocessing_context)
        slots = Slots(
            context, count, options.prefetch_factor + _SPARE_SLOTS, distributed.ranks_on_node(self.clock.trainer)
        )
        processes = Processes(
            dataset=_Lender(_Worker(readers, options.worker_init_fn), slots),
            sampler=itertools.count(),
            num_workers=count,
            prefetch_factor=options.prefetch_factor,
            timeout=options.timeout,
            multiprocessing_context=context,
        )
        buffers: dict[int, Array] = {}
        try:
            while True:
                packed, loan = processes.receive()
                yield slots.lease(loan, buffers, self.clock.warn_once).loads(packed)
        finally:
            processes.close()

    def _check(self, heads: list[tuple[int, bytes]]) -> None:
        """Readers of one shard must get the same items, and readers of different ones must not."""
        place, seen = self.recipe.stream.place(), defaultdict[int, set[bytes]](set)
        for shard, head in heads:
            seen[shard].add(head)
        if any(len(own) > 1 for own in seen.values()):
            raise SourceError(
                f"{place} gives other items in one worker or rank than in another, so dividing it would repeat some "
                "and lose others. If it divides itself among ranks, set data.source.sharded_by to ranks or both. If "
                "it is random, give its generator a seed, or draw from the global ones."
            )
        filled = [head for own in seen.values() for head in own if head]
        if not filled:
            raise SourceError(f"{place} gave no {self.split} samples. Make its __iter__ start afresh for each pass.")
        if len(set(filled)) < len(filled):
            raise SourceError(
                f"data.source.sharded_by is {self.recipe.stream.sharded_by}, but {place} gives two workers or ranks "
                "the same items. Leave sharded_by out, and the stream is divided for you."
            )

    def _in_step(self, batches: Iterator[Collated], peers: _Peers) -> Iterator[Collated]:
        trainer = self.clock.trainer
        # Prediction exchanges nothing between ranks, so none has to wait for another, or to leave a sample out.
        if trainer and trainer.state.fn == TrainerFn.PREDICTING:
            yield from batches
            return
        while (share := peers.share((made := next(batches, None)) is not None)) == 1:
            assert made is not None
            yield made
        if share:
            remedy = "Give the ranks equal shards" if self.sharded_by else "Use a batch size above 1"
            self.clock.warn_once(
                f"A rank ran out of {self.split} samples before the others, so the pass ends there for all, and what "
                f"they had left is not used. {remedy} to use it all."
            )


def _from_here(reader: Reader) -> Generator[Any, None, None]:
    yield reader.open()
    while True:
        yield reader.next(Memory())


def _until_all_end(results: Iterator[Collated | None], readers: int) -> Iterator[Collated]:
    ended = 0
    while ended < readers:
        made = next(results)
        ended = ended + 1 if made is None else 0
        if made is not None:
            yield made


class StreamLoader(DataLoader[Any]):
    """Yields finished batches. Lightning and Fabric leave the loader of an IterableDataset undivided."""

    dataset: Passes

    def __init__(self, dataset: Passes, **from_lightning: Any) -> None:
        super().__init__(dataset, batch_size=dataset.recipe.batch_size, num_workers=dataset.workers)
        # An attribute, since Fabric's wrapper copies a loader's attributes but not its methods.
        self.set_epoch = dataset.choose

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return iter(self.dataset)
