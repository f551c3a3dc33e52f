"""Trains a small classifier on torchvision's MNIST class.

python examples/mnist.py data/mnist

The folder holds the 10,000 test digits, t10k-images-idx3-ubyte.gz and t10k-labels-idx1-ubyte.gz. They are split into
train, val and test. Nothing is downloaded.
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn
from torchvision.datasets import MNIST
from torchvision.datasets.utils import extract_archive

from lightning_lazydata import LazyDataModule

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 12 * 12, classes)
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-3)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def test_step(self, batch: Batch) -> None:
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean())


def digits(folder: Path) -> MNIST:
    """torchvision wants the files unpacked under MNIST/raw, and looks for the training pair even if it is not read."""
    with tempfile.TemporaryDirectory() as root:
        raw = Path(root, "MNIST", "raw")
        raw.mkdir(parents=True)
        for name in ("images-idx3-ubyte", "labels-idx1-ubyte"):
            extract_archive(folder / f"t10k-{name}.gz", raw)
            (raw / f"train-{name}").touch()
        return MNIST(root, train=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small classifier on torchvision's MNIST class.")
    parser.add_argument("root", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    # With a version, the digits are read once, and not again at each start to see whether they have changed.
    dm = LazyDataModule({"name": "dataset", "dataset": digits(args.root), "version": 1})
    model = Classifier(dm.num_classes)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, dm)
    print(f"test: accuracy {trainer.test(model, dm, verbose=False)[0]['accuracy']:.1%}")


if __name__ == "__main__":
    main()
