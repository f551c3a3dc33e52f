"""The files that a sample has besides its image and its mask. Each is decoded as its field's kind needs."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan
from lightning_lazydata.fields.scene import Scene
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding.channels import channels_of
from lightning_lazydata.sources.decoding.dense_files import as_depth, as_flow
from lightning_lazydata.sources.decoding.formats import has_deep_channels, opened, tiff_header
from lightning_lazydata.sources.decoding.images import COLORS, SourceImage
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.decoding.mask_files import MOST_CLASSES, PlanesFile
from lightning_lazydata.sources.decoding.survey import MIXED_DEPTHS, NUMBER_TYPES, number_type, number_type_column
from lightning_lazydata.sources.decoding.volumes import VolumeData
from lightning_lazydata.sources.folders.base import ImageSource
from lightning_lazydata.sources.paired.masks import MaskOptions

#: What makes a field of each kind from its file's pixels.
_CONVERSIONS = {"mask": array_fields.as_mask, "depth": as_depth, "flow": as_flow}


@dataclass(frozen=True)
class FieldFile(Encoded):
    """The file of an extra field. `what` names it in errors, which would otherwise seem to be about the image."""

    file: Encoded
    what: str
    kind: str
    #: For a map, the position in `NUMBER_TYPES` of what the field's other files hold, if that is known.
    expected: int = 0

    def decode(self, resize: ResizePlan | None = None) -> Array:
        try:
            pixels = self.file.decode()
            if self.expected and (own := number_type(pixels.dtype)) != NUMBER_TYPES[self.expected]:
                raise UnreadableError(f"it has {own}, and others {NUMBER_TYPES[self.expected]}. {MIXED_DEPTHS}")
            if not (convert := _CONVERSIONS.get(self.kind)) or isinstance(self.data, VolumeData):
                return pixels
            return cast(Array, pixels.then(convert)) if isinstance(pixels, Scene) else convert(pixels)
        except UnreadableError as error:
            raise UnreadableError(f"{self.what}: {str(error).removeprefix('its mask: ')}") from error

    def signature(self) -> str:
        return self.file.signature() + f" as {self.kind}" * (self.kind in ("depth", "flow"))


def target_color_option(color: str | None) -> str | None:
    return config.one_of(color, (None, *COLORS), "data.source.target_color")


def target_kind_option(kind: str) -> str:
    return config.one_of(kind, ("map", "depth", "flow"), "data.source.target_kind")


def field_file(
    source: ImageSource, field: str, data: bytes, name: str, row: Mapping[str, Any], map_color: str | None = None
) -> FieldFile:
    """An extra field, from the bytes of its file. `name` is the file's name, for errors.

    An image is decoded as the source's images are, and a mask keeps its ids. Without a `map_color`, a map keeps its
    values, unless it is a colour photo.
    """
    kind, what = source.field_kinds[field], f"its {field} {name}"
    if kind == "image":
        return FieldFile(data, SourceImage(data, source.color, source.files.bands, channels_of(row, field)), what, kind)
    if kind == "mask":
        return FieldFile(data, MaskOptions(None, None, None).file(data, MOST_CLASSES), what, kind)
    if kind == "planes":
        return FieldFile(data, PlanesFile(data, MOST_CLASSES), what, kind)
    color = map_color or (source.color if kind == "map" and _is_colour_photo(data) else "unchanged")
    file = SourceImage(data, color, None, channels_of(row, field), role=kind)
    return FieldFile(data, file, what, kind, int(row.get(number_type_column(field), 0)))


def _is_colour_photo(data: bytes) -> bool:
    """Whether the file's header describes colours in 8 bits."""
    if isinstance(data, LargeTiff):
        data = data.window(slice(0, 1), slice(0, 1))
    if data.startswith(NPY) or ((tiff := tiff_header(data)) and not tiff.suits_pillow(unchanged=True)):
        return False
    # Decoding reports a damaged file.
    with contextlib.suppress(UnreadableError), opened(data) as image:
        return (image.mode == "P" or len(image.getbands()) > 2) and not has_deep_channels(image, data)
    return False
