"""An export in a folder gives the batches of the data that it was made from."""

import shutil
import tarfile

import albumentations as A
import numpy as np
import pytest
from support import annotated
from support.annotated import logged
from support.caches import STORAGES, Listed
from support.command import files_in, lazydata
from support.common import draw_photos, module, noise
from support.exports import PLAIN, Noise, assert_equal, everything, from_export, manifest, quietly
from torch.utils.data import ChainDataset

from lightning_lazydata import LazyDataModule, Pipeline, Tokenize
from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.export import pack
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.stored import LiveSamples
from lightning_lazydata.storage import Codec


@pytest.fixture
def few(tmp_path):
    return draw_photos(tmp_path / "few", {"cat": 7, "dog": 7})


def assert_round_trip(source, folder, given=None, both=None, **arguments):
    both = {"as_dict": True, **(both or {})}
    original = module(source, executor=0, **both, **arguments)
    original.export(folder)
    exported = from_export(folder, **both, **(given or {}))
    assert_equal(everything(exported), everything(original))
    return exported


@pytest.mark.slow
def test_an_export_needs_neither_the_originals_nor_their_cache(few, tmp_path):
    original = module(few, cache_dir=tmp_path / "theirs")
    expected, report = everything(original), original.export(tmp_path / "out")
    shutil.rmtree(few)
    shutil.rmtree(tmp_path / "theirs")
    moved = (tmp_path / "out").rename(tmp_path / "moved é [1]")
    before = files_in(moved)
    assert_equal(everything(from_export(moved, num_workers=1, multiprocessing_context="fork")), expected)
    assert files_in(moved) == before
    assert report.splits == {"train": 12, "val": 1, "test": 1}
    assert report.bytes == sum(len(content) for name, content in before.items() if name != "export.json")
    assert not any(str(tmp_path).encode() in content for content in before.values())
    assert not list((tmp_path / "cache").rglob("*.npy"))


@pytest.mark.parametrize("storage", [*STORAGES.values(), "none"], ids=[*STORAGES, "none"])
def test_every_storage_is_exported(few, tmp_path, storage):
    assert_round_trip(few, tmp_path / "out", storage=storage)


class Inverted(Codec):
    def encode(self, image):
        return 255 - image

    decode = encode


@pytest.mark.parametrize(
    ("codec", "storage"), [("png", "none"), ("png", "files"), ("jpeg", "lmdb"), ("jpeg", "pt"), (Inverted(), "memmap")]
)
def test_every_codec_is_exported_without_a_second_loss(few, tmp_path, codec, storage):
    exported = assert_round_trip(few, tmp_path / "out", codec=codec, storage=storage)
    exported.export(tmp_path / "again")
    assert_equal(everything(from_export(tmp_path / "again")), everything(from_export(tmp_path / "out")))
    data = exported.module_state
    live = LiveSamples(data.list_anew().index, data.settings.preprocessor())
    np.testing.assert_array_equal(live.read(3)["image"], data.prepared().samples.read(3)["image"], strict=True)


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_a_local_export_takes_the_fast_path_of_a_cache(few, tmp_path, codec, monkeypatch):
    original = module(few, codec=codec, executor=0)
    expected = list(original.train_dataloader())
    original.export(tmp_path / "out")
    loader = from_export(tmp_path / "out").train_dataloader()
    monkeypatch.setenv("LAZYDATA_KERNELS", "0")
    monkeypatch.delattr(Stage, "__call__")
    monkeypatch.delattr(A.BasicTransform, "__call__")
    assert_equal(list(loader), expected)


def test_half_floats_and_records_of_several_dtypes_are_exported(tmp_path):
    samples = [{"image": noise(n, 4, 4) / np.float32(7), "depth": np.ones(2, "if"[n % 2])} for n in range(12)]
    assert_round_trip(Listed(samples), tmp_path / "out", pipeline=PLAIN, codec="float16", both={"batch_size": 1})


