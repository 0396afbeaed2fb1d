"""A year, a month or a day in a condition."""

import json

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl

TIMES = pd.date_range("1968-12-30", "1971-01-02", freq="6h")
ROWS = pd.Series(np.arange(len(TIMES)), TIMES)


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return zl.write({"time": TIMES.values}, tmp_path_factory.mktemp("dates") / "repo")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("time=1969", ROWS["1969"]),
        ("time=1969-02,1970-03-04", pd.concat([ROWS["1969-02"], ROWS["1970-03-04"]])),
        ("time!=1970", ROWS.drop(ROWS["1970"].index)),
        ("time>1969", ROWS["1970":]),
        ("time>=1970-06", ROWS["1970-06":]),
        ("time<=1969-12-31", ROWS[:"1969-12-31"]),
        ("time<1969-12-31", ROWS[:"1969-12-30"]),
        ("time<=1969-12-31T00:00", ROWS[:"1969-12-31 00:00"]),
    ],
)
def test_it_is_the_whole_period_as_in_pandas(repo, tmp_path, condition, expected):
    assert repo.split(holdout=condition, out=tmp_path / "a.json").rows("test").tolist() == expected.tolist()
    assert repo.manifest(tmp_path / "a.json").splits["test"] == len(expected)


def test_a_date_without_dashes_is_not_taken_for_a_year(repo):
    with pytest.raises(zl.ZarrloaderError, match="Write a time like"):
        repo.split(holdout="time<19700101")


def test_a_rule_of_format_2_keeps_its_rows_until_it_is_changed(tmp_path):
    repo = zl.write({"time": TIMES.values}, tmp_path / "repo")
    content = json.loads(repo.manifest().export()) | {"format": 2}
    stored = {"holdout": ["time=1969"], "over": f"0-{len(TIMES) - 1}"}
    old = repo.commit({key: content[key] for key in ("format", "name", "data", "order")} | {"rules": [stored]})
    assert old.splits["test"] == repo.split(holdout="time=1969").splits["test"] == 1
    assert repo.commit(old.export().replace("time=1969", "time=1970")).splits["test"] == len(ROWS["1970"])
