"""Streams, and the program that their DDP test launches: `streams.py FOLDER`."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from support.training import our_log, quiet_trainer
from torch.utils.data import IterableDataset, get_worker_info

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import SourceError

RANKS = 3


class Counting(IterableDataset):
    """Item n has the label n. It can divide itself as people's datasets do."""

    def __init__(self, count, by_worker=False, by_rank=False):
        self.count, self.by_worker, self.by_rank = count, by_worker, by_rank

    def __iter__(self):
        numbers = range(self.count)
        if self.by_rank:
            numbers = numbers[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        if self.by_worker and (info := get_worker_info()):
            numbers = numbers[info.id :: info.num_workers]
        return ((np.float32([number]), number) for number in numbers)


def stream(dataset, **options):
    return {"name": "stream", "dataset": dataset, "shuffle_buffer": 8, **options}


class Notes(lightning.LightningModule):
    """Keeps each step's labels. Every training step has a collective, which hangs unless all ranks take it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = {"train": [], "val": [], "test": [], "predict": []}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def note(self, stage, batch):
        if not self.trainer.sanity_checking:
            self.steps[stage].append(batch[1].tolist())
        if stage == "train":
            self.all_gather(torch.ones(()))
        if stage == "val":
            self.log("mean", batch[1].float().mean(), batch_size=len(batch[1]), sync_dist=True)
        return self.weight * batch[0].sum()

    def training_step(self, batch):
        return self.note("train", batch)

    def validation_step(self, batch):
        self.note("val", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def predict_step(self, batch):
        self.note("predict", batch)


#: Each one's stream, batch size and workers.
SCENARIOS = {
    "plain": (stream(Counting(25)), 2, 0),
    "by_worker_unsaid": (stream(Counting(25, by_worker=True)), 2, 2),
    "lone_samples": (stream(Counting(10)), 1, 0),
    "workers": (stream(Counting(25, by_worker=True), sharded_by="workers"), 2, 2),
    "workers_without_any": (stream(Counting(25, by_worker=True), sharded_by="workers"), 2, 0),
    "ranks": (stream(Counting(25, by_rank=True), sharded_by="ranks"), 2, 0),
    "both": (stream(Counting(24, True, True), sharded_by="both"), 2, 2),
    "by_rank_unsaid": (stream(Counting(25, by_rank=True)), 2, 0),
    "said_but_not_sharded": (stream(Counting(25), sharded_by="ranks"), 2, 0),
}


def run_scenarios(folder, rank):
    os.environ["LOCAL_RANK"] = str(rank)
    for name, (source, batch_size, workers) in SCENARIOS.items():
        splits = dict.fromkeys(("train", "val", "predict"), source)
        dm, model = LazyDataModule(splits, batch_size=batch_size, num_workers=workers), Notes()
        trainer = quiet_trainer(devices=RANKS, strategy="ddp", max_epochs=1, num_sanity_val_steps=not workers)
        error = mean = None
        with our_log("ran out") as messages:
            try:
                trainer.fit(model, dm)
                mean = trainer.callback_metrics["mean"].item()
                if not workers:
                    trainer.predict(model, dm)
            except SourceError as raised:
                error = str(raised)
        report = {**model.steps, "error": error, "log": messages, "mean": mean}
        (folder / f"{name}-{trainer.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    # Forked, and told their places as by a cluster's launcher, the ranks pay for the imports once.
    os.environ["MASTER_PORT"] = str(LightningEnvironment().main_port)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_scenarios, args=(Path(sys.argv[1]), rank)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
