"""The `pairs` source. What it shares with every source is in test_source_contract.py."""

import inspect
import re
import runpy
import sys

import albumentations as A
import cv2
import numpy as np
import pytest
import tifffile
import torch
from support.common import REPOSITORY, assert_same, module, noise, ready, save_image
from support.containers import served
from support.dense import enlarged, write_pairs
from support.pipelines import EVERYTHING_TRAINS, chw

from lightning_lazydata import LazyDataError, Pipeline, config, sources
from lightning_lazydata.kernels import available


def pair(root, **options):
    return {"name": "pairs", "root": root, **options}


def assert_doubled(batches):
    assert batches
    for images, targets in batches:
        torch.testing.assert_close(targets, images.repeat_interleave(2, 2).repeat_interleave(2, 3))


def test_the_config_lists_each_argument_with_its_default():
    defaults = {name: one.default for name, one in inspect.signature(sources.Pairs).parameters.items()}
    assert config.shipped("source/pairs") == {**defaults, "name": "pairs", "root": "???"}


@pytest.mark.parametrize("size", [16, 44])
def test_the_default_preset_keeps_a_pair_aligned_and_at_its_scale_and_is_compiled(tmp_path, size, caplog):
    dm = ready(write_pairs(tmp_path), pipeline={"size": size}, eval_batch_size=1)
    batches = list(dm.train_dataloader())
    assert {images.shape[1:] for images, _ in batches} == {(3, size, size)}
    assert_doubled([*batches, *dm.val_dataloader()])
    assert available.why_absent() or "train is compiled; eval is compiled;" in caplog.text


def test_patches_and_an_export_keep_the_scale(tmp_path):
    dm = ready(write_pairs(tmp_path / "sr", 3), pipeline="auto", patches=20, split=EVERYTHING_TRAINS)
    assert_doubled(batches := list(dm.train_dataloader()))
    dm.export(tmp_path / "out")
    again = ready({"name": "exported", "root": tmp_path / "out"}, pipeline="auto", patches=20)
    assert_same(list(again.train_dataloader()), batches)
    with pytest.raises(LazyDataError, match=r"is an export.*data/source=exported"):
        ready(tmp_path / "out")


DEEP = noise(1).astype(np.uint16) * 257 - 1


