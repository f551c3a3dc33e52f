"""A sample is a dict of fields, and these are its helpers. `kinds.py` gives each field a kind.

`image` is height x width x channels, also when it is grey; `mask` is height x width. `boxes` are rows of
x0, y0, x1, y1 in pixels, and `masks` has a plane for each. `keypoints` holds, for each box or for the whole image, rows
of x, y and perhaps visibility. A volume or a clip has one more axis in front: see `frames.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from lightning_lazydata.errors import ConfigError

Array = npt.NDArray[Any]
Sample = dict[str, Any]

#: What an error about an array with too many axes for an image ends with.
DECLARE_STACK = "for a scan or a video, set data.kinds={image: volume} or {image: clip}"

# Arrays are compared in parts of about so many values, since one may be a whole video.
_COMPARED_AT_ONCE = 1 << 22

# Maps an image's height and width to the height, width and interpolation of the resize that comes next.
ResizePlan = Callable[[int, int], tuple[int, int, int]]


@dataclass(frozen=True)
class Encoded(ABC):
    """A field's undecoded bytes, such as a JPEG file. They are hashed, and decoded only on a cache miss."""

    data: bytes

    @abstractmethod
    def decode(self, resize: ResizePlan | None = None) -> Array:
        """Decodes the data, or raises UnreadableError. Given `resize`, it may return the image already resized."""

    @abstractmethod
    def signature(self) -> str:
        """Text that is hashed with the bytes, such as decoding options. Caches are keyed by it: never reword it."""


class PartnerList(list[Any]):
    """The other samples that the collator has added to a sample for a step such as Mosaic, and takes out again."""


class LazyImage(NamedTuple):
    """A cached image that is not decoded yet. Its shape and dtype are known, which is all that drawing ops needs."""

    shape: tuple[int, ...]
    dtype: Any
    stored: Array
    decode: Callable[[Array], Array]


def with_channels(image: Array, axes: int = 2) -> Array:
    """The array with a last axis for channels, if it has only its spatial `axes`."""
    return image[..., None] if image.ndim == axes else image


def scale_of(array: Array, size: Sequence[int]) -> int:
    """How many times as high and wide as an image of this size the array is, or 0 if that is no whole number."""
    scale = array.shape[0] // size[0]
    return int(scale) if array.shape[:2] == (scale * size[0], scale * size[1]) else 0


def without_remainder(array: Array, size: Sequence[int]) -> Array:
    """A map cut to a whole multiple of the image's size, as 101 rows to 100 beside an image that was halved to 50."""
    scale = array.shape[0] // size[0]
    rows, columns = scale * size[0], scale * size[1]
    is_over = 0 <= array.shape[0] - rows < scale and 0 <= array.shape[1] - columns < scale
    return array[:rows, :columns] if is_over else array


def digest(sample: Sample) -> bytes:
    """A 16-byte hash of a sample's content, which does not depend on where it was read from."""
    hasher = xxhash.xxh3_128()
    content: bytes | Array
    for name, value in sorted(sample.items()):
        if isinstance(value, Encoded):
            form, content = value.signature(), value.data
        else:
            array = np.asarray(value)
            form, content = f"{array.dtype.str} {array.shape}", as_bytes(array)
        hasher.update(f"{name} {form} {len(content)}".encode())
        hasher.update(memoryview(content))  # type: ignore[arg-type]
    return hasher.digest()


def size_of(sample: Sample) -> int:
    values = (value.data if isinstance(value, Encoded) else value for value in sample.values())
    return sum(len(value) if isinstance(value, bytes | str) else np.asarray(value).nbytes for value in values)


