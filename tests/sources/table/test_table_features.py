import csv
import json
import runpy
import sys
import tracemalloc

import lightning
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from support.annotated import write
from support.common import REPOSITORY, assert_same, no_warning, noise, save_image
from support.training import our_warnings, quiet_trainer

from lightning_lazydata import LazyDataModule, Pipeline, Tokenize
from lightning_lazydata.batching import encoding
from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.sources import Table
from lightning_lazydata.sources.table import file, scanner

# In train, size has the mean 3 and the deviation 2. The other rows would move both, and add a colour.
TABLE = """id,size,colour,kind,part
a,1,red,cat,train
b,5,blue,dog,train
c,NA,,cat,train
d,103,amber,dog,val
e,,red,cat,val
"""
VAL = [[103, 0], [3, 2]]
NAN = float("nan")


def source(folder, text=TABLE, file="t.csv", /, **options):
    (folder / file).write_text(text)
    defaults = {"features": ["size", "colour"], "label": "kind", "split": "part"}
    return {"name": "table", "root": str(folder / file), **defaults, **options}


def features(dm, split):
    batches = [batch if isinstance(batch, torch.Tensor) else batch[0] for batch in dm.dataloader(split)]
    return torch.cat(batches).tolist()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(file, "CHUNK_ROWS", 100)
    monkeypatch.setattr(lazy_columns, "BLOCK", 256)
    monkeypatch.setattr(scanner, "MOST_HASHES_SORTED", 512)
    monkeypatch.setattr(encoding, "CELLS_AT_ONCE", 512)


@pytest.mark.parametrize(
    ("options", "train", "val"),
    [
        ({}, [[1, 2], [5, 1], [3, 0]], VAL),
        ({"standardize": True}, [[-1, 2], [1, 1], [0, 0]], [[50, 0], [0, 2]]),
        ({"standardize": True, "missing": -9}, [[-1, 2], [1, 1], [-9, 0]], [[50, 0], [-9, 2]]),
        ({"missing": "keep"}, [[1, 2], [5, 1], [NAN, 0]], [[103, 0], [NAN, 2]]),
        ({"categorical": ["size"]}, [[1, 2], [2, 1], [0, 0]], [[0, 0], [0, 2]]),
    ],
)
def test_codes_gaps_and_statistics_come_from_the_training_split_alone(tmp_path, options, train, val):
    dm = LazyDataModule(source(tmp_path, **options))
    np.testing.assert_array_equal(features(dm, "train"), train)
    np.testing.assert_array_equal(features(dm, "val"), val)


def test_fields_size_a_model_and_batches_are_features_and_labels(tmp_path):
    dm = LazyDataModule(source(tmp_path, key="id"))
    field = dm.fields["features"]
    assert (field.shape, field.dtype, field.categories, dm.classes) == ((2,), torch.float32, (0, 3), ["cat", "dog"])
    assert_same(next(iter(dm.val_dataloader())), (torch.tensor(VAL).float(), torch.tensor([1, 0])))
    assert dm.keys("val") == ["d", "e"]
    assert_same(dm.dataset("val")[0], (torch.tensor([103.0, 0]), 1))


def test_features_alone_need_no_shards_no_loop_over_rows_and_one_conversion(tmp_path, monkeypatch):
    given = source(tmp_path)
    monkeypatch.setattr("lightning_lazydata.sources.table.file.file_version", lambda path: 1)
    LazyDataModule(given).prepare_data()
    monkeypatch.setattr(file.TableFile, "chunks", None)
    loader = LazyDataModule(given).val_dataloader()
    monkeypatch.setattr(Table, "read", None)
    assert (next(iter(loader))[0].tolist(), loader.num_workers) == (VAL, 0)
    assert not list((tmp_path / "cache").rglob("shards"))


def test_an_edited_table_is_converted_again(tmp_path):
    assert features(LazyDataModule(source(tmp_path)), "val") == VAL
    assert features(LazyDataModule(source(tmp_path, TABLE.replace("103", "104"))), "val")[0] == [104, 0]


def generated(folder, count, **options):
    rows = (f"{n},{n + 0.5},{f'c{n % 7}' if n > count // 2 else ''},k{n % 3},text {n}" for n in range(count))
    return source(folder, "\n".join(["id,size,colour,kind,note", *rows]), split=None, **options)


