"""Further images, maps and masks from tables, arrays, LMDB and tar shards; and volumes that are not declared."""

import albumentations as A
import numpy as np
import pandas
import pytest
import torch
from support.common import assert_same, module, noise, ready, save_image
from support.configs import from_hydra
from support.containers import as_plain, encoded, pixels, save_lmdb, save_tar, served
from support.dense import enlarged, write_changes, write_pairs
from support.pipelines import EVERYTHING_TRAINS, Samples
from torch.utils.data import IterableDataset, Subset
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.kernels import available
from lightning_lazydata.storage.parse import STORAGES

KINDS = {"after": "image", "depth": "map", "edges": "mask"}
MOVES = {"train": {"RandomCrop": {"height": 16, "width": 16}, "HorizontalFlip": {}}, "normalize": None}


def moved(source, **arguments):
    return served(source, **({"pipeline": MOVES, "kinds": KINDS, "storage": "memmap"} | arguments))


def assert_follow(batch, image="image"):
    red = batch[image][:, 0]
    assert red.shape[1:] == (16, 16)
    assert_same(batch["after"], ~batch[image])
    assert_same(batch["depth"], red[:, None] * 200.0)
    assert_same(batch["edges"], red.long())


@pytest.mark.slow
def test_a_tables_files_move_together_in_every_storage_and_an_export(tmp_path, caplog):
    source = write_changes(tmp_path / "data")
    (batch,) = (dm := moved(source)).train_dataloader()
    assert list(batch) == ["before", "mask", "after", "depth", "edges", "index"]
    assert_follow(batch, "before")
    assert_same(batch["mask"], batch["edges"] % 2)
    assert available.why_absent() or "train is compiled;" in caplog.text
    for storage in (*STORAGES, "none"):
        assert_same(list(moved(source, storage=storage).train_dataloader()), [batch])
    dm.export(tmp_path / "out")
    again = ready({"name": "exported", "root": tmp_path / "out"}, pipeline="auto", as_dict=True)
    assert_same(list(again.train_dataloader()), [batch])
    assert_follow(next(iter(moved(source, pipeline=Pipeline(normalize=None), patches=16).train_dataloader())), "before")


@pytest.mark.slow
def test_hydra_gives_two_images_and_a_mask_or_a_target(tmp_path):
    table = ["data/source=table", f"data.source.root={write_changes(tmp_path)['root']}", "data.pipeline.size=8"]
    (before, after), mask = from_hydra(
        tmp_path, *table, "data.source.image=[before,after]", "data.source.mask=change"
    ).dataset("train")[0]
    assert (before.shape, after.shape, mask.shape) == ((3, 8, 8), (3, 8, 8), (8, 8))
    image, depth = from_hydra(tmp_path, *table, "data.source.image=before", "data.source.target=depth").dataset("val")[
        0
    ]
    torch.testing.assert_close(depth, image[:1] * 255 * 200)


@pytest.mark.parametrize(
    ("image", "kinds", "names"),
    [
        (["before/{id}.png", "after/{id}"], None, ["image", "image_2"]),
        (["before"], None, ["image"]),
        ("before", {"before": "image", "after": "image"}, ["before", "after"]),
    ],
)
def test_the_names_of_a_tables_images(tmp_path, image, kinds, names):
    dm = served(write_changes(tmp_path, 1) | {"image": image, "mask": None}, kinds=kinds)
    assert list(dm.fields) == names


def test_joined_tables_must_start_with_the_same_image(tmp_path):
    source = write_changes(tmp_path, 1)
    with pytest.raises(LazyDataError, match="differ in the name of their first image"):
        served({"train": source, "val": source | {"image": ["after", "before"]}})


def test_parquet_may_hold_every_file_itself(tmp_path):
    source = write_changes(tmp_path)
    frame = pandas.read_csv(source["root"], index_col="id").map(lambda path: (tmp_path / path).read_bytes())
    frame.to_parquet(tmp_path / "t.parquet")
    assert_follow(next(iter(moved(source | {"root": tmp_path / "t.parquet"}).train_dataloader())), "before")


