import numpy as np
import pytest
from support.common import module, noise, save_image
from support.containers import as_plain, served
from support.training import SaveEverywhere, fit

from lightning_lazydata.errors import ConfigError

IMAGES = np.stack([noise(seed, 300, 280) for seed in range(2)])
MASKS = np.zeros(IMAGES.shape[:3], np.uint8)
# Three pixels in one cell, and one in another.
PIXELS = [(40, 50), (40, 90), (200, 17), (270, 260)]
MASKS[:, *np.transpose(PIXELS)] = 1
SOURCE = {"name": "arrays", "image": IMAGES, "mask": MASKS}


def centres(source, foreground, **arguments):
    dm = served(source, patches={"size": 20, "foreground": foreground}, storage="memmap", batch_size=64, **arguments)
    return [tuple((window + 10).tolist()) for batch in dm.train_dataloader() for window in batch["window"]]


def test_that_share_of_windows_is_centred_evenly_on_labelled_pixels_and_the_rest_stay():
    found, plain = centres(SOURCE, 0.5), centres(SOURCE, None)
    counts = [found.count(pixel) for pixel in PIXELS]
    # Drawn evenly by cell, the last pixel would have half of them.
    assert len(found) == 420 and 180 < sum(counts) < 240 and 30 < min(counts) <= max(counts) < 80
    assert all(centre in (*PIXELS, old) for centre, old in zip(found, plain, strict=True))
    assert centres(SOURCE, 0) == plain


def test_the_ignore_value_is_not_labelled_and_a_window_stays_inside_its_image(tmp_path):
    mask = np.zeros((60, 80), np.uint8)
    mask[30:], mask[0, 79] = 1, 2
    save_image(tmp_path / "images/a.png", noise(0, 60, 80))
    save_image(tmp_path / "masks/a.png", mask)
    assert set(centres({"name": "segmentation", "root": tmp_path, "ignore_index": 1}, 1)) == {(10, 70)}


def test_a_value_that_is_no_class_is_not_labelled():
    source = SOURCE | {"mask": np.where(MASKS, MASKS, 255), "classes": ["ground", "tree"]}
    assert set(centres(source, 1)) == set(PIXELS)


def test_an_image_with_nothing_labelled_has_windows_anywhere():
    empty = SOURCE | {"mask": MASKS * 0}
    assert centres(empty, 1) == centres(empty, None)


def test_without_masks_windows_are_centred_in_boxes():
    target = {"boxes": [[30, 50, 32, 51], [200, 100, 201, 101]], "labels": [1, 2]}
    assert set(centres({"name": "dataset", "dataset": [(IMAGES[0], target)]}, 1)) == {(50, 30), (50, 31), (100, 200)}


def test_evaluation_keeps_its_grid():
    ways = (100, {"size": 100, "foreground": 1})
    first, second = (as_plain(list(served(SOURCE, patches=way).dataloader("train", "eval"))) for way in ways)
    assert first == second


@pytest.mark.slow
def test_foreground_training_resumes_exactly_with_other_workers(tmp_path):
    def data(**arguments):
        patches = {"size": 100, "foreground": 0.5}
        return module(SOURCE, patches=patches, pipeline="auto", as_dict=True, split={"val": 0, "test": 0}, **arguments)

    whole = fit(data(), max_epochs=2, limit_val_batches=0, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    resumed = data(num_workers=2, multiprocessing_context="fork")
    assert len(whole) == 6 and fit(resumed, tmp_path / "batch-2.ckpt", max_epochs=2, limit_val_batches=0) == whole[2:]


@pytest.mark.parametrize("share", [1.5, -0.1, "half", True, float("nan")])
def test_a_bad_share_is_refused(share):
    with pytest.raises(ConfigError, match=r"data\.patches\.foreground cannot be"):
        centres(SOURCE, share)


def test_foreground_needs_masks_or_boxes():
    with pytest.raises(ConfigError, match="needs masks or boxes"):
        centres({"name": "arrays", "image": IMAGES}, 0.5)
