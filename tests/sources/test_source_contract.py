"""What every source promises. A new source gets a line in WRITERS."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import hydra
import pytest
from omegaconf import OmegaConf
from support import annotated, containers, dense, stacks, texts
from support.common import noise, save_image
from support.containers import Whole, as_plain, items_of, snapshot
from support.training import SaveEverywhere, quiet_trainer

from lightning_lazydata import config
from lightning_lazydata.sources import Index, Source
from lightning_lazydata.sources.registry import SOURCES
from lightning_lazydata.storage.parse import STORAGES

pytestmark = [pytest.mark.usefixtures("settled"), pytest.mark.filterwarnings("ignore:With this storage, each patch")]

WRITERS = {
    "image_folder": containers.write_image_folder,
    "video": stacks.write_videos,
    "table": annotated.write_table,
    "segmentation": annotated.write_segmentation,
    "pairs": dense.write_pairs,
    "coco": annotated.write_coco,
    "coco-masks": annotated.write_coco_masks,
    "voc": annotated.write_voc,
    "yolo": annotated.write_yolo,
    "labelme": annotated.write_labelme,
    "table-rle": annotated.write_run_lengths,
    "arrays": containers.write_hdf5,
    "arrays-npz": containers.write_npz,
    "lmdb": containers.write_lmdb,
    "webdataset": containers.write_webdataset,
    "lines": texts.write_lines,
    "dataset": containers.write_dataset,
    "own": containers.write_zip,
}
# Their preset, plain, has no size to set.
UNSIZED = ("arrays", "dataset", "lines")
# A stream has no index, and an export no cache. Each has a suite of its own.
APART = ("stream", "exported")


class Case:
    """A source's data, and its config as Hydra composes it from the shipped groups."""

    def __init__(self, name, root):
        root.mkdir()
        self.root, self._write = root, WRITERS[name]
        self._options = self._write(root)
        self._group = self._options.get("name", "splits")
        self.config = None

    def module(self, **arguments):
        if self.config is None:
            with hydra.initialize_config_module("lightning_lazydata.conf", version_base=None):
                self.config = hydra.compose("data/lazy", [f"data/source={self._group}"]).data
            # The shipped config must already list each option, and a user's own class starts from an empty one.
            OmegaConf.set_struct(self.config.source, self._group != "splits")
            for option, value in self._options.items():
                self.config.source[option] = value
            self.config.pipeline.size = None if self._group in UNSIZED else 28
            if self._group == "lines":
                # Something for the cache to hold.
                tokenize = {"Tokenize": {"tokenizer": {"_target_": "support.texts.letters", "_partial_": True}}}
                self.config.pipeline = {"fixed": tokenize}
        partial = hydra.utils.instantiate(self.config, _partial_=True)
        return partial(**({"batch_size": 4, "num_workers": 0} | arguments))

    def ready(self, **arguments):
        dm = self.module(**arguments)
        dm.prepare_data()
        dm.setup("fit")
        return dm

    def edit_one_image(self):
        if files := list(self.root.rglob("000.png")):
            save_image(next(file for file in files if "masks" not in file.parts), noise(99))
        else:
            self._write(self.root, edited=0)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {(name, use): Case(name, folder / f"{name}-{use}") for name in WRITERS for use in ("kept", "edited")}


@pytest.fixture(params=WRITERS)
def case(request, cases):
    """Whatever a test does with it, the source's folder must stay as it was."""
    case = cases[request.param, "kept"]
    before = snapshot(case.root)
    yield case
    assert snapshot(case.root) == before


def batches(dm):
    return as_plain([list(dm.train_dataloader()), list(dm.dataloader("val"))])


def test_every_shipped_source_has_a_config_and_is_under_contract():
    assert set(config.shipped_names("source")) - {"splits"} == set(SOURCES) <= {*WRITERS, *APART}


@pytest.mark.slow
def test_batches_are_the_same_in_every_storage_and_with_none(case):
    expected = batches(case.ready(storage="none"))
    assert len(expected[0]) == 4
    for storage in STORAGES:
        assert batches(case.ready(storage=storage)) == expected, storage


