"""Copies of held-out images and texts leave `train`, and finding them reads little."""

import io
import logging
import shutil
from unittest import mock

import numpy as np
import pytest
from support.common import draw_photos, noise, save_image
from support.containers import save_tar
from support.training import Recorder, data, quiet_trainer

from lightning_lazydata import Combined, LazyDataModule
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources import Index, Source, inputs
from lightning_lazydata.tools.audit.run import audit

SHARES = {"val": 0.2, "test": 0.2}


@pytest.fixture
def root(tmp_path):
    return draw_photos(tmp_path / "data", {"cat": 10, "dog": 10})


def originals(dm, *splits):
    return {key.replace("_again", "") for split in splits for key in dm.keys(split)}


@pytest.mark.parametrize("arguments", [{"storage": "none"}, {"storage": "memmap", "rescan": False}])
def test_copies_of_held_out_files_leave_train_with_one_line(root, caplog, arguments):
    for file in list(root.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem}_again"))
    drawn = data(root, split=SHARES, accept="copies")
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.INFO, "lightning_lazydata"):
            keys = list((dm := data(root, split=SHARES, **arguments)).keys("train"))
            dm.prepare_data()
        assert (dm.keys("train"), dm.keys("val"), dm.keys("test")) == (keys, drawn.keys("val"), drawn.keys("test"))
        assert originals(dm, "train") == originals(drawn, "train") - originals(drawn, "val", "test")
        left = len(drawn.keys("train")) - len(keys)
        assert sum(line.startswith(f"leaving {left} samples") for line in caplog.messages) == 1
    assert audit(dm.module_state, 50).across_splits.count >= left > 0


def test_a_val_that_is_a_copy_of_train_is_refused_and_audited(root, tmp_path):
    source = {"train": root, "val": shutil.copytree(root, tmp_path / "val")}
    with pytest.raises(ConfigError, match=r"20 of the 20 training samples.*accept=\[copies\]"):
        data(source, split=None).keys("train")
    assert len(data(source, split=None, accept="copies").keys("train")) == 20
    assert audit(data(source, split=None).module_state, 50).across_splits.count == 20


def test_a_copy_is_found_in_another_kind_of_source_and_under_another_label(tmp_path):
    root = tmp_path / "data"
    files = [save_image(root / "ab"[n % 2] / f"{n}.png", noise(n, 90, 90)) for n in range(6)]
    save_tar(tmp_path / "val.tar", {"x.png": files[0].read_bytes(), "x.cls": b"b"})
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "test.csv").write_text("file,kind\nlink/a/../b/1.png,a\n")
    table = {"name": "table", "root": tmp_path / "test.csv", "image": "file", "label": "kind"}
    dm = data({"train": root, "val": {"name": "webdataset", "root": tmp_path / "val.tar"}, "test": table}, split=None)
    assert dm.keys("train") == ["a/2.png", "a/4.png", "b/3.png", "b/5.png"]


def test_files_that_differ_in_one_pixel_are_no_copies(tmp_path):
    for number, (split, changed) in enumerate([("train", 1), ("train", 2), ("train", 3), ("val", 3), ("val", 4)]):
        image = noise(0, 200, 200)
        image[50, 50] = changed
        save_image(tmp_path / "data" / split / "a" / f"{number}.bmp", image)
    assert data(tmp_path / "data", split=None).keys("train") == ["train/a/0.bmp", "train/a/1.bmp"]


def test_a_copy_has_all_of_its_inputs_equal_whatever_its_targets(tmp_path):
    def arrays(*pairs):
        image, after = (np.stack([noise(pair[side], 8, 8) for pair in pairs]) for side in (0, 1))
        mask = np.random.default_rng(len(pairs)).integers(2, size=(len(pairs), 8, 8))
        return {"name": "arrays", "image": image, "mask": mask, "extra": {"after": after}, "classes": ["a", "b"]}

    source = {"train": arrays((0, 1), (0, 2), (1, 0), (3, 1)), "val": arrays((0, 1))}
    assert data(source, split=None, kinds={"after": "image"}).keys("train") == ["1", "2", "3"]


def test_repeated_texts_leave_train_and_repeated_features_stay(tmp_path):
    (tmp_path / "train.csv").write_text("x,y\n1,a\n2,b\n3,a\n")
    (tmp_path / "val.csv").write_text("x,y\n2,a\n")
    (tmp_path / "val.tsv").write_text("a\t3\n")
    train, val = ({"name": "table", "root": tmp_path / f"{name}.csv", "label": "y"} for name in ("train", "val"))
    for given, held, left in (
        ({"text": "x"}, val | {"text": "x"}, ["0", "2"]),
        ({"text": "x"}, {"name": "lines", "root": tmp_path / "val.tsv"}, ["0", "1"]),
        ({"features": ["x"]}, val | {"features": ["x"]}, ["0", "1", "2"]),
    ):
        assert data({"train": train | given, "val": held}, split=None, pipeline="plain").keys("train") == left


