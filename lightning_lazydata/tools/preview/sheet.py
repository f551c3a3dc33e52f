"""Lays pictures of samples out in rows and columns, with their captions and a legend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from lightning_lazydata.fields.frames import is_stack
from lightning_lazydata.fields.kinds import MASK, Schema
from lightning_lazydata.fields.sample import Sample, with_channels
from lightning_lazydata.tools.preview.picture import BLACK, WHITE, colour_of, describe, lettering, picture
from lightning_lazydata.tools.text import name_of

_CELL_SIZE, _LEAST_WIDTH, _GAP, _VIEW_GAP, _LINE = (256, 176), 96, 8, 2, 18
# Boxes and keypoints are often small.
_CELL_SIZE_WITH_BOXES = 288, 240
_GREY, _RULE = (105, 105, 105), (220, 220, 220)
_MOST_IN_LEGEND = 60
# An extra mask's values need not be the legend's classes, and 255 may be one. All but 0 get a colour.
_ANY_CLASSES = ("0",) * 2**16


@dataclass(frozen=True)
class Cell:
    """One picture in the grid, with its caption."""

    picture: Image.Image
    caption: str
    #: The class ids drawn on the picture, for the legend.
    drawn: set[int]


BLANK = Cell(Image.new("RGB", (1, 1), WHITE), "", set())


@dataclass(frozen=True)
class Row:
    """A row of the grid, with a cell for each stage. One with no key shows an extra field of the sample above."""

    key: str
    label: str
    cells: list[Cell]


def cell(sample: Sample, classes: Sequence[str], caption: str = "") -> Cell:
    """Draws a sample's cell, with its views side by side. With more than two, small views are drawn at half size."""
    views = sample["image"] if isinstance(sample["image"], list) else [sample["image"]]
    if views[0].ndim == 4:
        # Of a volume or a clip, it shows the plane with the most labelled pixels, or else the middle one.
        labelled, count = [np.count_nonzero(plane) for plane in sample.get("mask", ())], len(views[0])
        at = int(np.argmax(labelled)) if any(labelled) else count // 2
        views = [view[min(at, len(view) - 1)] for view in views]
        sample = sample | {"mask": sample["mask"][at]} if labelled else sample
        caption = caption or f"{describe(views[0])}, {at + 1} of {count}"
    caption = caption or ", ".join(dict.fromkeys(map(describe, views)))
    caption += ", with eval's patch" if "_outline" in sample else ""
    largest = max(len(view) for view in views)
    placed: list[tuple[Image.Image, int, int]] = []
    drawn: set[int] = set()
    left = right = top = 0
    for position, view in enumerate(views):
        halved = len(views) > 2 and (len(view) < largest or all(len(other) == largest for other in views))
        room = ((_CELL_SIZE[0] - _VIEW_GAP) // 2, (_CELL_SIZE[1] - _VIEW_GAP) // 2) if halved else _CELL_SIZE
        image, view_classes = picture(
            {**sample, "image": view}, classes, _CELL_SIZE_WITH_BOXES if "boxes" in sample else room
        )
        if position and top + image.height > _CELL_SIZE[1]:
            left, top = right + _VIEW_GAP, 0
        placed.append((image, left, top))
        right, top, drawn = max(right, left + image.width), top + image.height + _VIEW_GAP, drawn | view_classes
    whole = Image.new("RGB", (right, max(top + image.height for image, _, top in placed)), WHITE)
    for image, left, top in placed:
        whole.paste(image, (left, top))
    return Cell(whole, caption, drawn)


def extra_cells(sample: Sample, schema: Schema) -> dict[str, Cell]:
    """A cell for each extra image, map and mask. A mask of integers is drawn on the image, and the others alone."""
    # Empty boxes give the cell the size of those with boxes.
    cells, room = {}, {"boxes": np.zeros((0, 4))} if "boxes" in sample else {}
    for name in (name for name in (*schema.images, *schema.followers) if name in sample):
        value = sample[name]
        if schema.named[name] == MASK and value.dtype.kind != "f":
            caption = describe(with_channels(value[0] if is_stack(sample) else value))
            on_image = cell({"image": sample["image"], "mask": value, **room}, _ANY_CLASSES)
            cells[name] = Cell(on_image.picture, caption, set())
        else:
            image = value if isinstance(value, list) else with_channels(value, schema.axes)
            cells[name] = cell({"image": image, **room}, ())
    return cells


def extra_rows(stages: Sequence[Mapping[str, Cell]]) -> list[Row]:
    """A row for each field that any stage has a cell of."""
    names = dict.fromkeys(name for cells in stages for name in cells)
    return [Row("", name, [cells.get(name, BLANK) for cells in stages]) for name in names]


def sheet(titles: Sequence[str], rows: Sequence[Row], classes: Sequence[str]) -> Image.Image:
    widths = [max(_LEAST_WIDTH, *(row.cells[at].picture.width for row in rows)) for at in range(len(titles))]
    *lefts, width = np.cumsum([_GAP, *(each + _GAP for each in widths)]).tolist()
    heights = [max(cell.picture.height for cell in row.cells) + 2 * _LINE + _GAP for row in rows]
    *tops, bottom = np.cumsum([_LINE + _GAP, *heights]).tolist()
    legend = _legend(sorted({number for row in rows for cell in row.cells for number in cell.drawn}), classes, width)
    page = Image.new("RGB", (width, bottom + (legend[-1][1] + _LINE + _GAP if legend else 0)), WHITE)
    pen = ImageDraw.Draw(page)

    def write(text: str, left: float, top: float, room: float, size: int, grey: bool, keep_end: bool = False) -> float:
        shown, font = lettering(text, size, room, keep_end)
        pen.text((left, top + _LINE / 2), shown, _GREY if grey else BLACK, font, "lm")
        return float(font.getlength(shown))

    for title, left, room in zip(titles, lefts, widths, strict=True):
        write(title, left, _GAP / 2, room, 14, grey=False)
    for row, top in zip(rows, tops, strict=True):
        pen.line((_GAP, top, width - _GAP, top), _RULE if row.key else WHITE)
        used = write(row.label, _GAP, top + 2, width / 2, 13, grey=False) + _GAP if row.label else 0
        key = f"(sample {row.key})" if row.key.isdigit() else row.key
        write(key, _GAP + used, top + 2, width - used - 2 * _GAP, 12, grey=True, keep_end=True)
        for one, left, room in zip(row.cells, lefts, widths, strict=True):
            page.paste(one.picture, (left, top + _LINE + 4))
            write(one.caption, left, top + _LINE + 4 + one.picture.height, room, 11, grey=True)
    for left, top, number, name in legend:
        if number is not None:
            pen.rectangle((left, bottom + top + 3, left + 11, bottom + top + 14), colour_of(number))
        write(name, left + 16, bottom + top, _CELL_SIZE[0], 12, grey=False)
    return page


def _legend(numbers: list[int], classes: Sequence[str], width: int) -> list[tuple[int, int, int | None, str]]:
    """The left, top, class and name of each entry."""
    names: list[tuple[int | None, str]] = [(number, name_of(number, classes)) for number in numbers[:_MOST_IN_LEGEND]]
    if len(numbers) > len(names):
        names.append((None, f"and {len(numbers) - len(names):,} more"))
    entries, left, top = [], _GAP, 0
    for number, name in names:
        shown, font = lettering(name, 12, _CELL_SIZE[0])
        length = round(font.getlength(shown)) + 16 + 2 * _GAP
        if left > _GAP and left + length > width:
            left, top = _GAP, top + _LINE
        entries.append((left, top, number, name))
        left += length
    return entries
