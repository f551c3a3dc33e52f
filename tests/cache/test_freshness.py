"""A cache is never stale, redoes only what changed, and says why."""

import json
import multiprocessing
import os
import shutil
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from support.caches import Listed, Tally, account, assert_samples, cache_dir, cached, records, snapshot, unsplit
from support.common import draw_photos, module, noise, save_image
from torchvision.transforms import v2

from lightning_lazydata import Pipeline
from lightning_lazydata.cache import sync
from lightning_lazydata.cache.build import progress
from lightning_lazydata.errors import CacheError, ConfigError, UnreadableError, WorkerError
from lightning_lazydata.sources import ImageFolder

SPOT_CHECKS = 3
DIVISOR = 2

NEW_CACHE = "building 12 samples in a new cache ("


@pytest.fixture(autouse=True)
def trusted_stamps(monkeypatch):
    """Files count as old at once, as users' files are; the stamps of young ones are not trusted."""
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() + 3600 * 10**9)


@pytest.fixture
def root(tmp_path):
    """Bitmaps, which all have one size."""
    for number in range(12):
        save_image(tmp_path / "data" / ("cat", "dog")[number % 2] / f"{number:02d}.bmp", noise(number, 16, 16))
    return tmp_path / "data"


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "tally")


@pytest.fixture
def reads(monkeypatch):
    """The keys that the cache reads. The survey of a source's images reads a few of its own."""
    keys, read = [], ImageFolder.read

    def counted(self, row):
        if not any(frame.f_globals["__name__"].endswith(".survey") for frame, _ in traceback.walk_stack(None)):
            keys.append(row["key"])
        return read(self, row)

    monkeypatch.setattr(ImageFolder, "read", counted)
    return keys


@pytest.fixture
def no_net(monkeypatch):
    """So that a spot check cannot cover for the mechanism under test."""
    monkeypatch.setattr(sync, "SPOT_CHECKS", 0)


def assert_fresh(dm, root):
    assert_samples(cached(dm), cached(unsplit(root, storage="none")))


def test_an_unchanged_source_is_reused_and_only_a_few_files_are_read(root, reads):
    assert account(unsplit(root)).startswith("building 12 samples, about ")
    before = snapshot()
    reads.clear()
    assert account(unsplit(root)) == "reusing 12 samples"
    assert len(reads) == SPOT_CHECKS
    assert snapshot() == before


def test_added_and_edited_images_are_the_only_ones_redone(root, tally, reads, no_net):
    account(unsplit(root, [tally]))
    save_image(root / "cat/new.bmp", noise(20, 16, 16))
    save_image(root / "dog/new.bmp", noise(21, 16, 16))
    save_image(root / "cat/00.bmp", noise(22, 16, 16))
    (root / "dog/01.bmp").unlink()
    tally.take(), reads.clear()
    dm = unsplit(root, [tally])
    assert account(dm).startswith("reusing 10 samples; 2 new, 1 changed, about ")
    assert set(reads) == {"cat/new.bmp", "dog/new.bmp", "cat/00.bmp"}
    assert (tally.images(), records()) == (3, 15)
    assert "dog/01.bmp" not in dm.keys("train")
    assert_fresh(dm, root)


def test_an_edit_that_keeps_size_and_time_is_noticed(root, no_net):
    account(unsplit(root))
    old = (file := root / "cat/00.bmp").stat()
    save_image(file, noise(99, 16, 16))
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (file.stat().st_size, file.stat().st_ino) == (old.st_size, old.st_ino)
    dm = unsplit(root)
    assert "1 changed" in account(dm)
    assert_fresh(dm, root)


def test_an_older_file_put_in_place_is_noticed(root, tmp_path, no_net):
    os.utime(backup := save_image(tmp_path / "backup.bmp", noise(99, 16, 16)), (1e9, 1e9))
    account(unsplit(root))
    backup.replace(root / "cat/00.bmp")
    dm = unsplit(root)
    assert "1 changed" in account(dm)
    assert_fresh(dm, root)


