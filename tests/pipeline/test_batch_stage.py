import albumentations as A
import kornia.augmentation as K
import lightning as L
import numpy as np
import pytest
import torch
from support.common import assert_same, epoch, module, ready
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline, Views
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sources import Index, Source

FIXED = [A.Resize(16, 16)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def with_batch(*steps, normalize="unit", train=None):
    return Pipeline(fixed=FIXED, train=train, batch=list(steps), normalize=normalize)


def joined(source, pipeline, **arguments):
    return [torch.cat(column) for column in zip(*epoch(source, pipeline=pipeline, **arguments), strict=True)]


class Stripes(Source):
    """Each image shows its own mask."""

    def scan(self):
        return Index(map(str, range(40)), columns={"_annotated": np.ones(40, bool)})

    def read(self, row):
        mask = np.random.default_rng(int(row["key"])).integers(0, 2, (16, 16), np.uint8)
        return {"image": np.repeat(mask[:, :, None] * 255, 3, axis=2), "mask": mask}


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.devices = torch.nn.Parameter(torch.zeros(())), [], set()

    def training_step(self, batch, _):
        self.seen.append([tensor.cpu().clone() for tensor in batch])
        self.devices.add(batch[0].device.type)
        return self.weight * batch[0].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(dm, device="cpu", ckpt_path=None, max_steps=12, callbacks=()):
    model, quiet = Recorder(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator=device,
        devices=1,
        max_steps=max_steps,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **quiet,
    )
    trainer.fit(model, dm, ckpt_path=ckpt_path)
    assert model.devices == {device}
    return model.seen


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("normalize", ["unit", "imagenet", "dataset", None])
def test_steps_get_floats_from_0_to_1_and_normalize_follows(photos, normalize, channels_last):
    ranges = []

    def look(batch):
        ranges.append((batch["image"].dtype, float(batch["image"].min()), float(batch["image"].max())))
        return batch

    batches = epoch(photos, pipeline=with_batch(look, normalize=normalize), channels_last=channels_last)
    plain = epoch(photos, pipeline=with_batch(normalize=normalize), channels_last=channels_last)
    torch.testing.assert_close(batches, plain, rtol=0, atol=1e-6, check_stride=True)
    assert len(ranges) == 6
    assert all(dtype == torch.float32 and 0 <= low < 0.3 and 0.7 < high <= 1 for dtype, low, high in ranges)


def test_it_runs_in_training_only(photos):
    dm, plain = ready(photos, pipeline=with_batch(v2.RandomInvert(1))), ready(photos, pipeline=with_batch())
    assert_same(list(dm.val_dataloader()), list(plain.val_dataloader()))
    assert_same(list(dm.dataloader("val", "train")), list(plain.dataloader("val", "train")))
    torch.testing.assert_close(next(iter(dm.train_dataloader()))[0], 1 - next(iter(plain.train_dataloader()))[0])


@pytest.mark.parametrize("library", [v2, K])
def test_each_sample_draws_for_itself_and_each_step_too(photos, library):
    images = joined(photos, with_batch(library.RandomHorizontalFlip(), library.RandomVerticalFlip()), batch_size=48)[0]
    plain = joined(photos, with_batch(), batch_size=48)[0]
    outcomes = [
        sum(torch.allclose(image, other.flip(axes), atol=1e-6) for image, other in zip(images, plain, strict=True))
        for axes in ([], [1], [2], [1, 2])
    ]
    assert sum(outcomes) == 48 and min(outcomes) >= 4


@pytest.mark.slow
def test_erasing_and_noise_differ_between_samples_and_not_with_the_machinery(photos):
    pipeline = with_batch(v2.RandomErasing(1, value=2), v2.GaussianNoise(sigma=0.01, clip=False))
    images = joined(photos, pipeline)[0]
    assert len({(image[0] > 1.5).numpy().tobytes() for image in images}) > 40
    assert_same(joined(photos, pipeline, batch_size=5, num_workers=2)[0], images)


@pytest.mark.parametrize("step", [v2.MixUp(), v2.CutMix(), v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix()])])
def test_mixed_labels_are_the_shares_of_the_mixed_images(photos, step):
    def paint_the_class(sample):
        return {**sample, "image": np.tile(np.eye(3, dtype=np.uint8)[sample["label"]] * 255, (16, 16, 1))}

    images, labels = joined(photos, with_batch(step, train=[paint_the_class]), batch_size=48)
    torch.testing.assert_close(images.mean((2, 3)), labels)
    assert len(set(labels.max(1).values.tolist())) > 10


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(9),
        K.RandomVerticalFlip(),
        K.AugmentationSequential(K.RandomCrop((9, 9))),
    ],
)
def test_masks_follow_their_images(step):
    images, masks = joined(Stripes(), with_batch(step))
    assert masks.dtype == torch.int64 and type(masks) is torch.Tensor
    assert_same(images[:, 0].round().long(), masks)
    assert not torch.equal(masks, joined(Stripes(), with_batch())[1])


