"""Decodes segmentation masks to arrays of class ids."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from lightning_lazydata.errors import UnreadableError, some
from lightning_lazydata.fields.kinds import PLANE_ON
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan, with_channels
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.sources.decoding.formats import (
    JPEG,
    decoder_mark,
    exif_orientation,
    is_drawn_in_alpha,
    npy_array,
    opened,
    pillow_pixels,
    tiff_header,
    tiff_pixels,
    unscaled,
    upright,
)
from lightning_lazydata.sources.decoding.images import ImageFile, ImageHeader, refuse_pages
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.decoding.volumes import VolumeData

MOST_CLASSES = 65536
# Pixels are mapped in strips, since NumPy would widen all of a huge mask to 8 bytes a pixel.
_STRIP_PIXELS = 1 << 16
_ONE_PAGE = "save the one with its class ids as a file of its own"
UNMAPPED = -(2**31)
# A soft edge has shades from this one up, and at most this share of its pixels equal their neighbours.
FAINT, _MOST_EVEN = 64, 0.2
_LOSSY = "is a JPEG or in another lossy format, which changes class ids; save masks as PNG"
# JPEG, and its old form, as a TIFF's compression.
_TIFF_JPEGS = (6, 7)


@dataclass(frozen=True)
class MaskFile(Encoded):
    """The bytes of a mask file, and how to turn its pixels into class ids.

    Args:
        values: pairs of a pixel value and its class id. Colours are packed as 0xRRGGBB.
        by_color: whether the pixel values are colours.
        classes: the number of classes.
        ignore_index: the one id that is allowed outside the classes.
        photo: the header of its image, whose size and orientation the mask must fit.
        usual_palette: the `palette` of the source's other masks, which its own must agree with.
    """

    values: tuple[tuple[int, int], ...]
    by_color: bool
    classes: int
    ignore_index: int | None
    photo: ImageHeader | None
    usual_palette: Mapping[int, int] | None = None

    def decode(self, resize: ResizePlan | None = None) -> Array:
        if isinstance(self.data, LargeTiff):
            refuse_pages(self.data.drops_pages, _ONE_PAGE)
            return self.data.scene(replace(self, photo=None))
        pixels, orientation = self._pixels()
        # Any value in a lossy file may be a blur of others, so `mask_values` has to say what each one means.
        if _is_lossy(self.data) and not (self.values and np.isin(self._values(pixels), [0, *dict(self.values)]).all()):
            raise UnreadableError(f"its mask {_LOSSY}" + (f"; it {soft}" if (soft := self.soft_edges()) else ""))
        pixels = self._with_nodata(pixels)
        if self.photo and orientation == 1:
            orientation = self.photo.annotation_orientation(pixels.shape[1], pixels.shape[0], "its mask is")
            pixels = upright(pixels, orientation)
        ids = np.empty(pixels.shape[:2], id_dtype(self.classes, self.ignore_index))
        rows = max(1, _STRIP_PIXELS // pixels.shape[1])
        for top in range(0, len(pixels), rows):
            ids[top : top + rows] = self._ids(self._values(pixels[top : top + rows]))
        return ids.reshape(self.data.size) if isinstance(self.data, VolumeData) else ids

    def signature(self) -> str:
        photo = self.photo and "Frame(width={}, height={}, turn={})".format(*self.photo)
        options = f"'values': {self.values!r}, 'by_color': {self.by_color!r}, 'classes': {self.classes!r}"
        text = f"MaskFile {{{options}, 'ignore_index': {self.ignore_index!r}, 'photo': {photo}}}"
        marks = " lossy" * _is_lossy(self.data) + " nodata" * (self._nodata() is not None)
        return text + decoder_mark(self.data, True) + marks

    def palette(self) -> dict[int, int]:
        """The class id of each colour, as 0xRRGGBB, that the mask uses, if its ids are places in a palette."""
        if isinstance(self.data, LargeTiff) or self.data.startswith(NPY):
            return {}
        if (tiff := tiff_header(self.data)) and tiff.page.colormap is None:
            return {}
        with opened(self.data) as image:
            return self._palette_of(image)

    def _palette_of(self, image: Image.Image) -> dict[int, int]:
        if image.mode != "P" or self.by_color:
            return {}
        used, table = np.flatnonzero(image.histogram()), bytes(image.getpalette() or ()).ljust(768, b"\0")
        colours = [int.from_bytes(table[3 * at : 3 * at + 3]) for at in used]
        ids = zip(colours, (self._mapped(used) if self.values else used).tolist(), strict=True)
        # Nothing is told by a colour at several places, as past the end of a short palette, or an id that merges some.
        targets = Counter([self.ignore_index, *dict(self.values).values()])
        return {colour: number for colour, number in ids if colours.count(colour) == 1 and targets[number] < 2}

    def _nodata(self) -> float | None:
        """A GeoTIFF's value for no data, unless `mask_values` or `ignore_index` says what it is."""
        nodata = tiff.nodata if (tiff := tiff_header(self.data)) and not self.by_color else None
        # Tools that draw shapes into a raster mark its background so.
        is_background = nodata == 0 and self.ignore_index is None
        return None if is_background or nodata == self.ignore_index or nodata in dict(self.values) else nodata

    def _with_nodata(self, pixels: Array) -> Array:
        """The pixels with `ignore_index` where the file says that they have no data."""
        if (nodata := self._nodata()) is None or not (blank := (pixels == nodata) | np.isnan(pixels)).any():
            return pixels
        if self.ignore_index is None:
            raise UnreadableError(f"its mask marks {nodata:g} as no data; set data.source.ignore_index, as to 255")
        if nodata == 0:
            raise UnreadableError(
                "its mask marks 0 as no data, which may be the background; set data.source.mask_values={0: 0} for "
                f"that, or {{0: {self.ignore_index}}} to ignore it"
            )
        return np.where(blank, np.int32(self.ignore_index), pixels)

    def _pixels(self) -> tuple[Array, int]:
        """The mask's pixels, made upright by its own EXIF orientation, and that orientation."""
        try:
            if isinstance(self.data, VolumeData):
                # With its slices joined as rows, it is mapped and checked as an image's mask is.
                voxels = self.data.voxels()
                return self._of_bands(voxels.reshape(-1, *voxels.shape[2:]), False), 1
            if self.data.startswith(NPY):
                return self._of_bands(npy_array(self.data), False), 1
            if tiff := tiff_header(self.data):
                refuse_pages(tiff.drops_pages, _ONE_PAGE)
            if tiff and not tiff.suits_pillow(unchanged=True):
                return self._of_bands(tiff_pixels(tiff, True), tiff.is_picture), tiff.orientation
            with opened(data := unscaled(self.data)) as image:
                image.load()
                if self.usual_palette and (conflict := palette_conflict(self._palette_of(image), self.usual_palette)):
                    raise UnreadableError(f"its palette and those of other masks {conflict}")
                orientation = exif_orientation(image)
                # A palette's places are the ids, and so are the 0 and 1 of single bits unless `mask_values` has 255.
                has_ids = image.mode in ("P", "PA") or (image.mode == "1" and 255 not in dict(self.values))
                if has_ids and not self.by_color:
                    return upright(with_channels(np.asarray(image))[:, :, 0], orientation), orientation
                if is_drawn_in_alpha(pixels := with_channels(pillow_pixels(data, image, not self.by_color))):
                    raise UnreadableError("it is one colour, and only its transparency varies; save that as grey")
                return self._of_bands(pixels, True), orientation
        except UnreadableError as error:
            raise UnreadableError(f"its mask: {error}") from error

    def _of_bands(self, pixels: Array, is_picture: bool) -> Array:
        """An array of any number of bands, as grey or as colours."""
        if not is_picture and pixels.shape[2] not in (1, 3):
            raise UnreadableError(f"it has {pixels.shape[2]} bands, not one class id for each pixel")
        if pixels.shape[2] > 2:
            return pixels[:, :, :3]
        return pixels[:, :, [0, 0, 0]] if self.by_color else pixels[:, :, 0]

    def soft_edges(self) -> str | None:
        """Advice on thresholding, if this is a black and white mask with antialiased edges. Otherwise None."""
        if isinstance(self.data, LargeTiff):
            return None
        pixels = self._pixels()[0]
        if self.by_color or pixels.dtype != np.uint8 or (pixels.ndim > 2 and (pixels != pixels[:, :, :1]).any()):
            return None
        grey, listed = pixels if pixels.ndim == 2 else pixels[:, :, 0], dict(self.values)
        corner = grey[:-1, :-1]
        stray = ~np.isin(corner, [0, 255, self.ignore_index or 0, *listed])
        even = (corner == grey[1:, :-1]) & (corner == grey[:-1, 1:])
        shades = np.unique(corner[stray])
        if not len(shades) or shades[-1] < FAINT or even[stray].mean() > _MOST_EVEN:
            return None
        if 255 not in listed and (len(shades) < 3 or grey.max() < 255):
            return None
        return (
            f"has soft edges, with {len(shades)} shades between black and white; to threshold them, set "
            "data.source.mask_values={'0-127': 0, '128-255': 1}"
        )

    def _values(self, pixels: Array) -> Array:
        """One int32 for each pixel: its grey value, or its packed colour."""
        if pixels.ndim == 2:
            if pixels.dtype.kind == "f" and (pixels != np.rint(pixels)).any():
                raise UnreadableError("its mask holds fractions, not class ids")
            return pixels.astype(np.int32)
        red, green, blue = (pixels[:, :, channel].astype(np.int32) for channel in range(3))
        colors: Array = red << 16 | green << 8 | blue
        if self.by_color:
            return colors
        if (red != green).any() or (red != blue).any():
            raise UnreadableError(
                f"its mask has the colours {some([f'#{color:06x}' for color in np.unique(colors)], 8)}; give each a "
                "class in data.source.mask_values, as in {'#000000': background, '#ff0000': road}"
            )
        return red

    def _mapped(self, values: Array) -> Array:
        keys, targets = np.array(sorted(self.values), np.int32).T
        at = np.minimum(np.searchsorted(keys, values), len(keys) - 1)
        # A value that is not listed stays as it is, unless that would merge it with a class that is.
        taken = self.by_color or np.isin(values, targets[targets != self.ignore_index])
        return np.where(keys[at] == values, targets[at], np.where(taken, UNMAPPED, values))

    def _ids(self, values: Array) -> Array:
        """The class id of each value. Raises if one is neither a class nor `ignore_index`."""
        ids = values
        if self.values:
            # A look-up table is several times as fast, where the values are few enough for one.
            few = values.min() >= 0 and (top := int(values.max())) < MOST_CLASSES
            ids = self._mapped(np.arange(top + 1, dtype=np.int32)).take(values) if few else self._mapped(values)
        invalid = ((ids < 0) | (ids >= self.classes)) & not_ignored(ids, self.ignore_index)
        if not invalid.any():
            return ids
        found = some([f"#{value:06x}" if self.by_color else str(value) for value in np.unique(values[invalid])])
        if advice := self.soft_edges():
            raise UnreadableError(f"its mask {advice}")
        if (ids[invalid] == UNMAPPED).any():
            raise UnreadableError(f"its mask has {found}, which data.source.mask_values lacks; add that there")
        raise UnreadableError(
            f"its mask has {found}, but the class ids are 0 to {self.classes - 1}; list every class in "
            "data.source.classes, or set data.source.ignore_index or data.source.mask_values"
        )


