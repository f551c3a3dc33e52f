"""Makes a DataModule's collators, datasets and loaders from its state."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata import config
from lightning_lazydata.batching import dry_run
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.loading.loader import Loader, LoaderConfig
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.loading.stream import arguments
from lightning_lazydata.loading.stream.loader import StreamDataset, StreamLoader
from lightning_lazydata.loading.stream.reader import StreamConfig
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.describe import as_config, fingerprints
from lightning_lazydata.pipeline.normalize import UNIT
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.presets import BOX_PRESETS
from lightning_lazydata.pipeline.schedule import in_force
from lightning_lazydata.samples.partners import Partners
from lightning_lazydata.samples.patches import Patches
from lightning_lazydata.samples.stored import ShardSamples
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import SamplingConfig
from lightning_lazydata.sampling.selection import positions_of
from lightning_lazydata.sampling.training import TrainingSamplers
from lightning_lazydata.shards.staging import StagedReader
from lightning_lazydata.splits.names import split_of, stage_of
from lightning_lazydata.state.checks import guards
from lightning_lazydata.state.checks.preflight import check_flip_pairs, check_objects
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.settings import Settings


def image_format(state: ModuleState) -> ImageFormat:
    """How images are normalized and laid out in a batch."""
    return ImageFormat(state.normalization(), state.settings.options.channels_last)


def trial_format(settings: Settings) -> ImageFormat:
    """A format with the shapes and dtypes of the real one, for which no statistics have to be measured."""
    setting = settings.pipeline.normalization
    return ImageFormat(UNIT if isinstance(setting, str) else setting, settings.options.channels_last)


def make_collator(state: ModuleState, split: str, stage: str, pipeline: Pipeline) -> Collator:
    """The collator of a split through a live stage. Only the training split's `train` stage reads offline copies."""
    prepared, options, live = state.prepared(), state.settings.options, pipeline.stage(stage)
    samples, rows = prepared.samples, prepared.splits[split]
    if split == stage == "train" and (copies := state.copies()) is not None:
        samples = samples.of_copies(copies) if isinstance(samples, Patches) else copies
    if isinstance(samples, Patches) and stage == "eval" and split_of(split) in ("val", "test"):
        samples = samples.for_scoring()
    collator = Collator.of(samples, rows, live, state.feature_encoding(), options.as_dict, options.collate_fn)
    output, partners = collator.output, collator.partners
    if options.balance:
        output = dataclasses.replace(output, internal=output.internal | {options.balance})
    if partners and "train" in prepared.splits.rows:
        partners = Partners(samples, prepared.splits["train"])
    is_detector = "boxes" in state.trained.targets or (pipeline.spec or {}).get("name") in BOX_PRESETS
    may_list, sizes = is_detector and split_of(split) == "predict", prepared.original_sizes
    return dataclasses.replace(collator, output=output, partners=partners, original_sizes=sizes, may_list=may_list)


def _trial_collator(state: ModuleState, split: str, stage: str, rows: Any, encoding: Encoding | None) -> Collator:
    """A collator whose samples have the shapes of the real ones, for which nothing is built."""
    settings, (samples, splits) = state.settings, state.listed()
    if split == stage == "train" and (offline := settings.offline) and not settings.grid:
        samples = (state.is_prepared and state.prepared().copies) or offline.unbuilt(samples, splits[split])
    return Collator.of(samples, rows, settings.pipeline.stage(stage), encoding)


def fields(state: ModuleState) -> dict[str, dry_run.Field]:
    """The shape and dtype of each field, from a few samples of the first split."""
    settings, form = state.settings, trial_format(state.settings)
    if settings.streams:
        split, stream = next(iter(settings.streams.items()))
        collator, rows = arguments.first_items(stream, settings.pipeline, split, form, state.epochs.seed)
        return dry_run.fields(collator, rows, form, len(state.classes))
    split, rows = next(iter(state.listed()[1].rows.items()))
    encoding = state.feature_encoding()
    found = dry_run.fields(
        _trial_collator(state, split, stage_of(split), rows, encoding), rows, form, len(state.classes)
    )
    # A live step may have made other features of them.
    if encoding and "features" in found and found["features"].shape == (len(encoding.names),):
        found["features"] = dataclasses.replace(found["features"], categories=encoding.code_counts)
    return found


def _pipelines(state: ModuleState, split: str, stage: str) -> Mapping[int, Pipeline]:
    """The pipeline from each epoch on. Only training follows the schedule."""
    return state.settings.training if split == stage == "train" else {0: state.settings.pipeline}


