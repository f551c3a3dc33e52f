"""A model that records what a real Trainer feeds it, and the one comparison that every resume test makes."""

import contextlib
import hashlib
import logging
import warnings
from typing import NamedTuple

import lightning
import torch
from support.common import module

from lightning_lazydata import Combined
from lightning_lazydata.errors import LazyDataWarning
from lightning_lazydata.sources.folders.image_folder import ImageFolder

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

#: Of the 60 photos, 14 train: at a batch size of 4, an epoch is 4 + 4 + 4 + 2.
FEW = {"train": 14, "val": 5, "test": 7}
STEPS = 4
SCHEDULE = {0: {"size": 12}, 1: {"size": 20}, 2: {"train": {"HorizontalFlip": None}}}
READS = []


class Watched(ImageFolder):
    """With no storage and no workers, READS gets every sample that is fetched."""

    def read(self, row):
        READS.append(row["key"])
        return super().read(row)


class Seen(NamedTuple):
    key: str
    label: int
    pixels: str


def seen(batch, dm):
    if isinstance(dm, Combined):
        # Its training batches have one of each part, and all others are the first part's.
        batches = dict(zip(dm.parts, [batch], strict=False)) if "index" in batch else batch
        return [sample for name in batches for sample in seen(batches[name], dm.parts[name])]
    keys = dm.keys()
    labels = batch["label"].tolist() if "label" in batch else [-1] * len(batch["index"])
    return [
        Seen(keys[row], label, f"{image.shape[-1]}:{hashlib.sha256(image.numpy().tobytes()).hexdigest()[:12]}")
        for row, label, image in zip(batch["index"].tolist(), labels, batch["image"], strict=True)
    ]


def keys_of(steps):
    return [sample.key for step in steps for sample in step]


class Recorder(lightning.LightningModule):
    """Each of `train`, `val`, `test` and `predict` in `steps` is a list of batches."""

    def __init__(self, lr=0.1):
        super().__init__()
        self.lr, self.weight = lr, torch.nn.Parameter(torch.ones(()))
        self.steps = {"train": [], "val": [], "test": [], "predict": []}

    def record(self, stage, batch):
        self.steps[stage].append(seen(batch, self.trainer.datamodule))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def training_step(self, batch):
        self.record("train", batch)
        return (self.weight - batch.get("labelled", batch)["image"].mean()) ** 2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.record("val", batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.record("test", batch)

    def predict_step(self, batch):
        self.record("predict", batch)
        return batch["index"]


class Estimating(Recorder):
    """As with OneCycleLR, the training loader is made before Lightning has restored its progress."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


class SaveEverywhere(lightning.Callback):
    """Saves at each hook that checkpoints are written from, as `<hook>-<batches so far>.ckpt`."""

    def __init__(self, folder, hooks=("batch", "validation", "epoch")):
        self.folder, self.hooks = folder, hooks

    def save(self, hook, trainer, model):
        if hook in self.hooks and not trainer.sanity_checking:
            trainer.save_checkpoint(self.folder / f"{hook}-{len(model.steps['train'])}.ckpt")

    def on_train_epoch_start(self, trainer, model):
        self.save("start", trainer, model)

    def on_train_batch_end(self, trainer, model, *_):
        self.save("batch", trainer, model)

    def on_validation_end(self, trainer, model):
        self.save("validation", trainer, model)

    def on_train_epoch_end(self, trainer, model):
        self.save("epoch", trainer, model)


def growing(labels, epoch, rng):
    """A sampler whose epochs have 6, 10, 14... samples."""
    return rng.integers(len(labels), size=6 + 4 * epoch)


class Selecting(lightning.Callback):
    """At a hook, selects the first 6, 13, 3 or 9 training samples, according to the epoch."""

    def __init__(self, hook="on_train_batch_end", part=None, weighted=False):
        self.part, self.weighted = part, weighted
        setattr(self, hook, self.select)

    def select(self, trainer, *_, **__):
        dm = trainer.datamodule.parts[self.part] if self.part else trainer.datamodule
        # Only rank 0's arguments count.
        size = (6, 13, 3, 9)[(trainer.current_epoch + trainer.global_rank) % 4]
        dm.select(dm.keys("train")[:size], range(size) if self.weighted else None)


class Replaying(lightning.Callback):
    """Checks that `batch_at` gives each batch of the run."""

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        dm = trainer.datamodule
        assert seen(dm.batch_at(trainer.current_epoch, batch_idx), dm) == seen(batch, dm)


def batches_before(checkpoint):
    return int(checkpoint.stem.rpartition("-")[2])


def data(source, **arguments):
    return module(source, **({"split": FEW, "batch_size": 4, "as_dict": True, "storage": "none"} | arguments))


def quiet_trainer(**settings):
    """Flags that touch the data keep their defaults."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(**({"accelerator": "cpu", "enable_model_summary": False} | quiet | settings))


def fit(dm, checkpoint=None, model=Recorder, **settings):
    """The training batches of a new Trainer and model."""
    recorder = model()
    quiet_trainer(**settings).fit(recorder, dm, ckpt_path=checkpoint)
    return recorder.steps["train"]


@contextlib.contextmanager
def our_warnings():
    """A list that holds the package's warnings once the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is LazyDataWarning]


@contextlib.contextmanager
def our_log(word=""):
    """A list that gets the lines with this word that the package logs."""
    lines, logger, handler = [], logging.getLogger("lightning_lazydata"), logging.Handler()
    handler.emit = lambda record: word in record.getMessage() and lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


class _ForgetReads(lightning.Callback):
    def setup(self, trainer, model, stage):
        READS.clear()


def assert_resumes(whole, checkpoint, dm, done=None, callbacks=(), **settings):
    """The resumed run has the rest of `whole`, pixels included, without a warning or a sample read in vain."""
    done = batches_before(checkpoint) if done is None else done
    with our_warnings() as messages, our_log("since training stopped") as changes:
        rest = fit(dm, checkpoint, callbacks=[_ForgetReads(), *callbacks], **settings)
    assert rest == whole[done:], checkpoint.name
    assert messages == changes == []
    if dm.hparams.storage == "none" and dm.hparams.num_workers == 0:
        training = dm.keys("train")
        # The first sample is read once beforehand, to check its values against the steps.
        assert [key for key in READS if key in training] == [training[0], *keys_of(rest)]
