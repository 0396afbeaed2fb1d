"""A write deletes and overwrites only what zarrloader wrote."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import zarrloader as zl
from tests.support import everything, small_write
from zarrloader.storage import open_storage
from zarrloader.store.transaction import Transaction

#: Someone else's files, each of which looks like something that zarrloader writes.
THEIRS = [
    *("umap/zarr.json", "umap/c/0/0", "umap/c.0", "group/inner/c/3", "x/notes.txt", "x/mine/c/0", "_categories/b/c/0"),
    *("_staging/thesis.txt", "_staging/claims/mine.json", f"_catalogue/{'a' * 32}.json", "_catalogue/notes.json"),
    *("manifests/default/notes.json", "_editions/1/umap/c/0", ".notes.json.0123456789ab.tmp"),
]


def failing():
    yield {"x": np.arange(3000.0)}
    raise ZeroDivisionError


def fail_to_append(path):
    with pytest.raises(ZeroDivisionError):
        small_write(failing(), path, append=True)


WRITES = {
    "append": lambda path: zl.write({"x": np.arange(4.0, 8.0)}, path, append=True),
    "add a field": lambda path: zl.open(path).add_fields({"y": np.arange(4)}),
    "replace a field": lambda path: zl.open(path).add_fields({"x": np.ones(4)}, replace=True),
    "overwrite": lambda path: zl.write({"x": np.ones((2, 2)), "z": [1, 2]}, path, overwrite=True),
    "erase": lambda path: zl.open(path).erase(rows=[1]),
    "fail": fail_to_append,
}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def path(tmp_path):
    zl.write({"x": np.arange(4.0)}, tmp_path / "repo")
    return tmp_path / "repo"


@pytest.mark.parametrize("place", ["local", "gcs"], indirect=True)
@pytest.mark.slow
def test_no_write_touches_other_files(place):
    zl.write({"x": np.arange(4.0)}, place)
    storage = open_storage(place)
    for key in THEIRS:
        storage.write(key, b"mine")
    for name in ("fail", "replace a field", "erase", "append"):
        WRITES[name](place)
    zl.write({"x": np.arange(2)}, f"{place}/inner.zarr")
    zl.open(place).add_fields({"y": np.arange(8)})
    assert zl.open(place).verify() == []
    assert [storage.read(key) for key in THEIRS] == [b"mine"] * len(THEIRS)
    assert everything(zl.open(f"{place}/inner.zarr"), "x").tolist() == [0, 1]


def test_an_overwrite_removes_the_old_repository_and_nothing_else(path, tmp_path):
    zl.write({"x": np.arange(4.0), "old": list("abab")}, tmp_path / "old").split({"a": 0.5, "b": 0.5}, name="other")
    storage = open_storage(tmp_path / "old")
    for key in THEIRS:
        storage.write(key, b"mine")
    (tmp_path / "old/empty").mkdir()
    zl.write({"x": np.arange(4.0)}, tmp_path / "old", overwrite=True)
    assert files(tmp_path / "old") == files(path) | dict.fromkeys(THEIRS, b"mine")
    assert (tmp_path / "old/empty").is_dir()


@pytest.mark.parametrize("write", WRITES)
def test_no_write_goes_through_a_link(path, tmp_path, write):
    zarr.create_group(tmp_path / "raw").create_array("signal", data=np.ones(4))
    before = files(tmp_path / "raw")
    os.symlink(tmp_path / "raw", path / "raw")
    os.symlink(tmp_path / "raw/signal", path / "x/signal")
    WRITES[write](path)
    assert files(tmp_path / "raw") == before
    assert (path / "raw").is_symlink()


@pytest.mark.parametrize("write", ["append", "overwrite", "erase"])
@pytest.mark.parametrize("linked", ["x", "x/c", "_catalogue"])
def test_a_write_that_needs_a_linked_folder_is_refused(path, tmp_path, write, linked):
    os.symlink(shutil.move(path / linked, tmp_path / "elsewhere"), path / linked)
    before = files(tmp_path)
    with pytest.raises(zl.ZarrloaderError, match=f"{linked} is a link"):
        WRITES[write](path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("write", ["add a field", "overwrite"])
@pytest.mark.parametrize("inside", ["", "/notes.txt", "/c/0"])
def test_a_new_field_does_not_take_the_name_of_a_persons_file_or_folder(path, write, inside):
    name = "y" if write == "add a field" else "z"
    open_storage(path).write(name + inside, b"mine")
    before = files(path)
    with pytest.raises(zl.ZarrloaderError, match=f"not zarrloader's, but the field {name} needs that place"):
        WRITES[write](path)
    assert files(path) == before


@pytest.mark.parametrize("key", ["_staging/thesis.txt", "_staging/pieces/one", "_staging/journal.json", "notes.txt"])
def test_a_folder_that_is_no_repository_is_left_alone(tmp_path, key):
    open_storage(tmp_path).write(key, b"mine")
    with pytest.raises(zl.ZarrloaderError, match="is not a zarrloader repository|is not zarrloader's"):
        zl.write({"x": np.arange(3)}, tmp_path, overwrite=True)
    assert files(tmp_path) == {key: b"mine"}


def test_a_persons_folder_in_the_place_of_the_pieces_stops_a_write(path):
    open_storage(path).write("_staging/pieces/one", b"mine")
    with pytest.raises(zl.ZarrloaderError, match="pieces/one is not zarrloader's"):
        WRITES["append"](path)
    assert (path / "_staging/pieces/one").read_bytes() == b"mine"


def die_before_committing(monkeypatch, write):
    def die(transaction, *arguments):
        transaction._may_have_committed = True  # so that, like a killed process, it takes nothing back
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transaction, "_publish", die)
        write()


def test_the_next_write_removes_what_a_killed_one_left(path, monkeypatch):
    die_before_committing(monkeypatch, lambda: WRITES["add a field"](path))
    assert (path / "y/c/0").exists()
    WRITES["append"](path)
    assert sorted(os.listdir(path)) == [
        "_catalogue",
        "_categories",
        "manifests",
        "source_file",
        "source_row",
        "x",
        "zarr.json",
    ]


def test_an_array_that_a_person_has_put_in_the_place_of_leftovers_stays(path, monkeypatch):
    die_before_committing(monkeypatch, lambda: WRITES["add a field"](path))
    zarr.create_array(path / "y", data=np.arange(1, 5), overwrite=True)
    WRITES["append"](path)
    assert zarr.open_array(path / "y")[:].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("then", ["nothing", "add the same values", "fail", "lose the staging folder"])
def test_a_killed_append_to_a_replaced_field_is_no_damage(path, monkeypatch, then):
    WRITES["replace a field"](path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transaction, "_roll_back_unless_resumable", lambda *_: None)
        patch.setattr(Transaction, "commit", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        WRITES["append"](path)
    if then == "lose the staging folder":
        shutil.rmtree(path / "_staging")
    elif then != "nothing":
        WRITES["fail" if then == "fail" else "replace a field"](path)
    assert zl.open(path).verify() == []
    assert zarr.open_array(path / "x")[:].tolist() == [1, 1, 1, 1]


def test_an_overwrite_cures_a_damaged_catalogue(path):
    for document in (path / "_catalogue").glob("?" * 32 + ".json"):
        document.unlink()
    assert everything(zl.write({"z": [1, 2]}, path, overwrite=True), "z").tolist() == [1, 2]
    assert not (path / "x").exists()
