"""A ground-truth mask returns equal through patches and the writer, as NIfTI in its scan's own grid."""

import json

import albumentations as A
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from support import predicting
from support.ddp import launch
from support.predicting import write
from support.stacks import SPACING, draw_davis, draw_scans, numbered_frames, stacks

from lightning_lazydata import LazyDataError, Pipeline, Resample

# Tilted by about 6 degrees, as a gantry may be.
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1), [-30, 7, 100]) @ SPACING
FINER = {"spacing": [1, 1, 0.5], "window": [0, 1]}


def monai_steps():
    from monai import transforms

    keys = ["image", "label"]
    fixed = [transforms.Orientationd(keys, "LIP", labels=None), transforms.BorderPadd(keys, [1, 2, 3])]
    return Pipeline(fixed=[*fixed, transforms.NormalizeIntensityd("image")], eval=[transforms.Flipd(keys, 1)])


def assert_holds_the_truth(folder, root):
    for number in range(3):
        made, truth = (nibabel.load(at / f"{number}.nii.gz") for at in (folder / "masks/imagesTr", root / "labelsTr"))
        assert made.get_data_dtype() == np.uint8
        np.testing.assert_array_equal(made.dataobj, truth.dataobj)
        np.testing.assert_array_equal(made.affine, truth.affine)


def scores(batch):
    return torch.nn.functional.one_hot(batch[1], 3).movedim(-1, 1).float()


@pytest.mark.parametrize("answer", [lambda batch: batch[1], scores], ids=["ids", "scores"])
@pytest.mark.parametrize(
    ("patches", "pipeline"),
    [
        ({"size": [4, 5, 6], "stride": 3}, lambda: "auto"),
        ([9, 4, 20], lambda: "auto"),
        ({"size": 16, "stride": 12}, lambda: FINER),
        (None, lambda: FINER),
        (6, lambda: Pipeline(fixed=[A.Pad3D((1, 2, 3)), A.Transpose(p=1)], eval=[A.CubicSymmetry(), A.Resize(12, 18)])),
        pytest.param(7, monai_steps, marks=pytest.mark.slow),
    ],
    ids=["overlapping", "padded", "resampled", "whole", "albumentations", "monai"],
)
def test_the_ground_truth_returns_equal(tmp_path, patches, pipeline, answer):
    dm = stacks(draw_scans(tmp_path, affine=OBLIQUE), patches=patches, pipeline=pipeline())
    folder = write(tmp_path / "out", dm.dataloader("train", stage="eval"), answer)
    assert_holds_the_truth(folder, tmp_path)


@pytest.mark.slow
def test_two_ranks_return_it_too(tmp_path):
    source = draw_scans(tmp_path, affine=OBLIQUE) | {"root": str(tmp_path)}
    case = {"source": source, "pipeline": "auto", "patches": {"size": 7, "stride": 4}, "batch_size": 5}
    (tmp_path / "cases.json").write_text(json.dumps({"scans": case}))
    launch(predicting.__file__, tmp_path)
    assert_holds_the_truth(tmp_path / "2/scans", tmp_path)


@pytest.mark.parametrize("pipeline", ["auto", FINER])
def test_an_export_keeps_the_grids_of_its_scans(tmp_path, pipeline):
    stacks(draw_scans(tmp_path, affine=OBLIQUE), pipeline=pipeline).export(tmp_path / "export")
    dm = stacks({"name": "exported", "root": tmp_path / "export"}, patches={"size": 16, "stride": 12}, split=None)
    assert_holds_the_truth(write(tmp_path / "out", dm.dataloader("train", stage="eval"), scores), tmp_path)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("answer", [lambda batch: batch[1], scores], ids=["ids", "scores"])
@pytest.mark.parametrize("clip", [4, {"frames": 3, "stride": 2, "eval_clips": 9}, 13])
def test_the_masks_of_clips_return_equal_with_a_file_for_each_frame(tmp_path, clip, answer, exported):
    pipeline = {"fixed": {"Resize": {"height": 64, "width": 96}}, "eval": {"VerticalFlip": {"p": 1}}, "normalize": None}
    dm = stacks(draw_davis(tmp_path), clip=clip, pipeline=pipeline, split=None)
    if exported:
        dm.export(tmp_path / "export")
        dm = stacks({"name": "exported", "root": tmp_path / "export"}, clip=clip, split=None)
    folder = write(tmp_path / "out", dm.val_dataloader(), answer) / "masks/JPEGImages/480p/swan"
    made = {int(path.stem): np.asarray(Image.open(path)) for path in folder.iterdir()}
    np.testing.assert_array_equal([made[number] for number in range(len(made))], numbered_frames(7, 1)[..., 1] % 3)


def test_to_source_takes_a_clip_s_mask_back(tmp_path):
    dm = stacks(draw_davis(tmp_path), clip=4, pipeline=Pipeline(fixed=[A.Transpose(p=1), A.Pad(3)]), split=None)
    mask = dm.to_source(0, mask=dm.dataset("train", stage="eval")[0][1])["mask"]
    np.testing.assert_array_equal(mask, numbered_frames(11)[:4, ..., 1] % 3)


def test_to_source_gives_the_file_s_own_order(tmp_path):
    dm = stacks(draw_scans(tmp_path), pipeline=Pipeline(fixed=[Resample(size=[16, 20, 12])]))
    mask = dm.to_source(2, mask=dm.dataset("train", stage="eval")[2][1])["mask"]
    np.testing.assert_array_equal(mask, nibabel.load(tmp_path / "labelsTr/2.nii.gz").dataobj)


def test_a_function_that_moves_voxels_and_not_the_affine_is_refused(tmp_path):
    def flip(sample):
        return sample | {name: sample[name][::-1] for name in ("image", "mask")}

    dm = stacks(draw_scans(tmp_path), pipeline=Pipeline(fixed=[flip]))
    with pytest.raises(LazyDataError, match="flip cannot be undone"):
        dm.to_source(0, mask=dm.dataset("train", stage="eval")[0][1])