def test_no_part_of_a_combined_trains_on_what_the_first_holds_out(root, tmp_path):
    def combined():
        rows = "".join(f"data/{file.relative_to(root)},{file.parent.name}\n" for file in sorted(root.glob("*/*")))
        (tmp_path / "all.csv").write_text(f"file,kind\n{rows}")
        table = {"name": "table", "root": tmp_path / "all.csv", "image": "file", "label": "kind"}
        return Combined(labelled=data(table, split=SHARES), rest=data(root, split={"val": 0, "test": 0}))

    def keys(dm, part, *splits):
        return {key.removeprefix("data/") for split in splits for key in dm.parts[part].keys(split)}

    dm = combined()
    held_out = keys(dm, "labelled", "val", "test")
    assert keys(dm, "rest", "train") == keys(dm, "labelled", "train")
    (trainer := quiet_trainer(max_epochs=1)).fit(Recorder(), dm)
    trainer.save_checkpoint(checkpoint := tmp_path / "saved.ckpt")
    for number in range(20):
        save_image(root / "cat" / f"new_{number}.jpg", noise(number))
    quiet_trainer(max_epochs=2).fit(Recorder(), dm := combined(), ckpt_path=checkpoint)
    assert keys(dm, "labelled", "val", "test") == held_out
    assert len(keys(dm, "rest", "train") - held_out) == len(keys(dm, "rest", "train")) == 32


def test_the_export_of_a_later_part_has_its_final_train(root, tmp_path):
    Combined(first=data(root, split=SHARES), rest=(rest := data(root, split={"val": 0, "test": 0}, storage="memmap")))
    assert rest.export(tmp_path / "out").splits == {"train": len(rest.keys("train"))} == {"train": 12}


def test_two_parts_that_split_one_table_of_features_differently_share_no_held_out_row(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n % 3},{'ab'[n % 2]}\n" for n in range(30)))
    table = {"name": "table", "root": tmp_path / "t.csv", "features": ["x"], "label": "y"}
    first, other = (data(table, split=split, pipeline="plain") for split in (SHARES, {"val": 0, "test": 0}))
    (dm := Combined(first=first, other=other)).train_dataloader()
    assert other.keys("train") == first.keys("train")
    assert len(dm.test_dataloader().dataset) == 6


def test_a_sample_that_another_part_trained_on_is_not_scored(root, tmp_path):
    extra, own = (draw_photos(tmp_path / str(seed), {"cat": 2, "dog": 2}, seed) for seed in (1, 2))
    dm = Combined(
        labelled=data({"train": root, "test": own}, split=None), rest=data(extra, split={"val": 0, "test": 0})
    )
    dm.train_dataloader()
    shutil.copy(extra / "cat/cat_000.jpg", own / "cat/slipped.jpg")
    dm.prepare_data()
    with pytest.raises(ConfigError, match="trained on 1 sample of test"):
        dm.test_dataloader()


@pytest.fixture
def bytes_read(monkeypatch):
    counts = []

    class Counting(io.FileIO):
        def read(self, size):
            counts.append(size)
            return super().read(size)

    monkeypatch.setattr(inputs, "open_file", Counting)
    return counts


def save_wide(folder, name, width, seed=0):
    return save_image(folder / "a" / f"{name}.bmp", noise([seed, width], 60, width))


def test_without_a_cache_only_files_of_a_held_out_size_are_read_and_only_once(tmp_path, bytes_read, settled):
    for width in range(60, 100, 4):
        save_wide(tmp_path / "data/train", width, width)
    save_wide(tmp_path / "data/val", "own size", 200)

    def bytes_for(use):
        bytes_read.clear()
        use(data(tmp_path / "data", split=None))
        return sum(bytes_read)

    def start(dm):
        dm.prepare_data()
        dm.keys("train")
        quiet_trainer().validate(Recorder(), data(tmp_path / "data", split=None, batch_size=1), verbose=False)

    assert bytes_for(start) == 0
    save_wide(tmp_path / "data/val", "same size", 60, seed=1)
    assert [bytes_for(start), bytes_for(start)] == [2 * 3 * inputs.PIECE, 0]
    copy = save_wide(tmp_path / "data/val", "copy", 64)
    assert [bytes_for(start), bytes_for(start)] == [2 * (6 * inputs.PIECE + copy.stat().st_size), 0]
    assert "train/a/64.bmp" not in data(tmp_path / "data", split=None).keys("train")
    # A checkpoint is to know the trained files under any name.
    train = LazyDataModule.train_dataloader
    assert [bytes_for(train), bytes_for(train)] == [9 * 3 * inputs.PIECE, 0]


