"""Images outside a training run: `transform`, `denormalize`, and files to predict."""

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support import annotated
from support.common import assert_same, module, noise, save_image
from support.training import Recorder, data, keys_of, quiet_trainer

from lightning_lazydata import LazyDataModule, Pipeline, Views
from lightning_lazydata.errors import ConfigError, MissingFileError


@pytest.mark.parametrize(
    ("color", "arguments"),
    [
        ("rgb", {}),
        ("gray", {}),
        ("rgb", {"codec": "jpeg"}),
        ("rgb", {"pipeline": {"size": 20, "normalize": "dataset"}}),
    ],
)
def test_transform_gives_what_evaluation_does_from_a_path_a_pil_image_or_an_array(photos, color, arguments):
    dm = module({"root": photos, "color": color}, **arguments)
    file, wanted = photos / dm.keys("val")[0], next(iter(dm.val_dataloader()))[0][0]
    pixels = np.array(Image.open(file))
    for given in (file, str(file), Image.open(file), pixels, torch.tensor(pixels).permute(2, 0, 1)):
        assert_same(dm.transform(given), wanted)


def test_transform_needs_no_training_data_and_turns_and_converts_as_the_source_does(tmp_path):
    annotated.save_turned(file := tmp_path / "new" / "turned.png", noise(0), 6)
    save_image(grey := tmp_path / "new" / "grey.png", noise(1)[:, :, 0])
    Image.fromarray(noise(2)).convert("P").save(palette := tmp_path / "new" / "palette.png")
    dm, (wanted,) = module(tmp_path / "absent"), module({"predict": [file, grey, palette]}).predict_dataloader()
    assert_same(torch.stack([dm.transform(Image.open(path)) for path in (file, grey, palette)]), wanted)


def test_transform_decodes_a_large_photo_at_the_size_that_its_source_does(tmp_path):
    save_image(photo := tmp_path / "images" / "a.jpg", noise(0, 1000, 1000))
    save_image(tmp_path / "masks" / "a.png", np.ones((1000, 1000), np.uint8))
    for source in (tmp_path / "images", {"name": "segmentation", "root": tmp_path}):
        dm = module(source, storage="none", as_dict=True)
        assert_same(dm.transform(photo), dm.dataset("train", "eval")[0]["image"])


def test_transform_takes_a_datasets_images_as_its_items_are_taken():
    images = [(Image.fromarray(noise(number)), 0) for number in range(2)]
    dm = module({"name": "dataset", "dataset": torch.utils.data.Subset(images, [0, 1]), "color": "gray"})
    assert_same(dm.transform(images[0][0]), dm.dataset("train", "eval")[0][0])


def test_transform_refuses_what_it_cannot_do_as_evaluation_would(photos, tmp_path):
    for dm, image, message in (
        (module(photos), b"bytes", "cannot take a bytes"),
        (module(photos), noise(0) / 255, "Give uint8"),
        (module(photos, patches=16), noise(0), "an image is many samples"),
    ):
        with pytest.raises(ConfigError, match=message):
            dm.transform(image)
    with pytest.raises(MissingFileError):
        module(photos).transform(tmp_path / "absent.jpg")


@pytest.mark.parametrize("color", ["rgb", "gray"])
@pytest.mark.parametrize("normalize", ["imagenet", "dataset", "unit", {"mean": 0.5, "std": 0.25}], ids=str)
def test_denormalize_mean_and_std_undo_normalize(photos, normalize, color):
    def loaded(normalize):
        pipeline = Pipeline(fixed=[A.Resize(8, 8)], train=[Views([], 2)], normalize=normalize)
        dm = module({"root": photos, "color": color}, pipeline=pipeline, storage="none")
        return dm, next(iter(dm.val_dataloader()))[0], next(iter(dm.train_dataloader()))[0]

    (dm, images, views), (raw, pixels, view_pixels) = loaded(normalize), loaded(None)
    torch.testing.assert_close(dm.denormalize(images), pixels / 255)
    torch.testing.assert_close(dm.denormalize(images[0]), pixels[0] / 255)
    torch.testing.assert_close(dm.denormalize(views), [view / 255 for view in view_pixels])
    torch.testing.assert_close(
        images * torch.tensor(dm.std)[:, None, None] + torch.tensor(dm.mean)[:, None, None], pixels / 255
    )
    assert (raw.mean, raw.std, raw.denormalize(pixels) is pixels) == (None, None, True)


def test_a_subclass_may_keep_its_own_mean_and_std(photos):
    class Own(LazyDataModule):
        def __init__(self):
            self.mean = 1
            super().__init__(photos)
            self.std = 2

    assert (Own().mean, Own().std) == (1, 2)
    dm = module(photos, pipeline=Pipeline(normalize={"mean": 0.5, "std": 0.25}))
    assert dm.mean == (0.5,)
    dm.pipeline = Pipeline(normalize=None)
    assert dm.mean is None


@pytest.mark.parametrize("storage", ["none", "memmap"])
def test_predict_takes_a_file_or_a_list_of_files_in_their_order(photos, monkeypatch, storage):
    monkeypatch.chdir(photos)
    for given, keys in (
        ("dog/dog_001.jpg", ["dog/dog_001.jpg"]),
        (files := ["fox/fox_003.jpg", "cat/cat_000.jpg"], files),
    ):
        dm = data({"train": {"root": photos, "color": "gray"}, "predict": given}, storage=storage)
        quiet_trainer().predict(model := Recorder(), dm)
        assert keys_of(model.steps["predict"]) == keys
        assert_same(next(iter(dm.predict_dataloader()))["image"][0], dm.transform(keys[0]))
    with pytest.raises(MissingFileError, match=r"Did you mean 'dog_001\.jpg'"):
        data({"predict": ["dog/dog_001.jpeg"]}, split=None).predict_dataloader()
