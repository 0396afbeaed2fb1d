"""What the first release wrote must open to the same values, splits and order for good.

``fixtures/format-1`` is never written again. Its repository holds ``rows(0, 900)`` and then, appended,
``rows(900, 1000)``, from files of up to 300 rows. ``expected.json`` has what that release read from it.
"""

import hashlib
import json
import shutil

import numpy as np
import pytest
import zarr

import zarrloader as zl
from tests.support import PROJECT, everything, rows_of, same_bits

FIXTURE = PROJECT / "tests/fixtures/format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def rows(start, stop):
    n = np.arange(start, stop)
    return {
        "x": (n[:, None, None] * 6 + np.arange(6).reshape(2, 3)).astype("f4") / 8,
        "counts": ((n[:, None] % 40 == np.arange(40)) * (n[:, None] % 7)).astype("i4"),
        "label": np.array(["cat", "dög", "NA", "appended"])[n // 300],
        "name": np.array([f"sample {i}" for i in n]),
        "patient": n // 20,
        "day": np.datetime64("2020-01-01") + n,
        "probe": np.stack([n % 3, n % 5], axis=1).astype("i2").view([("left", "i2"), ("right", "i2")])[:, 0],
    }


def digest(numbers):
    return hashlib.sha256(np.asarray(numbers, "<i8").tobytes()).hexdigest()[:16]


def describe(manifest):
    """At most epochs 0 and 1 are recorded. The others follow from the recipe."""
    return {
        split: [digest(manifest.rows(split)), *(digest(manifest.order(split, epoch)) for epoch in (0, 1, 7))]
        for split in manifest.splits
    }


@pytest.fixture
def repo(tmp_path):
    return zl.open(shutil.copytree(FIXTURE / "repo.zarr", tmp_path / "repo.zarr"))


def test_the_values(repo):
    found = everything(repo)
    for name, values in rows(0, 1000).items():
        if values.dtype.kind == "U":
            assert found[name].tolist() == values.tolist()
        else:
            same_bits(found[name], values[:, None].view("i2") if name == "probe" else values)
    assert found["source_file"].tolist() == [f"part_{row // 300}.npz" for row in range(1000)]
    assert repo.categories("label") == ["NA", "cat", "dög", "appended"]
    assert (repo.fields["counts"].layout, repo.fields["name"].kind) == ("sparse", "text")
    assert repo.feature_names("probe") == ["left", "right"]
    assert repo.verify() == []
    same_bits(zarr.open_group(repo.path, mode="r")["x"][:], found["x"])


@pytest.mark.parametrize("ref", EXPECTED["manifests"])
def test_splits_and_orders_as_stored_and_as_their_rules_give_them(repo, ref):
    manifest = repo.manifest(ref)
    assert describe(manifest) == EXPECTED["manifests"][ref]
    content = json.loads(manifest.export())
    if content["data"]["rows"] == len(repo):
        again = repo.commit({key: content[key] for key in ("format", "data", "rules", "order")} | {"name": "again"})
        assert describe(again) == EXPECTED["manifests"][ref]


@pytest.mark.parametrize(("name", "options"), [("plain", {}), ("balanced", {"balance": "label"})])
def test_a_state_resumes(repo, name, options):
    loader = repo.loader("train", 32, return_rows=True, **options)
    loader.load_state_dict(json.loads((FIXTURE / f"state-{name}.json").read_text()))
    assert [digest(rows_of(loader)), digest(rows_of(loader))] == EXPECTED["states"][name]


def test_it_can_still_be_appended_to(repo, tmp_path):
    np.savez(tmp_path / "part_4.npz", **rows(1000, 1100))
    grown = zl.ingest(tmp_path / "part_4.npz", repo.path, append=True)
    same_bits(everything(grown, "counts"), rows(0, 1100)["counts"])
    assert {pair[0] for pair in repo.manifest("default@5").diff(grown.manifest())} == {None}


def test_the_same_sources_keep_their_data_id(tmp_path):
    """The id depends on where shards are cut, and an exported manifest fits a new ingest only by it."""
    np.save(tmp_path / "long.npy", np.arange(5_000_000).astype("u1"))
    np.savez(tmp_path / "mixed.npz", **rows(0, 900))
    for name, expected in EXPECTED["ids"].items():
        assert zl.ingest(tmp_path / name, tmp_path / f"{name}.zarr").info()["id"] == expected


def test_later_versions_keep_the_order(repo, tmp_path):
    np.savez(tmp_path / "part_4.npz", **rows(1000, 1100))
    later = [
        repo.manifest().exclude(rows="3"),
        repo.split(seed=5, window="4KB"),
        repo.split({"a": 0.5, "b": 0.5}, name="new"),
        repo.commit(repo.manifest().export()),
        repo.manifest("default@2").revert(),
        zl.ingest(tmp_path / "part_4.npz", repo.path, append=True).manifest(),
    ]
    for manifest in later:
        content = json.loads(manifest.export())
        assert (content["format"], content["order"]["algorithm"]) == (3, "spread-1")


def test_ranks_take_every_other_row_in_store_order(repo):
    loader = repo.loader("train", 32, shuffle=False, rank=1, world_size=2, return_rows=True)
    assert list(rows_of(loader)) == repo.manifest().rows("train")[1::2].tolist()
