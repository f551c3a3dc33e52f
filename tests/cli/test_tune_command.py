import dataclasses
import itertools
import shlex
import shutil
import signal
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.command import lazydata
from support.common import module

from lightning_lazydata import Pipeline, system
from lightning_lazydata.errors import byte_size
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources import Source
from lightning_lazydata.state.listing import scan_source
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.tools.tune import timing, trials, tune_report, tuner
from lightning_lazydata.tools.tune.tune_report import Trial

SMALL = "data.pipeline.size=28", "data.batch_size=4"


def slow(sample):
    time.sleep(0.025)
    return sample


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    """Two CPUs, a scratch folder that is checked, and trials that are short however long the run may take."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(system, "usable_cpus", lambda: 2)
    monkeypatch.setattr(tuner, "TRIAL_SHARE", 0.02 / 600)
    monkeypatch.setattr(tuner, "MOST_SAMPLED", 6)
    yield
    assert not list(scratch.glob("lazydata*"))
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def speeds(monkeypatch):
    """Replaces the race of loaders by a table of speeds by (workers, storage, codec). Caches are still built."""
    table = {}

    def speed(bench, workers, batch_size, seconds):
        cache = bench.state.settings.cache
        rate = table.get((workers, tuner.name_of(cache.storage), tuner.name_of(cache.codec)), 100)
        return trials.Speed(rate.pop(0) if isinstance(rate, list) else rate, 1e-6)

    monkeypatch.setattr(trials.TrialRunner, "speed", speed)
    return table


def tune(*words):
    return lazydata("tune", *words, *SMALL, "--seconds", 600)


@pytest.mark.slow
def test_every_step_worker_count_storage_and_codec_is_measured(photos):
    report = tune(photos, "--json").json
    once, live = ([s["step"] for s in report["steps"] if s["when"] == when] for when in ("once", "each epoch"))
    assert once == ["read", "decode", "fixed.SmallestMaxSize"]
    assert live == [
        "read the cache",
        "train.RandomResizedCrop",
        "train.HorizontalFlip",
        "normalize and collate",
        "hand-over",
    ]
    assert all(step["microseconds"] > 0 for step in report["steps"])
    tried = report["trials"]
    assert {one["workers"] for one in tried} == {0, 1, 2}
    assert {one["storage"] for one in tried} == {"memmap", "hdf5", "lmdb", "pt", "webdataset", "files", "none"}
    assert {one["codec"]: one["changes_pixels"] for one in tried} == {"raw": False, "png": False, "jpeg": True}
    assert all(one["samples_per_second"] > 0 for one in tried)
    assert tried[0]["bytes"] == pytest.approx(60 * 32 * 36 * 3, rel=0.25)


def test_a_slow_first_sample_is_not_taken_for_the_usual_one(photos, monkeypatch):
    settings = module(photos).module_state.settings
    # By this clock the first sample takes 30 seconds, and the others none.
    readings = itertools.chain([0], itertools.repeat(30))
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=readings.__next__, perf_counter=time.perf_counter))
    subset = timing.time_subset(settings, scan_source(settings, Trained()), np.arange(6), 600)
    assert subset.rows == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "storage", "blamed"), [("train", "memmap", True), ("fixed", "memmap", False), ("fixed", "none", True)]
)
def test_a_slow_step_is_the_bottleneck_only_if_it_runs_every_epoch(photos, speeds, monkeypatch, stage, storage, blamed):
    monkeypatch.setattr(tuner, "MOST_SAMPLED", 2)
    # Each storage that is tried would run the slow step twenty times.
    monkeypatch.setattr(f"{tuner.__name__}._Tuner._try_formats", lambda *_: [])
    own = f"+data.pipeline.{stage}.own._target_={__name__}.slow"
    sentence = tune(photos, "data/pipeline=imagenet", own, f"data/storage={storage}", "--json").json["bottleneck"]
    assert sentence.startswith(f"The bottleneck is {stage}.own,") == blamed


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        "defaults: [{data: lazy}, _self_]\ndata: {storage: {name: hdf5, compression: lzf}}",
        "data: {pipeline: {size: 1}, batch_size: 1}",
    ],
)
def test_the_overrides_paste_as_they_are_and_those_that_change_pixels_are_marked(photos, speeds, tmp_path, config):
    (tmp_path / "config.yaml").write_text(config)
    yours = photos, "--config-dir", tmp_path, "++data.num_workers=1"
    speeds |= {(2, "hdf5", "raw"): 200, (2, "memmap", "raw"): 200, (2, "pt", "raw"): 400, (2, "memmap", "jpeg"): 800}
    *_, exact, lossy = tune(*yours).out.split("\n\n")
    assert exact.startswith("Overrides to paste (same pixels; 4.0 times as fast)")
    assert lossy.startswith("Overrides to paste (CHANGES PIXELS; 8.0 times as fast)")
    for text, expected in ((exact, ("pt", "raw")), (lossy, ("memmap", "jpeg"))):
        pasted = text.splitlines()[1].split()
        assert [shlex.quote(word) for word in pasted] == pasted
        assert "data.num_workers=2" in pasted
        cache = lazydata("info", *yours, *SMALL, *pasted, "--json").json["cache"]
        assert (cache["storage"], cache["codec"]) == expected


@pytest.mark.slow
def test_a_win_that_does_not_repeat_is_not_advised(photos, speeds):
    speeds |= {(1, "memmap", "raw"): [500, 100], (2, "lmdb", "raw"): [500, 100]}
    assert "No overrides to paste" in tune(photos, "data.num_workers=2").out


@pytest.mark.slow
def test_a_cache_beyond_the_ram_gives_way_to_one_that_fits(photos, speeds, monkeypatch):
    monkeypatch.setattr(system, "usable_memory", lambda: 180_000)
    speeds |= {(1, "none", "raw"): 10, (1, "memmap", "jpeg"): 50}
    report = tune(photos, "data.num_workers=1", "--json").json
    assert report["trials"][0]["obstacle"] == "larger than RAM"
    assert "RAM" in report["left_out"]["workers 2"]
    advised = [(advice["overrides"], advice["changes_pixels"]) for advice in report["advice"]]
    assert advised == [(["data.storage=none"], False), (["data.codec=jpeg"], True)]
    break_even = byte_size(10 * report["trials"][0]["bytes"] / 60)
    assert report["advice"][0]["reason"].endswith(f"a gain if the disk gives under {break_even}/s")


@pytest.mark.slow
def test_a_cache_beyond_the_disk_is_marked_unless_it_is_there_already(photos, speeds, monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "free_disk", lambda folder: 100_000)
    words = photos, f"data.cache_dir={tmp_path / 'own'}"
    assert tune(*words, "--json").json["trials"][0]["obstacle"] == "larger than the free disk"
    lazydata("prepare", *words, *SMALL)
    assert tune(*words, "--json").json["trials"][0]["obstacle"] is None


@pytest.mark.slow
def test_workers_whose_batches_exceed_shared_memory_are_not_tried(photos, speeds, monkeypatch):
    real, batch = shutil.disk_usage, 4 * 3 * 28 * 28 * 4
    monkeypatch.setattr(
        shutil, "disk_usage", lambda p: real(p)._replace(free=5 * batch) if p == "/dev/shm" else real(p)
    )
    report = tune(photos, "data.num_workers=0", "--json").json
    assert {one["workers"] for one in report["trials"]} == {0, 1}
    assert "/dev/shm" in report["left_out"]["workers 2"]


class Vectors(Source):
    """No images. Each read moves a clock of its own on."""

    def __init__(self, count, cost):
        self.count, self.cost, self.now = count, cost, 0.0

    def identity(self):
        return self.count

    def scan(self):
        return Index(map(str, range(self.count)), labels=np.arange(self.count) % 2, classes=["even", "odd"])

    def read(self, row):
        self.now += self.cost
        return {"features": np.full(8, int(row["key"]), np.float32)}

    def monotonic(self):
        self.now += 1e-9
        return self.now

    perf_counter = monotonic


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "least_trials"), [(0.01, 9), (1.2, 3), (5, 0)])
def test_it_keeps_to_its_time_however_large_or_slow_the_data(speeds, monkeypatch, cost, least_trials):
    source = Vectors(100_000, cost)
    monkeypatch.setattr(tuner, "MOST_SAMPLED", 2048)
    monkeypatch.setattr(tuner, "time", source)
    monkeypatch.setattr(tuner.timing, "time", source)
    monkeypatch.setattr("lightning_lazydata.cache.build.trial.time", source)
    monkeypatch.setattr(tuner.timing, "MOST_LIVE", 4)
    report = tuner.tune(
        module(source, pipeline=Pipeline(), on_error="skip", batch_size=8).module_state.settings, 45, ()
    )
    assert source.now <= 45
    assert len(report.trials) >= least_trials
    assert {trial.codec for trial in report.trials} <= {"raw"}
    assert ("lack of time" in str(report)) == (cost > 0.01)


def test_an_interrupted_run_leaves_nothing_behind(photos, monkeypatch):
    def terminated(*arguments):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(trials.TrialRunner, "speed", terminated)
    assert tune(photos).status == 130


def test_the_fewest_workers_that_keep_up_are_advised_and_none_only_if_the_hand_over_is_dearer():
    def best(*rates):
        one = Trial(0, "memmap", "raw", 0, 0, None, False)
        raced = [dataclasses.replace(one, workers=workers, samples_per_second=rate) for workers, rate in rates]
        return tune_report.with_best_workers(raced, 1e-3).workers

    assert best((1, 100), (0, 900), (2, 105)) == 1
    assert best((1, 100), (2, 200), (4, 390), (8, 400)) == 4
    assert best((1, 100), (0, 2000)) == 0
    assert best((0, 100), (1, 90)) == 0


@pytest.mark.slow
def test_a_step_that_needs_partners_is_timed_with_them(photos, speeds):
    report = tune(photos, "+data.pipeline.train.FDA.p=1", "data/pipeline=imagenet", "--json").json
    assert {"read partners", "train.FDA"} <= {step["step"] for step in report["steps"]}
