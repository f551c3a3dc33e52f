"""Scripts that read the command's JSON find every key that the release gave them."""

import json
import shutil

import pytest

from . import commands
from .recording import DATA, RECORDED


@pytest.mark.slow
def test_each_command_gives_the_keys_of_the_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA, tmp_path / "data"))
    released, reports = json.loads((RECORDED / "json_keys.json").read_text()), commands.reports()
    # How many trials there is time for, and whether one wins, is up to the machine.
    empty = tuple(f"{name}[]" for name in ("trials", "advice") if not reports["tune"][name])
    released["tune"] = [path for path in released["tune"] if not path.startswith(empty)]
    missing = {name: sorted(set(paths) - commands.paths(reports[name])) for name, paths in released.items()}
    assert missing == {name: [] for name in commands.COMMANDS}
