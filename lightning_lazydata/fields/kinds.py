"""Kinds of field, and the schema that gives each field of a sample its kind.

A field's kind decides whether geometric steps move it, and what form it has in a batch. To add a kind, subclass `Kind`
and name the fields that have it in `KINDS`, or the kind itself in `DECLARABLE`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import BOX_FIELDS, NO_VOLUMES, Array, Sample, refuse_volume, with_channels

#: Allocates an array of a batch from its shape and dtype, as `np.empty` does. In a worker, it gives shared memory.
Empty = Callable[[tuple[int, ...], Any], Array]

# The label that the losses of torch and of Hugging Face models ignore.
_IGNORE_INDEX = -100
_MAP_DTYPES = (np.uint8, np.uint16, np.int16, np.float32)


class Mismatch(Exception):
    """The sample at `position` of a batch is unlike the first. The collator reports it with their keys."""

    def __init__(self, what: str, position: int, first: object, other: object) -> None:
        self.what, self.position, self.first, self.other = what, position, first, other


@dataclass(frozen=True)
class Kind:
    """The base of all kinds, and the kind of a plain value: numbers are stacked, and anything else makes a list."""

    #: Whether it has coordinates in the image, so that a crop or a flip has to move it too.
    spatial: bool = False
    #: Whether its integers are ids of classes or tokens, which torch takes as int64.
    ids: bool = False
    #: Whether the length of its first axis differs from sample to sample.
    ragged: ClassVar[bool] = False

    def item(self, value: Any, empty: Empty) -> Any:
        """One sample's value, copied into a tensor. A single integer becomes an int, and text stays as it is."""
        if isinstance(value, np.integer):
            return int(value)
        if not isinstance(value, np.ndarray | np.number | np.bool_):
            return value
        copy = empty(value.shape, self._dtype(value))
        copy[...] = value
        return torch.from_numpy(copy)

    def collate(self, name: str, values: Sequence[Any], empty: Empty) -> Any:
        """The field in a batch, from each sample's value. `values` is an array if they come from the index as one."""
        if isinstance(values, np.ndarray):
            return self.item(values, empty)
        if _is_scalar(values[0]):
            return torch.from_numpy(np.array(values, np.float32 if type(values[0]) is float else None))
        if not isinstance(values[0], np.ndarray | torch.Tensor):
            return values
        first = np.asarray(values[0])
        stacked = empty((len(values), *first.shape), self._dtype(first))
        for position, value in enumerate(values):
            if value.shape != first.shape:
                raise Mismatch(f"shape of {name}", position, first.shape, tuple(value.shape))
            stacked[position] = value
        return torch.from_numpy(stacked)

    def _dtype(self, array: Any) -> Any:
        return np.int64 if self.ids and array.dtype.kind in "biu" else array.dtype.newbyteorder("=")


class Listed(Kind):
    """Arrays of any length, such as boxes. A batch has a list of tensors."""

    ragged = True

    def collate(self, name: str, values: Sequence[Any], empty: Empty) -> Any:
        if _is_scalar(values[0]):
            return super().collate(name, values, empty)
        return [self.item(value, empty) for value in values]


@dataclass(frozen=True)
class Tokens(Kind):
    """A value for each token of a text. A batch is padded to its longest sample."""

    pad: int = 0
    ragged = True

    def collate(self, name: str, values: Sequence[Any], empty: Empty) -> Any:
        # An empty list has no dtype of its own.
        flat = np.concatenate([row for row in values if len(row)] or [np.arange(0)])
        if flat.dtype.kind not in "biuf":
            return super().collate(name, values, empty)
        mask = token_mask(values)
        padded = empty(mask.shape, flat.dtype if flat.dtype.kind == "f" else np.int64)
        padded[...] = self.pad
        padded[mask] = flat
        return torch.from_numpy(padded)


class Image(Kind):
    """The pixels that steps work on. `normalize` applies to them, and the collator writes them as NCHW."""


class Map(Kind):
    """Values for each pixel, such as depth. They are interpolated, never recoloured, and written as NCHW floats."""


IMAGE, MAP, MASK, VALUE = Image(spatial=True), Map(spatial=True), Kind(spatial=True, ids=True), Kind()
#: The kind of `masks` beside `boxes`: boxes x height x width, in uint8.
INSTANCES = Listed(spatial=True)

#: The kind of each field that the package knows by name. Any other field is a plain value.
KINDS: dict[str, Kind] = {
    "image": IMAGE,
    "mask": MASK,
    "boxes": Listed(spatial=True),
    "keypoints": Kind(spatial=True),
    "labels": Kind(ids=True),
    "input_ids": Kind(ids=True),
    "attention_mask": Kind(ids=True),
}
#: The kinds of which a sample has one field at most. Inside the package, that field has the kind's name.
BY_NAME = ("boxes", "keypoints", "masks")
#: The kinds that the `kinds` argument takes.
DECLARABLE: dict[str, Kind | None] = {"image": IMAGE, "map": MAP, "mask": MASK, "value": VALUE} | dict.fromkeys(BY_NAME)


def with_own_names(sample: Sample, declared: Mapping[str, str]) -> Sample:
    """The sample, with a field that is declared as boxes, keypoints or masks under that name."""
    return {declared[name] if declared.get(name) in BY_NAME else name: value for name, value in sample.items()}


