"""The split name all."""

import numpy as np
import pytest

import zarrloader as zl
from tests.support import rows_of

X = np.arange(240, dtype="f4").reshape(60, 4)
HALVES = {"a": 0.5, "b": 0.5}


@pytest.fixture
def divided(tmp_path):
    repo = zl.write({"x": X}, tmp_path / "divided")
    repo.split(holdout="source_row<20")
    return repo


@pytest.fixture
def undivided(tmp_path):
    return zl.write({"x": X}, tmp_path / "undivided")


def test_all_is_every_row_wherever_a_split_is_named(divided, undivided):
    manifest = divided.manifest()
    assert manifest.rows("all").tolist() == list(range(60))
    assert manifest.order("all", 3).tolist() == undivided.manifest().order("all", 3).tolist()
    assert rows_of(divided.loader("all", 7, return_rows=True)) == manifest.order("all").tolist()
    np.testing.assert_allclose(divided.stats("x", "all").mean, X.mean(axis=0))
    np.testing.assert_array_equal(divided.to_xarray("all")["x"].values, X)
    assert manifest.exclude(rows="0-4").rows("all").tolist() == list(range(5, 60))


def test_a_state_on_all_resumes_on_its_own_version(divided):
    loader = divided.loader("all", 7, return_rows=True)
    batches = iter(loader)
    seen = rows_of([next(batches), next(batches)])
    state = loader.state_dict()
    expected = divided.manifest().order("all").tolist()
    divided.manifest().exclude(rows="0-4")
    resumed = divided.loader("all", 7, return_rows=True)
    resumed.load_state_dict(state)
    assert seen + rows_of(resumed) == expected


def test_within_all_needs_replace_and_then_draws_as_on_an_undivided_store(divided, undivided):
    with pytest.raises(zl.ZarrloaderError, match="20 rows out of test"):
        divided.split(HALVES, within="all")
    manifest = divided.split(HALVES, within="all", replace=True)
    assert manifest.rows("a").tolist() == undivided.split(HALVES, within="all").rows("a").tolist()
    assert divided.split(HALVES, within="all").version == manifest.version


def test_what_is_left_of_all_beside_a_held_out_split_is_what_is_trained_on(undivided):
    undivided.manifest().move(rows="0-9", to="test")
    assert undivided.manifest().rows("all").tolist() == list(range(10, 60))
    assert sorted(rows_of(undivided.loader(return_rows=True))) == list(range(10, 60))
    assert undivided.split(HALVES, within="all").splits == {"test": 10, "a": 25, "b": 25}


def test_a_list_of_splits_is_refused_by_name(divided):
    with pytest.raises(zl.ZarrloaderError, match="A split is one name"):
        divided.manifest().rows(["train", "test"])
