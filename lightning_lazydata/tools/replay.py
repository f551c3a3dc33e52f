"""`batch_at`: makes any training batch of a run again, from the run's `History`."""

import dataclasses
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.dataset import with_partners_of
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import BatchRequest, BatchSampler, EpochSteps
from lightning_lazydata.sampling.history import Conditions, History
from lightning_lazydata.sampling.selection import Selected
from lightning_lazydata.sampling.training import TrainingSamplers
from lightning_lazydata.state import loaders
from lightning_lazydata.state.module_state import ModuleState


def batch_at(state: ModuleState, epoch: int, batch_idx: int, rank: int | None, world: int | None) -> dict[str, Any]:
    """The batch as a dict, with `key`. No other batch is made, and the module's place in its run stays as it is."""
    settings = state.settings
    settings.require_index("train")
    epoch, batch_idx = config.whole_number(epoch, "epoch", 0), config.whole_number(batch_idx, "batch_idx", 0)
    history = _history(state, world)
    own_rank = distributed.rank_and_world(state.epochs.trainer)[0]
    rank = config.whole_number(own_rank if rank is None else rank, "rank", 0, history.conditions.world - 1)
    request = _request(state, history, epoch, batch_idx, rank)

    pipeline = settings.pipeline_in(epoch)
    collator = loaders.make_collator(state, "train", "train", pipeline)
    output = dataclasses.replace(collator.output, as_dict=True, collate_fn=None)
    collator = dataclasses.replace(collator, output=output)
    collator = with_partners_of(
        collator, _selected(state, history, epoch) or Selected(), state.prepared().splits["train"]
    )
    finish = DevicePrefetcher(output, loaders.image_format(state), loaders.batch_stage(state, pipeline), None, False)
    batch = next(finish([Collated(collator.batch(request, finish.image_format, Allocator()), collator.seeds(request))]))
    return {**batch, "key": [collator.samples.index.keys[row] for row in request.rows.tolist()]}


def _history(state: ModuleState, world: int | None) -> History:
    """The history of the module's run, or if it has had none, of the one that it would have on `world` ranks."""
    epochs = state.epochs
    if (history := epochs.history) is None:
        # Under ddp_spawn, the run was in other processes.
        ranks = epochs.owner.trainer.world_size if epochs.owner.trainer else distributed.rank_and_world(None)[1]
        world = config.whole_number(ranks if world is None else world, "world_size")
        return History(Conditions(epochs.seed, world, state.settings.batch_size))
    if history.conditions.part:
        raise ConfigError("A later part of a Combined has no epochs of its own. Call batch_at on the first part.")
    if world not in (None, history.conditions.world):
        raise ConfigError(f"world_size is {world}, but the run had {history.conditions.world}. Leave it out.")
    return history


def _selected(state: ModuleState, history: History, epoch: int) -> Selected | None:
    order = state.epochs.order
    return order.selected if epoch <= history.latest else order.pending or order.selected


def _request(state: ModuleState, history: History, epoch: int, batch_idx: int, rank: int) -> BatchRequest:
    settings, run, order = state.settings, history.conditions, state.epochs.order
    index, rows = state.prepared().samples.index, state.prepared().splits["train"]
    samplers = TrainingSamplers(index, rows, settings.options, settings.sampler, run.batch_size)
    has_run = epoch <= history.latest
    selected = _selected(state, history, epoch)
    if epoch < history.latest and order.pending and order.pending.digest != (selected or Selected()).digest:
        raise _too_early(epoch, history.latest, 0)
    if (epoch, batch_idx) < (history.epoch, history.batch_idx):
        raise _too_early(epoch, history.epoch, history.batch_idx)
    if has_run and run.samples not in (None, samplers.lasting_fingerprint(run.world, selected)):
        raise _changed(epoch, "the training samples, their sampler or what select chose")
    if has_run and run.steps not in (None, loaders.steps_fingerprint(state)):
        raise _changed(epoch, "the pipeline or its schedule")

    sampler = samplers.get(run.world, selected, run.seed, 0 if run.overfits else history.data_epoch(epoch))[0]
    steps = EpochSteps(sampler.size, run.batch_size * run.world, settings.options.drop_last, run.limit)
    config.whole_number(batch_idx, f"In epoch {epoch}, batch_idx", 0, (run.limit or steps.steps) - 1)
    position = history.position(epoch, batch_idx, steps)
    assert position is not None
    samples, repeats = BatchSampler(sampler, steps, run.seed, rank, run.world, run.overfits).samples(position)
    return BatchRequest(rows[samples], repeats, run.seed, position.epoch)


def _too_early(epoch: int, first_epoch: int, first_batch: int) -> ConfigError:
    return ConfigError(
        f"batch_at reaches back to epoch {first_epoch}, batch {first_batch}: to the last select, or the last change of "
        f"the data, pipeline, batch size, seed or ranks. For epoch {epoch}, load a checkpoint from before that."
    )


def _changed(epoch: int, what: str) -> ConfigError:
    return ConfigError(
        f"The batches of epoch {epoch} cannot be made again, since {what} changed after it. Load the run's checkpoint "
        "with the run's own data and arguments."
    )
