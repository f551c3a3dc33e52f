"""Reads the Trainer's counts of epochs and batches, and sets the length of its epoch."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lightning_lazydata.errors import ConfigError


def batch_progress(trainer: Trainer) -> Any:
    """Lightning's count of training batches."""
    return trainer.fit_loop.epoch_loop.batch_progress


def epoch_progress(trainer: Trainer) -> Any:
    """Lightning's count of epochs."""
    return trainer.fit_loop.epoch_progress


def batches_before_resume(trainer: Trainer) -> int:
    """How many batches of its epoch a Trainer had done, if it is about to take the first after a resume. Else 0."""
    return int(batch_progress(trainer).current.processed) if trainer.fit_loop.epoch_loop.restarting else 0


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