def test_a_change_to_any_file_of_a_sample_redoes_that_sample(tmp_path, caplog, settled):
    table, pairs = write_changes(tmp_path / "data"), write_pairs(tmp_path / "data", 6)
    np.save(tmp_path / "data/x.npy", images := pixels(6))
    np.save(tmp_path / "data/y.npy", images)
    arrays = {"name": "arrays", "root": tmp_path / "data", "image": "x.npy", "target": "y.npy"}

    def read():
        modules = moved(table), moved(pairs, kinds=None), moved(arrays, kinds=None)
        return [as_plain(list(dm.dataset("train", "eval"))) for dm in modules]

    before = read()
    for number, folder in enumerate(("after", "change", "depth", "edges")):
        save_image(tmp_path / f"data/{folder}/{number}.png", np.ones((40, 48), "u2" if folder == "depth" else "u1"))
    save_image(tmp_path / "data/large/000_hr.png", noise(0, 80, 96))
    np.save(tmp_path / "data/y.npy", pixels(6, edited=3))
    changed = [[at for at in range(6) if old[at] != new[at]] for old, new in zip(before, read(), strict=True)]
    assert changed == [[0, 1, 2, 3], [0], [3]]
    assert "reusing 2 samples; 4 changed" in caplog.text


def test_a_row_without_a_target_is_left_for_predict_and_so_is_a_table_without_the_column(tmp_path):
    write_changes(tmp_path)
    (tmp_path / "a.csv").write_text("before,depth\nbefore/0.png,depth/0.png\nbefore/1.png,\n")
    (tmp_path / "b.csv").write_text("before\nbefore/2.png\n")
    first, second = ({"name": "table", "root": tmp_path / name, "image": "before"} for name in ("a.csv", "b.csv"))
    dm = served(first | {"target": "depth"})
    assert (list(dm.keys("train")), list(dm.keys("predict"))) == (["before/0.png"], ["before/1.png"])
    dm = served({"train": first, "predict": second}, kinds={"depth": "map"})
    assert "depth" in dm.dataset("train")[0] and "depth" not in dm.dataset("predict")[0]


def test_rows_that_share_their_first_image_get_keys_of_their_own(tmp_path):
    for name in "abc":
        save_image(tmp_path / f"{name}.png", noise(ord(name)))
    (tmp_path / "t.csv").write_text("left,right,same\na.png,b.png,1\na.png,c.png,0\nb.png,c.png,0\n")
    dm = served({"name": "table", "root": tmp_path / "t.csv", "image": ["left", "right"], "label": "same"})
    assert list(dm.keys()) == ["a.png+b.png", "a.png+c.png", "b.png"]


@pytest.mark.parametrize(
    ("options", "kinds", "message"),
    [
        ({"image": ["before", "before"]}, None, "has 'before' twice"),
        ({"image": ["before", "afer"]}, None, r"data.source.image: .* no column 'afer'"),
        ({"target": "deep"}, None, r"data.source.target: .* no column 'deep'"),
        ({"target": "id"}, None, "nor does the target of any other row"),
        ({"extra": ["after"]}, None, "extra cannot have 'after'"),
        ({}, {"edges": "keypoints"}, "a table cannot hold"),
        ({}, {"deep": "map"}, "data.kinds has 'deep'"),
    ],
)
def test_a_wrong_column_is_named(tmp_path, options, kinds, message):
    with pytest.raises(LazyDataError, match=message):
        list(served(write_changes(tmp_path, 1) | options, kinds=kinds).train_dataloader())


def test_an_extra_named_target_is_still_a_plain_value(tmp_path):
    (tmp_path / "t.csv").write_text("x,target\n1.5,7\n")
    table = {"name": "table", "root": tmp_path / "t.csv", "features": ["x"], "extra": ["target"]}
    for source in (table, {"name": "arrays", "image": pixels(1), "extra": {"target": [7]}}):
        assert served(source).dataset("train")[0]["target"] == 7


def further(image):
    return {"after": ~image, "depth": image[..., 0].astype(np.uint16) * 200, "edges": image[..., 0]}


def test_extra_arrays_take_their_kinds_and_a_target_keeps_its_scale():
    images = pixels(4)
    extra = further(images) | {"after": ~images.transpose(0, 3, 1, 2), "weight": np.arange(4.0)}
    source = {"name": "arrays", "image": images, "target": np.stack(list(map(enlarged, images))), "extra": extra}
    (batch,) = moved(source).train_dataloader()
    assert_follow(batch)
    assert_same(batch["target"][..., ::2, ::2], batch["image"] / 255)
    assert_same(batch["weight"], batch["index"].float())