def test_young_files_are_hashed_since_their_stamps_may_not_move(root, reads, monkeypatch, no_net):
    for file in (files := list(root.rglob("*.bmp"))):
        file.touch()
    now = files[-1].stat().st_ctime_ns
    monkeypatch.setattr(time, "time_ns", lambda: now)
    account(unsplit(root))
    reads.clear()
    assert account(unsplit(root)) == "reusing 12 samples"
    assert len(reads) == 12


def test_a_changed_target_of_a_linked_file_is_noticed(root, tmp_path, no_net):
    (root / "cat/link.bmp").symlink_to(save_image(tmp_path / "target.bmp", noise(50, 16, 16)))
    account(unsplit(root))
    save_image(tmp_path / "target.bmp", noise(51, 16, 16))
    assert "1 changed" in account(unsplit(root))


@pytest.mark.parametrize("change", ["other class", "copied data", "symlink", "chdir", "copied cache", "lost memo"])
def test_a_change_of_place_costs_no_pixels(change, root, tmp_path, tally, reads, monkeypatch, no_net):
    account(unsplit(root, [tally]))
    source, cache = root, cache_dir()
    if change == "other class":
        (root / "cat/00.bmp").rename(root / "dog/was_cat.bmp")
    elif change == "copied data":
        source = shutil.copytree(root, tmp_path / "scratch", copy_function=shutil.copyfile)
    elif change == "symlink":
        (source := tmp_path / "link").symlink_to(root)
    elif change == "chdir":
        monkeypatch.chdir(root / "cat")
        source = ".."
    elif change == "copied cache":
        cache = shutil.copytree(cache, tmp_path / "moved", copy_function=shutil.copyfile)
        shutil.rmtree(cache_dir())
    else:
        shutil.rmtree(cache / "sources")
    tally.take(), reads.clear()
    dm = unsplit(source, [tally], cache_dir=cache)
    assert account(dm) == "reusing 12 samples"
    assert (tally.images(), records(cache)) == (0, 12)
    assert len(reads) == len(set(reads))
    assert [dm.classes[label] for label in dm.labels()] == [key.split("/")[0] for key in dm.keys()]  # noqa: SIM118
    assert_fresh(dm, root)
    reads.clear()
    account(unsplit(source, [tally], cache_dir=cache))
    assert not reads


def test_labels_split_seed_and_live_stages_redo_nothing(root):
    account(unsplit(root, [A.SmallestMaxSize(8)]))
    live = Pipeline(fixed=[A.SmallestMaxSize(8)], train=[A.HorizontalFlip()], normalize="imagenet")
    source = {"name": "image_folder", "root": root, "classes": ["dog", "cat"]}
    assert account(module(source, pipeline=live, seed=5, split={"val": 0.5, "test": 0})) == "reusing 12 samples"


@pytest.mark.slow
def test_two_pipelines_live_side_by_side(root):
    account(unsplit(root, [A.SmallestMaxSize(256)]))
    line = account(unsplit(root, [A.SmallestMaxSize(320)]))
    assert line.startswith(NEW_CACHE + "fixed.SmallestMaxSize.max_size 256 -> 320), about 3.69 MB in ")
    for size in (256, 320):
        dm = unsplit(root, [A.SmallestMaxSize(size)])
        assert account(dm) == "reusing 12 samples"
        assert cached(dm)[0]["image"].shape == (size, size, 3)
    save_image(root / "cat/new.bmp", noise(20, 16, 16))
    assert account(unsplit(root, [A.SmallestMaxSize(256)])).startswith("reusing 12 samples; 1 new")
    assert account(unsplit(root, [A.SmallestMaxSize(320)])).startswith("reusing 12 samples; building 1 sample,")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"storage": "pt"}, "storage memmap -> pt"),
        ({"codec": "png"}, "codec raw -> png"),
        ({"fixed": [A.Resize(8, 8)]}, "fixed.Resize added"),
        ({"color": "gray"}, "source.color rgb -> gray"),
    ],
)
def test_the_line_names_what_changed(root, arguments, reason):
    account(unsplit(root))
    arguments = dict(arguments)
    source = ImageFolder(root, color=arguments.pop("color", "rgb"))
    assert account(unsplit(source, **arguments)).startswith(f"{NEW_CACHE}{reason})")


