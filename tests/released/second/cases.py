"""The arguments of the modules whose caches, exports and checkpoints the release wrote. See also `../cases.py`."""

import albumentations as A

from lightning_lazydata import Combined

from ..cases import CROP_AND_FLIP, FEATURES, HDF5, IMAGENET, MASKS, TABLE, case, live, module
from .pipelines import KINDS, source

INSTANCES = {"name": "coco", "root": "scenes", "annotations": "instances.json", "masks": True}
PARQUET = {"name": "table", "root": "species.parquet", "features": ["size"]}
TWO_IMAGES = TABLE | {"image": ["scenes/images/{id}.jpg", "scenes/masks/{id}.png"], "label": "species"}
DENSE = ["after", "depth", "large", "parts", "landmarks"]

#: As a config, since an export stores no steps that are objects.
STEPS = {
    "fixed": {"SmallestMaxSize": {"max_size": 12, "interpolation": 3}},
    "train": {"RandomCrop": {"height": 8, "width": 8}, "HorizontalFlip": {}},
    "eval": {"CenterCrop": {"height": 8, "width": 8}},
    "normalize": None,
}
OFFLINE = STEPS | {"offline": {"RandomRotate90": {}, "ChannelShuffle": {"p": 1}}, "copies": 2}

MODULES = {
    "offline": case("photos", OFFLINE),
    "offline-masks": case(MASKS, OFFLINE, storage="hdf5"),
    "kinds": case(
        source(range(12), "rgb", DENSE),
        STEPS,
        kinds={name: KINDS[name] for name in DENSE},
        flip_pairs=[[0, 1]],
        as_dict=True,
    ),
    "kinds-of-arrays": case(
        HDF5 | {"image": "image", "extra": {"heat": "deep", "parts": "mask"}},
        STEPS | {"fixed": {"Resize": {"height": 10, "width": 10}}},
        kinds={"heat": "map", "parts": "mask"},
        as_dict=True,
    ),
    "unaligned": case(TWO_IMAGES, STEPS, aligned=False),
    "instances": case(INSTANCES, STEPS, flip_pairs="auto"),
}
CACHES = {f"second/{name}": arguments for name, arguments in MODULES.items()}
EXPORTS = {f"second/{name}": MODULES[name] for name in ("offline", "kinds", "unaligned", "instances")}


def selected():
    dm = module(CHECKPOINTS["selection"])
    dm.select(keys=dm.keys("train")[1:], weights=[1, 5, 1, 1, 3, 1, 2])
    return dm


def combined(**changes):
    photos = module(case("photos", IMAGENET | {"normalize": None}), **changes)
    return Combined(photos=photos, rows=module(case(FEATURES, "auto", batch_size=5), **changes))


CHECKPOINTS = {
    "selection": case("photos", live(*CROP_AND_FLIP), as_dict=True),
    "offline": case("photos", live(*CROP_AND_FLIP, offline=[A.ChannelShuffle(p=1)], copies=2)),
    "kinds": MODULES["kinds-of-arrays"],
    "parquet": case(PARQUET | {"label": "habitat"}, "auto"),
    "parquet-with-a-gap": case(PARQUET | {"label": "species"}, "auto"),
}
PARQUETS = ("parquet", "parquet-with-a-gap")


def to_train(name):
    return selected() if name == "selection" else combined() if name == "combined" else module(CHECKPOINTS[name])


def to_resume(name):
    """Has neither the seed nor the selection, which the checkpoint must bring."""
    return combined(seed=None) if name == "combined" else module(CHECKPOINTS[name], seed=None)
