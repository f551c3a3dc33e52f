"""Any chain of stops and resumes runs the epochs, hooks and steps of the run that was never stopped."""

import os
import random
import signal

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, OnExceptionCheckpoint
from support.streams import Counting, stream
from support.training import growing, quiet_trainer
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_lazydata import Combined, LazyDataModule

pytestmark = pytest.mark.filterwarnings("ignore:.*(fit.ckpt_path=|You have overridden)")

ROWS = {"name": "table", "root": pd.DataFrame({"x": range(20), "y": [0, 1] * 10}), "features": ["x"], "label": "y"}
#: Each is a hook, and how the run ends there. `save` is a checkpoint from that hook, and then a kill.
#: `callback` is the same from a callback's hook, which then does the work of the model's.
STOPS = [
    *((hook, "save") for hook in ("epoch_start", "batch_start", "batch_end", "validation_end", "epoch_end")),
    *((hook, "callback") for hook in ("batch_end", "validation_end", "epoch_end")),
    *((hook, "exception") for hook in ("epoch_start", "transfer", "batch_start", "validation_batch")),
    *((hook, "sigterm") for hook in ("epoch_start", "batch_start", "validation_batch", "epoch_end")),
]


class Killed(BaseException):
    pass


class Model(lightning.LightningModule):
    """Notes each hook and step that it completes, selects samples at one hook, and stops at the `count`-th of one."""

    def __init__(self, selects_at, stop, path):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.zeros(())), []
        self.selects_at, (self.stop_at, self.how, self.count), self.path = selects_at, stop, path

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        # The metric never improves, so each step of these lowers the rate.
        plateaus = [
            {"scheduler": ReduceLROnPlateau(optimizer, factor=0.9, patience=0), "monitor": "flat", "interval": interval}
            for interval in ("epoch", "step")
        ]
        return [optimizer], [ExponentialLR(optimizer, 0.5), *plateaus]

    def reach(self, hook):
        if hook == self.selects_at:
            dm = self.trainer.datamodule
            dm = dm.parts["first"] if isinstance(dm, Combined) else dm
            dm.select(dm.keys("train")[: (6, 13, 3, 9)[self.current_epoch % 4]])
        self.count -= hook == self.stop_at
        if hook != self.stop_at or self.count:
            return
        if self.how == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        elif self.how in ("save", "callback"):
            self.trainer.save_checkpoint(self.path)
            raise Killed
        else:
            raise ZeroDivisionError

    def note(self, *event):
        self.events.append((*event, self.current_epoch, self.global_step))

    def end(self, hook, in_callback=False):
        if in_callback == (self.how == "callback"):
            self.note(hook, self.validated if hook == "validation_end" else None)
            self.reach(hook)

    def on_train_epoch_start(self):
        self.reach("epoch_start")
        self.note("epoch_start")

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.reach("transfer")
        return batch

    def on_train_batch_start(self, *_):
        self.reach("batch_start")

    def training_step(self, batch, batch_idx):
        rows = [part["index"].tolist() for part in ([batch] if "index" in batch else batch.values())]
        logger_step = self.trainer.fit_loop.epoch_loop._batches_that_stepped  # noqa: SLF001
        self.note("step", rows, batch_idx, logger_step, self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("flat", 1.0, batch_size=1)
        return self.weight**2

    def on_train_batch_end(self, *_):
        self.end("batch_end")

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.reach("validation_batch")
        self.validated += batch["index"].tolist()

    def on_validation_end(self):
        self.end("validation_end")

    def on_train_epoch_end(self):
        self.end("epoch_end")


class Saver(lightning.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        model.end("batch_end", in_callback=True)

    def on_validation_end(self, trainer, model):
        model.end("validation_end", in_callback=True)

    def on_train_epoch_end(self, trainer, model):
        model.end("epoch_end", in_callback=True)


def data(sampler=None, combined=False, streams=False):
    def one(**arguments):
        return LazyDataModule(ROWS, split={"val": 6, "test": 0}, as_dict=True, num_workers=0, **arguments)

    if streams:
        return LazyDataModule(
            {"train": stream(Counting(14)), "val": Counting(6)}, batch_size=4, as_dict=True, num_workers=0
        )
    first = one(batch_size=4, sampler=sampler)
    return Combined(first=first, second=one(batch_size=3)) if combined else first


def run(dm, settings, path, selects_at=None, stop=(None, None, 0), resumes=False):
    """The events of one run, and whether it was stopped."""
    model, handler = Model(selects_at, stop, path), signal.getsignal(signal.SIGTERM)
    trainer = quiet_trainer(num_sanity_val_steps=0, callbacks=[Saver()] * (stop[1] == "callback"), **settings)
    if stop[1] in ("exception", "sigterm"):
        # Added late, since enable_checkpointing would add a ModelCheckpoint too.
        trainer.callbacks.append(OnExceptionCheckpoint(path.parent, path.stem))
    try:
        trainer.fit(model, dm, ckpt_path=path if resumes else None)
    except (Killed, ZeroDivisionError, SystemExit):
        return model.events, True
    finally:
        signal.signal(signal.SIGTERM, handler)
    return model.events, False


@pytest.mark.parametrize(
    "seed", [seed if seed < 6 else pytest.param(seed, marks=pytest.mark.integration) for seed in range(200)]
)
def test_a_chain_of_stops_equals_the_uninterrupted_run(seed, tmp_path):
    draw, path = random.Random(seed), tmp_path / "last.ckpt"
    arguments = {"sampler": draw.choice([None, growing]), "combined": draw.random() < 0.2}
    selects_at = draw.choice([None, "epoch_start", "batch_start", "batch_end", "validation_end", "epoch_end"])
    settings = draw.choice([{"max_epochs": 4}, {"max_epochs": 4}, {"max_steps": 11}]) | draw.choice(
        [
            {},
            {},
            {"limit_val_batches": 0},
            {"val_check_interval": 0.5},
            {"check_val_every_n_epoch": 2},
            {"check_val_every_n_epoch": None, "val_check_interval": 3},
            {"limit_train_batches": 3},
            {"accumulate_grad_batches": 2},
            {"reload_dataloaders_every_n_epochs": 1},
        ]
    )
    assert_chain_is_exact(draw, arguments, settings, path, selects_at)


@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.integration) for seed in range(40)]
)
def test_a_chain_of_stops_in_a_stream_equals_the_uninterrupted_run(seed, tmp_path):
    draw = random.Random(seed)
    settings = draw.choice([{"max_epochs": 3}, {"max_steps": 11}]) | draw.choice(
        [
            {},
            {"val_check_interval": 3},
            {"limit_train_batches": 3},
            {"limit_train_batches": 9},
            {"reload_dataloaders_every_n_epochs": 1},
        ]
    )
    assert_chain_is_exact(draw, {"streams": True}, settings, tmp_path / "last.ckpt")


