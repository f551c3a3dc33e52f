"""Input past a limit gets a quick refusal that names the file, and a lack of memory is never blamed on a file."""

import contextlib
import os
import sys
import tarfile

import numpy as np
import psutil
import pytest
from support.annotated import logged, write, write_coco, write_voc, write_yolo
from support.command import lazydata
from support.common import draw_photos, module, noise, ready, save_image
from support.programs import run_python

from lightning_lazydata.errors import (
    LazyDataError,
    OutOfMemoryError,
    SourceError,
    UnreadableError,
    log,
)
from lightning_lazydata.files import derived
from lightning_lazydata.sources import ImageFolder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory, and sparse files")
GB = 10**9


@contextlib.contextmanager
def capped(spare=600_000_000):
    """The block may take this much more memory. Mapped files do not count."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def sparse(path, start, size=GB):
    os.truncate(write(path, start), size)
    return path


@pytest.mark.parametrize("count", [2, 11])
def test_folders_that_link_to_each_other_are_refused(tmp_path, count):
    root = draw_photos(tmp_path / "data", dict.fromkeys("abcdefghijk"[:count], 1))
    for folder in root.iterdir():
        for other in set(root.iterdir()) - {folder}:
            (folder / other.name).symlink_to(other)
    for classes in (None, []):
        with pytest.raises(SourceError, match=r"data/a/b/a leads back to .*link to each other"):
            ImageFolder(root, classes=classes).scan()


@pytest.mark.slow
def test_links_that_multiply_without_a_loop_are_refused(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for side in "lr":
            (tmp_path / str(level) / side).symlink_to(tmp_path / str(level + 1))
    save_image(tmp_path / "30" / "a.png", noise(0))
    with pytest.raises(SourceError, match="over 1,000 ways to reach"):
        ImageFolder(tmp_path / "0").scan()


def test_a_link_from_a_linked_class_back_to_the_root_adds_no_samples(tmp_path):
    root, elsewhere = draw_photos(tmp_path / "data", {"a": 1}), draw_photos(tmp_path / "other", {"b": 1}) / "b"
    (root / "b").symlink_to(elsewhere)
    (elsewhere / "home").symlink_to(root)
    assert list(ImageFolder(root).scan().keys) == ["a/a_000.jpg", "b/b_000.jpg"]


def test_folders_nested_too_deeply_are_refused(tmp_path):
    save_image(tmp_path.joinpath(*"d" * 150, "a.png"), noise(0))
    with pytest.raises(SourceError, match="d/d is over the limit of 100 nested folders"):
        ImageFolder(tmp_path).scan()


def test_a_pipe_among_images_is_an_unreadable_sample(tmp_path):
    root = draw_photos(tmp_path / "data", {"a": 5, "b": 5})
    os.mkfifo(root / "a" / "p.png")
    with pytest.raises(UnreadableError, match=r"a/p\.png.*pipe"):
        ready(root)
    with logged("pipe"):
        assert list(ready(root, on_error="skip").skipped) == ["a/p.png"]


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("lines", "p.txt", {}),
        ("webdataset", "p.tar", {}),
        ("coco", "annotations.json", {}),
        ("yolo", "data.yaml", {}),
        ("arrays", "p.npy", {"image": "p.npy"}),
        ("table", "p.csv", {"root": "p.csv", "image": "path"}),
        ("arrays", "p.h5", {"root": "p.h5", "image": "x"}),
    ],
)
def test_a_pipe_in_place_of_any_other_file_is_refused(tmp_path, name, file, options):
    os.mkfifo(tmp_path / file)
    with pytest.raises((LazyDataError, OSError), match=rf"(?s)(?=.*{file})(?=.*is a pipe)"):
        ready({"name": name, **options, "root": tmp_path / options.get("root", "")}, pipeline=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "start"),
    [("t.csv", ""), ("t.csv", "path\n" + "a.png\n" * 99), ("t.jsonl", '{"path": "a.png"}\n'), ("t.txt", "a.png x\n")],
    ids=["header", "row", "jsonl", "list"],
)
def test_a_huge_line_in_a_table_is_refused(tmp_path, file, start):
    source = {"name": "table", "root": sparse(tmp_path / file, start), "image": "path"}
    with capped(), pytest.raises(SourceError, match=rf"{file}.* over "):
        ready(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "file"),
    [
        (write_coco, "annotations.json"),
        (write_voc, "Annotations/000.xml"),
        (write_voc, "ImageSets/Main/train.txt"),
        (write_yolo, "labels/000.txt"),
        (write_yolo, "data.yaml"),
    ],
)
def test_a_huge_annotation_file_is_refused(tmp_path, writer, file):
    source = writer(tmp_path, 2)
    sparse(tmp_path / file, "")
    with capped(), pytest.raises(SourceError, match=file):
        ready(source)


@pytest.mark.slow
def test_a_huge_split_list_is_refused_when_read_or_replaced(tmp_path, photos):
    path = sparse(tmp_path / "val.txt", "cat_000.jpg\n")
    with capped(), pytest.raises(SourceError, match=r"val\.txt, line 2 is over the limit"):
        ready(photos, split={"val": str(path)})
    with capped(), pytest.raises(SourceError, match=r"val\.txt, line 2 is over the limit"):
        module(photos).save_split(tmp_path)


@pytest.mark.parametrize(("name", "file"), [("coco", "a.json"), ("table", "a.jsonl"), ("yolo", "a.yaml")])
def test_text_nested_too_deeply_is_refused(tmp_path, name, file):
    with pytest.raises(SourceError, match=rf"{file} is nested too deeply"):
        ready({"name": name, "root": write(tmp_path / file, '{"a":' * 1_000_000)})


@pytest.mark.slow
@pytest.mark.parametrize(("header", "reason"), [(False, "not in an image format"), (True, "3 GB is too much")])
def test_a_huge_file_that_is_no_image_is_unreadable(tmp_path, header, reason):
    root = draw_photos(tmp_path / "data", {"a": 5, "b": 5})
    sparse(root / "a" / "film.jpg", (root / "a" / "a_000.jpg").read_bytes() if header else b"", 3 * GB)
    with capped(), pytest.raises(UnreadableError, match=rf"a/film\.jpg.*{reason}"):
        ready(root, executor=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jpg", "a.cls"])
def test_a_huge_member_of_a_tar_is_refused(tmp_path, name):
    other, huge = tarfile.TarInfo("a.png"), tarfile.TarInfo(name)
    huge.size = GB
    path = sparse(tmp_path / "a.tar", other.tobuf() + huge.tobuf(), GB + 10240)
    with capped(), pytest.raises(LazyDataError, match=r"a\.cls is over the limit|a: not in an image format"):
        ready({"name": "webdataset", "root": path}, split={"val": 0, "test": 0})


DECODE_UNDER_CAPS = """
import pathlib, resource, sys, psutil
from lightning_lazydata.sources import ImageFile
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    file, outcomes = ImageFile(path.read_bytes(), "unchanged"), set()
    whole = file.decode()
    for spare in (2, 20, 40, 60, 90, 2000):
        limit = psutil.Process().memory_info().vms + spare * 10**6
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        try:
            outcomes.add("decoded" if file.decode().dtype == whole.dtype else "wrong")
        except Exception as error:
            outcomes.add("memory" if isinstance(error, MemoryError) else repr(error))
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print(path.name, *sorted(outcomes))
"""


@pytest.mark.slow
def test_running_out_of_memory_on_a_sound_image_is_a_memory_error(tmp_path):
    import cv2

    folder, pixels = tmp_path / "sound", np.zeros((3500, 3500, 3), np.uint8)
    forms = {"a.jpg": {}, "b.jpg": {"progressive": True}, "c.webp": {"method": 0}, "d.tif": {"compression": "tiff_lzw"}}
    for name, options in forms.items():
        save_image(folder / name, pixels, **options)
    cv2.imwrite(str(folder / "e.png"), pixels[:2400].astype(np.uint16))
    done = run_python("-c", DECODE_UNDER_CAPS, folder)
    assert done.stdout.splitlines() == [f"{name} decoded memory" for name in [*forms, "e.png"]], done.stderr


@pytest.mark.slow
def test_control_codes_in_names_reach_no_terminal(tmp_path, caplog):
    name = "a\x1b[2J\x9b\r\u202e"
    root = draw_photos(tmp_path / "data", {name: 5, "b": 5})
    write(root / name / "\x1b]0;x\x07.jpg", "no image")
    texts = []
    for command in ("info", "audit", "prepare"):
        outcome = lazydata(command, root, "data.pipeline.size=28")
        texts.append(outcome.out + outcome.err)
    with pytest.raises(UnreadableError) as error:
        ready(root)
    with logged("leaving out") as lines:
        assert ready(root, on_error="skip", split={"val": 0, "test": 0}).classes == [name, "b"]
    log.info("%s", name)
    for text in (*texts, str(error.value), *lines, caplog.messages[-1]):
        assert r"a\x1b[2J\x9b\r" in text
        assert text.replace("\n", "").isprintable()


def test_a_lack_of_memory_while_unpacking_is_not_called_damage(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(write(tmp_path / "0.cls", "1"), "0.cls")
    monkeypatch.setattr(derived, "READ_BYTES", 2 * GB)
    with capped(), pytest.raises(OutOfMemoryError, match=r"unpacking .*a\.tgz"):
        module({"name": "webdataset", "root": tmp_path / "a.tgz"}).keys()
