"""Clips a second, against a Dataset that decodes each clip with PyAV.

python benchmarks/clips.py PHOTOS

The videos pan across photos, in H.264. The Dataset seeks to the key frame before its clip, and converts only the frames
that it keeps. The encoder's default is a key frame in 250, so the Dataset also reads copies that have one in 12. All
take 16 frames at a stride of 2, with a random resized crop to 112 and a flip, as normalized floats. Our lead includes
the gain from the cache's smaller frames.
"""

import functools
import itertools
import random
import tempfile
from pathlib import Path
from typing import Any

import albumentations as A
import av
import cv2
import numpy as np
import torch
from harness import arguments, rates_table, take_turns
from PIL import Image
from tables import report

from lightning_lazydata import LazyDataModule

FRAMES, STRIDE, SIZE, BATCH, LENGTH, RATE = 16, 2, 112, 8, 180, 25


def draw_videos(root: Path, photos: list[Path], width: int, height: int, **encoding: int) -> None:
    for number, photo in enumerate(photos):
        picture = np.asarray(Image.open(photo).convert("RGB").resize((width + LENGTH, height + LENGTH)))
        (folder := root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        with av.open(folder / f"{number}.mp4", "w") as file:
            stream = file.add_stream("libx264", RATE, width=width, height=height, **encoding)
            for at in range(LENGTH):
                pixels = np.ascontiguousarray(picture[at // 2 : at // 2 + height, at : at + width])
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            file.mux(stream.encode())


class Decoding(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.files = sorted(root.rglob("*.mp4"))
        self.steps = A.Compose([A.RandomResizedCrop((SIZE, SIZE)), A.HorizontalFlip(), A.Normalize()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        cv2.setNumThreads(0)
        with av.open(self.files[number]) as file:
            stream, converter = file.streams.video[0], av.video.reformatter.VideoReformatter()
            stream.thread_count = 1
            start = int(random.randrange(LENGTH - FRAMES * STRIDE) / RATE / stream.time_base)
            file.seek(start, stream=stream)
            later = (frame for frame in file.decode(stream) if frame.pts >= start)
            kept = itertools.islice(later, 0, (FRAMES - 1) * STRIDE + 1, STRIDE)
            frames = [converter.reformat(frame, format="rgb24", threads=1).to_ndarray() for frame in kept]
        return torch.from_numpy(self.steps(images=np.stack(frames))["images"]).permute(3, 0, 1, 2), number % 2


def decoding(root: Path, workers: int) -> Any:
    dataset = Decoding(root)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=8 * BATCH)
    return torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers, persistent_workers=True)


def ours(root: Path, workers: int, codec: str) -> Any:
    return LazyDataModule(
        {"name": "video", "root": root / "videos"},
        split={"val": 0, "test": 0},
        clip={"frames": FRAMES, "stride": STRIDE},
        pipeline={"name": "imagenet", "size": SIZE},
        codec=codec,
        samples_per_epoch=64 * BATCH,
        cache_dir=root / "cache",
        batch_size=BATCH,
        num_workers=workers,
    ).train_dataloader()


def check(loader: Any) -> None:
    assert next(iter(loader))[0].shape == (BATCH, 3, FRAMES, SIZE, SIZE)


def main() -> None:
    parser = arguments(__doc__, workers=True)
    parser.add_argument("folder", type=Path, help="any folder with JPEG photos below it")
    parser.add_argument("--videos", type=int, default=16)
    parser.add_argument("--size", type=int, nargs=2, default=(320, 240), help="width and height; UCF101's by default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, photos = Path(folder), sorted(args.folder.rglob("*.jpg"))[: args.videos]
        draw_videos(root / "videos", photos, *args.size)
        draw_videos(root / "seekable", photos, *args.size, gop_size=12)
        loaders = {
            f"lazydata, {codec}": functools.partial(ours, root, args.workers, codec) for codec in ("jpeg", "raw")
        }
        loaders["PyAV Dataset"] = functools.partial(decoding, root / "videos", args.workers)
        loaders["PyAV Dataset, a key frame in 12"] = functools.partial(decoding, root / "seekable", args.workers)
        results = take_turns(loaders, args.turns, args.seconds, dict.fromkeys(loaders, check))
    report({"clips": rates_table(results)}, args.json)


if __name__ == "__main__":
    main()
