"""Decides how each pass over a split starts: with which seed, in which epoch, and at which step."""

import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.accept import Accepted, Check
from lightning_lazydata.errors import ConfigError, counted, log, warn
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.sampling import distributed, resume
from lightning_lazydata.sampling.batch_sampler import BatchSampler, EpochSteps, Position
from lightning_lazydata.sampling.history import Conditions, History, Span
from lightning_lazydata.sampling.samplers import Sampler, SamplerLike, SubsetSampler
from lightning_lazydata.sampling.selection import OrderState
from lightning_lazydata.sampling.trainer import evaluation
from lightning_lazydata.sampling.trainer.progress import batch_progress, batches_before_resume, reread_epoch_length
from lightning_lazydata.sampling.trainer.restart import ExactResume, resumed_epoch
from lightning_lazydata.sampling.training import TrainingSamplers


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
    #: A hash of the training loader's steps.
    steps: str | None = None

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

    def __init__(self, owner: HasTrainer, seed: int | None, accept: Accepted = frozenset()) -> None:
        self.owner, self._given_seed, self.accept = owner, seed, accept
        self._agreed_seed: int | None = None
        self._restored_seed: int | None = None
        #: For each split, the epoch of its next pass through the `train` stage outside a fit.
        self.next_epoch: Counter[str] = Counter()
        self._said: set[str] = set()
        self.resume, self.order = resume.ResumeTracker(), OrderState()
        self.history = History()
        #: The count of batches of the Trainer that fitted last, by which it is known again.
        self._last_fit: object = None

    @property
    def trainer(self) -> Trainer | None:
        """The module's Trainer, while it is running."""
        return distributed.running(self.owner.trainer)

    @property
    def fitting(self) -> Trainer | None:
        """The module's Trainer, while it is inside `fit`."""
        return trainer if (trainer := self.trainer) and trainer.state.fn == TrainerFn.FITTING else None

    @property
    def any_trainer(self) -> Trainer | None:
        """The module's Trainer, or else one that is running a loader of the module without it."""
        return self.trainer or distributed.calling_trainer()

    def begin_fit(self) -> None:
        """Has a Trainer that is about to fit go on exactly where it, or its checkpoint, stopped."""
        if trainer := self.fitting:
            ExactResume.of(trainer).begin_fit(trainer, goes_on=self._last_fit is batch_progress(trainer))
            self._last_fit = batch_progress(trainer)

    def _own_seed(self) -> int:
        seeds = self._given_seed, self._restored_seed, int(os.environ.get("PL_GLOBAL_SEED", 0))
        return next(seed for seed in seeds if seed is not None)

    def restore_seed(self, seed: int | None) -> None:
        """Takes a checkpoint's seed where no position is resumed. It holds unless the module has its own."""
        if seed is not None and self._given_seed is None:
            self._restored_seed, self._agreed_seed = seed, None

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
    def overfits(self) -> bool:
        return self.fitting is not None and vars(self.fitting)["overfit_batches"] > 0

    def sampler(self, sampling: SamplingConfig) -> tuple[SamplerLike, str]:
        """The sampler of the current pass, and its fingerprint. A run resumes mid-epoch only if that is unchanged."""
        if sampling.samplers is None:
            return Sampler(sampling.count, sampling.count), ""
        order, world = self.order, distributed.rank_and_world(self.trainer)[1]
        if not self.resume.follows(self.fitting):
            # No epoch is under way, so a selection need not wait.
            order.cycled, order.epoch = order.take_up(order.cycled), 0 if self.fitting else order.epoch
        epoch = 0 if self.overfits else order.epoch
        return sampling.samplers.get(world, order.selected, self._seed_of(sampling), epoch)

    def batch_sampler(self, sampling: SamplingConfig) -> BatchSampler:
        """This rank's batch sampler for the current pass."""
        padded = self._equal_steps(sampling)
        if sampling.trains or not padded.borrowed() or sampling.count < padded.world:
            return padded
        if not self.allows_uneven_steps or evaluation.ignores_repeats(self.any_trainer):
            return padded
        # Only with a batch size of 1. A rank with no sample left takes one step fewer, and repeats none.
        own = np.arange(padded.rank, sampling.count, padded.world)
        return BatchSampler(SubsetSampler(Sampler(len(own), len(own)), own), EpochSteps(len(own), 1), padded.seed, 0, 1)

    @property
    def allows_uneven_steps(self) -> bool:
        """Whether some ranks may take more steps than others: the Trainer is evaluating, with a whole model on each."""
        trainer = self.any_trainer
        if trainer is None or trainer.training or Check.UNEVEN_RANKS in self.accept:
            return False
        return not distributed.shards_model(trainer)

    def _equal_steps(self, sampling: SamplingConfig) -> BatchSampler:
        sampler, (rank, world) = self.sampler(sampling)[0], distributed.rank_and_world(self.trainer)
        epoch_steps = EpochSteps(sampler.size, sampling.batch_size * world, sampling.drop_last)
        if not epoch_steps.steps:
            raise ConfigError(
                f"data.drop_last drops all {counted(epoch_steps.size, 'training sample')}, since a step takes "
                f"{epoch_steps.batch}. Lower data.batch_size, or turn drop_last off."
            )
        overfits = sampling.trains and self.overfits
        if sampling.trains and self.fitting and (overfits or not sampling.part):
            limit = self.fitting.num_training_batches
            epoch_steps = dataclasses.replace(epoch_steps, limit=int(limit) if 0 < limit < epoch_steps.steps else None)
        return BatchSampler(sampler, epoch_steps, self._seed_of(sampling), rank, world, overfits)

    def _varies(self, sampling: SamplingConfig) -> bool:
        """Whether one epoch may have another sampler, and another length, than the last."""
        return sampling.samplers is not None and (self.order.has_selection or sampling.samplers.is_function)

    def before_epoch(self, sampling: SamplingConfig) -> None:
        """Settles the length of the Trainer's next epoch early, so that `on_train_epoch_start` and its bar know it."""
        if self._varies(sampling) and (trainer := self.fitting) and not resumed_epoch(trainer):
            self._position(trainer, sampling, starts_epoch=True)

    def steps_left(self, sampling: SamplingConfig) -> int | None:
        """If the data or the batch size has changed since the checkpoint, how many steps its pass now has left."""
        if not (trainer := self.fitting):
            return None
        position = self._position(trainer, sampling, starts_epoch=False)
        if not self.resume.has_changed:
            return None
        steps = self.batch_sampler(sampling).epoch_steps
        left = steps.rest(position.consumed).steps if position.consumed else 0
        return left if steps.limit is None else min(left, steps.limit - position.step)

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
            reread_epoch_length(trainer)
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
            if (trainer := distributed.calling_trainer()) and trainer.training:
                # The Trainer was given this loader without its module, so its own count is all there is.
                steps = self.batch_sampler(sampling).epoch_steps
                return steps.after(Position(epoch), batches_before_resume(trainer))
        return Position(epoch)

    def begin(self, sampling: SamplingConfig, chosen: int | None, at_least: int) -> tuple[BatchSampler, Position, int]:
        """Starts a pass, and returns its batch sampler, its first position and its number of steps.

        Outside a fit, its epoch is `chosen`, or else the next one, but no lower than `at_least`.
        """
        if sampling.trains and not self.trainer:
            self.agree_on_seed()
        if trainer := self.fitting if sampling.trains else None:
            has_fetched = batch_progress(trainer).current.ready or (
                (stop := resumed_epoch(trainer)) and stop.has_fetched
            )
            position = self._position(trainer, sampling, starts_epoch=not has_fetched)
        else:
            position = self._free_position(sampling, chosen, at_least) if sampling.stage == "train" else Position()
        batch_sampler = self.batch_sampler(sampling)
        self._check_repeats(sampling, batch_sampler, position)
        self._note_pass(sampling, batch_sampler, position)
        world = distributed.rank_and_world(self.trainer)[1]
        if (one_pass := self.begin_pass()) and batch_sampler.world < world:
            one_pass.shared_steps = sampling.count // world
        steps = batch_sampler.epoch_steps
        return batch_sampler, position, (steps.rest(position.consumed) if sampling.part else steps).steps

    def number(self, data_epoch: int) -> int:
        """The epoch as the user counts it, and so a schedule: inside a fit, that is the Trainer's."""
        return self.fitting.current_epoch if self.fitting else data_epoch

    def _note_pass(self, sampling: SamplingConfig, batch_sampler: BatchSampler, position: Position) -> None:
        """Adds a training pass to `history`, unless it is only a hook's look at a batch between two epochs."""
        progress = batch_progress(self.fitting) if self.fitting else None
        if not sampling.trains or (progress and (progress.is_last_batch or self.resume.awaits_counter())):
            return
        steps, samples = batch_sampler.epoch_steps, self.sampler(sampling)[1]
        seed, world, overfits = batch_sampler.seed, batch_sampler.world, batch_sampler.same_samples
        conditions = Conditions(seed, world, sampling.batch_size, steps.limit, overfits, samples, sampling.steps)
        epoch, batch_idx = self.number(position.epoch), progress.current.processed if progress else position.step
        self.history = self.history.with_pass(Span(conditions, epoch, batch_idx, position), steps, progress is not None)

    def _check_repeats(self, sampling: SamplingConfig, batch_sampler: BatchSampler, position: Position) -> None:
        """Where ranks repeat samples to take equal steps, logs it for training, and refuses it for evaluation."""
        if not (repeats := batch_sampler.borrowed(position.consumed)):
            return
        world, samples = batch_sampler.world, counted(repeats, "sample")
        reason = f"so that all {world} ranks have one at every step"
        if sampling.trains:
            which = "the rest of the resumed pass" if position.consumed else "each pass"
            self.log_once(f"{which} over {sampling.split} repeats {samples}, {reason}")
        elif not evaluation.ignores_repeats(self.any_trainer):
            remedy = "fewer ranks" if sampling.count < world else "a data.eval_batch_size above 1"
            finding = f"A pass over {sampling.split} would count {samples} twice, {reason}. Use {remedy}."
            Check.UNEVEN_RANKS.refuse(finding, self.accept, ConfigError)

    def begin_pass(self) -> evaluation.Pass | None:
        """Tells a Trainer with several ranks that a pass begins. None if there is no such Trainer."""
        trainer = self.any_trainer if distributed.processes(self.trainer) > 1 else None
        return evaluation.ExactMetrics.of(trainer).begin_pass(trainer) if trainer else None

    def count_batch(self, sampling: SamplingConfig, reached: Position) -> None:
        """Notes how far a later part of a `Combined` has come. Inside a fit, the Trainer counts."""
        if sampling.part and not self.fitting:
            self.order.cycled = reached

    def warn_once(self, message: str) -> None:
        if self._is_news(message):
            warn(message)

    def log_once(self, message: str) -> None:
        if self._is_news(message):
            log.info("%s", message)

    def _is_news(self, message: str) -> bool:
        """Whether to print this message: only on rank 0, and only once."""
        is_new = message not in self._said and distributed.rank_and_world(self.trainer)[0] == 0
        self._said.add(message)
        return is_new
