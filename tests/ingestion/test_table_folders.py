"""Delta tables and saved Hugging Face data sets give exactly their live rows."""

import json
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zarrloader as zl
from tests.support import everything


def rows(start, stop):
    numbers = range(start, stop)
    return pa.table({"n": numbers, "year": [2020 + n % 2 for n in numbers], "site": [f"a b/{n % 3}%" for n in numbers]})


def numbers_in(repo):
    return sorted(everything(repo, "n").tolist())


@pytest.fixture
def deltalake():
    return pytest.importorskip("deltalake")


@pytest.fixture
def table(tmp_path, deltalake):
    """Partitioned, with a checkpoint, and with files that a deletion has replaced. It holds 4 to 29."""
    path = tmp_path / "table"
    deltalake.write_deltalake(path, rows(0, 20), partition_by=["year", "site"])
    deltalake.DeltaTable(path).create_checkpoint()
    deltalake.write_deltalake(path, rows(20, 30), mode="append")
    deltalake.DeltaTable(path).delete("n < 4")
    return path


def test_a_delta_table_is_the_parquet_folder_of_its_live_files(tmp_path, deltalake, table):
    repo = zl.ingest(table, tmp_path / "a")
    found = everything(repo)
    live = deltalake.DeltaTable(table).to_pyarrow_table().to_pydict()
    assert sorted(zip(*(found[name].tolist() for name in live))) == sorted(zip(*live.values()))
    assert repo.verify(sources=True) == []

    deltalake.DeltaTable(table).vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)
    shutil.rmtree(table / "_delta_log")
    assert zl.ingest(table, tmp_path / "b").info()["id"] == repo.info()["id"]


@pytest.mark.parametrize("way", ["above", "glob", "shell", "partition", "archive", "bucket"])
def test_every_way_to_a_delta_table_goes_by_its_log(tmp_path, table, request, way):
    sources = {"above": tmp_path, "glob": table / "*/*/*.parquet", "shell": sorted(table.iterdir())}
    sources |= {"partition": table / "year=2020", "archive": shutil.make_archive(tmp_path / ".a", "zip", table)}
    if way == "bucket":
        sources[way], gcs = "gs://bucket/table", request.getfixturevalue("gcs")
        for path in filter(Path.is_file, table.rglob("*")):
            gcs.put(f"table/{path.relative_to(table)}", path.read_bytes())
    if way == "archive":
        sources[way] = shutil.move(sources[way], tmp_path / "a.zip")
    assert numbers_in(zl.ingest(sources[way], tmp_path / "repo")) == list(range(4, 30, 1 + (way == "partition")))


def test_an_append_takes_new_rows_and_stops_after_a_removal(tmp_path, deltalake, table, ingest):
    zl.ingest(table, "repo")
    deltalake.write_deltalake(table, rows(30, 33), mode="append")
    assert numbers_in(zl.ingest(table, "repo", append=True)) == list(range(4, 33))
    deltalake.DeltaTable(table).delete("n = 10")
    for option in ("--append", ""):
        status, (command,) = ingest(f"zarrloader ingest table --to repo {option}")
        assert status == 1 and "deleted, updated or rewritten" in ingest.said and len(zl.open("repo")) == 29
    assert ingest(command)[0] == 0
    assert numbers_in(zl.open("repo")) == [n for n in range(4, 33) if n != 10]


VECTOR = {"storageType": "i", "pathOrInlineDv": "wi5b=000010000siXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L", "sizeInBytes": 40}


