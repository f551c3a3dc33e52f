"""Trains a small network to tell which way a square moves, in videos that it draws. No single frame shows that.

python examples/clips.py data/squares

A folder that exists already, with a folder of videos for each class, is used as it is.
"""

import argparse
from pathlib import Path

import av
import lightning
import numpy as np
import torch
from torch import nn

from lightning_lazydata import LazyDataModule

STEPS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}

Batch = tuple[torch.Tensor, torch.Tensor]


def draw_videos(root: Path, each: int = 20) -> None:
    rng = np.random.default_rng(0)
    for name, step in STEPS.items():
        (root / name).mkdir(parents=True)
        for number in range(each):
            picture = np.full((48, 48, 3), rng.integers(0, 80, 3), np.uint8)
            picture[:14, :14] = rng.integers(150, 256, 3)
            start = rng.integers(0, 48, 2)
            with av.open(root / name / f"{number}.mp4", "w") as file:
                stream = file.add_stream("mpeg4", 25, width=48, height=48)
                for time in range(rng.integers(20, 40)):
                    frame = np.roll(picture, start + time * np.array(step), (0, 1))
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                file.mux(stream.encode())


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 16), (16, 32)):
            layers += [nn.Conv3d(inputs, outputs, 3, (1, 2, 2)), nn.BatchNorm3d(outputs), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(32, classes))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)

    def training_step(self, batch: Batch) -> torch.Tensor:
        clips, labels = batch
        return nn.functional.cross_entropy(self.network(clips), labels)

    def test_step(self, batch: Batch) -> None:
        clips, labels = batch
        self.log("accuracy", (self.network(clips).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network to classify clips of videos.")
    parser.add_argument("root", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--size", type=int, default=32)
    args = parser.parse_args()
    if not args.root.exists():
        draw_videos(args.root)

    lightning.seed_everything(0, verbose=False)
    # A flip would turn left into right.
    train = {"RandomResizedCrop": {"scale": [0.6, 1]}, "HorizontalFlip": None}
    dm = LazyDataModule(
        {"name": "video", "root": args.root},
        clip={"frames": 8, "stride": 2},
        pipeline={"name": "imagenet", "size": args.size, "train": train},
        # Raw frames take many times the room.
        codec="jpeg",
        batch_size=8,
    )
    model = Classifier(dm.num_classes)
    trainer = lightning.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, dm)
    print(f"test: accuracy {trainer.test(model, dm, verbose=False)[0]['accuracy']:.1%} of clips")


if __name__ == "__main__":
    main()
