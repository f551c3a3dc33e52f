"""Kinds of field, and the schema that gives each field of a sample its kind.

A field's kind decides how it moves with the image, and what form it has in a batch. To add a kind, make a `Kind` and
name it in `DECLARABLE`, or the fields that have it in `KINDS`. A new form in the batch takes a subclass.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from lightning_lazydata.accept import Accepted
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import BOX_FIELDS, DECLARE_STACK, Array, Sample, with_channels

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
class Motion:
    """How a field that has a value for each pixel follows the image through its steps."""

    #: Whether it is resampled with the image's filter. Otherwise it takes the nearest value, as a mask does.
    interpolated: bool
    #: Whose fill pads it.
    fill: Literal["image", "mask", "zero"] = "zero"
    #: Whether colour steps change it.
    painted: bool = False
    #: Whether it may be a whole multiple of the image's size.
    scalable: bool = False
    #: How many axes come before its height and width. All planes along them get the same ops.
    leading_axes: int = 0
    #: Gives its new values from the moved array, and the 2 x 2 matrix that the ops applied to a step of (y, x).
    revalue: Callable[[Array, Array], Array] | None = None


@dataclass(frozen=True)
class Kind:
    """How a field is moved and batched. By default, numbers are stacked and anything else makes a list."""

    #: Whether it has coordinates in the image, so that a crop or a flip has to move it too.
    spatial: bool = False
    #: Whether its integers are ids of classes or tokens, which torch takes as int64.
    ids: bool = False
    #: For a field that has a value for each pixel.
    motion: Motion | None = None
    #: Whether it is height x width x channels in a sample, and NCHW in a batch.
    has_channels: bool = False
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


def _turned_vectors(flow: Array, linear: Array) -> Array:
    if flow.shape[2] != 2:
        raise ValueError(f"a flow has two channels, x and y, and this one has {flow.shape[2]}")
    return np.asarray(flow @ linear[::-1, ::-1].T.astype(np.float32))


#: The pixels that steps work on, and that `normalize` applies to.
IMAGE = Kind(spatial=True, motion=Motion(interpolated=True, fill="image", painted=True), has_channels=True)
#: Values for each pixel, such as a clean image or a heat map. They are interpolated, and never recoloured.
MAP = Kind(spatial=True, motion=Motion(interpolated=True, scalable=True), has_channels=True)
#: Optical flow: for each pixel, a step of x and y in pixels. The steps turn and scale with the image.
FLOW = Kind(spatial=True, motion=Motion(interpolated=True, revalue=_turned_vectors), has_channels=True)
#: Depth or disparity, in float32. It takes the nearest value, since a blend with a hole or across an edge is no depth.
DEPTH = Kind(spatial=True, motion=Motion(interpolated=False, scalable=True), has_channels=True)
#: A plane of 0 and 1 for each class, for masks whose classes overlap. A batch has them as float32.
PLANES = Kind(spatial=True, motion=Motion(interpolated=False), has_channels=True)
#: What marks a class in a sample's planes. They are uint8, which a batch scales to 0-1.
PLANE_ON = 255
MASK = Kind(spatial=True, ids=True, motion=Motion(interpolated=False, fill="mask"))
#: The kind of `masks` beside `boxes`: boxes x height x width, in uint8.
INSTANCES = Listed(spatial=True, motion=Motion(interpolated=False, leading_axes=1))
VALUE = Kind()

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
#: The kinds of image that have depth or time before their height and width, as all fields beside them then do.
STACKS = ("volume", "clip")
#: The kinds that the `kinds` argument takes.
DECLARABLE: dict[str, Kind | None] = {"image": IMAGE, "map": MAP, "depth": DEPTH, "flow": FLOW, "mask": MASK}
DECLARABLE |= {"planes": PLANES, "value": VALUE, **dict.fromkeys(BY_NAME), **dict.fromkeys(STACKS, IMAGE)}


def with_own_names(sample: Sample, declared: Mapping[str, str]) -> Sample:
    """The sample, with a field that is declared as boxes, keypoints or masks under that name."""
    return {declared[name] if declared.get(name) in BY_NAME else name: value for name, value in sample.items()}


def spatial_axes(declared: Mapping[str, str]) -> int:
    return 3 if declared.get("image") in STACKS else 2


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
    #: The fields whose kind is only the source's default, as `map` is for a target.
    assumed: frozenset[str] = frozenset()
    #: Whether the source is known to give each box a mask.
    has_instances: bool = False
    #: Whether a sample's images share their random draws.
    aligned: bool = True
    #: The keypoints that change places when the image is mirrored.
    flip_pairs: tuple[tuple[int, int], ...] = ()
    #: The id for pixels of no class, which masks are padded with.
    ignore_index: int | None = None
    #: The checks that the user passes on purpose.
    accept: Accepted = frozenset()

    @property
    def image_kind(self) -> str:
        """`image`, `volume` or `clip`."""
        return self.declared.get("image", "image")

    @functools.cached_property
    def axes(self) -> int:
        """How many axes the image has besides its channels."""
        return spatial_axes(self.declared)

    @functools.cached_property
    def named(self) -> dict[str, Kind]:
        """The kind of each field that has one by its name."""
        return {name: kind for name, word in self.declared.items() if (kind := DECLARABLE[word])} | KINDS

    @functools.cached_property
    def extra(self) -> dict[str, Kind]:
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
        """The fields with a value for each pixel that no library is given: all but images and `mask`."""
        return tuple(name for name, kind in self.extra.items() if kind.motion and kind != IMAGE)

    def motions(self, sample: Mapping[str, Any]) -> dict[str, Motion]:
        """How each of the sample's fields that has a value for each pixel moves. The image comes first."""
        motions = {name: motion for name, motion in self._motions.items() if name in sample}
        if "masks" in sample and "boxes" in sample and INSTANCES.motion:
            motions["masks"] = INSTANCES.motion
        return motions

    @functools.cached_property
    def _motions(self) -> dict[str, Motion]:
        return {name: kind.motion for name, kind in ({"image": IMAGE} | self.named).items() if kind.motion}

    def kinds(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, Kind]:
        """Each field's kind, given its values in some samples.

        Two kinds depend on the other fields, and a live step may add those. Beside `input_ids`, one
        with a value for each token is `Tokens`. Beside `boxes`, those with a row for each box are `Listed`.
        """
        return {name: self._kind(name, columns) for name in columns}

    def _kind(self, name: str, columns: Mapping[str, Sequence[Any]]) -> Kind:
        kind = self.named.get(name, VALUE)
        if "input_ids" in columns and _has_one_for_each_token(name, columns):
            return Tokens(ids=kind.ids, pad={"input_ids": self.pad_id, "labels": _IGNORE_INDEX}.get(name, 0))
        if type(kind) is not Kind or kind.has_channels:
            return kind
        if name in self.ragged or (name in BOX_FIELDS and "boxes" in columns):
            return Listed(kind.spatial, kind.ids)
        return _Unstacked(kind.spatial, kind.ids) if self.detection else kind


