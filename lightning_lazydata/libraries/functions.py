"""Calls a step that is a function of the sample dict."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.fields.frames import is_stack
from lightning_lazydata.fields.kinds import Schema, with_channel_axes
from lightning_lazydata.fields.sample import BOX_FIELDS, Sample, with_channels
from lightning_lazydata.ops.replay import Replay


class FunctionCall(NamedTuple):
    """Gives the function copies of the sample's arrays, and checks the form of what it returns."""

    function: Callable[[Sample], Any]
    schema: Schema

    def __call__(self, sample: Sample, replays: list[Replay] | None = None, forced: bool = False) -> Sample:
        # The function may write to what it gets, which could be the memory-mapped cache or the user's own array.
        result = self.function(
            {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in sample.items()}
        )
        if not isinstance(result, dict):
            raise TypeError(f"it returned {type(result).__name__}, but a function must return the sample dict")
        # In `fixed`, a clip comes a frame at a time.
        image, axes = result.get("image"), self.schema.axes if is_stack(sample) else 2
        if isinstance(image, list | tuple):
            result["image"] = [with_channels(np.asarray(view), axes) for view in image]
        elif image is not None:
            result["image"] = with_channels(np.asarray(image), axes)
        if "affine" in sample and self.schema.image_kind == "volume":
            result["affine"] = np.asarray(result.get("affine", sample["affine"]), np.float64)
        result = with_channel_axes(result, self.schema, axes)
        if uneven := [
            f for f in BOX_FIELDS if "boxes" in result and f in result and len(result[f]) != len(result["boxes"])
        ]:
            raise ValueError(f"it left {uneven[0]!r} with another length than the boxes; keep the same rows of both")
        return result
