"""A fast, cached, exactly resumable DataModule for PyTorch Lightning.

Names are imported on first use: Hydra imports this package to find its configs, and `--help` must not wait for torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Otherwise importing albumentations asks the network for a newer version, in every spawned worker too.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

if TYPE_CHECKING:
    from lightning_lazydata.combined import Combined as Combined
    from lightning_lazydata.datamodule import LazyDataModule as LazyDataModule
    from lightning_lazydata.errors import LazyDataError as LazyDataError
    from lightning_lazydata.errors import LazyDataWarning as LazyDataWarning
    from lightning_lazydata.libraries.volume_steps import IntensityWindow as IntensityWindow
    from lightning_lazydata.libraries.volume_steps import Resample as Resample
    from lightning_lazydata.pipeline.pipeline import Pipeline as Pipeline
    from lightning_lazydata.pipeline.tokenize import Tokenize as Tokenize
    from lightning_lazydata.pipeline.views import Views as Views
    from lightning_lazydata.predictions.writer import PredictionWriter as PredictionWriter
    from lightning_lazydata.tools.monitor import DataMonitor as DataMonitor

_HOMES = {
    "Combined": "combined",
    "DataMonitor": "tools.monitor",
    "IntensityWindow": "libraries.volume_steps",
    "LazyDataError": "errors",
    "LazyDataModule": "datamodule",
    "LazyDataWarning": "errors",
    "Pipeline": "pipeline.pipeline",
    "PredictionWriter": "predictions.writer",
    "Resample": "libraries.volume_steps",
    "Tokenize": "pipeline.tokenize",
    "Views": "pipeline.views",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
