"""A sample is a dict of fields, and these are its helpers. `fields.py` gives each field a kind.

`image` is height x width x channels, also when it is grey; `mask` is height x width. `boxes` are rows of
x0, y0, x1, y1 in pixels, and `keypoints` holds, for each box, rows of x, y and visibility.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

Array = npt.NDArray[Any]
Sample = dict[str, Any]

# From an image's height and width, the height, width and interpolation that it is about to be resized to.
ResizePlan = Callable[[int, int], tuple[int, int, int]]


@dataclass(frozen=True)
class Encoded(ABC):
    """A field as its file holds it. It identifies the content, and is decoded only if the cache lacks the result."""

    data: bytes

    @abstractmethod
    def decode(self, resize: ResizePlan | None = None) -> Array:
        """Raises UnreadableError for bad data. Given `resize`, it may return the image already resized."""

    @abstractmethod
    def signature(self) -> str:
        """What the digest holds besides the bytes. Caches are filed by it, so its wording may never change."""


class LazyImage(NamedTuple):
    """A cached image that is not decoded yet. Its shape and dtype are known, which is all that a plan needs."""

    shape: tuple[int, ...]
    dtype: Any
    stored: Array
    decode: Callable[[Array], Array]


def with_channels(image: Array) -> Array:
    return image[:, :, None] if image.ndim == 2 else image


def digest(sample: Sample) -> bytes:
    """16 bytes that identify what a source read, wherever it was read from."""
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
    """The array's bytes in C order, with no copy where they already lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def same(first: Sample, second: Sample, tolerance: float = 0.0) -> bool:
    """Whether two samples hold equal arrays. Floats may differ by the tolerance, or by less in a faint array."""

    def equal(one: Array, other: Array) -> bool:
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        if one.dtype.kind == "f":
            scale = min(1.0, float(np.abs(other).max(initial=0, where=np.isfinite(other))))
            return bool(np.allclose(one, other, rtol=tolerance, atol=tolerance * scale, equal_nan=True))
        return bool(np.array_equal(one, other))

    return first.keys() == second.keys() and all(equal(np.asarray(first[k]), np.asarray(second[k])) for k in first)


#: Fields that have a row for each of the sample's `boxes`, and follow them through crops.
BOX_FIELDS = ("labels", "box_ids", "iscrowd", "keypoints")


def keep_boxes(sample: Sample, boxes: Array, rows: Array) -> Sample:
    """The sample with new boxes, which came from these rows of its old ones. Those with no area are dropped."""
    height, width = sample["image"].shape[:2]
    boxes = np.clip(boxes, 0, [width, height, width, height]).astype(np.float32)
    solid = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return {**sample, "boxes": boxes[solid], **{f: sample[f][rows[solid]] for f in BOX_FIELDS if f in sample}}


def mask_dtype(dtype: Any, fills: Iterable[Any]) -> Any:
    """A dtype for a mask that also holds the values it may be padded with: in uint8, -100 would become a class."""
    dtype = np.dtype(np.uint8 if dtype == np.bool_ else dtype)
    if dtype.kind == "f":
        return dtype
    limits = np.iinfo(dtype)
    fits = all(limits.min <= fill <= limits.max for fill in fills if isinstance(fill, int | float))
    return dtype if fits else np.dtype(np.int32)


def move_keypoints(sample: Sample, points: Array) -> Array:
    """The sample's keypoints at new places. Those that left the image become (0, 0, 0), as COCO marks the absent."""
    height, width = sample["image"].shape[:2]
    keypoints = np.array(sample["keypoints"], np.float32)
    keypoints[..., :2] = points.reshape(keypoints[..., :2].shape)
    inside = ((keypoints[..., :2] > -1) & (keypoints[..., :2] < (width, height))).all(axis=-1)
    keypoints[..., :2] = keypoints[..., :2].clip(0)
    keypoints[~inside | (keypoints[..., 2] == 0)] = 0
    return keypoints
