"""The base of the LMDB and WebDataset sources, which store one byte string for each field of a sample."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import SourceError, UnreadableError
from lightning_lazydata.fields.kinds import spatial_axes
from lightning_lazydata.fields.sample import Array, Encoded, Sample
from lightning_lazydata.files.npy import NPY
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding.channels import CHANNELS, channels_of
from lightning_lazydata.sources.decoding.extra_fields import field_file
from lightning_lazydata.sources.decoding.images import SourceImage, take_bands
from lightning_lazydata.sources.derived_files import DerivedFilesSource
from lightning_lazydata.sources.folders.base import ImageSource
from lightning_lazydata.sources.labels.classes import ClassSource
from lightning_lazydata.sources.labels.parse import typed_labels
from lightning_lazydata.sources.paired.masks import MaskOptions

_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def as_text(data: bytes, place: str) -> str:
    """Decodes a field that is stored as text. `place` names it in an error."""
    text = data.decode("utf-8-sig", "replace").strip()
    if "\ufffd" in text or "\0" in text:
        kind = "a pickle, which is never loaded" if data.startswith(_PICKLES) else f"{data[:16]!r}, not UTF-8 text"
        raise SourceError(f"{place} is {kind}. Store it as text, or read it in a Dataset of your own.")
    return text


class RecordSource(DerivedFilesSource, ImageSource, ClassSource):
    """A source of byte strings. `fields` maps each field's name to where it is: a key pattern or an extension."""

    thread_safe = True
    root: Path

    def __init__(
        self, fields: Mapping[str, Any], extra: Any, classes: Any, color: str, bands: Any, channels: str, *masks: Any
    ) -> None:
        more = array_fields.extra_fields(extra, fields)
        self.fields = {name: place for name, place in {**fields, **more}.items() if place is not None}
        self._set_classes(classes)
        self._set_files(color, bands)
        self.channels = config.one_of(channels, CHANNELS, "data.source.channels")
        mask_values, ignore_index = masks
        self.masks = MaskOptions(mask_values, ignore_index, self.classes) if "mask" in self.fields else None
        self.preset = "segmentation" if self.masks else "imagenet"

    @property
    def _pixel_fields(self) -> list[str]:
        """The fields that `read` gives. All others are text, and go into the index."""
        own = [field for field in ("image", "mask") if field in self.fields]
        return own + array_fields.declared_arrays(self.fields, self.field_kinds)

    @abstractmethod
    def _contents(self, row: Mapping[str, Any]) -> dict[str, bytes]:
        """The bytes of each of a sample's `_pixel_fields`: an image file or an npy array."""

    def images_of(self, row: Mapping[str, Any]) -> Mapping[str, Encoded]:
        contents, kinds = self._contents(row), {"image": "image", **self.field_kinds}
        if not (arrays := [field for field, data in contents.items() if data.startswith(NPY)]):
            return super().images_of(row)
        # Arrays keep their values whatever `color` says, so only their shapes are of interest.
        with_channels = (field for field in arrays if array_fields.has_channels(kinds.get(field)))
        return {field: SourceImage(contents[field], "unchanged") for field in with_channels}

    def read(self, row: Mapping[str, Any]) -> Sample:
        contents, kinds = self._contents(row), {**self.field_kinds, "image": "image", "mask": "mask"}
        sample: Sample = {}
        for field, data in contents.items():
            if data.startswith(_PICKLES):
                raise UnreadableError(f"its {field} is a pickle, which is never loaded; read it in a Dataset instead")
            if data.startswith(NPY):
                sample[field] = self._array(field, kinds[field], data, row)
            elif field == "mask" and self.masks:
                photo = None if contents["image"].startswith(NPY) else contents["image"]
                sample[field] = self.masks.file(data, int(row["_mask_classes"]), photo, row)
            elif field == "image":
                sample[field] = self._image(data, row)
            elif array_fields.has_pixels(kinds[field]):
                sample[field] = field_file(self, field, data, f"({self.fields[field]})", row)
            else:
                raise UnreadableError(f"its {field} is not an npy array, as {kinds[field]} must be")
        return sample

    def _array(self, field: str, kind: str, data: bytes, row: Mapping[str, Any]) -> Array:
        if field == "mask" and self.masks and self.masks.values:
            raise UnreadableError("its mask is an npy array, which data.source.mask_values cannot map")
        try:
            array = np.load(io.BytesIO(data), allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise UnreadableError(f"its {field} is not a plain npy array ({error})") from error
        channels = channels_of(row, field) if self.channels == "auto" else self.channels
        array = array_fields.as_field(field, array, channels, kind, spatial_axes(self.field_kinds))
        return take_bands(array, self.files.bands) if kind == "image" and self.files.bands else array

    def _index(
        self,
        keys: Texts,
        texts: Mapping[str, Texts],
        stamps: Any,
        columns: Mapping[str, Any],
        mask_of: Callable[[int], bytes],
        splits: Iterable[str] | None = None,
    ) -> Index:
        """Builds the index. `texts` has the fields that are not pixels, and `mask_of` reads the mask of a row."""
        columns = {**columns, **{name: column for name, column in texts.items() if name != "label"}}
        labels, classes = None, self.classes or []
        if "label" in texts:
            labels, classes = self._parse_labels(typed_labels(list(texts["label"])), self.place())
        if self.masks:
            if not mask_of(0).startswith(NPY):
                rows = {key: row for row, key in enumerate(keys)}
                classes = self.masks.find_classes(keys, lambda key: mask_of(rows[key]), self.place())
            columns |= array_fields.mask_columns(len(keys), classes)
            stamps = np.where(stamps == 0, 0, mix(stamps, len(classes)))
        index = Index(keys, labels=labels, classes=classes, splits=splits, stamps=stamps, columns=columns)
        return self._finished(index)
