"""What the tests of the cache and its storages share."""

import contextlib
import logging
import multiprocessing
import os
import signal
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
import xxhash
from support.common import code_block, module, noise

from lightning_lazydata import Pipeline
from lightning_lazydata.sources import Index, Source

BUILT_IN = ("memmap", "hdf5", "lmdb", "pt", "webdataset", "files")
PATIENCE_S = 120


_documented = {"__name__": __name__}
exec(code_block("docs/extending.md", "class Npz"), _documented)
#: A user's own storage.
Npz = _documented["Npz"]

STORAGES = {
    **{name: name for name in BUILT_IN},
    "hdf5-gzip": {"name": "hdf5", "compression": "gzip"},
    "hdf5-lzf": {"name": "hdf5", "compression": "lzf"},
    "own": Npz(),
}
every_storage = pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)


class Listed(Source):
    """Samples that are given as dicts of arrays."""

    def __init__(self, samples):
        self.samples = samples

    def scan(self):
        return Index([f"{number:05d}" for number in range(len(self.samples))])

    def read(self, row):
        return dict(self.samples[int(row["key"])])


def with_masks(count):
    """Samples of several sizes whose values follow from a formula, so that no library's version can change them."""
    ramps = [np.arange((4 + n % 3) * 5 * 3).reshape(-1, 5, 3) * (n + 1) for n in range(count)]
    return [{"image": (r % 251).astype(np.uint8), "mask": (r[..., 0] % 7).astype(np.uint8)} for r in ramps]


def noisy(count, size=8):
    return Listed([{"image": noise(number, size, size)} for number in range(count)])


def unsplit(source, fixed=(), **arguments):
    """A module that serves every sample for training, as `fixed` leaves it."""
    pipeline = Pipeline(fixed=list(fixed), normalize=None)
    return module(source, **({"pipeline": pipeline, "split": {"val": 0, "test": 0}, "executor": 0} | arguments))


def cached(dm):
    """Every sample as the cache gives it back."""
    samples = dm.module_state.prepared().samples
    return [samples.read(row) for row in range(len(samples.index))]


def assert_samples(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        for field in one:
            np.testing.assert_array_equal(one[field], other[field], strict=True)


def cache_dir():
    return Path(os.environ["LAZYDATA_CACHE"])


def tables(cache=None):
    return sorted((cache or cache_dir()).glob("*/shards/*.rows.npy"))


def shard_files(cache=None):
    return [next(p for p in t.parent.glob(t.name.replace("rows.npy", "*")) if p != t) for t in tables(cache)]


def records(cache=None):
    """How many records the shards hold, repeats included."""
    return sum(len(np.load(table)) for table in tables(cache))


def snapshot(cache=None):
    """It changes if any shard is written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (cache or cache_dir()).glob("*/shards/*")}


def account(dm):
    """Prepares the data, and returns what the cache said."""
    lines, logger = [], logging.getLogger("lightning_lazydata")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage()) if record.module == "sync" else None
    logger.addHandler(handler)
    try:
        dm.prepare_data()
    finally:
        logger.removeHandler(handler)
    (line,) = lines
    return line


class Tally:
    """A step that notes, in a file, each image that any process gives it."""

    def __init__(self, path):
        self.path = path

    def __call__(self, sample):
        with open(self.path, "a") as file:
            file.write(f"{os.getpid()} {xxhash.xxh3_64_hexdigest(sample['image'].tobytes())}\n")
        return sample

    def take(self):
        """The process and image of each call since the last look."""
        calls = [tuple(line.split()) for line in self.path.read_text().splitlines()] if self.path.exists() else []
        self.path.unlink(missing_ok=True)
        return calls

    def images(self):
        return len({image for _, image in self.take()})


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def forking():
    """multiprocessing's context that forks. Skips the test where there is none."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    return multiprocessing.get_context("fork")


class Child:
    """Runs a function in a forked process with its own process group, as a shell runs a command."""

    def __init__(self, function):
        context = forking()
        self._answer, theirs = context.Pipe(duplex=False)

        def run():
            os.setpgid(0, 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                theirs.send((function(), None))
            except BaseException:
                theirs.send((None, traceback.format_exc()))

        self.process = context.Process(target=run)
        self.process.start()
        theirs.close()

    def exit_code(self):
        try:
            wait_until(lambda: self.process.exitcode is not None)
        finally:
            self.process.kill()
        return self.process.exitcode

    def outcome(self):
        """What the function returned, and the traceback if it raised."""
        if not self._answer.poll(PATIENCE_S):
            self.process.kill()
        outcome = self._answer.recv()
        assert self.exit_code() == 0
        return outcome

    def result(self):
        value, failure = self.outcome()
        assert failure is None, failure
        return value
