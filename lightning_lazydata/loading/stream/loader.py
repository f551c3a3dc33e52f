"""The loader of a stream. It has no length, so the ranks tell each other at every step whether they can go on."""

import contextlib
import copy
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_lazydata.accept import Check
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.loading.processes import Work, WorkerProcesses
from lightning_lazydata.loading.rebuilt import check_collate_fn, refuse_rebuilt
from lightning_lazydata.loading.stream.reader import ShardInfo, StreamConfig, StreamReader
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import EpochTracker
from lightning_lazydata.sampling.trainer.restart import resumed_epoch

_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class _RankGroup:
    """A process group of all ranks on the CPU, so that talking to them never waits for a GPU."""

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
        """The fraction of the ranks that gave True."""
        if self._group is None:
            return float(holds)
        count = torch.tensor(int(holds))
        dist.all_reduce(count, group=self._group)
        return int(count) / dist.get_world_size()


@dataclass(frozen=True)
class _Readers:
    """The stream's readers for one pass, called in turn. A reader's first call opens it, and later ones batch."""

    readers: list[StreamReader]
    worker_init_fn: Callable[[int], None] | None

    def start(self, number: int) -> None:
        if self.worker_init_fn is not None:
            with self.readers[number].dataset_context():
                info: Any = torch.utils.data.get_worker_info()
                self.worker_init_fn(info.id)

    def make(self, turn: int, allocator: Allocator) -> Any:
        reader = self.readers[turn % len(self.readers)]
        return reader.open() if turn < len(self.readers) else reader.next(allocator)


