"""Batches from the compiled kernels equal those that albumentations makes, one step and one sample at a time."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from support.common import epoch, noise, ready
from support.pipelines import Samples, serve

from lightning_lazydata import LazyDataError, Pipeline, Views
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.batching.route import Route
from lightning_lazydata.kernels import available, checks
from lightning_lazydata.loading import worker_pool
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.storage import Jpeg

CROP_AND_FLIP = [A.RandomResizedCrop((24, 24)), A.HorizontalFlip()]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"storage": "pt"},
        {"storage": "lmdb"},
        {"codec": "jpeg"},
        {"pipeline": "cifar"},
        {"pipeline": Pipeline(fixed=[A.Resize(96, 160)], train=[A.RandomCrop(20, 20)]), "codec": "jpeg"},
        {"pipeline": Pipeline(train=[A.VerticalFlip()]), "patches": 24},
        {"pipeline": Pipeline(train=[A.RandomCrop(36, 36), Views(CROP_AND_FLIP, 3), A.VerticalFlip()])},
        {"pipeline": Pipeline(train=[Views([CROP_AND_FLIP, [A.RandomCrop(8, 8)]], [2, 6])]), "codec": "jpeg"},
    ],
)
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
def test_what_no_kernel_matches_goes_one_sample_at_a_time_and_the_route_says_why(steps, reason, both_ways, caplog):
    samples = Samples([{"image": noise(number)} for number in range(10)])
    assert not both_ways(lambda: ready(samples, pipeline=Pipeline(train=steps)))
    assert Route.of(Pipeline(train=steps).stage("train"), None).obstacle.startswith(reason)
    assert "train is compiled step by step" in caplog.text and "eval is compiled;" in caplog.text
    assert "train is not compiled (LAZYDATA_LIBRARIES_ONLY=1)" in caplog.text


@pytest.mark.parametrize("batch_size", [4, 1])
def test_with_a_collate_fn_the_set_up_line_says_how_samples_really_go(photos, batch_size, both_ways, caplog):
    whole = both_ways(lambda: ready(photos, collate_fn=list, batch_size=batch_size))
    assert ("train is compiled;" in caplog.text) == whole != ("train is compiled step by step" in caplog.text)


@pytest.mark.parametrize("odd", [noise(1) / np.float32(255), noise(1, channels=2)])
def test_other_images_go_to_the_library(odd, both_ways):
    assert not both_ways(lambda: serve([odd] * 4, Pipeline(train=CROP_AND_FLIP), storage="memmap"))


@pytest.mark.parametrize(
    ("steps", "message"), [([A.RandomCrop(30, 30)], "0001: .*RandomCrop failed"), ([], "different image size")]
)
def test_a_sample_that_does_not_fit_is_named(steps, message):
    with pytest.raises(LazyDataError, match=message):
        list(serve([noise(0), noise(1, 20, 20)], Pipeline(train=steps), storage="memmap").train_dataloader())


def test_where_the_resize_differs_from_opencvs_the_other_kernels_stay(photos, monkeypatch, both_ways, caplog):
    monkeypatch.setattr(checks, "DIFFERING", [])
    monkeypatch.setattr(checks, "LINEAR_RESIZE", checks.Check("the resize", lambda: False, warns=False))
    tables, warp = [], available.native.warp_images
    monkeypatch.setattr(available.native, "warp_images", lambda *given: tables.append(given[2]) or warp(*given))
    pipeline = {"train": [A.RandomResizedCrop((24, 24)), A.HorizontalFlip()], "eval": [A.CenterCrop(24, 24)]}
    both_ways(lambda: ready(photos, pipeline=Pipeline(**pipeline)))
    assert "train is compiled step by step but for the resize; eval is compiled;" in caplog.text
    assert tables and all((table[..., 1] == table[..., 2]).all() for table in tables)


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


@pytest.mark.parametrize("storage", ["memmap", "none"])
@pytest.mark.parametrize(("fill", "sent"), [(255, torch.uint8), (-100, torch.int64)])
def test_masks_travel_as_bytes_where_they_fit_and_arrive_as_int64(storage, fill, sent):
    samples = [{"image": noise(n), "mask": noise(n)[:, :, 0] % 5} for n in range(4)]
    pipeline = Pipeline(train=[A.PadIfNeeded(64, 64, fill_mask=fill), A.RandomCrop(56, 56)])
    dm = serve(samples, pipeline, storage=storage, batch_size=4, as_dict=True)
    dataset, [expected] = dm.dataset("train"), dm.train_dataloader()
    prefetcher = DevicePrefetcher(dataset.collator.output, dataset.image_format, None, torch.device("cpu"), False)
    made = dataset.collator.batch(BatchRequest.once(dataset.rows, 0), prefetcher.image_format, Allocator())
    assert made["mask"].dtype == sent
    [arrived] = prefetcher([Collated(made, [])])
    assert arrived["mask"].dtype == torch.int64
    assert torch.equal(arrived["mask"], expected["mask"])
    assert fill in arrived["mask"]
