"""What a Trainer's loggers get of the data, and what `fast_dev_run` does without."""

import json

import albumentations as A
import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from PIL import Image, ImageOps
from support.annotated import write_segmentation
from support.common import draw_photos, noise, ready, save_image
from support.training import READS, Recorder, Watched, data, fit, quiet_trainer

from lightning_lazydata import Combined, LazyDataModule, Pipeline


class Seeded(Recorder):
    def __init__(self, seed=5):
        super().__init__()
        self.save_hyperparameters()


def logged(dm, folder):
    quiet_trainer(max_steps=1, logger=(logger := CSVLogger(folder))).fit(Seeded(), dm)
    with open(f"{logger.log_dir}/hparams.yaml") as file:
        return yaml.safe_load(file)


def test_a_logger_gets_flat_settings_beside_the_models(photos, tmp_path):
    dm = data(photos, pipeline={"size": 28}, split={"folds": 3, "fold": 1}, schedule={2: {"size": 12}}, seed=3)
    dm.batch_size = 5
    found = logged(dm, tmp_path)
    expected = {
        "seed": 5,
        "data/seed": 3,
        "data/source": str(photos),
        "data/batch_size": 5,
        "data/pipeline.name": "imagenet",
        "data/pipeline.size": 28,
        "data/pipeline.stored_size": 32,
        "data/pipeline.train.HorizontalFlip.p": 0.5,
        "data/schedule.2.size": 12,
        "data/split.fold": 1,
        "data/split.seed": 0,
        "data/samples.train": 40,
        "data/samples.val": 20,
    }
    assert expected.items() <= found.items()
    assert not any(isinstance(value, dict | list) for value in found.values())


def test_parts_objects_and_a_subclasss_own_are_logged(photos, tmp_path):
    class Own(LazyDataModule):
        def __init__(self, flavour):
            super().__init__(photos, pipeline=Pipeline(fixed=[A.Resize(8, 9)]), num_workers=0, as_dict=True, seed=1)
            self.save_hyperparameters()

    assert {"flavour": "sweet", "data/pipeline.fixed.Resize.width": 9}.items() <= logged(Own("sweet"), tmp_path).items()
    found = logged(Combined(labelled=data(photos), other=data(photos, batch_size=2)), tmp_path)
    assert (found["data/labelled.batch_size"], found["data/other.batch_size"]) == (4, 2)


def test_the_fingerprint_follows_pixels_labels_and_splits_and_nothing_else(tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 6, "dog": 6})

    def fingerprint(source=root, **arguments):
        return ready(source, **arguments).hparams_initial["data/fingerprint"]

    found = [fingerprint()]
    assert fingerprint(storage="none", pipeline={"size": 12}, seed=4) == found[0]
    found += [fingerprint(split={"seed": 1}), fingerprint({"root": root, "classes": ["dog", "cat"]})]
    save_image(root / "cat/cat_000.jpg", noise(99))
    assert len({*found, fingerprint()}) == 4


def test_the_fingerprint_follows_masks_with_a_cache_and_without(tmp_path):
    source, found = write_segmentation(tmp_path / "data"), set()
    for _ in range(2):
        found |= {ready(source, storage=one).hparams_initial["data/fingerprint"] for one in ("none", "memmap", "none")}
        ImageOps.mirror(Image.open(mask := min(tmp_path.glob("data/masks/*")))).save(mask)
    assert len(found) == 2


def test_no_credential_is_logged(photos):
    step = {"_target_": "builtins.dict", "url": "https://me:hunter2@host.invalid/a?sig=hunter2", "token": "hunter2"}
    dm = LazyDataModule(photos, schedule={1: {"train": {"own": step | {"_partial_": True}}}})
    assert dm.hparams_initial["data/schedule.1.train.own.url"] == "https://host.invalid/a"
    assert "hunter2" not in json.dumps(dm.hparams_initial)


@pytest.mark.parametrize(
    "arguments", [{}, {"codec": "jpeg"}, {"pipeline": {"size": 28, "offline": {"Rotate": {"p": 1}}, "copies": 2}}]
)
def test_fast_dev_run_reads_a_cold_caches_batch_from_the_source(photos, tmp_path, arguments):
    dm = data(Watched(photos), storage="memmap", executor=0, **arguments)
    quick = fit(dm, fast_dev_run=True)
    assert not list((tmp_path / "cache").glob("*/shards/*"))
    assert quick == fit(dm, max_steps=1)
    assert list((tmp_path / "cache").glob("*/shards/*"))


@pytest.mark.filterwarnings("error::lightning_lazydata.LazyDataWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        {"on_error": "skip"},
        {"on_error": "skip", "storage": "none"},
        {"on_error": "skip", "patches": 8, "pipeline": "plain"},
        {"decode": "device", "codec": "jpeg", "exclude": "*_00?.jpg"},
    ],
)
def test_fast_dev_run_reads_only_a_few_samples_whatever_the_settings(tmp_path, arguments):
    root = draw_photos(tmp_path / "pets", {"cat": 150, "dog": 150})
    for file in root.glob("*/*_00?.jpg"):
        file.write_text(file.name)
    READS.clear()
    steps = fit(dm := data(Watched(root), **{"storage": "memmap", "split": None} | arguments), fast_dev_run=2)
    assert [len(step) for step in steps] == [4, 4]
    assert len(set(READS)) < 80 and not list((tmp_path / "cache").glob("*/shards/*"))
    assert len(dm.keys("train")) > 200


def test_the_few_samples_of_a_fast_dev_run_have_rare_classes_too(tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 40, "dog": 2, "fox": 2, "owl": 2})
    dm = data(root, on_error="skip", sampler={"name": "pk", "per_class": 1}, split={"val": 0, "test": 0})
    assert sorted(sample.label for sample in fit(dm, fast_dev_run=True)[0]) == [0, 1, 2, 3]


def test_fast_dev_run_uses_a_warm_cache(photos, settled, caplog):
    ready(photos)
    fit(data(photos, storage="memmap"), fast_dev_run=True)
    assert "reusing 60 samples" in caplog.text


def test_a_stream_logs_its_settings():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((noise(number), 0) for number in range(3))

    found = ready(Stream(), pipeline="simclr").hparams_initial
    assert (found["data/pipeline.train.Views.count"], found["data/fingerprint"]) == (2, None)
