"""The rest of Lightning: evaluation, prediction, debugging flags, the Tuner, the CLI and loaders that are reloaded."""

import copy
import functools
import gc
import multiprocessing
import pickle
import sys
from collections import Counter
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from support.annotated import logged
from support.common import draw_photos
from support.training import (
    FEW,
    Recorder,
    SaveEverywhere,
    Watched,
    assert_resumes,
    data,
    fit,
    keys_of,
    our_log,
    our_warnings,
    quiet_trainer,
)

from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.index.index import Index


@pytest.fixture
def whole(photos):
    return fit(data(photos), max_epochs=3)


class Swapping(Recorder):
    """Validates with other weights, as with a moving average, and notes whether the latest checkpoint is there."""

    def on_train_start(self):
        self.found = []

    def on_validation_start(self):
        self.kept, self.weight.data = self.weight.data, torch.tensor(-1.0)

    def on_validation_end(self):
        self.weight.data = self.kept
        self.found.append(Path(self.trainer.checkpoint_callback.best_model_path).is_file())


def test_checkpoints_and_callbacks_keep_the_order_that_lightning_gives_them(photos, tmp_path):
    class First(lightning.Callback):
        def on_train_start(self, trainer, model):
            assert trainer.callbacks[0] is self and trainer.callbacks[-1] is checkpoints

    model, checkpoints = Swapping(), ModelCheckpoint(tmp_path)
    settings = {"max_epochs": 1, "val_check_interval": 2, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    quiet_trainer(callbacks=[First(), checkpoints], **settings).fit(model, data(photos))
    assert model.found == [True, True]
    assert torch.load(checkpoints.best_model_path, weights_only=True)["state_dict"]["weight"] == -1


class Copying(Recorder):
    def on_fit_start(self):
        self.copies = [pickle.loads(pickle.dumps(self.trainer.datamodule)), copy.deepcopy(self.trainer.datamodule)]


def test_a_module_can_be_pickled_and_copied_with_its_running_trainer(photos):
    model, dm = Copying(), data(photos)
    quiet_trainer(max_steps=1).fit(model, dm)
    assert [one.keys("val") for one in model.copies] == [dm.keys("val")] * 2


def test_validate_and_test_see_each_sample_once_in_key_order_with_the_same_pixels(photos):
    dm, model, trainer = data(photos, eval_batch_size=3), Recorder(), quiet_trainer(max_epochs=2)
    trainer.fit(model, dm)
    trainer.validate(model, dm, verbose=False)
    trainer.test(model, dm, verbose=False)
    assert model.steps["val"] == model.steps["val"][:2] * 3
    assert keys_of(model.steps["val"][:2]) == list(dm.keys("val"))
    assert keys_of(model.steps["test"]) == list(dm.keys("test"))
    assert [len(step) for step in model.steps["test"]] == [3, 2, 2]
    assert [sample.label for step in model.steps["test"] for sample in step] == list(dm.labels("test"))


def test_several_validation_sets_get_a_loader_each(photos, tmp_path):
    sets = {name: draw_photos(tmp_path / name, {"cat": count}) for name, count in (("near", 3), ("far", 2))}
    dm, model = data({"train": photos, "val": sets}, split=None), Recorder()
    quiet_trainer().validate(model, dm, verbose=False)
    assert [keys_of([step]) for step in model.steps["val"]] == [list(dm.keys("val/near")), list(dm.keys("val/far"))]


def test_fit_without_a_val_split_says_so_once_and_trains(photos):
    with logged("validation is skipped") as lines:
        assert len(fit(data(photos, split={"train": 14, "val": 0}), max_epochs=2)) == 8
    assert len(lines) == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("interval", ["batch", "epoch"])
def test_prediction_writers_get_positions_in_the_predict_keys(photos, interval, workers):
    written = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
            written.append(batch_indices)

        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            written.extend(batch_indices[0])

    dm = data({"train": photos, "predict": photos / "dog"}, split=None, batch_size=9, num_workers=workers)
    model, trainer = Recorder(), quiet_trainer(callbacks=[Writer(interval)])
    for _ in range(2):
        rows = trainer.predict(model, dm)
    assert written == [list(range(9)), list(range(9, 15)), list(range(15, 20))] * 2
    assert [dm.keys()[row] for row in torch.cat(rows)] == list(dm.keys("predict"))


def test_any_split_can_be_predicted_with_its_loader(photos):
    class Rows(Recorder):
        def predict_step(self, batch):
            return batch["index"]

    dm = data(photos)
    rows = quiet_trainer().predict(Rows(), dm.dataloader("train"))
    assert [dm.keys()[row] for row in torch.cat(rows)] == list(dm.keys("train"))


def test_predict_without_a_source_says_how_to_give_one(photos):
    with pytest.raises(ConfigError, match="no predict split"):
        quiet_trainer().predict(Recorder(), data(photos))


@pytest.mark.slow
def test_workers_end_with_the_fit_even_after_an_error_in_a_loader_hook(photos):
    with pytest.raises(ConfigError):
        quiet_trainer().predict(Recorder(), data(photos))
    others, trainer = set(multiprocessing.active_children()), quiet_trainer(max_epochs=2)
    trainer.fit(Recorder(), data(photos, num_workers=1))
    assert set(multiprocessing.active_children()) <= others


def test_fast_dev_run_has_the_first_batches(photos, whole):
    dm, model, trainer = data(photos), Recorder(), quiet_trainer(fast_dev_run=2)
    trainer.fit(model, dm)
    trainer.test(model, dm, verbose=False)
    assert model.steps["train"] == whole[:2]
    assert (len(model.steps["val"]), len(model.steps["test"])) == (2, 2)


@pytest.mark.parametrize(("amount", "arguments"), [(2, {}), (0.5, {"num_workers": 1}), (2, {"balance": "classes"})])
def test_overfit_batches_has_the_same_samples_each_epoch(photos, tmp_path, amount, arguments):
    settings = {"max_epochs": 3, "overfit_batches": amount}
    steps = fit(data(photos, **arguments), callbacks=[SaveEverywhere(tmp_path)], **settings)
    assert len(steps) == 6
    assert keys_of(steps) == keys_of(steps[:2]) * 3
    assert fit(data(photos, **arguments), tmp_path / "batch-3.ckpt", **settings) == steps[3:]


def test_limit_train_batches_draws_other_samples_each_epoch(photos, whole):
    assert fit(data(photos), max_epochs=3, limit_train_batches=2) == whole[0:2] + whole[4:6] + whole[8:10]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_scale_batch_size_leaves_the_order_untouched(photos, tmp_path, monkeypatch, mode):
    # The Tuner collects garbage around each trial, and a full collection takes half a second.
    monkeypatch.setattr(gc, "collect", functools.partial(gc.collect, 0))

    class Cramped(Recorder):
        def training_step(self, batch):
            if len(batch["index"]) > 5:
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            return super().training_step(batch)

    dm, model, trainer = data(photos, batch_size=1), Cramped(), quiet_trainer(max_epochs=2, default_root_dir=tmp_path)
    with our_warnings() as messages:
        found = Tuner(trainer).scale_batch_size(model, datamodule=dm, mode=mode, steps_per_trial=2)
        model.steps["train"].clear()
        trainer.fit(model, dm)
    assert found == dm.batch_size == dm.hparams.batch_size == 4
    assert model.steps["train"] == fit(data(photos), max_epochs=2)
    assert messages == []


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_lr_find_leaves_the_order_untouched(photos, tmp_path, whole, workers):
    dm, model = data(photos, num_workers=workers), Recorder()
    trainer = quiet_trainer(max_epochs=3, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, datamodule=dm, num_training=6, early_stop_threshold=None, update_attr=False)
    assert len(model.steps["train"]) == 6
    trainer.fit(model, dm)
    assert model.steps["train"][6:] == whole


def test_a_learning_rate_finder_between_epochs_leaves_the_order_untouched(photos, tmp_path, whole):
    class Later(LearningRateFinder):
        def on_fit_start(self, trainer, model):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, model)
                del model.steps["train"][4:]

    finder = Later(num_training_steps=6, early_stop_threshold=None, update_attr=False)
    assert fit(data(photos), max_epochs=3, callbacks=[finder], default_root_dir=tmp_path) == whole


