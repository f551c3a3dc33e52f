"""Plain loops and Fabric get the batches that a Trainer gets."""

import lightning
import pytest
import torch
from support.training import Recorder, data, fit, quiet_trainer, seen

from lightning_lazydata import Pipeline


@pytest.fixture
def epochs(photos):
    steps = fit(data(photos), max_epochs=4)
    return [steps[first : first + 4] for first in range(0, 16, 4)]


def one_pass(loader, dm):
    return [seen(batch, dm) for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_pass_is_the_next_epoch_even_a_peek_or_on_a_new_loader(photos, epochs, workers):
    dm = data(photos, num_workers=workers)
    dm.prepare_data()
    dm.setup("fit")
    loader = dm.train_dataloader()
    assert len(loader) == 4
    assert one_pass(loader, dm) == epochs[0]
    assert seen(next(iter(loader)), dm) == epochs[1][0]
    assert one_pass(loader, dm) == epochs[2]
    assert one_pass(dm.train_dataloader(), dm) == epochs[3]


@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_chooses_and_counting_goes_on_from_there(photos, epochs, workers):
    dm = data(photos, num_workers=workers)
    loader = dm.train_dataloader()
    for epoch in (2, 2, 0):
        loader.set_epoch(epoch)
        assert one_pass(loader, dm) == epochs[epoch]
    assert one_pass(loader, dm) == epochs[1]


def test_a_loop_written_for_a_distributed_sampler_can_start_late(photos, epochs):
    dm = data(photos)
    loader = dm.train_dataloader()
    for epoch in (2, 3):
        loader.sampler.set_epoch(epoch)
        assert one_pass(loader, dm) == epochs[epoch]


def test_passes_outside_a_fit_do_not_move_it(photos, epochs):
    dm = data(photos)
    next(iter(dm.train_dataloader()))
    assert fit(dm, max_epochs=2) == epochs[0] + epochs[1]
    assert one_pass(dm.train_dataloader(), dm) == epochs[1]


def test_evaluation_always_draws_as_epoch_0(photos):
    preset = Pipeline.preset("imagenet", size=28)
    dm = data(photos, pipeline=Pipeline(fixed=preset.fixed, train=preset.train, eval=preset.train))
    loader, model = dm.val_dataloader(), Recorder()
    first = one_pass(loader, dm)
    loader.set_epoch(3)
    assert one_pass(loader, dm) == first
    quiet_trainer(max_epochs=2).fit(model, dm)
    assert model.steps["val"] == first * 2
    assert one_pass(dm.dataloader("val", "train"), dm) == first != one_pass(dm.dataloader("val", "train"), dm)


@pytest.mark.slow
def test_seed_everything_sets_the_order_unless_the_module_has_a_seed(photos, epochs):
    lightning.seed_everything(9, verbose=False)
    passes = [one_pass(dm.train_dataloader(), dm) for dm in (data(photos, seed=seed) for seed in (None, 9, 0))]
    assert passes[0] == passes[1] != passes[2] == epochs[0]


def test_a_loader_handed_to_fit_counts_epochs_and_resumes_at_the_start_of_one(photos, tmp_path, epochs):
    def fitted(count, checkpoint=None):
        dm, model, trainer = data(photos), Recorder(), quiet_trainer(max_epochs=count)
        model.record = lambda stage, batch: model.steps[stage].append(seen(batch, dm))
        trainer.fit(model, dm.train_dataloader(), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.steps["train"]

    assert fitted(2) == epochs[0] + epochs[1]
    assert fitted(3, tmp_path / "last.ckpt") == epochs[2]


@pytest.mark.slow
def test_fabric_counts_epochs_and_lets_set_epoch_choose(photos, epochs):
    dm = data(photos, num_workers=1)
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(dm.train_dataloader())
    assert [one_pass(loader, dm) for _ in range(2)] == epochs[:2]
    loader.set_epoch(0)
    assert [one_pass(loader, dm) for _ in range(2)] == epochs[:2]


def test_a_fabric_checkpoint_of_the_module_resumes_at_the_next_epoch(photos, tmp_path, epochs):
    fabric, dm, later = lightning.Fabric(accelerator="cpu"), data(photos), data(photos)
    for _ in range(2):
        one_pass(dm.train_dataloader(), dm)
    fabric.save(tmp_path / "fabric.ckpt", {"data": dm})
    torch.load(tmp_path / "fabric.ckpt", weights_only=True)
    fabric.load(tmp_path / "fabric.ckpt", {"data": later})
    assert one_pass(fabric.setup_dataloaders(later.train_dataloader()), later) == epochs[2]
