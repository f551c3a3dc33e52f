"""Each page of the manual runs as it is printed, on small files of the names that it uses, and gives what it shows."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import hydra
import numpy as np
import pandas
import pytest
import torch
import yaml
from PIL import Image
from support import annotated, stacks
from support.annotated import write
from support.common import REPOSITORY, code_blocks, draw_photos, noise, page_text, save_image
from support.containers import encoded, save_lmdb, save_tar
from support.manual import BLOCK, assert_shown, run_page, tutorial_names
from support.training import quiet_trainer
from tokenizers import Tokenizer, models, pre_tokenizers

from lightning_lazydata import LazyDataModule, Pipeline

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::lightning_lazydata.LazyDataWarning")]


@pytest.fixture(autouse=True)
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Starting workers would take most of the time.
    monkeypatch.setattr("lightning_lazydata.system.usable_cpus", lambda: 1)
    return tutorial_names()


def batch(source, split="train", **arguments):
    dm = LazyDataModule(source, num_workers=0, executor=0, **arguments)
    return next(iter(dm.train_dataloader() if split == "train" else dm.dataloader(split)))


def test_output_that_a_page_does_not_give_is_noticed():
    assert_shown("3 of ... in 0.5 s\nend", "start\n3 of 4 in 1.25 s\nend\n")
    for shown in ("4 of ...", "3 of 4", "end\nstart"):
        with pytest.raises(AssertionError):
            assert_shown(shown, "start\n3 of 4 in 1.25 s\nend\n")


def test_every_page_with_code_has_a_test():
    tests = "".join(file.read_text(encoding="utf-8") for file in (REPOSITORY / "tests").rglob("test_*.py"))
    pages = [f"docs/{page.name}" for page in (REPOSITORY / "docs").glob("*.md")]
    run = re.findall(r'(?:run_page|code_blocks?)\("(.+?)"', tests) + [f"docs/{page}.md" for page in FIRST_EXAMPLES]
    assert [page for page in pages if code_blocks(page) and page not in run] == []


def test_every_page_for_users_starts_with_code_and_what_it_gives():
    for page in (REPOSITORY / "docs").glob("*.md"):
        start = "## ".join(page_text(page).split("\n## ")[: 3 if page.stem == "tutorial" else 2])
        shows = any(shown for _, _, shown in BLOCK.findall(start)) or "\n![" in start
        assert shows or page.stem == "design", page.name


#: Other tests run what follows these headings.
FIRST_EXAMPLES = {"trainers": "accelerate", "formats": "A cache", "extending": "A file type"}
FIRST_EXAMPLES |= dict.fromkeys(("install", "troubleshooting", "source-reference", "api"))


@pytest.mark.parametrize(("page", "until"), FIRST_EXAMPLES.items())
def test_a_pages_first_example_gives_what_it_shows(page, until):
    shutil.make_archive("photos", "zip", "data/shapes")
    assert "LazyDataModule" in run_page(f"docs/{page}.md", until)


@pytest.mark.integration
def test_the_readme():
    shutil.move("data", "outputs")
    assert run_page("README.md")["dm"].trainer.global_step == 4


def test_the_tutorial_learns_the_shapes():
    left = run_page("docs/tutorial.md")
    assert left["trainer"].global_step == 80
    assert Path("predictions/classes.csv").read_text().count("square") >= 40
    assert Image.open("preview.png").size == Image.open(REPOSITORY / "docs/tutorial.png").size


def test_moving_a_project(tmp_path):
    assert next(iter(run_page("docs/migrating.md")["dm"].train_dataloader()))[0].shape == (64, 3, 224, 224)
    primary = "defaults:\n  - _self_\n  - data: mnist\npaths: {data_dir: data}\n"
    configs = {
        "train": primary,
        "kept": primary + "hydra: {searchpath: [pkg://lightning_lazydata.conf]}",
        "data/mnist": "a: 1",
        "data/shapes": code_blocks("docs/migrating.md", "yaml")[0],
    }
    for name, text in configs.items():
        write(tmp_path / f"configs/{name}.yaml", text)
    typed = [word.strip("'") for word in code_blocks("docs/migrating.md", "sh")[0].split()[2:]]
    with hydra.initialize_config_dir(str(tmp_path / "configs"), version_base="1.3"):
        for cfg in (hydra.compose("train", typed), kept := hydra.compose("kept", ["data=shapes", "data/storage=hdf5"])):
            assert hydra.utils.instantiate(cfg.data).classes == ["circle", "square", "triangle"]
    assert (kept.data.storage.name, kept.data.batch_size) == ("hdf5", 128)


def write_every_form():
    for seed, folder in enumerate(
        ("flowers", "fruit/Training", "fruit/Testing", "photos", "2023", "2024", "studio", "field")
    ):
        draw_photos(Path(folder), {"daisy": 1, "rose": 1}, seed)
    for image in ("images/a.jpg", "roads/images/a.jpg", "cars/images/a.jpg", "pets/pug_12.jpg", "nyu/images/a.png"):
        save_image(Path(image), noise(0))
    for image in ("sidd/noisy/a.png", "sidd/clean/a.png"):
        save_image(Path(image), noise(1))
    for mask, value in (("roads/masks/a.png", 1), ("cars/masks/a.png", 255)):
        save_image(Path(mask), np.full((40, 48), value, np.uint8))
    save_image(Path("nyu/depth/a.png"), np.ones((40, 48), np.uint16))
    save_image(Path("scenes/a/0.tif"), noise(0, channels=4))
    np.save("flow.npy", np.ones((40, 48, 2), np.float32))
    files = {
        "train.csv": "id,path,species,tags,age,mask,before,after,flow\n"
        "a,images/a.jpg,wren,haze road,7,roads/masks/a.png,images/a.jpg,sidd/clean/a.png,flow.npy\n",
        "list.txt": "images/a.jpg cat\n",
        "val.txt": "images/a.jpg cat 1 2\n",
        "steel.csv": "path,ClassId,EncodedPixels\nimages/a.jpg,1,1 9\n",
        "boxes.csv": "path,class,xmin,ymin,xmax,ymax,bbox\nimages/a.jpg,nut,1,1,9,9,1 1 8 8\n",
        "scans/a/0.dcm": encoded(noise(0)),
    }
    for name, content in files.items():
        write(Path(name), content)
    with h5py.File("cats.h5", "w") as file:
        for name, array in (("x", noise(0)[None]), ("y", [0])):
            file[name] = array
            np.save(f"{name}.npy", array)
    save_lmdb("words.lmdb", {"image-000000001": encoded(noise(0)), "label-000000001": b"stop"})
    Path("shards").mkdir()
    save_tar("shards/0.tar", {"0.png": encoded(noise(0)), "0.cls": b"0"})
    for name in ("coco", "voc", "yolo"):
        getattr(annotated, f"write_{name}")(Path(name), count=2)
    annotated.write_labelme(Path("annotated"), 2)
    shutil.make_archive("flowers", "zip", "flowers")
    pandas.DataFrame({"image": [encoded(noise(0))]}).to_parquet("data/train-0.parquet")


def test_each_row_of_i_have_this_reads_what_it_describes():
    write_every_form()
    left = run_page("docs/sources.md")
    assert (len(left["dm"].keys("train")), len(left["studio"])) == (4, 2)
    rows = re.findall(r"^\| (?!I have)[^|]+ \| (.*) \|$", page_text("docs/sources.md"), re.MULTILINE)
    assert len(rows) > 30
    assert [row for row in rows if not len(batch(eval(row.strip("`"), {"read_dicom": Image.open})))] == []


@pytest.mark.integration
def test_segmentation_trains_on_camvid(real_data):
    Path("data/camvid").symlink_to(real_data / "camvid")
    save_image(Path("slides/images/a.png"), noise(0, 256, 448))
    save_image(Path("slides/masks/a.png"), np.ones((256, 448), np.uint8))
    left = run_page("docs/segmentation.md")
    for folder in ("test_masks/masks/test", "new_masks/masks"):
        assert [Image.open(mask).size for mask in Path(folder).glob("*.png")] == [(480, 360)] * 4
    assert left["windows"].shape == (2, 3, 256, 256)
    assert not torch.equal(left["noisy"], left["clean"])


@pytest.mark.integration
def test_detection_trains_on_blood_cells(real_data):
    for name in ("blood-cells-voc", "coco"):
        Path("data", name).symlink_to(real_data / name)
    torch.manual_seed(0)
    draw_photos(Path(), {"new_photos": 2})
    left = run_page("docs/detection.md")
    assert 0 <= left["trainer"].callback_metrics["mAP"] <= 1
    for folder in ("val_boxes", "new_boxes"):
        (first, *_) = json.loads(Path(folder, "results.json").read_text())
        assert set(first) == {"image_id", "file_name", "category_id", "category_name", "score", "bbox"}
    assert left["masks"].shape == (len(left["targets"][0]["boxes"]), *left["images"][0].shape[1:])
    assert left["dm"].pipeline.schema.flip_pairs == tuple((side, side + 1) for side in range(1, 17, 2))
    assert any(image.shape == (3, 640, 640) for images, _ in left["dm"].train_dataloader() for image in images)


def test_volumes_and_clips():
    for number in range(2):
        for folder, voxels in zip(("imagesTr", "labelsTr"), stacks.anatomy(number), strict=True):
            stacks.save_scan(Path(f"Task09_Spleen/{folder}/{number}.nii.gz"), voxels)
    stacks.draw_videos(Path("ucf101"), (3, 4))
    left = run_page("docs/volumes.md")
    assert 0 <= left["scans"].min() < left["scans"].max() <= 1


def test_tables_and_text():
    rows = [f"{'ABC'[i % 3]},{3000 + i},{'fm'[i % 2]},{'xy'[i % 2]}\n" for i in range(20)]
    write(Path("penguins.csv"), "island,body_mass_g,sex,species\n" + "".join(rows))
    write(Path("reviews.tsv"), "good\ta b\nbad\tb\n")
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # A folder with a model's name stands in for the Hub.
    write(Path("distilbert/distilbert-base-uncased/tokenizer.json"), tokenizer.to_str())
    dm = run_page("docs/tables-and-text.md")["dm"]
    assert next(iter(dm.train_dataloader()))["input_ids"].unique(dim=0).tolist() == [[1, 2], [2, 0]]


def test_datasets_and_streams():
    assert run_page("docs/datasets.md")["images"].shape == (64, 3, 32, 32)


def test_splits():
    dm = run_page("docs/splits.md")["dm"]
    assert sum(len(dm.keys(split)) for split in ("train", "val", "test")) == 150 - 11


def test_pipelines():
    left = run_page("docs/pipelines.md")
    config = yaml.safe_load(code_blocks("docs/pipelines.md", "yaml")[0])
    draw_photos(Path("few"), {"a": 1, "b": 1})
    assert batch("few", pipeline=config["pipeline"])[0].shape == (2, 3, 224, 224)
    assert [view.shape[-1] for view in batch("few", pipeline=left["multi_crop"])[0]] == [224] * 2 + [96] * 6
    assert batch("few", pipeline=left["slow"])[0].shape == (2, 3, 32, 32)
    assert [left["dm"].batch_at(epoch, 0)["image"].shape[-1] for epoch in (9, 10)] == [128, 224]


def test_the_cache():
    run_page("docs/cache.md")["dm"].prepare_data()
    assert list(Path("cache").rglob("*.h5"))


def test_training(names):
    left = run_page("docs/training.md", trainer=quiet_trainer(max_epochs=1), **names)
    assert left["trainer"].global_step == 3


def test_predictions(names):
    left = run_page("docs/predictions.md", **names)
    assert len(Path("out/classes.csv").read_text().splitlines()) == 1 + 50
    assert left["scores"].shape == (1, 3)


@pytest.mark.integration
def test_clusters():
    assert len(run_page("docs/cluster.md")["dm"].keys("train")) == 120
    assert list(Path("shared/cache").rglob("*.rows.npy"))


@pytest.mark.integration
def test_the_hydra_script_reads_the_config_beside_it():
    write(Path("train.yaml"), code_blocks("docs/hydra.md", "yaml")[0])
    write(Path("train.py"), code_blocks("docs/hydra.md")[0])
    _, command, shown = BLOCK.findall(page_text("docs/hydra.md"))[1]
    assert_shown(shown, subprocess.check_output([sys.executable, *command.split()[1:]], text=True))


def write_well_known_sets():
    photos = [f"tiny-imagenet-200/{name}.JPEG" for name in ("train/n1/images/a", "train/n2/images/b", "val/images/c")]
    photos += ["pets/images/Cat_1.jpg", "pets/images/Cat_2.jpg", "cityscapes/leftImg8bit/train/x/x_1_leftImg8bit.png"]
    photos += ["ADEChallengeData2016/images/training/a.jpg", "mvtec/bottle/train/good/0.png"]
    photos += ["mvtec/bottle/test/chip/0.png", "CUB_200_2011/images/001.a/a.jpg", "CUB_200_2011/images/001.a/b.jpg"]
    for number, name in enumerate(photos):
        save_image(Path(name), noise(number))
    masks = {"cityscapes/gtFine/train/x/x_1_gtFine_labelIds": 26, "ADEChallengeData2016/annotations/training/a": 150}
    for name, value in (masks | {"mvtec/bottle/ground_truth/chip/0_mask": 255}).items():
        save_image(Path(f"{name}.png"), np.full((40, 48), value, np.uint8))
    lists = {
        "tiny-imagenet-200/val/val_annotations": "c.JPEG\tn2\t0\t0\t9\t9",
        "pets/annotations/trainval": "Cat_1 1 1 1",
        "pets/annotations/test": "Cat_2 1 1 1",
        "CUB_200_2011/images": "1 001.a/a.jpg\n2 001.a/b.jpg",
        "CUB_200_2011/train_test_split": "1 1\n2 0",
    }
    for name, text in lists.items():
        write(Path(f"{name}.txt"), text)
    photo = save_image(Path("clouds/train_images/a_1.jpg"), noise(20))
    write(Path("clouds/train.csv"), "Image_Label,EncodedPixels\na_1.jpg_Fish,\na_1.jpg_Sugar,1 200")
    row = {"image": {"bytes": photo.read_bytes(), "path": None}, "objects": {"bbox": [[1, 2, 8, 8]], "category": [3]}}
    Path("cppe-5").mkdir()
    pandas.DataFrame([row]).to_parquet("cppe-5/train.parquet")


@pytest.mark.integration
def test_recipes(names):
    pytest.importorskip("transformers")
    write_well_known_sets()
    left = run_page("docs/recipes.md", **names)
    assert len(left["scores"]) == 3
    assert next(iter(left["features"].train_dataloader()))[0].shape == (64, 3)
    assert list(left["predictions"]) == list(left["dm"].keys("val")) and not torch.equal(*left["passes"][:2])
    assert left["same"].sum(1).tolist() == [4] * 8 and left["loss"].isfinite()
    assert len(set(left["acquire"].labelled)) == 20
    assert (len(left["images"]), len(left["weak"])) == (4, 28) and not torch.equal(left["weak"], left["strong"])

    for name, sides in {"timm_recipe": [224], "reference": [176], "vit": [224], "dino": [224] * 2 + [96] * 8}.items():
        images = batch("tiny-imagenet-200/train", pipeline=left[name])[0]
        views = images if isinstance(images, list) else [images]
        assert [view.shape[1:] for view in views] == [(3, side, side) for side in sides]
        assert all(-6 < view.min() < 0 < view.max() < 6 for view in views)

    expected = {"tiny_imagenet": ("val", 1), "oxford_pets": ("test", 0), "mvtec": ("test", 1)}
    for name, (split, target) in (expected | {"cityscapes": ("train", 13), "ade20k": ("train", 149)}).items():
        assert batch(left[name], split)[1].unique().tolist() == [target], name
    assert list(left["cub"].keys("test")) == ["001.a/b.jpg"]
    assert batch(left["cppe5"], pipeline=Pipeline())[1][0]["boxes"].tolist() == [[1, 2, 9, 10]]
    assert batch(left["clouds"], pipeline=Pipeline())[1].sum((0, 2, 3)).tolist() == [0, 200]
