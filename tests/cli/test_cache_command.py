import datetime
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.caches import forking
from support.command import files_in, lazydata
from support.common import assert_same, draw_photos, module, noise, not_on_windows, ready, save_image

from lightning_lazydata.storage.memmap import Memmap

ALL = "--older-than", 0


class Own(Memmap):
    suffix = ".own"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def pets(tmp_path):
    return draw_photos(tmp_path / "pets", {"cat": 5, "dog": 5})


def build(root, **arguments):
    """Returns the store's folder. The module is gone afterwards, and with it its hold on the cache."""
    data = (dm := module(root, **arguments)).module_state
    dm.prepare_data()
    store = data.settings.cache.folder / data.prepared().samples.index.meta.store
    data.forget()
    return store


def age(path, days):
    for file in [path] if path.is_file() else path.rglob("*"):
        os.utime(file, (time.time() - days * 86400,) * 2)


def caches(*words):
    return lazydata("cache", "list", "--json", *words).json["caches"]


def shards_of(store):
    return sorted(file for file in (store / "shards").iterdir() if not file.name.endswith(".rows.npy"))


def to_build(root):
    return lazydata("prepare", root, "data.pipeline.size=28", "--dry-run", "--json").json["cache"]["to_build"]


@pytest.mark.slow
def test_list_says_what_is_there_and_when_it_was_last_used(pets):
    old, new = build(pets, storage="hdf5"), build(pets, codec="png")
    age(old, 3)
    listed = caches()
    assert [(one["name"], one["storage"], one["codec"]) for one in listed] == [
        (new.name, "memmap", "png"),
        (old.name, "hdf5", "raw"),
    ]
    assert (listed[1]["sources"], listed[1]["fixed"]) == ([str(pets)], ["SmallestMaxSize"])
    assert (listed[1]["bytes"], listed[1]["dead_bytes"]) == (sum(map(len, files_in(old).values())), 0)
    assert "3 days ago" in lazydata("cache", "list").out
    build(pets, storage="hdf5")
    assert datetime.datetime.fromisoformat(caches()[0]["last_used"]).timestamp() > time.time() - 3600
    assert caches()[0]["name"] == old.name


@pytest.mark.slow
def test_the_folder_is_the_configs_and_an_absent_one_is_not_made(pets, cache, tmp_path):
    build(pets, cache_dir=tmp_path / "other")
    assert len(caches(f"data.cache_dir={tmp_path / 'other'}")) == 1
    assert [lazydata("cache", action).status for action in ("list", "verify", "clean")] == [0, 0, 0]
    assert not cache.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-9] + b"123456789"), "it fails its checksum"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-9]), "it has the wrong size"),
        (lambda shard: shard.with_suffix(".rows.npy").write_bytes(b""), "its table is damaged"),
        (Path.unlink, "its shard is missing"),
    ],
)
def test_verify_finds_damage_and_repair_has_only_that_rebuilt(pets, damage, fault):
    store = build(pets)
    sound = lazydata("cache", "verify", "--json")
    assert (sound.status, sound.json["shards"], sound.json["damaged"]) == (0, 10, {})
    damage(shard := shards_of(store)[3])
    outcome = lazydata("cache", "verify")
    assert outcome.status == 1
    assert shard.stem in outcome.out
    assert fault in outcome.out
    assert lazydata("cache", "verify", "--repair").status == 0
    assert (to_build(pets), lazydata("cache", "verify").status) == (1, 0)


@pytest.mark.slow
def test_clean_reclaims_dead_shards_and_the_dry_run_foretells_it(pets, cache):
    store = build(pets)
    save_image(pets / "cat" / "cat_000.jpg", noise(1))
    (pets / "dog" / "dog_000.jpg").unlink()
    build(pets)
    before, dead = files_in(cache), caches()[0]["dead_bytes"]
    foretold = lazydata("cache", "clean", "--dry-run", "--json").json
    assert files_in(cache) == before
    assert lazydata("cache", "clean", "--json").json == foretold | {"dry_run": False}
    assert sum(map(len, before.values())) - sum(map(len, files_in(cache).values())) >= dead > 0
    assert [one["bytes"] for one in foretold["removed"]] == [dead]
    assert (len(shards_of(store)), to_build(pets)) == (1, 0)
    assert "Nothing to remove" in lazydata("cache", "clean").out


