import importlib

import pytest

from .recording import DATA, LIBRARIES, changed, recorded_environment


@pytest.fixture(autouse=True)
def in_the_data_folder(monkeypatch):
    monkeypatch.chdir(DATA)


@pytest.fixture
def recorded_versions(monkeypatch):
    """Another version of a library rightly starts another cache, so each reports the one that wrote these."""
    for name in changed(LIBRARIES):
        monkeypatch.setattr(importlib.import_module(name), "__version__", recorded_environment()[name])
