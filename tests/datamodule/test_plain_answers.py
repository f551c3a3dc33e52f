"""What the module tells a user who asks, or who guesses at a name."""

import typing

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support import annotated
from support.command import lazydata
from support.common import module, noise, ready
from support.training import our_warnings
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline, config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sampling.parse import SAMPLERS
from lightning_lazydata.storage.parse import CODECS, STORAGES


def test_info_is_the_commands_report_and_builds_nothing(photos, tmp_path):
    assert repr(LazyDataModule(photos).info()) == lazydata("info", photos).out.strip()
    assert not list(tmp_path.glob("cache/*/shards/*"))


def test_info_counts_the_pixels_of_each_class(tmp_path):
    dm = module(annotated.write_segmentation(tmp_path, 10))
    report = dm.info()
    for split in ("train", "val"):
        masks = [np.ravel(Image.open(tmp_path / "masks" / key.rpartition("/")[2])) for key in dm.keys(split)]
        assert list(report.splits[split].classes.values()) == np.bincount(np.concatenate(masks), minlength=4).tolist()
    assert "classes, and their pixels" in str(report)


def test_the_literal_types_list_every_name():
    def names(argument):
        parts = typing.get_args(typing.get_type_hints(LazyDataModule.__init__)[argument])
        return {name for part in parts if typing.get_origin(part) is typing.Literal for name in typing.get_args(part)}

    assert names("pipeline") == set(config.shipped_names("pipeline"))
    assert (names("storage"), names("codec")) == ({*STORAGES, "none"}, set(CODECS))
    assert (names("sampler"), names("shuffle")) == (set(SAMPLERS), {"shards"})


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ({"image_size": 160}, r"Set data\.pipeline\.size"),
        ({"pipeline": {"image_size": 160}}, r"Set data\.pipeline\.size"),
        ({"in_memory": True}, "what fits in RAM stays there"),
        ({"storage": "RAM"}, "what fits in RAM stays there"),
    ],
)
def test_another_librarys_name_gets_the_real_answer(photos, arguments, answer):
    with pytest.raises(ConfigError, match=answer):
        module(photos, **arguments)


def test_editing_a_pipelines_list_of_steps_warns_that_it_is_a_copy(photos):
    steps = (dm := module(photos)).pipeline.train
    with our_warnings() as messages:
        steps.append(A.Blur())
        del dm.pipeline.eval[0]
        longer = Pipeline(train=steps)
    assert [message[:23] for message in messages] == ["This edits only a copy "] * 2
    assert (len(longer.train), len(dm.pipeline.train), len(dm.pipeline.eval)) == (3, 2, 1)


def test_one_grey_photo_in_a_dataset_advises_color():
    items = [(Image.fromarray(noise(number)).convert("L" if number == 2 else "RGB"), 0) for number in range(4)]
    source = {"name": "dataset", "dataset": torch.utils.data.Subset(items, range(4))}
    with pytest.warns(UserWarning, match=r"item 0 has 3 and item 2 has 1\..*data\.source\.color"):
        module(source).keys()
    with our_warnings() as messages:
        assert next(iter(module(source | {"color": "rgb"}).train_dataloader()))[0].shape == (2, 3, 28, 28)
    assert messages == []


def test_erasing_in_the_batch_stage_says_how_to_erase_to_the_mean(photos, caplog):
    def erased_to_zero(value):
        caplog.clear()
        erasing = v2.RandomErasing(1.0, value=value)
        dm = ready(photos, pipeline=Pipeline(fixed=A.Resize(8, 8), batch=erasing, normalize="imagenet"), storage="none")
        images = next(iter(dm.train_dataloader()))[0]
        return bool((images == 0).all(1).flatten(1).any(1).all()), "RandomErasing(value=dm.mean)" in caplog.text

    assert erased_to_zero(0) == (False, True)
    assert erased_to_zero(module(photos).mean) == (True, False)