def test_each_view_is_drawn_anew(photos):
    (first, second), _ = epoch(photos, pipeline=with_batch(v2.GaussianNoise(), train=[Views([A.NoOp()])]))[0]
    assert first.shape == second.shape == (8, 3, 16, 16) and not torch.equal(first, second)


def test_the_callers_random_state_is_left_alone(photos):
    loader = ready(photos, pipeline=with_batch(v2.MixUp(), K.ColorJiggle(0.2, 0.2))).train_dataloader()
    before = torch.get_rng_state()
    assert len(list(loader)) == 6
    assert_same(torch.get_rng_state(), before)


def test_a_config_names_torchvision_transforms(photos):
    steps = {
        "RandomErasing": {"p": 0.7},
        "RandomErasing_2": None,
        "RandomChoice": {"transforms": {"MixUp": {"alpha": 0.2}, "CutMix": {}}},
        "blur": {"_target_": "kornia.augmentation.RandomBoxBlur"},
    }
    objects = v2.RandomErasing(0.7), v2.RandomChoice([v2.MixUp(alpha=0.2), v2.CutMix()]), K.RandomBoxBlur()
    assert_same(
        epoch(photos, pipeline={"fixed": FIXED, "batch": steps, "normalize": "unit"}),
        epoch(photos, pipeline=with_batch(*objects)),
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"MixUpp": {}}, "Did you mean 'MixUp'"),
        ({"MixUp": {"alfa": 1}}, "Did you mean 'alpha'"),
        ([A.Blur()], r"Move it to data\.pipeline\.train"),
        ([v2.MixUp], "cannot be"),
        ([v2.Normalize([0], [1])], r"Set data\.pipeline\.normalize"),
        ([K.RandomMixUpV2()], "not their labels"),
        ([K.Normalize(0.5, 0.5)], r"Set data\.pipeline\.normalize"),
    ],
)
def test_a_step_that_cannot_work_is_refused_at_once(steps, message):
    with pytest.raises(LazyDataError, match=message):
        Pipeline(batch=steps)


def test_kornia_beside_torchvision_in_a_container_keeps_the_shape_of_the_batch(photos):
    images, _ = joined(photos, with_batch(v2.RandomInvert(1)))
    flip = K.RandomVerticalFlip(p=1)
    for step in torch.nn.Sequential(flip, v2.RandomInvert(1)), v2.RandomApply([flip, v2.RandomInvert(1)], p=1):
        assert_same(joined(photos, with_batch(step))[0], images.flip(2))
        with pytest.raises(LazyDataError, match="masks would not follow"):
            epoch(Stripes(), pipeline=with_batch(step))


def test_a_step_that_does_not_suit_the_batches_says_why(photos):
    with pytest.raises(LazyDataError, match="masks would not follow"):
        epoch(Stripes(), pipeline=with_batch(torch.nn.Identity()))
    with pytest.raises(LazyDataError, match="mixing needs a label"):
        epoch(Stripes(), pipeline=with_batch(v2.MixUp()))
    with pytest.raises(LazyDataError, match="collate_fn"):
        epoch(photos, pipeline=with_batch(v2.MixUp()), collate_fn=list)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_it_repeats_exactly_on_resume(photos, device, tmp_path):
    arguments = {"pipeline": with_batch(K.ColorJiggle(0.3, 0.3), v2.GaussianNoise(), v2.CutMix()), "num_workers": 1}
    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    whole = fit(module(photos, **arguments), device, callbacks=[saving])
    assert_same(fit(module(photos, **arguments), device, tmp_path / "step=4.ckpt"), whole[4:])
    assert not torch.equal(whole[0][0], whole[6][0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "arguments", [{}, {"channels_last": True, "num_workers": 2}, {"pipeline": with_batch(v2.MixUp())}]
)
def test_batches_that_are_finished_on_the_device_are_those_that_workers_finish(photos, device, arguments, monkeypatch):
    expected = fit(module(photos, **arguments))
    # Without a GPU, the CPU stands in for one: batches go ahead as uint8 and are finished on arrival.
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: torch.device(device))
    torch.testing.assert_close(fit(module(photos, **arguments), device), expected, rtol=0, atol=1e-6, check_stride=True)


