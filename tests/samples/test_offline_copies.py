"""The pipeline's `offline` stage: its copies are cached for training, and served in turn."""

import gc
import json
import pickle
import shutil
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from support.caches import Listed, Tally, cache_dir, every_storage, noisy, records, snapshot
from support.command import lazydata
from support.common import assert_same, draw_photos, module, noise, save_image
from support.exports import from_export
from support.training import STEPS, Recorder, SaveEverywhere, assert_resumes, data, fit, quiet_trainer

from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.errors import ConfigError, RandomStepError, StepError

SPLIT = {"train": 6, "val": 3, "test": 0}
RESIZE = {"Resize": {"height": 16, "width": 16}}
ROTATE = {"Rotate": {"limit": [10, 350], "p": 1}}
CONFIG = {"fixed": RESIZE, "offline": ROTATE, "copies": 3, "normalize": None}


def copying(source, pipeline=None, **arguments):
    defaults = {"pipeline": CONFIG | (pipeline or {}), "split": SPLIT, "as_dict": True, "executor": 0}
    return module(source, **(defaults | arguments))


def epochs(dm, count=3, field="image"):
    """What each training sample is in each epoch, by its key."""
    found, loader = {}, dm.train_dataloader()
    for epoch in range(count):
        loader.set_epoch(epoch)
        for batch in loader:
            for row, value in zip(batch["index"].tolist(), batch[field], strict=True):
                found.setdefault(dm.keys()[row], []).append(value.numpy().tobytes())
    return found


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return draw_photos(tmp_path_factory.mktemp("few"), {"cat": 5, "dog": 4})


def command(verb, root, *words):
    overrides = "+data.pipeline.offline.Rotate.p=1", "data.pipeline.size=14", "data.split.val=3", "data.split.test=0"
    return lazydata(verb, root, *overrides, "data.executor=0", *words)


def test_each_epoch_has_one_copy_of_each_sample_and_evaluation_has_none(few):
    dm, plain = copying(few), copying(few, {"offline": None, "copies": None})
    found, originals = epochs(dm, 4), epochs(plain, 1)
    assert found.keys() == originals.keys()
    for key, images in found.items():
        assert len(images) == 4 and images[3] == images[0]
        assert len({*images, *originals[key]}) == 4
    assert records() == 9 + 6 * 3
    for split, stage in (("val", "eval"), ("val", "train"), ("train", "eval")):
        assert_same(list(dm.dataloader(split, stage)), list(plain.dataloader(split, stage)))
    item = dm.dataset("train")
    assert [item[0]["image"].numpy().tobytes() for _ in range(4)] == found[dm.keys("train")[0]]


@every_storage
def test_copies_are_the_same_in_every_storage_and_under_every_seed(few, storage):
    assert epochs(copying(few, storage=storage, seed=5)) == epochs(copying(few, storage="none"))


@pytest.mark.slow
def test_copies_go_through_the_codec_and_reach_workers(few):
    exact = epochs(copying(few))
    assert epochs(copying(few, codec="png", num_workers=1, executor=1)) == exact
    lossy = copying(few, codec="jpeg")
    assert [len({*images, *exact[key]}) for key, images in epochs(lossy).items()] == [6] * 6
    assert epochs(pickle.loads(pickle.dumps(lossy))) == epochs(lossy)


def test_batches_of_copies_are_made_by_the_kernels(few, monkeypatch):
    pytest.importorskip("lightning_lazydata.kernels._native")
    monkeypatch.delattr(Collator, "_staged")
    dm = copying(few, {"train": {"RandomCrop": {"height": 8, "width": 8}}, "eval": {"HorizontalFlip": {}}})
    assert len(epochs(dm)) == 6


def test_the_repeats_of_an_epoch_get_other_copies(few):
    found = epochs(copying(few, sampler={"name": "repeated", "times": 3}), 1)
    assert [len(set(images)) for images in found.values()] == [3, 3]


