"""A table whose `label` maps several columns to their types."""

import pytest
import torch
from support.annotated import write
from support.common import assert_same, noise, ready, save_image
from support.configs import from_hydra
from support.containers import Whole, served
from support.training import SaveEverywhere, quiet_trainer
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.errors import SourceError

LABELS = {"price": "regression", "species": "class", "size": "class"}
SPECIES, SIZES = ["cat"] * 3 + ["dog"], "SML"


@pytest.fixture(params=["image", "features"])
def table(request, tmp_path):
    """Row n has the price n. A table of images is scanned in memory, and one of features to disk."""
    for number in range(12):
        save_image(tmp_path / f"{number}.png", noise(number, 8, 8))
    rows = [f"{n}.png,{n},{n},{SPECIES[n % 4]},{SIZES[n % 3]}\n" for n in range(12)]
    root = write(tmp_path / "t.csv", "path,x,price,species,size\n" + "".join(rows))
    inputs = {"image": "path"} if request.param == "image" else {"features": ["x"]}
    return {"name": "table", "root": root, "label": LABELS, **inputs}


def named(dm, label):
    classes = dm.label_classes
    return float(label["price"]), classes["species"][label["species"]], classes["size"][label["size"]]


def test_batches_items_and_exports_have_a_dict_of_labels(table, tmp_path):
    dm = served(table, as_dict=False, shuffle=False, batch_size=12)
    ((_, labels),) = batches = list(dm.train_dataloader())
    assert [(name, one.dtype) for name, one in labels.items()] == [
        ("price", torch.float32), ("species", torch.int64), ("size", torch.int64),
    ]  # fmt: skip
    assert dm.label_classes == {"price": [], "species": ["cat", "dog"], "size": ["L", "M", "S"]}
    assert [named(dm, label) for _, label in dm.dataset("train")] == [
        (n, SPECIES[n % 4], SIZES[n % 3]) for n in range(12)
    ]
    assert [dm.fields[f"label.{name}"].categories for name in LABELS] == [None, 2, 3]
    assert_same(next(iter(served(table, shuffle=False, batch_size=12).train_dataloader()))["label"], labels)
    dm.export(tmp_path / "out")
    again = ready({"name": "exported", "root": tmp_path / "out"}, pipeline="auto", shuffle=False, batch_size=12)
    assert again.label_classes == dm.label_classes
    assert_same(list(again.train_dataloader()), batches)


def test_the_first_label_with_classes_is_the_one_that_splits_and_samplers_go_by(table):
    options = {"split": {"val": 4, "test": 0}, "balance": "classes", "samples_per_epoch": 40, "batch_size": 40}
    dm = served(table | {"classes": ["dog", "cat"]}, **options)
    assert (dm.classes, dm.num_classes, sorted(dm.labels("val"))) == (["dog", "cat"], 2, [0, 1, 1, 1])
    assert next(iter(dm.train_dataloader()))["label"]["species"].sum() == 20
    dm = served(table | {"label": {"size": ["S", "M", "L"], "species": ["dog", "cat"]}})
    assert (dm.classes, dm.label_classes["species"]) == (["S", "M", "L"], ["dog", "cat"])


def test_a_row_with_some_labels_trains_and_one_with_none_is_left_for_predict(table):
    write(table["root"], "path,x,price,species,size\n0.png,0,1,cat,S\n1.png,1,2,,S\n2.png,2,,,\n")
    with pytest.raises(SourceError, match="species is empty in 1 row"):
        served(table)
    dm = served(table, accept="missing_labels")
    assert [item["label"]["species"] for item in dm.dataset("train")] == [0, -1]
    assert [[name for name in item if "label" in name] for item in dm.dataset("predict")] == [[]]


def test_the_classes_of_any_label_that_are_spelt_alike_are_refused(table):
    write(table["root"], "path,x,price,species,size\n0.png,0,1,cat,big\n1.png,1,2,dog,Big\n")
    with pytest.raises(SourceError, match="size has 'Big' and 'big'"):
        served(table)


@pytest.mark.filterwarnings("ignore:Both train and val")
def test_joined_tables_match_the_classes_of_every_label_by_name(table, tmp_path):
    val = table | {"root": write(tmp_path / "val.csv", "path,x,price,species,size\n0.png,0,5,dog,S\n")}
    dm = served({"train": table, "val": val, "predict": val | {"label": None}}, split=None)
    assert named(dm, dm.dataset("val")[0]["label"]) == (5, "dog", "S")
    assert "label" not in dm.dataset("predict")[0]
    with pytest.raises(LazyDataError, match="differ in their named labels"):
        served([table, val | {"label": "species"}])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Total length")
@pytest.mark.parametrize("table", ["features"], indirect=True)
def test_a_run_resumes_unless_the_classes_of_a_label_have_changed(table, tmp_path):
    def fit(**options):
        trainer = quiet_trainer(max_epochs=1, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
        trainer.fit(model := Whole(), served(table, batch_size=4), **options)
        return model.steps["train"]

    assert fit()[1:] == fit(ckpt_path=tmp_path / "batch-1.ckpt")
    write(table["root"], table["root"].read_text().replace(",L", ",XL"))
    with pytest.raises(LazyDataError, match="classes of size"):
        fit(ckpt_path=tmp_path / "batch-1.ckpt")


@pytest.mark.parametrize("table", ["image"], indirect=True)
def test_hydra_names_the_labels_and_mixing_is_refused(table, tmp_path):
    source = ["data/source=table", f"data.source.root={table['root']}", "data.source.image=path"]
    dm = from_hydra(tmp_path, *source, "data.source.label={species:class,price:regression}")
    assert list(dm.dataset("train")[0][1]) == ["species", "price"]
    with pytest.raises(LazyDataError, match="only one of several labels would be mixed"):
        list(served(table, pipeline=Pipeline(batch=[v2.MixUp()])).train_dataloader())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": {"species": "classes"}}, "data.source.label.species cannot be 'classes'"),
        ({"label": {}}, "data.source.label is empty"),
        ({"label": {"species": "class", "cost": "regression"}}, "no column 'cost'"),
        ({"label": {"species": "class", "size": "regression"}}, r"row 2: size is 'S'.*data.source.label.size=class"),
        ({"label": {"species": "class", "size": ["S", "M"]}}, "'L', which data.source.label.size lacks"),
        ({"label_type": "class"}, "leave out label_type"),
        ({"label": {"price": "regression"}, "classes": ["a"]}, "data.source.classes is for the first label"),
        ({"features": ["price"]}, "which is the label"),
    ],
)
def test_a_wrong_label_is_named(table, options, message):
    with pytest.raises(LazyDataError, match=message):
        served(table | options)
