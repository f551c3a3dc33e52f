import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import albumentations as A
import pytest
import torch
from support.common import assert_same, draw_photos, module, ready
from torch.utils.data import DataLoader

from lightning_lazydata import Combined, LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError

SPLITS = ("train", "val", "test")


def keys_by_split(dm):
    return {split: list(dm.keys(split)) for split in SPLITS}


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def test_a_model_can_be_sized_before_setup_and_without_a_cache(tmp_path):
    dm = module(draw_photos(tmp_path / "data", {"cat": 30, "dog": 10}))
    assert (dm.classes, dm.num_classes) == (["cat", "dog"], 2)
    torch.testing.assert_close(dm.class_weights, torch.tensor([32 / (2 * 24), 32 / (2 * 8)]))
    assert {name: (field.shape, field.dtype, field.categories) for name, field in dm.fields.items()} == {
        "image": ((3, 28, 28), torch.float32, None),
        "label": ((), torch.int64, 2),
    }
    assert len(dm.keys("val")) == len(dm.labels("test")) == 4
    assert not (tmp_path / "cache").exists()


def test_fields_show_which_lengths_vary(photos):
    image = module(photos, pipeline=Pipeline(normalize=None)).fields["image"]
    assert (image.shape, image.dtype) == ((3, None, None), torch.uint8)


@pytest.mark.parametrize("split", SPLITS)
def test_keys_and_labels_are_in_evaluation_order(photos, split):
    dm = module(photos, as_dict=True)
    keys, labels, batches = dm.keys(split), dm.labels(split), list(dm.dataloader(split))
    assert list(keys) == [dm.keys()[row] for batch in batches for row in batch["index"]]
    assert list(labels) == torch.cat([batch["label"] for batch in batches]).tolist()
    assert [dm.classes[label] for label in labels] == [key.split("/")[0] for key in keys]
    assert (keys[-1], list(keys[1:3])) == (list(keys)[-1], list(keys)[1:3])


def test_index_leads_back_to_the_key_in_a_shuffled_pass(photos):
    dm = ready(photos, as_dict=True)
    images = {key: item["image"] for key, item in zip(dm.keys("train"), dm.dataset("train"), strict=True)}
    for batch in dm.train_dataloader():
        assert_same(batch["image"], torch.stack([images.pop(dm.keys()[row]) for row in batch["index"]]))
    assert not images


def test_a_dataset_works_in_torchs_own_loader(photos):
    dm = module(photos)
    assert_same(joined(DataLoader(dm.dataset("val"), 4, num_workers=1)), joined(dm.val_dataloader()))


def test_any_split_goes_through_either_stage(photos):
    def fill(value):
        return lambda sample: {**sample, "image": sample["image"][:2, :2] * 0 + value}

    dm = module(photos, pipeline=Pipeline(train=[fill(1)], eval=[fill(2)], normalize=None))
    for split in SPLITS:
        for stage, value in (("train", 1), ("eval", 2)):
            images, _ = joined(dm.dataloader(split, stage=stage))
            assert (len(images), images.unique().tolist()) == (len(dm.keys(split)), [value])


def test_a_new_pipeline_or_batch_size_holds_from_the_next_loader_on(photos):
    dm = ready(photos)
    before = dm.train_dataloader()
    dm.pipeline, dm.batch_size = Pipeline.preset("imagenet", size=16), 4
    assert next(iter(dm.train_dataloader()))[0].shape == next(iter(dm.dataloader("train")))[0].shape == (4, 3, 16, 16)
    assert next(iter(before))[0].shape == (8, 3, 28, 28)


def test_the_modules_seed_moves_no_sample_but_the_splits_seed_does(photos):
    assert keys_by_split(module(photos, seed=5)) == keys_by_split(module(photos))
    assert keys_by_split(module(photos, split={"seed": 5})) != keys_by_split(module(photos))


@pytest.mark.parametrize("split", [{}, {"train": 0.5}, {"folds": 3, "fold": 1, "test": 6}])
def test_a_saved_split_holds_when_data_is_added_and_moved(tmp_path, split):
    dm = module(draw_photos(tmp_path / "data"), split=split)
    frozen, before = dm.save_split(tmp_path / "lists"), keys_by_split(dm)
    assert (tmp_path / "lists/val.txt").read_text().splitlines() == before["val"]
    root = draw_photos(shutil.move(tmp_path / "data", tmp_path / "moved"), {"cat": 40})
    assert keys_by_split(module(root, split=split)) != before
    assert keys_by_split(module(root, split=frozen)) == before


