"""Hugging Face data, DataFrames, JSON arrays, zips, labels in names, mapped classes and the user's own file types."""

import functools
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from support import annotated
from support.annotated import by_key, unchanged, whole, write
from support.common import assert_same, epoch, module, noise, ready, save_image
from support.containers import encoded
from support.training import quiet_trainer

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import ConfigError, LazyDataWarning, SourceError, UnreadableError
from lightning_lazydata.sources import Arrays, ImageFolder, Lines, Table, base
from lightning_lazydata.sources.table import parquet

NAMES = ["tulip", "daisy", "rose"]


@pytest.fixture
def settled(monkeypatch):
    """New files get stamps at once."""
    monkeypatch.setattr(base, "SETTLED_NS", 0)


def flowers(seeds, column="image", labelled=True):
    import datasets

    features = datasets.Features({column: datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    pictures = [{"bytes": encoded(noise(seed)), "path": None} for seed in seeds]
    labels = [seed % 3 if labelled else -1 for seed in seeds]
    return datasets.Dataset.from_dict({column: pictures, "label": labels}, features)


def shards(folder):
    parts = {"train-0": range(5), "train-1": range(5, 9), "validation-0": range(9, 11), "test-0": range(11, 13)}
    for name, seeds in parts.items():
        flowers(seeds, labelled=name != "test-0").to_parquet(folder / f"{name}.parquet", batch_size=2)
    return folder


def pixels(sample):
    return sample["image"].permute(1, 2, 0).numpy()


def test_parquet_shards_give_their_images_class_names_and_splits(tmp_path):
    root = shards(tmp_path / "data")
    dm = whole({"name": "table", "root": root / "train-*.parquet", "image": "image", "label": "label"})
    assert dm.classes == NAMES and list(dm.keys())[4:6] == ["train-0.parquet:4", "train-1.parquet:0"]
    for seed, sample in enumerate(by_key(dm).values()):
        assert np.array_equal(pixels(sample), noise(seed)) and sample["label"] == seed % 3
    dm = unchanged({"name": "table", "root": root})
    assert [len(dm.keys(split)) for split in ("train", "val", "test")] == [9, 2, 2] and dm.classes == NAMES
    assert "label" not in dm.dataset("test")[0]
    expected = epoch(Table(root), storage="none")
    assert_same(epoch(Table(root), storage="none", num_workers=2, multiprocessing_context="fork"), expected)
    assert_same(epoch(Table(root), executor=2), expected)


def test_a_warm_start_on_parquet_reads_only_the_spot_checks(tmp_path, monkeypatch, caplog, settled):
    root, rows, read = shards(tmp_path / "data"), [], parquet.read_embedded
    ready(Table(root))
    monkeypatch.setattr(parquet, "read_embedded", lambda *arguments: rows.append(arguments) or read(*arguments))
    ready(Table(root))
    assert len(rows) <= 3
    flowers([5, 6, 7, 99]).to_parquet(root / "train-1.parquet")
    ready(Table(root))
    assert "reusing 12 samples; 1 changed" in caplog.text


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
    assert np.array_equal(pixels(sample := by_key(dm)["a.png"]), noise(0))
    assert np.array_equal(sample["mask"], mask) and dm.num_classes == 4


def reviews():
    import datasets

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [2, 1]}, features)


def test_one_parquet_file_of_text_keeps_its_numbered_classes(tmp_path, caplog):
    reviews().to_parquet(tmp_path / "t.parquet")
    assert Table(tmp_path / "t.parquet", text="text", label="label").scan().classes == ["1", "2"]
    assert "data.source.classes: tulip, daisy, rose" in caplog.text
    for root, classes in (("t.parquet*", None), ("t.parquet", NAMES), ("t.parquet", {"tulip": "tulip", "*": "*"})):
        index = Table(tmp_path / root, text="text", label="label", classes=classes).scan()
        assert (index.classes, index.columns["label"].tolist()) == (NAMES, [2, 1])


def test_parquet_shards_of_several_splits_are_never_pooled(tmp_path):
    shutil.copy(shards(tmp_path) / "test-0.parquet", tmp_path / "unsupervised-0.parquet")
    with pytest.raises(SourceError, match=r"unsupervised-0\.parquet beside files that are named for splits"):
        Table(tmp_path).scan()
    assert Table(tmp_path / "[tv][ea]*.parquet").scan().meta.splits == ["test", "val"]


