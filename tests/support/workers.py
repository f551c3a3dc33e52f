"""What the tests of workers and buffers share."""

import textwrap
import time
from pathlib import Path

import albumentations as A
import psutil
import torch
from support.programs import run_python
from torch.utils._pytree import tree_map_only

from lightning_lazydata import Pipeline


def big(*more, size=64):
    """A pipeline whose batches are large enough to travel in shared buffers."""
    train = [A.RandomResizedCrop((size, size)), A.HorizontalFlip(), *more]
    return Pipeline(train=train, eval=[A.Resize(size, size)], normalize="imagenet")


def copied(batches):
    return [tree_map_only(torch.Tensor, torch.clone, batch) for batch in batches]


def shared_map_of(tensor):
    """The name of the shared memory that a tensor lies in, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, _, *name = line.split()
        first, last = (int(bound, 16) for bound in span.split("-"))
        if first <= tensor.data_ptr() < last:
            return name[0] if name and name[0].startswith("/dev/shm/") else None


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def run_cell(code, *arguments, code_at_exit=0):
    """Runs code as a notebook does, in a `__main__` that has no file. Returns what it printed."""
    done = run_python("-c", textwrap.dedent(code), *arguments)
    assert done.returncode == code_at_exit, done.stderr[-4000:]
    return done.stdout
