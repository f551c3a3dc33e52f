import numpy as np
import pytest
from support.common import draw_photos, module, ready
from support.training import SaveEverywhere, data, fit, keys_of

from lightning_lazydata.errors import ConfigError, UnreadableError

SPLITS = ("train", "val", "test")


def test_keys_patterns_and_list_files_leave_and_no_other_sample_moves(photos, tmp_path):
    before = {split: list(module(photos).keys(split)) for split in SPLITS}
    first = [keys[0] for keys in before.values()]
    (listed := tmp_path / "bad.txt").write_text(f"\ufeff{first[1]}\r\n\r\n")
    (empty := tmp_path / "none.txt").write_text("")
    dm = module(photos, exclude=[first[0], "dog/*_01?.jpg", listed, empty, photos / first[2]], as_dict=True)
    expected = {split: [key for key in keys[1:] if not key.startswith("dog/dog_01")] for split, keys in before.items()}
    assert {split: list(dm.keys(split)) for split in SPLITS} == expected
    served = [dm.keys()[row] for batch in dm.train_dataloader() for row in batch["index"].tolist()]
    assert sorted(served) == sorted(expected["train"])
    assert list(module(photos, exclude=str(listed)).keys("val")) == before["val"][1:]


def test_a_tables_rows_are_excluded_by_their_numbers(tmp_path):
    (file := tmp_path / "rows.csv").write_text("x,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20)))
    source = {"name": "table", "root": file, "features": ["x"], "label": "label"}
    keys = list(module(source, pipeline="auto").keys("train"))
    assert list(module(source, pipeline="auto", exclude=[int(keys[0])]).keys("train")) == keys[1:]
    dm = module(source, pipeline="auto", exclude=np.array(keys[:2], int))
    assert (list(dm.keys("train")), dm.hparams.exclude) == (keys[2:], keys[:2])


def test_an_excluded_file_need_not_be_readable(tmp_path):
    root = draw_photos(tmp_path / "pets", {"cat": 6, "dog": 6})
    for name in ("cat/cat_001.jpg", "dog/dog_001.jpg"):
        (root / name).write_text(name)
    with pytest.raises(UnreadableError, match=r"1 sample of .*\n  dog/dog_001"):
        ready(root, exclude=["cat_001.jpg"])
    dm = ready(root, exclude=["*_001.jpg"], split={"val": 0, "test": 0})
    assert sum(len(labels) for _, labels in dm.train_dataloader()) == 10


def test_a_run_goes_on_without_the_samples_of_a_batch(photos, tmp_path):
    fit(dm := data(photos), max_epochs=1, callbacks=[SaveEverywhere(tmp_path)])
    bad, val = dm.batch_at(0, 2)["key"], list(dm.keys("val"))
    rest = fit(resumed := data(photos, exclude=[*bad, val[0]]), tmp_path / "epoch-4.ckpt", max_epochs=2)
    assert sorted(keys_of(rest)) == sorted(set(dm.keys("train")) - set(bad))
    assert list(resumed.keys("val")) == val[1:]


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["cat/nothing.jpg"], "is no sample and no file. Give keys such as"),
        ("bird/*", "matches no key"),
        ("*", "leaves train empty"),
        ([None], "cannot hold None"),
        (0.5, "cannot hold 0.5"),
    ],
)
def test_what_names_no_sample_or_all_is_refused(photos, exclude, message):
    with pytest.raises(ConfigError, match=message):
        module(photos, exclude=exclude).keys("train")
