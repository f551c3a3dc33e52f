"""`Clip`, the `clip` argument. A clip is a patch along time, so `patches.py` makes the clips of videos into samples."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.samples.patches import Grid

DEFAULT_FRAMES = 16
_MOST = 100_000


@dataclass(frozen=True)
class Clip(Grid):
    """Windows along time. Their `size` is the span from a clip's first frame to its last."""

    #: A clip takes every `step`-th frame of its span.
    step: int = 1
    #: How many clips evaluation takes of a video. By default, as many as cover it.
    count: int | None = None
    argument = "clip"
    trains_on_one = True

    @classmethod
    def parse(cls, spec: Any, axes: int = 1) -> Self:
        spec = spec if isinstance(spec, dict) else {"frames": spec}
        config.check_keys(spec, ("frames", "stride", "eval_clips"), "data.clip")
        given = {
            name: config.whole_number(value, f"data.clip.{name}", 1, _MOST)
            for name, value in spec.items()
            if value is not None
        }
        frames, step = given.get("frames", DEFAULT_FRAMES), given.get("stride", 1)
        return cls(((frames - 1) * step + 1,), (frames * step,), step=step, count=given.get("eval_clips"))

    def corners(self, shape: tuple[int, ...], key: str) -> Array:
        """The first frame of each clip. They are evenly spaced from start to end, and a single one is in the middle."""
        (last,), count = self.last_corner(shape), self.count or -(-shape[0] // self.stride[0])
        starts = np.linspace(0, last, count).round() if count > 1 else [last // 2]
        return np.unique(np.asarray(starts, np.int32))[:, None]

    def repeated(self, corner: Size) -> list[int]:
        """Clips are scored whole, also where they overlap."""
        return []

    def cut(self, sample: Sample, corner: Size, schema: Schema) -> Sample:
        """The clip that starts at this frame. Past the video's end, its last frame is repeated."""
        start, end, length = corner[0], corner[0] + self.size[0], len(sample["image"])
        frames = slice(start, end, self.step) if end <= length else np.arange(start, end, self.step).clip(0, length - 1)
        return sample | {name: sample[name][frames] for name in schema.motions(sample)}
