"""Manifests that are used straight from an exported file."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import zarrloader as zl
from tests.support import PROJECT, rows_of, small_ingest, write_parts

HALVES = {"train": 0.5, "test": 0.5}


def contents(repo):
    return {path: path.stat().st_mtime_ns for path in Path(repo.path).rglob("*")}


def orders(manifest):
    return {split: manifest.order(split, 1).tolist() for split in manifest.splits}


@pytest.fixture(scope="module")
def exported(built, tmp_path_factory):
    """A manifest that only another copy has, with members in files of their own, and its export."""
    folder = tmp_path_factory.mktemp("exported")
    theirs = zl.open(shutil.copytree(built[0].path, folder / "repo"))
    manifest = theirs.split(HALVES, stratify="label", epochs=2).exclude(where="patient=7")
    (folder / "splits.json").write_text(manifest.export())
    assert ".members" in manifest.export()
    return manifest, folder / "splits.json"


def test_an_export_is_a_reference_everywhere_and_nothing_is_written(repo, exported, tmp_path, monkeypatch):
    manifest, path = exported
    monkeypatch.chdir(path.parent)
    before, train = contents(repo), manifest.rows("train")
    forms = [path, str(path), path.name, json.loads(path.read_text()), path.read_text(), repo.manifest(path)]
    for ref in forms:
        found = repo.manifest(ref)
        assert (found.id, found.version, orders(found)) == (manifest.id, None, orders(manifest))
        assert rows_of(repo.loader("train", manifest=ref, return_rows=True)) == manifest.order("train").tolist()
        np.testing.assert_allclose(repo.stats("patient", "train", ref).mean, (train // 25).mean())
        assert repo.to_xarray("train", ref)["sample"].values.tolist() == train.tolist()
    assert xr.open_dataset(repo.path, engine="zarrloader", manifest=path).manifest_id == manifest.id
    assert repo.bench("train", manifest=path)["rows"] == len(train)
    repo.report(tmp_path / "report.html", path)
    assert f"splits.json (id {manifest.id})" in (tmp_path / "report.html").read_text()
    assert found.check() == [] and found.diff(manifest) == {} and found.export() == manifest.export()
    for edit in (found.revert, lambda: found.exclude(rows=[1])):
        with pytest.raises(zl.ZarrloaderError, match=r"splits\.json .* is an export.*Commit it first"):
            edit()
    assert contents(repo) == before


def test_states_and_pickles_travel_between_a_file_and_a_version(repo, exported, tmp_path):
    manifest, path = exported
    fresh = small_ingest(repo.info()["source_root"], tmp_path / "fresh", codec="none")
    own = Path(shutil.copy(path, tmp_path))
    from_file = fresh.loader("train", 50, manifest=own, return_rows=True)
    own.unlink()
    repo.commit(path)
    from_version = repo.loader("train", 50, return_rows=True)
    repo.split(HALVES, seed=9, replace=True)
    pickled = pickle.loads(pickle.dumps(from_file))
    for saved, resumed in ((from_file, repo.loader("train", return_rows=True)), (from_version, pickled)):
        resumed.load_state_dict(json.loads(json.dumps(saved.state_dict(consumed=3))))
        assert rows_of(pickle.loads(pickle.dumps(resumed))) == manifest.order("train")[150:].tolist()


@pytest.mark.parametrize(
    "options", [{"stratify": "label"}, {"group": "patient", "stratify": "label"}, {"unit": "block"}, {"ordered": True}]
)
def test_a_file_keeps_its_rows_after_an_append_and_new_values(repo, tmp_path, options, capsys):
    written = repo.split(HALVES, out=tmp_path / "splits.json", epochs=1, **options)
    write_parts(tmp_path / "more", 90, 1, classes=9, first=9, sparse=True)
    grown = zl.ingest(tmp_path / "more", repo.path, append=True)
    grown = grown.add_fields({"patient": np.arange(1290) % 7}, replace=True)
    found = grown.manifest(tmp_path / "splits.json")
    assert (found.id, orders(found)) == (written.id, orders(written))
    assert "written before 90 rows" in capsys.readouterr().err
    assert grown.stats("patient", "test", found).max == written.rows("test")[-1] // 25
    later = grown.commit(tmp_path / "splits.json")
    assert {source for source, _ in found.diff(later)} == {None} and sum(later.splits.values()) == 1290
    with pytest.raises(zl.ZarrloaderError, match="Open it again"):
        repo.manifest(later.export())


def test_exports_of_the_first_release_give_their_rows():
    repo = zl.open(PROJECT / "tests/fixtures/format-1/repo.zarr")
    for latest in repo.manifests():
        for entry in latest.log():
            manifest = repo.manifest(f"{latest.name}@{entry['version']}")
            found = repo.manifest(json.loads(manifest.export()) | {"name": "elsewhere"})
            assert (found.id, orders(found)) == (entry["id"], orders(manifest))


def test_an_export_of_many_appends_gives_its_rows(tmp_path):
    repo = zl.write({"x": np.arange(2000)}, tmp_path / "repo")
    repo.split(HALVES, epochs=1)
    for number in range(12):
        repo = zl.write({"x": np.arange(5) + 9000 * number}, repo.path, append=True)
    manifest = repo.manifest()
    assert '"extends"' in Path(repo.path, f"manifests/default/{manifest.version:06d}.json").read_text()
    assert repo.manifest(f"default@{manifest.id}").version == manifest.version
    assert orders(repo.manifest(json.loads(manifest.export()) | {"name": "elsewhere"})) == orders(manifest)
    assert repo.commit(manifest.export()).version == manifest.version


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"patient=7"', '"patient=8"', "its rules give other rows than splits.train"),
        ('"train": {\n      "rows": ', '"train": {\n      "rows": 1', "splits.train"),
        ('"members": "', '"members": "0-99999999999999,', "splits.train"),
        ('"members": "', '"members": "175,', "splits.train"),
        ('"test": {', '"tset": {', "splits.tset"),
        ('"window_blocks": ', '"window_blocks": 1', r"its order gives another epoch than epochs.train\[0\]"),
        ('"stratify": "label"', '"stratify": "lab"', r"rules\[0\]: There is no field 'lab'"),
        ('"id": "', '"id": "0', "other data"),
    ],
)
def test_a_file_that_disagrees_with_itself_is_refused(built, exported, tmp_path, old, new, words):
    text = exported[1].read_text()
    assert old in text
    (tmp_path / "edited.json").write_text(text.replace(old, new, 1))
    with pytest.raises(zl.ZarrloaderError, match=rf"edited\.json: .*{words}"):
        built[0].loader("train", manifest=tmp_path / "edited.json")


def test_without_its_splits_an_edited_file_gives_what_committing_it_gives(repo):
    content = json.loads(repo.manifest().export())
    content["rules"].append({"where": ["patient<3"], "to": "val"})
    content["order"]["seed"] = 4
    with pytest.raises(zl.ZarrloaderError, match='remove the key "splits"'):
        repo.manifest(content)
    del content["splits"]
    found, committed = repo.manifest(content), repo.commit(content)
    assert found.rows("val").tolist() == list(range(75))
    assert (found.id, orders(found)) == (committed.id, orders(committed))
    assert repo.manifest(found.export()).id == found.id
    content["rules"][-1]["where"] = ["label=clas 1"]
    with pytest.raises(zl.ZarrloaderError, match=r"rules\[1\].*matches no rows"):
        repo.manifest(content)


def test_out_writes_what_would_be_committed(repo, tmp_path):
    repo.manifest().exclude(rows="0-9")
    before = contents(repo)
    written = repo.split(HALVES, out=tmp_path / "a.json", seed=3)
    folds = repo.split(folds=2, within="train", out=str(tmp_path / "cv.json"))
    assert contents(repo) == before and (tmp_path / "a.json").read_text() == written.export()
    assert [repo.manifest(tmp_path / f"cv-fold{n}.json").id for n in (0, 1)] == [fold.id for fold in folds]
    assert [fold.id for fold in repo.split(folds=2, within="train")] == [fold.id for fold in folds]
    committed = repo.split(HALVES, seed=3, replace=True)
    assert (written.version, written.id, sum(written.splits.values())) == (None, committed.id, 1190)
    assert repo.commit(tmp_path / "a.json").version == committed.version
    for out, words in ((tmp_path / "a.txt", "ends in .json"), (tmp_path / "a.json/b.json", "Cannot write")):
        with pytest.raises(zl.ZarrloaderError, match=words):
            repo.split(HALVES, out=out)


def test_a_name_that_ends_in_json_stays_a_name(repo, exported, monkeypatch, capsys):
    named = repo.split(HALVES, name="splits.json")
    monkeypatch.chdir(exported[1].parent)
    assert repo.manifest("splits.json").id == named.id and "write ./splits.json" in capsys.readouterr().err
    assert repo.manifest("./splits.json").id == exported[0].id


@pytest.mark.parametrize(
    ("ref", "words"),
    [
        ("nothing.json", "Cannot read nothing.json"),
        ("gs://bucket/splits.json", "not at a URL"),
        ({}, "format: Field required"),
        ({"format": np.int64(2)}, "not JSON data"),
        (3, "cannot be given as int"),
    ],
)
def test_what_is_no_reference_is_named(built, ref, words):
    for use in (built[0].manifest, lambda ref: built[0].to_xarray(manifest=ref)):
        with pytest.raises(zl.ZarrloaderError, match=words):
            use(ref)
