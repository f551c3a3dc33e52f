"""Trains torchvision's Faster R-CNN, from random weights, on a folder in Pascal VOC's layout.

python examples/detection.py data/blood-cells-voc
"""

import argparse

import lightning
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import box_iou

from lightning_lazydata import LazyDataModule, Pipeline

Batch = tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]


def small_faster_rcnn(classes: int, size: int) -> FasterRCNN:
    """Small enough for a CPU. `fasterrcnn_resnet50_fpn(num_classes=classes)` takes the same batches."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 16, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 16
    return FasterRCNN(
        backbone,
        classes,
        min_size=size,
        max_size=size,
        rpn_anchor_generator=AnchorGenerator([[size // 16, size // 6, size // 3]], [[1.0]]),
        rpn_post_nms_top_n_train=128,
        rpn_post_nms_top_n_test=128,
        box_batch_size_per_image=32,
    )


class Detector(lightning.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, targets = batch
        return torch.stack(list(self.network(images, targets).values())).sum()

    def test_step(self, batch: Batch) -> None:
        """Logs the share of the objects that a detection of their class overlaps by half or more."""
        images, targets = batch
        for found, target in zip(self.network(images), targets, strict=True):
            hits = (box_iou(target["boxes"], found["boxes"]) >= 0.5) & (target["labels"][:, None] == found["labels"])
            if len(hits):
                self.log("recall", hits.any(1).float().mean(), batch_size=len(hits))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a Faster R-CNN on a folder in Pascal VOC's layout.")
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--size", type=int, default=320)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    source = {"name": "voc", "root": args.root}
    dm = LazyDataModule(source, pipeline=Pipeline.preset("detection", size=args.size), batch_size=2)
    model = Detector(small_faster_rcnn(dm.num_classes, args.size))
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, dm)
    recall = trainer.test(model, dm, verbose=False)[0]["recall"]
    print(f"test: recall {recall:.1%} at IoU 0.5, for {', '.join(dm.classes[1:])}")


if __name__ == "__main__":
    main()
