"""Where the windows of a sample lie: `Grid` for the `patches` argument, and `Clip`, a window along time, for `clip`."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import DECLARE_STACK, Array, Sample
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.ops.annotations import StepEnd, fit_boxes_to_masks
from lightning_lazydata.ops.apply import apply
from lightning_lazydata.ops.geometry import Border, Crop, Pad, Size

DEFAULT_FRAMES, _MOST_FRAMES = 16, 100_000


@dataclass(frozen=True)
class Grid:
    """The size and stride of the windows, each with a number for every axis that is cut."""

    size: Size
    stride: Size
    #: The share of training windows that are centred on a labelled pixel, and where the counts of those are kept.
    foreground: float = 0
    derived: DerivedFiles | None = None
    argument: ClassVar[str] = "patches"
    #: Whether an epoch takes one window of a training sample, and not as many as its grid has.
    trains_on_one: ClassVar[bool] = False

    @classmethod
    def parse(cls, spec: Any, axes: int = 2, derived: DerivedFiles | None = None) -> Self:
        def sides(value: Any, where: str) -> Size:
            if len(given := value if isinstance(value, list | tuple) else [value] * axes) != axes:
                form = "[height, width]" if axes == 2 else "[depth, height, width]"
                form += f"; {DECLARE_STACK}" if len(given) == 3 else ""
                raise ConfigError(f"{where} cannot be {value!r} for these samples. Give a whole number or {form}.")
            return tuple(config.whole_number(side, where) for side in given)

        spec = spec if isinstance(spec, dict) else {"size": spec}
        config.check_keys(spec, ("size", "stride", "foreground"), "data.patches")
        size = sides(spec.get("size"), "data.patches.size")
        stride = size if spec.get("stride") is None else sides(spec["stride"], "data.patches.stride")
        share = 0 if spec.get("foreground") is None else spec["foreground"]
        if isinstance(share, bool) or not (isinstance(share, int | float) and 0 <= share <= 1):
            raise ConfigError(f"data.patches.foreground cannot be {share!r}. Give a share from 0 to 1, such as 0.5.")
        return cls(size, stride, share, derived)

    @staticmethod
    def has_depth(spec: Any) -> bool:
        size = spec.get("size") if isinstance(spec, dict) else spec
        return isinstance(size, list | tuple) and len(size) == 3

    def last_corner(self, shape: Size) -> Size:
        """The furthest that a window may start along each axis."""
        return tuple(max(0, length - size) for length, size in zip(shape, self.size, strict=False))

    def is_too_small(self, shape: Size) -> bool:
        """Whether an image is smaller than a window. A scan never is: many are thinner than a patch, and are padded."""
        return len(self.size) == 2 and (shape[0] < self.size[0] or shape[1] < self.size[1])

    def corners(self, shape: Size, key: str) -> Array:
        """The top and left of each window. The last of a row or column moves in, to end at the image's edge."""
        if self.is_too_small(shape):
            raise ConfigError(
                f"{key} is {shape[0]}x{shape[1]}, smaller than data.patches. Lower the size, or add PadIfNeeded to "
                "data.pipeline.fixed."
            )
        axes = zip(self.last_corner(shape), self.stride, strict=True)
        return np.array(list(itertools.product(*([*range(0, last, stride), last] for last, stride in axes))), np.int32)

    def cut(self, sample: Sample, corner: Size, schema: Schema) -> Sample:
        """The window at this corner. Where it is larger than a volume, it is padded."""
        kept = tuple(map(min, self.size, sample["image"].shape))
        lacking, border = tuple(map(operator.sub, self.size, kept)), Border(mask=schema.ignore_index or 0)
        pads = [Pad((0,) * len(kept), lacking, border)] if any(lacking) else []
        return fit_boxes_to_masks(sample, apply([Crop(corner, kept), *pads, StepEnd()], sample, schema), warped=False)

    def repeats(self, corner: Size, shape: Size) -> list[Any]:
        """For each axis, an index of the part of this window that an earlier window has too."""
        axes = zip(corner, self.size, self.stride, strict=True)
        return [slice(max(0, size - 1 - (start - 1) % stride) if start else 0) for start, size, stride in axes]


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
    def of(cls, spec: Any) -> Self:
        spec = spec if isinstance(spec, dict) else {"frames": spec}
        config.check_keys(spec, ("frames", "stride", "eval_clips"), "data.clip")
        given = {
            name: config.whole_number(value, f"data.clip.{name}", 1, _MOST_FRAMES)
            for name, value in spec.items()
            if value is not None
        }
        frames, step = given.get("frames", DEFAULT_FRAMES), given.get("stride", 1)
        return cls(((frames - 1) * step + 1,), (frames * step,), step=step, count=given.get("eval_clips"))

    def corners(self, shape: Size, key: str) -> Array:
        """The first frame of each clip. They are evenly spaced from start to end, and a single one is in the middle."""
        (last,), count = self.last_corner(shape), self.count or -(-shape[0] // self.stride[0])
        starts = np.linspace(0, last, count).round() if count > 1 else [last // 2]
        return np.unique(np.asarray(starts, np.int32))[:, None]

    def frames(self, start: Any, length: int) -> Array:
        """The numbers of a clip's frames, or for a column of starts a row for each. A short video repeats its last."""
        return np.asarray(np.minimum(start + np.arange(0, self.size[0], self.step), length - 1))

    def cut(self, sample: Sample, corner: Size, schema: Schema) -> Sample:
        start, end, length = corner[0], corner[0] + self.size[0], len(sample["image"])
        # A slice gives a view.
        frames = slice(start, end, self.step) if end <= length else self.frames(start, length)
        return sample | {name: sample[name][frames] for name in schema.motions(sample)}

    def repeats(self, corner: Size, shape: Size) -> list[Any]:
        (start,), starts = corner, self.corners(shape, "")
        overlapping = starts[(starts < start) & (starts > start - self.size[0])]
        own, earlier = self.frames(start, shape[0]), self.frames(overlapping[:, None], shape[0])
        return [np.isin(own, earlier) | (np.diff(own, prepend=-1) == 0)]
