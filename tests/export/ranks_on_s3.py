"""Trains two ranks from an export, and notes the sum of each batch: URL CACHE_GB FOLDER."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata import LazyDataModule


class Summing(LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.weight = folder, torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        with open(self.folder / f"rank{self.global_rank}", "a") as file:
            file.write(f"{batch[0].sum().item()} ")
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    url, cache_gb, folder = sys.argv[1:]
    source = {"name": "exported", "root": url, "cache_gb": float(cache_gb)}
    dm = LazyDataModule(source, shuffle=False, num_workers=1, multiprocessing_context="fork")
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, barebones=True)
    trainer.fit(Summing(Path(folder)), dm)