def make_dataset(
    state: ModuleState, split: str, stage: str | None = None, keys: Iterable[str] | None = None
) -> SplitDataset:
    """A split as a map-style Dataset. With `keys`, it has those samples in that order."""
    state.settings.require_index(split)
    stage = config.one_of(stage or stage_of(split), ("train", "eval"), "stage")
    pipelines = _pipelines(state, split, stage).items()
    collators = {epoch: make_collator(state, split, stage, pipeline) for epoch, pipeline in pipelines}
    state.check_values(collators[0], rows := state.prepared().splits[split])
    if split == stage == "train":
        check_flip_pairs(state.settings, state.prepared().samples.index)
    # A val that was split off at random may have no object by chance.
    if split == stage == "train" or (split == "val" and split in state.prepared().splits.from_source):
        check_objects(state.settings, state.prepared().samples.index, rows, split)
    if keys is not None:
        rows = rows[positions_of(keys, state.prepared().samples.index, rows, split)]
    guards.check_untrained(state.settings, state.prepared().listing, split, state.trained)
    _check_notes(state, split)
    return SplitDataset(collators, rows, image_format(state), state.epochs.seed)


def _check_notes(state: ModuleState, split: str) -> None:
    """Where a Trainer evaluates a model that the module knows nothing of, has the cache's notes guard it."""
    if not state.knows_model and (trainer := state.epochs.any_trainer) and trainer.state.fn != TrainerFn.FITTING:
        guards.check_notes(state.settings, state.prepared().listing, split, state.feature_encoding())


