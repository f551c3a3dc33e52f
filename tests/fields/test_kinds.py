"""A field's kind alone decides its form in a batch."""

import albumentations as A
import numpy as np
import pytest
import torch
from support.common import epoch, noise, ready

from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.fields import kinds
from lightning_lazydata.sources import Index, Source


class Scans(Source):
    """Sample i has an image, and i + 1 points that all hold i."""

    def scan(self):
        return Index([str(number) for number in range(6)])

    def read(self, row):
        number = int(row["key"])
        return {"image": noise(number), "points": np.full((number + 1, 3), number, np.float32)}


class PointCloud(kinds.Kind):
    """A batch has all the points end to end, with how many each sample has."""

    ragged = True

    def collate(self, name, values, empty):
        packed = empty((sum(map(len, values)), 3), np.float32)
        np.concatenate(values, out=packed)
        return {"xyz": torch.from_numpy(packed), "counts": torch.tensor([len(value) for value in values])}


ARGUMENTS = {"split": {"val": 0, "test": 0}, "shuffle": False, "batch_size": 3, "as_dict": True}


@pytest.mark.parametrize(("storage", "num_workers"), [("memmap", 0), ("memmap", 1), ("none", 0)])
def test_a_new_kind_is_a_class_and_a_line_in_the_table(storage, num_workers, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "points", PointCloud())
    pipeline = Pipeline(train=[A.RandomCrop(8, 8)])
    dm = ready(Scans(), pipeline=pipeline, storage=storage, num_workers=num_workers, **ARGUMENTS)
    first, second = dm.train_dataloader()
    assert first["image"].shape == (3, 3, 8, 8)
    assert first["points"]["xyz"][:, 0].tolist() == [0, 1, 1, 2, 2, 2]
    assert second["points"]["counts"].tolist() == [4, 5, 6]
    assert dm.fields["points"].shape == (None, 3)
    assert dm.dataset("train")[2]["points"].shape == (3, 3)


def test_a_field_of_no_known_kind_is_stacked():
    with pytest.raises(LazyDataError, match=r"different shape of points: 0 has \(1, 3\) and 1 has \(2, 3\)"):
        epoch(Scans(), **ARGUMENTS)


def test_a_batch_in_which_only_some_samples_have_an_image_is_refused():
    def drop_one(sample):
        return {"size": 1} if len(sample["points"]) == 1 else {"size": 1, "image": sample["image"]}

    with pytest.raises(LazyDataError, match="only some samples an image"):
        epoch(Scans(), pipeline=Pipeline(train=[drop_one]), **ARGUMENTS)
