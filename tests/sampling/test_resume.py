"""After `fit(ckpt_path=...)`, the batches are those of a run that was never interrupted."""

import multiprocessing
import os
import shutil
import signal
import subprocess

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from support.common import noise, save_image
from support.training import (
    SCHEDULE,
    STEPS,
    Estimating,
    Recorder,
    SaveEverywhere,
    Selecting,
    Watched,
    assert_resumes,
    batches_before,
    data,
    fit,
    growing,
    keys_of,
    our_log,
    quiet_trainer,
)

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import ConfigError


class Peeking(Recorder):
    """Looks at a batch, as for a preview image, before Lightning has restored its progress."""

    def on_fit_start(self):
        self.preview = next(iter(self.trainer.datamodule.train_dataloader()))


class Stop(lightning.Callback):
    """During a batch, raises, or has SIGTERM sent to this process and its workers, as a scheduler does."""

    def __init__(self, batch, how):
        self.batch, self.how, self.others = batch, how, set(multiprocessing.active_children())

    def on_train_batch_start(self, trainer, model, *_):
        if len(model.steps["train"]) + 1 == self.batch:
            if self.how == "exception":
                raise ZeroDivisionError
            if os.name == "nt":
                pytest.skip("Windows sends no SIGTERM")
            workers = [child.pid for child in set(multiprocessing.active_children()) - self.others]
            subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *map(str, [os.getpid(), *workers])], check=True)


def stopped(dm, folder, batch, how, checkpoint=None, **settings):
    """The batches of a run that is stopped, and the checkpoint that Lightning writes on its way out."""
    model, saver = Recorder(), OnExceptionCheckpoint(folder)
    settings |= {"callbacks": [Stop(batch, how), saver], "enable_checkpointing": True}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(ZeroDivisionError if how == "exception" else SystemExit):
            quiet_trainer(**settings).fit(model, dm, ckpt_path=checkpoint)
    finally:
        signal.signal(signal.SIGTERM, handler)
    return model.steps["train"], folder / "on_exception.ckpt"


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    """Four uninterrupted epochs, and the folder of their checkpoints."""
    folder = tmp_path_factory.mktemp("run")
    saver = SaveEverywhere(folder, ("batch", "epoch"))
    return fit(data(photos, seed=0, cache_dir=folder), max_epochs=4, callbacks=[saver]), folder


GRID = {
    "max_epochs": ({"max_epochs": 3}, {}, 12),
    "max_steps": ({"max_steps": 10}, {}, 10),
    "limit_train_batches": ({"max_epochs": 3, "limit_train_batches": 3}, {}, 9),
    "limit_as_a_fraction": ({"max_steps": 5, "limit_train_batches": 0.5}, {}, 5),
    "accumulation": ({"max_epochs": 2, "accumulate_grad_batches": 3}, {}, 8),
    "accumulation_and_max_steps": ({"max_steps": 5, "accumulate_grad_batches": 2}, {}, 10),
    "estimated_stepping_batches": ({"max_epochs": 2, "model": Estimating}, {}, 8),
    "estimated_and_limited": ({"max_steps": 7, "limit_train_batches": 3, "model": Estimating}, {}, 7),
    "val_check_interval": ({"max_epochs": 2, "val_check_interval": 2}, {}, 8),
    "no_validation": ({"max_epochs": 2, "limit_val_batches": 0}, {}, 8),
    "reloaded_loaders": ({"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, {}, 8),
    "drop_last_and_shards": ({"max_epochs": 2}, {"drop_last": True, "shuffle": "shards"}, 6),
    "balance_and_samples_per_epoch": ({"max_epochs": 2}, {"balance": "classes", "samples_per_epoch": 17}, 10),
    "repeated": ({"max_epochs": 2}, {"sampler": "repeated"}, 8),
    "pk": ({"max_steps": 7}, {"sampler": {"name": "pk", "per_class": 2}}, 7),
    "function": ({"max_epochs": 3}, {"sampler": growing}, 9),
    "function_and_max_steps": ({"max_steps": 8, "limit_val_batches": 0}, {"sampler": growing}, 8),
    "schedule": ({"max_epochs": 3}, {"schedule": SCHEDULE}, 12),
    "schedule_and_limit": ({"max_steps": 8, "limit_train_batches": 3}, {"schedule": SCHEDULE}, 8),
    "select": ({"max_epochs": 4, "callbacks": [Selecting()]}, {}, 11),
    "select_and_reload": (
        {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "callbacks": [Selecting()]},
        {},
        10,
    ),
    "select_weights": ({"max_steps": 8, "limit_train_batches": 0.8, "callbacks": [Selecting(weighted=True)]}, {}, 8),
}


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "arguments", "length"), GRID.values(), ids=GRID)
def test_every_checkpoint_resumes_exactly_and_reads_nothing_to_skip(photos, tmp_path, settings, arguments, length):
    saving = settings | {"callbacks": [*settings.get("callbacks", ()), SaveEverywhere(tmp_path)]}
    whole = fit(data(Watched(photos), **arguments), **saving)
    checkpoints = [path for path in sorted(tmp_path.glob("*.ckpt")) if batches_before(path) < length]
    assert len(whole) == length <= len(checkpoints)
    for checkpoint in checkpoints:
        assert_resumes(whole, checkpoint, data(Watched(photos), **arguments), **settings)


