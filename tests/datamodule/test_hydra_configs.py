import inspect
import logging
import re
import shlex
import typing

import hydra
import numpy as np
import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from support.command import lazydata
from support.common import assert_same, code_block, code_blocks, module, noise, save_image
from support.configs import OPT_IN, fit_and_test, from_hydra, needs_hydra_main

from lightning_lazydata import Combined, LazyDataError, LazyDataModule, config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sampling.parse import SAMPLERS
from lightning_lazydata.storage.parse import CODECS, STORAGES

SMALL = ("data.num_workers=0", "data.executor=0")
# These need masks, targets or boxes, and run with their sources.
ANNOTATED = {"segmentation", "pairs", "detection", "keypoints"}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    for name, count in (("flowers", 10), ("more_flowers", 2)):
        for number in range(3 * count):
            save_image(folder / f"data/{name}/{'abc'[number % 3]}/{name}_{number}.jpg", noise([count, number]))
    return folder


@pytest.fixture(autouse=True)
def in_work(work, monkeypatch):
    monkeypatch.chdir(work)


@pytest.fixture
def app(tmp_path):
    def make(*overrides, **options):
        root = () if "data/source=splits" in overrides else ("data.source.root=data/flowers",)
        return from_hydra(tmp_path, *SMALL, *root, *overrides, **options)

    return make


def names(steps):
    return [type(step).__name__ for step in steps]


def set_up_line(dm, caplog):
    caplog.clear()
    with caplog.at_level(logging.INFO, "lightning_lazydata"):
        dm.setup("fit")
    return caplog.messages[-1]


@pytest.mark.slow
@pytest.mark.parametrize("storage", config.shipped_names("storage"))
def test_every_storage_config_feeds_a_trainer_the_same_batches(app, caplog, storage):
    expected = fit_and_test(app("data.pipeline.size=28"))
    assert_same(fit_and_test(app("data.pipeline.size=28", f"data/storage={storage}")), expected)
    assert f"storage {storage} " in set_up_line(app("data.pipeline.size=28", f"data/storage={storage}"), caplog)


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(set(config.shipped_names("pipeline")) - ANNOTATED - {"text", "simclr"}))
def test_every_pipeline_config_feeds_a_trainer_what_python_does(app, preset):
    seen = fit_and_test(app(f"data/pipeline={preset}"))
    size = {"plain": (40, 48), "volume": (40, 48), "cifar": (32, 32)}.get(preset, (224, 224))
    assert [batches[0][0].shape for batches in seen.values()] == [(count, 3, *size) for count in (24, 3, 3)]
    assert_same(seen, fit_and_test(LazyDataModule("data/flowers", pipeline=preset, num_workers=0)))


def test_the_yaml_lists_every_argument_with_pythons_default():
    parameters = inspect.signature(LazyDataModule).parameters
    in_yaml = {key: value for key, value in config.DEFAULTS.items() if key != "defaults" and key[0] != "_"}
    assert {*in_yaml, "source", "storage", "pipeline"} == set(parameters)
    assert all(parameters[name].default == value for name, value in in_yaml.items() if name != "split")


@pytest.mark.slow
def test_every_command_line_of_the_manual_does_what_it_says(app, caplog):
    block = code_block("docs/hydra.md", " -m ", "sh")
    lines = [shlex.split(line)[2:] for line in block.splitlines() if " -m " not in line]
    sized, splits, edited, turned_off, folded, coded = (app(*line) for line in lines)
    assert (sized.batch_size, next(iter(sized.train_dataloader()))[0].shape) == (128, (24, 3, 160, 160))
    assert re.match(r"train 24, val 3, test 3; storage hdf5 .*RandomResizedCrop.*workers 0", set_up_line(sized, caplog))
    assert [len(batches[0][1]) for batches in fit_and_test(splits).values()] == [27, 3, 6]
    assert all("more_flowers" in key for key in splits.keys("test"))
    assert names(edited.pipeline.train) == ["RandomResizedCrop", "HorizontalFlip", "ColorJitter"]
    assert [step.p for step in edited.pipeline.train] == [1, 0.2, 0.8]
    assert names(turned_off.pipeline.train) == ["RandomResizedCrop"]
    assert folded.keys("val") == LazyDataModule(
        "data/flowers", split={"folds": 5, "fold": 2, "group": r"_(\d+)\.jpg"}
    ).keys("val")
    python = LazyDataModule("data/flowers", codec={"name": "jpeg", "quality": 80}, num_workers=0)
    assert_same(list(coded.dataloader("val")), list(python.dataloader("val")))


