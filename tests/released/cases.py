"""The arguments of each recorded DataModule. Paths are relative to `data/`, which must be the current folder."""

import random

import albumentations as A
import kornia.augmentation as K
import numpy as np
import torch
from torch.utils.data import IterableDataset
from torchvision import transforms as T
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline, Tokenize, Views

SPLIT = {"val": 3, "test": 1, "seed": 2}

MASKS = {"name": "segmentation", "root": "scenes", "classes": ["background", "cat", "dog", "fox"]}
BOXES = {"name": "coco", "root": "scenes", "annotations": "boxes.json"}
KEYPOINTS = {"name": "coco", "root": "scenes", "annotations": "keypoints.json"}
TEXTS = {"name": "lines", "root": "texts.tsv"}
TABLE = {"name": "table", "root": "table.csv", "key": "id"}
FEATURES = {**TABLE, "features": ["size", "kind"], "label": "species", "standardize": True}
TABLE_PHOTOS = {**TABLE, "image": "scenes/images/{id}.jpg", "label": "species"}
HDF5 = {"name": "arrays", "root": "arrays.h5"}
NPY = {"name": "arrays", "image": "images.npy", "label": "labels.npy"}

IMAGENET = {"name": "imagenet", "size": 8, "stored_size": 12}
SEGMENTATION = {"name": "segmentation", "size": 8, "stored_size": 12}
CIFAR = {"name": "cifar", "size": 8}
DETECTION = {"name": "detection", "size": 12}
TOKENS = {"name": "text", "fixed": {"Tokenize": {"tokenizer": "tokenizer.json", "max_length": 9}}}

#: Gets an entry for each call of a user's function in `fixed`. A list that is only appended to is in no recipe.
CALLS = []


def trim(sample):
    CALLS.append(None)
    sample["image"] = np.ascontiguousarray(sample["image"][1:-1, 1:-1]) // 2
    return sample


class Brighten:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, sample):
        return {**sample, "image": sample["image"] + np.uint8(self.amount)}


def letters(text):
    CALLS.append(None)
    return [ord(letter) for letter in text]


def scribble(sample):
    """Draws from each global generator, and adds a field."""
    draws = [random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))]
    image = sample["image"].copy()
    image[0, 0] = draws
    return {**sample, "image": image, "draws": np.array(draws)}


def jitter(sample):
    return {**sample, "features": sample["features"] + np.float32(random.random())}


def dim(batch):
    return {**batch, "image": batch["image"] * torch.rand(len(batch["image"]), 1, 1, 1)}


def collate(items):
    return {"items": items, "draw": random.random()}


def numbered(number):
    """An image that is like no other, made with no generator, and its label."""
    return (np.arange(12 * 16 * 3).reshape(12, 16, 3) ** 2 * (2 * number + 1) % 251).astype(np.uint8), number % 3


class Frames(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return map(numbered, range(self.count))


class Remarks(IterableDataset):
    def __iter__(self):
        return ((f"remark {'x' * number}", number % 2) for number in range(7))


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, number):
        return numbered(number)


STREAMS = {"train": {"name": "stream", "dataset": Frames(8), "shuffle_buffer": 4}, "val": Frames(3)}

SHRINK = A.SmallestMaxSize(12, interpolation=3)
CENTRE = A.CenterCrop(8, 8)
CROP_AND_FLIP = [A.RandomCrop(8, 8), A.HorizontalFlip()]


def live(*train, fixed=(SHRINK,), eval=(CENTRE,), normalize=None, **more):
    return Pipeline(fixed=list(fixed), train=list(train), eval=list(eval), normalize=normalize, **more)


def case(source, pipeline, **arguments):
    return {"source": source, "pipeline": pipeline, **arguments}


def module(arguments, **changes):
    defaults = {"split": SPLIT, "batch_size": 3, "num_workers": 0, "executor": 0, "seed": 7}
    return LazyDataModule(**(defaults | arguments | changes))


def batches_of(dm):
    """Two epochs of training, and validation."""
    dm.prepare_data()
    dm.setup("fit")
    loader = dm.train_dataloader()
    return {"classes": dm.classes, "train": [list(loader), list(loader)], "val": list(dm.val_dataloader())}


def composed():
    closing = [T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])]
    return Pipeline.from_compose(
        T.Compose([T.Resize(12), T.RandomCrop(8), T.RandomHorizontalFlip(), *closing, T.RandomErasing()]),
        T.Compose([T.Resize(12), T.CenterCrop(8), *closing]),
    )


PRESETS = {
    "auto": case("photos", {"size": 8}),
    "cifar": case("photos", CIFAR),
    "detection": case(BOXES, {"name": "detection", "size": 10}),
    "imagenet": case("photos", {"name": "imagenet", "size": 10}),
    "imagenet_strong": case("photos", {"name": "imagenet_strong", "size": 10}, samples_per_epoch=16),
    "keypoints": case(KEYPOINTS, {"name": "keypoints", "size": 10}),
    "plain": case(NPY, "plain"),
    "segmentation": case(MASKS, {"name": "segmentation", "size": 10}),
    "text": case(TEXTS, TOKENS),
    "whole": case("photos", {"name": "whole", "size": 10}),
}

