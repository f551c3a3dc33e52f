"""Arrays and labels as users hold them, brought into the forms that a sample and an index have."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError, warn
from lightning_lazydata.index import NO_LABEL
from lightning_lazydata.sample import Array, with_channels
from lightning_lazydata.sources.base import settle_classes

CHANNELS = ("auto", "first", "last")
MOST_CLASSES = 10_000_000


def channel_place(shape: Sequence[int]) -> str | None:
    """Whether an image's channels come first or last, if its shape tells: by a square, or by an axis of at most 4."""
    if len(shape) == 2:
        return "last"
    first, middle, last = shape
    for is_first, is_last in ((middle == last, middle == first), (first <= 4, last <= 4)):
        if is_first != is_last:
            return "first" if is_first else "last"
    return None


def as_image(array: Array, channels: str) -> Array:
    """Height x width x channels. uint8 and uint16 stay; other numbers become float32, which every transform takes."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise UnreadableError(f"{array.dtype} of shape {array.shape} is not an image")
    place = channel_place(array.shape) if channels == "auto" or array.ndim == 2 else channels
    if place is None:
        raise UnreadableError(f"the channels of {array.shape} may be first or last; set data.source.channels")
    dtype = array.dtype.name if array.dtype.name in ("uint8", "uint16") else np.float32
    return np.array(array.transpose(1, 2, 0) if place == "first" else with_channels(array), dtype, order="C")


def as_mask(array: Array) -> Array:
    """Height x width class ids, in the smallest type that holds them."""
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[:, :, 0] if array.shape[2] == 1 else array[0]
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.size:
        raise UnreadableError(f"its mask is {array.dtype} of shape {array.shape}, not a class id for each pixel")
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.rint(array))).all():
        raise UnreadableError("its mask holds fractions, not class ids")
    for kind in (np.uint8, np.int16, np.int32):
        if np.iinfo(kind).min <= int(array.min()) and int(array.max()) <= np.iinfo(kind).max:
            return np.array(array, kind, order="C")
    raise UnreadableError("its mask holds values too large for class ids")


def as_numbers(array: Array, name: str) -> Array:
    """Any other field: floats as float32 and whole numbers as int64. Features are always floats."""
    if array.dtype.kind not in "biuf":
        raise UnreadableError(f"its {name} is {array.dtype}, not numbers")
    floats = array.dtype.kind == "f" or name == "features"
    return np.array(array, np.float32 if floats else bool if array.dtype.kind == "b" else np.int64)


def as_texts(array: Array, place: object) -> list[str]:
    try:
        return [item.decode() if isinstance(item, bytes) else str(item) for item in array.reshape(-1).tolist()]
    except UnicodeDecodeError as error:
        raise SourceError(f"{place} holds {error.object[:20]!r}, which is not UTF-8 text. Store it so.") from error


def settle_labels(
    values: Array, given: Sequence[str] | None, place: object, names: Sequence[str] = ()
) -> tuple[Array, list[str]]:
    """An index's labels and classes. `names` are what the data itself calls its class ids."""
    values = values.reshape(len(values), *(length for length in values.shape[1:] if length != 1))
    if values.dtype.kind in "OSUT" and values.ndim == 1:
        texts = as_texts(values, place)
        classes = settle_classes({"the data": texts}, given, place)
        ids = {name: number for number, name in enumerate(classes)}
        return np.array([ids[text] for text in texts], np.int64), classes
    if values.dtype.kind not in "biuf":
        raise SourceError(f"{place}: the labels are {values.dtype} of shape {values.shape}. Give numbers or names.")
    if values.ndim == 2 and (given or (values.dtype.kind != "f" and np.isin(values, (0, 1)).all())):
        if given and len(given) != values.shape[1]:
            raise SourceError(
                f"{place}: each label has {values.shape[1]} numbers, but data.source.classes has {len(given)} names. "
                "Give a name for each."
            )
        return values.astype(np.float32), list(given or map(str, range(values.shape[1])))
    if values.ndim > 1 or (values.dtype.kind == "f" and not given):
        return values.astype(np.float32), []
    if given and str(NO_LABEL) in given and (values == np.rint(values)).all():
        return settle_labels(values.astype(np.int64).astype(str), given, place)
    if np.unique(values).tolist() == [NO_LABEL, 1]:
        warn(
            f"{place}: the labels are -1 and 1, and -1 is taken for no label. If it is a class, set "
            "data.source.classes=[-1, 1]."
        )
    return _class_ids(values, given, list(names), place)


def _class_ids(values: Array, given: Sequence[str] | None, names: list[str], place: object) -> tuple[Array, list[str]]:
    if (odd := ~((values >= NO_LABEL) & (values < MOST_CLASSES)) | (values != np.rint(values))).any():
        raise SourceError(
            f"{place}: sample {odd.argmax()} has the label {values[odd.argmax()]}, but a class id is a whole number "
            f"from 0 to {MOST_CLASSES - 1:,}, or -1 for none. For regression, give floats and no classes."
        )
    ids = values.astype(np.int64)
    count = int(ids.max(initial=NO_LABEL)) + 1
    named = len(names) >= max(count, 1)
    names = names if named else [str(number) for number in range(count)]
    if given is None:
        return ids, names
    places = {name: number for number, name in enumerate(given)}
    if all(names[number] in places for number in np.unique(ids[ids >= 0]).tolist()):
        return np.array([*(places.get(name, NO_LABEL) for name in names), NO_LABEL])[ids], list(given)
    if named and set(names) & set(given):
        # These are the data's own names, less one: taking them for new ones would mislabel the rest.
        settle_classes({"the data": [names[number] for number in np.unique(ids[ids >= 0])]}, given, place)
    if count > len(given):
        raise SourceError(
            f"{place} has the label {count - 1}, but data.source.classes names only the ids 0 to {len(given) - 1}. "
            "List a name for every id."
        )
    return ids, list(given)


def parse_labels(texts: Sequence[str]) -> Array:
    """Labels that are stored as text: class ids or floats if all of them are, and else names, as `010` is."""
    distinct: set[Any] = set(texts)
    try:
        # A list, so that each text is tried, whatever the set's order.
        if all([text == str(int(text)) for text in distinct]):  # noqa: C419
            return np.array(texts, object).astype(np.int64)
    except OverflowError:
        pass
    except ValueError:
        if all(_is_float(text) and not re.fullmatch("0[0-9]+", text) for text in distinct):
            return np.array(texts, object).astype(np.float32)
    return np.array(texts, object)


def _is_float(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text))) and "_" not in text
    except ValueError:
        return False


def to_numpy(value: Any) -> Array:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def as_field(name: str, array: Array, channels: str) -> Array:
    return (
        as_image(array, channels) if name == "image" else as_mask(array) if name == "mask" else as_numbers(array, name)
    )


def mask_columns(count: int, classes: Sequence[str]) -> dict[str, Array]:
    return {"_annotated": np.ones(count, bool), "_mask_classes": np.full(count, len(classes), np.int32)}


def extra_fields(extra: Any, taken: Iterable[str]) -> dict[str, Any]:
    """The `extra` argument: where each further field is, by its name. In a list, that place is also the name."""
    given = config.plain(extra) or {}
    names = [given] if isinstance(given, str) else given
    for name in names:
        if not isinstance(name, str) or name.startswith("_") or name in (*taken, "key", "index"):
            raise ConfigError(f"data.source.extra cannot have a field named {name!r}. Give {{another_name: ...}}.")
    return dict(given) if isinstance(given, Mapping) else {name: name for name in names}