class Growing(LazyDataModule):
    def train_dataloader(self):
        size, self.batch_size = [(16, 7), (24, 4), (32, 2)][min(self.trainer.current_epoch, 2)]
        self.pipeline = Pipeline.preset("imagenet", size=size, stored_size=self.stored_size)
        return super().train_dataloader()


@pytest.mark.slow
@pytest.mark.parametrize("stored_size", [36, None])
def test_progressive_resizing_keeps_the_order_and_resumes_exactly(photos, tmp_path, whole, stored_size):
    def growing():
        dm = Growing(photos, split=FEW, as_dict=True, num_workers=0, pipeline={"size": 16, "stored_size": stored_size})
        dm.stored_size = stored_size
        return dm

    settings, model = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}, Recorder()
    with our_warnings() as messages:
        quiet_trainer(callbacks=[SaveEverywhere(tmp_path)], **settings).fit(model, growing())
    steps = model.steps["train"]
    for name, done in (("batch-1", 1), ("batch-2", 2), ("epoch-2", 2), ("batch-4", 4), ("epoch-6", 6), ("batch-7", 7)):
        assert fit(growing(), tmp_path / f"{name}.ckpt", **settings) == steps[done:], name
    assert [step[0].pixels[:2] for step in steps] == ["16"] * 2 + ["24"] * 4 + ["32"] * 7
    assert [step[0].pixels[:2] for step in model.steps["val"]] == ["16"] + ["24"] * 2 + ["32"] * 3
    assert keys_of(steps) == keys_of(whole)
    assert messages == []


