"""Divides an epoch into steps, and each step among the ranks. Nothing here has state."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.sampling.samplers import SamplerLike


@dataclass(frozen=True)
class Position:
    """The start of a step: its epoch, and how many samples (of all ranks) and steps of that epoch came before."""

    epoch: int = 0
    consumed: int = 0
    step: int = 0


@dataclass(frozen=True)
class EpochSteps:
    """The division of an epoch of `size` samples into steps.

    `batch` is the batch size times the ranks. Steps depend only on that product, so a run can resume on other ranks.
    """

    size: int
    batch: int
    drop_last: bool = False
    #: The steps after which the Trainer ends an epoch, if that is before the data does.
    limit: int | None = None

    @property
    def steps(self) -> int:
        return self.size // self.batch if self.drop_last else -(-self.size // self.batch)

    def rest(self, consumed: int) -> "EpochSteps":
        """What is left of an epoch after `consumed` samples."""
        return EpochSteps(self.size - consumed, self.batch, self.drop_last)

    def take(self, consumed: int) -> int:
        """The number of samples, of all ranks, in the step that follows `consumed` samples."""
        left = max(0, self.size - consumed)
        if self.drop_last:
            return self.batch if left >= self.batch else 0
        if left <= self.batch:
            return left
        # The last two steps share a short tail, so that every rank has a sample and BatchNorm never a lone one.
        return (left + 1) // 2 if 2 * left < 3 * self.batch else self.batch

    def settled(self, position: Position) -> Position:
        """The position, or the start of the next epoch if this one is over."""
        over = not self.take(position.consumed) or (self.limit is not None and position.step >= self.limit)
        return Position(position.epoch + 1) if over else position

    def after(self, position: Position, steps: int = 1) -> Position:
        """The position so many steps later, which may be in a later epoch."""
        while steps:
            # Up to the tail or the limit, every step is a full one, so they are taken in one stride.
            full = (self.size - position.consumed) // self.batch - 1
            stride = max(1, min(steps, full, steps if self.limit is None else self.limit - position.step))
            consumed = position.consumed + stride * self.take(position.consumed)
            position, steps = self.settled(Position(position.epoch, consumed, position.step + stride)), steps - stride
        return position

    def positions(self, start: Position) -> Iterator[Position]:
        """The position of each step of a pass. A pass that starts mid-epoch runs on into the next epoch."""
        for _ in range(self.steps):
            yield start
            start = self.after(start)


@dataclass(frozen=True)
class BatchRequest:
    """What one batch is to hold: rows of the index, and all else that their pixels depend on."""

    rows: Array
    #: For each row, a number that differs between its draws in one epoch, so that each is augmented differently.
    repeats: Array
    seed: int
    epoch: int

    @classmethod
    def once(cls, rows: Array, seed: int = 0, epoch: int = 0) -> "BatchRequest":
        """A request for these rows, each as the first time that it is drawn in the epoch."""
        return cls(rows, np.zeros(len(rows), np.int64), seed, epoch)


@dataclass(frozen=True)
class BatchSampler:
    """Gives one rank its samples for any step. It works with every sampler."""

    sampler: SamplerLike
    epoch_steps: EpochSteps
    seed: int
    rank: int
    world: int
    #: For `overfit_batches`: every epoch has the first one's samples.
    same_samples: bool = False

    def samples(self, position: Position) -> tuple[Array, Array]:
        """This rank's samples, by their place in the split, and their repeat numbers."""
        taken = self.epoch_steps.take(position.consumed)
        first = position.consumed + (self.rank - position.consumed) % self.world
        # A step with fewer samples than ranks borrows those that follow it.
        places = np.arange(first, position.consumed + max(taken, self.world), self.world)
        epoch = 0 if self.same_samples else position.epoch
        samples, repeats = self.sampler.at(self.seed, epoch, places % self.epoch_steps.size)
        return samples, repeats + (places >= position.consumed + taken) * (places + 1) * self.epoch_steps.size

    def borrowed(self, consumed: int = 0) -> int:
        """How many samples are repeated in the rest of an epoch, so that every rank has one at every step."""
        rest = self.epoch_steps.rest(consumed)
        return 0 if self.epoch_steps.drop_last else max(0, self.world * rest.steps - rest.size)
