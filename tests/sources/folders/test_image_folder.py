import os

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support.annotated import logged
from support.common import draw_photos, module, noise, ready, save_image

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError
from lightning_lazydata.sources import ImageFolder, base

pytestmark = pytest.mark.filterwarnings("error::lightning_lazydata.LazyDataWarning")


def tree(root, *keys):
    for key in keys:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).touch()
    return root


def listing(root, **options):
    """Each key's split, if the folders give one, and class."""
    index = ImageFolder(root, **options).scan()
    splits, rows = index.meta.splits, map(index.row, range(len(index)))
    names = [*index.classes, None]
    return {row["key"]: (splits[row["_split"]] if splits else None, names[row.get("label", -1)]) for row in rows}


def assert_labelled_as_by_torchvision(root):
    theirs, ours = torchvision.datasets.ImageFolder(root), module(root)
    assert ours.classes == theirs.classes
    assert dict(zip(ours.keys(), ours.labels(), strict=True)) == {
        os.path.relpath(path, root): label for path, label in theirs.samples
    }


def test_class_ids_are_torchvisions(tmp_path):
    names = ["10", "9", "Zebra", "apple", "a b", "a-b", "a_b", "Éclair", "猫", "train"]
    assert_labelled_as_by_torchvision(tree(tmp_path, *(f"{n}/{f}" for n in names for f in ("a.jpg", "x/y/b.PNG"))))


def test_class_ids_of_real_photos_are_torchvisions(real_data):
    assert_labelled_as_by_torchvision(real_data / "flowers")


@pytest.mark.parametrize("folders", ["train val test", "Train Valid Test", "TRAIN VALIDATION TEST"])
def test_split_folders_in_any_case_share_class_ids(tmp_path, folders):
    train, val, test = folders.split()
    tree(tmp_path, *(f"{train}/{name}/1.jpg" for name in "abc"), f"{val}/c/1.jpg", f"{test}/b/deep/1.jpg")
    dm = module(tmp_path)
    assert [list(dm.labels(split)) for split in ("train", "val", "test")] == [[0, 1, 2], [2], [1]]
    assert dm.keys("test") == [f"{test}/b/deep/1.jpg"]


def test_strays_hidden_files_and_litter_are_passed_over(tmp_path):
    litter = ["README.txt", ".DS_Store", ".x.jpg", "__MACOSX/a/1.jpg", ".git/1.png", "notes/a.txt", "@eaDir/1.jpg"]
    litter += ["a/._1.jpg", "a/Thumbs.db", "a/1.jpg.xmp", "a/.ipynb_checkpoints/1.jpg", "a/__MACOSX/2.jpg"]
    tree(tmp_path, *litter, *(f"train/{key}" for key in ["a/1.jpg", "b/1.jpg", *litter]))
    (tmp_path / "train/empty").mkdir()
    assert listing(tmp_path) == {"train/a/1.jpg": ("train", "a"), "train/b/1.jpg": ("train", "b")}


def test_images_beside_the_classes_are_skipped_and_logged(tmp_path):
    with logged("skipping 1 image beside the folders"):
        assert list(listing(tree(tmp_path, "a/1.jpg", "b/1.jpg", "preview.png"))) == ["a/1.jpg", "b/1.jpg"]


@pytest.mark.parametrize("inner", ["photos", "photos/photos"])
def test_a_root_that_is_too_high_is_refused(tmp_path, inner):
    with pytest.raises(SourceError, match=f"the one class 'photos'.* give {tmp_path}/{inner} as data.source.root"):
        listing(tree(tmp_path, f"{inner}/cat/1.jpg", f"{inner}/dog/1.jpg"))
    assert len(listing(tmp_path, classes=["photos"])) == 2


@pytest.mark.parametrize(
    ("source", "root", "keys"),
    [
        ("coco", ".", ["train2017/1.jpg", "val2017/1.jpg", "annotations/instances_val2017.json"]),
        ("voc", ".", ["JPEGImages/1.jpg", "Annotations/1.xml"]),
        ("yolo", ".", ["images/train/1.jpg", "images/val/1.jpg", "labels/val/1.txt"]),
        ("yolo", ".", ["train/images/1.jpg", "train/labels/1.txt"]),
        ("segmentation", ".", ["images/1.jpg", "masks/1.png"]),
        ("segmentation", ".", ["train/1.jpg", "val/1.jpg", "trainannot/1.png"]),
        ("table", ".", ["train_images/1.jpg", "train.csv"]),
        ("lmdb", ".", ["data.mdb"]),
        ("exported", ".", ["export.json", "0-1.tar"]),
        ("table", "A.CSV", ["A.CSV"]),
        ("arrays", "a.h5", ["a.h5"]),
    ],
)
def test_a_path_to_another_kind_of_data_is_an_error_that_names_its_source(tmp_path, source, root, keys):
    with pytest.raises((SourceError, MissingFileError), match=f"try data/source={source} "):
        listing(tree(tmp_path, *keys) / root)


