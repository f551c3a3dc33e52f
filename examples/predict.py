"""Writes a CSV with the class of each photo in a folder, on one device or several.

python examples/train.py data.source.root=data/flowers trainer.enable_checkpointing=true
python examples/predict.py checkpoints/NAME.ckpt new_photos predictions --devices 2
"""

import argparse
from pathlib import Path

import lightning
import torch
from train import Classifier

from lightning_lazydata import LazyDataModule, PredictionWriter


class Predictor(Classifier):
    def predict_step(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint that train.py wrote")
    parser.add_argument("photos", type=Path, help="a folder with photos at any depth")
    parser.add_argument("output", type=Path, help="the folder to write classes.csv in")
    parser.add_argument("--overwrite", action="store_true", help="replace the predictions for other photos")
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
        callbacks=[PredictionWriter(args.output, overwrite=args.overwrite)],
        logger=False,
    )
    trainer.predict(model, dm, return_predictions=False)


if __name__ == "__main__":
    main()
