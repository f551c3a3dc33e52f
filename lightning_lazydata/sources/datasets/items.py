"""Converts the items of a user's dataset (tuples or dicts, of PIL images, tensors or arrays) to samples."""

import contextlib
import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError, log
from lightning_lazydata.fields.kinds import spatial_axes, with_own_names
from lightning_lazydata.fields.sample import Array, Sample, with_channels
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding.channels import CHANNELS, common_place, place_in_items
from lightning_lazydata.sources.decoding.formats import with_palette_alpha
from lightning_lazydata.sources.decoding.images import COLORS, in_color
from lightning_lazydata.sources.decoding.survey import judge, lost_in_color

# What a pair's target may have besides its boxes and labels, and in what form.
_OPTIONAL = {
    "masks": "0 and 1 in boxes x height x width",
    "keypoints": "boxes x keypoints x 2 or 3",
    "area": "one number for each box",
}


class ItemForm:
    """Converts a dataset's item to a sample. `place` names the dataset in errors."""

    #: The declared kinds of fields.
    kinds: Mapping[str, str] = {}
    #: What `decide_channels` found, by a field's name and the usual place for its type.
    places: dict[tuple[str, str], str] | None = None

    def __init__(self, place: str, fields: Any, color: str, channels: str) -> None:
        self.place, self.fields = place, config.plain(fields)
        if not isinstance(self.fields, Mapping | None):
            raise ConfigError(f"data.source.fields cannot be {fields!r}. Give a mapping, as in {{image: 0, label: 2}}.")
        self.color = config.one_of(color, COLORS, "data.source.color")
        self._left_out: set[str] = set()
        self.channels = config.one_of(channels, CHANNELS, "data.source.channels")

    def with_kinds(self, kinds: Mapping[str, str]) -> Self:
        form = copy.copy(self)
        form.kinds, form.places = {**self.kinds, **kinds}, None
        return form

    def decide_channels(self, items: Iterable[Any]) -> None:
        """Decides from some of the dataset's items where the channels of each field are, for all of them."""
        shapes = defaultdict(list)
        for name, value in (entry for item in items for entry in self._values(item).items()):
            if len(shape := getattr(value, "shape", ())) == 3:
                shapes[name, _usual_place(value)].append(tuple(shape))
        self.places = {
            (name, usual): common_place(own, functools.partial(place_in_items, usual=usual))
            for (name, usual), own in shapes.items()
        }

    def check_color(self, items: Mapping[int, Any]) -> None:
        """Refuses PIL images that `color` would make dark or blank. It takes some items, by their numbers."""
        seen = []
        for number, item in items.items():
            image = self._values(item).get("image")
            # A palette becomes RGB even if `color` is unchanged.
            if isinstance(image, Image.Image) and (self.color != "unchanged" or image.mode == "P"):
                stored = with_channels(np.asarray(with_palette_alpha(image)))
                seen.append(lost_in_color(stored, functools.partial(self._in_color, image)) | {"key": f"item {number}"})
        judge(seen, self.place, "image")

    def _channel_place(self, name: str, usual: str, shape: Sequence[int]) -> str:
        decided = (self.places or {}).get((name, usual), "auto")
        return place_in_items(shape, usual=usual) if decided == "auto" else decided

    def _values(self, item: Any) -> dict[str, Any]:
        """The item's values under the names that their fields have in a sample."""
        named = with_own_names(self._named(item), self.kinds)
        first = self._first_image(named)
        return {"image" if name == first else name: value for name, value in named.items()}

    def sample(self, item: Any, number: int) -> Sample:
        sample = self._values(item)
        is_pair = not (self.fields or isinstance(item, Mapping))
        optional = {name: sample.pop(name) for name in _OPTIONAL if is_pair and "boxes" in sample and name in sample}
        sample = {name: self._field(name, value, number, "boxes" in sample) for name, value in sample.items()}
        if "boxes" in sample and "masks" in sample and "image" in sample:
            count, size = len(sample["boxes"]), sample["image"].shape[:2]
            sample["masks"] = array_fields.as_instances(sample["masks"], count, size)
        for name, value in optional.items():
            sample |= self._optional_field(name, value, sample, number)
        return sample

    def _optional_field(self, name: str, value: Any, sample: Sample, number: int) -> Sample:
        """The masks, keypoints or areas of a pair's target. In another form, such as polygons, they are left out."""
        count = len(sample["boxes"])
        with contextlib.suppress(SourceError, UnreadableError):
            array = np.asarray(self._field(name, value, number, has_boxes=True))
            if name == "masks" and "image" in sample:
                return {name: array_fields.as_instances(array, count, sample["image"].shape[:2])}
            if name == "keypoints" and array.ndim == 3 and array.shape[::2] in ((count, 2), (count, 3)):
                return {name: array}
            if name == "area" and array.shape == (count,):
                return {"box_area": array.astype(np.float32)}
        if count and name not in self._left_out:
            self._left_out.add(name)
            log.info("a target of %s has %s that are not %s, so they are left out", self.place, name, _OPTIONAL[name])
        return {}

    def image_name(self, item: Any) -> str | None:
        """For an item with no field `image`, the name of the declared image that takes its place."""
        return self._first_image(self._named(item))

    def _first_image(self, named: Mapping[str, Any]) -> str | None:
        images = (name for name, kind in self.kinds.items() if kind == "image" and name in named)
        return None if "image" in named else next(images, None)

    def image(self, value: Any) -> Array:
        """A PIL image, tensor or array, as an item's image is converted."""
        # Its layout may differ from that of the dataset's items.
        return np.asarray(ItemForm(self.place, None, self.color, self.channels)._field("image", value, 0))  # noqa: SLF001

    def _named(self, item: Any) -> dict[str, Any]:
        """The item's values by field name: as `fields` says, or else by the usual forms of an item."""
        if self.fields:
            try:
                return {name: item[place] for name, place in self.fields.items()}
            except (LookupError, TypeError) as error:
                raise self._misfit(item, f"have no {error}") from error
        if isinstance(item, Mapping):
            if "image" not in item and "features" not in item and not self._first_image(item):
                raise self._misfit(item, "have neither an image nor features")
            entries = with_own_names(entries_of(item), self.kinds)
            # Hugging Face's sets call a sample's class `labels`.
            if "labels" in entries and not {"label", "boxes"} & entries.keys():
                entries["label"] = entries.pop("labels")
            return entries
        given, *targets = parts_of(item)
        if len(targets) > 1 or isinstance(given, str | list | tuple):
            raise self._misfit(item, "are not an input and a target")
        named = {"image" if _axes(given) > 1 else "features": given}
        for target in targets:
            if isinstance(target, Mapping) and "boxes" in target and "labels" in target:
                named |= {name: target[name] for name in ("boxes", "labels", *_OPTIONAL) if name in target}
            elif isinstance(target, Mapping) and target.keys() <= {"image_id"}:
                # As torchvision's CocoDetection gives an image with no objects.
                named |= {"boxes": (), "labels": np.arange(0)}
            elif target is not None:
                named[self._dense_name(target) if "image" in named and _axes(target) > 1 else "label"] = target
        return named

    def _dense_name(self, target: Any) -> str:
        """The field name for the target of `(image, array)`: the only one in `kinds`, or else `mask`."""
        declared = [(name, kind) for name, kind in self.kinds.items() if name != "image" or kind == "image"]
        name, kind = declared[0] if len(declared) == 1 else ("mask", "value")
        # `additional_targets` may declare an image or a mask that the Dataset does not have.
        if kind in ("image", "mask") and (array := array_fields.to_numpy(target)).dtype.kind != "f":
            return "mask" if array.squeeze().ndim <= spatial_axes(self.kinds) else name
        return name

    def _misfit(self, item: Any, why: str) -> SourceError:
        form = list(item) if isinstance(item, Mapping) else [type(part).__name__ for part in parts_of(item)]
        return SourceError(
            f"The items of {self.place} are {form}, and {why}. Give each field's key or position in "
            "data.source.fields, as in {image: 0, label: 2}."
        )

    def _field(self, name: str, value: Any, number: int, has_boxes: bool = False) -> Any:
        kind = name if name in ("image", "mask") else self.kinds.get(name)
        if isinstance(value, str) and kind in (None, "value") and name != "features":
            return value
        channels = self.channels
        if isinstance(value, Image.Image):
            value, channels = (self._in_color(value) if kind == "image" else value), "last"
        try:
            array = array_fields.to_numpy(value)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise SourceError(
                f"Item {number} of {self.place} has a {type(value).__name__} as its {name}. Return numbers or text, "
                "or leave it out with data.source.fields. COCO and VOC have sources of their own."
            )
        if name == "boxes":
            return array.astype(np.float32).reshape(-1, 4)
        if name == "masks" and has_boxes:
            return array
        if array_fields.has_pixels(kind) and channels == "auto" and array.ndim == 3:
            channels = self._channel_place(name, _usual_place(value), array.shape)
        return array_fields.as_field(name, array, channels, kind, spatial_axes(self.kinds))

    def _in_color(self, image: Image.Image) -> Array:
        if image.mode.startswith("I;16"):
            # Pillow's own conversion would cut every value down to 255.
            return in_color(with_channels(np.asarray(image, np.uint16)), self.color)
        plain = {"1": "L", "P": "RGB", "CMYK": "RGB", "YCbCr": "RGB"}.get(image.mode, image.mode)
        mode = {"rgb": "RGB", "gray": "L"}.get(self.color, plain)
        return np.asarray(image if mode == image.mode else image.convert(mode))


def entries_of(item: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a dict item, without those whose names are reserved."""
    return {name: value for name, value in item.items() if name not in ("key", "index") and name[:1] != "_"}


def image_id_of(item: Any) -> Sample:
    """The `image_id` of a dict item or a pair's target, as the index's column `_image_id`, if it is one integer."""
    if isinstance(target := parts_of(item)[-1], Mapping):
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            return {"_image_id": np.array(operator.index(array_fields.to_numpy(target["image_id"]).item()), np.int64)}
    return {}


def parts_of(item: Any) -> Sequence[Any]:
    """The values of a tuple or list item. Any other item is one value."""
    return item if isinstance(item, tuple | list) else (item,)


def _usual_place(value: Any) -> str:
    return "first" if isinstance(value, torch.Tensor) else "last"


def _axes(value: Any) -> int:
    return 2 if isinstance(value, Image.Image) else int(getattr(value, "ndim", 0))
