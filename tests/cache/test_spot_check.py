"""The spot check tells results of one recipe apart, whoever built them and on whatever CPU."""

import contextlib
import json
import os
from unittest import mock

import albumentations as A
import cv2
import numpy as np
import pytest
from support.annotated import write_coco
from support.caches import (
    Child,
    Listed,
    account,
    assert_samples,
    cache_dir,
    cached,
    noisy,
    unsplit,
)
from support.common import noise, save_image

from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.store import Store
from lightning_lazydata.errors import StepError


def divide(sample):
    return {"image": sample["image"] // int(os.environ["DIVISOR"])}


def assert_divided(dm, source):
    assert_samples(cached(dm), [divide(sample) for sample in source.samples])


def stores():
    return len(list(cache_dir().glob("*/manifest.json")))


@pytest.mark.parametrize("moment", ["building", "commit"], ids=["while it waits", "while it builds"])
def test_a_job_is_not_served_what_another_made_with_another_setting(moment, monkeypatch):
    source, method = noisy(8), getattr(Store, moment)
    # With other keys, the two jobs do not wait for each other.
    theirs = source if moment == "building" else noisy(9)

    def other_job():
        os.environ["DIVISOR"] = "2"
        unsplit(theirs, [divide]).prepare_data()

    def overtaken(*arguments):
        monkeypatch.setattr(Store, moment, method)
        Child(other_job).result()
        return method(*arguments)

    monkeypatch.setenv("DIVISOR", "4")
    monkeypatch.setattr(Store, moment, overtaken)
    assert_divided(unsplit(source, [divide]), source)


@pytest.mark.slow
def test_switching_a_setting_back_finds_its_store_again(monkeypatch):
    source, lines = noisy(8), []
    for divisor in "2423423":
        monkeypatch.setenv("DIVISOR", divisor)
        lines.append(account(dm := unsplit(source, [divide])).split()[0])
        assert_divided(dm, source)
    assert lines == ["building", "rebuilding:", "reusing", "rebuilding:", "reusing", "reusing", "reusing"]
    assert stores() == 3


def test_a_setting_that_changes_one_sample_is_never_missed_once_it_was_seen(monkeypatch):
    source = Listed([{"image": np.full((2, 2 + n, 3), 200 * (n == 7), np.uint8)} for n in range(30)])
    with monkeypatch.context() as lucky:
        lucky.setattr("lightning_lazydata.cache.sync.SPOT_CHECKS", 30)
        for divisor in "24":
            monkeypatch.setenv("DIVISOR", divisor)
            cached(unsplit(source, [divide]))
    for divisor in "242":
        monkeypatch.setenv("DIVISOR", divisor)
        assert_divided(unsplit(source, [divide]), source)
    assert stores() == 2


def test_a_cache_that_lost_its_one_keypoint_on_the_far_edge_is_rebuilt(tmp_path, monkeypatch):
    source = write_coco(tmp_path / "data", 40)
    content = json.loads((path := tmp_path / "data/annotations.json").read_text())
    for annotation in content["annotations"]:
        annotation["keypoints"] = [5, 5, 2]
    content["annotations"][0]["keypoints"] = [content["images"][0]["width"], 5, 2]
    path.write_text(json.dumps(content))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("lightning_lazydata.fields.sample._EDGE_SHARE", -1)
        assert not cached(unsplit(source, [A.Resize(40, 24)]))[0]["keypoints"].any()
    assert cached(unsplit(source, [A.Resize(40, 24)]))[0]["keypoints"].tolist() == [[[24, 5, 2]]]


def test_depth_that_was_blended_into_a_cache_is_refused_too(monkeypatch):
    images = np.stack([noise(number) for number in range(4)])
    source = {"name": "arrays", "image": images, "target": np.where(images[..., 0] < 50, 0, 3000).astype(np.uint16)}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("lightning_lazydata.pipeline.checks.values._has_holes", lambda depth: False)
        cached(unsplit(source, [A.Resize(30, 31)]))
    with pytest.raises(StepError, match="would invent values"):
        cached(unsplit(source, [A.Resize(30, 31)]))


@contextlib.contextmanager
def another_cpu():
    if not cv2.ipp.useIPP():
        pytest.skip("this OpenCV has only one way to resize")
    cv2.ipp.setUseIPP(False)
    try:
        yield
    finally:
        cv2.ipp.setUseIPP(True)


CUBIC = A.Resize(48, 48, interpolation=cv2.INTER_CUBIC)


@pytest.mark.parametrize(
    ("after", "codec"),
    [([], "raw"), ([], "png"), ([], "jpeg"), ([A.ToFloat()], "raw"), ([A.Sharpen((1, 1), (1, 1), p=1)], "raw")],
)
def test_another_cpus_rounding_rebuilds_nothing(photos, after, codec):
    here = cached(unsplit(photos, [CUBIC, *after], codec=codec))
    with another_cpu():
        assert account(unsplit(photos, [CUBIC, *after], codec=codec)) == "reusing 60 samples"
        there = cached(unsplit(photos, [CUBIC, *after], codec=codec, cache_dir=cache_dir() / "there"))
    assert any((one["image"] != other["image"]).any() for one, other in zip(here, there, strict=True))


def brighten(sample):
    image = sample["image"].copy()
    image[: int(os.environ["ROWS"])] ^= 1
    return {"image": image}


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "cpu"), [("48", another_cpu), ("1", contextlib.nullcontext)])
def test_a_change_of_one_level_is_no_rounding_if_it_is_everywhere_or_on_the_same_cpu(photos, rows, cpu, monkeypatch):
    monkeypatch.setenv("ROWS", "0")
    account(unsplit(photos, [CUBIC, brighten]))
    monkeypatch.setenv("ROWS", rows)
    with cpu():
        assert account(unsplit(photos, [CUBIC, brighten])).startswith("rebuilding: fixed now gives another result")


def test_a_store_that_two_kinds_of_cpu_filled_serves_both():
    account(unsplit(noisy(1, 40), [CUBIC]))
    with another_cpu():
        account(unsplit(noisy(8, 40), [CUBIC]))
    assert account(unsplit(noisy(8, 40), [CUBIC])) == "reusing 8 samples"


@pytest.mark.parametrize(("steps", "checked"), [([A.Resize(4, 4)], 0), ([divide], 1)], ids=["library", "own code"])
def test_a_slow_sample_is_made_again_only_for_the_user_s_code(tmp_path, monkeypatch, steps, checked):
    monkeypatch.setenv("DIVISOR", "2")
    monkeypatch.setattr("lightning_lazydata.cache.sync.SPOT_CHECK_S", -1)
    for number in range(4):
        save_image(tmp_path / f"photos/a/{number}.png", np.full((8, 8, 3), number, np.uint8))
    unsplit(tmp_path / "photos", steps).prepare_data()
    with mock.patch.object(Preprocessor, "decode", autospec=True, side_effect=Preprocessor.decode) as decode:
        unsplit(tmp_path / "photos", steps).prepare_data()
    assert decode.call_count == checked
