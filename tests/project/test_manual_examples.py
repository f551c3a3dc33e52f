"""The code and commands of the manual's topic pages run as they are printed, on tiny files of the names they use."""

import pickle
import re
import shlex
import shutil
from pathlib import Path

import albumentations as A
import cv2
import h5py
import lightning
import numpy as np
import pandas
import pytest
import torch
import torchvision
from omegaconf import OmegaConf
from PIL import Image
from support import annotated
from support.command import lazydata
from support.common import REPOSITORY, code_blocks, draw_photos, noise, page_text, save_image
from support.configs import from_hydra
from support.containers import encoded, save_lmdb, save_tar
from support.training import Recorder, quiet_trainer
from tokenizers import Tokenizer, models, pre_tokenizers
from torchvision import transforms as T
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline


@pytest.fixture(autouse=True)
def flowers(tmp_path, monkeypatch):
    draw_photos(tmp_path / "data/flowers", {"daisy": 2, "rose": 2})
    monkeypatch.chdir(tmp_path)


def module(*source, **arguments):
    return LazyDataModule(*source, **({"num_workers": 0, "executor": 0} | arguments))


def run(block, **names):
    """The names that a block leaves. Each page but its first block takes the imports for granted."""
    names |= {"LazyDataModule": module, "Pipeline": Pipeline, "A": A, "T": T, "v2": v2, "cv2": cv2}
    exec(block, names)
    return names


def each_line(block, **names):
    return [eval(line, {"LazyDataModule": module, **names}) for line in block.splitlines()]


def typed(page, *more, line=0):
    """The module of a `python train.py ...` command on the page."""
    command = code_blocks(page, "sh")[0].replace("\\\n", "").splitlines()[line]
    return from_hydra(Path.cwd(), *shlex.split(command)[2:], *more, "data.num_workers=0", "data.executor=0")


def batch(dm):
    return next(iter(dm.dataloader("train", stage="train")))


@pytest.mark.slow
def test_the_pipelines_page():
    first, function, edited, composes, views = code_blocks("docs/pipelines.md")
    whole, crops = (OmegaConf.to_container(OmegaConf.create(text)) for text in code_blocks("docs/pipelines.md", "yaml"))
    pipelines = [run(first)["pipeline"], run(function)["pipeline"], run(composes)["pipeline"], whole["pipeline"]]
    for pipeline in pipelines:
        assert batch(module("data/flowers", pipeline=pipeline))[0].shape == (2, 3, 224, 224)
    for dm in (run(edited)["dm"], typed("docs/pipelines.md", "data.source.root=data/flowers")):
        assert "ColorJitter" in repr(dm.pipeline)
    names = run(views)
    sides = [
        [view.shape[-1] for view in batch(module("data/flowers", pipeline=pipeline, batch_size=2))[0]]
        for pipeline in (names["simclr"], names["multi_crop"], crops)
    ]
    assert sides == [[224] * 2, *[[224] * 2 + [96] * 6] * 2]


@pytest.mark.slow
def test_the_commands_of_the_batch_stage_and_storages_pages():
    assert batch(typed("docs/batch-stage.md", "data.source.root=data/flowers"))[1].shape == (2, 2)
    for dm in (
        typed("docs/storages.md", "data.source.root=data/flowers"),
        *each_line(code_blocks("docs/storages.md")[0]),
    ):
        dm.prepare_data()
    assert len({shard.parent for shard in Path("cache").rglob("*.h5")}) == 2


def test_the_splits_page():
    shares, freezing = code_blocks("docs/splits.md")
    draw_photos(Path("data/scans"), {f"patient_{number}": 1 for number in range(10)})
    draw_photos(Path("data/flowers"), {"daisy": 5, "rose": 5})
    save_image(Path("data/flowers/rose/2024_a.jpg"), noise(0))
    Path("val.txt").write_text("daisy_000.jpg\n")
    modules = each_line(shares)
    assert [len(dm.keys("val")) for dm in modules] == [2, 1, 2, 1, 1]
    assert list(run(freezing, dm=modules[-1])["dm"].keys("test")) == ["rose/2024_a.jpg"]


