import albumentations as A
import pytest
import torch
import torchvision.transforms as T
from omegaconf import OmegaConf
from support.common import assert_same, epoch, no_warning, noise
from support.pipelines import chw, noises, scene, serve

from lightning_lazydata import LazyDataError, Pipeline, Views
from lightning_lazydata.errors import ConfigError, StepError

FLIP, INVERT = {"HorizontalFlip": {"p": 1}}, {"InvertImg": {"p": 1}}

MULTI_CROP = """
normalize: unit
train:
  Views:
    count: [2, 3]
    transforms:
      large: {RandomResizedCrop: {size: [24, 24]}, HorizontalFlip: {}}
      small: {RandomResizedCrop: {size: [8, 8]}}
"""


def first_batch(images, pipeline, **arguments):
    return next(iter(serve(images, pipeline, **arguments).train_dataloader()))


@pytest.mark.parametrize("flip", [A.HorizontalFlip(), T.RandomHorizontalFlip()], ids=["albumentations", "torchvision"])
def test_views_of_one_sample_are_drawn_independently(flip):
    image = noise(0, 1, 2)
    views = first_batch([image] * 400, Pipeline(train=[Views([flip])], normalize=None), batch_size=400)
    first, second = ((view == chw(image)).all((1, 2, 3)).long() for view in views)
    assert all(70 <= count <= 130 for count in torch.bincount(2 * first + second, minlength=4))


@pytest.mark.slow
def test_multi_crop_is_the_same_from_python_and_config_and_in_workers(photos):
    large, small = [A.RandomResizedCrop((24, 24)), A.HorizontalFlip()], [A.RandomResizedCrop((8, 8))]
    batches = epoch(photos, pipeline=Pipeline(train=[Views([large, small], count=[2, 3])]), split={"val": 0, "test": 0})
    views, labels = batches[0]
    assert [view.shape for view in views] == [(8, 3, 24, 24)] * 2 + [(8, 3, 8, 8)] * 3
    assert labels.shape == (8,)
    assert len(torch.cat(views[2:]).unique(dim=0)) == 24
    assert_same(
        epoch(photos, pipeline=OmegaConf.create(MULTI_CROP), split={"val": 0, "test": 0}, num_workers=2), batches
    )


def test_steps_before_views_are_shared_and_those_after_run_on_each():
    before = first_batch(noises(4), Pipeline(train=[A.RandomCrop(8, 8), Views([])]))
    after = first_batch(noises(4), Pipeline(train=[Views([]), A.RandomCrop(8, 8)]))
    assert torch.equal(*before)
    assert after[0].shape == after[1].shape == (4, 3, 8, 8)
    assert not torch.equal(*after)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Views([[], []], count=[1, 2, 3]), "3 counts for 2 lists"),
        (lambda: Views(A.Blur(), count=[1, 2]), "list of counts for one transform"),
        (lambda: Views([], count=0), r"Views\.count cannot be 0"),
        (lambda: Views([Views([])]), "has a Views inside it"),
        (lambda: [Views([]), Views([])], "has a second Views"),
        (lambda: {"Views": {"transforms": {"Blurr": {}}}}, r"train\.Views\.Blurr .* Did you mean 'Blur'"),
    ],
)
def test_bad_views_are_named_with_their_fix(make, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(train=[make()])


def test_views_refuse_samples_with_masks_or_boxes():
    with pytest.raises(StepError, match="cannot follow several views"):
        first_batch([scene(0)], Pipeline(train=[Views([])]))


@pytest.mark.parametrize(
    "views",
    [
        Views([[A.HorizontalFlip(p=1)], [A.InvertImg(p=1)]]),
        Views([A.Compose([A.HorizontalFlip(p=1)]), (A.InvertImg(p=1),)]),
        {"Views": {"transforms": {"weak": FLIP, "strong": INVERT}}},
        {"Views": {"transforms": [[FLIP], [INVERT]]}},
        {"Views": {"transforms": [FLIP, {"NoOp": {}, **INVERT}]}},
    ],
)
def test_several_lists_of_steps_give_one_view_each(views):
    with no_warning():
        [batch] = serve(noises(1), Pipeline(train=views, normalize=None)).train_dataloader()
    assert_same(batch, [chw(noise(0)[:, ::-1])[None], chw(255 - noise(0))[None]])


@pytest.mark.parametrize("transforms", [[FLIP, INVERT], FLIP | INVERT, [[FLIP, INVERT]]])
def test_one_list_of_steps_gives_two_views(transforms):
    with no_warning():
        [batch] = serve(noises(1), Pipeline(train=[Views(transforms)], normalize=None)).train_dataloader()
    assert_same(batch, [chw(255 - noise(0)[:, ::-1])[None]] * 2)


def test_views_that_may_mean_either_are_refused():
    for arguments in ([[A.Compose([]), T.Compose([])]], [[[], []], 2], [[A.NoOp(), [A.NoOp()]]]):
        with pytest.raises(LazyDataError, match=r"give count=\[1, 1\]"):
            Views(*arguments)


def test_a_count_beyond_any_use_is_refused_at_once():
    with pytest.raises(LazyDataError, match="10,000,000 views"):
        Views([A.NoOp()], count=10**7)
