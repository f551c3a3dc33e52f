"""Finds the images that are resized or re-encoded copies of each other, in near-linear time.

Each image becomes a thumbnail. The thumbnails are sorted many times, each time by a new random-hyperplane hash, so
that similar ones are neighbours at least once. Only neighbours are compared.
"""

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lightning_lazydata.fields.sample import Array, with_channels

SIDE, _COLOUR_SIDE = 32, 4
#: `shades` are grey levels, in 32nds of their standard deviation, so dim and 16-bit images compare like any other.
THUMBNAIL = np.dtype([("shades", np.int8, (SIDE, SIDE)), ("colours", np.uint8, (_COLOUR_SIDE, _COLOUR_SIDE, 3))])
_CONTRAST = 32

# The most that a copy may differ: in shades (root mean square, and at any one pixel), and in colour levels.
_MEAN_GAP, _WORST_GAP, _COLOUR_GAP = 0.2 * _CONTRAST, 0.9 * _CONTRAST, 16
_SORTS, _NEIGHBOURS, _SKETCH_SIDE, _CHUNK_SIZE = 16, 4, 8, 4096


def thumbnail(image: Array, *others: Array) -> Array:
    """A sample's images, side by side, as one THUMBNAIL record. A flat image has all its shades 0."""
    if others:
        parts = (with_channels(_shrunk(_three_bands(one), SIDE)) for one in (image, *others))
        image = np.hstack([np.broadcast_to(part, (SIDE, SIDE, 3)) for part in parts])
    usual = image.dtype == np.uint8 and image.shape[2] in (1, 3)
    small = _shrunk(image if usual else _three_bands(image), SIDE).astype(np.float32).reshape(SIDE, SIDE, -1)
    if image.dtype != np.uint8:
        # Other dtypes have no fixed range, so scale by the maximum. Shrinking first evens out hot pixels.
        small = small / (np.abs(small).max() or 1) * 255
    grey = small @ np.full(small.shape[2], 1 / small.shape[2], np.float32)
    grey -= grey.mean()
    result = np.zeros((), THUMBNAIL)
    if np.ptp(grey) > 0:
        # A few bright specks on black would otherwise leave the range of a byte.
        result["shades"] = np.rint(grey * min(_CONTRAST / grey.std(), 127 / np.abs(grey).max()))
    result["colours"] = _shrunk(small, _COLOUR_SIDE).reshape(_COLOUR_SIDE, _COLOUR_SIDE, -1).clip(0, 255)
    return result


def _three_bands(image: Array) -> Array:
    """The image as finite floats, with its channels averaged into three, or into one if there are fewer."""
    stride = max(1, min(image.shape[:2]) // (16 * SIDE))
    values = np.nan_to_num(image[::stride, ::stride].astype(np.float32), posinf=0, neginf=0)
    parts = np.array_split(values, 3, axis=2) if image.shape[2] >= 3 else [values]
    return np.stack([part.mean(axis=2) for part in parts], axis=2)


def _shrunk(image: Array, side: int) -> Array:
    return np.asarray(cv2.resize(np.ascontiguousarray(image), (side, side), interpolation=cv2.INTER_AREA))


def families(thumbnails: Array, rows: Array) -> Array:
    """A cluster id for each row. Near-duplicates share one, and so do chains of them."""
    sketches = np.concatenate([_sketches(thumbnails["shades"][part]) for part in _chunks(rows)])
    family = np.arange(len(rows))
    not_flat = np.flatnonzero(sketches.any(axis=1))
    if len(not_flat) < 2:
        return family
    whitened = _whitened(sketches[not_flat])
    generator = np.random.default_rng(0)
    for _ in range(_SORTS):
        hash_bits = whitened @ generator.standard_normal((whitened.shape[1], 64), np.float32) > 0
        order = not_flat[np.argsort(np.packbits(hash_bits, axis=1).view(">u8")[:, 0], kind="stable")]
        for step in range(1, _NEIGHBOURS + 1):
            pairs = np.stack([order[:-step], order[step:]], axis=1)
            pairs = pairs[family[pairs[:, 0]] != family[pairs[:, 1]]]
            found = np.concatenate([are_alike(part, sketches, thumbnails, rows) for part in _chunks(pairs)])
            if len(found):
                links = coo_array((np.ones(len(found), bool), tuple(family[found].T)), (len(rows), len(rows)))
                family = connected_components(links, directed=False)[1][family]
    return family


def _chunks(values: Array) -> list[Array]:
    return np.array_split(values, len(values) // _CHUNK_SIZE + 1)


def _sketches(shades: Array) -> Array:
    block = SIDE // _SKETCH_SIDE
    blocks = shades.reshape(len(shades), _SKETCH_SIDE, block, _SKETCH_SIDE, block)
    return np.asarray(blocks.mean(axis=(2, 4), dtype=np.float32).reshape(len(shades), _SKETCH_SIDE**2))


def _whitened(sketches: Array) -> Array:
    """Partly whitens the sketches. Otherwise what varies most in the set, such as the sky, decides every hash."""
    centred = sketches - sketches.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return np.asarray(centred @ (axes / (variances + 1) ** 0.25), np.float32)


def are_alike(pairs: Array, sketches: Array, thumbnails: Array, rows: Array) -> Array:
    """Which of these pairs are near-duplicates. Their 8x8 sketches are compared first, which rules most out."""
    pairs = pairs[np.square(sketches[pairs[:, 0]] - sketches[pairs[:, 1]]).mean(axis=1) <= _MEAN_GAP**2]
    one, other = thumbnails[rows[pairs[:, 0]]], thumbnails[rows[pairs[:, 1]]]
    shades, colours = (np.abs(one[name].astype(np.int16) - other[name]) for name in ("shades", "colours"))
    return np.compress(
        (np.square(shades, dtype=np.float32).mean(axis=(1, 2)) <= _MEAN_GAP**2)
        & (shades.max(axis=(1, 2)) <= _WORST_GAP)
        & (colours.max(axis=(1, 2, 3)) <= _COLOUR_GAP),
        pairs,
        axis=0,
    )