@pytest.mark.parametrize("feature", ["deletion vectors", "column mapping", "files outside its folder"])
def test_what_a_delta_log_may_say_and_is_not_read(tmp_path, deltalake, refused, feature):
    deltalake.write_deltalake(tmp_path, rows(0, 40), configuration={"delta.enableDeletionVectors": "true"})
    log = tmp_path / f"_delta_log/{0:020}.json"
    actions = {key: value for line in log.read_text().splitlines() for key, value in json.loads(line).items()}
    if feature == "deletion vectors":
        actions["add"]["deletionVector"] = VECTOR | {"cardinality": 6}
    elif feature == "column mapping":
        schema = json.loads(actions["metaData"]["schemaString"])
        for number, field in enumerate(schema["fields"], 1):
            field["metadata"] = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
        mapped = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"}
        actions["metaData"] |= {"schemaString": json.dumps(schema), "configuration": mapped}
        actions["protocol"] = {"minReaderVersion": 2, "minWriterVersion": 5}
    else:
        actions["add"]["path"] = f"file://{tmp_path}/{actions['add']['path']}"
    log.write_text("\n".join(json.dumps({key: value}) for key, value in actions.items()))
    refused(tmp_path, feature, "zl.write")


def test_a_damaged_delta_table(deltalake, table, refused, monkeypatch):
    Path(deltalake.DeltaTable(table).file_uris()[0]).unlink()
    refused(table, "is missing", "_delta_log")
    (table / f"_delta_log/{2:020}.json").write_text('{"add": {"pa')
    refused(table, "log of the Delta table", str(table))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    refused(table, "zarrloader[delta]")


def save_to_disk(folder, shards, stale=()):
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {**dict(stale), **shards}.items():
        with pa.ipc.new_stream(folder / name, part.schema) as writer:
            writer.write(part)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in shards]}))
    (folder / "dataset_info.json").write_text("{}")


def test_a_saved_data_set_goes_by_its_state(tmp_path, load, refused):
    stale = {"data-00001-of-00002.arrow": rows(50, 60), "cache-0123456789abcdef.arrow": rows(60, 70)}
    for split, part in {"train": rows(0, 6), "test": rows(6, 9), "validation": rows(70, 80)}.items():
        save_to_disk(tmp_path / split, {"data-00000-of-00001.arrow": part}, stale)
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    assert load(tmp_path)["n"].tolist() == [6, 7, 8, 0, 1, 2, 3, 4, 5]
    assert load.repo.manifest().splits == {"test": 3, "train": 6}
    assert load(tmp_path / "train/*.arrow")["n"].tolist() == list(range(6))

    (tmp_path / "train/data-00000-of-00001.arrow").unlink()
    refused(tmp_path, "train/data-00000-of-00001.arrow is missing")
    shutil.rmtree(tmp_path / "train")
    refused(tmp_path, "train/state.json is missing")


def test_splits_of_any_name_stay_apart(tmp_path, load):
    for number, split in enumerate(names := ["train", "unsupervised", "corrupted"]):
        save_to_disk(tmp_path / split, {"data-00000-of-00001.arrow": rows(3 * number, 3 * number + 3)})
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": names}))
    load(tmp_path)
    assert load.repo.manifest().splits == dict.fromkeys(names, 3)


@pytest.mark.parametrize(("name", "mark"), [("Iceberg", "metadata/v2.metadata.json"), ("Hudi", ".hoodie/1.commit")])
def test_other_table_formats_are_refused_by_name(tmp_path, load, refused, name, mark):
    for path in ("old/data/0.parquet", "new/0.parquet", f"old/{mark}"):
        (tmp_path / path).parent.mkdir(parents=True)
        pq.write_table(rows(0, 4), tmp_path / path)
    for source in (tmp_path, tmp_path / "old", tmp_path / "old/data"):
        refused(source, name, "zl.write")
    assert len(load(tmp_path, ignore="old")["n"]) == 4


def test_names_that_start_with_an_underscore_are_passed_over_as_pyarrow_does(tmp_path, load):
    for number, path in enumerate(
        ["a/0.parquet", "a/_1.parquet", "_tmp/2.parquet", "a/_old/3.parquet", "a/4_.parquet"]
    ):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows(number, number + 1), tmp_path / path)
    assert load(tmp_path)["n"].tolist() == pq.read_table(tmp_path)["n"].to_pylist() == [0, 4]
    assert load(tmp_path / "_tmp")["n"].tolist() == [2]
