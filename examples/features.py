"""Trains a small network to tell penguins' species from a table of numbers and categories.

python examples/features.py data/tables/penguins.csv
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn

from lightning_lazydata import LazyDataModule

Batch = tuple[torch.Tensor, torch.Tensor]
FEATURES = ["island", "bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g", "sex"]
EMBEDDED = 2


class Classifier(lightning.LightningModule):
    """`categories` has each column's count of codes, or 0 for a column of numbers."""

    def __init__(self, categories: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.numbers = [place for place, count in enumerate(categories) if not count]
        self.coded = [place for place, count in enumerate(categories) if count]
        self.embeddings = nn.ModuleList(nn.Embedding(categories[place], EMBEDDED) for place in self.coded)
        width = len(self.numbers) + EMBEDDED * len(self.coded)
        self.network = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, classes))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        codes = features[:, self.coded].long().unbind(1)
        embedded = [embedding(column) for embedding, column in zip(self.embeddings, codes, strict=True)]
        return self.network(torch.cat([features[:, self.numbers], *embedded], 1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)

    def training_step(self, batch: Batch) -> torch.Tensor:
        features, labels = batch
        return nn.functional.cross_entropy(self(features), labels)

    def test_step(self, batch: Batch) -> None:
        features, labels = batch
        self.log("accuracy", (self(features).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network on the Palmer penguins.")
    parser.add_argument("table", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    source = {"name": "table", "root": args.table, "features": FEATURES, "label": "species", "standardize": True}
    dm = LazyDataModule(source, split={"val": 0, "test": 0.2}, batch_size=32)
    model = Classifier(dm.fields["features"].categories, dm.num_classes)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(model, dm)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(checkpoint := Path(folder, "penguins.ckpt"))
        # A new module takes its codes and statistics from the checkpoint, whatever rows it is given.
        later = LazyDataModule(source, split={"val": 0, "test": 0.2})
        scores = trainer.test(model, later, ckpt_path=checkpoint, verbose=False)
    print(f"test: accuracy {scores[0]['accuracy']:.1%}")


if __name__ == "__main__":
    main()