def test_tar_shards_open_without_this_package(few, tmp_path):
    module(few, storage="webdataset", codec="jpeg").export(tmp_path / "out")
    with tarfile.open(tmp_path / "out" / manifest(tmp_path / "out")["shards"][0][0]) as shard:
        assert shard.getnames() == [f"{row:06d}.image.jpg" for row in range(12)]


@pytest.mark.parametrize("kind", ["table", "segmentation", "coco"])
def test_extra_columns_masks_and_boxes_are_exported(tmp_path, kind):
    source = getattr(annotated, f"write_{kind}")(tmp_path / "data")
    # The crop drops some boxes, whose labels must go with them.
    crop = {"fixed": {"Crop": {"x_min": 21, "y_min": 0, "x_max": 48, "y_max": 40}}, "train": {"HorizontalFlip": {}}}
    assert_round_trip(source, tmp_path / "out", pipeline=crop | {"normalize": "unit"})


@pytest.mark.parametrize(
    "split", [{"val": 0, "test": 0}, {"folds": 3, "fold": 1}, {"train": 0.3, "seed": 4}, {"group": r"(\d\d)\.jpg"}]
)
def test_the_splits_are_those_that_were_exported(few, tmp_path, split):
    assert_round_trip(few, tmp_path / "out", split=split)


@pytest.mark.slow
def test_named_sets_and_samples_with_no_label_keep_their_splits(few, photos, tmp_path):
    sets = {"train": photos, "val": {"a": few, "b": few}, "predict": few / "cat"}
    exported = assert_round_trip(sets, tmp_path / "sets")
    assert len(exported.val_dataloader()) == 2
    assert_round_trip(few / "cat", tmp_path / "unlabelled")


def test_an_export_can_be_split_further_and_keeps_groups_whole(photos, tmp_path):
    module(photos, split={"val": 0, "group": r"(\d\d)\.jpg"}).export(tmp_path / "out")
    whole, folded = from_export(tmp_path / "out"), from_export(tmp_path / "out", split={"folds": 3})
    assert sorted([*folded.keys("train"), *folded.keys("val")]) == list(whole.keys("train"))
    assert not {key[-6:] for key in folded.keys("train")} & {key[-6:] for key in folded.keys("val")}
    assert folded.keys("test") == whole.keys("test")


def test_what_was_deleted_or_is_in_no_split_is_not_in_the_shards(tmp_path):
    module(Noise(40), pipeline=PLAIN).prepare_data()
    dm = module(Noise(30), pipeline=PLAIN, split={"train": 6, "val": 3, "test": 0})
    dm.export(tmp_path / "out")
    content = b"".join(files_in(tmp_path / "out").values())
    held = {f"{n:05d}" for n in range(40) if noise([0, n], 8, 8).tobytes() in content}
    assert held == {*dm.keys("train"), *dm.keys("val")}


def test_skipped_samples_stay_skipped(few, tmp_path):
    (few / "cat" / "cat_002.jpg").write_bytes(b"no image")
    with quietly():
        exported = assert_round_trip(few, tmp_path / "out", on_error="skip")
        assert list(exported.skipped) == ["cat/cat_002.jpg"]


def test_patches_and_balance_work_on_an_export(few, tmp_path):
    both = {"patches": 32, "balance": "classes", "shuffle": "shards", "seed": 3}
    assert_round_trip(few, tmp_path / "out", pipeline="auto", both=both)


def test_classes_renumber_an_export(few, tmp_path):
    module(few).export(tmp_path / "out")
    dm = from_export(tmp_path / "out", {"classes": ["owl", "dog", "cat"]})
    assert [dm.classes[label] for label in dm.labels()] == [key.partition("/")[0] for key in list(dm.keys())]
    with pytest.raises(SourceError, match="has the class 'dog'"):
        from_export(tmp_path / "out", {"classes": ["cat"]}).prepare_data()


