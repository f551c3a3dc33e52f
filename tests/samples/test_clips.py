"""Which clips are taken of a video, and that they are the same whatever the machinery."""

import albumentations as A
import pytest
import torch
from support.common import assert_same, no_warning
from support.stacks import draw_davis, draw_videos, frame_numbers, stacks

from lightning_lazydata import LazyDataError, Pipeline

AS_THEY_ARE = {"name": "plain", "normalize": None}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return draw_videos(tmp_path_factory.mktemp("videos"))


def test_training_takes_one_random_clip_of_each_video(videos):
    dm = stacks(videos, clip={"frames": 4, "stride": 2}, pipeline=AS_THEY_ARE)
    dataset = dm.dataset("train")
    assert len(dataset) == 4
    drawn = {tuple(frame_numbers(dataset[0][0])) for _ in range(150)}
    assert drawn == {tuple(range(start, start + 8, 2)) for start in range(14)}


@pytest.mark.parametrize(("count", "starts"), [(None, [0, 6, 13]), (1, [6]), (5, [0, 3, 6, 10, 13])])
def test_evaluation_takes_evenly_spaced_clips_and_a_short_video_repeats_its_last_frame(videos, count, starts):
    clip = {"frames": 4, "stride": 2, "eval_clips": count}
    dm = stacks(videos, clip=clip, pipeline=AS_THEY_ARE, split={"val": "class0/*", "test": 0})
    assert list(dm.keys("val")) == [*(f"class0/0.mkv@{start}" for start in starts), "class0/2.mkv@0"]
    found = [frame_numbers(clip) for clips, _ in dm.val_dataloader() for clip in clips]
    assert found == [*(list(range(start, start + 8, 2)) for start in starts), [0, 2, 2, 2]]


@pytest.mark.parametrize("clip", [4, {"frames": 3, "stride": 2, "eval_clips": 4}, 9])
def test_a_frame_that_several_clips_have_is_scored_once(tmp_path, clip):
    dm = stacks(draw_davis(tmp_path) | {"ignore_index": 255}, clip=clip, pipeline=AS_THEY_ARE, split=None)
    clips, masks = next(iter(dm.val_dataloader()))
    numbers, scored = torch.tensor(list(map(frame_numbers, clips))), (masks != 255).any(-1).any(-1)
    assert sorted(numbers[scored].tolist()) == list(range(7)) and (masks[scored] == clips[:, 1][scored] % 3).all()


def test_no_video_is_in_two_splits(videos):
    dm = stacks(videos, clip=2, pipeline=AS_THEY_ARE, split={"val": 1, "test": 1, "stratify": False})
    of_split = [{key.partition("@")[0] for key in dm.keys(split)} for split in ("train", "val", "test")]
    assert list(map(len, of_split)) == [2, 1, 1] and len(set.union(*of_split)) == 4


def test_fixed_gets_each_frame_once_and_a_warm_start_reuses_them(videos, caplog):
    def mark(sample):
        assert sample["image"].shape == (32, 48, 3)
        return {"image": 255 - sample["image"]}

    for _ in range(2):
        dm = stacks(videos, clip=3, pipeline=Pipeline(fixed=[mark], normalize=None))
    assert "reusing 4 samples" in caplog.text
    assert frame_numbers(255 - dm.dataset("train", stage="eval")[0][0]) == [0, 1, 2]


@pytest.mark.parametrize("codec", ["raw", "png", "jpeg", "float16"])
def test_the_kernels_give_the_clips_of_the_library(tmp_path, monkeypatch, caplog, codec):
    source, pipeline = draw_davis(tmp_path), {"name": "segmentation", "size": 24}

    def batches(**arguments):
        dm = stacks(source, clip=4, pipeline=pipeline, codec=codec, split=None, samples_per_epoch=4, **arguments)
        return [*dm.train_dataloader(), *dm.val_dataloader()]

    with no_warning():
        compiled = batches()
    assert compiled[0][0].shape == (4, 3, 4, 24, 24) and compiled[0][1].shape == (4, 4, 24, 24)
    assert ("train is compiled;" in caplog.text) == (codec in ("raw", "jpeg"))
    assert_same(last := batches(channels_last=True), compiled)
    assert last[0][0].is_contiguous(memory_format=torch.channels_last_3d)
    monkeypatch.setenv("LAZYDATA_KERNELS", "0")
    assert_same(batches(), compiled)


def test_the_batch_stage_draws_once_for_a_clip(videos):
    from torchvision.transforms import v2

    def batch(steps):
        dm = stacks(videos, clip=3, pipeline=Pipeline(batch=steps, normalize="imagenet"))
        return next(iter(dm.train_dataloader()))

    plain, labels = batch([])
    flipped = [
        torch.allclose(new, old.flip(-1), atol=1e-5)
        for new, old in zip(batch([v2.RandomHorizontalFlip(1)])[0], plain, strict=True)
    ]
    assert all(flipped)
    grey = batch([v2.Grayscale(3)])[0] * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1, 1)
    assert grey.shape == plain.shape and (grey[:, 0] - grey[:, 1]).std() < 1e-5
    mixed, soft = batch([v2.CutMix(num_classes=2)])
    assert mixed.shape == plain.shape and soft.shape == (len(labels), 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clip": {"frames": 0}}, "data.clip.frames"),
        ({"clip": {"length": 4}}, "length"),
        ({"clip": 4, "patches": 8}, "both set"),
        ({"clip": 4, "pipeline": Pipeline(fixed=[A.CenterCrop3D((2, 8, 8))])}, "fixed takes one frame"),
        ({"clip": 4, "pipeline": Pipeline(fixed=[A.RandomCrop(8, 8)])}, "is random"),
    ],
)
def test_a_mistake_is_named(videos, arguments, message):
    with pytest.raises(LazyDataError, match=message):
        stacks(videos, **arguments)
