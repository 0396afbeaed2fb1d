"""What was written in format 2 must open to the same values, splits and order for good.

``fixtures/format-2`` is never written again. Its repository got ``rows(0, 240)``, a grouped split, an ordered one and
an exclusion by ``grade``. Then ``score`` was added, the first ten grades were replaced by "new", and the other rows
came in 12 appends. ``splits.json`` is a manifest that it never held. ``expected.json`` has what was read from it then.
"""

import json
import shutil

import numpy as np
import pytest
import zarr

import zarrloader as zl
from tests.support import PROJECT, everything, same_bits
from tests.support.uneven import encoded, recorded, same_samples
from tests.test_format_1 import describe, digest

FIXTURE = PROJECT / "tests/fixtures/format-2"
FIRST_ROWS, ROWS = 240, 288
LOADERS = {
    "plain": {},
    "by-length": {"group_by_length": True, "max_tokens": 64},
    "weighted": {"weights": "score", "where": "patient<20", "limit": 90},
    "sequences": {"manifest": "ordered", "fields": "x", "sequence": 3, "stride": 2, "series": "patient"},
    "file": {"manifest": FIXTURE / "splits.json"},
}


def samples(start, stop):
    n = np.arange(start, stop)
    return {
        "x": np.stack([n, -n], axis=1).astype("f4") / 4,
        "tokens": [np.arange(row, row + row % 9, dtype="u2") for row in n],
        "grid": [np.full((1 + row % 2, 1 + row % 3), row, "i2") for row in n],
        "blob": [bytes(row % 3) for row in n],
        "image": [np.full((1 + row % 2, 2, 3), row % 256, "u1") for row in n],
        "audio": [np.full((1 + row % 4, 1), row / 2**15, "f4") for row in n],
        "grade": np.array(["a", "b", "ç"])[n % 3],
        "patient": n // 10,
    }


def rows(start, stop):
    given = samples(start, stop)
    return given | {"image": list(map(encoded, given["image"])), "audio": list(map(recorded, given["audio"]))}


def loader_for(repo, name):
    options = {"batch_size": 16, "fields": ["tokens", "grade"], "return_rows": True}
    if name != "mix":
        return repo.loader("train", **options | LOADERS[name])
    return zl.mix({split: repo.loader(split, **options) for split in ("train", "test")}, {"train": 0.6, "test": 0.4})


def two_passes(loader):
    """The rows, and where each batch ends."""
    return [digest([row for batch in loader for row in (*batch["_row"], -1)]) for _ in range(2)]


@pytest.fixture(scope="module")
def expected():
    return json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def repo(tmp_path):
    return zl.open(shutil.copytree(FIXTURE / "repo.zarr", tmp_path / "repo.zarr"))


def test_the_values(repo):
    found, given = everything(repo), samples(0, ROWS)
    for name in ("tokens", "grid", "image", "audio"):
        same_samples(found[name], given[name])
    same_bits(found["x"], given["x"])
    same_bits(found["score"], np.arange(ROWS) % 5 / 2)
    assert found["blob"].tolist() == given["blob"] and found["grade"].tolist() == ["new"] * 10 + list(
        given["grade"][10:]
    )
    same_bits(zarr.open_group(repo.path, mode="r")["tokens/values"][:], np.concatenate(given["tokens"]))
    assert repo.verify() == []


def test_an_earlier_version_keeps_its_fields_and_values(repo):
    earlier = repo.to_xarray(manifest="default@2")
    assert "score" not in earlier and earlier["grade"].values.tolist() == list(samples(0, FIRST_ROWS)["grade"])


def test_ids_splits_and_orders_as_stored_and_as_their_rules_give_them(repo, expected):
    for ref, (identity, splits) in expected["manifests"].items():
        stored = repo.manifest(FIXTURE / ref if ref.endswith(".json") else ref)
        content = json.loads(stored.export())
        replayed = repo.manifest({key: content[key] for key in ("format", "name", "data", "rules", "order")})
        assert [(each.id, describe(each)) for each in (stored, replayed)] == [(identity, splits)] * 2


@pytest.mark.parametrize("name", [*LOADERS, "mix"])
def test_a_state_resumes(repo, expected, name):
    loader = loader_for(repo, name)
    loader.load_state_dict(json.loads((FIXTURE / f"state-{name}.json").read_text()))
    assert two_passes(loader) == expected["states"][name]


def test_it_can_still_be_appended_to(repo):
    grown = zl.write(rows(ROWS, 300) | {"score": np.zeros(12)}, repo.path, append=True)
    same_samples(everything(grown, "tokens"), samples(0, 300)["tokens"])
    assert {moved_from for moved_from, _ in repo.manifest().diff(grown.manifest())} == {None}


def test_the_same_rows_keep_their_data_id(tmp_path, expected):
    """Images and sounds are left out, since their files' bytes depend on the library that encodes them."""
    given = {name: values for name, values in samples(0, ROWS).items() if name not in ("image", "audio")}
    assert zl.write(given, tmp_path / "r").info()["id"] == expected["id"]
