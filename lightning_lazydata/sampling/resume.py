"""Exact resume: works out the position in the data from the number of batches that the Trainer has processed.

Counting what the loader yields would run ahead of training, and Lightning hands a loader's own state back only from
some checkpoints. So a position is saved with the Trainer's batch counter, which every checkpoint restores, and is
advanced by as many steps as that counter has gained since.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_lazydata.errors import log
from lightning_lazydata.sampling.batch_sampler import EpochSteps, Position
from lightning_lazydata.sampling.trainer.progress import batch_progress


@dataclass(frozen=True)
class ResumeState:
    """The position in the data after `processed` batches, with the settings under which later steps are taken."""

    position: Position
    processed: int
    epoch_steps: EpochSteps
    seed: int
    #: A hash of the training samples and of how they are drawn.
    fingerprint: str

    def advanced(self, processed: int) -> "ResumeState":
        # The Tuner sets the counter back after its trials.
        start, since = (Position(), 0) if processed < self.processed else (self.position, self.processed)
        return dataclasses.replace(self, position=self.epoch_steps.after(start, processed - since), processed=processed)

    def to_stored(self) -> dict[str, Any]:
        """Its form in checkpoints."""
        return {
            "position": dataclasses.asdict(self.position),
            "processed": self.processed,
            "pace": dataclasses.asdict(self.epoch_steps),
            "seed": self.seed,
            "data": self.fingerprint,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ResumeState":
        position, epoch_steps = Position(**stored["position"]), EpochSteps(**stored["pace"])
        return cls(position, stored["processed"], epoch_steps, stored["seed"], stored["data"])


class ResumeTracker:
    """Follows one Trainer's position in the data. A new Trainer starts at epoch 0, and the same one goes on."""

    def __init__(self) -> None:
        self._progress: Any = None
        self._saved: ResumeState | None = None
        self._restored = False
        #: Whether the data, the seed or the steps are no longer those of the checkpoint that was loaded last.
        self.has_changed = False

    def _saved_for(self, trainer: Trainer | None) -> ResumeState | None:
        return self._saved if trainer is not None and batch_progress(trainer) is self._progress else None

    def awaits_counter(self) -> bool:
        """Whether Lightning has yet to restore its counter, as in `on_fit_start`, where a model may read a batch."""
        return self._restored and self._saved is not None and self._progress.total.processed < self._saved.processed

    def follows(self, trainer: Trainer | None) -> bool:
        """Whether this Trainer has begun a pass, or restored one."""
        return self._saved_for(trainer) is not None

    def go_on(self, position: Position, epoch_steps: EpochSteps, fingerprint: str) -> None:
        """Call after `start` when the sampler changes on purpose, as by `select`, so that the pass goes on."""
        assert self._saved is not None
        self._saved = dataclasses.replace(
            self._saved, position=position, epoch_steps=epoch_steps, fingerprint=fingerprint
        )

    def seed(self, trainer: Trainer | None) -> int | None:
        """The seed that this Trainer's run has been using."""
        saved = self._saved_for(trainer)
        return saved.seed if saved else None

    def start(self, trainer: Trainer, epoch_steps: EpochSteps, seed: int, fingerprint: str) -> Position:
        """The position of the Trainer's next batch."""
        progress = batch_progress(trainer)
        processed = int(progress.total.processed)
        if (old := self._saved_for(trainer)) and self.awaits_counter():
            return epoch_steps.settled(old.position)
        if old:
            old = old.advanced(processed)
            position = self._carried_over(old, epoch_steps, seed, fingerprint, trainer.is_global_zero)
        else:
            # Either a fresh run, or a checkpoint without our state, as one from a DataModule of another class name.
            position = epoch_steps.after(Position(), processed)
            if position.consumed and not progress.current.processed:
                position = Position(position.epoch + 1)
        self._progress, self._restored = progress, False
        self._saved = ResumeState(position, processed, epoch_steps, seed, fingerprint)
        return position

    def _carried_over(
        self, old: ResumeState, epoch_steps: EpochSteps, seed: int, fingerprint: str, logs: bool
    ) -> Position:
        """Where to go on from `old`. If the data or the seed has changed, that is the start of the next epoch."""
        position = old.position
        self.has_changed |= (fingerprint, seed, epoch_steps) != (old.fingerprint, old.seed, old.epoch_steps)
        logs = logs and (position.consumed > 0 or (self._restored and old.processed > 0))
        if (fingerprint, seed) != (old.fingerprint, old.seed):
            if logs:
                what = f"the seed changed ({old.seed} -> {seed})"
                if fingerprint != old.fingerprint:
                    sizes = f"{old.epoch_steps.size:,} -> {epoch_steps.size:,} samples"
                    what = f"the training data, or how it is drawn, changed ({sizes})"
                log.info("%s since training stopped, so a new pass over the data opens", what)
            return Position(position.epoch + 1) if position.consumed else position
        if epoch_steps.batch != old.epoch_steps.batch and logs:
            log.info(
                "the batch size times ranks changed (%d -> %d) since training stopped; going on at the next "
                "unseen sample",
                old.epoch_steps.batch,
                epoch_steps.batch,
            )
        return epoch_steps.settled(position)

    def state(self, trainer: Trainer | None) -> dict[str, Any] | None:
        if (saved := self._saved_for(trainer)) is None:
            return None
        return (saved if self.awaits_counter() else saved.advanced(self._progress.total.processed)).to_stored()

    def load(self, trainer: Trainer, state: dict[str, Any] | None) -> None:
        self._progress, self._restored, self.has_changed = batch_progress(trainer), True, False
        self._saved = ResumeState.from_stored(state) if state else None
