"""Checks that run before a cache is built or a loader is made, so that a mistake costs seconds and not a whole run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.accept import Check
from lightning_lazydata.batching import dry_run
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.device import decoding
from lightning_lazydata.batching.device.jpeg import load_decoder
from lightning_lazydata.cache.build.trial import evenly_spaced
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import BatchError, ConfigError, StepError, UnreadableError, log
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.index import Index
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.pipeline.checks import values
from lightning_lazydata.pipeline.checks.alignment import first_mover, refuse_fields_left_behind
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.pipeline.views import is_function
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.sampling.parse import Custom
from lightning_lazydata.sampling.training import TrainingSamplers
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.splits import Splits
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.codecs import Codec, Jpeg


def check_index_fields(settings: Settings, index: Index) -> None:
    """Refuses an array of the image's size that the index holds, where no step of a cached stage can move it."""
    planes = [name for name, column in index.columns.items() if len(getattr(column, "shape", ())) > 2]
    schema = settings.pipeline.schema
    for stage in ("fixed", "offline") if planes else ():
        steps = [step for step in settings.pipeline.steps.get(stage, ()) if not is_function(step)]
        if mover := first_mover(steps, stage, schema):
            reader, row = Preprocessor(settings.source, Stage((), stage, schema), Codec()), index.row(0)
            with contextlib.suppress(UnreadableError):
                sample = {"image": reader.decode(reader.read(row)).get("image")}
                refuse_fields_left_behind(sample | {name: row[name] for name in planes}, *mover)


def check_objects(settings: Settings, index: Index, rows: Array, split: str) -> None:
    """Refuses a split whose images are annotated, and have no object at all."""
    objects, rows = index.columns.get("_box_labels", index.columns.get("_shape_labels")), rows[:]
    if objects is None or np.diff(objects.offsets)[rows].any():
        return
    if split == "train" or ("_annotated" in index.columns and index.columns["_annotated"][rows].any()):
        Check.NO_OBJECTS.refuse(
            f"{settings.source.place()}: no image of {split} has an object with an area, as after an export that left "
            "out the annotations. Export them again, or check data.source.classes.",
            settings.accept,
        )


def check_flip_pairs(settings: Settings, index: Index) -> None:
    """Refuses to train on keypoints that a flip would leave unswapped."""
    pipeline = settings.pipeline
    came_late = "_keypoints" in index.columns and settings.preset != "keypoints" and not pipeline.schema.flip_pairs
    mirrors = came_late and any(traits_of(step).mirrors for step in pipeline.steps["train"])
    if mirrors and (pairs := settings.with_pipeline(pipeline).pipeline.schema.flip_pairs):
        raise ConfigError(
            f"{settings.source.place()} names left and right keypoints, but its files came after the module was made. "
            f"Set data.flip_pairs={list(map(list, pairs))}."
        )


@dataclass(frozen=True)
class Preflight:
    """Raises early what the loaders would raise later. `trainer` is the one that is running, if any."""

    settings: Settings
    trainer: Trainer | None

    @property
    def _only_evaluates(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn != TrainerFn.FITTING

    def check_decoding(self) -> None:
        """Raises if `decode="device"` cannot run this codec or these stages."""
        if self.settings.options.decode != "device":
            return
        if type(self.settings.given_cache.codec) is not Jpeg or self.settings.grid or self.settings.schema.axes == 3:
            raise decoding.not_jpeg()
        for stage in self._stages(("train", "eval")):
            decoding.planner_of(stage)
            load_decoder()

    def _stages(self, names: tuple[str, ...]) -> Iterator[Stage]:
        """Those of these live stages that will run, with each `train` of the schedule."""
        for name in ("eval",) if self._only_evaluates else names:
            pipelines = self.settings.training.values() if name == "train" else [self.settings.pipeline]
            yield from (pipeline.stage(name) for pipeline in pipelines)

    def check_values(self, collator: Collator, rows: Array, splits: Splits) -> None:
        """Runs a few of the rows through the collator's stage, and through the other live one if that is in use."""
        pipeline, stage = self.settings.pipeline, collator.stage.name
        # A module that only predicts has no use for a train stage, nor one that only trains for eval.
        in_use = {"train": bool(pipeline.steps["train"]), "eval": bool(pipeline.steps["eval"]) or bool(splits.held_out)}
        # Rows of an export that lie far apart would each download a shard.
        among = rows[: values.JUDGED_SAMPLES] if isinstance(self.settings.source, Exported) else rows
        samples = collator.inputs(BatchRequest.once(evenly_spaced(among, values.JUDGED_SAMPLES)))
        values.check_live_stages(pipeline, [name for name in in_use if in_use[name] or name == stage], samples)

    def check_samples(self, listing: Listing, tried: dict[int, Sample], stages: tuple[str, ...]) -> None:
        """Makes the training sampler, and a batch of the `tried` samples through each of these live stages."""
        settings, trainer, index, splits = self.settings, self.trainer, listing.index, listing.splits
        # The user's function is called only for an epoch that is due, and with the samples that it will draw from.
        if "train" in splits.rows and not isinstance(settings.sampler, Custom):
            samplers = TrainingSamplers(index, splits["train"], settings.options, settings.sampler, settings.batch_size)
            samplers.get(1, None, 0, 0)
        if settings.grid:
            return
        for stage in self._stages(stages):
            stacked = settings.batch_size_of(stage.name) > 1 and settings.options.collate_fn is None
            try:
                dry_run.dry_run_batch(index, splits, tried, stage, stacked)
            except (BatchError, StepError) as error:
                # Without a Trainer, there is no telling whether this stage will ever be batched.
                if trainer and (stage.name == "train" or self._only_evaluates or trainer.enable_validation):
                    raise
                # As text: a handler that keeps the record would keep the error's frames, and their lock on the cache.
                log.info("loaders with the %s stage will fail. %s", stage.name, str(error))
