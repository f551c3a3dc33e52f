"""The benchmarks are run by hand, so these tests keep them from breaking unnoticed."""

import re

import pytest
from support.common import REPOSITORY
from support.programs import run_python


@pytest.mark.integration
def test_every_benchmark_finds_what_it_imports():
    # figures.py needs matplotlib, which only `make figures` installs.
    scripts = {file.stem for file in (REPOSITORY / "benchmarks").glob("*.py")} - {"figures"}
    done = run_python(
        "-c", f"import sys; sys.path.insert(0, '.'); import {', '.join(scripts)}", cwd=REPOSITORY / "benchmarks"
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_gpu_benchmark_times_every_route_in_another_process():
    small = ["--model=mobilenet_v3_small", "--size=32", "--batch=4", "--steps=2", "--count=20", "--cores=1"]
    done = run_python(REPOSITORY / "benchmarks" / "gpu.py", *small)
    rates = dict(re.findall(r"^(.*?) +([\d,]+) images/s +\d+%$", done.stdout, re.MULTILINE))
    routes = ["synthetic", "ours, raw", "ours, jpeg", "ours, jpeg, decode=device", "ImageFolder"]
    assert list(rates)[:5] == routes, done.stderr
    assert "0" not in rates.values()
