import multiprocessing
import os
import runpy
from pathlib import Path

import pytest
from support.programs import PRELOADED

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["MASTER_ADDR"] = "127.0.0.1"
os.environ["OMP_NUM_THREADS"] = "1"
# The programs that tests start may import `support`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
# This process started before that path was set.
runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))
# A "forkserver" worker unpickles its arguments and imports the package as a "spawn" worker does, but starts at once.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(list(PRELOADED))


def pytest_configure(config):
    config.addinivalue_line("markers", "integration: the wheel, S3, Dask, whole trainings, and long runs of processes")


def pytest_collection_modifyitems(config, items):
    # Named in pyproject.toml, this class would make pytest import torch before it reads this file: too early for
    # OMP_NUM_THREADS, and in xdist's controller too.
    config.addinivalue_line("filterwarnings", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
    mark_slow(items)


def mark_slow(items):
    """Adds `slow` to integration tests, to tests on real data, and to all cases of a test but its first."""
    seen = set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if test in seen or "real_data" in item.fixturenames or item.get_closest_marker("integration"):
            item.add_marker("slow")
        seen.add(test)


@pytest.fixture(autouse=True)
def own_cache_and_seed(tmp_path, monkeypatch):
    """No test touches the user's cache, or inherits another test's seed_everything."""
    monkeypatch.setenv("LAZYDATA_CACHE", str(tmp_path / "cache"))
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
        monkeypatch.delenv(name)


@pytest.fixture
def settled(monkeypatch):
    """New files get stamps at once."""
    monkeypatch.setattr("lightning_lazydata.sources.base.SETTLED_NS", 0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """60 small JPEGs of several sizes, 20 in each of the classes cat, dog and fox. Shared: do not change them."""
    # Imported here, since xdist's controller reads this file too, and would import torch before starting its workers.
    from support.common import draw_photos

    return draw_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("LAZYDATA_TEST_DATA", ""))
    if not (folder / "flowers").is_dir():
        pytest.skip("LAZYDATA_TEST_DATA does not point at the real data sets")
    return folder.resolve()


@pytest.fixture
def compiled(monkeypatch):
    """The batches that have been made whole, from one plan."""
    from lightning_lazydata.batching.compiled import CompiledBatch

    made, execute = [], CompiledBatch.execute
    monkeypatch.setattr(CompiledBatch, "execute", lambda *given: made.append(True) or execute(*given))
    return made


@pytest.fixture
def both_ways(monkeypatch, compiled):
    """Checks that a module's batches are those of the libraries, and returns whether each was made whole."""
    from support.common import assert_same

    def check(make, stage="train"):
        with monkeypatch.context() as patched:
            patched.setenv("LAZYDATA_LIBRARIES_ONLY", "1")
            expected = list(make().dataloader("train", stage))
        loader = make().dataloader("train", stage)
        compiled.clear()
        assert_same(list(loader), expected)
        return len(compiled) == len(expected)

    return check
