"""Parses JSON as Python writes it: with `NaN` and `Infinity`, which the standard lacks."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_NOT_A_NUMBER = re.compile(rb"NaN|Infinity")
_OUTSIDE_STRINGS = re.compile(rb'((?:"(?:[^"\\]++|\\.)*+"|[^"NI-]++|-(?!I))*+)(?:(NaN|-?Infinity)|(.+)|\Z)', re.DOTALL)


def decode_json(decode: Callable[[Any], T], data: Any) -> T:
    """Calls a msgspec decoder on a buffer of UTF-8, and reads `NaN` and `Infinity` as null.

    All other bytes stay as they are, since a COCO mask is found again by searching its file for them.
    """
    try:
        return decode(data)
    except msgspec.DecodeError as error:
        at = re.search(r"invalid character \(byte (\d+)\)", str(error))
        if not (at and _NOT_A_NUMBER.search(data, max(0, int(at[1]) - 1), int(at[1]) + len("-Infinity"))):
            raise
    return decode(_OUTSIDE_STRINGS.sub(lambda match: match[1] + (b"null" if match[2] else match[3] or b""), data))
