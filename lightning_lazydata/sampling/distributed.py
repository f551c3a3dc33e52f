"""The rank and device of this process: under a running Trainer, under Fabric or torch.distributed, or alone."""

import base64
import os
import pickle
import traceback
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from lightning_lazydata import frameworks

T = TypeVar("T")

# Lightning promises these hooks a batch on the CPU.
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
_TRAINER_MODULES = {trainer.__module__ for trainer in frameworks.TRAINERS}


def running(trainer: Trainer | None) -> Trainer | None:
    """The Trainer, if it is inside fit, validate, test or predict. It stays attached to a DataModule afterwards."""
    return trainer if trainer is not None and trainer.state.status == TrainerStatus.RUNNING else None


def calling_trainer() -> Trainer | None:
    """The Trainer whose run is calling this code. A module is not attached to one that was given only its loaders."""
    for frame, _ in traceback.walk_stack(None):
        owner = frame.f_locals.get("self") if frame.f_globals.get("__name__") in _TRAINER_MODULES else None
        if isinstance(owner, frameworks.TRAINERS):
            return cast(Trainer, owner)
    return None


def input_dtype(trainer: Trainer | None) -> torch.dtype:
    """What a batch's floats are cast to, as under `bf16-true`: by the Trainer, or by a Fabric of the calling code."""
    variables = (value for frame, _ in traceback.walk_stack(None) for value in list(frame.f_locals.values()))
    fabrics = (value for value in variables if issubclass(type(value), frameworks.FABRICS))
    runner, floats = trainer or next(fabrics, None), torch.zeros(1)
    if runner is None:
        return floats.dtype
    precision = trainer.precision_plugin if trainer else cast(Any, runner.strategy).precision
    return cast(torch.dtype, precision.convert_input(floats).dtype)


def fit_epoch() -> int:
    """The epoch of the fit that is calling this code, or 0."""
    trainer = calling_trainer()
    return trainer.current_epoch if trainer and trainer.state.fn == TrainerFn.FITTING else 0


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world(trainer: Trainer | None) -> tuple[int, int]:
    """This process's rank of the data, and their count. Under tensor parallelism, several processes are one rank."""
    if trainer := running(trainer):
        place: dict[str, Any] = trainer.distributed_sampler_kwargs or {}
        return place.get("rank", 0), place.get("num_replicas", 1)
    if not _in_group():
        return 0, 1
    # Fabric tells a loader nothing of its device mesh, but torch names the mesh's groups after its dimensions.
    groups = reversed(dist.distributed_c10d._world.pg_map)  # noqa: SLF001
    group = next((group for group in groups if group.group_desc == "mesh_data_parallel"), None)
    return dist.get_rank(group), dist.get_world_size(group)


def processes(trainer: Trainer | None) -> int:
    """How many processes work together."""
    if trainer := running(trainer):
        return trainer.world_size
    return dist.get_world_size() if _in_group() else 1


def shards_model(trainer: Trainer) -> bool:
    """Whether each rank holds a part of the model, so that every forward pass needs all of them."""
    return isinstance(trainer.strategy, frameworks.SHARDING_STRATEGIES)


def ranks_on_node(trainer: Trainer | None) -> int:
    if trainer := running(trainer):
        return trainer.num_devices
    world = processes(None)
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(world, torch.cuda.device_count() or world))


def from_rank_zero(trainer: Trainer | None, value: T) -> T:
    """Rank 0's value. Every rank must call this at the same point."""
    if trainer := running(trainer):
        # XLA's broadcast unpickles only plain values, and needs one of the same size from every rank.
        text = base64.b64encode(pickle.dumps(value)).decode() if trainer.is_global_zero else ""
        length = int(trainer.strategy.broadcast(f"{len(text):020}"))
        text = trainer.strategy.broadcast(text.ljust(length))
        return value if trainer.is_global_zero else cast(T, pickle.loads(base64.b64decode(text)))
    values = [value]
    if _in_group():
        dist.broadcast_object_list(values)
    return values[0]


def from_node_leader(trainer: Trainer, value: T) -> T | None:
    """The value of this node's first rank, or None without torch.distributed. Every rank must call this."""
    if not _in_group():
        return None
    offers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(offers, {} if trainer.local_rank else {trainer.node_rank: value})
    return next((offer[trainer.node_rank] for offer in offers if trainer.node_rank in offer), None)


def accelerator(trainer: Trainer | None) -> torch.device | None:
    """The Trainer's device, unless it is the CPU. XLA feeds its devices through a loader of its own."""
    device = trainer.strategy.root_device if trainer is not None and running(trainer) else None
    return device if device is not None and device.type not in ("cpu", "xla") else None


def transfer_hook(trainer: Trainer | None) -> str | None:
    """The name of a hook, of the model or the DataModule, that has to get each batch on the CPU."""
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None)) if trainer else ()
    return next((hook for hook in _TRANSFER_HOOKS for owner in owners if frameworks.overrides(owner, hook)), None)
