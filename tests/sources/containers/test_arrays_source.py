import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from support.annotated import whole
from support.common import ready
from support.containers import column, pixels, served

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError
from lightning_lazydata.sources import Arrays

IMAGES, LABELS = pixels(6), np.array([0, 1, 2, 0, 1, 2])


def saved(folder, form, images=IMAGES, labels=LABELS):
    """The arrays in one of the forms that people have them in."""
    if form in ("memory", "tensors", "lists"):
        convert = {"memory": np.asarray, "tensors": torch.from_numpy, "lists": list}[form]
        return {"name": "arrays", "image": convert(images), "label": convert(labels)}
    if form in ("npy", "fortran", "memmap"):
        np.save(folder / "x.npy", np.asfortranarray(images) if form == "fortran" else images)
        np.save(folder / "y.npy", labels)
        image = np.load(folder / "x.npy", mmap_mode="r") if form == "memmap" else "x.npy"
        return {"name": "arrays", "root": folder, "image": image, "label": "y.npy"}
    if form.startswith("savez"):
        getattr(np, form)(folder / "data.npz", y=labels, x=images)
        return {"name": "arrays", "root": folder / "data.npz", "image": "x", "label": "y"}
    with h5py.File(folder / "data.h5", "w", userblock_size=512 if form == "userblock" else None) as file:
        file.create_dataset("set/x", data=images, compression="gzip" if form == "gzip" else None)
        file["y"] = labels
    return {"name": "arrays", "root": folder / "data.h5", "image": "set/x", "label": "y"}


FILES = ["npy", "fortran", "memmap", "savez", "savez_compressed", "hdf5", "userblock", "gzip"]


def test_the_real_hdf5_file_gives_what_h5py_reads(real_data):
    path = real_data / "containers" / "test_catvnoncat.h5"
    source = {"name": "arrays", "root": path, "image": "test_set_x", "label": "test_set_y"}
    dm = served(source | {"classes": ["non-cat", "cat"]}, storage="memmap")
    with h5py.File(path) as file:
        np.testing.assert_array_equal(column(dm, "image"), file["test_set_x"])
        assert dm.labels("train") == file["test_set_y"][:].tolist()
    assert (dm.classes, sum(dm.labels())) == (["non-cat", "cat"], 33)
    with pytest.raises(SourceError, match=r"test_set_x\) has 50, data.source.label .*list_classes\) has 2"):
        served(source | {"label": "list_classes"})


@pytest.mark.parametrize("form", ["memory", "tensors", "lists", *FILES])
def test_every_form_gives_the_same_samples(tmp_path, form):
    dm = served(saved(tmp_path, form))
    np.testing.assert_array_equal(column(dm, "image"), IMAGES)
    assert (dm.labels(), dm.classes) == (LABELS.tolist(), ["0", "1", "2"])


