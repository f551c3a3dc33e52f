"""Draws one sample: its image as 8-bit RGB, with its masks, boxes and keypoints on top."""

import colorsys
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.tools.text import name_of

Colour = tuple[int, int, int]
BLACK, WHITE = (0, 0, 0), (255, 255, 255)

# Pillow's own font has little beyond ASCII, so those of Linux, macOS and Windows come first.
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "Nirmala.ttc")
_MASK_OPACITY, _MOST_NAMED_BOXES, _MOST_LETTERS = 0.45, 6, 200


@functools.cache
def _fonts(size: int) -> list[Any]:
    found: list[Any] = []
    for name in _FONTS:
        with contextlib.suppress(OSError):
            found.append(ImageFont.truetype(name, size))
    return [*found, ImageFont.load_default(size)]


@functools.lru_cache(4096)
def _has_glyph(font: Any, letter: str) -> bool:
    return letter.isprintable() and bytes(font.getmask(letter)) != bytes(font.getmask("\uffff"))


def lettering(text: str, size: int, width: float, keep_end: bool = False) -> tuple[str, Any]:
    """The text cut to a width, and its font. Characters that the font lacks are escaped, so names stay distinct."""
    text = text[-_MOST_LETTERS:] if keep_end else text[:_MOST_LETTERS]
    font = max(_fonts(size), key=lambda font: sum(_has_glyph(font, letter) for letter in text))
    shown = text = "".join(c if _has_glyph(font, c) else c.encode("unicode_escape").decode() for c in text)
    while text and font.getlength(shown) > width:
        text = text[1:] if keep_end else text[:-1]
        shown = f"…{text}" if keep_end else f"{text}…"
    return shown, font


