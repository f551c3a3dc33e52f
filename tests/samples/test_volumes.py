"""Patches of volumes, and the promises that volumes and clips keep. As a script, it trains on two ranks."""

import json
import sys
import tracemalloc
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from support.common import assert_same, no_warning
from support.configs import from_hydra
from support.ddp import launch, run_on_forked_ranks
from support.stacks import SPACING, anatomy, draw_scans, draw_videos, save_scan, stacks
from support.training import Recorder, SaveEverywhere, assert_resumes, data, fit, quiet_trainer

from lightning_lazydata import LazyDataError, LazyDataModule, Pipeline
from lightning_lazydata.fields import scene
from lightning_lazydata.storage.codecs import Float16
from lightning_lazydata.storage.parse import STORAGES

SCAN_STEPS = {"name": "volume", "window": [-200, 200], "train": {"CubicSymmetry": {}, "GaussNoise": {}}}
WINDOWS = {
    "volume": {"patches": {"size": 8, "foreground": 0.5}, "pipeline": SCAN_STEPS},
    "clip": {"clip": 4, "pipeline": {"name": "imagenet", "size": 16}},
}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return draw_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module", params=["volume", "clip"])
def case(request, scans, tmp_path_factory):
    """A source, and the arguments that cut it into windows."""
    source = scans if request.param == "volume" else draw_videos(tmp_path_factory.mktemp("videos"))
    return source, WINDOWS[request.param]


