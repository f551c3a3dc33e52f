"""Data as other machines and tools write it is read rightly, or gets a message that gives the setting."""

import ast
import bz2
import contextlib
import json
import re
import tarfile
import warnings

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image
from support.annotated import by_key, unchanged, voc_xml, whole, write, write_coco, write_voc, write_yolo
from support.common import draw_photos, module, noise, save_image
from support.containers import encoded, save_tar

from lightning_lazydata.errors import ConfigError, LazyDataWarning, SourceError, UnreadableError
from lightning_lazydata.sources import Coco, Lines, Segmentation, Table, Voc, WebDataset, Yolo


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", LazyDataWarning)
        yield


def advice(message, option):
    """The value that a message says to give an option."""
    return {option: ast.literal_eval(re.search(rf"data\.source\.{option}=(\{{.*?\}}|\[.*?\]|'.*?')", str(message))[1])}


def images(root, *names):
    for seed, name in enumerate(names):
        save_image(root / name, noise(seed, 20, 40))
    return root


def splits_of(index):
    return {key: index.meta.splits[code] for key, code in zip(index.keys, index.columns["_split"], strict=True)}


@pytest.mark.parametrize(
    "folder",
    ["/content/nuts/images/train", r"C:\Users\me\train", "data/images/train", "http://host:80/up/3", "../../x"],
)
def test_paths_from_another_machine_are_found_by_their_ends(tmp_path, folder):
    keys = ["images/train/a b.png", "images/train/c.png"]
    root = images(tmp_path / "d", *keys)
    written = [f"{folder}/{name}" for name in ("a%20b.png?v=1" if "http" in folder else "a b.png", "c.png")]
    write(root / "labels/train/c.txt", "0 0.5 0.5 0.5 0.5")
    write(root / "train.txt", "\n".join(written))
    write(root / "data.yaml", "train: train.txt\nnames: [nut]")
    write(root / "t.csv", "\n".join(["path", *written]))
    write(root / "c.json", json.dumps({"images": [{"id": n, "file_name": p} for n, p in enumerate(written)]}))
    for source in (Yolo(root), Table(root / "t.csv", image="path"), Coco(root / "c.json")):
        assert list(source.scan().keys) == keys
    assert by_key(whole(Yolo(root)))[keys[1]]["boxes"].tolist() == [[10, 5, 30, 15]]
    assert list(module({"root": root, "classes": []}, split={"val": written[:1], "test": 0}).keys("val")) == keys[:1]


def test_a_link_in_a_tar_gives_the_member_that_it_names(tmp_path):
    save_tar(tmp_path / "a.tar", {"d/a.png": encoded(noise(0))})
    link = tarfile.TarInfo("d/b.png")
    link.type, link.linkname = tarfile.SYMTYPE, "a.png"
    with tarfile.open(tmp_path / "a.tar", "a") as tar:
        tar.addfile(link)
    assert np.array_equal(by_key(whole(WebDataset(tmp_path / "a.tar")))["d/b"]["image"].permute(1, 2, 0), noise(0))


def test_a_path_that_fits_two_files_is_refused(tmp_path):
    images(tmp_path, "a/1.png", "b/1.png")
    with pytest.raises(SourceError, match=r"/old/1\.png.*could be a/1\.png, b/1\.png"):
        Table(write(tmp_path / "t.csv", "path\n/old/1.png"), image="path").scan()
    with pytest.raises(ConfigError, match="several samples are named"):
        module(tmp_path, split={"val": ["/old/1.png"]}).keys("val")


@pytest.mark.parametrize("missing", ["/old/cats/2.png", "/old/foxes/1.png", "/old/val/dogs/2.png", "foxes/2.png"])
def test_a_missing_file_does_not_pass_for_another_of_its_name(tmp_path, missing):
    images(tmp_path, "cats/0.png", "train/dogs/1.png", "train/dogs/2.png")
    table = Table(write(tmp_path / "t.csv", f"path\n/old/train/dogs/1.png\n{missing}"), image="path")
    assert list(table.scan().keys) == ["train/dogs/1.png", missing]


