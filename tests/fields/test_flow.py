"""A flow's vectors must lead from each pixel to where its partner has gone."""

import albumentations as A
import numpy as np
import pytest
from support.common import noise
from support.pipelines import serve
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline

START, STEP = np.float32([26, 22]), np.float32([5, -3])
FLOW = np.broadcast_to(STEP, (48, 56, 2)).copy()


def batch_after(steps, **arguments):
    samples = [
        {"image": noise(n, 48, 56), "motion": FLOW, "keypoints": np.stack([START, START + STEP])} for n in range(6)
    ]
    dm = serve(samples, Pipeline(train=steps), kinds={"motion": "flow"}, as_dict=True, **arguments)
    return next(iter(dm.train_dataloader()))


@pytest.mark.parametrize("libraries_only", ["0", "1"])
@pytest.mark.parametrize(
    "steps",
    [
        [A.RandomResizedCrop((30, 70), (0.8, 1)), A.HorizontalFlip(), A.VerticalFlip()],
        [A.CenterCrop(40, 40), A.RandomRotate90(), A.D4(), A.Resize(20, 50)],
        [A.Affine(scale=(0.8, 1.3), rotate=(-40, 40), shear=(-10, 10), p=1), A.Rotate(30)],
        [v2.RandomHorizontalFlip(), v2.Resize((60, 30)), v2.RandomRotation(40), v2.RandomAffine(20, scale=(0.8, 1.2))],
    ],
)
def test_vectors_turn_and_scale_as_the_step_between_two_keypoints_does(steps, libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    batch = batch_after(steps, storage="memmap")
    for flow, (start, end) in zip(batch["motion"], batch["keypoints"], strict=True):
        np.testing.assert_allclose(flow[:, int(start[1]), int(start[0])], end - start, atol=1e-3)


def test_a_step_that_bends_the_image_is_refused():
    with pytest.raises(LazyDataError, match=r"ElasticTransform failed .* values of 'motion'"):
        batch_after([A.ElasticTransform(p=1)])