def test_each_epoch_has_each_sample_once_in_another_order_with_other_pixels(photos, run):
    epochs = [run[0][first : first + STEPS] for first in range(0, 16, STEPS)]
    assert all(sorted(keys_of(epoch)) == sorted(data(photos).keys("train")) for epoch in epochs)
    assert len({tuple(keys_of(epoch)) for epoch in epochs}) == 4
    assert len({sample.pixels for step in run[0] for sample in step}) > 50


@pytest.mark.slow
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}])
def test_files_of_model_checkpoint_resume_exactly(photos, tmp_path, run, saving):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving)
    fit(data(photos), max_epochs=3, callbacks=[saver], enable_checkpointing=True)
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        assert_resumes(run[0], checkpoint, data(Watched(photos)), max_epochs=4)


@pytest.mark.parametrize("settings", [{"max_epochs": 3}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize("how", ["sigterm", "exception"])
@pytest.mark.parametrize("batch", [2, 4, 5])
def test_a_stopped_run_resumes_exactly(photos, tmp_path, run, batch, how, settings):
    first, checkpoint = stopped(data(photos), tmp_path, batch, how, **settings)
    assert len(first) == batch - (how == "exception")
    assert_resumes(run[0][:12], checkpoint, data(Watched(photos)), len(first), **settings)


@pytest.mark.parametrize("end", [{"max_steps": 9}, {"max_epochs": 3}], ids=str)
@pytest.mark.parametrize("how", ["sigterm", "exception"])
@pytest.mark.parametrize("batch", [2, 3, 4])
def test_a_stopped_run_whose_epochs_grow_resumes_exactly(photos, tmp_path, batch, how, end):
    whole = fit(data(photos, sampler=growing), **end)
    first, checkpoint = stopped(data(photos, sampler=growing), tmp_path, batch, how, **end)
    assert_resumes(whole, checkpoint, data(Watched(photos), sampler=growing), len(first), **end)


class Stepping(Recorder):
    """Each batch comes with its index in the epoch, and the optimizer steps before it."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)
        self.steps["train"][-1] = (self.steps["train"][-1], batch_idx, self.global_step)
        return loss


@pytest.mark.parametrize("end", [{"max_steps": 6}, {"max_epochs": 3}], ids=str)
@pytest.mark.parametrize("validation", [{"val_check_interval": 3}, {"limit_val_batches": 0}, {}], ids=str)
def test_sigterm_on_an_epochs_last_batch_shifts_no_optimizer_step(photos, tmp_path, validation, end):
    settings = {"accumulate_grad_batches": 3, **validation, **end}
    checkpoint = stopped(data(photos), tmp_path, STEPS, "sigterm", **settings)[1]
    assert fit(data(photos), checkpoint, Stepping, **settings) == fit(data(photos), None, Stepping, **settings)[STEPS:]


@pytest.mark.parametrize("settings", [{"max_epochs": 3}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize(("one", "two"), [(1, 1), (2, 2), (3, 3), (4, 2), (4, 4)])
def test_two_sigterms_in_a_row_resume_exactly(photos, tmp_path, run, one, two, settings):
    first, checkpoint = stopped(data(photos), tmp_path / "1", one, "sigterm", **settings)
    second, checkpoint = stopped(data(photos), tmp_path / "2", two, "sigterm", checkpoint, **settings)
    assert first + second == run[0][: one + two]
    assert_resumes(run[0][:12], checkpoint, data(Watched(photos)), one + two, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "settings"),
    [
        ("batch-2", {"max_epochs": 3}),
        ("batch-2", {"max_steps": 12}),
        ("batch-4", {"max_steps": 12}),
        ("epoch-4", {"max_epochs": 3}),
        ("epoch-4", {"max_steps": 12}),
    ],
    ids=str,
)
def test_checkpoints_of_a_resumed_run_resume_exactly(photos, tmp_path, run, first, settings):
    whole, checkpoint = run[0][:12], run[1] / f"{first}.ckpt"
    fit(data(photos), checkpoint, callbacks=[SaveEverywhere(tmp_path, ("batch", "epoch"))], **settings)
    for second in sorted(tmp_path.glob("*.ckpt")):
        if (done := batches_before(checkpoint) + batches_before(second)) < 10:
            assert_resumes(whole, second, data(Watched(photos)), done, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"num_workers": 2}, {"num_workers": 1, "storage": "hdf5"}, {"storage": "memmap"}])
def test_workers_and_storage_may_change(photos, run, change):
    assert_resumes(run[0], run[1] / "batch-6.ckpt", data(photos, **change), max_epochs=4)


@pytest.mark.slow
def test_workers_that_run_ahead_do_not_move_the_checkpoint(photos, tmp_path, run):
    first, checkpoint = stopped(data(photos, num_workers=2), tmp_path, 6, "sigterm", max_epochs=4)
    assert first == run[0][:6]
    assert_resumes(run[0], checkpoint, data(Watched(photos)), 6, max_epochs=4)


@pytest.mark.skipif(os.name == "nt", reason="SLURM's signal")
def test_slurms_signal_to_the_whole_job_saves_and_requeues_once(photos, tmp_path, run, monkeypatch):
    """A worker that handled it too would overwrite the checkpoint with the step at which it was forked."""
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/requests"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = {"JOB_NAME": "train", "JOB_ID": "7", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    settings, others = {"max_epochs": 4, "default_root_dir": tmp_path}, set(multiprocessing.active_children())

    class Scheduler(lightning.Callback):
        def on_train_batch_start(self, trainer, model, *_):
            if trainer.global_step == 6:
                workers = set(multiprocessing.active_children()) - others
                assert workers
                for pid in (*(worker.pid for worker in workers), os.getpid()):
                    os.kill(pid, signal.SIGUSR1)

    assert fit(data(photos, num_workers=2), callbacks=[Scheduler()], **settings) == run[0]
    assert (tmp_path / "requests").read_text() == "requeue 7\n"
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert fit(data(photos), **settings) == run[0][6:]


@pytest.mark.parametrize("size", [2, 3, 7])
def test_changed_batch_size_goes_on_at_the_next_unseen_sample(photos, run, size):
    with our_log("since training stopped") as messages:
        rest = fit(data(photos, batch_size=size), run[1] / "batch-5.ckpt", max_steps=10)
    samples = [sample for step in run[0][:5] + rest for sample in step]
    assert len(samples) >= 28
    assert samples == [sample for step in run[0] for sample in step][: len(samples)]
    assert len(messages) == 1
    assert f"batch size times ranks changed (4 -> {size})" in messages[0]


def test_a_peek_before_the_fit_loop_does_not_lose_the_place(photos, tmp_path):
    settings = {"max_epochs": 3, "limit_train_batches": 3, "model": Peeking}
    whole = fit(data(photos), callbacks=[SaveEverywhere(tmp_path)], **settings)
    assert whole == fit(data(photos), max_epochs=3, limit_train_batches=3)
    assert fit(data(photos), tmp_path / "batch-4.ckpt", **settings) == whole[4:]


@pytest.mark.parametrize("checkpoint", ["batch-5", "epoch-8"])
def test_changed_data_opens_a_new_pass(photos, run, checkpoint):
    dm, path = data(photos, split={"train": 16, "val": 5, "test": 7}), run[1] / f"{checkpoint}.ckpt"
    with our_log("since training stopped") as messages:
        rest = fit(dm, path, max_steps=batches_before(path) + 8)
    assert sorted(keys_of(rest[:4])) == sorted(keys_of(rest[4:])) == sorted(dm.keys("train"))
    assert len(messages) == 1
    assert "data, or how it is drawn, changed (14 -> 16 samples)" in messages[0]


def test_a_renamed_file_is_changed_data_but_a_moved_folder_is_not(photos, tmp_path, run):
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert_resumes(run[0], run[1] / "batch-6.ckpt", data(Watched(moved)), max_epochs=4)
    key = data(moved).keys("train")[0]
    (moved / key).rename(moved / key.replace(".jpg", "b.jpg"))
    with our_log("a new pass") as lines:
        fit(data(moved), run[1] / "batch-6.ckpt", max_steps=7)
    assert lines


def test_changed_classes_are_an_error(photos, tmp_path, run):
    grown = shutil.copytree(photos, tmp_path / "grown")
    save_image(grown / "ant" / "0.jpg", noise(0))
    with pytest.raises(ConfigError, match=r"gained \['ant'\]"):
        fit(data(grown), run[1] / "batch-6.ckpt", max_epochs=4)
    reordered = data({"root": photos, "classes": ["dog", "cat", "fox"]})
    with pytest.raises(ConfigError, match="another order"):
        quiet_trainer().test(Recorder(), reordered, ckpt_path=run[1] / "batch-6.ckpt")


def test_the_checkpoints_seed_holds_unless_the_module_is_given_another(photos, run):
    lightning.seed_everything(5, verbose=False)
    assert_resumes(run[0], run[1] / "batch-6.ckpt", data(Watched(photos)), max_epochs=4)
    with our_log("seed changed (0 -> 5)") as lines:
        rest = fit(data(photos, seed=5), run[1] / "batch-6.ckpt", max_steps=10)
    assert lines and rest == fit(data(photos), max_epochs=3)[8:]


@pytest.mark.parametrize("checkpoint", ["start-0", "batch-6"])
def test_a_module_that_is_made_from_a_checkpoint_has_its_seed(photos, tmp_path, checkpoint):
    lightning.seed_everything(5, verbose=False)
    whole = fit(data(photos), max_epochs=2, callbacks=[SaveEverywhere(tmp_path, ("start", "batch"))])
    lightning.seed_everything(6, verbose=False)
    path = tmp_path / f"{checkpoint}.ckpt"
    assert fit(data(photos), path, max_epochs=2) == whole[batches_before(path) :]
    assert fit(LazyDataModule.load_from_checkpoint(path), max_epochs=2) == whole
    assert fit(LazyDataModule.load_from_checkpoint(path, seed=6), max_epochs=2) == fit(data(photos), max_epochs=2)


def test_a_new_trainer_starts_at_epoch_0(photos, run):
    dm = data(photos)
    fit(dm, run[1] / "batch-6.ckpt", max_epochs=2)
    assert fit(dm, max_epochs=1) == run[0][:4]
    trainer, model = quiet_trainer(max_epochs=1), Recorder()
    trainer.validate(model, dm, ckpt_path=run[1] / "batch-6.ckpt", verbose=False)
    assert fit(dm, max_epochs=1) == run[0][:4]
    trainer.fit(model, dm)
    assert model.steps["train"] == run[0][:4]


def test_the_same_trainer_goes_on(photos, run):
    dm, model, trainer = data(photos), Recorder(), quiet_trainer(max_epochs=1)
    trainer.fit(model, dm)
    trainer.test(model, dm, ckpt_path=run[1] / "batch-6.ckpt", verbose=False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, dm)
    assert model.steps["train"] == run[0][:12]


def test_a_module_of_another_class_name_resumes_without_its_state(photos, run):
    class Renamed(LazyDataModule):
        pass

    dm = data(Watched(photos))
    dm.__class__ = Renamed
    assert_resumes(run[0], run[1] / "batch-6.ckpt", dm, max_epochs=4)


def test_lightnings_private_counter_is_the_batches_trained_on_and_checkpoints_restore_it(photos, tmp_path):
    """If this fails after an upgrade of Lightning, sampling/trainer/ must follow."""
    counts = []

    class Counting(Recorder):
        def on_train_batch_start(self, *_):
            progress = self.trainer.fit_loop.epoch_loop.batch_progress
            counts.append((progress.total.processed, progress.current.processed))

        on_train_batch_end = on_train_batch_start

    settings = {"model": Counting, "max_epochs": 2, "limit_train_batches": 3, "accumulate_grad_batches": 2}
    fit(data(photos), callbacks=[SaveEverywhere(tmp_path)], **settings)
    expected = [(batch + end, batch % 3 + end) for batch in range(6) for end in (0, 1)]
    assert counts == expected
    counts.clear()
    fit(data(photos), tmp_path / "batch-4.ckpt", **settings)
    assert counts == expected[8:]
    saved = torch.load(tmp_path / "batch-4.ckpt", weights_only=True)
    assert saved["LazyDataModule"]["cursor"]["processed"] == 4
