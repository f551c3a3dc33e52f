"""Exact resume: works out the position in the data from the number of batches that the Trainer has processed.

Counting what the loader yields would run ahead of training, and Lightning hands a loader's own state back only from
some checkpoints. So a position is saved with the Trainer's batch counter, which every checkpoint restores, and is
advanced by as many steps as that counter has gained since.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.sampling.batch_sampler import EpochSteps, Position


def _progress(trainer: Trainer) -> Any:
    """Lightning's count of batches. Only this file touches private parts of Lightning."""
    return trainer.fit_loop.epoch_loop.batch_progress


def overruns_epoch(trainer: Trainer) -> bool:
    """Whether Lightning has restored an epoch that was complete, and is asking for one more batch of it.

    It does so if no validation is due at that epoch's end. The batch would get an optimizer step of its own.
    """
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    restored = loop.restarting and not loop.restarted_on_train_batch_end
    return bool(restored and _progress(trainer).is_last_batch and fetcher and fetcher.fetched)


def is_restarting(trainer: Trainer) -> bool:
    """Whether Lightning has yet to settle if the epoch that it restored is over."""
    return bool(trainer.fit_loop.restarting)


def at_first_batch(trainer: Trainer) -> bool:
    """Whether the Trainer has begun no batch of its epoch."""
    return not _progress(trainer).current.ready


def reread_epoch_length(trainer: Trainer) -> None:
    """Has the Trainer take up a new length of its training loader, which it reads only when it makes the loader.

    `reload_dataloaders_every_n_epochs` would do that too. But it restarts the workers, comes before
    `on_train_epoch_start`, and miscounts when a longer epoch follows a resume from an epoch's last batch.
    """
    loop, settings = trainer.fit_loop, vars(trainer)
    combined, fetcher, limit = loop._combined_loader, loop._data_fetcher, settings["limit_train_batches"]
    if combined is None or fetcher is None or combined.limits is None:
        return
    for number, length in enumerate(map(sized_len, combined.flattened)):
        if length:
            combined.limits[number] = min(length, limit) if isinstance(limit, int) else max(1, int(length * limit))
    if (steps := sized_len(combined)) is None or steps == loop.max_batches:
        return
    loop.max_batches = fetcher.length = steps
    interval = settings["val_check_interval"]
    if isinstance(interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(1, int(steps * interval))
    elif (trainer.val_check_batch or 0) > steps and trainer.check_val_every_n_epoch and trainer.enable_validation:
        raise ConfigError(
            f"An epoch now has {steps} steps, fewer than the Trainer's val_check_interval={interval}, so it would "
            "never validate. Give val_check_interval as a fraction, or set data.samples_per_epoch."
        )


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
        start, steps = (
            (Position(), processed) if processed < self.processed else (self.position, processed - self.processed)
        )
        return dataclasses.replace(self, position=self.epoch_steps.after(start, steps), processed=processed)

    def to_stored(self) -> dict[str, Any]:
        """Its form in checkpoints."""
        position, epoch_steps = self.position, self.epoch_steps
        return {
            "position": {"epoch": position.epoch, "consumed": position.consumed, "step": position.step},
            "processed": self.processed,
            "pace": {
                "size": epoch_steps.size,
                "batch": epoch_steps.batch,
                "drop_last": epoch_steps.drop_last,
                "limit": epoch_steps.limit,
            },
            "seed": self.seed,
            "data": self.fingerprint,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ResumeState":
        position = Position(*(stored["position"][key] for key in ("epoch", "consumed", "step")))
        epoch_steps = EpochSteps(*(stored["pace"][key] for key in ("size", "batch", "drop_last", "limit")))
        return cls(position, stored["processed"], epoch_steps, stored["seed"], stored["data"])


class ResumeTracker:
    """Follows one Trainer's position in the data. A new Trainer starts at epoch 0, and the same one goes on."""

    def __init__(self) -> None:
        self._progress: Any = None
        self._saved: ResumeState | None = None
        self._restored = False

    def _saved_for(self, trainer: Trainer | None) -> ResumeState | None:
        return self._saved if trainer is not None and _progress(trainer) is self._progress else None

    def awaits_counter(self) -> bool:
        """Whether Lightning has yet to restore its counter, as in `on_fit_start`, where a model may read a batch."""
        return self._restored and self._saved is not None and self._progress.total.processed < self._saved.processed

    def follows(self, trainer: Trainer | None) -> bool:
        """Whether this Trainer has begun a pass, or restored one."""
        return self._saved_for(trainer) is not None

    def go_on(self, position: Position, epoch_steps: EpochSteps, fingerprint: str) -> None:
        """Right after `start`, notes that the pass has another sampler on purpose."""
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
        progress = _progress(trainer)
        processed = int(progress.total.processed)
        if (old := self._saved_for(trainer)) and self.awaits_counter():
            return epoch_steps.settled(old.position)
        if old:
            position = self._carried_over(
                old.advanced(processed), epoch_steps, seed, fingerprint, trainer.is_global_zero
            )
        else:
            # Either a fresh run, or a checkpoint without our state, as one from a DataModule of another class name.
            position = epoch_steps.after(Position(), processed)
            if position.consumed and not progress.current.processed:
                position = Position(position.epoch + 1)
        self._progress, self._restored = progress, False
        self._saved = ResumeState(position, processed, epoch_steps, seed, fingerprint)
        return position

    def _carried_over(
        self, old: ResumeState, epoch_steps: EpochSteps, seed: int, fingerprint: str, warns: bool
    ) -> Position:
        """Where to go on from `old`. If the data or the seed has changed, that is the start of the next epoch."""
        position = old.position
        warns = warns and (position.consumed > 0 or (self._restored and old.processed > 0))
        if (fingerprint, seed) != (old.fingerprint, old.seed):
            if warns:
                what = f"The seed changed ({old.seed} -> {seed})"
                if fingerprint != old.fingerprint:
                    sizes = f"{old.epoch_steps.size:,} -> {epoch_steps.size:,} samples"
                    what = f"The training data, or how it is drawn, changed ({sizes})"
                warn(f"{what} since training stopped, so a new pass over the data opens.")
            return Position(position.epoch + 1) if position.consumed else position
        if epoch_steps.batch != old.epoch_steps.batch and warns:
            warn(
                f"The batch size times ranks changed ({old.epoch_steps.batch} -> {epoch_steps.batch}) since training "
                "stopped. It goes on at the next unseen sample, in other steps than before."
            )
        return epoch_steps.settled(position)

    def state(self, trainer: Trainer | None) -> dict[str, Any] | None:
        if (saved := self._saved_for(trainer)) is None:
            return None
        return (saved if self.awaits_counter() else saved.advanced(self._progress.total.processed)).to_stored()

    def load(self, trainer: Trainer, state: dict[str, Any] | None) -> None:
        self._progress, self._restored = _progress(trainer), True
        self._saved = ResumeState.from_stored(state) if state else None
