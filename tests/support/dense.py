"""Tiny data sets whose samples have several files. Each `write_*` fills a folder and returns the source's config."""

import numpy as np
from support.common import noise, save_image


def enlarged(image, scale=2):
    return image.repeat(scale, 0).repeat(scale, 1)


def write_pairs(root, count=20):
    """Images of several sizes, each with a target that repeats its pixels twice over."""
    for number in range(count):
        image = noise([11, number], 40 + number % 4, 48 + number % 5)
        save_image(root / "small" / f"{number:03d}.png", image)
        save_image(root / "large" / f"{number:03d}_hr.png", enlarged(image))
    return {"name": "pairs", "root": str(root), "images": "small", "targets": "large", "target_suffix": "_hr"}


def write_changes(root, count=6):
    """A table in which every other file of a row follows from `before`."""
    folders = ("before", "after", "change", "depth", "edges")
    for number in range(count):
        image = noise([12, number])
        red = image[..., 0]
        for folder, pixels in zip(folders, (image, ~image, red % 2, red.astype(np.uint16) * 200, red), strict=True):
            save_image(root / folder / f"{number}.png", pixels)
    rows = [",".join([str(number), *(f"{folder}/{number}.png" for folder in folders)]) for number in range(count)]
    (root / "t.csv").write_text("\n".join([f"id,{','.join(folders)}", *rows]) + "\n")
    return {"name": "table", "root": str(root / "t.csv"), "image": ["before", "after"], "mask": "change"}
