"""64-bit hashes of whole columns. Splits, orders and seeds are drawn from them, so their values may never change."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.index.columns import Ragged, Texts, encode_text
from lightning_lazydata.index.lazy_columns import blocks


def hash_texts(texts: Iterable[str]) -> Array:
    encoded = texts.encoded() if isinstance(texts, Texts) else map(encode_text, texts)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64)


def mix(values: Array, *salts: int | Array) -> Array:
    """Hashes 64-bit values with each salt in turn, by the finalizer of SplitMix64."""
    mixed = values.astype(np.uint64)
    for salt in salts:
        mixed = mixed ^ (np.uint64(salt % 2**64) if isinstance(salt, int) else salt.astype(np.uint64))
        mixed = mixed + np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed = mixed ^ (mixed >> np.uint64(31))
    return mixed


def checksum(column: Any) -> str:
    """One hash of all of a column, which is read a block at a time."""
    hasher = xxhash.xxh3_64()
    for array in (column.values, column.offsets) if isinstance(column, Ragged) else (column,):
        for block in blocks(len(array)):
            hasher.update(as_bytes(array[block]).data)
    return hasher.hexdigest()


def among(ordered: Array, values: Array) -> Array:
    """Which of the values a sorted array has."""
    return np.asarray(ordered[nearest(ordered, values)] == values) if len(ordered) else np.zeros(len(values), bool)


def nearest(ordered: Array, values: Array) -> Array:
    """The position of each value in a sorted array. An absent value gets some valid position, so compare to tell."""
    # Values that are looked up in order find the array in the CPU's cache, which more than pays for sorting them.
    order, places = np.argsort(values), np.empty(len(values), np.intp)
    places[order] = np.searchsorted(ordered, values[order])
    return np.minimum(places, len(ordered) - 1)
