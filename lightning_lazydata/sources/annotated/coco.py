"""The `coco` source: boxes, keypoints if there are any, and masks if they are asked for, from COCO's JSON."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, log, some
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.box_index import BoxIndexBuilder, check_repeated_names
from lightning_lazydata.sources.annotated.boxes import FAR_EDGES, DetectionSource
from lightning_lazydata.sources.annotated.coco_file import CocoFile, Id, has_keypoints, keypoint_names
from lightning_lazydata.sources.annotated.corners import box_format_option
from lightning_lazydata.sources.annotated.flip_pairs import pairs_by_name
from lightning_lazydata.sources.annotated.instances import Place
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.folders import paths
from lightning_lazydata.sources.folders.base import Loader
from lightning_lazydata.sources.folders.file_lists import moved_files
from lightning_lazydata.sources.labels.classes import Classes
from lightning_lazydata.sources.labels.parse import normalize_class_name
from lightning_lazydata.splits.names import SPLIT_WORD

_USUAL_ANNOTATIONS = (
    *("annotations/instances_{split}.json", "annotations/{split}.json", "{split}/_annotations.coco.json"),
    *(
        "{split}.json",
        "annotations/instances_default.json",
        "_annotations.coco.json",
        "annotations.json",
        "result.json",
    ),
)
_USUAL_IMAGES = ("{split}", "images/{split}", "{split}/images", "images", ".")
# So many objects are not all crowds by chance.
_MANY_OBJECTS = 10


class Coco(DetectionSource):
    """Images with boxes in COCO's format. `root` is a folder in COCO's layout, or one JSON file.

    With `masks`, each box also has the mask of its `segmentation`. `box_format` is for a file whose boxes are not x, y,
    width and height, and that does not say so. `crowds` says whether `iscrowd` marks crowds, since some tools set it on
    every mask.
    """

    box_format: str | None = None
    crowds: bool | None = None

    def __init__(
        self,
        root: str | Path,
        *,
        images: str | None = None,
        annotations: str | None = None,
        lists: str | bool | None = None,
        box_format: str | None = None,
        crowds: bool | None = None,
        masks: bool | str = False,
        overlap: str | None = None,
        ignore_index: int | None = None,
        unit: str = "auto",
        drawn_on: str = "auto",
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        extensions: Sequence[str] | None = None,
        loader: Loader | None = None,
    ) -> None:
        self._set_paths(root, images, annotations, lists)
        self._set_objects(classes, masks, overlap, ignore_index, unit, drawn_on)
        self._set_files(color, bands, extensions, loader)
        self._set_options(box_format=box_format_option(box_format))
        self._set_options(crowds=config.one_of(crowds, (None, True, False), "data.source.crowds"))

    def _has_keypoints(self) -> bool:
        return has_keypoints(next(iter(self._files().values())))

    def flip_pairs(self) -> list[tuple[int, int]] | None:
        path = next(iter(self._files().values()))
        found = {tuple(pairs_by_name(names, path)) for names in keypoint_names(path)}
        if len(found) > 1:
            raise ConfigError(
                f"data.flip_pairs is auto, but the categories of {path} have their left and right keypoints at "
                "different positions. Give them one order, or do not flip."
            )
        return next((list(pairs) for pairs in found if pairs), None)

    def scan(self) -> Index:
        builder, category_ids = BoxIndexBuilder(self), dict[str, list[tuple[str, Id]]]()
        image_ids, files = list[Id](), list[str]()
        for split, path in self._files().items():
            file = CocoFile.read(path)
            category_ids[split] = _categories(file, path)
            self._add_file(file, path, split, {str(number): name for name, number in category_ids[split]}, builder)
            image_ids += [image.id for image in file.images]
            files += [self._name_of(path)] * len(file.images)
        classes = [name for own in category_ids.values() for name, _ in own]
        whole = all(isinstance(number, int) and abs(number) < 2**63 for number in image_ids)
        columns = {"image_id": image_ids if whole else list(map(str, image_ids))}
        index = builder.index(classes, columns | ({"_segmentation_file": files} if self.masks else {}), category_ids)
        # Any source may have a field `image_id`. This column says that the ids are those of a COCO file.
        index.columns["_image_id"] = index.columns["image_id"]
        if self.classes is None and not self.class_map and index.box_labels is not None:
            self._log_unused_classes(index)
        return self._finished(index)

    def _read_segmentations(self, path: Path, places: Sequence[Place]) -> list[bytes]:
        texts = []
        with open_file(path) as file:
            for place in places:
                file.seek(place.start)
                texts.append(file.read(place.length))
        return texts

    def _name_of(self, path: Path) -> str:
        """A file's path from the anchor."""
        return f"{paths.key_prefix(self.anchor, path.parent)}{path.name}"

    def _log_unused_classes(self, index: Index) -> None:
        """Logs the categories that have no boxes and move later ones up, as Roboflow's parent category does."""
        classes, used = index.classes, set(np.unique(index.columns["_box_labels"].values).tolist())
        unused = [repr(classes[number]) for number in range(1, max(used, default=0)) if number not in used]
        # Many gaps mark a part of a larger set, which is meant to keep that set's labels.
        if unused and (1 not in used or len(unused) <= 3):
            kept = [classes[number] for number in sorted(used)]
            setting = f"data.source.classes={kept}" if len(kept) <= 25 else "data.source.classes to the others"
            log.info("%s: %s has no boxes, but keeps its label. To drop it, set %s", self.root, some(unused), setting)

    def _files(self) -> dict[str, Path]:
        """Each split's JSON file. The split is "" if the data has none."""
        if require(self.root).is_file() and not self.annotations:
            return {"": self.root}
        if found := paths.first_found(self.anchor, [self.annotations] if self.annotations else _USUAL_ANNOTATIONS):
            return {split: paths.fill_path(self.anchor, found[0], word) for split, word in found[1].items()}
        raise MissingFileError(
            f"{self.anchor} has no {self.annotations or _USUAL_ANNOTATIONS[0]}. Set data.source.annotations to the "
            "JSON file; {split} in it stands for train, val and test, with or without a year."
        )

    def _add_file(
        self, file: CocoFile, path: Path, split: str, names: dict[str, str], builder: BoxIndexBuilder
    ) -> None:
        annotations, of_image = file.annotations or [], defaultdict[str, list[int]](list)
        for number, annotation in enumerate(annotations):
            of_image[str(annotation.image_id)].append(number)
        ids = {str(image.id) for image in file.images}
        if len(ids) < len(file.images):
            raise SourceError(f"{path} gives two images the same id. Give each its own.")
        if strays := sorted(of_image.keys() - ids):
            raise SourceError(f"{path} has annotations for the image_id {strays[0]}, which it does not list. Add it.")
        prefix, files = self._located(path, [paths.normalize_path(image.file_name) for image in file.images])
        annotated = bool(annotations) or (file.annotations is not None and split != "test")
        if annotated and files and not annotations and not self.held_out:
            Check.NO_OBJECTS.refuse(
                f"{path} has images and no annotations, as after an export that left them out, so every image would "
                "count as background. Export it again, or give it as predict."
            )
        has_crowds = file.has_crowds(path) if self.crowds is None else self.crowds
        crowds = [(has_crowds and bool(one.iscrowd)) or one.is_ignored for one in annotations]
        if len(crowds) >= _MANY_OBJECTS and not self.held_out and all(crowds):
            Check.NO_OBJECTS.refuse(
                f"{path} marks every object as a crowd, as some tools do with all masks, and training drops crowds. "
                "If they are single objects, set data.source.crowds=false."
            )
        if not self.box_format and file.looks_like_corners():
            raise SourceError(
                f"{path}: many boxes overrun their images as x, y, width and height, and all fit as two corners. Set "
                "data.source.box_format to xyxy, or to xywh."
            )
        places, usual = file.places(path) if self.masks else None, file.marked_format
        builder.begin_file(path)
        for image, name in zip(file.images, files, strict=True):
            size = (0, 0) if self.unit in FAR_EDGES else (image.width or 0, image.height or 0)
            builder.add_image(name if name.startswith("/") else prefix + name, split, size, annotated)
            for number in of_image.get(str(image.id), ()):
                annotation, place = annotations[number], () if places is None else places[number].tolist()
                if (category := names.get(str(annotation.category_id))) is None:
                    raise SourceError(
                        f"{path}: {name} has the category_id {annotation.category_id}, which it does not list. Add it."
                    )
                if len(points := annotation.keypoints or ()) % 3:
                    raise SourceError(
                        f"{path}: {name} has keypoints of {len(points)} numbers. Give x, y and visibility for each."
                    )
                mark = self.box_format or (usual if (own := annotation.marked_format) is None else own)
                if self.masks == "classes" and annotation.is_ignored:
                    builder.add_shape_to_ignore(annotation.box(mark, size, path), place, path)
                    continue
                # Training needs no area, so anything but a number passes as none.
                area = annotation.area if type(annotation.area) in (int, float) else 0
                builder.add_box(category, annotation.box(mark, size, path), crowds[number], points, place, area)

    def _located(self, path: Path, files: list[str]) -> tuple[str, list[str]]:
        """Finds the folder of one JSON file's images. Returns it as the prefix of their keys, and their paths in it."""
        words = [match[0] for match in re.finditer(rf"(?<![a-zA-Z]){SPLIT_WORD}(?![a-zA-Z])", self._name_of(path))]
        near = [self.anchor, path.parent, path.parent.parent if path.parent.name == "annotations" else path.parent]
        places = [(self.anchor, self.images)] if self.images else [(top, one) for one in _USUAL_IMAGES for top in near]
        folders = list(dict.fromkeys(paths.fill_path(*place, words[-1] if words else "default") for place in places))
        usual = next((one for one in folders if not files or any(os.path.isfile(one / n) for n in files[:100])), None)
        for folder in [usual] if usual else filter(Path.is_dir, folders):
            if (moved := moved_files(folder, files, self.files.any_extension, path)) or usual:
                return paths.key_prefix(self.anchor, folder), [moved.get(file, file) for file in files]
        raise MissingFileError(
            f"{path} lists {files[0]}, which is not in {folders[0] if self.images else 'any of the usual folders'}. "
            "Set data.source.images to the folder where its file names start."
        )


def _categories(file: CocoFile, path: Path) -> list[tuple[str, Id]]:
    """The name and id of each of a file's categories, in the order of their ids."""
    categories = sorted(file.categories, key=lambda category: (len(str(category.id)), str(category.id)))
    names = {str(category.id): normalize_class_name(str(category.name)) for category in categories}
    if len(names) < len(categories):
        raise SourceError(f"{path} gives two categories the same id. Give each its own.")
    ids = {str(annotation.category_id) for annotation in file.annotations or ()}
    check_repeated_names(used := [name for number, name in names.items() if number in ids], path)
    if "" in used:
        raise SourceError(f"{path} has a category with no name. Give it one.")
    return [(names[str(category.id)], category.id) for category in categories]