@pytest.mark.slow
def test_forked_workers_that_read_the_source_give_the_same_batches(case):
    expected = as_plain(list(case.ready(storage="none").train_dataloader()))
    live = case.ready(storage="none", num_workers=2, multiprocessing_context="fork")
    assert as_plain(list(live.train_dataloader())) == expected
    built = case.ready(executor=2, num_workers=1, multiprocessing_context="fork")
    assert as_plain(list(built.train_dataloader())) == expected


@pytest.mark.integration
def test_a_new_process_builds_and_reads_the_same_samples(cases):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as other:
        for name in WRITERS:
            case = cases[name, "kept"]
            live = case.ready(storage="none").dataset("train")
            built = case.ready(executor=other).dataset("train")
            live.set_epoch(0)
            built.set_epoch(0)
            assert other.submit(items_of, live).result() == items_of(live), name
            assert other.submit(items_of, built).result() == items_of(live), name


def test_each_sample_is_in_one_split_and_comes_once(case):
    dm = case.ready(as_dict=True)
    loaders = dm.train_dataloader(), dm.val_dataloader(), dm.test_dataloader()
    rows = [[row for batch in loader for row in batch["index"].tolist()] for loader in loaders]
    assert [len(part) for part in rows] == [16, 2, 2]
    assert sorted(row for part in rows for row in part) == list(range(20))
    assert rows[0] != sorted(rows[0])
    assert len(set(dm.keys())) == 20
    assert dm.num_classes in (3, 4) or "target" in dm.fields


@pytest.mark.parametrize("name", WRITERS)
def test_a_second_run_rebuilds_nothing_and_an_edit_redoes_one_sample(name, cases, caplog, tmp_path):
    case = cases[name, "edited"]
    everything = {"split": {"val": 0, "test": 0}}
    before = items_of(case.ready(**everything).dataset("train"))
    shards = snapshot(next((tmp_path / "cache").glob("*/shards")))
    caplog.clear()
    case.ready(**everything)
    assert "reusing 20 samples" in caplog.messages
    assert snapshot(next((tmp_path / "cache").glob("*/shards"))) == shards

    case.edit_one_image()
    after = items_of(case.ready(**everything).dataset("train"))
    assert "reusing 19 samples; 1 changed" in caplog.text
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1
    assert after == items_of(case.ready(storage="none", **everything).dataset("train"))


def test_training_resumes_exactly_from_the_middle_of_an_epoch(case, tmp_path):
    whole, resumed = Whole(), Whole()
    quiet_trainer(max_epochs=2, callbacks=[SaveEverywhere(tmp_path, ["batch"])]).fit(whole, case.module())
    quiet_trainer(max_epochs=2).fit(resumed, case.module(), ckpt_path=tmp_path / "batch-3.ckpt")
    assert len(whole.steps["train"]) == 8
    assert resumed.steps["train"] == whole.steps["train"][3:]


def test_a_source_may_keep_a_folder_of_its_own_and_its_root_as_text(tmp_path):
    class Own(Source):
        def __init__(self, root):
            self.root, self.folder = str(root), "images"

        def scan(self):
            return Index(list("abc"))

        def read(self, row):
            return {"image": noise(ord(row["key"]))}

    (tmp_path / "held.txt").write_text("b\n")
    assert list(containers.served(Own(tmp_path), split={"val": "held.txt", "test": 0}).keys("val")) == ["b"]


def test_its_settings_can_be_logged_a_batch_seen_again_and_a_sample_excluded(case):
    dm = case.ready(as_dict=True)
    logged = json.loads(json.dumps(dm.hparams_initial))
    assert (logged["data/samples.train"], len(logged["data/fingerprint"])) == (len(dm.keys("train")), 16)
    batch, again = list(dm.train_dataloader())[1], dm.batch_at(0, 1)
    keys = again.pop("key")
    assert as_plain(again) == as_plain(batch)
    # A clip's key ends in its first frame, and only whole videos are excluded.
    whole = [key.partition("@")[0] for key in keys]
    assert set(case.module(exclude=whole).keys("train")) == set(dm.keys("train")) - set(keys)