def test_a_cache_hashes_files_as_it_reads_them_and_as_they_are_hashed_without_one(tmp_path, bytes_read, settled):
    for width in (4, 60, 64, 68):
        save_wide(tmp_path / "data/train", width, width)
    save_wide(tmp_path / "data/val", "copy", 64)
    for added in (72, 76):
        (cached := data(tmp_path / "data", split=None, storage="memmap", executor=0)).train_dataloader()
        save_wide(tmp_path / "data/train", added, added)
    assert not bytes_read
    (tmp_path / "data/train/a/76.bmp").unlink()
    (live := data(tmp_path / "data", split=None, cache_dir=tmp_path / "other")).train_dataloader()
    assert cached.state_dict()["held_out"] == live.state_dict()["held_out"]
    assert len(live.keys("train")) == 4


class Unstamped(Source):
    def scan(self):
        return Index(map(str, range(200)))

    def read(self, row):
        return {"image": noise(int(row["key"]) % 190, 4, 4)}


@pytest.mark.parametrize("storage", ["memmap", "none"])
def test_a_start_reads_each_sample_of_an_unstamped_source_once(storage, monkeypatch):
    monkeypatch.setattr(
        Preprocessor, "read", read := mock.create_autospec(Preprocessor.read, side_effect=Preprocessor.read)
    )
    for _ in range(2):
        read.reset_mock()
        (dm := data(Unstamped(), split=SHARES, storage=storage, executor=0, pipeline="plain")).train_dataloader()
        # A few are tried or checked besides.
        assert 200 < read.call_count < 250
        assert len(dm.keys("train")) < 120


@pytest.mark.parametrize("storage", ["memmap", "none"])
def test_classes_and_fast_dev_run_hash_nothing(root, monkeypatch, storage):
    monkeypatch.setattr(inputs, "hash_fields", hashing := mock.Mock(wraps=inputs.hash_fields))
    dm = data(root, split=SHARES, storage=storage)
    assert dm.classes == ["cat", "dog"]
    quiet_trainer(fast_dev_run=True).fit(Recorder(), dm)
    assert not hashing.called
    dm.keys("train")
    assert hashing.call_count >= 20


def test_an_extra_column_is_no_input_and_a_group_keeps_the_rows_of_one_text_together(tmp_path):
    rows = "".join(f"text {n // 2},seen by user {n},{'ab'[n % 2]}\n" for n in range(80))
    (tmp_path / "t.csv").write_text(f"text,remark,y\n{rows}")
    table = {"name": "table", "root": tmp_path / "t.csv", "text": "text", "label": "y"}
    bare, with_extra, grouped = (
        data(table | more, split=None, pipeline="plain")
        for more in ({}, {"extra": ["remark"]}, {"extra": ["remark"], "group": "text"})
    )
    assert list(with_extra.keys("train")) == list(bare.keys("train"))
    assert len(with_extra.keys("train")) < len(grouped.keys("train")) == 64


def test_an_export_holds_nothing_of_the_rows_that_are_in_no_split(tmp_path):
    rows = "".join(f"id-{n:03},{1000 + n}.5,kind-{n:03},{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "t.csv").write_text(f"id,x,kind,y\n{rows}")
    table = {"name": "table", "root": tmp_path / "t.csv", "key": "id", "features": ["x", "kind"], "label": "y"}
    (dm := data(table, split={"train": 10, "val": 4, "test": 4}, pipeline="plain")).export(tmp_path / "out")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "out").iterdir())
    used = {key for split in ("train", "val", "test") for key in dm.keys(split)}
    for n in range(40):
        traces = (f"id-{n:03}".encode(), f"kind-{n:03}".encode(), np.float64(1000.5 + n).tobytes())
        assert [trace in stored for trace in traces] == [f"id-{n:03}" in used] * 3
    exported = data({"name": "exported", "root": tmp_path / "out"}, split=None, pipeline="auto")
    assert [batch["index"].tolist() for batch in exported.test_dataloader()] == [
        batch["index"].tolist() for batch in dm.test_dataloader()
    ]