@pytest.mark.slow
def test_only_missing_copies_are_built_and_fixed_is_not_run_again(few, tmp_path):
    root, tally = shutil.copytree(few, tmp_path / "photos"), Tally(tmp_path / "calls")

    def made(copies, **arguments):
        before = records()
        dm = copying(root, {"fixed": [A.Resize(16, 16), tally], "copies": copies}, **arguments)
        return epochs(dm, 2), records() - before

    first, count = made(2)
    assert (count, tally.images()) == (9 + 12, 9)
    files = snapshot()
    assert made(2, seed=1) == (first, 0) and snapshot() == files
    assert made(3) == (first, 6)
    tally.take()
    wider, count = made(3, split={"val": 0, "test": 0})
    assert (count, {key: wider[key] for key in first}) == (9, first)
    # Every run makes three samples again, as a check.
    assert tally.images() == 3
    save_image(root / (key := next(iter(first))), noise(99))
    edited, count = made(3)
    assert (count, [name for name in first if edited[name] != first[name]]) == (1 + 3, [key])


def test_a_changed_step_and_a_damaged_shard_are_noticed(few, caplog):
    first = epochs(copying(few))
    assert epochs(copying(few, {"offline": {"Rotate": {"limit": [10, 80], "p": 1}}})) != first
    assert "new cache (offline.Rotate.limit" in caplog.text
    for shard in cache_dir().glob("*/shards/*[0-9a-f].npy"):
        shard.write_bytes(shard.read_bytes()[:-5])
    assert epochs(copying(few)) == first


def test_a_failed_build_names_the_copy_and_keeps_what_is_finished(tmp_path):
    broken = tmp_path / "broken"

    def step(sample):
        if sample["image"][0, 0, 0] == 38 and broken.exists():
            raise ValueError("no")
        return {"image": sample["image"] + np.random.randint(100, size=3).astype(np.uint8)}

    source = Listed([{"image": np.full((2, 2, 3), number, np.uint8)} for number in range(40)])
    dm = copying(source, {"fixed": None, "offline": [step], "copies": 1}, split={"val": 0, "test": 0})
    broken.touch()
    with pytest.raises(StepError, match=r"00038 \(copy 0\): data\.pipeline\.offline\.step failed"):
        dm.prepare_data()
    assert 40 < records() < 80
    broken.unlink()
    assert (len(epochs(dm, 1)), records()) == (40, 80)