@dataclass(frozen=True)
class PlanesFile(Encoded):
    """The bytes of a file that has a band for each of so many classes, in which any value but 0 marks the class."""

    classes: int

    def signature(self) -> str:
        return f"planes {self.classes}"

    def decode(self, resize: ResizePlan | None = None) -> Array:
        if _is_lossy(self.data):
            raise UnreadableError(f"its mask {_LOSSY}")
        bands = ImageFile(self.data, "unchanged").decode()
        if self.classes not in (bands.shape[2], MOST_CLASSES):
            raise UnreadableError(f"its mask has {bands.shape[2]} bands, not one for each of {self.classes} classes")
        if ((bands != 0) & (bands != 1) & (bands != PLANE_ON)).any():
            raise UnreadableError("a band of its mask has values besides 0, 1 and 255, so it is not one class's plane")
        return np.asarray((bands > 0) * np.uint8(PLANE_ON))


def palette_conflict(own: Mapping[int, int], others: Mapping[int, int]) -> str | None:
    """If two palettes give a colour two ids, or an id two colours, the end of a sentence that says so."""
    for colour, number in own.items():
        if others.get(colour) != number and (colour in others or number in others.values()):
            values = {f"#{one:06x}": at for at, one in enumerate(sorted({*own, *others}))}
            return (
                f"disagree on #{colour:06x} or its id, {number}; if the colours are the classes, list each in "
                f"data.source.mask_values={values}"
            )
    return None


def _is_lossy(data: bytes) -> bool:
    if tiff := tiff_header(data):
        return tiff.page.compression in _TIFF_JPEGS
    is_lossy_webp = data[8:12] == b"WEBP" and b"VP8L" not in data
    return data.startswith(JPEG) or is_lossy_webp or data[4:12] == b"ftypavif"


def not_ignored(ids: Array, ignore_index: int | None) -> Any:
    # Compared with None, each pixel would become a Python object.
    return True if ignore_index is None else ids != ignore_index


def id_dtype(classes: int, ignore_index: int | None) -> type[np.integer]:
    """The smallest dtype for a mask of these ids."""
    least, most = min(0, ignore_index or 0), max(classes - 1, ignore_index or 0)
    kinds: tuple[type[np.integer], ...] = (np.uint8, np.int16, np.int32)
    return next(kind for kind in kinds if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
