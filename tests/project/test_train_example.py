"""examples/train.py as a whole program. It is forked, which spares the imports and keeps Hydra's globals apart."""

import multiprocessing
import re
import runpy
import sys

import pytest
from support.common import REPOSITORY
from support.configs import needs_hydra_main

pytestmark = [pytest.mark.integration, needs_hydra_main]


@pytest.fixture
def train(tmp_path, monkeypatch, capfd):
    def run(line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["train.py", *line.split()])
        process = multiprocessing.get_context("fork").Process(
            target=runpy.run_path, args=(str(REPOSITORY / "examples/train.py"), None, "__main__")
        )
        process.start()
        process.join()
        output = "".join(capfd.readouterr())
        assert process.exitcode == 0, output
        return output

    return run


def scores(output):
    return re.findall(r"^(?:epoch \d+|\w+ accuracy):.*", output, re.MULTILINE)


def accuracy(output):
    return float(re.search(r"test accuracy: ([\d.]+)%", output)[1])


def test_with_no_root_it_learns_shapes_and_says_that_they_are_synthetic(train):
    output = train("")
    assert "synthetic" in output
    assert accuracy(output) > 80
    assert re.search(r"val accuracy: .*[1-9][\d,]* images per second", output, re.DOTALL)


def test_it_learns_real_photos_well_above_chance(train, real_data):
    output = train(
        f"data.source.root={real_data}/flowers data.pipeline.size=48 data.split.test=0.2 trainer.max_epochs=12"
    )
    assert "synthetic" not in output
    assert accuracy(output) > 40


def test_a_sweep_with_chdir_keeps_relative_paths_and_builds_each_storage_once(train, photos, tmp_path):
    (tmp_path / "photos").symlink_to(photos)
    (tmp_path / "val.txt").write_text("cat_001.jpg\ndog_002.jpg\n")
    line = (
        "data.source.root=photos data.cache_dir=kept data.split.val=val.txt data.pipeline.size=32 trainer.max_epochs=1"
    )
    jobs = re.split(r"#\d : ", train(f"-m data/storage=memmap,lmdb data.seed=0,1,2 hydra.job.chdir=true {line}"))[1:]
    assert ["building" in job for job in jobs] == [True, False, False] * 2
    assert "storage memmap -> lmdb" in jobs[3]
    assert all(f"storage {name}" in job for name, job in zip(["memmap"] * 3 + ["lmdb"] * 3, jobs, strict=True))
    assert list(map(scores, jobs[:3])) == list(map(scores, jobs[3:]))
    assert len({tuple(scores(job)) for job in jobs}) == 3
    again = train(line)
    assert "reusing 60 samples" in again
    assert "building" not in again
    assert scores(again) == scores(jobs[0])


def test_an_absent_test_split_is_mentioned_and_not_an_error(train, photos):
    output = train(f"data.source.root={photos} data.split.folds=3 data/pipeline=cifar trainer.max_epochs=1")
    assert re.search(r"val accuracy: .* of 20 images.*There is no test split", output, re.DOTALL)
