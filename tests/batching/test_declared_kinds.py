"""Fields that are given a kind stay aligned with the image, on every route to a batch."""

import random

import albumentations as A
import cv2
import kornia.augmentation as K
import numpy as np
import pytest
import torch
from support.common import assert_same, module, noise, ready
from support.pipelines import CLASSES, EVERYTHING_TRAINS, chw, scene, serve
from torch.utils.data import IterableDataset, Subset
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline, Views

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = {"after": "image", "clean": "map", "depth": "map", "edges": "mask"}
WINDOWS = [
    A.RandomCrop(40, 44, pad_if_needed=True),
    A.CenterCrop(41, 43, pad_if_needed=True),
    A.Pad((1, 2, 3, 4)),
    A.PadIfNeeded(70, 90, border_mode=cv2.BORDER_REFLECT_101),
    A.HorizontalFlip(),
    A.VerticalFlip(),
    A.RandomRotate90(),
    A.Transpose(),
    A.D4(),
    A.OneOf([A.HorizontalFlip(), A.RandomCropFromBorders()]),
    v2.RandomCrop(38, padding=3, pad_if_needed=True),
    v2.CenterCrop((39, 85)),
    v2.Pad([1, 2, 3, 4]),
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
]
RESIZES = [A.Resize(50, 60), A.RandomResizedCrop((48, 48), (0.5, 1)), A.SmallestMaxSize(56), v2.RandomResizedCrop(52)]
WARPS = [A.Affine(scale=(0.8, 1.2), rotate=(-30, 30), p=1), A.Perspective(), A.GridDistortion(), v2.RandomRotation(30)]


def dense_scene(seed):
    """A scene in which every further field is a copy of the image or of the mask."""
    sample = scene(seed)
    image, mask = sample["image"], sample["mask"]
    masks = np.stack([mask == value for value in CLASSES]).astype(np.uint8)
    return sample | {
        "after": image,
        "clean": image,
        "depth": image[..., 0] * np.float32(4),
        "edges": mask,
        "masks": masks,
    }


def items(samples, steps, **arguments):
    dataset = serve(samples, Pipeline(train=steps, normalize=None), as_dict=True, **arguments).dataset("train")
    return [dataset[number] for number in range(len(dataset))]


def as_dataset(samples):
    return Subset(samples, range(len(samples)))


def assert_aligned(item):
    assert_same(item["after"], item["image"])
    assert (item["clean"] * 255 - item["image"]).abs().mean() < 1
    assert (item["depth"][0] / 4 - item["image"][0]).abs().mean() < 1
    assert_same(item["edges"], item["mask"])
    assert item["masks"].dtype == torch.uint8 and len(item["masks"]) == len(item["boxes"])
    for label in item["labels"].unique():
        union = item["masks"][item["labels"] == label].any(dim=0).bool()
        # A reflecting border may show a part of an object that gets no box, and its boxes are a pixel off.
        boxed = union.clone()
        for left, top, right, bottom in item["boxes"][item["labels"] == label].round().int().tolist():
            boxed[top + 1 : bottom - 1, left + 1 : right - 1] = True
        assert (union != (boxed & (item["mask"] == CLASSES[label - 1]))).float().mean() < 0.005


@pytest.mark.parametrize("seed", range(30))
def test_every_kind_is_aligned_after_random_geometric_steps(seed):
    steps = random.Random(seed).sample(WINDOWS + RESIZES + WARPS, 3)
    for item in items([dense_scene(seed + number) for number in range(4)], steps, kinds=KINDS):
        assert_aligned(item)


@pytest.mark.parametrize("step", [A.ColorJitter(p=1), A.CoarseDropout(p=1), v2.ColorJitter(0.5), v2.RandomInvert(1)])
def test_colour_steps_change_every_image_alike_and_no_map(step):
    (item,) = items([sample := dense_scene(0)], [step], kinds=KINDS)
    assert_same(item["after"], item["image"])
    assert not torch.equal(item["image"], chw(sample["image"]))
    assert_same(item["clean"], chw(sample["image"]) / 255)
    assert_same(item["depth"][0], torch.from_numpy(sample["depth"]))


def enlarged(seed, scale=3):
    image = noise(seed, 64, 80)
    return {"image": image, "target": image.repeat(scale, 0).repeat(scale, 1)}


@pytest.mark.parametrize("seed", range(15))
def test_a_larger_map_follows_crops_pads_and_flips_at_its_scale(seed):
    steps = random.Random(seed).sample([step for step in WINDOWS if not isinstance(step, A.PadIfNeeded)], 3)
    for item in items([enlarged(number) for number in range(4)], steps, kinds={"target": "map"}):
        assert_same(item["target"], item["image"].repeat_interleave(3, 1).repeat_interleave(3, 2) / 255)


