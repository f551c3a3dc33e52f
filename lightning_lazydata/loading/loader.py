"""The loader of a split that has an index: a DataLoader, in a form that Lightning and Fabric do not rebuild."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_lazydata.batching import dry_run
from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.batching.device.decoding import Undecoded
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.config import DEFAULTS
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.loading.rebuilt import check_collate_fn, refuse_rebuilt
from lightning_lazydata.loading.worker_pool import EpochPlan, WorkerPool
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.schedule import in_force
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import BatchRequest, BatchSampler, Position
from lightning_lazydata.sampling.epochs import EpochTracker, SamplingConfig
from lightning_lazydata.sampling.selection import Selected

LARGE_BATCH_BYTES = 64 << 20


class LoaderMaker(Protocol):
    """Hears of a loader's passes, and makes it again when its module's pipeline is replaced during a fit."""

    @property
    def pipeline_number(self) -> int:
        """The module's `pipeline_number` when the loader was made."""

    def is_current(self) -> bool: ...

    def before_pass(self) -> None: ...

    def after_pass(self) -> None: ...

    def make(self) -> "Loader": ...


@dataclass(frozen=True)
class LoaderConfig:
    """All that a `Loader` needs besides its dataset."""

    sampling: SamplingConfig
    epochs: EpochTracker
    options: LoaderOptions
    workers: int
    #: The `batch` stage that goes with each of the dataset's collators that has one.
    batch_stages: Mapping[int, BatchStage]
    maker: LoaderMaker


class _SamplerView(DistributedSampler[int], SequentialSampler):
    """The loader's `sampler` attribute: it shows the order of a pass to Lightning, and receives `set_epoch`.

    It has these bases because Lightning replaces a sampler that is no DistributedSampler under DDP, and one that is no
    SequentialSampler with `overfit_batches`.
    """

    def __init__(self, config: LoaderConfig) -> None:
        self.config, self.epoch = config, 0
        self.chosen: int | None = None
        self._ever_chosen = False
        self.last_pass: tuple[BatchSampler, Position] | None = None
        #: Whether the order may be read. Another loader would also lose a `batch` stage, from its first epoch on.
        self.may_show = not config.batch_stages

    def choose(self, epoch: int) -> None:
        """Chooses the epoch of the next training pass. Inside `trainer.fit`, the Trainer's progress decides."""
        self.chosen, self._ever_chosen = operator.index(epoch), True

    def set_epoch(self, epoch: int) -> None:
        """Has the next pass be of this epoch or a later one. Fabric calls this, and `choose` overrules it."""
        self.epoch = 0 if self._ever_chosen else epoch
        self.config.epochs.before_epoch(self.config.sampling)

    def steps_left(self) -> int | None:
        """For a resumed Trainer: the steps that are left of its epoch, if the data or the batch size has changed."""
        return self.config.epochs.steps_left(self.config.sampling)

    def batches(self) -> Iterator[list[int]]:
        """The batches of the latest pass, as lists of positions in the loader's dataset.

        Training shows each pass once, since another loader that drew from here would have one order in every epoch.
        """
        if self.config.sampling.trains and not self.may_show:
            refuse_rebuilt()
        self.may_show = False
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        batch_sampler, position = self.last_pass or (self.config.epochs.batch_sampler(self.config.sampling), Position())
        return (batch_sampler.samples(step)[0].tolist() for step in batch_sampler.epoch_steps.positions(position))

    def __iter__(self) -> Iterator[int]:
        return (place for batch in self.batches() for place in batch)

    def __len__(self) -> int:
        return sum(map(len, self._batches()))