@pytest.mark.slow
def test_workers_live_steps_and_chunks_change_no_batch(tmp_path, request):
    def batches(**arguments):
        given = generated(tmp_path, 1000, standardize=True, key="id", group="id")
        return list(LazyDataModule(given, as_dict=True, batch_size=200, **arguments).train_dataloader())

    expected = batches()
    assert len({row for batch in expected for row in batch["index"].tolist()}) == 800
    for batch in expected:
        rows = batch["index"]
        assert_same(batch["label"], rows % 3)
        assert_same(batch["features"][:, 1].long(), (rows % 7 + 1) * (rows > 500))
    assert_same(batches(num_workers=2), expected)
    assert_same(batches(pipeline=Pipeline(train=[lambda sample: sample])), expected)
    request.getfixturevalue("small_chunks")
    torch.testing.assert_close(batches(cache_dir=tmp_path / "other"), expected)


@pytest.mark.usefixtures("small_chunks")
def test_a_label_for_regression_and_a_repeated_key_are_followed_across_chunks(tmp_path):
    dm = LazyDataModule(generated(tmp_path, 1500, features=["colour"], label="size"))
    assert (dm.classes, dm.labels()) == ([], [n + 0.5 for n in range(1500)])
    given = generated(tmp_path, 1500, key="id")
    with open(given["root"], "a") as file:
        file.write("\n7,1,c1,k1,again")
    with pytest.raises(SourceError, match="rows 9 and 1502: both are '7'"):
        LazyDataModule(given).prepare_data()


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
def test_converting_takes_no_more_memory_for_more_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.sources.derived_files.READ_BYTES", 4096)

    def peak(count):
        options = generated(tmp_path, count, features=["id", "colour"], label="size", text="note", key="id")
        table = Table(**{name: value for name, value in options.items() if name != "name"})
        tracemalloc.start()
        try:
            assert len(table.scan()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(500)
    # A Python string for each cell would take 200 bytes a row.
    assert peak(16_000) - peak(2000) < 14_000 * 4


class Echo(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        return self.weight * batch[0].sum()

    def predict_step(self, batch):
        return batch.tolist()


@pytest.mark.slow
def test_a_checkpoint_scores_other_rows_with_the_training_codes(tmp_path):
    trainer, checkpoint = quiet_trainer(max_epochs=1, limit_val_batches=0), tmp_path / "a.ckpt"
    trainer.fit(Echo(), LazyDataModule(source(tmp_path, standardize=True)))
    trainer.save_checkpoint(checkpoint)
    saved = torch.load(checkpoint, weights_only=True)["LazyDataModule"]["features"]
    assert (saved["categories"], saved["mean"][0], saved["std"][0]) == ({"colour": ["blue", "red"]}, 3, 2)

    def scored(text, ckpt_path=checkpoint, **options):
        given = source(tmp_path, text, "new.csv", label=None, split=None, **options)
        return quiet_trainer().predict(Echo(), LazyDataModule(given), ckpt_path=ckpt_path)[0]

    assert scored("colour,size\nred,7\nazure,\nblue,3") == [[2, 2], [0, 0], [0, 1]]
    assert scored("colour,size\nNA,7") == [[2, 0]]
    with pytest.raises(ConfigError, match="trained on the features size, colour, but the data has colour, size"):
        scored("colour,size\nred,7", features=["colour", "size"])
    with pytest.raises(SourceError, match="colour held categories in training"):
        scored("colour,size\n12,7")
    with pytest.raises(SourceError, match="size held numbers in training"):
        scored("colour,size\nred,big")
    with pytest.raises(ConfigError, match="No fit is known"):
        scored("colour,size\nred,7", None)
    other = source(tmp_path, "colour,size\nred,7", "new.csv", label=None, split=None)
    with pytest.raises(ConfigError, match="fitted on the training split, and there is none"):
        LazyDataModule({"predict": other}).predict_dataloader()
    assert features(LazyDataModule.load_from_checkpoint(checkpoint, source={"predict": other}), "predict") == [[2, 2]]


def test_a_table_for_each_split_shares_the_codes_of_train(tmp_path):
    def module(text, **options):
        test = source(tmp_path, text, "test.csv", label=None, split=None, **options)
        train = source(tmp_path, TABLE.partition("d,103")[0], split=None)
        return LazyDataModule({"train": train, "predict": test}, split={"val": 0})

    assert features(module("size,colour\n,red\n2,azure"), "predict") == [[3, 2], [2, 0]]
    assert features(module("size,colour\n2,"), "predict") == [[2, 0]]
    assert not list((tmp_path / "cache").rglob("shards"))
    with pytest.raises(SourceError, match="differ in their features"):
        module("size,colour\n2,red", features=["colour", "size"]).prepare_data()
    with pytest.raises(SourceError, match="colour holds numbers in one source"):
        module("size,colour\n2,3").prepare_data()


def test_features_and_text_ride_beside_images(tmp_path):
    for number, name in enumerate("abcde"):
        save_image(tmp_path / f"{name}.png", noise(number, 8, 8))
    given = source(tmp_path, image="{id}.png")
    (images, values), labels = next(iter(LazyDataModule(given, pipeline="plain").val_dataloader()))
    assert (values.tolist(), labels.tolist()) == (VAL, [1, 0])
    torch.testing.assert_close(images[0], torch.from_numpy(noise(3, 8, 8)).permute(2, 0, 1) / 255)
    for table, texts in ((TABLE, ["amber", "red"]), (TABLE.replace("amber", "ochre"), ["ochre", "red"])):
        dm = LazyDataModule(source(tmp_path, table, image="{id}.png", text="colour"), pipeline="plain", as_dict=True)
        assert next(iter(dm.val_dataloader()))["text"] == texts


def test_live_steps_get_finished_features_when_they_are_only_tried_too(tmp_path):
    def one_hot(sample):
        size, colour = sample["features"]
        return {**sample, "features": np.float32([int(size), *np.eye(3)[int(colour)]])}

    for number, name in enumerate("abcde"):
        save_image(tmp_path / f"{name}.png", noise(number, 8, 8))
    pipeline = Pipeline(train=[one_hot], eval=[one_hot], normalize="dataset")
    dm = LazyDataModule(source(tmp_path, image="{id}.png"), pipeline=pipeline, executor=0)
    with our_warnings() as messages:
        dm.preview()
        dm.setup()
    assert not messages
    assert next(iter(dm.val_dataloader()))[0][1].tolist() == [[103, 1, 0, 0], [3, 0, 0, 1]]
    # The checkpoint comes after the trial, and these rows have more colours than it does.
    given = source(tmp_path, label=None, split=None)
    new = LazyDataModule({"predict": given}, pipeline=Pipeline(eval=[one_hot]))
    with our_warnings() as messages:
        new.setup()
    new.load_state_dict(dm.state_dict())
    assert (messages, features(new, "predict")[0]) == ([], [1, 0, 0, 1])


def test_normalize_dataset_points_to_standardize(tmp_path):
    with pytest.raises(ConfigError, match=r"measures images.*standardize=true"):
        LazyDataModule(source(tmp_path), pipeline=Pipeline(normalize="dataset")).train_dataloader()


def test_text_is_read_in_place_or_tokenized_into_the_cache(tmp_path):
    text = 'note,kind,part\n"a, ""b""\nç",cat,val\nNA,dog,val\nx,cat,train\ny,dog,train\n'
    given = source(tmp_path, text, features=[], text="note")
    batch = next(iter(LazyDataModule(given).val_dataloader()))
    assert (batch["text"], batch["label"].tolist()) == (['a, "b"\nç', "NA"], [0, 1])
    assert not list((tmp_path / "cache").rglob("shards"))
    pipeline = Pipeline(fixed=[Tokenize(lambda text: list(map(ord, text[:3])))])
    for table, second in ((text, [78, 65, 0]), (text.replace("NA", "NB"), [78, 66, 0])):
        dm = LazyDataModule(source(tmp_path, table, features=[], text="note"), pipeline=pipeline, executor=0)
        assert next(iter(dm.val_dataloader()))["input_ids"].tolist() == [[97, 44, 32], second]
    assert list((tmp_path / "cache").rglob("shards"))


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_typed_formats_give_the_same_features_and_a_list_gives_several(tmp_path, form):
    rows = list(csv.DictReader(TABLE.splitlines()))
    for row in rows:
        size = float(row["size"]) if row["size"].isdigit() else None
        row |= {"size": size, "colour": row["colour"] or None, "pair": size and [size, -size]}
    given = source(tmp_path, "\n".join(map(json.dumps, rows)), f"t.{form}", features=["size", "colour", "pair"])
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), given["root"])
    assert features(LazyDataModule(given), "val") == [[103, 0, 103, -103], [3, 2, 3, -3]]