class _Unstacked(Listed):
    """An array of a detection sample that is not about its boxes. It is listed as the images are."""

    ragged = False


def with_channel_axes(sample: Sample, schema: Schema, axes: int = 2) -> Sample:
    """The sample, with each extra image and each map as height x width x channels. It changes the dict."""
    # `image` and `mask` are refused only where they reach a library or a batch, since a function may yet slice them.
    check_axes(sample, schema.extra, schema.axes)
    for name in schema.declared:
        if name in sample and name != "image" and (kind := schema.named.get(name, VALUE)).has_channels:
            array = with_channels(np.asarray(sample[name]), axes)
            array = (array > 0) * np.uint8(PLANE_ON) if kind == PLANES else array
            # OpenCV cannot interpolate other types.
            stays = kind in (IMAGE, PLANES) or (kind == MAP and array.dtype in _MAP_DTYPES)
            sample[name] = array if stays else array.astype(np.float32, copy=False)
    return sample


def check_axes(sample: Sample, kinds: Mapping[str, Kind], axes: int) -> None:
    """Raises for a field that has more than these spatial axes and channels."""
    for name, value in sample.items():
        if len(shape := getattr(value, "shape", ())) > axes + 1 and (kind := kinds.get(name)) and kind.motion:
            raise UnreadableError(f"its {name} has the shape {tuple(shape)}" + f"; {DECLARE_STACK}" * (axes == 2))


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