#: The ways in which a batch comes about.
BATCHES = {f"preset-{name}": arguments for name, arguments in PRESETS.items()} | {
    "no-cache": case("photos", IMAGENET, storage="none"),
    "no-cache-masks": case(MASKS, SEGMENTATION, storage="none", as_dict=True),
    "no-cache-boxes": case(BOXES, DETECTION, storage="none", as_dict=True),
    "raw-uint8": case("photos", IMAGENET | {"normalize": None}, as_dict=True),
    "jpeg": case("photos", IMAGENET | {"normalize": None}, codec="jpeg"),
    "png-in-lmdb": case("photos", IMAGENET | {"normalize": None}, codec="png", storage="lmdb"),
    "channels-last": case("photos", IMAGENET, channels_last=True),
    "grey": case({"name": "image_folder", "root": "photos", "color": "gray"}, IMAGENET),
    "joined-with-a-large-jpeg": case(["photos", "large"], IMAGENET | {"normalize": None}, as_dict=True),
    "crops-and-flips": case(
        "photos", live(A.PadIfNeeded(16, 16, position="random"), *CROP_AND_FLIP, A.VerticalFlip(p=0.3))
    ),
    "resizes": case(
        "photos",
        live(A.RandomSizedCrop((6, 12), (10, 10), p=0.7), A.LongestMaxSize([9, 14]), A.Resize(6, 8, interpolation=0)),
    ),
    "crop-that-pads": case("photos", live(A.RandomCrop(14, 6, pad_if_needed=True, fill=9), A.HorizontalFlip())),
    "other-albumentations": case(
        "photos", live(A.Rotate(30), *CROP_AND_FLIP, A.OneOf([A.ChannelShuffle(), A.InvertImg()]), A.RandomGamma())
    ),
    "torchvision-v2": case(
        "photos", live(v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4), A.VerticalFlip())
    ),
    "torchvision-compose": case("photos", composed()),
    "torchvision-masks": case(MASKS, live(v2.RandomCrop(8), v2.RandomHorizontalFlip())),
    "torchvision-boxes": case(KEYPOINTS, live(v2.RandomCrop(8), v2.RandomHorizontalFlip())),
    "cropped-keypoints": case(KEYPOINTS, live(A.RandomCrop(6, 6), A.HorizontalFlip()), as_dict=True),
    "padded-masks": case(MASKS, live(A.Pad(3, fill_mask=-100), *CROP_AND_FLIP)),
    "functions": case(
        "photos", live(A.RandomCrop(8, 8), scribble, A.HorizontalFlip(), fixed=[SHRINK, trim]), as_dict=True
    ),
    "views": case(
        "photos", live(A.VerticalFlip(), Views([CROP_AND_FLIP, [A.RandomResizedCrop((4, 4))]], count=[2, 1]))
    ),
    "five-crop": case("photos", live(*CROP_AND_FLIP, eval=[T.FiveCrop(4)], normalize="unit")),
    "patches": case(
        MASKS, live(A.HorizontalFlip(), eval=[]), patches={"size": 8, "stride": 12}, as_dict=True, batch_size=16
    ),
    "patches-of-boxes": case(KEYPOINTS, live(eval=[]), patches=12),
    "batch-mixing": case(
        "photos",
        live(
            *CROP_AND_FLIP, batch=[v2.RandomErasing(), v2.RandomChoice([v2.MixUp(), v2.CutMix()])], normalize="imagenet"
        ),
    ),
    "batch-masks": case(
        MASKS, live(*CROP_AND_FLIP, batch=[v2.RandomVerticalFlip(), K.RandomHorizontalFlip(), dim], normalize="unit")
    ),
    "collate-fn": case("photos", live(*CROP_AND_FLIP, normalize="unit"), collate_fn=collate),
    "collate-fn-boxes": case(BOXES, DETECTION | {"normalize": None}, collate_fn=collate, as_dict=True),
    "npy": case(NPY, live(*CROP_AND_FLIP, fixed=[])),
    "hdf5": case(HDF5 | {"image": "image", "label": "label"}, live(*CROP_AND_FLIP, fixed=[]), as_dict=True),
    "hdf5-masks": case(HDF5 | {"image": "image", "mask": "mask"}, live(*CROP_AND_FLIP, fixed=[])),
    "hdf5-uint16": case(HDF5 | {"image": "deep"}, live(*CROP_AND_FLIP, fixed=[], normalize="unit")),
    "hdf5-features": case(HDF5 | {"features": "features", "label": "label"}, "auto"),
    "dataset": case(Numbered(), live(*CROP_AND_FLIP)),
    "features": case(FEATURES, "auto"),
    "features-with-a-step": case(FEATURES | {"label": "price"}, live(jitter, fixed=[], eval=[]), as_dict=True),
    "features-and-photos": case(FEATURES | TABLE_PHOTOS, live(*CROP_AND_FLIP)),
    "multilabel-text": case(TABLE | {"text": "words", "label": "tags", "label_separator": " "}, "auto"),
    "raw-text": case(TEXTS, "auto"),
    "live-tokens": case(TEXTS, Pipeline(train=[Tokenize(letters, 6, 1)], eval=[Tokenize(letters)]), as_dict=True),
    "grouped-by-length": case(TEXTS, TOKENS, group_by_length=True),
    "weighted": case(TABLE_PHOTOS | {"extra": ["weight"]}, live(*CROP_AND_FLIP), balance="weight", as_dict=True),
    "balanced": case(FEATURES, "auto", balance="classes", samples_per_epoch=10, drop_last=True, as_dict=True),
    "shuffled-by-shards": case("photos", live(*CROP_AND_FLIP), shuffle="shards"),
    "unshuffled": case(FEATURES, "auto", shuffle=False, eval_batch_size=2),
    "stream": case(STREAMS, live(*CROP_AND_FLIP, normalize="imagenet"), split=None),
    "stream-with-a-batch-stage": case(
        STREAMS, live(*CROP_AND_FLIP, batch=[dim], normalize="unit"), split=None, as_dict=True
    ),
    "stream-of-text": case(
        {"train": Remarks(), "val": Remarks()}, Pipeline(fixed=[Tokenize(letters)]), split=None, drop_last=True
    ),
}