def test_balance_evens_out_classes_and_gives_repeats_their_own_pixels(tmp_path):
    skewed = draw_photos(tmp_path / "skewed", {"cat": 20, "dog": 2})
    steps = fit(data(skewed, split={"val": 0, "test": 0}, balance="classes", samples_per_epoch=12), max_epochs=2)
    assert len(steps) == 6
    for epoch in (steps[:3], steps[3:]):
        assert Counter(key[:3] for key in keys_of(epoch)) == {"cat": 6, "dog": 6}
        assert len(set(keys_of(epoch))) == 6 + 2
    assert len({sample.pixels for step in steps for sample in step}) > 20
    assert set(keys_of(steps[:3])) != set(keys_of(steps[3:]))


class Weighted(Watched):
    def __init__(self, root, by_class):
        super().__init__(root)
        self.by_class = by_class

    def scan(self):
        index = super().scan()
        return Index.of_columns({**index.columns, "weight": np.array(self.by_class)[index.class_ids]}, index.meta)


@pytest.mark.slow
def test_a_field_of_weights_sets_how_often_samples_are_drawn(photos, tmp_path):
    def weighted(*by_class):
        return data(Weighted(photos, by_class), split={"train": 15}, balance="weight", samples_per_epoch=20)

    steps = fit(weighted(3.0, 1.0, 0.0), max_epochs=2, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    assert Counter(Counter(keys_of(steps[:5])).values()) == {3: 5, 1: 5}
    assert Counter(key[:3] for key in keys_of(steps[5:])) == {"cat": 15, "dog": 5}
    assert_resumes(steps, tmp_path / "batch-3.ckpt", weighted(3.0, 1.0, 0.0), max_epochs=2)
    with our_log("how it is drawn, changed") as lines:
        fit(weighted(1.0, 1.0, 2.0), tmp_path / "batch-3.ckpt", max_steps=4)
    assert lines
    with pytest.raises(ConfigError, match=r"dog/dog_\d+.jpg has the weight nan"):
        fit(weighted(1.0, np.nan, 1.0), max_steps=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"balance": "class"}, "Did you mean 'classes'"), ({"drop_last": True, "batch_size": 15}, "drops all 14")],
)
def test_a_way_of_drawing_that_cannot_work_is_refused(photos, arguments, message):
    with pytest.raises(ConfigError, match=message):
        fit(data(photos, **arguments), max_epochs=1)