def as_bytes(array: Array) -> Array:
    """The array's bytes in C order. A contiguous array is not copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def same(first: Sample, second: Sample, tolerance: float = 0.0) -> bool:
    """Whether two samples hold equal arrays. Floats may differ by `tolerance`, scaled down if all are below 1."""
    return first.keys() == second.keys() and all(
        _equal(np.asarray(first[name]), np.asarray(second[name]), tolerance) for name in first
    )


def _equal(one: Array, other: Array, tolerance: float) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    parts = one.size // _COMPARED_AT_ONCE + 1
    pairs = list(zip(*(np.array_split(np.atleast_1d(array), parts) for array in (one, other)), strict=True))
    if one.dtype.kind != "f":
        return all(np.array_equal(*pair) for pair in pairs)
    scale = min(1.0, max(float(np.abs(part).max(initial=0, where=np.isfinite(part))) for _, part in pairs))
    return all(np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True) for a, b in pairs)


#: Fields that have a row for each of the sample's `boxes`, and follow them through crops.
BOX_FIELDS = ("labels", "box_ids", "iscrowd", "box_area", "keypoints", "masks")


# Where a crop ends at a box's edge, rounding may leave less of the box than this many pixels.
_THINNEST_BOX = 2**-7


def has_area(sides: Array) -> Array:
    """Which boxes are more than slivers, given a row with the lengths of the sides of each."""
    return np.asarray((sides > _THINNEST_BOX).all(axis=1))


def box_rows(sample: Sample, rows: Array) -> Sample:
    """The sample with only these of its boxes, and their rows of the other fields."""
    return sample | {name: sample[name][rows] for name in ("boxes", *BOX_FIELDS) if name in sample}


def keep_boxes(sample: Sample, boxes: Array, rows: Array) -> Sample:
    """The sample with new boxes, clipped to the image, less empty ones. `rows` gives each one's old position."""
    height, width = sample["image"].shape[:2]
    boxes = np.clip(boxes, 0, [width, height, width, height]).astype(np.float32)
    kept = has_area(boxes[:, 2:] - boxes[:, :2])
    return box_rows(sample, rows[kept]) | {"boxes": boxes[kept]}


# The dtypes of masks that OpenCV cannot warp, and what they are widened to.
_FOR_OPENCV = {np.bool_: np.uint8, np.uint32: np.int64, np.uint64: np.int64, np.float16: np.float32}


def mask_dtype(dtype: Any, fills: Iterable[Any]) -> Any:
    """A dtype for a mask that also holds the values it may be padded with: in uint8, -100 would become a class."""
    dtype = np.dtype(_FOR_OPENCV.get(np.dtype(dtype).type, dtype))
    if dtype.kind == "f":
        return dtype
    limits = np.iinfo(dtype)
    fits = all(limits.min <= fill <= limits.max for fill in fills if isinstance(fill, int | float))
    return dtype if fits else np.dtype(np.int32)


# A keypoint that is so near to the image's far edge, as a share of its size, counts as lying on it.
_EDGE_SHARE = 0.005


def move_keypoints(keypoints: Array, points: Array, before: Any, after: Any) -> Array:
    """The keypoints with the x and y of `points`. `before` and `after` are the image's height and width.

    Those outside the image become (0, 0, 0), COCO's mark for absent. Without a visibility, they stay where they are.
    """
    moved = np.array(keypoints, np.float32)
    moved[..., :2] = points.reshape(moved[..., :2].shape)
    if moved.shape[-1] == 2:
        return moved
    old, new, before, after = keypoints[..., :2], moved[..., :2], np.flip(before, -1), np.flip(after, -1)
    inside = ((new > -1) & (new < after)).all(axis=-1)
    # A flip takes a point on the far edge to -1, and a resize that rounds the image's size up to half a pixel past it.
    was_on_edge = (before - old <= _EDGE_SHARE * before).any(axis=-1)
    inside |= was_on_edge & ((new >= -1) & (new <= after + 0.5)).all(axis=-1)
    moved[..., :2] = new.clip(0, after)
    moved[~inside | (moved[..., 2] == 0)] = 0
    return moved


def mirror_keypoints(keypoints: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """The keypoints of a mirrored image, in which each left one has become a right one."""
    order, sides = np.arange(keypoints.shape[-2]), np.array(pairs)
    if not keypoints.size:
        return keypoints
    if sides.max() >= len(order):
        raise ConfigError(f"data.flip_pairs has {sides.max()}, but there are {len(order)} keypoints. Count from 0.")
    order[sides] = sides[:, ::-1]
    return keypoints[..., order, :]
