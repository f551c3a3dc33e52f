"""What declared kinds mean for the forms of a Dataset's items, and for a selection."""

import albumentations as A
import numpy as np
import pytest
import torch
from support.common import assert_same, module, noise, ready
from support.pipelines import EVERYTHING_TRAINS, scene, serve
from torch.utils.data import IterableDataset, Subset

from lightning_lazydata import LazyDataWarning, Pipeline


@pytest.mark.parametrize("kind", ["image", "mask"])
def test_an_additional_target_that_is_not_used_does_not_take_the_place_of_the_mask(kind):
    dataset = Subset([(noise(0), np.ones((40, 48), np.uint8))], [0])
    pipeline = Pipeline(train=A.Compose([A.HorizontalFlip()], additional_targets={"other": kind}))
    (batch,) = ready(dataset, pipeline=pipeline, split=EVERYTHING_TRAINS, as_dict=True).train_dataloader()
    assert_same(batch["mask"], torch.ones(1, 40, 48, dtype=torch.int64))


def test_a_stream_may_name_both_its_images():
    class Changes(IterableDataset):
        def __iter__(self):
            yield {"before": noise(0), "after": noise(0), "label": 1}

    options = {"kinds": {"before": "image", "after": "image"}, "pipeline": Pipeline(train=[A.RandomCrop(8, 8)])}
    (((before, after), _),) = module(Changes(), **options).train_dataloader()
    assert_same(before, after)


def test_select_warns_that_a_mosaic_shows_other_samples():
    dm = serve([scene(0), scene(1)], Pipeline(train=[A.Mosaic()]))
    with pytest.warns(LazyDataWarning, match="samples that select leaves out"):
        dm.select(dm.keys("train")[:1])
