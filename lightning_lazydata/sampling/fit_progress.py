"""Reads and sets the Trainer's counts of epochs and batches, which are private to Lightning.

Lightning restores those counts as they were in the middle of a hook, and guesses from them where the run stood. Some
guesses lose an epoch, run one twice, or skip validation and the hooks around an epoch, and the errors add up over
several resumes. `ExactResume` therefore restarts Lightning in one of two plain states: before an epoch, or inside one
between two batches. How many batches that epoch has left comes from our own position in the data.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops import evaluation_loop, fit_loop, training_epoch_loop
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sampling.run_callback import RunCallback

#: The checkpoint's entry for the metrics that callbacks could monitor when it was saved.
_METRICS = "lazydata_metrics"


def batch_progress(trainer: Trainer) -> Any:
    """Lightning's count of training batches."""
    return trainer.fit_loop.epoch_loop.batch_progress


def resumes_epoch(trainer: Trainer) -> bool:
    """Whether the Trainer is in the epoch that it restored from a checkpoint."""
    return bool(trainer.fit_loop.restarting)


def batches_before_resume(trainer: Trainer) -> int:
    """How many batches of its epoch a Trainer had done, if it is about to take the first after a resume. Else 0."""
    return int(batch_progress(trainer).current.processed) if trainer.fit_loop.epoch_loop.restarting else 0


def at_first_batch(trainer: Trainer) -> bool:
    """Whether the Trainer has begun no batch of its epoch, neither now nor before it was stopped."""
    callbacks = vars(trainer)["callbacks"] if resumes_epoch(trainer) else ()
    stops = (callback.stop for callback in callbacks if isinstance(callback, ExactResume))
    return not (batch_progress(trainer).current.ready or any(stop and stop.has_fetched for stop in stops))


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


@runtime_checkable
class KnowsStepsLeft(Protocol):
    """The `sampler` of our training loader."""

    def steps_left(self) -> int | None:
        """If the data or the batch size has changed since the checkpoint, how many steps its pass now has left."""


@dataclass(frozen=True)
class Stop:
    """Where a fit stood when a checkpoint was saved."""

    #: How many epochs were over.
    epochs: int
    #: Whether the next one had started, and whether it had fetched a batch.
    in_epoch: bool
    has_fetched: bool
    #: How many batches were done in that epoch, and in all.
    batches: int
    total_batches: int
    is_last_batch: bool
    #: Whether the validation after the last of those batches is over, if one was due.
    validated: bool

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Self:
        """From the fit loop's state in a checkpoint."""
        epochs, train = saved["epoch_progress"]["current"], saved["epoch_loop.batch_progress"]
        val, done = saved["epoch_loop.val_loop.batch_progress"], train["current"]["processed"]
        # `max_steps` and `should_stop` close an epoch that has batches left.
        cut_short = epochs["started"] <= epochs["processed"] > 0 and done > 0 and not train["is_last_batch"]
        in_epoch = cut_short or epochs["started"] > epochs["processed"]
        val_is_over = val["is_last_batch"] and val["current"]["completed"] == val["current"]["ready"]
        return cls(
            epochs=epochs["processed"] - cut_short,
            in_epoch=in_epoch,
            has_fetched=in_epoch and train["current"]["ready"] > 0,
            batches=done if in_epoch else 0,
            total_batches=train["total"]["processed"],
            is_last_batch=train["is_last_batch"] and train["current"]["ready"] == done > 0,
            validated=val_is_over and train["current"]["completed"] == done,
        )

    def epoch_progress(self) -> dict[str, Any]:
        begun = self.epochs + self.in_epoch
        counts = {"ready": begun, "started": begun, "processed": self.epochs, "completed": self.epochs}
        return {"total": counts, "current": counts}


class ExactResume(RunCallback):
    """Makes a resumed fit run the epochs, hooks and steps that the uninterrupted one had left."""

    goes_first = True

    def __init__(self) -> None:
        self.begin_fit()

    def begin_fit(self) -> None:
        self.stop: Stop | None = None
        self._metrics: dict[str, torch.Tensor] = {}
        self._is_training = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # An epoch may end right after a resume, and `EarlyStopping` then raises if it lacks its metric. Not the
        # public `callback_metrics`, which may wait for the other ranks.
        metrics = trainer._logger_connector._callback_metrics
        checkpoint[_METRICS] = {name: value.detach().cpu() for name, value in metrics.items() if torch.is_tensor(value)}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """It stays on the Trainer, with nothing more to restore, since a later callback may save a checkpoint."""
        self._is_training = True

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A learning rate finder loads a checkpoint of its own in the middle of a run.
        if trainer.state.fn == TrainerFn.FITTING and not self._is_training and "loops" in checkpoint:
            saved = checkpoint["loops"]["fit_loop"]
            self.stop, self._metrics = Stop.of(saved), checkpoint.get(_METRICS, {})
            # Before `on_train_start`, Lightning makes the loader for this epoch, or finds that none is left.
            saved["epoch_progress"] = self.stop.epoch_progress()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.stop and not self._is_training:
            if self.stop.in_epoch:
                trainer._logger_connector._callback_metrics.update(self._metrics)
            _restart(trainer, _in_line_with_data(trainer, self.stop))
        self._is_training = True


def _in_line_with_data(trainer: Trainer, stop: Stop) -> Stop:
    """The stop with its epoch ending where our pass does."""
    sampler, steps = getattr(trainer.train_dataloader, "sampler", None), trainer.num_training_batches
    if not (stop.batches and isinstance(sampler, KnowsStepsLeft)):
        return stop
    batches = stop.batches if (left := sampler.steps_left()) is None else int(steps) - left
    return dataclasses.replace(stop, batches=batches, is_last_batch=batches >= steps)


def _restart(trainer: Trainer, stop: Stop) -> None:
    fit = trainer.fit_loop
    epoch, val, fetcher = fit.epoch_loop, fit.epoch_loop.val_loop, fit._data_fetcher
    assert fetcher is not None
    fit.epoch_progress.load_state_dict(stop.epoch_progress())
    epoch.batch_progress.reset()
    epoch.batch_progress.total.increment_by(stop.total_batches)
    epoch.batch_progress.current.increment_by(stop.batches)
    # The step that loggers show.
    epoch._batches_that_stepped = (
        epoch.global_step if trainer.lightning_module.automatic_optimization else stop.total_batches
    )
    fit._restarting, epoch._restarting, val._restarting = stop.in_epoch, stop.in_epoch, False
    for loop in (fit, epoch, val):
        loop.reset_restart_stage()
    if not stop.in_epoch:
        return
    fit._restart_stage = fit_loop.RestartStage.RESTARTED_MID_EPOCH
    epoch._restart_stage = training_epoch_loop.RestartStage.RESTARTED_ON_LAST
    fetcher.done = epoch.batch_progress.is_last_batch = stop.is_last_batch
    if stop.batches and not stop.validated:
        val.batch_progress.reset_on_run()
        val._restart_stage = evaluation_loop.RestartStage.RESTARTED_MID_EVALUATION
    # Where validation is due, Lightning goes through the end of the last step again, which counts it.
    epoch._batches_that_stepped -= epoch._should_check_val_fx(fetcher) and not epoch._should_accumulate()
