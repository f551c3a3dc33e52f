"""What tests of every area share."""

import contextlib
import copy
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_lazydata import LazyDataModule, LazyDataWarning, Pipeline

REPOSITORY = Path(__file__).resolve().parents[2]
#: Copying it takes a tenth of the time of reading its config again, and tests make thousands of modules.
SMALL_IMAGENET = Pipeline.preset("imagenet", size=28)


def not_on_windows(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=reason)


def page_text(name):
    return (REPOSITORY / name).read_text(encoding="utf-8")


def code_blocks(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page_text(name), re.DOTALL)


def code_block(name, words, language="python"):
    """The one block of a page that has these words."""
    (block,) = [block for block in code_blocks(name, language) if words in block]
    return block


def noise(seed, height=40, width=48, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def draw_photos(root, counts=None, seed=0):
    """Class folders of JPEGs named like cat/cat_007.jpg, 40 to 55 pixels a side, all different."""
    for number, (name, count) in enumerate((counts or {"cat": 20, "dog": 20, "fox": 20}).items()):
        for i in range(count):
            save_image(root / name / f"{name}_{i:03d}.jpg", noise([seed, number, i], 40 + i % 16, 55 - i % 7))
    return root


def module(source, **arguments):
    """A DataModule with small images, small batches and no workers, unless the arguments say otherwise."""
    defaults = {"pipeline": copy.deepcopy(SMALL_IMAGENET), "batch_size": 8, "num_workers": 0}
    return LazyDataModule(source, **(defaults | arguments))


def ready(source, **arguments):
    dm = module(source, **arguments)
    dm.prepare_data()
    dm.setup("fit")
    return dm


def epoch(source, **arguments):
    """The batches of a new module's first training epoch."""
    return list(ready(source, **arguments).train_dataloader())


def assert_same(first, second):
    """Batches, or lists of them, that are equal in structure, dtype and every value."""
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings(action="error", category=LazyDataWarning):
        yield
