"""The DataLoader arguments, and errors that arise in a worker."""

import gc
import multiprocessing
import os
import signal
import threading
import time

import albumentations as A
import pytest
import torch
from support.common import assert_same, epoch, module, ready
from support.streams import Counting
from support.workers import big, running, wait_until
from torch.utils.data import get_worker_info

from lightning_lazydata import Combined, LazyDataModule, Pipeline, system
from lightning_lazydata.errors import BatchError, ConfigError, StepError, WorkerError


def own_pid(items):
    return os.getpid()


def in_workers(action):
    def step(sample):
        if get_worker_info():
            action()
        return sample

    return big(step)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [True, False])
def test_persistent_workers_serve_every_epoch_and_end_with_the_loader(photos, persistent):
    loader = ready(photos, num_workers=2, collate_fn=own_pid, persistent_workers=persistent).train_dataloader()
    first, second = set(loader), set(loader)
    assert len(first) == 2 and bool(first & second) == persistent
    assert all(map(running, first)) == persistent
    loader.cycle = loader
    del loader
    gc.collect()
    assert not any(map(running, first | second))


# Only a fork hands a list or a counter on in a closure.
FORKED = {"multiprocessing_context": "fork"}


@pytest.mark.slow
def test_worker_init_fn_runs_once_in_each_worker(photos):
    called = []
    functions = {"worker_init_fn": called.append, "collate_fn": lambda _: (*called,)}
    assert set(epoch(photos, num_workers=2, **functions, **FORKED)) == {(0,), (1,)}


@pytest.mark.parametrize("factor", [1, 4])
def test_prefetch_factor_is_how_far_a_worker_runs_ahead(photos, factor):
    made = multiprocessing.Value("i", 0)

    def count(items):
        time.sleep(0.01)
        made.value += 1

    batches = iter(
        ready(
            photos, num_workers=1, batch_size=2, prefetch_factor=factor, collate_fn=count, **FORKED
        ).train_dataloader()
    )
    next(batches)
    wait_until(lambda: made.value >= 1 + factor)
    time.sleep(0.1)
    assert made.value == 1 + factor


@pytest.mark.slow
def test_the_next_epoch_is_begun_before_it_is_asked_for_and_that_work_is_kept(photos):
    made = multiprocessing.Value("i", 0)

    def number(items):
        made.value += 1
        return made.value

    loader = ready(photos, num_workers=1, collate_fn=number, **FORKED).train_dataloader()
    assert list(loader) == [1, 2, 3, 4, 5, 6]
    wait_until(lambda: made.value > 6)
    assert list(loader) == [7, 8, 9, 10, 11, 12]


@pytest.mark.slow
def test_options_that_need_workers_are_dropped_without_them(photos):
    options = {"persistent_workers": True, "prefetch_factor": 4, "timeout": 5, "multiprocessing_context": "spawn"}
    assert_same(epoch(photos, worker_init_fn=lambda number: 1 / 0, **options), epoch(photos))


@pytest.mark.slow
def test_pin_memory_pins_where_there_is_cuda_and_changes_no_value(photos):
    batches = epoch(photos, num_workers=1, pin_memory=True)
    assert batches[0][0].is_pinned() == torch.cuda.is_available()
    assert_same(batches, epoch(photos))


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_workers", -1), ("num_workers", "all"), ("prefetch_factor", 0), ("timeout", -1), ("pin_memory", "yes")],
)
def test_a_bad_option_is_refused_by_name(photos, name, value):
    with pytest.raises(ConfigError, match=f"data.{name}"):
        module(photos, **{name: value})


