"""Checks every storage in workers of a start method. A script, since a process has only one fork server."""

import multiprocessing
import sys

import torch
from support.caches import STORAGES, Npz
from support.common import assert_same, epoch, ready
from torch.utils.data import ConcatDataset, DataLoader


def two_modules(photos, storage, **arguments):
    """Both on one cache, and each with a shard open in the parent."""
    modules = [ready(photos, storage=storage, **arguments) for _ in range(2)]
    for dm in modules:
        dm.dataset("train")[0]
    return modules


def check_loaders(photos, storage, method):
    expected = epoch(photos, storage="none")
    first, second = two_modules(photos, storage, multiprocessing_context=method, num_workers=1, executor=1)
    for batches in zip(first.train_dataloader(), second.train_dataloader(), expected, strict=True):
        assert_same(batches[0], batches[2])
        assert_same(batches[1], batches[2])
    assert_same(first.dataset("val")[0], second.dataset("val")[0])


def check_spawn(photos):
    """A spawned worker takes seconds to start, so one reads every storage."""
    together = ConcatDataset([dm.dataset("val") for s in STORAGES.values() for dm in two_modules(photos, s)])
    expected = torch.stack([image for image, _ in ready(photos, storage="none").dataset("val")])
    batches = list(DataLoader(together, len(expected), num_workers=1, multiprocessing_context="spawn"))
    assert_same([images for images, _ in batches], [expected] * 2 * len(STORAGES))


def check_a_class_from_a_cell(photos):
    class InACell(Npz):
        """Plain pickle cannot find this class."""

    check_loaders(photos, InACell(), "forkserver")


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["support.caches"])
    for storage in STORAGES.values():
        check_loaders(sys.argv[1], storage, "forkserver")
    check_a_class_from_a_cell(sys.argv[1])
    check_spawn(sys.argv[1])