def test_large_numbers_constants_and_decimal_commas_standardize_exactly(tmp_path):
    text = "time;same;half;zip\n1700000001;0,1;0,5;7\n1700000003;0,1;1,5;7.0\n1700000002;0,1;1;NA\n"
    options = {"features": ["time", "same", "half", "zip"], "categorical": ["zip"], "label": None, "split": None}
    dm = LazyDataModule(source(tmp_path, text, standardize=True, **options), split={"val": 0, "test": 0})
    z = 1.5**0.5
    np.testing.assert_allclose(features(dm, "train"), [[-z, 0, -z, 1], [z, 0, z, 1], [0, 0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE.replace("103", "1O3"), {}, "row 5: size is '1O3'. Write a plain number.*categorical"),
        (TABLE.replace("103", "inf"), {}, "row 5: size is 'inf'"),
        (TABLE.replace("amber", "7"), {}, "row 5: colour is '7'. Other rows have text"),
        ('size,colour,kind,part\n"1,250",red,a,train\n"2,500",red,a,train', {}, "row 2: size is '1,250'"),
        ("size;colour;kind;part\n39,1;red;a;train\n3.750;red;a;train", {}, "row 3: size is '3.750'.*one decimal mark"),
        ("size,colour,kind,part\n", {}, "no rows below its header"),
        (TABLE, {"features": ["sise"]}, "data.source.features:.*Did you mean 'size'"),
        (TABLE, {"features": ["size", "kind"]}, "'kind', which is the label"),
        (TABLE, {"features": ["size", "size"]}, "twice"),
        (TABLE, {"categorical": ["id"]}, "categorical has 'id', which data.source.features lacks"),
        (TABLE, {"missing": "median"}, "Give mean, keep, or a number"),
    ],
)
def test_what_could_be_misread_is_named(tmp_path, text, options, message):
    with pytest.raises((SourceError, ConfigError), match=message):
        LazyDataModule(source(tmp_path, text, **options)).prepare_data()


