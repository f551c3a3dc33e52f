"""Makes a fit that was stopped go on with the epochs, hooks and steps that it had left.

Lightning restores its counts as they were in the middle of a hook, and guesses from them where the run stood. Some
guesses lose an epoch, run one twice, or skip validation and the hooks around an epoch, and the errors add up over
several resumes. `ExactResume` therefore restarts Lightning in one of two plain states: before an epoch, or inside one
between two batches. How many batches that epoch has left comes from our own position in the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata.sampling.trainer.callback import RunCallback
from lightning_lazydata.sampling.trainer.progress import batch_progress, epoch_progress

#: The checkpoint's entry for the metrics that callbacks and schedulers could monitor when it was saved.
_METRICS = "lazydata_metrics"


@dataclass(frozen=True)
class Stop:
    """Where a fit stood when it was stopped, or when its checkpoint was saved."""

    #: How many epochs were over.
    epochs: int
    #: Whether the next one had started, and whether it had fetched a batch.
    in_epoch: bool
    has_fetched: bool
    #: Whether `max_steps` or `should_stop` had closed that epoch with batches left.
    cut_short: bool
    #: How many batches were done in that epoch.
    batches: int
    #: Whether the validation after the last of those batches is over, if one was due.
    validated: bool

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        epochs, train = epoch_progress(trainer), batch_progress(trainer)
        val, done = trainer.fit_loop.epoch_loop.val_loop.batch_progress, train.current.processed
        # By the totals, since a program may set the current epoch back to train again.
        is_open = epochs.total.started > epochs.total.processed
        cut_short = not is_open and epochs.current.processed > 0 and done > 0 and not train.is_last_batch
        in_epoch = is_open or cut_short
        val_is_over = val.is_last_batch and val.current.completed == val.current.ready
        return cls(
            epochs=epochs.current.processed - cut_short,
            in_epoch=in_epoch,
            has_fetched=in_epoch and train.current.ready > 0,
            cut_short=cut_short,
            batches=done if in_epoch else 0,
            validated=val_is_over and train.current.completed == done,
        )


def resumed_epoch(trainer: Trainer) -> Stop | None:
    """Where the Trainer's current epoch was stopped, if it was."""
    own = ExactResume.find(trainer)
    return own.stop if own else None


class ExactResume(RunCallback):
    """Restarts a fit from a checkpoint, or from where the Trainer's last fit ended."""

    def __init__(self) -> None:
        super().__init__()
        #: Set until the end of an epoch that was stopped.
        self.stop: Stop | None = None
        self._metrics: dict[str, torch.Tensor] = {}
        self._has_begun = False

    def begin_fit(self, trainer: Trainer, goes_on: bool) -> None:
        """Call in `setup`. `goes_on` says whether the Trainer's last fit was on the same data."""
        # Lightning also sets up the DataModule of an earlier fit, when this one has been given loaders.
        module = vars(trainer).get("datamodule")
        has_other_data = module is not None and module is not trainer.fit_loop._data_source.instance
        # A program may call `setup` again at any time, as from `train_dataloader`.
        if not (has_other_data or self._has_begun):
            self.stop, self._metrics, self._has_begun = None, _monitored(trainer), True
            self.replace(trainer, "_run_stage", self._run, trainer, goes_on)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # This run has other data. The callback may be left over from a fit that raised.
        if not self._has_begun:
            self.teardown(trainer, pl_module, stage)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_METRICS] = _monitored(trainer)
        # Lightning does not note that a stream has ended before `limit_train_batches`.
        if (fetcher := trainer.fit_loop._data_fetcher) and fetcher.done:
            checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"] = True

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._metrics = checkpoint.get(_METRICS, {})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """It stays on the Trainer, since a later callback may save a checkpoint."""
        self.put_back()
        self._has_begun = False

    def _run(self, trainer: Trainer, goes_on: bool, run: Callable[[], Any]) -> Any:
        """Runs the fit. Lightning has restored everything by now, and has decided nothing."""
        self.put_back()
        stop, epoch = Stop.of(trainer), trainer.fit_loop.epoch_loop
        at_limit = 0 <= trainer.max_steps <= trainer.global_step
        if (goes_on or trainer.fit_loop.is_resuming) and not (at_limit and stop.cut_short):
            trainer._logger_connector._callback_metrics.update(self._metrics)
            _step_plateau_schedulers(trainer)
            _set_counts(trainer, stop)
            if stop.in_epoch:
                self.stop = stop
                self.replace(epoch, "reset", self._reset, trainer, stop, epoch.max_steps)
                # After the last step, its validation and the epoch's end hooks are still due.
                epoch.max_steps += trainer.max_steps == trainer.global_step
            if fetcher := trainer.fit_loop._data_fetcher:
                # `estimated_stepping_batches` has begun a stream's pass before the counts were restored.
                iter(fetcher)
        return run()

    def _reset(self, trainer: Trainer, stop: Stop, max_steps: int, reset: Callable[[], None]) -> None:
        """Runs once, in place of the reset with which Lightning begins an epoch."""
        self.put_back()
        trainer.fit_loop.epoch_loop.max_steps = max_steps
        _go_on(trainer, stop)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has skipped the sanity check, and noted that the epoch has started. Its other guesses are unwanted.
        trainer.fit_loop._restarting = trainer.fit_loop.epoch_loop.val_loop._restarting = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop = None


