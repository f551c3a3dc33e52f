"""`dm.dataset` in a DataLoader of the user's own: each epoch and each repeat is augmented anew."""

import copy

import albumentations as A
import pytest
import torch
from support.common import assert_same, module
from support.pipelines import noises, serve
from support.training import Recorder, quiet_trainer
from torch.utils.data import DataLoader

from lightning_lazydata import Pipeline

CROP = Pipeline(train=[A.RandomCrop(8, 8)], eval=[A.RandomCrop(8, 8)], normalize=None)


@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "forkserver"},
    ],
)
def test_a_dataset_in_a_loader_of_ones_own_draws_anew_until_an_epoch_is_set(workers):
    dm = serve(noises(4), CROP, batch_size=4)
    epochs = [next(iter(dm.train_dataloader())) for _ in range(6)]
    dataset = copy.deepcopy(dm.dataset("train"))
    loader = DataLoader(dataset, batch_size=2, **workers)
    assert_same([torch.cat(list(loader)) for _ in range(3)], epochs[:3])
    dataset.set_epoch(5)
    assert_same([torch.cat(list(loader)) for _ in range(2)], [epochs[5]] * 2)
    # Left to the garbage collector, torch's loader waits 5 seconds for each persistent worker.
    del loader


def test_each_repeat_that_a_sampler_draws_is_augmented_anew_but_not_in_evaluation():
    dm = serve(noises(2), CROP)
    for stage, different in (("train", 4), ("eval", 1)):
        [batch] = DataLoader(dm.dataset("train", stage), batch_size=4, sampler=[1, 1, 1, -1])
        assert len(batch.unique(dim=0)) == different


def test_a_dataset_that_is_made_anew_in_each_epoch_of_a_fit_has_that_epochs_pixels(photos):
    dm, trained = module(photos, pipeline=CROP, storage="none"), []

    class Reloading(Recorder):
        def train_dataloader(self):
            return DataLoader(dm.dataset("train"), sampler=[0])

        def training_step(self, batch):
            trained.append(batch[0][0])

    quiet_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(Reloading())
    outside = dm.dataset("train")
    assert_same(trained, [outside[0][0] for _ in range(3)])
    assert not torch.equal(*trained[:2])