def test_a_damaged_shard_is_named(tmp_path):
    write(shards(tmp_path) / "train-1.parquet", "no table")
    with pytest.raises(SourceError, match=r"train-1\.parquet cannot be read"):
        Table(tmp_path).scan()


def test_a_hugging_face_dataset_gives_its_class_names_and_splits():
    import datasets

    assert whole(flowers(range(2))).classes == NAMES
    sets = datasets.DatasetDict(train=flowers(range(6), "img"), validation=flowers(range(6, 8), "img"))
    for source in (sets, {"name": "dataset", "dataset": sets, "color": "rgb"}):
        dm = unchanged(source)
        assert dm.classes == NAMES and list(dm.labels("val")) == [0, 1]
        assert np.array_equal(pixels(dm.dataset("val")[1]), noise(7))
    sample = (dm := whole(reviews())).dataset("train")[0]
    assert (sample["text"], dm.classes[sample["label"]]) == ("good", "rose")
    with pytest.raises(ConfigError, match="'unsupervised', which is not train, val or test"):
        module(datasets.DatasetDict(sets, unsupervised=sets["train"]))


def test_beside_numbered_classes_a_hugging_face_dataset_matches_by_its_ids():
    other = torch.utils.data.Subset([(noise(seed), 2 - seed) for seed in range(3)], range(3))
    dm = unchanged({"train": flowers(range(3)), "val": other})
    assert (dm.classes, list(dm.labels("train")), list(dm.labels("val"))) == (["0", "1", "2"], [0, 1, 2], [2, 1, 0])
    assert whole([flowers(range(2)), other]).classes == ["0", "1", "2"]


def test_a_model_that_knew_its_classes_by_their_ids_takes_their_names():
    dm = whole(flowers(range(3)))
    for ids in (["0", "1", "2"], ["0", "1"]):
        dm.load_state_dict(dm.state_dict() | {"classes": ids})
        assert dm.classes == NAMES
    for others in (["0", "2"], ["0", "1", "2", "3"]):
        with pytest.raises(ConfigError, match="not those that the model was trained on"):
            dm.load_state_dict(dm.state_dict() | {"classes": others})


def test_a_dataframe_or_a_json_array_reads_as_its_csv_does(tmp_path, monkeypatch):
    source = annotated.write_table(tmp_path)
    monkeypatch.chdir(tmp_path)
    frame = pandas.read_csv("train.csv", dtype={"id": str, "species": "category"})
    write(tmp_path / "t.json", json.dumps(frame.to_dict("records"), indent=1))
    write(tmp_path / "lines.json", frame.to_json(orient="records", lines=True))
    frame["notes"] = [Path("a"), 1, None, "b"] * 5
    expected = epoch(source, as_dict=True)
    for root in (frame, frame.set_index("id"), pyarrow.table(frame.drop(columns="notes")), "t.json", "lines.json"):
        assert_same(epoch({**source, "root": root}, as_dict=True), expected)
    for bare in (frame, {"train": frame}, [frame], pyarrow.table({"a": [1]})):
        with pytest.raises(ConfigError, match="'root': frame"):
            module(bare)


def test_a_subclass_may_take_a_dataframe():
    class Mine(LazyDataModule):
        def __init__(self, frame):
            super().__init__({"name": "table", "root": frame, "features": ["x"], "label": "y"}, seed=3)

    dm = Mine(pandas.DataFrame({"x": [1.5] * 4, "y": list("abab")}))
    assert (dm.classes, dm.hparams["seed"]) == (["a", "b"], 3)


def test_an_edited_dataframe_is_noticed_and_its_checkpoint_is_plain(tmp_path):
    from support.containers import Whole

    for value in (1.5, 2.5):
        frame = pandas.DataFrame({"x": [value] * 4, "y": list("abab")})
        dm = whole({"name": "table", "root": frame, "features": ["x"], "label": "y"}, as_dict=False)
        assert dm.dataset("train")[0][0].tolist() == [value]
    (trainer := quiet_trainer(max_epochs=1)).fit(Whole(), dm)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert b"pandas" not in (tmp_path / "a.ckpt").read_bytes()


@pytest.mark.parametrize("top", ["", "flowers/", "2024\\flowers\\", "../flowers/", "/"])
def test_a_zip_reads_as_its_folder_does(tmp_path, photos, top):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("README.txt", "meta/notes.txt", "__MACOSX/cat/._a.jpg", f"{top}cat/.a.jpg"):
            archive.writestr(name, "no image")
        for file in sorted(photos.rglob("*.jpg"), reverse=True):
            archive.writestr(f"{top}{file.relative_to(photos).as_posix()}", file.read_bytes())
    assert list(module(path).keys()) == list(module(photos).keys())
    assert_same(epoch(path, storage="none", num_workers=2, multiprocessing_context="fork"), epoch(photos))


