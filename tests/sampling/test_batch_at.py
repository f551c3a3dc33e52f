"""`dm.batch_at` gives the very batch that a step of a run had."""

import albumentations as A
import lightning
import pytest
import torch
from support.common import assert_same, module
from support.training import (
    READS,
    STEPS,
    Recorder,
    SaveEverywhere,
    Selecting,
    Watched,
    data,
    fit,
    growing,
    quiet_trainer,
    seen,
)

from lightning_lazydata import Combined, LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError

MIXED = {"size": 28, "batch": {"MixUp": {"_target_": "torchvision.transforms.v2.MixUp"}}}
WAYS = {
    "shuffled": ({}, {}),
    "in-order": ({"shuffle": False, "drop_last": True}, {}),
    "shards": ({"shuffle": "shards"}, {}),
    "balanced": ({"balance": "classes", "samples_per_epoch": 9}, {}),
    "repeated": ({"sampler": "repeated"}, {}),
    "pk": ({"sampler": {"name": "pk", "per_class": 2}}, {}),
    "function": ({"sampler": growing}, {}),
    "mixup": ({"pipeline": MIXED}, {}),
    "objects": ({"pipeline": Pipeline(train=[A.RandomCrop(9, 9), A.HorizontalFlip()], eval=[A.Resize(9, 9)])}, {}),
    "offline": ({"pipeline": {"size": 28, "offline": {"Rotate": {"p": 1}}, "copies": 2}}, {}),
    "patches": ({"patches": 32, "pipeline": "plain", "samples_per_epoch": 9}, {}),
    "schedule": ({"schedule": {1: {"size": 12}}}, {}),
    "device": ({"storage": "memmap", "codec": "jpeg", "decode": "device", "pipeline": {"size": 28}}, {}),
    "limited": ({}, {"limit_train_batches": 3}),
    "overfit": ({}, {"overfit_batches": 2}),
}


class Keeper(Recorder):
    def __init__(self):
        super().__init__()
        self.batches = {}

    def on_train_batch_start(self, batch, batch_idx):
        self.batches[self.current_epoch, batch_idx] = batch


def run(dm, checkpoint=None, **settings):
    (trainer := quiet_trainer(**{"max_epochs": 3, "limit_val_batches": 0} | settings)).fit(
        model := Keeper(), dm, ckpt_path=checkpoint
    )
    return trainer, model.batches


def assert_replays(dm, batches):
    assert batches
    for step, batch in batches.items():
        again = dm.batch_at(*step)
        assert again.pop("key") == [dm.keys()[row] for row in batch["index"].tolist()]
        assert_same(again, batch)


@pytest.mark.parametrize("way", WAYS)
def test_it_equals_the_recorded_batch_also_from_a_checkpoint(photos, tmp_path, monkeypatch, way):
    arguments, settings = WAYS[way]
    if way == "device":
        pytest.importorskip("torchcodec")
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    trainer, batches = run(dm := data(photos, **arguments), **settings)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    monkeypatch.delenv("PL_GLOBAL_SEED")
    assert_replays(dm, batches)
    again = {"sampler": growing} if way == "function" else {}
    assert_replays(LazyDataModule.load_from_checkpoint(tmp_path / "last.ckpt", **again), batches)


def test_it_reads_one_batch_of_any_epoch_and_disturbs_no_run(photos):
    class Asking(Recorder):
        def training_step(self, batch):
            dm = self.trainer.datamodule
            step = divmod(self.global_step, STEPS)
            assert seen(dm.batch_at(*step), dm) == seen(batch, dm) != seen(dm.batch_at(9, 0), dm)
            return super().training_step(batch)

    assert fit(data(photos), model=Asking, max_epochs=2) == fit(data(photos), max_epochs=2)
    dm = data(Watched(photos), as_dict=False, collate_fn=len)
    dm.prepare_data()
    READS.clear()
    assert dm.batch_at(10**9, 1)["key"] == READS


