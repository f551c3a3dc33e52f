"""`dm.select`, and loaders of given keys."""

import shutil
from collections import Counter

import lightning
import numpy as np
import pytest
import torch
from support.training import (
    Recorder,
    SaveEverywhere,
    Selecting,
    Watched,
    assert_resumes,
    batches_before,
    data,
    fit,
    keys_of,
    our_warnings,
    quiet_trainer,
    seen,
)

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import ConfigError


def drawn(dm):
    return Counter(keys_of(seen(batch, dm) for batch in dm.train_dataloader()))


def test_keys_and_weights_choose_what_is_drawn_and_nothing_is_built_again(photos, tmp_path):
    dm = data(photos, storage="memmap")
    keys, val, loader = list(dm.keys("train")), list(dm.keys("val")), dm.train_dataloader()
    cached = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("shards/*")}
    dm.select(keys=keys[5:1:-1])
    assert (len(loader), drawn(dm)) == (1, dict.fromkeys(keys[2:6], 1))
    dm.select(keys=keys[5:1:-1], weights=torch.tensor([3.0, 0, 0, 1], requires_grad=True))
    assert drawn(dm) == {keys[5]: 3, keys[2]: 1}
    dm.select(weights=[1] * 7 + [0] * 7)
    assert drawn(dm) == dict.fromkeys(keys[:7], 2)
    assert (list(dm.keys("train")), keys_of(seen(batch, dm) for batch in dm.val_dataloader())) == (keys, val)
    dm.select()
    assert drawn(dm) == dict.fromkeys(keys, 1)
    assert cached == {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("shards/*")} != {}


def test_balance_and_samplers_work_within_the_selection(photos):
    keys = [f"{name}/{name}_00{number}.jpg" for name, count in (("cat", 2), ("dog", 4)) for number in range(count)]
    whole = {"split": {"val": 0, "test": 0}}
    (dm := data(photos, balance="classes", samples_per_epoch=16, **whole)).select(keys, [3, 1, 5, 5, 5, 5])
    assert drawn(dm) == dict(zip(keys, [6, 2, 2, 2, 2, 2], strict=True))
    (dm := data(photos, sampler={"name": "pk", "per_class": 2}, samples_per_epoch=8, **whole)).select(keys)
    assert drawn(dm) == dict(zip(keys, [2, 2, 1, 1, 1, 1], strict=True))
    (dm := data(photos, sampler=lambda labels, *_: np.flatnonzero(labels == 1), **whole)).select(keys)
    assert drawn(dm) == dict.fromkeys(keys[2:], 1)
    with pytest.raises(ConfigError, match="does not go with select's weights"):
        dm.select(keys, [1] * 6)


@pytest.mark.parametrize("settings", [{}, {"reload_dataloaders_every_n_epochs": 1}], ids=str)
@pytest.mark.parametrize(
    ("hook", "sizes"),
    [
        ("on_train_batch_end", [14, 6, 13, 3]),
        ("on_validation_end", [14, 6, 13, 3]),
        ("on_train_epoch_end", [14, 6, 13, 3]),
        ("on_train_epoch_start", [6, 13, 3, 9]),
        ("on_train_start", [6] * 4),
        ("setup", [6] * 4),
    ],
)
def test_a_selection_holds_from_the_next_epoch_that_draws_its_first_batch(photos, hook, sizes, settings):
    class Epochs(Recorder):
        def on_train_epoch_end(self):
            epochs.append(sorted(keys_of(self.steps["train"])))
            assert len(keys_of(self.steps["val"])) == 5
            self.steps = {"train": [], "val": []}

    epochs, dm = [], data(photos, num_workers=int(hook == "on_train_batch_end"))
    with our_warnings() as messages:
        quiet_trainer(max_epochs=4, num_sanity_val_steps=0, callbacks=[Selecting(hook)], **settings).fit(Epochs(), dm)
    assert epochs == [sorted(dm.keys("train")[:size]) for size in sizes]
    assert messages == []


@pytest.mark.parametrize(
    "settings",
    [{"max_epochs": 4}, {"max_steps": 11}, {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1}],
    ids=str,
)
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_selections_at_an_epochs_ends_resume_exactly_from_epoch_checkpoints(photos, tmp_path, hook, settings):
    callbacks = [Selecting(hook), SaveEverywhere(tmp_path, ["epoch"])]
    whole = fit(data(Watched(photos)), callbacks=callbacks, **settings)
    for checkpoint in sorted(tmp_path.glob("*.ckpt"), key=batches_before)[:-1]:
        assert_resumes(whole, checkpoint, data(Watched(photos)), callbacks=[Selecting(hook)], **settings)


