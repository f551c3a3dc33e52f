"""Writes a tiny cache of each storage and codec in today's format, for later versions to read.

Run it for a new format or case, as `PYTHONPATH=tests python tests/cache/write_formats.py`. It keeps what is there.
"""

import shutil
from pathlib import Path

import numpy as np
from support.caches import BUILT_IN, STORAGES, Listed, unsplit, with_masks

from lightning_lazydata.cache import manifest
from lightning_lazydata.cache.build import shards

FOLDER = Path(__file__).with_name("formats")
SAMPLES = with_masks(3)
CASES = {
    **{name: {"storage": name} for name in BUILT_IN},
    "hdf5-gzip": {"storage": STORAGES["hdf5-gzip"]},
    "webdataset-png": {"storage": "webdataset", "codec": "png"},
    "memmap-jpeg": {"storage": "memmap", "codec": {"name": "jpeg", "quality": 100}},
    "memmap-float16": {"storage": "memmap", "codec": "float16"},
}
# Values that the lossy codecs give back exactly, and a field of text.
_LOSSY_SAMPLES = {
    "memmap-jpeg": [
        {"image": np.full((8, 16, 3), color, np.uint8), "caption": caption}
        for caption, color in {"röd": (254, 0, 0), "grön": (0, 255, 1), "blå": (0, 0, 254)}.items()
    ],
    "memmap-float16": [sample | {"image": sample["image"].astype(np.float32) / 4} for sample in SAMPLES],
}


def samples_of(case):
    return _LOSSY_SAMPLES.get(case, SAMPLES)


def module_of(case, cache):
    return unsplit(Listed(samples_of(case)), cache_dir=cache, batch_size=1, **CASES[case])


if __name__ == "__main__":
    shards.TASKS_A_WORKER = 1
    (target := FOLDER / str(manifest.FORMAT)).mkdir(parents=True, exist_ok=True)
    for case in CASES:
        if not (target / case).exists():
            module_of(case, target / case).prepare_data()
    for work in target.glob("*/*/work"):
        shutil.rmtree(work)