@pytest.mark.slow
def test_the_sources_page():
    (table,), (segmentations, pairs) = code_blocks("docs/sources.md"), code_blocks("docs/source-reference.md")
    Path("train.csv").write_text("id,species\n7,wren\n")
    for image in ("images/7.jpg", "camvid/train/a.png", "carvana/train/a.jpg", "roads/images/a.png"):
        save_image(Path(image), noise(0))
    for mask in ("camvid/trainannot/a.png", "carvana/train_masks/a_mask.png"):
        save_image(Path(mask), np.ones((40, 48), np.uint8))
    save_image(Path("roads/masks/a.png"), np.full((40, 48, 3), (255, 0, 0), np.uint8))
    assert run(table)["dm"].classes == ["wren"]
    for source in each_line(segmentations):
        assert batch(module(source))[1].unique().tolist() == [1]
    for image in ("sidd/noisy/a", "nyu/train/rgb/a", "DIV2K/DIV2K_train_LR_bicubic/X2/0001x2", "sidd/clean/a"):
        save_image(Path(f"{image}.png"), noise(0))
    save_image(Path("nyu/train/depth/a.png"), np.ones((40, 48), np.uint16))
    save_image(Path("DIV2K/DIV2K_train_HR/0001.png"), noise(0, 80, 96))
    shapes = [batch(module(source))[1].shape[1:] for source in eval("[" + pairs.replace("}\n", "},") + "]")]
    assert shapes == [(3, 128, 128), (1, 128, 128), (3, 256, 256)]


def write_annotated_forms():
    save_image(Path("images/a.jpg"), noise(0))
    Path("val.txt").write_text("images/a.jpg cat 1 2\n")
    Path("steel.csv").write_text("ImageId,ClassId,EncodedPixels\na.jpg,1,1 9\n")
    for name in ("boxes", "wheat"):
        Path(f"{name}.csv").write_text("filename,class,xmin,ymin,xmax,ymax,bbox\nimages/a.jpg,nut,1,1,9,9,1 1 8 8\n")
    annotated.write_labelme(Path("annotated"), 2)
    save_image(Path("nyu/images/a.png"), noise(0))
    save_image(Path("nyu/depth/a.png"), np.ones((40, 48), np.uint16))
    np.save("flow.npy", np.ones((40, 48, 2), np.float32))
    Path("frames.csv").write_text("before,after,flow\nimages/a.jpg,nyu/images/a.png,flow.npy\n")


@pytest.mark.slow
def test_the_annotations_page():
    tables, published, birds = code_blocks("docs/annotations.md")
    write_annotated_forms()
    assert [module(source).num_classes for source in each_line(tables)] == [2, 2, 2]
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
        annotated.write(Path(f"{name}.txt"), text)
    exec(published + birds, names := {"Path": Path, "LazyDataModule": module})
    expected = {"tiny_imagenet": ("val", 1), "oxford_pets": ("test", 0), "mvtec": ("test", 1)}
    for name, (split, target) in (expected | {"cityscapes": ("train", 13), "ade20k": ("train", 149)}).items():
        assert next(iter(module(names[name]).dataloader(split)))[1].unique().tolist() == [target], name
    assert list(names["cub"].keys("test")) == ["001.a/b.jpg"]


@pytest.mark.slow
def test_each_row_of_the_sources_page_reads_what_it_describes():
    for folder in ("flowers", "fruit/Training", "fruit/Testing", "photos"):
        draw_photos(Path(folder), {"daisy": 1, "rose": 1})
    for image in ("images/a.jpg", "roads/images/a.jpg", "cars/images/a.jpg"):
        save_image(Path(image), noise(0))
    for mask, value in (("roads/masks/a.png", 1), ("cars/masks/a.png", 255)):
        save_image(Path(mask), np.full((40, 48), value, np.uint8))
    for image in ("sidd/noisy/a", "sidd/clean/a", "sr/small/0001x2", "sr/large/0001"):
        save_image(Path(f"{image}.png"), noise(0))
    header = "path,species,tags,age,mask_path,island,mass,review,stars,before,after,depth,change"
    row = "images/a.jpg,wren,haze road,7,roads/masks/a.png,A,3.5,good,5" + ",roads/masks/a.png" * 4
    for name in ("train", "tags", "ages", "birds", "pairs", "penguins", "reviews"):
        Path(f"{name}.csv").write_text(f"{header}\n{row}\n")
    np.save("clean.npy", noise(1)[None])
    Path("list.txt").write_text("images/a.jpg cat\n")
    Path("reviews.tsv").write_text("good\ta b\n")
    with h5py.File("cats.h5", "w") as file:
        for name, array in (("x", noise(0)[None]), ("y", [0])):
            file[name] = array
            np.save(f"{name}.npy", array)
    save_lmdb("words.lmdb", {"image-000000001": encoded(noise(0)), "label-000000001": b"stop"})
    Path("shards").mkdir()
    save_tar("shards/0.tar", {"0.png": encoded(noise(0)), "0.cls": b"0"})
    for name in ("coco", "voc", "yolo"):
        getattr(annotated, f"write_{name}")(Path(name), count=2)
    module("flowers").export("exports/flowers")
    shutil.make_archive("flowers", "zip", "flowers")
    save_image(Path("pets/pug_12.jpg"), noise(0))
    save_image(Path("voc/SegmentationClass/000.png"), np.ones((40, 48), np.uint8))
    save_image(Path("scenes/a/0.tif"), noise(0, channels=4))
    annotated.write(Path("scans/a/0.dcm"), encoded(noise(0)))
    Path("data").mkdir(exist_ok=True)
    pandas.DataFrame({"image": [encoded(noise(0))]}).to_parquet("data/train-0.parquet")
    write_annotated_forms()
    names = {"frame": pandas.read_csv("train.csv"), "read_dicom": Image.open}

    sources = re.findall(r'^\| [^|]+ \| `([{"].*?)` \|', page_text("docs/sources.md"), re.MULTILINE)
    assert len(sources) == 46
    assert [source for source in sources if not len(batch(module(eval(source, names), accept=["copies"])))] == []


