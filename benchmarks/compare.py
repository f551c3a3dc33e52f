"""Times warm training epochs beside other loaders, on any folder of photos. Any that is not installed is skipped."""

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
from baselines import Baseline
from lazydata import LazyData
from recipes import Recipe
from third_party import DALI, FFCV, DALIOnMemmap, LitData
from torchvision.datasets import ImageFolder

RESIZED, PLAIN, SMALL = Recipe(), Recipe("plain"), Recipe("padded", 32, 32)
MASKED = Recipe(masks=True)
_ON_THE_SAME_FORMAT = {
    "hdf5": baselines.HDF5,
    "lmdb": baselines.LMDB,
    "pt": baselines.Pt,
    "webdataset": baselines.WebDataset,
    "files": baselines.Files,
}
_NAMES = {FFCV: "FFCV", DALIOnMemmap: "DALI CPU"}
TWO_RUNS = "two runs with half the workers each"


class Originals(Baseline):
    """torchvision's ImageFolder on the original photos."""

    def write(self, folder: Path, images: Any, labels: Any) -> None:
        """Writes nothing, since it reads the originals."""

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        return baselines.image_folder(folder.parent / "photos", workers)


def _lazydata(*arguments: Any, **options: Any) -> dict[str, Baseline]:
    loader = LazyData(*arguments, **options)
    return {"lazydata": loader, "lazydata, no kernels": dataclasses.replace(loader, kernels=False)}


def _ffcv(recipe: Recipe, codec: str = "raw") -> dict[str, Baseline]:
    return {"FFCV": FFCV(recipe, codec), "FFCV, no flip": FFCV(dataclasses.replace(recipe, flip=False), codec)}


def _published(name: str, title: str, *others: type[Baseline]) -> dict[str, tuple[str, dict[str, Baseline]]]:
    recipe = Recipe(name=name)
    by_hand = baselines.Memmap if name in ("colour", "strong") else baselines.MemmapWithPillow
    loaders = {**_lazydata(recipe), "hand-written memmap": by_hand(recipe)}
    return {name: (f"{title}, stored raw", loaders | {_NAMES[other]: other(recipe) for other in others})}


#: Each comparison's title and loaders. Ratios are to its first loader.
COMPARISONS: dict[str, tuple[str, dict[str, Baseline]]] = {
    "photos": (
        "Random resized crop and flip from the photos, contiguous normalized float32",
        {**_lazydata(RESIZED, preset="imagenet"), "ImageFolder": Originals(RESIZED)},
    ),
    "raw": (
        "Random resized crop and flip, stored raw",
        {
            **_lazydata(RESIZED),
            "a bare copy": LazyData(dataclasses.replace(PLAIN, flip=False)),
            **_ffcv(RESIZED),
            "hand-written memmap": baselines.Memmap(RESIZED),
            "hand-written HDF5": baselines.HDF5(RESIZED),
        },
    ),
    "jpeg": (
        "Random resized crop and flip, stored as JPEG at quality 90",
        {
            **_lazydata(RESIZED, "jpeg"),
            **_ffcv(RESIZED, "jpeg"),
            "LitData": LitData(RESIZED, "jpeg"),
            "WebDataset": baselines.WebDataset(RESIZED, "jpeg"),
            "DALI CPU": DALI(RESIZED, "jpeg"),
            "ImageFolder": baselines.JpegFolder(RESIZED, "jpeg"),
        },
    ),
    "crop": (
        "Plain random crop and flip, stored raw",
        {**_lazydata(PLAIN), **_ffcv(PLAIN), "hand-written memmap": baselines.Memmap(PLAIN)},
    ),
    "mask": (
        "Random resized crop and flip of an image and its mask, stored raw",
        {**_lazydata(MASKED), "hand-written memmap": baselines.MemmapWithMasks(MASKED)},
    ),
    "small": (
        "32x32 pad, crop and flip",
        {**_lazydata(SMALL), "hand-written memmap": baselines.Memmap(SMALL)},
    ),
    **_published("torchvision", "torchvision's random resized crop and flip", FFCV, DALIOnMemmap),
    **_published("randaugment", "torchvision's crop, flip and RandAugment", DALIOnMemmap),
    **_published("colour", "albumentations' crop, flip, colour jitter, grey and blur", DALIOnMemmap),
    **_published("timm", "timm's bicubic crop, flip, RandAugment and erasing, as normalized float32"),
    **_published("strong", "The preset imagenet_strong"),
    **_published("dino", "DINO's ten views of each photo"),
    "overhead": (
        "Workers and the Trainer",
        {
            **_lazydata(RESIZED),
            "a bare copy": LazyData(dataclasses.replace(PLAIN, flip=False)),
            TWO_RUNS: LazyData(RESIZED),
            "in a Trainer": LazyData(RESIZED, in_trainer=True),
        },
    ),
    **{
        name: (f"Storage {name}", {"lazydata": LazyData(RESIZED, storage=name), "hand-written": baseline(RESIZED)})
        for name, baseline in _ON_THE_SAME_FORMAT.items()
    },
}


