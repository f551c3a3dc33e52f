"""The machinery changes nothing, and each sample comes once."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from support.common import assert_same, epoch, ready
from support.workers import big, copied
from torch.utils.data import default_collate


def jitter(sample):
    shift = random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ()))
    return {**sample, "image": sample["image"] // 2 + shift}


ARGUMENTS = {"pipeline": big(A.ColorJitter(), jitter), "as_dict": True}


def two_epochs(photos, **arguments):
    loader = ready(photos, **(ARGUMENTS | arguments)).train_dataloader()
    return [copied(loader), copied(loader)]


def by_sample(batches):
    return {int(row): image for batch in batches for row, image in zip(batch["index"], batch["image"], strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "machinery",
    [
        {"num_workers": 1},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": False, "prefetch_factor": 1},
        {"num_workers": 2, "channels_last": True},
        {"num_workers": 2, "collate_fn": default_collate},
    ],
    ids=lambda machinery: "-".join(machinery),
)
def test_batches_are_those_made_without_workers(photos, machinery):
    assert_same(two_epochs(photos, **machinery), two_epochs(photos))


@pytest.mark.slow
def test_batch_size_and_dataset_give_a_sample_the_same_pixels(photos):
    dataset = ready(photos, **ARGUMENTS).dataset("train")
    for number, batches in enumerate(two_epochs(photos, batch_size=5, num_workers=2)):
        dataset.set_epoch(number)
        assert_same(by_sample(batches), {item["index"]: item["image"] for item in dataset})


@pytest.mark.slow
def test_each_pass_has_each_sample_once_in_a_new_order(photos):
    dm = ready(photos, num_workers=3, batch_size=5, **ARGUMENTS)
    loader = dm.train_dataloader()
    passes = [tuple(dm.keys()[row] for batch in loader for row in batch["index"]) for _ in range(4)]
    assert all(sorted(keys) == sorted(dm.keys("train")) for keys in passes)
    assert len(set(passes)) == 4
    assert all(len({key[:3] for key in keys[:16]}) == 3 for keys in passes)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("channels_last", [False, True])
def test_memory_order_survives_the_pipe_and_the_buffers(photos, size, channels_last):
    order = torch.channels_last if channels_last else torch.contiguous_format

    def collate(items):
        return torch.stack([image for image, _ in items]).contiguous(memory_format=order)

    arguments = {"pipeline": big(size=size), "num_workers": 1, "channels_last": channels_last}
    plain, collated = epoch(photos, **arguments)[0][0], epoch(photos, collate_fn=collate, **arguments)[0]
    assert plain.is_contiguous(memory_format=order) and collated.is_contiguous(memory_format=order)
    assert_same(plain, collated)


@pytest.mark.slow
def test_collate_fn_may_return_any_kind_of_tensor(photos):
    def collate(items):
        images = torch.stack([image for image, _ in items])
        return images.bfloat16(), images[:, 0, ::2], images.sum(), images[:0], images[:1].expand(4, -1, -1, -1)

    arguments = {"pipeline": big(), "collate_fn": collate}
    assert_same(epoch(photos, num_workers=1, **arguments), epoch(photos, **arguments))


@pytest.mark.parametrize("workers", [0, 2])
def test_callers_random_state_is_left_alone(photos, workers):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    epoch(photos, num_workers=workers, **ARGUMENTS)
    assert states() == before