@pytest.mark.parametrize(
    ("cpus", "gigabytes", "arguments", "workers"),
    [
        (3, 64, {}, 3),
        (64, 64, {}, 16),
        (64, 64, {"batch_size": 12}, 4),
        (64, 64, {"batch_size": 64}, 0),
        (64, 4, {"multiprocessing_context": "spawn"}, 2),
    ],
)
def test_auto_follows_cpus_memory_and_steps(photos, monkeypatch, cpus, gigabytes, arguments, workers):
    monkeypatch.setattr(system, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(system, "usable_memory", lambda: gigabytes << 30)
    dm = ready(photos, num_workers="auto", executor=0, **({"batch_size": 1} | arguments))
    assert dm.train_dataloader().num_workers == workers


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    assert (system.usable_cpus(), system.usable_memory()) == (1, 1_000_000)
    (tmp_path / "memory.max").write_text("max\n")
    assert system.usable_memory() > 1_000_000


@pytest.mark.slow
def test_timeout_ends_a_stuck_worker_and_names_the_option(photos):
    others = set(multiprocessing.active_children())
    with pytest.raises(WorkerError, match=r"in 0\.2 seconds\. Raise data\.timeout"):
        epoch(photos, num_workers=2, timeout=0.2, pipeline=in_workers(lambda: time.sleep(600)))
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.slow
def test_a_failing_step_is_named_with_its_sample_and_line(photos):
    with pytest.raises(StepError, match=r"_\d{3}\.jpg") as caught:
        epoch(photos, num_workers=2, pipeline=in_workers(lambda: 1 / 0))
    assert "data.pipeline.train.step" in str(caught.value) and "1 / 0" in "".join(caught.value.__notes__)


@pytest.mark.parametrize("argument", ["collate_fn", "worker_init_fn"])
def test_a_users_error_arrives_as_itself(photos, argument):
    def fail(given):
        raise RuntimeError("my own words")

    with pytest.raises(RuntimeError, match="my own words") as caught:
        epoch(photos, num_workers=1, **{argument: fail})
    assert caught.type is RuntimeError


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_an_error_that_cannot_be_unpickled_keeps_its_words(photos):
    def fail(items):
        raise Awkward("this", "that")

    with pytest.raises(WorkerError, match="Awkward: this and that"):
        epoch(photos, num_workers=1, collate_fn=fail)


def test_a_batch_that_cannot_be_pickled_is_an_error_not_a_wait(photos):
    with pytest.raises(TypeError, match="cannot pickle"):
        epoch(photos, num_workers=1, collate_fn=lambda items: threading.Lock())


@pytest.mark.parametrize("workers", [0, 2])
def test_images_of_different_sizes_name_two_and_the_stage(photos, workers):
    with pytest.raises(BatchError, match=r"\.jpg has \d+x\d+.* and .*\.jpg has \d+x\d+.*data\.pipeline\.train"):
        epoch(photos, num_workers=workers, pipeline=Pipeline())


@pytest.mark.parametrize(
    ("end", "words"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed.*data.num_workers"), (lambda: os._exit(3), "code 3")],
)
def test_a_dead_worker_is_a_clear_error(photos, end, words):
    with pytest.raises(WorkerError, match=words):
        epoch(photos, num_workers=2, pipeline=in_workers(end))


@pytest.mark.slow
def test_a_worker_killed_halfway_through_a_message_is_an_error_at_the_next_batch(photos):
    loader = ready(photos, num_workers=2, batch_size=1, collate_fn=lambda _: (os.getpid(), bytes(1 << 20)))
    batches = iter(loader := loader.train_dataloader())
    pids = {next(batches)[0] for _ in range(2)}
    # Time for a worker to fill the pipe, and wait there with the rest of its message.
    time.sleep(0.3)
    os.kill(min(pids), signal.SIGKILL)
    wait_until(lambda: not any(map(running, pids)))
    with pytest.raises(WorkerError, match=f"pid {min(pids)}. was killed"):
        list(batches)
    assert sum(1 for _ in loader) == len(loader)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_workers_leave_a_signal_to_the_whole_job_to_their_parent(photos, sent):
    loader = ready(photos, num_workers=2, collate_fn=own_pid).train_dataloader()
    for pid in (pids := set(loader)):
        os.kill(pid, sent)
    assert {*loader, *loader, *loader} == pids


@pytest.mark.parametrize(
    ("name", "start"), [("SIGUSR1", "fork"), ("SIGQUIT", "fork"), ("SIGHUP", "fork"), ("SIGHUP", "forkserver")]
)
@pytest.mark.parametrize("stage", ["fixed", "train"])
def test_workers_leave_a_jobs_signal_to_the_main_process(photos, tmp_path, name, start, stage):
    """Lightning's handler of SLURM's requeue signal saves a checkpoint, which in a worker would be of step 0."""
    number, parent = getattr(signal, name), os.getpid()

    def signalled(sample):
        if os.getpid() != parent:
            os.kill(os.getpid(), number)
        return sample

    stages = {"fixed": [A.Resize(8, 8)], "train": []}
    stages[stage].append(signalled)
    before = signal.signal(number, lambda *_: (tmp_path / "saved").touch())
    try:
        workers = {"num_workers": 1, "executor": 1, "multiprocessing_context": start}
        assert len(epoch(photos, pipeline=Pipeline(**stages), **workers)) == 6
        assert not (tmp_path / "saved").exists()
        os.kill(parent, number)
        assert (tmp_path / "saved").exists()
    finally:
        signal.signal(number, before)


def test_an_edit_of_a_loader_that_would_do_nothing_is_refused(photos):
    loader = ready(photos).train_dataloader()
    with pytest.raises(ConfigError, match=r"Setting dataset\.transform would change nothing"):
        loader.dataset.transform = A.Blur()
    for dm in (module(photos), Combined(one=module(photos), other=module(photos)), LazyDataModule(Counting(4))):
        loader = dm.train_dataloader()
        loader.collate_fn = len
        with pytest.raises(ConfigError, match="collate_fn would change nothing"):
            next(iter(loader))