def test_the_arrays_of_the_arrays_and_datasets_page():
    images, labels = np.stack([noise(seed, 8, 8) for seed in range(10)]), np.arange(10) % 2
    with h5py.File("cats.h5", "w") as file:
        file["train/x"], file["train/y"] = images, labels
    np.save("x.npy", images)
    np.save("masks.npy", images[..., 0] % 2)
    np.save("clean.npy", images)
    modules = each_line(code_blocks("docs/arrays-and-datasets.md")[0], x=np.ones((10, 4)), y=labels)
    assert [[part.ndim for part in batch(dm)] for dm in modules] == [[4, 1], [4, 3], [4, 4], [2, 1]]


@pytest.mark.slow
def test_the_other_sources_of_that_page(monkeypatch):
    _, words, shards, cifar = code_blocks("docs/arrays-and-datasets.md")
    image = encoded(noise(0, 8, 8))
    save_lmdb("words.lmdb", {"image-000000001": image, "label-000000001": b"stop"})
    assert each_line(words)[0].classes == ["stop"]

    Path("shards").mkdir()
    for number in range(100):
        members = {"png": image, "cls": b"0", "json": b'{"breed": "pug"}', "txt": b"a pug"}
        save_tar(f"shards/train-{number:03d}.tar", {f"{number}.{kind}": data for kind, data in members.items()})
    modules = []
    exec(shards, {"LazyDataModule": lambda source: modules.append(module(source))})
    assert [(len(dm.keys("train")), dm.classes) for dm in modules] == [(80, ["0"]), (80, ["pug"])]

    # Files in CIFAR's format, which torchvision takes for a finished download once it does not check them.
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *arguments: True)
    Path("data/cifar-10-batches-py").mkdir()
    content = {"data": noise(0, 64, 32).reshape(2, -1), "labels": [0, 1], "label_names": ["ship", "frog"]}
    for name in ("batches.meta", *(f"data_batch_{number}" for number in range(1, 6))):
        Path("data/cifar-10-batches-py", name).write_bytes(pickle.dumps(content))
    configured = OmegaConf.create(code_blocks("docs/arrays-and-datasets.md", "yaml")[0]).source
    for dm in (*each_line(cifar, torchvision=torchvision), module(configured)):
        assert (dm.classes, batch(dm)[0].shape) == (["ship", "frog"], (8, 3, 32, 32))


def test_the_patches_page():
    save_image(Path("slides/images/a.png"), noise(0, 512, 896))
    save_image(Path("slides/masks/a.png"), np.ones((512, 896), np.uint8))
    dm = run(code_blocks("docs/patches.md")[0])["dm"]
    assert [part.shape for part in batch(dm)] == [(2, 3, 512, 512), (2, 512, 512)]


@pytest.mark.slow
def test_the_first_examples_of_the_cache_and_memory_pages():
    assert lazydata(*shlex.split(code_blocks("docs/cache.md", "sh")[0])[1:]).status == 0
    assert list(Path("cache").rglob("*.rows.npy"))
    assert batch(run(code_blocks("docs/memory.md")[0])["dm"])[0].shape == (2, 3, 224, 224)


class Echo(Recorder):
    """Trains on anything, notes the shapes of its inputs, and predicts the inputs themselves."""

    def training_step(self, batch):
        self.steps["train"].append(batch[0].shape)
        return self.weight**2

    def predict_step(self, batch):
        return batch[0]

    validation_step = None


