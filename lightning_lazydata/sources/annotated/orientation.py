"""Decides whether annotations were drawn on upright photos, or on the pixels as they are stored.

A phone stores most photos on their side, with an EXIF tag that says so. Some tools show them upright, and some do not.
The size that an annotation file gives is no proof: Label Studio shows the upright photo, and exports the stored size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.index.hashing import nearest
from lightning_lazydata.sources.decoding.images import ImageHeader

DRAWN_ON = ("auto", "upright", "stored")
SAY_WHICH = (
    "Set data.source.drawn_on=upright if the annotation tool showed photos upright, as most do, or to stored if it "
    "ignored their EXIF orientation"
)
#: The header of a file that cannot be read, which is reported later, with the other unreadable samples.
UNREADABLE = ImageHeader(2**31 - 1, 2**31 - 1, 1)
# A box may overrun its image by this share of a side, and still fit.
_OVERRUN = 0.05


class Canvas(NamedTuple):
    """The size of the image on which annotations were drawn, and the EXIF orientation that makes that upright."""

    width: int
    height: int
    orientation: int = 1

    def __str__(self) -> str:
        return f"{self.width}x{self.height} {self.orientation}"

    @property
    def upright_shape(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)

    def upright_points(self, points: Array, inset: int = 0) -> Array:
        """Moves points to where `formats.upright` puts the pixels under them. For pixels' indices, `inset` is 1."""
        bottom, right = (side - inset for side in self.upright_shape)
        x, y = np.moveaxis(points[..., ::-1] if self.orientation > 4 else points, -1, 0)
        flips_x, flips_y = self.orientation in (2, 3, 6, 7), self.orientation in (3, 4, 7, 8)
        return np.stack([right - x if flips_x else x, bottom - y if flips_y else y], axis=-1)


def image_headers(
    read: Callable[[int], ImageHeader], rows: Array, stamps: Array, derived: DerivedFiles, subject: str, version: str
) -> Array:
    """The `ImageHeader` of each of these rows, as an array. They are remembered by the files' stamps, one for each."""
    headers = np.zeros((len(rows), 3), np.int32)
    if (kept := derived.load_listing(subject, version)) and len(kept["stamps"]):
        at = nearest(kept["stamps"], stamps)
        found = kept["stamps"][at] == stamps
        headers[found] = kept["headers"][at[found]]
    missing = np.flatnonzero(headers[:, 2] == 0)
    for place in missing.tolist():
        try:
            headers[place] = read(int(rows[place]))
        except OSError:
            headers[place] = UNREADABLE
    lasting = (stamps != 0) & (headers[:, 0] != UNREADABLE.width)
    if lasting[missing].any():
        order = np.flatnonzero(lasting)[np.argsort(stamps[lasting])]
        derived.save_listing(subject, version, {"stamps": stamps[order], "headers": headers[order]})
    return headers


def settle_sizes(
    stated: Array, headers: Array, extents: Array, drawn_on: str, keys: Sequence[str], place: object
) -> tuple[Array, Array]:
    """For the images of one annotation file: the size that each was annotated in, and whether on its stored pixels.

    Args:
        stated: the width and height that the file gives each image, or zeros.
        headers: each image's `ImageHeader`.
        extents: the greatest x and y of each image's boxes, or zeros.
        drawn_on: the source's option.
        keys: the images' names, for errors.
        place: the file's name, for errors.
    """
    upright, turned = headers[:, :2], headers[:, 2] > 1
    stored = np.where(headers[:, 2:] > 4, upright[:, ::-1], upright)
    sideways, unstated = (upright != stored).any(axis=1), ~stated.any(axis=1)
    has_stored_size = (stated == stored).all(axis=1)
    doubtful = turned & (has_stored_size | unstated)
    if drawn_on == "auto":
        fits_upright, fits_stored = ((extents <= size * (1 + _OVERRUN)).all(axis=1) for size in (upright, stored))
        only_upright, only_stored = doubtful & fits_upright & ~fits_stored, doubtful & fits_stored & ~fits_upright
        undecided = sideways & has_stored_size & extents.any(axis=1)
        if only_upright.any() and only_stored.any():
            raise SourceError(
                f"{place}: the boxes of {keys[only_upright.argmax()]} fit only the upright photo, and those of "
                f"{keys[only_stored.argmax()]} only its stored pixels. {SAY_WHICH}."
            )
        if undecided.any() and not (only_upright | only_stored).any():
            raise SourceError(
                f"{place} gives {keys[undecided.argmax()]} the size in which it is stored, on its side, and the "
                f"annotations fit the photo either way. {SAY_WHICH}."
            )
        drawn_on = "stored" if only_stored.any() else "upright"
        # A file that also gives upright sizes is from several tools, so nothing tells for the other turned photos.
        if (sideways & ~doubtful).any():
            doubtful &= sideways & has_stored_size
    on_stored = doubtful & (drawn_on == "stored")
    sizes = np.where((doubtful | unstated)[:, None], upright, stated)
    return np.where(on_stored[:, None], stored, sizes), on_stored
