"""Composing configs as a user's Hydra app does, and a model that records what it is fed."""

import sys

import hydra
import lightning
import pytest
import torch
from support.common import REPOSITORY

OPT_IN = (REPOSITORY / "examples/train.yaml").read_text()
needs_hydra_main = pytest.mark.skipif(sys.version_info >= (3, 14), reason="@hydra.main crashes on Python 3.14")


def from_hydra(folder, *overrides, yaml=OPT_IN):
    (folder / "app.yaml").write_text(yaml)
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        cfg = hydra.compose("app", list(overrides))
    return hydra.utils.instantiate(cfg.data)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(3, 3), {"train": [], "val": [], "test": []}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        self.seen["train"].append(batch)
        return torch.nn.functional.cross_entropy(self.layer(batch[0].mean((2, 3))), batch[1])

    def validation_step(self, batch):
        self.seen["val"].append(batch)

    def test_step(self, batch):
        self.seen["test"].append(batch)


def fit_and_test(dm):
    """The batches of each split, as a real Trainer hands them to the model."""
    model = Recorder()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(model, dm)
    trainer.test(model, dm, verbose=False)
    return model.seen
