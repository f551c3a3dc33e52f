"""Times warm training epochs (random resized crop to 224 plus flip, batches of 128) beside the usual loaders."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peers
from turns import photo_arguments, repeat_photos, take_turns

from lightning_lazydata import LazyDataModule

# The hand-written memmap can only hold squares, so beside it we store the same pixels.
SQUARE_UINT8 = {
    "fixed": {"Resize": {"height": peers.STORED, "width": peers.STORED, "interpolation": 3}},
    "train": {"RandomResizedCrop": {"size": [peers.CROP, peers.CROP]}, "HorizontalFlip": {}},
    "eval": {},
    "normalize": None,
}


def ours(root: Path, cache: Path, workers: int, **arguments: Any) -> Any:
    split = {"val": 0, "test": 0}
    dm = LazyDataModule(root, split=split, cache_dir=cache, batch_size=peers.BATCH, num_workers=workers, **arguments)
    return dm.train_dataloader()


def main() -> None:
    options = photo_arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = repeat_photos(options.folder, Path(scratch, "photos"), options.count, options.width)
        lazy = partial(ours, root, Path(scratch, "cache"), options.workers)
        matches = {
            "contiguous normalized float32": {
                "lazydata, imagenet preset": partial(lazy, pipeline="imagenet"),
                "ImageFolder + DataLoader": partial(peers.image_folder, root, options.workers),
            },
            "channels-last uint8": {
                "lazydata, 256x256 stored": partial(lazy, pipeline=SQUARE_UINT8, channels_last=True),
                "memmap + albumentations": partial(peers.memmap, root, Path(scratch, "photos.npy"), options.workers),
            },
        }
        results = take_turns({name: make for pair in matches.values() for name, make in pair.items()}, options.turns)
    print(f"\n{options.count:,} photos, {options.workers} workers; median (range) of {options.turns} turns")
    for output, (mine, theirs) in matches.items():
        print(f"\n{output}: {results[mine].rate / results[theirs].rate:.1f}x")
        for name in (mine, theirs):
            print(f"  {name:<28}{results[name]}")


if __name__ == "__main__":
    main()
