import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import annotated
from support.command import files_in, lazydata
from support.common import draw_photos, module, noise, save_image

from lightning_lazydata import LazyDataModule

SMALL = "data.pipeline.size=28"


def test_info_has_the_splits_and_classes_that_training_gets(tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 30, "dog": 12, "fox": 1})
    report, dm = lazydata("info", root, SMALL, "--json").json, module(root)
    for split, got in report["splits"].items():
        counts = Counter(dm.labels(split))
        assert got == {"samples": counts.total(), "classes": {name: counts[i] for i, name in enumerate(dm.classes)}}
    assert list(report["splits"]) == ["train", "val", "test"]
    assert "classes 3 2 2" in " ".join(lazydata("info", root, SMALL).out.split())


def test_info_has_the_sizes_at_each_point_and_writes_nothing(photos, tmp_path):
    image = lazydata("info", photos, SMALL, "--json").json["fields"]["image"]
    assert (image["source"]["least"], image["source"]["most"]) == ([40, 49, 3], [55, 55, 3])
    assert image["fixed"]["least"] == [32, 32, 3]
    assert (image["batch"]["most"], image["batch"]["dtype"]) == ([3, 28, 28], "float32")
    assert not (tmp_path / "cache").exists()


def test_info_tells_cached_steps_from_live_ones(photos):
    cached, live = (lazydata("info", photos, f"data/storage={name}", "--json").json for name in ("memmap", "none"))
    made, drawn = ["decode", "SmallestMaxSize"], ["RandomResizedCrop", "HorizontalFlip"]
    assert (cached["cached_steps"], cached["live_steps"]["train"]) == (made, drawn)
    assert (live["cached_steps"], live["live_steps"]["train"], live["cache"]["state"]) == ([], made + drawn, "none")


@pytest.mark.parametrize("override", ["data.on_error=skip", "data.patches=32"])
def test_looking_builds_nothing_even_where_the_splits_need_a_build(tmp_path, override):
    root = draw_photos(tmp_path / "pets", {"cat": 10})
    (root / "cat" / "empty.jpg").touch()
    assert lazydata("info", root, override, "--json").json["unreadable"] == ["cat/empty.jpg"]
    assert lazydata("prepare", root, override, "--dry-run", "--json").json["cache"]["to_build"] == 11
    assert not (tmp_path / "cache").exists()


def test_info_counts_boxes_and_shows_every_field(real_data):
    report = lazydata("info", real_data / "blood-cells-voc", "data/source=voc", "--json").json
    assert report["counting"] == "boxes"
    train = report["splits"]["train"]
    assert list(train["classes"]) == ["Platelets", "RBC", "WBC"]
    assert train["classes"]["RBC"] > train["samples"]
    assert {"image", "boxes", "labels"} <= set(report["fields"])


@pytest.mark.slow
def test_the_state_follows_the_cache_and_the_dry_run_foretells_the_build(tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 15, "dog": 15})
    words = root, "data.pipeline.size=56", "--json"
    plan = lazydata("prepare", *words, "--dry-run").json
    assert (plan["cache"]["state"], plan["work"]) == ("not built", "building 30 samples")
    assert plan["seconds"] > 0

    built = lazydata("prepare", *words).json["cache"]
    on_disk = sum(file.stat().st_size for file in Path(built["folder"], "shards").iterdir())
    assert (built["state"], built["cached"], built["bytes"]) == ("complete", 30, on_disk)
    assert plan["bytes"] == pytest.approx(on_disk, rel=0.15)
    assert lazydata("info", *words).json["cache"] == built
    assert lazydata("prepare", *words[:2], "--dry-run").out.endswith("Nothing to do.\n")

    save_image(root / "cat" / "cat_000.jpg", noise(1))
    save_image(root / "cat" / "new.jpg", noise(2))
    before = files_in(tmp_path / "cache")
    plan = lazydata("prepare", *words, "--dry-run").json
    assert (plan["cache"]["state"], plan["work"]) == ("partial", "reusing 29 samples; 1 new, 1 changed")
    assert files_in(tmp_path / "cache") == before


def test_training_reuses_what_prepare_built(photos, caplog):
    assert lazydata("prepare", photos, SMALL).status == 0
    caplog.clear()
    module(photos).prepare_data()
    assert caplog.messages == ["reusing 60 samples"]


def test_a_dry_run_fails_if_the_cache_would_not_fit(photos, monkeypatch):
    usage = shutil.disk_usage(photos)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    outcome = lazydata("prepare", photos, SMALL, "--dry-run")
    assert outcome.status == 1
    assert "does NOT fit in 1 kB" in outcome.out


@pytest.mark.slow
def test_prepare_names_unreadable_files(tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 20})
    (root / "cat" / "cut.jpg").write_bytes(b"not a photo")
    outcome = lazydata("prepare", root, SMALL)
    assert outcome.status == 2
    assert "cat/cut.jpg" in outcome.err
    report = lazydata("prepare", root, SMALL, "data.on_error=skip", "--json").json
    assert (list(report["skipped"]), report["cache"]["cached"]) == (["cat/cut.jpg"], 20)


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_with_no_storage_prepare_says_that_there_is_no_cache(photos, options):
    outcome = lazydata("prepare", photos, SMALL, "data/storage=none", *options)
    assert (outcome.status, outcome.out.splitlines()[0]) == (0, "There is no cache: the storage is none.")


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
