"""`Combined`: several training sets in one DataModule."""

import multiprocessing

import hydra
import lightning
import pytest
from support.common import code_blocks
from support.training import (
    FEW,
    Recorder,
    SaveEverywhere,
    Selecting,
    batches_before,
    data,
    fit,
    growing,
    keys_of,
    our_warnings,
    quiet_trainer,
    seen,
)

from lightning_lazydata import Combined, LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError


def combined(photos, first=None, **second):
    """A step has 4 labelled samples of 14, and 3 of the 7 others: epochs of 4 steps, and passes of 3 + 2 + 2."""
    small = {"batch_size": 3, "split": {**FEW, "train": 7}, "pipeline": Pipeline.preset("imagenet", size=16)}
    return Combined(labelled=data(photos, **(first or {})), other=data(photos, **(small | second)))


def of_size(steps, size):
    return [[sample for sample in step if sample.pixels.startswith(f"{size}:")] for step in steps]


@pytest.mark.parametrize("settings", [{}, {"limit_train_batches": 2}], ids=str)
def test_the_first_part_sets_the_epoch_and_the_others_go_through_whole_passes(photos, settings):
    dm, model, trainer = combined(photos), Recorder(), quiet_trainer(max_steps=12, **settings)
    with our_warnings() as messages:
        trainer.fit(model, dm)
    assert messages == []
    assert of_size(model.steps["train"], 28) == fit(data(photos), max_steps=12, **settings)
    passes = [keys_of(of_size(model.steps["train"], 16)[first : first + 3]) for first in range(0, 12, 3)]
    assert [sorted(one) for one in passes] == [sorted(dm.parts["other"].keys("train"))] * 4
    assert len(set(map(tuple, passes))) == 4
    trainer.test(model, dm, verbose=False)
    assert keys_of(model.steps["test"]) == list(dm.parts["labelled"].keys("test"))
    assert keys_of(model.steps["val"])[:5] == list(dm.parts["labelled"].keys("val"))


def test_parts_of_one_size_do_not_pair_the_same_samples(photos):
    steps = fit(combined(photos, split=FEW, batch_size=4), max_epochs=1)
    assert keys_of(of_size(steps, 28)) != keys_of(of_size(steps, 16))


GRID = {
    "max_epochs": ({"max_epochs": 2}, {}, None),
    "max_steps": ({"max_steps": 6, "accumulate_grad_batches": 2, "limit_train_batches": 3}, {}, None),
    "functions": ({"max_epochs": 3}, {"first": {"sampler": growing}, "sampler": growing, "split": FEW}, None),
    "select_in_the_first": ({"max_epochs": 3}, {}, "labelled"),
    "select_in_another": ({"max_epochs": 3}, {"split": FEW}, "other"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "arguments", "selects"), GRID.values(), ids=GRID)
def test_every_checkpoint_resumes_exactly(photos, tmp_path, settings, arguments, selects):
    callbacks = [Selecting(part=selects)] if selects else []
    whole = fit(combined(photos, **arguments), callbacks=[*callbacks, SaveEverywhere(tmp_path)], **settings)
    for checkpoint in (path for path in tmp_path.glob("*.ckpt") if batches_before(path) < len(whole)):
        with our_warnings() as messages:
            rest = fit(combined(photos, **arguments), checkpoint, callbacks=list(callbacks), **settings)
        assert (rest, messages) == (whole[batches_before(checkpoint) :], []), checkpoint.name


def test_a_selection_in_a_later_part_opens_a_new_pass_at_the_next_epoch(photos):
    dm = combined(photos, split=FEW)
    steps = of_size(fit(dm, max_epochs=2, callbacks=[Selecting(part="other")]), 16)
    assert sorted(keys_of(steps[4:6])) == sorted(keys_of(steps[6:])) == sorted(dm.parts["other"].keys("train")[:6])


@pytest.mark.slow
def test_a_plain_loop_and_workers_give_the_trainers_batches_and_the_state_resumes(photos):
    def epoch(loader):
        return [[sample for name in batch for sample in seen(batch[name], dm.parts[name])] for batch in loader]

    others, trainer, model = set(multiprocessing.active_children()), quiet_trainer(max_epochs=3), Recorder()
    trainer.fit(model, combined(photos, num_workers=1))
    assert set(multiprocessing.active_children()) <= others
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders((dm := combined(photos)).train_dataloader())
    first = epoch(loader) + epoch(loader)
    (again := combined(photos)).load_state_dict(dm.state_dict())
    assert first + epoch(again.train_dataloader()) == model.steps["train"]


@pytest.mark.slow
def test_hydra_builds_it_and_a_checkpoint_makes_it_again(photos, tmp_path):
    (tmp_path / "train.yaml").write_text(code_blocks("docs/hydra.md", "yaml")[2])
    shared = [f"source.root={photos}", "pipeline.size=16", "num_workers=0", "as_dict=true", "storage=none"]
    overrides = [f"data.{part}.{setting}" for part in ("labelled", "other") for setting in shared]
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        dm = hydra.utils.instantiate(hydra.compose("train", [*overrides, "data.other.batch_size=5"]).data)
    whole = fit(dm, max_epochs=3, callbacks=[SaveEverywhere(tmp_path, ["epoch"])])
    assert [len(step) for step in whole] == [48 + 5] * 3
    restored = Combined.load_from_checkpoint(tmp_path / "epoch-1.ckpt")
    assert fit(restored, tmp_path / "epoch-1.ckpt", max_epochs=3) == whole[1:]
    with pytest.raises(ConfigError, match=r"has the parts \['labelled', 'other'\]"):
        fit(Combined(a=data(photos), b=data(photos)), tmp_path / "epoch-1.ckpt", max_epochs=3)


def test_a_module_that_is_nested_by_hand_resumes_inside_its_epoch(photos, tmp_path):
    class Nested(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.inner = data(photos)
            self.keys, self.train_dataloader = self.inner.keys, self.inner.train_dataloader

    settings = {"max_epochs": 1, "limit_val_batches": 0}
    whole = fit(Nested(), callbacks=[SaveEverywhere(tmp_path, ["batch"])], **settings)
    assert fit(Nested(), tmp_path / "batch-2.ckpt", **settings) == whole[2:]


def test_parts_must_be_several_different_modules(photos):
    dm = data(photos)
    for parts in ({"a": dm}, {"a": dm, "b": dm}):
        with pytest.raises(ConfigError, match="two or more different modules"):
            Combined(**parts)
    with pytest.raises(ConfigError, match="b cannot be a Loader"):
        Combined(a=dm, b=dm.train_dataloader())


def test_a_parts_transfer_hook_is_refused_unless_combined_has_its_own(photos):
    class Shifted(LazyDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch

    class Forwarding(Combined):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {name: self.parts[name].on_after_batch_transfer(batch[name], dataloader_idx) for name in batch}

    with pytest.raises(ConfigError, match="other has its own on_after_batch_transfer"):
        Combined(labelled=data(photos), other=Shifted(photos))
    assert list(Forwarding(labelled=data(photos), other=Shifted(photos)).parts) == ["labelled", "other"]
