"""Guesses which source a path needs, for hints in messages. A guess never decides how data is read."""

from pathlib import Path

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
    "exported": ("export.json",),
    "lmdb": ("data.mdb",),
    "coco": ("annotations/*.json", "*annotations*.json", "*/_annotations.coco.json"),
    "voc": ("[Aa]nnotations/*.xml", "*.xml", "train/*.xml"),
    "yolo": ("labels/*.txt", "labels/*/*.txt", "*/labels/*.txt"),
    "segmentation": ("*masks", "train*annot", "train/masks", "JPEGImages"),
    "table": ("*.csv", "*.parquet", "data/*.parquet"),
    "webdataset": ("*.tar",),
    "arrays": ("*.h5", "*.npz"),
}


def suggest_source(root: Path) -> str:
    """A sentence that names the source which this file or folder seems to need, or "" if none fits."""
    if not root.is_dir():
        name = next((name for name, endings in _BY_ENDING.items() if root.name.lower().endswith(endings)), None)
        return f"For such a file, {_choose(name)}." if name else ""
    for name, patterns in _BY_CONTENT.items():
        for pattern in patterns:
            if sign := min(root.glob(pattern), default=None):
                return f"It has {sign.relative_to(root).as_posix()}, so {_choose(name)}."
    return ""


def is_export(root: Path) -> bool:
    """Whether `dm.export` wrote this folder. Labelling tools write an `export.json` too, but no index."""
    return (root / "export.json").is_file() and any(root.glob("*.index"))


def _choose(name: str) -> str:
    return f"try data/source={name} (in Python, {{'name': {name!r}, 'root': ...}})"