@pytest.mark.slow
def test_a_users_yaml_replaces_the_pipeline_whole_and_chooses_the_storage(app, caplog):
    opt_in, own, *_ = code_blocks("docs/hydra.md", "yaml")
    assert app(yaml=opt_in).pipeline.normalize == "imagenet"
    dm = app(yaml=own)
    assert names(dm.pipeline.train) == ["RandomCrop", "VerticalFlip"]
    assert fit_and_test(dm)["train"][0][0].shape == (24, 3, 64, 64)
    assert "storage lmdb" in set_up_line(app(yaml=own), caplog)
    assert "storage hdf5" in set_up_line(app("data/storage=hdf5", yaml=own), caplog)


def test_an_edit_with_no_preset_gets_the_line_that_names_it(app):
    edit = "data.pipeline.train.HorizontalFlip.p=0.2"
    with pytest.raises(InstantiationException) as raised:
        app(edit)
    line = str(raised.value.__cause__).splitlines()[1].split()[0]
    assert [step.p for step in app(edit, line).pipeline.train] == [1, 0.2]


def test_steps_alone_are_refused_with_two_lines_that_both_work(app):
    step = "+data.pipeline.train.ColorJitter.p=0.8"
    with pytest.raises(InstantiationException) as raised:
        app(step)
    edits, replaces = (app(step, line.split()[0]).pipeline for line in str(raised.value.__cause__).splitlines()[1:])
    assert (names(edits.train), edits.normalize) == (["RandomResizedCrop", "HorizontalFlip", "ColorJitter"], "imagenet")
    assert (replaces.fixed, names(replaces.train), replaces.eval, replaces.normalize) == (
        [],
        ["ColorJitter"],
        [],
        "unit",
    )
    with pytest.raises(ConfigError, match="name: imagenet"):
        LazyDataModule("data/flowers", pipeline={"train": {"ColorJitter": {}}})
    assert names(app(step, "data.patches=16").pipeline.train) == ["ColorJitter"]


@pytest.mark.parametrize("combined", [False, True])
def test_an_earlier_releases_checkpoint_keeps_its_steps_as_the_whole_pipeline(tmp_path, combined):
    saved = {"source": "data/flowers", "pipeline": {"size": None, "normalize": "auto", "train": {"Blur": {}}}}
    arguments = {"first": saved, "second": saved} if combined else saved
    torch.save({"datamodule_hyper_parameters": arguments, "pytorch-lightning_version": "2.6.6"}, tmp_path / "old.ckpt")
    dm = (Combined if combined else LazyDataModule).load_from_checkpoint(tmp_path / "old.ckpt")
    pipeline = (dm.parts["second"] if combined else dm).pipeline
    assert (pipeline.fixed, names(pipeline.train), pipeline.normalize) == ([], ["Blur"], "unit")


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        ("{storage: lmdb}", "data/storage=hdf5", "`- override data/storage: lmdb` in the defaults"),
        ("{pipeline: {name: cifar}}", "data/pipeline=whole", "`- override data/pipeline: cifar` in the defaults"),
        ("{source: data/flowers}", "data/source=coco", "write data.source.root=data/flowers"),
        ("{}", "data.pipeline=cifar +data.pipeline.size=28", "Write data/pipeline=cifar, with a slash"),
        ("{}", "data.pipeline.size=28 data.pipeline=cifar", "Write data/pipeline=cifar, with a slash"),
        ("{}", "data.clip=4 +data.clip.stride=2", "Write both as keys under data.clip"),
        ("{pipeline: cifar}", "+data.pipeline.size=28", "add +data.pipeline.name=NAME"),
        ("{pipeline: '${own}'}", "+own.size=28", None),
        ("{}", "data.clip=null +data.clip.stride=2", None),
        ("{storage: lmdb}", "data.storage=hdf5 data/pipeline=cifar data.pipeline.size=28", None),
    ],
)
def test_a_choice_that_the_config_loses_is_refused(tmp_path, data, overrides, message):
    (tmp_path / "app.yaml").write_text(f"{OPT_IN}data: {data}")
    line = [*overrides.split(), *["data.source.root=data/flowers"] * ("source" not in data)]
    command = lazydata("cache", "list", "-cd", tmp_path, "-cn", "app", *line)
    assert message in command.err if message else command.status == 0


