"""Guesses which source a path needs, for hints in messages. A guess never decides how data is read."""

import contextlib
from pathlib import Path

from lightning_lazydata.files.user_files import open_file

_BY_ENDING = {
    "exported": ("export.json",),
    "table": (".csv", ".tsv", ".parquet", ".pq"),
    "lines": (".txt", ".jsonl", ".ndjson"),
    "coco": (".json",),
    "yolo": (".yaml", ".yml"),
    "arrays": (".h5", ".hdf5", ".npy", ".npz"),
    "lmdb": (".mdb", ".lmdb"),
    "webdataset": (".tar", ".tgz", ".tar.gz"),
}
# The first match wins, so the surer signs come first.
_BY_CONTENT = {
    "labelme": ("*.json", "*/*.json"),
    "exported": ("export.json",),
    "lmdb": ("data.mdb",),
    "coco": ("annotations/*.json", "*annotations*.json", "*/_annotations.coco.json"),
    "voc": ("[Aa]nnotations/*.xml", "*.xml", "train/*.xml"),
    "yolo": ("labels/*.txt", "labels/*/*.txt", "*/labels/*.txt"),
    "segmentation": ("*masks", "train*annot", "train/masks", "JPEGImages", "annotations/*/*.png", "gtFine"),
    "table": ("*.csv", "*.parquet", "data/*.parquet"),
    "webdataset": ("*.tar",),
    "arrays": ("*.h5", "*.npz"),
}


def suggest_source(root: Path) -> str:
    """A sentence that names the source which this file or folder seems to need, or "" if none fits."""
    if not root.is_dir():
        name = next((name for name, endings in _BY_ENDING.items() if root.name.lower().endswith(endings)), None)
        return f"For such a file, {_choose(name)}." if name else ""
    signs = ((name, root.glob(pattern)) for name, patterns in _BY_CONTENT.items() for pattern in patterns)
    for name, found in signs:
        if (sign := min(found, default=None)) and (name != "labelme" or _has_shapes(sign)):
            return f"It has {sign.relative_to(root).as_posix()}, so {_choose(name)}."
    return ""


def _has_shapes(file: Path) -> bool:
    with contextlib.suppress(OSError), open_file(file) as opened:
        return b'"shapes"' in opened.read(4096)
    return False


def is_export(root: Path) -> bool:
    """Whether `dm.export` wrote this folder. Labelling tools write an `export.json` too, but no index."""
    return (root / "export.json").is_file() and any(root.glob("*.index"))


def _choose(name: str) -> str:
    return f"try data/source={name} (in Python, {{'name': {name!r}, 'root': ...}})"
