"""Ordered splits of rows that have a time."""

import numpy as np
import pytest

import zarrloader as zl


def test_a_split_whose_rows_are_not_in_order_of_time_says_so(tmp_path):
    hours = np.datetime64("2020-01-01T00") + np.tile(np.arange(10), 2)
    repo = zl.write({"x": np.arange(20.0), "time": hours, "station": ["a"] * 10 + ["b"] * 10}, tmp_path / "r")
    assert repo.split({"train": 0.8, "test": 0.2}, ordered=True, group="station").check() == []
    with pytest.warns(zl.ZarrloaderWarning, match="begins at 2020-01-01T06.* in test, before it ends at 2020-01-01T09"):
        across_stations = repo.split({"train": 0.8, "test": 0.2}, ordered=True)
    (problem,) = across_stations.check()
    assert "not in order of time" in problem
