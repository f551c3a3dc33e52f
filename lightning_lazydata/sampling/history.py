"""What a run has to remember for any of its batches to be made again: a few numbers for each change."""

import bisect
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
    #: Hashes of the samples with their sampler, and of the steps. None if they are not known.
    samples: str | None = None
    steps: str | None = None


@dataclass(frozen=True)
class Span:
    """A part of a run with the same conditions, from the Trainer's `(epoch, batch_idx)`, which was `start` in the data.

    The Trainer's epochs are those of the data, but for a later part of a `Combined`, or after a pass was cut short.
    """

    conditions: Conditions
    epoch: int = 0
    batch_idx: int = 0
    start: Position = dataclasses.field(default_factory=Position)

    def data_epoch(self, epoch: int) -> int:
        return self.start.epoch + epoch - self.epoch

    def position(self, epoch: int, batch_idx: int, steps: EpochSteps) -> Position:
        """Where in the data this step of the Trainer starts."""
        if epoch == self.epoch:
            return steps.after(self.start, batch_idx - self.batch_idx)
        return steps.after(Position(self.data_epoch(epoch)), batch_idx)


@dataclass(frozen=True)
class History:
    """The spans of a run, in order. Each lasts until the next."""

    spans: tuple[Span, ...] = ()
    #: The last epoch that has begun.
    latest: int = -1
    #: Whether the run is a fit, and not a loop of the user's.
    is_fit: bool = False

    def until(self, epoch: int, batch_idx: int) -> tuple[Span, ...]:
        """The spans that have begun by this step, so that the last one holds it."""
        return self.spans[: bisect.bisect(self.spans, (epoch, batch_idx), key=lambda one: (one.epoch, one.batch_idx))]

    def with_pass(self, new: Span, steps: EpochSteps, is_fit: bool) -> "History":
        """The history once a pass has begun. That starts a span only if the last one does not lead to it."""
        if self.is_fit and not is_fit:
            # A look at a loader after training.
            return self
        spans, step = self.until(new.epoch, new.batch_idx), (new.epoch, new.batch_idx)
        goes_on = spans and spans[-1].conditions == new.conditions and spans[-1].position(*step, steps) == new.start
        return History(spans if goes_on else (*spans, new), new.epoch, is_fit)

    def to_stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        spans = (
            Span(Conditions(**span["conditions"]), span["epoch"], span["batch_idx"], Position(**span["start"]))
            for span in stored["spans"]
        )
        return cls(tuple(spans), stored["latest"], stored["is_fit"])
