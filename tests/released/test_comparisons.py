"""The comparisons with recordings fail for what they must, and a correction passes only what it lists."""

import numpy as np
import pytest

from . import corrections, digests
from .digests import difference, digest

PIXELS = np.random.default_rng(0).integers(0, 255, (8, 3, 12, 12), dtype=np.uint8)
FLOATS = PIXELS / np.float32(255)


@pytest.fixture(autouse=True)
def exactly(monkeypatch, tmp_path):
    for module in (digests, corrections):
        monkeypatch.setattr(module, "APPROXIMATE", False)
    monkeypatch.setattr(corrections, "CORRECTED", tmp_path)
    monkeypatch.delenv("LAZYDATA_TEST_CORRECT", raising=False)


def test_a_digest_allows_only_the_rounding_of_floats():
    level = np.zeros_like(PIXELS)
    level[3, 1, 5, 7] = 1
    assert difference(PIXELS + level, digest(PIXELS))
    assert difference(PIXELS.astype(np.int64), digest(PIXELS))
    assert difference(FLOATS + level / np.float32(255), digest(FLOATS))
    assert difference(FLOATS[0, 0] + np.float32(1e-5), digest(FLOATS[0, 0]))
    assert not difference(FLOATS + np.float32(9e-7), digest(FLOATS))


def test_an_approximate_comparison_allows_a_level_but_no_other_draw(monkeypatch):
    monkeypatch.setattr(digests, "APPROXIMATE", True)
    assert not difference(PIXELS + 1, digest(PIXELS))
    assert difference(PIXELS[..., ::-1].copy(), digest(PIXELS))


def test_a_correction_holds_its_fields_to_their_new_values(monkeypatch):
    def check(found, *changed):
        corrections.assert_only_corrected("case", found, dict.fromkeys(changed, "differs"))

    with pytest.raises(AssertionError, match="mask differs"):
        check({"mask": PIXELS}, "mask")
    monkeypatch.setenv("LAZYDATA_TEST_CORRECT", "Masks were shifted.")
    check({"mask": PIXELS}, "mask")
    monkeypatch.delenv("LAZYDATA_TEST_CORRECT")
    check({"mask": PIXELS}, "mask")
    with pytest.raises(AssertionError, match="mask, compared with its correction"):
        check({"mask": PIXELS + 1}, "mask")
    with pytest.raises(AssertionError, match="image differs"):
        check({"mask": PIXELS, "image": PIXELS}, "mask", "image")
    with pytest.raises(AssertionError, match="mask is listed as corrected"):
        check({"mask": PIXELS})
