"""Seeded properties of the order of an epoch, and of how it is cut into steps and among ranks."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from lightning_lazydata.sampling.batch_sampler import BatchSampler, EpochSteps, Position
from lightning_lazydata.sampling.samplers import BLOCK, RUN, WINDOW, Sampler, permute


def drawn(order, seed=0, epoch=0):
    return order.at(seed, epoch, np.arange(order.size))[0]


def positions(pace):
    return list(itertools.accumulate(range(pace.steps - 1), lambda at, _: pace.after(at), initial=Position()))


def shares(size, batch_size, world, drop_last=False):
    """For each step of an epoch, each rank's samples."""
    order, pace = Sampler(size, size, True), EpochSteps(size, batch_size * world, drop_last)
    ranks = [BatchSampler(order, pace, 0, rank, world) for rank in range(world)]
    return [[rank.samples(at)[0].tolist() for rank in ranks] for at in positions(pace)], ranks[0]


def layouts(count):
    rng = random.Random(count)
    return [(rng.randint(1, 90), rng.randint(1, 9), rng.randint(1, 7)) for _ in range(count)]


def chi_square(counts):
    """In standard deviations above what chance gives."""
    return (((counts - counts.mean()) ** 2 / counts.mean()).sum() - counts.size) / (2 * counts.size) ** 0.5


@pytest.mark.parametrize("shuffle", [True, "shards", False])
@pytest.mark.parametrize("size", [1, 2, 3, RUN + 1, WINDOW, WINDOW + 1, BLOCK, BLOCK + 1, 4 * BLOCK + 77])
def test_each_sample_comes_once_a_pass(size, shuffle):
    samples, repeats = Sampler(size, size, shuffle).at(3, 1, np.arange(size))
    assert np.array_equal(np.sort(samples) if shuffle else samples, np.arange(size))
    assert not repeats.any()


def test_every_permutation_of_a_small_set_is_as_likely():
    order = Sampler(4, 4, True)
    counts = Counter(tuple(drawn(order, seed, epoch)) for seed in range(40) for epoch in range(60))
    assert len(counts) == 24
    assert chi_square(np.array(list(counts.values()))) < 4


