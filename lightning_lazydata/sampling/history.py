"""What a run has to remember for any of its batches to be made again: a few numbers, whatever its length."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from lightning_lazydata.sampling.batch_sampler import EpochSteps, Position


@dataclass(frozen=True)
class Conditions:
    """All that decides a run's batches, besides their position."""

    seed: int
    world: int
    batch_size: int
    #: The steps after which the Trainer ends each epoch, if that is before the data does.
    limit: int | None = None
    overfits: bool = False
    #: The module's number in a `Combined`.
    part: int = 0
    #: Hashes of the samples with their sampler, and of the steps. None if they are not known.
    samples: str | None = None
    steps: str | None = None


@dataclass(frozen=True)
class History:
    """A run has had these conditions since the Trainer's step `(epoch, batch_idx)`, which was at `start` in the data.

    The Trainer's epochs are those of the data, unless a change of the data has cut a pass short.
    """

    conditions: Conditions
    epoch: int = 0
    batch_idx: int = 0
    start: Position = dataclasses.field(default_factory=Position)
    #: The last epoch that has begun.
    latest: int = -1
    #: Whether the run is a fit, and not a loop of the user's.
    is_fit: bool = False

    def data_epoch(self, epoch: int) -> int:
        return self.start.epoch + epoch - self.epoch

    def position(self, epoch: int, batch_idx: int, steps: EpochSteps) -> Position | None:
        """Where in the data this step of the Trainer starts. None if it was before the conditions held."""
        if (epoch, batch_idx) < (self.epoch, self.batch_idx):
            return None
        if epoch == self.epoch:
            return steps.after(self.start, batch_idx - self.batch_idx)
        return steps.after(Position(self.data_epoch(epoch)), batch_idx)

    def followed_by(self, new: "History", steps: EpochSteps) -> "History":
        """The history once the pass `new` has begun. It reaches back as before if that pass was foreseen."""
        if self.is_fit and not new.is_fit:
            # A look at a loader after training.
            return self
        if self.conditions == new.conditions and self.position(new.epoch, new.batch_idx, steps) == new.start:
            return dataclasses.replace(self, latest=new.latest, is_fit=new.is_fit)
        return new

    def to_stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        conditions, start = Conditions(**stored["conditions"]), Position(**stored["start"])
        return cls(conditions, stored["epoch"], stored["batch_idx"], start, stored["latest"], stored["is_fit"])