@pytest.mark.slow
def test_sources_that_share_a_cache_age_and_are_cleaned_apart(pets, tmp_path):
    store = build(pets)
    age(store, 40)
    birds = draw_photos(tmp_path / "birds", {"owl": 10}, seed=1)
    shutil.copy(pets / "cat" / "cat_000.jpg", birds / "owl")
    fish = draw_photos(tmp_path / "fish", {"cod": 10}, seed=2)
    assert build(birds) == build(fish) == store
    lazydata("cache", "clean", "--older-than", 41)
    assert to_build(pets) == 0
    lazydata("cache", "clean")
    assert [to_build(root) for root in (pets, birds, fish)] == [9, 0, 0]
    lazydata("cache", "clean", fish, *ALL)
    assert [to_build(root) for root in (birds, fish)] == [0, 10]
    assert (caches(fish), caches(birds)[0]["sources"]) == ([], [str(birds)])


@pytest.mark.slow
def test_an_old_cache_goes_whole_and_a_recent_one_stays(pets):
    old, recent = build(pets, storage="pt"), build(pets)
    age(old, 31)
    age(recent, 29)
    lazydata("cache", "clean")
    assert (old.exists(), to_build(pets)) == (False, 0)


@pytest.mark.slow
def test_an_earlier_store_of_a_recipe_ages_like_any_other(pets):
    first = build(pets)
    second = Path(shutil.copytree(first, first.with_name(f"{first.name[:-1]}1")))
    lazydata("cache", "clean")
    assert first.exists()
    age(first, 31)
    lazydata("cache", "clean")
    assert (first.exists(), second.exists(), to_build(pets)) == (False, True, 0)


def test_a_stopped_build_keeps_its_shards_and_loses_its_drafts(pets):
    store = build(pets)
    for part in ("indexes", "sources"):
        shutil.rmtree(store / part)
    draft = store / "work" / ("a" * 16) / f"{'b' * 32}.npy"
    draft.parent.mkdir()
    draft.write_bytes(b"half")
    lazydata("cache", "clean")
    assert (draft.exists(), to_build(pets)) == (False, 0)


@pytest.mark.parametrize("storage", ["memmap", "hdf5", "lmdb", "pt", "webdataset", "files", Own()])
def test_clean_removes_all_that_it_wrote_and_nothing_else(pets, cache, storage):
    store = build(pets, storage=storage)
    shard = shards_of(store)[0]
    folders = [cache, *(path for path in cache.rglob("*") if path.is_dir() and path.parent != shard.parent), shard]
    own = [folder / name for folder in folders if folder.is_dir() for name in ("notes.txt", "model.npy", "a.json")]
    own += [shard.with_name(f"{shard.name}.bak"), cache / f"{'0' * 16}-0" / "shards" / shard.name]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert lazydata("cache", "clean", *ALL).status == 0
    assert set(files_in(cache)) == {str(file.relative_to(cache)) for file in own}


@pytest.mark.parametrize("linked", ["", "shards", "indexes", "sources", "manifest.json", "shard", "../sources"])
@not_on_windows("Wine makes no symbolic links")
def test_clean_never_goes_through_a_link(pets, tmp_path, linked):
    store = build(pets, storage="files")
    link = shards_of(store)[0] if linked == "shard" else Path(os.path.normpath(store / linked))
    (outside := tmp_path / "outside").mkdir()
    link.symlink_to(link.rename(outside / link.name))
    before = files_in(outside)
    assert lazydata("cache", "clean", *ALL).status == 0
    assert (files_in(outside), link.is_symlink()) == (before, True)


def test_a_later_releases_cache_is_left_alone(pets):
    manifest = (store := build(pets)) / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 99}))
    before = files_in(store)
    lazydata("cache", "clean", *ALL)
    assert files_in(store) == before
    for action, verb in (("list", "listed"), ("verify", "checked")):
        assert f"{store}: not {verb}, as it is from a later release" in lazydata("cache", action).out


