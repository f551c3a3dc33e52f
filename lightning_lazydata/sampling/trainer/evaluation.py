"""Makes metrics count each sample once when the ranks cannot have equal shares."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sampling.trainer.callback import RunCallback


def ignores_repeats(trainer: Trainer | None) -> bool:
    """Whether samples that are repeated at the end of this pass cannot count.

    A `limit_*_batches` below 1.0 ends the pass before them, and a `PredictionWriter` leaves them out.
    """
    if trainer is None or trainer.training or (stage := trainer.state.stage) is None:
        return False
    settings = vars(trainer)
    has_writer = trainer.predicting and any(getattr(one, "drops_repeats", False) for one in settings["callbacks"])
    return bool(has_writer or settings[f"limit_{stage.dataloader_prefix}_batches"] < 1)


@dataclass
class Pass:
    """A pass of an evaluation loader."""

    #: How many steps every rank takes. Some ranks take any later ones alone.
    shared_steps: float = math.inf


class _NoCollectives(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Raises in place of an operation between ranks, which would wait for ever for those that have no batch."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            raise ConfigError(
                "The samples do not divide among the ranks, so only some take this step. But it needs them all, as "
                "all_gather does, or self.log with on_step=True and sync_dist=True. Do that at the epoch's end, or use "
                "a data.eval_batch_size above 1. To have equal steps by repeating or dropping samples, set "
                f"data.accept=[{Check.UNEVEN_RANKS}]."
            )
        return function(*args, **(kwargs or {}))


class ExactMetrics(RunCallback):
    """Corrects the mean of `self.log(..., sync_dist=True)`, and keeps a step that some ranks lack from hanging."""

    def __init__(self) -> None:
        super().__init__()
        self._coming: Pass | None = None
        self._current: Pass | None = None

    def begin_pass(self, trainer: Trainer) -> Pass:
        """For a loader to call before its first batch."""
        if not trainer.training:
            self.put_back()
            step = "_predict_step" if trainer.predicting else "_evaluation_step"
            self.replace(trainer._active_loop, step, self._step, trainer)
        self._coming = Pass()
        return self._coming

    def _step(self, trainer: Trainer, step: Callable[..., None], batch: Any, batch_idx: int, *args: Any) -> None:
        """Takes a step with all of its hooks, from the batch's transfer to the logging of its metrics."""
        if batch_idx == 0:
            self._current, self._coming = self._coming, None
        is_alone = self._current is not None and batch_idx >= self._current.shared_steps
        with _NoCollectives() if is_alone else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            step(batch, batch_idx, *args)
        _count_in_floats(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        # At the epoch's end, an earlier callback may have had the mean computed already.
        _count_in_floats(trainer)


def _count_in_floats(trainer: Trainer) -> None:
    """Lightning averages its count of samples over the ranks as an integer, which rounds it down."""
    for metric in (trainer._results or {}).values():
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.float()