def test_unlabelled_images_beside_annotations_are_refused_unless_no_classes_are_asked_for(tmp_path):
    tree(tmp_path, "train/1.jpg", "train/_annotations.coco.json")
    with pytest.raises(SourceError, match=r"no labels.* try data/source=coco "):
        listing(tmp_path)
    assert listing(tmp_path, classes=[]) == {"train/1.jpg": ("train", None)}
    assert len(module({"predict": tmp_path}).keys("predict")) == 1


@pytest.mark.parametrize("keys", [["2024/may/1.jpg", "2025/2.jpg", "3.jpg"], ["1.jpg", "test/2.jpg"]])
def test_with_no_classes_every_image_at_any_depth_is_unlabelled(tmp_path, keys):
    assert listing(tree(tmp_path, *keys), classes=[]) == dict.fromkeys(keys, (None, None))


def test_annotations_beside_real_or_listed_classes_change_nothing(tmp_path):
    assert len(listing(tree(tmp_path / "a", "cat/1.jpg", "masks/1.jpg", "annotations/1.json", "notes.csv"))) == 2
    assert len(listing(tree(tmp_path / "b", "images/1.jpg", "masks/1.jpg"), classes=["images", "masks"])) == 2


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = tree(tmp_path, "root/a/1.jpg", "elsewhere/2.jpg") / "root"
    for link, target in {"b": "../elsewhere", "a/3.jpg": "1.jpg", "a/up": "..", "itself": "."}.items():
        (root / link).symlink_to(target)
    assert list(listing(root)) == ["a/1.jpg", "a/3.jpg", "b/2.jpg"]


def test_train_among_other_folders_is_a_class(tmp_path):
    tree(tmp_path, "bus/red/1.jpg", "train/steam/1.jpg", "train/diesel/1.jpg", "tube/1.jpg")
    assert set(listing(tmp_path).values()) == {(None, "bus"), (None, "train"), (None, "tube")}


@pytest.mark.parametrize(
    "keys",
    [
        ["train/a/1.jpg", "test/1.jpg", "sample/1.jpg"],
        ["train/a/1.jpg", "train/b/1.jpg", "test1/1.jpg"],
        ["Training/a/1.jpg", "Training/b/1.jpg", "Testing/a/1.jpg"],
        ["TrainSet/a/1.jpg", "TrainSet/b/1.jpg", "TestSet/a/1.jpg"],
        ["seg_train/a/1.jpg", "seg_train/b/1.jpg", "holdout/a/1.jpg", "holdout/b/1.jpg"],
        [f"seg_{split}/seg_{split}/{name}/1.jpg" for split in ("train", "test") for name in "ab"],
    ],
)
def test_folders_that_look_like_splits_are_classes_only_if_listed(tmp_path, keys):
    with pytest.raises(SourceError, match=r"look like splits.*source=\{'train'.*data\.source\.classes"):
        listing(tree(tmp_path, *keys))
    classes = sorted({key.split("/")[0] for key in keys})
    assert listing(tmp_path, classes=classes) == {key: (None, key.split("/")[0]) for key in keys}


def test_classes_fix_the_names_and_their_order(tmp_path):
    dm = module({"root": tree(tmp_path, "1/a.jpg", "cat/a.jpg"), "classes": ["cat", "absent", 1]})
    assert (dm.classes, list(dm.labels())) == (["cat", "absent", "1"], [2, 0])


def test_a_folder_without_classes_gives_bare_images(photos):
    dm = ready(photos / "cat")
    assert (dm.classes, len(dm.keys("train")), len(dm.keys("predict"))) == ([], 16, 20)
    assert next(iter(dm.train_dataloader())).shape == (8, 3, 28, 28)


def test_an_unlabelled_test_folder_is_what_predict_serves(tmp_path):
    draw_photos(tmp_path / "data/train", {"a": 5, "b": 5})
    dm = ready(draw_photos(tmp_path / "data", {"test": 3}))
    assert dm.keys("predict") == dm.keys("test") == [f"test/test_00{number}.jpg" for number in range(3)]
    assert [batch.shape for batch in dm.predict_dataloader()] == [(3, 3, 28, 28)]
    assert len(next(iter(dm.val_dataloader()))) == 2


def test_any_name_in_any_script_is_read_by_its_content_and_survives_a_saved_split(tmp_path):
    formats = {
        "really a png.jpg": "PNG",
        "A.JPEG": "BMP",
        "фото.TIF": "TIFF",
        "写真 😀.WebP": "WEBP",
        " [1]*.bmp": "BMP",
    }
    formats[os.fsdecode(b"caf\xe9.png")] = "PNG"
    root, expected = tmp_path / "données", {}
    for number, (name, format) in enumerate(formats.items()):
        expected[f"قطة/{name}"] = noise(number)
        save_image(root / "قطة" / name, noise(number), format=format, lossless=True)
    frozen = module(root, split={"val": 0, "test": 0}).save_split(tmp_path / "lists")
    dm = ready(root, pipeline=Pipeline(normalize=None), split=frozen)
    assert sorted(dm.keys("train")) == sorted(expected)
    for key, (image, _) in zip(dm.keys("train"), dm.dataset("train"), strict=True):
        np.testing.assert_array_equal(image.permute(1, 2, 0), expected[key])