CACHES = {
    "photos": case("photos", IMAGENET | {"normalize": None}),
    "jpeg": case("photos", IMAGENET | {"normalize": None}, codec={"name": "jpeg", "quality": 80}),
    "measured": case({"name": "image_folder", "root": "photos", "color": "gray"}, CIFAR | {"size": 12}, storage="hdf5"),
    "masks": case(MASKS | {"mask_values": {0: 0, 1: 2, 2: 1, 3: 3}}, SEGMENTATION | {"normalize": None}),
    "plain-masks": case(MASKS, SEGMENTATION | {"normalize": None}),
    "boxes": case(BOXES, DETECTION | {"normalize": None}),
    "keypoints": case(KEYPOINTS, {"name": "keypoints", "size": 12, "normalize": None}, storage="pt"),
    "function": case("photos", live(*CROP_AND_FLIP, fixed=[SHRINK, trim, Brighten(3)])),
    "torchvision": case(
        "photos",
        live(*CROP_AND_FLIP, fixed=[SHRINK, T.CenterCrop(12), v2.ToImage(), v2.CenterCrop(10)]),
    ),
    "tokens": case(TEXTS, TOKENS),
    "tokens-by-a-function": case(TEXTS, Pipeline(fixed=[Tokenize(letters, 9)])),
}
#: A recipe holds a function's bytecode, a torch module's attributes and a tokenizer's JSON. With another release of
#: what makes these, the cache may rightly be built anew.
TIED_TO = {
    "function": ["python"],
    "torchvision": ["torch", "torchvision"],
    "tokens": ["tokenizers"],
    "tokens-by-a-function": ["python"],
}

EXPORTS = {
    "photos": case("photos", IMAGENET),
    "jpeg": case("photos", CIFAR, codec="jpeg"),
    "masks": case(MASKS, SEGMENTATION | {"normalize": None}),
    "keypoints": case(KEYPOINTS, DETECTION | {"normalize": None}),
    "features": case(FEATURES, "auto"),
    "tokens": case(TEXTS, TOKENS),
}


def exported(root, **arguments):
    return module({"source": {"name": "exported", "root": str(root)}, "split": None}, **arguments)


SPLITS = {
    "counts": case("photos", IMAGENET),
    "fractions": case("photos", IMAGENET, split={"val": 0.25, "test": 0.25, "stratify": False}),
    "stable": case("photos", IMAGENET, split={"val": 0.3, "test": 0.2, "stable": True}),
    "folds": case(TEXTS, "auto", split={"folds": 3, "fold": 1}),
    "groups": case(TABLE_PHOTOS | {"group": "kind"}, IMAGENET, split={"val": 0.3, "test": 0.2}),
}


def keys_of(dm, splits):
    return {split: list(dm.keys(split)) for split in splits}


CHECKPOINTS = {
    "measured": case("photos", CIFAR),
    "features": case(FEATURES, "auto", balance="classes", as_dict=True),
    "tokens": case(TEXTS, TOKENS, group_by_length=True),
    "stream": case(STREAMS, live(*CROP_AND_FLIP), split=None),
}
#: Those with state that is fitted on the training split.
FITTED = ("measured", "features")