@pytest.mark.parametrize("step", RESIZES)
def test_a_larger_map_keeps_its_scale_through_a_resize(step):
    image = scene(0)["image"]
    (item,) = items([{"image": image, "target": image.repeat(2, 0).repeat(2, 1)}], [step], kinds={"target": "map"})
    assert (torch.nn.functional.avg_pool2d(item["target"], 2) - item["image"] / 255).abs().mean() < 0.01


@pytest.mark.parametrize("step", [A.Rotate(p=0.01), A.OneOf([A.ElasticTransform()]), v2.RandomPerspective(p=0.01)])
def test_a_step_that_cannot_keep_a_larger_map_aligned_is_refused_even_if_it_does_not_fire(step):
    with pytest.raises(LazyDataError, match="cannot keep 'target' aligned"):
        items([enlarged(0)], [step], kinds={"target": "map"})


def test_fields_of_other_sizes_are_refused_unless_fixed_resizes_them():
    sample = {"image": noise(0), "after": noise(1, 30, 30), "depth": np.ones((25, 31), np.float32)}
    with pytest.raises(LazyDataError, match="its depth is 25x31 and its image 40x48"):
        items([sample], [], kinds={"depth": "map"})
    with pytest.raises(LazyDataError, match=r"'after' .* cannot share a draw"):
        items([sample], [A.RandomCrop(8, 8)], kinds={"after": "image"})
    dm = serve([sample], Pipeline(fixed=[A.Resize(16, 20)]), kinds={"after": "image", "depth": "map"}, as_dict=True)
    assert [dm.fields[name].shape for name in sample] == [(3, 16, 20), (3, 16, 20), (1, 16, 20)]


@pytest.mark.parametrize("step", [v2.RandAugment(), v2.FiveCrop(8), Views([A.HorizontalFlip()])])
def test_a_step_that_no_map_can_follow_is_refused(step):
    with pytest.raises(LazyDataError, match="failed on"):
        items([enlarged(0, 1)], [step], kinds={"target": "map"})


@pytest.mark.parametrize("step", [A.RandomCrop(8, 8), A.ColorJitter(p=1), v2.RandomCrop(8), v2.TrivialAugmentWide()])
def test_images_that_are_not_aligned_have_their_own_draws(step):
    samples, kinds = [{"image": noise(0), "positive": noise(0)}] * 6, {"positive": "image"}
    assert all(torch.equal(item["image"], item["positive"]) for item in items(samples, [step], kinds=kinds))
    apart = items(samples, [step], kinds=kinds, aligned=False)
    assert sum(torch.equal(item["image"], item["positive"]) for item in apart) < 2


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("boxes", [True, False])
@pytest.mark.parametrize("first", [A.RandomResizedCrop((32, 36)), A.RandomCrop(70, 50, pad_if_needed=True, fill=7)])
def test_the_kernels_move_every_kind_as_the_library_does(both_ways, first, boxes, aligned):
    samples = [dense_scene(seed) | {"target": noise(seed, 128, 160)} for seed in range(8)]
    if not boxes:
        samples = [{**s, "keypoints": s["keypoints"][0, :, :2]} for s in samples]
        samples = [{name: s[name] for name in s if name not in ("boxes", "masks")} for s in samples]
    pipeline = Pipeline(train=[first, A.HorizontalFlip(), A.VerticalFlip()], normalize="imagenet")
    options = {"kinds": KINDS | {"target": "map"}, "aligned": aligned, "flip_pairs": [[0, 1]], "as_dict": True}
    # Boxes follow their masks after a crop, so such samples go one by one.
    assert both_ways(lambda: serve(samples, pipeline, storage="memmap", **options)) != boxes


@pytest.mark.parametrize("storage", ["memmap", "hdf5", "lmdb", "pt", "webdataset", "files"])
def test_every_storage_holds_every_kind_and_so_does_an_export(storage, tmp_path):
    samples = [dense_scene(seed) for seed in range(3)]
    samples.append(samples[0] | {name: samples[0][name][:0] for name in ("boxes", "keypoints", "masks")})
    steps = {"fixed": {"Resize": {"height": 48, "width": 56}}, "train": {"D4": {}}, "normalize": None}
    options = {"kinds": KINDS, "flip_pairs": [[0, 1]], "as_dict": True}
    dm = serve(samples, steps, storage=storage, **options)
    assert_same(batches := list(dm.train_dataloader()), list(serve(samples, steps, **options).train_dataloader()))
    dm.export(tmp_path / "out")
    again = ready({"name": "exported", "root": tmp_path / "out"}, pipeline=None, as_dict=True, shuffle=False)
    assert_same(list(again.train_dataloader()), batches)


