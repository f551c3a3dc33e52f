"""Exports on a real S3 server, moto's, which runs on loopback behind a proxy that can drop connections."""

import collections
import contextlib
import gc
import logging
import os
import pickle
import shlex
import signal
import socket
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
import requests
from moto.server import ThreadedMotoServer
from support.caches import Child, cache_dir, wait_until
from support.command import lazydata
from support.common import code_block, module
from support.configs import from_hydra
from support.ddp import launch
from support.exports import PLAIN, Noise, Proxy, assert_equal, everything, from_export

from lightning_lazydata import LazyDataWarning
from lightning_lazydata.errors import ConfigError, ExportError, MissingExtraError, MissingFileError
from lightning_lazydata.export import pack
from lightning_lazydata.sampling import samplers
from lightning_lazydata.shards import transfer
from lightning_lazydata.shards.manifest import NAME

pytestmark = pytest.mark.integration

# A shard and its table take about 32 kB.
SHARDS, SHARD_BYTES = 12, 32_100
# The last row of the second shard. Making a dataset fetches the first, to check its values.
UNFETCHED = 2 * samplers.RUN - 1


@contextlib.contextmanager
def endpoint(port):
    """Every way of finding a server or credentials leads to this port, or nowhere."""
    url = f"http://127.0.0.1:{port}"
    settings = {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), url),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
        # As on a real S3, where a range of an object comes with no checksum of its own.
        "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url})
        yield


