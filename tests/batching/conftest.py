import pytest
from support.common import assert_same

from lightning_lazydata.batching.compiled import CompiledBatch
from lightning_lazydata.kernels import available
from lightning_lazydata.pipeline.adapters import planners


@pytest.fixture
def compiled(monkeypatch):
    """The batches that the kernels have made."""
    made, execute = [], CompiledBatch.execute
    monkeypatch.setattr(CompiledBatch, "execute", lambda *given: made.append(True) or execute(*given))
    return made


@pytest.fixture
def both_ways(monkeypatch, compiled):
    """Checks that a module's batches are those of the library, and returns whether the kernels made them."""

    def check(make, stage="train"):
        with monkeypatch.context() as patched:
            patched.setenv(available.SWITCH, "0")
            patched.setattr(planners, "PLANNERS", {})
            expected = list(make().dataloader("train", stage))
        loader = make().dataloader("train", stage)
        compiled.clear()
        assert_same(list(loader), expected)
        return len(compiled) == len(expected)

    return check