def test_it_reaches_back_through_a_resume_with_other_settings(photos, tmp_path):
    _, whole = run(data(photos), callbacks=[SaveEverywhere(tmp_path)])
    run(dm := data(photos), tmp_path / "batch-5.ckpt")
    next(iter(dm.train_dataloader()))
    assert_replays(dm, whole)
    _, rest = run(dm := data(photos, batch_size=3, pipeline={"size": 20}), tmp_path / "batch-5.ckpt")
    assert_replays(dm, dict(list(whole.items())[:5]) | rest)
    with pytest.raises(ConfigError, match="a change of the training samples or their sampler"):
        LazyDataModule.load_from_checkpoint(tmp_path / "batch-5.ckpt", sampler="repeated").batch_at(0, 0)


def test_it_reaches_back_past_pipelines_that_were_set(photos, tmp_path):
    own = Pipeline(fixed=[A.Resize(8, 8)], train=[lambda sample: sample])

    class Setting(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if pipeline := {2: own, 4: {"size": 12}, 9: {"size": 9}}.get(trainer.global_step):
                trainer.datamodule.pipeline = pipeline

    trainer, batches = run(dm := data(photos), callbacks=[Setting()])
    assert_replays(dm, batches)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    restored = LazyDataModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert_replays(restored, {step: batch for step, batch in batches.items() if step not in ((0, 2), (0, 3))})
    with pytest.raises(ConfigError, match="Epoch 0 had other steps, which a checkpoint cannot hold"):
        restored.batch_at(0, 2)


@pytest.mark.parametrize("other", [{"batch_size": 5}, {"batch_size": 2}, {"sampler": growing}])
def test_each_part_of_a_combined_is_replayed(photos, other):
    _, batches = run(both := Combined(labelled=data(photos), other=data(photos, **other)))
    for name, part in both.parts.items():
        assert_replays(part, {step: batch[name] for step, batch in batches.items()})
    assert both.batch_at(2, 1)["other"]["key"] == both.parts["other"].batch_at(2, 1)["key"]
    with pytest.raises(ConfigError, match="batch_idx cannot be 4"):
        both.parts["other"].batch_at(1, STEPS)


def test_only_the_first_call_goes_through_the_training_samples(photos, monkeypatch):
    (dm := data(photos)).batch_at(0, 0)
    monkeypatch.setattr("lightning_lazydata.sampling.training.xxhash", None)
    assert len(dm.batch_at(5, 1)["key"]) == 4


def test_epochs_before_the_last_select_are_refused(photos):
    _, batches = run(dm := data(photos), callbacks=[Selecting("on_train_epoch_start", weighted=True)])
    assert_replays(dm, {step: batch for step, batch in batches.items() if step[0] == 2})
    with pytest.raises(ConfigError, match="Epoch 1 was before the last select"):
        dm.batch_at(1, 0)
    dm.select(dm.keys("train")[:2])
    assert sorted(dm.batch_at(3, 0)["key"]) == sorted(dm.keys("train")[:2])


def test_before_a_run_it_foretells_each_ranks_batch(photos):
    whole, halves = data(photos).batch_at(1, 2), data(photos, batch_size=2)
    shares = [halves.batch_at(1, 2, rank=rank, world_size=2) for rank in (0, 1)]
    assert [share["key"] for share in shares] == [whole["key"][0::2], whole["key"][1::2]]


def test_streams_and_steps_that_never_were_are_refused(photos):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([(torch.zeros(2), 0)])

    fit(Combined(labelled=data(photos), other=(other := data(photos))), max_steps=1)
    for ask, message in (
        (lambda: module(Stream(), pipeline="plain").batch_at(0, 0), "is a stream"),
        (lambda: other.batch_at(1, 0), "later part of a Combined"),
        (lambda: data(photos).batch_at(0, STEPS), "batch_idx cannot be 4. Give a whole number from 0 to 3"),
        (lambda: data(photos).batch_at(0, 0, rank=1), "rank cannot be 1"),
    ):
        with pytest.raises(ConfigError, match=message):
            ask()


def test_an_earlier_releases_checkpoint_gives_its_seed_and_ranks(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    _, batches = run(dm := data(photos))
    monkeypatch.delenv("PL_GLOBAL_SEED")
    state = {key: value for key, value in dm.state_dict().items() if key not in ("history", "set_in_fit", "seed")}
    (restored := data(photos)).load_state_dict(state)
    assert_replays(restored, batches)
    (halved := data(photos, batch_size=2)).load_state_dict(state)
    assert halved.batch_at(2, 0, rank=1)["key"] == restored.batch_at(2, 0)["key"][1::2]
