"""Calls MONAI's dictionary transforms. They are recognized by their classes' modules, so MONAI is not imported."""

import copy
import importlib
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from lightning_lazydata.fields.kinds import Motion, Schema
from lightning_lazydata.fields.sample import Array, Sample, mask_dtype
from lightning_lazydata.libraries.containers import nested

# The transforms of these modules move voxels.
_MOVING = "monai.transforms.spatial.", "monai.transforms.croppad."
#: The exceptions to that, by whether they do.
_MOVES = {"RandSimulateLowResolutiond": False, "RandSmoothDeformd": True}


def is_transform(value: Any) -> bool:
    return any(kind.__module__.startswith("monai.transforms.") for kind in type(value).__mro__)


def _named_fields(transform: Any) -> set[Any]:
    """The fields that a transform, or any inside it, is told to work on."""
    names = {name for part in nested(transform) for name in getattr(part, "keys", ())}
    return names | {getattr(part, key, None) for part in nested(transform) for key in ("label_key", "source_key")}


def _moved_together(transform: Any) -> list[set[Any]]:
    """The fields that each step moves along with the image. Steps that draw nothing may share that work."""
    groups = defaultdict[Any, set[Any]](set)
    for part in nested(transform):
        if _MOVES.get(type(part).__name__, type(part).__module__.startswith(_MOVING)):
            groups[id(part) if hasattr(part, "randomize") else type(part)].update(getattr(part, "keys", ()))
    return [keys for keys in groups.values() if "image" in keys]


class MonaiFunction:
    """A MONAI transform as a function of the sample dict. It gets MetaTensors with their channels first."""

    def __init__(self, transform: Any, schema: Schema) -> None:
        # Seeding changes the transform's attributes, by which the step is known in caches.
        self._transform, self._schema = copy.deepcopy(transform), schema
        self._named, self._moved = _named_fields(transform), _moved_together(transform)
        self._meta_tensor = importlib.import_module("monai.data").MetaTensor

    def __call__(self, sample: Sample) -> Sample:
        # MONAI's recipes call the mask `label`.
        as_label = "label" in self._named and "mask" not in self._named and "label" not in sample
        size, given = sample["image"].shape[:-1], dict(sample)
        if as_label or "mask" in self._named:
            # A sample to predict on has none.
            given.setdefault("mask", np.zeros(size, np.uint8))
        motions, affine = self._schema.motions(given), given.pop("affine", None)
        keys = {name: "label" if as_label and name == "mask" else name for name in motions}
        for name, key in keys.items():
            if any(key not in moved for moved in self._moved) and name in sample:
                raise ValueError(f"it moves the image and leaves {name!r} behind; add that field to its keys")
            channels_first = np.moveaxis(given.pop(name).reshape(*size, -1), -1, 0)
            tensor = torch.from_numpy(np.ascontiguousarray(channels_first))
            given[key] = self._meta_tensor(tensor, affine)
        made = self._seeded()(given)
        if isinstance(made, list):
            if len(made) != 1:
                raise ValueError(f"it makes {len(made)} samples of one; set num_samples=1, or use data.patches")
            made = made[0]
        arrays = {name: made[key] for name, key in keys.items() if name in sample}
        if apart := [name for name, array in arrays.items() if array.shape[1:] != arrays["image"].shape[1:]]:
            raise ValueError(f"it leaves {apart[0]!r} another size than the image; add that field to its keys")
        moved = {name: _as_field(array, sample[name], motions[name]) for name, array in arrays.items()}
        if affine is not None:
            moved["affine"] = np.asarray(getattr(made["image"], "affine", affine), np.float64)
        return sample | moved

    def _seeded(self) -> Any:
        if hasattr(self._transform, "set_random_state"):
            # The stage has seeded NumPy for this sample.
            self._transform.set_random_state(seed=int(np.random.randint(2**32 - 1, dtype=np.int64)))
        return self._transform


def _as_field(tensor: Any, before: Array, motion: Motion) -> Array:
    array = np.moveaxis(np.asarray(tensor), 0, -1)
    if motion.interpolated:
        return array
    array = array[..., 0] if array.shape[-1] == 1 and before.ndim < array.ndim else array
    if before.dtype.kind == "f":
        return array
    if array.dtype.kind == "f" and (array != np.rint(array)).any():
        raise ValueError("it interpolates the class ids of a mask; give that key the mode 'nearest'")
    return array.astype(mask_dtype(before.dtype, [int(array.min()), int(array.max())]))