def test_ids_that_pandas_wrote_as_floats_find_their_files(tmp_path):
    images(tmp_path, "1.png", "2.0.png", "2.png", "003.png")
    path = write(tmp_path / "t.csv", "id,other\n1.0,3.0\n")
    for template, key in {"{id}.png": "1.png", "id": "1.png", "{other:03d}": "003.png"}.items():
        assert list(Table(path, image=template).scan().keys) == [key]
    assert list(Table(write(path, "id\n2.0"), image="{id}.png").scan().keys) == ["2.0.png"]


@pytest.mark.parametrize("line", ["{}.jpg 0", "cat/{}.jpg\tcat", "{} -1", "/old/cat/{}.jpg,0,1", '"{}.jpg" big cat'])
def test_a_split_list_may_have_a_label_after_each_name(tmp_path, photos, line):
    path = write(tmp_path / "val.txt", "\n".join(line.format(f"cat_00{n}") for n in (1, 2)))
    assert sorted(module(photos, split={"val": str(path)}).keys("val")) == ["cat/cat_001.jpg", "cat/cat_002.jpg"]


def test_tar_members_with_dots_are_samples_and_metadata_is_not(tmp_path):
    image, names = encoded(noise(0)), ["a", "a.1", "Take 2.0", "Take 2.B", "v1.0/b"]
    members = {f"{name}.{kind}": data for name in names for kind, data in (("png", image), ("cls", b"1"))}
    save_tar(tmp_path / "a.tar", members | {"__meta__/logo.png": image})
    with no_warning():
        assert sorted(whole(WebDataset(tmp_path / "a.tar")).keys()) == sorted(names)
    save_tar(tmp_path / "b.tar", dict.fromkeys(["a.png", "a.1.png", "b.png", "c.5.png"], image))
    with pytest.warns(LazyDataWarning, match=r"passing over 1 image.*a\.1\.png"):
        assert list(WebDataset(tmp_path / "b.tar").scan().keys) == ["a", "b", "c.5"]
    save_tar(tmp_path / "c.tar", dict.fromkeys(["a.png", "a.depth.png", "b.png", "b.depth.png"], image))
    with no_warning():
        assert list(WebDataset(tmp_path / "c.tar").scan().keys) == ["a", "b"]


@pytest.mark.parametrize("pack", [bytes, lambda data: bz2.compress(data, 1)], ids=["plain", "bzip2"])
@pytest.mark.parametrize("gap", [0, 2 << 20])
def test_joined_tars_are_read_to_their_end(tmp_path, pack, gap):
    for seed, name in enumerate("ab"):
        save_tar(tmp_path / name, {f"{name}.png": encoded(noise(seed))})
    path = write(tmp_path / "all.tar", b"".join(pack((tmp_path / name).read_bytes() + bytes(gap)) for name in "ab"))
    assert np.array_equal(by_key(whole(WebDataset(path)))["b"]["image"].permute(1, 2, 0), noise(1))


@pytest.mark.parametrize("further", ["0.9", "0.9 1", "1 0.9", "0.9 7", "0.9 -1 -1 -1"])
def test_yolo_columns_after_the_box_are_no_polygon(tmp_path, further):
    write(images(tmp_path, "images/a.png") / "labels/a.txt", f"0 0.5 0.5 0.5 0.5 {further}\n")
    with pytest.raises(SourceError, match=r"a\.txt, line 1.*line_format to box"):
        Yolo(tmp_path).scan()
    assert whole(Yolo(tmp_path, line_format="box")).dataset("train")[0]["boxes"].tolist() == [[10, 5, 30, 15]]


def test_a_yolo_triangle_needs_other_polygons_or_the_setting(tmp_path):
    labels = write(images(tmp_path, "images/a.png") / "labels/a.txt", "0 0.5 0.5 0.5 0.2 0.9 0.7\n")
    with pytest.warns(LazyDataWarning, match="read as a triangle"):
        Yolo(tmp_path).scan()
    with no_warning():
        Yolo(tmp_path, line_format="polygon").scan()
        write(labels, "0 0.5 0.5 0.5 0.2 0.9 1\n0 0 0 0 1 1 1 1 0")
        assert len(Yolo(tmp_path).scan().box_labels[0]) == 2


