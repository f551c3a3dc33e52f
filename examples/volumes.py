"""Trains a small 3-D U-Net to find a ball in scans that it draws, and writes its predictions as NIfTI.

python examples/volumes.py data/balls

A folder that has imagesTr and labelsTr already, as those of the Medical Segmentation Decathlon do, is used as it is.
"""

import argparse
from pathlib import Path

import lightning
import nibabel
import numpy as np
import torch
from torch import nn

from lightning_lazydata import LazyDataModule, PredictionWriter

Batch = tuple[torch.Tensor, torch.Tensor]


def draw_scans(root: Path, count: int = 20) -> None:
    """Scans of soft tissue with a denser ball in each. They differ in size, slice thickness and orientation."""
    rng = np.random.default_rng(0)
    for number in range(count):
        spacing, size = np.array([1, 1, rng.uniform(1.5, 2.5)]), (48, 48, int(rng.integers(20, 28)))
        places = np.moveaxis(np.indices(size), 0, -1) * spacing
        ball = np.linalg.norm(places - rng.uniform(12, 24, 3), axis=-1) < rng.uniform(6, 10)
        scan = rng.normal(40, 25, size) + 70 * ball
        affine = np.diag([*spacing * rng.choice([-1, 1], 3), 1])
        for folder, voxels in (("imagesTr", scan.astype(np.int16)), ("labelsTr", ball.astype(np.uint8))):
            (root / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, affine), root / folder / f"ball_{number}.nii.gz")


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.BatchNorm3d(outputs), nn.ReLU())


class UNet(lightning.LightningModule):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.top, self.bottom = block(channels, 8), nn.Sequential(block(8, 16, 2), block(16, 16))
        self.up, self.head = nn.ConvTranspose3d(16, 8, 2, 2), nn.Sequential(block(16, 8), nn.Conv3d(8, classes, 1))
        self.shared = self.marked = 0

    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        top = self.top(volumes)
        return self.head(torch.cat([top, self.up(self.bottom(top))], 1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-2)

    def training_step(self, batch: Batch) -> torch.Tensor:
        volumes, masks = batch
        return nn.functional.cross_entropy(self(volumes), masks)

    def predict_step(self, batch: Batch) -> torch.Tensor:
        return self(batch[0])


def dice(truth: Path, predicted: Path) -> float:
    first, second = (np.asarray(nibabel.load(path).dataobj) > 0 for path in (truth, predicted))
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small 3-D U-Net on patches of scans.")
    parser.add_argument("root", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--patch", type=int, default=16)
    parser.add_argument("--predictions", type=Path, default=Path("predictions"))
    args = parser.parse_args()
    if not args.root.exists():
        draw_scans(args.root)

    lightning.seed_everything(0, verbose=False)
    dm = LazyDataModule(
        {"name": "segmentation", "root": args.root, "images": "imagesTr", "masks": "labelsTr"},
        pipeline={"name": "volume", "spacing": 2, "window": [-57, 164], "train": {"CubicSymmetry": {}}},
        patches={"size": args.patch, "stride": args.patch * 3 // 4, "foreground": 0.5},
        batch_size=8,
    )
    model = UNet(dm.fields["image"].shape[0], dm.num_classes)
    writer = PredictionWriter(args.predictions)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False, callbacks=[writer])
    trainer.fit(model, dm)
    trainer.predict(model, dm.dataloader("test"), return_predictions=False)
    written = sorted(args.predictions.glob("masks/imagesTr/*.nii.gz"))
    scores = [dice(args.root / "labelsTr" / path.name, path) for path in written]
    print(f"test: Dice {np.mean(scores):.1%}, in the scans' own grids")


if __name__ == "__main__":
    main()
