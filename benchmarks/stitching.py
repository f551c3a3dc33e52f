"""The CPU time that `PredictionWriter` takes for a box and its mask in each patch of one image, by their count.

python benchmarks/stitching.py 6400 25600
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning
import numpy as np
from PIL import Image

from lightning_lazydata import LazyDataModule, PredictionWriter

SIZE = 16


class Detector(lightning.LightningModule):
    def predict_step(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        found = {"boxes": [[2, 2, 12, 12]], "labels": [0], "masks": np.ones((1, SIZE, SIZE), bool)}
        return [found] * len(batch["index"])


def seconds(folder: Path, side: int) -> float:
    (folder / "data" / "scene").mkdir(parents=True)
    Image.new("L", (side * SIZE, side * SIZE)).save(folder / "data" / "scene" / "0.png")
    options: dict[str, Any] = {"split": {"val": 0, "test": 0}, "batch_size": 256, "num_workers": 0, "as_dict": True}
    dm = LazyDataModule(folder / "data", pipeline="plain", patches=SIZE, cache_dir=folder / "cache", **options)
    loader, writer = dm.dataloader("train"), PredictionWriter(folder / "out")
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[writer], logger=False, enable_progress_bar=False)
    started = time.process_time()
    trainer.predict(Detector(), loader, return_predictions=False)
    return time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patches", type=int, nargs="+")
    for side in map(math.isqrt, parser.parse_args().patches):
        with tempfile.TemporaryDirectory() as temporary:
            print(f"{side**2:,} patches: {seconds(Path(temporary), side):.1f} s")
