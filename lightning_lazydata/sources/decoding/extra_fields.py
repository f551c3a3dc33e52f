"""The files that a sample has besides its image and its mask. Each is decoded as its field's kind needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan
from lightning_lazydata.fields.scene import Scene
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.sources.annotated.masks import MaskOptions
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding.channels import channels_of
from lightning_lazydata.sources.decoding.formats import has_deep_channels, opened, tiff_header
from lightning_lazydata.sources.decoding.images import COLORS, SourceImage
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.folders.base import ImageSource

_ANY_ID = 2**16


@dataclass(frozen=True)
class FieldFile(Encoded):
    """The file of an extra field. `what` names it in errors, which would otherwise seem to be about the image."""

    file: Encoded
    what: str
    is_mask: bool = False

    def decode(self, resize: ResizePlan | None = None) -> Array:
        try:
            pixels = self.file.decode()
        except UnreadableError as error:
            raise UnreadableError(f"{self.what}: {str(error).removeprefix('its mask: ')}") from error
        if not self.is_mask:
            return pixels
        return (
            cast(Array, pixels.then(array_fields.as_mask))
            if isinstance(pixels, Scene)
            else array_fields.as_mask(pixels)
        )

    def signature(self) -> str:
        return self.file.signature()


def target_color_option(color: Any) -> str | None:
    checked: str | None = config.one_of(color, (None, *COLORS), "data.source.target_color")
    return checked


def field_file(
    source: ImageSource, field: str, data: bytes, name: str, row: Mapping[str, Any], map_color: str | None = None
) -> FieldFile:
    """An extra field, from the bytes of its file. `name` is the file's name, for errors.

    An image is decoded as the source's images are, and a mask keeps its ids. Without a `map_color`, a map keeps its
    values, unless it is a colour photo.
    """
    kind, what = source.field_kinds[field], f"its {field} {name}"
    if kind == "image":
        return FieldFile(data, SourceImage(data, source.color, source.files.bands, channels_of(row, field)), what)
    if kind == "mask":
        return FieldFile(data, MaskOptions(None, None, None).file(data, _ANY_ID), what, is_mask=True)
    color = map_color or (source.color if _is_colour_photo(data) else "unchanged")
    return FieldFile(data, SourceImage(data, color, None, channels_of(row, field)), what)


def _is_colour_photo(data: bytes) -> bool:
    """Whether the file's header describes colours in 8 bits."""
    if isinstance(data, LargeTiff):
        data = data.window(slice(0, 1), slice(0, 1))
    if data.startswith(NPY) or ((tiff := tiff_header(data)) and not tiff.suits_pillow(unchanged=True)):
        return False
    try:
        with opened(data) as image:
            return (image.mode == "P" or len(image.getbands()) > 2) and not has_deep_channels(image, data)
    except UnreadableError:
        # Decoding reports it.
        return False
