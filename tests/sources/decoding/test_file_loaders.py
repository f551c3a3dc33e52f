"""`.npy` files, and file types that the user's `loader` reads."""

import functools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import annotated
from support.annotated import by_key, pixels_of, unchanged, whole, write
from support.common import assert_same, noise, save_image

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.sources import ImageFolder


def read_raw(path, scale=1):
    with open(Path(path).with_name("reads"), "a") as log:
        log.write(".")
    return np.fromfile(path, np.uint8).reshape(40, 48, -1) // scale


def test_a_loader_reads_each_file_once_until_it_or_the_file_changes(tmp_path, caplog, settled):
    for seed in range(12):
        write(tmp_path / f"d/a/{seed:02d}.RAW", noise(seed).tobytes())
    source, reads = {"root": tmp_path / "d", "extensions": [".raw"], "loader": read_raw}, tmp_path / "d/a/reads"
    assert np.array_equal(pixels_of(whole(source, storage="memmap").dataset("train")[3]), noise(3))
    reads.write_text("")
    whole(source, storage="memmap")
    assert len(reads.read_text()) <= 3
    write(tmp_path / "d/a/03.RAW", noise(99).tobytes())
    assert np.array_equal(pixels_of(whole(source, storage="memmap").dataset("train")[3]), noise(99))
    assert "reusing 11 samples; 1 changed" in caplog.text
    halved = {"_target_": f"{__name__}.read_raw", "scale": 2}
    assert np.array_equal(
        pixels_of(whole({**source, "loader": halved}, storage="memmap").dataset("train")[0]), noise(0) // 2
    )
    assert "new cache (source.loader" in caplog.text
    write(tmp_path / "d/a/03.RAW", b"short")
    with pytest.raises(UnreadableError, match=r"a/03\.RAW.*loader raised ValueError"):
        whole(source, storage="memmap")


def test_sources_with_two_loaders_do_not_share_records(tmp_path):
    write(tmp_path / "d/a/0.raw", noise(0).tobytes())
    one, two = (
        ImageFolder(tmp_path / "d", extensions="raw", loader=functools.partial(read_raw, scale=n)) for n in (1, 2)
    )
    dm = unchanged({"train": one, "val": two}, storage="memmap")
    assert np.array_equal(pixels_of(dm.dataset("train")[0]) // 2, pixels_of(dm.dataset("val")[0]))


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
    assert np.array_equal(pixels_of(dm.dataset("predict")[0]), noise(0)[:, :, ::-1])
    assert_same(dm.transform(path), dm.dataset("predict")[0]["image"])
