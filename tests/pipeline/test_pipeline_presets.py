import warnings

import albumentations as A
import cv2
import hydra
import pytest
import torch
from omegaconf import OmegaConf
from support.common import assert_same, module, noise
from support.dense import write_pairs
from support.pipelines import chw, serve, through
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.errors import BatchError, ConfigError


def names(steps):
    return [type(step).__name__ for step in steps]


@pytest.fixture
def composed(photos):
    def compose(*overrides):
        with hydra.initialize_config_module("lightning_lazydata.conf", version_base="1.3"):
            config = hydra.compose("data/lazy", [f"data.source.root={photos}", *overrides])
        return hydra.utils.instantiate(config.data).pipeline

    return compose


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["imagenet", "imagenet_strong", "randaugment", "whole", "cifar"])
def test_size_sets_every_crop_whatever_the_images_shape(name, channels):
    images = [noise(0, *shape, channels) for shape in [(90, 30), (30, 90), (1, 1), (7, 200), (20, 20)] * 4]
    for stage in ("train", "eval"):
        result = through(images, Pipeline.preset(name, size=20), stage)
        assert (result.shape, result.dtype) == ((20, channels, 20, 20), torch.float32)


def test_simclr_gives_two_views_in_training_and_one_image_in_evaluation(composed):
    dm = serve([noise(0), noise(1)], composed("data/pipeline=simclr", "data.pipeline.size=20"), as_dict=True)
    first, second = next(iter(dm.train_dataloader()))["image"]
    assert first.shape == second.shape == next(iter(dm.dataloader("train")))["image"].shape == (2, 3, 20, 20)
    assert not torch.equal(first, second)


def test_interpolation_sets_the_live_resizes_and_leaves_the_cache_alone(composed):
    from_hydra = composed("data/pipeline=segmentation", "data.pipeline.interpolation=bicubic")
    for pipeline in (Pipeline.preset("segmentation", interpolation=cv2.INTER_CUBIC), from_hydra):
        resizes = pipeline.fixed[0], pipeline.train[0], pipeline.eval[0]
        assert [step.interpolation for step in resizes] == [cv2.INTER_AREA, cv2.INTER_CUBIC, cv2.INTER_CUBIC]
    views = Pipeline.preset("simclr", interpolation="lanczos").train[0]
    assert views.transforms[0][0].transform.interpolation == cv2.INTER_LANCZOS4


def test_a_preset_takes_a_batch_stage():
    dm = serve([noise(0), noise(1)], Pipeline.preset("plain", batch=[v2.RandomInvert(p=1)]))
    torch.testing.assert_close(next(iter(dm.train_dataloader())), 1 - next(iter(dm.dataloader("train"))))


def test_imagenet_evaluates_on_the_centre_of_an_area_resize():
    image = noise(0, 512, 768)
    expected = cv2.resize(image, (384, 256), interpolation=cv2.INTER_AREA)[16:240, 80:304]
    assert_same(through([image], Pipeline.preset("imagenet", normalize=None), "eval")[0], chw(expected))