def test_a_patch_is_its_window_of_the_scan(scans):
    with no_warning():
        dm = stacks(scans, patches={"size": [4, 5, 6]}, as_dict=True)
        batches = list(dm.train_dataloader())
    assert list(dm.keys("train"))[:2] == ["imagesTr/0.nii.gz@0,0,0", "imagesTr/0.nii.gz@0,0,6"]
    assert batches[0]["image"].shape == (4, 1, 4, 5, 6) and batches[0]["mask"].shape == (4, 4, 5, 6)
    for batch in batches:
        for row, (z, y, x), image, affine in zip(*map(batch.get, ("index", "window", "image", "affine")), strict=True):
            np.testing.assert_array_equal(image[0], anatomy(int(row) // 8)[0].T[z : z + 4, y : y + 5, x : x + 6])
            np.testing.assert_allclose(affine[:3, 3], [x, 2 * y, 3 * z])
        assert (batch["image"][:, 0] % 3 == batch["mask"]).all()


def test_a_scan_that_is_thinner_than_a_patch_is_padded(scans):
    images, masks = next(iter(stacks(scans | {"ignore_index": -100}, patches=[11, 4, 4]).train_dataloader()))
    assert images.shape == (4, 1, 11, 4, 4) and (images[:, :, 8:] == 0).all()
    assert (masks[:, 8:] == -100).all() and (masks[:, :8] >= 0).all()


def test_a_share_of_the_patches_is_centred_on_labelled_voxels(tmp_path):
    mask = np.zeros((30, 20, 40), np.uint8)
    mask[21, 7, 13] = 1
    for folder in ("images", "masks"):
        save_scan(tmp_path / folder / "0.nii", mask)
    dm = stacks({"name": "segmentation", "root": tmp_path}, patches={"size": 5, "foreground": 0.5}, batch_size=192)
    assert 0.38 < next(iter(dm.train_dataloader()))[1][:, 2, 2, 2].float().mean() < 0.62


def test_large_masks_are_counted_once_until_they_change(tmp_path, monkeypatch):
    passes, blocks_of = [], scene.blocks_of
    monkeypatch.setattr(scene, "blocks_of", lambda mask: passes.append(1) or blocks_of(mask))
    monkeypatch.setattr(scene, "LARGE_BYTES", 1000)
    for count, voxel in enumerate([(21, 7, 13), (4, 9, 30)], 1):
        mask = np.zeros((30, 20, 40), np.uint8)
        mask[voxel] = 1
        for folder in ("images", "masks"):
            save_scan(tmp_path / folder / "0.nii", mask)
        for _ in range(2):
            dm = stacks({"name": "segmentation", "root": tmp_path}, patches={"size": 5, "foreground": 1})
            assert next(iter(dm.train_dataloader()))[1][:, 2, 2, 2].all() and len(passes) == count


def test_a_patch_reads_only_its_window(scans, monkeypatch):
    samples = stacks(scans, patches=4).dataset("train").collator.samples
    assert not samples.read(0)["image"].flags.owndata and not samples.read(0)["image"].flags.writeable
    dataset, decoded = stacks(scans, patches=4, codec="float16").dataset("train"), []
    monkeypatch.setattr(Float16, "decode", lambda _, plane: decoded.append(plane) or plane.astype(np.float32))
    image, mask = dataset[0]
    assert len(decoded) == 4 and (image[0] % 3 == mask).all()


@pytest.mark.parametrize("storage", STORAGES)
def test_no_storage_reads_a_whole_scan_for_a_patch(tmp_path, storage):
    save_scan(tmp_path / "scans/a/0.nii", scan := np.ones((64, 64, 80), np.float32))
    with no_warning():
        dm = stacks(tmp_path / "scans", patches=8, storage=storage)
    (dataset := dm.dataset("train"))[0]
    tracemalloc.start()
    dataset[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scan.nbytes / 10


def test_the_preset_resamples_and_windows_and_a_function_gets_the_affine(tmp_path):
    # A voxel's value is its distance to the right, in millimetres.
    ramp = np.broadcast_to(np.arange(12, dtype=np.float32)[:, None, None], (12, 10, 8))
    save_scan(tmp_path / "images/0.nii", ramp, axes="LPS")
    save_scan(tmp_path / "masks/0.nii", 2 * (ramp > 5).astype(np.uint8), axes="LPS")

    def note(sample):
        return sample | {"seen": sample["affine"]}

    pipeline = {"name": "volume", "spacing": [1.5, 4, 2], "window": [2, 10], "fixed": [note]}
    item = stacks({"name": "segmentation", "root": tmp_path}, pipeline=pipeline, as_dict=True).dataset("train")[0]
    assert item["image"].shape == (1, 16, 5, 6) and item["mask"][3, 3].tolist() == [0, 0, 0, 2, 2, 2]
    np.testing.assert_allclose(item["seen"][:3], [[0, 0, 2, 0.5], [0, 4, 0, 1], [1.5, 0, 0, -0.75]], atol=1e-6)
    np.testing.assert_allclose(item["image"][0, 3, 3], ((0.5 + 2 * np.arange(6) - 2) / 8).clip(0, 1), atol=1e-6)


def test_another_spacing_or_affine_is_never_stale(tmp_path):
    source = draw_scans(tmp_path, ["RAS"])

    def shape(spacing):
        return stacks(source, pipeline={"spacing": spacing}).dataset("train")[0][1].shape

    assert (shape(2), shape(1)) == ((12, 10, 6), (24, 20, 12))
    draw_scans(tmp_path, ["RAS"], SPACING @ np.diag([2, 1, 1, 1]))
    assert shape(2) == (12, 10, 12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patches": [4, 4]}, r"\[depth, height, width\]"),
        ({"pipeline": {"spacing": [1, 1]}}, "spacing cannot be"),
        ({"pipeline": {"window": [3, 1]}}, "window cannot be"),
        ({"clip": 4, "kinds": {"image": "volume"}}, "of the kind volume"),
        ({"kinds": {"motion": "flow"}}, "cannot move with a volume"),
        ({"pipeline": Pipeline(fixed=[A.CubicSymmetry()])}, "is random"),
    ],
)
def test_a_mistake_is_named(scans, arguments, message):
    with pytest.raises(LazyDataError, match=message):
        stacks(scans, **arguments)


@pytest.mark.filterwarnings("ignore:With this storage")
@pytest.mark.slow
def test_batches_are_the_same_from_any_storage_from_workers_and_from_an_export(case, tmp_path):
    source, arguments = case
    expected = list((dm := stacks(source, **arguments)).train_dataloader())
    for other in ({"storage": "none"}, {"storage": "files"}, {"storage": "hdf5"}, {"num_workers": 1, "executor": 1}):
        assert_same(list(stacks(source, **arguments, **other, cache_dir=tmp_path).train_dataloader()), expected)
    dm = stacks(source, **arguments, codec="jpeg" if "clip" in arguments else "float16")
    dm.export(tmp_path / "export")
    exported = stacks({"name": "exported", "root": tmp_path / "export"}, **arguments | {"pipeline": "auto"}, split=None)
    assert_same(list(exported.train_dataloader()), list(dm.train_dataloader()))


@pytest.mark.slow
def test_a_run_resumes_in_the_middle_of_an_epoch(case, tmp_path):
    def module():
        return data(case[0], **case[1], split={"val": 1, "test": 0, "stratify": False}, storage="memmap", batch_size=2)

    whole = fit(module(), max_epochs=2, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    assert_resumes(whole, sorted(tmp_path.glob("*.ckpt"))[0], module(), max_epochs=2)


def on_ranks(kind, source, ranks):
    """The steps of this rank, in two epochs of training and validation."""
    arguments = {"split": {"val": 1, "test": 0, "stratify": False}, "samples_per_epoch": 8, "seed": 3}
    dm = data(source, **WINDOWS[kind], **arguments, storage="memmap", batch_size=4 // ranks)
    quiet_trainer(max_epochs=2, devices=ranks, strategy="ddp" if ranks > 1 else "auto").fit(model := Recorder(), dm)
    return json.loads(json.dumps(model.steps["train"] + model.steps["val"]))


@pytest.mark.slow
def test_two_ranks_train_on_the_windows_of_one(scans, tmp_path):
    sources = {"volume": scans, "clip": draw_videos(tmp_path / "videos", (20, 13, 16, 15))}
    launch(__file__, json.dumps(sources, default=str), cwd=tmp_path)
    for kind, source in sources.items():
        ranks = [json.loads(path.read_text()) for path in tmp_path.glob(f"{kind}-*.json")]
        joined = [sorted(one + other) for one, other in zip(*ranks, strict=True)]
        assert len(joined) >= 6 and joined == list(map(sorted, on_ranks(kind, source, 1)))


@pytest.mark.slow
def test_the_tools_take_them(case, tmp_path):
    source, arguments = case
    dm = stacks(source, **arguments | {"pipeline": arguments["pipeline"] | {"normalize": "dataset"}})
    assert np.asarray(dm.preview(samples=2, augmentations=1)).std() > 20
    assert len(dm.fields["image"].shape) == 4 and "image" in str(dm.info())
    images = torch.cat([batch[0] for batch in dm.dataloader("train", stage="eval")])
    assert abs(images.mean()) < 0.05 and abs(images.std() - 1) < 0.05
    assert dm.denormalize(images).min() > -1e-5


def test_they_work_from_hydra(scans, tmp_path):
    folders = [f"data.source.{name}={scans[name]}" for name in ("root", "images", "masks")]
    options = ["data/pipeline=volume", "data.pipeline.spacing=2", "data.pipeline.window=[0,9]", "data.patches=[4,5,6]"]
    dm = from_hydra(tmp_path, "data/source=segmentation", *folders, *options, "data.split.val=0", "data.split.test=0")
    assert dm.fields["image"].shape == (1, 4, 5, 6)
    root = draw_videos(tmp_path / "videos")["root"]
    options = ["data.clip={frames:3,stride:2}", "data.pipeline.size=16", "data.split.val=0", "data.split.test=0"]
    dm = from_hydra(tmp_path, "data/source=video", f"data.source.root={root}", *options)
    assert isinstance(dm, LazyDataModule) and dm.fields["image"].shape == (3, 3, 16, 16)


def train_each_kind():
    for kind, source in json.loads(sys.argv[1]).items():
        steps = on_ranks(kind, source, 2)
        Path(f"{kind}-{torch.distributed.get_rank()}.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    run_on_forked_ranks(2, train_each_kind)