def _installed(module: str) -> bool:
    return all(importlib.util.find_spec(name) for name in (module.partition(".")[0], module))


def _write(baseline: Baseline, folder: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)
    samples, side = ImageFolder(folder.parent / "photos").samples, baseline.recipe.stored
    if not (squares := folder.parent / f"squares{side}.npy").exists():
        photos = (cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path, _ in samples)
        np.save(squares, [cv2.resize(photo, (side, side), interpolation=cv2.INTER_AREA) for photo in photos])
    folder.mkdir()
    baseline.write(folder, np.asarray(np.load(squares, mmap_mode="r")), np.array([label for _, label in samples]))


def _stored(baseline: Baseline, scratch: Path) -> Path:
    """The folder of a baseline's data. A separate process writes it, once for all baselines that can share it."""
    options = {name: value for name, value in vars(baseline).items() if name not in ("recipe", "in_trainer", "kernels")}
    folder = scratch / "-".join(
        map(
            str,
            (type(baseline).__name__, baseline.recipe.stored, *["masks"] * baseline.recipe.masks, *options.values()),
        )
    )
    if not folder.exists():
        with ProcessPoolExecutor(1, CONTEXT) as process:
            process.submit(_write, baseline, folder).result()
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


def run_comparison(
    loaders: dict[str, Baseline], scratch: Path, workers: int, turns: int, seconds: float
) -> list[dict[str, Any]]:
    counts = np.bincount(ImageFolder(scratch / "photos").targets).tolist()
    makers: dict[str, Any] = {}
    checks, disk = {}, {}
    for name, baseline in loaders.items():
        if not _installed(baseline.needs):
            print(f"{name} sits out: {baseline.needs} is not installed")
            continue
        folder = _stored(baseline, scratch)
        makers[name] = partial(baseline.loader, folder, workers)
        if name == TWO_RUNS:
            makers[name] = [partial(baseline.loader, folder, workers // 2)] * 2
        if not getattr(baseline, "in_trainer", False):
            checks[name] = partial(recipes.check, baseline.recipe, counts)
        files = (scratch / "photos" if isinstance(baseline, Originals) else folder).rglob("*")
        disk[name] = sum(file.stat().st_blocks * 512 for file in files)
    results = take_turns(makers, turns, seconds, checks)
    return [_row(name, result, results["lazydata"], disk[name]) for name, result in results.items()]


def main() -> None:
    parser = photo_arguments(__doc__)
    parser.set_defaults(count=5120)
    parser.add_argument("--match", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a turn")
    parser.add_argument("--keep", type=Path, help="a folder to keep the loaders' data in, for the next run")
    parser.add_argument("--json", type=Path, help="also write the figures here, for chart.py")
    options = parser.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.keep or Path(temporary)).resolve()
        if not (scratch / "photos").exists():
            repeat_photos(options.folder, scratch / "photos", options.count - recipes.PROBES, options.width)
            recipes.add_probes(scratch / "photos")
        for title, loaders in map(COMPARISONS.get, options.match):
            rows = figures[title] = run_comparison(loaders, scratch, options.workers, options.turns, options.seconds)
            lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
            cells = ([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in line] for line in lines)
            print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in cells), sep="\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
