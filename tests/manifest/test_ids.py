"""A version's id, which names the same splits in every copy of a repository."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import zarrloader as zl
from tests.support import PROJECT, flip, rows_of
from zarrloader.manifest.model import Document

HALVES = {"train": 0.5, "test": 0.5}


@pytest.fixture
def twin(repo, tmp_path):
    return zl.open(shutil.copytree(repo.path, tmp_path / "twin"))


def test_an_id_names_the_same_rows_whatever_the_numbers(repo, twin):
    ours = [repo.split(HALVES, seed=seed, replace=True) for seed in (1, 2)]
    for manifest in reversed(ours):
        twin.commit(manifest.export())
    for manifest in ours:
        theirs = twin.manifest(f"default@{manifest.id}")
        assert theirs.version != manifest.version
        assert theirs.order("train", 11).tolist() == manifest.order("train", 11).tolist()
    with pytest.raises(zl.ZarrloaderError, match="stale"):
        repo.manifest(f"default@{ours[0].id}").exclude(rows=[1])
    with pytest.raises(zl.ZarrloaderError, match=r"no intact version of default has that id\. Export it"):
        repo.manifest("default@a00000000000")
    with pytest.raises(zl.ZarrloaderError, match="all 12 characters"):
        repo.manifest(f"default@{ours[0].id[:6]}")
    flip(Path(repo.path, "manifests/default/000004.json"), 200)
    assert repo.manifest(f"default@{ours[0].id}").version == 3


def test_an_id_follows_data_splits_and_order_and_nothing_else(repo):
    first = repo.manifest()
    row = first.rows("train")[0]
    moved = first.move(rows=[row], to="test")
    assert moved.move(rows=[row], to="train", message="back").id == first.id == repo.split(name="b", epochs=1).id
    others = [moved, repo.split(seed=1), repo.split(lanes=2), repo.add_fields({"w": np.ones(1200)}).manifest()]
    assert len({first.id, *(each.id for each in others)}) == 5


def test_an_id_is_never_a_number(built):
    content = json.loads(built[0].manifest().export())
    ids = [Document.model_validate(content | {"data": {"id": str(n), "rows": 1}}).id for n in range(1000)]
    assert all(re.fullmatch("[a-f][0-9a-f]{11}", each) for each in ids) and len(set(ids)) == 1000
    assert built[0].manifest("default@000000000001").version == 1


def test_the_ids_of_the_first_release_never_change():
    repo = zl.open(PROJECT / "tests/fixtures/format-1/repo.zarr")
    assert [repo.manifest(f"default@{number}").id for number in (1, 5)] == ["c629975fed06", "b2ac21a28b99"]
    assert repo.manifest(f"default@{repo.manifest('default@2').id}").version == 2


def test_what_is_the_latest_already_makes_no_version(repo, twin, capsys):
    repo.manifest().exclude(rows="3")
    made = repo.split(HALVES, message="halves", replace=True)
    again = [
        repo.split(HALVES),
        repo.split(HALVES, message="halves", replace=True),
        repo.commit(made.export()),
        made.revert(),
    ]
    assert [each.version for each in again] == [4] * 4
    assert capsys.readouterr().err.count(f"default@4 (id {made.id}) is the same already") == 4
    assert [twin.commit(made.export()).version for _ in range(2)] == [3, 3]
    assert [repo.manifest().exclude(rows="9").version for _ in range(2)] == [5, 5]
    assert made.revert().version == repo.commit(made.export()).version == 6


def test_a_new_message_rule_or_record_is_a_change(repo):
    first = repo.manifest()
    later = [repo.commit(first.export(), "reviewed")]
    later.append(repo.commit(json.loads(later[-1].export()) | {"message": "reviewed twice"}))
    later.append(repo.split(epochs=3))
    later.append(first.move(rows=[first.rows("test")[0]], to="test"))
    assert [(each.version, each.id) for each in later] == [(number, first.id) for number in (3, 4, 5, 6)]
    assert [entry["message"] for entry in later[1].log()[:2]] == ["reviewed twice", "reviewed"]


def test_a_state_finds_its_version_by_id_in_another_copy(repo, twin, capsys):
    wanted = repo.split(HALVES, seed=1, replace=True)
    loader = repo.loader("train", 50, return_rows=True)
    state = loader.state_dict(consumed=2)
    twin.split(HALVES, seed=2, replace=True)
    with pytest.raises(zl.ZarrloaderError, match=f"in another copy, with manifest='default@{wanted.id}'"):
        twin.loader("train").load_state_dict(state)
    twin.commit(wanted.export())
    twin.split(HALVES, seed=3, replace=True)
    resumed = twin.loader("train", 50, return_rows=True)
    resumed.load_state_dict(state)
    assert rows_of(resumed) == rows_of(loader)[100:]
    assert f"Resuming on default@4 (id {wanted.id})" in capsys.readouterr().err
