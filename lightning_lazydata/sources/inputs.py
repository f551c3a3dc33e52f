"""Hashes of a sample's inputs, by which it is known again under another key: copied, renamed or in another row.

Inputs are the images, the text and the features. Labels, masks and boxes are not, so relabelling changes no hash.
Checkpoints hold these hashes, so their values may never change.

A hash is odd if the inputs have an image or a text. Two such samples with one hash are copies, whereas rows of
features may repeat by chance.
"""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, Sample, as_bytes
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.columns import Ragged, Texts, encode_text
from lightning_lazydata.index.index import LABEL_PREFIX
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.decoding.images import ImageFile

#: The depths to which a file is hashed: its size; also `PIECE` bytes at its start, middle and end; all of it.
DEPTHS = SIZE, PIECES, WHOLE = range(3)
PIECE = 2048
#: The hash of no fields at all, since 0 stands for a hash that is not known.
NO_INPUTS = 2
_CHUNK, _ONE = 1 << 20, np.uint64(1)


def input_names(fields: Collection[str], images: Collection[str]) -> list[str]:
    """Which of a sample's fields are its inputs. If it has none of the usual ones, all but its labels are."""
    usual = [name for name in fields if name in ("image", "text", "features", *images)]
    return usual or [
        name for name in fields if name not in ("key", "label") and not name.startswith(("_", LABEL_PREFIX))
    ]


def hash_sample(
    source: Source, row: Mapping[str, Any], raw: Sample | None, images: Collection[str], depth: int = PIECES
) -> list[int]:
    """`hash_fields` of a sample's inputs. `raw` is what the source has read, and may be None if it has image files."""
    read = {name: raw[name] for name in input_names([*row, *raw], images) if name in raw} if raw else {}
    if not (files := source.image_files(row)):
        return hash_fields(read, images)
    if "loader" in source.decoding():
        # A loader may get the pixels from elsewhere, as for a header with the data beside it.
        whole = hash_fields(read, images)[WHOLE] if read else 0
        return [*hash_fields(files, images, min(depth, PIECES))[:WHOLE], whole]
    # A subclass of bytes may only stand for its file, as that of a large TIFF does.
    in_memory = {name: one for name, one in read.items() if isinstance(one, ImageFile) and type(one.data) is bytes}
    return hash_fields({name: in_memory.get(name, path) for name, path in files.items()}, images, depth)


def hash_fields(fields: Mapping[str, Any], images: Collection[str], depth: int = WHOLE) -> list[int]:
    """The hash of these inputs at each of the `DEPTHS`, or 0 where that takes more of a file than `depth` reads.

    A value is an array, a text, an `Encoded`, or the path of an image file as a `PathLike`.
    """
    if not fields:
        return [NO_INPUTS] * len(DEPTHS)
    copyable = any(name == "image" or name in images or isinstance(value, str) for name, value in fields.items())
    each = [_hash_field(_seed(name), value, depth) for name, value in fields.items()]
    totals = [sum(one & ~1 for one in hashes) % 2**64 | copyable for hashes in zip(*each, strict=False)]
    return totals + [0] * (len(DEPTHS) - len(totals))


def _hash_field(seed: int, value: Any, depth: int) -> list[int]:
    if isinstance(value, os.PathLike) and depth == SIZE:
        return _hash_file(seed, os.stat(value).st_size, lambda at, count: b"", SIZE)
    if isinstance(value, os.PathLike):
        with open_file(os.fspath(value)) as file:
            size = os.fstat(file.fileno()).st_size
            return _hash_file(seed, size, lambda at, count: (file.seek(at), file.read(count))[1], depth)
    if isinstance(value, ImageFile):
        return _hash_file(seed, len(value.data), lambda at, count: memoryview(value.data)[at : at + count], WHOLE)
    if isinstance(value, Encoded):
        value = np.frombuffer(value.signature().encode() + value.data, np.uint8)
    data = encode_text(value) if isinstance(value, str) else as_bytes(np.asarray(value)).data
    return [xxhash.xxh3_64_intdigest(data, seed)] * len(DEPTHS)


def _hash_file(seed: int, size: int, read: Callable[[int, int], Any], depth: int) -> list[int]:
    """A file's hashes down to `depth`. `read` takes an offset and a number of bytes."""
    if not size:
        raise UnreadableError("its file is empty")

    def hash_of(starts: Iterable[int], count: int) -> int:
        hasher = xxhash.xxh3_64(size.to_bytes(8), seed)
        for start in starts:
            hasher.update(read(start, min(count, size - start)))
        return hasher.intdigest()

    if depth > SIZE and size <= 4 * PIECE:
        return [hash_of((), 0), *[hash_of([0], size)] * 2]
    parts = [((), 0), ((0, size // 2, size - PIECE), PIECE), (range(0, size, _CHUNK), _CHUNK)]
    return [hash_of(*part) for part in parts[: depth + 1]]


def hash_column(name: str, values: Any) -> Array:
    """What `hash_fields` gives for each row of one field: texts, an array with a row for each sample, or a list."""
    is_text = isinstance(values, Texts) or (isinstance(values, list) and set(map(type, values)) == {str})
    rows: Iterable[Any]
    if is_text:
        rows = values.encoded() if isinstance(values, Texts) else map(encode_text, values)
    elif isinstance(values, Ragged | list):
        return np.fromiter((0 if row is None else hash_fields({name: row}, ())[WHOLE] for row in values), np.uint64)
    else:
        packed, width = as_bytes(values).data, values[:1].nbytes
        rows = (packed[row * width : (row + 1) * width] for row in range(len(values)))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, rows, itertools.repeat(_seed(name))), np.uint64)
    return hashes | _ONE if is_text else hashes & ~_ONE


def joined(first: Array, second: Array) -> Array:
    """The hashes of samples that have the inputs of both."""
    return np.asarray((first & ~_ONE) + (second & ~_ONE) | (first | second) & _ONE)


@functools.cache
def _seed(name: str) -> int:
    return xxhash.xxh3_64_intdigest(encode_text(name))
