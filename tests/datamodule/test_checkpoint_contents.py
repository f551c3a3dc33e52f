"""What a checkpoint holds of the DataModule, and what can be made from it."""

import albumentations as A
import hydra
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from support.common import draw_photos, save_image
from support.training import Recorder, data, fit, keys_of, our_warnings, quiet_trainer

from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError


def saved(dm, folder, steps=2):
    model, trainer = Recorder(), quiet_trainer(max_steps=steps)
    trainer.fit(model, dm)
    trainer.save_checkpoint(folder / "saved.ckpt")
    return folder / "saved.ckpt"


@pytest.mark.slow
def test_a_module_built_by_hydra_comes_back_from_its_checkpoint(photos, tmp_path):
    overrides = [f"source.root={photos}", "pipeline.size=28", "batch_size=5", "num_workers=0", "as_dict=true"]
    overrides = ["+data=lazy", "data/pipeline=imagenet", *(f"data.{override}" for override in overrides)]
    with hydra.initialize_config_module("lightning_lazydata.conf", version_base="1.3"):
        config = hydra.compose(overrides=[*overrides, "data.pipeline.train.HorizontalFlip.p=1"]).data
    checkpoint = saved(hydra.utils.instantiate(config), tmp_path)
    assert torch.load(checkpoint, weights_only=True)["datamodule_hyper_parameters"]["batch_size"] == 5
    whole = fit(hydra.utils.instantiate(config), max_steps=4)
    assert fit(LazyDataModule.load_from_checkpoint(checkpoint), max_steps=4) == whole
    assert fit(LazyDataModule.load_from_checkpoint(checkpoint), checkpoint, max_steps=4) == whole[2:]


@pytest.mark.slow
def test_paths_numpy_numbers_and_later_settings_are_saved_as_plain_values(photos, tmp_path):
    dm = data(photos, cache_dir=tmp_path, seed=np.int64(4), samples_per_epoch=np.int64(9), drop_last=True)
    dm.pipeline, dm.batch_size, dm.eval_batch_size = Pipeline.preset("whole", size=20), np.int64(3), 2
    checkpoint = saved(dm, tmp_path)
    torch.load(checkpoint, weights_only=True)
    restored = LazyDataModule.load_from_checkpoint(checkpoint)
    assert (restored.batch_size, restored.eval_batch_size) == (3, 2)
    assert fit(restored, max_epochs=1) == fit(dm, max_epochs=1)


@pytest.mark.slow
def test_objects_are_left_out_of_the_checkpoint_and_must_be_passed_again(photos, tmp_path):
    pipeline = Pipeline(fixed=[A.Resize(8, 8)], train=[lambda sample: sample])
    dm = data(photos, pipeline=pipeline, worker_init_fn=lambda number: None)
    checkpoint = saved(dm, tmp_path)
    torch.load(checkpoint, weights_only=True)
    with pytest.raises(ConfigError, match=r"load_from_checkpoint\(path, pipeline=\.\.\.\)"):
        LazyDataModule.load_from_checkpoint(checkpoint)
    assert fit(LazyDataModule.load_from_checkpoint(checkpoint, pipeline=pipeline), max_steps=2) == fit(dm, max_steps=2)


class Pets(LazyDataModule):
    def __init__(self, root, size=16):
        super().__init__(root, pipeline=Pipeline.preset("whole", size=size), num_workers=0, as_dict=True)
        self.save_hyperparameters()


@pytest.mark.slow
def test_a_subclass_with_arguments_of_its_own_comes_back_too(photos, tmp_path):
    restored = Pets.load_from_checkpoint(saved(Pets(str(photos), size=12), tmp_path))
    assert restored.fields["image"].shape == (3, 12, 12)


def test_a_model_may_have_hyperparameters_of_the_same_names(photos, tmp_path):
    class Seeded(Recorder):
        def __init__(self, seed=1, batch_size=99):
            super().__init__()
            self.save_hyperparameters()

    assert len(fit(data(photos, seed=2), model=Seeded, max_epochs=1, logger=CSVLogger(tmp_path))) == 4


def grey_photos(root, levels):
    for number, level in enumerate(levels):
        save_image(root / "grey" / f"{number}.png", np.full((8, 8, 3), level, np.uint8))
    return root


