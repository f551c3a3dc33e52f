"""Writes a tiny export and the split lists of each kind of source in today's format, for later versions to read.

Run it once for each new format, as `PYTHONPATH=tests python tests/export/write_exports.py`. Keep the older folders.
"""

import json
import tempfile
from pathlib import Path

import torch
from support import annotated, containers, texts
from support.common import module

from lightning_lazydata.shards.manifest import FORMAT

FOLDER = Path(__file__).with_name("formats")
SMALL = {"fixed": {"Resize": {"height": 4, "width": 5, "interpolation": 0}}, "normalize": None}
TOKENS = {"fixed": {"Tokenize": {"tokenizer": {"_target_": "support.texts.letters", "_partial_": True}}}}


def write_keypoints(root):
    source = annotated.write_coco(root)
    content = json.loads((file := root / "annotations.json").read_text())
    for annotation in content["annotations"]:
        annotation["keypoints"] = [*annotation["bbox"][:2], 2, 0, 0, 0]
    file.write_text(json.dumps(content))
    return source


def write_features(root):
    rows = "".join(f"{n * 1.5 if n % 7 else ''},{'xyz'[n % 3]},{n / 4},{n // 2}\n" for n in range(20))
    (table := root / "t.csv").write_text(f"size,kind,y,home\n{rows}")
    columns = {"features": ["size", "kind"], "label": "y", "group": "home"}
    return {"name": "table", "root": str(table), "standardize": True, **columns}


def write_table_text(root):
    (table := root / "t.csv").write_text("words,tags\n" + "".join(f"é {n},{'a b c'[n % 3 * 2 :]}\n" for n in range(20)))
    return {"name": "table", "root": str(table), "text": "words", "label": "tags", "label_separator": " "}


def write_joined(root):
    (root / "npz").mkdir()
    return [containers.write_npz(root / "npz"), containers.write_webdataset(root)]


#: Each case's source, pipeline and further arguments.
CASES = {
    "folders": (containers.write_image_folder, SMALL | {"normalize": "dataset"}, {"codec": "jpeg"}),
    "table": (annotated.write_table, SMALL, {"storage": "pt"}),
    "masks": (annotated.write_segmentation, SMALL, {"storage": "hdf5", "codec": "png"}),
    "keypoints": (write_keypoints, SMALL, {"storage": "webdataset"}),
    "lmdb": (containers.write_lmdb, SMALL, {}),
    "joined": (write_joined, SMALL, {}),
    "features": (write_features, "auto", {}),
    "table-text": (write_table_text, "auto", {}),
    "lines": (texts.write_lines, "auto", {}),
    "tokens": (texts.write_lines, TOKENS, {}),
}


def module_of(case, root, split):
    write, pipeline, arguments = CASES[case]
    return module(write(root), pipeline=pipeline, split=split, as_dict=True, executor=0, **arguments)


def keys_of(dm):
    return {split: list(dm.keys(split)) for split in ("train", "val", "test")}


def leaves(value, path=""):
    """Each part of a batch under its own name, as values that JSON holds."""
    if isinstance(value, torch.Tensor):
        return {f"{path} {value.dtype} {list(value.shape)}": value.flatten().tolist()}
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}/{key}").items()}
    return {path: value}


if __name__ == "__main__":
    for case in CASES:
        (target := FOLDER / str(FORMAT) / case).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as root:
            dm = module_of(case, Path(root), {"val": 4, "test": 2})
            dm.export(target / "export")
            dm.save_split(target / "lists")
            expected = {"classes": dm.classes, "keys": keys_of(dm), "val": leaves(list(dm.dataloader("val")))}
        (target / "expected.json").write_text(json.dumps(expected) + "\n")
