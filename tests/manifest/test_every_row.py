"""Where file names declare the splits, programs that expect one split named all keep working."""

import numpy as np
import pytest

import zarrloader as zl
from tests.support import rows_of

X = np.arange(240, dtype="f4").reshape(60, 4)
PARTS = {"test": X[:20], "train": X[20:]}
HALVES = {"a": 0.5, "b": 0.5}


def from_folders(folder):
    for split, x in PARTS.items():
        (folder / "raw" / split).mkdir(parents=True)
        np.savez(folder / "raw" / split / "part.npz", x=x)
    return zl.ingest(folder / "raw", folder / "repo")


@pytest.fixture
def named(tmp_path):
    (tmp_path / "raw").mkdir()
    for split, x in PARTS.items():
        np.savez(tmp_path / "raw" / f"{split}.npz", x=x)
    return zl.ingest(tmp_path / "raw", tmp_path / "repo")


@pytest.fixture
def undeclared(tmp_path):
    """The same rows in one split."""
    np.savez(tmp_path / "whole.npz", x=X)
    return zl.ingest(tmp_path / "whole.npz", tmp_path / "undeclared")


def test_all_is_every_row_wherever_a_split_is_named(named, undeclared):
    manifest = named.manifest()
    assert manifest.splits == {"test": 20, "train": 40}
    assert manifest.rows("all").tolist() == list(range(60))
    assert manifest.order("all", 3).tolist() == undeclared.manifest().order("all", 3).tolist()
    assert rows_of(named.loader("all", 7, return_rows=True)) == manifest.order("all").tolist()
    np.testing.assert_allclose(named.stats("x", "all").mean, X.mean(axis=0))
    np.testing.assert_array_equal(named.to_xarray("all")["x"].values, X)
    assert manifest.exclude(rows="0-4").rows("all").tolist() == list(range(5, 60))


def test_a_state_on_all_resumes_on_its_own_version(named):
    loader = named.loader("all", 7, return_rows=True)
    batches = iter(loader)
    seen = rows_of([next(batches), next(batches)])
    state = loader.state_dict()
    expected = named.manifest().order("all").tolist()
    named.manifest().exclude(rows="0-4")
    resumed = named.loader("all", 7, return_rows=True)
    resumed.load_state_dict(state)
    assert seen + rows_of(resumed) == expected


@pytest.mark.parametrize("within", [None, "all"])
def test_dividing_warns_and_draws_as_if_no_splits_were_declared(named, undeclared, within, capsys):
    manifest = named.split(HALVES, within=within)
    assert "declared the splits test, train" in capsys.readouterr().err
    assert manifest.splits == {"a": 30, "b": 30}
    assert manifest.rows("a").tolist() == undeclared.split(HALVES, within=within).rows("a").tolist()
    assert named.commit(manifest.export()).rows("a").tolist() == manifest.rows("a").tolist()
    assert named.verify() == []


def test_folds_within_all_hold_out_test(named):
    assert [fold.splits for fold in named.split(folds=3, within="all")] == [{"train": 40, "test": 20}] * 3


def test_a_real_split_of_that_name_wins(named):
    assert named.manifest().move(rows="0-9", to="all").rows("all").tolist() == list(range(10))
    assert named.split(HALVES, within="all").splits == {"test": 10, "train": 40, "a": 5, "b": 5}


def test_splits_from_folders_stay_protected(tmp_path):
    repo = from_folders(tmp_path)
    with pytest.raises(zl.ZarrloaderError, match="--replace"):
        repo.split(HALVES)
    with pytest.raises(zl.ZarrloaderError, match="no split 'all'"):
        repo.split(HALVES, within="all")
    with pytest.raises(zl.ZarrloaderError, match="no split 'all'"):
        repo.loader("all")
