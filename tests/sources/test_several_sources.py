import zipfile

import hydra
import numpy as np
import pytest
from support import annotated, containers
from support.common import code_blocks, draw_photos, module, ready
from support.containers import as_plain, column, pixels, served
from support.training import Recorder, quiet_trainer

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError

IMAGES = pixels(6)


def arrays(labels, **options):
    return {"name": "arrays", "image": IMAGES[: len(labels)], "label": np.array(labels), **options}


def names(dm, split=None):
    return [dm.classes[label] for label in dm.labels(split)]


def test_a_list_is_joined_end_to_end_with_classes_matched_by_name(tmp_path):
    folder = draw_photos(tmp_path / "a", {"dog": 2, "fox": 1})
    dm = served([folder, arrays([0, 1, 0], classes=["fox", "cat"])], storage="memmap")
    assert dm.classes == ["cat", "dog", "fox"]
    assert names(dm) == ["dog", "dog", "fox", "fox", "cat", "fox"]
    assert [int(label) for label in column(dm, "label")] == [1, 1, 2, 2, 0, 2]
    np.testing.assert_array_equal(column(dm, "image")[3:], IMAGES[:3])


def test_every_kind_of_container_joins_and_keeps_its_own_samples(tmp_path):
    sources = []
    for number, name in enumerate(("hdf5", "npz", "lmdb", "webdataset", "dataset")):
        (root := tmp_path / name).mkdir()
        sources.append(getattr(containers, f"write_{name}")(root, edited=number))
    dm = served(sources, storage="memmap")
    assert len(set(dm.keys())) == 100
    np.testing.assert_array_equal(
        column(dm, "image"), [image for one in sources for image in column(served(one), "image")]
    )


def test_parts_with_the_same_file_names_keep_their_samples_apart(tmp_path):
    folders = [draw_photos(tmp_path / str(seed), {"cat": 1}, seed) for seed in range(2)]
    dm = served(folders, storage="memmap")
    assert dm.keys() == ["cat/cat_000.jpg", "1:cat/cat_000.jpg"]
    np.testing.assert_array_equal(column(dm, "image"), [column(served(folder), "image")[0] for folder in folders])


def test_an_agreed_order_is_kept_and_numbers_sort_as_numbers():
    assert served([arrays(["a", "b"], classes=["b", "a"]), arrays(["a"])]).classes == ["b", "a"]
    assert served([arrays(["10", "2"]), arrays(["1"])]).classes == ["1", "2", "10"]


def test_multi_label_rows_and_boxes_are_matched_by_name(tmp_path):
    dm = served([arrays([[1, 0]], classes=["b", "c"]), arrays([[1, 0]], classes=["c", "a"])])
    assert (dm.classes, dm.labels()) == (["a", "b", "c"], [[0, 1, 0], [0, 0, 1]])
    voc = annotated.write_voc(tmp_path / "voc", 4)
    yolo = annotated.write_yolo(tmp_path / "yolo", 4)
    (tmp_path / "yolo" / "data.yaml").write_text("names: [fox, ant, cat]")
    dm = served([voc, yolo])
    assert dm.classes == ["background", "ant", "cat", "dog", "fox"]
    found = [[dm.classes[label] for label in labels] for labels in column(dm, "labels")]
    assert found == [["cat"], ["dog", "fox"], [], ["cat"], ["fox"], ["ant", "cat"], [], ["fox"]]


def test_val_with_fewer_classes_takes_the_ids_of_train_and_a_missing_test_is_not_carved():
    dm = served({"train": arrays(list("abcabc")), "val": arrays(["c"])}, split=None, accept="copies")
    assert (dm.labels("val"), len(dm.keys("train"))) == ([2], 6)
    with pytest.raises(ConfigError, match="There is no test split"):
        dm.test_dataloader()


def test_groups_in_one_part_do_not_tie_the_equal_keys_of_others():
    grouped = arrays([0, 1], group=np.array([5, 6]))
    dm = served({"train": [grouped, arrays([0, 1])], "val": arrays([1, 0])}, split=None, accept="copies")
    assert dm.labels("val") == [1, 0]


