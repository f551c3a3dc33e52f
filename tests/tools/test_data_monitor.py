import warnings

import lightning
import pytest
import torch
from lightning.pytorch.loggers import Logger
from support.common import module
from torch.utils.data import DataLoader, Dataset

from lightning_lazydata import DataMonitor, LazyDataError, LazyDataWarning
from lightning_lazydata.tools import monitor


class Clock:
    """Stands still unless the test moves it, so that shares are exact on a busy machine."""

    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(monitor, "time", Clock())
    return monitor.time


class Slow(Dataset):
    def __init__(self, clock, seconds):
        self.clock, self.seconds = clock, seconds

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, position):
        self.clock.now += self.seconds[position]
        return torch.ones(1)


class Model(lightning.LightningModule):
    def __init__(self, clock, seconds):
        super().__init__()
        self.clock, self.seconds, self.weight = clock, seconds, torch.nn.Parameter(torch.ones(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        self.clock.now += self.seconds
        return self.weight.sum()

    def validation_step(self, batch):
        self.clock.now += 100


class Shares(Logger):
    name, version = "shares", 0

    def __init__(self):
        self.logged = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.logged += [metrics["data_wait"]] if "data_wait" in metrics else []


def fit(model, *data, callbacks, **flags):
    """The logged shares, and the monitor's warnings."""
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=Shares(),
        log_every_n_steps=1,
        callbacks=callbacks,
        **quiet,
        **{"max_epochs": 2, **flags},
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(model, *data)
    assert not {"start", "stop"} & set(vars(trainer.profiler))
    return trainer.logger.logged, [str(one.message) for one in caught if one.category is LazyDataWarning]


def test_slow_loading_is_logged_and_said_once(clock):
    shares, said = fit(Model(clock, 1), DataLoader(Slow(clock, [3] * 8)), callbacks=[DataMonitor(window=4)])
    assert shares == [0.75] * 15
    assert len(said) == 1
    assert "bottleneck: the last 4 training steps spent 75%" in said[0]


def test_the_start_of_the_workers_and_validation_are_not_counted(clock):
    loaders = DataLoader(Slow(clock, [500] + [1] * 8)), DataLoader(Slow(clock, [50]))
    shares, said = fit(Model(clock, 7), *loaders, callbacks=[DataMonitor()], val_check_interval=3, max_epochs=1)
    assert (shares, said) == ([0.125] * 8, [])


def test_a_slow_callback_between_steps_is_not_blamed_on_the_data(clock):
    class Saving(lightning.Callback):
        def on_train_batch_end(self, *_):
            clock.now += 6

    shares, said = fit(
        Model(clock, 1), DataLoader(Slow(clock, [1] * 8)), callbacks=[DataMonitor(), Saving()], max_epochs=1
    )
    assert (shares, said) == ([0.125] * 7, [])


def test_the_share_follows_the_recent_steps(clock):
    loader = DataLoader(Slow(clock, [0, 0, 0, 1, 1, 1]))
    shares, said = fit(Model(clock, 1), loader, callbacks=[DataMonitor(0.9, window=2)], max_epochs=1)
    assert (shares, said) == (pytest.approx([0, 0, 1 / 3, 0.5, 0.5]), [])


def test_a_run_shorter_than_the_window_is_judged_at_its_end_with_this_packages_loader(clock, photos):
    def slow(sample):
        clock.now += 1
        return sample

    dm = module(photos, collate_fn=slow)
    shares, said = fit(Model(clock, 1), dm, callbacks=[DataMonitor()], limit_val_batches=0, profiler="simple")
    assert (shares, len(said)) == ([0.5] * 11, 1)


@pytest.mark.parametrize("arguments", [{"threshold": 25}, {"threshold": "high"}, {"window": 0}])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(LazyDataError, match=f"DataMonitor.{next(iter(arguments))}"):
        DataMonitor(**arguments)
