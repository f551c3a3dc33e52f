"""Tiny data sets for the sources with annotations. Each `write_*` fills a folder and returns the source's config."""

import ast
import contextlib
import json
import re
import unittest

import numpy as np
from PIL import ExifTags, Image
from support.common import no_warning, noise, ready, save_image

from lightning_lazydata import Pipeline

NAMES = ("cat", "dog", "fox")


def _photo(path, number):
    """40 to 43 pixels high and 48 to 52 wide, and like no other."""
    height, width = 40 + number % 4, 48 + number % 5
    save_image(path, noise([7, number], height, width))
    return width, height


def _objects(number):
    """None, one or two of (class, x0, y0, x1, y1)."""
    return [((number + k) % 3, 2 + 9 * k, 3 + number % 5, 20 + 9 * k, 30) for k in range((number + 1) % 3)]


def write_table(root, count=20):
    for number in range(count):
        _photo(root / "images" / f"{number:03d}.png", number)
    rows = [f"{number:03d},{NAMES[number % 3]},{1 + number / 2}\n" for number in range(count)]
    (root / "train.csv").write_text("id,species,weight\n" + "".join(rows))
    columns = {"image": "images/{id}.png", "label": "species", "key": "id", "extra": ["weight"]}
    return {"name": "table", "root": str(root / "train.csv"), **columns}


def write_segmentation(root, count=20):
    for number in range(count):
        width, height = _photo(root / "images" / f"{number:03d}.png", number)
        mask = np.zeros((height, width), np.uint8)
        for kind, x0, y0, x1, y1 in _objects(number):
            mask[y0:y1, x0:x1] = kind + 1
        save_image(root / "masks" / f"{number:03d}.png", mask)
    return {"name": "segmentation", "root": str(root), "classes": ["background", *NAMES]}


def write_coco(root, count=20):
    images, annotations = [], []
    for number in range(count):
        width, height = _photo(root / "images" / f"{number:03d}.png", number)
        images.append({"id": 100 + number, "file_name": f"{number:03d}.png", "width": width, "height": height})
        annotations += [
            {"image_id": 100 + number, "category_id": 1 + 5 * kind, "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0}
            for kind, x0, y0, x1, y1 in _objects(number)
        ]
    categories = [{"id": 1 + 5 * kind, "name": name} for kind, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "annotations.json").write_text(json.dumps(content))
    return {"name": "coco", "root": str(root)}


def write_coco_masks(root, count=20):
    source, content = write_coco(root, count), json.loads((root / "annotations.json").read_text())
    for annotation in content["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + width, y, x, y + height]]
    (root / "annotations.json").write_text(json.dumps(content))
    return source | {"masks": True}


def voc_xml(width, height, objects):
    """`objects` has (name, x0, y0, x1, y1)."""
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    things = "".join(f"  <object><name>{name}</name>{box.format(*corners)}</object>\n" for name, *corners in objects)
    return f"<annotation>\n  <size><width>{width}</width><height>{height}</height></size>\n{things}</annotation>\n"


def write_voc(root, count=20):
    for number in range(count):
        width, height = _photo(root / "JPEGImages" / f"{number:03d}.png", number)
        objects = [(NAMES[kind], *corners) for kind, *corners in _objects(number)]
        write(root / "Annotations" / f"{number:03d}.xml", voc_xml(width, height, objects))
    return {"name": "voc", "root": str(root)}


def write_yolo(root, count=20):
    for number in range(count):
        w, h = _photo(root / "images" / f"{number:03d}.png", number)
        lines = [
            f"{kind} {(x0 + x1) / 2 / w} {(y0 + y1) / 2 / h} {(x1 - x0) / w} {(y1 - y0) / h}\n"
            for kind, x0, y0, x1, y1 in _objects(number)
        ]
        write(root / "labels" / f"{number:03d}.txt", "".join(lines))
    write(root / "data.yaml", f"names: [{', '.join(NAMES)}]\n")
    return {"name": "yolo", "root": str(root)}


def write_labelme(root, count=20):
    for number in range(count):
        _photo(root / f"{number:03d}.png", number)
        shapes = [
            {"label": NAMES[kind], "points": [[x0, y0], [x1, y0], [x0, y1]]}
            for kind, x0, y0, x1, y1 in _objects(number)
        ]
        write(root / f"{number:03d}.json", json.dumps({"shapes": shapes}))
    return {"name": "labelme", "root": str(root), "masks": True}


def write_run_lengths(root, count=20):
    for number in range(count):
        _photo(root / f"{number:03d}.png", number)
    rows = [f"{n:03d},{name},{1 + n + 300 * k} 200\n" for n in range(count) for k, name in enumerate(NAMES)]
    columns = {"image": "id", "label": "class", "rle": "runs", "overlap": "planes"}
    return {"name": "table", "root": str(write(root / "train.csv", "id,class,runs\n" + "".join(rows))), **columns}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def unchanged(source, **arguments):
    """A module that is set up, and serves each sample as the source read it."""
    return ready(source, **({"pipeline": Pipeline(normalize=None), "storage": "none", "as_dict": True} | arguments))


def whole(source, **arguments):
    """The same, with nothing held out of train."""
    return unchanged(source, split={"val": 0, "test": 0}, **arguments)


def by_key(dm, split="train"):
    dataset = dm.dataset(split, "eval")
    return {key: dataset[position] for position, key in enumerate(dm.keys(split))}


def save_turned(path, upright, orientation):
    """Saves pixels as a camera would that marks them with this EXIF orientation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return save_image(path, stored(upright, orientation), exif=exif)


def stored(upright, orientation):
    """Undoes what Pillow's `exif_transpose` does for the orientation."""
    turn = Image.Transpose
    undo = [None, None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM]
    undo += [turn.TRANSPOSE, turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    return upright if orientation == 1 else np.asarray(Image.fromarray(upright).transpose(undo[orientation]))


def box_around(pixels):
    rows, columns = np.nonzero(pixels)
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


@contextlib.contextmanager
def logged(pattern):
    """The block logs a line that matches, and gives no warning. Gives a list that then holds such lines."""
    lines = []
    with no_warning(), unittest.TestCase().assertLogs("lightning_lazydata") as log:
        yield lines
    lines += [line for line in log.output if re.search(pattern, line)]
    assert lines, log.output


def advice(message, option):
    """The value that a message says to give an option."""
    return {option: ast.literal_eval(re.search(rf"data\.source\.{option}=(\{{.*?\}}|\[.*?\]|'.*?')", str(message))[1])}


def save_images(root, *names):
    for seed, name in enumerate(names):
        save_image(root / name, noise(seed, 20, 40))
    return root


def splits_of(index):
    return {key: index.meta.splits[code] for key, code in zip(index.keys, index.columns["_split"], strict=True)}


def pixels_of(sample):
    return sample["image"].permute(1, 2, 0).numpy()
