"""Caches, exports, split lists and checkpoints that the release wrote are used as they are."""

import json
import shutil
import warnings
from unittest import mock

import cv2
import pytest

from lightning_lazydata import LazyDataModule

from . import cases, training
from .digests import APPROXIMATE
from .recording import RECORDED, assert_as_recorded, changed
from .second import cases as second

pytestmark = [pytest.mark.usefixtures("recorded_versions"), pytest.mark.filterwarnings("ignore:You passed in a `val_")]

#: Each start makes so many cached samples again, to check the cache against them.
SPOT_CHECKS = 3
#: The images in a sample, where there are several files.
IMAGES = {"second/unaligned": 2}

CACHES = cases.CACHES | second.CACHES
EXPORTS = cases.EXPORTS | second.EXPORTS


def contents(folder, pattern):
    found = {file.relative_to(folder): file.read_bytes() for file in folder.glob(pattern) if file.is_file()}
    assert found
    return found


def snapshot(folder, pattern):
    """Tells a file that was written again, even with the same bytes."""
    return contents(folder, pattern), {file: file.stat().st_mtime_ns for file in folder.glob(pattern)}


def exported(name, root, **arguments):
    return cases.exported(root, as_dict=EXPORTS[name].get("as_dict", False), **arguments)


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_is_reused_with_nothing_rebuilt(name, tmp_path):
    cache = shutil.copytree(RECORDED / "caches" / name, tmp_path / "released")
    before, manifests = snapshot(cache, "*/shards/*"), contents(cache, "*/manifest.json")
    cases.CALLS.clear()
    with mock.patch.object(cv2, "imdecode", wraps=cv2.imdecode) as decode:
        batches = cases.batches_of(cases.module(CACHES[name], cache_dir=cache))
    assert_as_recorded(f"caches/{name}", batches)
    # constraints.txt holds the libraries, but not Python.
    if others := [other for other in changed(cases.TIED_TO.get(name, [])) if APPROXIMATE or other == "python"]:
        warnings.warn(f"With this {' and '.join(others)}, only the batches of {name} were checked.", stacklevel=1)
        return
    assert contents(cache, "*/manifest.json") == manifests
    assert snapshot(cache, "*/shards/*") == before
    assert decode.call_count <= SPOT_CHECKS * IMAGES.get(name, 1)
    assert len(cases.CALLS) <= SPOT_CHECKS


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_is_read_where_it_lies(name, tmp_path):
    export = shutil.copytree(RECORDED / "exports" / name, tmp_path / "export")
    before = snapshot(export, "**/*")
    assert_as_recorded(f"exports/{name}", cases.batches_of(exported(name, export, cache_dir=tmp_path / "unused")))
    assert snapshot(export, "**/*") == before
    assert not list(tmp_path.glob("unused/*/shards/*"))


@pytest.mark.parametrize("name", ["photos", "masks", "keypoints", *second.EXPORTS])
def test_an_export_knows_the_steps_that_made_it(name, tmp_path):
    dm = exported(name, RECORDED / "exports" / name, pipeline=EXPORTS[name]["pipeline"], cache_dir=tmp_path)
    assert_as_recorded(f"exports/{name}", cases.batches_of(dm))
    assert not list(tmp_path.glob("*/shards/*"))


@pytest.mark.parametrize("name", cases.SPLITS)
def test_split_lists_give_their_split(name):
    keys = json.loads((RECORDED / "splits" / "keys.json").read_text())[name]
    lists = {"test": 0} | {split: str(RECORDED / "splits" / name / f"{split}.txt") for split in keys}
    assert cases.keys_of(cases.module(cases.SPLITS[name], split=lists), keys) == keys


@pytest.mark.parametrize("name", cases.SPLITS)
def test_the_same_split_is_drawn_and_saved_in_the_same_bytes(name, tmp_path):
    cases.module(cases.SPLITS[name]).save_split(tmp_path / "lists")
    assert contents(tmp_path / "lists", "*.txt") == contents(RECORDED / "splits" / name, "*")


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
    training.stop_early(cases.module(cases.CHECKPOINTS[name]), tmp_path / "new.ckpt")
    released, new = training.data_state(checkpoint(name)), training.data_state(tmp_path / "new.ckpt")
    assert {key: new[key] for key in released} == released
