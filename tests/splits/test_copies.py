"""Copies of held-out images and texts leave `train`, and finding them reads little."""

import io
import logging
import shutil

import numpy as np
import pytest
from support.common import draw_photos, noise, save_image
from support.containers import save_tar
from support.training import Recorder, data, quiet_trainer

from lightning_lazydata import Combined
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources import inputs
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


def test_a_few_pieces_of_each_file_are_read_once(tmp_path, bytes_read, settled):
    for number in range(10):
        save_image(tmp_path / "data" / "a" / f"{number}.bmp", noise(number, 200, 200))
    for _ in range(2):
        data(tmp_path / "data", split=SHARES).prepare_data()
    save_image(tmp_path / "data" / "a" / "00.bmp", noise(10, 200, 200))
    data(tmp_path / "data", split=SHARES).prepare_data()
    assert sum(bytes_read) == 11 * 3 * inputs.PIECE


def test_classes_and_fast_dev_run_hash_nothing(root, bytes_read):
    dm = data(root, split=SHARES)
    assert dm.classes == ["cat", "dog"]
    quiet_trainer(fast_dev_run=True).fit(Recorder(), dm)
    assert not bytes_read
    dm.keys("train")
    assert len(bytes_read) == 20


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
