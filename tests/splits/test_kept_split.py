"""A trained model keeps its held-out samples, and is never scored on one that it was trained on."""

import copy
import shutil
from unittest import mock

import lightning
import pytest
import torch
from support.common import draw_photos, noise, save_image
from support.training import Recorder, data, fit, keys_of, our_warnings, quiet_trainer

from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources import ImageFolder
from lightning_lazydata.splits import held_out

SHARES = {"val": 0.25, "test": 0.25}
NEW = [f"cat/new_{number}.jpg" for number in range(12)]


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
    own = draw_photos(tmp_path / "own", {"cat": 2, "dog": 2}, seed=1)
    trainer, model = fitted(dm := data({"train": root, "test": own}, split={"val": 0.25}, storage=storage))
    before = keys_by_split(dm)
    trainer.test(model, dm, verbose=False)
    add(root)
    save_image(own / "dog" / "new.jpg", noise(99))
    with our_warnings() as messages:
        trainer.test(model := Recorder(), dm, verbose=False)
    assert keys_of(model.steps["test"]) == [*before["test"], "dog/new.jpg"]
    assert (list(dm.keys("train")), list(dm.keys("val"))) == (sorted(before["train"] + NEW), before["val"])
    assert messages == []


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
    assert messages == []


def test_an_export_has_the_split_that_the_module_trained_with(root, tmp_path):
    fitted(dm := data(root, split=SHARES, storage="memmap"))
    expected = keys_by_split(dm) | {"train": sorted([*dm.keys("train"), *NEW])}
    add(root)
    (restored := data(root, split=SHARES, storage="memmap")).load_state_dict(dm.state_dict())
    for module, folder in ((dm, tmp_path / "export"), (restored, tmp_path / "other")):
        module.export(folder)
        assert keys_by_split(data({"name": "exported", "root": folder}, split=None)) == expected


def test_predict_takes_up_new_files_of_its_own_and_moves_no_other(root, tmp_path):
    new = save_image(tmp_path / "new" / "0.jpg", noise(0)).parent
    trainer, model = fitted(dm := data({"train": root, "predict": new}, split=SHARES))
    before = keys_by_split(dm)
    add(root)
    (new / "0.jpg").rename(new / "1.jpg")
    trainer.predict(model, dm)
    assert keys_of(model.steps["predict"]) == ["1.jpg"]
    assert keys_by_split(dm) == before | {"train": sorted(before["train"] + NEW)}


