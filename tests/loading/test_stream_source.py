import itertools
import json
import random

import albumentations as A
import numpy as np
import pytest
import torch
from support import streams
from support.annotated import logged
from support.common import assert_same, noise
from support.ddp import launch
from support.streams import RANKS, SCENARIOS, Counting, Notes, stream
from support.training import quiet_trainer
from torch.utils.data import IterableDataset, get_worker_info
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline, Tokenize
from lightning_lazydata.errors import ConfigError, SourceError


class Of(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def labels(source, **arguments):
    dm = LazyDataModule(source, **{"batch_size": 4, "num_workers": 0, **arguments})
    return [batch[1].tolist() for batch in dm.train_dataloader()]


def flat(steps):
    return [number for step in steps for number in step]


def test_the_buffer_shuffles_within_its_size_and_by_seed():
    order = flat(labels(stream(Counting(200))))
    assert sorted(order) == list(range(200)) != order
    assert max(number - place for place, number in enumerate(order)) == 7
    assert flat(labels(stream(Counting(200)))) == order != flat(labels(stream(Counting(200)), seed=1))


def test_the_tail_is_shared_dropped_or_cut_as_asked():
    assert labels(Counting(9), shuffle=False) == [[0, 1, 2, 3], [4, 5, 6], [7, 8]]
    assert labels(Counting(9), shuffle=False, drop_last=True) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(set(flat(labels(Counting(10**15), samples_per_epoch=10)))) == 10


@pytest.mark.slow
def test_workers_change_nothing_even_if_the_dataset_divides_itself_or_draws_at_random():
    expected = labels(stream(Counting(45)))
    assert labels(stream(Counting(45, by_worker=True)), num_workers=3) == expected
    shuffling = Of(lambda: ((np.float32([n]), n) for n in torch.randperm(45).tolist()))
    assert sorted(flat(labels(shuffling, num_workers=2))) == list(range(45))


def test_a_dataset_that_says_it_is_sharded_reads_only_its_share():
    def own():
        info = get_worker_info()
        return ((np.float32([info.id]), n) for n in range(info.dataset.first, 21, info.num_workers))

    def start(number):
        get_worker_info().dataset.first = number

    dm = LazyDataModule(stream(Of(own), sharded_by="workers"), batch_size=5, num_workers=2, worker_init_fn=start)
    seen = [pair for ids, numbers in dm.train_dataloader() for pair in zip(numbers.tolist(), ids.tolist(), strict=True)]
    assert sorted(seen) == [(n, [n % 2]) for n in range(21)]


def test_images_go_through_every_stage_alike_in_any_worker():
    pictures = Of(lambda: ((noise(n, 200, 180), ["cat", "dog"][n % 2]) for n in range(10)))
    source = stream(pictures, classes=["dog", "cat"])
    stages = {"fixed": [A.Resize(64, 64)], "train": [A.RandomCrop(48, 48)], "eval": [A.CenterCrop(32, 32)]}

    def module(**arguments):
        pipeline = Pipeline(**stages, batch=[v2.MixUp(num_classes=2)], normalize="imagenet")
        return LazyDataModule({"train": source, "val": source}, pipeline=pipeline, batch_size=4, **arguments)

    dm = module(num_workers=0, as_dict=True)
    assert (dm.classes, dm.fields["image"].shape, dm.fields["label"].categories) == (["dog", "cat"], (3, 48, 48), 2)
    before = random.getstate(), torch.get_rng_state().tolist()
    first, second = list(dm.train_dataloader()), list(dm.train_dataloader())
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert_same(list(module(num_workers=2, as_dict=True).train_dataloader()), first)
    assert (first[0]["image"].shape, first[0]["label"].shape) == ((4, 3, 48, 48), (4, 2))
    assert first[0]["index"].tolist() != second[0]["index"].tolist()
    batch = list(dm.val_dataloader())[1]
    assert (batch["index"].tolist(), batch["label"].tolist()) == ([4, 5, 6, 7], [1, 0, 1, 0])
    compose = A.Compose([*stages["fixed"], *stages["eval"], A.Normalize(), A.ToTensorV2()])
    torch.testing.assert_close(batch["image"][0], compose(image=noise(4, 200, 180))["image"])


def test_text_boxes_and_a_collate_fn_give_their_usual_batches():
    def first(items, **arguments):
        return next(iter(LazyDataModule({"val": Of(lambda: items)}, num_workers=0, **arguments).val_dataloader()))

    batch = first([("ab", 0), ("c", 1)], pipeline=Pipeline(fixed=[Tokenize(lambda text: list(map(ord, text)))]))
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[97, 98], [99, 0]], [0, 1])
    items = [(noise(n, 20, 30 + n), {"boxes": [[0, 0, 5, 5]], "labels": [n + 1]}) for n in range(2)]
    images, targets = first(items, pipeline=Pipeline(eval=[A.HorizontalFlip(p=1)]))
    assert (images[1].shape, targets[1]["labels"].tolist()) == ((3, 20, 31), [2])
    torch.testing.assert_close(targets[1]["boxes"], torch.tensor([[26.0, 0, 31, 5]]))
    assert first(list(Counting(3)), collate_fn=lambda items: [label for _, label in items]) == [0, 1, 2]


