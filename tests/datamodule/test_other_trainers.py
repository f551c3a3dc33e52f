"""The module under Lightning's other name, and loaders that another library rebuilds."""

import importlib
import sys
from types import SimpleNamespace

import albumentations as A
import pytest
import pytorch_lightning as pl
import torch
from support.common import module
from support.training import Recorder, SaveEverywhere, data, fit, seen
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lightning_lazydata import Combined, DataMonitor, LazyDataError, Pipeline, PredictionWriter, libraries
from lightning_lazydata.errors import ConfigError


class Standalone(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps, self.hooks = torch.nn.Parameter(torch.ones(())), {"train": []}, set()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_before_batch_transfer(self, batch, _):
        self.hooks.add("before")
        return batch

    def transfer_batch_to_device(self, batch, *_):
        self.hooks.add("transfer")
        return batch

    def on_after_batch_transfer(self, batch, _):
        self.hooks.add("after")
        return batch

    def training_step(self, batch):
        self.steps["train"].append(seen(batch, self.trainer.datamodule))
        return self.weight**2

    def predict_step(self, batch):
        return torch.zeros(len(batch["index"]), 3)


class SaveEither(SaveEverywhere, pl.Callback):
    pass


def standalone_trainer(*callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(accelerator="cpu", max_epochs=2, enable_model_summary=False, callbacks=[*callbacks], **quiet)


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize("combined", [False, True])
def test_pytorch_lightning_trains_resumes_and_predicts_as_lightning_does(photos, tmp_path, combined):
    def make():
        first = data({"train": photos, "predict": photos / "fox"})
        return Combined(labelled=first, other=data(photos)) if combined else first

    whole, model = fit(make(), model=Recorder, max_epochs=2), Standalone()
    (trainer := standalone_trainer(SaveEither(tmp_path), DataMonitor(threshold=1))).fit(model, make())
    assert (model.steps["train"], model.hooks) == (whole, {"before", "transfer", "after"})
    assert "data_wait" in trainer.callback_metrics
    for done in (3, 4):
        standalone_trainer().fit(model := Standalone(), make(), ckpt_path=tmp_path / f"batch-{done}.ckpt")
        assert model.steps["train"] == whole[done:]
    standalone_trainer(PredictionWriter(tmp_path / "out")).predict(model, make())
    assert len((tmp_path / "out" / "classes.csv").read_text().splitlines()) == 21


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.full((2,), float(number)), 0) for number in range(8))


@pytest.mark.slow
def test_a_loader_that_accelerate_rebuilds_says_what_to_do(photos):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    dm, combined = module(photos), Combined(labelled=module(photos), other=module(photos))
    loaders = [one.train_dataloader() for one in (dm, combined, module(Stream(), pipeline="plain"))]
    for loader in (*loaders, dm.val_dataloader()):
        for rebuilt in (prepare_data_loader(loader), skip_first_batches(loader, 0)):
            with pytest.raises(ConfigError, match="Iterate over the module's loader itself"):
                next(iter(rebuilt))


def test_a_loader_on_the_training_loaders_parts_is_refused_and_one_on_the_dataset_is_not(photos):
    loader = (dm := module(photos)).train_dataloader()
    with pytest.raises(ConfigError, match=r"use dm\.dataset\(split\)"):
        next(iter(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler)))
    for part in ("sampler", "batch_sampler"):
        rebuilt = DataLoader(dm.dataset("train"), **{part: getattr(dm.train_dataloader(), part)})
        next(iter(rebuilt))
        with pytest.raises(ConfigError, match="would lose the shuffling"):
            next(iter(rebuilt))
    assert sorted(dm.train_dataloader().sampler) == list(range(len(dm.keys("train"))))
    staged = module(photos, pipeline=Pipeline(fixed=[A.Resize(8, 8)], batch=[v2.RandomInvert(1)]))
    with pytest.raises(ConfigError, match="and the batch stage"):
        list(staged.train_dataloader().sampler)
    assert len(loader.sampler) == len(dm.keys("train"))
    assert next(iter(DataLoader(dm.dataset("train"), 5)))[0].shape[1:] == loader.dataset[0][0].shape


@pytest.mark.parametrize("imports", [True, False])
def test_albumentationsx_is_named(tmp_path, monkeypatch, imports):
    (installed := tmp_path / "albumentationsx-2.5.1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: albumentationsx\nVersion: 2.5.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.reload(libraries)
    monkeypatch.setitem(sys.modules, "albumentations", SimpleNamespace(__version__="2.5.1") if imports else None)
    with pytest.raises(LazyDataError, match=r"AlbumentationsX 2\.5\.1 is installed.*pip uninstall albumentationsx"):
        importlib.reload(libraries)