def test_a_new_fixed_stage_in_the_middle_of_a_fit_keeps_the_split(root):
    class Grow(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            add(root)
            trainer.datamodule.pipeline = Pipeline.preset("imagenet", size=32)

    steps = fit(data(root, split=SHARES), max_epochs=2, callbacks=[Grow()], reload_dataloaders_every_n_epochs=1)
    assert sorted(keys_of(steps[:3]) + NEW) == sorted(keys_of(steps[3:]))
    assert steps[3][0].pixels.startswith("32:")


def test_a_cache_that_was_deleted_after_fit_is_built_again_for_the_same_split(root, tmp_path):
    trainer, model = fitted(dm := data(root, split=SHARES, storage="memmap"))
    before = list(dm.keys("test"))
    add(root)
    shutil.rmtree(tmp_path / "cache")
    trainer.test(model, dm, verbose=False)
    assert keys_of(model.steps["test"]) == before


@pytest.mark.parametrize("again", [fitted, LazyDataModule.prepare_data], ids=["fit", "by hand"])
def test_another_fit_or_prepare_data_gives_new_files_to_train(root, again):
    fitted(dm := data(root, split=SHARES))
    before = keys_by_split(dm)
    add(root)
    again(dm)
    assert keys_by_split(dm) == before | {"train": sorted(before["train"] + NEW)}


@pytest.fixture
def checkpoint(root, tmp_path):
    fitted(data(root, split=SHARES))[0].save_checkpoint(tmp_path / "saved.ckpt")
    return tmp_path / "saved.ckpt"


def scored(source, checkpoint=None, **arguments):
    dm = data(source, **({"split": SHARES} | arguments))
    quiet_trainer().test(model := Recorder(), dm, ckpt_path=checkpoint, verbose=False)
    return keys_of(model.steps["test"])


@pytest.mark.parametrize("storage", ["none", "memmap"])
def test_held_out_files_stay_in_their_sets_when_renamed_or_edited(root, checkpoint, storage):
    edited, *others = scored(root)
    add(root)
    save_image(root / edited, noise(99))
    for key in others:
        (root / key).rename(root / f"{key}.jpg")
    save_image(root / others[0], noise(98))
    assert scored(root, checkpoint, storage=storage) == [edited, *(f"{key}.jpg" for key in others)]
    assert LazyDataModule.load_from_checkpoint(checkpoint, source=root, pipeline="auto").keys("test")[0] == edited


def test_files_that_were_all_encoded_again_are_known_by_their_names(root, checkpoint):
    before = scored(root)
    for number, file in enumerate(sorted(root.glob("*/*"))):
        save_image(file, noise([9, number]))
    add(root)
    assert scored(root, checkpoint) == before
    for key in before:
        (root / key).unlink()
    with pytest.raises(ConfigError, match="ckpt_path"):
        scored(root)


def test_a_subset_stays_a_subset_and_a_held_out_group_takes_no_new_sample_to_train(root):
    split = SHARES | {"train": 0.25, "group": r"_(\d+)"}
    (dm := data(root, split=split)).train_dataloader()
    mate = save_image((root / dm.keys("test")[0]).with_suffix(".png"), noise(0))
    for number in range(100, 124):
        save_image(root / "dog" / f"dog_{number}.jpg", noise(number))
    (restored := data(root, split=split)).load_state_dict(dm.state_dict())
    assert (restored.keys("val"), restored.keys("test")) == (dm.keys("val"), dm.keys("test"))
    assert 0 < len(restored.keys("train")) <= 12
    assert mate.relative_to(root).as_posix() not in restored.keys("train")


def test_other_data_with_the_same_names_is_split_as_asked(root, checkpoint, tmp_path):
    other = draw_photos(tmp_path / "other", {"cat": 20, "dog": 20}, seed=1)
    assert scored(other, checkpoint) == list(data(other, split=SHARES).keys("test"))
    assert len(scored(other, checkpoint, split={"test": 1.0, "val": 0})) == 40
    assert len(scored({"test": other}, checkpoint, split=None)) == 40
    assert scored(root, checkpoint, patches=32, pipeline=Pipeline())


@pytest.mark.parametrize("split", [SHARES | {"seed": 1}, {"test": 1.0, "val": 0}])
def test_another_split_that_scores_trained_samples_is_refused(root, checkpoint, split):
    rename(root)
    with pytest.raises(ConfigError, match=r"was trained on \d+ samples of test.*accept=\[trained_samples\]"):
        scored(root, checkpoint, split=split)
    assert scored(root, checkpoint, split=split, accept="trained_samples")


def test_a_trained_file_in_the_sources_own_test_set_is_refused(root, checkpoint, tmp_path):
    own = draw_photos(tmp_path / "own", {"cat": 2, "dog": 2}, seed=1)
    shutil.copy(root / data(root, split=SHARES).keys("train")[0], own / "dog" / "slipped.jpg")
    with pytest.raises(ConfigError, match=r"1 sample of test, such as 'dog/slipped\.jpg'"):
        scored({"test": own}, checkpoint, split=None)


def test_the_split_is_drawn_anew_on_purpose(root, checkpoint):
    add(root)
    accept = ["changed_split", "trained_samples"]
    assert scored(root, checkpoint, accept=accept) == list(data(root, split=SHARES).keys("test"))


def test_of_very_many_samples_a_checkpoint_holds_a_sample(root, monkeypatch):
    monkeypatch.setattr(held_out, "MOST_KEPT", 5)
    (dm := data(root, split=SHARES)).train_dataloader()
    record = dm.module_state.trained.held_out
    assert max(len(record.trained), *map(len, record.members.values())) < 8
    (same := data(root, split=SHARES)).load_state_dict(dm.state_dict())
    assert keys_by_split(same) == keys_by_split(dm)
    add(root)
    same.prepare_data()
    assert set() < set(same.keys("test")) <= set(dm.keys("test"))


def test_without_checkpoint_state_the_cache_refuses_a_draw_that_no_fit_had(root, checkpoint, tmp_path):
    before = scored(root)
    for number in range(40):
        save_image(root / "dog" / f"more_{number}.jpg", noise(number))
    rename(root)
    with pytest.raises(ConfigError, match=r"changed since the last fit.*ckpt_path.*accept=\[changed_split\]"):
        scored(root)
    assert scored(root, accept="changed_split") == scored(root, cache_dir=tmp_path / "no notes") != before
    assert scored(root, split=SHARES | {"seed": 1})
    fitted(data(root, split=SHARES))
    assert scored(root)


@pytest.mark.parametrize("elsewhere", ["moved", "in a list", "exported"])
def test_the_notes_of_a_fit_follow_its_data_to_another_place(root, tmp_path, elsewhere):
    def exported(name):
        data(root, split=SHARES, storage="memmap").export(tmp_path / name)
        return {"name": "exported", "root": tmp_path / name}

    split = None if elsewhere == "exported" else SHARES
    fitted(data(root if split else exported("first"), split=split))
    assert scored(shutil.copytree(root, tmp_path / "same") if split else exported("same"), split=split)
    for file in list(root.glob("*/*")):
        file.rename(file.with_stem(f"{file.stem}_old"))
    if elsewhere == "in a list":
        source = [root, draw_photos(tmp_path / "more", {"cat": 3, "dog": 3}, seed=1)]
        for file in list(source[1].glob("*/*")):
            file.rename(file.with_stem(f"more_{file.stem}"))
    else:
        add(root)
        source = root.rename(tmp_path / "moved") if split else exported("second")
        shutil.rmtree(tmp_path / "first", ignore_errors=True)
    with pytest.raises(ConfigError, match="changed since the last fit"):
        scored(source, split=split)


def test_a_fit_on_another_source_leaves_a_pretrained_model_alone(root, tmp_path):
    small = shutil.copytree(root, tmp_path / "small", ignore=shutil.ignore_patterns("*_00[4-9].jpg", "*_01?.jpg"))
    rename(renamed := shutil.copytree(root, tmp_path / "renamed"))
    for other in (small, renamed, draw_photos(tmp_path / "other", {"cat": 13, "dog": 13}, seed=1)):
        fitted(data(other, split=SHARES))
    shutil.rmtree(small)
    assert scored(root)


def test_a_fit_on_one_export_leaves_the_export_of_another_split_alone(root, tmp_path):
    for seed in (0, 1):
        data(root, split=SHARES | {"seed": seed}, storage="memmap").export(tmp_path / str(seed))
    fitted(data({"name": "exported", "root": tmp_path / "0"}, split=None))
    assert scored({"name": "exported", "root": tmp_path / "1"}, split=None)


def test_a_stable_split_that_has_only_grown_needs_no_checkpoint(root):
    fitted(data(root, split=SHARES | {"stable": True}))
    before = scored(root, split=SHARES | {"stable": True})
    add(root)
    assert set(scored(root, split=SHARES | {"stable": True})) > set(before)


def as_released(checkpoint):
    contents = torch.load(checkpoint, weights_only=True)
    del contents["LazyDataModule"]["held_out"]
    torch.save(contents, checkpoint)


@pytest.mark.parametrize("stage", ["test", "validate", "fit"])
def test_an_older_checkpoint_is_refused_if_its_split_cannot_be_made_again(root, checkpoint, tmp_path, stage):
    def run(**arguments):
        trainer = quiet_trainer(max_epochs=2, limit_val_batches=1.0 * (stage != "fit"))
        getattr(trainer, stage)(Recorder(), data(root, split=SHARES, **arguments), ckpt_path=checkpoint)

    as_released(checkpoint)
    run()
    assert scored({"test": draw_photos(tmp_path / "other", {"cat": 2, "dog": 2}, 1)}, checkpoint, split=None)
    add(root)
    with pytest.raises(ConfigError, match="from an earlier release"):
        run()
    run(accept=["changed_split"])


def test_an_older_checkpoint_resumes_with_the_copies_that_it_had_in_train(root, tmp_path):
    for file in list(root.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem}_again"))
    whole = fit(data(root, split=None, accept="copies"), max_epochs=3)
    (trainer := quiet_trainer(max_epochs=1)).fit(Recorder(), data(root, split=None, accept="copies"))
    trainer.save_checkpoint(saved := tmp_path / "saved.ckpt")
    as_released(saved)
    (trainer := quiet_trainer(max_epochs=2)).fit(model := Recorder(), data(root, split=None), ckpt_path=saved)
    trainer.save_checkpoint(saved)
    assert model.steps["train"] + fit(data(root, split=None), saved, max_epochs=3) == whole[len(whole) // 3 :]