def workers(state: ModuleState, split: str, stage: str | None = None) -> int:
    """The number of worker processes that a loader of this split gets."""
    settings, trainer, stage = state.settings, state.epochs.trainer, stage or stage_of(split)
    options, trains = settings.options, split == stage == "train"
    if split in settings.streams:
        return arguments.workers(settings.streams[split], split, options, distributed.ranks_on_node(trainer))
    index, splits = state.prepared().samples.index, state.prepared().splits
    rows, batch_size = splits[split], settings.batch_size_of("train" if trains else "eval")
    bare = index.meta.features and settings.source.in_place and not settings.pipeline.stage(stage).steps
    # Receiving a batch of features from a worker takes nearly as long as gathering it here.
    if bare and options.num_workers == "auto" and options.collate_fn is None:
        return 0

    def batch_bytes() -> int:
        encoding = state.trained.encoding or Encoding.for_trial(index, splits)
        collator = _trial_collator(state, split, stage, rows[:1], encoding)
        return batch_size * dry_run.sample_bytes(collator, rows, trial_format(settings))

    size = (trains and options.samples_per_epoch) or len(rows)
    steps = -(-size // (batch_size * distributed.rank_and_world(trainer)[1]))
    return options.workers(steps, batch_bytes, distributed.ranks_on_node(trainer))


def make_loader(state: ModuleState, split: str, stage: str, keys: Iterable[str] | None = None) -> Any:
    """A `Loader`, or for a stream a `StreamLoader`. With `keys`, it serves those samples in that order.

    Making the training loader is where training starts, for `ModuleState.trained`.
    """
    settings, epochs = state.settings, state.epochs
    if split in settings.streams and keys is None:
        return _stream_loader(state, split, config.one_of(stage, ("train", "eval"), "stage"))
    if not settings.has_index and keys is None:
        raise ConfigError(
            f"There is no {split} split, and none can be carved from a stream. Give it a source: "
            f"source={{'train': ..., '{split}': ...}}."
        )
    state.ensure_prepared()
    keys = keys if keys is None or isinstance(keys, str) else list(keys)
    dataset, stages = make_dataset(state, split, stage, keys), {}
    if split == stage == "train" and keys is None:
        index = dataset.collator.samples.index
        samplers = TrainingSamplers(index, dataset.rows, settings.options, settings.sampler, settings.batch_size)
        check_unedited(state)
        steps = state.first_steps[state.pipeline_number] = steps_fingerprint(state)
        state.pipelines[steps] = {"pipeline": settings.pipeline, "schedule": dict(settings.schedule)}
        sampling = SamplingConfig(split, stage, len(dataset), settings.batch_size, samplers, 0, steps)
        stages = {epoch: own for epoch, one in settings.training.items() if (own := batch_stage(state, one))}
        # Its errors belong here, and not in the first call of `len`.
        epochs.sampler(sampling)
        state.start_training()
    else:
        # Under a name of their own, passes over some keys leave the split's count of epochs alone.
        name = split if keys is None else f"the given keys of {split}"
        sampling = SamplingConfig(name, stage, len(dataset), settings.batch_size_of("eval"))
    start_staging(state)
    maker = _Maker(state, state.pipeline_number, split, stage, keys)
    options = options_for(state, dataset.collator)
    return Loader(dataset, LoaderConfig(sampling, epochs, options, workers(state, split, stage), stages, maker))


def options_for(state: ModuleState, collator: Collator) -> LoaderOptions:
    """The module's options, except that a `fast_dev_run` may have no cached JPEG files for the device to decode."""
    is_live = state.prepared().listing.is_quick and not isinstance(collator.samples, ShardSamples)
    return dataclasses.replace(state.settings.options, decode="workers") if is_live else state.settings.options


def check_unedited(state: ModuleState) -> None:
    """Raises if a training step was edited in place since a loader first had it. Workers would not see the edit."""
    first = state.first_steps.get(state.pipeline_number)
    if first is not None and first != steps_fingerprint(state):
        raise ConfigError(
            "A step of dm.pipeline was edited in place, which loaders and checkpoints do not follow. Assign a new "
            "pipeline to dm.pipeline, or give the edit as data.schedule: {10: {train: {HorizontalFlip: {p: 0}}}}."
        )


@dataclasses.dataclass(frozen=True)
class _Maker:
    """A loader's link to its module: the arguments of `make_loader`, with which it follows `dm.pipeline = ...`."""

    state: ModuleState
    pipeline_number: int
    split: str
    stage: str
    keys: Iterable[str] | None

    def is_current(self) -> bool:
        state = self.state
        wanted = state.set_in_fit and state.set_in_fit["steps"]
        if wanted and wanted != repr(state.settings.pipeline) and state.epochs.fitting:
            raise ConfigError(
                "The resumed run had set dm.pipeline to steps that a checkpoint cannot hold, such as functions. Set it "
                "again in on_train_start, or give them as data.schedule."
            )
        return state.pipeline_number == self.pipeline_number or not state.epochs.fitting

    def before_pass(self) -> None:
        if self._trains:
            check_unedited(self.state)
        # For a Trainer that was given the loader without its module, this is what is otherwise done as it is made.
        if self.state.epochs.trainer or not (trainer := distributed.calling_trainer()):
            return
        _check_notes(self.state, self.split)
        if trainer.state.fn == TrainerFn.FITTING and self._trains:
            self.state.note_fit()

    def after_pass(self) -> None:
        self.state.knows_model |= self._trains

    @property
    def _trains(self) -> bool:
        return self.split == self.stage == "train" and self.keys is None

    def make(self) -> Any:
        return make_loader(self.state, self.split, self.stage, self.keys)


def evaluation_loaders(state: ModuleState, split: str) -> Any:
    """The loader of val, test or predict, or a list of them if the split has several sets."""
    settings = state.settings
    sets = [name for name in settings.streams if split_of(name) == split]
    if settings.has_index:
        state.ensure_prepared()
        sets += state.prepared().splits.sets(split)
    if not sets and split == "val" and state.epochs.fitting:
        way = "give it a source: source={'train': ..., 'val': ...}" if settings.streams else "set data.split.val=0.1"
        state.epochs.log_once(f"there is no val split, so validation is skipped. To have one, {way}.")
        return []
    loaders = [make_loader(state, name, "eval") for name in sets or [split]]
    return loaders if len(loaders) > 1 else loaders[0]


def start_staging(state: ModuleState) -> None:
    """With `local_cache_dir`, starts to copy the shards there, and has the samples read from each finished copy."""
    if not (folder := state.settings.options.local_cache_dir):
        return
    stored = [s for s in (state.prepared().copies, state.prepared().whole) if isinstance(s, ShardSamples)]
    if not (stored := [samples for samples in stored if samples.reader.locator.files()]):
        state.epochs.warn_once(
            "data.local_cache_dir is not used: it takes the shards of a cache, or of an export in a folder, and "
            "this data has none. For an export at a URL, put data.cache_dir on the local disk."
        )
    # One after the other, so that what training reads comes first, and gets the room if there is too little.
    copier = None
    for samples in stored:
        if not isinstance(samples.reader, StagedReader):
            samples.reader = StagedReader(samples.reader.locator, folder)
        copier = samples.reader.start(copier)


def _stream_loader(state: ModuleState, split: str, stage: str) -> StreamLoader:
    settings, size = state.settings, state.settings.batch_size_of("train" if split == stage == "train" else "eval")
    steps_in = functools.partial(_stream_steps, state, split, stage, size)
    count, sharded_by = workers(state, split), arguments.sharded_by(settings.streams[split], split)
    return StreamLoader(
        StreamDataset(split, steps_in(0)[0], steps_in, state.epochs, settings.options, count, sharded_by)
    )


def _stream_steps(
    state: ModuleState, split: str, stage: str, batch_size: int, epoch: int
) -> tuple[StreamConfig, ImageFormat, BatchStage | None]:
    settings, pipelines = state.settings, _pipelines(state, split, stage)
    pipeline = pipelines[in_force(pipelines, epoch)]
    recipe = arguments.stream_config(settings.streams[split], pipeline, split, stage, batch_size, settings.options)
    return recipe, image_format(state), batch_stage(state, pipeline) if split == stage == "train" else None


def steps_fingerprint(state: ModuleState) -> str:
    """A hash of the steps that training batches go through in each epoch. It is the same in another process.

    The user's own steps may hold anything, such as a model, so they count by their names and by `pipeline_number`.
    """
    parts: list[Any] = []
    for epoch, pipeline in state.settings.training.items():
        parts.append((epoch, pipeline.normalize, pipeline.copies))
        for stage, steps in {**pipeline.steps, "eval": (), "batch": pipeline.batch_steps}.items():
            for step in steps:
                is_stock = as_config({"": step.transform}) is not None
                parts += fingerprints({stage: [step]}) if is_stock else [(stage, step.name, state.pipeline_number)]
    return hash_of(list(map(repr, parts)))


def batch_stage(state: ModuleState, pipeline: Pipeline) -> BatchStage | None:
    return BatchStage(pipeline.batch_steps, len(state.classes), pipeline.schema) if pipeline.batch_steps else None
