"""`dm.to_source`, and what detection targets say of their source."""

import shutil

import albumentations as A
import numpy as np
import pytest
import torch
from support import annotated
from support.common import assert_same, module, noise, save_image
from support.training import our_warnings
from torch.utils.data import IterableDataset
from torchvision import transforms as T
from torchvision.transforms import v2

from lightning_lazydata import Pipeline, Views
from lightning_lazydata.errors import ConfigError, StepError

WHOLE = {"val": 0, "test": 0}


class Scenes(torch.utils.data.Dataset):
    """Images of two sizes, with every kind of annotation near their centre."""

    def __len__(self):
        return 6

    def __getitem__(self, number):
        height, width = (40, 57) if number % 2 else (51, 44)
        mask = np.zeros((height, width), np.uint8)
        mask[15:25, 18 + number : 28] = 1
        points = np.array([[[23, 16, 2], [27, 24, 1], [0, 0, 0]]], np.float32)
        things = {"boxes": [annotated.box_around(mask)], "labels": [1], "masks": mask[None], "keypoints": points}
        return {"image": noise(number, height, width), "mask": mask, **things}


def darken(sample):
    return {**sample, "image": sample["image"] // np.random.randint(2, 4)}


def mirror(sample):
    return {**sample, "image": sample["image"][:, ::-1]}


def scenes(fixed, steps, **arguments):
    return module(Scenes(), pipeline=Pipeline(fixed=fixed, eval=steps), split=WHOLE, as_dict=True, **arguments)


@pytest.mark.parametrize(
    ("fixed", "steps"),
    [
        (
            [A.LongestMaxSize(150)],
            [A.RandomCrop(100, 104), A.HorizontalFlip(), A.PadIfNeeded(120, 130, position="random")],
        ),
        ([A.Transpose(p=1)], [A.RandomBrightnessContrast(), A.D4(), A.OneOf([A.RandomRotate90(), A.Pad(3)]), A.Blur()]),
        ([v2.Resize((130, 160))], [darken, v2.RandomCrop(120), v2.RandomVerticalFlip(), v2.Pad(4)]),
        ([A.CenterCrop(36, 40)], [A.BBoxSafeRandomCrop(), A.VerticalFlip()]),
    ],
    ids=["planned", "turns", "torchvision", "by the boxes"],
)
def test_every_annotation_comes_back(fixed, steps):
    dm = scenes(fixed, steps, flip_pairs=[[0, 1]], seed=3)
    batch = next(iter(dm.dataloader("train")))
    for at, index in enumerate(batch["index"]):
        names, truth = ("mask", "masks", "boxes", "keypoints"), Scenes()[int(index)]
        back = dm.to_source(index, **{name: batch[name][at] for name in names})
        assert [back[name].dtype for name in names] == [batch[name][at].dtype for name in names]
        for name in names:
            np.testing.assert_allclose(back[name], truth[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    "resize",
    [
        A.Resize(59, 70),
        A.Resize(59, 70, mask_interpolation=6),
        v2.Resize((59, 70)),
        v2.Resize((59, 70), T.InterpolationMode.NEAREST_EXACT),
    ],
)
def test_a_slightly_enlarged_mask_comes_back_pixel_for_pixel(resize):
    mask = noise(0, 50, 56)[:, :, 0]
    source = {"name": "arrays", "image": noise(1, 50, 56)[None], "mask": mask[None]}
    dm = module(source, pipeline=Pipeline(eval=[resize, A.Pad(2)]), split=WHOLE)
    np.testing.assert_array_equal(dm.to_source(0, mask=dm.dataset("train", "eval")[0][1])["mask"], mask)


def test_a_patch_goes_to_its_place_and_scores_may_be_coarser():
    dm = scenes([A.Resize(80, 114)], [A.Resize(16, 16)], patches=40)
    index = list(dm.keys()).index("1@40,74")
    ramp = np.arange(8, dtype=np.float32)[None, None].repeat(8, 1)
    back = dm.to_source(index, mask=ramp, boxes=[[-5, 0, 8, 16]])
    assert back["boxes"].tolist() == [[37, 20, 47, 40]]
    expected = np.zeros((1, 40, 57), np.float32)
    expected[0, 20:, 37:] = ((np.arange(20) + 0.5) * 0.4 - 0.5).clip(0, 7)
    np.testing.assert_allclose(back["mask"], expected, atol=1e-5)


def test_a_photo_that_is_decoded_small_and_turned_has_its_full_upright_size(tmp_path):
    annotated.save_turned(tmp_path / "photos/a.jpg", np.zeros((1201, 903, 3), np.uint8), 6)
    dm = module({"predict": tmp_path / "photos"}, pipeline=Pipeline(fixed=[A.SmallestMaxSize(30)], eval=[T.Resize(15)]))
    size = next(iter(dm.predict_dataloader())).shape[2:]
    back = dm.to_source(0, mask=torch.ones(size, dtype=bool), boxes=[[0, 0, size[1], size[0]]])
    assert back["mask"].shape == (1201, 903) and back["mask"].all() and back["boxes"].tolist() == [[0, 0, 903, 1201]]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("sideways", [True, False])
def test_results_are_in_the_frame_that_the_annotations_are_in(tmp_path, orientation, sideways):
    annotated.save_turned(tmp_path / "images/a.png", noise(0, 30, 50), orientation)
    mask = np.zeros((50, 30) if sideways else (30, 50), np.uint8)
    mask[2:9, 5:20] = 1
    save_image(tmp_path / "masks/a.png", mask)
    annotated.write(tmp_path / "Annotations/a.xml", annotated.voc_xml(*mask.shape[::-1], [("cat", 5, 2, 20, 9)]))
    shutil.copytree(tmp_path / "images", tmp_path / "JPEGImages")
    dm = annotated.whole({"name": "segmentation", "root": tmp_path})
    np.testing.assert_array_equal(dm.to_source(0, mask=dm.dataset("train")[0]["mask"])["mask"], mask)
    dm = annotated.whole({"name": "voc", "root": tmp_path, "drawn_on": "stored" if sideways else "auto"})
    item = dm.dataset("train")[0]
    assert dm.to_source(0, boxes=item["boxes"])["boxes"].tolist() == [[5, 2, 20, 9]]
    assert tuple(item["original_size"]) == mask.shape


@pytest.mark.parametrize(
    ("stage", "step", "name"),
    [
        ("eval", A.Rotate((30, 30), p=1), "Rotate"),
        ("fixed", v2.RandomAffine((10, 10)), "RandomAffine"),
        ("eval", v2.RandAugment(), "RandAugment"),
        ("eval", mirror, "mirror"),
        ("fixed", lambda sample: {"image": sample["image"][1:]}, "lambda"),
        ("eval", T.RandomHorizontalFlip(1), "RandomHorizontalFlip"),
        ("eval", Views([A.HorizontalFlip()]), "Views"),
    ],
)
def test_a_step_that_cannot_be_undone_is_named(tmp_path, stage, step, name):
    save_image(tmp_path / "photos/a.png", noise(0))
    dm = module({"predict": tmp_path / "photos"}, pipeline=Pipeline(**{stage: [step]}), storage="none")
    with pytest.raises(StepError, match=f"a.png: data.pipeline.{stage}.{name} cannot be undone"):
        dm.to_source(0, boxes=[[0, 0, 1, 1]])
    dm.pipeline = "plain"
    assert dm.to_source(0, boxes=[[0, 0, 1, 1]])["boxes"].tolist() == [[0, 0, 1, 1]]


def test_bad_arguments_are_named():
    dm = scenes([], [])
    for index in (6, -1, "0", 0.0, torch.arange(2)):
        with pytest.raises(ConfigError, match="from 0 to 5"):
            dm.to_source(index, boxes=[])
    for name, shape in {"boxes": (2, 5), "keypoints": (3,), "mask": (51, 44, 3)}.items():
        with pytest.raises(ConfigError, match=f"predicted {name} cannot be"):
            dm.to_source(0, **{name: np.zeros(shape)})


def targets_of(dm):
    return [target for _, targets in dm.dataloader("train") for target in targets]


def origins(targets):
    return [[target[name].tolist() for name in ("image_id", "index", "original_size")] for target in targets]


@pytest.mark.parametrize("storage", ["memmap", "none"])
@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_targets_say_where_they_come_from_on_every_route(tmp_path, name, storage):
    source = getattr(annotated, f"write_{name}")(tmp_path / "data", 5)
    dm = module(source, pipeline={"size": 24}, split=WHOLE, storage=storage)
    with our_warnings() as messages:
        targets = targets_of(dm)
    assert origins(targets) == [[n + 100 * (name == "coco"), n, [40 + n % 4, 48 + n]] for n in range(5)]
    assert_same(targets, [target for _, target in dm.dataset("train", "eval")])
    assert messages == [] and dm.category_ids == ([None, 1, 6, 11] if name == "coco" else None)

    dm.export(tmp_path / "export")
    shutil.rmtree(tmp_path / "data")
    exported = module({"name": "exported", "root": tmp_path / "export"}, pipeline="auto")
    assert_same(targets_of(exported), targets)
    assert exported.category_ids == dm.category_ids
    np.testing.assert_allclose(exported.to_source(3, boxes=targets[3]["boxes"])["boxes"], [[2, 6, 20, 30]], atol=1e-3)


def export_of(folder, source, fixed):
    module(source, pipeline={"fixed": fixed, "normalize": "unit"}, split=WHOLE, executor=0).export(folder)
    return module({"name": "exported", "root": folder}, pipeline="auto")


def test_an_export_of_a_datasets_masks_goes_back_by_what_its_steps_are(tmp_path):
    source = {"name": "dataset", "dataset": [(noise(0), np.zeros((40, 48), np.uint8))]}
    size = {"height": 20, "width": 24}
    dm = export_of(tmp_path / "a", source, {"shrink": {"_target_": "albumentations.Resize", **size}})
    assert dm.to_source(0, boxes=[[1, 2, 3, 4]])["boxes"].tolist() == [[2, 4, 6, 8]]
    dm = export_of(tmp_path / "b", source, {"Resize": {"_target_": "albumentations.CenterCrop", **size}})
    with pytest.raises(StepError, match="Resize cannot be undone"):
        dm.to_source(0, boxes=[[1, 2, 3, 4]])


def test_an_export_keeps_the_ignore_index(tmp_path):
    dm = export_of(tmp_path / "export", annotated.write_segmentation(tmp_path / "data", 1) | {"ignore_index": 9}, None)
    dm.pipeline = Pipeline(eval=[A.CenterCrop(8, 8)])
    assert dm.to_source(0, mask=np.zeros((8, 8), int))["mask"][0, 0] == 9


def test_a_joined_image_without_an_id_has_its_number_in_a_dict_too(tmp_path):
    dm = annotated.whole([annotated.write_coco(tmp_path / "coco", 2), annotated.write_voc(tmp_path / "voc", 2)])
    assert next(iter(dm.dataloader("train")))["image_id"].tolist() == [100, 101, 2, 3]


def test_a_patch_has_the_id_and_size_of_its_image(tmp_path):
    dm = module(annotated.write_yolo(tmp_path, 2), pipeline="plain", split=WHOLE, patches=40)
    assert origins(targets_of(dm))[1:3] == [[0, 1, [40, 48]], [1, 2, [41, 49]]]


def test_an_id_that_is_text_gives_way_to_a_number_in_a_target(tmp_path):
    source = annotated.write_coco(tmp_path, 2)
    file = tmp_path / "annotations.json"
    file.write_text(file.read_text().replace("100", '"a"').replace("101", '"b"'))
    assert [target["image_id"].item() for target in targets_of(module(source, pipeline="plain", split=WHOLE))] == [0, 1]
    assert next(iter(annotated.whole(source).dataloader("train")))["image_id"] == ["a", "b"]


def test_sizes_are_cached_and_only_a_changed_image_is_measured_again(tmp_path):
    source = annotated.write_yolo(tmp_path / "data", 3)
    arguments = {"pipeline": {"size": 24}, "split": WHOLE}
    targets_of(module(source, **arguments))
    save_image(tmp_path / "data/images/001.png", noise(0, 10, 20))
    targets_of(module(source, **arguments))
    shutil.rmtree(tmp_path / "data/images")
    sizes = [target["original_size"].tolist() for target in targets_of(module(source, rescan=False, **arguments))]
    assert sizes == [[40, 48], [10, 20], [42, 50]]


def test_a_streams_targets_have_them_too():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((noise(0), {"boxes": [[1, 2, 30, 40]], "labels": [1]}) for _ in range(2))

    dm = module(Stream(), pipeline={"name": "detection", "size": 24})
    assert origins(targets_of(dm)) == [[0, 0, [40, 48]], [1, 1, [40, 48]]]
    assert "original_size" not in dm.fields
