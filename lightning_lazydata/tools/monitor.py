"""A callback that tells whether training waits for data."""

import functools
import time
from collections import deque
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.frameworks import Callback

# Lightning's profiler action around each fetch. Timing between batch hooks would also count checkpoints and loggers.
_FETCH = "train_dataloader_next"
_FEWEST_STEPS = 5


class DataMonitor(Callback):
    """Logs `data_wait`, the share of each training step that is spent waiting for its batch, with any loader.

    Args:
        threshold: the share above which it warns, once, that loading is the bottleneck.
        window: how many recent steps the share covers. Workers deliver in bursts, so one step says little.
    """

    def __init__(self, threshold: float = 0.25, window: int = 50) -> None:
        if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
            raise ConfigError(f"DataMonitor.threshold cannot be {threshold!r}. Give a share from 0 to 1, such as 0.25.")
        self._threshold, self._window = threshold, config.whole_number(window, "DataMonitor.window")
        #: For each recent step, the seconds spent waiting and the total seconds.
        self._steps: deque[tuple[float, float]] = deque(maxlen=self._window)
        self._step_began = self._fetch_began = self._waited = 0.0
        self._warm = self._warned = False
        self._profiler: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps.clear()
        self._step_began, self._waited, self._warm = time.perf_counter(), 0.0, False
        profiler = self._profiler = vars(trainer)["profiler"]
        profiler.start = functools.partial(self._start, profiler.start)
        profiler.stop = functools.partial(self._stop, profiler.stop)

    def _start(self, start: Any, action_name: str) -> None:
        start(action_name)
        if action_name.endswith(_FETCH):
            self._fetch_began = time.perf_counter()

    def _stop(self, stop: Any, action_name: str) -> None:
        if action_name.endswith(_FETCH):
            self._waited += time.perf_counter() - self._fetch_began
        stop(action_name)

    def _restart_clock(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Starts timing a new step, so that validation and the time between epochs are not counted."""
        self._step_began, self._waited = time.perf_counter(), 0.0

    on_train_epoch_start = on_validation_end = _restart_clock

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = self._waited, time.perf_counter() - self._step_began
        self._restart_clock(trainer, pl_module)
        # The first step starts the workers, and often compiles the model.
        if self._warm:
            self._steps.append(step)
            pl_module.log("data_wait", torch.tensor(self._share()), on_step=True, on_epoch=False)
            if len(self._steps) == self._window:
                self._warn_if_slow(trainer)
        self._warm = True

    def _share(self) -> float:
        waited, took = map(sum, zip(*self._steps, strict=True))
        return float(waited / took) if took else 0.0

    def _warn_if_slow(self, trainer: Trainer) -> None:
        if not self._warned and trainer.is_global_zero and (share := self._share()) > self._threshold:
            self._warned = True
            warn(
                f"Loading is the bottleneck: the last {len(self._steps)} training steps spent {share:.0%} of their "
                "time waiting for data. To learn why, run `lazydata tune` with this run's overrides."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unpatch_profiler()
        if len(self._steps) >= _FEWEST_STEPS:
            self._warn_if_slow(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unpatch_profiler()

    def _unpatch_profiler(self) -> None:
        if self._profiler is not None:
            vars(self._profiler).pop("start", None)
            vars(self._profiler).pop("stop", None)
            self._profiler = None
