"""Where training stands in the data, told from the batches that the Trainer has processed.

Counting what the loader yields would run ahead of training, and Lightning hands a loader's own state back only from
some checkpoints. So the cursor keeps a mark, and advances it by a counter that every checkpoint restores.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_lazydata.errors import warn
from lightning_lazydata.sampling.batch_sampler import Pace, Position


def _progress(trainer: Trainer) -> Any:
    """The one private part of Lightning that this package reads."""
    return trainer.fit_loop.epoch_loop.batch_progress


@dataclass(frozen=True)
class Mark:
    """The position when the Trainer had processed so many batches, and what has been in force since."""

    position: Position
    processed: int
    pace: Pace
    seed: int
    #: A hash of the training samples and of how they are drawn.
    data: str

    def advanced(self, processed: int) -> "Mark":
        # The Tuner sets the counter back after its trials.
        start, steps = (
            (Position(), processed) if processed < self.processed else (self.position, processed - self.processed)
        )
        return dataclasses.replace(self, position=self.pace.after(start, steps), processed=processed)

    def to_stored(self) -> dict[str, Any]:
        """Its form in checkpoints."""
        position, pace = self.position, self.pace
        return {
            "position": {"epoch": position.epoch, "consumed": position.consumed, "step": position.step},
            "processed": self.processed,
            "pace": {"size": pace.size, "batch": pace.batch, "drop_last": pace.drop_last, "limit": pace.limit},
            "seed": self.seed,
            "data": self.data,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Mark":
        position = Position(*(stored["position"][key] for key in ("epoch", "consumed", "step")))
        pace = Pace(*(stored["pace"][key] for key in ("size", "batch", "drop_last", "limit")))
        return cls(position, stored["processed"], pace, stored["seed"], stored["data"])


class Cursor:
    """It belongs to one Trainer at a time: a new Trainer starts at epoch 0, and the same one goes on."""

    def __init__(self) -> None:
        self._progress: Any = None
        self._mark: Mark | None = None
        self._restored = False

    def _mark_of(self, trainer: Trainer | None) -> Mark | None:
        return self._mark if trainer is not None and _progress(trainer) is self._progress else None

    def _awaits_counter(self, mark: Mark) -> bool:
        """Lightning restores its counter only after `on_fit_start`, where a model may already look at a batch."""
        return self._restored and self._progress.total.processed < mark.processed

    def seed(self, trainer: Trainer | None) -> int | None:
        """The seed that this Trainer's run has been using."""
        mark = self._mark_of(trainer)
        return mark.seed if mark else None

    def start(self, trainer: Trainer, pace: Pace, seed: int, data: str) -> Position:
        """The position of the Trainer's next batch."""
        progress = _progress(trainer)
        processed = int(progress.total.processed)
        if (old := self._mark_of(trainer)) and self._awaits_counter(old):
            return pace.settled(old.position)
        if old:
            position = self._carried_over(old.advanced(processed), pace, seed, data, trainer.is_global_zero)
        else:
            # Either a fresh run, or a checkpoint without our state, as one from a DataModule of another class name.
            position = pace.after(Position(), processed)
            if position.consumed and not progress.current.processed:
                position = Position(position.epoch + 1)
        self._progress, self._mark, self._restored = progress, Mark(position, processed, pace, seed, data), False
        return position

    def _carried_over(self, old: Mark, pace: Pace, seed: int, data: str, speak: bool) -> Position:
        position = old.position
        speak = speak and (position.consumed > 0 or (self._restored and old.processed > 0))
        if (data, seed) != (old.data, old.seed):
            if speak:
                what = f"The seed changed ({old.seed} -> {seed})"
                if data != old.data:
                    what = (
                        f"The training data, or how it is drawn, changed ({old.pace.size:,} -> {pace.size:,} samples)"
                    )
                warn(f"{what} since training stopped, so a new pass over the data opens.")
            return Position(position.epoch + 1) if position.consumed else position
        if pace.batch != old.pace.batch and speak:
            warn(
                f"The batch size times ranks changed ({old.pace.batch} -> {pace.batch}) since training stopped. "
                "It goes on at the next unseen sample, in other steps than before."
            )
        return pace.settled(position)

    def state(self, trainer: Trainer | None) -> dict[str, Any] | None:
        if (mark := self._mark_of(trainer)) is None:
            return None
        return (mark if self._awaits_counter(mark) else mark.advanced(self._progress.total.processed)).to_stored()

    def load(self, trainer: Trainer, state: dict[str, Any] | None) -> None:
        self._progress, self._restored = _progress(trainer), True
        self._mark = Mark.from_stored(state) if state else None
