"""What declared kinds mean for the forms of a Dataset's items, and for a selection."""

import albumentations as A
import numpy as np
import pytest
import torch
from support.annotated import logged
from support.common import assert_same, module, noise, ready
from support.pipelines import EVERYTHING_TRAINS
from torch.utils.data import IterableDataset, Subset

from lightning_lazydata import Pipeline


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


BOXED = {"boxes": [[2, 2, 9, 9]], "labels": [1]}
NO_BOXES = {"boxes": [], "labels": []}


def targets_of(*targets):
    dataset = Subset([(noise(number), target) for number, target in enumerate(targets)], range(len(targets)))
    pipeline = Pipeline(fixed=[A.Resize(20, 24)])
    ((_, made),) = ready(dataset, pipeline=pipeline, split=EVERYTHING_TRAINS, shuffle=False).train_dataloader()
    return made


def test_masks_of_255_reach_the_model_as_ones():
    (target,) = targets_of(BOXED | {"masks": np.full((1, 40, 48), 255, np.uint8)})
    assert_same(target["masks"], torch.ones(1, 20, 24, dtype=torch.uint8))


def test_a_targets_own_image_id_is_kept():
    ids = (139, torch.tensor([285]), np.int32(7), "text", None)
    made = targets_of(*(BOXED | {"image_id": given} for given in ids), {"image_id": 632}, BOXED)
    assert [int(target["image_id"]) for target in made] == [139, 285, 7, 3, 4, 632, 6]


def test_an_image_with_no_objects_gets_the_fields_of_the_others():
    full = BOXED | {"masks": np.ones((1, 40, 48), bool), "keypoints": np.ones((1, 5, 3))}
    *empty, last = targets_of(NO_BOXES, NO_BOXES | {"masks": None, "keypoints": []}, {"image_id": 7}, full)
    for target in empty:
        assert all(target[name].shape == (0, *last[name].shape[1:]) for name in full)
        assert all(target[name].dtype == last[name].dtype for name in full)


@pytest.mark.parametrize(
    "other", [{"masks": [[[2, 2, 9, 2, 9, 9]]]}, {"masks": np.ones((1, 28, 28))}, {"keypoints": np.ones((1, 15))}]
)
def test_masks_and_keypoints_of_another_form_are_left_out_of_a_target(other):
    (name,) = other
    with logged(f"has {name} that are not .*, so they are left out"):
        made = targets_of(BOXED | other, NO_BOXES | {name: []})
    assert [name in target for target in made] == [False, False]
