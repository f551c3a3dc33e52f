"""What the cache files under a hash of a source's options. The expected values are those of the first release."""

import sys

import pytest
import xxhash
from support.texts import write

from lightning_lazydata import sources
from lightning_lazydata.files.arrayfile import load_bundle
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter

MASKS = {"mask_values": {255: 1}, "ignore_index": 9}
OPTIONS = {
    "ImageFolder": {},
    "Table": {"image": "{id}.png", "mask": "mask", "features": ["size"], **MASKS},
    "Segmentation": MASKS,
    "Coco": {},
    "Voc": {},
    "Yolo": {},
    "Arrays": {"image": "x", "label": "y"},
    "LMDB": {"image": "x{index}", "mask": "y{index}", **MASKS},
    "WebDataset": {"mask": "png", **MASKS},
    "Lines": {},
}
IDENTITIES = {
    "ImageFolder": "d6b43bd75fcdb6f3",
    "Table": "b5589864ebb1f99e",
    "Segmentation": "01624c7d8df6dc66",
    "Coco": "012ba7e6745298f0",
    "Voc": "da419caef4b3b885",
    "Yolo": "7c725c326483074c",
    "Arrays": "573139c759e5837a",
    "LMDB": "6cfb421a58a7df49",
    "WebDataset": "e52b1778d1970f2d",
    "Lines": "1dd20bc3312ec36f",
}


@pytest.mark.skipif(sys.platform == "win32", reason="the root is part of the hash")
@pytest.mark.parametrize("name", OPTIONS)
def test_a_source_keeps_its_identity_so_that_an_upgrade_reads_no_file_again(name):
    """It holds the names of the source's attributes and of their classes. To rename one, write out `identity`."""
    source = getattr(sources, name)("/no/such/data", **OPTIONS[name])
    assert hash_of(Fingerprinter()(source.identity())) == IDENTITIES[name]


def test_a_converted_table_keeps_its_name_so_that_an_upgrade_leaves_no_second_copy(tmp_path):
    root = write(tmp_path / "t.csv", "größe,y\n1,a\n")
    index = sources.Table(root, features=["größe"], label="y", classes=["a"]).scan()
    options = (
        r"[1, Rows(features=FeatureOptions(columns=['gr\xf6\xdfe'], categorical=[], standardize=False, "
        "missing='mean'), text=None, listed=True, key=None, group=None, split=None, label=['y'], several_labels=False, "
        f"extra=[], labeller=Labeller(kind='auto', separator=None, classes=['a'], place={root!a}, takes_tags=True, "
        "words=())), 'utf-8']"
    )
    subject = f"the columns ({xxhash.xxh3_64_hexdigest(options.encode())}) of {root}"
    assert load_bundle(index.path)[0]["subject"] == subject


def test_a_table_that_was_converted_in_another_format_is_converted_again_and_replaced(tmp_path, monkeypatch):
    def convert():
        source = sources.Table(tmp_path / "t.csv", features=["x"], label="y")
        source.derived = DerivedFiles(tmp_path / "derived")
        return source.scan().path

    write(tmp_path / "t.csv", "x,y\n1,a\n")
    with monkeypatch.context() as patched:
        patched.setattr("lightning_lazydata.sources.table.source._FORMAT", 1)
        old = convert()
    assert convert().exists()
    assert not old.exists()
