"""The commands on data that has no images, no cache, or no list of samples."""

import gc

import numpy as np
import pytest
from support.command import lazydata
from torch.utils.data import IterableDataset

from lightning_lazydata import LazyDataModule, system
from lightning_lazydata.tools.tune import tuner


class Ticks(IterableDataset):
    def __iter__(self):
        while True:
            yield np.zeros(3, np.float32), 1


STREAM = "data/source=stream", f"data.source.dataset={{_target_:{__name__}.Ticks}}"


@pytest.fixture
def text(tmp_path):
    file = tmp_path / "messages.tsv"
    file.write_text("".join(f"{'spam' if i % 4 == 0 else 'ham'}\t{'x' * (1 + i % 9)}\n" for i in range(200)))
    return file, "data/source=lines", "data.accept=[copies]"


@pytest.fixture
def features(tmp_path):
    file = tmp_path / "birds.csv"
    file.write_text("kind,mass,isle\n" + "".join(f"{'ab'[i % 2]},{i / 3},{'xyz'[i % 3]}\n" for i in range(50)))
    return file, "data/source=table", "data.source.features=[mass,isle]", "data.source.label=kind"


def test_info_on_lines_of_text(text):
    report = lazydata("info", *text, "--json").json
    assert sum(split["classes"]["spam"] for split in report["splits"].values()) == 50
    assert report["fields"]["text"]["source"] == {"least": [1], "median": [5], "most": [9], "dtype": "text"}
    assert (report["cached_steps"], report["cache"]["state"]) == ([], "none")


def test_info_on_a_table_of_features(features):
    report = lazydata("info", *features, "--json").json
    assert report["splits"]["train"] == {"samples": 40, "classes": {"a": 20, "b": 20}}
    assert (report["fields"]["features"]["batch"]["most"], "normalize" in report["live_steps"]) == ([2], False)


def test_info_on_an_endless_stream():
    said = " ".join(lazydata("info", *STREAM).out.split())
    assert "train samples a stream" in said
    assert "features 3 float32" in said


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_prepare_says_that_such_data_needs_no_cache(text, features, options):
    for words in (text, features, STREAM):
        outcome = lazydata("prepare", *words, *options)
        assert outcome.out.startswith("There is no cache: this source is read where it lies."), outcome.err
        cache = lazydata("prepare", *words, *options, "--json").json["cache"]
        assert (cache["storage"], cache["why_none"]) == ("none", "this source is read where it lies")


@pytest.mark.slow
def test_tune_tries_only_workers_where_nothing_is_cached(text, features, monkeypatch):
    monkeypatch.setattr(tuner, "TRIAL_SHARE", 0.02 / 600)
    monkeypatch.setattr(system, "usable_cpus", lambda: 1)
    for words in (text, features):
        report = lazydata("tune", *words, "--seconds", 600, "--json").json
        assert {(trial["workers"], trial["storage"]) for trial in report["trials"]} == {(0, "none"), (1, "none")}
        assert "storage" not in report["bottleneck"]


def test_tune_refuses_a_stream():
    outcome = lazydata("tune", *STREAM)
    assert outcome.status == 2
    assert "DataMonitor" in outcome.err


@pytest.mark.slow
def test_the_offsets_of_lines_are_listed_spared_in_use_and_then_cleaned(text, tmp_path):
    dm = LazyDataModule({"name": "lines", "root": text[0]}, accept="copies")
    dm.prepare_data()
    assert lazydata("cache", "clean", "--older-than", 0, "--json").json["removed"] == []
    del dm
    gc.collect()
    files = lazydata("cache", "list", *text, "--json").json["side_files"]
    assert files
    assert all(str(text[0]) in file["what"] and not file["in_use"] for file in files)
    lazydata("cache", "clean")
    lazydata("cache", "clean", tmp_path / "messages", "--older-than", 0)
    assert lazydata("cache", "list", "--json").json["side_files"] == files
    lazydata("cache", "clean", "--older-than", 0)
    assert lazydata("cache", "list").out.startswith("There is no cache")
