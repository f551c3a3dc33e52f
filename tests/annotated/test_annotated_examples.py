"""The examples for masks and boxes, as whole programs on real data, and the sources' configs."""

import inspect
import re
import runpy
import sys

import pytest
from helpers import REPOSITORY

from lightning_lazydata import config, sources


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        return float(re.search(r"test: \D+([\d.]+)%", capsys.readouterr().out)[1])

    return run


def test_the_segmentation_example_learns_camvid(run, real_data):
    # The commonest class covers under a third of the test pixels.
    assert run("segmentation.py", real_data / "camvid", "--epochs", 15, "--size", 64) > 45


@pytest.mark.filterwarnings("ignore:.*dropped 2 annotations")
def test_the_detection_example_learns_to_find_blood_cells(run, real_data):
    assert run("detection.py", real_data / "blood-cells-voc", "--epochs", 5, "--size", 128) > 45


@pytest.mark.parametrize("kind", ["Table", "Segmentation", "Coco", "Voc", "Yolo"])
def test_a_source_s_config_lists_each_argument_with_its_default(kind):
    parameters = inspect.signature(getattr(sources, kind)).parameters
    defaults = {name: [] if p.default == () else p.default for name, p in parameters.items()}
    assert config.shipped(f"source/{kind.lower()}") == {**defaults, "name": kind.lower(), "root": "???"}