def assert_chain_is_exact(draw, arguments, settings, path, selects_at=None):
    whole, chain, stops = run(data(**arguments), settings, path, selects_at)[0], [], []
    for leg in range(5):
        stops.append((*draw.choice(STOPS), draw.choice([1, 1, 2, 3, 4])) if leg < 4 else (None, None, 0))
        events, stopped = run(data(**arguments), settings, path, selects_at, stops[-1], resumes=leg > 0)
        chain += events
        if not stopped:
            break
    assert chain == whole, (arguments, selects_at, settings, stops)


@pytest.mark.parametrize(
    "arguments", [{}, {"sampler": growing}, {"streams": True}], ids=["plain", "function", "stream"]
)
def test_a_second_fit_of_one_trainer_goes_on_where_the_first_was_stopped(arguments, tmp_path):
    whole = run(data(**arguments), {"max_epochs": 3}, tmp_path)[0]
    model, dm = Model(None, ("batch_start", "exception", 7), tmp_path), data(**arguments)
    trainer = quiet_trainer(max_epochs=3, num_sanity_val_steps=0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, dm)
    # Lightning makes the optimizers anew for each fit, so the rates are left out.
    trainer.fit(model, dm)
    assert [event[:4] for event in model.events] == [event[:4] for event in whole]


