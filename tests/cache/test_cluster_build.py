"""Builds on a real Dask cluster on loopback, and on other executors."""

import logging
import multiprocessing
import os
import random
import shlex
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import albumentations as A
import cv2
import dask
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context
from support.caches import cache_dir, tables
from support.command import lazydata
from support.common import assert_same, code_block, epoch, module
from support.programs import PRELOADED

from lightning_lazydata import Pipeline
from lightning_lazydata.cache.build import cluster as dask_support
from lightning_lazydata.errors import ConfigError, MissingExtraError, StepError, WorkerError

# A path that is another folder for each process, as a node's own disk is.
OWN_DISK = Path("/proc/self/cwd")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def local_cluster(workers):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        worker_dashboard_address=None,
        # Without a dashboard, the scheduler still serves its health page, by default on every interface.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


@pytest.fixture(scope="module")
def cluster():
    # The workers come from a server that has done the imports once, so one that is killed is soon back.
    settings = {"distributed.worker.multiprocessing-method": "forkserver", "distributed.scheduler.allowed-failures": 1}
    with dask.config.set(settings):
        # Its first call sets a list of imports of its own.
        get_mp_context()
        multiprocessing.set_forkserver_preload([*PRELOADED, "distributed"])
        with local_cluster(2) as started:
            yield started


@pytest.fixture
def address(cluster):
    cluster.wait_for_workers(2, timeout=300)
    return cluster.scheduler_address


def pipeline(*steps):
    return Pipeline(fixed=[A.Resize(32, 32), *steps], train=[A.RandomCrop(28, 28)], eval=[A.CenterCrop(28, 28)])


def in_workers(act):
    """A step that changes nothing, and calls `act` unless it runs in this process."""
    here = os.getpid()

    def step(sample):
        if os.getpid() != here:
            act()
        return sample

    return step


@pytest.fixture(scope="module")
def expected(photos, tmp_path_factory):
    return epoch(photos, pipeline=pipeline(), executor=0, cache_dir=tmp_path_factory.mktemp("local"))


@pytest.mark.integration
def test_a_cluster_builds_offline_copies(photos, address, tmp_path):
    calls = tmp_path / "calls"
    steps = [A.Rotate(p=1), in_workers(calls.touch)]
    copying = Pipeline(fixed=[A.Resize(32, 32)], offline=steps, copies=2)
    local = epoch(photos, pipeline=copying, executor=0, cache_dir=tmp_path / "local")
    assert not calls.exists()
    assert_same(epoch(photos, pipeline=copying, executor=address), local)
    assert calls.exists()


@pytest.mark.integration
def test_a_cluster_builds_the_batches_of_a_local_build_even_if_a_worker_is_killed(photos, address, expected, tmp_path):
    calls, killed = tmp_path / "calls", tmp_path / "killed"

    def note_and_die_once():
        with open(calls, "a") as file:
            file.write(f"{os.getpid()}\n")
        if len(calls.read_text().split()) >= 25 and not killed.exists():
            killed.mkdir(exist_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)

    assert_same(epoch(photos, pipeline=pipeline(in_workers(note_and_die_once)), executor=address), expected)
    assert killed.exists()
    assert len(calls.read_text().split()) > 60
    assert not list(cache_dir().glob("*/work/*/*"))


