"""Labelled patches of scans a second, against MONAI's PersistentDataset and CacheDataset.

python benchmarks/volumes.py

All cut cubes from the same drawn scans, half of them centred on the organ, with a flip and a quarter turn. MONAI is set
up as its guide to fast training advises: the labelled voxels are indexed before the cache, a load gives four patches,
no metadata is tracked, and CacheDataset does not copy. Its labels stay uint8. CacheDataset also runs without workers,
in ThreadDataLoader, which the guide advises since no batch then has to pass between processes.

For a Trainer on a GPU, our masks leave the workers as uint8 too, and are widened on the device. torch's `meta` device
stands in for one, so no loader here is charged for the copy or the widening. For the CPU, our workers write int64.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import albumentations as A
import nibabel
import numpy as np
import torch
from harness import arguments, rates_table, take_turns
from tables import report

from lightning_lazydata import LazyDataModule
from lightning_lazydata.sampling import distributed

BATCH, PER_LOAD, WINDOW, PER_EPOCH = 4, 4, (-57, 164), 128


def draw_scans(root: Path, count: int, size: tuple[int, ...]) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        organ = np.zeros(size, np.uint8)
        organ[tuple(slice(start := rng.integers(0, side - 50), start + 50) for side in size)] = 1
        for folder, voxels in (("images", rng.integers(-200, 300, size, np.int16)), ("masks", organ)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), root / folder / f"{number}.nii")


def ours(root: Path, workers: int, side: int, for_gpu: bool) -> Any:
    if for_gpu:
        distributed.accelerator = lambda trainer: torch.device("meta")
    return LazyDataModule(
        {"name": "segmentation", "root": root, "classes": ["background", "organ"]},
        split={"val": 0, "test": 0},
        pipeline={"name": "volume", "window": WINDOW, "train": [A.VerticalFlip(), A.RandomRotate90(p=0.5)]},
        patches={"size": side, "foreground": 0.5},
        samples_per_epoch=PER_EPOCH,
        cache_dir=root / "ours",
        batch_size=BATCH,
        num_workers=workers,
    ).train_dataloader()


class Pairs:
    """A MONAI loader whose batches are (images, labels)."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Any:
        return ((batch["image"], batch["label"]) for batch in self.loader)


def monai_loader(root: Path, workers: int, side: int, in_memory: bool, threaded: bool = False) -> Pairs:
    from monai import data, transforms
    from torch.utils.data import RandomSampler

    keys, indices = ["image", "label"], {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    steps = transforms.Compose(
        [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.Orientationd(keys, "RAS", labels=None),
            transforms.ScaleIntensityRanged("image", *WINDOW, 0, 1, clip=True),
            transforms.FgBgToIndicesd("label"),
            transforms.EnsureTyped(keys, dtype=[np.float32, np.uint8], track_meta=False),
            transforms.RandCropByPosNegLabeld(keys, "label", [side] * 3, num_samples=PER_LOAD, **indices),
            transforms.RandFlipd(keys, 0.5, 1),
            # As often as albumentations' step, one of whose four draws is no turn.
            transforms.RandRotate90d(keys, 0.375, spatial_axes=(1, 2)),
        ]
    )
    files = [{"image": path, "label": root / "masks" / path.name} for path in sorted((root / "images").iterdir())]
    if in_memory:
        dataset = data.CacheDataset(files, steps, copy_cache=False, progress=False)
    else:
        dataset = data.PersistentDataset(files, steps, root / "monai")
        for number in range(len(files)):
            dataset[number]
    data.set_track_meta(False)
    sampler = RandomSampler(dataset, num_samples=PER_EPOCH // PER_LOAD)
    options = {"batch_size": BATCH // PER_LOAD, "sampler": sampler}
    if threaded:
        return Pairs(data.ThreadDataLoader(dataset, **options))
    return Pairs(data.DataLoader(dataset, num_workers=workers, persistent_workers=workers > 0, **options))


def check(loader: Any) -> None:
    images, masks = next(iter(loader))
    assert images.shape == (BATCH, 1, *[masks.shape[-1]] * 3) and masks.numel() == images.numel()
    assert images.dtype == torch.float32
    assert images.is_meta or (images.min(), images.max()) == (0, 1)


def main() -> None:
    parser = arguments(__doc__, workers=True)
    parser.add_argument("--scans", type=int, default=4)
    parser.add_argument("--size", type=int, nargs=3, default=(256, 256, 160))
    parser.add_argument("--side", type=int, default=96, help="of a patch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        draw_scans(root := Path(folder), args.scans, tuple(args.size))
        given = root, args.workers, args.side
        loaders = {
            "lazydata, for a GPU": functools.partial(ours, *given, for_gpu=True),
            "lazydata, for the CPU": functools.partial(ours, *given, for_gpu=False),
            "MONAI PersistentDataset": functools.partial(monai_loader, *given, in_memory=False),
            "MONAI CacheDataset": functools.partial(monai_loader, *given, in_memory=True),
            "MONAI CacheDataset, in a thread": functools.partial(monai_loader, *given, in_memory=True, threaded=True),
        }
        results = take_turns(loaders, args.turns, args.seconds, dict.fromkeys(loaders, check))
    report({"patches": rates_table(results)}, args.json)


if __name__ == "__main__":
    main()