def test_yolo_names_that_repeat_or_are_only_counted(tmp_path):
    write_yolo(tmp_path, 4)
    write(tmp_path / "data.yaml", "names: [a, a, b]")
    with pytest.warns(LazyDataWarning, match="'a' twice.*later classes"):
        assert Yolo(tmp_path).scan().classes == ["background", "a", "b"]
    write(tmp_path / "data.yaml", "nc: 5")
    assert Yolo(tmp_path).scan().classes == ["background", *"01234"]
    write(tmp_path / "data.yaml", "nc: 2")
    with pytest.raises(SourceError, match="not one of 0 to 1"):
        Yolo(tmp_path).scan()


@pytest.mark.parametrize("options", [{}, {"mask_values": {255: 1}}, {"mask_values": {255: 1}, "classes": ["a", "b"]}])
def test_soft_edged_masks_are_refused_with_the_setting_that_thresholds_them(tmp_path, options):
    mask = cv2.GaussianBlur(cv2.circle(np.zeros((20, 40), np.uint8), (20, 10), 7, 255, -1), (5, 5), 0)
    save_image(images(tmp_path, "images/a.png") / "masks/a.png", mask)
    with pytest.raises((SourceError, UnreadableError), match="soft edges") as error:
        whole(Segmentation(tmp_path, **options), storage="memmap")
    dm = whole(Segmentation(tmp_path, **advice(error.value, "mask_values")))
    assert dm.num_classes == 2 and np.array_equal(dm.dataset("train")[0]["mask"], mask >= 128)


def test_regions_of_high_ids_are_no_soft_edges(tmp_path):
    mask = np.repeat(np.uint8([0, 100, 150, 200, 255]), 8)[None].repeat(20, 0)
    save_image(images(tmp_path, "images/a.png") / "masks/a.png", mask)
    assert len(Segmentation(tmp_path, ignore_index=255).scan().classes) == 201


@pytest.mark.parametrize("options", [{"image": "path"}, {"features": ["x"]}], ids=["images", "features"])
def test_blank_and_uncertain_flags_are_counted_and_can_be_filled(tmp_path, options):
    rows = "path,x,a,b,split\n0.png,1,1.0,,train\n1.png,2,-1,0,train\n2.png,3,,,train\n3.png,4,,,test\n"
    path = write(images(tmp_path, "0.png") / "t.csv", rows)
    options = {**options, "label": ["a", "b"], "split": "split"}
    with pytest.warns(LazyDataWarning) as caught:
        assert Table(path, **options).scan().classes == ["a", "b"]
    assert "1 blank cell" in str(caught[0].message) and "-1 in 1 cell" in str(caught[1].message)
    with no_warning():
        index = Table(path, **options, flag_values={"blank": 0, -1: 1}).scan()
        assert Table(path, **options, label_type="regression").scan().classes == []
    np.testing.assert_array_equal(index.columns["label"], [[1, 0], [1, 0], [0, 0], [np.nan] * 2])


def test_an_empty_label_column_gives_a_warning(tmp_path):
    with pytest.warns(LazyDataWarning, match="the column y is empty in every row"):
        Table(write(tmp_path / "t.csv", "x,y\n1,\n2,NA\n"), features=["x"], label="y").scan()


def test_classes_spelt_alike_keep_their_ids_until_the_advice_merges_them(tmp_path):
    names = ["cat", "CAT", "cat.", "dog"]
    images(tmp_path / "d", *(f"{name}/0.png" for name in names))
    table = write(tmp_path / "t.csv", "x,y\n" + "".join(f"1,{name}\n" for name in names))
    lines = write(tmp_path / "t.tsv", "".join(f"{name}\ttext\n" for name in names))
    sources = [{"name": "table", "root": table, "features": ["x"], "label": "y"}, {"name": "lines", "root": lines}]
    for source in ({"root": tmp_path / "d"}, *sources):
        with pytest.warns(LazyDataWarning, match=r"'CAT' and 'cat' and 'cat\.' may be") as caught:
            assert module(source, pipeline=None).classes == sorted(names)
        with no_warning():
            dm = whole(source | advice(caught[0].message, "classes"))
        assert (dm.classes, sorted(dm.labels("train"))) == (["cat", "dog"], [0, 0, 0, 1])


