"""Times warm training epochs beside other loaders, on any folder of photos. Any that is not installed is skipped."""

import dataclasses
import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from harness import CONTEXT, add_photo_arguments, arguments, rates_table, repeat_photos, take_turns

# isort: split
import baselines
import cv2
import numpy as np
import recipes
from baselines import Baseline
from lazydata import LazyData
from recipes import Recipe
from tables import Table, report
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


def _lazydata(recipe: Recipe) -> dict[str, Baseline]:
    return {"lazydata": LazyData(recipe), "lazydata, no kernels": LazyData(recipe, kernels=False)}


def _ffcv(recipe: Recipe, codec: str = "raw") -> dict[str, Baseline]:
    return {"FFCV": FFCV(recipe, codec), "FFCV, no flip": FFCV(dataclasses.replace(recipe, flip=False), codec)}


def _published(name: str, *others: type[Baseline]) -> dict[str, Baseline]:
    recipe = Recipe(name=name)
    by_hand = baselines.Memmap if name in ("colour", "strong") else baselines.MemmapWithPillow
    loaders = {**_lazydata(recipe), "hand-written memmap": by_hand(recipe)}
    return loaders | {_NAMES[other]: other(recipe) for other in others}


#: Each comparison's loaders. Unless its recipe says otherwise, each does a random resized crop and a flip.
COMPARISONS: dict[str, dict[str, Baseline]] = {
    # From the photos to normalized float32, as users get it by default. The others start from the same stored pixels.
    "photos": {"lazydata": LazyData(RESIZED, preset="imagenet"), "ImageFolder": Originals(RESIZED)},
    "raw": {**_lazydata(RESIZED), **_ffcv(RESIZED), "hand-written memmap": baselines.Memmap(RESIZED)},
    "jpeg": {
        "lazydata": LazyData(RESIZED, "jpeg"),
        **_ffcv(RESIZED, "jpeg"),
        "LitData": LitData(RESIZED, "jpeg"),
        "WebDataset": baselines.WebDataset(RESIZED, "jpeg"),
        "DALI CPU": DALI(RESIZED, "jpeg"),
    },
    "crop": {**_lazydata(PLAIN), **_ffcv(PLAIN), "hand-written memmap": baselines.Memmap(PLAIN)},
    "mask": {**_lazydata(MASKED), "hand-written memmap": baselines.MemmapWithMasks(MASKED)},
    "small": {**_lazydata(SMALL), "hand-written memmap": baselines.Memmap(SMALL)},
    "torchvision": _published("torchvision", FFCV, DALIOnMemmap),
    "randaugment": _published("randaugment", DALIOnMemmap),
    "colour": _published("colour", DALIOnMemmap),
    **{name: _published(name) for name in ("timm", "strong", "dino")},
    # What the workers and the Trainer cost. A bare copy, with no resize and no flip, is the most that workers can do.
    "overhead": {
        "lazydata": LazyData(RESIZED),
        "a bare copy": LazyData(dataclasses.replace(PLAIN, flip=False)),
        TWO_RUNS: LazyData(RESIZED),
        "in a Trainer": LazyData(RESIZED, in_trainer=True),
    },
    **{
        storage: {"lazydata": LazyData(RESIZED, storage=storage), "hand-written": baseline(RESIZED)}
        for storage, baseline in _ON_THE_SAME_FORMAT.items()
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
    parts = type(baseline).__name__, baseline.recipe.stored, baseline.recipe.masks, *options.values()
    folder = scratch / "-".join(map(str, parts))
    if not folder.exists():
        with ProcessPoolExecutor(1, CONTEXT) as process:
            process.submit(_write, baseline, folder).result()
        os.sync()
    return folder


def run_comparison(loaders: dict[str, Baseline], scratch: Path, workers: int, turns: int, seconds: float) -> Table:
    counts = np.bincount(ImageFolder(scratch / "photos").targets).tolist()
    makers: dict[str, Any] = {}
    checks, disk = {}, {}
    for name, baseline in loaders.items():
        if not _installed(baseline.needs):
            print(f"{name} is skipped: {baseline.needs} is not installed")
            continue
        folder = _stored(baseline, scratch)
        makers[name] = partial(baseline.loader, folder, workers)
        if name == TWO_RUNS:
            makers[name] = [partial(baseline.loader, folder, workers // 2)] * 2
        if not getattr(baseline, "in_trainer", False):
            checks[name] = partial(recipes.check, baseline.recipe, counts)
        files = (scratch / "photos" if isinstance(baseline, Originals) else folder).rglob("*")
        disk[name] = sum(file.stat().st_blocks * 512 for file in files)
    rows = rates_table(take_turns(makers, turns, seconds, checks))
    return [row | {"Disk, MB": round(disk[row["Loader"]] / 1e6)} for row in rows]


def main() -> None:
    parser = arguments(__doc__, workers=True)
    add_photo_arguments(parser, count=2560)
    parser.add_argument("--match", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--keep", type=Path, help="a folder to keep the loaders' data in, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.keep or Path(temporary)).resolve()
        if not (scratch / "photos").exists():
            repeat_photos(options.folder, scratch / "photos", options.count - recipes.PROBES, options.width)
            recipes.add_probes(scratch / "photos")
        timing = options.workers, options.turns, options.seconds
        report({name: run_comparison(COMPARISONS[name], scratch, *timing) for name in options.match}, options.json)


if __name__ == "__main__":
    main()