@pytest.mark.parametrize(
    ("name", "pixels", "options", "expected"),
    [
        ("a.png", noise(1), {}, noise(1) / 255),
        ("a.png", noise(1, channels=4), {}, noise(1, channels=4)[..., :3] / 255),
        ("a.png", noise(1), {"color": "gray"}, cv2.cvtColor(noise(1), cv2.COLOR_RGB2GRAY) / 255),
        ("a.png", noise(1), {"color": "gray", "target_color": "rgb"}, noise(1) / 255),
        ("a.png", noise(1)[..., 0], {}, noise(1)[..., 0] / 255),
        ("a.png", DEEP[..., 0], {}, DEEP[..., 0]),
        ("a.png", DEEP, {}, DEEP),
        ("a.tif", DEEP[..., 0] / np.float32(-7), {}, DEEP[..., 0] / np.float32(-7)),
        ("a.tif", DEEP[..., 0].astype(np.int32) - 9000, {}, DEEP[..., 0].astype(np.int32) - 9000),
        ("a.npy", DEEP[..., :2] / 3, {}, DEEP[..., :2] / 3),
    ],
)
def test_a_target_keeps_its_values_unless_it_is_a_colour_photo(tmp_path, name, pixels, options, expected):
    save_image(tmp_path / "images/a.png", noise(0))
    (file := tmp_path / "targets" / name).parent.mkdir()
    if name == "a.png":
        cv2.imwrite(str(file), pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
    else:
        (np.save if name == "a.npy" else tifffile.imwrite)(file, pixels)
    expected = chw(np.atleast_3d(expected).astype(np.float32))
    (item,) = served(pair(tmp_path, **options)).dataset("train")
    torch.testing.assert_close(item["target"], expected)
    (item,) = served(pair(tmp_path, **options), pipeline=Pipeline(fixed=[A.Resize(20, 24)])).dataset("train")
    assert item["target"].shape == (len(expected), 20, 24)


def test_large_jpegs_are_decoded_alike(tmp_path):
    for folder in ("images", "targets"):
        save_image(tmp_path / folder / "a.jpg", enlarged(noise(0, 143, 143), 7))
    ((image, target),) = ready(pair(tmp_path), pipeline=Pipeline(fixed=[A.Resize(60, 60)])).dataset("train")
    torch.testing.assert_close(image, target)


def test_div2k_is_read_with_the_suffix_that_the_error_gives(tmp_path):
    for number, split in enumerate(("train", "train", "valid", "test"), 1):
        save_image(tmp_path / f"DIV2K_{split}_LR/X2/000{number}x2.png", noise(number))
        if split != "test":
            save_image(tmp_path / f"DIV2K_{split}_HR/000{number}.png", enlarged(noise(number)))
    source = pair(tmp_path, images="DIV2K_{split}_LR/X2", targets="DIV2K_{split}_HR")
    with pytest.raises(LazyDataError, match="image_suffix='x2' and target_suffix=''"):
        ready(source)
    dm = ready(source | {"image_suffix": "x2"}, pipeline={"size": 8})
    assert [len(dm.keys(split)) for split in ("train", "val", "test")] == [2, 1, 1]
    assert_doubled([*dm.train_dataloader(), *dm.val_dataloader()])
    assert next(iter(dm.test_dataloader())).shape == (1, 3, 8, 8)


def test_images_and_targets_may_share_a_folder(tmp_path):
    for number in range(2):
        save_image(tmp_path / f"{number}/NOISY_SRGB.PNG", noise(number))
        save_image(tmp_path / f"{number}/GT_SRGB.PNG", enlarged(noise(number)))
    source = pair(tmp_path, images=".", targets=".", image_suffix="NOISY_SRGB", target_suffix="GT_SRGB")
    assert_doubled(list(ready(source, pipeline="plain", split=EVERYTHING_TRAINS).train_dataloader()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.png", None, "its target targets/b.png does not exist"),
        ("b.png", b"not a picture", "its target targets/b.png: not in an image format"),
        ("b.png", noise(0, 82, 96), "its target is 82x96 and its image 40x48"),
        ("b.png", noise(0)[..., 0], "set data.source.target_color"),
    ],
)
def test_a_bad_target_is_named(tmp_path, name, content, message):
    for file in ("images/a.png", "images/b.png", "targets/a.png"):
        save_image(tmp_path / file, noise(0))
    if isinstance(content, bytes):
        (tmp_path / "targets" / name).write_bytes(content)
    elif content is not None:
        save_image(tmp_path / "targets" / name, content)
    with pytest.raises(LazyDataError, match=message):
        list(module(pair(tmp_path), pipeline="auto", split=EVERYTHING_TRAINS).train_dataloader())


def test_names_that_no_suffix_pairs_are_sent_to_a_table(tmp_path):
    for number in range(3):
        save_image(tmp_path / f"images/rain-{number}.png", noise(0))
        save_image(tmp_path / f"targets/norain-{number}.png", noise(0))
    with pytest.raises(LazyDataError, match=r"No image in .* has a target.*data/source=table"):
        ready(pair(tmp_path))


def test_a_target_may_have_a_loader_of_its_own(tmp_path):
    save_image(tmp_path / "images/a.png", noise(0))
    (tmp_path / "targets").mkdir()
    np.savetxt(tmp_path / "targets/a.txt", np.full((40, 48), 2.5))
    with pytest.raises(LazyDataError, match=r"targets has no images.*data\.source\.extensions"):
        ready(pair(tmp_path))
    source = pair(tmp_path, extensions=[".png", ".txt"])
    (item,) = served(source | {"target_loader": np.loadtxt}).dataset("train")
    assert item["target"].unique().tolist() == [2.5]
    with pytest.raises(LazyDataError, match=r"targets/a\.txt: data\.source\.target_loader raised"):
        list(served(source | {"target_loader": np.load}).dataset("train"))


@pytest.mark.integration
def test_the_super_resolution_example_beats_bicubic(real_data, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", str(real_data / "flowers/daisy"), "--epochs=5", "--size=24"])
    runpy.run_path(str(REPOSITORY / "examples/super_resolution.py"), run_name="__main__")
    network, bicubic = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert network > bicubic + 0.3
