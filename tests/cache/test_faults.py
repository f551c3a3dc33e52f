"""Samples that crash a worker or meet a passing fault, and builds that are refused."""

import errno
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import albumentations as A
import numpy as np
import pytest
from support.caches import Child, Listed, account, assert_samples, cache_dir, cached, forking, noisy, records, unsplit

from lightning_lazydata.errors import LazyDataError, UnreadableError, WorkerError


def numbered(count):
    return Listed([{"image": np.full((4, 4, 3), number, np.uint8)} for number in range(count)])


def crash_on(*numbers):
    def step(sample):
        if sample["image"][0, 0, 0] in numbers and os.environ.get("CRASH"):
            os._exit(3)
        return sample

    return step


@pytest.fixture
def crashing(monkeypatch):
    monkeypatch.setenv("CRASH", "1")


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 0], ids=["in the build", "in the trial"])
def test_a_sample_that_crashes_a_worker_is_named_skipped_and_tried_again(number, crashing):
    def make(**arguments):
        return unsplit(numbered(64), [crash_on(number)], **({"executor": 2} | arguments))

    def run():
        with pytest.raises(UnreadableError, match=rf"(?s)^1 sample .*0000{number}: it crashed .*exit code 3"):
            make().prepare_data()
        assert records() == 63
        assert account(dm := make(on_error="skip", executor=0)) == "reusing 63 samples"
        assert list(dm.skipped) == [f"0000{number}"]
        del os.environ["CRASH"]
        dm = make()
        assert f"0000{number} can now be read" in account(dm)
        assert_samples(cached(dm), numbered(64).samples)

    Child(run).result()


@pytest.mark.slow
def test_a_worker_that_is_killed_once_costs_no_sample(tmp_path):
    def step(sample):
        if sample["image"][0, 0, 0] == 1 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    assert_samples(cached(unsplit(numbered(64), [step], executor=2)), numbered(64).samples)
    assert (tmp_path / "killed").exists()


@pytest.mark.slow
def test_a_step_that_always_crashes_is_not_blamed_on_the_samples(crashing):
    dm = unsplit(numbered(64), [crash_on(*range(64))], executor=1, on_error="skip")
    assert "WorkerError: Most samples crash" in Child(dm.prepare_data).outcome()[1]
    del os.environ["CRASH"]
    assert_samples(cached(dm), numbered(64).samples)


def test_a_users_executor_that_dies_names_the_unfinished_samples(crashing):
    # Forked, since a fork server has the environment of its own start.
    with (
        ProcessPoolExecutor(1, forking()) as executor,
        pytest.raises(WorkerError, match=r"Unfinished were .*00001.*executor=1"),
    ):
        unsplit(numbered(64), [crash_on(1)], executor=executor).prepare_data()


@pytest.mark.parametrize("cause", [MemoryError(), OSError(errno.EIO, "Input/output error")], ids=repr)
def test_a_passing_fault_is_not_remembered(cause, monkeypatch):
    def step(sample):
        if sample["image"][0, 0, 0] % 2 and os.environ["FAULT"]:
            raise UnreadableError("failed") from type(cause)(*cause.args)
        return sample

    monkeypatch.setenv("FAULT", "1")
    account(dm := unsplit(numbered(8), [step], on_error="skip"))
    assert len(dm.skipped) == 4
    assert not list(cache_dir().glob("*/shards/*.json"))
    monkeypatch.setenv("FAULT", "")
    assert account(unsplit(numbered(8), [step])).startswith("reusing 4 samples; building 4")


def test_running_out_of_memory_names_the_sample_and_skips_nothing():
    def step(sample):
        return {"image": np.zeros(1 << 60, np.uint8)} if sample["image"][0, 0, 0] == 1 else sample

    with pytest.raises(MemoryError, match="00001: out of memory") as caught:
        unsplit(numbered(8), [step], on_error="skip").prepare_data()
    assert isinstance(caught.value, LazyDataError)


@pytest.mark.parametrize("step", [A.RandomCrop(4, 4), lambda sample: 1 / 0], ids=["random", "failing"])
def test_a_refused_pipeline_leaves_no_store(step):
    with pytest.raises(LazyDataError):
        unsplit(noisy(4), [step]).prepare_data()
    assert not list(cache_dir().glob("*-0"))
