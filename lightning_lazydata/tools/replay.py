"""`batch_at`: makes any training batch of a run again, from the run's `History`."""

import dataclasses
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.dataset import with_partners_of
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.export.read import pipeline_for
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.schedule import parse_schedule
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import BatchRequest, BatchSampler, EpochSteps
from lightning_lazydata.sampling.history import Conditions, Span
from lightning_lazydata.sampling.selection import Selected
from lightning_lazydata.state import loaders
from lightning_lazydata.state.module_state import ModuleState


def batch_at(state: ModuleState, epoch: int, batch_idx: int, rank: int | None, world: int | None) -> dict[str, Any]:
    """The batch as a dict, with `key`. No other batch is made, and the module's place in its run stays as it is."""
    state.settings.require_index("train")
    epoch, batch_idx = config.whole_number(epoch, "epoch", 0), config.whole_number(batch_idx, "batch_idx", 0)
    loaders.check_unedited(state)
    span = _span(state, epoch, batch_idx, world)
    own_rank = distributed.rank_and_world(state.epochs.trainer)[0]
    rank = config.whole_number(own_rank if rank is None else rank, "rank", 0, span.conditions.world - 1)
    state = _with_steps_of(state, span, epoch)
    request = _request(state, span, epoch, batch_idx, rank)

    pipeline = state.settings.pipeline_in(epoch)
    collator = loaders.make_collator(state, "train", "train", pipeline)
    collator = dataclasses.replace(collator, output=dataclasses.replace(collator.output, as_dict=True, collate_fn=None))
    collator = with_partners_of(collator, _selected(state, epoch) or Selected(), state.prepared().splits["train"])
    stage, decodes = loaders.batch_stage(state, pipeline), loaders.options_for(state, collator).decode == "device"
    batch = finished_batch(collator, request, loaders.image_format(state), stage, decodes)
    return {**batch, "key": [collator.samples.index.keys[row] for row in request.rows.tolist()]}


def finished_batch(
    collator: Collator, request: BatchRequest, form: ImageFormat, stage: BatchStage | None, decodes: bool = False
) -> Any:
    """One batch as a loader would give it, made in this process and on the CPU."""
    finish = DevicePrefetcher(collator.output, form, stage, None, False, decodes)
    return next(finish([Collated(collator.batch(request, finish.image_format, Allocator()), collator.seeds(request))]))


def _span(state: ModuleState, epoch: int, batch_idx: int, world: int | None) -> Span:
    """The span of the module's run that has this step. With no run yet, it is of the one that `world` ranks give."""
    epochs, history = state.epochs, state.epochs.history
    if state.scored and not (history.is_fit and epoch <= history.latest):
        raise ConfigError(
            f"A later part of a Combined has no epochs of its own, and no Trainer has run its epoch {epoch}. Load a "
            "checkpoint from that epoch or a later one."
        )
    if not history.spans:
        # Under ddp_spawn, the run was in other processes.
        ranks = epochs.owner.trainer.world_size if epochs.owner.trainer else distributed.rank_and_world(None)[1]
        world = config.whole_number(ranks if world is None else world, "world_size")
        return Span(Conditions(epochs.seed, world, state.settings.batch_size))
    if not (spans := history.until(epoch, batch_idx)):
        raise ConfigError(
            f"This run is known only from epoch {history.spans[0].epoch}, batch {history.spans[0].batch_idx} on. For "
            f"epoch {epoch}, load a checkpoint from before that."
        )
    if world not in (None, spans[-1].conditions.world):
        raise ConfigError(f"world_size is {world}, but the run had {spans[-1].conditions.world}. Leave it out.")
    return spans[-1]


def _with_steps_of(state: ModuleState, span: Span, epoch: int) -> ModuleState:
    """The state with the pipeline and the schedule that this span of the run had."""
    steps, settings = span.conditions.steps, state.settings
    if epoch > state.epochs.history.latest or steps is None or steps == loaders.steps_fingerprint(state):
        return state
    if (then := state.pipelines.get(steps)) is None:
        raise ConfigError(
            f"Epoch {epoch} had other steps, which a checkpoint cannot hold, such as functions. Load the run's "
            "checkpoint with the pipeline and the schedule of that epoch."
        )
    pipeline = pipeline_for(settings.indexed, then["pipeline"], settings.preset)
    return state.with_steps(pipeline, parse_schedule(then["schedule"]))


def _selected(state: ModuleState, epoch: int) -> Selected | None:
    order = state.epochs.order
    return order.selected if epoch <= state.epochs.history.latest else order.pending or order.selected


def _request(state: ModuleState, span: Span, epoch: int, batch_idx: int, rank: int) -> BatchRequest:
    run, latest, selected = span.conditions, state.epochs.history.latest, _selected(state, epoch)
    samplers = state.samplers(run.batch_size)
    sampler, samples = samplers.get(run.world, selected, run.seed, 0 if run.overfits else span.data_epoch(epoch))
    is_replaced = (pending := state.epochs.order.pending) and pending.digest != (selected or Selected()).digest
    if (epoch < latest and is_replaced) or (epoch <= latest and run.samples not in (None, samples)):
        raise ConfigError(
            f"Epoch {epoch} was before the last select, or a change of the training samples or their sampler. Load a "
            "checkpoint from before that, with the run's own data and arguments."
        )
    steps = EpochSteps(sampler.size, run.batch_size * run.world, state.settings.options.drop_last, run.limit)
    if first := state.scored:
        # The first part sets the length of an epoch, and raises for a step beyond it.
        _request(first, _span(first, epoch, batch_idx, None), epoch, batch_idx, rank)
    else:
        length = min(run.limit or steps.steps, steps.steps)
        config.whole_number(batch_idx, f"In epoch {epoch}, batch_idx", 0, length - 1)
    position = span.position(epoch, batch_idx, steps)
    places, repeats = BatchSampler(sampler, steps, run.seed, rank, run.world, run.overfits).samples(position)
    return BatchRequest(samplers.rows[places], repeats, run.seed, position.epoch)