def test_a_cache_is_not_reused_for_other_kinds():
    samples, pipeline = [enlarged(0, 1)], Pipeline(fixed=[A.Resize(8, 8)])
    shapes = [
        serve(samples, pipeline, storage="memmap", as_dict=True, kinds=kinds).fields["target"].shape
        for kinds in ({"target": "value"}, {"target": "map"})
    ]
    assert shapes == [(64, 80, 3), (3, 8, 8)]


def test_patches_cut_every_kind():
    for item in items([dense_scene(0)], [A.D4()], kinds=KINDS, patches=32):
        assert_aligned(item)
    for item in items([enlarged(0)], [], kinds={"target": "map"}, patches=32):
        assert_same(item["target"][:, ::3, ::3], item["image"] / 255)


def test_a_datasets_fields_take_their_kinds_from_the_argument_or_from_additional_targets():
    dataset = as_dataset([{"image": chw(noise(n)), "after": chw(noise(n)), "label": n % 2} for n in range(4)])
    steps, options = [A.Resize(16, 16), A.HorizontalFlip()], {"split": EVERYTHING_TRAINS}
    compose = A.Compose(steps, additional_targets={"after": "image"})
    (batch,) = ready(dataset, pipeline=Pipeline(train=compose), **options).train_dataloader()
    (image, after), labels = batch
    assert image.shape == (4, 3, 16, 16) and sorted(labels.tolist()) == [0, 0, 1, 1]
    assert_same(after, image)
    declared = ready(dataset, pipeline=Pipeline(train=steps), kinds={"after": "image"}, **options)
    assert_same(list(declared.train_dataloader()), [batch])
    declared = ready(dataset, pipeline=Pipeline(), **options)
    declared.pipeline = Pipeline(train=compose)
    assert_same(list(declared.train_dataloader()), [batch])


def test_fields_keep_the_names_that_the_user_gave_them():
    points = np.float32([[1, 2], [30, 4]])
    dataset = as_dataset([{"before": noise(0), "after": noise(1), "landmarks": points}])
    kinds = {"before": "image", "after": "image", "landmarks": "keypoints"}
    pipeline = Pipeline(train=[A.HorizontalFlip(p=1)], normalize=None)
    dm = ready(dataset, pipeline=pipeline, kinds=kinds, as_dict=True, split=EVERYTHING_TRAINS)
    (batch,) = dm.train_dataloader()
    assert dm.fields.keys() == kinds.keys() and batch.keys() == {*kinds, "index"}
    assert_same(batch["before"][0], chw(noise(0)).flip(2))
    assert batch["landmarks"].tolist() == [[[46, 2], [17, 4]]]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_second_of_a_pair_is_the_one_declared_field(streamed):
    pairs = [(noise(n), noise(n).astype(np.uint16)[..., 0] * 200) for n in range(2)]

    class Pairs(IterableDataset):
        def __iter__(self):
            return iter(pairs)

    options = {"pipeline": Pipeline(train=[A.VerticalFlip(p=1)], normalize=None), "kinds": {"depth": "map"}}
    dm = module(Pairs(), **options) if streamed else ready(as_dataset(pairs), split=EVERYTHING_TRAINS, **options)
    ((images, depth),) = dm.train_dataloader()
    assert_same(depth, images[:, :1].float() * 200)


def test_a_datasets_detection_target_reaches_mask_r_cnn_as_it_takes_it():
    sample = dense_scene(0)
    target = {"boxes": sample["boxes"], "labels": np.arange(1, 4), "masks": torch.from_numpy(sample["masks"]).bool()}
    pipeline = Pipeline(train=[A.Crop(0, 0, 40, 64)])
    dm = ready(as_dataset([(sample["image"], target)]), pipeline=pipeline, split=EVERYTHING_TRAINS)
    ((_, (made,)),) = dm.train_dataloader()
    assert 0 < len(made["boxes"]) < 3
    assert_same(made["masks"], torch.from_numpy(sample["masks"][made["labels"].numpy() - 1, :, :40]))


@pytest.mark.parametrize(
    "step", [A.HorizontalFlip(), A.D4(), A.Transpose(), v2.RandomVerticalFlip(), A.Sequential([A.VerticalFlip()] * 2)]
)
def test_a_mirror_swaps_left_and_right_keypoints(step):
    def turn(points):
        (ax, ay), (bx, by) = points[1] - points[0], points[2] - points[0]
        return float(ax * by - ay * bx)

    face = np.float32([[20, 30], [10, 10], [30, 10]])
    made = items([{"image": noise(0), "keypoints": face}] * 12, [step], flip_pairs=[[1, 2]])
    assert {turn(item["keypoints"]) for item in made} == {turn(face)}
    assert len({tuple(item["keypoints"][0].tolist()) for item in made}) > 1


