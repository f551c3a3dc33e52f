"""`lazydata preview`: writes a picture of samples, as they are cached and augmented, or of one batch of a run."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lazydata.errors import ConfigError

_OF_A_BATCH = ("batch_idx", "epoch", "rank", "world_size", "checkpoint")


@dataclass(frozen=True)
class Written:
    """The report of `lazydata preview`: the PNG file that it wrote."""

    path: Path
    width: int
    height: int
    #: For a batch, the key of each numbered image.
    keys: Sequence[str] = ()
    JSON_KEYS = ("path", "width", "height")

    def __str__(self) -> str:
        lines = [f"{number}: {key}" for number, key in enumerate(self.keys)]
        return "\n".join([*lines, f"Wrote {self.path} ({self.width}x{self.height})."])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", "-o", default="preview.png", metavar="FILE", help="default: preview.png")
    parser.add_argument("--split", metavar="NAME", help="default: train, the only one that is augmented")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--samples", type=int, metavar="N", help="how many rows (default: 6)")
    which.add_argument(
        "--key", dest="samples", action="append", metavar="KEY", help="show this sample; may be repeated"
    )
    parser.add_argument("--augmentations", type=int, metavar="N", help="how many epochs of train to show (default: 3)")
    batch = parser.add_argument_group("one training batch, in place of samples")
    batch.add_argument("--batch-idx", type=int, metavar="N", help="its number in its epoch (default: 0)")
    batch.add_argument("--epoch", type=int, metavar="N", help="default: 0")
    batch.add_argument("--rank", type=int, metavar="N", help="default: 0")
    batch.add_argument("--world-size", type=int, metavar="N", help="the run's ranks (default: the checkpoint's, or 1)")
    batch.add_argument("--checkpoint", metavar="FILE", help="the run's; without overrides, it gives the data too")


def run(args: argparse.Namespace) -> Written:
    from lightning_lazydata import config
    from lightning_lazydata.cli.settings import datamodule

    path = config.absolute(args.output, "--output")
    if path.suffix.lower() != ".png":
        raise ConfigError(f"--output cannot be {args.output}. Give a file name that ends in .png.")
    given = {name: value for name in ("samples", "augmentations") if (value := getattr(args, name)) is not None}
    keys: list[str] = []
    if all(getattr(args, name) is None for name in _OF_A_BATCH):
        image = datamodule(args).preview(args.split, **given)
    elif given or args.split:
        raise ConfigError("A batch has its own samples. Leave out --split, --samples, --key and --augmentations.")
    else:
        image, keys = _batch(args)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return Written(path, image.width, image.height, keys)


def _batch(args: argparse.Namespace) -> tuple[Any, list[str]]:
    """The picture of the batch that the options name, and its keys."""
    from lightning_lazydata.cli import settings
    from lightning_lazydata.tools.preview.batch import draw_batch

    module = settings.restored(args) if args.checkpoint else settings.datamodule(args)
    epoch, batch_idx = args.epoch or 0, args.batch_idx or 0
    batch = module.batch_at(epoch, batch_idx, rank=args.rank, world_size=args.world_size)
    return draw_batch(module.module_state, batch, f"epoch {epoch}, batch {batch_idx}"), batch["key"]
