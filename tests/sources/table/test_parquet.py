"""Parquet files and shards, as Hugging Face writes them."""

import functools
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support.annotated import by_key, pixels_of, unchanged, whole, write
from support.common import assert_same, epoch, noise, ready, save_image
from support.containers import encoded
from support.hugging_face import NAMES, flowers, reviews

from lightning_lazydata.errors import SourceError, UnreadableError
from lightning_lazydata.sources import Table
from lightning_lazydata.sources.table import parquet


def shards(folder):
    parts = {"train-0": range(5), "train-1": range(5, 9), "validation-0": range(9, 11), "test-0": range(11, 13)}
    for name, seeds in parts.items():
        flowers(seeds, labelled=name != "test-0").to_parquet(folder / f"{name}.parquet", batch_size=2)
    return folder


@pytest.mark.slow
def test_parquet_shards_give_their_images_class_names_and_splits(tmp_path):
    root = shards(tmp_path / "data")
    dm = whole({"name": "table", "root": root / "train-*.parquet", "image": "image", "label": "label"})
    assert dm.classes == NAMES and list(dm.keys())[4:6] == ["train-0.parquet:4", "train-1.parquet:0"]
    for seed, sample in enumerate(by_key(dm).values()):
        assert np.array_equal(pixels_of(sample), noise(seed)) and sample["label"] == seed % 3
    dm = unchanged({"name": "table", "root": root})
    assert [len(dm.keys(split)) for split in ("train", "val", "test")] == [9, 2, 2] and dm.classes == NAMES
    assert "label" not in dm.dataset("test")[0]
    expected = epoch(Table(root), storage="none")
    assert_same(epoch(Table(root), storage="none", num_workers=2, multiprocessing_context="fork"), expected)
    assert_same(epoch(Table(root), executor=2), expected)


@pytest.mark.slow
def test_a_warm_start_on_parquet_reads_only_the_spot_checks(tmp_path, monkeypatch, caplog, settled):
    root, rows, read = shards(tmp_path / "data"), [], parquet.read_embedded
    ready(Table(root))
    monkeypatch.setattr(parquet, "read_embedded", lambda *arguments: rows.append(arguments) or read(*arguments))
    ready(Table(root))
    assert len(rows) <= 3
    flowers([5, 6, 7, 99]).to_parquet(root / "train-1.parquet")
    ready(Table(root))
    assert "reusing 12 samples; 1 changed" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("group", [50, None], ids=["small groups", "one group"])
def test_a_larger_parquet_file_is_read_in_the_same_memory(tmp_path, monkeypatch, group):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 100)

    def held(count):
        pictures = [encoded(noise(seed)) for seed in range(count)]
        path = tmp_path / f"{count}.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"jpg": pictures}), path, row_group_size=group)
        source, most = Table(path), 0
        index = source.scan()
        for row in range(count):
            assert source.read(index.row(row))["image"].data == pictures[row]
            most = max(most, pyarrow.total_allocated_bytes())
        return most

    assert held(2000) < held(200) + 2_000_000


def test_parquet_may_embed_masks_or_hold_only_paths(tmp_path):
    mask = noise(1)[:, :, 0] % 4
    save_image(tmp_path / "a.png", noise(0))
    kind = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    columns = {
        "image": pyarrow.array([{"bytes": None, "path": "/old/a.png"}], kind),
        "annotation": pyarrow.array([{"bytes": encoded(mask), "path": "a.png"}], kind),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    dm = whole(Table(tmp_path / "t.parquet", image="image", mask="annotation"))
    assert np.array_equal(pixels_of(sample := by_key(dm)["a.png"]), noise(0))
    assert np.array_equal(sample["mask"], mask) and dm.num_classes == 4


def test_one_parquet_file_gives_its_class_names_unless_its_ids_are_asked_for(tmp_path):
    reviews().to_parquet(tmp_path / "t.parquet")
    table = functools.partial(Table, tmp_path / "t.parquet", text="text", label="label")
    for source in (table(classes=[1, 2]), table().for_trained(["1", "2"])):
        assert (source.scan().classes, source.scan().columns["label"].tolist()) == (["1", "2"], [1, 0])
    (dm := whole(table())).load_state_dict(whole(table(classes=[1, 2])).state_dict())
    assert (dm.classes, list(dm.labels("train"))) == (["1", "2"], [1, 0])
    assert table().for_trained(NAMES).scan().classes == NAMES
    for root, classes in (("t.parquet", None), ("t.parquet", NAMES), ("t.parquet", {"tulip": "tulip", "*": "*"})):
        index = Table(tmp_path / root, text="text", label="label", classes=classes).scan()
        assert (index.classes, index.columns["label"].tolist()) == (NAMES, [2, 1])


@pytest.mark.slow
def test_parquet_shards_of_several_splits_are_never_pooled(tmp_path):
    shutil.copy(shards(tmp_path) / "test-0.parquet", tmp_path / "unsupervised-0.parquet")
    with pytest.raises(SourceError, match=r"unsupervised-0\.parquet beside files that are named for splits"):
        Table(tmp_path).scan()
    assert Table(tmp_path / "[tv][ea]*.parquet").scan().meta.splits == ["test", "val"]


@pytest.mark.parametrize("option", ["image", "text"])
def test_a_giant_cell_is_refused_before_it_is_read(tmp_path, monkeypatch, option):
    monkeypatch.setattr(parquet, "_MOST_CELL_BYTES", 1_000_000)
    cells = pyarrow.array(["a", "b", "c", "d" * 4_000_000], pyarrow.binary() if option == "image" else None)
    pyarrow.parquet.write_table(pyarrow.table({"x": cells}), tmp_path / "t.parquet", 2, compression="zstd")
    with pytest.raises(SourceError, match=r"rows 3 to 4: x unpacks from .* to 4 MB, over the limit"):
        Table(tmp_path / "t.parquet", **{option: "x"}).scan()


def test_a_giant_image_that_is_found_only_by_reading_spoils_no_other_row(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MOST_CELL_BYTES", 1_000_000)
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 100_000)
    cells = [encoded(noise(0)), encoded(noise(1, 700, 700)), encoded(noise(2))]
    pyarrow.parquet.write_table(pyarrow.table({"x": cells}), tmp_path / "t.parquet")
    with pytest.raises(UnreadableError, match=r"(?s)^1 sample .*t\.parquet:1: .*over the limit of 1 MB"):
        whole(Table(tmp_path / "t.parquet"), storage="memmap")


def test_a_damaged_shard_is_named(tmp_path):
    write(shards(tmp_path) / "train-1.parquet", "no table")
    with pytest.raises(SourceError, match=r"train-1\.parquet cannot be read"):
        Table(tmp_path).scan()


@pytest.mark.parametrize("in_file", [True, False])
def test_a_column_of_binary_views_holds_images(tmp_path, in_file):
    images = pyarrow.array([encoded(noise(0)), encoded(noise(1))], pyarrow.binary_view())
    table = pyarrow.table({"image": images, "kind": pyarrow.array(["a", "b"], pyarrow.string_view())})
    if in_file:
        pytest.importorskip("pyarrow", "21", reason="earlier versions cannot write views to Parquet")
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    dm = whole({"name": "table", "root": tmp_path / "a.parquet" if in_file else table, "label": "kind"})
    assert np.array_equal([pixels_of(sample) for sample in by_key(dm).values()], [noise(0), noise(1)])
