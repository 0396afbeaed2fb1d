"""Logs grow, are copied and renamed, and rows are erased. Each row that is left must be stored exactly once."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.support import small_ingest


@pytest.mark.parametrize("seed", range(4))
def test_each_row_is_stored_once(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    os.mkdir("raw")
    rng, logs, erased, count = np.random.default_rng(seed), {}, set(), 0
    for week in range(8):
        for action in ["grow", *rng.choice(["grow", "new", "copy", "rename", "none"], 2)][
            rng.integers(2) * bool(week) :
        ]:
            name = rng.choice(list(logs)) if logs and action != "new" else f"log{count}.csv"
            if action in ("grow", "new"):
                ids = np.arange(count, count := count + rng.integers(1, 150))
                rows = pd.DataFrame({"id": ids, "n": pd.array(ids % 5, "Int64"), "a": ids / 4})
                rows.loc[rng.random(len(ids)) < 0.003, "n"] = None
                logs[name] = pd.concat([logs[name], rows]) if name in logs else rows
                logs[name].to_csv(f"raw/{name}", index=False)
            elif action == "copy" and name in stored_names(week):
                shutil.copy(f"raw/{name}", f"raw/copy{week}_{name}")
            elif action == "rename":
                os.rename(f"raw/{name}", f"raw/{week}{name}")
                logs[f"{week}{name}"] = logs.pop(name)
        repo = small_ingest("raw", "repo", append=True, shuffle=bool(seed % 2))
        live = repo.manifest().rows("all")
        found = pd.DataFrame(repo.read(live, ["id", "n"])).sort_values("id")
        expected = pd.concat(logs.values()).sort_values("id")
        expected = expected[~expected["id"].isin(erased)]
        np.testing.assert_array_equal(found.astype(float), expected[["id", "n"]].astype(float))
        if rng.random() < 0.3:
            rows = rng.choice(live, min(3, len(live) - 1), replace=False)
            erased |= set(repo.read(rows, "id")["id"].tolist())
            repo.erase(rows=rows)
    assert zl.open("repo").verify() == []


def stored_names(week):
    """Two copies of a file that arrive together are both stored."""
    return zl.open("repo").categories("source_file") if week else []
