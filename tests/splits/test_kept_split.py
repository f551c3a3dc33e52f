"""A model is never scored on samples that it was trained on without a word."""

import copy
import shutil
from unittest import mock

import lightning
import pytest
from support.common import draw_photos, noise, save_image
from support.training import Recorder, data, fit, keys_of, our_warnings, quiet_trainer

from lightning_lazydata import LazyDataWarning, Pipeline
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


@pytest.mark.parametrize("storage", ["none", "memmap"])
def test_a_stage_that_runs_again_takes_up_the_sources_own_new_samples_and_keeps_the_rest(root, tmp_path, storage):
    own = draw_photos(tmp_path / "own", {"cat": 2, "dog": 2})
    trainer, model = fitted(dm := data({"train": root, "test": own}, split={"val": 0.25}, storage=storage))
    before = keys_by_split(dm)
    trainer.test(model, dm, verbose=False)
    add(root)
    save_image(own / "dog" / "new.jpg", noise(0))
    with our_warnings() as messages:
        trainer.test(model := Recorder(), dm, verbose=False)
    assert keys_of(model.steps["test"]) == [*before["test"], "dog/new.jpg"]
    assert (keys_by_split(dm) | {"test": before["test"]}, len(dm.keys()), messages) == (before, 29, [])


def write_table(root, labels):
    files = sorted(file.relative_to(root) for file in root.glob("*/*"))
    (root / "t.csv").write_text("file,kind\n" + "".join(f"{file},{labels(n)}\n" for n, file in enumerate(files)))
    return {"name": "table", "root": root / "t.csv", "image": "file", "label": "kind"}


def test_a_stage_that_runs_again_takes_up_new_labels_which_move_no_sample(root, tmp_path):
    table = write_table(root, lambda n: "ab"[n < 12])
    trainer, model = fitted(dm := data(table, split=SHARES, storage="memmap"))
    follower = copy.deepcopy(dm)
    before = keys_by_split(dm)
    trainer.validate(model, dm, verbose=False)
    write_table(root, lambda n: "ab"[n % 2])
    with our_warnings() as messages:
        trainer.validate(model := Recorder(), dm, verbose=False)
    assert keys_by_split(data(table, split=SHARES)) != before
    assert [(s.key, s.label) for step in model.steps["val"] for s in step] == [
        (key, int(key[-5]) % 2) for key in before["val"]
    ]
    assert (keys_by_split(dm), messages) == (before, [])
    assert keys_by_split(data(table, split=dm.save_split(tmp_path / "lists"))) == before
    follower.module_state.follow(dm.module_state.handle())
    assert (keys_by_split(follower), list(follower.labels())) == (before, list(dm.labels()))


def test_a_file_that_has_gone_leaves_a_kept_split_and_moves_no_other(root):
    trainer, model = fitted(dm := data(root, split=SHARES))
    before = keys_by_split(dm)
    trainer.test(model, dm, verbose=False)
    (root / before["test"].pop()).unlink()
    with our_warnings() as messages:
        trainer.test(model, dm, verbose=False)
    assert keys_by_split(dm) == before
    assert [message[:27] for message in messages] == ["The split has lost 1 sample"]


def test_an_export_has_the_split_that_the_module_trained_with(root, tmp_path):
    fitted(dm := data(root, split=SHARES, storage="memmap"))
    add(root)
    dm.export(tmp_path / "export")
    assert keys_by_split(data({"name": "exported", "root": tmp_path / "export"}, split=None)) == keys_by_split(dm)
    (restored := data(root, split=SHARES, storage="memmap")).load_state_dict(dm.state_dict())
    with pytest.warns(LazyDataWarning, match="The split has changed"):
        restored.export(tmp_path / "other")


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


def warns_of_change(checkpoint, source, split):
    with our_warnings() as messages:
        quiet_trainer().test(Recorder(), data(source, split=split), ckpt_path=checkpoint, verbose=False)
    return any(message.startswith("The split has changed") for message in messages)


def test_a_stable_split_has_changed_only_if_it_may_have_moved_a_sample(root, tmp_path):
    stable = SHARES | {"stable": True}
    fitted(data(root, split=stable))[0].save_checkpoint(checkpoint := tmp_path / "saved.ckpt")
    add(root)
    assert not warns_of_change(checkpoint, root, stable)
    assert warns_of_change(checkpoint, root, stable | {"seed": 1})
    rename(root)
    assert warns_of_change(checkpoint, root, stable)


def test_testing_on_all_of_a_folder_gives_a_warning_only_if_the_model_trained_on_it(root, tmp_path):
    fitted(data(root, split=SHARES))[0].save_checkpoint(checkpoint := tmp_path / "saved.ckpt")
    other, whole = draw_photos(tmp_path / "other", {"cat": 2, "dog": 2}), {"test": 1.0, "val": 0}
    assert not warns_of_change(checkpoint, other, whole)
    add(root)
    assert warns_of_change(checkpoint, root, whole)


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


def test_a_file_that_is_linked_into_two_splits_gives_a_warning(root, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.sources.base.SETTLED_NS", 0)
    files, links = sorted(root.glob("*/*")), tmp_path / "links"
    for split, own in (("train", files[::2]), ("test", files[1::2])):
        for file in own:
            (links / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            (links / split / file.relative_to(root)).symlink_to(file)
    assert shared_file_warnings(links, split={"val": 0}) == []
    (links / "test/cat/again.jpg").symlink_to(files[0])
    for source in (links, {"train": links / "train", "test": links / "test"}):
        assert shared_file_warnings(source, split={"val": 0})[0].startswith("Both train and test have 1 file")
