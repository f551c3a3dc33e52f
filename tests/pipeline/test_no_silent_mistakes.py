"""Pipelines that could give wrong batches give right ones, or say what is wrong."""

import contextlib
import copy
import random
import warnings

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import assert_same, epoch, module, noise, ready, save_image
from support.pipelines import CLASSES, chw, noises, runner, scene, serve, through, transform_classes
from support.training import Recorder, quiet_trainer
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, LazyDataWarning, Pipeline, Views
from lightning_lazydata.errors import StepError, UnreadableError

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP = Pipeline(train=[A.RandomCrop(8, 8)], eval=[A.RandomCrop(8, 8)], normalize=None)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings(action="error", category=LazyDataWarning):
        yield


def smooth(dtype, seed=0):
    image = cv2.resize(noise(seed, 10, 12), (48, 40)) / 255
    return image.astype(dtype) if np.dtype(dtype).kind == "f" else np.rint(image * np.iinfo(dtype).max).astype(dtype)


@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_a_dataset_in_a_loader_of_ones_own_draws_anew_until_an_epoch_is_set(workers):
    dm = serve(noises(4), CROP, batch_size=4)
    epochs = [next(iter(dm.train_dataloader())) for _ in range(6)]
    dataset = copy.deepcopy(dm.dataset("train"))
    loader = DataLoader(dataset, batch_size=2, **workers)
    assert_same([torch.cat(list(loader)) for _ in range(3)], epochs[:3])
    dataset.set_epoch(5)
    assert_same([torch.cat(list(loader)) for _ in range(2)], [epochs[5]] * 2)
    # Left to the garbage collector, torch's loader waits 5 seconds for each persistent worker.
    del loader


def test_each_repeat_that_a_sampler_draws_is_augmented_anew_but_not_in_evaluation():
    dm = serve(noises(2), CROP)
    for stage, different in (("train", 4), ("eval", 1)):
        [batch] = DataLoader(dm.dataset("train", stage), batch_size=4, sampler=[1, 1, 1, -1])
        assert len(batch.unique(dim=0)) == different


FLIP, INVERT = {"HorizontalFlip": {"p": 1}}, {"InvertImg": {"p": 1}}


@pytest.mark.parametrize(
    "views",
    [
        Views([[A.HorizontalFlip(p=1)], [A.InvertImg(p=1)]]),
        Views([A.Compose([A.HorizontalFlip(p=1)]), (A.InvertImg(p=1),)]),
        {"Views": {"transforms": {"weak": FLIP, "strong": INVERT}}},
        {"Views": {"transforms": [[FLIP], [INVERT]]}},
        {"Views": {"transforms": [FLIP, {"NoOp": {}, **INVERT}]}},
    ],
)
def test_several_lists_of_steps_give_one_view_each(views):
    with no_warning():
        [batch] = serve(noises(1), Pipeline(train=views, normalize=None)).train_dataloader()
    assert_same(batch, [chw(noise(0)[:, ::-1])[None], chw(255 - noise(0))[None]])


@pytest.mark.parametrize("transforms", [[FLIP, INVERT], FLIP | INVERT, [[FLIP, INVERT]]])
def test_one_list_of_steps_gives_two_views(transforms):
    with no_warning():
        [batch] = serve(noises(1), Pipeline(train=[Views(transforms)], normalize=None)).train_dataloader()
    assert_same(batch, [chw(255 - noise(0)[:, ::-1])[None]] * 2)


def test_views_that_may_mean_either_are_chained_with_a_warning():
    for arguments in ([[A.Compose([]), T.Compose([])]], [[[], []], 2], [[A.NoOp(), [A.NoOp()]]]):
        with pytest.warns(LazyDataWarning, match=r"give count=\[1, 1\]"):
            assert Views(*arguments).count == [2]


def standardize(sample):
    return {**sample, "image": (sample["image"] - sample["image"].mean()) / sample["image"].std()}