def beside(target):
    """Starts a process with one end of a pipe, and waits for its first word."""
    here, there = forking().Pipe()
    process = forking().Process(target=target, args=(there,), daemon=True)
    process.start()
    there.close()
    assert here.poll(120)
    here.recv()
    return process, here


@pytest.mark.slow
def test_a_cache_that_another_process_is_reading_is_spared_until_it_dies(pets):
    def read(pipe):
        # Each of these shards is opened only when a batch needs it.
        expected = list(ready(pets, storage="none", batch_size=2).train_dataloader())
        batches = iter(ready(pets, storage="lmdb", batch_size=2).train_dataloader())
        first = next(batches)
        pipe.send("reading")
        pipe.recv()
        assert_same([first, *batches], expected)
        pipe.send("the same")
        pipe.recv()

    store = build(pets, storage="lmdb")
    process, pipe = beside(read)
    age(store, 100)
    before = files_in(store)
    assert caches()[0]["in_use"]
    assert lazydata("cache", "clean", *ALL, "--json").json["in_use"] == [store.name]
    assert files_in(store) == before
    pipe.send("go on")
    assert pipe.recv() == "the same"
    process.kill()
    process.join()
    lazydata("cache", "clean", *ALL)
    assert not store.exists()


@pytest.mark.slow
@pytest.mark.parametrize("built_before", [False, True])
def test_a_cache_that_another_process_is_building_or_opening_is_spared(pets, built_before, monkeypatch):
    from lightning_lazydata.cache.preprocess import Preprocessor

    def prepare(pipe):
        transform = Preprocessor.transform

        def pause(*arguments):
            monkeypatch.undo()
            pipe.send("at work")
            pipe.recv()
            return transform(*arguments)

        monkeypatch.setattr(Preprocessor, "transform", pause)
        module(pets).prepare_data()

    if built_before:
        build(pets)
    process, pipe = beside(prepare)
    assert len(lazydata("cache", "clean", *ALL, "--json").json["in_use"]) == 1
    pipe.send("go on")
    process.join(120)
    assert (process.exitcode, to_build(pets)) == (0, 0)


@pytest.mark.parametrize("words", [["list", "--dry-run"], ["clean", "--older-than", "-1"], ["clean", "--repair"], []])
def test_a_misplaced_option_is_refused(pets, words):
    store = build(pets)
    assert (lazydata("cache", *words).status, store.exists()) == (2, True)


def test_stores_are_told_apart_by_their_sizes_and_removed_by_name(pets):
    small, large = (build(pets, pipeline={"size": size}) for size in (14, 28))
    rows = {line.split()[0]: line for line in lazydata("cache", "list").out.splitlines() if line}
    assert "SmallestMaxSize(max_size=16)" in rows[small.name]
    assert "SmallestMaxSize(max_size=32)" in rows[large.name]
    assert lazydata("cache", "remove", small.name, "--dry-run").out.splitlines()[-1].startswith("Would free")
    assert "no cache 'other'" in lazydata("cache", "remove", small.name, "other").err
    assert "needs a cache's name" in lazydata("cache", "remove").err
    running = ready(pets, pipeline={"size": 28})
    assert "in use" in lazydata("cache", "remove", small.name, large.name).err
    assert small.exists()
    assert lazydata("cache", "remove", small.name).status == 0
    assert (small.exists(), [one["name"] for one in caches()]) == (False, [large.name])
    assert len(list(running.train_dataloader())) == 1


@pytest.mark.slow
def test_list_and_remove_do_not_import_torch(pets):
    script = f"""if True:
        import sys
        from lightning_lazydata.cli import main
        assert main(["cache", "list", {str(pets)!r}, "data/source=coco"]) == 0
        assert main(["cache", "list", {str(pets)!r}]) == main(["cache", "remove", {build(pets).name!r}]) == 0
        assert "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, caches()) == (0, []), done.stderr
    assert "max_size=32" in done.stdout
