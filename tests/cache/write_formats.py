"""Writes a tiny cache of each storage in today's format, for later versions to read.

Run it once for each new format, as `PYTHONPATH=tests python tests/cache/write_formats.py`. Keep the older folders.
"""

import shutil
from pathlib import Path

from cache_helpers import BUILT_IN, STORAGES, Listed, unsplit, with_masks

from lightning_lazydata.cache import builder, store

FOLDER = Path(__file__).with_name("formats")
SAMPLES = with_masks(3)
CASES = {
    **{name: {"storage": name} for name in BUILT_IN},
    "hdf5-gzip": {"storage": STORAGES["hdf5-gzip"]},
    "webdataset-png": {"storage": "webdataset", "codec": "png"},
}


def module_of(case, cache):
    return unsplit(Listed(SAMPLES), cache_dir=cache, batch_size=1, **CASES[case])


if __name__ == "__main__":
    builder._TASKS_A_WORKER = 1
    (target := FOLDER / str(store.FORMAT)).mkdir(parents=True)
    for case in CASES:
        module_of(case, target / case).prepare_data()
    for work in target.glob("*/*/work"):
        shutil.rmtree(work)
