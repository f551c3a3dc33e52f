"""The code of the manual's page on dense tasks runs as it is printed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.annotated import write_coco
from support.common import code_blocks, draw_photos, module, noise, save_image
from support.configs import from_hydra
from torch.utils.data import Subset

DEPTH, FILES, DENOISING, MOSAIC = code_blocks("docs/dense.md")


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the first block leaves."""
    monkeypatch.chdir(tmp_path)
    names = {"dataset": Subset([{"image": noise(n), "depth": np.full((40, 48), 7.5)} for n in range(2)], range(2))}
    exec(DEPTH.replace("pipeline=pipeline", "pipeline=pipeline, num_workers=0, executor=0"), names)
    return names | {
        "LazyDataModule": lambda source, **options: module(source, **{"pipeline": None, "executor": 0} | options)
    }


def first(dm):
    return next(iter(dm.train_dataloader()))


@pytest.mark.slow
def test_the_pipelines_give_what_the_page_says(names):
    assert names["images"].shape[1:] == (3, 224, 224) and names["depths"].shape[1:] == (1, 224, 224)
    assert names["depths"].unique().tolist() == [7.5]
    draw_photos(Path("data/flowers"), {"daisy": 2})
    exec(DENOISING, names)
    noisy, clean = first(names["dm"])
    assert noisy.shape == clean.shape and not torch.equal(noisy, clean)
    exec(MOSAIC, names)
    images, _ = first(module(write_coco(Path("coco").absolute(), 6), pipeline=names["mosaic"], executor=0))
    assert (3, 640, 640) in [image.shape for image in images]


def test_the_sources_give_what_the_page_says(names):
    for path in ("sidd/noisy/a.png", "sidd/clean/a.png"):
        save_image(Path(path), noise(0))
    save_image(Path("change.png"), np.ones((40, 48), np.uint8))
    Path("t.csv").write_text("before,after,change\nsidd/noisy/a.png,sidd/clean/a.png,change.png\n")
    (image, target), ((before, after), mask) = (first(eval(line, names)) for line in FILES.splitlines())
    assert image.shape == target.shape and torch.equal(before, after) and mask.dtype == torch.int64


def test_hydra_declares_a_kind(tmp_path):
    np.savez(tmp_path / "a.npz", x=noise(0)[None], depth=np.ones((1, 40, 48), np.float32))
    source = ["data/source=arrays", f"data.source.root={tmp_path}/a.npz", "data.source.image=x"]
    dm = from_hydra(tmp_path, *source, "data.source.extra=[depth]", "+data.kinds.depth=map", "data.num_workers=0")
    assert first(dm)[1].shape == (1, 1, 40, 48)
