"""Decodes segmentation masks to arrays of class ids."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError, some, suggest
from lightning_lazydata.fields.kinds import PLANE_ON
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan
from lightning_lazydata.fields.scene import blocks_of
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.sources.annotated.class_masks import ClassMask, RunCode, RunLengths, id_dtype
from lightning_lazydata.sources.decoding.formats import (
    JPEG,
    decoder_mark,
    exif_orientation,
    has_deep_channels,
    npy_array,
    opened,
    tiff_header,
    tiff_pixels,
    unscaled,
    upright,
)
from lightning_lazydata.sources.decoding.images import ImageFile, refuse_pages
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.decoding.volumes import VolumeData
from lightning_lazydata.sources.folders.base import FileOptions
from lightning_lazydata.sources.folders.paths import ImageHeader, file_stamps

_MOST_CLASSES = 65536
# Without names for the classes, their number is taken from this many masks, or fewer if they are large.
_LOOK_AT_MASKS, _LOOK_AT_PIXELS = 256, 100_000_000
# Pixels are mapped in strips, since NumPy would widen all of a huge mask to 8 bytes a pixel.
_STRIP_PIXELS = 1 << 16
_ONE_PAGE = "save the one with its class ids as a file of its own"
_UNMAPPED = -(2**31)
# A soft edge has shades from this one up, and at most this share of its pixels equal their neighbours.
_FAINT, _MOST_EVEN = 64, 0.2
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
    """

    values: tuple[tuple[int, int], ...]
    by_color: bool
    classes: int
    ignore_index: int | None
    photo: ImageHeader | None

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
        photo = (
            self.photo and f"Frame(width={self.photo.width}, height={self.photo.height}, turn={self.photo.orientation})"
        )
        return (
            (
                f"MaskFile {{'values': {self.values!r}, 'by_color': {self.by_color!r}, 'classes': {self.classes!r}, "
                f"'ignore_index': {self.ignore_index!r}, 'photo': {photo}}}{decoder_mark(self.data, True)}"
            )
            + " lossy" * _is_lossy(self.data)
            + " nodata" * (self._nodata() is not None)
        )

    def palette(self) -> dict[str, int]:
        """The class id of each colour that the mask uses, if its ids are places in a palette."""
        if self.by_color or isinstance(self.data, LargeTiff) or self.data.startswith(NPY):
            return {}
        if (tiff := tiff_header(self.data)) and tiff.page.colormap is None:
            return {}
        with opened(self.data) as image:
            if image.mode != "P":
                return {}
            used, colours = np.flatnonzero(image.histogram()), bytes(image.getpalette() or ()).ljust(768, b"\0")
        names = [f"#{colours[3 * at : 3 * at + 3].hex()}" for at in used]
        ids = self._mapped(used) if self.values else used
        # Where several ids have one colour, as past the end of a short palette, it says nothing.
        return {name: number for name, number in zip(names, ids.tolist(), strict=True) if names.count(name) == 1}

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
            # OpenCV would replace a palette's ids by their colours.
            with opened(unscaled(self.data)) as image:
                image.load()
                orientation = exif_orientation(image)
                if not self.by_color and has_deep_channels(image, self.data):
                    deep = ImageFile(self.data, "unchanged").decode()
                    return deep[:, :, :3] if deep.shape[2] > 2 else deep[:, :, 0], orientation
                if _is_drawn_in_alpha(image):
                    raise UnreadableError("it is one colour, and only its transparency varies; save that as grey")
                image = ImageOps.exif_transpose(image) if orientation != 1 else image
                if self.by_color or len(image.getbands()) > 2:
                    image = image.convert("RGB")
                elif len(image.getbands()) == 2:
                    image = image.getchannel(0)
                elif image.mode == "1" and 255 in dict(self.values):
                    image = image.convert("L")
                pixels = np.asarray(image)
        except UnreadableError as error:
            raise UnreadableError(f"its mask: {error}") from error
        return pixels, orientation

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
        if not len(shades) or shades[-1] < _FAINT or even[stray].mean() > _MOST_EVEN:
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
        return np.where(keys[at] == values, targets[at], np.where(taken, _UNMAPPED, values))

    def _ids(self, values: Array) -> Array:
        """The class id of each value. Raises if one is neither a class nor `ignore_index`."""
        ids = values
        if self.values:
            # A look-up table is several times as fast, where the values are few enough for one.
            few = values.min() >= 0 and (top := int(values.max())) < _MOST_CLASSES
            ids = self._mapped(np.arange(top + 1, dtype=np.int32)).take(values) if few else self._mapped(values)
        invalid = ((ids < 0) | (ids >= self.classes)) & _not_ignored(ids, self.ignore_index)
        if not invalid.any():
            return ids
        found = some([f"#{value:06x}" if self.by_color else str(value) for value in np.unique(values[invalid])])
        if advice := self.soft_edges():
            raise UnreadableError(f"its mask {advice}")
        if (ids[invalid] == _UNMAPPED).any():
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
        if self.classes not in (bands.shape[2], _MOST_CLASSES):
            raise UnreadableError(f"its mask has {bands.shape[2]} bands, not one for each of {self.classes} classes")
        if ((bands != 0) & (bands != 1) & (bands != PLANE_ON)).any():
            raise UnreadableError("a band of its mask has values besides 0, 1 and 255, so it is not one class's plane")
        return np.asarray((bands > 0) * np.uint8(PLANE_ON))