def test_a_zip_keeps_its_splits_and_names_a_damaged_member(tmp_path):
    for name in ("train/a/0.png", "train/é/0.png", "val/a/0.png"):
        save_image(tmp_path / "d" / name, noise(0))
    path = Path(shutil.make_archive(tmp_path / "d", "zip", tmp_path, "d"))
    dm = unchanged(path)
    assert (dm.classes, list(dm.keys("val"))) == (["a", "é"], ["val/a/0.png"])
    data = bytearray(path.read_bytes())
    data[data.index(b"val/a/0.png") + 200] ^= 1
    with pytest.raises(UnreadableError, match=r"val/a/0\.png.*cannot be unpacked"):
        unchanged(write(tmp_path / "damaged.zip", bytes(data)), storage="memmap")


def test_a_zip_with_two_files_of_one_name_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for seed, name in enumerate(("a/0.png", "./a/0.png")):
            archive.writestr(name, encoded(noise(seed)))
    with pytest.raises(SourceError, match=r"two different files named \./a/0\.png"):
        ImageFolder(tmp_path / "a.zip").scan()


def test_labels_come_from_file_names(tmp_path):
    for name in ("train/n10_a.png", "train/x/n02_b.png", "train/n10_c.png", "val/n02_d.png", "test/1.png"):
        save_image(tmp_path / name, noise(0))
    index = ImageFolder(tmp_path, label=r"(n\d+)_").scan()
    assert index.classes == ["n02", "n10"] and index.columns["label"].tolist() == [1, 1, 0, 0, -1]
    with pytest.raises(SourceError, match=r"finds no class in the name of train/n10_c\.png"):
        ImageFolder(tmp_path, label=r"(n\d+)_[abd]").scan()


def test_classes_may_be_a_file_of_names(tmp_path, photos):
    with pytest.raises(ConfigError, match=r"n\.txt is empty"):
        module({"root": photos, "classes": write(tmp_path / "n.txt", "\n")})
    assert (
        module({"root": photos, "classes": write(tmp_path / "n.txt", "\ufefffox\r\ndog\n\ncat\n")}).classes[0] == "fox"
    )


def test_a_mapping_merges_renames_and_selects_classes(tmp_path, photos):
    classes = {"fox": "wild", "cat": "tame", "dog": "tame"}
    assert np.bincount(ImageFolder(photos, classes=classes).scan().columns["label"]).tolist() == [20, 40]
    index = ImageFolder(photos, classes={"dog": "*", "*": None}).scan()
    assert index.classes == ["dog"] and {key[:3] for key in index.keys} == {"dog"}
    with pytest.raises(SourceError, match=r"'cat', 'dog', which the mapping.*'\*': null"):
        ImageFolder(photos, classes={"fox": "wild"}).scan()
    with pytest.warns(LazyDataWarning, match="no class 'fax'.*Did you mean 'fox'"):
        ImageFolder(photos, classes={"fax": None, "*": "*"}).scan()
    index = Arrays(features=np.ones((3, 1)), label=[2, 1, 5], classes={5: "a", 1: None, 2: "b"}).scan()
    assert (list(index.keys), index.columns["label"].tolist()) == (["0", "2"], [1, 0])
    dm = whole(Lines(write(tmp_path / "t.tsv", "a\tx\nb\ty\nc\tz\n"), classes={"b": None, "*": "*"}))
    assert [(sample["text"], sample["label"]) for sample in by_key(dm).values()] == [("x", 0), ("z", 1)]


def test_a_mapping_merges_tags_and_a_name_that_only_val_has(tmp_path):
    path = write(tmp_path / "t.csv", "x,y,s\n1,a b,train\n2,c,train\n3,B,val\n")
    classes = {"B": "b", "c": None, "*": "*"}
    index = Table(path, features=["x"], label="y", label_separator=" ", split="s", classes=classes).scan()
    assert (index.classes, index.columns["label"].tolist()) == (["b", "a"], [[1, 1], [0, 0], [1, 0]])


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_a_mapping_merges_and_drops_boxes(tmp_path, kind):
    source = getattr(annotated, f"write_{kind}")(tmp_path / "d", 6)
    before = by_key(whole(source, storage="memmap"))
    dm = whole({**source, "classes": {"dog": None, "*": "animal"}}, storage="memmap")
    assert dm.classes == ["background", "animal"]
    for key, sample in by_key(dm).items():
        assert sample["boxes"].tolist() == before[key]["boxes"][before[key]["labels"] != 2].tolist()
        assert set(sample["labels"].tolist()) <= {1}


