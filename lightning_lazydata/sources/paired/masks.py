"""What the pixel values of a source's masks mean: its classes, `mask_values`, `ignore_index` and `overlap`."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, suggest
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.fields.scene import blocks_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.sources.annotated.class_masks import ClassMask, RunCode, RunLengths
from lightning_lazydata.sources.annotated.orientation import Canvas
from lightning_lazydata.sources.decoding.channels import channels_of
from lightning_lazydata.sources.decoding.images import ImageHeader
from lightning_lazydata.sources.decoding.mask_files import (
    FAINT,
    MOST_CLASSES,
    UNMAPPED,
    MaskFile,
    PlanesFile,
    not_ignored,
)
from lightning_lazydata.sources.decoding.survey import PALETTE_COLUMN
from lightning_lazydata.sources.decoding.volumes import VolumeData
from lightning_lazydata.sources.folders.paths import file_stamps

# Without names for the classes, their number is taken from this many masks, or fewer if they are large.
_LOOK_AT_MASKS, _LOOK_AT_PIXELS = 256, 100_000_000


class MaskOptions:
    """A source's `mask_values`, `ignore_index`, `classes` and `overlap`, checked: what the pixels of its masks mean."""

    overlap: str | None = None

    def __init__(self, mask_values: Any, ignore_index: Any, classes: Sequence[str] | None, overlap: Any = None) -> None:
        if config.one_of(overlap, (None, "last", "planes"), "data.source.overlap"):
            self.overlap = overlap
        if overlap == "planes" and (mask_values or ignore_index is not None):
            raise ConfigError("Planes hold only 0 and 1. Leave out data.source.mask_values and ignore_index.")
        if ignore_index is not None:
            ignore_index = config.whole_number(ignore_index, "data.source.ignore_index", UNMAPPED + 1, 2**31 - 1)
        given = config.plain(mask_values) or {}
        if not isinstance(given, Mapping):
            raise ConfigError(f"data.source.mask_values cannot be {given!r}. Give a mapping, such as {{255: 1}}.")
        given = {one: target for key, target in given.items() for one in _each_value(key)}
        names = list(dict.fromkeys(target for target in given.values() if isinstance(target, str)))
        if names and classes is None and any(not isinstance(t, str) and t != ignore_index for t in given.values()):
            raise ConfigError("data.source.mask_values mixes names and ids. Use one kind, or set data.source.classes.")
        self.ignore_index: int | None = ignore_index
        self.classes = list(classes) if classes is not None else names or None
        keys = [_key(key) for key in given]
        if len({is_color for _, is_color in keys}) > 1:
            raise ConfigError("data.source.mask_values mixes colours and single values. Use one kind.")
        self.by_color = any(is_color for _, is_color in keys)
        self.values = tuple((key, self._id(target)) for (key, _), target in zip(keys, given.values(), strict=True))

    def _id(self, target: Any) -> int:
        if isinstance(target, str):
            if target not in (self.classes or ()):
                raise ConfigError(
                    f"data.source.mask_values has {target!r}, which data.source.classes lacks. "
                    f"{suggest(target, self.classes or ())}"
                )
            return (self.classes or []).index(target)
        if self.ignore_index is not None and target == self.ignore_index:
            return self.ignore_index
        count = len(self.classes) if self.classes else MOST_CLASSES
        return config.whole_number(target, "A class id in data.source.mask_values", 0, count - 1)

    @property
    def field(self) -> str:
        """The name of the field that the masks become."""
        return "target" if self.overlap == "planes" else "mask"

    @property
    def field_kinds(self) -> dict[str, str]:
        return {"target": "planes"} if self.overlap == "planes" else {}

    def empty(self, photo: bytes, row: Mapping[str, Any]) -> ClassMask:
        """A mask of this image's size in which every pixel is 0."""
        nothing = RunLengths(b"", Canvas(*ImageHeader.of(photo, channels_of(row, "image"))[:2]), RunCode())
        return ClassMask(b"", nothing, (), int(row["_mask_classes"]), self.overlap, self.ignore_index)

    def file(
        self, data: bytes, classes: int, photo: bytes | None = None, row: Mapping[str, Any] = MappingProxyType({})
    ) -> MaskFile | PlanesFile:
        """A mask's file, undecoded. It has to fit its `photo`, and what its `row` says of all of the source's files."""
        if self.overlap == "planes":
            return PlanesFile(data, classes)
        channels = channels_of(row, "image")
        header = ImageHeader.of(photo, channels) if photo and not isinstance(photo, VolumeData) else None
        palette = dict(np.reshape(row.get(PALETTE_COLUMN, ()), (2, -1)).T.tolist())
        return MaskFile(data, self.values, self.by_color, classes, self.ignore_index, header, palette or None)

    def index_columns(
        self, masks: Texts, read: Callable[[str], bytes], place: object
    ) -> tuple[list[str], dict[str, Any]]:
        """The classes and the index's columns for masks at these paths. An empty path is no mask."""
        classes = self.find_classes(masks, read, place)
        counts = np.full(len(masks), len(classes), np.int32)
        return classes, {"_mask": masks, "_mask_classes": counts, "_annotated": np.diff(masks.offsets) > 0}

    def find_classes(self, masks: Texts, read: Callable[[str], bytes], place: object) -> list[str]:
        """The classes that were named, or else the ids up to the highest that a sample of the masks holds."""
        if self.classes is not None:
            return self.classes
        highest = max((target for _, target in self.values if target != self.ignore_index), default=0)
        failures, looked, pixels = [], 0, 0
        for name in (masks[row] for row in np.argsort(hash_texts(masks)).tolist() if masks[row]):
            if self.by_color or looked >= _LOOK_AT_MASKS or pixels >= _LOOK_AT_PIXELS:
                break
            looked += 1
            try:
                file = self.file(read(name), MOST_CLASSES)
                ids = file.decode()
                if isinstance(file, PlanesFile):
                    return [str(number) for number in range(ids.shape[2])]
                blocks = (block for _, _, block in blocks_of(ids))
                top = max(int(block.max(initial=0, where=not_ignored(block, self.ignore_index))) for block in blocks)
            except OSError as error:
                failures.append(f"{name}: {error}")
                continue
            pixels += ids.size
            if top >= max(FAINT, highest + 1) and (advice := file.soft_edges()):
                raise SourceError(f"{place}: {name} {advice}. If they are classes, list them in data.source.classes.")
            if top in (255, 65535) and top > highest:
                raise SourceError(
                    f"{place}: {name} has the value {top}. If that marks the object, set data.source.mask_values="
                    f"{{{top}: 1}}. If it marks pixels of no class, set data.source.ignore_index={top}."
                )
            highest = max(highest, top)
        if failures and len(failures) == looked:
            raise SourceError(f"{place}: no mask can be used. {failures[0]}.")
        return [str(number) for number in range(highest + 1)]