@pytest.mark.slow
def test_the_resume_page():
    resume, restore, fabric = code_blocks("docs/resume-and-ddp.md")
    draw_photos(Path(), {"new_photos": 3})
    (first := quiet_trainer(max_epochs=1)).fit(Echo(), module("data/flowers"))
    first.save_checkpoint("last.ckpt")
    run(resume, trainer=quiet_trainer(max_epochs=3), model=(model := Echo()), dm=module("data/flowers"))
    assert len(model.steps["train"]) == 2
    exec(restore, names := {"LazyDataModule": LazyDataModule})
    assert (names["dm"].classes, len(names["dm"].keys("predict"))) == (["daisy", "rose"], 3)

    names = run(fabric, fabric=lightning.Fabric(accelerator="cpu"), dm=module("data/flowers"))
    assert names["images"].shape == (2, 3, 224, 224)


@pytest.mark.slow
def test_the_experiments_page():
    draw_photos(Path("data/flowers"), {"daisy": 15, "rose": 15})
    names = {"trainer": quiet_trainer(max_epochs=11, limit_val_batches=0), "model": (model := Echo())}
    for block in code_blocks("docs/experiments.md"):
        exec(block, names)
    assert [shape[-1] for shape in model.steps["train"]] == [128] * 10 + [224]
    assert names["batch"]["image"].shape[-1] == 128
    assert names["batch"]["key"][0] not in names["dm"].keys("train")


def test_the_features_page():
    rows = [f"{'ABC'[i % 3]},{3000 + i},{'fm'[i % 2]},{'xy'[i % 2]}\n" for i in range(20)]
    Path("penguins.csv").write_text("island,body_mass_g,sex,species\n" + "".join(rows))
    for dm in (run(code_blocks("docs/features.md")[0])["dm"], typed("docs/features.md")):
        assert (dm.fields["features"].shape, dm.fields["features"].categories) == ((3,), (4, 0, 3))
    (trainer := quiet_trainer(max_epochs=1)).fit(Echo(), run(code_blocks("docs/features.md")[0])["dm"])
    trainer.save_checkpoint("last.ckpt")
    Path("new.csv").write_text("island,body_mass_g,sex\nC,4000,f\n")
    run(code_blocks("docs/features.md")[1], trainer=trainer, model=Echo())
    (predicted,) = trainer.predict_loop.predictions
    assert predicted[[0, 2]].tolist() == [3, 1] and predicted[1] > 100


@pytest.mark.slow
def test_the_text_page():
    Path("reviews.tsv").write_text("good\ta b\nbad\tb\n" * 5)
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # A folder with a model's name stands in for the Hub.
    for name in ("distilbert/distilbert-base-uncased", "openai-community/gpt2"):
        Path(name).mkdir(parents=True)
        tokenizer.save(f"{name}/tokenizer.json")
    first, language_model = code_blocks("docs/text.md")
    names = run(first)
    for dm in (names["dm"], typed("docs/text.md")):
        assert batch(dm)["input_ids"].unique(dim=0).tolist() == [[1, 2], [2, 0]]
    dm.pipeline = eval(language_model, names)
    assert batch(dm)["labels"].unique(dim=0).tolist() == [[1, 2], [2, -100]]


class Photos(torch.utils.data.IterableDataset):
    def __init__(self, year=None):
        super().__init__()

    def __iter__(self):
        return ((noise(seed), seed % 2) for seed in range(4))


def test_the_streams_page():
    lines = code_blocks("docs/streams.md")[0].splitlines()
    modules = [run(line, Events=Photos, Photos=Photos)["dm"] for line in lines]
    command = shlex.split(code_blocks("docs/streams.md", "sh")[0].replace("my_project.Events", f"{__name__}.Photos"))
    modules.append(from_hydra(Path.cwd(), *command[2:], "data.num_workers=0"))
    assert [batch(dm)[0].shape[-1] for dm in modules] == [48, 224, 48]


def test_the_export_page():
    assert batch(run(code_blocks("docs/export.md")[0])["dm"])[0].shape == (2, 3, 224, 224)


@pytest.mark.parametrize("group", ["source", "storage", "pipeline"])
def test_the_manual_names_every_choice_of_a_group_and_each_of_its_keys(group):
    text = "".join(page.read_text(encoding="utf-8") for page in (REPOSITORY / "docs").glob("*.md"))
    for file in (REPOSITORY / "conf/data" / group).glob("*.yaml"):
        keys = set(OmegaConf.load(file)) - {"name", "defaults"}
        assert [word for word in (file.stem, *keys) if f"`{word}`" not in text] == [], file.name