@dataclass(frozen=True)
class Schema:
    """The kinds of a dataset's fields."""

    #: For detection, whose models take lists: images may differ in size, and no array is stacked.
    detection: bool = False
    #: The columns of the index whose rows differ in length.
    ragged: frozenset[str] = frozenset()
    #: What `input_ids` are padded with.
    pad_id: int = 0
    #: The name of each field's kind, as the `kinds` argument, the source and `additional_targets` give them.
    declared: Mapping[str, str] = field(default_factory=dict)
    #: The fields that the `kinds` argument names, which training samples must have.
    required: frozenset[str] = frozenset()
    #: Whether a sample's images share their random draws.
    aligned: bool = True
    #: The keypoints that change places when the image is mirrored.
    flip_pairs: tuple[tuple[int, int], ...] = ()

    @functools.cached_property
    def named(self) -> dict[str, Kind]:
        """The kind of each field that has one by its name."""
        return {name: kind for name, word in self.declared.items() if (kind := DECLARABLE[word])} | KINDS

    @functools.cached_property
    def further(self) -> dict[str, Kind]:
        """The kind of each field that has one only because it was declared."""
        return {name: kind for name, kind in self.named.items() if name not in KINDS}

    @functools.cached_property
    def spatial(self) -> frozenset[str]:
        """The fields that move with `image`."""
        return frozenset(name for name, kind in self.named.items() if kind.spatial) - {"image"}

    @functools.cached_property
    def images(self) -> tuple[str, ...]:
        """The images besides `image`."""
        return tuple(name for name, kind in self.named.items() if kind == IMAGE and name != "image")

    @functools.cached_property
    def followers(self) -> tuple[str, ...]:
        """The maps, and the masks besides `mask`. No library is given these."""
        return tuple(name for name, kind in self.named.items() if kind in (MAP, MASK) and name != "mask")

    def kinds(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, Kind]:
        """Each field's kind, given its values in some samples.

        Two kinds go by the company that a field keeps, and a live step may add such a field. Beside `input_ids`, one
        with a value for each token is `Tokens`. Beside `boxes`, those with a row for each box are `Listed`.
        """
        return {name: self._kind(name, columns) for name in columns}

    def _kind(self, name: str, columns: Mapping[str, Sequence[Any]]) -> Kind:
        kind = self.named.get(name, VALUE)
        if "input_ids" in columns and _has_one_for_each_token(name, columns):
            return Tokens(ids=kind.ids, pad={"input_ids": self.pad_id, "labels": _IGNORE_INDEX}.get(name, 0))
        for_each_box = name in BOX_FIELDS and "boxes" in columns
        if type(kind) is Kind and (for_each_box or name in self.ragged):
            return Listed(kind.spatial, kind.ids)
        if type(kind) is Kind and self.detection:
            return _Unstacked(kind.spatial, kind.ids)
        return kind


class _Unstacked(Listed):
    """An array of a detection sample that is not about its boxes. It is listed as the images are."""

    ragged = False


def with_channel_axes(sample: Sample, schema: Schema) -> Sample:
    """The sample, with each further image and each map as height x width x channels. It changes the dict."""
    # `image` and `mask` are refused only where they reach a library or a batch, since a function may yet slice them.
    refuse_volumes(sample, schema.further)
    for name in schema.declared:
        if name in sample and name != "image" and (kind := schema.named.get(name)) in (IMAGE, MAP):
            array = with_channels(np.asarray(sample[name]))
            # OpenCV cannot interpolate other types.
            sample[name] = array if kind == IMAGE or array.dtype in _MAP_DTYPES else array.astype(np.float32)
    return sample


def refuse_volumes(sample: Sample, kinds: Mapping[str, Kind | None]) -> None:
    """Raises for a field with a fourth axis, and for a mask that shows an image's third to be depth or time."""
    image = getattr(sample.get("image"), "shape", ())
    for name, value in sample.items():
        if (kind := kinds.get(name)) in (IMAGE, MAP, MASK):
            refuse_volume(name, shape := getattr(value, "shape", ()))
            if kind == MASK and shape == image and shape[2:] > (4,):
                raise UnreadableError(f"its image and its {name} both have the shape {shape}; {NO_VOLUMES}")


def columns_of(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    """Each field of the first sample, with its values in all of them."""
    columns = {}
    for name in samples[0]:
        try:
            columns[name] = [sample[name] for sample in samples]
        except KeyError:
            position = next(at for at, sample in enumerate(samples) if name not in sample)
            raise Mismatch("set of fields", position, repr(name), "none such") from None
    return columns


def token_mask(rows: Sequence[Any]) -> Array:
    """Which places of a padded batch hold a token."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.arange(lengths.max()) < lengths[:, None]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, np.number | np.bool_ | int | float)


def _has_one_for_each_token(name: str, columns: Mapping[str, Sequence[Any]]) -> bool:
    return name not in ("image", "label", "features") and all(
        isinstance(row, np.ndarray | torch.Tensor | list) and getattr(row, "ndim", 1) == 1 and len(row) == len(ids)
        for row, ids in zip(columns[name], columns["input_ids"], strict=True)
    )
