"""Compares two records of one sample, so that rounding differences between CPUs do not rebuild the cache.

OpenCV's cubic resize, for one, rounds a few pixels in a hundred the other way on another kind of CPU. Later steps and
the codec may enlarge that. So the allowance is measured: it is how much the record changes when half of the input's
values go up by one level.
"""

import platform

import cv2
import numpy as np
import torch
import xxhash

from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.fields.sample import Array, Sample, same
from lightning_lazydata.index.index import Index
from lightning_lazydata.storage.base import Record

#: How far floats may differ when a record is made again for comparison.
TOLERANCE = 1e-3
# Another CPU's mean and largest difference, as multiples of those from raising half of the input's values by a level.
_MEAN, _LARGEST = 0.9, 4.0
# A resize that rounds may take a keypoint that lies so far across its image to the edge.
_AT_EDGE = 0.995


def cpu_fingerprint() -> str:
    """A hash that is the same on machines that round pixels in the same way."""
    pattern = (np.arange(16 * 16 * 3, dtype=np.float32) ** 2 % 251).reshape(16, 16, 3)
    hasher = xxhash.xxh3_64(f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}".encode())
    for image in (pattern, pattern.astype(np.uint8)):
        hasher.update(cv2.resize(image, (37, 29), interpolation=cv2.INTER_CUBIC).tobytes())
    return hasher.hexdigest()


def row_at_edge(index: Index) -> list[int]:
    """The row with the keypoint nearest to the right or bottom edge, if one is on it. Older caches have lost it."""
    if (points := index.columns.get("_keypoints")) is None or not points.values.size:
        return []
    rows = np.repeat(np.arange(len(index)), np.diff(points.offsets))
    # The size is 0 where the points are fractions already.
    fractions = points.values[..., :2].max(axis=1) / np.maximum(index.columns["_size"][rows], 1)
    return [int(rows[fractions.max(axis=1).argmax()])] if fractions.max() > _AT_EDGE else []


def agrees(preprocessor: Preprocessor, raw: Sample, ours: Record, theirs: Record, their_cpu: str | None) -> bool:
    """Whether two records of `raw` are equal. Rounding may differ, unless `their_cpu` is this kind of CPU."""
    # Decoded, since the same pixels can be encoded in other bytes, as a JPEG with and without tiles is.
    here, there = (preprocessor.codec.to_sample(dict(record)) for record in (ours, theirs))
    if same(here, there, TOLERANCE):
        return True
    if their_cpu == cpu_fingerprint() or ours.keys() != theirs.keys():
        return False
    decoded = preprocessor.decode(raw)
    if not hasattr(decoded.get("image"), "dtype") or decoded["image"].dtype.kind not in "iu":
        return False
    image = decoded["image"]
    raised = np.random.default_rng(0).integers(0, 2, image.shape, bool)
    nudged = np.where(image == np.iinfo(image.dtype).max, image - raised, image + raised)
    moved = preprocessor.codec.to_sample(preprocessor.encode(preprocessor.transform({**decoded, "image": nudged})))
    return all(
        same({name: value}, {name: there[name]}, TOLERANCE) or _is_within(value, there[name], moved.get(name))
        for name, value in here.items()
    )


def _is_within(ours: Array, theirs: Array, moved: Array | None) -> bool:
    if moved is None or ours.dtype != theirs.dtype or not ours.shape == theirs.shape == moved.shape:
        return False
    found, allowed = (np.abs(np.subtract(other, ours, dtype=np.float64)) for other in (theirs, moved))
    return bool(found.mean() <= _MEAN * allowed.mean() and found.max() <= _LARGEST * allowed.max())
