"""The benchmark of `make gpu`, small enough for a CPU."""

import re

import pytest
from support.common import REPOSITORY
from support.programs import run_python


@pytest.mark.slow
def test_the_gpu_benchmark_times_every_route_in_another_process():
    small = ["--model=mobilenet_v3_small", "--size=32", "--batch=4", "--steps=2", "--count=20", "--cores=1"]
    done = run_python(REPOSITORY / "benchmarks" / "gpu.py", *small)
    rates = dict(re.findall(r"^(.*?) +([\d,]+) images/s +\d+%$", done.stdout, re.MULTILINE))
    routes = ["synthetic", "ours, raw", "ours, jpeg", "ours, jpeg, decode=device", "ImageFolder"]
    assert list(rates)[:5] == routes, done.stderr
    assert "0" not in rates.values()
