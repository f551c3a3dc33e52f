"""The DataModule's arguments for its loaders, and the number of workers that `auto` gives."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_lazydata import config, system
from lightning_lazydata.batching.device.decoding import refusal
from lightning_lazydata.errors import ConfigError, warn

_MOST_AUTO_WORKERS = 16
_FORKED_WORKER_BYTES = 50 << 20


@dataclass
class LoaderOptions(system.CloudPickleMixin):
    """The loaders' options. Each is the `LazyDataModule` argument of the same name."""

    num_workers: int | str
    shuffle: bool | str
    drop_last: bool
    group_by_length: bool
    balance: str | None
    samples_per_epoch: int | None
    as_dict: bool
    channels_last: bool
    decode: str
    local_cache_dir: Path | None
    collate_fn: Callable[[list[Any]], Any] | None
    pin_memory: bool | None
    persistent_workers: bool
    prefetch_factor: int
    timeout: float
    multiprocessing_context: Any
    worker_init_fn: Callable[[int], None] | None

    def __post_init__(self) -> None:
        for name in ("persistent_workers", "prefetch_factor"):
            if getattr(self, name) is None:
                setattr(self, name, config.DEFAULTS[name])
        for name in ("drop_last", "group_by_length", "as_dict", "channels_last", "persistent_workers"):
            config.flag(getattr(self, name), f"data.{name}")
        for name in ("collate_fn", "worker_init_fn"):
            setattr(self, name, config.function(getattr(self, name), f"data.{name}"))
        config.one_of(self.shuffle, (True, False, "shards"), "data.shuffle")
        if config.one_of(self.decode, ("workers", "device"), "data.decode") == "device" and self.collate_fn:
            raise refusal("cannot give images to a collate_fn, which runs in a worker", "Leave that out")
        if self.local_cache_dir is not None:
            self.local_cache_dir = config.absolute(self.local_cache_dir, "data.local_cache_dir")
        config.one_of(self.pin_memory, (None, True, False), "data.pin_memory")
        config.whole_number(self.prefetch_factor, "data.prefetch_factor")
        if self.num_workers != "auto":
            self.num_workers = config.whole_number(self.num_workers, "data.num_workers (auto, or a count)", 0)
        if self.samples_per_epoch is not None:
            self.samples_per_epoch = config.whole_number(self.samples_per_epoch, "data.samples_per_epoch")
        if not isinstance(self.balance, str | None):
            raise ConfigError(
                f"data.balance cannot be a {type(self.balance).__name__}. Give 'classes', or the name of a field of "
                "weights. For an array of weights, call dm.select(weights=...)."
            )
        if not isinstance(self.timeout, numbers.Real) or self.timeout < 0:
            raise ConfigError(f"data.timeout cannot be {self.timeout!r}. Give seconds, or 0 for none.")
        if isinstance(self.multiprocessing_context, str):
            methods = torch.multiprocessing.get_all_start_methods()
            config.one_of(self.multiprocessing_context, methods, "data.multiprocessing_context")

    def workers(self, steps: int, batch_bytes: Callable[[], int], ranks_on_node: int) -> int:
        """The number of workers for a pass of so many steps: the given one, or for `auto`, what the machine allows."""
        if isinstance(self.num_workers, int):
            if self.num_workers and not system.can_start_workers():
                warn(
                    f"data.num_workers={self.num_workers} is not used: workers cannot start in a daemon process, "
                    "or on Linux without /dev/shm. Batches are the same, but made in this process."
                )
                return 0
            return system.allowed_workers(self.num_workers)
        if steps < 2 or not system.can_start_workers():
            return 0
        forked = system.process_context(self.multiprocessing_context).get_start_method() == "fork"
        idle = _FORKED_WORKER_BYTES if forked else system.SPAWNED_WORKER_BYTES
        each = idle + (self.prefetch_factor + 2) * batch_bytes()
        # A quarter of the memory for each of the training and validation loaders leaves half for the model.
        affordable = system.usable_memory() // (4 * each * ranks_on_node)
        return max(1, min(system.cpus_for_each(ranks_on_node), affordable, steps, _MOST_AUTO_WORKERS))

    def for_dataloader(self, workers: int) -> dict[str, Any]:
        """The options as DataLoader's arguments, less those that it refuses when there are no workers."""
        names = ("persistent_workers", "prefetch_factor", "timeout", "multiprocessing_context", "worker_init_fn")
        needing_workers = {name: getattr(self, name) for name in names} if workers else {}
        return {"num_workers": workers, "pin_memory": bool(self.pin_memory), **needing_workers}

    def pins(self, device: torch.device | None) -> bool:
        if self.pin_memory is None:
            return device is not None and device.type == "cuda"
        return self.pin_memory and torch.cuda.is_available()
