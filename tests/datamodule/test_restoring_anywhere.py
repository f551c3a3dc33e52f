"""`load_from_checkpoint` with a Pipeline of stock transforms, from another folder, and for new photos."""

import io
import shutil

import albumentations as A
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from support import annotated
from support.common import assert_same, code_blocks
from support.training import Recorder, data, fit, quiet_trainer
from torchvision import transforms as T
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline, Views
from lightning_lazydata.errors import ConfigError


def saved(dm, path):
    trainer = quiet_trainer(max_steps=0)
    trainer.fit(Recorder(), dm)
    trainer.save_checkpoint(path)
    return path


def of_the_readme():
    exec(code_blocks("README.md")[0].partition("dm = ")[0], names := {})
    return names["pipeline"]


def from_composes():
    ending = [T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3)]
    resize = T.Resize(24, T.InterpolationMode.BICUBIC)
    train = T.Compose([resize, T.RandomCrop(16), T.ColorJitter(0.2), *ending, T.RandomErasing()])
    return Pipeline.from_compose(train, T.Compose([resize, T.CenterCrop(16), *ending]))


PIPELINES = {
    "readme": of_the_readme,
    "from_compose": from_composes,
    "nested": lambda: Pipeline(
        fixed=A.Resize(16, 16),
        train=A.Compose([A.OneOf([A.Blur(), A.Affine(rotate=9)]), A.ColorJitter(), A.Normalize(), ToTensorV2()]),
        eval=[A.Normalize()],
    ),
    "v2_views_and_batch": lambda: Pipeline(
        fixed=[v2.Resize((16, 16))],
        train=[Views([[v2.RandAugment()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()]])],
        batch=[v2.RandomErasing(1.0, value=0.5)],
    ),
    "mixing": lambda: Pipeline(fixed=[A.Resize(8, 8)], batch=[v2.RandomChoice([v2.MixUp(), v2.CutMix()])]),
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_a_pipeline_of_stock_transforms_comes_back_without_pickle(photos, tmp_path, pipeline):
    checkpoint = saved(dm := data(photos, pipeline=pipeline()), tmp_path / "saved.ckpt")
    restored = LazyDataModule.load_from_checkpoint(checkpoint, weights_only=True)
    assert repr(restored.pipeline) == repr(dm.pipeline)
    assert_same(next(iter(restored.train_dataloader())), next(iter(dm.train_dataloader())))
    assert_same(next(iter(restored.val_dataloader())), next(iter(dm.val_dataloader())))


def test_a_transform_that_its_arguments_do_not_make_again_is_not_saved(photos, tmp_path):
    class Own(A.HorizontalFlip):
        pass

    (edited := A.Blur()).note = "no argument sets this"
    for step in (Own(), edited):
        checkpoint = saved(data(photos, pipeline=Pipeline(fixed=A.Resize(8, 8), train=step)), tmp_path / "saved.ckpt")
        with pytest.raises(ConfigError, match="does not hold pipeline"):
            LazyDataModule.load_from_checkpoint(checkpoint)


@pytest.mark.slow
def test_relative_paths_load_from_any_folder_and_after_the_project_has_moved(photos, tmp_path, monkeypatch):
    shutil.copytree(photos, tmp_path / "project" / "data")
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "project" / "val.txt").write_text("data/cat/cat_003.jpg\n")
    dm = data("data", split={"val": "val.txt", "train": 8}, cache_dir="kept", storage="memmap")
    checkpoint, wanted = saved(dm, tmp_path / "saved.ckpt"), fit(dm, max_epochs=1)
    monkeypatch.chdir(tmp_path)
    again = saved(LazyDataModule.load_from_checkpoint(io.BytesIO(checkpoint.read_bytes())), tmp_path / "again.ckpt")
    restored = LazyDataModule.load_from_checkpoint(again)
    assert (fit(restored, max_epochs=1), list(restored.keys("val"))) == (wanted, ["cat/cat_003.jpg"])
    assert not (tmp_path / "kept").exists()
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "moved"))
    assert fit(LazyDataModule.load_from_checkpoint(checkpoint), max_epochs=1) == wanted


@pytest.mark.parametrize("new", ["images", "images/000.png"])
def test_new_photos_need_no_split_and_get_the_preset_and_color_of_training(tmp_path, new):
    source = annotated.write_segmentation(tmp_path, 4) | {"color": "gray"}
    dm = data(source, pipeline={"size": 16}, split={"val": 0.25, "test": 1})
    checkpoint = saved(dm, tmp_path / "saved.ckpt")
    restored = LazyDataModule.load_from_checkpoint(checkpoint, source={"predict": tmp_path / new})
    assert repr(restored.pipeline) == repr(dm.pipeline)
    assert_same(next(iter(restored.predict_dataloader()))["image"][0], dm.transform(tmp_path / "images/000.png"))


@pytest.mark.slow
def test_new_photos_get_the_bands_of_training_and_ask_for_its_loader(tmp_path, photos):
    dm, file = data({"root": photos, "bands": [2, 1, 0]}, pipeline={"size": 16}), photos / "cat/cat_000.jpg"
    checkpoint = saved(dm, tmp_path / "saved.ckpt")
    for new in (file.parent, file, [file]):
        restored = LazyDataModule.load_from_checkpoint(checkpoint, source={"predict": new})
        assert_same(next(iter(restored.predict_dataloader()))["image"][0], dm.transform(file))
    dm = data({"root": photos, "loader": Image.open}, pipeline={"size": 16})
    checkpoint = saved(dm, tmp_path / "saved.ckpt")
    with pytest.raises(ConfigError, match="read by a loader"):
        LazyDataModule.load_from_checkpoint(checkpoint, source={"predict": file})
    given = {"root": file, "loader": Image.open}
    restored = LazyDataModule.load_from_checkpoint(checkpoint, source={"predict": given})
    assert_same(next(iter(restored.predict_dataloader()))["image"][0], dm.transform(file))