class MaskOptions:
    """A source's `mask_values`, `ignore_index`, `classes` and `overlap`, checked: what the pixels of its masks mean."""

    overlap: str | None = None

    def __init__(self, mask_values: Any, ignore_index: Any, classes: Sequence[str] | None, overlap: Any = None) -> None:
        if config.one_of(overlap, (None, "last", "planes"), "data.source.overlap"):
            self.overlap = overlap
        if overlap == "planes" and (mask_values or ignore_index is not None):
            raise ConfigError("Planes hold only 0 and 1. Leave out data.source.mask_values and ignore_index.")
        if ignore_index is not None:
            ignore_index = config.whole_number(ignore_index, "data.source.ignore_index", _UNMAPPED + 1, 2**31 - 1)
        given = config.plain(mask_values) or {}
        if not isinstance(given, Mapping):
            raise ConfigError(f"data.source.mask_values cannot be {given!r}. Give a mapping, such as {{255: 1}}.")
        given = {one: target for key, target in given.items() for one in _each_value(key)}
        names = list(dict.fromkeys(target for target in given.values() if isinstance(target, str)))
        if names and classes is None and any(not isinstance(t, str) and t != ignore_index for t in given.values()):
            raise ConfigError("data.source.mask_values mixes names and ids. Use one kind, or set data.source.classes.")
        self.ignore_index: int | None = ignore_index
        self.classes = list(classes) if classes is not None else names or None
        keys = [_key(key) for key in given]
        if len({is_color for _, is_color in keys}) > 1:
            raise ConfigError("data.source.mask_values mixes colours and single values. Use one kind.")
        self.by_color = any(is_color for _, is_color in keys)
        self.values = tuple((key, self._id(target)) for (key, _), target in zip(keys, given.values(), strict=True))

    def _id(self, target: Any) -> int:
        if isinstance(target, str):
            if target not in (self.classes or ()):
                raise ConfigError(
                    f"data.source.mask_values has {target!r}, which data.source.classes lacks. "
                    f"{suggest(target, self.classes or ())}"
                )
            return (self.classes or []).index(target)
        if self.ignore_index is not None and target == self.ignore_index:
            return self.ignore_index
        count = len(self.classes) if self.classes else _MOST_CLASSES
        return config.whole_number(target, "A class id in data.source.mask_values", 0, count - 1)

    @property
    def field(self) -> str:
        """The name of the field that the masks become."""
        return "target" if self.overlap == "planes" else "mask"

    @property
    def field_kinds(self) -> dict[str, str]:
        return {"target": "planes"} if self.overlap == "planes" else {}

    def empty(self, classes: int, photo: bytes) -> ClassMask:
        """A mask of this image's size in which every pixel is 0."""
        nothing = RunLengths(b"", *ImageHeader.of(photo)[:2], 1, RunCode())
        return ClassMask(b"", nothing, (), classes, self.overlap, self.ignore_index)

    def file(self, data: bytes, classes: int, photo: bytes | None = None) -> MaskFile | PlanesFile:
        if self.overlap == "planes":
            return PlanesFile(data, classes)
        header = ImageHeader.of(photo) if photo and not isinstance(photo, VolumeData) else None
        return MaskFile(data, self.values, self.by_color, classes, self.ignore_index, header)

    def list_files(
        self, folder: Path, masks: Texts, files: FileOptions, place: object
    ) -> tuple[list[str], dict[str, Any], list[Array]]:
        """The classes, the index's columns and the stamps for masks at these paths. An empty path is no mask."""
        stamps = file_stamps(folder, masks)
        classes = self.find_classes(masks, functools.partial(files.read, folder, mask=True), place)
        counts = np.full(len(masks), len(classes), np.int32)
        columns = {"_mask": masks, "_mask_classes": counts, "_annotated": np.diff(masks.offsets) > 0}
        # Earlier releases cached what a JPEG had made of its ids.
        stamps = stamps + np.array([name.lower().endswith((".jpg", ".jpeg", ".webp")) for name in masks]) * (
            stamps != 0
        )
        return classes, columns, [stamps, counts]

    def find_classes(self, masks: Texts, read: Callable[[str], bytes], place: object) -> list[str]:
        """The classes that were named, or else the ids up to the highest that a sample of the masks holds."""
        if self.classes is not None:
            return self.classes
        highest = max((target for _, target in self.values if target != self.ignore_index), default=0)
        failures, looked, pixels = [], 0, 0
        for name in (masks[row] for row in np.argsort(hash_texts(masks)).tolist() if masks[row]):
            if self.by_color or looked >= _LOOK_AT_MASKS or pixels >= _LOOK_AT_PIXELS:
                break
            looked += 1
            try:
                file = self.file(read(name), _MOST_CLASSES)
                ids = file.decode()
                if isinstance(file, PlanesFile):
                    return [str(number) for number in range(ids.shape[2])]
                blocks = (block for _, _, block in blocks_of(ids))
                top = max(int(block.max(initial=0, where=_not_ignored(block, self.ignore_index))) for block in blocks)
            except OSError as error:
                failures.append(f"{name}: {error}")
                continue
            pixels += ids.size
            if top >= max(_FAINT, highest + 1) and (advice := file.soft_edges()):
                raise SourceError(f"{place}: {name} {advice}. If they are classes, list them in data.source.classes.")
            if top in (255, 65535) and top > highest:
                raise SourceError(
                    f"{place}: {name} has the value {top}. If that marks the object, set data.source.mask_values="
                    f"{{{top}: 1}}. If it marks pixels of no class, set data.source.ignore_index={top}."
                )
            highest = max(highest, top)
        if failures and len(failures) == looked:
            raise SourceError(f"{place}: no mask can be used. {failures[0]}.")
        return [str(number) for number in range(highest + 1)]