def test_each_of_many_categories_has_its_own_code(tmp_path):
    rows = [f"c{n:04d},{'train' if n < 3000 else 'val'}" for n in range(4000)]
    dm = LazyDataModule(source(tmp_path, "\n".join(["colour,part", *rows]), features=["colour"], label=None))
    assert (features(dm, "train"), features(dm, "val")) == ([[n + 1] for n in range(3000)], [[0]] * 1000)


def test_a_row_of_any_length_is_read_whole(tmp_path):
    dm = LazyDataModule(source(tmp_path, TABLE.replace("amber", "a" * 5_000_000)))
    assert features(dm, "train") == features(LazyDataModule(source(tmp_path, TABLE)), "train")


def test_a_column_of_ids_is_refused_as_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_CATEGORIES", 2)
    with pytest.raises(SourceError, match="id has over 2 categories"):
        LazyDataModule(source(tmp_path, features=["id"])).train_dataloader()


@pytest.mark.integration
def test_the_example_learns_the_penguins(real_data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["features.py", str(real_data / "tables/penguins.csv"), "--epochs", "5"])
    runpy.run_path(str(REPOSITORY / "examples/features.py"), run_name="__main__")
    assert float(capsys.readouterr().out.rpartition("accuracy ")[2].strip("%\n")) > 90


def test_categories_spelt_alike_are_refused(tmp_path):
    path = write(tmp_path / "t.csv", "sex,blood\nMale,A+\nmale,A-\nmale.,a\nfemale,A\n")
    with pytest.raises(SourceError, match=r"sex has 'Male' and 'male' and 'male\.'"):
        Table(path, features=["sex"]).scan()
    with no_warning():
        Table(path, features=["sex", "blood"], categorical=["sex"]).scan()
