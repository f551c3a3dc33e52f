"""The rank and device of this process: under a running Trainer, under Fabric or torch.distributed, or alone."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus

T = TypeVar("T")


def running(trainer: Trainer | None) -> Trainer | None:
    """The Trainer, if it is inside fit, validate, test or predict. It stays attached to a DataModule afterwards."""
    return trainer if trainer is not None and trainer.state.status == TrainerStatus.RUNNING else None


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world(trainer: Trainer | None) -> tuple[int, int]:
    if trainer := running(trainer):
        # Under model parallelism, several processes are one rank of the data.
        place: dict[str, Any] = trainer.distributed_sampler_kwargs or {}
        return place.get("rank", 0), place.get("num_replicas", 1)
    return (dist.get_rank(), dist.get_world_size()) if _in_group() else (0, 1)


def ranks_on_node(trainer: Trainer | None) -> int:
    if trainer := running(trainer):
        return trainer.num_devices
    world = dist.get_world_size() if _in_group() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(world, torch.cuda.device_count() or world))


def from_rank_zero(trainer: Trainer | None, value: T) -> T:
    """Rank 0's value. Every rank must call this at the same point."""
    if trainer := running(trainer):
        return trainer.strategy.broadcast(value)
    values = [value]
    if _in_group():
        dist.broadcast_object_list(values)
    return values[0]


def accelerator(trainer: Trainer | None) -> torch.device | None:
    """The device to finish images on. XLA feeds its devices through a loader of its own."""
    device = trainer.strategy.root_device if trainer is not None and running(trainer) else None
    return device if device is not None and device.type not in ("cpu", "xla") else None
