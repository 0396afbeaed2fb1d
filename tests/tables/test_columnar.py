"""Parquet, Arrow and JSON Lines, and the ways in which tables lie in folders."""

import datetime
import decimal
import json
import shutil
from contextlib import suppress

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import zarrloader as zl
from tests.support import digests, everything, run_printed, same_values, small_ingest
from zarrloader.tables import pages

COLUMNS = {
    "id": (pa.array([2**62 + 1, 2, 3]), [2**62 + 1, 2, 3]),
    "gaps": (pa.array([1, 2, None], pa.int8()), [1, 2, np.nan]),
    "big": (pa.array([2**62 + 1, 2, None]), [str(2**62 + 1), "2", None]),
    "flag": (pa.array([True, False, True]), [True, False, True]),
    "price": (pa.array([decimal.Decimal("0.30"), None, decimal.Decimal("7.10")]), [0.3, np.nan, 7.1]),
    "text": (pa.array(["NA", "", None], pa.large_string()), ["NA", "", None]),
    "old": (pa.array([b"a", b"b", None]), ["a", "b", None]),
    "size": (pa.DictionaryArray.from_arrays([2, None, 0], ["S", "M", "L"]), ["L", None, "S"]),
    "at": (pa.array([0, None, 5], pa.timestamp("ms", "Asia/Tokyo")), np.array([0, "NaT", 5], "M8[ms]")),
    "day": (pa.array([datetime.date(9999, 12, 31)] * 3), np.array(["9999-12-31"] * 3, "M8[D]")),
    "clock": (pa.array([1, 2, 3], pa.time32("ms")), np.array([1, 2, 3], "m8[ms]")),
    "vector": (pa.array([[1, 2], [3, 4], None]), [[1, 2], [3, 4], [np.nan] * 2]),
    "grid": (pa.array([[[1], [2]]] * 3, pa.list_(pa.list_(pa.uint8(), 1))), np.array([[[1], [2]]] * 3, "u1")),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2), "f4")), np.ones((3, 2, 2), "f4")),
    "nothing": (pa.nulls(3), [np.nan] * 3),
}


def as_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "bare.parquet": lambda table, path: pq.write_table(table, path, row_group_size=2, write_statistics=False),
    "a.feather": lambda table, path: feather.write_feather(table, path, chunksize=2),
    "a.arrow": as_stream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_type(tmp_path, load, name):
    others = {"pose": [{"x": 1.0, "tag": "a"}, None, {"x": 2.0}], "ragged": [[1], [2], [3, 4]], "png": [b"\x89\0"] * 3}
    WRITERS[name](pa.table({name: given for name, (given, _) in COLUMNS.items()} | others), str(tmp_path / name))
    found = load(tmp_path)
    same_values(found, {name: stored for name, (_, stored) in COLUMNS.items()})
    same_values(found, {"pose.x": [1, np.nan, 2], "pose.tag": ["a", None, None]})
    assert list(found)[:-2] == [*COLUMNS, "pose.x", "pose.tag", "ragged", "png"]
    assert load.repo.categories("size")[0] == "S" and found["png"].tolist() == others["png"]
    assert [row.tolist() for row in found["ragged"]] == others["ragged"]


def test_json_lines_may_bring_keys_and_types_late(tmp_path, load, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 500)
    usual = {"n": 1, "zip": "007", "day": "2021-03-04", "word": "2021-03-04", "v": [1, 2], "o": {"a": None}, "u": 1}
    last = usual | {"n": 0.5, "word": "soon", "v": [0.5, 2], "o": {"a": "é"}, "late": 7}
    lines = [json.dumps(usual | {"u": 2**64 - 1 - row}) for row in range(40)] + ["", json.dumps(last | {"u": 2**63})]
    (tmp_path / "a.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    expected = {"n": [1, 0.5], "zip": ["007"] * 2, "word": ["2021-03-04", "soon"], "v": [[1, 2], [0.5, 2]]}
    expected |= {"o.a": [None, "é"], "late": [np.nan, 7], "u": np.array([2**64 - 1, 2**63], "u8")}
    expected["day"] = np.array(["2021-03-04"] * 2, "M8[D]")
    same_values({name: values[[0, -1]] for name, values in load(tmp_path).items()}, expected)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": 1}\n{"a": "x"}\n', "different kinds"),
        ('{"a": 1}\n{"a": ', "damaged"),
        ('[{"a": 1}]', "pandas.read_json"),
        ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}\n", "nested past the limit"),
        ('{"a":\n' * 100_000 + "1" + "}" * 100_000, "nested past the limit"),
    ],
    ids=range(5),
)
def test_json_that_is_refused(tmp_path, refused, content, words):
    (tmp_path / "a.jsonl").write_text(content)
    refused(tmp_path / "a.jsonl", "a.jsonl", words)


