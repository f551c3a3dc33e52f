"""Lets a change correct a wrong batch, while the recording of it stays as it is.

`corrected/` has a file for each such recording, with the reason and a digest of each field's new value. Those fields
must then have the new value, and all others the recorded one. First assert the right value in the test of its subject.
Then write the files by running the tests that the change fails, and read which fields they list:

    LAZYDATA_TEST_CORRECT="Padding gave masks class 0, not the ignored id." pytest tests/released -k padded-masks
"""

import json
import os
from pathlib import Path

from .digests import APPROXIMATE, difference, digest

CORRECTED = Path(__file__).with_name("corrected")


def assert_only_corrected(name, found, differences):
    """Fails unless the fields in `differences`, which says how each is unlike the recording, are those corrected."""
    file = CORRECTED / f"{name}.json"
    correction = json.loads(file.read_text()) if file.exists() else {"reasons": [], "fields": {}}
    reason = os.environ.get("LAZYDATA_TEST_CORRECT")
    if reason and faults(found, differences, correction["fields"]):
        fields = {field: digest(found.get(field)) for field in differences}
        correction = {"reasons": [*correction["reasons"], reason], "fields": fields}
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(correction, indent=1) + "\n")
    if wrong := faults(found, differences, correction["fields"]):
        raise AssertionError("\n  ".join([f"{name} is not as recorded:", *wrong]))


def faults(found, differences, corrected):
    wrong = [f"{field} {how}" for field, how in differences.items() if field not in corrected]
    for field, new in corrected.items():
        if how := difference(found.get(field), new):
            wrong.append(f"{field}, compared with its correction, {how}")
        elif field not in differences and not APPROXIMATE:
            wrong.append(f"{field} is listed as corrected, but has its recorded value")
    return wrong
