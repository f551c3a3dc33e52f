"""A zip file of images is read like its folder."""

import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
from support.annotated import unchanged, write
from support.common import assert_same, epoch, module, noise, save_image
from support.containers import encoded

from lightning_lazydata.errors import SourceError, UnreadableError
from lightning_lazydata.sources import ImageFolder


@pytest.mark.slow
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
    for seed, name in enumerate(("train/a/0.png", "train/é/0.png", "val/a/0.png")):
        save_image(tmp_path / "d" / name, noise(seed))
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


def test_a_name_in_the_unicode_path_field_is_the_one_that_counts(tmp_path):
    name, stored = "猫/a.png".encode(), "猫/a.png".encode("gbk")
    member = zipfile.ZipInfo("@@/a.png")
    member.extra = struct.pack("<HHBL", 0x7075, 5 + len(name), 1, zlib.crc32(stored)) + name
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, encoded(noise(0)))
        archive.writestr("dog/b.png", encoded(noise(1)))
    path.write_bytes(path.read_bytes().replace(b"@@/a.png", stored))
    source = ImageFolder(path)
    assert list(source.scan().keys) == ["dog/b.png", "猫/a.png"]
    assert source.read({"key": "猫/a.png"})["image"].data == encoded(noise(0))
