import re
import shlex

import pytest
from support.command import lazydata
from support.common import code_blocks, page_text

from lightning_lazydata import system
from lightning_lazydata.cli.options import COMMANDS
from lightning_lazydata.tools.tune import tuner

PAGE = "docs/cli.md"


@pytest.fixture
def short_trials(monkeypatch):
    """The same trials, only shorter."""
    monkeypatch.setattr(tuner, "TRIAL_SHARE", 1e-3)
    monkeypatch.setattr(tuner, "MOST_SAMPLED", 4)
    monkeypatch.setattr(system, "usable_cpus", lambda: 1)


@pytest.mark.slow
def test_the_pages_commands_run(photos, tmp_path, monkeypatch, short_trials):
    for folder in ("data", "conf"):
        (tmp_path / folder).mkdir()
    (tmp_path / "data" / "shapes").symlink_to(photos)
    (tmp_path / "conf" / "train.yaml").write_text(
        "defaults: [{data: lazy}, _self_]\ndata: {source: {root: data/shapes}}"
    )
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line, comments=True) for block in code_blocks(PAGE, "sh") for line in block.splitlines()]
    assert {words[1] for words in commands} == set(COMMANDS)
    for program, *words in commands:
        outcome = lazydata(*words)
        assert (program, outcome.status, bool(outcome.out)) == ("lazydata", 0, True), (words, outcome)


@pytest.mark.slow
def test_the_json_reports_have_the_keys_that_the_page_lists(photos, tmp_path, monkeypatch, short_trials):
    monkeypatch.chdir(tmp_path)
    rows = re.findall(r"^\| `(.+?)` \| (.+) \|$", page_text(PAGE).split("\n## JSON\n")[1].split("\n## ")[0], re.M)
    assert {command.split()[0] for command, _ in rows} == set(COMMANDS)
    for command, keys in rows:
        more = ["--to", "out"] * (command == "export")
        report = lazydata(*command.split(), photos, "data.pipeline.size=28", "data.executor=0", *more, "--json").json
        assert list(report) == re.findall(r"\w+", keys)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_has_every_option(name):
    options = set(re.findall(r"--[\w-]+", lazydata(name, "--help").out)) - {"--help"}
    assert "--json" in options
    assert [option for option in options if f"`{option}" not in page_text(PAGE)] == []
    assert f"\n## {name}\n" in page_text(PAGE)