@pytest.mark.integration
def test_samples_that_kill_every_worker_end_the_build(photos, address):
    fatal = in_workers(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(WorkerError, match="died on the same samples"):
        module(photos, pipeline=pipeline(fatal), executor=address).prepare_data()


@pytest.mark.integration
def test_a_workers_error_names_the_step_and_the_sample(photos, address):
    with pytest.raises(StepError, match=r"\.jpg: data\.pipeline\.fixed\.step failed .*ZeroDivisionError"):
        module(photos, pipeline=pipeline(in_workers(lambda: 1 / 0)), executor=address).prepare_data()


@pytest.mark.integration
@on_linux
def test_a_cache_folder_that_workers_cannot_see_is_named(photos, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WorkerError, match=f"cannot see the cache's folder {OWN_DISK}/mine. Set data.cache_dir"):
        module(photos, executor=address, cache_dir=OWN_DISK / "mine").prepare_data()


@pytest.mark.integration
@on_linux
def test_samples_that_workers_cannot_see_are_not_skipped(photos, address, monkeypatch):
    monkeypatch.chdir(photos.parent)
    with pytest.raises(WorkerError, match=r"this machine can read .* but a worker cannot"):
        module(OWN_DISK / photos.name, executor=address, on_error="skip").prepare_data()


@pytest.mark.integration
def test_workers_with_another_opencv_are_refused(photos, address, monkeypatch):
    monkeypatch.setattr(cv2, "__version__", "4.0.0")
    with pytest.raises(WorkerError, match=r"has cv2 .* and this machine has 4\.0\.0"):
        module(photos, executor=address).prepare_data()
    assert not tables()


@pytest.mark.integration
def test_an_unreachable_scheduler_is_an_error_unless_the_cache_is_complete(photos, expected, monkeypatch):
    monkeypatch.setattr(dask_support, "CONNECT_S", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(WorkerError, match=f"no Dask scheduler answers at {address}"):
            module(photos, pipeline=pipeline(), executor=address).prepare_data()
        module(photos, pipeline=pipeline(), executor=0).prepare_data()
        assert_same(epoch(photos, pipeline=pipeline(), executor=address), expected)


@pytest.mark.integration
def test_a_scheduler_with_no_workers_is_not_waited_for(photos, monkeypatch):
    monkeypatch.setattr(dask_support, "NO_WORKERS_S", 0.3)
    with local_cluster(0) as empty, pytest.raises(WorkerError, match="has had no workers"):
        module(photos, executor=empty.scheduler_address).prepare_data()


@pytest.mark.integration
@pytest.mark.parametrize(("lost", "said"), [("workers", "has had no workers"), ("scheduler", "was lost")])
def test_a_cluster_that_goes_away_midway_is_not_waited_for(photos, monkeypatch, lost, said):
    monkeypatch.setattr(dask_support, "NO_WORKERS_S", 0.3)
    monkeypatch.setattr(dask_support, "CONNECT_S", 3)
    # As if it had had a worker when the build began.
    monkeypatch.setattr(dask_support.DaskCluster, "threads", lambda self: 1)
    check = dask_support.DaskSession.check
    with local_cluster(0) as going:
        if lost == "scheduler":
            monkeypatch.setattr(dask_support.DaskSession, "check", lambda session: (going.close(), check(session)))
        with pytest.raises(WorkerError, match=said):
            module(photos, executor=going.scheduler_address).prepare_data()


@pytest.mark.integration
def test_other_ways_of_naming_dask_say_what_to_give(photos, cluster, monkeypatch):
    with Client(cluster, set_as_default=False) as client:
        for given in (cluster, client):
            with pytest.raises(ConfigError, match=f"Give '{cluster.scheduler_address}'"):
                module(photos, executor=given)
    with pytest.raises(ConfigError, match="as in tcp://host:8786"):
        module(photos, executor="dask")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError, match=r"\[dask\]"):
        module(photos, executor=cluster.scheduler_address).prepare_data()


@pytest.mark.slow
def test_threads_build_the_same_batches_and_leave_the_callers_random_state(photos, expected):
    def dawdle(sample):
        time.sleep(0.002)
        return sample

    before = random.getstate()
    with ThreadPoolExecutor(3) as threads:
        assert_same(epoch(photos, pipeline=pipeline(dawdle), executor=threads), expected)
    assert random.getstate() == before


@pytest.mark.integration
def test_the_command_of_the_manual_builds_on_the_cluster(photos, address, tmp_path):
    command = code_block("docs/cluster.md", "tcp://", "sh").replace("tcp://host:8786", address)
    words = shlex.split(command.replace("/shared/flowers", str(photos)).replace("/shared", str(tmp_path)))
    assert lazydata(*words[1:]).status == 0
    assert tables()
