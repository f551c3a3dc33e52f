"""Masks are padded with the source's `ignore_index`, in every library and on every route."""

import inspect

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from support.annotated import logged
from support.common import noise, ready, save_image
from support.pipelines import serve
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import LazyDataError

GRID = A.GridElasticDeform((4, 4), 9, p=1)
PADDING = [
    GRID,
    A.PadIfNeeded(64, 64, fill=114),
    A.Pad(3),
    A.RandomCrop(50, 50, pad_if_needed=True),
    A.CropAndPad(px=4),
    A.Rotate((30, 40), p=1),
    A.OneOf([A.Affine(rotate=(30, 40))], p=1),
    A.Perspective((0.2, 0.3), fit_output=True, p=1),
    A.OpticalDistortion((0.4, 0.5), p=1),
    A.Mosaic(target_size=(64, 96), cell_shape=(64, 64), fit_mode="contain", p=1),
    v2.Pad(4, fill=114),
    v2.Pad(4, fill=(1, 2, 3)),
    v2.RandomCrop(44, padding=4, fill={tv_tensors.Image: 9, "others": 0}),
    v2.CenterCrop(51),
    v2.RandomApply([v2.CenterCrop(51)], 1),
    v2.RandomRotation((30, 40)),
    v2.RandomAffine(0, scale=(0.5, 0.6), fill=114),
    v2.RandomPerspective(p=1),
    v2.RandomZoomOut(side_range=(2, 2), p=1),
]


@pytest.fixture
def roads(tmp_path):
    """Images in which every pixel is of class 1."""
    for number in range(3):
        save_image(tmp_path / f"data/images/{number}.png", noise(number))
        save_image(tmp_path / f"data/masks/{number}.png", np.ones((40, 48), np.uint8))
    return {"name": "segmentation", "root": tmp_path / "data", "classes": ["sky", "road"], "ignore_index": 255}


def ids_after(source, pipeline, field="mask", **arguments):
    dm = ready(source, pipeline=pipeline, split={"val": 0, "test": 0}, as_dict=True, executor=0, **arguments)
    return set(torch.cat([batch[field].ravel() for batch in dm.train_dataloader()]).unique().tolist())


