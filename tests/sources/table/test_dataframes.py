"""A DataFrame or a JSON array as a table."""

import json
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from support import annotated
from support.annotated import whole, write
from support.common import assert_same, epoch, module
from support.training import quiet_trainer

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import ConfigError


def test_a_dataframe_or_a_json_array_reads_as_its_csv_does(tmp_path, monkeypatch):
    source = annotated.write_table(tmp_path)
    monkeypatch.chdir(tmp_path)
    frame = pandas.read_csv("train.csv", dtype={"id": str, "species": "category"})
    write(tmp_path / "t.json", json.dumps(frame.to_dict("records"), indent=1))
    write(tmp_path / "lines.json", frame.to_json(orient="records", lines=True))
    frame["notes"] = [Path("a"), 1, None, "b"] * 5
    expected = epoch(source, as_dict=True)
    for root in (frame, frame.set_index("id"), pyarrow.table(frame.drop(columns="notes")), "t.json", "lines.json"):
        assert_same(epoch({**source, "root": root}, as_dict=True), expected)
    for bare in (frame, {"train": frame}, [frame], pyarrow.table({"a": [1]})):
        with pytest.raises(ConfigError, match="'root': frame"):
            module(bare)


def test_a_subclass_may_take_a_dataframe():
    class Mine(LazyDataModule):
        def __init__(self, frame):
            super().__init__({"name": "table", "root": frame, "features": ["x"], "label": "y"}, seed=3)

    dm = Mine(pandas.DataFrame({"x": [1.5] * 4, "y": list("abab")}))
    assert (dm.classes, dm.hparams["seed"]) == (["a", "b"], 3)


def test_an_edited_dataframe_is_noticed_and_its_checkpoint_is_plain(tmp_path):
    from support.containers import Whole

    for value in (1.5, 2.5):
        frame = pandas.DataFrame({"x": [value] * 4, "y": list("abab")})
        dm = whole({"name": "table", "root": frame, "features": ["x"], "label": "y"}, as_dict=False)
        assert dm.dataset("train")[0][0].tolist() == [value]
    (trainer := quiet_trainer(max_epochs=1)).fit(Whole(), dm)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert b"pandas" not in (tmp_path / "a.ckpt").read_bytes()