@pytest.mark.parametrize(
    ("options", "stored", "size"), [({"size": 320}, 366, 320), ({"size": 64, "stored_size": 64}, 64, 64)]
)
def test_stored_size_follows_size_unless_given(options, stored, size):
    pipeline = Pipeline.preset("imagenet_strong", **options)
    assert (pipeline.fixed[0].max_size, pipeline.train[0].size, pipeline.eval[0].height) == (stored, (size, size), size)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("imagnet", {}, "Did you mean 'imagenet'"),
        ("auto", {}, "cannot be 'auto'"),
        ("imagenet", {"sise": 3}, "Did you mean 'size'"),
        ("imagenet", {"size": 0}, r"data\.pipeline\.size cannot be 0"),
        ("imagenet", {"stored_size": 100}, "stored_size=100 is below size=224"),
        ("imagenet", {"interpolation": "cubic"}, "Did you mean 'bicubic'"),
        ("whole", {"interpolation": "bicubic"}, "interpolation=bicubic is used by no step"),
        ("plain", {"size": 64}, "size=64 is used by no step"),
    ],
)
def test_a_bad_preset_is_named_with_its_fix(name, options, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline.preset(name, **options)


def test_a_misspelt_stage_or_a_bare_compose_says_what_to_write(photos):
    with pytest.raises(ConfigError, match="Did you mean 'train'"):
        Pipeline(trian=[])
    with pytest.raises(ConfigError, match="from_compose"):
        LazyDataModule(photos, pipeline=A.Compose([A.Blur()]))


@pytest.mark.parametrize("name", ["imagenet", "imagenet_strong", "randaugment", "whole", "cifar", "plain"])
def test_hydra_and_python_make_the_same_preset(name, composed):
    ours, theirs = Pipeline.preset(name), composed(f"data/pipeline={name}")
    assert repr([ours, ours.fixed, ours.train, ours.eval]) == repr([theirs, theirs.fixed, theirs.train, theirs.eval])


def test_a_named_preset_is_edited_alike_from_hydra_and_python(composed, photos):
    edits = {"RandomResizedCrop": {"scale": [0.5, 1]}, "HorizontalFlip": None, "ColorJitter": {"p": 0.8}}
    python = LazyDataModule(photos, pipeline={"name": "imagenet", "size": 160, "train": edits}).pipeline
    overrides = ["+@RandomResizedCrop.scale=[0.5,1]", "@HorizontalFlip=null", "+@ColorJitter.p=0.8"]
    overrides = [override.replace("@", "data.pipeline.train.") for override in overrides]
    for pipeline in (python, composed("data/pipeline=imagenet", "data.pipeline.size=160", *overrides)):
        crop, jitter = pipeline.train
        assert (crop.size, crop.scale, jitter.p) == ((160, 160), (0.5, 1), 0.8)


def test_a_config_without_steps_edits_the_sources_preset(composed):
    pipeline = composed(
        "data.pipeline.size=160", "data.pipeline.normalize=null", "+data.pipeline.batch.MixUp.alpha=0.2"
    )
    assert (pipeline.eval[0].height, pipeline.normalize, names(pipeline.batch)) == (160, None, ["MixUp"])


def test_a_config_with_steps_replaces_the_sources_preset(composed):
    pipeline = composed("+data.pipeline.train.Blur.p=1", "data.pipeline.normalize=unit")
    assert (pipeline.fixed, names(pipeline.train), pipeline.eval, pipeline.normalize) == ([], ["Blur"], [], "unit")


def halve(sample, by):
    return sample | {"image": sample["image"] // by}


@pytest.mark.parametrize("target", ["", "_target_: lightning_lazydata.Pipeline"])
def test_a_yaml_stage_takes_sizes_functions_and_torchvision(target):
    config = OmegaConf.create(f"""
        {target}
        size: 10
        normalize: null
        train:
          Crop: {{x_max: $size, y_max: $size}}
          darker: {{_target_: {__name__}.halve, by: 2}}
          mirror: {{_target_: torchvision.transforms.v2.RandomHorizontalFlip, p: 1}}
    """)
    assert_same(through([noise(0)], config)[0], chw(noise(0)[:10, 9::-1] // 2))


@pytest.mark.parametrize("libraries_only", ["0", "1"])
def test_pairs_evaluates_small_images_without_padding(libraries_only, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    source, arguments = write_pairs(tmp_path / "data", 4), {"pipeline": {"size": 44}, "split": {"val": 0, "test": 0}}
    batches = list(module(source, eval_batch_size=1, **arguments).dataloader("train", "eval"))
    assert [images.shape[2:] for images, _ in batches] == [(40, 44), (41, 44), (42, 44), (43, 44)]
    assert all(torch.equal(targets[..., ::2, ::2], images) for images, targets in batches)
    with pytest.raises(BatchError, match="eval_batch_size=1"), warnings.catch_warnings(action="ignore"):
        list(module(source, **arguments).dataloader("train", "eval"))


def test_a_pipeline_made_of_the_steps_of_pairs_has_a_config():
    assert Pipeline(eval=Pipeline.preset("pairs").eval).to_config()
