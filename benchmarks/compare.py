"""Times warm training epochs beside other loaders, on any folder of photos. Peers that are not installed sit out."""

import dataclasses
import importlib.util
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from harness import CONTEXT, Result, photo_arguments, repeat_photos, take_turns

# isort: split
import baselines
import cv2
import numpy as np
import recipes
from baselines import Peer
from lazydata import Ours
from recipes import Recipe
from third_party import DALI, FFCV, LitData
from torchvision.datasets import ImageFolder

RESIZED, PLAIN, SMALL = Recipe(), Recipe("plain"), Recipe("padded", 32, 32)
_ON_THE_SAME_FORMAT = {
    "hdf5": baselines.HDF5,
    "lmdb": baselines.LMDB,
    "pt": baselines.Pt,
    "webdataset": baselines.WebDataset,
    "files": baselines.Files,
}
TWO_RUNS = "two runs with half the workers each"


class Originals(Peer):
    def write(self, folder: Path, images: Any, labels: Any) -> None:
        """It reads the photos where they lie."""

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        return baselines.image_folder(folder.parent / "photos", workers)


def _ffcv(recipe: Recipe, codec: str = "raw") -> dict[str, Peer]:
    return {"FFCV": FFCV(recipe, codec), "FFCV, no flip": FFCV(dataclasses.replace(recipe, flip=False), codec)}


#: Each match's title and contestants. Ratios are to its first.
MATCHES: dict[str, tuple[str, dict[str, Peer]]] = {
    "photos": (
        "Random resized crop and flip from the photos, contiguous normalized float32",
        {"lazydata": Ours(RESIZED, preset="imagenet"), "ImageFolder": Originals(RESIZED)},
    ),
    "raw": (
        "Random resized crop and flip, stored raw",
        {
            "lazydata": Ours(RESIZED),
            **_ffcv(RESIZED),
            "hand-written memmap": baselines.Memmap(RESIZED),
            "hand-written HDF5": baselines.HDF5(RESIZED),
        },
    ),
    "jpeg": (
        "Random resized crop and flip, stored as JPEG at quality 90",
        {
            "lazydata": Ours(RESIZED, "jpeg"),
            **_ffcv(RESIZED, "jpeg"),
            "LitData": LitData(RESIZED, "jpeg"),
            "WebDataset": baselines.WebDataset(RESIZED, "jpeg"),
            "DALI CPU": DALI(RESIZED, "jpeg"),
            "ImageFolder": baselines.JpegFolder(RESIZED, "jpeg"),
        },
    ),
    "crop": (
        "Plain random crop and flip, stored raw",
        {"lazydata": Ours(PLAIN), **_ffcv(PLAIN), "hand-written memmap": baselines.Memmap(PLAIN)},
    ),
    "small": ("32x32 pad, crop and flip", {"lazydata": Ours(SMALL), "hand-written memmap": baselines.Memmap(SMALL)}),
    "overhead": (
        "Workers and the Trainer",
        {"lazydata": Ours(RESIZED), TWO_RUNS: Ours(RESIZED), "in a Trainer": Ours(RESIZED, in_trainer=True)},
    ),
    **{
        name: (f"Storage {name}", {"lazydata": Ours(RESIZED, storage=name), "hand-written": peer(RESIZED)})
        for name, peer in _ON_THE_SAME_FORMAT.items()
    },
}


def _installed(module: str) -> bool:
    return all(importlib.util.find_spec(name) for name in (module.partition(".")[0], module))


def _write(peer: Peer, folder: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)
    samples, side = ImageFolder(folder.parent / "photos").samples, peer.recipe.stored
    if not (squares := folder.parent / f"squares{side}.npy").exists():
        photos = (cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path, _ in samples)
        np.save(squares, [cv2.resize(photo, (side, side), interpolation=cv2.INTER_AREA) for photo in photos])
    folder.mkdir()
    peer.write(folder, np.asarray(np.load(squares, mmap_mode="r")), np.array([label for _, label in samples]))


def _stored(peer: Peer, scratch: Path) -> Path:
    """The peer's folder, which is written by a process of its own, once for all that can share it."""
    options = {name: value for name, value in vars(peer).items() if name not in ("recipe", "in_trainer")}
    folder = scratch / "-".join(map(str, (type(peer).__name__, peer.recipe.stored, *options.values())))
    if not folder.exists():
        with ProcessPoolExecutor(1, CONTEXT) as process:
            process.submit(_write, peer, folder).result()
        os.sync()
    return folder


def _row(name: str, result: Result, first: Result, disk: int) -> dict[str, Any]:
    return {
        "Loader": name,
        "Images/s": round(result.rate),
        "Range": f"{min(result.rates):,.0f}-{max(result.rates):,.0f}",
        "Our lead": round(first.rate / result.rate, 2),
        "CPU µs an image": round(statistics.median(result.cpu)),
        "First batch, s": round(result.first_batch, 2),
        "Memory, MB": round(result.memory / 1e6),
        "Disk, MB": round(disk / 1e6),
    }


def play(contestants: dict[str, Peer], scratch: Path, workers: int, turns: int, seconds: float) -> list[dict[str, Any]]:
    counts = np.bincount(ImageFolder(scratch / "photos").targets).tolist()
    makers: dict[str, Any] = {}
    checks, disk = {}, {}
    for name, peer in contestants.items():
        if not _installed(peer.needs):
            print(f"{name} sits out: {peer.needs} is not installed")
            continue
        folder = _stored(peer, scratch)
        makers[name] = partial(peer.loader, folder, workers)
        if name == TWO_RUNS:
            makers[name] = [partial(peer.loader, folder, workers // 2)] * 2
        if not getattr(peer, "in_trainer", False):
            checks[name] = partial(recipes.check, peer.recipe, counts)
        files = (scratch / "photos" if isinstance(peer, Originals) else folder).rglob("*")
        disk[name] = sum(file.stat().st_blocks * 512 for file in files)
    results = take_turns(makers, turns, seconds, checks)
    return [_row(name, result, results["lazydata"], disk[name]) for name, result in results.items()]


def main() -> None:
    parser = photo_arguments(__doc__)
    parser.set_defaults(count=5120)
    parser.add_argument("--match", nargs="+", choices=MATCHES, default=list(MATCHES))
    parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a turn")
    parser.add_argument("--keep", type=Path, help="a folder to keep the contestants' data in, for the next run")
    parser.add_argument("--json", type=Path, help="also write the figures here, for chart.py")
    options = parser.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.keep or Path(temporary)).resolve()
        if not (scratch / "photos").exists():
            repeat_photos(options.folder, scratch / "photos", options.count - recipes.PROBES, options.width)
            recipes.add_probes(scratch / "photos")
        for title, contestants in map(MATCHES.get, options.match):
            rows = figures[title] = play(contestants, scratch, options.workers, options.turns, options.seconds)
            lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
            cells = ([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in line] for line in lines)
            print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in cells), sep="\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
