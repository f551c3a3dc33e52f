"""Draws the files that this release added to `data/`."""

import json

import datasets


def write_instances(root):
    """The objects of `keypoints.json`, each with a triangle or a run-length mask, and with named keypoints."""
    content = json.loads((root / "keypoints.json").read_text())
    for number, found in enumerate(content["annotations"], 1):
        left, top, width, height = found["bbox"]
        image = content["images"][found["image_id"]]
        rows, columns = image["height"], image["width"]
        runs = [left * rows + top, height, rows - height, height // 2]
        lengths = {"size": [rows, columns], "counts": [*runs, rows * columns - sum(runs)]}
        triangle = [[left, top, left + width, top, left, top + height]]
        found |= {"id": number, "segmentation": triangle if number % 3 else lengths}
    for category in content["categories"]:
        category["keypoints"] = ["left_ear", "right_ear", "nose"]
    (root / "instances.json").write_text(json.dumps(content) + "\n")


def write_parquet(file):
    """No row is an owl, so the ids of `species` in a batch tell how the classes were found."""
    rows = {"size": [number * 1.5 for number in range(12)], "habitat": [0, 1] * 6, "species": [0, 2, 3] * 4}
    table = datasets.Dataset.from_dict(rows).cast_column("habitat", datasets.ClassLabel(names=["wood", "field"]))
    table.cast_column("species", datasets.ClassLabel(names=["fox", "owl", "dog", "cat"])).to_parquet(file)


def draw_all(root):
    write_instances(root / "scenes")
    write_parquet(root / "species.parquet")