@pytest.mark.parametrize("size", [20_000, BLOCK + 1, 3 * BLOCK + 5])
def test_the_shuffle_is_global_and_new_for_each_seed_and_epoch(size):
    order, first = Sampler(size, size, True), drawn(Sampler(size, size, True), 0, 1)
    pairs = {
        "place": (np.arange(size), first),
        "neighbour": (first[:-1], first[1:]),
        "epoch": (first, drawn(order, 0, 2)),
        "seed": (first, drawn(order, 1, 1)),
        "seed and epoch swapped": (first, drawn(order, 1, 0)),
    }
    for name, (one, other) in pairs.items():
        for cells in (one * 16 // size * 16 + other * 16 // size, one % 16 * 16 + other % 16):
            assert chi_square(np.bincount(cells, minlength=256)) < 4, name


def test_a_place_in_a_huge_epoch_is_found_without_the_rest():
    size = 10**12
    samples = Sampler(size, size, True).at(0, 0, np.arange(size - 4000, size))[0]
    assert len(set(samples.tolist())) == 4000
    assert chi_square(np.bincount(samples * 20 // size, minlength=20)) < 4


def test_the_order_does_not_depend_on_what_was_asked_before():
    size = 3 * BLOCK
    order, whole, rng = Sampler(size, size, True), drawn(Sampler(size, size, True), 7, 2), np.random.default_rng(0)
    for _ in range(3):
        order.at(7, int(rng.integers(9)), rng.integers(0, size, 1))
        places = rng.integers(0, size, 50)
        assert np.array_equal(order.at(7, 2, places)[0], whole[places])


def test_the_order_is_the_same_in_every_release():
    """A checkpoint holds a place in the order. To change these, raise the state's format and keep the old order."""
    assert drawn(Sampler(8, 8, True), 1, 2).tolist() == [7, 5, 6, 1, 4, 3, 0, 2]
    assert permute(np.arange(4), 10**6, 5).tolist() == [299483, 956877, 180549, 37836]
    assert drawn(Sampler(20_000, 20_000, "shards"), 1, 2)[:4].tolist() == [11051, 13412, 15531, 13387]
    assert drawn(Sampler(4, 8, True, np.array([1.0, 0, 2, 4])), 1, 2).tolist() == [3, 3, 3, 2, 3, 2, 0, 2]


def test_shards_keeps_reads_together_yet_mixes_the_whole_set():
    size = 100_000
    first, second = (drawn(Sampler(size, size, "shards"), 0, epoch) for epoch in (0, 1))
    for start in range(0, size - WINDOW, WINDOW):
        window = np.sort(first[start : start + WINDOW])
        assert (np.diff(window) > 1).sum() <= WINDOW // RUN
        assert len(set((first[start : start + 256] * 10 // size).tolist())) >= 8
    assert (np.abs(np.diff(first)) == 1).mean() < 0.01
    assert len(np.intersect1d(first[:WINDOW], second[:WINDOW])) < WINDOW / 3


def test_ranks_get_disjoint_samples_and_equal_steps_and_repeat_only_what_they_must():
    for size, batch_size, world in layouts(500):
        steps, schedule = shares(size, batch_size, world)
        samples = [sample for step in steps for share in step for sample in share]
        assert len(steps) == -(-size // (batch_size * world))
        assert all(1 <= len(share) <= batch_size for step in steps for share in step)
        assert set(samples) == set(range(size))
        assert len(samples) - size == schedule.borrowed() == max(0, world * len(steps) - size)
        assert bool(schedule.borrowed()) == (size < world or (batch_size == 1 and size % world > 0))
        totals = [sum(len(step[rank]) for step in steps) for rank in range(world)]
        assert max(totals) - min(totals) <= 1


def test_a_step_depends_only_on_the_batch_size_times_ranks():
    for size, batch_size, world in layouts(200):
        steps, schedule = shares(size, batch_size, world)
        if not schedule.borrowed():
            alone = shares(size, batch_size * world, 1)[0]
            assert [sorted(itertools.chain(*step)) for step in steps] == [sorted(step[0]) for step in alone]


@pytest.mark.parametrize(
    ("size", "batch", "steps"),
    [
        (65, 64, [33, 32]),
        (95, 64, [48, 47]),
        (96, 64, [64, 32]),
        (128, 64, [64, 64]),
        (129, 64, [64, 33, 32]),
        (3, 64, [3]),
    ],
)
def test_the_last_two_steps_share_a_short_tail(size, batch, steps):
    assert [len(step[0]) for step in shares(size, batch, 1)[0]] == steps


def test_drop_last_gives_only_full_batches_without_repeats():
    for size, batch_size, world in layouts(300):
        if size >= batch_size * world:
            steps, schedule = shares(size, batch_size, world, drop_last=True)
            samples = {sample for step in steps for share in step for sample in share}
            assert all(len(share) == batch_size for step in steps for share in step)
            assert len(samples) == size - size % (batch_size * world)
            assert schedule.borrowed() == 0
            assert schedule.epoch_steps.after(Position(), len(steps)) == Position(1)


def test_many_steps_at_once_are_those_steps_one_by_one():
    rng = random.Random(0)
    for size, batch, limit in layouts(400):
        pace = EpochSteps(size + batch, batch, rng.random() < 0.5, rng.choice([None, limit]))
        start = position = pace.settled(Position(0, rng.randrange(size), rng.randrange(3)))
        for steps in range(40):
            assert pace.after(start, steps) == position
            position = pace.after(position)
    assert EpochSteps(10**12, 10).after(Position(), 10**11 + 3) == Position(1, 30, 3)


@pytest.mark.parametrize("shuffle", [True, "shards", False])
def test_each_sample_is_drawn_as_its_weight_says_to_within_one(shuffle):
    rng = np.random.default_rng(0)
    for epoch in range(60):
        count, size = rng.integers(2, 200, 2).tolist()
        weights = rng.random(count) ** 4 * (np.arange(count) != 1)
        samples, repeats = Sampler(count, size, shuffle, weights).at(0, epoch, np.arange(size))
        counts = np.bincount(samples, minlength=count)
        assert (np.abs(counts - weights / weights.sum() * size) < 1).all()
        assert counts[1] == 0
        assert len(set(zip(samples.tolist(), repeats.tolist(), strict=True))) == size


def test_classes_are_drawn_equally_to_within_one():
    strata = np.repeat([0, 1, 2], [90, 9, 1])
    order = Sampler(100, 50, True, 1 / np.bincount(strata)[strata], strata)
    for epoch in range(50):
        assert sorted(np.bincount(strata[drawn(order, 0, epoch)])) == [16, 17, 17]


def test_short_epochs_favour_no_sample():
    epochs = [drawn(Sampler(30, 7, True), 0, epoch) for epoch in range(600)]
    assert all(len(set(epoch.tolist())) == 7 for epoch in epochs)
    assert chi_square(np.bincount(np.concatenate(epochs), minlength=30)) < 4