def test_a_stream_that_is_tokenized_already_is_padded():
    items = [{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": torch.tensor([7]), "labels": torch.tensor([7])}]
    (batch,) = LazyDataModule(Of(lambda: items), shuffle=False, num_workers=0).train_dataloader()
    expected = {"input_ids": [[5, 6], [7, 0]], "labels": [[5, 6], [7, -100]], "attention_mask": [[1, 1], [1, 0]]}
    assert_same(batch, {name: torch.tensor(rows) for name, rows in expected.items()})


@pytest.mark.slow
def test_a_worker_that_unpickles_the_stream_gives_the_same_batches():
    class Local(IterableDataset):
        def __iter__(self):
            return (("x" * random.randint(1, 9), number) for number in range(20))

    def batches(**arguments):
        pipeline = Pipeline(fixed=[Tokenize(lambda text: list(map(ord, text)))])
        return list(LazyDataModule(Local(), pipeline=pipeline, batch_size=4, **arguments).train_dataloader())

    expected = batches(num_workers=0)
    assert len(expected) == 5
    assert_same(batches(num_workers=1, multiprocessing_context="forkserver"), expected)


@pytest.mark.slow
def test_a_trainer_with_workers_gets_each_sample_once_a_pass():
    sets = {"train": Counting(21, by_worker=True), "val": Counting(9), "test": Counting(5), "predict": Counting(6)}
    dm, model, trainer = LazyDataModule(sets, batch_size=4, num_workers=2), Notes(), quiet_trainer(max_epochs=2)
    for run in (trainer.fit, trainer.test, trainer.predict):
        run(model, dm)
    first, second = flat(model.steps["train"])[:21], flat(model.steps["train"])[21:]
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second
    assert [flat(model.steps[name]) for name in ("val", "test", "predict")] == [
        [*range(9)] * 2,
        [*range(5)],
        [*range(6)],
    ]


def test_a_resumed_run_goes_on_with_the_next_pass(tmp_path):
    def fit(epochs, checkpoint=None):
        config = {"_target_": "support.streams.Counting", "count": 12}
        model, trainer = Notes(), quiet_trainer(max_epochs=epochs)
        with logged("validation is skipped"):
            trainer.fit(model, LazyDataModule(config, batch_size=4, num_workers=0), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model.steps["train"]

    assert fit(1) + fit(3, tmp_path / "1.ckpt") == fit(3)


@pytest.mark.parametrize("steps", [3, 5])
def test_a_run_resumes_inside_a_pass_whose_workers_end_unevenly(tmp_path, steps):
    class Estimating(Notes):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    def fit(steps, checkpoint=None):
        source = stream(Counting(9, by_worker=True), sharded_by="workers")
        model, trainer = Estimating(), quiet_trainer(max_steps=steps)
        trainer.fit(model, LazyDataModule(source, batch_size=2, num_workers=2), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.steps["train"]

    assert fit(steps) + fit(7, tmp_path / f"{steps}.ckpt") == fit(7)


def test_overfitting_repeats_the_first_batch():
    model = Notes()
    dm = LazyDataModule({"train": Counting(12), "val": Counting(3)}, batch_size=4, num_workers=0)
    quiet_trainer(max_epochs=2, overfit_batches=1).fit(model, dm)
    assert model.steps["train"] == [[0, 1, 2, 3]] * 2


def test_set_epoch_reaches_the_dataset():
    dataset, epochs = Counting(3), []
    dataset.set_epoch = epochs.append
    loader = LazyDataModule(dataset, num_workers=0).train_dataloader()
    list(loader)
    loader.set_epoch(5)
    list(itertools.chain(loader, loader))
    assert epochs == [0, 5, 6]


def test_a_stream_trains_beside_a_listed_val():
    val = {"name": "arrays", "features": np.zeros((5, 1)), "label": np.arange(5)}
    dm, model = LazyDataModule({"train": Counting(6), "val": val}, num_workers=0), Notes()
    quiet_trainer(max_epochs=1).fit(model, dm)
    assert (sorted(flat(model.steps["train"])), model.steps["val"]) == ([*range(6)], [[*range(5)]])
    assert len(dm.keys("val")) == 5


UNSEEDED = Of(lambda: ((np.random.default_rng().random(2), 0) for _ in range(9)))


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (UNSEEDED, {"num_workers": 2}, "other items in one worker or rank"),
        (stream(Counting(9), sharded_by="workers"), {"num_workers": 2}, "the same items. Leave sharded_by out"),
        (Counting(0), {}, "gave no train samples"),
        (Of(lambda: [(np.zeros(2), "cat")]), {}, "label 'cat'.*data.source.classes"),
        (Of(lambda: [(np.zeros(2), "cat")]), {"num_workers": 1}, "label 'cat'.*data.source.classes"),
        (stream(iter([])), {}, "starts afresh"),
        ([Counting(2), Counting(2)], {}, "cannot be joined"),
        (Counting(9), {"split": {"val": 0.2}}, "data.split needs a list"),
        (Counting(9), {"pipeline": Pipeline(fixed=[lambda s: {**s, "noise": random.random()}])}, "is random"),
        (Counting(9), {"balance": "classes"}, "data.balance needs a list"),
        (Counting(9), {"pipeline": Pipeline(normalize="dataset")}, "cannot be measured on a stream"),
    ],
)
def test_what_a_stream_cannot_do_is_named(source, arguments, message):
    with pytest.raises((SourceError, ConfigError), match=message):
        labels(source, **arguments)


def test_a_stream_has_no_keys_no_dataset_and_no_carved_split():
    dm = LazyDataModule(Counting(9))
    for ask in (dm.keys, lambda: dm.dataset("train"), lambda: dm.class_weights):
        with pytest.raises(ConfigError, match="Counting is a stream"):
            ask()
    with pytest.raises(ConfigError, match="none can be carved from a stream"):
        dm.test_dataloader()


@pytest.mark.slow
def test_real_ranks_train_in_equal_steps_and_evaluate_each_sample_once(tmp_path):
    launch(streams.__file__, tmp_path)
    reports = {
        name: [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in range(RANKS)]
        for name in SCENARIOS
    }

    def seen(name, stage):
        return sorted(flat(flat(report[stage] for report in reports[name])))

    assert all("sharded_by to ranks or both" in report["error"] for report in reports.pop("by_rank_unsaid"))
    assert all("Leave sharded_by out" in report["error"] for report in reports.pop("said_but_not_sharded"))
    # How many samples train, val and predict use. What is short of the count is what made a step for only some ranks.
    used = {
        "plain": (25, 25, 25),
        "by_worker_unsaid": (25, 25, 0),
        "lone_samples": (9, 10, 10),
        "workers": (24, 25, 0),
        "workers_without_any": (24, 25, 25),
        "ranks": (24, 25, 25),
        "both": (24, 24, 0),
    }
    for name, own in reports.items():
        assert [report["error"] for report in own] == [None] * RANKS
        for stage, count in zip(("train", "val", "predict"), used[name], strict=True):
            assert len(seen(name, stage)) == len(set(seen(name, stage))) == count, (name, stage)
            assert stage != "train" or len({len(report[stage]) for report in own}) == 1
        logged = any("ran out of train samples" in message for message in own[0]["log"])
        assert own[0]["mean"] == pytest.approx((used[name][1] - 1) / 2), name
        assert logged == (used[name][0] < SCENARIOS[name][0]["dataset"].count), name
    steps = [sorted(flat(step)) for step in zip(*(report["train"] for report in reports["plain"]), strict=True)]
    assert steps == [sorted(step) for step in labels(stream(Counting(25)), batch_size=2 * RANKS)]