def test_a_saved_split_freezes_what_was_carved_from_the_sources_train(tmp_path):
    for seed, split in enumerate(("train", "test")):
        draw_photos(tmp_path / "data" / split, {"cat": 10, "dog": 10}, seed)
    dm = module(tmp_path / "data", split={"seed": 3})
    assert keys_by_split(module(tmp_path / "data", split=dm.save_split(tmp_path / "lists"))) == keys_by_split(dm)


def test_one_modules_keys_can_be_anothers_split(photos):
    keys = module(photos).keys("val")
    assert module(photos, split={"test": keys}).keys("test") == keys


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda dm: dm.test_dataloader(), "There is no test split. Set data.split.test to a fraction such as 0.1"),
        (lambda dm: dm.predict_dataloader(), r"There is no predict split. Give it a source: source=\{"),
        (lambda dm: dm.keys("valid"), "no split named 'valid'. Did you mean 'val'"),
        (lambda dm: dm.dataloader("val", stage="test"), "stage cannot be 'test'. Choose from: train, eval"),
    ],
)
def test_asking_for_what_is_absent_says_how_to_get_it(photos, ask, message):
    with pytest.raises(ConfigError, match=message):
        ask(module(photos, split={"folds": 3}))


def test_saved_lists_are_replaced_only_when_asked_and_never_mixed(photos, tmp_path):
    first, second = module(photos), module(photos, split={"val": 0.2, "test": 0.1, "seed": 1})
    frozen = first.save_split(folder := tmp_path / "lists")
    assert first.save_split(folder) == frozen
    with pytest.raises(ConfigError, match=r"holds another split.*overwrite=True"):
        second.save_split(folder)
    assert keys_by_split(module(photos, split=frozen)) == keys_by_split(first)
    assert keys_by_split(module(photos, split=second.save_split(folder, overwrite=True))) == keys_by_split(second)
    module(photos, split={"test": 0}).save_split(folder, overwrite=True)
    assert sorted(file.name for file in folder.iterdir()) == ["train.txt", "val.txt"]
    with pytest.raises(ConfigError, match="is a file"):
        first.save_split(folder / "val.txt")


def test_a_key_that_a_list_cannot_hold_is_refused(tmp_path):
    root = draw_photos(tmp_path / "data", {"cat": 3})
    (root / "cat" / "cat_000.jpg").rename(root / "cat" / "two\nlines.jpg")
    with pytest.raises(ConfigError, match="has a line break"):
        module(root).save_split(tmp_path / "lists")
    assert not (tmp_path / "lists").exists()


def test_a_list_of_a_later_format_asks_for_an_upgrade(photos, tmp_path):
    (file := tmp_path / "val.txt").write_text("# lazydata split list, format 1\ncat/cat_000.jpg\n")
    assert list(module(photos, split={"val": str(file)}).keys("val")) == ["cat/cat_000.jpg"]
    file.write_text("# lazydata split list, format 2\ncat/cat_000.jpg\n")
    with pytest.raises(ConfigError, match=r"format 2, from a later release\. Upgrade"):
        module(photos, split={"val": str(file)}).keys("val")


def test_setting_an_argument_that_cannot_change_is_refused(photos):
    dm = module(photos)
    dm.batch_size, dm.num_workers, dm.note = 4, 0, "mine"
    for name, value in (("num_workers", 2), ("split", {"val": 0.5})):
        with pytest.raises(ConfigError, match=f"Setting dm.{name} would change nothing"):
            setattr(dm, name, value)
    assert dm.train_dataloader().batch_size == 4
    dm.hparams.batch_size = 8
    with pytest.raises(ConfigError, match=r"dm\.hparams\.batch_size would change nothing"):
        dm.train_dataloader()


