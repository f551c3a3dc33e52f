"""Finds masks among the images of an `image_folder`, where they would be trained on as photos.

Names only choose the files to look at. A file counts as a mask if it is drawn in a few flat areas, and a photo has
its name, as `a_mask.png` and `masks/a.png` have that of `a.jpg`.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Texts, encode_text
from lightning_lazydata.sources.decoding.formats import opened

_MASK_WORD = re.compile(
    r"(?<![a-z])(masks?|labels?|(train|val|test)?annot(ations?)?|gt(fine)?|ground.?truths?|segs?|segmentations?"
    r"(class|object)?|trimaps?|manual\d?|mattes?)(?![a-z])",
    re.IGNORECASE,
)
_IMAGE_WORD = re.compile(r"(?<![a-z])(images?|imgs?|sat|rgb)(?![a-z])", re.IGNORECASE)
_UP_TO_NUMBER = re.compile(r"(.*(?<![a-z\d])\d+|[a-z]+\d+)(?![a-z\d])")
_ADDED_LETTERS = re.compile(r"[_ -]?[a-zA-Z]")
_JPEGS = (".jpg", ".jpeg")
_NAMES_LOOKED_AT, _FILES_LOOKED_AT, _MOST_PIXELS = 128, 8, 25_000_000
# In a mask, at least this share of the pixels equal their neighbour, and it has at most so many colours.
_FLAT, _MOST_COLOURS = 0.9, 256


def check_no_masks(keys: Texts, read: Callable[[str], bytes], root: Path) -> None:
    """Refuses a folder in which several files are the masks of others."""
    masks = _some_masks(keys, read)
    by_name = defaultdict(list)
    for key in keys if len(masks) > 1 else ():
        by_name[_bare_name(key)].append(key)
    pairs = {}
    for mask, pixels in masks.items():
        # The photo is the one whose path is most like the mask's.
        others = (key for key in by_name[_bare_name(mask)] if key != mask)
        if photo := max(others, key=functools.partial(_closeness, mask), default=None):
            own = _pixels(read, photo)
            is_photo = _is_named_as_photo(photo, mask) or not _is_mask(own, photo)
            if own.shape == pixels.shape:
                is_pair = is_photo and np.abs(own - pixels).mean() > 8
            else:
                # Some sets have masks of another size. Then both the names and the pixels must tell.
                is_pair = _mask_words(photo) < _mask_words(mask) and not _is_mask(own, photo)
            if is_pair:
                pairs[mask] = photo
    if len(pairs) > 1:
        mask, photo = next(iter(pairs.items()))
        Check.MASKS_AS_IMAGES.refuse(
            f"{root}: {mask} looks like the mask of {photo}, and would be trained on as a photo. To train on masks, "
            "try data/source=segmentation. To classify, move the masks away, or leave them out by their type, as with "
            "data.source.extensions=[.jpg]."
        )


def _some_masks(keys: Texts, read: Callable[[str], bytes]) -> dict[str, Array]:
    """The pixels of the files that look like masks, among the few whose names suggest that most."""
    rows = np.random.default_rng(0).choice(len(keys), min(len(keys), _NAMES_LOOKED_AT), replace=False)
    names = {row: keys[row] for row in sorted(rows.tolist())}
    lossless = [name for name in names.values() if not name.lower().endswith(_JPEGS)]
    with_word = [name for name in names.values() if _MASK_WORD.search(name)]
    with_suffix = [name for row, name in names.items() if row and _extends(name, keys[row - 1])]
    # A sign that every name has tells nothing.
    signed = next((own for own in (with_word, with_suffix, lossless) if 0 < len(own) < len(names)), [])
    suspects = signed or lossless
    few = suspects[:: len(suspects) // _FILES_LOOKED_AT + 1]
    if signed:
        return {name: pixels for name in few if _is_mask(pixels := _pixels(read, name), name)}
    # That leaves names that are in two folders, as x/1.png and y/1.png are. But many classes number their files so.
    every = keys.values.tobytes() if few else b""
    twins = [name for name in few if every.count(encode_text(f"/{name.rpartition('/')[2]}")) > 1]
    return {name: pixels for name in twins if _is_surely_mask(pixels := _pixels(read, name))}


def _extends(key: str, other: str) -> bool:
    """Whether a name is another with letters added, as `1_L.png` is to `1.png`."""
    stem = other.rpartition(".")[0]
    return key.startswith(stem) and bool(_ADDED_LETTERS.match(key, len(stem)))


def _bare_name(key: str) -> str:
    """A file's name without what tells an image from its mask: such words, and all that follows its last number."""
    stem = key.rpartition("/")[2].rpartition(".")[0].lower()
    stem = " ".join(re.split(r"[\W_]+", _IMAGE_WORD.sub("", _MASK_WORD.sub("", stem)))).strip()
    return match[1] if (match := _UP_TO_NUMBER.match(stem)) else stem


def _mask_words(key: str) -> int:
    return len(_MASK_WORD.findall(key))


def _is_named_as_photo(key: str, mask: str) -> bool:
    return key.lower().endswith(_JPEGS) or _mask_words(key) < _mask_words(mask)


def _closeness(mask: str, key: str) -> tuple[bool, int, int]:
    return _is_named_as_photo(key, mask), -_mask_words(key), len(set(key.split("/")) & set(mask.split("/")))


def _pixels(read: Callable[[str], bytes], key: str) -> Array:
    """An image's colours, or none if it is unreadable or very large."""
    with contextlib.suppress(OSError), opened(read(key)) as image:
        if image.width * image.height <= _MOST_PIXELS:
            return np.asarray(image.convert("RGB")).astype(np.int16)[:: max(1, image.height // 128)]
    return np.zeros((0, 0, 3), np.int16)


def _is_mask(pixels: Array, key: str = "", flat: float = _FLAT, most_colours: int = _MOST_COLOURS) -> bool:
    if pixels.shape[1] < 2:
        return False
    if key.lower().endswith(_JPEGS):
        # JPEG blurs the edges, so only black and white is told from a photo.
        return bool((np.minimum(pixels, 255 - pixels) < 16).mean() > flat)
    colours = pixels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    return bool((colours[:, 1:] == colours[:, :-1]).mean() > flat and len(np.unique(colours)) <= most_colours)


def _is_surely_mask(pixels: Array) -> bool:
    """A stricter test, for a file whose name tells nothing. It passes no blank image and no handwritten digit."""
    return _is_mask(pixels, flat=0.95, most_colours=16) and pixels.min() < min(pixels.max(), 2)