def mask_stamps(folder: Path, masks: Texts) -> Array:
    """The stamps of mask files. Those of lossy ones are changed, since earlier releases cached their blurred ids."""
    stamps, is_lossy = file_stamps(folder, masks), [name.lower().endswith((".jpg", ".jpeg", ".webp")) for name in masks]
    return np.asarray(stamps + (np.array(is_lossy) & (stamps != 0)))


def ignore_index_of(sources: Sequence[object]) -> int | None:
    """The `ignore_index` of the first of these sources that has one."""
    options = (value for source in sources for value in vars(source).values() if isinstance(value, MaskOptions))
    return next((found.ignore_index for found in options if found.ignore_index is not None), None)


def _each_value(key: Any) -> Iterable[Any]:
    """The values of a key of `mask_values` that is a range, such as `128-255`. Any other key stands for itself."""
    match = re.fullmatch(r"([0-9]{1,5}) ?- ?([0-9]{1,5})", str(key))
    return (match and range(int(match[1]), int(match[2]) + 1)) or [key]


def _key(key: Any) -> tuple[int, bool]:
    """A key of `mask_values` as a number, and whether it is a colour. YAML has no tuples, so it may be text."""
    text = ",".join(map(str, key)) if isinstance(key, tuple) else str(key).strip("()[] ")
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return int(text[1:], 16), True
    with contextlib.suppress(ValueError):
        parts = [int(part) for part in re.split(r"[,\s]+", text)]
        if len(parts) == 3:
            return int.from_bytes(bytes(parts)), True
        if len(parts) == 1 and abs(parts[0]) < 2**31:
            return parts[0], False
    raise ConfigError(
        f"data.source.mask_values has the key {key!r}. Its keys are what the masks hold: values such as 255, "
        "ranges such as '128-255', or colours such as '#ff0000' and '255,0,0'."
    )