def colour_of(number: int) -> Colour:
    """The colour of a class id. Hues are a golden angle apart, so that close ids differ most."""
    hue, saturation = (0.55 + number * 0.381966) % 1, (0.85, 0.6)[number // 8 % 2]
    shades = colorsys.hsv_to_rgb(hue, saturation, (1, 0.85)[number // 5 % 2])
    return round(shades[0] * 255), round(shades[1] * 255), round(shades[2] * 255)


def painted(ids: Array, classes: Sequence[str]) -> Array:
    """Which of a mask's values get a colour: not the background, nor a value that stands for no class."""
    first = 1 if not classes or classes[0] in ("background", "0") else 0
    return np.asarray((ids >= first) & (ids < (len(classes) or 255)))


def describe(image: Array) -> str:
    """A caption for an image: its size, and its channels, dtype and range where they are not those of 8-bit RGB."""
    height, width, channels = image.shape
    size = f"{width}×{height}" + ("" if channels == 3 else f"×{channels}")
    return size if image.dtype == np.uint8 else "{} {} {:.5g}–{:.5g}".format(size, image.dtype, *_range(image))


def _range(image: Array) -> tuple[float, float]:
    stride = max(image.shape[:2]) // 1024 + 1
    values = image[::stride, ::stride, :3]
    values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if values.size else (0, 0)


def _screen_pixels(image: Array, size: tuple[int, int]) -> Array:
    """The image as RGB in 0-255, from its first three channels, or its first if it has fewer.

    The values of any dtype but uint8 are stretched over that range.
    """
    stride = max(1, image.shape[1] // (8 * size[0]))
    pixels = image[::stride, ::stride, : 3 if image.shape[2] >= 3 else 1].astype(np.float32)
    if image.dtype != np.uint8:
        finite = pixels[np.isfinite(pixels)]
        # A few hot pixels would leave the rest black.
        low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0, 1)
        if low == high:
            low, high = min(0, finite.min()), max(1, finite.max())
        elif image.dtype.kind == "f" and low >= 0 and 0.25 < high <= 1:
            low, high = 0, 1
        pixels = np.nan_to_num((pixels - low) / (high - low)).clip(0, 1) * 255
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).reshape(size[1], size[0], -1)
    return np.array(np.broadcast_to(resized, (size[1], size[0], 3)), np.float32)


def picture(sample: Sample, classes: Sequence[str], room: tuple[int, int]) -> tuple[Image.Image, set[int]]:
    """The sample, scaled to fit a width and height, and the classes that were drawn on it."""
    height, width = sample["image"].shape[:2]
    scale = min(room[0] / width, room[1] / height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    pixels, drawn = _screen_pixels(sample["image"], size), set()
    if "mask" in sample:
        drawn |= _paint_mask(pixels, sample["mask"], classes)
    labels = np.asarray(sample.get("labels", np.zeros(len(sample["boxes"]))) if "boxes" in sample else (), int).tolist()
    for plane, label in zip(sample.get("masks", ()), labels, strict=False) if labels else ():
        inside = _sampled(plane, pixels) > 0
        _tint(pixels, np.array(colour_of(label), np.float32), inside, inside)
    result = Image.fromarray(np.rint(pixels).astype(np.uint8))
    pen = ImageDraw.Draw(result)
    for corners in np.reshape(sample.get("_outline", ()), (-1, 4)) * scale:
        pen.rectangle([*corners[:2], *np.maximum(corners[:2], corners[2:] - 1)], outline=WHITE, width=2)
    if "boxes" in sample:
        _draw_boxes(pen, np.asarray(sample["boxes"]) * scale, labels, classes, size)
        drawn |= set(labels)
    if np.size(sample.get("keypoints", ())):
        _draw_keypoints(pen, sample["keypoints"], scale)
    return result, drawn


def _draw_keypoints(pen: Any, keypoints: Array, scale: float) -> None:
    """Draws the visible points of each figure. A small figure gets smaller dots, which would otherwise hide it."""
    for points in np.reshape(keypoints, (-1, *keypoints.shape[-2:])):
        seen = np.flatnonzero((points[:, 2:3] > 0).all(axis=1))
        is_small = len(seen) and 0 < np.ptp(points[seen, :2], axis=0).max() * scale < 60
        for number in seen.tolist():
            centre = tuple((points[number, :2] + 0.5) * scale)
            pen.circle(centre, 2 if is_small else 3, colour_of(number), None if is_small else BLACK)


def _sampled(mask: Array, pixels: Array) -> Array:
    """The mask's value under each of the pixels."""
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(pixels.shape, mask.shape[:2]))  # noqa: B905
    return np.asarray(mask[np.ix_(rows, columns)])


def _tint(pixels: Array, colours: Array, regions: Array, where: Array) -> None:
    """Blends the colours in, more strongly at the edges between regions."""
    around = np.pad(regions, 1, "edge")
    edges = (around[:-2, 1:-1] != around[2:, 1:-1]) | (around[1:-1, :-2] != around[1:-1, 2:])
    pixels += (colours - pixels) * (np.where(edges, 0.8, _MASK_OPACITY) * where)[:, :, None]


def _paint_mask(pixels: Array, mask: Array, classes: Sequence[str]) -> set[int]:
    small = _sampled(mask, pixels)
    if small.ndim == 3:
        # A plane for each class.
        small = small[:, :, 0] if small.shape[2] == 1 else np.where(small.any(axis=2), small.argmax(axis=2), -1)
    small = np.rint(np.nan_to_num(small.astype(np.float64), nan=-1)).astype(np.int64)
    ids, places = np.unique(small, return_inverse=True)
    colours = np.array([colour_of(number) for number in ids.tolist()], np.float32)[places.reshape(small.shape)]
    _tint(pixels, colours, small, painted(small, classes))
    return set(ids[painted(ids, classes)].tolist())


def _draw_boxes(pen: Any, boxes: Array, labels: list[int], classes: Sequence[str], size: tuple[int, int]) -> None:
    """Draws the boxes. They are named only if there are few, since many names would hide the image."""
    few = len(boxes) <= _MOST_NAMED_BOXES
    for (left, top, right, bottom), label in zip(boxes.tolist(), labels, strict=True):
        corners = left, top, max(left, right - 1), max(top, bottom - 1)
        # The dark line inside keeps a box visible on its own colour.
        thickness = 2 if min(right - left, bottom - top) >= 24 else 1
        pen.rectangle(corners, None, BLACK, thickness + 1)
        pen.rectangle(corners, None, colour_of(label), thickness)
    for (left, top, _, _), label in zip(boxes.tolist(), labels, strict=True) if few else ():
        text, font = lettering(name_of(label, classes), 10, size[0] / 2)
        length = font.getlength(text) + 4
        left, top = max(0, min(left, size[0] - length)), top - 12 if top >= 12 else top
        pen.rectangle((left, top, left + length, top + 12), colour_of(label))
        pen.text((left + 2, top + 6), text, BLACK, font, "lm")
