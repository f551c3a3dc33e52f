"""Turns what `predict_step` returned for one loader into rows, masks and COCO results in the source's coordinates."""

import functools
import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile
import torch

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import PLANE_ON
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.index.categories import category_ids_in_row
from lightning_lazydata.loading.loader import Loader
from lightning_lazydata.ops.placement import Placement
from lightning_lazydata.predictions.files import MaskImage
from lightning_lazydata.predictions.to_source import InverseTransform, as_array, check_planes
from lightning_lazydata.samples.originals import image_ids, images_of
from lightning_lazydata.sources.annotated.class_masks import RunCode
from lightning_lazydata.sources.decoding.volumes import nifti_bytes
from lightning_lazydata.state.module_state import ModuleState

#: The entries of a dict that may hold the prediction: a batch's own, Hugging Face's and torchvision's.
_ENTRIES = ("mask", "label", "logits", "out")
_OF_BOXES = ("boxes", "labels", "scores", "masks", "keypoints")
_DIGITS, _MOST_SCORE = 3, 1e25


class Prediction(NamedTuple):
    """One sample's prediction, ready to be written or stitched. Of the fields after `row`, only one is set."""

    row: int
    #: The cells of a table's row, with their headings.
    cells: list[tuple[str, Any]] | None = None
    #: By its key, the file or the run lengths of each mask. A clip has one for each frame.
    masks: dict[str, MaskImage | dict[str, str]] | None = None
    #: A patch's class ids, scores or planes, and the part of it that the model has seen.
    patch: tuple[Array, tuple[slice, ...]] | None = None
    results: list[dict[str, Any]] | None = None


def per_sample(outputs: Any, count: int, labels: Collection[str] = ()) -> list[Any]:
    """What `predict_step` returned, as an array for each sample; for detection or several `labels`, a dict of them."""
    for named in (_entry(outputs), outputs):
        if isinstance(named, Mapping) and (names := [name for name in labels if name in named]):
            columns = (per_sample(named[name], count) for name in names)
            return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
    if isinstance(outputs, Mapping) and "boxes" in outputs:
        names = [name for name in _OF_BOXES if name in outputs]
        outputs = [{name: outputs[name][at] for name in names} for at in range(len(outputs["boxes"]))]
    given = _entry(outputs)
    if not isinstance(given, list | tuple | np.ndarray | torch.Tensor) or getattr(given, "ndim", 1) == 0:
        raise _unusable(f"a {type(outputs).__name__}")
    if isinstance(given, list | tuple) and _are_several_outputs(given):
        raise _unusable(f"a {type(given).__name__} of several outputs")
    if len(given) != count:
        raise _unusable(f"a {type(given).__name__} of {len(given)} for a batch of {count}")
    return [
        {name: as_array(one[name]) for name in _OF_BOXES if name in one}
        if isinstance(one, Mapping) and "boxes" in one
        else as_array(_entry(one))
        for one in (as_array(given) if isinstance(given, torch.Tensor) else given)
    ]


def _are_several_outputs(given: list[Any] | tuple[Any, ...]) -> bool:
    """Whether this is as from `return ids, scores`, which for a batch of two has the length of a value for each."""
    batched = [one for one in given if isinstance(one, list | tuple) or getattr(one, "ndim", 0) > 0]
    if isinstance(given, tuple):
        return bool(batched) or any(isinstance(one, Mapping) and "boxes" not in one for one in given)
    return len({(one.dtype, one.ndim) for one in batched if hasattr(one, "ndim")}) > 1


def _entry(value: Any) -> Any:
    return next((value[name] for name in _ENTRIES if name in value), value) if isinstance(value, Mapping) else value


def _name(label: int, classes: list[str]) -> str:
    if classes and not 0 <= label < len(classes):
        raise ConfigError(f"predict_step gave the class id {label}, but there are {len(classes)} classes.")
    return classes[label] if classes else str(label)