def _is_lossy(data: bytes) -> bool:
    if tiff := tiff_header(data):
        return tiff.page.compression in _TIFF_JPEGS
    is_lossy_webp = data[8:12] == b"WEBP" and b"VP8L" not in data
    return data.startswith(JPEG) or is_lossy_webp or data[4:12] == b"ftypavif"


def _is_drawn_in_alpha(image: Image.Image) -> bool:
    if image.mode not in ("LA", "RGBA"):
        return False
    ranges: Any = image.getextrema()
    return [low != high for low, high in ranges] == [False] * (len(ranges) - 1) + [True]


def ignore_index_of(sources: Sequence[object]) -> int | None:
    """The `ignore_index` of the first of these sources that has one."""
    options = (value for source in sources for value in vars(source).values() if isinstance(value, MaskOptions))
    return next((found.ignore_index for found in options if found.ignore_index is not None), None)


def _not_ignored(ids: Array, ignore_index: int | None) -> Any:
    # Compared with None, each pixel would become a Python object.
    return True if ignore_index is None else ids != ignore_index


def _each_value(key: Any) -> Iterable[Any]:
    """The values of a key of `mask_values` that is a range, such as `128-255`. Any other key stands for itself."""
    match = re.fullmatch(r"([0-9]{1,5}) ?- ?([0-9]{1,5})", str(key))
    return (match and range(int(match[1]), int(match[2]) + 1)) or [key]


def _key(key: Any) -> tuple[int, bool]:
    """A key of `mask_values` as a number, and whether it is a colour. YAML has no tuples, so it may be text."""
    text = ",".join(map(str, key)) if isinstance(key, tuple) else str(key).strip("()[] ")
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return int(text[1:], 16), True
    with contextlib.suppress(ValueError):
        parts = [int(part) for part in re.split(r"[,\s]+", text)]
        if len(parts) == 3:
            return int.from_bytes(bytes(parts)), True
        if len(parts) == 1 and abs(parts[0]) < 2**31:
            return parts[0], False
    raise ConfigError(
        f"data.source.mask_values has the key {key!r}. Its keys are what the masks hold: values such as 255, "
        "ranges such as '128-255', or colours such as '#ff0000' and '255,0,0'."
    )
