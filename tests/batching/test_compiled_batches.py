"""Batches from the compiled kernels equal those that albumentations makes, one step and one sample at a time."""

import random

import albumentations as A
import cv2
import numpy as np
import pytest
from support.common import assert_same, epoch, noise, ready
from support.pipelines import Samples, scene, serve

from lightning_lazydata import LazyDataError, LazyDataWarning, Pipeline, Views
from lightning_lazydata.kernels import available
from lightning_lazydata.loading import worker_pool
from lightning_lazydata.storage import Jpeg

CROP_AND_FLIP = [A.RandomResizedCrop((24, 24)), A.HorizontalFlip()]


def any_steps(draw, ends_square):
    def p():
        return draw.choice([1, 1, 0.5, 0])

    def size():
        return draw.randint(8, 70), draw.randint(8, 70)

    resizing = {"mask_interpolation": draw.choice([cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT])}
    padding = {"fill": draw.choice([0, 77, (1, 2, 3)]), "fill_mask": draw.choice([0, 255, -100])}
    corner = draw.choice(["center", "top_left", "bottom_right"])
    scale, ratio = draw.choice([((0.08, 1), (0.75, 4 / 3)), ((0.9, 1), (0.5, 0.7)), ((0.7, 1), (1.5, 3))])
    first = [A.RandomCrop(30, 34, p=p()), A.CenterCrop(36, 31, p=p())]
    resizes = [
        A.RandomResizedCrop(size(), scale, ratio, p=p(), **resizing),
        A.RandomResizedCrop(size(), scale, ratio, **resizing),
        A.Resize(*size(), p=p(), **resizing),
        A.SmallestMaxSize(size()[0], p=p(), **resizing),
        A.LongestMaxSize(max_size_hw=size(), p=p(), **resizing),
    ]
    later = [
        A.RandomCrop(*size(), pad_if_needed=True, pad_position=corner, p=p(), **padding),
        A.CenterCrop(*size(), pad_if_needed=True, p=p(), **padding),
        A.Pad(draw.choice([4, (1, 2), (0, 1, 2, 3)]), p=p(), **padding),
        A.PadIfNeeded(*size(), position=corner, p=p(), **padding),
        A.HorizontalFlip(p=p()),
        A.HorizontalFlip(),
        A.VerticalFlip(p=p()),
    ]
    steps = [*draw.sample(first, draw.randint(0, 1)), *draw.sample(resizes, draw.choice([0, 1, 1]))]
    steps += draw.sample(later, draw.randint(0, 3))
    return steps + [A.RandomCrop(24, 28, pad_if_needed=True, **padding)] * ends_square


@pytest.mark.slow
@pytest.mark.parametrize("fields", ["image", "image mask", "image boxes", "image mask boxes keypoints"])
def test_any_steps_that_have_kernels_give_the_librarys_batches(fields, both_ways):
    draw, rng = random.Random(fields), np.random.default_rng(0)
    for case in range(40):
        samples, channels = [], draw.choice([3, 3, 3, 1, 4])
        for number in range(6):
            sample = scene(number, height := draw.randint(64, 90), width := draw.randint(64, 90))
            sample["image"] = noise(number, height, width, channels)
            for name, count in (("boxes", 4), ("keypoints", 2)):
                sample[name][..., :count] += rng.random(sample[name][..., :count].shape)
                sample[name] = sample[name][: 0 if number == 3 else None]
            samples.append({name: sample[name] for name in fields.split()})
        steps = any_steps(draw, "boxes" not in fields)
        if channels != 3 and any(np.ndim(getattr(step, "fill", 0)) for step in steps):
            continue
        normalize = draw.choice([None, "unit", {"mean": 0.4, "std": 0.3}])
        options = {"storage": "memmap", "as_dict": True, "channels_last": case % 2 == 0, "seed": case}
        pipeline = Pipeline(train=steps, normalize=normalize)
        assert both_ways(lambda: serve(samples, pipeline, **options)), steps  # noqa: B023


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"storage": "pt"},
        {"codec": "jpeg"},
        {"pipeline": "cifar"},
        {"pipeline": Pipeline(fixed=[A.Resize(96, 160)], train=[A.RandomCrop(20, 20)]), "codec": "jpeg"},
        {"pipeline": Pipeline(train=[A.VerticalFlip()]), "patches": 24},
        {"pipeline": Pipeline(train=[A.RandomCrop(36, 36), Views(CROP_AND_FLIP, 3), A.VerticalFlip()])},
        {"pipeline": Pipeline(train=[Views([CROP_AND_FLIP, [A.RandomCrop(8, 8)]], [2, 6])]), "codec": "jpeg"},
    ],
)
@pytest.mark.filterwarnings("ignore:Loaders with the eval")
def test_storages_jpegs_patches_and_views_take_the_kernels(photos, arguments, both_ways):
    assert both_ways(lambda: ready(photos, **arguments))


