import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.common import module, noise, ready, save_image
from support.containers import as_plain, served
from support.predicting import write
from support.training import SaveEverywhere, fit

from lightning_lazydata.errors import ConfigError, LazyDataWarning
from lightning_lazydata.samples.grids import Grid

IMAGES = np.stack([noise(seed, 50, 70) for seed in range(4)])
MASKS = IMAGES[..., 1] % 5
GZIP = {"name": "hdf5", "compression": "gzip"}
SOURCE = {"name": "arrays", "image": IMAGES, "mask": MASKS}


def windows(dm, loader):
    """The image, top and left of each patch, once its pixels and mask are seen to come from there."""
    found = []
    for batch in loader:
        for row, (top, left), image, mask in zip(
            *(batch[f] for f in ("index", "window", "image", "mask")), strict=True
        ):
            number = int(dm.keys()[row].partition("@")[0])
            place = number, slice(top, top + image.shape[1]), slice(left, left + image.shape[2])
            assert np.array_equal(image.permute(1, 2, 0), IMAGES[place]) and np.array_equal(mask, MASKS[place])
            found.append((number, int(top), int(left)))
    return found


def test_evaluation_walks_a_grid_whose_last_window_ends_at_the_edge():
    dm = served(SOURCE, patches={"size": [20, 32], "stride": [20, 30]}, storage="memmap")
    grid = [(number, top, left) for number in range(4) for top in (0, 20, 30) for left in (0, 30, 38)]
    assert windows(dm, dm.dataloader("train", "eval")) == grid
    assert dm.keys() == [f"{number}@{top},{left}" for number, top, left in grid]
    assert dm.fields["image"].shape == (3, 20, 32)


@pytest.mark.parametrize("ignored", [255, -100])
@pytest.mark.parametrize("patches", [32, {"size": [20, 32], "stride": [7, 30]}])
def test_val_and_test_count_each_pixel_once_and_stitch_back_to_the_truth(patches, ignored, tmp_path):
    for number in range(4):
        save_image(tmp_path / f"data/images/{number}.png", IMAGES[number])
        save_image(tmp_path / f"data/masks/{number}.png", MASKS[number])
    source = {"name": "segmentation", "root": tmp_path / "data", "ignore_index": ignored}
    dm = ready(source, pipeline="plain", patches=patches, split={"val": 0.25, "test": 0.25})
    for split in ("val", "test"):
        name = dm.keys(split)[0].partition("@")[0]
        truth, masks = MASKS[int(Path(name).stem)], torch.cat([masks for _, masks in dm.dataloader(split)])
        assert masks[masks != ignored].bincount().tolist() == np.bincount(truth.ravel()).tolist()
        [stitched] = write(tmp_path / split, dm.dataloader(split)).rglob("*.png")
        assert np.array_equal(Image.open(stitched), truth)
    assert all((masks != ignored).all() for stage in ("train", "eval") for _, masks in dm.dataloader("train", stage))


def test_any_grid_covers_its_image_with_no_window_twice():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = random.integers(1, 30, 2)
        size = random.integers(1, shape + 1)
        grid = Grid.parse({"size": size.tolist(), "stride": random.integers(1, size + 1).tolist()})
        corners = grid.corners(shape, "")
        covered = np.zeros(shape, bool)
        for top, left in corners:
            covered[top : top + size[0], left : left + size[1]] = True
        assert covered.all() and (corners + size <= shape).all()
        assert len(np.unique(corners, axis=0)) == len(corners)


def test_training_draws_new_windows_each_epoch_from_every_place():
    dm = served(SOURCE, patches=[48, 67], storage="memmap")
    epochs = [windows(dm, dm.train_dataloader()) for _ in range(8)]
    assert len({tuple(sorted(epoch)) for epoch in epochs}) == 8
    assert all(np.bincount([number for number, _, _ in epoch]).tolist() == [4] * 4 for epoch in epochs)
    assert {window[1:] for epoch in epochs for window in epoch} == set(np.ndindex(3, 4))


@pytest.mark.slow
def test_windows_do_not_depend_on_storage_or_workers():
    ways = [{}, {"storage": "files"}, {"storage": "memmap", "num_workers": 2, "multiprocessing_context": "fork"}]
    first, *others = (as_plain(list(served(SOURCE, patches=32, **way).train_dataloader())) for way in ways)
    assert others == [first, first]


def test_no_image_has_windows_in_two_splits_and_the_default_pipeline_does_not_resize():
    dm = ready(SOURCE, patches=32, pipeline="auto", split={"val": 1, "test": 1})
    images = [{key.partition("@")[0] for key in dm.keys(split)} for split in ("train", "val", "test")]
    assert [len(part) for part in images] == [2, 1, 1] and len(set.union(*images)) == 4
    image, mask = next(iter(dm.val_dataloader()))
    assert (image.shape, mask.shape, mask.dtype) == ((6, 3, 32, 32), (6, 32, 32), torch.int64)


def test_boxes_and_their_labels_follow_the_window():
    target = {"boxes": [[2, 2, 10, 10], [30, 20, 45, 30]], "labels": [1, 2]}
    dm = served({"name": "dataset", "dataset": [(IMAGES[0], target)]}, patches=[50, 35])
    found = [(item["boxes"].tolist(), item["labels"].tolist()) for item in dm.dataset("train", "eval")]
    assert found == [([[2, 2, 10, 10], [30, 20, 35, 30]], [1, 2]), ([[0, 20, 10, 30]], [2])]


@pytest.mark.slow
def test_patch_training_resumes_exactly(tmp_path):
    def data():
        return module(SOURCE, patches=32, pipeline="auto", as_dict=True, batch_size=4, split={"val": 1, "test": 1})

    whole = fit(data(), max_epochs=2, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    assert len(whole) == 6
    assert fit(data(), tmp_path / "batch-2.ckpt", max_epochs=2) == whole[2:]


@pytest.mark.parametrize("storage", ["memmap", "hdf5", "pt", "webdataset"])
def test_only_the_window_is_copied_out_of_the_cache(storage):
    image = np.ones((1, 1000, 1000), np.uint8)
    dataset = served({"name": "arrays", "image": image, "mask": image}, patches=50, storage=storage).dataset("train")
    dataset[0]
    tracemalloc.start()
    dataset[7]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 5


@pytest.mark.parametrize("way", [{"storage": "none"}, {"storage": GZIP}, {"storage": "memmap", "codec": "png"}])
def test_a_cache_that_reads_whole_images_gets_a_warning(way):
    with pytest.warns(LazyDataWarning, match="each patch reads its whole image"):
        served(SOURCE, patches=10, **way)


@pytest.mark.parametrize(
    ("source", "patches", "message"),
    [
        (SOURCE, 60, "0 is 50x70, smaller than data.patches"),
        (SOURCE, 0, "data.patches.size cannot be 0"),
        (SOURCE, {"size": 8, "strides": 4}, "Did you mean 'stride'"),
        ({"name": "arrays", "features": np.eye(3)}, 2, "no image to cut"),
    ],
)
def test_bad_patches_name_the_cause(source, patches, message):
    with pytest.raises(ConfigError, match=message):
        served(source, patches=patches)
