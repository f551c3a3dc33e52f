"""A `schedule`, and `dm.pipeline = ...` during a fit, change the training steps from an epoch on."""

import multiprocessing

import albumentations as A
import lightning
import pytest
import torch
from support.common import assert_same, module, noise
from support.configs import OPT_IN, from_hydra
from support.training import STEPS, Recorder, SaveEverywhere, batches_before, data, fit, quiet_trainer, seen

from lightning_lazydata import Combined, LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError

MIXUP = {"MixUp": {"_target_": "torchvision.transforms.v2.MixUp"}}


def sizes(steps):
    return [int(step[0].pixels.partition(":")[0]) for step in steps]


class Watching(Recorder):
    def on_train_batch_start(self, *_):
        self.workers = getattr(self, "workers", set()) | {child.pid for child in multiprocessing.active_children()}


def test_edits_add_up_on_the_same_workers_and_cache_and_leave_evaluation_alone(photos, tmp_path):
    schedule = {0: {"size": 12}, 1: {"train": {"HorizontalFlip": None}}, 2: {"size": 20}}
    dm, model = (
        data(photos, schedule=schedule, storage="memmap", num_workers=1, split={"train": 14, "val": 3}),
        Watching(),
    )
    others = {child.pid for child in multiprocessing.active_children()}
    quiet_trainer(max_epochs=3, check_val_every_n_epoch=3, num_sanity_val_steps=0).fit(model, dm)
    assert (sizes(model.steps["val"]), len(model.workers - others)) == ([28], 1)
    assert len(list((tmp_path / "cache").glob("*/manifest.json"))) == 1
    for epoch, (size, flip) in enumerate([(12, {}), (12, None), (20, None)]):
        plain = {"name": "imagenet", "size": size, "stored_size": 32, "train": {"HorizontalFlip": flip}}
        expected = fit(data(photos, pipeline=plain, split={"train": 14, "val": 3}), max_epochs=epoch + 1)
        assert model.steps["train"][epoch * STEPS : (epoch + 1) * STEPS] == expected[-STEPS:]


def test_a_pipeline_takes_the_modules_place_and_can_be_edited_further(photos):
    schedule = {
        1: Pipeline.preset("imagenet", size=12),
        2: {"size": 16, "batch": MIXUP},
        3: Pipeline(train=[A.RandomCrop(9, 9), A.InvertImg(p=1)], normalize="imagenet"),
        4: {"train": {"InvertImg": None}},
    }
    loader = module(photos, schedule=schedule).train_dataloader()
    firsts = [next(iter(loader)) for _ in range(5)]
    assert [(images.shape[-1], labels.ndim) for images, labels in firsts] == [(28, 1), (12, 1), (16, 2), (9, 1), (9, 1)]
    plain = module(photos, pipeline={"name": "imagenet", "size": 28, "train": [A.RandomCrop(9, 9)]}).train_dataloader()
    plain.set_epoch(4)
    assert_same(firsts[4], next(iter(plain)))


def test_datasets_streams_and_later_parts_follow_the_schedule(photos):
    schedule = {1: {"size": 12}}
    dataset = module(photos, schedule=schedule).dataset("train")
    assert [dataset[0][0].shape[-1] for _ in range(2)] == [28, 12]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((noise(number), 0) for number in range(3))

    loader = module(Stream(), schedule=schedule).train_dataloader()
    assert [next(iter(loader))[0].shape[-1] for _ in range(2)] == [28, 12]
    steps = fit(Combined(labelled=data(photos), other=data(photos, schedule=schedule, batch_size=7)), max_epochs=2)
    assert sizes([step[::-1] for step in steps]) == [28] * STEPS + [12] * STEPS


def test_hydra_gives_and_edits_a_schedule(photos, tmp_path):
    line = (f"data.source.root={photos}", "data.pipeline.size=28", "data.num_workers=0")
    dm = from_hydra(tmp_path, *line, "+data.schedule={0:{size:12},2:{size:20}}", "+data.schedule.1.size=16")
    loader = dm.train_dataloader()
    assert [next(iter(loader))[0].shape[-1] for _ in range(3)] == [12, 16, 20]
    yaml = OPT_IN + "data: {schedule: {0: {size: 12}, 1: {size: 16}, 2: imagenet_strong}}"
    dm = from_hydra(tmp_path, *line, "+data.schedule.1=null", "+data.schedule.2.size=20", yaml=yaml)
    loader = dm.train_dataloader()
    assert [next(iter(loader))[0].shape[-1] for _ in range(3)] == [12, 12, 20]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({1: {"fixed": {"ToGray": {"p": 1}}}}, "data.schedule.1: fixed cannot change"),
        ({1: {"stored_size": 64}}, "stored_size cannot change"),
        ({1: {"eval": {"CenterCrop": None}}}, "eval cannot change"),
        ({1: {"normalize": "unit"}}, "normalize cannot change"),
        ({1: {"size": 64}}, "above the cache's stored_size, 32"),
        ({1: {"sise": 8}}, "Did you mean 'size'"),
        ({1: {"train": {"HorizontalFlp": None}}}, "Did you mean 'HorizontalFlip'"),
        ({1: {"train": {"RandomResizedCrop": None}, "size": 8}}, r"no step has \$size"),
        ({1: "whole"}, "fixed cannot change"),
        ({1: Pipeline(train=[A.Resize(8, 8)])}, "normalize is unit, but evaluation has imagenet"),
        ({1: {"train": [A.Blur()]}, 2: {"train": {"Blur": {"p": 1}}}}, "its arguments cannot be edited"),
        ({-1: {}}, "An epoch in data.schedule cannot be -1"),
        ({"size": 8}, "An epoch in data.schedule cannot be 'size'"),
        ([8], "data.schedule cannot be"),
    ],
)
def test_what_a_schedule_cannot_do_is_refused_at_once(photos, schedule, message):
    with pytest.raises(ConfigError, match=message):
        module(photos, schedule=schedule)


