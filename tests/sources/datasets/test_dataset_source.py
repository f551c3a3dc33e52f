import gzip
import pickle
import re
import runpy
import sys

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from PIL import Image
from support.annotated import logged
from support.common import REPOSITORY, module, noise, ready
from support.containers import column, pixels, served
from support.training import our_warnings
from torch.utils.data import IterableDataset, Subset, TensorDataset
from torchvision import transforms

from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError
from lightning_lazydata.sources.datasets.map_style import Dataset

IDS = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3

IMAGES = pixels(40)
MADE = []


class Items:
    """Counts how often it is made and read."""

    def __init__(self, items=None):
        self.items = items or [(image.copy(), number % 3) for number, image in enumerate(IMAGES)]
        self.reads = set()
        MADE.append(self)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, number):
        self.reads.add(number)
        if isinstance(item := self.items[number], Exception):
            raise item
        return item


def test_torchvisions_mnist_gives_the_digits_in_the_idx_files(real_data):
    digits = runpy.run_path(str(REPOSITORY / "examples" / "mnist.py"))["digits"](real_data / "mnist")
    dm = served(Subset(digits, range(200)), storage="memmap")
    images = gzip.decompress((real_data / "mnist" / "t10k-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((real_data / "mnist" / "t10k-labels-idx1-ubyte.gz").read_bytes())
    assert np.stack(column(dm, "image")).tobytes() == images[16 : 16 + 200 * 784]
    assert dm.labels() == list(labels[8:208])
    assert (dm.classes[7], dm.fields["image"].shape) == ("7 - seven", (1, 28, 28))


@pytest.mark.integration
def test_the_mnist_example_learns(real_data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mnist.py", str(real_data / "mnist"), "--epochs", "1"])
    runpy.run_path(str(REPOSITORY / "examples" / "mnist.py"), run_name="__main__")
    assert float(re.search(r"test: accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > 88


def test_torchvisions_svhn_and_cifar_classes_load(tmp_path, monkeypatch):
    images, datasets = IMAGES[:10, :32, :32], torchvision.datasets
    scipy.io.savemat(tmp_path / "test_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": np.arange(1, 11)[:, None]})
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(10, -1), "labels": [*range(1, 10), 0]}
    (folder / "test_batch").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    for kind in (datasets.svhn, datasets.cifar):
        monkeypatch.setattr(kind, "check_integrity", lambda *_: True)
    for name, options, classes in (
        ("SVHN", {"split": "test"}, "0123456789"),
        ("CIFAR10", {"train": False}, "abcdefghij"),
    ):
        dm = served({"_target_": f"torchvision.datasets.{name}", "root": str(tmp_path), **options})
        np.testing.assert_array_equal(column(dm, "image"), images)
        assert (dm.labels(), dm.classes) == ([*range(1, 10), 0], list(classes))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_config_is_made_in_prepare_data_and_not_before(wrapped):
    MADE.clear()
    spec = {"_target_": f"{__name__}.Items"}
    dm = module({"name": "dataset", "dataset": spec} if wrapped else spec)
    assert not MADE
    dm.prepare_data()
    dm.setup("fit")
    assert len(MADE) == 1
    assert len(list(dm.train_dataloader())) == 4


def test_without_a_version_any_change_is_noticed_in_one_pass(caplog):
    dataset = Items()
    served(dataset, storage="memmap")
    dataset.items[17][0][:] = 9
    dataset.items[18] = dataset.items[18][0], 2
    dm = served(dataset, storage="memmap")
    assert "reusing 39 samples; 1 changed" in caplog.text
    assert (column(dm, "image")[17] == 9).all()
    assert dm.labels()[18] == 2


def test_with_a_version_few_items_are_read_until_it_changes(caplog):
    dataset = Items()
    source = {"name": "dataset", "dataset": dataset, "version": 1}
    first = served(source, storage="memmap")
    dataset.reads.clear()
    assert served(source, storage="memmap").labels() == first.labels()
    assert len(dataset.reads) <= 11
    dataset.items[17][0][:] = 9
    assert (column(served(source | {"version": 2}, storage="memmap"), "image")[17] == 9).all()
    assert "reusing 39 samples; 1 changed" in caplog.text


def test_datasets_of_one_class_length_and_version_are_told_apart():
    for rows in (range(20), range(20, 40)):
        dm = served({"name": "dataset", "dataset": Subset(Items(), rows), "version": 1}, storage="memmap")
        np.testing.assert_array_equal(column(dm, "image"), IMAGES[rows])
        assert dm.labels() == [row % 3 for row in rows]


def test_a_dataset_that_augments_is_refused(photos):
    torch.manual_seed(0)
    with pytest.raises(SourceError, match=r"different each time.*data.pipeline.train"):
        ready(torchvision.datasets.ImageFolder(photos, transforms.RandomHorizontalFlip()))


def test_a_fixed_transform_is_kept_and_classes_are_reordered_by_name(photos):
    steps = transforms.Compose([transforms.CenterCrop(32), transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    dataset = torchvision.datasets.ImageFolder(photos, steps)
    source = {"name": "dataset", "dataset": dataset, "classes": ["fox", "dog", "cat"]}
    image, label = served(source, pipeline="auto", as_dict=False).dataset("train")[0]
    assert torch.equal(image, dataset[0][0])
    assert label == 2
    with pytest.raises(SourceError, match="has the class 'cat'"):
        served(source | {"classes": ["fox", "dog", "kat"]})


MASK = IMAGES[0, :, :, 0] % 3
CHW = torch.from_numpy(IMAGES[0]).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("item", "options", "fields"),
    [
        (Image.fromarray(IMAGES[0]), {}, {}),
        ((CHW,), {}, {}),
        ((CHW.numpy(), torch.tensor(2)), {}, {"label": 2}),
        ((IMAGES[0], 0.5), {}, {"label": 0.5}),
        ((IMAGES[0], "cat"), {"classes": ["ant", "cat"]}, {"label": 1}),
        ((IMAGES[0], torch.tensor([1, 0, 1])), {}, {"label": [1, 0, 1]}),
        ((CHW, Image.fromarray(MASK).convert("P")), {}, {"mask": MASK}),
        ({"image": CHW, "label": 1, "name": "a", "age": 2.5}, {}, {"label": 1, "name": "a", "age": 2.5}),
        ({"img": IMAGES[0], "fine": 1, "junk": None}, {"fields": {"image": "img", "label": "fine"}}, {"label": 1}),
        (("a.png", IMAGES[0], 1), {"fields": {"image": 1, "label": 2}}, {"label": 1}),
        ((CHW, {"boxes": [[1, 2, 9, 8]], "labels": [2]}), {}, {"boxes": [[1, 2, 9, 8]], "labels": [2]}),
    ],
)
def test_forms_of_item(item, options, fields):
    dm = served({"name": "dataset", "dataset": Items([item] * 2), **options}, storage="memmap")
    sample = dm.dataset("train")[0]
    assert torch.equal(sample["image"], CHW)
    assert sample.keys() == {"image", "index", *fields, *(("image_id", "original_size") if "boxes" in fields else ())}
    for name, value in fields.items():
        np.testing.assert_array_equal(sample[name], value)


def test_a_tensor_dataset_gives_features_and_labels():
    dm = served(TensorDataset(torch.eye(4).double(), torch.arange(4)), as_dict=False)
    features, labels = next(iter(dm.dataloader("train")))
    assert (features.dtype, features.argmax(1).tolist(), labels.tolist()) == (torch.float32, [0, 1, 2, 3], [0, 1, 2, 3])


def test_an_item_that_raises_is_named_or_skipped():
    dataset = Items()
    dataset.items[5] = KeyError("lost")
    with pytest.raises(UnreadableError, match="5: the Dataset raised KeyError"):
        ready(dataset)
    with logged("leaving out"):
        dm = ready(dataset, on_error="skip")
    assert list(dm.skipped) == ["5"]
    assert sum(len(dm.keys(split)) for split in ("train", "val", "test")) == 39


class Stream(IterableDataset):
    def __iter__(self):
        return iter(IMAGES)


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (Stream(), ConfigError, "Give a map-style Dataset"),
        (Items([OSError("gone")]), SourceError, r"No item of Items\(len=1\) can be read.*gone"),
        (Items([(CHW, 1, "a.png")]), SourceError, r"\['Tensor', 'int', 'str'\].*data.source.fields"),
        (Items([{"img": CHW}]), SourceError, r"\['img'\].*data.source.fields"),
        (Items([(CHW, [{"bbox": [1, 2, 3, 4]}])]), SourceError, "COCO and VOC have sources of their own"),
        (Items([(CHW, 1), (CHW, [1, 2])]), SourceError, "differ in the kind or shape of their label"),
    ],
)
def test_a_dataset_that_does_not_fit_names_the_cause(dataset, error, message):
    with pytest.raises(error, match=message):
        served({"name": "dataset", "dataset": dataset})


def test_one_grey_photo_in_a_dataset_advises_color():
    items = [(Image.fromarray(noise(number)).convert("L" if number == 2 else "RGB"), 0) for number in range(4)]
    source = {"name": "dataset", "dataset": torch.utils.data.Subset(items, range(4))}
    with logged(r"item 0 has 3 and item 2 has 1\..*data\.source\.color"):
        module(source).keys()
    with our_warnings() as messages:
        assert next(iter(module(source | {"color": "rgb"}).train_dataloader()))[0].shape == (2, 3, 28, 28)
    assert messages == []


def test_an_item_s_labels_without_boxes_are_its_class():
    index = Dataset([{"image": IDS + number, "labels": number % 2} for number in range(3)]).scan()
    assert (index.columns["label"].tolist(), index.classes) == ([0, 1, 0], ["0", "1"])
