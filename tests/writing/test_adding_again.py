"""Adding the same values again changes nothing, whatever has happened in between."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import zarrloader as zl
from tests.support import everything
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.store import Store

ROWS = 40
IDS = np.arange(ROWS)[::-1].copy()
VALUES = {
    "score": np.where(np.arange(ROWS) % 7, np.arange(ROWS) / 3, np.nan),
    "guess": pd.Categorical(["b", "a", None, "a"] * 10, ["b", "a"]),
    "note": [f"note {number}" for number in range(ROWS)],
    "counts": sp.csr_array(np.eye(ROWS, 50, dtype="f4")),
    "tokens": [[number] * (number % 3) for number in range(ROWS)],
    "seen": pd.date_range("2024", periods=ROWS).to_numpy(),
    "blob": [bytes([255, number]) for number in range(ROWS)],
}


@pytest.fixture
def small(tmp_path):
    return zl.write({"x": np.arange(ROWS) + 0.5, "id": IDS}, tmp_path / "r")


def append(repo):
    return zl.write({"x": [-1.0, -2.0], "id": [100, 101]}, repo.path, append=True)


def files(repo):
    return {path: path.stat().st_mtime_ns for path in Path(repo.path).rglob("*") if path.is_file()}


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("appended", [False, True])
def test_the_same_values_again_change_nothing(small, tmp_path, replace, appended):
    (tmp_path / "sites.csv").write_text("id,site,weight\n3,north,1\n9,,2.5\n")
    calls = [
        (VALUES, {}),
        ({"meant": np.ones(ROWS)}, {"rows": slice(None)}),
        ({"last": np.ones(5)}, {"rows": slice(ROWS - 5, None)}),
        ({"masked": np.ones(3)}, {"rows": IDS < 3}),
        ({"some": [4, 5]}, {"rows": [9, 2]}),
        (pd.DataFrame({"id": IDS[5:], "joined": IDS[5:] * 2}), {}),
        (tmp_path / "sites.csv", {}),
    ]
    repo = small
    for data, options in calls:
        repo = repo.add_fields(data, **options)
    repo = append(repo) if appended else repo
    before = files(repo)
    for data, options in calls:
        for handle in (small, repo):
            assert handle.add_fields(data, replace=replace, **options).fields.keys() == repo.fields.keys()
    assert files(repo) == before


@pytest.mark.parametrize("name", VALUES)
def test_other_values_need_replace(small, name):
    repo = small.add_fields({name: VALUES[name]})
    with pytest.raises(zl.ZarrloaderError, match=f"has the field {name} already, with other values.*replace=True"):
        repo.add_fields({name: VALUES[name][::-1]})


def test_a_difference_in_a_late_batch_is_found(small):
    repo = small.add_fields({"n": np.arange(ROWS)})
    with pytest.raises(zl.ZarrloaderError, match="as in row 39"):
        repo.add_fields([{"n": np.arange(ROWS - 1)}, {"n": [0]}])


def test_only_what_is_new_is_added(small):
    repo = small.add_fields({"a": np.arange(ROWS)}).add_fields({"a": np.arange(ROWS), "b": np.ones(ROWS)})
    assert repo.manifest().log()[0]["message"] == "write b"


@pytest.mark.parametrize("data", [{"a": np.ones(ROWS)}, {"b": np.zeros(ROWS)}])
def test_new_values_for_the_rows_before_an_append_are_miscounted(small, data):
    repo = append(small.add_fields({"a": np.zeros(ROWS)}))
    with pytest.raises(zl.ZarrloaderError, match="has 40 rows, and the repository has 42"):
        repo.add_fields(data, replace=True)


def test_every_rank_may_add_the_same_values_at_once(place):
    version = zl.write({"x": np.arange(ROWS)}, place).manifest().version
    with ThreadPoolExecutor(4) as pool:
        repos = list(pool.map(lambda _: zl.open(place).add_fields({"score": VALUES["score"]}), range(4)))
    assert [repo.manifest().version for repo in repos] == [version + 1] * 4
    np.testing.assert_array_equal(everything(repos[0], "score"), VALUES["score"])


def test_a_failure_after_the_commit_is_no_error(small, monkeypatch):
    def newest(store):
        if "a" in read_catalogue(store.storage).fields:
            raise OSError("the disk is gone")
        return store

    monkeypatch.setattr(Store, "newest", newest)
    assert "a" in small.add_fields({"a": np.ones(ROWS)}).fields


def test_an_error_in_the_data_commits_nothing(small):
    def batches():
        yield {"a": np.ones(ROWS)}
        raise KeyError("the user's own")

    before = files(small)
    with pytest.raises(KeyError, match="the user's own"):
        small.add_fields(batches())
    assert files(small) == before
