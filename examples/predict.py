"""Writes a CSV with the class of each photo in a folder, on one device or several.

python examples/train.py data.source.root=data/flowers trainer.enable_checkpointing=true
python examples/predict.py checkpoints/NAME.ckpt new_photos predictions.csv --devices 2
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from train import Classifier

from lightning_lazydata import LazyDataModule


class Predictor(Classifier):
    def predict_step(self, images: torch.Tensor) -> list[int]:
        return self.network(images).argmax(1).tolist()


class CsvWriter(BasePredictionWriter):
    """Gathers what each rank predicted, and writes it in the order of `dm.keys("predict")`."""

    def __init__(self, path: Path, classes: list[str]) -> None:
        super().__init__("epoch")
        self.path, self.classes = path, classes

    def write_on_epoch_end(
        self, trainer: lightning.Trainer, model: Predictor, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        own: dict[int, int] = {}
        for positions, class_ids in zip(batch_indices[0], predictions, strict=True):
            own.update(zip(positions, class_ids, strict=True))
        shares = [own] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(shares, own)
        if not trainer.is_global_zero:
            return
        # By position, so that a photo which two ranks were given is written once.
        predicted = {position: class_id for share in shares for position, class_id in share.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerow(["key", "class"])
            for position, key in enumerate(trainer.datamodule.keys("predict")):
                writer.writerow([as_text(key), as_text(self.classes[predicted[position]])])
        print(f"Wrote {len(predicted):,} predictions to {self.path}.")


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula. To undo it, drop a leading apostrophe."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint that train.py wrote")
    parser.add_argument("photos", type=Path, help="a folder with photos at any depth")
    parser.add_argument("output", type=Path, help="the CSV to write")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--strategy", default="auto")
    args = parser.parse_args()

    # The checkpoint brings the pipeline, the normalization and the class names.
    trained_on = torch.load(args.checkpoint, "cpu", weights_only=True)["datamodule_hyper_parameters"]["source"]
    color = trained_on.get("color", "rgb") if isinstance(trained_on, dict) else "rgb"
    photos = {"name": "image_folder", "root": args.photos, "classes": [], "color": color}
    dm = LazyDataModule.load_from_checkpoint(
        args.checkpoint, source={"predict": photos}, storage="none", codec="raw", cache_dir=None
    )
    model = Predictor.load_from_checkpoint(
        args.checkpoint, channels=dm.fields["image"].shape[0], classes=dm.num_classes, learning_rate=0.0
    )
    trainer = lightning.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy=args.strategy,
        callbacks=[CsvWriter(args.output, dm.classes)],
        logger=False,
    )
    trainer.predict(model, dm, return_predictions=False)


if __name__ == "__main__":
    main()
