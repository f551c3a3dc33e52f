"""Trains torchvision's Mask R-CNN, from random weights, on a folder in COCO's layout. It needs the extra `coco`.

python examples/instances.py data/coco
"""

import argparse

import lightning
import torch
from torch import nn
from torchvision.models.detection import faster_rcnn, mask_rcnn, rpn

from lightning_lazydata import LazyDataModule, Pipeline

Batch = tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]


def small_mask_rcnn(classes: int, size: int) -> mask_rcnn.MaskRCNN:
    """Small enough for a CPU. `maskrcnn_resnet50_fpn(num_classes=classes)` takes the same batches."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 16, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 16
    return mask_rcnn.MaskRCNN(
        backbone,
        min_size=size,
        max_size=size,
        rpn_anchor_generator=rpn.AnchorGenerator([[size // 8, size // 4, size // 2]], [[0.5, 1.0, 2.0]]),
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=64,
        box_batch_size_per_image=32,
        box_head=faster_rcnn.TwoMLPHead(16 * 7 * 7, 128),
        box_predictor=faster_rcnn.FastRCNNPredictor(128, classes),
        mask_head=mask_rcnn.MaskRCNNHeads(16, [16, 16], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, classes),
    )


class Segmenter(lightning.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, targets = batch
        return torch.stack(list(self.network(images, targets).values())).sum()

    def test_step(self, batch: Batch) -> None:
        """Logs the mean, over the objects, of the best overlap that a predicted mask of their class has with them."""
        images, targets = batch
        for found, target in zip(self.network(images), targets, strict=True):
            true, predicted = target["masks"].flatten(1).float(), (found["masks"].flatten(1) > 0.5).float()
            common = true @ predicted.T * (target["labels"][:, None] == found["labels"])
            overlaps = common / (true.sum(1)[:, None] + predicted.sum(1) - common).clamp(min=1)
            if len(true):
                self.log("iou", nn.functional.pad(overlaps, (0, 1)).amax(1).mean(), batch_size=len(true))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a Mask R-CNN on a folder in COCO's layout.")
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--size", type=int, default=256)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    source = {"name": "coco", "root": args.root, "masks": True}
    dm = LazyDataModule(source, pipeline=Pipeline.preset("detection", size=args.size), batch_size=2)
    model = Segmenter(small_mask_rcnn(dm.num_classes, args.size))
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, dm)
    for split in ("train", "val"):
        iou = trainer.test(model, dm.dataloader(split, stage="eval"), verbose=False)[0]["iou"]
        print(f"{split}: mask IoU {iou:.1%}")


if __name__ == "__main__":
    main()