@dataclass(eq=False)
class StreamDataset(IterableDataset[Any]):
    """The dataset of a stream's loader, which makes its finished batches."""

    split: str
    #: That of the latest pass.
    config: StreamConfig
    #: Gives the steps of an epoch, as the module's pipeline and schedule have them at the time.
    steps_in: Callable[[int], tuple[StreamConfig, ImageFormat, BatchStage | None]]
    epochs: EpochTracker
    options: LoaderOptions
    workers: int
    sharded_by: str | None
    chosen: int | None = None

    def choose(self, epoch: int) -> None:
        self.chosen = int(epoch)

    def _start(self) -> tuple[int, int]:
        """The epoch of the next pass, and how many of its batches a fit had done before it was stopped."""
        if self.config.stage.name != "train":
            return 0, 0
        trainer = self.epochs.fitting if self.split == "train" else None
        epoch = trainer.current_epoch if trainer else self.epochs.next_epoch[self.split]
        epoch, self.chosen = epoch if self.chosen is None else self.chosen, None
        self.epochs.next_epoch[self.split] = epoch + 1
        return epoch, stop.batches if trainer and (stop := resumed_epoch(trainer)) else 0

    def __iter__(self) -> Iterator[Any]:
        refuse_rebuilt()

    def one_pass(self) -> Iterator[Any]:
        rank, world = distributed.rank_and_world(self.epochs.trainer)
        ranks = _RankGroup(distributed.processes(self.epochs.trainer))
        seed, (epoch, done), workers = ranks.gather((self.epochs.seed, self._start(), self.workers))[0]
        self.config, image_format, batch_stage = self.steps_in(self.epochs.number(epoch))
        device = distributed.accelerator(self.epochs.trainer)
        pins, device = self.options.pins(device), None if distributed.transfer_hook(self.epochs.trainer) else device
        prefetcher = DevicePrefetcher(self.config.output, image_format, batch_stage, device, pins)
        shard_infos = [ShardInfo(rank, world, number, workers or 1, self.sharded_by) for number in range(workers or 1)]
        config = replace(self.config, shuffle=False) if self.epochs.overfits else self.config
        readers = [StreamReader(config, info, seed, epoch, prefetcher.image_format, done) for info in shard_infos]
        with contextlib.closing(self._from_workers(readers) if workers else _from_here(readers[0])) as results:
            heads = ranks.gather(list(itertools.islice(results, len(readers))))
            self._check([head for of_rank in heads for head in of_rank])
            batches = itertools.islice(_until_all_end(results, len(readers)), done, None)
            yield from prefetcher(self._in_step(batches, ranks))

    def _from_workers(self, readers: list[StreamReader]) -> Generator[Any, None, None]:
        options, work = self.options, _Readers(readers, self.options.worker_init_fn)
        processes = WorkerProcesses(
            Work(work.start, work.make),
            ([turn] for turn in itertools.count()),
            distributed.ranks_on_node(self.epochs.trainer),
            self.epochs.warn_once,
            num_workers=len(readers),
            prefetch_factor=options.prefetch_factor,
            timeout=options.timeout,
            multiprocessing_context=options.multiprocessing_context,
        )
        with contextlib.closing(processes):
            while True:
                yield processes.receive().results[0].get()

    def _check(self, heads: list[tuple[int, bytes]]) -> None:
        """Raises unless readers of one shard got the same first items, and readers of different shards did not."""
        place, seen = self.config.stream.place(), defaultdict[int, set[bytes]](set)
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
                f"data.source.sharded_by is {self.config.stream.sharded_by}, but {place} gives two workers or ranks "
                "the same items. Leave sharded_by out, and the stream is divided for you."
            )

    def _in_step(self, batches: Iterator[Collated], ranks: _RankGroup) -> Iterator[Collated]:
        """Yields this rank's batches while every rank has one. Then training ends, and evaluation goes on alone."""
        one_pass, trainer, steps = self.epochs.begin_pass(), self.epochs.any_trainer, 0
        predicts = trainer is not None and trainer.predicting
        if predicts and not self.epochs.allows_uneven_steps:
            yield from self._filled(batches, ranks)
            return
        while (share := ranks.share((made := next(batches, None)) is not None)) == 1:
            assert made is not None
            yield made
            steps += 1
        if not share:
            return
        ran_out = f"rank ran out of {self.split} samples before the others"
        if self.split == self.config.stage.name == "train":
            self.epochs.log_once(f"a {ran_out}, so the pass ends there for all")
        elif one_pass and (steps or predicts) and self.epochs.allows_uneven_steps:
            one_pass.shared_steps = steps
            yield from itertools.chain([made], batches) if made else ()
        else:
            remedy = "Give the ranks equal shards" if self.sharded_by else "Use a data.eval_batch_size above 1"
            Check.UNEVEN_RANKS.refuse(
                f"A {ran_out}, so what they have left would not be counted. {remedy if steps else 'Use fewer ranks'}.",
                self.epochs.accept,
                ConfigError,
            )

    def _filled(self, batches: Iterator[Collated], ranks: _RankGroup) -> Iterator[Collated]:
        """Yields batches for as long as any rank has one. A rank that has run out repeats one of another rank's."""
        filler = None
        while share := ranks.share((made := next(batches, None)) is not None):
            if share < 1 and filler is None:
                filler = next(filter(None, ranks.gather(made)))
                Check.UNEVEN_RANKS.refuse(
                    f"A rank ran out of {self.split} samples before the others. A sharded model needs every rank at "
                    "every step, so it would repeat another rank's batch. Give the ranks equal shards.",
                    self.epochs.accept,
                    ConfigError,
                )
            yield made or copy.deepcopy(cast(Collated, filler))


def _from_here(reader: StreamReader) -> Generator[Any, None, None]:
    yield reader.open()
    while True:
        yield reader.next(Allocator())


def _until_all_end(results: Iterator[Collated | None], readers: int) -> Iterator[Collated]:
    ended = 0
    while ended < readers:
        made = next(results)
        ended = ended + 1 if made is None else 0
        if made is not None:
            yield made


class StreamLoader(DataLoader[Any]):
    """The DataLoader of a stream. Lightning and Fabric leave the loader of an IterableDataset undivided."""

    dataset: StreamDataset

    def __init__(self, dataset: StreamDataset, **from_lightning: Any) -> None:
        super().__init__(
            dataset, batch_size=dataset.config.batch_size, num_workers=dataset.workers, collate_fn=refuse_rebuilt
        )
        # An attribute, since Fabric's wrapper copies a loader's attributes but not its methods.
        self.set_epoch = dataset.choose

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        check_collate_fn(self)
        return self.dataset.one_pass()