@pytest.mark.parametrize(("color", "channels"), [("rgb", 3), ("gray", 1)])
def test_mixed_modes_come_out_as_color_says(tmp_path, color, channels):
    (root := tmp_path / "mixed").mkdir()
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"):
        white = Image.new(mode, (6, 4), 65535) if mode == "I;16" else Image.new("RGB", (6, 4), "white").convert(mode)
        white.save(root / f"{mode}.tif")
    (batch,) = ready({"root": root, "color": color}, pipeline="plain").predict_dataloader()
    assert torch.equal(batch, torch.ones(8, channels, 4, 6))


@pytest.mark.parametrize(
    ("keys", "source", "error", "message"),
    [
        (["flowers/a/1.jpg"], {"root": "flower"}, MissingFileError, "flower does not exist. Did you mean 'flowers'"),
        ([], {"root": "no/such"}, FileNotFoundError, "data.source.root: .*no/such does not exist. Correct the path"),
        ([], {"root": "."}, MissingFileError, "holds no images. Point it at a folder of .jpg"),
        (["a/1.txt"], {"root": "."}, MissingFileError, "holds no images"),
        (["a.zip"], {"root": "a.zip"}, SourceError, "a.zip is not a whole zip"),
        ([], {"root": None}, ConfigError, "data.source.root is not set to a path"),
        ([], {"name": "image_folder"}, ConfigError, "data.source.root is required"),
        (["train/cat/1.jpg", "val/Cats/1.jpg"], {"root": "."}, SourceError,
         "val has the class 'Cats', which train lacks. Did you mean 'cat'"),
        (["train/a/1.jpg", "val/a/1.jpg", "valid/a/1.jpg"], {"root": "."}, SourceError, "both val and valid"),
        (["a/1.jpg", "b/1.jpg"], {"root": ".", "classes": ["a"]}, SourceError, "'b', which data.source.classes lacks"),
        ([], {"root": ".", "classes": ["a", "a"]}, ConfigError, "has 'a' twice"),
        ([], {"root": ".", "classes": "a,b"}, ConfigError, "Give a list of names"),
        ([], {"root": ".", "classes": [True, False]}, ConfigError, "Put quotes around"),
        ([], {"root": ".", "color": "grey"}, ConfigError, "data.source.color cannot be 'grey'. Did you mean 'gray'"),
        ([], {"root": ".", "colour": "rgb"}, ConfigError, "data.source.colour is not .* Did you mean 'color'"),
        ([], {"root": ".", "name": "imagefolder"}, ConfigError, "Did you mean 'image_folder'"),
    ],
)  # fmt: skip
def test_bad_input_is_refused_before_anything_is_cached(tmp_path, monkeypatch, keys, source, error, message):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(tree(work, *keys))
    with pytest.raises(error, match=message):
        module(source).prepare_data()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("names", [["a.jpg", "b.png"], ["a.jpg", "c.TIF"], ["a.jpg", "gone.jpg"]])
@pytest.mark.parametrize("settled_ns", [0, 10**15])
def test_a_folders_stamps_are_those_of_its_files(tmp_path, monkeypatch, names, settled_ns):
    for name in ("a.jpg", "b.png", "c.TIF"):
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(base, "SETTLED_NS", settled_ns)
    stamps = base.stamps_in_folder(str(tmp_path), names)
    assert stamps == [base.file_stamp(tmp_path / name) for name in names] and bool(stamps[0]) != bool(settled_ns)


def test_a_file_that_links_list_twice_is_logged(tmp_path):
    save_image(tmp_path / "data/cat/indoors/a.png", noise(0))
    save_image(tmp_path / "data/dog/b.png", noise(1))
    (tmp_path / "data/cat/again").symlink_to(tmp_path / "data/cat/indoors")
    with logged("indoors/ more than once"):
        assert len(module(tmp_path / "data", split={"val": 0, "test": 0}).keys("train")) == 3


def test_labels_come_from_file_names(tmp_path):
    for name in ("train/n10_a.png", "train/x/n02_b.png", "train/n10_c.png", "val/n02_d.png", "test/1.png"):
        save_image(tmp_path / name, noise(0))
    index = ImageFolder(tmp_path, label=r"(n\d+)_").scan()
    assert index.classes == ["n02", "n10"] and index.columns["label"].tolist() == [1, 1, 0, 0, -1]
    with pytest.raises(SourceError, match=r"finds no class in the name of train/n10_c\.png"):
        ImageFolder(tmp_path, label=r"(n\d+)_[abd]").scan()
