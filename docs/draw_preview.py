"""Makes docs/preview.png, from shapes and masks that it draws itself: python docs/draw_preview.py"""

import tempfile
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
from PIL import Image, ImageDraw

from lightning_lazydata import LazyDataModule, Pipeline

CLASSES = ["background", "triangle", "square", "circle"]
WIDTH, HEIGHT = 640, 480


def draw_scene(seed: int) -> tuple[Image.Image, Image.Image]:
    """One of each shape, standing on a horizon."""
    random = np.random.default_rng(seed)
    sky, ground = random.integers((190, 205, 215), (225, 230, 245)), random.integers((150, 150, 120), (190, 180, 150))
    image, mask = Image.new("RGB", (WIDTH, HEIGHT), tuple(sky)), Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(image).rectangle((0, int(random.integers(250, 320)), WIDTH, HEIGHT), tuple(ground))
    for place, label in enumerate(random.permutation([1, 2, 3]).tolist()):
        circle = 130 + 190 * place, int(random.integers(120, 370)), int(random.integers(70, 105))
        turn = int(random.integers(90))
        for canvas, ink in ((image, tuple(random.integers(170, 250, 3))), (mask, label)):
            ImageDraw.Draw(canvas).regular_polygon(circle, {1: 3, 2: 4, 3: 90}[label], turn, ink)
    return image, mask


def main(path: Path) -> None:
    exact = {"mask_interpolation": cv2.INTER_NEAREST_EXACT}
    pipeline = Pipeline(
        fixed=[A.SmallestMaxSize(256, **exact)],
        train=[A.Rotate(25, p=1), A.RandomResizedCrop((224, 224), scale=(0.35, 0.9), **exact), A.HorizontalFlip()],
        eval=[A.CenterCrop(224, 224)],
    )
    with tempfile.TemporaryDirectory() as root:
        for seed in range(2):
            for folder, picture in zip(("images", "masks"), draw_scene(seed + 1), strict=True):
                Path(root, folder).mkdir(exist_ok=True)
                picture.save(Path(root, folder, f"scene_{seed}.png"))
        source = {"name": "segmentation", "root": root, "classes": CLASSES}
        sheet = LazyDataModule(source, pipeline=pipeline).preview(augmentations=2)
    sheet.quantize(128, dither=Image.Dither.NONE).save(path, optimize=True)


if __name__ == "__main__":
    main(Path(__file__).with_name("preview.png"))
