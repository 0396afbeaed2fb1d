"""Adding the same values again changes nothing, whatever has happened in between."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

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


@pytest.mark.slow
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


# Erased rows

GONE = [0, 7, ROWS - 1]
LIVE = np.delete(np.arange(ROWS), GONE)


@pytest.mark.parametrize("replace", [False, True])
def test_the_same_values_after_an_erase_change_nothing(small, tmp_path, replace):
    (tmp_path / "a.csv").write_text("id,site\n0,north\n1,south\n")
    (tmp_path / "b.csv").write_text("source_file,source_row,age\n<write 1>,7,30\n<write 1>,8,40\n")
    (tmp_path / "c.csv").write_text("_row,size\n7,3\n8,4\n")
    calls = [VALUES, {"n": np.arange(ROWS) + 1}, {"id": IDS[::-1], "joined": IDS + 1}, *sorted(tmp_path.glob("*.csv"))]
    for data in calls:
        small = small.add_fields(data)
    repo = small.erase(rows=GONE)
    before = files(repo)
    for data in calls:
        repo.add_fields(data, replace=replace)
    assert files(repo) == before


def test_values_for_erased_rows_are_never_stored(small):
    names = pd.Categorical([f"person {number}" for number in range(ROWS)])
    repo = small.erase(rows=GONE).add_fields({"n": np.arange(ROWS) + 1, "who": names, "note": VALUES["note"]})
    assert repo.fields["n"].dtype == np.int64
    assert zarr.open_group(repo.path, mode="r")["n"][:][GONE].tolist() == [0, 0, 0]
    assert repo.read(LIVE)["n"].tolist() == (LIVE + 1).tolist()
    assert set(repo.categories("who")) == {f"person {number}" for number in LIVE}
    assert repo.verify() == []


def test_data_without_the_erased_rows_lands_on_the_others(small):
    repo = small.erase(rows=GONE)
    with pytest.raises(zl.ZarrloaderError, match="has 37 rows.*erased"):
        repo.add_fields({"a": LIVE})
    repo = repo.add_fields({"a": LIVE}, rows=repo.manifest().rows("all"))
    repo = repo.add_fields({"b": batch["x"].astype(int)} for batch in repo.loader("all", 8, shuffle=False))
    repo = repo.add_fields({"id": IDS[LIVE], "c": LIVE})
    for name in "abc":
        np.testing.assert_array_equal(repo.read(LIVE)[name], LIVE, strict=True)


def test_a_key_that_was_never_stored_is_refused_beyond_the_erased_rows(small):
    with pytest.raises(zl.ZarrloaderError, match="which no row has"):
        small.erase(rows=[3]).add_fields({"id": [0, 1, 2, 98, 99], "a": range(5)})


def test_a_sorted_column_is_noticed_though_some_of_its_values_are_erased(tmp_path):
    frame = pd.DataFrame({"site": ["rare", *"abc" * 13]})
    repo = zl.write(frame, tmp_path / "r").erase(rows=[0])
    results = frame.assign(result=range(ROWS)).sort_values("site", ignore_index=True)
    with pytest.raises(zl.ZarrloaderError, match="stored values in another order"):
        repo.add_fields(results, replace=True)


def test_a_table_may_name_a_file_that_is_erased(small, tmp_path):
    repo = append(small).erase(rows=[ROWS, ROWS + 1])
    (tmp_path / "a.csv").write_text("source_file,source_row,age\n<write 2>,0,30\n<write 1>,8,40\n")
    assert repo.add_fields(tmp_path / "a.csv").read([8])["age"].tolist() == [40]