@pytest.mark.parametrize(("data", "line"), [("{}", ["data.pipeline=cifar"]), ("{pipeline: cifar}", [])])
def test_an_edit_that_replaces_a_presets_name_is_refused_with_no_running_app(app, data, line):
    assert app(*line, yaml=f"{OPT_IN}data: {data}").pipeline.normalize == "dataset"
    with pytest.raises(InstantiationException, match="data/pipeline=NAME, with a slash"):
        app(*line, "+data.pipeline.size=28", yaml=f"{OPT_IN}data: {data}")


@pytest.mark.parametrize(
    ("yaml", "line"),
    [
        ("", "data/pipeline=mine"),
        ("data: {pipeline: '${own}'}\nown: {name: auto, size: 28}", ""),
        ("", "+data/pipeline@other=auto other.size=28 data.pipeline=${other}"),
        ("data: {pipeline: cifar}", "+data.pipeline.name=imagenet +data.pipeline.size=28"),
    ],
)
def test_a_size_that_replaces_no_name_edits_the_sources_preset(app, tmp_path, yaml, line):
    (tmp_path / "data/pipeline").mkdir(parents=True)
    (tmp_path / "data/pipeline/mine.yaml").write_text("size: 28")
    assert app(*line.split(), yaml=OPT_IN + yaml).pipeline.eval[0].height == 28


@needs_hydra_main
def test_a_running_app_tells_a_lost_name_from_a_pipeline_that_its_code_assigns(tmp_path, monkeypatch):
    (tmp_path / "app.yaml").write_text(OPT_IN + "data: {pipeline: cifar}")

    @hydra.main(config_path=str(tmp_path), config_name="app", version_base="1.3")
    def main(cfg):
        with pytest.raises(InstantiationException, match="names no preset"):
            hydra.utils.instantiate(cfg.data)
        cfg.data.pipeline = {"size": 20}
        sizes.append(hydra.utils.instantiate(cfg.data).pipeline.eval[0].height)

    sizes, line = [], ["data.source.root=data/flowers", "+data.pipeline.stored_size=40", f"hydra.run.dir={tmp_path}"]
    monkeypatch.setattr("sys.argv", ["app", *line, "hydra/job_logging=none", "hydra/hydra_logging=none"])
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    main()
    assert sizes == [20]


@pytest.mark.slow
def test_the_imagenet_preset_is_what_its_steps_spell_out(app):
    spelt_out = """
data:
  pipeline:
    fixed:
      SmallestMaxSize: {max_size: 256, interpolation: 3}
    train:
      RandomResizedCrop: {size: [224, 224]}
      HorizontalFlip: {p: 0.5}
    eval:
      CenterCrop: {height: 224, width: 224}
    normalize: imagenet
"""
    assert_same(fit_and_test(app(yaml=OPT_IN + spelt_out)), fit_and_test(app("data/pipeline=imagenet")))