def test_a_table_of_features_is_exported_with_no_shards(tmp_path):
    rows = "".join(f"{n * 1.5 if n % 7 else ''},{'xyz'[n % 3]},{'ab'[n % 2]}\n" for n in range(40))
    (table := tmp_path / "t.csv").write_text(f"size,kind,y\n{rows}")
    source = {"name": "table", "root": table, "features": ["size", "kind"], "label": "y"}
    assert_round_trip(source, tmp_path / "out", pipeline="auto")
    assert manifest(tmp_path / "out")["shards"] == []


def test_a_tables_text_is_exported_once(tmp_path):
    (table := tmp_path / "t.csv").write_text("words,y\n" + "".join(f"note {n:02d},{'ab'[n % 2]}\n" for n in range(20)))
    source = {"name": "table", "root": table, "text": "words", "label": "y"}
    assert_round_trip(source, tmp_path / "out", pipeline="auto")
    assert b"".join(files_in(tmp_path / "out").values()).count(b"note 07") == 1


def letters(text):
    return [ord(letter) % 90 + 1 for letter in text]


@pytest.mark.parametrize("tokens", [False, True])
def test_lines_are_exported_as_text_or_as_tokens(tmp_path, tokens):
    (file := tmp_path / "t.tsv").write_text("".join(f"{'ab'[n % 2]}\tligne é{'x' * (n % 9)}\n" for n in range(40)))
    pipeline = Pipeline(fixed=[Tokenize(letters)] * tokens)
    both = {"group_by_length": tokens}
    assert_round_trip({"name": "lines", "root": file}, tmp_path / "out", pipeline=pipeline, both=both)


@pytest.mark.slow
def test_more_lines_than_one_block_are_exported_with_their_splits(tmp_path):
    (file := tmp_path / "t.tsv").write_text("".join(f"{'ab'[n % 2]}\tline {n}\n" for n in range(140_000)))
    original = module({"name": "lines", "root": file}, pipeline="auto", split={"train": 300, "val": 50, "test": 0})
    original.export(tmp_path / "out")
    assert_equal(everything(from_export(tmp_path / "out")), everything(original))


def test_a_stream_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="stream has no list of samples"):
        LazyDataModule(ChainDataset([])).export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_shards_are_whole_runs_of_one_split_and_of_bounded_size(tmp_path, monkeypatch):
    def lengths(name):
        module(Noise(700), pipeline=PLAIN, split={"val": 100, "test": 0}).export(tmp_path / name)
        return [len(np.load(tmp_path / name / table)) for _, table in manifest(tmp_path / name)["shards"]]

    monkeypatch.setattr(pack, "LEAST_BYTES", 40_000)
    assert lengths("runs") == [256, 256, 88, 100]
    monkeypatch.setattr(pack, "MOST_BYTES", 232 * 50)
    assert lengths("bounded") == [50] * 14


