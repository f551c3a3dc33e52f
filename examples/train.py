"""Trains a small network on a folder of photos, then validates and tests it.

python examples/train.py data.source.root=data/flowers data/storage=hdf5 data.pipeline.size=160

With no root, it draws a small set of JPEGs to train on.
"""

import time
from pathlib import Path

import hydra
import lightning
import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from PIL import Image, ImageDraw
from torch import nn

from lightning_lazydata import LazyDataError, LazyDataModule

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, channels: int, classes: int, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        layers: list[nn.Module] = [nn.Conv2d(channels, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU()]
        for width in (16, 32, 64):
            layers += [nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.BatchNorm2d(2 * width), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.network(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean())

    test_step = validation_step


class Progress(lightning.Callback):
    """Prints a line for each epoch, and times training apart from validation."""

    def __init__(self) -> None:
        self.images, self.seconds, self._clock = 0, 0.0, 0.0

    def on_train_epoch_start(self, trainer: lightning.Trainer, model: Classifier) -> None:
        self._clock = time.perf_counter()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, model: Classifier, outputs: object, batch: Batch, index: int
    ) -> None:
        last, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - last
        self.images += len(batch[0])

    def on_train_epoch_end(self, trainer: lightning.Trainer, model: Classifier) -> None:
        scores = ", ".join(f"{name} {score:.3f}" for name, score in sorted(trainer.callback_metrics.items()))
        model.print(f"epoch {trainer.current_epoch + 1}: {scores}")


def draw_shapes(root: Path) -> None:
    """Class folders of JPEGs, each with light shapes of one kind on a dark ground."""
    rng = np.random.default_rng(0)
    for name in ("bars", "discs", "rings"):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(50):
            image = Image.new("RGB", tuple(rng.integers(160, 200, 2).tolist()), tuple(rng.integers(0, 90, 3).tolist()))
            pen = ImageDraw.Draw(image)
            for x, y in rng.integers(0, 170, (16, 2)).tolist():
                colour = tuple(rng.integers(150, 256, 3).tolist())
                if name == "bars":
                    pen.rectangle((x, y, x + 4, y + 40), colour)
                else:
                    pen.ellipse((x, y, x + 26, y + 26), colour if name == "discs" else None, colour, width=3)
            image.save(root / name / f"{number:02d}.jpg")


@hydra.main(config_path=".", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> None:
    if cfg.data.source.get("name") == "image_folder" and OmegaConf.is_missing(cfg.data.source, "root"):
        cfg.data.source.root = hydra.utils.to_absolute_path("outputs/shapes")
        draw_shapes(Path(cfg.data.source.root))
        print(f"No data.source.root was given, so the data is synthetic: shapes drawn in {cfg.data.source.root}.")

    lightning.seed_everything(cfg.data.seed or 0, verbose=False)
    dm: LazyDataModule = hydra.utils.instantiate(cfg.data)
    if not dm.classes:
        raise SystemExit("This example needs labels. Put the images in a folder for each class.")
    model = Classifier(dm.fields["image"].shape[0], dm.num_classes, cfg.learning_rate)
    progress = Progress()
    trainer = lightning.Trainer(**cfg.trainer, callbacks=[progress])

    trainer.fit(model, dm)
    for split, evaluate in (("val", trainer.validate), ("test", trainer.test)):
        try:
            count = len(dm.keys(split))
        except LazyDataError as absent:
            print(absent)
            continue
        accuracy = evaluate(model, dm, verbose=False)[0]["accuracy"]
        print(f"{split} accuracy: {accuracy:.1%} of {count:,} images, in {dm.num_classes} classes")
    print(f"training speed: {progress.images / progress.seconds:,.0f} images per second, the network's work included")


if __name__ == "__main__":
    main()