def test_real_photos_give_the_same_batches_from_hdf5(app, real_data):
    line = (f"data.source.root={real_data}/flowers/daisy", "data.pipeline.size=64")
    assert_same(list(app(*line, "data/storage=hdf5").train_dataloader()), list(app(*line).train_dataloader()))


def test_an_app_opts_in_from_the_command_line_alone(tmp_path):
    line = ["hydra.searchpath=[pkg://lightning_lazydata.conf]", "+data=lazy", "data.source.root=data/flowers"]
    assert from_hydra(tmp_path, *line, yaml="epochs: 1").classes == ["a", "b", "c"]


def test_sources_under_splits_may_be_configs_lists_and_several_sets(app):
    sources = """
data:
  source:
    train: {name: image_folder, root: data/flowers}
    val: {near: data/more_flowers, far: {root: data/flowers}}
    predict: [data/more_flowers/a, data/more_flowers/b]
"""
    dm = app("data/source=splits", "data.accept=[copies]", yaml=OPT_IN + sources)
    assert [len(dm.keys(split)) for split in ("train", "val/near", "val/far", "predict")] == [30, 6, 30, 4]


@pytest.mark.slow
def test_a_target_replaces_the_default_source(app):
    targets = ("+data.source._target_=lightning_lazydata.sources.ImageFolder", "data.pipeline.size=28")
    assert_same(fit_and_test(app(*targets)), fit_and_test(app("data.pipeline.size=28")))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.source.root=???", "data.source.root is required. Set it"),
        ("+data.batchsize=4", "data.batchsize is not a known option. Did you mean 'batch_size'"),
        ("+data.root=x", "data.root is not a known option. Did you mean data.source.root"),
        ("+data.val=0.2", "data.val is not a known option. Did you mean data.split.val"),
        ("+data.split.tset=0.2", "Did you mean 'test'"),
        ("+data.source.clases=[a]", "Did you mean 'classes'"),
        ("+data.pipeline.sise=64", "Did you mean 'size'"),
        ("data/storage=hdf5 +data.storage.compresion=lzf", "Did you mean 'compression'"),
        ("data.storage=hdf", "Did you mean 'hdf5'"),
        ("data.split.val=20%", "'20%' is not a file.*a number such as 0.1"),
        ("data.split.val=0.95", r"add up to 1.05 \(val=0.95, test=0.1 by default\)"),
        ("data.batch_size=0", "data.batch_size cannot be 0. Give a whole number of at least 1"),
        ("data.shuffle=ture", "data.shuffle cannot be 'ture'. Did you mean 'True'"),
        ("data.source.classes=[false,true]", "Put quotes around"),
        ("+data.source.train=x", "data/source=splits"),
        ("data/source=splits", "data.source is empty"),
        ("+data.source._target_=no.such.Source", "data.source._target_ 'no.such.Source' cannot be imported"),
    ],
)
def test_a_bad_key_or_value_is_named_before_anything_is_cached(app, tmp_path, overrides, message):
    with pytest.raises((InstantiationException, LazyDataError)) as raised:
        app(*overrides.split()).prepare_data()
    error = raised.value.__cause__ if raised.type is InstantiationException else raised.value
    assert isinstance(error, LazyDataError)
    assert re.search(message, str(error))
    assert not (tmp_path / "cache").exists()


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(ImportError, match=r"the extra \[tables\].*pip install absent$"):
        config.extra("absent.csv", "tables")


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


def test_a_kind_is_declared_on_the_command_line(tmp_path):
    np.savez(tmp_path / "a.npz", x=noise(0)[None], depth=np.ones((1, 40, 48), np.float32))
    source = ["data/source=arrays", f"data.source.root={tmp_path}/a.npz", "data.source.image=x"]
    dm = from_hydra(tmp_path, *source, "data.source.extra=[depth]", "+data.kinds.depth=map", "data.num_workers=0")
    assert next(iter(dm.train_dataloader()))[1].shape == (1, 1, 40, 48)
