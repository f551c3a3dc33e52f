"""Decides how each pass over a split starts: with which seed, in which epoch, and at which step."""

import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.errors import ConfigError, counted, warn
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.sampling import distributed, resume
from lightning_lazydata.sampling.batch_sampler import BatchSampler, EpochSteps, Position
from lightning_lazydata.sampling.order import OrderState
from lightning_lazydata.sampling.parse import Custom
from lightning_lazydata.sampling.samplers import Sampler, SamplerLike
from lightning_lazydata.sampling.training import TrainingSamplers

_NOTABLE_BIAS = 0.001


class HasTrainer(Protocol):
    trainer: Trainer | None


@dataclass(frozen=True)
class SamplingConfig:
    """How one loader draws its samples and groups them into batches."""

    split: str
    stage: str
    #: The number of samples in the loader's dataset.
    count: int
    batch_size: int
    #: Only the training loader has these. Any other keeps the order of its dataset.
    samplers: TrainingSamplers | None = None
    #: The loader's number in a `Combined`. Those after the first go through their passes wherever an epoch ends.
    part: int = 0

    @property
    def trains(self) -> bool:
        return self.samplers is not None

    @property
    def drop_last(self) -> bool:
        return self.samplers is not None and self.samplers.options.drop_last


class EpochTracker:
    """Keeps the seed and the current epoch of a DataModule. All of its loaders share one.

    Inside `trainer.fit`, the position comes from `resume`. Elsewhere, each training pass counts as an epoch.
    """

    def __init__(self, owner: HasTrainer, seed: int | None) -> None:
        self.owner, self._given_seed = owner, seed
        self._agreed_seed: int | None = None
        #: For each split, the epoch of its next pass through the `train` stage outside a fit.
        self.next_epoch: Counter[str] = Counter()
        self._warned: set[str] = set()
        self.resume, self.order = resume.ResumeTracker(), OrderState()

    @property
    def trainer(self) -> Trainer | None:
        """The module's Trainer, while it is running."""
        return distributed.running(self.owner.trainer)

    @property
    def fitting(self) -> Trainer | None:
        """The module's Trainer, while it is inside `fit`."""
        return trainer if (trainer := self.trainer) and trainer.state.fn == TrainerFn.FITTING else None

    def _own_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._given_seed is None else self._given_seed

    def agree_on_seed(self) -> None:
        """Makes every rank use the seed of rank 0. Every rank must call this."""
        self._agreed_seed = distributed.from_rank_zero(self.trainer, self._own_seed())

    @property
    def seed(self) -> int:
        # A resumed run keeps its checkpoint's seed, unless the DataModule was given one of its own.
        resumed = self.resume.seed(self.trainer) if self._given_seed is None else None
        return next(seed for seed in (resumed, self._agreed_seed, self._own_seed()) if seed is not None)

    def _seed_of(self, sampling: SamplingConfig) -> int:
        # With one seed, two parts of the same size would pair the same samples in every epoch.
        return int(mix(np.array([self.seed], np.uint64), sampling.part)[0]) >> 1 if sampling.part else self.seed

    @property
    def _overfits(self) -> bool:
        return self.fitting is not None and vars(self.fitting)["overfit_batches"] > 0

    def sampler(self, sampling: SamplingConfig) -> tuple[SamplerLike, str]:
        """The sampler of the current pass, and its fingerprint. A run resumes mid-epoch only if that is unchanged."""
        if sampling.samplers is None:
            return Sampler(sampling.count, sampling.count), ""
        order, world = self.order, distributed.rank_and_world(self.trainer)[1]
        if not self.resume.follows(self.fitting):
            # No epoch is under way, so a selection need not wait.
            order.cycled, order.epoch = order.take_up(order.cycled), 0 if self.fitting else order.epoch
        epoch = 0 if self._overfits else order.epoch
        return sampling.samplers.get(world, order.selected, self._seed_of(sampling), epoch)

    def batch_sampler(self, sampling: SamplingConfig) -> BatchSampler:
        sampler, (rank, world) = self.sampler(sampling)[0], distributed.rank_and_world(self.trainer)
        epoch_steps = EpochSteps(sampler.size, sampling.batch_size * world, sampling.drop_last)
        if not epoch_steps.steps:
            raise ConfigError(
                f"data.drop_last drops all {counted(epoch_steps.size, 'training sample')}, since a step takes "
                f"{epoch_steps.batch}. Lower data.batch_size, or turn drop_last off."
            )
        overfits = sampling.trains and self._overfits
        if sampling.trains and self.fitting and (overfits or not sampling.part):
            limit = self.fitting.num_training_batches
            epoch_steps = dataclasses.replace(epoch_steps, limit=int(limit) if 0 < limit < epoch_steps.steps else None)
        return BatchSampler(sampler, epoch_steps, self._seed_of(sampling), rank, world, overfits)

    def _varies(self, sampling: SamplingConfig) -> bool:
        """Whether one epoch may have another sampler, and another length, than the last."""
        return sampling.samplers is not None and (
            self.order.has_selection or isinstance(sampling.samplers.choice, Custom)
        )

    def before_epoch(self, sampling: SamplingConfig) -> None:
        """Settles the length of the Trainer's next epoch early, so that `on_train_epoch_start` and its bar know it."""
        if self._varies(sampling) and (trainer := self.fitting) and not resume.is_restarting(trainer):
            self._position(trainer, sampling, starts_epoch=True)

    def _position(self, trainer: Trainer, sampling: SamplingConfig, starts_epoch: bool) -> Position:
        """The position of the Trainer's next batch. Where the sampler is due to change, it changes here."""
        steps, fingerprint = self.batch_sampler(sampling).epoch_steps, self.sampler(sampling)[1]
        position = self.resume.start(trainer, steps, self.seed, fingerprint)
        if not self._varies(sampling) or self.resume.awaits_counter() or not (starts_epoch or sampling.part):
            return position
        position = self.order.take_up(position) if starts_epoch else position
        self.order.epoch = position.epoch
        # Made first, since an error from inside `len(loader)` may be taken for a loader with no length.
        fingerprint = self.sampler(sampling)[1]
        if not sampling.part:
            resume.reread_epoch_length(trainer)
        steps = self.batch_sampler(sampling).epoch_steps
        self.resume.go_on(position := steps.settled(position), steps, fingerprint)
        return position

    def _free_position(self, sampling: SamplingConfig, chosen: int | None, at_least: int) -> Position:
        """The start of a pass outside a fit."""
        if sampling.part:
            self.order.cycled = self.order.take_up(self.order.cycled)
            self.order.epoch = self.order.cycled.epoch
            return self.batch_sampler(sampling).epoch_steps.settled(self.order.cycled)
        epoch = max(self.next_epoch[sampling.split], at_least) if chosen is None else chosen
        self.next_epoch[sampling.split] = epoch + 1
        if sampling.trains:
            self.order.epoch = epoch
        return Position(epoch)

    def begin(self, sampling: SamplingConfig, chosen: int | None, at_least: int) -> tuple[BatchSampler, Position, int]:
        """Starts a pass, and returns its batch sampler, its first position and its number of steps.

        Outside a fit, its epoch is `chosen`, or else the next one, but no lower than `at_least`.
        """
        if sampling.trains and not self.trainer:
            self.agree_on_seed()
        if trainer := self.fitting if sampling.trains else None:
            position = self._position(trainer, sampling, resume.at_first_batch(trainer))
        else:
            position = self._free_position(sampling, chosen, at_least) if sampling.stage == "train" else Position()
        batch_sampler = self.batch_sampler(sampling)
        self._warn_of_unevenness(sampling, batch_sampler)
        if not batch_sampler.borrowed() and (repeats := batch_sampler.borrowed(position.consumed)):
            self.warn_once(
                f"What is left of the resumed pass does not go round {batch_sampler.world} ranks, so it repeats "
                f"{counted(repeats, 'sample')}. Later passes repeat none."
            )
        if sampling.part:
            return batch_sampler, position, batch_sampler.epoch_steps.rest(position.consumed).steps
        over = trainer and not position.consumed and resume.overruns_epoch(trainer)
        return batch_sampler, position, 0 if over else batch_sampler.epoch_steps.steps

    def count_batch(self, sampling: SamplingConfig, reached: Position) -> None:
        """Notes how far a later part of a `Combined` has come. Inside a fit, the Trainer counts."""
        if sampling.part and not self.fitting:
            self.order.cycled = reached

    def warn_once(self, message: str) -> None:
        if message not in self._warned and distributed.rank_and_world(self.trainer)[0] == 0:
            self._warned.add(message)
            warn(message)

    def _warn_of_unevenness(self, sampling: SamplingConfig, batch_sampler: BatchSampler) -> None:
        size, world = batch_sampler.epoch_steps.size, batch_sampler.world
        if repeats := batch_sampler.borrowed():
            self.warn_once(
                f"Each pass over {sampling.split} repeats {counted(repeats, 'sample')}, so that all {world} "
                "ranks have one at every step. To avoid it, use "
                f"{'fewer ranks' if size < world else 'a batch size above 1'}."
            )
        elif (
            self.trainer
            and sampling.split.startswith(("val", "test"))
            and (bias := size / (size - size % world) - 1) > _NOTABLE_BIAS
        ):
            self.warn_once(
                f"{world} ranks hold unequal shares of the {size:,} {sampling.split} samples, so Lightning's mean of a "
                f"value logged with sync_dist=True comes out {bias:.1%} too high. Log a torchmetrics metric, which "
                "is exact."
            )
