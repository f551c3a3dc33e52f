"""What a cluster's jobs meet: bound tasks, nested cgroups, limits on memory, and plain file systems and servers."""

import errno
import fcntl
import functools
import http.server
import os
import threading

import pytest
from support.common import assert_same, epoch, module
from support.exports import assert_equal, everything, from_export
from support.programs import run_python

from lightning_lazydata import system
from lightning_lazydata.errors import CacheError
from lightning_lazydata.files.arrayfile import map_file
from lightning_lazydata.shards import transfer


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes this process's cgroups, and their files."""
    monkeypatch.setattr(system, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")

    def write(own, files):
        (tmp_path / "own").write_text(own)
        for name, text in files.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("mask", "of_job", "workers"),
    [(8, 32, 8), (32, 32, 8), (16, 32, 8), (64, 32, 8), (8, 8, 2), (8, None, 2)],
    ids=["bound", "unbound", "bound to a socket", "not confined", "one task", "no SLURM"],
)
def test_each_of_four_ranks_gets_its_share_of_the_jobs_cpus(photos, monkeypatch, cgroups, mask, of_job, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(mask)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(of_job or ""))
    # Forked workers are small, so memory sets no lower limit.
    dm = module(photos, num_workers="auto", executor=0, batch_size=1, multiprocessing_context="fork")
    assert dm.train_dataloader().num_workers == workers


V2 = {"job/memory.max": 7000, "job/step/memory.max": "max", "job/step/task/memory.max": 9000, "other/memory.max": 5}
V2 |= {"job/step/cpu.max": "250000 100000", "job/step/task/cpu.max": "max 100000"}
V1 = {"memory/job/memory.limit_in_bytes": 7000, "memory/job/step/memory.limit_in_bytes": 2**63 - 4096}
V1 |= {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10, "cpu/a/cpu.cfs_quota_us": 25}
V1 |= {"cpu/a/cpu.cfs_period_us": 10}


@pytest.mark.parametrize(
    ("own", "files"), [("0::/job/step/task\n", V2), ("4:memory:/job/step\n2:cpu,cpuacct:/a/b\n0::/\n", V1)]
)
def test_the_lowest_limit_of_the_cgroups_above_a_process_counts(cgroups, monkeypatch, own, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    cgroups(own, files)
    assert (system.usable_cpus(), system.usable_memory()) == (3, 7000)


@pytest.mark.integration
def test_a_file_larger_than_ram_and_ulimit_is_mapped_in_another_process(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(size := 4 * system.usable_memory() + (16 << 30))
    done = run_python(
        "-c",
        f"""
import resource
from lightning_lazydata.files.arrayfile import map_file
resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
print(len(data := map_file({str(tmp_path / "sparse")!r})), data[-1])
""",
    )
    assert done.stdout.split() == [str(size), "0"], done.stderr


def test_a_map_is_read_only_holds_no_descriptor_and_ends_with_its_last_view(tmp_path):
    def maps():
        with open("/proc/self/maps") as file:
            return [line.split()[1] for line in file if str(tmp_path) in line]

    (tmp_path / "file").write_bytes(b"abc")
    descriptors = len(os.listdir("/proc/self/fd"))
    view = map_file(tmp_path / "file")[1:]
    assert maps() == ["r--p"] and len(os.listdir("/proc/self/fd")) <= descriptors
    assert view.tobytes() == b"bc" and not view.flags.writeable
    del view
    assert maps() == []


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_without_flock_a_build_names_the_cause_and_a_finished_cache_is_read(photos, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    expected = epoch(photos)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert_same(epoch(photos), expected)
    with pytest.raises(CacheError, match=r"^The file system of .* has no locks \(flock\)"):
        epoch(photos, cache_dir=tmp_path / "new")


@pytest.mark.slow
def test_an_export_is_read_from_a_server_without_ranges(photos, tmp_path, monkeypatch):
    (dm := module(photos)).export(tmp_path / "export")
    monkeypatch.setattr(transfer, "PIECE_BYTES", 1000)
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert_equal(everything(from_export(f"http://127.0.0.1:{server.server_port}/export")), everything(dm))
        finally:
            server.shutdown()