class _BatchSamplerView:
    """The loader's `batch_sampler` attribute. `predict` remakes it from these arguments, and records its indices."""

    def __init__(self, sampler: _SamplerView, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return self.sampler.config.epochs.batch_sampler(self.sampler.config.sampling).epoch_steps.steps


class Loader(DataLoader[Any]):
    """A DataLoader that yields finished batches. Its length is a whole epoch's, also when a run resumes mid-epoch."""

    dataset: SplitDataset
    sampler: _SamplerView
    _iterator: Any

    def __init__(self, dataset: SplitDataset, config: LoaderConfig, **from_lightning: Any) -> None:
        sampling, options = config.sampling, config.options
        batch_sampler: Any = from_lightning.get("batch_sampler")
        if batch_sampler is None:
            batch_sampler = _BatchSamplerView(_SamplerView(config), sampling.batch_size, sampling.drop_last)
        super().__init__(
            dataset, batch_sampler=batch_sampler, collate_fn=refuse_rebuilt, **options.for_dataloader(config.workers)
        )
        if sampling.trains:
            # Only a DataLoader calls this.
            vars(dataset)["__getitems__"] = refuse_rebuilt
        # DataLoader refuses to have these set, and takes none of them beside a batch sampler.
        self.__dict__.update(
            sampler=batch_sampler.sampler, batch_size=sampling.batch_size, drop_last=sampling.drop_last
        )
        self.config = config
        # An attribute, since Fabric's wrapper copies a loader's attributes but not its methods.
        self.set_epoch = self.sampler.choose

    def state_dict(self) -> dict[str, Any]:
        """The position is in the DataModule's state. Without these two methods, Lightning warns that it is lost."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `state_dict`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterator": None, "worker_init_fn": None}

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        # A generator, so that nothing is decided until the first batch is asked for: Lightning calls iter() before
        # it has restored its progress.
        check_collate_fn(self)
        self.config.maker.before_pass()
        is_over = False
        while not is_over:
            if not self.config.maker.is_current():
                self._become(self.config.maker.make())
            is_over = yield from self._one_pass()
        self.config.maker.after_pass()

    def _become(self, other: "Loader") -> None:
        """Takes another loader's data and steps, since the Trainer keeps the loader that it has. Idle workers end."""
        sampling = dataclasses.replace(other.config.sampling, part=self.config.sampling.part)
        self.config = self.sampler.config = dataclasses.replace(other.config, sampling=sampling)
        self.__dict__.update(dataset=other.dataset, _iterator=None)

    def _one_pass(self) -> Generator[Any, None, bool]:
        """Yields a pass's batches from where the Trainer stands. Returns False if a new pipeline cuts it short."""
        epochs, sampling = self.config.epochs, self.config.sampling
        batch_sampler, position, steps = epochs.begin(sampling, self.sampler.chosen, self.sampler.epoch)
        self.sampler.last_pass, self.sampler.chosen, self.sampler.may_show = (batch_sampler, position), None, True
        if sampling.trains and self.dataset.follow_selection(epochs.order.selected or Selected()):
            # Idle workers have the old partners.
            self.__dict__["_iterator"] = None
        since = in_force(self.dataset.collators, epochs.number(position.epoch))
        collator, stage = self.dataset.collators[since], self.config.batch_stages.get(since)
        if isinstance(collator.encode, Encoding) and collator.encode.categories:
            collator.encode.check_dtype(distributed.input_dtype(epochs.any_trainer), epochs.accept)
        device = distributed.accelerator(epochs.trainer)
        pins, decodes = self.config.options.pins(device), self.config.options.decode == "device"
        if device and (hook := distributed.transfer_hook(epochs.trainer)):
            if decodes:
                epochs.warn_once(f"data.decode=device is not used, since {hook} has to get batches on the CPU.")
            device, decodes = None, False
        prefetcher = DevicePrefetcher(collator.output, self.dataset.image_format, stage, device, pins, decodes)
        plan = EpochPlan(batch_sampler, prefetcher.image_format, since)
        recorded = None if isinstance(self.batch_sampler, _BatchSamplerView) else iter(self.batch_sampler or ())
        made = (self._from_workers if self.num_workers else self._from_here)(plan, position)
        downloads = collator.samples.prefetch(map(collator.rows_to_read, self._requests(plan, position)))
        with contextlib.closing(made), contextlib.closing(downloads):
            seeds = map(collator.seeds, self._requests(plan, position)) if stage else itertools.repeat([])
            batches = prefetcher(map(Collated, made, seeds))
            reached = position
            for _ in range(steps):
                if sampling.trains and not self.config.maker.is_current():
                    return False
                next(downloads, None)
                if recorded is not None:
                    next(recorded)
                epochs.count_batch(sampling, reached := batch_sampler.epoch_steps.after(reached))
                yield next(batches)
        return True

    def _requests(self, plan: EpochPlan, position: Position) -> Iterator[BatchRequest]:
        return (plan.request(self.dataset.rows, step) for step in plan.batch_sampler.epoch_steps.positions(position))

    def _from_here(self, plan: EpochPlan, position: Position) -> Generator[Any, None, None]:
        return (
            self.dataset.collators[plan.since].batch(request, plan.image_format, self.dataset.collator.allocator)
            for request in self._requests(plan, position)
        )

    def _prefetch(self, plan: EpochPlan) -> int:
        """How many tasks each worker gets ahead. With large compiled batches it is one: a second only takes memory."""
        collator, rows, given = self.dataset.collators[plan.since], self.dataset.rows, self.prefetch_factor or 1
        if given != DEFAULTS["prefetch_factor"] or isinstance(plan.image_format, Undecoded):
            return given
        if not collator.route(rows).is_compiled:
            return given
        size = self.config.sampling.batch_size * dry_run.sample_bytes(collator, rows, plan.image_format)
        return 1 if size >= LARGE_BATCH_BYTES else given

    def _from_workers(self, plan: EpochPlan, position: Position) -> Generator[Any, None, None]:
        # An idle pool waits in `_iterator`, which Lightning clears to stop workers. A second live pass gets its own.
        idle = self._iterator
        epochs, steps = self.config.epochs, plan.batch_sampler.epoch_steps.steps
        pool = idle or WorkerPool(
            self.dataset.collators,
            self.dataset.rows,
            self,
            self._prefetch(plan),
            distributed.ranks_on_node(epochs.trainer),
            epochs.warn_once,
        )
        self._iterator = None
        pool.open(plan, position, steps * (2 if self.persistent_workers and self.config.sampling.trains else 1))
        reusable = False
        try:
            for _ in range(steps):
                reusable = False
                batch = [pool.take()]
                reusable = True
                # Popped, so that this frame does not keep the batch's buffer from going back.
                yield batch.pop()
        finally:
            if reusable and self.persistent_workers and self._iterator is None:
                # After an error in any loader hook, Lightning goes on recording setattr, which would keep the pool.
                self.__dict__["_iterator"] = pool
            else:
                pool.close()