def _unusable(what: str) -> ConfigError:
    return ConfigError(
        f"PredictionWriter cannot write {what}. Have predict_step return, for each sample, a class id or scores, a "
        "mask of class ids or scores for two or more classes, or a dict with boxes and labels."
    )


class PredictionConverter:
    """Converts the model's output for one sample into a `Prediction`. Every rank has one.

    `scores` is the writer's argument. With a `run_code`, masks become run lengths.
    """

    def __init__(self, state: ModuleState, loader: Loader, scores: bool, run_code: RunCode | None) -> None:
        self._writes_scores, self._run_code = scores, run_code
        collator, self._pipeline_number = loader.dataset.collator, loader.config.maker.pipeline_number
        self._state, self._stage, self._is_clip = state, collator.stage.name, state.settings.schema.image_kind == "clip"
        #: The grid of the patches that have to be stitched. A clip's frames are whole images.
        self.grid = None if self._is_clip else state.settings.grid
        self.index, self._classes = collator.samples.index, state.classes
        self._targets = state.trained.targets_of(self.index, state.settings.pipeline.schema)
        self.has_planes = "planes" in self._targets
        #: The classes of each of several named labels.
        self.labels: dict[str, list[str]] = self._targets.get("label_classes", {})

    @functools.cached_property
    def inverse(self) -> InverseTransform:
        if self._stage != "eval":
            raise ConfigError("PredictionWriter takes masks and boxes back through eval only. Give it that stage.")
        if self._pipeline_number != self._state.pipeline_number:
            raise ConfigError("The module's pipeline has changed since this loader was made. Make a new one.")
        inverse = InverseTransform.of(self._state)
        if not np.array_equal(inverse.index.hashes, self.index.hashes):
            raise ConfigError("The module's samples have changed since this loader was made. Make a new one.")
        return inverse

    def __call__(self, row: int, given: Array | Sample) -> Prediction:
        if isinstance(given, dict) and "boxes" not in given:
            return Prediction(row, cells=[cell for name in given for cell in self._cells(row, given[name], name)])
        if isinstance(given, dict):
            return Prediction(row, results=self._results(row, given))
        if given.ndim < 2 and given.dtype.kind in "biufU":
            return Prediction(row, cells=self._cells(row, given))
        if self.has_planes:
            return self._planes(row, given)
        axes = self._state.settings.schema.axes
        given = given[0] if given.ndim == axes + 1 and len(given) == 1 else given
        if given.dtype.kind not in {axes: "biu", axes + 1: "f"}.get(given.ndim, ""):
            raise _unusable(f"{given.dtype} of shape {given.shape}")
        if given.ndim > axes and not self._classes and "maps" in self._targets:
            raise ConfigError("PredictionWriter writes no maps, only classes. Take each back with dm.to_source.")
        given = self._scores(row, given) if given.ndim > axes else given
        placement = self.inverse.placement(row, in_window=True)
        undone = functools.partial(self.inverse.undone, placement, "mask")
        if given.ndim == axes:
            ids = self.storable(undone(given.astype(np.uint8) if given.dtype == bool else given))
        elif self.grid:
            # A copy, since the stitcher keeps it, and it may be a view of a whole batch.
            return Prediction(row, patch=(undone(given).copy(), placement.region))
        else:
            ids = self.storable(self._highest(given, placement))
        if self.grid:
            return Prediction(row, patch=(ids, placement.region))
        masks = zip(self.inverse.frames(row), ids, strict=True) if self._is_clip else [(self.index.keys[row], ids)]
        return Prediction(row, masks={key: self.encoded(mask, row) for key, mask in masks if key is not None})

    def _highest(self, scores: Array, placement: Placement) -> Array:
        """The best class at each pixel of the source. A class at a time, since all may not fit into memory."""
        ids = np.full(placement.source, self.inverse.fill, np.int32)
        best, seen = np.full(ids[placement.region].shape, -np.inf, scores.dtype), ids[placement.region]
        for number, plane in enumerate(scores):
            undone = self.inverse.undone(placement, "mask", plane)[placement.region]
            np.copyto(seen, number, where=undone > best)
            np.maximum(best, undone, out=best)
        return ids

    def encoded(self, ids: Array, image: int) -> MaskImage | dict[str, str]:
        """A mask as a PNG file, as the run lengths of each class but the background, or for a volume as NIfTI."""
        if ids.ndim == 3:
            if self._run_code:
                raise ConfigError("PredictionWriter writes the masks of volumes as NIfTI. Leave masks='rle' out.")
            return MaskImage(".nii.gz", nifti_bytes(ids, self.inverse.scan(image)))
        if self._run_code is None:
            return MaskImage(".png", bytes(cv2.imencode(".png", ids)[1]))
        numbers = range(1, len(self._classes) or max(2, int(ids.max()) + 1))
        return {_name(number, self._classes): self._run_code.encode(ids == number) for number in numbers}

    def encoded_planes(self, planes: Sequence[Array]) -> MaskImage | dict[str, str]:
        """Classes that may overlap, as the run lengths of each, or as a TIFF file with a band for each."""
        if self._run_code:
            return {_name(at, self._classes): self._run_code.encode(plane > 0) for at, plane in enumerate(planes)}
        bands, layout = np.stack(planes, axis=-1).astype(np.uint8) * PLANE_ON, "contig" if len(planes) > 1 else None
        bands = bands if layout else bands[..., 0]
        tifffile.imwrite(file := io.BytesIO(), bands, photometric="minisblack", planarconfig=layout, compression="zlib")
        return MaskImage(".tif", file.getvalue())

    def _planes(self, row: int, given: Array) -> Prediction:
        """The prediction of a model that was trained on a plane for each class."""
        if given.shape[:-2] != (len(self._classes) or len(given),) or not ((given >= 0) & (given <= 1)).all():
            raise ConfigError(
                f"predict_step gave {given.dtype} of shape {given.shape} for {self.index.keys[row]}. Return a plane "
                "for each class, of booleans or probabilities, as in `logits > 0`."
            )
        given = given if given.dtype.kind == "f" else given.astype(np.uint8)
        planes = self.inverse.undone(placement := self.inverse.placement(row, in_window=True), "masks", given)
        if self.grid:
            return Prediction(row, patch=(planes.copy(), placement.region))
        return Prediction(row, masks={self.index.keys[row]: self.encoded_planes(list(planes > 0.5))})

    def _scores(self, row: int, scores: Array) -> Array:
        """The scores with infinities clipped, so that they can be blended. NaN is an error."""
        if np.isfinite(scores).all():
            return scores
        if np.isnan(scores).any():
            raise ConfigError(f"predict_step gave NaN for {self.index.keys[row]}, so no class has the highest score.")
        return scores.astype(np.float32).clip(-_MOST_SCORE, _MOST_SCORE)

    def storable(self, ids: Array) -> Array:
        """Class ids in 8 bits, or if they need them 16. A negative `ignore_index` becomes the highest value."""
        if (most := max(ids.max(), len(self._classes) - 1)) > np.iinfo(np.uint16).max:
            raise _unusable(f"the class id {most} into a mask's file")
        dtype = np.uint8 if most <= np.iinfo(np.uint8).max else np.uint16
        return np.where(ids < 0, dtype(np.iinfo(dtype).max), ids.astype(dtype))

    def _cells(self, row: int, given: Array, name: str | None = None) -> list[tuple[str, Any]]:
        """The CSV's headings and values for one label. `name` says which, if the data has several."""
        classes = self.labels[name] if name else self._classes
        values, for_each_class = given.reshape(-1), given.size == len(classes) > 1
        has_flags = (name or "label") in self._targets.get("row_labels", ())
        best = []
        if given.dtype.kind == "f" and for_each_class and not has_flags:
            best = [(name or "class", classes[self._scores(row, values).argmax()])]
            if not self._writes_scores:
                return best
        if len(values) == 1 and values.dtype.kind != "f":
            if self._writes_scores:
                raise ConfigError("PredictionWriter has scores=True, but predict_step gave a class. Return its scores.")
            return [(name or "class", str(values[0]) if values.dtype.kind == "U" else _name(int(values[0]), classes))]
        word = name or "value"
        headings = [f"{word}_{at}" for at in range(len(values))] if len(values) > 1 else [word]
        if for_each_class:
            headings = [f"{name}_{one}" if name else one for one in classes]
        return [*best, *zip(headings, values.astype(int) if values.dtype == bool else values, strict=True)]

    def _results(self, row: int, given: Sample) -> list[dict[str, Any]]:
        count = len(given["boxes"])
        if "labels" not in given or any(values.shape[:1] != (count,) for values in given.values()):
            raise _unusable(f"the shapes { {name: values.shape for name, values in given.items()} }")
        if not count:
            return []
        if not all(np.isfinite(given[name]).all() for name in given.keys() - {"masks"}):
            raise ConfigError(f"predict_step gave NaN or infinity for {self.index.keys[row]}, which JSON cannot hold.")
        inverse, placement = self.inverse, self.inverse.placement(row)
        boxes = inverse.undone(placement, "boxes", given["boxes"])
        boxes[:, 2:] -= boxes[:, :2]
        image = {
            "image_id": image_ids(self.index, np.array([row]))[0],
            "file_name": inverse.whole.keys[int(images_of(self.index, row))],
        }
        results, category_ids = [], category_ids_in_row(self.index, row, self._classes, self._state.category_ids())
        for at, label in enumerate(given["labels"].astype(int).tolist()):
            result = image | {"category_name": _name(label, self._classes)}
            result["category_id"] = category_ids[label] if category_ids else label
            result["bbox"] = boxes[at].round(_DIGITS).tolist()
            result["score"] = float(given["scores"][at]) if "scores" in given else 1.0
            if "masks" in given:
                result["segmentation"] = self._segmentation(placement, given["masks"][at])
            if "keypoints" in given:
                points = inverse.undone(placement, "keypoints", given["keypoints"][at]).round(_DIGITS)
                points = np.pad(points, [(0, 0), (0, 3 - points.shape[1])], constant_values=1)
                result["keypoints"] = points.reshape(-1).tolist()
            results.append(result)
        return results

    def _segmentation(self, placement: Placement, mask: Array) -> dict[str, Any]:
        # Interpolated before the threshold, which gives an enlarged mask a smooth outline.
        plane = mask.astype(np.float32) if mask.dtype.kind == "f" else (mask > 0).astype(np.float32)
        check_planes(placement, "masks", plane := plane[0] if plane.ndim == 3 and len(plane) == 1 else plane)
        counts = _run_lengths(placement.in_region(plane, as_ids=True) > 0.5, placement.region, placement.source)
        size = list(placement.source)
        encoded = config.extra("pycocotools.mask", "coco").frPyObjects({"size": size, "counts": counts}, *size)
        return {"size": size, "counts": encoded["counts"].decode()}


def _run_lengths(part: Array, region: tuple[slice, ...], size: tuple[int, ...]) -> list[int]:
    """COCO's runs for an image's mask that is empty outside `region`. The work grows only with that region."""
    columns, rows = np.nonzero(np.diff(np.pad(part.T, [(0, 0), (1, 1)])))
    changes, times = np.unique((region[1].start + columns) * size[0] + region[0].start + rows, return_counts=True)
    # A run that goes on from the bottom of one column into the next has ended and begun at the same place.
    runs = np.diff([0, *changes[times == 1], size[0] * size[1]])
    return list((runs if runs[-1] else runs[:-1]).tolist())