@pytest.mark.parametrize(("libraries_only", "ignored"), [("0", 255), ("1", 255), ("0", -100), ("1", -100)])
def test_every_step_that_pads_gives_masks_the_ignored_id(roads, libraries_only, ignored, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    for step in PADDING:
        assert ids_after(roads | {"ignore_index": ignored}, Pipeline(train=[step])) == {1, ignored}, step


def every_transform():
    """Each transform that takes masks in albumentations, and each geometric one in v2, set to reach past the image."""
    larger = {"height": 50, "width": 60, "size": (50, 60), "pad_if_needed": True, "padding": 3, "px": 4, "p": 1}
    larger |= {"x_max": 60, "y_max": 50, "min_height": 50, "min_width": 60, "min_max_height": (20, 30)}
    larger |= {"degrees": (30, 40), "num_grid_xy": (4, 4), "magnitude": 9, "alpha": 300.0, "normalized": False}
    own = {
        A.Affine: {"rotate": (30, 40)},
        A.Perspective: {"scale": (0.2, 0.3), "fit_output": True},
        A.PiecewiseAffine: {"scale": (0.3, 0.4)},
        A.CropNonEmptyMaskIfExists: {"height": 20, "width": 20},
        A.AtLeastOneBBoxRandomCrop: {"height": 20, "width": 20},
        A.LongestMaxSize: {"max_size": 60},
        A.SmallestMaxSize: {"max_size": 60},
        A.Mosaic: {"target_size": (64, 96), "cell_shape": (64, 64), "fit_mode": "contain"},
        v2.ScaleJitter: {"target_size": (50, 60)},
        v2.RandomShortestSize: {"min_size": 50},
        v2.RandomResize: {"min_size": 50, "max_size": 60},
    }
    kinds = [kind for kind in vars(A).values() if inspect.isclass(kind) and issubclass(kind, A.DualTransform)]
    kinds += [kind for kind in vars(v2).values() if inspect.isclass(kind) and kind.__module__.endswith("_geometry")]
    kinds += [v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix]
    # These three move nothing, and paint class 0 on purpose. Volumes have tests of their own.
    left_out = (A.MaskDropout, A.TimeMasking, A.FrequencyMasking, A.Transform3D)
    for kind in (kind for kind in kinds if not issubclass(kind, left_out)):
        names = inspect.signature(kind.__init__).parameters
        yield kind(**{name: larger[name] for name in names if name in larger} | own.get(kind, {}))


@pytest.mark.filterwarnings("ignore::UserWarning:albumentations")
def test_no_transform_of_either_library_brings_in_class_0(roads):
    refused, padding = set(), set()
    for step in every_transform():
        try:
            ids = ids_after(roads, Pipeline(train=[step]), batch_size=1)
        except LazyDataError:
            refused.add(type(step).__name__)
            continue
        assert ids <= {1, 255}, step
        padding |= {type(step).__name__} if 255 in ids else set()
    assert padding >= {"GridElasticDeform", "GridDistortion", "ElasticTransform", "ThinPlateSpline", "Perspective"}
    takes_no_mask = {"FiveCrop", "TenCrop", "AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"}
    needs_boxes = {"BBoxSafeRandomCrop", "RandomSizedBBoxSafeCrop", "RandomCropNearBBox", "RandomIoUCrop"}
    assert refused == {*takes_no_mask, *needs_boxes, "OverlayElements", "DualTransform"}


@pytest.mark.parametrize("libraries_only", ["0", "1"])
@pytest.mark.parametrize("step", [A.Rotate((30, 40), p=1), GRID, v2.Pad(4, fill=114), v2.CenterCrop(51)])
def test_an_extra_mask_is_padded_as_the_mask_is(roads, step, libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    pipeline = Pipeline(train=[lambda sample: sample | {"parts": sample["mask"]}, step])
    assert ids_after(roads, pipeline, "parts", kinds={"parts": "mask"}) == {1, 255}


@pytest.mark.parametrize("ignored", [255, -100])
def test_the_batch_stage_gives_masks_the_ignored_id(roads, ignored):
    kornia = pytest.importorskip("kornia.augmentation")
    steps = [v2.RandomRotation((30, 40), fill=0.5), v2.CenterCrop(51), kornia.RandomRotation((30, 40), p=1)]
    steps += [kornia.RandomCrop((44, 50), padding=4, fill=1), kornia.PadTo((50, 50), pad_value=1)]
    for step in [*steps, kornia.AugmentationSequential(kornia.RandomPerspective(p=1))]:
        assert ids_after(roads | {"ignore_index": ignored}, Pipeline(batch=[step])) == {1, ignored}, step


@pytest.mark.parametrize(
    ("step", "ids"),
    [
        (A.Pad(3, fill_mask=7), {1, 7}),
        (A.Pad(3, fill_mask=(0,)), {0, 1}),
        ({"Pad": {"padding": 3, "fill_mask": 0}}, {0, 1}),
        (v2.Pad(3, fill={tv_tensors.Mask: 0, "others": 114}), {0, 1}),
        (A.Pad(3, border_mode=cv2.BORDER_REFLECT), {1}),
        (A.CoarseDropout(fill_mask=0, p=1), {0, 1}),
    ],
)
def test_a_fill_that_the_user_gave_masks_stays(roads, step, ids):
    assert ids_after(roads, Pipeline(train=[step])) == ids


def test_arrays_and_datasets_take_an_ignore_index_too():
    images, masks = np.stack([noise(number) for number in range(3)]), np.ones((3, 40, 48), np.uint8)
    dataset = torch.utils.data.Subset(list(zip(images, masks, strict=True)), range(3))
    for source in ({"name": "arrays", "image": images, "mask": masks}, {"name": "dataset", "dataset": dataset}):
        assert ids_after(source, Pipeline(fixed=[A.Pad(2)])) == {0, 1}
        assert ids_after(source | {"ignore_index": -100}, Pipeline(fixed=[A.Pad(2)])) == {1, -100}


@pytest.mark.parametrize("libraries_only", ["0", "1"])
@pytest.mark.parametrize(("dtype", "value"), [(np.uint32, 70_000), (np.uint64, 70_000), (np.float16, 0.5)])
def test_masks_in_dtypes_that_opencv_lacks_are_warped(dtype, value, libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    mask, steps = np.full((40, 48), value, dtype), [A.Rotate((30, 40), p=1), A.ElasticTransform(p=1)]
    samples = [{"image": noise(0), "mask": mask, "parts": mask}]
    [batch] = serve(samples, Pipeline(train=steps), kinds={"parts": "mask"}, as_dict=True).train_dataloader()
    assert batch["mask"].unique().tolist() == batch["parts"].unique().tolist() == [0, value]


def test_only_a_cached_step_that_can_pad_is_edited(roads):
    whole = [A.Resize(32, 32), A.CenterCrop(30, 30), A.Pad(2, fill_mask=7), v2.Resize(28), v2.RandomCrop(28)]
    stored = ready(roads, pipeline=Pipeline(fixed=whole)).pipeline
    assert repr(stored.stage("fixed").steps) == repr(stored.steps["fixed"])
    assert ids_after(roads, Pipeline(fixed=[A.Pad(2, fill_mask=(0,))])) == {0, 1}
    with logged("fixed.Pad.fill_mask"):
        assert ids_after(roads, Pipeline(fixed=[A.Pad(2)])) == {1, 255}
