"""Judges a source's images once, by a few of them, since one image can be dark or blank by chance.

`look` gives plain facts about one image, so that they can be kept in the cache. `judge` refuses what they show.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array, Encoded
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.sources.decoding.channels import common_place, place_in_files
from lightning_lazydata.sources.decoding.formats import JPEG, is_drawn_in_alpha, stored_npy
from lightning_lazydata.sources.decoding.images import SourceImage
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.decoding.mask_files import MaskFile, palette_conflict

# Scaled to 8 bits, values of 14 bits or fewer stay below this.
_DARK = 64
_WINDOW = 512
#: What a map's file may hold. Each comes in another unit, so a field has one of them. The first is for unknown.
NUMBER_TYPES = ("", "8 bits", "16 bits or more", "floats")
#: The index's column with the colours of the `common_palette`, followed by their ids.
PALETTE_COLUMN = "_palette"
MIXED_DEPTHS = (
    "One value would mean different things in them. Save all alike, or convert them to one unit with "
    "data.source.target_loader (in a table, mask_loader). For photos, set data.source.target_color=rgb or gray"
)


class Facts(TypedDict, total=False):
    """What one image shows. Each fact is there only where it applies."""

    key: str
    #: The shape of an array with three axes, as it is stored.
    shape: list[int]
    #: For 16 bits that `color` scales to 8: the highest value before that, and after.
    peaks: list[int]
    #: For a drawing that is only in the transparency which `color` drops: that band.
    drawn_in: int
    #: For a map or depth: one of `NUMBER_TYPES`.
    numbers: str
    #: For a mask with a palette: each colour in it, with its class id.
    palette: list[tuple[int, int]]


def number_type(dtype: Any) -> str:
    return NUMBER_TYPES[3 if dtype.kind == "f" else 1 if dtype.itemsize == 1 else 2]


def number_type_column(field: str) -> str:
    """The index's column with the position in `NUMBER_TYPES` of what a field's files hold."""
    return f"_numbers:{field}"


def look(image: Encoded, key: str) -> Facts:
    """The facts about one image, map or mask. Raises UnreadableError if it is damaged."""
    facts: Facts = {"key": key}
    if isinstance(image, MaskFile) and (palette := image.palette()):
        facts["palette"] = list(palette.items())
    if not isinstance(image, SourceImage):
        return facts
    if isinstance(large := image.data, LargeTiff):
        middle = (slice(max(0, side // 2 - _WINDOW), min(side, side // 2 + _WINDOW)) for side in large.shape[:2])
        image = dataclasses.replace(image, data=large.window(*middle))
    if image.data.startswith(NPY) and len(shape := stored_npy(image.data).shape) == 3:
        facts["shape"] = list(shape)
    if image.role in ("map", "depth"):
        facts["numbers"] = number_type(image.decode().dtype if image.color == "unchanged" else np.dtype(np.uint8))
    if image.color == "unchanged" or image.data.startswith(JPEG):
        return facts
    return facts | lost_in_color(dataclasses.replace(image, color="unchanged").decode(), image.decode)


def lost_in_color(stored: Array, in_color: Callable[[], Array]) -> Facts:
    """The facts about what `color` takes from an image. `in_color` gives its pixels after that."""
    facts: Facts = {}
    if stored.dtype == np.uint16:
        facts["peaks"] = [int(stored[:, :, : 3 if stored.shape[2] > 2 else 1].max()), int(in_color().max())]
    if is_drawn_in_alpha(stored):
        facts["drawn_in"] = stored.shape[2] - 1
    return facts


def judge(seen: Sequence[Facts], place: str, field: str) -> str:
    """Refuses a field whose images lose their content in decoding. Returns the `common_place` of its channels."""
    option = "data.source.target_color" if field == "target" else "data.source.color"
    peaks = [facts["peaks"] for facts in seen if facts.get("peaks", [0])[0]]
    before, after = np.max(peaks, axis=0) if peaks else (0, 0)
    if len(peaks) > 1 and after < _DARK:
        Check.LOW_BIT_DEPTH.refuse(
            f"{place}: the files have 16 bits, but {len(peaks)} that were looked at reach only {before:,}, as from a "
            f"sensor of {int(before).bit_length()} bits. In 8 bits they would be 0 to {after}. Set {option}=unchanged, "
            "with data.pipeline.normalize=dataset."
        )
    drawings = [facts for facts in seen if "drawn_in" in facts]
    if len(drawings) > 1 and 4 * len(drawings) >= len(seen):
        Check.ALPHA_DRAWINGS.refuse(
            f"{place}: {len(drawings)} of {len(seen)} images that were looked at, such as {drawings[0]['key']}, are "
            f"blank without their transparency. Set {option}=unchanged to keep it (a Dataset must also convert "
            f"palette images to RGBA), or for files data.source.bands=[{drawings[0]['drawn_in']}] to take the "
            "drawing from it."
        )
    shapes = [facts["shape"] for facts in seen if "shape" in facts]
    return common_place(shapes, place_in_files) if shapes else "auto"


def common_palette(seen: Sequence[Facts], place: str) -> dict[int, int]:
    """The class id of each colour in a field's masks. Refuses palettes that disagree."""
    common: dict[int, int] = {}
    for facts in seen:
        if conflict := palette_conflict(own := dict(facts.get("palette", ())), common):
            Check.MASK_PALETTES.refuse(f"{place}: the palettes of the masks of {facts['key']} and others {conflict}.")
        common |= own
    return common


def common_number_type(seen: Sequence[Facts], place: str, field: str) -> int:
    """The place in `NUMBER_TYPES` of what a field's files hold. Refuses files that disagree."""
    examples = {facts["numbers"]: facts["key"] for facts in seen if "numbers" in facts}
    if len(examples) > 1:
        depths = " and ".join(f"that of {key} has {numbers}" for numbers, key in sorted(examples.items()))
        raise SourceError(f"{place}: the files of {field} differ in their bit depth: {depths}. {MIXED_DEPTHS}.")
    return NUMBER_TYPES.index(next(iter(examples), ""))
