"""No append brings back what was erased, and the scripts that made a repository go on working after an erase."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.ingestion.test_stored_rows import LOG, save


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("raw")


def append(**options):
    return zl.ingest("raw", "repo", append=True, **options)


def live_ids(repo):
    return sorted(repo.read(repo.manifest().rows("all"), "id")["id"].tolist())


def without(stop, *erased):
    return [number for number in range(stop) if number not in erased]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_same_scripts_go_on_after_an_erase(shuffle):
    save(LOG[:50])
    repo = append(shuffle=shuffle).erase(where="id=0").erase(where="id=7")
    os.utime("raw/log.csv", (1, 1))
    assert repo.verify(sources=True) == []
    assert len(zl.ingest("raw", "repo", shuffle=shuffle)) == 50
    save(LOG[:50], "copy.csv")
    assert len(append()) == 50
    save(LOG[:70])
    assert live_ids(append()) == without(70, 0, 7)
    save(LOG[:90].drop([0, 7]))  # the source is cleaned too
    repo = append()
    assert live_ids(repo) == without(90, 0, 7)
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize("force", [False, True])
def test_erased_rows_are_left_out_of_any_other_file(force, capsys):
    save(LOG[:50])
    append().add_fields({"a": [9.0]}, rows=[7], replace=True).erase(rows=[7, 8])
    save(pd.concat([LOG[50:60], LOG[7:9], LOG[60:]]), "other.csv")
    repo = append(force=force)
    assert "Left out 2 rows" in capsys.readouterr().err
    assert live_ids(repo) == without(100, 7, 8)
    assert repo.verify(sources=True) == []


def test_an_erase_reaches_the_integers_from_before_a_first_empty_cell():
    before = zl.write(LOG[:50], "repo").info()["id"]
    repo = zl.write({"id": [None], "a": [0.5], "kind": ["p"]}, "repo", append=True).erase(rows=[7])
    assert repo._store.as_of(before).arrays["id"].slice(6, 9).tolist() == [6, 0, 8]
    assert repo.verify() == []


def test_an_erased_row_is_known_after_its_fields_became_floats():
    zl.write(LOG[:50], "repo").erase(rows=[7])
    zl.write({"id": [None], "a": [0.5], "kind": ["p"]}, "repo", append=True)
    assert len(zl.write(LOG[7:8], "repo", append=True)) == 51


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_write_is_known_with_and_without_its_erased_rows(shuffle):
    zl.write(LOG[:50], "repo", shuffle=shuffle).erase(where="id=0")
    for data in (LOG[:50], LOG[1:50]):
        assert len(zl.write(data, "repo", shuffle=shuffle)) == 50
        assert len(zl.write([data[:20], data[20:]], "repo", append=True)) == 50
    assert live_ids(zl.write([LOG[:1], LOG[50:]], "repo", append=True, shuffle=shuffle)) == without(100, 0)


def test_an_erased_sample_does_not_come_back_under_any_name():
    for number, name in enumerate(("cat/ann", "cat/bob", "dog/cy")):
        os.makedirs(f"raw/{name[:3]}", exist_ok=True)
        np.save(f"raw/{name}.npy", np.full((3, 3), number + 1))
    zl.ingest("raw", "repo").erase(rows=[0])
    assert len(zl.ingest("raw", "repo")) == 3
    shutil.move("raw/cat/ann.npy", "raw/dog/ann2.npy")
    assert len(zl.ingest("raw", "repo")) == 3
    np.save("raw/dog/di.npy", np.full((3, 3), 9))
    repo = append()
    assert repo.read(repo.manifest().rows("all"), "x")["x"][:, 0, 0].tolist() == [2, 3, 9]
    assert not [name for name in repo.categories("source_file") if "ann" in name]
    assert repo.verify(sources=True) == []


def test_a_copy_of_the_repository_remembers_and_another_cannot_bring_them():
    save(LOG[:50])
    append().erase(rows=[7])
    zl.ingest("repo", "copy", shuffle=True)
    assert len(zl.write(LOG[7:8], "copy", append=True)) == 50
    zl.write(LOG[7:9], "other")
    with pytest.raises(zl.ZarrloaderError, match="other has 1 row with the values of rows that were erased"):
        zl.ingest("other", "repo", append=True)


def test_an_overwrite_brings_them_back_only_with_force(capsys):
    save(LOG)
    append().erase(rows=[7])
    with pytest.raises(zl.ZarrloaderError, match="bring back 1 erased row.*--force"):
        zl.ingest("raw", "repo", overwrite=True)
    assert live_ids(zl.ingest("raw", "repo", overwrite=True, force=True)) == list(range(100))
    assert "will bring back 1 erased row" in capsys.readouterr().err
