"""The `voc` source: Pascal VOC, with an XML file for each image, and lists of names for the splits."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError
from lightning_lazydata.files.user_files import read_whole
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.box_index import BoxIndexBuilder
from lightning_lazydata.sources.annotated.boxes import DetectionSource
from lightning_lazydata.sources.annotated.corners import around_rotated, crowd_of, degrees_of, is_set, read_flags
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import FileOptions
from lightning_lazydata.sources.folders.walk import walk
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.splits import named

_USUAL_IMAGES = ("JPEGImages", "images/{split}", "{split}/images", "images", "{split}", ".")
_LISTS = "ImageSets/Main/{split}.txt"


class Voc(DetectionSource):
    """Images with boxes in Pascal VOC's format.

    `root` has `JPEGImages`, `Annotations` and `ImageSets/Main`, or images with their XML files beside them.
    """

    def scan(self) -> Index:
        if self.masks:
            raise ConfigError("data.source.masks is set, but VOC's XML has none. Use data/source=segmentation.")
        builder, (template, words) = BoxIndexBuilder(self), self._image_folders(_USUAL_IMAGES)
        for folder_split, word in words.items():
            images, annotations = paths.fill_path(self.root, template, word), self._annotation_folder(template, word)
            photos = _by_stem(images, self.files)
            files = {paths.stem(name): str(annotations / name) for name in walk(annotations, (".xml",))}
            is_split = folder_split or self.lists is not None
            parts = {folder_split: list(photos)} if is_split else self._lists(photos, images)
            prefix = paths.key_prefix(self.root, images)
            for split, stems in parts.items():
                if files.keys().isdisjoint(stems) and split != "test":
                    raise MissingFileError(
                        f"{annotations} has no XML file with the name of {'a ' + split if split else 'an'} image in "
                        f"{images}. Set data.source.images and data.source.annotations to the two folders."
                    )
                for stem in stems:
                    if stem in files:
                        _add(builder, prefix + photos[stem], split, files[stem])
                    else:
                        builder.add_image(prefix + photos[stem], split, None, annotated=False)
        return self._finished(builder.index())

    def _annotation_folder(self, images: str, word: str) -> Path:
        if self.annotations:
            return require(paths.fill_path(self.root, self.annotations, word), "data.source.annotations")
        usual = [re.sub("JPEGImages|images", name, images) for name in ("Annotations", "annotations")]
        folders = (paths.fill_path(self.root, place, word) for place in (*usual, "Annotations") if place != images)
        return next((folder for folder in folders if folder.is_dir()), paths.fill_path(self.root, images, word))

    def _lists(self, photos: dict[str, str], images: Path) -> dict[str, list[str]]:
        """The names in each split, or all under "" if there are no lists."""

        def listed(word: str) -> list[str]:
            return list(_listed(paths.fill_path(self.root, _LISTS, word), photos, images))

        lists = {split: listed(word) for split, word in paths.find_splits(self.root, _LISTS).items()}
        if not lists.get("train") and paths.fill_path(self.root, _LISTS, "trainval").is_file():
            val = set(lists.pop("val", ()))
            lists |= {"train": [stem for stem in listed("trainval") if stem not in val], "val": sorted(val)}
        return {split: stems for split, stems in lists.items() if stems} or {"": list(photos)}


def _by_stem(images: Path, files: FileOptions) -> dict[str, str]:
    photos: dict[str, str] = {}
    for name in files.images_in(images):
        if (other := photos.setdefault(files.stem(name), name)) != name:
            raise SourceError(f"{images} has both {other} and {name}, which would share an XML file. Rename one.")
    return photos


def _listed(path: Path, photos: dict[str, str], images: Path) -> Iterator[str]:
    """The stem of each image that a split's list file names."""
    lines, stems = paths.read_lines(path), list(photos)
    rows = named.find_rows(list(photos.values()), [line for _, line in lines], None)
    for (number, line), row in zip(lines, rows, strict=True):
        name = paths.normalize_path(line.strip('"'))
        found = [] if row is None or row == named.AMBIGUOUS else [stems[row]]
        spellings = (name, paths.stem(name), *found, paths.stem(name.rpartition("/")[2]))
        if (stem := next((stem for stem in spellings if stem in photos), None)) is None:
            raise MissingFileError(
                f"{path}, line {number}: {images} has no image named {line[:200]!r}. Correct or remove the line."
            )
        yield stem


def _add(builder: BoxIndexBuilder, key: str, split: str, path: str) -> None:
    """Adds an image, and the boxes in its XML file."""
    try:
        top = ElementTree.fromstring(read_whole(path))
    except SourceError:
        raise
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise SourceError(f"{path} cannot be read as XML ({error}). Mend it, and save it as UTF-8.") from error
    if top.tag != "annotation":
        raise SourceError(f"{path} starts with <{top.tag}>, where VOC has <annotation>. Export it as Pascal VOC.")
    size = top.find("size")
    builder.add_image(key, split, [int(_number(size, side, path, "0")) for side in ("width", "height")])
    # Only direct children: a person's <part>s have boxes of their own.
    for thing in top.findall("object"):
        if is_set(thing.findtext("deleted")):
            continue
        if not (name := normalize_class_name(thing.findtext("name") or "")):
            raise SourceError(f"{path} has an <object> with no <name>. Give it its class.")
        if not (boxes := thing.findall("bndbox")):
            raise SourceError(f"{path} has an <object> with no <bndbox>. Export upright boxes, or COCO's JSON.")
        # CVAT writes what VOC has no tag for as attributes.
        attributes = {one.findtext("name"): one.findtext("value") for one in thing.findall("attributes/attribute")}
        degrees = degrees_of(attributes.get("rotation"))
        for box in boxes:
            crowd = max(read_flags({tag.tag: tag.text for tag in (*thing, *box)}, path), crowd_of(attributes))
            corners = [_number(box, side, path) for side in ("xmin", "ymin", "xmax", "ymax")]
            builder.add_box(name, around_rotated(corners, degrees) if degrees else corners, crowd)


def _number(parent: ElementTree.Element | None, tag: str, path: str, default: str = "") -> float:
    text = (None if parent is None else parent.findtext(tag)) or default
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        problem = f"has <{tag}>{text}</{tag}>" if text else f"has an <object> with no <{tag}> in its <bndbox>"
        raise SourceError(f"{path} {problem}. Give a number of pixels there, such as 12.5.")
    return number
