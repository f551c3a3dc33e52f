"""A fast path may never change a pixel: each recipe also goes through albumentations' own Compose."""

import copy
import json
import weakref

import albumentations as A
import cv2
import numpy as np
import pytest
from support.common import assert_same, epoch, noise, ready

from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.fields.kinds import MASK
from lightning_lazydata.kernels import available
from lightning_lazydata.ops.apply import move_field
from lightning_lazydata.ops.geometry import Border, Crop, Flip, Pad, Transpose
from lightning_lazydata.pipeline.running.draft import Draft
from lightning_lazydata.seeds import Snapshot, StageRng
from lightning_lazydata.storage import Jpeg


def through_compose(transforms, image, seed):
    rng = StageRng()
    compose = A.Compose(copy.deepcopy(transforms))
    compose.set_random_state(rng.numpy, rng.python)
    rng.reseed(seed)
    return compose(image=image, force_apply=True)["image"]


@pytest.mark.slow
def test_the_imagenet_recipe_on_real_photos_gives_the_pixels_of_compose(real_data):
    pipeline = Pipeline.preset("imagenet")
    transforms = [*pipeline.fixed, *pipeline.train]
    stage = Pipeline(train=transforms).stage("train")
    for seed, path in enumerate(sorted((real_data / "flowers").glob("*/*.jpg"))[::6]):
        photo = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        np.testing.assert_array_equal(stage({"image": photo}, seed)["image"], through_compose(transforms, photo, seed))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("preset", ["imagenet", "imagenet_strong", "cifar", "whole"])
def test_batches_are_the_same_with_the_fast_paths_off(photos, preset, channels_last, monkeypatch):
    arguments = {"pipeline": {"name": preset, "size": 28, "normalize": None}, "channels_last": channels_last}
    quick = epoch(photos, **arguments)
    monkeypatch.setenv(available.LIBRARIES_ONLY, "1")
    assert_same(epoch(photos, storage="none", **arguments), quick)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_cached_jpeg_has_the_pixels_that_opencv_decodes(channels):
    for seed in range(40):
        stored = Jpeg().encode(noise(seed, seed + 1, 43 - seed, channels))
        expected = np.atleast_3d(cv2.imdecode(stored, cv2.IMREAD_UNCHANGED))[:, :, ::-1]
        np.testing.assert_array_equal(Jpeg().decode(stored), expected, strict=True)
    with pytest.raises(LazyDataError, match="damaged"):
        Jpeg().decode(stored[:-20])


@pytest.mark.slow
@pytest.mark.parametrize("color", ["rgb", "gray"])
def test_a_batch_that_is_made_by_rules_equals_one_made_by_albumentations(photos, color, monkeypatch):
    source, runs = {"root": photos, "color": color}, []
    first = [A.RandomResizedCrop((24, 24)), A.Pad(2, border_mode=cv2.BORDER_REFLECT), A.SmallestMaxSize([20, 30])]
    for number in range(12):
        last = A.RandomCrop(24, 24, pad_if_needed=True) if number < 6 else A.Resize(80, 80)
        steps = [first[number // 2 % 3], last, A.HorizontalFlip()]
        pipeline = Pipeline(train=steps, eval=[A.Resize(8, 8)], normalize=[None, "imagenet"][number % 2])
        codec = "raw" if number % 3 else "jpeg"
        runs.append({"pipeline": pipeline, "channels_last": number % 4 < 2, "split": {"train": 16}, "codec": codec})
    with monkeypatch.context() as patched:
        patched.setenv(available.LIBRARIES_ONLY, "1")
        expected = [epoch(source, **arguments) for arguments in runs]
    loaders = [ready(source, **arguments).train_dataloader() for arguments in runs]
    monkeypatch.delattr(A.BasicTransform, "__call__")
    assert_same(list(map(list, loaders)), expected)


def test_ops_are_plain_numbers_and_applying_them_draws_nothing():
    transforms = [A.RandomResizedCrop((24, 24)), A.PadIfNeeded(30, 30, position="random"), A.HorizontalFlip()]
    stage, drafts = Pipeline(train=transforms).stage("train"), []
    for seed in range(10):
        stage.seed(seed)
        drafts.append(Draft({"image": noise(seed)}, stage.schema, log=[]))
        for node in stage.nodes:
            node.run(drafts[-1])
        assert len(json.loads(json.dumps(drafts[-1].log))) >= 3
    before = Snapshot(stage.generators)
    for seed in reversed(range(10)):
        np.testing.assert_array_equal(drafts[seed].result()["image"], through_compose(transforms, noise(seed), seed))
    assert before.is_current()


@pytest.mark.parametrize("mode", [cv2.BORDER_CONSTANT, cv2.BORDER_REFLECT_101])
def test_ops_take_a_number_for_each_of_three_axes(mode):
    volume = np.arange(4 * 5 * 6).reshape(4, 5, 6)
    pad = Pad((1, 0, 2), (0, 3, 1), Border(mode, mask=7))
    ops = [pad, Crop((0, 1, 1), (4, 6, 7)), Flip((1, 0, 1)), Transpose((2, 0, 1))]
    options = {"constant_values": 7} if mode == cv2.BORDER_CONSTANT else {"mode": "reflect"}
    expected = np.pad(volume, [(1, 0), (0, 3), (2, 1)], **options)[:4, 1:7, 1:8][::-1, :, ::-1].transpose(2, 0, 1)
    np.testing.assert_array_equal(move_field(ops, volume.shape, "mask", volume, MASK.motion), expected)
    place, size = np.array([2, 3, 4, 1]), volume.shape
    for op in ops:
        place, size = op.matrix(size, last=1) @ place, op.size_after(size)
    assert size == expected.shape and expected[tuple(place[:3].astype(int))] == volume[2, 3, 4]


def test_a_subclass_of_a_recognized_step_runs_its_own_code(photos):
    class Blank(A.HorizontalFlip):
        def apply(self, image, **params):
            return np.zeros_like(image)

    images, _ = epoch(photos, pipeline=Pipeline(fixed=[A.Resize(8, 8)], train=[Blank(p=1)]))[0]
    assert not images.any()


def test_a_crop_larger_than_the_image_names_the_step():
    stage = Pipeline(train=[A.RandomCrop(64, 64)]).stage("train")
    with pytest.raises(LazyDataError, match=r"train\.RandomCrop failed on a uint8 image of shape \(40, 48, 3\)"):
        stage({"image": noise(0)}, 0)


def test_an_op_that_fails_is_reported_under_the_name_of_its_step():
    stage = Pipeline(train={"border": A.PadIfNeeded(60, 60, fill=(1, 2, 3, 4, 5))}).stage("train")
    with pytest.raises(LazyDataError, match=r"train\.border failed"):
        stage({"image": noise(0)}, 0)


def test_a_batch_of_cached_jpegs_is_decoded_one_image_at_a_time(photos, monkeypatch):
    pipeline = Pipeline(fixed=[A.Resize(40, 40)], train=[A.RandomCrop(8, 8), A.InvertImg(p=1)])
    loader = ready(photos, pipeline=pipeline, codec="jpeg", batch_size=16).train_dataloader()
    decode, decoded, alive = Jpeg.decode, [], []

    def watched(codec, stored):
        alive.append(sum(image() is not None for image in decoded))
        decoded.append(weakref.ref(image := decode(codec, stored)))
        return image

    monkeypatch.setattr(Jpeg, "decode", watched)
    next(iter(loader))
    assert len(alive) == 16 and max(alive) <= 1