def test_a_nan_among_the_arguments_is_no_edit_in_a_spawned_rank(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n1,a\n,b\n3,a\n4,b\n")
    source = {"name": "table", "root": tmp_path / "rows.csv", "features": ["x"], "label": "y", "missing": float("nan")}
    dm = pickle.loads(pickle.dumps(LazyDataModule(source, split={"val": 0, "test": 0}, num_workers=0)))
    assert next(iter(dm.train_dataloader()))[0].isnan().sum() == 1


@pytest.mark.parametrize("name", ["transform", "train_transforms", "target_transform"])
def test_setting_a_transform_is_refused_unless_a_subclass_owns_the_name(photos, name):
    class Own(LazyDataModule):
        def __init__(self):
            super().__init__(photos)
            setattr(self, name, None)

    with pytest.raises(ConfigError, match=rf"dm\.{name} would change nothing.*dm\.pipeline"):
        setattr(module(photos), name, A.HorizontalFlip())
    setattr(own := Own(), name, print)
    assert getattr(own, name) is print


def test_a_subclass_may_own_the_name_of_an_argument(photos):
    class Own(LazyDataModule):
        def __init__(self):
            super().__init__(photos)
            self.split = "mine"

    dm = Own()
    dm.split = "still mine"
    assert dm.split == "still mine"
    with pytest.raises(ConfigError, match="would change nothing"):
        dm.num_workers = 2


@pytest.mark.parametrize("name", ["source", "storage", "collate_fn", "worker_init_fn"])
def test_setting_an_argument_that_is_an_object_is_refused_unless_it_is_the_one_given(photos, name):
    given = {"source": photos, "storage": "memmap", "collate_fn": lambda items: items, "worker_init_fn": print}
    dm = module(**given)
    setattr(dm, name, given[name])
    with pytest.raises(ConfigError, match="would change nothing"):
        setattr(dm, name, lambda: None)


@pytest.mark.parametrize("overwrite", [False, True])
def test_data_that_is_named_as_a_list_is_never_replaced(tmp_path, overwrite):
    (folder := tmp_path / "corpus").mkdir()
    (folder / "train.txt").write_text(corpus := "".join(f"line {number}\n" for number in range(50)))
    with pytest.raises(ConfigError, match=r"train\.txt lists no key"):
        module({"name": "lines", "root": str(folder)}).save_split(folder, overwrite=overwrite)
    assert [file.read_text() for file in folder.iterdir()] == [corpus]
    with pytest.raises(ConfigError, match="cannot be written"):
        module({"name": "lines", "root": str(folder)}).save_split(folder / "train.txt" / "lists")


@pytest.mark.slow
def test_ranks_that_overwrite_together_each_find_the_new_lists(photos, tmp_path):
    def save(dm):
        together.wait(30)
        return Path(dm.save_split(tmp_path / "lists", overwrite=True)["val"]).read_text().splitlines()

    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as ranks:
        for seed in range(25):
            modules = [module(photos, split={"val": 0.3, "seed": seed}) for _ in range(4)]
            assert list(ranks.map(save, modules)) == [list(modules[0].keys("val"))] * 4


def test_printing_the_module_says_what_it_holds_and_neither_lists_nor_builds(photos, tmp_path):
    assert "not listed yet" in str(module(tmp_path / "absent"))
    dm = module(photos)
    assert dm.classes
    assert "3 classes" in str(dm) == repr(dm)
    assert not (tmp_path / "cache").exists()
    dm.keys()
    assert str(dm).startswith(
        f"LazyDataModule({photos}; 3 classes; train 48, val 6, test 6; storage memmap (raw); Pipe"
    )
    assert not list(tmp_path.glob("cache/*/shards"))


@pytest.mark.parametrize(("name", "value"), [("batch_size", 2), ("pipeline", "cifar"), ("split", {"val": 0.5})])
def test_an_edit_of_a_combined_that_would_do_nothing_is_refused(photos, name, value):
    with pytest.raises(ConfigError, match=f"Setting {name} on a Combined would change nothing"):
        setattr(Combined(one=module(photos), other=module(photos)), name, value)


def test_an_edit_of_a_pipeline_that_would_do_nothing_is_refused(photos):
    pipeline = module(photos).pipeline
    edits = [lambda: pipeline.train.append(A.Blur()), lambda: pipeline.eval.pop(), pipeline.train.reverse]
    for edit in [*edits, lambda: setattr(pipeline, "size", 48), lambda: setattr(pipeline, "train", [])]:
        with pytest.raises(ConfigError, match=r"would change nothing.* dm\.pipeline = "):
            edit()
    longer = Pipeline(train=[*pipeline.train, A.Blur()])
    assert (len(longer.train), len(pipeline.train), len(pipeline.eval)) == (3, 2, 1)
