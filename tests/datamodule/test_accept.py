"""The `accept` argument, which passes a named check on purpose."""

import pytest
from support.caches import account
from support.common import module, noise, save_image

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, SourceError


@pytest.mark.parametrize("rescan", [True, False])
def test_an_accepted_finding_is_refused_again_without_it_and_rebuilds_nothing(tmp_path, rescan):
    for number, name in enumerate("abf"):
        save_image(tmp_path / f"data/{name}.png", noise(number))
    (tmp_path / "data/t.csv").write_text("f,y\na,cat\nf,y\nb,dog\n")
    source = {"name": "table", "root": tmp_path / "data/t.csv", "image": "f", "label": "y"}
    settings = {"split": {"val": 0, "test": 0}, "rescan": rescan}
    assert account(module(source, accept="header_row", **settings)).startswith("building 3")
    with pytest.raises(SourceError, match=r"row 3 repeats the header.*data.accept=\[header_row\]"):
        module(source, **settings).prepare_data()
    assert account(module(source, accept=list(map(str, Check)), **settings)).startswith("reusing 3")


@pytest.mark.parametrize(("given", "hint"), [(["header_rows"], "Did you mean 'header_row'"), (True, "Give a list")])
def test_what_names_no_check_is_refused(photos, given, hint):
    with pytest.raises(ConfigError, match=hint):
        module(photos, accept=given)