def test_categories_spelt_alike_give_a_warning(tmp_path):
    path = write(tmp_path / "t.csv", "sex,blood\nMale,A+\nmale,A-\nmale.,a\nfemale,A\n")
    with pytest.warns(LazyDataWarning, match=r"sex has 'Male' and 'male' and 'male\.'"):
        Table(path, features=["sex"]).scan()
    with no_warning():
        Table(path, features=["sex", "blood"], categorical=["sex"]).scan()


def test_a_coco_category_with_no_boxes_is_named_and_nan_in_unused_fields_is_read(tmp_path):
    write_coco(tmp_path, 6)
    content = json.loads((path := tmp_path / "annotations.json").read_text())
    content["categories"] = [{"id": 0, "name": 'a", NaN, b'}, *content["categories"]]
    content["annotations"][0] |= {"area": float("nan"), "score": [-float("inf"), -1]}
    write(path, json.dumps(content))
    with pytest.warns(LazyDataWarning, match="NaN, b' has no boxes") as caught:
        assert Coco(tmp_path).scan().classes[1:3] == ['a", NaN, b', "cat"]
    with no_warning():
        assert Coco(tmp_path, **advice(caught[0].message, "classes")).scan().classes[1] == "cat"
    lines = write(tmp_path / "a.jsonl", '{"text": "NaN", "score": NaN}\n')
    assert whole(Lines(lines)).dataset("train")[0]["text"] == "NaN"


def test_a_part_of_a_larger_coco_set_keeps_its_labels_without_a_warning(tmp_path):
    write_coco(tmp_path, 6)
    content = json.loads((path := tmp_path / "annotations.json").read_text())
    content["categories"] += [{"id": number, "name": f"class {number}"} for number in range(1000, 1005)]
    content["annotations"][-1]["category_id"] = 1004
    write(path, json.dumps(content))
    with no_warning():
        assert Coco(tmp_path).scan().classes[-2:] == ["class 1003", "class 1004"]


def test_a_val_split_without_labels_gives_a_warning(tmp_path):
    root = images(tmp_path / "d", "train/a/0.png", "train/b/0.png", "val/0.png")
    table = write(root / "t.csv", "p,y,s\ntrain/a/0.png,a,train\nval/0.png,,val")
    by_split = {"train": root / "train", "val": root / "val"}
    for source in (root, by_split, Table(table, image="p", label="y", split="s")):
        with pytest.warns(LazyDataWarning, match="val has no labels, though train has"):
            assert "a" in module(source).classes


@pytest.mark.parametrize(
    ("keys", "option"),
    [(["obj_train_data/a.png", "obj_Validation_data/b.png"], "images"), (["obj/a.png", "obj/b.png"], "lists")],
)
def test_darknets_own_splits_are_pointed_out(tmp_path, keys, option):
    for key, name in zip(keys, ("train", "Validation"), strict=True):
        write(images(tmp_path, key) / key.replace(".png", ".txt"), "0 0.5 0.5 0.5 0.5")
        write(tmp_path / f"{name}.txt", f"data/{key}\n")
    with pytest.warns(LazyDataWarning, match="splits of its own") as caught:
        assert not Yolo(tmp_path).scan().meta.splits
    with no_warning():
        index = Yolo(tmp_path, **advice(caught[0].message, option)).scan()
        assert not Yolo(tmp_path, lists=False).scan().meta.splits
    assert splits_of(index) == dict(zip(keys, ("train", "val"), strict=True))


def test_vocs_lists_for_each_class_are_pointed_out(tmp_path):
    write_voc(tmp_path, 4)
    lists = {
        "cat_train": "000 1\n001 -1",
        "dog_train": "001.png  1",
        "cat_val": "002 1",
        "cat_trainval": "000 1\n002 1",
    }
    for name, text in lists.items():
        write(tmp_path / f"ImageSets/Main/{name}.txt", text)
    with pytest.warns(LazyDataWarning, match="splits of its own") as caught:
        assert not Voc(tmp_path).scan().meta.splits
    dm = unchanged(Voc(tmp_path, **advice(caught[0].message, "lists")))
    assert (len(dm.keys("train")), list(dm.keys("val"))) == (2, ["JPEGImages/002.png"])


