"""The `sampler` argument: what each sampler draws. The resume grid and the DDP tests have them too."""

from collections import Counter

import numpy as np
import pytest
import torch
from support.common import draw_photos, ready
from support.configs import from_hydra
from support.training import Recorder, data, fit, growing, keys_of, quiet_trainer, seen

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sampling.batch_sampler import BatchSampler, EpochSteps, Position
from lightning_lazydata.sampling.samplers import PKSampler


def passes(dm, count=2):
    loader = dm.train_dataloader()
    return [[seen(batch, dm) for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("arguments", [{}, {"balance": "classes"}, {"shuffle": False}], ids=str)
def test_repeated_keeps_the_epochs_length_and_augments_each_repeat_anew(photos, arguments):
    first, second = passes(data(photos, sampler={"name": "repeated", "times": 3}, **arguments))
    keys = keys_of(first)
    assert [len(step) for step in first] == [4, 4, 4, 2]
    assert keys == [key for key in keys[::3] for _ in range(3)][:14]
    assert len(set(keys)) == 5
    assert len({sample.pixels for step in first for sample in step}) == 14
    assert set(keys) != set(keys_of(second))


def test_pk_batches_are_full_and_have_k_different_samples_of_p_classes(photos):
    first, second = passes(data(photos, split=None, batch_size=8, sampler={"name": "pk", "per_class": 4}))
    assert len(first) == 48 // 8
    for step in first + second:
        assert list(Counter(sample.label for sample in step).values()) == [4, 4]
        assert len(set(keys_of([step]))) == 8
    assert keys_of(first) != keys_of(second)


def test_pk_repeats_a_small_class_with_other_pixels(tmp_path):
    root = draw_photos(tmp_path / "data", {"cat": 1, "dog": 6})
    ((step,),) = passes(data(root, split={"val": 0, "test": 0}, batch_size=8, sampler="pk"), 1)
    assert keys_of([step]).count("cat/cat_000.jpg") == 4
    assert len({sample.pixels for sample in step}) == 8


@pytest.mark.parametrize("classes", [2, 3, 6, 7, 50])
def test_pk_holds_on_each_rank_and_a_step_has_the_same_samples_on_any_number_of_ranks(classes):
    labels = np.random.default_rng(0).permutation(np.arange(1200) % classes)

    def steps(world):
        batch_size, pace = 18 // world, EpochSteps(1188, 18)
        ranks = [BatchSampler(PKSampler(labels, 1188, 3, batch_size, world), pace, 0, r, world) for r in range(world)]
        batches = [[rank.samples(position)[0] for rank in ranks] for position in pace.positions(Position())]
        for batch in (batch for step in batches for batch in step):
            assert list(Counter(labels[batch]).values()) == [3] * (batch_size // 3)
        return [sorted(np.concatenate(step)) for step in batches]

    first, *others = (steps(world) for world in (6, 3, 2, 1) if 6 // world <= classes)
    assert all(other == first for other in others)
    assert all(len(set(step)) == 18 for step in first)
    drawn = np.bincount(labels[np.concatenate(first)])
    assert drawn.min() > 0.5 * drawn.max()
    assert len(set(np.concatenate(first))) > 1000


def test_a_function_gets_the_labels_and_gives_the_order_of_each_epoch_once(photos):
    calls = []

    def by_class(labels, epoch, rng):
        calls.append((labels.tolist(), epoch, rng.random()))
        return [*np.flatnonzero(labels == epoch), 0, 0]

    dm = data(photos, sampler=by_class, num_workers=1)
    steps, keys, labels = fit(dm, max_epochs=3), dm.keys("train"), list(dm.labels("train"))
    wanted = [
        [*(key for key, label in zip(keys, labels, strict=True) if label == n), keys[0], keys[0]] for n in range(3)
    ]
    assert keys_of(steps) == [key for epoch in wanted for key in epoch]
    assert len({sample.pixels for step in steps for sample in step}) == len(keys_of(steps))
    assert [call[:2] for call in calls] == [(labels, epoch) for epoch in range(3)]
    assert len({call[2] for call in calls}) == 3
    assert [step for epoch in passes(data(photos, sampler=by_class), 3) for step in epoch] == steps


def test_the_trainer_knows_each_epochs_length_and_validates_at_its_end(photos):
    class Lengths(Recorder):
        def on_train_epoch_start(self):
            lengths.append(self.trainer.num_training_batches)

        def on_validation_end(self):
            validated.append(len(self.steps["train"]))

    lengths, validated = [], []
    quiet_trainer(max_epochs=3, num_sanity_val_steps=0).fit(Lengths(), data(photos, sampler=growing))
    assert (lengths, validated) == ([2, 3, 4], [2, 5, 9])


@pytest.mark.parametrize(
    ("override", "length"),
    [("{name:pk,per_class:2}", 12), ("repeated", 14), ("{_target_:support.training.growing}", 6)],
)
def test_samplers_work_from_hydra(photos, override, length):
    settings = [f"source.root={photos}", "split.train=14", "batch_size=4", "pipeline.size=28", "num_workers=0"]
    dm = from_hydra(photos, *(f"data.{setting}" for setting in [*settings, f"sampler={override}"]))
    assert sum(len(labels) for _, labels in dm.train_dataloader()) == length


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": "repeat"}, "Did you mean 'repeated'"),
        ({"sampler": {"name": "repeated", "times": 0}}, r"data\.sampler\.times cannot be 0"),
        ({"sampler": torch.utils.data.RandomSampler(range(3))}, r"RandomSampler.*a function \(labels, epoch, rng\)"),
        ({"sampler": "pk", "balance": "classes"}, "does not go with data.balance=classes"),
        ({"sampler": "pk", "shuffle": False}, "does not go with data.shuffle=False"),
        ({"sampler": "pk", "group_by_length": True}, "does not go with data.group_by_length"),
        ({"sampler": "pk", "batch_size": 6}, "batch_size=6 is no multiple of data.sampler.per_class=4"),
        ({"sampler": "pk", "batch_size": 16}, "4 classes in a batch, but training has only 3"),
        ({"sampler": "pk", "samples_per_epoch": 10}, "Give a multiple of 4"),
        ({"sampler": growing, "samples_per_epoch": 8}, "does not go with data.samples_per_epoch=8"),
        ({"sampler": growing, "shuffle": "shards"}, "does not go with data.shuffle=shards"),
        ({"sampler": lambda labels, *_: labels > 0}, "returned bool of shape"),
        ({"sampler": lambda *_: []}, r"of shape \(0,\)"),
        ({"sampler": lambda *_: [0, -1]}, "returned -1 for 48 samples"),
        ({"balance": np.ones(48)}, r"dm\.select\(weights=\.\.\.\)"),
    ],
)
def test_what_makes_no_sense_is_refused(photos, arguments, message):
    with pytest.raises(ConfigError, match=message):
        ready(photos, **({"batch_size": 4, "storage": "none"} | arguments)).train_dataloader()


def test_pk_needs_classes(photos):
    with pytest.raises(ConfigError, match="needs one class for each sample"):
        ready(photos / "cat", sampler="pk")
