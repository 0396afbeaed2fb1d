"""A later week's first empty cell, or a column's first value, does not block an append."""

import datetime
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import zarrloader as zl
from tests.support import everything

DAYS = [datetime.datetime(2021, 3, day) for day in (1, 2, 3)]  # noqa: DTZ001
COLUMNS = {"integers": [1, 2, 3], "flags": [True, False, True], "dates": DAYS, "words": ["a", "b", "c"]}


def by_csv(week, cells):
    pd.DataFrame({"a": [week + 0.25, week + 0.5], "v": pd.Series(cells, dtype=object)}).to_csv(
        f"raw/{week}.csv", index=False
    )
    return zl.ingest("raw", "repo", append=True)


def by_parquet(week, cells):
    pq.write_table(pa.table({"a": [week + 0.25, week + 0.5], "v": cells}), f"raw/{week}.parquet")
    return zl.ingest("raw", "repo", append=True)


def by_label_table(week, cells):
    with open("labels.csv", "a") as table:
        table.write("" if table.tell() else "file,site,v\n")
        for number, cell in enumerate(cells):
            np.save(f"raw/{week}_{number}.npy", np.full((2, 2), week + number / 4))
            table.write(f"{week}_{number}.npy,north,{'' if cell is None else cell}\n")
    return zl.ingest("raw", "repo", append=True, labels="labels.csv")


def by_lists(week, cells):
    return zl.write({"a": [week + 0.25, week + 0.5], "v": cells}, "repo", append=True)


def by_frame(week, cells):
    return zl.write(pd.DataFrame({"a": [week + 0.25, week + 0.5], "v": cells}), "repo", append=True)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("raw")


def cells_of(repo):
    values = pd.Series(everything(repo, "v"))
    return [None if pd.isna(value) else value for value in values]


@pytest.mark.parametrize("append", [by_csv, by_parquet, by_label_table, by_lists, by_frame])
@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("weeks", ["01 -2", "01 --", "-- 01 2-"])
def test_every_value_is_kept(append, kind, weeks):
    """Each week is two cells: the numbers of values, or a dash for an empty one."""
    values = COLUMNS[kind]
    expected = []
    for week, places in enumerate(weeks.split()):
        expected += [None if place == "-" else values[int(place)] for place in places]
        repo = append(week, expected[-2:])
    assert cells_of(repo) == expected
    assert repo.verify(sources=True) == []


def test_earlier_versions_keep_their_integers_and_the_append_is_one_change(capsys):
    before = by_csv(1, [1, 2]).split({"train": 0.5, "test": 0.5})
    repo = by_csv(2, [None, 3])
    assert "v has its first missing value, which int64 cannot hold" in capsys.readouterr().err
    assert repo.manifest().version == before.version + 1
    assert repo.to_xarray(manifest=before)["v"].values.dtype == np.int64
    np.testing.assert_array_equal(zarr.open_array("repo/v")[:], [1, 2, np.nan, 3])
    os.rename("raw/1.csv", "raw/first.csv")
    assert len(zl.ingest("raw", "repo", append=True)) == 4
    assert len(zl.ingest("raw", "repo", overwrite=True)) == 4


def test_whole_floats_without_a_gap_stay_integers():
    by_lists(1, [1, 2])
    assert by_lists(2, [3.0, 4.0]).fields["v"].dtype == np.int64
    assert by_csv(3, [5.0, 6.0]).fields["v"].dtype == np.int64


@pytest.mark.parametrize("append", [by_csv, by_lists])
def test_an_integer_that_no_float_holds_is_not_rounded(append):
    append(1, [2**53 + 1, 2])
    with pytest.raises(zl.ZarrloaderError, match="9007199254740993 does not fit float64.*Fill the empty cells"):
        append(2, [None, 3])
    assert cells_of(zl.open("repo")) == [2**53 + 1, 2]


def test_a_gap_far_down_a_wide_table():
    table = pd.DataFrame(np.arange(20_000 * 8).reshape(-1, 8)).add_prefix("c")
    table[:10].to_csv("raw/1.csv", index=False)
    zl.ingest("raw", "repo", fields={"x": "*"})
    later = table[10:].astype("Int64")
    later.iloc[-1, 3] = None
    later.to_csv("raw/2.csv", index=False)
    repo = zl.ingest("raw", "repo", append=True)
    np.testing.assert_array_equal(everything(repo, "x"), np.concatenate([table[:10], later.astype(float)]))
    assert repo.feature_names("x") == list(table.columns)


@pytest.mark.parametrize("shuffle", [False, True])
def test_types_change_in_the_middle_of_a_generator(place, shuffle):
    def batches(fails=False):
        yield {"n": np.arange(300), "v": [None] * 300, "k": ["b"] * 300}
        yield {"n": [None] * 300, "v": [None] * 300, "k": ["c"] * 300}
        yield {"n": np.arange(300), "v": [2] * 300, "k": ["a"] * 300}
        if fails:
            raise KeyError("the last batch")

    first = zl.write({"n": [7], "v": [None], "k": ["a"]}, place)
    with pytest.raises(KeyError):
        zl.write(batches(fails=True), place, append=True, shuffle=shuffle)
    assert zl.open(place).info()["id"] == first.info()["id"]
    assert zl.open(place).verify() == []
    for _ in range(2):
        repo = zl.write(batches(), place, append=True, shuffle=shuffle)
    rows = repo.read(np.append(0, 1 + np.argsort(everything(repo, "source_row")[1:])))
    np.testing.assert_array_equal(rows["n"], [7, *range(300), *[np.nan] * 300, *range(300)])
    np.testing.assert_array_equal(rows["v"], [np.nan] * 601 + [2] * 300)
    assert "".join(rows["k"]) == "a" + "b" * 300 + "c" * 300 + "a" * 300
    assert repo.verify() == []
    assert everything(first, "n").tolist() == [7]
