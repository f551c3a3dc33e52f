"""Pads the token fields of a batch to its longest sample."""

from typing import Any

import numpy as np
import torch

from lightning_lazydata.loading.buffers import Memory
from lightning_lazydata.sample import Sample

# What the losses of torch and of Hugging Face models pass over.
_IGNORED = -100
_ROWS = np.ndarray, torch.Tensor, list


def token_fields(samples: list[Sample]) -> list[str]:
    """`input_ids`, and each further field that has a value for every token of every sample."""

    def fits(row: Any, ids: Any) -> bool:
        return isinstance(row, _ROWS) and getattr(row, "ndim", 1) == 1 and len(row) == len(ids)

    names = (name for name in samples[0] if name not in ("image", "label", "features"))
    return [name for name in names if all(fits(sample.get(name), sample["input_ids"]) for sample in samples)]


def padded(samples: list[Sample], pad_id: int, memory: Memory) -> dict[str, torch.Tensor]:
    """The token fields that hold numbers, and `attention_mask`."""
    lengths = [len(sample["input_ids"]) for sample in samples]
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    fields = {}
    for name in token_fields(samples):
        rows = [sample[name] for sample in samples]
        # An empty list has no dtype of its own.
        values = np.concatenate([row for row in rows if len(row)] or [np.arange(0)])
        if values.dtype.kind in "biuf":
            fields[name] = memory.empty(mask.shape, values.dtype if values.dtype.kind == "f" else np.int64)
            fields[name][...] = {"input_ids": pad_id, "labels": _IGNORED}.get(name, 0)
            fields[name][mask] = values
    fields.setdefault("attention_mask", mask.astype(np.int64))
    return {name: torch.from_numpy(array) for name, array in fields.items()}
