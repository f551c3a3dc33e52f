"""Batches as tuples log the fields that they leave out."""

import torch
from support.common import epoch, noise, save_image
from support.training import our_log


def test_a_field_that_tuples_leave_out_is_logged_once(tmp_path):
    save_image(tmp_path / "a.png", noise(0))
    (tmp_path / "t.csv").write_text("id,file,caption\n" + "".join(f"{n},a.png,a cat\n" for n in range(20)))
    table = {"name": "table", "root": tmp_path / "t.csv", "image": "file", "text": "caption", "key": "id"}
    items = torch.utils.data.Subset([{"image": noise(0), "target": 1}] * 20, range(20))
    for source, name in ((table, "text"), (items, "target")):
        with our_log("leave out") as lines:
            assert len(epoch(source, split={"val": 0, "test": 0}, storage="none")) == 3
            assert name in epoch(source, split={"val": 0, "test": 0}, storage="none", as_dict=True)[0]
        assert lines == [f"batches leave out '{name}'; data.as_dict=true gives every field"]


def test_the_field_of_balance_is_not_missed_in_tuples(tmp_path):
    save_image(tmp_path / "a.png", noise(0))
    (tmp_path / "t.csv").write_text("id,file,w\n" + "".join(f"{n},a.png,{n}\n" for n in range(20)))
    table = {"name": "table", "root": tmp_path / "t.csv", "image": "file", "extra": ["w"], "key": "id"}
    with our_log("leave out") as lines:
        assert len(epoch(table, split={"val": 0, "test": 0}, storage="none", balance="w")) == 3
    assert not lines