def test_masks_boxes_and_their_labels_follow(tmp_path):
    image = np.zeros((32, 32, 3), np.uint8)
    image[4:12, 6:16] = 255
    sample = {"image": image, "mask": image[..., 0] // 255}
    shift = {"offline": [A.D4(), A.RandomCrop(28, 28)], "fixed": None, "copies": 4}
    dataset = copying(Listed([sample]), shift, split={"val": 0, "test": 0}).dataset("train")
    items = [dataset[0] for _ in range(4)]
    assert len({item["mask"].numpy().tobytes() for item in items}) > 1
    assert all(torch.equal(item["image"][0] > 0, item["mask"] > 0) for item in items)

    save_image(tmp_path / "images/a.png", image)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("1 0.34375 0.25 0.3125 0.25\n")
    source = {"name": "yolo", "root": tmp_path, "classes": ["ant", "bee"]}
    dm = copying(source, shift, split={"val": 0, "test": 0})
    dataset = dm.dataset("train")
    for item in (dataset[0] for _ in range(4)):
        rows, columns = torch.nonzero(item["image"][0], as_tuple=True)
        bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert item["boxes"].tolist() == [pytest.approx(list(map(int, bright)), abs=1e-3)]
        assert item["labels"].tolist() == [dm.classes.index("bee")]


def test_patches_are_cut_from_the_copies():
    def brighten(sample):
        return {"image": np.full_like(sample["image"], np.random.randint(1, 256))}

    source = Listed([{"image": np.zeros((8, 8 + number, 3), np.uint8)} for number in range(2)])
    dm = copying(source, {"fixed": None, "offline": [brighten]}, patches=4, split={"val": 0, "test": 0})
    found = epochs(dm)
    assert len(found) == 4 + 6 and all(len(set(images)) == 3 for images in found.values())
    assert len({tuple(images) for images in found.values()}) == 2
    assert not next(iter(dm.dataloader("train")))["image"].any()


def test_texts_that_are_read_in_place_have_their_copies_cached(tmp_path):
    def reword(sample):
        return {"text": f"{sample['text']} {np.random.randint(10**9)}"}

    def texts(**arguments):
        dm = copying({"name": "lines", "root": file}, {"fixed": None, "offline": [reword]}, **arguments)
        loader = dm.train_dataloader()
        return {text for _ in range(4) for batch in loader for text in batch["text"]}

    (file := tmp_path / "a.txt").write_text("".join(f"line {number}\n" for number in range(9)))
    assert len(texts()) == 6 * 3 and texts() == texts(storage="none")
    assert records() == 6 * 3


def test_only_a_fit_builds_copies_and_offline_may_be_what_evens_the_sizes(few):
    crop = {"height": 20, "width": 20}
    dm = copying(
        few, {"fixed": None, "offline": {"RandomCrop": crop}, "eval": {"CenterCrop": crop}, "normalize": "unit"}
    )
    assert dm.fields["image"].shape == (3, 20, 20)
    quiet_trainer().validate(Recorder(), dm)
    assert records() == 9
    assert len(fit(dm, max_epochs=1)) == 1
    assert records() == 9 + 18


@pytest.mark.slow
def test_a_run_resumes_with_the_same_copies(photos, tmp_path):
    def dm():
        return data(photos, storage="memmap", pipeline={"size": 28, "offline": ROTATE, "copies": 2}, executor=0)

    whole = fit(dm(), max_epochs=3, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    assert_resumes(whole, checkpoint := tmp_path / f"batch-{STEPS + 1}.ckpt", dm(), max_epochs=3)
    assert repr(LazyDataModule.load_from_checkpoint(checkpoint).pipeline) == repr(dm().pipeline)


def test_a_new_pipeline_brings_its_own_copies(few):
    first = epochs(dm := copying(few))
    dm.pipeline = Pipeline(fixed=[A.Resize(16, 16)], offline=[A.Rotate((10, 350), p=1)], copies=1, normalize=None)
    assert epochs(dm) == {key: images[:1] * 3 for key, images in first.items()}
    assert dm.hparams.pipeline["copies"] == 1
    dm.pipeline = CONFIG | {"copies": 0}
    assert epochs(dm) == epochs(copying(few, {"offline": None, "copies": None}))


def unseeded(sample):
    return {"image": np.random.default_rng().permutation(sample["image"])}


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([noise(0)])


@pytest.mark.parametrize(
    ("pipeline", "error", "message"),
    [
        ({"copies": None}, ConfigError, "copies is not set"),
        ({"copies": 1001}, ConfigError, "from 0 to 1000"),
        ({"offline": None}, ConfigError, "offline has no steps"),
        ({"offline": {"Normalize": {}}}, ConfigError, "evaluation would not get"),
        ({"offline": {"Views": {"transforms": ROTATE}}}, ConfigError, "offline.Views makes several images"),
        ({"offline": [unseeded]}, RandomStepError, "offline.unseeded gives two results for one sample and seed"),
        ({"fixed": {"Blur": {}}, "normalize": "unit"}, RandomStepError, "data.pipeline.offline caches several"),
    ],
)
def test_a_mistake_is_named(pipeline, error, message):
    with pytest.raises(error, match=message):
        copying(noisy(9), pipeline).prepare_data()


def test_a_stream_is_refused():
    with pytest.raises(ConfigError, match="offline needs a list of the samples"):
        module(Endless(), pipeline=CONFIG)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{}, {"codec": "jpeg", "storage": "webdataset"}, {"storage": "none"}])
def test_an_export_holds_the_copies(few, tmp_path, arguments):
    dm = copying(few, **arguments)
    dm.export(tmp_path / "export")
    expected, built = epochs(dm), records()
    for pipeline in ("auto", CONFIG):
        assert epochs(from_export(tmp_path / "export", as_dict=True, pipeline=pipeline)) == expected
    fewer = from_export(tmp_path / "export", as_dict=True, pipeline={"copies": 1})
    assert epochs(fewer) == {key: images[:1] * 3 for key, images in expected.items()}
    assert_same(list(fewer.val_dataloader()), list(dm.val_dataloader()))
    assert fewer.preview().height == dm.preview().height
    from_export(tmp_path / "export").export(tmp_path / "again")
    assert epochs(from_export(tmp_path / "again", as_dict=True, pipeline=CONFIG)) == expected
    assert records() == built


