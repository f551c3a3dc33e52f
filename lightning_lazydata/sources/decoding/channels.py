"""Decides whether the channels of a source's arrays come first or last.

One shape can mislead: 64 x 20 x 20 may be a narrow image of 20 bands. So the shapes of several samples decide once for
each field of a source.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Shape = Sequence[int]

#: The values of the `channels` argument. In the index, a position in this tuple stands for each.
CHANNELS = ("auto", "first", "last")
_AXIS = {"first": 0, "last": 2}
_FEW = 4


def channel_place(*shapes: Shape) -> str | None:
    """Whether the channels of images with these shapes come `first` or `last`, or None if the shapes do not tell.

    Two axes that are always equal are height and width. Failing that, an axis of at most 4 has the channels.
    """
    if any(len(shape) == 2 for shape in shapes):
        return "last"
    square = [all(shape[1] == shape[side] for shape in shapes) for side in (2, 0)]
    few = [_has_few(shapes, place) for place in _AXIS]
    return next(("first" if first else "last" for first, last in (square, few) if first != last), None)


def place_in_files(*shapes: Shape) -> str:
    """`channel_place` for npy files and loaders. Where that cannot tell, they are first if that axis is shortest."""
    return channel_place(*shapes) or ("first" if all(shape[0] < min(shape[1:]) for shape in shapes) else "last")


def place_in_items(*shapes: Shape, usual: str) -> str:
    """`channel_place` for a Dataset's items, where `usual` is first for tensors and last for arrays."""
    return usual if _has_few(shapes, usual) else channel_place(*shapes) or usual


def common_place(shapes: Sequence[Shape], guess: Callable[..., str | None]) -> str:
    """The place of the channels in one field of a source, given its shapes of three axes in some samples.

    An axis that varies is a side, unless it is always short, as with grey photos among colour ones. If both ends could
    be the channels, `guess` decides. `auto` leaves it to each sample, as where the source mixes the two layouts.
    """
    places = [p for p, axis in _AXIS.items() if len({shape[axis] for shape in shapes}) == 1 or _has_few(shapes, p)]
    return (guess(*shapes) if len(places) == 2 else next(iter(places), None)) or "auto"


def channels_column(field: str) -> str:
    """The name of the index's column that holds a field's `common_place`."""
    return f"_channels:{field}"


def channels_of(row: Mapping[str, Any], field: str) -> str:
    """What was decided for this field of a row of the index."""
    return CHANNELS[int(row.get(channels_column(field), 0))]


def _has_few(shapes: Sequence[Shape], place: str) -> bool:
    return all(shape[_AXIS[place]] <= _FEW for shape in shapes)
