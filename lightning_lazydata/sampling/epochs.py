"""Decides how each pass over a split starts: with which seed, in which epoch, and at which step."""

import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.errors import ConfigError, counted, warn
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import BatchSampler, EpochSteps, Position
from lightning_lazydata.sampling.resume import ResumeTracker
from lightning_lazydata.sampling.samplers import Sampler

_NOTABLE_BIAS = 0.001


class HasTrainer(Protocol):
    trainer: Trainer | None


@dataclass(frozen=True)
class SamplingConfig:
    """How one loader draws its samples and groups them into batches."""

    split: str
    stage: str
    sampler: Sampler
    batch_size: int
    drop_last: bool
    #: A hash of the samples and of how they are drawn. A run resumes mid-epoch only if it is unchanged.
    fingerprint: str

    @property
    def trains(self) -> bool:
        return self.split == self.stage == "train"


class EpochTracker:
    """Keeps the seed and the current epoch of a DataModule. All of its loaders share one.

    Inside `trainer.fit`, the position comes from `resume`. Elsewhere, each training pass counts as an epoch.
    """

    def __init__(self, owner: HasTrainer, seed: int | None) -> None:
        self._owner, self._given_seed = owner, seed
        self._agreed_seed: int | None = None
        #: For each split, the epoch of its next pass through the `train` stage outside a fit.
        self.next_epoch: Counter[str] = Counter()
        self._warned: set[str] = set()
        self.resume = ResumeTracker()

    @property
    def trainer(self) -> Trainer | None:
        """The module's Trainer, while it is running."""
        return distributed.running(self._owner.trainer)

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

    def epoch_steps(self, sampling: SamplingConfig) -> EpochSteps:
        epoch_steps = EpochSteps(
            sampling.sampler.size, sampling.batch_size * distributed.rank_and_world(self.trainer)[1], sampling.drop_last
        )
        if not epoch_steps.steps:
            raise ConfigError(
                f"data.drop_last drops all {counted(epoch_steps.size, 'training sample')}, since a step takes "
                f"{epoch_steps.batch}. Lower data.batch_size, or turn drop_last off."
            )
        return epoch_steps

    def batch_sampler(self, sampling: SamplingConfig) -> BatchSampler:
        return BatchSampler(
            sampling.sampler, self.epoch_steps(sampling), self.seed, *distributed.rank_and_world(self.trainer)
        )

    def begin(self, sampling: SamplingConfig, chosen: int | None, at_least: int) -> tuple[BatchSampler, Position]:
        """Starts a pass. Outside a fit, its epoch is `chosen`, or else the next one, but no lower than `at_least`."""
        if sampling.trains and not self.trainer:
            self.agree_on_seed()
        batch_sampler = self.batch_sampler(sampling)
        self._warn_of_unevenness(sampling, batch_sampler)
        if sampling.trains and (trainer := self.fitting):
            limit = trainer.num_training_batches
            epoch_steps = dataclasses.replace(
                batch_sampler.epoch_steps, limit=int(limit) if 0 < limit < batch_sampler.epoch_steps.steps else None
            )
            batch_sampler = dataclasses.replace(
                batch_sampler, epoch_steps=epoch_steps, same_samples=vars(trainer)["overfit_batches"] > 0
            )
            position = self.resume.start(trainer, epoch_steps, batch_sampler.seed, sampling.fingerprint)
            if not batch_sampler.borrowed() and (repeats := batch_sampler.borrowed(position.consumed)):
                self.warn_once(
                    f"What is left of the resumed pass does not go round {batch_sampler.world} ranks, so it repeats "
                    f"{counted(repeats, 'sample')}. Later passes repeat none."
                )
            return batch_sampler, position
        if sampling.stage != "train":
            return batch_sampler, Position()
        epoch = max(self.next_epoch[sampling.split], at_least) if chosen is None else chosen
        self.next_epoch[sampling.split] = epoch + 1
        return batch_sampler, Position(epoch)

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
