"""Makes the datasets and loaders of a DataModule, and keeps its checkpoint state."""

import dataclasses
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata import config
from lightning_lazydata.cache.samples import Samples
from lightning_lazydata.errors import BatchError, ConfigError, StepError, log, warn
from lightning_lazydata.index import Index
from lightning_lazydata.loading import ranks, survey
from lightning_lazydata.loading.batches import Collator
from lightning_lazydata.loading.clock import Clock, Course
from lightning_lazydata.loading.data import Data
from lightning_lazydata.loading.dataset import SplitDataset
from lightning_lazydata.loading.encoding import Encoding
from lightning_lazydata.loading.layout import Layout
from lightning_lazydata.loading.loader import Loader, Plan
from lightning_lazydata.loading.options import Options
from lightning_lazydata.loading.order import Order
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.normalize import UNIT, Normalization
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.sample import Sample
from lightning_lazydata.splits import Splits
from lightning_lazydata.storage.parse import name_of

STATE_FORMAT = 1

#: The batch size of each live stage.
Sizes = dict[str, int]


class Factory:
    def __init__(self, data: Data, options: Options, clock: Clock) -> None:
        self.data, self.options, self.clock = data, options, clock
        self._measured: Normalization | None = None
        self._encoding: Encoding | None = None
        self._announced = ""

    @property
    def classes(self) -> list[str]:
        return self.data.classes

    def listed(self, split: str | None) -> tuple[Samples, Splits]:
        """For a question about this split, or about all."""
        return self.data.listed()

    def set_pipeline(self, pipeline: Pipeline) -> None:
        self.data.set_pipeline(pipeline)
        # A model that is in training keeps the statistics that it started with.
        if not self.clock.trainer:
            self._measured = None

    def prepare(self, sizes: Sizes) -> None:
        trainer = self.clock.trainer
        if trainer and trainer.state.fn != TrainerFn.FITTING:
            # A model that was fitted on this module is about to be scored on it.
            self.data.expect_classes(self.data.known_classes)
        self.data.prepare(lambda index, splits, tried: self._check(index, splits, tried, sizes))

    def _check(self, index: Index, splits: Splits, tried: dict[int, Sample], sizes: Sizes) -> None:
        if "train" in splits.rows:
            survey.training_order(index, splits["train"], self.options)
        if self.data.grid:
            return
        trainer = self.clock.trainer
        for stage in ("eval",) if trainer and not self.clock.fitting else ("train", "eval"):
            stacked = sizes[stage] > 1 and self.options.collate_fn is None
            try:
                survey.rehearse(index, splits, tried, self.data.stage(stage), stacked)
            except (BatchError, StepError) as error:
                # Without a Trainer, there is no telling whether this stage will ever be batched.
                if trainer and (stage == "train" or not self.clock.fitting or trainer.enable_validation):
                    raise
                warn(f"Loaders with the {stage} stage will fail. {error}")

    def setup(self, sizes: Sizes) -> None:
        trainer = self.clock.trainer
        leads = trainer is None or trainer.is_global_zero
        if leads and not self.data.is_prepared:
            self.prepare(sizes)
        if trainer:
            self.clock.agree_on_seed()
            if trainer.world_size > 1:
                handle = ranks.from_rank_zero(trainer, self.data.handle() if leads else (None, 0))
                if not leads:
                    self.data.follow(handle)
        if ranks.rank_and_world(trainer)[0] == 0 and (summary := self._summary(sizes)) != self._announced:
            self._announced = summary
            log.info("%s", summary)
            survey.suggest_shards(self.data.prepared()[0], self.options)

    def _summary(self, sizes: Sizes) -> str:
        splits, cache = self.data.prepared()[1], self.data.cache
        split = next(iter(splits.rows))
        stage = stage_of(split)
        counts = ", ".join(f"{name} {len(rows):,}" for name, rows in splits.rows.items())
        storage = f"storage {name_of(cache.storage)} ({name_of(cache.codec)})"
        return f"{counts}; {storage}; {self.data.pipeline}; workers {self._workers(split, stage, sizes[stage])}"

    def _layout(self, measured: bool = True) -> Layout:
        setting = self.data.pipeline._normalize
        if isinstance(setting, str):
            setting = self._dataset_statistics() if measured else UNIT
        return Layout(setting, self.options.channels_last)

    def _dataset_statistics(self) -> Normalization:
        if self._measured is None:
            samples, splits = self.data.prepared()
            if "train" not in splits.rows:
                raise ConfigError(
                    "data.pipeline.normalize=dataset is measured on the training split, and there is none. Pass the "
                    "checkpoint as ckpt_path, or give {mean, std}."
                )
            rows = splits["train"]
            if "image" not in samples.read(int(rows[0])):
                raise ConfigError(
                    "data.pipeline.normalize=dataset measures images, and this data has none. Leave it out. For a "
                    "table's features, set data.source.standardize=true."
                )
            maker = Collator.of(samples, rows, self.data.stage("eval"), self._fitted())
            self._measured = survey.measure(maker, rows)
        return self._measured

    def _fitted(self) -> Encoding | None:
        """How a table's features are encoded: as in the checkpoint, or else as the training split suggests."""
        samples, splits = self.data.listed()
        if self._encoding is None and samples.index.meta.features:
            if "train" not in splits.rows:
                raise ConfigError(
                    "Features are fitted on the training split, and there is none. Pass the checkpoint as ckpt_path, "
                    "or give the training table too: source={'train': ..., 'predict': ...}."
                )
            if self.clock.trainer and not self.clock.fitting and not samples.index.labelled(splits["train"]).any():
                warn(
                    "Features are being fitted on rows without labels, so their codes and statistics may not be those "
                    "that the model was trained with. Pass the checkpoint as ckpt_path."
                )
            self._encoding = Encoding.fit(samples.index, splits["train"])
        if self._encoding is not None:
            self._encoding.check(samples.index)
        return self._encoding

    def fields(self) -> dict[str, survey.Field]:
        samples, splits = self.data.listed()
        split, rows = next(iter(splits.rows.items()))
        maker = Collator.of(samples, rows, self.data.stage(stage_of(split)), self._fitted())
        fields = survey.fields(maker, rows, self._layout(measured=False), len(self.classes))
        # A live step may have made other features of them.
        if self._encoding and "features" in fields and fields["features"].shape == (len(self._encoding.names),):
            fields["features"] = dataclasses.replace(fields["features"], categories=self._encoding.code_counts)
        return fields

    def dataset(self, split: str, stage: str | None) -> SplitDataset:
        stage = config.one_of(stage or stage_of(split), ("train", "eval"), "stage")
        samples, splits = self.data.prepared()
        options = self.options
        maker = Collator.of(
            samples, splits[split], self.data.stage(stage), self._fitted(), options.as_dict, options.collate_fn
        )
        return SplitDataset(maker, splits[split], self._layout(), self.clock.seed)

    def _workers(self, split: str, stage: str, batch_size: int) -> int:
        samples, splits = self.data.prepared()
        rows, trainer = splits[split], self.clock.trainer
        bare = samples.index.meta.features and self.data.source.in_place and not self.data.pipeline._stages[stage]
        # Receiving a batch of features from a worker takes nearly as long as gathering it here.
        if bare and self.options.num_workers == "auto" and self.options.collate_fn is None:
            return 0

        def batch_bytes() -> int:
            encoding = self._encoding or Encoding.for_trial(samples.index, splits)
            maker = Collator.of(samples, rows[:1], self.data.stage(stage), encoding)
            return batch_size * survey.sample_bytes(maker, rows, self._layout(measured=False))

        size = (split == stage == "train" and self.options.samples_per_epoch) or len(rows)
        steps = -(-size // (batch_size * ranks.rank_and_world(trainer)[1]))
        return self.options.workers(steps, batch_bytes, ranks.ranks_on_node(trainer))

    def loader(self, split: str, stage: str, sizes: Sizes) -> Loader:
        if not self.data.is_prepared:
            self.prepare(sizes)
        dataset = self.dataset(split, stage)
        if split == stage == "train":
            step = sizes["train"] * ranks.rank_and_world(self.clock.trainer)[1]
            order, data = survey.training_order(dataset.maker.samples.index, dataset.rows, self.options, step)
            course = Course(split, stage, order, sizes["train"], self.options.drop_last, data)
        else:
            course = Course(split, stage, Order(len(dataset), len(dataset)), sizes["eval"], False, "")
        workers = self._workers(split, stage, course.batch_size)
        return Loader(dataset, Plan(course, self.clock, self.options, workers, self._batch_stage()))

    def _batch_stage(self) -> BatchStage | None:
        return BatchStage(steps, len(self.classes)) if (steps := self.data.pipeline._batch) else None

    def _sets(self, kind: str, sizes: Sizes) -> list[str]:
        if not self.data.is_prepared:
            self.prepare(sizes)
        return self.data.prepared()[1].sets(kind)

    def _way_to_val(self) -> str:
        return "set data.split.val=0.1"

    def loaders(self, kind: str, sizes: Sizes) -> Loader | list[Loader]:
        """The loader of val, test or predict, or a list of them if there are several sets."""
        sets = self._sets(kind, sizes)
        if not sets and kind == "val" and self.clock.fitting:
            self.clock.warn_once(f"There is no val split, so validation is skipped. To have one, {self._way_to_val()}.")
            return []
        return (
            [self.loader(name, "eval", sizes) for name in sets]
            if len(sets) > 1
            else self.loader((sets or [kind])[0], "eval", sizes)
        )

    def state(self, trainer: Any) -> dict[str, Any]:
        """Plain values only, so that checkpoints load with `weights_only=True`."""
        return {
            "format": STATE_FORMAT,
            "classes": self.data.known_classes,
            "normalization": self._measured and self._measured.to_stored(),
            "features": self._encoding and self._encoding.to_stored(),
            "cursor": self.clock.cursor.state(trainer),
            "next_epoch": self.clock.next_epoch["train"],
        }

    def load(self, state: dict[str, Any]) -> None:
        if "format" not in state:
            raise ConfigError("This is not the state of a LazyDataModule. Give what its state_dict() returned.")
        if state["format"] > STATE_FORMAT:
            raise ConfigError(
                f"The checkpoint's data state has format {state['format']}, from a later release. Upgrade this package."
            )
        self.data.expect_classes(state["classes"])
        if state["normalization"]:
            self._measured = Normalization.of(**state["normalization"])
        if state.get("features"):
            self._encoding = Encoding.from_stored(state["features"])
        # `validate(ckpt_path=...)` loads the state too, and must not move the next fit.
        if trainer := self.clock.fitting:
            self.clock.cursor.load(trainer, state["cursor"])
        elif not self.clock.trainer:
            self.clock.next_epoch["train"] = state["next_epoch"]


def stage_of(split: str) -> str:
    return "train" if split == "train" else "eval"
