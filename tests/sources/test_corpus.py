"""Real files with reference answers, from the folder that ZARRLOADER_CORPUS names. See CONTRIBUTING.md."""

import hashlib
import json
import os
from pathlib import Path

import pytest

FOLDER = os.environ.get("ZARRLOADER_CORPUS")
ENTRIES = json.loads(Path(FOLDER, "expected.json").read_text()) if FOLDER else []


@pytest.mark.parametrize("entry", ENTRIES, ids=[f"{entry['file']}:{entry['variable']}" for entry in ENTRIES])
def test_entry(entry, load):
    labels, axis = entry.get("labels", {}), entry["sample_axis"]
    fields = {"x": entry["variable"] or "0"} | {name: name for name in labels}
    # The answers are of the stored numbers.
    found = load(Path(FOLDER, entry["file"]), fields=fields, sample_axis="none" if axis is None else axis, decode=False)
    x = found["x"][0] if axis is None else found["x"]
    assert (list(x.shape), x.dtype.name) == (entry["shape"], entry["dtype"])
    assert hashlib.sha256(x.tobytes()).hexdigest() == entry["sha256"]
    for name, expected in labels.items():
        assert [None if value != value else value for value in found[name][:5].tolist()] == expected
    assert load.repo.verify(sources=True) == []
