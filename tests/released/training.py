"""Stops a run in the middle of its second epoch, and resumes it."""

import lightning
import torch

from .cases import CHECKPOINTS, module

STOP = 4


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def training_step(self, batch, number):
        self.batches.append(batch)
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(accelerator="cpu", devices=1, limit_val_batches=0, **quiet, **options)


def stop_early(dm, checkpoint):
    stopped = trainer(max_steps=STOP)
    stopped.fit(Recorder(), dm)
    stopped.save_checkpoint(checkpoint)


def resumed_batches(dm, checkpoint):
    trainer(max_epochs=3).fit(model := Recorder(), dm, ckpt_path=checkpoint)
    return model.batches


def evaluated(dm):
    return {"classes": dm.classes, "val": list(dm.val_dataloader())}


def data_state(checkpoint):
    return torch.load(checkpoint, weights_only=True)["LazyDataModule"]


def batches_with_fitted_state(name, checkpoint):
    """With another training split, so that fitting again would give other statistics and codes."""
    dm = module(CHECKPOINTS[name], split={"val": 8, "test": 0, "seed": 5})
    dm.load_state_dict(data_state(checkpoint))
    return list(dm.val_dataloader())
