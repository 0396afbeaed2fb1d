"""Files that the user names for our output."""

import numpy as np
import pytest
from typer.testing import CliRunner

import zarrloader as zl
from zarrloader.cli import app


def write_order(repo, path, force, version):
    arguments = ["manifest", "order", repo.path, "--split", "all", "--out", str(path), *["--force"] * force]
    CliRunner().invoke(app, arguments, catch_exceptions=False)


WRITERS = {
    "report": lambda repo, path, force, version: repo.split(seed=version) and repo.report(path, force=force),
    "split": lambda repo, path, force, version: repo.split("a=.5,b=.5", seed=version, out=path, force=force),
    "order": write_order,
}


@pytest.fixture
def repo(tmp_path):
    return zl.write({"x": np.arange(10.0)}, tmp_path / "repo")


@pytest.mark.parametrize("name", WRITERS)
def test_only_our_own_file_is_replaced_without_force(repo, tmp_path, name):
    write, path = WRITERS[name], tmp_path / "out.json"
    path.write_text('{"format": 1, "mine": true}')
    (tmp_path / "link.json").symlink_to(path)
    for taken in (path, tmp_path / "link.json", tmp_path / "repo/zarr.json"):
        before = taken.read_bytes()
        with pytest.raises(zl.ZarrloaderError, match="nothing was written.*--force"):
            write(repo, taken, False, 0)
        assert taken.read_bytes() == before
    with pytest.raises(zl.ZarrloaderError, match="committed version"):
        write(repo, tmp_path / "repo/manifests/default/000001.json", True, 0)
    write(repo, path, True, 0)
    first = path.read_bytes()
    write(repo, path, False, 1)
    assert b'"mine"' not in first and (path.read_bytes() == first) == (name == "order")


def test_no_fold_is_written_if_one_is_in_the_way(repo, tmp_path):
    (tmp_path / "cv-fold1.json").write_text("mine")
    with pytest.raises(zl.ZarrloaderError, match=r"cv-fold1\.json exists"):
        repo.split(folds=2, out=tmp_path / "cv.json")
    assert not (tmp_path / "cv-fold0.json").exists()
