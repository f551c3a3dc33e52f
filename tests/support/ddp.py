"""The program that the DDP tests launch: `ddp.py FOLDER PHOTOS STRATEGY:RANKS:SCENARIO...`.

Each rank of each scenario leaves what it saw in `FOLDER/<ranks>/<scenario>-<rank>.json`.
"""

import contextlib
import functools
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import lightning
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, LearningRateFinder, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from support.programs import run_python
from support.streams import Counting
from support.training import (
    READS,
    SCHEDULE,
    Recorder,
    Replaying,
    SaveEverywhere,
    Selecting,
    Watched,
    growing,
    quiet_trainer,
    seen,
)
from torchmetrics import MeanMetric

from lightning_lazydata import Combined, LazyDataModule
from lightning_lazydata.errors import ConfigError, LazyDataWarning

#: The batch size times ranks. An epoch of the 19 training samples is 6 + 6 + 4 + 3.
STEP = 6
BALANCED = {"balance": "classes", "samples_per_epoch": 15}


@contextlib.contextmanager
def store_on_loopback():
    """Serves the store through which the ranks of one process group find each other, as torchrun does.

    The store that rank 0 would start itself listens on every interface.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = torch.distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    with mock.patch.dict(os.environ, MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True"):
        yield store


def launch(*arguments, cwd=None):
    """Runs a program that starts ranks, with all their sockets on loopback."""
    with store_on_loopback():
        environment = {name: value for name, value in os.environ.items() if not name.endswith("RANK")}
        environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        done = run_python(*arguments, env=environment, cwd=cwd)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


def run_on_forked_ranks(world, function):
    """Starts the ranks as a cluster's launcher does, but by forking, so that they do not import torch again."""

    def run(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        function()

    torch.multiprocessing.start_processes(run, nprocs=world, start_method="fork")


class Ranked(LazyDataModule):
    """Each rank has another global seed, and notes how much it had read when `prepare_data` ended."""

    reads_to_prepare = 0

    def prepare_data(self):
        READS.clear()
        super().prepare_data()
        self.reads_to_prepare = len(READS)

    def setup(self, stage):
        if self.trainer:
            os.environ["PL_GLOBAL_SEED"] = str(self.trainer.global_rank)
        super().setup(stage)


def ranked(photos, world, **arguments):
    defaults = {
        "source": {"train": Watched(photos), "predict": Watched(photos / "fox")},
        "split": {"train": 19, "val": 7, "test": 12},
        "pipeline": {"size": 28, "normalize": "dataset"},
        "batch_size": STEP // world,
        "num_workers": 0,
        "executor": 0,
        "worker_init_fn": lambda number: None,
        "as_dict": True,
    }
    return Ranked(**(defaults | arguments))


#: For each way to change what is drawn, the module's arguments and the Trainer's callbacks.
DRAWS = {
    "repeated": ({"sampler": "repeated"}, []),
    "pk": ({"sampler": {"name": "pk", "per_class": 3}}, []),
    "function": ({"sampler": growing}, []),
    "offline": ({"pipeline": {"size": 28, "offline": {"Rotate": {"p": 1}}, "copies": 2}}, []),
    "schedule": ({"schedule": SCHEDULE}, [Replaying()]),
    "select": ({}, [Selecting(weighted=True)]),
    "combined": ({"combined": True}, [Selecting(part="other")]),
}


def drawing(photos, world, combined=False, **arguments):
    first = ranked(photos, world, **arguments)
    if not combined:
        return first
    dm = Combined(labelled=first, other=ranked(photos, world, **arguments, batch_size=4 // world))
    dm.reads_to_prepare = 0
    return dm


class Reporter(Recorder):
    """Has a collective in every step, which hangs unless all ranks take it."""

    gathers = True

    def __init__(self, stem=None):
        super().__init__()
        self.stem, self.warnings, self.indices, self.brightness = stem, [], [], MeanMetric()

    def setup(self, stage):
        if self.stem:
            warnings.simplefilter("always", LazyDataWarning)
            warnings.showwarning = lambda message, kind, *_: kind is LazyDataWarning and self.warnings.append(message)
            # And the log's lines on how the order is changed.
            handler = logging.Handler()
            handler.emit = lambda line: line.module in ("epochs", "resume") and self.warnings.append(line.getMessage())
            logging.getLogger("lightning_lazydata").handlers[1:] = [handler]

    def record(self, stage, batch):
        super().record(stage, batch)
        if self.gathers:
            self.all_gather(torch.ones(()))
        if stage == "train":
            size = len(self.steps["train"][-1])
            self.log("one_in_training", 1.0, on_step=False, on_epoch=True, sync_dist=True, batch_size=size)
        if stage in ("val", "test"):
            self.brightness(batch["image"].mean((1, 2, 3)))
            self.log("brightness", self.brightness, batch_size=len(batch["index"]))
            self.log("one", 1.0, sync_dist=True, batch_size=len(batch["index"]))

    def teardown(self, stage):
        listening = [link.laddr.ip for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN]
        assert set(listening) <= {"127.0.0.1", "::1"}, listening
        if self.stem:
            report = {
                **self.steps,
                "warnings": list(map(str, self.warnings)),
                "indices": self.indices,
                "metrics": {name: value.item() for name, value in self.trainer.callback_metrics.items()},
                "reads": [self.trainer.datamodule.reads_to_prepare, len(READS)],
            }
            Path(f"{self.stem}-{self.global_rank}.json").write_text(json.dumps(report))


class Indices(BasePredictionWriter):
    def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
        model.indices.append(batch_indices)


class Terminate(lightning.Callback):
    def on_train_batch_start(self, trainer, model, *_):
        if len(model.steps["train"]) == 4:
            os.kill(os.getpid(), signal.SIGTERM)


class Grow(lightning.Callback):
    """The stored size follows, so the cache is built again in the middle of the run."""

    def on_train_epoch_end(self, trainer, model):
        trainer.datamodule.pipeline = {"size": 32, "normalize": "dataset"}


class Scenarios:
    def __init__(self, folder, photos, strategy, world, name):
        self.photos, self.strategy, self.world, self.top = photos, strategy, world, folder
        self.folder, self.name = folder / str(world), name
        self.folder.mkdir(exist_ok=True)
        self.model = Reporter(self.folder / name)

    def run(self, action="fit", checkpoint=None, data=None, **settings):
        READS.clear()
        strategy = DDPStrategy(start_method="forkserver") if self.strategy == "forkserver" else self.strategy
        trainer = quiet_trainer(**({"devices": self.world, "strategy": strategy, "max_epochs": 2} | settings))
        dm = drawing(self.photos, self.world, **({"cache_dir": self.folder / "cache"} | (data or {})))
        getattr(trainer, action)(self.model, dm, ckpt_path=checkpoint)

    def fit(self):
        self.run(callbacks=[SaveEverywhere(self.folder)])

    def resume(self):
        self.run(checkpoint=self.folder / "batch-2.ckpt", data={"num_workers": 1, "multiprocessing_context": "fork"})

    def resume_from_2_ranks(self):
        self.run(checkpoint=self.top / "2" / "batch-2.ckpt")

    def resume_with_larger_steps(self):
        self.run(checkpoint=self.folder / "batch-1.ckpt", data={"batch_size": 12 // self.world}, max_steps=4)

    def resume_with_one_sample_left(self):
        self.run(checkpoint=self.top / "batch-18.ckpt", max_steps=23)

    def grow(self):
        self.run(callbacks=[Grow()], reload_dataloaders_every_n_epochs=1)

    def sigterm(self):
        with contextlib.suppress(SystemExit):
            self.run(callbacks=[Terminate(), OnExceptionCheckpoint(self.folder)], enable_checkpointing=True)
        self.run(checkpoint=self.folder / "on_exception.ckpt")

    def balance(self):
        self.run(data=BALANCED, callbacks=[SaveEverywhere(self.folder / "balance")])

    def resume_balance(self):
        self.run(checkpoint=self.folder / "balance" / "batch-2.ckpt", data=BALANCED)

    def draw(self):
        """The scenario `draw_pk`, say, runs with DRAWS["pk"], and `resume_draw_pk` goes on from its second batch."""
        resumes, _, kind = self.name.partition("draw_")
        arguments, callbacks = DRAWS[kind]
        checkpoint = self.folder / kind / "batch-2.ckpt" if resumes else None
        saving = [] if resumes else [SaveEverywhere(self.folder / kind, ["batch"])]
        self.run(checkpoint=checkpoint, data=arguments, callbacks=[*callbacks, *saving], max_epochs=3)

    def select_before_the_ranks_meet(self):
        dm = ranked(self.photos, self.world, cache_dir=self.folder / "cache")
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            dm.select(dm.keys("train")[int(os.environ["LOCAL_RANK"]) :: 3])
        quiet_trainer(devices=self.world, strategy=self.strategy, max_epochs=1).fit(self.model, dm)

    def find_rate(self):
        self.run(callbacks=[LearningRateFinder(num_training_steps=3, update_attr=False)], default_root_dir=self.folder)

    def overfit(self):
        self.run(overfit_batches=2)

    def validate(self):
        self.run("validate", data={"storage": "none"})

    def test(self):
        self.run("test")

    def predict(self):
        self.run("predict", callbacks=[Indices()])

    def tiny(self):
        data = {"batch_size": 1, "split": {"train": 7, "val": 1, "test": 0}}
        with pytest.raises(ConfigError, match=r"would count \d samples? twice.*fewer ranks.*uneven_ranks"):
            self.run(data=data)
        self.run(data=data | {"accept": ["uneven_ranks"]}, max_epochs=1)

    def one_by_one(self):
        self.model.gathers = False
        self.run(data={"eval_batch_size": 1})
        self.run("predict", data={"eval_batch_size": 1})

    def one_by_one_with_a_collective(self):
        """The last scenario, since the ranks do not end it together. The collective is in the hook that it names."""
        self.model.gathers, hook = False, self.name.partition("_in_")[2]
        usual = getattr(self.model, hook)

        def gathering(*args, **kwargs):
            self.model.all_gather(torch.ones(()))
            return usual(*args, **kwargs)

        setattr(self.model, hook, functools.wraps(usual)(gathering))
        try:
            if hook == "predict_step":
                dm = LazyDataModule({"predict": Counting(5)}, batch_size=1, num_workers=0, as_dict=True)
                self.model.stem, self.model.record = None, lambda *_: None
                quiet_trainer(devices=self.world, strategy=self.strategy).predict(self.model, dm)
            else:
                self.run("validate", data={"eval_batch_size": 1})
        except ConfigError as error:
            (self.folder / "refusal").write_text(str(error))
            os._exit(0)
        except RuntimeError:
            os._exit(0)

    def nodes(self):
        """Each process is a node with a disk of its own."""
        rank = os.environ["LOCAL_RANK"]
        os.environ.update(LOCAL_RANK="0", NODE_RANK=rank)
        self.run(data={"cache_dir": self.folder / f"node{rank}"}, devices=1, num_nodes=self.world)
        os.environ.update(LOCAL_RANK=rank, NODE_RANK="0")

    def fabric(self):
        fabric = lightning.Fabric(accelerator="cpu", devices=self.world, strategy="ddp")
        fabric.launch()
        os.environ["PL_GLOBAL_SEED"] = str(fabric.global_rank)
        dm = ranked(self.photos, self.world, cache_dir=self.folder / "fabric")
        with fabric.rank_zero_first(local=True):
            dm.prepare_data()
        dm.setup("fit")
        train, val = fabric.setup_dataloaders(dm.train_dataloader(), dm.val_dataloader())
        report = {
            name: [seen(batch, dm) for _ in range(2) for batch in loader]
            for name, loader in (("train", train), ("val", val))
        }
        (self.folder / f"fabric-{fabric.global_rank}.json").write_text(json.dumps(report))


def main(folder, photos, *plans):
    def run(strategy, world, name):
        method = "draw" if "draw_" in name else name.partition("_in_")[0]
        getattr(Scenarios(Path(folder), Path(photos), strategy, int(world), name), method)()

    plans = [plan.split(":") for plan in plans]
    strategy, world, _ = plans[0]
    if strategy == "ddp":
        for plan in plans:
            run(*plan)
    elif strategy == "cluster":
        run_on_forked_ranks(int(world), lambda: [run("ddp", world, name) for *_, name in plans])
    else:
        # A fork server pickles what it hands to the ranks just as spawn does, but pays for the imports once.
        # Lightning imports s3fs when it saves its first checkpoint.
        multiprocessing.set_forkserver_preload(["support.ddp", "s3fs"])
        for plan in plans:
            # Each scenario has new ranks, which must not find the addresses of the last ones.
            with store_on_loopback():
                run(*plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
