"""``add_fields``: further fields and other values for stored rows, with every earlier version kept."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import tensorstore
import zarr

import zarrloader as zl
from tests.support import PROJECT, everything, flip, rows_of, run, same_values, small_ingest, small_write, write_parts
from zarrloader.ingestion.objects import added_fields

ROWS = 1200
EMBEDDINGS = np.random.default_rng(1).random((ROWS, 24)).astype("f4")


def labels_of(repo, ref, split="train"):
    loader = repo.loader(split, 100, manifest=ref, return_rows=True)
    batches = list(loader)
    return rows_of(batches), np.concatenate([batch["label"] for batch in batches]).tolist(), list(batches[0])


def shards(repo):
    return {path: path.stat().st_mtime_ns for path in Path(repo.path).glob("**/c/**/*") if path.is_file()}


def test_only_the_new_field_is_written_and_no_row_moves(repo):
    repo.split(folds=2, name="cv")
    before, files, old = repo.manifests(), shards(repo), everything(repo)
    new = repo.add_fields({"emb": EMBEDDINGS, "score": np.arange(ROWS) / 2})
    same_values(everything(new), old | {"emb": EMBEDDINGS, "score": np.arange(ROWS) / 2})
    assert files.items() <= shards(new).items()
    assert {path.relative_to(repo.path).parts[0] for path in shards(new).keys() - files} == {"emb", "score"}
    for earlier, later in zip(before, new.manifests(), strict=True):
        assert later.version == earlier.version + 1 and later.diff(earlier) == {}
        assert later.order("train", 3).tolist() == earlier.order("train", 3).tolist()
    assert new.manifest().log()[0]["message"] == "write emb, score"
    assert (repo.info()["format"], new.info()["format"]) == (3, 3) and new.verify(sources=True) == []
    assert "emb" not in repo.fields and repo.manifest().version == 2
    with pytest.raises(zl.ZarrloaderError, match="Use the repository that add_fields returns"):
        repo.manifest("default@3")


@pytest.mark.parametrize("memory", [1 << 17, 1 << 30])
def test_batches_from_a_loader_in_any_order(repo, monkeypatch, memory):
    monkeypatch.setattr(added_fields, "_MEMORY", memory)
    loader = repo.loader("train", 70, return_rows=True, last="pad", sparse=True)
    batches = (
        {"_row": b["_row"], "_valid": b["_valid"], "twice": 2 * b["x"], "guess": b["label"], "again": b["counts"]}
        for b in loader
    )
    found = everything(new := repo.add_fields(batches))
    train, test = repo.manifest().rows("train"), repo.manifest().rows("test")
    np.testing.assert_array_equal(found["twice"][train], 2 * found["x"][train])
    np.testing.assert_array_equal(found["again"][train], found["counts"][train])
    assert (found["guess"][train] == train // 200).all() and np.isnan(found["guess"][test]).all()
    assert np.isnan(found["twice"][test]).all() and not found["again"][test].any()
    assert new.fields["again"].layout == "sparse"
    for batch in new.loader("train", 64, return_rows=True):
        np.testing.assert_array_equal(batch["twice"], 2 * batch["x"])


@pytest.mark.slow
def test_earlier_references_and_running_loaders_keep_their_values(place, tmp_path):
    write_parts(tmp_path / "raw", 300, 2)
    repo = small_ingest(tmp_path / "raw", place, 4096, 1 << 16)
    pinned = repo.split({"train": 0.8, "test": 0.2}, stratify="label", window="8KB", epochs=1)
    rows, labels, keys = labels_of(repo, "default")
    running = iter(repo.loader("train", 10, return_rows=True, threads=1))
    first = next(running)

    new = repo.add_fields({"label": ["odd", "class 5"]}, rows=rows[-2:], replace=True)
    newest = new.add_fields({"label": ["odder"], "n": [1.0]}, rows=rows[:1], replace=True)
    assert np.concatenate([batch["label"] for batch in (first, *running)]).tolist() == labels
    for handle in (repo, newest, pickle.loads(pickle.dumps(zl.open(place)))):
        assert labels_of(handle, "default@2") == labels_of(handle, pinned) == (rows, labels, keys)
    assert labels_of(newest, "default@3") == (rows, [*labels[:-2], 6, 5], keys)
    assert labels_of(newest, "default")[:2] == (rows, [7, *labels[1:-2], 6, 5])
    assert newest.categories("label") == [*repo.categories("label"), "odd", "odder"]
    assert newest.to_xarray(manifest="default@2")["label"].values.tolist() == everything(repo, "label").tolist()
    assert newest.verify(sources=True) == []


def test_a_state_resumes_on_the_fields_and_values_that_it_had(repo):
    loader = repo.loader("train", 100, return_rows=True)
    batches = iter(loader)
    next(batches)
    state, rest = json.loads(json.dumps(loader.state_dict())), list(batches)
    new = repo.add_fields({"x": np.zeros((ROWS, 3), "i2"), "emb": EMBEDDINGS}, replace=True)

    resumed = new.loader("train", 100, return_rows=True)
    resumed.load_state_dict(state)
    for found, expected in zip(resumed, rest, strict=True):
        assert found.keys() == expected.keys()
        same_values(found, expected)
    with pytest.raises(zl.ZarrloaderError, match="before emb was added"):
        new.loader("train", fields=["emb"]).load_state_dict(state)
    moved_on = new.loader("train", 100, fields=["emb"], return_rows=True, manifest=new.manifest())
    moved_on.load_state_dict(state)
    assert rows_of(moved_on) == rows_of(rest)


def test_rules_keep_the_values_that_they_went_by(repo, tmp_path):
    repo.manifest().exclude(where="label=class 0")
    twin = zl.open(shutil.copytree(repo.path, tmp_path / "twin"))
    relabelled = {"label": np.roll(everything(repo, "label"), 300)}
    new, twin = (each.add_fields(relabelled, replace=True) for each in (repo, twin))
    export = json.loads(new.manifest().export()) | {"name": "copy", "splits": {}, "epochs": {}}
    assert twin.commit(export).diff(twin.manifest("default@3")) == {}
    redrawn = new.split({"train": 0.5, "test": 0.5}, replace=True)
    assert min(redrawn.rows("train")[0], redrawn.rows("test")[0]) == 200
    assert new.manifest("default@3").revert().diff(new.manifest("default@3")) == {}
    assert "as_of" not in json.loads(new.manifest().exclude(where="label=class 1").export())["rules"][-1]


def test_other_zarr_readers_get_the_newest_values(repo, tmp_path):
    for step in (1, 2):
        repo = repo.add_fields({"x": EMBEDDINGS * step, "counts": np.full(ROWS, step)}, replace=True)
    more = write_parts(tmp_path / "more", 50, 1, first=9, sparse=True) | {"x": EMBEDDINGS[:50], "counts": [9] * 50}
    repo = zl.write(more, repo.path, append=True)
    expected = np.concatenate([EMBEDDINGS * 2, EMBEDDINGS[:50]])
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{repo.path}/x"}}
    np.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), expected)
    group = zarr.open_group(repo.path, mode="r")
    np.testing.assert_array_equal(group["x"][:], expected)
    assert group["counts"][:].tolist() == [2] * ROWS + [9] * 50 and repo.verify() == []
    assert repo.to_xarray(manifest="default@2")["counts"].shape == (ROWS, 200)

    for key in ("x/c.0.0", "x/c/0/0", "_editions/1/x/c/0/0"):
        flip(Path(repo.path, key), 5)
        assert key in "".join(repo.verify())
    zl.write({"y": [1]}, repo.path, overwrite=True, force=True)
    assert not [path for path in Path(repo.path).rglob("*") if "x" in path.relative_to(repo.path).parts]


def test_the_old_values_again_are_a_new_version_and_the_same_ones_are_none(repo):
    old = everything(repo, "patient")
    changed = repo.add_fields({"patient": old + 1}, replace=True)
    assert changed.add_fields({"patient": old + 1}, replace=True).manifest().version == 3
    back = changed.add_fields({"patient": old}, replace=True)
    found = [back.stats("patient", manifest=f"default@{version}").max for version in (2, 3, 4)]
    assert found == [old.max(), old.max() + 1, old.max()] and back.verify() == []


def test_appends_know_added_fields(repo, tmp_path):
    counts = sp.csr_array(everything(repo, "counts"))
    repo = repo.add_fields({"emb": EMBEDDINGS, "note": ["a", "b"] * 600, "more": counts, "guess": np.arange(ROWS)})
    write_parts(tmp_path / "more", 50, 1, first=9, sparse=True)
    grown = zl.ingest(tmp_path / "more", repo.path, append=True)
    found = grown.read(slice(ROWS, None))
    assert np.isnan(found["emb"]).all() and np.isnan(found["guess"]).all() and not found["more"].any()
    assert found["note"].tolist() == [None] * 50 and grown.verify(sources=True) == []
    assert next(iter(grown.loader(manifest="default@3")))["guess"].dtype == np.int64

    # A handle from before the append counts its own rows.
    assert np.isnan(everything(repo.add_fields({"late": np.ones(ROWS)}), "late")).sum() == 50
    filled = grown.add_fields({"emb": EMBEDDINGS[:50].astype("f8")}, rows=slice(ROWS, None), replace=True)
    same_values(everything(filled), {"emb": np.concatenate([EMBEDDINGS, EMBEDDINGS[:50]])})


@pytest.mark.parametrize("width", [1, 40_000])
def test_a_field_much_narrower_or_wider_than_the_main_one(tmp_path, width):
    repo = zl.write({"x": np.zeros((90, 40_001 - width), "f4") + 1}, tmp_path / "r")
    values = np.random.default_rng(0).random((90, width)).astype("f4")
    repo = repo.add_fields({"new": values})
    repo = zl.write({"x": everything(repo, "x"), "new": values}, repo.path, append=True)
    for batch in repo.loader(batch_size=16, return_rows=True):
        np.testing.assert_array_equal(batch["new"], values[batch["_row"] % 90])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"label": ["a"] * ROWS}, {}, "has the field label already"),
        ({"LABEL": ["a"] * ROWS}, {"replace": True}, "another letter case"),
        ({"source_row": np.arange(ROWS)}, {"replace": True}, "reserved"),
        ({"../a": np.arange(ROWS)}, {}, "no safe name"),
        ({"a": np.arange(5)}, {}, "has 5 rows, and the repository has 1,200"),
        ({"a": np.arange(5)}, {"rows": [1, 2]}, "rows names 2"),
        ({"a": [1, 2]}, {"rows": [3, 3]}, "row 3 a second time"),
        ([{"_row": [1], "a": [1]}, {"_row": [1], "a": [2]}], {}, "Batch 1 .* row 1 a second time"),
        ({"a": [1]}, {"rows": [ROWS]}, "out of range"),
        ({"a": [1]}, {"rows": [0.0]}, "must be row numbers"),
        ({"label": [3]}, {"rows": [0], "replace": True}, "not their codes"),
        ({"patient": [0.5]}, {"rows": [0], "replace": True}, "0.5 does not fit int64"),
        ({"x": np.ones((1, 3))}, {"rows": [0], "replace": True}, "give every row"),
        (pd.DataFrame({"a": np.arange(ROWS)})[::-1], {}, "index is out of order"),
        ({"a": [1]}, {"rows": pd.Series(np.arange(ROWS) == 0)[::-1]}, "index is out of order"),
        (pd.DataFrame({"a": [1, 2]}, ["sample 0/1", "nobody"]), {}, "the name 'nobody', which no row has"),
        ({"label": np.ones((ROWS, 6))}, {"replace": True}, "default@2 uses the field label"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(repo, data, options, message):
    files = sorted(Path(repo.path).rglob("*"))
    with pytest.raises(zl.ZarrloaderError, match=message):
        repo.add_fields(data, **options)
    assert sorted(Path(repo.path).rglob("*")) == files and repo.verify() == []


def test_labelled_data_is_joined_and_never_paired_by_position(repo):
    rows = np.random.default_rng(0).permutation(ROWS)
    frame = pd.DataFrame({"name": everything(repo, "name")[rows], "a": rows})
    shuffled = repo.to_xarray()["source_row"].isel(sample=rows)
    forms = [
        frame,
        frame.set_index("name"),
        {"a": frame.set_index("name")["a"].rename_axis(None)},
        [frame[:500], frame[500:]],
        {"a": shuffled.copy(data=rows)},
    ]
    for number, form in enumerate(forms):
        repo = repo.add_fields(form, replace=True).add_fields({f"after{number}": np.zeros(ROWS)})
        assert everything(repo, "a").tolist() == list(range(ROWS)) and repo.manifest().version == number + 4
    assert np.isnan(repo.add_fields({"x": [None]}, rows=[3], replace=True).read([3])["x"]).all()


def test_rivals_all_land(repo):
    def add(name):
        return name in repo.add_fields({name: np.arange(ROWS)}).fields

    def move(row):
        repo.manifest().move(rows=[row], to="extra")

    with ThreadPoolExecutor(6) as pool:
        added, moved = pool.map(add, "abc"), pool.map(move, range(3))
        assert all(added) and len(list(moved)) == 3
    landed = set("abc")
    newest = zl.open(repo.path)
    assert landed <= newest.fields.keys()
    assert newest.manifest().rows("extra").tolist() == [0, 1, 2] and newest.verify() == []
    assert landed <= next(iter(newest.loader())).keys()


def test_a_store_of_the_first_format_gains_a_field_and_keeps_its_order(tmp_path):
    fixture = next((PROJECT / "tests/fixtures/format-1").glob("*/zarr.json")).parent
    old = zl.open(shutil.copytree(fixture, tmp_path / "r"))
    new = old.add_fields({"number": np.arange(len(old))})
    for before, after in zip(old.manifests(), new.manifests(), strict=True):
        assert all(np.array_equal(before.order(split), after.order(split)) for split in before.splits)
    assert new.verify() == []


@pytest.mark.parametrize(
    "table",
    [
        "_row,label,score\n7,odd,1.5\n2,,2\n",
        "name;label;score\r\nsample 0/7;odd;1,5\r\nsample 0/2;;2\r\nnobody;x;3\r\n",
        "label\tid\tscore\nodd\tsample 0/7\t1.5\n\tsample 0/2\t2\n",
        "source_file,source_row,label,score\npart_0.npz,7,odd,1.5\npart_0.npz,2,,2\n",
        pd.DataFrame({"_row": [7, 2], "label": ["odd", None], "score": [1.5, 2]}),
    ],
)
def test_a_table_names_its_rows(repo, tmp_path, table):
    path = tmp_path / "table"
    path.write_text(table, newline="") if isinstance(table, str) else table.to_parquet(path)
    labels, scores = everything(repo, "label"), np.full(ROWS, np.nan)
    labels[7], scores[[7, 2]] = "odd", [1.5, 2]
    with pytest.raises(zl.ZarrloaderError, match="--replace"):
        repo.add_fields(path)
    same_values(everything(repo.add_fields(path, replace=True)), {"label": labels, "score": scores})


def test_the_command_joins_by_file_and_never_by_chance(repo, tmp_path):
    (tmp_path / "sites.csv").write_text("file,site\npart_1.npz,north\npart_3,007\n")
    printed = run("-m", "zarrloader", "add-fields", repo.path, tmp_path / "sites.csv", "--json")
    assert "site" in json.loads(printed.stdout)["fields"] and "by file name, and gives site for 600" in printed.stderr
    assert everything(zl.open(repo.path), "site")[::300].tolist() == [None, "north", None, "007"]

    numbered = small_write({"id": np.arange(9) + 1, "y": np.arange(9) % 2}, tmp_path / "numbered")
    (tmp_path / "fix.csv").write_text("who,y\n5,1\n")
    with pytest.raises(zl.ZarrloaderError, match="No column of .* names stored rows"):
        numbered.add_fields(tmp_path / "fix.csv", replace=True)
    words = small_write({"n": [1, 2, 3], "word": list("abc")}, tmp_path / "words")
    (tmp_path / "fix.csv").write_text("word,n\na,3\n")
    assert everything(words.add_fields(tmp_path / "fix.csv", replace=True), "n").tolist() == [3, 2, 3]
    (tmp_path / "fix.csv").write_text("who,n,p\nb,2,0.5\n")
    assert everything(zl.open(words.path).add_fields(tmp_path / "fix.csv"), "p")[1] == 0.5
    (tmp_path / "fix.csv").write_text("y,id\n1,5\n")
    assert everything(numbered.add_fields(tmp_path / "fix.csv", replace=True), "y").tolist()[3:6] == [1, 1, 1]


def test_a_comma_in_a_new_column_is_read_as_ingest_reads_it(repo, tmp_path):
    (tmp_path / "v.csv").write_text('_row,v\n0,"1,234"\n')
    with pytest.raises(zl.ZarrloaderError, match="v has numbers such as 1,234"):
        repo.add_fields(tmp_path / "v.csv")
    (tmp_path / "v.csv").write_text("_row;v\n0;1,234\n")
    assert everything(repo.add_fields(tmp_path / "v.csv"), "v")[0] == 1.234
