"""A model is never scored on samples that it was trained on without a word."""

import shutil
from unittest import mock

import lightning
import pytest
from support.common import draw_photos, noise, save_image
from support.training import Recorder, data, fit, keys_of, our_warnings, quiet_trainer

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import SourceError
from lightning_lazydata.sources import ImageFolder

SHARES = {"val": 0.25, "test": 0.25}


@pytest.fixture
def root(tmp_path):
    return draw_photos(tmp_path / "data", {"cat": 12, "dog": 12})


def add(root):
    for number in range(12):
        save_image(root / "cat" / f"new_{number}.jpg", noise(number))


def rename(root):
    for file in list(root.glob("cat/*")):
        file.rename(file.with_stem(f"{file.stem}_old"))


def keys_by_split(dm):
    return {split: list(dm.keys(split)) for split in ("train", "val", "test")}


def fitted(dm):
    trainer, model = quiet_trainer(max_epochs=1), Recorder()
    trainer.fit(model, dm)
    return trainer, model


@pytest.mark.parametrize(("change", "storage"), [(add, "none"), (add, "memmap"), (rename, "memmap")])
def test_validate_and_test_keep_the_split_of_fit_and_list_nothing(root, change, storage):
    trainer, model = fitted(dm := data(root, split=SHARES, storage=storage))
    before = keys_by_split(dm)
    change(root)
    with our_warnings() as messages, mock.patch.object(ImageFolder, "scan", side_effect=AssertionError):
        trainer.validate(model, dm, verbose=False)
        trainer.test(model, dm, verbose=False)
    assert (keys_of(model.steps["val"]), keys_of(model.steps["test"])) == (before["val"] * 2, before["test"])
    assert messages == []


def test_predict_takes_up_new_files_of_its_own_and_moves_no_other(root, tmp_path):
    new = save_image(tmp_path / "new" / "0.jpg", noise(0)).parent
    trainer, model = fitted(dm := data({"train": root, "predict": new}, split=SHARES))
    before = keys_by_split(dm)
    add(root)
    (new / "0.jpg").rename(new / "1.jpg")
    trainer.predict(model, dm)
    assert keys_of(model.steps["predict"]) == ["1.jpg"]
    assert keys_by_split(dm) == before


def test_a_new_fixed_stage_in_the_middle_of_a_fit_keeps_the_split(root):
    class Grow(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            add(root)
            trainer.datamodule.pipeline = Pipeline.preset("imagenet", size=32)

    steps = fit(data(root, split=SHARES), max_epochs=2, callbacks=[Grow()], reload_dataloaders_every_n_epochs=1)
    assert sorted(keys_of(steps[:3])) == sorted(keys_of(steps[3:]))
    assert steps[3][0].pixels.startswith("32:")


def test_a_cache_that_was_deleted_after_fit_is_built_again_for_the_same_split(root, tmp_path):
    trainer, model = fitted(dm := data(root, split=SHARES, storage="memmap"))
    before = list(dm.keys("test"))
    add(root)
    shutil.rmtree(tmp_path / "cache")
    trainer.test(model, dm, verbose=False)
    assert keys_of(model.steps["test"]) == before


@pytest.mark.parametrize(
    "again", [fitted, lambda dm: (dm.prepare_data(), dm.test_dataloader())], ids=["fit", "by hand"]
)
def test_another_fit_or_prepare_data_takes_up_new_files_with_a_warning(root, again):
    fitted(dm := data(root, split=SHARES))
    add(root)
    with our_warnings() as messages:
        again(dm)
    assert len(dm.keys()) == 36
    assert [message[:21] for message in messages] == ["The split has changed"]


@pytest.mark.parametrize("stage", ["test", "validate", "fit"])
@pytest.mark.parametrize("change", [add, rename])
def test_a_split_that_changed_since_the_checkpoint_gives_a_warning(root, tmp_path, stage, change):
    def warnings():
        with our_warnings() as messages:
            getattr(quiet_trainer(max_epochs=2), stage)(Recorder(), data(root, split=SHARES), ckpt_path=checkpoint)
        return [message for message in messages if "val and test may hold samples that it was trained on" in message]

    fitted(data(root, split=SHARES))[0].save_checkpoint(checkpoint := tmp_path / "saved.ckpt")
    assert warnings() == []
    change(root)
    assert len(warnings()) == 1


def test_other_test_data_or_patches_are_no_changed_split(root, photos, tmp_path):
    fitted(data(root, split=SHARES))[0].save_checkpoint(checkpoint := tmp_path / "saved.ckpt")
    other = draw_photos(tmp_path / "other", {"cat": 2, "dog": 2})
    with our_warnings() as messages:
        for dm in (data({"test": other}, split=None), data(root, split=SHARES, patches=32, pipeline=Pipeline())):
            quiet_trainer().test(Recorder(), dm, ckpt_path=checkpoint, verbose=False)
    assert messages == []


def shared_file_warnings(source, **arguments):
    with our_warnings() as messages:
        data(source, **({"split": SHARES} | arguments)).keys("train")
    return [message for message in messages if "group" in message]


def test_an_image_with_several_rows_leads_to_group(root):
    files = sorted(file.relative_to(root) for file in root.glob("*/*"))
    rows = [f"{number}-{copy},{file},{file.parent}\n" for number, file in enumerate(files) for copy in range(5)]
    (root / "rows.csv").write_text("id,file,kind\n" + "".join(rows))
    table = {"name": "table", "root": root / "rows.csv", "image": "file", "label": "kind"}
    with pytest.raises(SourceError, match=r"data\.source\.key.*data\.source\.group"):
        data(table).keys()
    messages = shared_file_warnings(table | {"key": "id"})
    assert messages[0].startswith("Both train and val have")
    assert "data.source.group" in messages[0]
    assert shared_file_warnings(table | {"key": "id", "group": "file"}) == []


def test_a_file_that_two_sources_have_gives_a_warning(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "list.csv").write_text("file,kind\ndata/dog/../cat/cat_003.jpg,cat\n")
    table = {"name": "table", "root": tmp_path / "list.csv", "image": "file", "label": "kind"}
    assert "have 24 files" in shared_file_warnings({"train": root, "val": tmp_path / "link"}, split=None)[0]
    assert "have 1 file, such as" in shared_file_warnings({"train": root, "val": table}, split=None)[0]
    assert "data.split.group" in shared_file_warnings([root, root])[0]
    assert shared_file_warnings([root, root], split={"group": r"\w+\.jpg"}) == []
    assert shared_file_warnings({"train": root, "predict": root / "cat"}) == []
    assert shared_file_warnings({"train": root, "val": shutil.copytree(root, tmp_path / "copy")}, split=None) == []