@pytest.fixture(scope="module")
def server():
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    proxy = Proxy(moto.get_host_and_port()[1])
    with endpoint(proxy.server_address[1]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        patch.setattr(transfer, "PAUSES_S", (0, 0, 0, 0))
        patch.setattr(pack, "LEAST_BYTES", 1)
        # So that it is our retries that are tested, and not those of s3fs.
        patch.setattr("s3fs.S3FileSystem.retries", 1)
        fsspec.filesystem("s3").mkdir("bucket")
        yield proxy
    proxy.shutdown()
    proxy.server_close()
    moto.stop()


@pytest.fixture
def proxy(server):
    server.about, server.faults, server.requests = b"", [], []
    return server


def original(count=SHARDS * samplers.RUN, **arguments):
    defaults = {"pipeline": PLAIN, "storage": "none", "split": {"val": 0, "test": 0}, "batch_size": 64}
    return module(Noise(count), **defaults | arguments)


@pytest.fixture(scope="module")
def url(server, tmp_path_factory):
    original(cache_dir=tmp_path_factory.mktemp("cache")).export("s3://bucket/noise")
    return "s3://bucket/noise"


def new_url():
    return f"s3://bucket/{uuid.uuid4().hex}"


def remote(url, shards=None, **arguments):
    """A module whose cache holds so many shards."""
    return from_export(url, {"cache_gb": shards and shards * SHARD_BYTES / 1e9}, **{"batch_size": 64} | arguments)


def one_epoch(dm):
    return list(dm.train_dataloader())


def fetches(proxy):
    """How often each shard was asked for."""
    names = (line.split()[1].rpartition("/")[2] for line in proxy.requests if line.startswith("GET"))
    return collections.Counter(name for name in names if name.endswith(".npy") and ".rows" not in name)


def held_bytes():
    files = [
        file for file in cache_dir().glob("sources/*.export/*.npy*") if NAME.match(file.name.removesuffix(".partial"))
    ]
    return sum(file.stat().st_size for file in files)


def test_photos_go_to_s3_and_come_back_through_forked_workers(photos, proxy):
    dm, url = module(photos, codec="jpeg", executor=0), new_url()
    dm.export(url)
    exported = from_export(url, num_workers=2, multiprocessing_context="fork")
    assert_equal(everything(exported), everything(dm))
    assert sorted(fetches(proxy).values()) == [1, 1, 1]
    # The parent's connection has outlived its children.
    with pytest.raises(ExportError, match="holds an export already"):
        dm.export(url)


def test_a_forked_or_unpickled_dataset_fetches_for_itself(url, proxy):
    dataset, expected = remote(url).dataset("train"), original().dataset("train")
    assert_equal(dataset[0], expected[0])
    assert Child(lambda: dataset[500][0].tolist()).result() == expected[500][0].tolist()
    assert_equal(pickle.loads(pickle.dumps(dataset))[1000], expected[1000])
    assert sum(fetches(proxy).values()) == 3


def test_ranks_that_share_a_cache_fetch_each_shard_once_and_later_runs_none(url, proxy):
    def total():
        return [images.sum().item() for images, _ in one_epoch(remote(url))]

    expected = [images.sum().item() for images, _ in one_epoch(original())]
    ranks = [Child(total), Child(total)]
    assert [rank.result() for rank in ranks] == [expected] * 2
    assert total() == expected
    assert list(fetches(proxy).values()) == [1] * SHARDS


def test_shards_are_fetched_before_their_batches_are_asked_for(url, proxy):
    batches = iter(remote(url, shuffle=False).train_dataloader())
    next(batches)
    wait_until(lambda: len(fetches(proxy)) == SHARDS)
    batches.close()


def test_the_shards_of_patches_are_fetched_ahead_too(url, proxy):
    batches = iter(remote(url, shuffle=False, patches=(8, 4)).train_dataloader())
    # Finding the windows has read every image.
    for file in cache_dir().glob("sources/*.export/*.npy"):
        file.unlink()
    proxy.requests.clear()
    next(batches)
    wait_until(lambda: len(fetches(proxy)) == SHARDS)
    batches.close()


def test_fetching_stays_ahead_and_within_a_small_cache(url, proxy, monkeypatch):
    monkeypatch.setattr(samplers, "WINDOW", samplers.RUN)
    fetch, seen = transfer.ExportLocation.fetch, []

    def watched(place, name, file):
        with contextlib.suppress(FileNotFoundError):
            seen.append(held_bytes())
        fetch(place, name, file)

    monkeypatch.setattr(transfer.ExportLocation, "fetch", watched)
    dm = remote(url, 8, shuffle="shards")
    assert_equal(one_epoch(dm), one_epoch(original(shuffle="shards")))
    assert 6 * SHARD_BYTES < max(seen) <= 8 * SHARD_BYTES
    assert sum(fetches(proxy).values()) <= 2 * SHARDS
    # A map would keep an evicted file on the disk.
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert not [line for line in maps if str(cache_dir()) in line and ".npy" in line]


def test_a_cache_of_two_shards_serves_workers_in_a_global_shuffle_with_a_warning(url, proxy):
    few = {"samples_per_epoch": 24, "batch_size": 4}
    with pytest.warns(LazyDataWarning, match="fetched many times an epoch. Raise data.source.cache_gb"):
        batches = one_epoch(remote(url, 2, num_workers=2, multiprocessing_context="fork", **few))
    assert_equal(batches, one_epoch(original(**few)))
    with pytest.raises(ConfigError, match=r"has a shard of .* Raise data\.source\.cache_gb"):
        one_epoch(remote(url, 0.5))


def test_a_fork_waits_for_the_fetches_that_are_under_way(url, proxy, monkeypatch):
    entered, release, fetch = threading.Event(), threading.Event(), transfer.ExportLocation.fetch
    dm = remote(url, shuffle=False)
    dm.dataset("train")[0]
    running = []

    def slow(place, name, file):
        running.append(name)
        entered.set()
        release.wait(120)
        fetch(place, name, file)
        running.remove(name)

    monkeypatch.setattr(transfer.ExportLocation, "fetch", slow)
    next(batches := iter(dm.train_dataloader()))
    assert entered.wait(120)
    # Hooks run in reverse order, so this one lets the fetches go on just before the package's own waits for them.
    os.register_at_fork(before=release.set)
    assert Child(lambda: running).result() == []
    batches.close()


def test_the_room_of_a_process_that_died_while_fetching_is_taken_back(url, proxy):
    dataset = remote(url, 1).dataset("train")

    def die():
        fetch = transfer.ExportLocation.fetch
        transfer.ExportLocation.fetch = lambda place, name, file: (
            fetch(place, name, file) if ".rows" in name else os.kill(os.getpid(), signal.SIGKILL)
        )
        dataset[UNFETCHED]

    assert Child(die).exit_code() == -signal.SIGKILL
    assert list(cache_dir().rglob("*.partial"))
    assert_equal(dataset[1000], original().dataset("train")[1000])
    assert not list(cache_dir().rglob("*.partial"))


@pytest.mark.parametrize("about", [b".index", b".npy"])
def test_dropped_connections_and_changed_bytes_are_tried_again(url, proxy, about):
    proxy.about, proxy.faults = about, ["reset", "cut", "flip", "cut"]
    assert_equal(remote(url).dataset("train")[5], original().dataset("train")[5])
    assert not proxy.faults


def test_a_large_file_goes_on_from_its_last_good_piece(url, proxy, monkeypatch):
    dataset = remote(url).dataset("train")
    monkeypatch.setattr(transfer, "PIECE_BYTES", 10_000)
    proxy.about, proxy.faults, proxy.requests = b"-24704.npy", [None, None, "cut"], []
    assert_equal(dataset[UNFETCHED], original().dataset("train")[UNFETCHED])
    assert list(fetches(proxy).values()) == [4]


def test_a_fault_that_lasts_is_an_error_and_leaves_nothing_in_the_cache(url, proxy):
    dataset = remote(url).dataset("train")
    held = held_bytes()
    for fault, said in (("flip", "fails its checksum"), ("reset", "Check the connection")):
        proxy.about, proxy.faults = b".npy", [fault] * 100
        with pytest.raises(ExportError, match=rf"s3://bucket/noise/.*\.npy cannot be read: .*{said}"):
            dataset[UNFETCHED]
        assert held_bytes() == held
    proxy.faults = []
    assert_equal(dataset[UNFETCHED], original().dataset("train")[UNFETCHED])


def test_an_upload_is_tried_again_and_one_that_fails_is_no_export(proxy):
    proxy.about, proxy.faults = b"PUT", ["reset"] * 100
    with pytest.raises(ExportError, match="cannot be written"):
        original(20).export(url := new_url())
    with pytest.raises(MissingFileError, match=r"has no export\.json"):
        remote(url)
    proxy.faults = ["reset"] * 3
    original(20).export(url)
    assert not proxy.faults
    assert_equal(one_epoch(remote(url)), one_epoch(original(20)))


def test_other_objects_are_safe_and_a_replaced_export_is_noticed(proxy):
    s3, url = fsspec.filesystem("s3"), new_url()
    s3.pipe(f"{url}/mine/notes.txt", b"mine")
    with pytest.raises(ExportError, match=r"holds other files \(mine\)"):
        original(20).export(url, overwrite=True)
    # As a console makes a folder.
    requests.put(f"{os.environ['AWS_ENDPOINT_URL']}/{url[5:]}/out/", timeout=120).raise_for_status()
    original(20).export(f"{url}/out")
    one_epoch(remote(f"{url}/out"))
    original(30).export(f"{url}/out/", overwrite=True)
    assert_equal(one_epoch(remote(f"{url}/out")), one_epoch(original(30)))
    assert s3.cat(f"{url}/mine/notes.txt") == b"mine"


def test_a_missing_bucket_server_or_package_is_named(proxy, monkeypatch):
    with pytest.raises(ExportError, match="Create its bucket"):
        original(20).export("s3://absent/noise")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with endpoint(closed.getsockname()[1]), pytest.raises(ExportError, match="Check the connection"):
            remote(new_url())
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(MissingExtraError, match=r"\[s3\]"):
        remote(new_url())


def test_fetched_shards_are_listed_and_cleaned_unless_in_use(url, proxy):
    assert Child(lambda: len(one_epoch(remote(url)))).result() == 24
    (folder,) = cache_dir().glob("sources/*.export")
    (entry,) = lazydata("cache", "list", "--json").json["side_files"]
    assert entry["what"].endswith(url) and not entry["in_use"]
    assert entry["bytes"] >= held_bytes() > 0
    running = remote(url).dataset("train")
    assert lazydata("cache", "clean", "--older-than", 0, "--json").json["in_use"] == [entry["name"]]
    assert held_bytes() > 0
    del running
    gc.collect()
    (folder / "mine.txt").write_text("mine")
    assert lazydata("cache", "clean", "--older-than", 0).status == 0
    assert [file.name for file in folder.iterdir()] == ["mine.txt"]


def test_two_ranks_with_workers_train_from_s3_through_one_small_cache(url, proxy, tmp_path):
    # A new process, since one that has used autograd cannot fork ranks.
    launch(Path(__file__).with_name("ranks_on_s3.py"), url, 4 * SHARD_BYTES / 1e9, tmp_path, cwd=tmp_path)
    sums = zip(*(map(int, (tmp_path / f"rank{rank}").read_text().split()) for rank in (0, 1)), strict=True)
    expected = [images.sum().item() for images, _ in one_epoch(original(shuffle=False, batch_size=128))]
    assert [sum(pair) for pair in sums] == expected
    assert held_bytes() <= 4 * SHARD_BYTES


def test_the_commands_of_the_manual_train_from_s3(proxy, photos, tmp_path):
    commands = code_block("docs/cluster.md", "s3://", "sh").replace("data/shapes", str(photos))
    export, train = map(shlex.split, commands.splitlines())
    assert lazydata(*export[1:]).status == 0
    dm = from_hydra(tmp_path, *train[2:], "data.num_workers=0")
    assert sum(len(labels) for _, labels in dm.train_dataloader()) == 48
    assert "There is no cache: this source is read where it lies." in lazydata("info", *train[2:]).out
