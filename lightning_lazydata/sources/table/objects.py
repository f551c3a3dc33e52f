"""Tables with a row for each object: a box, or the run lengths of a mask. An image's rows become one sample."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.errors import ConfigError, SourceError, counted, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated import corners
from lightning_lazydata.sources.annotated.box_index import BoxIndexBuilder
from lightning_lazydata.sources.annotated.boxes import BoxSource
from lightning_lazydata.sources.annotated.corners import BOX_FORMATS, corners_of, read_flags
from lightning_lazydata.sources.annotated.instances import Place
from lightning_lazydata.sources.decoding.images import ImageHeader
from lightning_lazydata.sources.labels.cells import (
    WHOLE_NUMBER,
    TextCell,
    TextColumn,
    cell_items,
    is_missing,
    written_items,
)
from lightning_lazydata.sources.labels.checks import check_spellings, check_val_has_targets
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.sources.table.file import TableChunk, TableFile
from lightning_lazydata.splits.named import without_decimal_zero

_SIZE_COLUMNS = (("image_width", "image_height"), ("img_width", "img_height"), ("width", "height"))
_UNITS = ("", "_deg", "_degrees", "_rad", "_radians")
#: What competitions write for an image with no object, besides an empty cell and words such as NA.
_NO_OBJECT = ("-1", "no_box")
#: What stands between the numbers of a cell. pandas writes a list of NumPy's as [np.float64(4.0), ...].
_BETWEEN = re.compile(r"""np\.\w+\(|[\[\](),;'"]""")
#: What stands between the boxes of a cell that marks where each ends.
_NEXT_BOX = re.compile(r"[\])][\s,]*[\[(]")
#: The keys of a box that is a dict, for the format `xyxy` and for the others.
_CORNER_KEYS = (("xmin", "ymin", "xmax", "ymax"), ("x_min", "y_min", "x_max", "y_max"), ("x1", "y1", "x2", "y2"))
_SIZE_KEYS = (("x", "y", "width", "height"), ("x", "y", "w", "h"), ("left", "top", "width", "height"))
_FAR_CORNER = re.compile(r"m(ax|in)|right|bottom|end|[xy]_?([12]|br|rb)|(br|rb)_?[xy]", re.IGNORECASE)
_RUNS = re.compile(r"(?:\d{1,12} \d{1,12}(?: |$))++", re.ASCII)
#: The class of every object, in a table that has no label.
_OBJECT = "object"
_WHOLE_IMAGE = (0, 0, 1, 1)


@dataclass(frozen=True)
class ObjectColumns:
    """The arguments of a table that say what its objects are. It has `boxes` or `rle`."""

    label: str | None
    boxes: Sequence[str]
    box_format: str
    rle: str | None
    #: The columns of each image's width and height. None is to look for them.
    image_size: Sequence[str] | None

    def options(self) -> dict[str, list[str]]:
        """The columns that each argument names."""
        single = {"rle": self.rle, "label": self.label}
        lists = {"boxes": list(self.boxes), "image_size": list(self.image_size or ())}
        return lists | {option: [name] for option, name in single.items() if name}


def box_format_of(columns: Sequence[str], given: str | None) -> str:
    """The format of the boxes in these columns: the one given, or `xyxy` if their names say that."""
    if given is None and (len(columns) == 1 or not all(map(_FAR_CORNER.search, columns[2:4]))):
        raise ConfigError(
            f"data.source.boxes={list(columns)} needs data.source.box_format: xywh if a box starts with its top left "
            "corner and then has its size, cxcywh if with its centre, or xyxy for two corners."
        )
    box_format = given or "xyxy"
    if len(columns) not in (1, BOX_FORMATS[box_format]):
        raise ConfigError(f"data.source.boxes has {len(columns)} columns. Give one, or one for each of {box_format}.")
    names = [re.sub(r"box|max|pi?x", "", name.lower()) for name in columns]
    axes = ["x" if re.search("x|left|right", n) else "y" if re.search("y|top|bottom", n) else "" for n in names]
    if axes[:2] in (["y", "x"], ["x", "x"], ["y", "y"]):
        raise ConfigError(f"data.source.boxes={list(columns)} is not in the order {box_format}. Start with x, then y.")
    return box_format


class _Shape(NamedTuple):
    """An object's corners or its run lengths, and its value for `_box_iscrowd`."""

    value: Any
    crowd: int = 0


class _Row(NamedTuple):
    shapes: list[_Shape]
    names: list[str]
    #: The image's width and height, or nothing.
    size: tuple[int, ...]


def gather(
    source: BoxSource, columns: ObjectColumns, file: TableFile, listed: Index, photo: Callable[[Any], bytes]
) -> Index:
    """The index of a table's images, from that of its rows. `photo` reads a row's image."""
    rows, of_image = list(_rows(columns, file, source.unit)), defaultdict[str, list[int]](list)
    for number, path in enumerate(listed.columns["_image"]):
        of_image[path].append(number)
    images = _first_rows(listed, list(of_image.values()), file)
    splits = [images.meta.splits[code] for code in images.columns.get("_split", ())] or [""] * len(images)
    owns = [[rows[number] for number in numbers] for numbers in of_image.values()]
    having = {split for split, own in zip(splits, owns, strict=True) if any(row.shapes for row in own)}
    if not having and not source.held_out:
        raise SourceError(f"{file.path} has no object in any row. To predict on it, leave out boxes, rle and label.")
    is_embedded = "_image_column" in images.columns
    builder = BoxIndexBuilder(source, (lambda row: ImageHeader.of(photo(images.row(row)))) if is_embedded else None)
    has_sizes = columns.image_size is not None or _are_image_sizes(owns, bool(columns.boxes))
    for path, split, own in zip(of_image, splits, owns, strict=True):
        annotated = bool(having) and (split in having or split not in ("test", "predict"))
        size = own[0].size if has_sizes else None
        builder.add_image(path, split, size or None, annotated, fractions=bool(columns.rle) and not size)
        objects = (pair for row in own for pair in zip(row.shapes, row.names, strict=False))
        for number, (shape, name) in enumerate(objects):
            if not columns.rle:
                builder.add_box(name, *shape)
            elif shape.crowd:
                builder.add_shape_to_ignore(_WHOLE_IMAGE, Place.of(number, shape.value.encode()), file.path)
            else:
                builder.add_box(name, _WHOLE_IMAGE, place=Place.of(number, shape.value.encode()))
    # With a row for each class of each image, a class may have only empty cells.
    naming = (row for own in owns for row in own if row.shapes or (columns.rle and len(own) > 1))
    names = {name for row in naming for name in row.names}
    declared = sorted(names, key=int) if all(map(WHOLE_NUMBER.fullmatch, names)) else sorted(names)
    index = builder.index(declared, stamps=images.columns["_stamp"])
    gathered = index.columns | images.columns | {name: index.columns[name] for name in ("_stamp", "_annotated")}
    if columns.rle:
        gathered["_runs"] = Texts.of("\n".join(one.value for row in own for one in row.shapes) for own in owns)
    index = Index.of_columns(gathered, images.meta).with_meta(classes=index.classes)
    check_val_has_targets(index, file.path)
    if source.classes is None and not source.class_map:
        check_spellings(index.classes, file.path)
    return index


def _first_rows(listed: Index, of_image: list[list[int]], file: TableFile) -> Index:
    """The first row of each image. Raises if another differs from it in what is said of the whole image."""
    first = np.zeros(len(listed), np.int64)
    first[np.concatenate(of_image)] = np.repeat([rows[0] for rows in of_image], list(map(len, of_image)))
    for name in sorted(listed.columns.keys() - {"_line", "_stamp", "_hash"}):
        column = listed.columns[name]
        values: Array = hash_texts(column) if isinstance(column, Texts) else column
        differs = (values != values[first]) & ~(np.isnan(values) & np.isnan(values[first]))
        if len(rows := np.nonzero(differs)[0]):
            lines = listed.columns["_line"][[first[rows[0]], rows[0]]]
            raise SourceError(
                f"{file.path}, rows {lines[0]} and {lines[1]}: both are of {listed.columns['_image'][rows[0]]}, but "
                f"they differ in {name.lstrip('_')}. Give all of an image's rows the same, or leave that column out."
            )
    return listed.take(np.array([rows[0] for rows in of_image]))


def _are_image_sizes(images: Sequence[Sequence[_Row]], has_boxes: bool) -> bool:
    """Whether columns such as `width` are about the image: they are the same in its rows, and not its boxes' sizes."""
    boxes = [(row.size, one.value) for own in images for row in own for one in row.shapes if has_boxes]
    are_box_sizes = boxes and all(size and abs(box[2] - box[0] - size[0]) <= 1 for size, box in boxes)
    return not are_box_sizes and all(row.size == own[0].size for own in images for row in own)


def _rows(columns: ObjectColumns, file: TableFile, unit: str) -> Iterator[_Row]:
    named = [name for names in columns.options().values() for name in names]
    taken = {file.position(name) for name in named}

    def others(names: Sequence[str]) -> list[str]:
        return [name for name in names if file.has_column(name) and file.position(name) not in taken]

    sizes = columns.image_size
    if sizes is None:
        sizes = next((pair for pair in _SIZE_COLUMNS if len(others(pair)) == len(pair)), ())
    # In a mask of classes, a crowd's pixels have its class, so only this flag matters.
    flags, marks = {name: name for name in others(["ignore"])}, list[str]()
    if columns.boxes:
        # Beside a column `objects.bbox`, the flags have names such as `objects.iscrowd`.
        prefix = "".join(columns.boxes[0].rpartition(".")[:2])
        flags = {name: found for name in corners.CROWD_FLAGS for found in others([name, prefix + name])}
        # An angle's name may end in its unit, as `rotation_deg` does.
        angles = [(name, start + name + unit) for name in corners.ANGLES for start in {"", prefix} for unit in _UNITS]
        flags |= {name: column for name, column in angles if others([column])}
        marks = others([start + name for name in corners.FORMAT_FIELDS for start in {"", prefix}])
    file.nested = set(map(file.own_name, columns.boxes))
    for chunk in file.chunks([*named, *sizes, *flags.values(), *marks]):
        for name in marks:
            _check_format(chunk.column(name), columns.box_format, unit)
        flag_columns = {flag: chunk.column(name) for flag, name in flags.items()}
        shapes = _runs(chunk.column(columns.rle)) if columns.rle else _boxes(chunk, columns)
        labels = chunk.column(columns.label) if columns.label else None
        numbers = [chunk.column(name).numbers("Give pixels, or set data.source.image_size=false.") for name in sizes]
        sides = np.nan_to_num(numbers).astype(np.int64).tolist()
        for at, own in enumerate(shapes):
            names = _names(labels, chunk.cells[labels.name][at], len(own)) if labels else [_OBJECT] * len(own)
            size = tuple(side[at] for side in sides)
            for flag, column in flag_columns.items() if own else ():
                values = _for_each(column, chunk.cells[column.name][at], len(own))
                crowds = (read_flags({flag: value}, file.path) for value in values)
                own = [_Shape(one.value, max(one.crowd, crowd)) for one, crowd in zip(own, crowds, strict=True)]
            yield _Row(own, names, size if all(size) else ())


def _check_format(marks: TextColumn, box_format: str, unit: str) -> None:
    """Refuses a column such as `bbox_mode` that names another format than the one in which the boxes are read."""
    for cell in marks.cells:
        for own, in_fractions in filter(None, map(corners.format_of_mark, written_items(cell, ","))):
            if own != box_format or (in_fractions and unit != "fractions"):
                setting = f"box_format={own}{' and unit=fractions' * in_fractions}"
                marks.refuse(cell, f"Set data.source.{setting}, and if rows differ, write them all in one format.")


def _for_each(column: TextColumn, cell: TextCell, count: int) -> list[str]:
    """A cell's value for each of its row's `count` objects. It has one for them all, or lists that of each."""
    if len(values := list(written_items(cell, ","))) not in (1, count):
        column.refuse(cell, f"Give one value for the row's {counted(count, 'object')}, or a list with that of each.")
    return values * (count // len(values))


def _names(labels: TextColumn, cell: TextCell, count: int) -> list[str]:
    """The class of each of a row's `count` objects. For none, it is any class that the row names."""
    texts = _for_each(labels, cell, count) if count else written_items(cell, ",")
    names = [normalize_class_name(without_decimal_zero(text)) for text in texts]
    if count and not all(names):
        labels.refuse(cell, "Give the class of the row's object.")
    return names if count else [name for name in names if not is_missing(name)]


def _words(cell: TextCell) -> list[str]:
    """What a cell lists, in any brackets. It is empty if the cell says that there is no object."""
    words = _BETWEEN.sub(" ", " ".join(cell_items(cell))).split()
    return [] if len(words) == 1 and (is_missing(words[0]) or words[0] in _NO_OBJECT) else words


def _runs(column: TextColumn) -> list[list[_Shape]]:
    texts = [" ".join(_words(cell)) for cell in column.cells]
    for cell, text in zip(column.cells, texts, strict=True):
        if text and not _RUNS.fullmatch(text):
            column.refuse(cell, "Give pairs of a run's start and its length, or leave it empty.")
    return [[_Shape(texts[code])] if texts[code] else [] for code in column.codes.tolist()]


def _boxes(chunk: TableChunk, columns: ObjectColumns) -> list[list[_Shape]]:
    """Each row's boxes."""
    box_format, (first, *others) = columns.box_format, map(chunk.column, columns.boxes)
    if not others:
        cells = [_in_cell(first, cell, box_format, chunk.file.path) for cell in first.texts()]
        return [cells[code] for code in first.codes.tolist()]
    fix = "Give a number, or leave all of the box's cells empty."
    rows = np.column_stack([column.numbers(fix) for column in (first, *others)])
    if (partial := np.isnan(rows).any(axis=1) & ~np.isnan(rows).all(axis=1)).any():
        raise SourceError(f"{chunk.file.path}, row {chunk.rows[partial.argmax()]}: {some(list(columns.boxes))}. {fix}")
    return [_shapes([row], box_format) for row in rows.tolist()]


def _in_cell(column: TextColumn, cell: str, box_format: str, table: object) -> list[_Shape]:
    """The boxes of a cell such as `[4, 4, 20, 20]`, `1 2 5 6;8 1 9 7` or `[{'x': 4, 'y': 4, 'w': 20, 'h': 20}]`."""
    count, shapes = BOX_FORMATS[box_format], list[_Shape]()
    parts = _dicts(column, cell, box_format, table) if "{" in cell else [(part, 0) for part in _NEXT_BOX.split(cell)]
    for text, crowd in parts:
        numbers = np.array([column.number(word) for word in _words(text)], float)
        if len(numbers) % count or np.isnan(numbers).any():
            column.refuse(cell, f"Give {count} numbers for each box, as in [4, 4, 20, 20], or leave it empty.")
        shapes += _shapes(numbers.reshape(-1, count).tolist(), box_format, crowd)
    return shapes


def _dicts(column: TextColumn, cell: str, box_format: str, table: object) -> Iterator[tuple[str, int]]:
    """For a cell of dicts, in JSON or as pandas writes them: the numbers of each box as text, and its crowd value."""
    forms = _CORNER_KEYS if box_format == "xyxy" else _SIZE_KEYS
    try:
        given = json.loads(cell) if '{"' in cell else ast.literal_eval(cell)
        boxes = [dict(box) for box in (given if isinstance(given, list) else [given]) if box]
    except (ValueError, SyntaxError, TypeError, RecursionError):
        column.refuse(cell, "Give a dict for each box, in JSON.")
    for box in boxes:
        if "original_width" in box:
            column.refuse(cell, "These are Label Studio's boxes, in percent and with their classes. Export COCO.")
        if not (keys := next((keys for keys in forms if box.keys() >= set(keys)), None)):
            column.refuse(cell, f"For box_format={box_format}, give each box the keys {', '.join(forms[0])}.")
        yield " ".join(str(box[key]) for key in keys), read_flags(box, table)


def _shapes(boxes: list[list[float]], box_format: str, crowd: int = 0) -> list[_Shape]:
    """These boxes, less those that only fill the cells of an image with no object: NaN, 0 or -1."""
    return [_Shape(corners_of(box, box_format), crowd) for box in boxes if max(box) > 0]
