"""The subcommands that need a DataModule. Each gets the config's `data` node and the parsed options."""

import signal
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lightning_lazydata import config
from lightning_lazydata.cli.settings import build
from lightning_lazydata.datamodule import LazyDataModule
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.tools import prepare as preparing
from lightning_lazydata.tools.audit import run as auditing
from lightning_lazydata.tools.preview.batch import draw_batch
from lightning_lazydata.tools.tune import tuner


def info(data: dict[str, Any], args: Namespace) -> object:
    return build(data).info()


def prepare(data: dict[str, Any], args: Namespace) -> object:
    return (preparing.plan if args.dry_run else preparing.prepare)(build(data).module_state)


def audit(data: dict[str, Any], args: Namespace) -> object:
    return auditing.audit(build(data).module_state, args.limit)


def export(data: dict[str, Any], args: Namespace) -> object:
    return build(data).export(args.to, overwrite=args.overwrite)


def tune(data: dict[str, Any], args: Namespace) -> object:
    # Treat SIGTERM as Ctrl-C, so that the trial cache is removed when a scheduler or `timeout` ends the run.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return tuner.tune(build(data).module_state.settings, args.seconds, data.keys())
    finally:
        signal.signal(signal.SIGTERM, before)


@dataclass(frozen=True)
class Written:
    """The report of `lazydata preview`: the PNG file that it wrote."""

    path: Path
    width: int
    height: int

    def __str__(self) -> str:
        return f"Wrote {self.path} ({self.width}x{self.height})."


@dataclass(frozen=True)
class WrittenBatch(Written):
    """That report for a batch, with the key of each numbered image."""

    keys: list[str]

    def __str__(self) -> str:
        return "\n".join([*(f"{number}: {key}" for number, key in enumerate(self.keys)), super().__str__()])


def preview(data: dict[str, Any], args: Namespace) -> Written:
    path = config.absolute(args.output, "--output")
    if path.suffix.lower() != ".png":
        raise ConfigError(f"--output cannot be {args.output}. Give a file name that ends in .png.")
    given = {name: value for name in ("split", "samples", "augmentations") if (value := vars(args)[name]) is not None}
    if {args.batch_idx, args.epoch, args.rank, args.world_size, args.checkpoint} == {None}:
        return Written(path, *_save(build(data).preview(**given), path))
    if given:
        raise ConfigError("A batch has its own samples. Leave out --split, --samples, --key and --augmentations.")
    module = _restored(data, args) if args.checkpoint else build(data)
    epoch, batch_idx = args.epoch or 0, args.batch_idx or 0
    batch = module.batch_at(epoch, batch_idx, rank=args.rank, world_size=args.world_size)
    image = draw_batch(module.module_state, batch, f"epoch {epoch}, batch {batch_idx}")
    return WrittenBatch(path, *_save(image, path), batch["key"])


def _save(image: Image.Image, path: Path) -> tuple[int, int]:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return image.size


def _restored(data: dict[str, Any], args: Namespace) -> LazyDataModule:
    """The DataModule with the state in `--checkpoint`. Without overrides or a config, its arguments are from there."""
    path = config.absolute(args.checkpoint, "--checkpoint")
    # Lightning files the state under the name of the module's class, which may be a subclass.
    saved = torch.load(path, "cpu", weights_only=True)
    if not (states := [state for state in saved.values() if isinstance(state, dict) and "cursor" in state]):
        raise ConfigError(f"{path} holds no state of a LazyDataModule. Give a checkpoint that a fit on one saved.")
    is_given = args.overrides or args.config_dir or args.config_name
    module = build(data) if is_given else LazyDataModule.load_from_checkpoint(path)
    module.load_state_dict(states[0])
    return module
