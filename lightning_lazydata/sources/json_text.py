"""Parses JSON as Python writes it: with `NaN` and `Infinity`, which the standard lacks."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_NOT_A_NUMBER = re.compile(rb"NaN|Infinity")


def decode_json(decode: Callable[[Any], T], data: Any) -> T:
    """Calls a msgspec decoder on a buffer of UTF-8, and reads `NaN` and `Infinity` as null."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        if not _NOT_A_NUMBER.search(data):
            raise
    # Python's parser takes them, and msgspec writes them as null. If it fails too, the first error is raised again.
    with contextlib.suppress(ValueError):
        data = msgspec.json.encode(json.loads(bytes(data)))
    return decode(data)
