"""`lazydata preview`: writes a picture of samples, as they are cached and augmented."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from lightning_lazydata.errors import ConfigError


@dataclass(frozen=True)
class Written:
    """The report of `lazydata preview`: the PNG file that it wrote."""

    path: Path
    width: int
    height: int
    JSON_KEYS = ("path", "width", "height")

    def __str__(self) -> str:
        return f"Wrote {self.path} ({self.width}x{self.height})."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", "-o", default="preview.png", metavar="FILE", help="default: preview.png")
    parser.add_argument("--split", metavar="NAME", help="default: train, the only one that is augmented")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--samples", type=int, metavar="N", help="how many rows (default: 6)")
    which.add_argument(
        "--key", dest="samples", action="append", metavar="KEY", help="show this sample; may be repeated"
    )
    parser.add_argument("--augmentations", type=int, metavar="N", help="how many epochs of train to show (default: 3)")


def run(args: argparse.Namespace) -> Written:
    from lightning_lazydata import config
    from lightning_lazydata.cli.settings import datamodule

    path = config.absolute(args.output, "--output")
    if path.suffix.lower() != ".png":
        raise ConfigError(f"--output cannot be {args.output}. Give a file name that ends in .png.")
    given = {name: value for name in ("samples", "augmentations") if (value := getattr(args, name)) is not None}
    image = datamodule(args).preview(args.split, **given)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return Written(path, *image.size)