class Constant(Source):
    """Every sample has these fields."""

    def __init__(self, **fields):
        self.fields = fields

    def scan(self):
        return Index(map(str, range(20)), labels=np.arange(20) % 2, classes=["a", "b"])

    def read(self, row):
        return dict(self.fields)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 100), (np.uint16, 4095), (np.float32, 4095)])
def test_an_idle_stage_changes_nothing_where_white_is_given(dtype, white):
    source, train = Constant(image=np.full((16, 16, 1), 90, dtype)), [A.Normalize(0.5, 0.25, max_pixel_value=white)]
    images = joined(source, with_batch(torch.nn.Identity(), train=train), storage="none", accept="copies")[0]
    torch.testing.assert_close(images, torch.full_like(images, (90 / white - 0.5) / 0.25))


@pytest.mark.parametrize(
    ("fields", "pipeline", "message"),
    [
        ({"keypoints": np.ones((1, 2, 3), np.float32)}, with_batch(v2.RandomHorizontalFlip()), "keypoints would not"),
        ({"keypoints": np.ones((1, 2, 3), np.float32)}, with_batch(K.RandomHorizontalFlip()), "keypoints would not"),
        ({"mask": np.ones((16, 16, 2), np.uint8)}, with_batch(v2.RandomHorizontalFlip()), "height x width"),
        ({"features": np.ones(3, np.float32)}, with_batch(v2.MixUp()), "features would not"),
        ({}, with_batch(v2.MixUp(), train=[Views([A.NoOp()])]), "several views"),
        ({}, with_batch(v2.RandomErasing(), normalize={"mean": 120, "std": 60}), "Divide mean and std by 255"),
    ],
)
def test_what_would_come_out_wrong_is_refused(fields, pipeline, message):
    with pytest.raises(LazyDataError, match=message):
        epoch(
            Constant(image=np.zeros((16, 16, 3), np.uint8), **fields),
            pipeline=pipeline,
            storage="none",
            accept="copies",
        )


def test_a_stage_is_not_passed_over_where_there_are_no_images():
    with pytest.raises(LazyDataError, match="has no image"):
        epoch(Constant(features=np.ones(3, np.float32)), pipeline=Pipeline(batch=[v2.MixUp()]), storage="none")


def test_several_integer_labels_are_mixed_as_they_are(photos):
    def tag(sample):
        return {**sample, "label": np.array([1, 0, 1])}

    labels = joined(photos, with_batch(v2.MixUp(), train=[tag]))[1]
    torch.testing.assert_close(labels, torch.tensor([1.0, 0, 1]).expand(48, 3))


def test_a_collated_batch_is_pinned_by_its_own_method(photos, monkeypatch):
    class Own:
        def __init__(self, items):
            pass

        def pin_memory(self):
            return "pinned"

    monkeypatch.setattr(LoaderOptions, "pins", lambda self, device: True)
    assert set(epoch(photos, collate_fn=Own)) == {"pinned"}


def test_erasing_in_the_batch_stage_says_how_to_erase_to_the_mean(photos, caplog):
    def erased_to_zero(value):
        caplog.clear()
        erasing = v2.RandomErasing(1.0, value=value)
        dm = ready(photos, pipeline=Pipeline(fixed=A.Resize(8, 8), batch=erasing, normalize="imagenet"), storage="none")
        images = next(iter(dm.train_dataloader()))[0]
        return bool((images == 0).all(1).flatten(1).any(1).all()), "RandomErasing(value=dm.mean)" in caplog.text

    assert erased_to_zero(0) == (False, True)
    assert erased_to_zero(module(photos).mean) == (True, False)