class Setting(lightning.Callback):
    """Sets the pipeline once: at the start of the second epoch, and after the sixth batch."""

    def __init__(self, first=None):
        self.first = first or {"size": 12, "stored_size": 32}

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            trainer.datamodule.pipeline = self.first

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 6:
            trainer.datamodule.pipeline = {"size": 20, "stored_size": 32}


@pytest.mark.slow
def test_a_pipeline_that_is_set_in_a_fit_holds_at_once_and_after_a_resume(photos, tmp_path):
    model = Recorder()
    quiet_trainer(max_epochs=3, callbacks=[Setting(), SaveEverywhere(tmp_path)]).fit(model, data(photos))
    whole = model.steps["train"]
    assert (sizes(whole), sizes(model.steps["val"])) == ([28] * 4 + [12] * 2 + [20] * 6, [28] * 2 + [20] * 4)
    assert [[one.key for one in step] for step in whole] == [
        [one.key for one in s] for s in fit(data(photos), max_epochs=3)
    ]
    for name in ("epoch-4", "batch-5", "batch-6", "epoch-8"):
        done = batches_before(checkpoint := tmp_path / f"{name}.ckpt")
        assert fit(data(photos), checkpoint, max_epochs=3, callbacks=[Setting()]) == whole[done:], name
    assert LazyDataModule.load_from_checkpoint(tmp_path / "epoch-8.ckpt").pipeline.eval[0].height == 20


@pytest.mark.parametrize("reloads", [0, 1])
def test_a_step_that_is_edited_in_place_is_refused(photos, reloads):
    class Editing(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.datamodule.pipeline.train[0].p = 0.25

    dm = data(photos)
    with pytest.raises(ConfigError, match="edited in place"):
        fit(dm, max_epochs=2, callbacks=[Editing()], reload_dataloaders_every_n_epochs=reloads)
    with pytest.raises(ConfigError, match="edited in place"):
        dm.batch_at(0, 0)


def test_a_resume_that_lacks_the_steps_that_were_set_is_refused(photos, tmp_path):
    own = Pipeline(fixed=[A.Resize(8, 8)], train=[lambda sample: sample])
    assert sizes(fit(data(photos), max_steps=5, callbacks=[Setting(own), SaveEverywhere(tmp_path)]))[-1] == 8
    with pytest.raises(ConfigError, match="Set it again in on_train_start"):
        fit(data(photos, pipeline={"size": 28}), tmp_path / "batch-5.ckpt", max_epochs=2)


def test_a_subclass_may_set_the_pipeline_when_its_loader_is_reloaded(photos):
    class Growing(LazyDataModule):
        def train_dataloader(self):
            self.pipeline = Pipeline.preset("imagenet", size=12 + 4 * self.trainer.current_epoch, stored_size=32)
            return super().train_dataloader()

    steps = fit(Growing(photos, as_dict=True, num_workers=0), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert sizes(steps) == [12, 16]


def test_a_checkpoint_holds_a_schedule_of_pipelines(photos, tmp_path):
    schedule = {1: Pipeline(train=[A.RandomCrop(9, 9)], normalize="imagenet"), 2: Pipeline.preset("imagenet", size=12)}
    whole = fit(data(photos, schedule=schedule), max_epochs=3, callbacks=[SaveEverywhere(tmp_path, ["epoch"])])
    assert sizes(whole[::STEPS]) == [28, 9, 12]
    restored = LazyDataModule.load_from_checkpoint(tmp_path / "epoch-4.ckpt")
    assert fit(restored, tmp_path / "epoch-4.ckpt", max_epochs=3) == whole[STEPS:]
    assert seen(restored.batch_at(0, 1), restored) == whole[1]
