"""Files that a loader or a step reads count as the source's own do."""

import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.caches import Child, Listed, Tally, account, cache_dir, cached, unsplit

from lightning_lazydata import Pipeline
from lightning_lazydata.cache import opened_files, sync
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.tools.cache.clean import clean

COUNT = 8
pytestmark = pytest.mark.usefixtures("settled")


@pytest.fixture(autouse=True)
def no_spot_checks(monkeypatch):
    """They would catch by chance what these tests are about."""
    monkeypatch.setattr(sync, "SPOT_CHECKS", 0)


@pytest.fixture
def root(tmp_path):
    """Images that are filled with their number, each with a sidecar that holds 0, and one such file for all."""
    (folder := tmp_path / "data" / "one").mkdir(parents=True)
    for number in range(COUNT):
        np.save(folder / f"{number}.npy", np.full((4, 4, 3), number, np.uint8))
        (folder / f"{number}.json").write_text("0")
    (folder / "all.json").write_text("0")
    return folder


def offset(path):
    with open(path) as file:
        return json.load(file)


def maker(root, where, which, read=offset, **arguments):
    """Makes modules whose loader or step adds the number in a side file to each image."""

    def shifted(image):
        name = image[0, 0, 0] if which == "own" else "all"
        return image + np.uint8(read(f"{root}/{name}.json"))

    def make():
        source = {"root": root.parent, "extensions": [".npy"], "loader": np.load}
        if where == "loader":
            return unsplit(source | {"loader": lambda path: shifted(np.load(path))}, **arguments)
        return unsplit(source, [lambda sample: {"image": shifted(sample["image"])}], **arguments)

    return make


def run(make):
    """The log line and each image's value."""
    return account(dm := make()), [int(sample["image"][0, 0, 0]) for sample in cached(dm)]


@pytest.mark.parametrize("executor", [0, 2])
@pytest.mark.parametrize("where", ["loader", "step"])
def test_a_file_of_one_sample_redoes_that_sample(root, where, executor):
    make = maker(root, where, "own", executor=executor)
    run(make)
    (root / "5.json").write_text("100")
    line, values = run(make)
    assert line.startswith("reusing 7 samples; ") and "changed" in line and values == [0, 1, 2, 3, 4, 105, 6, 7]
    assert run(make) == ("reusing 8 samples", values)
    (root / "2.json").write_text("50")
    assert run(make)[1] == [0, 1, 52, 3, 4, 105, 6, 7]
    for name in ("2.json", "5.json"):
        (root / name).write_text("0")
    assert run(make) == ("reusing 8 samples", list(range(COUNT)))


@pytest.mark.parametrize("kept", [False, True], ids=["read each time", "read once"])
@pytest.mark.parametrize("where", ["loader", "step"])
def test_a_file_of_all_samples_redoes_them_all(root, where, kept):
    make = maker(root, where, "all", functools.cache(offset) if kept else offset, executor=1)
    Child(lambda: run(make)).result()
    (root / "all.json").write_text("10")
    assert Child(lambda: run(make)).result()[1] == list(range(10, 10 + COUNT))
    os.utime(root / "all.json", (1, 1))
    assert Child(lambda: run(make)).result()[0] == "reusing 8 samples"


def read_before_the_sync(root, how):
    """A reader of the common file, which it has opened already."""
    if how == "open file":
        file = (root / "all.json").open()
        return lambda _: int(os.pread(file.fileno(), 9, 0))
    cached_offset = functools.lru_cache(None if how == "cache" else 2)(lambda path: {"offset": offset(path)})
    read = cached_offset if how == "cache" else lambda path: cached_offset(path=path)
    read(f"{root}/all.json")
    return lambda path: read(path)["offset"]


@pytest.mark.parametrize("how", ["cache", "lru_cache with a keyword", "open file"])
@pytest.mark.parametrize("where", ["loader", "step"])
def test_a_file_that_was_opened_before_the_sync_counts(root, where, how):
    def one_run():
        return run(maker(root, where, "all", read_before_the_sync(root, how)))

    Child(one_run).result()
    assert Child(one_run).result()[0] == "reusing 8 samples"
    (root / "all.json").write_text("10")
    assert Child(one_run).result()[1] == list(range(10, 10 + COUNT))


@pytest.mark.parametrize("where", ["loader", "step"])
def test_a_file_that_another_thread_reads_counts_for_its_sample(root, where):
    def in_a_thread(path):
        with ThreadPoolExecutor(1) as pool:
            return int(pool.submit(np.loadtxt, path).result())

    run(make := maker(root, where, "own", in_a_thread))
    (root / "5.json").write_text("100")
    line, values = run(make)
    assert line.startswith("reusing 7 samples; ") and values[5] == 105


