"""Tensor parallelism, sharded models, XLA and nodes with their own disks, as far as CPUs can stand in for them."""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch.strategies import XLAStrategy
from lightning.pytorch.trainer.states import TrainerStatus
from support import sharded
from support.ddp import launch

from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.selection import OrderState

pytestmark = pytest.mark.slow


def reports(folder, photos, scenario, ranks):
    launch(sharded.__file__, folder, photos, scenario, ranks)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_tensor_parallel_peers_under_fabric_get_the_same_batches(photos, tmp_path):
    first, first_peer, second, second_peer = reports(tmp_path, photos, "tensor_parallel", 4)
    assert (first["rank"], second["rank"]) == (0, 1)
    assert first == first_peer and second == second_peer
    assert len({key for key, _, _ in first["photos"] + second["photos"]}) == 48 == 2 * len(first["photos"])
    assert sorted(first["stream"] + second["stream"]) == list(range(16))


def test_a_sharded_model_predicts_a_stream_with_uneven_shards_only_if_repeats_are_accepted(photos, tmp_path):
    short, long = reports(tmp_path, photos, "sharded_prediction", 2)
    assert long["predictions"] == [[10, 11], [12, 13], [14, 15]]
    assert short["predictions"] == [[0, 1], [12, 13], [12, 13]]
    assert "would repeat another rank's batch" in short["said"]


def test_nodes_with_their_own_caches_list_the_source_once_each(photos, tmp_path):
    ranks = reports(tmp_path, photos, "own_disks", 4)
    assert ranks[0]["index"] == ranks[1]["index"] != ranks[2]["index"] == ranks[3]["index"]
    assert [rank["scans"] for rank in ranks] == [1, 0, 1, 0]
    keys = [key for rank in ranks for key in rank["keys"]]
    assert len(keys) == len(set(keys)) == 48


def test_any_value_survives_the_broadcast_of_lightnings_xla_strategy(monkeypatch):
    wire = []

    def broadcast(rank, tensors, root_ordinal):
        # XLA adds up all ranks' tensors, having zeroed all but the root's.
        if rank == root_ordinal:
            wire.append(tensors[0])
        else:
            tensors[0].zero_().add_(wire.pop(0))

    def run(rank, value):
        model = SimpleNamespace(collective_broadcast=functools.partial(broadcast, rank))
        for name in ("torch_xla", "torch_xla.core", "torch_xla.core.xla_model"):
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(core=SimpleNamespace(xla_model=model)))
        strategy = SimpleNamespace(_launched=True, root_device="cpu")
        strategy.broadcast = functools.partial(XLAStrategy.broadcast, strategy)
        state = SimpleNamespace(status=TrainerStatus.RUNNING)
        return distributed.from_rank_zero(
            SimpleNamespace(state=state, strategy=strategy, is_global_zero=not rank), value
        )

    run(0, (Path("a/b.index"), OrderState()))
    path, order = run(1, None)
    assert path == Path("a/b.index") and type(order) is OrderState