@pytest.mark.parametrize("form", [form for form in FILES if form != "fortran"])
def test_a_file_is_neither_loaded_nor_pickled_whole(tmp_path, form):
    images = np.zeros((1000, 128, 128), np.uint8)
    options = saved(tmp_path, form, images, np.arange(1000) % 2)
    tracemalloc.start()
    source = Arrays(**{name: value for name, value in options.items() if name != "name"})
    source.read(source.scan().row(500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 3
    assert len(pickle.dumps(source)) < 2000


def test_rows_that_share_chunks_are_inflated_once(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=np.ones((300, 8, 8), np.uint8), compression="gzip", chunks=(100, 4, 4))
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda self, rows: reads.append(rows) or read(self, rows))
    source = Arrays(tmp_path / "data.h5", image="x")
    assert sum(source.read({"key": key})["image"].sum() for key in source.scan().keys) == 300 * 64
    assert len(reads) <= 3


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
@pytest.mark.parametrize("first", [True, False])
def test_either_channel_order_and_any_count(channels, first):
    images = np.random.default_rng(0).integers(0, 256, (3, 9, 9 if channels > 4 else 7, channels), np.uint8)
    dm = served({"name": "arrays", "image": images.transpose(0, 3, 1, 2) if first else images})
    np.testing.assert_array_equal(column(dm, "image"), images)


def test_a_shape_that_does_not_tell_the_channel_order_asks_for_it():
    source = {"name": "arrays", "image": np.zeros((3, 13, 20, 30), np.uint8)}
    with pytest.raises(SourceError, match=r"Set data.source.channels to first or last"):
        served(source)
    assert served(source | {"channels": "first"}).fields["image"].shape == (13, 20, 30)
    assert served(source | {"channels": "last"}).fields["image"].shape == (30, 13, 20)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i1", ">i2", "i4", "u4", "i8", "f2", "f4", ">f8", "?"])
def test_any_numeric_dtype_reaches_the_batch_as_float32(tmp_path, dtype):
    white = {"u1": 255, "u2": 65535, ">u2": 65535}.get(dtype, 1)
    # Other dtypes are not scaled, and are refused if they are far from 0-1.
    images = (IMAGES[..., 0] % (100 if white > 1 else 10)).astype(dtype)
    dm = ready(saved(tmp_path, "hdf5", images), pipeline="auto", split={"val": 0, "test": 0}, shuffle=False)
    batch, _ = next(iter(dm.train_dataloader()))
    assert batch.dtype == torch.float32
    np.testing.assert_allclose(batch[:, 0], images.astype(float) / white, rtol=1e-6)


@pytest.mark.parametrize(
    ("given", "classes", "labels", "names"),
    [
        (LABELS[:, None], None, [0, 1, 2, 0, 1, 2], ["0", "1", "2"]),
        (LABELS, ["a", "b", "c", "d"], [0, 1, 2, 0, 1, 2], ["a", "b", "c", "d"]),
        (LABELS * 4 + 1, [9, 5, 1], [2, 1, 0, 2, 1, 0], ["9", "5", "1"]),
        (LABELS > 0, None, [0, 1, 1, 0, 1, 1], ["0", "1"]),
        (np.array([b"no", b"NA", b"010"] * 2), None, [2, 1, 0, 2, 1, 0], ["010", "NA", "no"]),
        (np.array(["b", "é", "a"] * 2, h5py.string_dtype()), None, [1, 2, 0, 1, 2, 0], ["a", "b", "é"]),
        (LABELS / 2, None, [0, 0.5, 1, 0, 0.5, 1], []),
        (LABELS * 1.0, ["a", "b", "c"], [0, 1, 2, 0, 1, 2], ["a", "b", "c"]),
        (np.array([[1, 1], [0, 1]] * 3), None, [[1, 1], [0, 1]] * 3, ["0", "1"]),
    ],
)
def test_kinds_of_label(tmp_path, given, classes, labels, names):
    dm = served(saved(tmp_path, "hdf5", labels=given) | {"classes": classes})
    assert (dm.labels(), dm.classes) == (labels, names)


def test_masks_features_groups_and_extras():
    masks = IMAGES[..., :1].astype(np.int64) - 1
    extra = {"age": LABELS * 1.5, "site": np.array(list("abcdef"))}
    dm = served({"name": "arrays", "image": IMAGES, "mask": masks, "extra": extra}, storage="memmap")
    batch = next(iter(dm.dataloader("train")))
    assert batch["mask"].dtype == torch.int64
    np.testing.assert_array_equal(batch["mask"], masks[..., 0])
    assert (batch["age"].tolist(), batch["site"]) == ([0, 1.5, 3] * 2, list("abcdef"))

    source = {"name": "arrays", "features": np.eye(6), "label": LABELS, "group": np.arange(6) // 2}
    dm = served(source, split={"val": 2, "test": 0}, as_dict=False)
    features, _ = next(iter(dm.val_dataloader()))
    assert features.dtype == torch.float32
    assert features.argmax(1).tolist() in ([0, 1], [2, 3], [4, 5])


def test_the_user_may_hold_and_edit_the_hdf5_file_and_edits_are_noticed(tmp_path):
    source = saved(tmp_path, "gzip")
    dm = served(source, storage="memmap")
    with h5py.File(source["root"], "r+") as file:
        file["set/x"][2] = 7
    with h5py.File(source["root"]) as file:
        dm.prepare_data()
        assert (column(dm, "image")[2] == 7).all()
        assert (column(served({"name": "arrays", "image": file["set/x"]}), "image")[2] == 7).all()


def test_an_edit_behind_a_virtual_dataset_or_in_memory_is_noticed(tmp_path, settled):
    behind = saved(tmp_path, "hdf5")["root"]
    layout = h5py.VirtualLayout(IMAGES.shape, np.uint8)
    layout[:] = h5py.VirtualSource(str(behind), "set/x", IMAGES.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    for source in (Arrays(tmp_path / "virtual.h5", image="x"), Arrays(image=IMAGES)):
        assert not source.scan().columns["_stamp"].any()
        np.testing.assert_array_equal(source.read({"key": "3"})["image"], IMAGES[3])
    assert Arrays(behind, image="set/x").scan().columns["_stamp"].all()


@pytest.mark.parametrize("form", ["npy", "savez", "savez_compressed"])
def test_pickled_objects_are_refused(tmp_path, form):
    with pytest.raises(SourceError, match="pickled objects, which are never loaded"):
        served(saved(tmp_path, form, labels=np.array([{"a": 1}] * 6)))


@pytest.mark.parametrize(("form", "file"), [("npy", "x.npy"), ("savez", "data.npz"), ("hdf5", "data.h5")])
def test_a_file_that_is_cut_short_is_named(tmp_path, form, file):
    source = saved(tmp_path, form)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:20000])
    with pytest.raises(SourceError, match=file):
        served(source)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"image": "set/X"}, SourceError, r"no array 'set/X'. Did you mean 'set/x'"),
        ({"image": None}, ConfigError, "has: set/x, y"),
        ({"image": "y"}, SourceError, r"int64 of shape \(6,\)"),
        ({"label": "absent.npy"}, MissingFileError, r"data.source.label: .*absent.npy does not exist"),
        ({"label": LABELS - 2}, SourceError, "sample 0 has the label -2"),
        ({"label": LABELS * 10**12}, SourceError, "For regression, give floats"),
        ({"classes": ["a", "b"]}, SourceError, "has the label 2"),
        ({"image": [IMAGES[0], IMAGES[1, 1:]]}, ConfigError, "differ in shape"),
        ({"extra": {"image": "y"}}, ConfigError, "cannot have a field named 'image'"),
    ],
)
def test_bad_input_names_the_cause(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        served(saved(tmp_path, "hdf5") | change)


def test_hdf5_types_that_numpy_lacks_are_converted(tmp_path):
    bfloat16, twelve_bits = h5py.h5t.IEEE_F32LE.copy(), h5py.h5t.STD_I16LE.copy()
    bfloat16.set_fields(15, 7, 8, 0, 7)
    bfloat16.set_size(2)
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(2)
    rows = np.float32([[1, -2, 96], [0, 7, -8]])
    for kind in (bfloat16, twelve_bits):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((2, 3))))[:] = rows
        dataset = whole({"name": "arrays", "root": tmp_path / "a.h5", "features": "x"}).dataset("train")
        assert [dataset[row]["features"].tolist() for row in range(2)] == rows.tolist()


def test_a_virtual_dataset_with_a_missing_part_is_refused(tmp_path):
    layout = h5py.VirtualLayout((2, 3), "f4")
    for row, name in enumerate(("0.h5", "/another/machine/1.h5")):
        with h5py.File(tmp_path / f"{row}.h5", "w") as file:
            file["x"] = np.full(3, row + 1, "f4")
        layout[row] = h5py.VirtualSource(name, "x", (3,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    source = {"name": "arrays", "root": tmp_path / "all.h5", "features": "x"}
    assert whole(source).dataset("train")[1]["features"].tolist() == [2, 2, 2]
    (tmp_path / "1.h5").unlink()
    with pytest.raises(SourceError, match=r"machine/1\.h5:x cannot be found"):
        whole(source)