class BySet(Recorder):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("label", batch["label"].float().mean(), batch_size=len(batch["label"]))

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.validation_step(batch, batch_idx, dataloader_idx)


def test_a_trainer_scores_each_of_several_sets_and_predicts_unlabelled_data(photos):
    source = {
        "train": photos,
        "val": {"near": arrays(["fox"] * 3), "far": [arrays(["cat"]), arrays(["dog"] * 3)]},
        "test": {"a": arrays(["dog"]), "b": arrays(["cat", "cat"])},
        "predict": {"name": "arrays", "image": IMAGES},
    }
    dm, model, trainer = module(source, as_dict=True), BySet(), quiet_trainer(max_epochs=1)
    trainer.fit(model, dm)
    assert [trainer.callback_metrics[f"label/dataloader_idx_{number}"] for number in range(2)] == [2, 0.75]
    assert trainer.test(model, dm, verbose=False) == [{"label/dataloader_idx_0": 1}, {"label/dataloader_idx_1": 0}]
    assert [dm.keys()[row] for row in trainer.predict(model, dm)[0]] == list("012345")
    assert names(dm, "val/far") == ["cat", "dog", "dog", "dog"]
    with pytest.raises(ConfigError, match="one of: val/near, val/far"):
        dm.keys("val")


def test_the_documented_yaml_composes_with_the_empty_source_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, folder in enumerate(("2023", "2024", "studio", "field")):
        draw_photos(tmp_path / "data" / folder, {"cat": 2, "dog": 1}, seed)
    (tmp_path / "main.yaml").write_text(code_blocks("docs/hydra.md", "yaml")[3])
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        dm = hydra.utils.instantiate(hydra.compose("main").data)
    assert [len(dm.keys(split)) for split in ("train", "val/studio", "val/field")] == [6, 3, 3]


def test_the_documented_source_and_storage_serve_what_the_built_in_ones_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    containers.write_zip(tmp_path)
    exec("\n".join(code_blocks("docs/extending.md")), page := {"__name__": "page"})
    zipfile.ZipFile("photos.zip").extractall("photos")
    built_in = ready("photos", pipeline="auto", batch_size=64)
    assert as_plain(list(page["dm"].train_dataloader())) == as_plain(list(built_in.train_dataloader()))
    assert list((tmp_path / "cache").rglob("*.npz"))


@pytest.mark.slow
def test_the_documented_command_lines_compose(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    containers.write_zip(tmp_path)
    containers.write_lmdb(tmp_path)
    own = code_blocks("docs/extending.md", "sh")[0].replace("mine.", "support.containers.").split()[2:]
    for overrides in (own, ["data/source=lmdb", "data.source.root=db", "data.source.image='image-{index:01d}'"]):
        with hydra.initialize_config_module("lightning_lazydata.conf", version_base=None):
            dm = hydra.utils.instantiate(hydra.compose("data/lazy", overrides).data, num_workers=0)
        assert len(dm.dataset("train")) == 16
    assert list((tmp_path / "cache").rglob("*.npz"))


def with_masks(classes):
    return {"name": "arrays", "image": IMAGES, "mask": IMAGES[..., 0] % 2, "classes": classes}


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], ConfigError, "empty list"),
        ({}, ConfigError, "data.source is empty"),
        ({"train": "a", "valid": "b"}, ConfigError, "Did you mean 'val'"),
        ({"train": arrays([0]), "val": {"far": "absent"}}, MissingFileError, r"data.source.val.far.root: .*absent"),
        ([arrays([0]), arrays([0], channels="x")], ConfigError, r"data.source.1.channels cannot be 'x'"),
        ({"train": arrays(["a"]), "test": arrays(["b"])}, SourceError, r"source.test has the class 'b', which train"),
        ([arrays([0]), arrays([0.5])], SourceError, "differ in the kind or shape of 'label'"),
        ([with_masks(["a", "b"]), with_masks(["b", "a"])], SourceError, "numbers the classes of its masks differently"),
        ([arrays([0]), {"name": "arrays", "image": IMAGES[:0]}], SourceError, r"data.source.1 .* has no samples"),
    ],
)
def test_sources_that_cannot_be_joined_name_the_one_at_fault(source, error, message):
    with pytest.raises(error, match=message):
        served(source)
