"""The loader: a DataLoader in the shape that Lightning and Fabric leave alone."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_lazydata.loading import ranks
from lightning_lazydata.loading.batches import Layout
from lightning_lazydata.loading.buffers import Memory
from lightning_lazydata.loading.clock import Clock, Course
from lightning_lazydata.loading.dataset import SplitDataset
from lightning_lazydata.loading.feed import Feed, Route
from lightning_lazydata.loading.options import Options
from lightning_lazydata.loading.schedule import Position, Schedule


@dataclass(frozen=True)
class Plan:
    course: Course
    clock: Clock
    options: Options
    workers: int


class _Sampler(DistributedSampler[int], SequentialSampler):
    """Lightning shards again what is no DistributedSampler, and to overfit replaces what is no SequentialSampler."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.epoch = plan, 0
        self.last_pass: tuple[Schedule, Position] | None = None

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
        self._chosen_epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next training pass. Inside `trainer.fit`, the Trainer's progress decides."""
        self._chosen_epoch = operator.index(epoch)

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
        schedule, position = self.sampler.last_pass = clock.begin(course, self._chosen_epoch, self.sampler.epoch)
        self._chosen_epoch = None
        device = ranks.accelerator(clock.trainer)
        layout = dataclasses.replace(self.dataset.layout, finish_later=device is not None and maker.collate_fn is None)
        pin = self.plan.options.pins(device)
        recorded = None if isinstance(self.batch_sampler, _BatchSampler) else iter(self.batch_sampler or ())

        def deliver(batch: Any) -> Any:
            if recorded is not None:
                next(recorded)
            if pin:
                batch = apply_to_collection(batch, torch.Tensor, torch.Tensor.pin_memory)
            if maker.collate_fn is not None:
                return batch
            if device is not None and "image" in batch:
                finish = functools.partial(_finish, layout=layout, device=device, pinned=pin)
                batch["image"] = apply_to_collection(batch["image"], torch.Tensor, finish)
            return maker.present(batch)

        route = Route(schedule, layout)
        if self.num_workers:
            yield from self._from_workers(route, position, deliver)
            return
        for _ in range(schedule.pace.steps):
            yield deliver(maker.batch(route.draw(self.dataset.rows, position), layout, Memory()))
            position = schedule.pace.after(position)

    def _from_workers(self, route: Route, position: Position, deliver: Any) -> Iterator[Any]:
        # An idle feed waits in `_iterator`, which Lightning clears to stop workers. A second live pass gets its own.
        idle = self._iterator
        clock, steps = self.plan.clock, route.schedule.pace.steps
        feed = idle or Feed(
            self.dataset.maker, self.dataset.rows, self, ranks.ranks_on_node(clock.trainer), clock.warn_once
        )
        self._iterator = None
        feed.open(route, position, steps * (2 if self.persistent_workers and self.plan.course.trains else 1))
        sound = False
        try:
            for _ in range(steps):
                sound = False
                batch = [deliver(feed.take())]
                sound = True
                # Popped, so that this frame does not keep the batch's buffer from going back.
                yield batch.pop()
        finally:
            if sound and self.persistent_workers and self._iterator is None:
                self._iterator = feed
            else:
                feed.close()


def _finish(images: torch.Tensor, layout: Layout, device: torch.device, pinned: bool) -> torch.Tensor:
    """Moves images to the device while they are uint8, a quarter of their final size, and finishes them there."""
    images = images.to(device, non_blocking=pinned)
    if not layout.channels_last:
        images = images.contiguous()
    return layout.normalization.on_device(images) if layout.normalization and images.dtype == torch.uint8 else images