def test_vocs_segmentation_layout_needs_no_argument(tmp_path):
    images(tmp_path, *(f"JPEGImages/{name}.jpg" for name in "abcd"))
    mask = np.repeat(np.uint8([0, 2, 255, 1]), 10)[None].repeat(20, 0)
    for name, split in zip("ab", ("train", "val"), strict=True):
        save_image(tmp_path / f"SegmentationClass/{name}.png", mask)
        write(tmp_path / f"ImageSets/Segmentation/{split}.txt", name)
    write(tmp_path / "ImageSets/Segmentation/test.txt", "c")
    with pytest.raises(SourceError, match="data/source=segmentation"):
        module(tmp_path).keys()
    write(tmp_path / "Annotations/a.xml", voc_xml(40, 20, []))
    dm = unchanged({"name": "segmentation", "root": tmp_path})
    assert [list(dm.keys(split)) for split in ("train", "val", "test")] == [[f"JPEGImages/{n}.jpg"] for n in "abc"]
    assert dm.num_classes == 3 and np.array_equal(dm.dataset("val")[0]["mask"], mask)


def test_davis_is_split_by_its_videos(tmp_path):
    for video, split in (("bear", "train"), ("swan", "val")):
        write(tmp_path / f"ImageSets/2017/{split}.txt", video)
        for frame in "01":
            images(tmp_path, f"JPEGImages/480p/{video}/{frame}.jpg")
            save_image(tmp_path / f"Annotations/480p/{video}/{frame}.png", np.ones((20, 40), np.uint8))
    with pytest.raises(SourceError, match="data/source=segmentation"):
        module(tmp_path).keys()
    assert list(splits_of(Segmentation(tmp_path).scan()).values()) == ["train", "train", "val", "val"]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_drawing_that_is_only_in_its_transparency_gives_one_warning(tmp_path, mode):
    root = draw_photos(tmp_path / "d", {"a": 1})
    for seed in range(3):
        drawing = Image.new(mode, (55, 40))
        drawing.putalpha(Image.fromarray(noise(seed, 40, 55)[:, :, 0]))
        drawing.save(root / "a" / f"{seed}.png")
    with pytest.warns(LazyDataWarning, match=r"a/\d\.png is blank without its transparency") as caught:
        whole(root, storage="memmap")
    assert len(caught) == 1
    (root / "a" / "a_000.jpg").unlink()
    image = by_key(whole({"root": root, **advice(caught[0].message, "bands")}))["a/2.png"]["image"]
    assert np.array_equal(image[1], noise(2, 40, 55)[:, :, 0])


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


def test_real_inputs(real_data):
    root = real_data / "as-written"
    assert len(WebDataset(root / "dotted-tar").scan()) == 5
    assert [sample["boxes"].tolist() for sample in by_key(whole(Yolo(root / "yolo-moved"))).values()] == [
        [[10, 5, 30, 15]]
    ] * 3
    assert len(whole(Table(root / "spellings/float-ids.csv", image="{id}.png", label="animal")).keys()) == 4
    assert len(module(real_data / "flowers", split={"val": str(root / "list-with-labels.txt")}).keys("val")) == 3
    with pytest.raises(SourceError, match="soft edges"):
        Segmentation(root / "soft-masks", mask_values={255: 1}).scan()
    for source, message in [
        (Coco(root / "parent-category"), r"'parts' has no boxes.*classes=\['nut', 'bolt'\]"),
        (Table(root / "blank-flags/train.csv", image="path", label=["a", "b", "c"]), "5 blank cells"),
        (Table(root / "spellings/labels.csv", image="{id}.png", label="animal"), "spellings of one class"),
        (root / "flat-val", "val has no labels"),
    ]:
        with pytest.warns(LazyDataWarning, match=message):
            assert module(source).classes
