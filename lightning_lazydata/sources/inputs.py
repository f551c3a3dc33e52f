"""Hashes of a sample's inputs, by which it is known again under another key: copied, renamed or in another row.

Inputs are the images, the text and the features. Labels, masks and boxes are not, so relabelling changes no hash.
Checkpoints hold these hashes, so their values may never change.

A hash is odd if the inputs have an image or a text. Two such samples with one hash are copies, whereas rows of
features may repeat by chance.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, as_bytes
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.columns import Ragged, Texts, encode_text
from lightning_lazydata.index.index import LABEL_PREFIX
from lightning_lazydata.sources.decoding.images import ImageFile

#: A file's quick hash is of its length and of so many bytes at its start, its middle and its end.
PIECE = 2048
_CHUNK, _ONE = 1 << 20, np.uint64(1)


def input_names(fields: Collection[str], images: Collection[str]) -> list[str]:
    """Which of a sample's fields are its inputs. If it has none of the usual ones, all but its labels are."""
    usual = [name for name in fields if name in ("image", "text", "features", *images)]
    return usual or [
        name for name in fields if name not in ("key", "label") and not name.startswith(("_", LABEL_PREFIX))
    ]


def hash_fields(fields: Mapping[str, Any], images: Collection[str], whole: bool = False) -> tuple[int, bool]:
    """The hash of these inputs, and whether it is of all their bytes. Without `whole`, files get the quick hash.

    A value is an array, a text, an `Encoded`, or the path of an image file as a `PathLike`.
    """
    total, copyable, complete = 0, False, True
    for name, value in fields.items():
        hasher = xxhash.xxh3_64(seed=_seed(name))
        if isinstance(value, os.PathLike):
            with open_file(os.fspath(value)) as file:
                size = os.fstat(file.fileno()).st_size
                complete &= _add_file(hasher, size, lambda at, count: (file.seek(at), file.read(count))[1], whole)
        elif isinstance(value, ImageFile):
            complete &= _add_file(hasher, len(value.data), lambda at, count: value.data[at : at + count], whole)  # noqa: B023
        elif isinstance(value, Encoded):
            hasher.update(value.signature().encode() + value.data)
        else:
            hasher.update(encode_text(value) if isinstance(value, str) else as_bytes(np.asarray(value)).data)
        total += hasher.intdigest() & ~1
        copyable |= name == "image" or name in images or isinstance(value, str)
    return total % 2**64 | copyable, complete


def _add_file(hasher: Any, size: int, read: Callable[[int, int], bytes], whole: bool) -> bool:
    """Hashes a file, or three pieces of it. Returns whether that was all of it."""
    if not size:
        raise UnreadableError("its file is empty")
    whole |= size <= 4 * PIECE
    pieces = [(at, PIECE) for at in (0, size // 2, size - PIECE)]
    hasher.update(size.to_bytes(8))
    for at, count in [(at, min(_CHUNK, size - at)) for at in range(0, size, _CHUNK)] if whole else pieces:
        hasher.update(read(at, count))
    return whole


def hash_column(name: str, values: Any) -> Array:
    """What `hash_fields` gives for each row of one field: texts, an array with a row for each sample, or a list."""
    is_text = isinstance(values, Texts) or (isinstance(values, list) and set(map(type, values)) == {str})
    rows: Iterable[Any]
    if is_text:
        rows = values.encoded() if isinstance(values, Texts) else map(encode_text, values)
    elif isinstance(values, Ragged | list):
        return np.fromiter((0 if row is None else hash_fields({name: row}, ())[0] for row in values), np.uint64)
    else:
        packed, width = as_bytes(values).data, values[:1].nbytes
        rows = (packed[row * width : (row + 1) * width] for row in range(len(values)))
    hashes = np.fromiter(map(functools.partial(xxhash.xxh3_64_intdigest, seed=_seed(name)), rows), np.uint64)
    return hashes | _ONE if is_text else hashes & ~_ONE


def joined(first: Array, second: Array) -> Array:
    """The hashes of samples that have the inputs of both."""
    return np.asarray((first & ~_ONE) + (second & ~_ONE) | (first | second) & _ONE)


@functools.cache
def _seed(name: str) -> int:
    return xxhash.xxh3_64_intdigest(encode_text(name))