@pytest.mark.slow
def test_a_checkpoints_selection_replaces_the_modules_unless_it_has_none(photos, tmp_path):
    keys = list(data(photos).keys("train"))

    def selecting(chosen):
        (dm := data(photos)).select(chosen)
        return dm

    fit(selecting(keys[:4]), max_epochs=1, callbacks=[SaveEverywhere(tmp_path, ["epoch"])])
    fit(data(photos), max_epochs=1, callbacks=[SaveEverywhere(tmp_path, ["epoch"])])
    assert sorted(keys_of(fit(selecting(keys[4:]), tmp_path / "epoch-1.ckpt", max_epochs=2))) == sorted(keys[:4])
    assert sorted(keys_of(fit(selecting(keys[4:]), tmp_path / "epoch-4.ckpt", max_epochs=2))) == sorted(keys[4:])
    assert set(drawn(LazyDataModule.load_from_checkpoint(tmp_path / "epoch-1.ckpt"))) == set(keys[:4])
    quiet_trainer().validate(Recorder(), dm := selecting(keys[4:]), ckpt_path=tmp_path / "epoch-1.ckpt", verbose=False)
    assert set(drawn(dm)) == set(keys[4:])


def test_selected_samples_that_have_gone_are_left_out_and_logged(photos, tmp_path, caplog):
    root = shutil.copytree(photos, tmp_path / "data")
    (dm := data(root, split={"val": 0, "test": 0})).select(["cat/cat_000.jpg", "dog/dog_000.jpg"], [1, 2])
    (root / "cat/cat_000.jpg").unlink()
    assert drawn(dm) == {"dog/dog_000.jpg": 1} and "lost 1 sample of those selected" in caplog.text


def test_lines_are_selected_by_their_keys(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"line {number}\n" for number in range(30)))
    dm = LazyDataModule({"name": "lines", "root": tmp_path / "text.txt"}, pipeline="plain", num_workers=0)
    dm.select(keys := list(dm.keys("train")[3:6]))
    (batch,), (scored,) = dm.train_dataloader(), dm.dataloader("train", keys=keys)
    assert sorted(batch["text"]) == sorted(scored["text"]) == sorted(next(iter(dm.dataloader("train")))["text"][3:6])


@pytest.mark.parametrize("stage", ["eval", "train"])
def test_a_loader_of_given_keys_keeps_their_order_and_leaves_training_alone(photos, stage):
    class Score(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            assert keys_of(seen(batch, dm) for batch in dm.dataloader("train", stage, keys=pool)) == pool

    dm = data(photos)
    pool = list(dm.keys("train"))[::-2]
    assert fit(dm, max_epochs=2, callbacks=[Score()]) == fit(data(photos), max_epochs=2)


def test_an_epoch_too_short_for_val_check_interval_is_refused(photos):
    with pytest.raises(ConfigError, match="2 steps, fewer than the Trainer's val_check_interval=3"):
        fit(data(photos), max_epochs=2, val_check_interval=3, callbacks=[Selecting()])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda dm: {"keys": dm.keys("val")}, "which is not in the train split"),
        (lambda dm: {"keys": []}, "one or more of dm.keys"),
        (lambda dm: {"keys": [0, 1]}, r"the key is dm\.keys\(\)\[i\]"),
        (lambda dm: {"keys": dm.keys("train")[0]}, "must be a list"),
        (lambda dm: {"keys": [dm.keys("train")[0]] * 2}, "twice"),
        (lambda dm: {"weights": [1, 2]}, r"shape \(2,\).*each of the 14 dm\.keys"),
        (lambda dm: {"weights": [float("nan")] * 14}, r"\.jpg has the weight nan"),
        (lambda dm: {"weights": [0] * 14}, "not all 0"),
        (lambda dm: {"weights": {"a": 1}}, "not numbers"),
    ],
)
def test_bad_selections_are_refused_at_once(photos, arguments, message):
    dm = data(photos)
    with pytest.raises(ConfigError, match=message):
        dm.select(**arguments(dm))