def _monitored(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The latest metrics, and those of the epoch so far. A resumed epoch may end before they are logged again."""
    # Not the public `callback_metrics`, which may wait for the other ranks.
    metrics = dict(trainer._logger_connector._callback_metrics)
    for metric in trainer.fit_loop.epoch_loop._results.values():
        meta = metric.meta
        if meta.on_step and not metric.has_reset and (value := metric._forward_cache) is not None:
            metrics[meta.name] = metrics[meta.forked_name(on_step=True)] = value
        if meta.on_epoch and metric.is_tensor and not metric.has_reset and metric._computed is None:
            so_far = metric.value / metric.cumulated_batch_size if meta.is_mean_reduction else metric.value
            metrics[meta.forked_name(on_step=False)] = so_far
    return {name: value.detach().cpu() for name, value in metrics.items() if torch.is_tensor(value)}


def _step_plateau_schedulers(trainer: Trainer) -> None:
    """Steps `ReduceLROnPlateau` for an epoch whose end hooks had begun, since Lightning does so after them."""
    for config in trainer.lr_scheduler_configs if trainer.global_step else ():
        # A checkpoint may lack the metric, as one of an earlier release does.
        config.strict = False
    epochs = epoch_progress(trainer).current
    if epochs.completed < epochs.processed and batch_progress(trainer).is_last_batch:
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def _set_counts(trainer: Trainer, stop: Stop) -> None:
    fit, batches = trainer.fit_loop, batch_progress(trainer)
    begun, total = stop.epochs + stop.in_epoch, batches.total.processed
    counts = {"ready": begun, "started": begun, "processed": stop.epochs, "completed": stop.epochs}
    fit.epoch_progress.load_state_dict({"total": counts, "current": counts})
    batches.reset()
    batches.total.increment_by(total)
    batches.current.increment_by(stop.batches)
    if not stop.validated:
        fit.epoch_loop.val_loop.batch_progress.reset_on_run()
    fit.restarting = stop.in_epoch
    fit.epoch_loop._restarting, fit._resuming_from_checkpoint = False, True


def _go_on(trainer: Trainer, stop: Stop) -> None:
    """Lines the stopped epoch up with our pass, and finishes its last step."""
    epoch, fetcher, batches = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher, batch_progress(trainer)
    if not (stop.batches and fetcher):
        return
    sampler, steps = getattr(trainer.train_dataloader, "sampler", None), trainer.num_training_batches
    if sampler is not None and hasattr(sampler, "steps_left") and (left := sampler.steps_left()) is not None:
        batches.current.increment_by(int(steps) - left - stop.batches)
    batches.is_last_batch = batches.current.ready >= steps or fetcher.done
    # The step that loggers show. It is counted last, after validation and the plateau schedulers.
    logger_step = epoch.global_step if trainer.lightning_module.automatic_optimization else batches.total.processed
    is_uncounted = epoch._batches_that_stepped < logger_step and not epoch._should_accumulate()
    epoch._batches_that_stepped = logger_step - is_uncounted
    if is_uncounted or epoch._should_accumulate():
        epoch._skip_next_val = stop.validated
        epoch.on_advance_end(fetcher)
