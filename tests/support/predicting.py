"""Models that predict the ground truth, and the program `predicting.py FOLDER`, which has two ranks write theirs."""

import json
import sys
from pathlib import Path

import lightning
import torch
from support.common import module
from support.ddp import run_on_forked_ranks
from support.training import quiet_trainer

from lightning_lazydata import PredictionWriter


class Oracle(lightning.LightningModule):
    """Predicts each batch's targets, or what a function makes of the batch."""

    def __init__(self, answer=lambda batch: batch[1]):
        super().__init__()
        self.answer, self.weight = answer, torch.nn.Parameter(torch.ones(()))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.answer(batch)


def write(folder, loaders, *answer, overwrite=False, **settings):
    quiet_trainer(callbacks=[PredictionWriter(folder, overwrite=overwrite)], **settings).predict(
        Oracle(*answer), loaders
    )
    return folder


class PredictsTrain(lightning.LightningDataModule):
    def __init__(self, dm):
        super().__init__()
        self.dm = dm

    def predict_dataloader(self):
        return self.dm.dataloader("train")


def write_cases(folder, world):
    """Writes the predictions for each module in the folder's `cases.json`. A mask's scores are its image's colours."""
    for name, arguments in json.loads((folder / "cases.json").read_text()).items():
        answer = [lambda batch: batch[0]] if name == "scores" else []
        dm = PredictsTrain(module(**arguments, split={"val": 0, "test": 0}, executor=0))
        write(folder / str(world) / name, dm, *answer, devices=world, strategy="ddp" if world > 1 else "auto")


if __name__ == "__main__":
    run_on_forked_ranks(2, lambda: write_cases(Path(sys.argv[1]), 2))