def test_batch_steps_run_on_every_image_and_refuse_to_leave_a_map_behind():
    samples, kinds = [{"image": noise(0), "after": noise(0), "clean": noise(0)}] * 4, {"after": "image", "clean": "map"}
    pipeline = Pipeline(batch=[v2.ColorJitter(0.5)], normalize="imagenet")
    (batch,) = serve(samples, pipeline, kinds=kinds, as_dict=True).train_dataloader()
    assert_same(batch["after"], batch["image"])
    assert_same(batch["clean"][0], chw(noise(0)) / 255)
    for step in v2.RandomVerticalFlip(), v2.RandomApply([K.RandomVerticalFlip(p=1)], p=1):
        with pytest.raises(LazyDataError, match="clean would not follow"):
            list(serve(samples, Pipeline(batch=[step]), kinds=kinds, as_dict=True).train_dataloader())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kinds": {"depht": "map"}}, "data.kinds has 'depht', but the samples' fields are image, depth"),
        ({"kinds": {"depth": "maps"}}, "data.kinds.depth"),
        ({"kinds": ["depth"]}, "Give a mapping"),
        ({"kinds": {"mask": "map"}}, "a meaning of its own"),
        ({"kinds": {"a": "boxes", "b": "boxes"}}, "two fields of boxes"),
        ({"flip_pairs": "auto"}, "names no left and right keypoints"),
        ({"flip_pairs": [1, 2]}, "a list of pairs"),
        ({"flip_pairs": np.array([[1, 2]])}, "a list of pairs"),
        ({"flip_pairs": [[1, 2], [2, 1]]}, "twice"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(LazyDataError, match=message):
        items([{"image": noise(0), "depth": noise(0)}], [], **arguments)


def upside_down(array, **params):
    return array[::-1]


class Turned(v2.Transform):
    def transform(self, given, params):
        return given.flip(-2) if torch.is_tensor(given) else given.rotate(180)


class Flipped(v2.Transform):
    def transform(self, given, params):
        return v2.functional.vertical_flip(given)


@pytest.mark.parametrize("step", [A.Lambda(image=upside_down, mask=upside_down), Flipped()])
def test_a_map_follows_the_users_own_transform(step):
    (item,) = items([enlarged(0, 1)], [step], kinds={"target": "map"})
    assert_same(item["target"], chw(noise(0, 64, 80)).flip(1) / 255)


def test_a_transform_whose_moves_cannot_be_recorded_is_refused():
    with pytest.raises(LazyDataError, match="code of its own, which maps and extra masks cannot follow"):
        items([enlarged(0, 1)], [Turned()], kinds={"target": "map"})
    pipeline = Pipeline(batch=[v2.RandomApply([Turned()])])
    with pytest.raises(LazyDataError, match="target would not follow"):
        list(serve([enlarged(0, 1)], pipeline, kinds={"target": "map"}).train_dataloader())


@pytest.mark.parametrize("step", [{"TimeMasking": {"p": 1}}, A.Lambda(image=upside_down)])
def test_a_step_for_the_image_alone_leaves_a_larger_map_as_it_is(step):
    (item,) = items([sample := enlarged(0)], [step], kinds={"target": "map"})
    assert_same(item["target"], chw(sample["target"]) / 255)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float64])
def test_a_map_of_any_dtype_keeps_its_values(dtype):
    samples = [{"image": noise(0), "weight": np.ones((40, 48), dtype)}] * 8
    dm = serve(samples, Pipeline(train=[A.HorizontalFlip(), A.Resize(20, 20)]), kinds={"weight": "map"})
    assert_same(next(iter(dm.train_dataloader()))[1], torch.ones(8, 1, 20, 20))


def test_the_mean_is_known_when_the_first_image_has_another_name():
    dataset = as_dataset([{"before": noise(0, channels=1), "after": noise(1, channels=1)}])
    options = {"pipeline": Pipeline(normalize="imagenet"), "split": EVERYTHING_TRAINS}
    assert ready(dataset, kinds={"before": "image", "after": "image"}, **options).mean == pytest.approx([0.449])


@pytest.mark.parametrize("make", [Pipeline, Pipeline.from_compose])
def test_additional_targets_give_kinds_even_if_normalizing_is_the_only_step(make):
    compose = A.Compose([A.Normalize(), A.ToTensorV2()], additional_targets={"after": "image"})
    image, after = serve([{"image": noise(0), "after": noise(0)}], make(train=compose, eval=compose)).dataset("train")[
        0
    ]
    assert_same(after, image)


def test_a_kind_that_an_export_was_made_without_is_refused(tmp_path):
    serve([{"image": noise(0), "depth": np.ones((40, 48), np.float32)}], {"train": {}}).export(tmp_path / "out")
    with pytest.raises(LazyDataError, match="stored without its kind"):
        ready({"name": "exported", "root": tmp_path / "out"}, pipeline=None, kinds={"depth": "map"}).dataset("train")[0]
