"""Trains a small network to segment CamVid's street scenes.

python examples/segmentation.py data/camvid

The folder holds train, val and test, with their masks in trainannot, valannot and testannot.
"""

import argparse

import lightning
import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassJaccardIndex

from lightning_lazydata import LazyDataModule, Pipeline

CLASSES = ["sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist"]
UNLABELLED = 11

Batch = tuple[torch.Tensor, torch.Tensor]


class Segmenter(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride, dilation in ((3, 16, 2, 1), (16, 32, 2, 1), (32, 32, 1, 2), (32, 32, 1, 4)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.Conv2d(32, classes, 1))
        self.accuracy = MulticlassAccuracy(classes, average="micro", ignore_index=UNLABELLED)
        self.overlap = MulticlassJaccardIndex(classes, ignore_index=UNLABELLED)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.interpolate(self.network(images), images.shape[2:], mode="bilinear")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, masks = batch
        return nn.functional.cross_entropy(self(images), masks, ignore_index=UNLABELLED)

    def test_step(self, batch: Batch) -> None:
        images, masks = batch
        guesses = self(images).argmax(1)
        self.accuracy(guesses, masks)
        self.overlap(guesses, masks)
        self.log_dict({"accuracy": self.accuracy, "overlap": self.overlap})


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network to segment CamVid's street scenes.")
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--size", type=int, default=256)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    dm = LazyDataModule(
        {
            "name": "segmentation",
            "root": args.root,
            "images": "{split}",
            "masks": "{split}annot",
            "classes": CLASSES,
            "ignore_index": UNLABELLED,
        },
        pipeline=Pipeline.preset("segmentation", size=args.size),
        batch_size=4,
    )
    model = Segmenter(dm.num_classes)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, dm)
    scores = trainer.test(model, dm, verbose=False)[0]
    print(f"test: pixel accuracy {scores['accuracy']:.1%}, mean IoU {scores['overlap']:.1%}")


if __name__ == "__main__":
    main()
