"""Caches, exports, split lists and checkpoints that the release wrote are used as they are."""

import json
import shutil
from unittest import mock

import cv2
import pytest

from lightning_lazydata import LazyDataModule

from . import cases, training
from .recording import RECORDED, assert_as_recorded, changed

pytestmark = [pytest.mark.usefixtures("recorded_versions"), pytest.mark.filterwarnings("ignore:You passed in a `val_")]

#: Each start makes so many cached samples again, to check the cache against them.
SPOT_CHECKS = 3


def contents(folder, pattern):
    found = {file.relative_to(folder): file.read_bytes() for file in folder.glob(pattern) if file.is_file()}
    assert found
    return found


def snapshot(folder, pattern):
    """Tells a file that was written again, even with the same bytes."""
    return contents(folder, pattern), {file: file.stat().st_mtime_ns for file in folder.glob(pattern)}


@pytest.mark.parametrize("name", cases.CACHES)
def test_a_cache_is_reused_with_nothing_rebuilt(name, tmp_path):
    if others := changed(cases.TIED_TO.get(name, [])):
        pytest.skip(f"this recipe is another with the installed {' and '.join(others)}")
    cache = shutil.copytree(RECORDED / "caches" / name, tmp_path / "released")
    before, manifests = snapshot(cache, "*/shards/*"), contents(cache, "*/manifest.json")
    cases.CALLS.clear()
    with mock.patch.object(cv2, "imdecode", wraps=cv2.imdecode) as decode:
        batches = cases.batches_of(cases.module(cases.CACHES[name], cache_dir=cache))
    assert contents(cache, "*/manifest.json") == manifests
    assert snapshot(cache, "*/shards/*") == before
    assert decode.call_count <= SPOT_CHECKS
    assert len(cases.CALLS) <= SPOT_CHECKS
    assert_as_recorded(f"caches/{name}", batches)


@pytest.mark.parametrize("name", cases.EXPORTS)
def test_an_export_is_read_where_it_lies(name, tmp_path):
    export = shutil.copytree(RECORDED / "exports" / name, tmp_path / "export")
    before = snapshot(export, "**/*")
    assert_as_recorded(f"exports/{name}", cases.batches_of(cases.exported(export, cache_dir=tmp_path / "unused")))
    assert snapshot(export, "**/*") == before
    assert not list(tmp_path.glob("unused/*/shards/*"))


@pytest.mark.parametrize("name", ["photos", "masks", "keypoints"])
def test_an_export_knows_the_fixed_steps_that_made_it(name):
    dm = cases.exported(RECORDED / "exports" / name, pipeline=cases.EXPORTS[name]["pipeline"])
    assert_as_recorded(f"exports/{name}", cases.batches_of(dm))


@pytest.mark.parametrize("name", cases.SPLITS)
def test_split_lists_give_their_split(name):
    keys = json.loads((RECORDED / "splits" / "keys.json").read_text())[name]
    lists = {"test": 0} | {split: str(RECORDED / "splits" / name / f"{split}.txt") for split in keys}
    assert cases.keys_of(cases.module(cases.SPLITS[name], split=lists), keys) == keys


@pytest.mark.parametrize("name", cases.SPLITS)
def test_the_same_split_is_drawn_and_saved_in_the_same_bytes(name, tmp_path):
    cases.module(cases.SPLITS[name]).save_split(tmp_path / "lists")
    assert contents(tmp_path / "lists", "*") == contents(RECORDED / "splits" / name, "*")


def checkpoint(name):
    return RECORDED / "checkpoints" / f"{name}.ckpt"


@pytest.mark.filterwarnings("error::lightning_lazydata.LazyDataWarning")
@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_mid_epoch_checkpoint_resumes_with_the_remaining_batches(name):
    dm = cases.module(cases.CHECKPOINTS[name], seed=None)
    assert_as_recorded(f"checkpoints/{name}", training.resumed_batches(dm, checkpoint(name)))


@pytest.mark.parametrize("name", cases.FITTED)
def test_fitted_state_comes_from_the_checkpoint(name):
    assert_as_recorded(f"checkpoints/{name}-fitted", training.batches_with_fitted_state(name, checkpoint(name)))


def test_a_module_is_made_again_from_the_checkpoints_arguments():
    dm = LazyDataModule.load_from_checkpoint(checkpoint("features"))
    assert_as_recorded("checkpoints/features", training.resumed_batches(dm, checkpoint("features")))


@pytest.mark.parametrize("name", ["features", "tokens", "stream"])
def test_a_new_checkpoint_holds_all_the_state_that_the_releases_did(name, tmp_path):
    training.stop_early(name, tmp_path / "new.ckpt")
    released, new = training.data_state(checkpoint(name)), training.data_state(tmp_path / "new.ckpt")
    assert {key: new[key] for key in released} == released
