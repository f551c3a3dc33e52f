"""Two real ranks. Run as a script, this file is the training program."""

import json
import sys
from pathlib import Path

import pytest
from support.ddp import launch
from support.texts import letters, lines, rows, tsv, write
from support.training import Recorder, quiet_trainer

from lightning_lazydata import Pipeline, Tokenize

pytestmark = pytest.mark.slow


class Logged(Recorder):
    def training_step(self, batch):
        self.steps["train"].append(batch["index"].tolist())
        return self.weight**2

    def validation_step(self, batch):
        pass

    def on_train_end(self):
        Path(f"rank-{self.global_rank}.json").write_text(json.dumps(self.steps["train"]))


def grouped(path, batch_size):
    pipeline = Pipeline(train=[Tokenize(letters)], eval=[Tokenize(letters)])
    return lines(path, pipeline=pipeline, group_by_length=True, as_dict=True, batch_size=batch_size)


def test_two_ranks_divide_the_grouped_steps_of_one(tmp_path):
    path = write(tmp_path / "a.tsv", tsv(rows(101)))
    launch(__file__, path, cwd=tmp_path)
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    alone = [sorted(batch["index"].tolist()) for batch in grouped(path, 8).train_dataloader()]
    assert [sorted(one + other) for one, other in zip(*ranks, strict=True)] == alone


if __name__ == "__main__":
    quiet_trainer(max_epochs=1, devices=2, strategy="ddp_fork").fit(Logged(), grouped(sys.argv[1], 4))
