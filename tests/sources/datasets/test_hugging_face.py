"""A Hugging Face `Dataset` or `DatasetDict` as a source."""

import numpy as np
import pytest
import torch
from support.annotated import pixels_of, unchanged, whole
from support.common import module, noise
from support.hugging_face import NAMES, flowers, reviews

from lightning_lazydata.errors import ConfigError


def test_a_hugging_face_dataset_gives_its_class_names_and_splits():
    import datasets

    assert whole(flowers(range(2))).classes == NAMES
    sets = datasets.DatasetDict(train=flowers(range(6), "img"), validation=flowers(range(6, 8), "img"))
    for source in (sets, {"name": "dataset", "dataset": sets, "color": "rgb"}):
        dm = unchanged(source)
        assert dm.classes == NAMES and list(dm.labels("val")) == [0, 1]
        assert np.array_equal(pixels_of(dm.dataset("val")[1]), noise(7))
    sample = (dm := whole(reviews())).dataset("train")[0]
    assert (sample["text"], dm.classes[sample["label"]]) == ("good", "rose")
    with pytest.raises(ConfigError, match="'unsupervised', which is not train, val or test"):
        module(datasets.DatasetDict(sets, unsupervised=sets["train"]))


def test_beside_numbered_classes_a_hugging_face_dataset_matches_by_its_ids():
    other = torch.utils.data.Subset([(noise(9 + seed), 2 - seed) for seed in range(3)], range(3))
    dm = unchanged({"train": flowers(range(3)), "val": other})
    assert (dm.classes, list(dm.labels("train")), list(dm.labels("val"))) == (["0", "1", "2"], [0, 1, 2], [2, 1, 0])
    assert whole([flowers(range(2)), other]).classes == ["0", "1", "2"]


def test_a_model_that_knew_its_classes_by_their_ids_takes_their_names():
    dm = whole(flowers(range(3)))
    for ids in (["0", "1", "2"], ["0", "1"]):
        dm.load_state_dict(dm.state_dict() | {"classes": ids})
        assert dm.classes == NAMES
    for others in (["0", "2"], ["0", "1", "2", "3"]):
        with pytest.raises(ConfigError, match="not those that the model was trained on"):
            dm.load_state_dict(dm.state_dict() | {"classes": others})