@pytest.mark.slow
def test_dataset_statistics_and_classes_come_from_the_checkpoint(tmp_path):
    class Means(Recorder):
        def predict_step(self, batch):
            return batch["image"].mean().item()

    arguments = {"pipeline": {"name": "plain", "normalize": "dataset"}, "split": {"val": 0, "test": 0}}
    checkpoint = saved(data(grey_photos(tmp_path / "train", [50, 150]), **arguments), tmp_path)
    new, other = grey_photos(tmp_path / "new", [200]) / "grey", grey_photos(tmp_path / "other", [0, 10])

    restored = LazyDataModule.load_from_checkpoint(checkpoint, source={"predict": new})
    assert restored.classes == ["grey"]
    assert quiet_trainer().predict(Means(), restored) == [pytest.approx(2)]
    for source in ({"predict": new}, {"train": other, "predict": new}):
        assert quiet_trainer().predict(Means(), data(source, **arguments), ckpt_path=checkpoint) == [pytest.approx(2)]
    with pytest.raises(ConfigError, match="Pass the checkpoint"):
        quiet_trainer().predict(Means(), data({"predict": new}, **arguments))


# With values that no fresh run here would have. Never edit these: later releases must read them.
FORMAT_1 = {
    "format": 1,
    "classes": ["cat", "dog"],
    "normalization": {"mean": (0.5, 0.25, 0.125), "std": (0.5, 0.25, 2.0), "scale": None},
    "features": None,
    "cursor": {
        "position": {"epoch": 3, "consumed": 2, "step": 1},
        "processed": 5,
        "pace": {"size": 7, "batch": 2, "drop_last": False, "limit": None},
        "seed": 11,
        "data": "3c101b2db334de0f",
    },
    "next_epoch": 0,
}
FEATURES_1 = {
    "names": ["size", "colour"],
    "categories": {"colour": ["blue", "red"]},
    "mean": [3.0, 0.0],
    "std": [2.0, 1.0],
    "standardize": True,
    "missing": "mean",
}
ARGUMENTS_1 = {
    "source": {"name": "table", "root": "t.csv", "features": ["size", "colour"], "standardize": True},
    "split": {"val": 0, "test": 0},
    "pipeline": "auto",
    "storage": "memmap",
    "codec": "raw",
    "batch_size": 2,
    "num_workers": "auto",
    "shuffle": True,
    "on_error": "raise",
    "persistent_workers": True,
    "prefetch_factor": 2,
    "timeout": 0,
    **dict.fromkeys(["drop_last", "group_by_length", "as_dict", "channels_last"], False),
    **dict.fromkeys(["cache_dir", "eval_batch_size", "seed", "balance", "samples_per_epoch", "patches", "executor"]),
    **dict.fromkeys(["collate_fn", "pin_memory", "multiprocessing_context", "worker_init_fn"]),
}


def resumed_from(state, tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 4, "dog": 3})
    arguments = {"pipeline": {"size": 16, "normalize": "dataset"}, "split": {"val": 0, "test": 0}, "batch_size": 2}
    checkpoint = saved(data(root, **arguments), tmp_path, steps=5)
    contents = torch.load(checkpoint, weights_only=True)
    torch.save(contents | {"LazyDataModule": state}, checkpoint)
    dm = data(root, **arguments)
    return dm, fit(dm, checkpoint, max_steps=9)


def test_a_state_of_format_1_is_read(tmp_path):
    with our_warnings() as messages:
        dm, steps = resumed_from(FORMAT_1, tmp_path)
    assert [message for message in messages if "val split" not in message] == []
    names = [" ".join(key[4:-4] for key in keys_of([step])) for step in steps]
    assert names == ["cat_000 cat_001", "dog_002 cat_002", "cat_003", "cat_000 cat_003"]
    assert dm.state_dict()["normalization"] == FORMAT_1["normalization"]


def test_the_arguments_and_feature_codes_of_format_1_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("size,colour\n7,red\nNA,azure\n1,blue\n")
    state = FORMAT_1 | {"classes": [], "normalization": None, "features": FEATURES_1}
    contents = {"datamodule_hyper_parameters": ARGUMENTS_1, "LazyDataModule": state}
    torch.save(contents | {"pytorch-lightning_version": "2.6.0"}, "old.ckpt")
    dm = LazyDataModule.load_from_checkpoint("old.ckpt")
    assert [batch.tolist() for batch in dm.dataloader("train")] == [[[2, 2], [0, 0]], [[-1, 1]]]


def test_another_objects_state_is_refused(photos):
    with pytest.raises(ConfigError, match="not the state of a LazyDataModule"):
        data(photos).load_state_dict({})


def test_a_state_of_a_later_format_asks_for_an_upgrade(tmp_path):
    with pytest.raises(ConfigError, match="Upgrade"):
        resumed_from({"format": 3}, tmp_path)
