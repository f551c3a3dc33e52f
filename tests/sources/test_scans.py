"""Volumes from NIfTI files, arrays, TIFF stacks, tables, loaders and Datasets."""

import json

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import torch
from support.common import no_warning, noise, save_image
from support.stacks import ONLY_TRAIN, SPACING, anatomy, draw_scans, save_scan, stacks

from lightning_lazydata import LazyDataError, LazyDataModule

VOLUME = {"image": "volume"}


def items(source, **arguments):
    return list(stacks(source, as_dict=True, **arguments).dataset("train"))


def test_scans_come_in_one_orientation_however_they_are_stored(tmp_path):
    with no_warning():
        found = items(draw_scans(tmp_path, ("RAS", "LPS", "SLA", "PIR")))
    for number, item in enumerate(found):
        scan, mask = anatomy(number)
        assert item["image"].dtype == torch.float32 and item["mask"].dtype == torch.int64
        np.testing.assert_array_equal(item["image"], scan.T[None])
        np.testing.assert_array_equal(item["mask"], mask.T)
        np.testing.assert_allclose(item["affine"], SPACING[:, [2, 1, 0, 3]])


def test_scans_are_volumes_under_rescan_false_without_a_listing(tmp_path, monkeypatch):
    source = draw_scans(tmp_path / "data")
    expected = items(source)[0]["image"]
    monkeypatch.setattr("lightning_lazydata.sources.scans._names_below", lambda _: pytest.fail("names were listed"))
    assert torch.equal(items(source, rescan=False)[0]["image"], expected)


def test_a_scan_s_fourth_axis_is_its_channels_and_its_header_scales_it(tmp_path):
    values = np.random.default_rng(0).normal(0, 100, (5, 6, 7, 2))
    (tmp_path / "a").mkdir()
    nibabel.save(nibabel.Nifti2Image(values, np.eye(4), dtype=np.int16), tmp_path / "a/0.nii")
    (item,) = items(tmp_path)
    np.testing.assert_allclose(item["image"], values.T, atol=0.02)
    assert item["label"] == 0
    np.testing.assert_allclose(items({"root": tmp_path, "bands": [1]})[0]["image"], values.T[1:], atol=0.02)


@pytest.mark.parametrize("change", [np.diag([-1, 1, 1, 1]), np.diag([1, 1.1, 1, 1]), np.eye(4) + np.eye(4, k=3) / 2])
def test_a_mask_that_lies_elsewhere_than_its_scan_is_refused(tmp_path, change):
    source = draw_scans(tmp_path)
    nibabel.save(nibabel.Nifti1Image(anatomy(0)[1], SPACING @ change), tmp_path / "labelsTr/0.nii.gz")
    with pytest.raises(LazyDataError, match=r"0\.nii\.gz: the affine of its mask differs from the scan's"):
        stacks(source)


def test_a_mask_that_is_only_stored_in_another_order_or_as_floats_is_right(tmp_path):
    source = draw_scans(tmp_path)
    save_scan(tmp_path / "labelsTr/0.nii.gz", anatomy(0)[1].astype(np.float32), SPACING + 1e-5 * np.eye(4, k=3), "ILP")
    np.testing.assert_array_equal(items(source)[0]["mask"], anatomy(0)[1].T)


@pytest.mark.parametrize("damage", [lambda data: data[:-200], lambda data: data[:-8] + bytes(8), lambda data: b"?"])
def test_a_damaged_scan_is_an_unreadable_sample(tmp_path, damage):
    source = draw_scans(tmp_path)
    (path := tmp_path / "imagesTr/1.nii.gz").write_bytes(damage(path.read_bytes()))
    assert list(stacks(source, on_error="skip").skipped) == ["imagesTr/1.nii.gz"]


def test_the_decathlon_s_file_names_the_classes(tmp_path):
    labels = {"0": "background", "1": "liver", "2": "cancer", "3": "rare"}
    (tmp_path / "dataset.json").write_text(json.dumps({"tensorImageSize": "3D", "labels": labels}))
    assert stacks(draw_scans(tmp_path)).classes == list(labels.values())


@pytest.mark.parametrize("image", ["scan", "imagesTr/{id}.nii.gz"])
def test_a_table_of_scans_needs_no_kind(tmp_path, image):
    draw_scans(tmp_path)
    (tmp_path / "t.csv").write_text("id,scan,sick\n0,imagesTr/0.nii.gz,no\n1,imagesTr/1.nii.gz,yes\n")
    found = items({"name": "table", "root": tmp_path / "t.csv", "image": image, "label": "sick"})
    assert [(item["image"].shape, item["label"]) for item in found] == [((1, 8, 10, 12), 0), ((1, 8, 10, 12), 1)]


