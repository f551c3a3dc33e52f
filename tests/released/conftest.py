import functools
import importlib
import json

import pytest
from tokenizers import Tokenizer

from .recording import DATA, INSTALLED, LIBRARIES, changed, recorded_environment


@pytest.fixture(autouse=True)
def in_the_data_folder(monkeypatch):
    monkeypatch.chdir(DATA)


@pytest.fixture(autouse=True)
def recorded_tokenizer(monkeypatch):
    """Lets tokenizers 0.x, which transformers requires, stand in for 1.0, whose `tokenizer.json` it cannot read."""
    if INSTALLED["tokenizers"].startswith("0."):
        text = (DATA / "tokenizer.json").read_text("utf-8").strip()
        older = {key: part for key, part in json.loads(text).items() if part and key != "version"}
        load = functools.partial(Tokenizer.from_str, json.dumps(older))
        monkeypatch.setattr(Tokenizer, "from_file", lambda file: load())
        monkeypatch.setattr(Tokenizer, "from_str", lambda definition: load())
        monkeypatch.setattr(Tokenizer, "to_str", lambda tokenizer: text)


@pytest.fixture
def recorded_versions(monkeypatch):
    """Another version of a library rightly starts another cache, so each reports the one that wrote these."""
    for name in changed(LIBRARIES):
        monkeypatch.setattr(importlib.import_module(name), "__version__", recorded_environment()[name])