def test_reordered_steps_are_rebuilt(root):
    steps = [A.Resize(8, 8), A.Transpose(p=1)]
    account(unsplit(root, steps))
    assert account(unsplit(root, steps[::-1])).startswith(NEW_CACHE + "fixed reordered")


def test_a_new_library_version_is_rebuilt(root, monkeypatch):
    account(unsplit(root))
    old = cv2.__version__
    monkeypatch.setattr(cv2, "__version__", "99.0")
    assert account(unsplit(root)).startswith(f"{NEW_CACHE}libraries.cv2 {old} -> 99.0")


def test_edited_code_is_rebuilt(root, no_net):
    account(unsplit(root, [lambda sample: {"image": sample["image"] // 2}]))
    dm = unsplit(root, [lambda sample: {"image": sample["image"] // 4}])
    assert "12 samples in a new cache (fixed.lambda.code changed)" in account(dm)
    assert max(sample["image"].max() for sample in cached(dm)) == 63


def test_the_spot_check_catches_what_no_fingerprint_can_see(root, monkeypatch):
    monkeypatch.setenv("SETTING", "2")

    def divide(sample):
        return {"image": sample["image"] // int(os.environ["SETTING"])}

    reading = unsplit(root, [divide])
    account(reading)
    monkeypatch.setenv("SETTING", "4")
    dm = unsplit(root, [divide])
    assert account(dm).startswith("rebuilding: fixed now gives another result for ")
    assert [max(sample["image"].max() for sample in cached(one)) for one in (reading, dm)] == [127, 63]
    assert account(unsplit(root, [divide])) == "reusing 12 samples"


@pytest.mark.slow
def test_the_spot_check_sees_a_change_in_faint_floats_and_tells_other_data_why(root, photos, monkeypatch):
    monkeypatch.setenv("SETTING", "1e-7")

    def scale(sample):
        return {"image": sample["image"][:16, :16] * np.float32(os.environ["SETTING"])}

    for source in (root, photos):
        account(unsplit(source, [scale]))
    monkeypatch.setenv("SETTING", "4e-7")
    assert account(unsplit(root, [scale])).startswith("rebuilding: fixed now gives another result")
    assert account(unsplit(photos, [scale])).startswith("rebuilding: an earlier run found that fixed now gives")


def divided(sample):
    return {"image": sample["image"] // DIVISOR}


def brightest(dm):
    return max(sample["image"].max() for sample in cached(dm))


def test_workers_with_other_globals_put_nothing_into_the_cache(root, monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as started_before:
        started_before.submit(int).result()
        monkeypatch.setitem(globals(), "DIVISOR", 8)
        with pytest.raises(WorkerError, match="in a worker than here"):
            unsplit(root, [divided], executor=started_before).prepare_data()
    assert records() == 0
    assert brightest(unsplit(root, [divided])) == 31


def test_shards_that_agreed_by_chance_go_when_a_later_one_differs(monkeypatch):
    # Tasks have two samples, of which the first is compared. Both divisors make 0 of 0 and 1.
    samples = [{"image": np.full((4, 4, 3), n // 2 if n in (0, 2) else 80 + n, np.uint8)} for n in range(64)]
    monkeypatch.setattr("lightning_lazydata.cache.build.shards.workers_for", lambda *_: 2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as started_before:
        started_before.submit(int).result()
        monkeypatch.setitem(globals(), "DIVISOR", 8)
        with pytest.raises(WorkerError, match="in a worker than here"):
            unsplit(Listed(samples), [divided], executor=started_before).prepare_data()
    assert records() == 0


def test_a_photo_that_only_workers_cannot_decode_is_not_skipped(root, monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as started_before:
        with monkeypatch.context() as only_there:
            only_there.setattr("lightning_lazydata.sources.decoding.formats.MAX_PIXELS", 1)
            started_before.submit(int).result()
        with pytest.raises(WorkerError, match="can be decoded here, but not in a worker"):
            unsplit(root, executor=started_before, on_error="skip").prepare_data()
    assert account(unsplit(root)).startswith("building 12 samples")


def test_setting_the_pipeline_after_a_global_changed_rebuilds(root, monkeypatch, no_net):
    dm = unsplit(root, [divided])
    assert brightest(dm) == 127
    monkeypatch.setitem(globals(), "DIVISOR", 8)
    dm.pipeline = Pipeline(fixed=[divided], normalize=None)
    assert brightest(dm) == 31


def test_a_step_that_reaches_too_deep_is_named(root):
    chain = []
    for _ in range(5000):
        chain = [chain]

    def deep(sample):
        return sample if chain else None

    with pytest.raises(ConfigError, match=r"fixed\.deep reaches too much"):
        unsplit(root, [deep]).prepare_data()
    dm = unsplit(root, storage="none")
    dm.pipeline = Pipeline(fixed=[deep], normalize=None)
    assert len(cached(dm)) == 12


def test_a_torchvision_step_is_rebuilt_for_a_new_torch(root, monkeypatch):
    account(unsplit(root, [v2.Resize((8, 8))]))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    assert account(unsplit(root, [v2.Resize((8, 8))])).startswith(NEW_CACHE + "libraries.torch ")


def test_a_cache_among_the_data_is_no_part_of_it(root):
    for line in ("building 12 samples", "reusing 12 samples"):
        dm = unsplit(root, cache_dir=root / "cache", storage="files", codec="png")
        assert account(dm).startswith(line)
        assert dm.classes == ["cat", "dog"]


def test_a_run_with_no_storage_leaves_the_account_of_changes_alone(root):
    account(unsplit(root, [A.Resize(8, 8)]))
    assert account(unsplit(root, [A.Resize(8, 8)], storage="none", on_error="skip")).startswith("building 12")
    assert account(unsplit(root, [A.Resize(9, 8)])).startswith(NEW_CACHE + "fixed.Resize.height 8 -> 9")


def test_samples_that_a_step_finds_unreadable_are_not_redone(root):
    def picky(sample):
        if sample["image"][0, 0, 0] % 2:
            raise UnreadableError("odd")
        return sample

    account(dm := unsplit(root, [picky], on_error="skip"))
    assert 0 < len(dm.skipped) < 12
    assert account(unsplit(root, [picky], on_error="skip")) == f"reusing {12 - len(dm.skipped)} samples"


def test_a_cache_serves_a_process_that_lacks_its_decoder(root, monkeypatch):
    account(unsplit(root))
    monkeypatch.setattr("lightning_lazydata.sources.decoding.formats.MAX_PIXELS", 1)
    assert account(unsplit(root)) == "reusing 12 samples"


def test_the_spot_check_catches_stamps_that_lie(root, monkeypatch):
    monkeypatch.setattr(
        "lightning_lazydata.sources.folders.listing.stamps_in_folder", lambda folder, names: [1] * len(names)
    )
    account(unsplit(root))
    for number, file in enumerate(root.rglob("*.bmp")):
        save_image(file, noise(100 + number, 16, 16))
    dm = unsplit(root)
    assert account(dm).startswith("12 changed")
    assert_fresh(dm, root)


def test_the_manifest_has_the_format_the_recipe_and_the_versions(root):
    account(unsplit(root, [A.Resize(8, 9)], storage="hdf5"))
    manifest = json.loads((file := next(cache_dir().glob("*/manifest.json"))).read_text())
    assert manifest["format"] == 1
    assert manifest["recipe"]["fixed"]["Resize"]["width"] == 9
    assert manifest["recipe"]["storage"] == {"name": "hdf5", "compression": None}
    assert manifest["recipe"]["libraries"].items() >= {"cv2": cv2.__version__, "albumentations": A.__version__}.items()
    assert manifest["written_by"]["numpy"] == np.__version__
    file.write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(CacheError, match="format 2, from a later release"):
        unsplit(root, [A.Resize(8, 9)], storage="hdf5").prepare_data()


@pytest.mark.slow
def test_a_log_gets_timed_lines_and_no_bar(tmp_path, capfd, caplog, monkeypatch):
    root = draw_photos(tmp_path / "photos", {"cat": 4})
    unsplit(root, [lambda sample: time.sleep(0.15) or sample]).prepare_data()
    assert "caching" not in capfd.readouterr().err + caplog.text
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0)
    unsplit(root).prepare_data()
    assert "caching: 2 of 4 samples, about 00:" in caplog.text
