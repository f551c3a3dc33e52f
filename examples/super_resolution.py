"""Trains a small network to double the size of photos.

python examples/super_resolution.py data/flowers

Any folder of JPEGs will do. The pairs of small and large copies are made in a temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
from PIL import Image
from torch import nn

from lightning_lazydata import LazyDataModule, Pipeline

SCALE = 2

Batch = tuple[torch.Tensor, torch.Tensor]


def make_pairs(photos: Path, folder: Path) -> None:
    """Writes large/0001.bmp and small/0001x2.bmp, named as in DIV2K."""
    for name in ("large", "small"):
        (folder / name).mkdir()
    for number, path in enumerate(sorted(photos.rglob("*.jpg"))):
        with Image.open(path) as photo:
            width, height = photo.width // SCALE, photo.height // SCALE
            # A target's sides must be whole multiples of its image's.
            large = photo.convert("RGB").crop((0, 0, width * SCALE, height * SCALE))
        large.save(folder / f"large/{number:04d}.bmp")
        large.resize((width, height), Image.Resampling.BICUBIC).save(folder / f"small/{number:04d}x{SCALE}.bmp")


def bicubic(images: torch.Tensor) -> torch.Tensor:
    return nn.functional.interpolate(images, scale_factor=SCALE, mode="bicubic")


class Upscaler(lightning.LightningModule):
    """Learns what to add to a bicubic enlargement."""

    def __init__(self) -> None:
        super().__init__()
        last = nn.Conv2d(32, 3 * SCALE**2, 3, padding=1, padding_mode="replicate")
        for weights in last.parameters():
            nn.init.zeros_(weights)
        first = nn.Conv2d(3, 32, 3, padding=1, padding_mode="replicate")
        self.detail = nn.Sequential(first, nn.PReLU(), last, nn.PixelShuffle(SCALE))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Each image less its blur leaves the edges, from which the network learns much faster.
        edges = images - nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        return bicubic(images) + self.detail(edges)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 2e-3)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, targets = batch
        return nn.functional.mse_loss(self(images), targets)

    def test_step(self, batch: Batch) -> None:
        images, targets = batch
        for name, guesses in (("network", self(images)), ("bicubic", bicubic(images))):
            errors = (guesses.clamp(0, 1) - targets).square().mean((1, 2, 3))
            self.log(name, -10 * errors.log10().mean(), batch_size=len(images))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network to double the size of photos.")
    parser.add_argument("root", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=48, help="of the crops, in the small image's pixels")
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        make_pairs(args.root, Path(folder))
        dm = LazyDataModule(
            {"name": "pairs", "root": folder, "images": "small", "targets": "large", "image_suffix": f"x{SCALE}"},
            pipeline=Pipeline.preset("pairs", size=args.size),
            split={"val": 0, "test": 0.1},
            cache_dir=Path(folder, "cache"),
            batch_size=8,
        )
        model, trainer = Upscaler(), lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
        trainer.fit(model, dm)
        scores = trainer.test(model, dm, verbose=False)[0]
    print(f"test: PSNR {scores['network']:.2f} dB, against {scores['bicubic']:.2f} dB for bicubic")


if __name__ == "__main__":
    main()
