"""Moving and excluding rows, and committing edited exports."""

import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest

import zarrloader as zl
from tests.support import flip, rows_of, small_ingest
from zarrloader.manifest.model import content_digest


def test_an_edit_moves_only_the_rows_that_it_names(repo):
    second = repo.manifest()
    moved = second.move(rows="10-19,40", to="eval", message="why")
    assert moved.rows("eval").tolist() == [*range(10, 20), 40] and sum(second.diff(moved).values()) == 11
    excluded = moved.exclude(rows=np.array([11, 500]))
    assert moved.diff(excluded)["eval", None] == 1 and sum(moved.diff(excluded).values()) == 2
    assert sum(repo.split({"a": 0.5, "b": 0.5}, replace=True).splits.values()) == 1198
    back = repo.manifest("default@2").revert()
    assert back.version == 6 and back.order("train", 12).tolist() == second.order("train", 12).tolist()
    assert [entry["message"] for entry in back.log()[:4:3]] == ["revert to default@2", "why"]
    with pytest.raises(zl.ZarrloaderError, match="stale"):
        repo.manifest("default@2").exclude(rows=[1])
    for rows, message in (([1200], "out of range"), ("9-3", "not a row range"), (range(1200), "0 splits")):
        with pytest.raises(zl.ZarrloaderError, match=message):
            back.exclude(rows=rows)


@pytest.mark.parametrize(("split", "questioned"), [("val", False), ("tset", True)])
def test_a_move_to_a_new_split_is_questioned_only_if_its_name_is_unusual(repo, caplog, split, questioned):
    repo.manifest().move(rows="10-19", to=split)
    assert ("is a new split" in caplog.text) == questioned


def test_export_edit_commit_with_a_bom_and_crlf(repo, tmp_path):
    before = repo.manifest()
    content = json.loads(before.export())
    content["rules"].append({"where": ["patient=0"], "to": None})
    content["order"]["seed"] = 5
    (tmp_path / "m.json").write_bytes(
        json.dumps(content, indent=1, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig")
    )
    after = repo.commit(tmp_path / "m.json", "by hand")
    assert before.diff(after).keys() == {("train", None), ("test", None)} and sum(after.splits.values()) == 1175
    assert repo.commit(tmp_path / "m.json", "by hand").version == after.version
    with pytest.raises(zl.ZarrloaderError, match="stale parent.*default@2.*default@3"):
        repo.commit(content | {"message": "another edit"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"lanes": 4', '"lanes": 4,', r"line \d+, column \d+: A stray comma"),
        ('"stratify"', '"stratfy"', r"rules\[0\].stratfy: unknown key. Did you mean 'stratify'"),
        ('"stratify": "label"', '"stratify": "lab"', r"rules\[0\]: There is no field 'lab'"),
        ('"lanes": 4', '"lanes": "4"', "order.lanes"),
        ('"lanes": 4', '"lanes": 4, "lanes": 2', "given twice"),
        ('"rows": 960', '"rows": 961', "splits.train.rows was changed"),
        ('"epoch": 3', '"epoch": 4', r"epochs.train\[3\].epoch was changed"),
        ('"parent": 1', '"parent": 7', "parent was changed"),
        ('"id": "', '"id": "0', "other data"),
        ('"format": 3', '"format": 4', "format 4"),
        ('"spread-2"', '"spread-9"', "order.algorithm"),
        ('"train": 0.8', '"train": 0.9', r"rules\[0\]: the ratios add up"),
    ],
)
def test_mistakes_are_named_with_their_place(repo, old, new, message):
    text = repo.manifest().export()
    assert old in text
    with pytest.raises(zl.ZarrloaderError, match=message):
        repo.commit(text.replace(old, new, 1))
    assert repo.manifest().version == 2


def test_an_export_fits_a_fresh_ingest_of_the_same_files(repo, tmp_path):
    repo.split({"train": 0.7, "val": 0.3}, within="train", group="patient", seed=3)
    original = repo.manifest().exclude(where="patient=7")
    fresh = small_ingest(repo.info()["source_root"], tmp_path / "fresh", codec="none", workers=1)
    copy = fresh.commit(original.export())
    for split in original.splits:
        assert all(np.array_equal(copy.order(split, e), original.order(split, e)) for e in (0, 25))


def test_a_manifest_altered_in_place_is_refused(repo):
    path = Path(repo.path, "manifests/default/000002.json")
    text = path.read_text()
    path.write_text(text.replace('"seed": 0', '"seed": 1'))
    with pytest.raises(zl.ZarrloaderError, match="000002.json was altered"):
        repo.loader("train")
    content = json.loads(text)
    content["epochs"]["train"][0]["sha256"] = "0"
    content["splits"]["test"] = content["splits"]["train"]
    path.write_text(json.dumps(content | {"sha256": content_digest(content)}))
    with pytest.raises(zl.ZarrloaderError, match="does not replay"):
        list(repo.loader("train"))
    assert all(word in " ".join(repo.manifest().check()) for word in ("Epoch 0 of train", "overlap in 960 rows"))


def test_damaged_membership_is_named_and_can_be_rebuilt(repo):
    manifest = repo.split({"train": 0.5, "test": 0.5}, replace=True)
    expected = manifest.rows("train")
    for path in Path(repo.path, "manifests/default").glob("*.members"):
        flip(path, 20)
    with pytest.raises(zl.ZarrloaderError, match=r"\.members.*damaged"):
        repo.manifest().rows("train")
    assert repo.commit(manifest.export()).rows("train").tolist() == expected.tolist()


def test_check_finds_leaking_groups_and_identical_samples(repo, tmp_path):
    manifest = repo.split({"train": 0.5, "test": 0.5}, group="patient", replace=True)
    assert manifest.check() == []
    row = manifest.rows("train")[0]
    (problem,) = manifest.move(rows=[row], to="test").check()
    assert f"patient leak between train and test: {row // 25}" in problem
    x = np.random.default_rng(0).random((20, 3))
    x[15] = x[2]
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(20))
    (problem,) = zl.ingest(tmp_path / "a.npz", tmp_path / "twins").split(holdout="y>=10").check()
    assert "row 15 duplicates row 2" in problem


def test_a_running_loader_keeps_its_version(repo):
    loader, before = repo.loader("train", 100, return_rows=True), repo.manifest()
    before.exclude(where="patient<20")
    assert [rows_of(loader), rows_of(loader)] == [before.order("train", e).tolist() for e in (0, 1)]


def _editor(path, number, barrier):
    repo = zl.open(path)
    barrier.wait()
    for i in range(3):
        repo.manifest().exclude(rows=[10 * number + i])


@pytest.mark.slow
def test_eight_editors_at_once_lose_no_edit(repo):
    repo.split(epochs=1)
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(8)
    editors = [spawn.Process(target=_editor, args=(repo.path, number, barrier)) for number in range(8)]
    for step in ("start", "join"):
        for editor in editors:
            getattr(editor, step)()
    manifest = zl.open(repo.path).manifest()
    assert [editor.exitcode for editor in editors] == [0] * 8 and manifest.version == 3 + 24
    gone = set(range(1200)) - {*manifest.rows("train"), *manifest.rows("test")}
    assert gone == {10 * number + i for number in range(8) for i in range(3)} and repo.verify() == []


def test_a_killed_writer_leaves_no_half_version(repo):
    from tests.support import run

    code = f"import os, zarrloader as zl; os.link = lambda *a: os._exit(9); zl.open({repo.path!r}).split(seed=1)"
    run("-c", code, status=9)
    assert zl.open(repo.path).manifest().version == 2 and repo.split(seed=1).version == 3 and repo.verify() == []