@pytest.mark.slow
def test_lightning_cli_builds_the_module_and_its_saved_config_and_checkpoint_do_again(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    monkeypatch.chdir(tmp_path)
    data_flags = [f"source={photos}", "split.train=14", "split.val=5", "split.test=7", "batch_size=4", "as_dict=true"]
    data_flags += ["pipeline.size=28", "num_workers=1", "shuffle=shards", "storage=hdf5"]
    trainer_flags = ["max_epochs=1", "accelerator=cpu", "logger=false", "enable_progress_bar=false"]
    flags = [f"--data.{flag}" for flag in data_flags] + [f"--trainer.{flag}" for flag in trainer_flags]
    first = LightningCLI(Recorder, LazyDataModule, args=["fit", "--seed_everything=3", *flags])
    expected = fit(data(photos, seed=3, shuffle="shards"), max_epochs=2)
    assert first.model.steps["train"] == expected[:4]

    checkpoint = first.trainer.checkpoint_callback.best_model_path
    again = ["fit", "--config=config.yaml", "--trainer.max_epochs=2", f"--ckpt_path={checkpoint}"]
    second = LightningCLI(Recorder, LazyDataModule, args=again, save_config_callback=None)
    assert second.model.steps["train"] == expected[4:]
    assert fit(LazyDataModule.load_from_checkpoint(checkpoint), max_epochs=2) == expected


def test_lightning_cli_can_size_the_model_from_the_data(photos, monkeypatch):
    class Sized(lightning.LightningModule):
        def __init__(self, classes: int):
            super().__init__()
            self.classes = classes

    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.num_classes", "model.classes", apply_on="instantiate")

    monkeypatch.setattr(sys, "argv", ["main.py"])
    flags = [f"--data.source.root={photos}", "--data.source.name=image_folder", "--trainer.logger=false"]
    assert Linked(Sized, LazyDataModule, args=flags, run=False).model.classes == 3


@pytest.mark.parametrize(
    ("precision", "count", "fits"),
    [("bf16-true", 256, True), ("bf16-true", 257, False), ("16-true", 2049, False), ("bf16-mixed", 2049, True)],
)
def test_category_codes_arrive_exactly_or_are_refused(precision, count, fits):
    class Codes(lightning.LightningModule):
        def predict_step(self, batch):
            return batch[0].long().flatten().tolist()

    table = pd.DataFrame({"shop": [f"s{number}" for number in range(count)], "sold": 1.5})
    source = {"name": "table", "root": table, "features": ["shop"], "label": "sold"}
    dm = LazyDataModule(source, split={"val": 0, "test": 0}, batch_size=count, num_workers=0, accept="new_features")
    predict = functools.partial(quiet_trainer(precision=precision).predict, Codes(), dm.dataloader("train"))
    if fits:
        assert sorted(predict()[0]) == list(range(1, count + 1))
    else:
        with pytest.raises(ConfigError, match=f"shop has {count:,} categories.*bf16-mixed"):
            predict()


def test_category_codes_that_fabrics_precision_cannot_hold_are_refused():
    table = pd.DataFrame({"shop": [f"s{number}" for number in range(257)], "sold": 1.5})
    source = {"name": "table", "root": table, "features": ["shop"], "label": "sold"}

    def first_batch(precision, accept=None):
        dm = LazyDataModule(source, split={"val": 0, "test": 0}, batch_size=257, num_workers=0, accept=accept)
        fabric = lightning.Fabric(accelerator="cpu", precision=precision)
        return next(iter(fabric.setup_dataloaders(dm.train_dataloader())))[0]

    assert len(first_batch("32-true").unique()) == len(first_batch("bf16-mixed", "large_codes").unique()) == 257
    with pytest.raises(ConfigError, match=r"shop has 257 categories.*large_codes"):
        first_batch("bf16-mixed")