def as_a_processor_does(sample):
    return {**sample, "image": ((sample["image"] / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)}


WEIGHTS = ResNet50_Weights.DEFAULT.transforms(crop_size=32, resize_size=40)


@pytest.mark.parametrize("stage", ["eval", "fixed"])
@pytest.mark.parametrize("step", [standardize, as_a_processor_does])
def test_a_step_that_normalizes_is_refused_beside_normalize(step, stage):
    pipeline = Pipeline(**{stage: [step, A.HorizontalFlip(p=1)]}, normalize="imagenet")
    refused = pytest.raises(StepError, match=f"{stage}.{step.__name__} gives an image that is already normalized")
    with refused, warnings.catch_warnings(action="ignore"):
        through(noises(2), pipeline, "eval")


def test_the_transforms_of_weights_beside_a_normalize_in_train_are_normalized_once():
    pipeline = Pipeline(train=[T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize(MEAN, STD)], eval=[WEIGHTS])
    with no_warning():
        torch.testing.assert_close(through(noises(2), pipeline, "eval"), through(noises(2), pipeline, "train"))


def test_a_stage_that_alone_normalizes_gives_a_warning():
    with pytest.warns(LazyDataWarning, match="normalizes the image, and no step in data.pipeline.train does"):
        through(noises(2), Pipeline(train=[A.RandomCrop(32, 32)], eval=[WEIGHTS]), "eval")
    with no_warning():
        assert through(noises(2), Pipeline(eval=[WEIGHTS]), "eval").min() < -1


def test_noise_and_signed_data_are_not_taken_for_normalized():
    noisy = Pipeline(train=[T.ToTensor(), v2.GaussianNoise(sigma=0.3, clip=False)], normalize="imagenet")
    halved = Pipeline(train=[lambda s: {"image": s["image"] / 2}], normalize={"mean": 0.1, "std": 2})
    with no_warning():
        assert through([np.zeros((40, 40, 3), np.uint8)], noisy).min() < -4
        assert through([smooth("f4") * 8 - 6], halved).min() < -1


def test_floats_that_were_never_scaled_give_a_warning():
    with pytest.warns(LazyDataWarning, match="lambda turns a uint8 image into floats of up to 255"):
        through(noises(2), Pipeline(train=[lambda s: {"image": s["image"].astype("f4")}]))


def test_normalize_steps_that_differ_by_rounding_are_the_same():
    exact, rounded = T.Normalize(MEAN, STD), T.Normalize(torch.tensor(MEAN), np.float32(STD))
    expected = through(noises(2), Pipeline(normalize="imagenet"))
    for pipeline in (
        Pipeline(train=[exact], eval=[rounded]),
        Pipeline(train=[rounded], normalize="imagenet"),
        Pipeline.from_compose(T.Compose([T.ToTensor(), exact]), T.Compose([T.ToTensor(), rounded])),
    ):
        assert pipeline.train == pipeline.eval == []
        torch.testing.assert_close(through(noises(2), pipeline), expected)


@pytest.mark.parametrize("channels", [3, 1, 6])
@pytest.mark.parametrize(
    "step",
    [
        lambda sample: {"image": sample["image"].transpose(2, 0, 1)},
        lambda sample: {"image": chw(sample["image"])},
        A.Lambda(image=lambda image, **_: image.transpose(2, 0, 1)),
    ],
)
def test_an_image_that_a_step_returns_with_its_channels_first_is_turned_back(step, channels):
    images = noises(2, 32, 32, channels)
    assert_same(through(images, Pipeline(train=[step], normalize=None)), torch.stack(list(map(chw, images))))


@pytest.mark.parametrize("dtype", ["uint16", "float64", "int16"])
def test_a_colour_step_gives_on_any_dtype_what_it_gives_on_floats_or_is_refused(dtype):
    image, ran = smooth(dtype), set()
    white = 1 if dtype == "float64" else np.iinfo(dtype).max
    for name, arguments in transform_classes().items():
        if not issubclass(getattr(A, name), A.ImageOnlyTransform) or name in ("ToFloat", "FromFloat", "Normalize"):
            continue
        with contextlib.suppress(StepError), warnings.catch_warnings(action="ignore"):
            run = runner([A.OneOf([getattr(A, name)(**arguments, p=1)], p=1)])
            made, expected = (run({"image": given}, 1)["image"] for given in (image, (image / white).astype("f4")))
            assert made.dtype == dtype and np.abs(made / white - expected).mean() < 0.02, name
            ran.add(name)
    assert "ChannelShuffle" in ran and ("RandomGamma" in ran) == (dtype != "int16")


@pytest.mark.parametrize("name", ["depth", "label", "masks"])
@pytest.mark.parametrize(
    ("arguments", "mover"),
    [
        ({"pipeline": Pipeline(train=[A.Blur(), A.HorizontalFlip()])}, "train.HorizontalFlip"),
        ({"pipeline": Pipeline(train=[v2.RandomHorizontalFlip()])}, "train.RandomHorizontalFlip"),
        ({"pipeline": Pipeline(), "patches": 16}, "data.patches"),
    ],
)
def test_an_array_that_stays_behind_while_the_image_moves_gives_a_warning(name, arguments, mover):
    items = [{"image": noise(0), name: np.full((2, 40, 48) if name == "masks" else (40, 48), 0.5, "f4")}] * 4
    options = {"split": {"val": 0, "test": 0}, "as_dict": True, "storage": "none"}
    with pytest.warns(LazyDataWarning, match=f"'{name}' has the image's height and width, but .*{mover} moves"):
        epoch(torch.utils.data.Subset(items, range(4)), **options, **arguments)


def test_an_array_that_fixed_leaves_behind_gives_a_warning_and_one_that_follows_gives_none():
    samples = [{"image": noise(0), "depth": noise(1, channels=1)}]
    with pytest.warns(LazyDataWarning, match="fixed.VerticalFlip moves only"):
        serve(samples, Pipeline(fixed=[A.VerticalFlip(p=1)]), as_dict=True)
    both = A.Compose([A.HorizontalFlip(p=1)], additional_targets={"depth": "image"})
    with no_warning():
        for steps in ([A.ColorJitter(), A.CoarseDropout(), v2.ColorJitter()], [both]):
            assert len(list(serve(samples, Pipeline(train=steps), as_dict=True).train_dataloader())) == 1


@pytest.mark.parametrize("library", ["torchvision.transforms.v2", "kornia.augmentation"])
def test_an_array_that_a_batch_step_leaves_behind_gives_a_warning(library):
    steps, samples = pytest.importorskip(library), [{"image": noise(0), "depth": noise(1, channels=1)}]
    with pytest.warns(LazyDataWarning, match="'depth' .* data.pipeline.batch.RandomVerticalFlip moves only"):
        list(serve(samples, Pipeline(batch=[steps.RandomVerticalFlip()]), as_dict=True).train_dataloader())
    with no_warning():
        list(serve(samples, Pipeline(batch=[steps.RandomGrayscale()]), as_dict=True).train_dataloader())


def test_a_dataset_that_is_made_anew_in_each_epoch_of_a_fit_has_that_epochs_pixels(photos):
    dm, trained = module(photos, pipeline=CROP, storage="none"), []

    class Reloading(Recorder):
        def train_dataloader(self):
            return DataLoader(dm.dataset("train"), sampler=[0])

        def training_step(self, batch):
            trained.append(batch[0][0])

    quiet_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(Reloading())
    outside = dm.dataset("train")
    assert_same(trained, [outside[0][0] for _ in range(3)])
    assert not torch.equal(*trained[:2])


def test_a_field_that_tuples_leave_out_gives_one_warning(tmp_path):
    save_image(tmp_path / "a.png", noise(0))
    (tmp_path / "t.csv").write_text("id,file,caption\n" + "".join(f"{n},a.png,a cat\n" for n in range(20)))
    table = {"name": "table", "root": tmp_path / "t.csv", "image": "file", "text": "caption", "key": "id"}
    items = torch.utils.data.Subset([{"image": noise(0), "target": 1}] * 20, range(20))
    for source, name in ((table, "text"), (items, "target")):
        with pytest.warns(LazyDataWarning) as given:
            assert len(epoch(source, split={"val": 0, "test": 0}, storage="none")) == 3
        assert [str(w.message) for w in given] == [
            f"Batches leave out '{name}'. To get every field, set data.as_dict=true."
        ]
        with no_warning():
            assert name in epoch(source, split={"val": 0, "test": 0}, storage="none", as_dict=True)[0]


@pytest.mark.parametrize(
    ("step", "pads"),
    [
        (A.Rotate(), True),
        (A.OneOf([A.Blur(), A.Affine(rotate=9)]), True),
        (A.PadIfNeeded(64, 64), True),
        (A.RandomCrop(8, 8, pad_if_needed=True), True),
        (v2.RandomRotation(9), True),
        (v2.RandomCrop(8, padding=2), True),
        (A.Rotate(fill_mask=255), False),
        (A.Rotate(border_mode=cv2.BORDER_REFLECT), False),
        (A.RandomCrop(8, 8), False),
        (A.CoarseDropout(), False),
        (v2.RandomCrop(8), False),
        (v2.RandomRotation(9, fill={tv_tensors.Mask: 255, "others": 0}), False),
    ],
)
def test_padding_a_mask_with_class_0_beside_an_ignore_index_gives_a_warning(step, pads, tmp_path):
    save_image(tmp_path / "data/images/a.png", noise(0))
    save_image(tmp_path / "data/masks/a.png", noise(0)[:, :, 0] % 2)
    source = {"name": "segmentation", "root": tmp_path / "data", "classes": ["sky", "road"]}
    arguments = {"pipeline": Pipeline(train=[step]), "split": {"val": 0, "test": 0}, "storage": "none"}
    with pytest.warns(LazyDataWarning, match="class 0.*fill_mask") if pads else no_warning():
        ready(source | {"ignore_index": 255}, **arguments)
    with no_warning():
        ready(source, **arguments)


def test_padding_with_class_0_gives_a_warning_in_a_later_pipeline_and_in_the_batch_stage(tmp_path):
    kornia = pytest.importorskip("kornia.augmentation")
    save_image(tmp_path / "data/images/a.png", noise(0))
    save_image(tmp_path / "data/masks/a.png", noise(0)[:, :, 0] % 2)
    source = {"name": "segmentation", "root": tmp_path / "data", "classes": ["sky", "road"], "ignore_index": 255}
    dm = ready(source, pipeline=Pipeline(), split={"val": 0, "test": 0}, storage="none")
    for stage, step in (("train", A.Rotate()), ("batch", v2.RandomRotation(9)), ("batch", kornia.RandomAffine(9))):
        with pytest.warns(LazyDataWarning, match=f"pipeline.{stage}.* pads masks with class 0"):
            dm.pipeline = Pipeline(**{stage: [step]})
    with no_warning():
        dm.pipeline = Pipeline(batch=[kornia.RandomAffine(9, padding_mode="reflection"), kornia.RandomVerticalFlip()])


def test_the_field_of_balance_is_not_missed_in_tuples(tmp_path):
    save_image(tmp_path / "a.png", noise(0))
    (tmp_path / "t.csv").write_text("id,file,w\n" + "".join(f"{n},a.png,{n}\n" for n in range(20)))
    table = {"name": "table", "root": tmp_path / "t.csv", "image": "file", "extra": ["w"], "key": "id"}
    with no_warning():
        assert len(epoch(table, split={"val": 0, "test": 0}, storage="none", balance="w")) == 3


@pytest.mark.parametrize(
    "pipeline", ["imagenet", Pipeline(fixed=[A.NoOp(p=1), T.Resize(256)], train=[T.CenterCrop(9)])]
)
def test_a_sliver_is_not_enlarged_into_a_huge_record(pipeline, tmp_path):
    save_image(tmp_path / "data/a/line.png", np.zeros((1, 1500, 3), np.uint8))
    save_image(tmp_path / "data/a/photo.png", noise(0))
    arguments = {"pipeline": pipeline, "split": {"val": 0, "test": 0}, "batch_size": 1}
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(UnreadableError, match=r"a/line\.png: it is 1 by 1500 pixels"):
            ready(tmp_path / "data", **arguments)
        assert list(module(tmp_path / "data", on_error="skip", **arguments).keys("train")) == ["a/photo.png"]


def any_step(draw):
    fire = {"p": draw.choice([0.5, 1])}
    return draw.choice(
        [
            A.HorizontalFlip(**fire),
            A.VerticalFlip(**fire),
            A.Transpose(**fire),
            A.RandomCrop(56, 56, pad_if_needed=True),
            A.RandomResizedCrop((64, 64), scale=(0.6, 1)),
            A.Rotate(20, **fire),
            A.RandomGamma(**fire),
            A.MedianBlur(3, **fire),
            A.RandomBrightnessContrast(0.05, 0.05, **fire),
            A.ToFloat(),
            v2.RandomHorizontalFlip(),
            v2.Resize((60, 70)),
            v2.Pad(3),
            T.RandomVerticalFlip(),
            lambda sample: {**sample, "image": sample["image"].transpose(2, 0, 1)},
            lambda sample: {**sample, "image": sample["image"].astype(np.float32)},
            standardize,
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_steps_over_random_fields_are_aligned_and_scaled_or_refused(seed):
    draw, outcomes = random.Random(seed), []
    for case in range(30):
        sample, dtype = scene(case), draw.choice(["uint8", "uint8", "uint16", "float32"])
        sample["image"] = (sample["image"] * {"uint8": 1.0, "uint16": 257.0, "float32": 1 / 255}[dtype]).astype(dtype)
        sample["depth"] = sample["mask"].astype(np.float32)
        left_out = ["keypoints", *draw.sample(["mask", "boxes", "depth", "depth"], 3)[: draw.randint(1, 3)]]
        sample = {name: value for name, value in sample.items() if name not in left_out}
        steps = [any_step(draw) for _ in range(draw.randint(1, 3))]
        try:
            with no_warning():
                pipeline = Pipeline(train=steps, eval=steps, normalize="imagenet")
                [batch] = serve([sample], pipeline, as_dict=True, batch_size=1).train_dataloader()
        except (LazyDataError, LazyDataWarning):
            outcomes.append("refused")
            continue
        outcomes.append("checked")
        image = batch["image"][0].permute(1, 2, 0).numpy() * STD + MEAN
        assert image.shape[2] == 3 and image.min() > -0.01 and 0.8 < image.max() < 1.01, steps
        shown = np.where(image.max(axis=2) > 0.5, np.array(CLASSES)[image.argmax(axis=2)], 0)
        for name in {"mask", "depth"} & batch.keys():
            assert (batch[name][0].numpy() == shown).mean() > 0.95, (name, steps)
        for box, label in zip(batch["boxes"][0], batch["labels"][0], strict=True) if "boxes" in batch else ():
            left, top, right, bottom = box.round().int().tolist()
            own = shown == CLASSES[label - 1]
            assert own[top:bottom, left:right].sum() >= 0.85 * own.sum(), steps
    assert outcomes.count("checked") >= 10 and "refused" in outcomes


def test_steps_that_leave_0_to_1_on_purpose_are_not_taken_for_normalizing():
    def hounsfield(sample):
        return {"image": sample["image"].astype("f4") - 1024}

    scan = noise(0).astype(np.uint16) * 8
    erasing = Pipeline(
        train=[v2.ToDtype(torch.float32, True), v2.RandomErasing(1, (0.7, 0.8), (1, 1), "random")], normalize="imagenet"
    )
    with no_warning():
        assert through([scan], Pipeline(train=[hounsfield], normalize={"mean": 400, "std": 800})).min() < -1.5
        assert through(noises(2), erasing).min() < -5


def test_the_transforms_of_weights_are_refused_beside_normalize_whatever_the_pixels():
    with pytest.raises(LazyDataError, match=r"has a Normalize step.* is set as well"):
        Pipeline(eval=[WEIGHTS], normalize="imagenet")


def test_a_step_that_clips_a_scan_to_0_to_1_gives_a_warning():
    scan = smooth("f4") * 4000 - 1000
    with pytest.warns(LazyDataWarning, match="GaussNoise clips floats to 0-1"):
        through([scan], Pipeline(train=[A.GaussNoise(p=1)]))


def test_more_planes_are_turned_back_and_a_small_image_of_many_channels_is_not():
    doubled = Pipeline(train=[lambda s: {"image": np.dstack([s["image"]] * 2).transpose(2, 0, 1)}])
    folded = Pipeline(train=[lambda s: {"image": s["image"].reshape(4, 4, 48)}])
    assert through(noises(1), doubled).shape == (1, 6, 40, 48) and through(noises(1, 16, 16), folded).shape == (
        1,
        48,
        4,
        4,
    )


def test_a_file_that_links_list_twice_gives_a_warning(tmp_path):
    save_image(tmp_path / "data/cat/indoors/a.png", noise(0))
    (tmp_path / "data/cat/again").symlink_to(tmp_path / "data/cat/indoors")
    with pytest.warns(LazyDataWarning, match="indoors/ more than once"):
        assert len(module(tmp_path / "data", split={"val": 0, "test": 0}).keys("train")) == 2
