import re

import pytest
from support.annotated import write
from support.command import lazydata
from support.common import code_blocks, page_text
from support.manual import run_page, tutorial_names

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
def test_the_pages_commands_run_and_give_what_it_shows(tmp_path, monkeypatch, short_trials):
    monkeypatch.chdir(tmp_path)
    tutorial_names()
    write(tmp_path / "conf/train.yaml", "defaults: [{data: lazy}, _self_]\ndata: {source: {root: data/shapes}}")
    commands = [line.split()[:2] for block in code_blocks(PAGE, "sh") for line in block.splitlines()]
    assert {tuple(words) for words in commands} == {("lazydata", name) for name in COMMANDS}
    run_page("docs/cli.md")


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
