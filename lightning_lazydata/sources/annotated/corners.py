"""Turns a box, as an annotation file writes it, into its corners x0, y0, x1, y1, and reads its flags."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.index.index import IGNORED_BOX
from lightning_lazydata.sources.labels.cells import parse_number

#: The values of `box_format`, in which each letter or pair stands for a number. `a` is an angle in degrees.
BOX_FORMATS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "cxcywha": 5}
#: The names of the flags that say that an object is neither to be found nor missed.
CROWD_FLAGS = ("iscrowd", "is_crowd", "ignore", "difficult", "IsGroupOf")
#: The names of the fields that may rotate a box.
ANGLES = ("rotation", "angle", "theta")
#: The names of the fields that may say which format a box has.
FORMAT_FIELDS = ("bbox_mode", "bbox_format", "box_mode", "box_format")
# detectron2's `BoxMode`, in the order of its numbers: the `box_format` of each, and whether it is in fractions.
_BOX_MODES = {
    "xyxy_abs": ("xyxy", False),
    "xywh_abs": ("xywh", False),
    "xyxy_rel": ("xyxy", True),
    "xywh_rel": ("xywh", True),
    "xywha_abs": ("cxcywha", False),
}
_MARKS = {**_BOX_MODES, **{str(number): mode for number, mode in enumerate(_BOX_MODES.values())}}
_MARKS |= {name: (name, False) for name in BOX_FORMATS} | {"coco": _MARKS["1"], "pascal_voc": _MARKS["0"]}
_MARKS["yolo"] = ("cxcywh", True)


def box_format_option(value: Any) -> str | None:
    checked: str | None = config.one_of(value, (None, *BOX_FORMATS), "data.source.box_format")
    return checked


def format_of_mark(mark: object) -> tuple[str, bool] | None:
    """The `box_format` that a value such as `BoxMode.XYXY_ABS` stands for, and whether it is in fractions."""
    return _MARKS.get(str(mark).lower().removesuffix(".0").rpartition(".")[2])


def corners_of(numbers: Sequence[float], box_format: str) -> Sequence[float]:
    if box_format == "xyxy":
        return numbers
    x, y, width, height = numbers[:4]
    if box_format == "xywh":
        return x, y, x + width, y + height
    corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return around_rotated(corners, numbers[4]) if box_format == "cxcywha" else corners


def around_rotated(corners: Sequence[float], degrees: float) -> Sequence[float]:
    """The upright box around one that is rotated about its centre, in either direction."""
    left, top, right, bottom = corners
    width, height = abs(right - left), abs(bottom - top)
    # Rounded, so that a quarter turn is exact.
    cos, sin = (round(abs(function(math.radians(degrees))), 12) for function in (math.cos, math.sin))
    size = width * cos + height * sin, width * sin + height * cos
    return corners_of(((left + right) / 2, (top + bottom) / 2, *size), "cxcywh")


def degrees_of(angle: object) -> float:
    """An angle that is a number or text. Anything else, such as null or an empty cell, is 0."""
    number = parse_number(str(angle).strip(), decimal_comma=True)
    return number if number and math.isfinite(number) else 0


def read_flags(fields: Mapping[Any, object], place: object) -> int:
    """A box's value in the column `_box_iscrowd`, from its other fields.

    It refuses an angle among them, since no known tool writes one there. CVAT's is among a box's attributes.
    """
    for name in ANGLES:
        if name in fields and degrees_of(fields[name]):
            Check.ROTATED_BOXES.refuse(
                f"{place} has the field {name!r}, so its boxes may be rotated, by an unknown unit and about an unknown "
                "point. Write them as cx, cy, w, h, degrees in a table or a COCO file, for "
                "data.source.box_format=cxcywha."
            )
    return crowd_of(fields)


def crowd_of(flags: Mapping[Any, object]) -> int:
    on = {name for name in CROWD_FLAGS if name in flags and is_set(flags[name])}
    return IGNORED_BOX if on - {"difficult"} else len(on)


def is_set(flag: object) -> bool:
    """Whether a flag such as `difficult` is on, as a bool, a number or text."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")
