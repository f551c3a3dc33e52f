"""A program of forked ranks, for what DDP alone does not show: `sharded.py FOLDER PHOTOS SCENARIO RANKS`.

Each rank leaves what it saw in `FOLDER/<rank>.json`.
"""

import functools
import json
import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricMesh
from lightning.pytorch.strategies import ModelParallelStrategy
from support.common import module
from support.ddp import run_on_forked_ranks
from support.training import Recorder, quiet_trainer, seen
from torch.utils.data import IterableDataset

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources.folders.image_folder import ImageFolder


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"features": torch.tensor([float(number)])} for number in self.numbers)


def tensor_parallel(folder, photos):
    strategy = FabricMesh(lambda model, mesh: model, data_parallel_size=2, tensor_parallel_size=2)
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    dm = module(photos, as_dict=True, storage="none")
    stream = LazyDataModule(Numbers(range(16)), batch_size=4, num_workers=0, as_dict=True)
    photo_loader, stream_loader = fabric.setup_dataloaders(dm.train_dataloader(), stream.train_dataloader())
    return {
        "rank": strategy.distributed_sampler_kwargs["rank"],
        "photos": [sample for batch in photo_loader for sample in seen(batch, dm)],
        "stream": [number for batch in stream_loader for number in batch["features"].flatten().tolist()],
    }


class Gathering(Recorder):
    """Like a sharded model, it needs every rank in each forward pass."""

    def configure_model(self):
        pass

    def predict_step(self, batch):
        dist.all_reduce(torch.ones(1))
        return batch["features"].flatten().tolist()


def sharded_prediction(folder, photos):
    own = Numbers(range(2) if os.environ["LOCAL_RANK"] == "0" else range(10, 16))
    source = {"predict": {"name": "stream", "dataset": own, "sharded_by": "ranks"}}
    trainer = quiet_trainer(devices=2, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1))
    module_of = functools.partial(LazyDataModule, source, batch_size=2, num_workers=0, as_dict=True)
    found = trainer.predict(Gathering(), module_of(accept=["uneven_ranks"]))
    with pytest.raises(ConfigError) as refusal:
        trainer.predict(Gathering(), module_of())
    return {"predictions": found, "said": str(refusal.value)}


class Counted(ImageFolder):
    def scan(self):
        os.environ["SCANS"] += "."
        return super().scan()


def own_disks(folder, photos):
    """Two nodes of two ranks. The nodes build with other worker counts, so their shards differ."""
    node, local = divmod(int(os.environ["LOCAL_RANK"]), 2)
    os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local), SCANS="")
    dm = module(Counted(photos), as_dict=True, cache_dir=folder / f"node{node}", executor=2 * node)
    quiet_trainer(devices=2, num_nodes=2, strategy="ddp", max_epochs=1).fit(model := Recorder(), dm)
    keys = [sample.key for step in model.steps["train"] for sample in step]
    return {"scans": len(os.environ["SCANS"]), "index": dm.module_state.handle().index.name, "keys": keys}


def main(folder, photos, scenario, ranks):
    def run():
        report = Path(folder, f"{os.environ['LOCAL_RANK']}.json")
        report.write_text(json.dumps(globals()[scenario](Path(folder), Path(photos))))

    run_on_forked_ranks(int(ranks), run)


if __name__ == "__main__":
    main(*sys.argv[1:])