def test_a_second_fit_goes_on_in_the_epoch_that_max_steps_ended(tmp_path):
    model, dm, trainer = Model(None, (None, None, 0), tmp_path), data(), quiet_trainer(max_steps=6)
    for max_steps in (6, 6, 12):
        trainer.fit_loop.epoch_loop.max_steps = max_steps
        trainer.fit(model, dm)
    whole = run(data(), {"max_steps": 12}, tmp_path)[0]
    steps = [[event[:4] for event in events if event[0] == "step"] for events in (model.events, whole)]
    assert steps[0] == steps[1] and trainer.current_epoch == 3
    assert "_run_stage" not in vars(trainer) and "reset" not in vars(trainer.fit_loop.epoch_loop)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_trainer_whose_epoch_is_set_back_trains_every_epoch_again(epochs, tmp_path):
    model, dm, trainer = Model(None, (None, None, 0), tmp_path), data(), quiet_trainer(max_epochs=epochs)
    trainer.fit(model, dm)
    trainer.fit_loop.epoch_progress.current.processed = trainer.fit_loop.epoch_progress.current.completed = 0
    trainer.fit(model, dm)
    assert trainer.global_step == 2 * 4 * epochs


def test_a_fit_that_raised_leaves_nothing_to_a_fit_on_other_data(tmp_path):
    class Noting(Model):
        def on_train_start(self):
            self.callbacks = self.trainer.callbacks

    model, trainer = Noting(None, ("batch_start", "exception", 2), tmp_path), quiet_trainer(max_epochs=2)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, data())
    trainer.fit(model, torch.utils.data.DataLoader([{"index": 0}] * 4))
    assert model.callbacks == []


@pytest.mark.parametrize("steps", [6, 10])
def test_a_fit_that_max_steps_ended_goes_on_in_its_epoch(steps, tmp_path):
    path, trainer = tmp_path / "by_hand.ckpt", quiet_trainer(max_steps=steps)
    trainer.fit(Model(None, (None, None, 0), path), data())
    trainer.save_checkpoint(path)
    whole, rest = (run(data(), {"max_epochs": 3}, path, resumes=resumes)[0] for resumes in (False, True))
    assert rest == whole[-len(rest) :] and sum(event[0] == "step" for event in rest) == 12 - steps


def test_an_epoch_that_ends_right_after_a_resume_has_its_metrics(tmp_path):
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, batch_size=1, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    path = tmp_path / "last.ckpt"
    with pytest.raises(Killed):
        quiet_trainer(max_epochs=2).fit(Logging(None, ("batch_end", "save", 4), path), data())
    trainer = quiet_trainer(max_epochs=2, callbacks=[stopper := EarlyStopping("loss")])
    trainer.fit(Logging(None, (None, None, 0), path), data(), ckpt_path=path)
    assert trainer.global_step == 8 and trainer.callbacks == [stopper]


def test_a_resumed_fit_may_set_its_module_up_again(tmp_path):
    class SettingUp(Model):
        def on_train_start(self):
            self.trainer.datamodule.setup("fit")

    settings, path, model = {"max_epochs": 2}, tmp_path / "last.ckpt", SettingUp(None, (None, None, 0), tmp_path)
    first = run(data(), settings, path, stop=("batch_end", "save", 2))[0]
    quiet_trainer(**settings).fit(model, data(), ckpt_path=path)
    assert first + model.events == run(data(), settings, path)[0]


def test_a_new_batch_size_ends_the_epoch_with_its_pass(tmp_path):
    run(data(), {"max_epochs": 2}, path := tmp_path / "last.ckpt", stop=("batch_end", "save", 2))
    (dm := data()).batch_size = 2
    events = run(dm, {"max_epochs": 2}, path, resumes=True)[0]
    assert [sum(len(one[1][0]) for one in events if one[0] == "step" and one[-2] == epoch) for epoch in (0, 1)] == [
        6,
        14,
    ]


def test_a_loader_without_its_module_resumes_inside_its_epoch(tmp_path):
    class Decaying(Model):
        def configure_optimizers(self):
            optimizers, schedulers = super().configure_optimizers()
            return optimizers, schedulers[:1]

    path = tmp_path / "last.ckpt"
    with pytest.raises(Killed):
        quiet_trainer(max_epochs=3).fit(Decaying(None, ("batch_end", "save", 6), path), data().train_dataloader())
    models = [Decaying(None, (None, None, 0), path) for _ in range(2)]
    for model, checkpoint in zip(models, (None, path), strict=True):
        quiet_trainer(max_epochs=3).fit(model, data().train_dataloader(), ckpt_path=checkpoint)
    whole, rest = ([event for event in model.events if event[0] == "step"] for model in models)
    assert rest == whole[6:]