@pytest.mark.parametrize("where", ["loader", "step"])
def test_a_file_that_was_looked_for_in_vain_counts_once_it_is_there(root, where):
    def optional(path):
        try:
            return offset(path)
        except FileNotFoundError:
            return 0

    (root / "3.json").unlink()
    run(make := maker(root, where, "own", optional))
    assert run(make)[0] == "reusing 8 samples"
    (root / "3.json").write_text("30")
    assert run(make)[1][3] == 33


def test_a_file_that_was_kept_by_a_call_that_failed_counts(root):
    def one_run():
        table = functools.cache(offset)

        def loader(path):
            shift = np.uint8(table(f"{root}/all.json"))
            return np.load(path) + shift

        dm = unsplit({"root": root.parent, "extensions": [".npy"], "loader": loader}, on_error="skip", executor=0)
        dm.prepare_data()
        return [int(sample["image"][0, 0, 0]) for sample in cached(dm)[1:]]

    (root / "0.npy").write_text("damaged")
    Child(one_run).result()
    (root / "all.json").write_text("10")
    assert Child(one_run).result() == list(range(11, 10 + COUNT))


def test_files_that_pile_up_in_a_cache_are_listed_once_for_a_task(root):
    for number in range(COUNT, 200):
        np.save(root / f"{number}.npy", np.full((4, 4, 3), number, np.uint8))
        (root / f"{number}.json").write_text("0")
    make = maker(root, "step", "own", functools.cache(offset), executor=0)
    Child(lambda: run(make)).result()
    assert sum(file.read_text().count(".json") for file in cache_dir().glob("*/shards/*.opened.json")) < 200 * 15
    (root / "5.json").write_text("50")
    assert sorted(Child(lambda: run(make)).result()[1]) == sorted([*range(5), *range(6, 200), 55])


def test_unchanged_files_are_not_read_again(root, tmp_path, monkeypatch):
    tally = Tally(tmp_path / "calls")

    def counted(path):
        tally({"image": np.zeros(1)})
        return offset(path)

    makers = [maker(root, where, "own", counted) for where in ("loader", "step")]
    for make in makers:
        run(make)
        run(make)
        tally.take()
        with monkeypatch.context() as patched:
            patched.setattr(opened_files, "known_hashes", {})
            patched.setattr(opened_files, "hash_file", None)
            assert run(make)[0] == "reusing 8 samples" and not tally.take()


def test_a_copy_of_the_data_is_reused_and_follows_its_own_sidecars(root, tmp_path):
    def loader(path):
        return np.load(path) + np.uint8(offset(path.replace(".npy", ".json")))

    def make(folder):
        return lambda: unsplit({"root": folder, "extensions": [".npy"], "loader": loader})

    run(make(root.parent))
    shutil.copytree(root.parent, tmp_path / "copy")
    assert run(make(tmp_path / "copy"))[0] == "reusing 8 samples"
    (tmp_path / "copy" / "one" / "1.json").write_text("9")
    assert (run(make(tmp_path / "copy"))[1][1], run(make(root.parent))[1][1]) == (10, 1)


def test_records_that_were_made_unwatched_are_made_again(root, monkeypatch):
    make = maker(root, "step", "own")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(opened_files.FileWatcher, "run", lambda self, function, given, _: function(given))
        run(make)
    (root / "5.json").write_text("100")
    monkeypatch.setattr(sync, "SPOT_CHECKS", 1)
    line, values = run(make)
    assert "which the cache did not know" in line and values[5] == 105
    assert run(make)[0] == "reusing 8 samples"


def test_code_the_cache_and_files_that_a_step_writes_do_not_count(tmp_path):
    cache_dir().mkdir()
    (inside := cache_dir() / "note").touch()

    def step(sample):
        (tmp_path / "scratch").write_text(str(os.times()))
        for path in (
            tmp_path / "scratch",
            inside,
            np.__config__.__file__,
            os.path.dirname(os.__file__) + "/LICENSE.txt",
        ):
            if os.path.exists(path):
                open(path).close()
        return sample

    account(unsplit(Listed([{"image": np.zeros((2, 2, 3), np.uint8)}]), [step]))
    assert not list(cache_dir().glob("*/shards/*.json"))


def test_cleaning_removes_the_lists_of_files_with_their_store(root):
    Child(lambda: run(maker(root, "step", "own"))).result()
    assert list(cache_dir().glob("*/shards/*.opened.json"))
    clean(cache_dir(), None, 0, dry_run=False)
    assert not list(cache_dir().glob("*-0"))


@pytest.mark.parametrize("preset", ["imagenet", "segmentation", "detection"])
def test_stock_steps_are_not_watched(preset):
    describe = Fingerprinter()
    describe([step.transform for step in Pipeline.preset(preset).stage("fixed").steps])
    assert not describe.has_unknown_code