@pytest.mark.slow
def test_evaluation_exports_and_arrays_take_the_kernels(photos, tmp_path, both_ways):
    assert both_ways(lambda: ready(photos), "eval")
    ready(photos).export(tmp_path / "out")
    assert both_ways(lambda: ready({"name": "exported", "root": tmp_path / "out"}, pipeline=None))
    np.savez(tmp_path / "a.npz", x=np.stack([noise(n).transpose(2, 0, 1) for n in range(20)]))
    arrays = {"name": "arrays", "root": tmp_path / "a.npz", "image": "x"}
    assert both_ways(lambda: ready(arrays, pipeline=Pipeline(train=CROP_AND_FLIP)))


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([*CROP_AND_FLIP, A.Sharpen()], "Sharpen: it has no kernel"),
        ([A.Resize(9, 9, cv2.INTER_CUBIC)], "Resize: only INTER_LINEAR"),
        (CROP_AND_FLIP[::-1], "RandomResizedCrop: a kernel resizes only before any flip"),
        ([A.Pad(2, border_mode=cv2.BORDER_REFLECT)], "Pad: only constant padding"),
        ([A.Pad(2), A.Pad(2, fill=9)], "Pad_2: a kernel pads with one value"),
        ([A.Pad(2, fill=0.5)], "Pad: a kernel pads only with whole numbers"),
    ],
)
def test_what_no_kernel_matches_goes_to_the_library_and_the_set_up_line_says_why(steps, reason, both_ways, caplog):
    samples = Samples([{"image": noise(number)} for number in range(10)])
    assert not both_ways(lambda: ready(samples, pipeline=Pipeline(train=steps)))
    assert f"train is not compiled ({reason}" in caplog.text and "eval is compiled" in caplog.text
    assert "train is not compiled (LAZYDATA_KERNELS=0)" in caplog.text


@pytest.mark.parametrize("odd", [noise(1).astype(np.float32), noise(1, channels=2)])
def test_other_images_go_to_the_library(odd, both_ways):
    assert not both_ways(lambda: serve([odd] * 4, Pipeline(train=CROP_AND_FLIP), storage="memmap"))


@pytest.mark.filterwarnings("ignore:Loaders with the")
@pytest.mark.parametrize(
    ("steps", "message"), [([A.RandomCrop(30, 30)], "0001: .*RandomCrop failed"), ([], "different image size")]
)
def test_a_sample_that_does_not_fit_is_named(steps, message):
    with pytest.raises(LazyDataError, match=message):
        list(serve([noise(0), noise(1, 20, 20)], Pipeline(train=steps), storage="memmap").train_dataloader())


def test_kernels_that_differ_from_opencv_are_turned_off_with_a_warning(photos, monkeypatch, compiled):
    expected, resize = epoch(photos), cv2.resize
    available.library_that_differs.cache_clear()
    try:
        with monkeypatch.context() as patched, pytest.warns(LazyDataWarning, match="differ from OpenCV's resize"):
            patched.setattr(
                cv2, "resize", lambda image, size: resize(image, size, interpolation=cv2.INTER_LINEAR_EXACT)
            )
            assert available.why_off()
        compiled.clear()
        assert_same(epoch(photos), expected)
        assert not compiled
    finally:
        available.library_that_differs.cache_clear()


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.parametrize("width", [256, 272, 341, 7])
def test_a_cached_jpeg_has_tiles_and_the_pixels_of_one_without(width, channels):
    image = noise(0, 50, width, channels)
    stored, plain = Jpeg().encode(image), cv2.imencode(".jpg", image[:, :, ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
    assert np.array_equal(Jpeg().decode(stored), Jpeg().decode(plain.reshape(-1)))
    assert len(available.native.cut_jpeg(stored, 0, 4, 0, 4)[0]) < len(plain)


@pytest.mark.parametrize(("side", "given", "used"), [(128, 2, 1), (128, 3, 3), (32, 2, 2)])
def test_workers_get_one_large_compiled_batch_ahead_unless_more_are_asked_for(photos, side, given, used, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.loading.loader.LARGE_BATCH_BYTES", 1 << 20)
    started, start = [], worker_pool.WorkerProcesses
    monkeypatch.setattr(
        worker_pool, "WorkerProcesses", lambda *a, **options: started.append(options) or start(*a, **options)
    )
    pipeline = Pipeline(train=[A.Resize(side, side)], eval=[A.Resize(8, 8)])
    assert len(epoch(photos, pipeline=pipeline, num_workers=1, prefetch_factor=given)) == 6
    assert [options["prefetch_factor"] for options in started] == [used]
