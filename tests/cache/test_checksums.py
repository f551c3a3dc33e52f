"""A flipped bit in any file of the cache is found, and the file is made again."""

import contextlib
import gc
import time

import numpy as np
import pytest
from support.caches import cache_dir, noisy, tables, unsplit
from support.command import lazydata
from support.common import draw_photos, module

from lightning_lazydata.files import arrayfile
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards import format as shards


def flip(file, at, bit=0):
    content = bytearray(file.read_bytes())
    content[at] ^= 1 << bit
    file.write_bytes(content)


def each_flip(file):
    sound = file.read_bytes()
    for at in range(len(sound)):
        for bit in (at % 8, 1):
            flip(file, at, bit)
            yield
            file.write_bytes(sound)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning", "ignore::UserWarning")
def test_no_flipped_bit_changes_what_a_bundle_or_a_table_holds(tmp_path):
    arrayfile.save_bundle(bundle := tmp_path / "bundle", {"name": "a"}, {"labels": np.arange(3)})
    for _ in each_flip(bundle):
        with contextlib.suppress(ValueError):
            meta, arrays = arrayfile.load_bundle(bundle)
            assert (meta, {name: array.tolist() for name, array in arrays.items()}) == (
                {"name": "a"},
                {"labels": [0, 1, 2]},
            )
    unsplit(noisy(1)).prepare_data()
    (file,) = tables()
    sound = np.load(file)
    for _ in each_flip(file):
        table = shards.load_table(file, file.name)
        assert table is None or (table.dtype, table.tobytes()) == (sound.dtype, sound.tobytes())


@pytest.fixture
def labels_of(tmp_path, monkeypatch):
    """Reads the labels of three sources, which between them write each kind of file."""
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() + 3600 * 10**9)
    (draw_photos(tmp_path / "photos", {"cat": 2, "dog": 2}) / "cat" / "bad.jpg").write_text("no image")
    (tmp_path / "table.csv").write_text("x,label\n1,a\n2,b\n3,b\n")
    np.savez_compressed(tmp_path / "arrays.npz", x=np.zeros((3, 2), np.float32), y=np.array([0, 1, 1]))
    plain = {"split": {"val": 0, "test": 0}, "batch_size": 1, "on_error": "skip"}

    def read():
        found = []
        for source in (
            tmp_path / "photos",
            {"name": "table", "root": tmp_path / "table.csv", "features": ["x"], "label": "label"},
            {"name": "arrays", "root": tmp_path / "arrays.npz", "features": "x", "label": "y"},
        ):
            (dm := module(source, **plain, **({"pipeline": None} if isinstance(source, dict) else {}))).prepare_data()
            found.append(list(dm.labels()))
        return found

    return read


KINDS = [
    *("*/indexes/*.index", "*/manifest.json", "*/sources/*.json", "*/shards/*.unreadable.json", "*/shards/*.rows.npy"),
    *("sources/*.kept", "sources/*.stamps", "sources/*.json", "sources/*.unpacked"),
]


@pytest.mark.slow
@pytest.mark.parametrize("repair", [False, True])
def test_a_flipped_bit_in_each_kind_of_file_is_found_and_changes_no_label(labels_of, repair):
    expected = labels_of()
    gc.collect()
    assert lazydata("cache", "verify", "--json").json["not_checked"] == {}
    for pattern in KINDS:
        files = list(cache_dir().glob(pattern))
        assert files, pattern
        for file in files:
            flip(file, 10 if "rows" in pattern else -8)
        outcome = lazydata("cache", "verify", "--json", *["--repair"] * repair)
        assert (len(outcome.json["damaged"]), outcome.status) == (len(files), int(not repair)), pattern
        assert labels_of() == expected, pattern
        gc.collect(1)
        assert lazydata("cache", "verify", "--json").json["damaged"] == {}, pattern


def test_a_damaged_listing_is_absent(tmp_path):
    (derived := DerivedFiles(tmp_path)).save_listing("subject", 1, {"labels": np.arange(3)})
    assert derived.load_listing("subject", 1)["labels"].tolist() == [0, 1, 2]
    flip(next(tmp_path.iterdir()), -8)
    assert derived.load_listing("subject", 1) is None


def test_an_index_with_no_checksum_is_checked_by_its_name(tmp_path):
    index = Index(["a", "b"], labels=[0, 1], classes=["cat", "dog"])
    path = index.shared(tmp_path).path
    content = path.read_bytes()
    at, length = content.index(b'"checksum"'), len('"checksum": "0123456789abcdef",')
    path.write_bytes(old := content[:at] + b" " * length + content[at + length :])
    assert (index.shared(tmp_path).path.read_bytes(), Index.load(path).classes) == (old, ["cat", "dog"])
    flip(path, -8)
    assert index.shared(tmp_path).columns["label"].tolist() == [0, 1]
