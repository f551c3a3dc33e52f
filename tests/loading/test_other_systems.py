"""Windows, macOS, notebooks and containers, as far as Linux can stand in for them. Each is a program of its own."""

import json
import sys

import pytest
from support.programs import run_python
from support.workers import run_cell, running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Linux stands in for the others")]

NOTEBOOK = """
import json, multiprocessing, os, random, sys
multiprocessing.set_start_method(sys.argv[3])
multiprocessing.set_forkserver_preload(["lightning_lazydata.datamodule", "albumentations"])
import albumentations as A, lightning as L, psutil, torch
from support.common import assert_same, module
from lightning_lazydata import Pipeline
assert not hasattr(sys.modules["__main__"], "__file__")
photos, folder, MOST = sys.argv[1], sys.argv[2], 40

class Invert(A.ImageOnlyTransform):
    def apply(self, image, **params):
        return 255 - image

class Batch:
    def __init__(self, items):
        self.images, self.pid = torch.stack([image for image, _ in items]), os.getpid()

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.pids = torch.nn.Parameter(torch.ones(1)), [], set()
    def training_step(self, batch):
        assert type(batch) is Batch
        self.seen.append(batch.images), self.pids.add(batch.pid)
        return self.weight * batch.images.mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(steps, processes, cache, ckpt_path=None):
    pipeline = Pipeline(
        fixed=[Invert(p=1), lambda sample: {**sample, "image": sample["image"][:MOST, :MOST]}],
        train=[A.RandomCrop(32, 32), Invert(), lambda s: {**s, "image": s["image"] // random.randint(1, MOST)}],
    )
    dm = module(
        photos, pipeline=pipeline, cache_dir=f"{folder}/{cache}", num_workers=processes, executor=processes,
        collate_fn=lambda items: Batch(items), worker_init_fn=lambda number: None,
    )
    trainer = L.Trainer(
        max_steps=steps, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model := Model(), dm, ckpt_path=ckpt_path)
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    assert not multiprocessing.active_children()
    return model

whole = fit(14, 0, "here")
# The resumed run starts a process to build a new cache, and another to load from it.
first, rest = fit(4, 0, "here"), fit(14, 1, "there", f"{folder}/last.ckpt")
assert_same(first.seen + rest.seen, whole.seen)
assert len(rest.seen) == 10 and len(rest.pids) == 1 and os.getpid() not in rest.pids

loader = module(photos, num_workers=1, collate_fn=Batch).train_dataloader()
worker = psutil.Process(next(iter(loader)).pid)
assert str(loader.dataset.collator.samples.index.path) in [mapped.path for mapped in worker.memory_maps()]
print(json.dumps([child.pid for child in psutil.Process().children(recursive=True)]), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.integration
@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_a_notebook_builds_loads_resumes_maps_the_index_and_leaves_nothing_when_killed(photos, tmp_path, start):
    family = json.loads(run_cell(NOTEBOOK, photos, tmp_path, start, code_at_exit=-9).splitlines()[-1])
    assert len(family) >= 2
    wait_until(lambda: not any(map(running, family)))


def test_a_script_with_no_main_guard_is_told_so_and_does_not_hang(photos, tmp_path):
    (script := tmp_path / "unguarded.py").write_text(
        f"""
import sys
if __name__ != "__main__":
    sys.exit(1)  # What an unguarded script comes to in a spawned process, less the wait for its imports.
from support.common import epoch
table = bytes(1 << 20)
epoch({str(photos)!r}, num_workers=1, multiprocessing_context="spawn", collate_fn=lambda items: len(table))
"""
    )
    done = run_python(script)
    assert "WorkerError" in done.stderr and "if __name__ == '__main__':" in done.stderr.splitlines()[-1]


CONTAINER = """
import _multiprocessing, json, multiprocessing, os, shutil, sys, warnings
import torch
from support.common import assert_same, epoch, ready
from support.workers import big, shared_map_of
from lightning_lazydata.errors import LazyDataWarning
photos, folder, report = sys.argv[1], sys.argv[2], {}
os.environ["LAZYDATA_CACHE"] = folder

def attempt(name, expected, **arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dm = ready(photos, cache_dir=f"{folder}/{name}", **arguments)
        loader, shared = dm.train_dataloader(), set()
        for _ in range(2):
            loader.set_epoch(0)
            for batch, same in zip(loader, expected, strict=True):
                assert batch[0].equal(same[0]) and batch[1].equal(same[1])
                shared.add(bool(shared_map_of(batch[0])))
    said = [str(warning.message) for warning in caught if warning.category is LazyDataWarning]
    report[name] = {"said": said, "workers": loader.num_workers, "shared": sorted(shared)}

# Docker's 64 MB, which the workers draw on together.
free, usage, new_shared = multiprocessing.Value("q", 64 << 20), shutil.disk_usage, torch.UntypedStorage._new_shared

def take(size):
    with free.get_lock():
        if size > free.value:
            raise RuntimeError("No space left on device")
        free.value -= size
    return new_shared(size)

torch.UntypedStorage._new_shared = take
shutil.disk_usage = lambda path: usage(path)._replace(free=free.value) if path == "/dev/shm" else usage(path)
large = {"pipeline": big(size=448), "batch_size": 10}
attempt("small", epoch(photos, **large), num_workers=2, **large)

expected = epoch(photos)
# Without /dev/shm there is no shared memory, and there are no semaphores.
def no_semaphore(*arguments):
    raise FileNotFoundError(2, "No such file or directory")

free.value, _multiprocessing.SemLock = 0, no_semaphore
del os.pread, os.preadv, os.sched_getaffinity
# As on Windows, importing fcntl fails from here on, and what had imported it must do so anew.
for name in [name for name in sys.modules if name.startswith(("filelock", "lightning_lazydata", "support"))]:
    del sys.modules[name]
sys.modules["fcntl"] = None
from support.common import ready
from lightning_lazydata.errors import LazyDataWarning
attempt("auto", expected, num_workers="auto")
attempt("asked", expected, num_workers=2, storage="hdf5")
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def container(photos, tmp_path_factory):
    """What happened in a child that is given first 64 MB of shared memory, then none."""
    return json.loads(run_cell(CONTAINER, photos, tmp_path_factory.mktemp("caches")).splitlines()[-1])


def test_small_shared_memory_gives_one_warning_and_the_same_batches(container):
    (said,) = container["small"]["said"]
    assert "--shm-size" in said and container["small"]["shared"] == [False, True]


def test_nothing_needs_shared_memory_fcntl_or_pread(container):
    assert container["auto"] == {"said": [], "workers": 0, "shared": [False]}
    (said,) = set(container["asked"]["said"])
    assert "without /dev/shm" in said and container["asked"]["workers"] == 0
