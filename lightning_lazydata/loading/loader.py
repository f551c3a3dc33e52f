"""The loader: a DataLoader in the shape that Lightning and Fabric leave alone."""

import contextlib
import itertools
import operator
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_lazydata.batching.allocator import Memory
from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.batching.device import Collated, Delivery
from lightning_lazydata.loading.options import Options
from lightning_lazydata.loading.worker_pool import Feed, Route
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import Draw, Position, Schedule
from lightning_lazydata.sampling.epochs import Clock, Course


@dataclass(frozen=True)
class Plan:
    course: Course
    clock: Clock
    options: Options
    workers: int
    batch_stage: BatchStage | None = None


class _Sampler(DistributedSampler[int], SequentialSampler):
    """Lightning shards again what is no DistributedSampler, and to overfit replaces what is no SequentialSampler."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.epoch = plan, 0
        self.chosen: int | None = None
        self._ever_chosen = False
        self.last_pass: tuple[Schedule, Position] | None = None

    def choose(self, epoch: int) -> None:
        """Chooses the epoch of the next training pass. Inside `trainer.fit`, the Trainer's progress decides."""
        self.chosen, self._ever_chosen = operator.index(epoch), True

    def set_epoch(self, epoch: int) -> None:
        """The least epoch of the next pass. Fabric calls this with a count of its own, which a choice overrules."""
        self.epoch = 0 if self._ever_chosen else epoch

    def batches(self) -> Iterator[list[int]]:
        """The latest pass, as places in the loader's dataset."""
        schedule, position = self.last_pass or (self.plan.clock.schedule(self.plan.course), Position())
        for _ in range(schedule.pace.steps):
            yield schedule.samples(position)[0].tolist()
            position = schedule.pace.after(position)

    def __iter__(self) -> Iterator[int]:
        return (place for batch in self.batches() for place in batch)

    def __len__(self) -> int:
        return sum(map(len, self.batches()))


class _BatchSampler:
    """`predict` makes another from these three arguments, and wraps it to record the indices that it yields."""

    def __init__(self, sampler: _Sampler, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return self.sampler.plan.clock.pace(self.sampler.plan.course).steps


class Loader(DataLoader[Any]):
    """Yields finished batches. Its length is that of a whole epoch, also when a run resumes in the middle of one."""

    dataset: SplitDataset
    sampler: _Sampler
    _iterator: Any

    def __init__(self, dataset: SplitDataset, plan: Plan, **from_lightning: Any) -> None:
        course, options = plan.course, plan.options
        batch_sampler: Any = from_lightning.get("batch_sampler")
        if batch_sampler is None:
            batch_sampler = _BatchSampler(_Sampler(plan), course.batch_size, course.drop_last)
        super().__init__(dataset, batch_sampler=batch_sampler, **options.for_dataloader(plan.workers))
        # DataLoader refuses to have these set, and takes none of them beside a batch sampler.
        self.__dict__.update(sampler=batch_sampler.sampler, batch_size=course.batch_size, drop_last=course.drop_last)
        self.plan = plan
        # An attribute, since Fabric's wrapper copies a loader's attributes but not its methods.
        self.set_epoch = self.sampler.choose

    def state_dict(self) -> dict[str, Any]:
        """The position is in the DataModule's state. Without these two methods, Lightning warns that it is lost."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `state_dict`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterator": None, "worker_init_fn": None}

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that nothing is decided until the first batch is asked for: Lightning calls iter() before
        # it has restored its progress.
        clock, course, maker = self.plan.clock, self.plan.course, self.dataset.maker
        schedule, position = self.sampler.last_pass = clock.begin(course, self.sampler.chosen, self.sampler.epoch)
        self.sampler.chosen = None
        device = distributed.accelerator(clock.trainer)
        stage = self.plan.batch_stage if course.trains else None
        delivery = Delivery(maker.output, self.dataset.layout, stage, device, self.plan.options.pins(device))
        route = Route(schedule, delivery.layout)
        recorded = None if isinstance(self.batch_sampler, _BatchSampler) else iter(self.batch_sampler or ())
        made = (self._from_workers if self.num_workers else self._from_here)(route, position)
        ahead = maker.samples.fetching_ahead(draw.rows for draw in self._draws(route, position))
        with contextlib.closing(made), contextlib.closing(ahead):
            seeds = map(maker.seeds, self._draws(route, position)) if stage else itertools.repeat([])
            batches = delivery(map(Collated, made, seeds))
            for _ in range(schedule.pace.steps):
                next(ahead, None)
                if recorded is not None:
                    next(recorded)
                yield next(batches)

    def _draws(self, route: Route, position: Position) -> Iterator[Draw]:
        for _ in range(route.schedule.pace.steps):
            yield route.draw(self.dataset.rows, position)
            position = route.schedule.pace.after(position)

    def _from_here(self, route: Route, position: Position) -> Generator[Any, None, None]:
        return (self.dataset.maker.batch(draw, route.layout, Memory()) for draw in self._draws(route, position))

    def _from_workers(self, route: Route, position: Position) -> Generator[Any, None, None]:
        # An idle feed waits in `_iterator`, which Lightning clears to stop workers. A second live pass gets its own.
        idle = self._iterator
        clock, steps = self.plan.clock, route.schedule.pace.steps
        feed = idle or Feed(
            self.dataset.maker, self.dataset.rows, self, distributed.ranks_on_node(clock.trainer), clock.warn_once
        )
        self._iterator = None
        feed.open(route, position, steps * (2 if self.persistent_workers and self.plan.course.trains else 1))
        sound = False
        try:
            for _ in range(steps):
                sound = False
                batch = [feed.take()]
                sound = True
                # Popped, so that this frame does not keep the batch's buffer from going back.
                yield batch.pop()
        finally:
            if sound and self.persistent_workers and self._iterator is None:
                # After an error in any loader hook, Lightning goes on recording setattr, which would keep the feed.
                self.__dict__["_iterator"] = feed
            else:
                feed.close()