def test_json_as_python_writes_it(tmp_path, load):
    values = [np.nan, -np.inf, 1.5]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"v": v, "s": 'a " NaN'}) + "\n" for v in values))
    same_values(load(tmp_path), {"v": values, "s": ['a " NaN'] * 3})


def test_a_partition_can_be_named_and_a_folder_takes_no_column_name(tmp_path, load):
    frame_of(6, 2).to_parquet(tmp_path / "hive", partition_cols=["target"])
    found = load(tmp_path / "hive", fields={"x": "*", "y": "target"})
    assert list(found)[:-2] == ["x", "y"] and found["y"].tolist() == [0, 0, 1, 1, 2, 2]
    for language in ("de", "en"):
        (tmp_path / "hub" / language).mkdir(parents=True)
        pq.write_table(pa.table({"label": [7]}), tmp_path / "hub" / language / "0.parquet")
    same_values(load(tmp_path / "hub"), {"label": [7, 7], "folder": ["de", "en"]})
    assert load.repo.verify(sources=True) == []


def frame_of(rows, columns=12, first=0):
    frame = pd.DataFrame(
        np.random.default_rng(first).random((rows, columns)), columns=[f"f{i}" for i in range(columns)]
    )
    return frame.assign(target=np.arange(rows) % 3, name=[f"s{first + row}" for row in range(rows)])


