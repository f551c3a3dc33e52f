"""Tensor parallelism, sharded models, XLA and nodes with their own disks, as far as CPUs can stand in for them."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import torch
from lightning.pytorch.trainer.states import TrainerStatus
from support import sharded
from support.ddp import launch

from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.order import OrderState


def reports(folder, photos, scenario, ranks):
    launch(sharded.__file__, folder, photos, scenario, ranks)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_tensor_parallel_peers_under_fabric_get_the_same_batches(photos, tmp_path):
    first, first_peer, second, second_peer = reports(tmp_path, photos, "tensor_parallel", 4)
    assert (first["rank"], second["rank"]) == (0, 1)
    assert first == first_peer and second == second_peer
    assert len({key for key, _, _ in first["photos"] + second["photos"]}) == 48 == 2 * len(first["photos"])
    assert sorted(first["stream"] + second["stream"]) == list(range(16))


def test_a_sharded_model_predicts_all_of_a_stream_with_uneven_shards(photos, tmp_path):
    short, long = reports(tmp_path, photos, "sharded_prediction", 2)
    assert long["predictions"] == [[10, 11], [12, 13], [14, 15]]
    assert short["predictions"] == [[0, 1], [12, 13], [12, 13]]
    assert len(short["said"]) == 1 and "repeats another rank's batch" in short["said"][0]


def test_nodes_with_their_own_caches_list_the_source_once_each(photos, tmp_path):
    ranks = reports(tmp_path, photos, "own_disks", 4)
    assert ranks[0]["index"] == ranks[1]["index"] != ranks[2]["index"] == ranks[3]["index"]
    assert [rank["scans"] for rank in ranks] == [1, 0, 1, 0]
    keys = [key for rank in ranks for key in rank["keys"]]
    assert len(keys) == len(set(keys)) == 48


def test_any_value_survives_a_broadcast_like_that_of_xla():
    wire = io.BytesIO()

    def broadcast(value):
        if not wire.getvalue():
            torch.save(value, wire)
        return torch.load(io.BytesIO(wire.getvalue()))

    state, strategy = SimpleNamespace(status=TrainerStatus.RUNNING), SimpleNamespace(broadcast=broadcast)
    leader, follower = (SimpleNamespace(state=state, strategy=strategy, is_global_zero=zero) for zero in (True, False))
    distributed.from_rank_zero(leader, (Path("a/b.index"), OrderState()))
    path, order = distributed.from_rank_zero(follower, None)
    assert path == Path("a/b.index") and type(order) is OrderState