def test_an_extra_array_of_landmarks_follows_a_flip():
    source = {"name": "arrays", "image": pixels(1), "extra": {"landmarks": [[[1, 2], [30, 4]]]}}
    dm = served(source, kinds={"landmarks": "keypoints"}, pipeline=Pipeline(train=[A.HorizontalFlip(p=1)]))
    assert next(iter(dm.train_dataloader()))["landmarks"].tolist() == [[[46, 2], [17, 4]]]


@pytest.mark.parametrize("form", ["PNG", "npy"])
@pytest.mark.parametrize("name", ["lmdb", "webdataset"])
def test_the_extras_of_records_take_their_kinds(tmp_path, name, form):
    members = {
        f"{number}.{field}": encoded(array, form)
        for number, image in enumerate(pixels(3))
        for field, array in {"png": image, **further(image)}.items()
    }
    root = (save_lmdb if name == "lmdb" else save_tar)(tmp_path / "data", members)
    start = "{index}." if name == "lmdb" else ""
    source = {"name": name, "root": root, "image": f"{start}png", "extra": {field: start + field for field in KINDS}}
    assert_follow(next(iter(moved(source).train_dataloader())))
    with pytest.raises(LazyDataError, match="not UTF-8 text"):
        served(source)


VOLUME, CLIP = np.zeros((6, 8, 10), np.uint8), np.zeros((6, 8, 10, 3), np.uint8)


class Items(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("wrap", [Samples, Items, lambda items: Subset(items, [0])], ids=["own", "stream", "dataset"])
@pytest.mark.parametrize(
    "sample",
    [
        {"image": CLIP},
        {"image": CLIP[0], "depth": CLIP},
        {"image": CLIP[0], "edges": CLIP},
    ],
)
def test_an_undeclared_fourth_axis_is_refused(wrap, sample):
    kinds = {name: KINDS[name] for name in sample if name in KINDS}
    with pytest.raises(LazyDataError, match=r"set data\.kinds=\{image: volume"):
        list(module(wrap([sample]), pipeline="plain", kinds=kinds, split=EVERYTHING_TRAINS).train_dataloader())


@pytest.mark.parametrize("stage", ["fixed", "train"])
@pytest.mark.parametrize(
    "step", [A.Resize(4, 4), A.HorizontalFlip(p=1), v2.Resize((4, 4))], ids=lambda s: type(s).__name__
)
def test_an_undeclared_fourth_axis_is_refused_whatever_a_library_makes_of_it(stage, step):
    sample = {"image": CLIP}
    with pytest.raises(LazyDataError, match=r"set data\.kinds=\{image: volume"):
        list(
            module(Samples([sample]), pipeline=Pipeline(**{stage: [step]}), split=EVERYTHING_TRAINS).train_dataloader()
        )


def as_it_is(sample):
    return sample


def second_frame(sample):
    return {name: value[1] if name in ("image", "mask") else value for name, value in sample.items()}


@pytest.mark.parametrize("stages", [["fixed"], ["train", "eval"]])
def test_a_function_may_take_one_frame_of_a_clip(stages):
    clip = np.random.default_rng(0).integers(0, 256, CLIP.shape, np.uint8)
    pipeline = Pipeline(**dict.fromkeys(stages, (as_it_is, second_frame)), normalize=None)
    (images,) = module(Samples([{"image": clip}]), pipeline=pipeline, split=EVERYTHING_TRAINS).train_dataloader()
    assert_same(images[0], torch.from_numpy(clip[1]).permute(2, 0, 1))


def test_an_undeclared_fourth_axis_in_files_is_refused(tmp_path):
    (tmp_path / "clips/a").mkdir(parents=True)
    np.save(tmp_path / "clips/a/0.npy", CLIP)
    for source in (
        tmp_path / "clips",
        {"root": tmp_path / "clips", "loader": np.load},
        {"name": "arrays", "image": CLIP[None]},
        {"name": "arrays", "image": VOLUME[None], "mask": VOLUME[None], "channels": "first"},
        {"name": "webdataset", "root": save_tar(tmp_path / "a.tar", {"0.npy": encoded(CLIP, "npy")}), "image": "npy"},
    ):
        with pytest.raises(LazyDataError, match=r"set data\.kinds=\{image: volume"):
            served(source, storage="memmap")
