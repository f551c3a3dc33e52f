"""Tiny containers, written with their own libraries. Each `write_*` fills a folder and returns the source's config."""

import hashlib
import io
import tarfile
import zipfile

import h5py
import lmdb
import numpy as np
import torch
from PIL import Image
from support.common import code_block, noise, ready, save_image
from support.training import Recorder

from lightning_lazydata import Pipeline

NAMES = ("cat", "dog", "fox")


def pixels(count=20, edited=None):
    """Images of 40x48. The one numbered `edited` is another than usual."""
    return np.stack([noise([3, number, number == edited]) for number in range(count)])


def encoded(array, kind="PNG"):
    file = io.BytesIO()
    np.save(file, array) if kind == "npy" else Image.fromarray(array).save(file, kind)
    return file.getvalue()


def save_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def save_lmdb(path, values, **options):
    with lmdb.open(str(path), lock=False, **options) as environment, environment.begin(write=True) as transaction:
        for key, value in values.items():
            transaction.put(key.encode(), value)
    return path


def write_image_folder(root, edited=None):
    for number, image in enumerate(pixels(edited=edited)):
        save_image(root / NAMES[number % 3] / f"{number:03d}.png", image)
    return {"name": "image_folder", "root": str(root)}


def write_hdf5(root, edited=None):
    with h5py.File(root / "data.h5", "w") as file:
        file.create_dataset("x", data=pixels(edited=edited), compression="gzip", chunks=(6, 8, 8, 3))
        file["y"] = np.arange(20) % 3
    return {"name": "arrays", "root": str(root / "data.h5"), "image": "x", "label": "y"}


def write_npz(root, edited=None):
    np.savez_compressed(root / "data.npz", x=pixels(edited=edited).transpose(0, 3, 1, 2), y=np.arange(20) % 3)
    return {"name": "arrays", "root": str(root / "data.npz"), "image": "x", "label": "y"}


def write_lmdb(root, edited=None):
    values = {f"image-{number}": encoded(image) for number, image in enumerate(pixels(edited=edited))}
    save_lmdb(root / "db", values | {f"label-{number}": NAMES[number % 3].encode() for number in range(20)})
    return {"name": "lmdb", "root": str(root / "db"), "image": "image-{index}", "label": "label-{index}"}


def write_webdataset(root, edited=None):
    images = pixels(edited=edited)
    for shard, mode in enumerate(("w", "w:gz")):
        numbers = range(shard, 20, 2)
        members = {f"{number:03d}.png": encoded(images[number]) for number in numbers}
        save_tar(root / f"{shard}.tar", members | {f"{n:03d}.cls": b"%d" % (n % 3) for n in numbers}, mode)
    return {"name": "webdataset", "root": str(root / "{0..1}.tar")}


class Digits(torch.utils.data.Dataset):
    classes = NAMES

    def __init__(self, root):
        self.images = np.load(f"{root}/images.npy")

    def __len__(self):
        return len(self.images)

    def __getitem__(self, number):
        return Image.fromarray(self.images[number]), number % 3


def write_dataset(root, edited=None):
    np.save(root / "images.npy", pixels(edited=edited))
    return {"name": "dataset", "dataset": {"_target_": "support.containers.Digits", "root": str(root)}}


def write_zip(root, edited=None):
    with zipfile.ZipFile(root / "photos.zip", "w") as archive:
        for number, image in enumerate(pixels(edited=edited)):
            archive.writestr(f"{NAMES[number % 3]}/{number:03d}.jpg", encoded(image, "JPEG"))
    return {"_target_": "support.containers.ZippedPhotos", "root": str(root / "photos.zip")}


_documented = {"__name__": __name__}
exec("\n".join(code_block("docs/extending.md", f"class {name}") for name in ("ZippedPhotos", "Npz")), _documented)
ZippedPhotos, Npz = _documented["ZippedPhotos"], _documented["Npz"]


def served(source, **arguments):
    """A module that is set up, holds nothing out, and gives each sample as the source read it."""
    plain = {"pipeline": Pipeline(normalize=None), "storage": "none", "as_dict": True, "split": {"val": 0, "test": 0}}
    return ready(source, **(plain | arguments))


def column(dm, field, split="train"):
    """A field of each sample, in evaluation order. Images are height x width x channels."""
    values = [item[field] for item in dm.dataset(split, "eval")]
    return [np.asarray(value.permute(1, 2, 0) if field == "image" else value) for value in values]


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in (folder, *folder.rglob("*"))
    }


def as_plain(value):
    """Batches or items as nested lists that `==` compares, with a hash in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), hashlib.sha256(value.numpy().tobytes()).hexdigest()]
    if isinstance(value, dict):
        return {name: as_plain(item) for name, item in value.items()}
    return [as_plain(item) for item in value] if isinstance(value, list | tuple) else value


def items_of(dataset):
    return as_plain(list(dataset))


class Whole(Recorder):
    """Records every field, in whatever form the source's batches have."""

    def training_step(self, batch):
        self.steps["train"].append(as_plain(batch))
        return self.weight**2

    def validation_step(self, batch):
        pass
