"""Converts the user's arrays to the shapes and dtypes that the fields of a sample have."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError
from lightning_lazydata.fields.kinds import DECLARABLE
from lightning_lazydata.fields.sample import DECLARE_STACK, Array, with_channels
from lightning_lazydata.sources.decoding.channels import channel_place


def has_channels(kind: str | None) -> bool:
    """Whether a field of this declared kind is height x width x channels."""
    return bool((known := DECLARABLE.get(kind or "")) and known.has_channels)


def has_pixels(kind: str | None) -> bool:
    """Whether a field of this declared kind has a value for each pixel, so that an image file can hold it."""
    return bool((known := DECLARABLE.get(kind or "")) and known.motion)


def as_image(array: Array, channels: str) -> Array:
    """The array as height x width x channels.

    uint8 and uint16 stay. Other numbers become float32, which every transform takes.
    """
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise UnreadableError(f"{array.dtype} of shape {array.shape} is not an image")
    place = channel_place(array.shape) if channels == "auto" or array.ndim == 2 else channels
    if place is None:
        raise UnreadableError(f"the channels of {array.shape} may be first or last; set data.source.channels")
    dtype = array.dtype.name if array.dtype.name in ("uint8", "uint16") else np.float32
    return np.array(array.transpose(1, 2, 0) if place == "first" else with_channels(array), dtype, order="C")


def as_mask(array: Array) -> Array:
    """The array as height x width class ids, in the smallest dtype that holds them."""
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[:, :, 0] if array.shape[2] == 1 else array[0]
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size:
        volume = f"; {DECLARE_STACK}" * (array.ndim > 2)
        raise UnreadableError(
            f"its mask is {array.dtype} of shape {array.shape}, not a class id for each pixel{volume}"
        )
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.rint(array))).all():
        raise UnreadableError("its mask holds fractions, not class ids")
    for kind in (np.uint8, np.int16, np.int32):
        if np.iinfo(kind).min <= int(array.min()) and int(array.max()) <= np.iinfo(kind).max:
            return np.array(array, kind, order="C")
    raise UnreadableError("its mask holds values too large for class ids")


def as_instances(masks: Any, boxes: int, size: Sequence[int]) -> Array:
    """The masks of an image's boxes, as boxes x height x width of 0 and 1 in uint8."""
    array = np.asarray(masks)
    if not (boxes or array.size):
        return np.zeros((0, *size), np.uint8)
    if array.shape not in ((boxes, *size), (boxes, 1, *size)):
        raise UnreadableError(
            f"its masks are {array.shape}, not a plane of {tuple(size)} for each of its {boxes} boxes; a field "
            "that is something else needs another name"
        )
    planes = array.reshape(boxes, *size).astype(np.uint8, copy=False)
    if array.dtype != np.uint8 and not np.array_equal(planes, array.reshape(planes.shape)):
        raise UnreadableError("its masks hold fractions or large values, not 0 and 1")
    # Image files mark an object with 255.
    return np.minimum(planes, 1) if planes.max(initial=0) > 1 else planes


def as_numbers(array: Array, name: str) -> Array:
    """A field that is no image or mask: floats as float32, and integers as int64. Features are always floats."""
    if array.dtype.kind not in "biuf":
        raise UnreadableError(f"its {name} is {array.dtype}, not numbers")
    floats = array.dtype.kind == "f" or name == "features"
    return np.array(array, np.float32 if floats else bool if array.dtype.kind == "b" else np.int64)


def as_texts(array: Array, place: object) -> list[str]:
    """The array's items as strings. `place` names the array in an error."""
    try:
        return [item.decode() if isinstance(item, bytes) else str(item) for item in array.reshape(-1).tolist()]
    except UnicodeDecodeError as error:
        raise SourceError(f"{place} holds {error.object[:20]!r}, which is not UTF-8 text. Store it so.") from error


def to_numpy(value: Any) -> Array:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def as_stack(array: Array, channels: str) -> Array:
    """A volume or a clip as a view of depth (or time) x height x width x channels.

    With `auto`, the channels are an axis of at most 4: the last, or else the first or, as in torchvision, the second.
    """
    if array.ndim not in (3, 4) or array.dtype.kind not in "biuf" or not array.size:
        raise UnreadableError(f"{array.dtype} of shape {array.shape} is not a volume or a clip")
    if array.ndim == 3 or channels == "last" or (channels == "auto" and array.shape[3] <= 4):
        return with_channels(array, 3)
    places = [0] if channels == "first" else [axis for axis in (0, 1) if array.shape[axis] <= 4]
    if len(places) != 1:
        raise UnreadableError(f"{array.shape} does not tell its channels; put them last, or set data.source.channels")
    return np.moveaxis(array, places[0], 3)


def as_field(name: str, array: Array, channels: str, kind: str | None = None, axes: int = 2) -> Array:
    """The array converted as a field of this name, or of this declared kind, needs. A volume has 3 `axes`."""
    if axes == 3 and (name in ("image", "mask") or has_pixels(kind)):
        stack = as_stack(array, channels)
        # With its planes joined as rows, it is converted as an image is.
        rows = stack.reshape(-1, *stack.shape[2:])
        field = as_field(name, rows[..., 0] if rows.shape[2] == 1 else rows, "last", kind)
        return field.reshape(*stack.shape[:3], *field.shape[2:])
    if array.ndim > 3 and (name in ("image", "mask") or has_pixels(kind)):
        raise UnreadableError(f"its {name} has the shape {array.shape}; {DECLARE_STACK}")
    if name == "image" or has_channels(kind):
        return as_image(array, channels)
    # `additional_targets` calls a mask whatever is not to be interpolated, such as sparse depth.
    if name == "mask" or (kind == "mask" and array.dtype.kind != "f" and (array.ndim == 2 or 1 in array.shape)):
        return as_mask(array)
    return as_image(array, channels) if kind == "mask" and array.ndim == 3 else as_numbers(array, name)


def declared_arrays(fields: Iterable[str], kinds: Mapping[str, str]) -> list[str]:
    """The fields that `kinds` declares to move with the image. They are read with it, not held in the index."""
    return [name for name in fields if name not in ("image", "mask") and kinds.get(name, "value") != "value"]


def mask_columns(count: int, classes: Sequence[str]) -> dict[str, Array]:
    """The index's columns for a source in which every sample has a mask."""
    return {"_annotated": np.ones(count, bool), "_mask_classes": np.full(count, len(classes), np.int32)}


def extra_fields(extra: Any, taken: Iterable[str]) -> dict[str, Any]:
    """The `extra` argument, checked, as a mapping from a field's name to where it is. A list gives both."""
    given = config.plain(extra) or {}
    names = [given] if isinstance(given, str) else given
    for name in names:
        if not isinstance(name, str) or name.startswith("_") or name in (*taken, "key", "index"):
            raise ConfigError(f"data.source.extra cannot have a field named {name!r}. Give {{another_name: ...}}.")
    return dict(given) if isinstance(given, Mapping) else {name: name for name in names}