class TestPipeline:
    def objects(self, size=32):
        return Pipeline(fixed=[A.Resize(size, size), halve], train=[A.RandomCrop(28, 28)], eval=[A.CenterCrop(28, 28)])

    def test_python_objects_are_given_again_and_fixed_does_not_run_twice(self, few, tmp_path):
        with logged("has Python objects, so whoever trains"):
            exported = assert_round_trip(few, tmp_path / "out", {"pipeline": self.objects()}, pipeline=self.objects())
        assert exported.pipeline.fixed == []
        exported.pipeline = self.objects()
        assert exported.pipeline.fixed == []
        with pytest.raises(ConfigError, match="Give that pipeline again"):
            from_export(tmp_path / "out")

    def test_another_fixed_is_refused_with_the_difference(self, few, tmp_path):
        with quietly():
            module(few, pipeline=self.objects()).export(tmp_path / "out")
        with pytest.raises(ConfigError, match=r"fixed.Resize.height 32 -> 40.*Leave fixed out"):
            from_export(tmp_path / "out", pipeline=self.objects(40))
        with pytest.raises(ConfigError, match=r"fixed\.halve\.code changed"):
            from_export(tmp_path / "out", pipeline={"fixed": {"Resize": {"height": 32, "width": 32}, "halve": third}})

    def test_other_live_stages_run_on_the_exported_samples(self, few, tmp_path):
        module(few).export(tmp_path / "out")
        smaller = {"name": "imagenet", "size": 16, "stored_size": 32}
        expected = everything(module(few, pipeline=smaller))
        assert_equal(everything(from_export(tmp_path / "out", pipeline=smaller)), expected)
        no_fixed = from_export(tmp_path / "out", pipeline=Pipeline(eval=[A.CenterCrop(16, 16)], normalize="imagenet"))
        assert_equal(list(no_fixed.dataloader("val")), expected["val"][1])
        assert from_export(tmp_path / "out", pipeline={"normalize": None}).pipeline.normalize is None
        with pytest.raises(ConfigError, match="Name a preset too"):
            from_export(tmp_path / "out", pipeline={"size": 16})

    def test_steps_alone_are_refused_and_with_its_name_edit_the_exports_own(self, few, tmp_path):
        module(few).export(tmp_path / "out")
        edit = {"train": {"HorizontalFlip": {"p": 1}, "Blur": {}}}
        with pytest.raises(ConfigError, match=r"\+data\.pipeline\.name=exported  to edit"):
            from_export(tmp_path / "out", pipeline=edit)
        edited = from_export(tmp_path / "out", pipeline=edit | {"name": "exported"}).pipeline
        assert ([step.p for step in edited.train], len(edited.eval), edited.normalize) == ([1, 1, 0.5], 1, "imagenet")
        assert len(from_export(tmp_path / "out", pipeline=edit | {"normalize": "unit"}).pipeline.train) == 2

    def test_measured_statistics_and_the_batch_stage_are_kept(self, few, tmp_path):
        pipeline = {"name": "cifar", "size": 16, "batch": {"MixUp": {}}}
        exported = assert_round_trip(few, tmp_path / "out", pipeline=pipeline)
        assert set(exported.pipeline.normalize) == {"mean", "std"}

    def test_what_a_function_refers_to_is_not_written_out(self, few, tmp_path):
        secret = "hunter2"
        module(few, pipeline=Pipeline(fixed=[lambda sample: sample if secret else None])).export(tmp_path / "out")
        assert not any(secret.encode() in content for content in files_in(tmp_path / "out").values())

    def test_an_export_among_other_sources_is_refused(self, few, tmp_path):
        module(few).export(tmp_path / "out")
        with pytest.raises(ConfigError, match="export among several sources"):
            module({"train": {"name": "exported", "root": tmp_path / "out"}, "val": few})


def halve(sample):
    return {**sample, "image": sample["image"] // 2}


def third(sample):
    return {**sample, "image": sample["image"] // 3}


@pytest.mark.slow
def test_the_command_exports_and_the_other_commands_read_an_export(few, tmp_path):
    small = ("data.pipeline.size=28", "data.executor=0", "data.num_workers=0")
    made = lazydata("export", few, "--to", tmp_path / "out", "--json", *small)
    assert (made.status, made.json["splits"]["train"]) == (0, 12)
    assert_equal(everything(from_export(tmp_path / "out")), everything(module(few)))
    assert "--overwrite" in lazydata("export", few, "--to", tmp_path / "out", *small).err
    assert "Exported train 12" in lazydata("export", few, "--to", tmp_path / "out", "--overwrite", *small).out
    for words in (["prepare"], ["info"], ["audit"], ["preview", "--output", tmp_path / "p.png"]):
        outcome = lazydata(*words, "data/source=exported", f"data.source.root={tmp_path / 'out'}", *small[1:])
        assert outcome.status == 0, outcome.err