def read_raw(path, scale=1):
    with open(Path(path).with_name("reads"), "a") as log:
        log.write(".")
    return np.fromfile(path, np.uint8).reshape(40, 48, -1) // scale


def test_a_loader_reads_each_file_once_until_it_or_the_file_changes(tmp_path, caplog, settled):
    for seed in range(12):
        write(tmp_path / f"d/a/{seed:02d}.RAW", noise(seed).tobytes())
    source, reads = {"root": tmp_path / "d", "extensions": [".raw"], "loader": read_raw}, tmp_path / "d/a/reads"
    assert np.array_equal(pixels(whole(source, storage="memmap").dataset("train")[3]), noise(3))
    reads.write_text("")
    whole(source, storage="memmap")
    assert len(reads.read_text()) <= 3
    write(tmp_path / "d/a/03.RAW", noise(99).tobytes())
    assert np.array_equal(pixels(whole(source, storage="memmap").dataset("train")[3]), noise(99))
    assert "reusing 11 samples; 1 changed" in caplog.text
    halved = {"_target_": f"{__name__}.read_raw", "scale": 2}
    assert np.array_equal(
        pixels(whole({**source, "loader": halved}, storage="memmap").dataset("train")[0]), noise(0) // 2
    )
    assert "rebuilding: source.loader" in caplog.text
    write(tmp_path / "d/a/03.RAW", b"short")
    with pytest.raises(UnreadableError, match=r"a/03\.RAW.*loader raised ValueError"):
        whole(source, storage="memmap")


def test_sources_with_two_loaders_do_not_share_records(tmp_path):
    write(tmp_path / "d/a/0.raw", noise(0).tobytes())
    one, two = (
        ImageFolder(tmp_path / "d", extensions="raw", loader=functools.partial(read_raw, scale=n)) for n in (1, 2)
    )
    dm = unchanged({"train": one, "val": two}, storage="memmap")
    assert np.array_equal(pixels(dm.dataset("train")[0]) // 2, pixels(dm.dataset("val")[0]))


@pytest.mark.parametrize("extension", [".npy", ".img.gz"])
@pytest.mark.parametrize("kind", ["segmentation", "table", "coco", "voc", "yolo"])
def test_arrays_and_own_file_types_read_as_image_files_do(tmp_path, kind, extension):
    source = getattr(annotated, f"write_{kind}")(root := tmp_path / "d", 4)
    expected = list(by_key(whole(source)).values())
    for file in list(root.rglob("*.png")):
        with open(file.with_name(file.stem + extension), "wb") as saved:
            np.save(saved, np.asarray(Image.open(file)))
        file.unlink()
    if kind == "coco":
        write(root / "annotations.json", (root / "annotations.json").read_text().replace(".png", extension))
    source |= {"image": "images/{id}"} if kind == "table" else {}
    if extension != ".npy":
        source |= {"extensions": [extension], "loader": np.load}
        source |= {"mask_loader": np.load} if kind == "segmentation" else {}
    assert_same(list(by_key(whole(source, storage="memmap")).values()), expected)


def test_npy_files_are_images_only_where_there_are_no_others(tmp_path):
    (tmp_path / "d/a").mkdir(parents=True)
    np.save(tmp_path / "d/a/0.npy", bands := np.arange(5 * 8 * 9, dtype=np.int16).reshape(5, 8, 9))
    assert np.array_equal(whole({"root": tmp_path / "d", "color": "unchanged"}).dataset("train")[0]["image"], bands)
    save_image(tmp_path / "d/a/0.png", noise(0))
    assert list(ImageFolder(tmp_path / "d").scan().keys) == ["a/0.png"]


def test_single_files_are_read_with_the_sources_loader_and_bands(tmp_path):
    path = write(tmp_path / "d/a/0.raw", noise(0).tobytes())
    dm = whole(
        {"train": ImageFolder(tmp_path / "d", extensions="raw", loader=read_raw, bands=[2, 1, 0]), "predict": path}
    )
    assert np.array_equal(pixels(dm.dataset("predict")[0]), noise(0)[:, :, ::-1])
    assert_same(dm.transform(path), dm.dataset("predict")[0]["image"])