@pytest.mark.parametrize("ending", ["parquet", "csv", "tsv.gz", "feather", "jsonl.gz"])
def test_many_shards_workers_and_a_shuffle_give_the_rows(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(pages, "PAGE_BYTES", 5000)
    frames = [frame_of(230, first=first).round(6) for first in (0, 230)]
    for number, frame in enumerate(frames):
        path = tmp_path / f"part{number}.{ending}"
        {
            "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=70),
            "feather": lambda frame, path: frame.to_feather(path, chunksize=70),
            "csv": lambda frame, path: frame.to_csv(path, index=False),
            "tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
            "jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
        }[ending](frame, path)
    whole, fields = pd.concat(frames), {"x": "*", "y": "target"}
    sources = str(tmp_path / f"*.{ending}")
    repo = small_ingest(sources, tmp_path / "repo", fields=fields, workers=2)
    same_values(everything(repo), {"x": whole.iloc[:, :12].to_numpy(), "y": whole["target"].to_numpy()})
    assert repo.feature_names("x") == list(whole)[:12] and list(repo.fields)[:-2] == ["x", "y"]
    assert digests(small_ingest(sources, tmp_path / "small", fields=fields, workers=1, memory="1MB")) == digests(repo)
    assert small_ingest(sources, tmp_path / "shuffled", shuffle=True).verify(sources=True) == []


def test_a_wide_table_is_one_matrix_and_appends_align_it(tmp_path, load):
    first, second = frame_of(20, 101).assign(id=np.arange(20)), frame_of(5, 101, first=20).assign(id=7)
    first.to_csv(tmp_path / "a.csv")
    assert list(load(tmp_path))[:-2] == ["x", "column1", "target", "name", "id"]
    second[list(second)[::-1]].to_csv(tmp_path / "b.csv")
    grown = zl.ingest(tmp_path, load.repo.path, append=True)
    same_values(everything(grown), {"x": pd.concat([first, second]).iloc[:, :101].to_numpy()})
    assert grown.feature_names("x") == list(first)[:101] and grown.verify(sources=True) == []


def test_the_hint_and_a_run_of_columns(tmp_path, capsys, load, refused):
    frame = frame_of(9)
    frame.to_parquet(tmp_path / "a.parquet")
    assert len(load(tmp_path)) == 16
    run_printed(capsys.readouterr().err, "x=*")
    assert zl.open(load.repo.path).fields["x"].shape == (12,)
    same_values(load(tmp_path, fields={"x": "f2..f4", "rest": "*"}), {"x": frame.iloc[:, 2:5].to_numpy()})
    assert load.repo.feature_names("rest")[:3] == ["f0", "f1", "f5"]
    frame.assign(id=2**60 + 1).to_parquet(tmp_path / "a.parquet")
    refused(tmp_path, "in id, the value 1152921504606846977 does not fit", fields={"x": "*"})
    refused(tmp_path, "has no column 'taget'", "Did you mean 'target'", fields={"x": "*", "y": "taget"})


def test_hive_folders_in_a_bucket_with_an_append(tmp_path, place):
    def upload(folder, value):
        pq.write_table(pa.table({"v": [value]}), tmp_path / "part")
        system = fsspec.url_to_fs(place)[0]
        system.makedirs(f"{place}/{folder}", exist_ok=True)
        system.put(str(tmp_path / "part"), f"{place}/{folder}/part-0.parquet")

    upload("month=10/city=New%20York", 2)
    upload("month=9/city=__HIVE_DEFAULT_PARTITION__", 1)
    zl.ingest(place, tmp_path / "repo")
    upload("month=11/city=007", 3)
    repo = zl.ingest(f"{place}/month=11", tmp_path / "repo", append=True)
    same_values(everything(repo), {"v": [1, 2, 3], "month": [9, 10, 11], "city": [None, "New York", "007"]})
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize(
    "paths",
    [
        ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"],
        ["train/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow", "train/cache-0123456789abcdef.arrow"],
        ["default/train/0000.parquet", "default/test/0000.parquet"],
        ["split=train/0.parquet", "split=test/0.parquet", "_delta_log/0.checkpoint.parquet"],
    ],
)
def test_splits_as_hugging_face_and_spark_lay_them_out(tmp_path, load, paths):
    for rows, path in enumerate(paths, 2):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        columns = {"text": ["a"] * rows} | ({} if "test" in path else {"label": [1] * rows})
        WRITERS["a" + path[path.rfind(".") :]](pa.table(columns), str(tmp_path / path))
    (tmp_path / "README.md").write_text("A card")
    same_values(load(tmp_path), {"split": ["test"] * 3 + ["train"] * 2, "label": [np.nan] * 3 + [1, 1]})
    assert load.repo.manifest().splits == {"test": 3, "train": 2}


def test_tables_that_do_not_continue_one_another(tmp_path, load, refused):
    frame = frame_of(6)
    for split in ("train", "test"):
        frame.iloc[:, :12].to_csv(tmp_path / f"X_{split}.csv", index=False)
        frame[["target"]].to_csv(tmp_path / f"y_{split}.csv")
    refused(tmp_path, "different columns", "--field 'x=X_{split}.csv::*' --field 'y=y_{split}.csv'")
    found = load(tmp_path, fields={"x": "X_{split}.csv::*", "y": "y_{split}.csv"})
    same_values(found, {"x": np.tile(frame.iloc[:, :12], (2, 1)), "y": [0, 1, 2] * 4})
    each = load(tmp_path, fields={"x": "X_{part}.csv::*"}, sample_axis=None)
    assert each["x"].shape == (2, 6, 12)
    shutil.copy(tmp_path / "X_test.csv", tmp_path / "X_all_rows.csv")
    refused(str(tmp_path / "X*.csv"), "X_all_rows.csv")


def test_a_folder_gives_its_tables_only_without_other_data(tmp_path, load, refused):
    frame = frame_of(4)
    frame[["name", "f0"]].to_csv(tmp_path / "a.csv", index=False)
    shutil.make_archive(tmp_path / "download", "zip", tmp_path, "a.csv")
    frame[["name", "target"]].to_csv(tmp_path / "labels.csv", index=False)
    same_values(load(tmp_path, labels=tmp_path / "labels.csv"), {"target": [0, 1, 2, 0]})
    assert len(load(tmp_path / "download.zip")["f0"]) == 4
    (tmp_path / "cat.dcm").write_bytes(bytes(5000))
    refused(tmp_path, "cat.dcm is a DICOM image")
    frame[:3].to_parquet(tmp_path / "b.parquet")
    refused(tmp_path, "a.csv, labels.csv")
    assert len(load(tmp_path, ignore=["*.csv", "*.zip"])["f0"]) == 3
    np.save(tmp_path / "c.npy", np.ones((2, 5)))
    assert list(load(tmp_path, ignore="*.csv"))[:-2] == ["x"]


def test_a_late_list_of_another_length_is_never_cut(tmp_path, load):
    pq.write_table(pa.table({"n": np.arange(3000), "v": [[1.0] * 8] * 2999 + [[1.0]]}), tmp_path / "a.parquet")
    assert [len(row) for row in load(tmp_path)["v"]] == [8] * 2999 + [1]


@pytest.mark.parametrize("name", WRITERS)
def test_mutated_files_are_read_or_refused(tmp_path, name, refused):
    WRITERS[name](pa.table({name: given for name, (given, _) in COLUMNS.items()}), str(tmp_path / name))
    content, rng = (tmp_path / name).read_bytes(), np.random.default_rng(0)
    for _ in range(15):
        data = bytearray(content)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        (tmp_path / name).write_bytes(data)
        with suppress(zl.ZarrloaderError):
            zl.inspect(tmp_path / name)
    (tmp_path / name).write_bytes(content[: len(content) - 30])
    refused(tmp_path / name, name, "damaged")