def test_copies_that_an_export_lacks_are_built_from_it(few, tmp_path):
    copying(few).export(tmp_path / "export")
    with pytest.raises(ConfigError, match=r"copies=4, but .* has 3"):
        from_export(tmp_path / "export", pipeline={"copies": 4})
    more = from_export(tmp_path / "export", as_dict=True, pipeline=CONFIG | {"copies": 4}, executor=0)
    assert epochs(more, 4) == epochs(copying(few, {"copies": 4}), 4)


def test_only_an_export_with_copies_has_format_2_and_a_stored_one_opens(few, tmp_path):
    for copies, version in ((0, 1), (1, 2)):
        copying(few, {"copies": copies}).export(folder := tmp_path / str(copies))
        assert json.loads((folder / "export.json").read_text())["format"] == version
    # Three samples of one pixel, 10, 20 and 30, of which the last is val. Copy k has k + 1 added.
    stored = from_export(Path(__file__).parents[1] / "export/format-2", as_dict=True)
    assert epochs(stored) == {"00000": [b"\x0b", b"\x0c", b"\x0b"], "00001": [b"\x15", b"\x16", b"\x15"]}
    assert next(iter(stored.val_dataloader()))["image"].item() == 30


@pytest.mark.slow
def test_a_dry_run_counts_the_missing_copies_and_builds_nothing(few):
    def copies(*words):
        report = command("prepare", few, *words, "--json").json
        return report["copies"]["cached"], report["copies"]["to_build"], report.get("bytes")

    *counts, estimate = copies("+data.pipeline.copies=2", "--dry-run")
    assert (counts, records()) == ([0, 12], 0)
    assert copies("+data.pipeline.copies=2") == (12, 0, None)
    assert estimate == pytest.approx(sum(file.stat().st_size for file in snapshot()), rel=0.5)
    assert copies("+data.pipeline.copies=2", "--dry-run") == (12, 0, 0)
    assert copies("+data.pipeline.copies=5", "--dry-run")[:2] == (12, 18)
    assert "Offline copies: partial" in command("prepare", few, "+data.pipeline.copies=5", "--dry-run").out
    assert records() == 9 + 12


@pytest.mark.slow
def test_the_other_commands_know_the_copies(few):
    assert "2 offline copies (Rotate)" in command("info", few, "+data.pipeline.copies=2").out
    assert command("prepare", few, "+data.pipeline.copies=2").status == 0
    # The command ran in this process, whose module holds the cache until it is collected.
    gc.collect()
    assert "offline: Rotate" in lazydata("cache", "list", few).out
    assert lazydata("cache", "clean").status == lazydata("cache", "verify").status == 0
    assert command("prepare", few, "+data.pipeline.copies=2", "--dry-run", "--json").json["work"] is None
    assert lazydata("cache", "clean", few, "--older-than", "0").status == 0
    assert records() == 0


@pytest.mark.slow
def test_tune_times_offline_once_and_counts_the_copies_in_the_size(few):
    def report(copies):
        return command(
            "tune", few, f"+data.pipeline.copies={copies}", "data.num_workers=0", "--seconds=2", "--json"
        ).json

    one, ten = report(1), report(10)
    assert [step["when"] for step in one["steps"] if step["step"] == "offline.Rotate"] == ["once"]
    assert ten["trials"][0]["bytes"] / one["trials"][0]["bytes"] == pytest.approx(69 / 15, rel=0.2)


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_a_preview_shows_the_loaders_copies(few, codec, monkeypatch):
    shown = []
    monkeypatch.setattr("lightning_lazydata.tools.preview.run.cell", lambda sample, *_: shown.append(sample["image"]))
    monkeypatch.setattr("lightning_lazydata.tools.preview.run.sheet", lambda *_: None)
    dm = copying(few, codec=codec)
    dm.preview(samples=[key := dm.keys("train")[0]])
    assert records() == 0
    assert [image.transpose(2, 0, 1).tobytes() for image in shown[2:5]] == epochs(dm)[key]