def test_images_beside_scans_stay_images(tmp_path):
    save_scan(tmp_path / "a/0.nii", anatomy(0)[0])
    save_image(tmp_path / "a/0.png", noise(0))
    assert items(tmp_path, pipeline="plain")[0]["image"].shape == (3, 40, 48)


def save_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file["volume"] = array


def save_pages(path, array):
    for page in array:
        tifffile.imwrite(path, page, append=True)


@pytest.mark.parametrize(
    ("suffix", "save", "options"),
    [
        (".npy", np.save, {}),
        (".tif", tifffile.imwrite, {}),
        (".tif", save_pages, {}),
        (".h5", save_hdf5, {}),
        (".npz", np.savez, dict.fromkeys(("loader", "mask_loader"), lambda path: np.load(path)["arr_0"])),
    ],
)
def test_a_declared_kind_makes_other_files_volumes(tmp_path, suffix, save, options):
    scan, mask = anatomy(0)
    for folder, array in (("images", scan), ("masks", mask)):
        (tmp_path / folder).mkdir()
        save(tmp_path / folder / f"0{suffix}", array)
    options = options and options | {"extensions": [suffix]}
    (item,) = items({"name": "segmentation", "root": tmp_path, **options}, kinds=VOLUME)
    np.testing.assert_array_equal(item["image"], scan[None])
    np.testing.assert_array_equal(item["mask"], mask)


class Items(torch.utils.data.Dataset):
    def __init__(self, *given):
        self.given = given

    def __len__(self):
        return len(self.given)

    def __getitem__(self, number):
        return self.given[number]


@pytest.mark.parametrize("kind", ["volume", "clip"])
def test_arrays_and_datasets_give_stacks_with_their_channels_anywhere(tmp_path, kind):
    scan, mask = anatomy(0)
    save_hdf5(tmp_path / "all.h5", scan[None])
    for source in (
        {"name": "arrays", "root": tmp_path / "all.h5", "image": "volume", "mask": mask[None]},
        Items((scan, mask)),
        Items({"image": torch.from_numpy(scan[None]), "mask": mask[None]}),
        Items({"image": scan[:, None], "mask": mask}),
        Items({"image": scan[..., None], "mask": mask[..., None]}),
    ):
        (item,) = items(source, kinds={"image": kind}, pipeline={"normalize": None})
        np.testing.assert_array_equal(item["image"], scan[None])
        np.testing.assert_array_equal(item["mask"], mask)


def test_a_shape_alone_makes_no_volume():
    scan, mask = anatomy(0)
    assert items(Items((mask, 0)))[0]["image"].ndim == 3
    for item in ((scan[..., None], 0), (scan, mask)):
        with pytest.raises(LazyDataError, match=r"set data\.kinds=\{image: volume\}"):
            items(Items(item))


def test_nan_becomes_0_and_a_header_s_unit_and_scaling_are_undone(tmp_path):
    voxels, mask = anatomy(0)
    scan = nibabel.Nifti1Image(np.where(mask, voxels, np.nan), np.diag([1000, 2000, 3000, 1]))
    scan.header.set_xyzt_units("micron")
    scaled = nibabel.Nifti1Image(mask.astype(float), scan.affine, dtype=np.int16)
    for folder, made in (("images", scan), ("masks", scaled)):
        (tmp_path / folder).mkdir()
        nibabel.save(made, tmp_path / folder / "0.nii")
    assert (nibabel.load(tmp_path / "masks/0.nii").get_fdata() % 1).any()
    (item,) = items({"name": "segmentation", "root": tmp_path})
    np.testing.assert_array_equal(item["image"][0], (voxels * (mask > 0)).T)
    np.testing.assert_array_equal(item["mask"], mask.T)
    np.testing.assert_allclose(item["affine"], SPACING[:, [2, 1, 0, 3]])


@pytest.mark.parametrize("patches", [4, [4, 4, 4]])
def test_scans_that_arrive_in_prepare_data_are_volumes(tmp_path, patches):
    class Downloading(LazyDataModule):
        def prepare_data(self):
            draw_scans(tmp_path / "data")
            super().prepare_data()

    source = {"name": "segmentation", "root": tmp_path / "data", "images": "imagesTr", "masks": "labelsTr"}
    arguments = {"split": ONLY_TRAIN, "pipeline": {"window": [0, 9]}, "num_workers": 0, "batch_size": 2}
    dm = Downloading(source, patches=patches, **arguments)
    dm.prepare_data()
    images, masks = next(iter(dm.train_dataloader()))
    assert images.shape == (2, 1, 4, 4, 4) and masks.shape == (2, 4, 4, 4) and images.max() == 1
