"""examples/project as a whole program, with a small network on small photos."""

import csv

import pytest
import yaml
from support.common import REPOSITORY
from support.configs import needs_hydra_main
from support.programs import run_python

pytestmark = [pytest.mark.integration, needs_hydra_main]
SMALL = "model.architecture=shufflenet_v2_x0_5 data.num_workers=0 +trainer.enable_checkpointing=false"


@pytest.fixture
def train(photos, tmp_path):
    def run(line):
        words = f"data.source.root={photos} data.pipeline.size=72 {SMALL} {line}".split()
        return run_python(REPOSITORY / "examples/project/train.py", *words, cwd=tmp_path)

    return run


def logged(done, folder, name):
    assert done.returncode == 0, done.stderr[-3000:]
    return sorted(folder.rglob(name))


def test_the_schedule_grows_the_images(train, tmp_path):
    (metrics,) = logged(train("experiment=progressive trainer.max_epochs=3"), tmp_path, "metrics.csv")
    assert [float(row["size"]) for row in csv.DictReader(metrics.read_text().splitlines()) if row["size"]] == [
        64,
        64,
        72,
    ]


def test_the_runs_of_a_sweep_are_told_apart_by_their_logs_and_share_a_cache(train, tmp_path):
    files = logged(train("experiment=folds trainer.max_epochs=1"), tmp_path, "hparams.yaml")
    runs = [yaml.safe_load(file.read_text()) for file in files]
    assert [(run["data/split.fold"], run["data/pipeline.size"]) for run in runs] == [(0, 72), (1, 72), (2, 72)]
    assert len({run["data/fingerprint"] for run in runs}) == 3
    assert len(list((tmp_path / "cache").glob("*/manifest.json"))) == 1


def test_an_override_that_is_lost_stops_the_run(train):
    done = train("data/storage=hdf5 data.storage=lmdb")
    assert done.returncode and "data/storage=hdf5 does nothing" in done.stderr
