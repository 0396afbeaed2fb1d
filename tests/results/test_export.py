"""Which rows an export has, where it goes, and what it may replace."""

import io
import json
import os
import resource
import signal
import time
import zipfile

import anndata
import netCDF4
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
from typer.testing import CliRunner

import zarrloader as zl
from tests.results.kinds import of_every_kind
from tests.support import run
from zarrloader.cli import app
from zarrloader.manifest.manifest import find_manifest
from zarrloader.results.export import selection
from zarrloader.storage import open_storage
from zarrloader.storage.parallel import parallel_map

MARKED = [".parquet", ".npz", ".h5ad", ".nc"]
ENDINGS = [*MARKED, ".csv", ".npy"]


@pytest.fixture
def small(tmp_path_factory):
    data = {"x": np.arange(20.0).reshape(10, 2), "who": pd.Categorical(list("aabbccddee")), "y": np.arange(10) * 10}
    return zl.write(data, tmp_path_factory.mktemp("small") / "repo")


def test_excluded_and_erased_rows_are_left_out(small, tmp_path):
    small.split({"train": 0.5, "test": 0.5}).exclude(rows=[0])
    small.erase(where="who=c").export(tmp_path / "a.parquet")
    frame = pd.read_parquet(tmp_path / "a.parquet")
    assert frame["_row"].tolist() == [1, 2, 3, 6, 7, 8, 9]
    assert (frame["who"].tolist(), frame["who"].cat.categories.tolist()) == (list("abbddee"), list("abde"))
    assert small.to_anndata().obs["who"].tolist() == list("abbddee")


def test_an_earlier_version_has_its_own_values(small, tmp_path):
    before = small.manifest()
    repo = small.add_fields({"y": np.zeros(10, int)}, replace=True)
    repo.export(tmp_path / "a.npy", fields="y", manifest=before)
    assert np.load(tmp_path / "a.npy").tolist() == list(range(0, 100, 10))


@pytest.mark.parametrize("ending", [".parquet", ".csv", ".h5ad", ".nc"])
def test_a_sorted_export_goes_back_to_its_rows(small, tmp_path, ending):
    small.split({"train": 0.6, "test": 0.4})
    small.export(path := tmp_path / f"a{ending}", "train", ["y", "who"])
    if ending == ".nc":
        data = xr.load_dataset(path).sortby("y", ascending=False)
        data["twice"] = data["y"] * 2
    elif ending == ".h5ad":
        data = anndata.read_h5ad(path)[::-1].copy()
        data.obs["twice"] = data.obs["y"] * 2
    else:
        data = (pd.read_csv if ending == ".csv" else pd.read_parquet)(path).sort_values("y", ascending=False)
        data["twice"] = data["y"] * 2
    rows = small.manifest().rows("train")
    assert small.add_fields(data).read(rows)["twice"].tolist() == (rows * 20).tolist()


@pytest.mark.parametrize("replace", [False, True])
def test_the_apostrophes_of_a_csv_do_not_come_back(tmp_path, replace):
    repo = zl.write({"note": ["=1", "'=2", "-"], "-change": [1, 2, 3]}, tmp_path / "repo")
    repo.export(tmp_path / "a.csv")
    pd.read_csv(tmp_path / "a.csv").assign(new=[4, 5, 6])[::-1].to_csv(tmp_path / "b.csv", index=False)
    found = repo.add_fields(tmp_path / "b.csv", replace=replace).read(slice(None))
    assert (found["note"].tolist(), found["new"].tolist()) == (["=1", "'=2", "-"], [4, 5, 6])
    assert "'-change" not in found


def test_a_csv_with_odd_texts_goes_back_as_it_is(tmp_path):
    repo = zl.write({"note": ["", None, " a ", "NA", "= "]}, tmp_path / "repo")
    repo.export(tmp_path / "a.csv")
    assert repo.add_fields(tmp_path / "a.csv").info()["id"] == repo.info()["id"]


def test_no_rows_give_empty_files(small, tmp_path):
    small.manifest().exclude(rows=range(5))
    repo, readers = small.erase(rows=range(5, 10)), {".parquet": pd.read_parquet, ".h5ad": anndata.read_h5ad}
    for ending, read in (readers | {".nc": xr.load_dataset, ".csv": pd.read_csv, ".npz": np.load}).items():
        repo.export(tmp_path / f"a{ending}")
        found = read(tmp_path / f"a{ending}")
        assert len((found.obs if ending == ".h5ad" else found)["who"]) == 0


# Files that are in the way


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_our_own_file_is_replaced(small, tmp_path, ending):
    path = tmp_path / f"a{ending}"
    small.export(path, fields="x")
    first = path.stat()
    small.export(path, fields="x")
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    before = path.read_bytes()
    if ending in MARKED:
        small.export(path, fields="y")
        assert path.read_bytes() != before
        path.write_text("mine")
        before = b"mine"
    with pytest.raises(zl.ZarrloaderError, match="holds something else.*force=True"):
        small.export(path, fields="y")
    assert path.read_bytes() == before
    small.export(path, fields="y", force=True)
    assert path.read_bytes() != before
    assert os.listdir(tmp_path) == [path.name]


def test_hdf5_files_have_no_time_stamps(small, tmp_path):
    for name in ("first", "second"):
        time.sleep(1.1 * (name == "second"))  # HDF5 counts whole seconds
        for ending in (".h5ad", ".nc"):
            small.export(tmp_path / f"{name}{ending}")
    for ending in (".h5ad", ".nc"):
        assert (tmp_path / f"first{ending}").read_bytes() == (tmp_path / f"second{ending}").read_bytes()


def _save_again(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        metadata = pq.read_metadata(path).metadata
        pq.write_table(table.append_column("mine", table["y"]).replace_schema_metadata(metadata), path)
        assert b"zarrloader export" in path.read_bytes()
    elif path.suffix == ".h5ad":
        cells = anndata.read_h5ad(path)
        cells.obs["cluster"] = 1
        cells.write_h5ad(path)
    elif path.suffix == ".nc":
        with netCDF4.Dataset(path, "r+") as file:
            file["y"][0] = 99
    else:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("mine.txt", "notes")


@pytest.mark.parametrize("ending", MARKED)
def test_an_export_that_the_user_has_worked_on_is_kept(small, tmp_path, ending):
    small.export(path := tmp_path / f"a{ending}")
    _save_again(path)
    theirs = path.read_bytes()
    with pytest.raises(zl.ZarrloaderError, match="force=True"):
        small.export(path)
    assert path.read_bytes() == theirs


def test_an_export_that_has_become_a_source_is_kept(small, tmp_path):
    small.export(path := tmp_path / "a.parquet", fields=["x", "y"])
    again = zl.ingest(path, tmp_path / "again")
    with pytest.raises(zl.ZarrloaderError, match="one of the sources"):
        again.export(path, fields="y")
    assert again.verify(sources=True) == []


def test_a_npy_export_stays_out_of_a_folder_of_npy_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("raw")
    for part in range(2):
        np.save(f"raw/part_{part}.npy", np.full((5, 4), part))
    repo = zl.ingest("raw", "repo")
    for path in ("raw/test.npy", "raw/{_row}.npy"):
        with pytest.raises(zl.ZarrloaderError, match=r"among the \.npy sources"):
            repo.export(path, fields="x")
    assert sorted(os.listdir("raw")) == ["part_0.npy", "part_1.npy"]
    repo.export("test.npy", fields="x")
    repo.export("raw/test.npy", fields="x", force=True)
    assert np.load("raw/test.npy").shape == (10, 4)


def test_links_and_folders_are_not_written_through(small, tmp_path):
    small.export(tmp_path / "real.npz")
    (tmp_path / "link.npz").symlink_to(tmp_path / "real.npz")
    (tmp_path / "folder.npz").mkdir()
    for name, words in (("link.npz", "symbolic link"), ("folder.npz", "is a folder")):
        with pytest.raises(zl.ZarrloaderError, match=words):
            small.export(tmp_path / name, fields="y")


@pytest.mark.parametrize("ending", [".parquet", ".csv"])
def test_several_may_export_at_the_same_moment(small, tmp_path, ending):
    list(parallel_map(lambda _: small.export(tmp_path / f"a{ending}"), range(12), 6))
    assert os.listdir(tmp_path) == [f"a{ending}"]


def test_every_kind_of_storage_takes_exports(small, place):
    small.split({"train": 0.8, "test": 0.2}, ordered=True)
    for _ in range(2):
        small.export(f"{place}/a.parquet", fields="y")
        small.export(f"{place}/rows/{{who}} {{_row}}.npy", "test", "x")
    small.export(f"{place}/a.parquet", fields="who")
    storage = open_storage(place)
    assert pd.read_parquet(io.BytesIO(storage.read("a.parquet")))["who"].tolist() == list("aabbccddee")
    assert np.load(io.BytesIO(storage.read("rows/e 9.npy"))).tolist() == [18, 19]
    assert len(storage.list()) == 3
    storage.write("a.parquet", b"mine")
    with pytest.raises(zl.ZarrloaderError, match="holds something else"):
        small.export(f"{place}/a.parquet")


# Whole or not at all

KILLED = """
import os, signal, sys
import zarrloader as zl
from zarrloader.results.export import selection
from zarrloader.results.export.formats import parquet, h5ad, csv

repo, take, calls = zl.open(sys.argv[1]), selection.ExportedRows.take, []

def take_or_die(self, field, rows):
    if field.name == "x" and rows[0] == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return take(self, field, rows)

selection._MOST_SLAB_ROWS, selection.ExportedRows.take = 2, take_or_die
for path in sys.argv[2:]:
    if not (child := os.fork()):
        repo.export(path, force=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""


def test_a_killed_export_leaves_the_old_file(small, tmp_path):
    paths = [tmp_path / name for name in ("old.parquet", "new.h5ad", "new.csv")]
    paths[0].write_text("old")
    run("-c", KILLED, small.path, *paths)
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["old.parquet"]
    assert paths[0].read_text() == "old"


@pytest.mark.parametrize("has_nameless_files", [True, False])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_full_disk_leaves_nothing(built, tmp_path, monkeypatch, ending, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(zl.ZarrloaderError, match="Cannot write.*Free some space"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
            built[0].export(tmp_path / f"a{ending}", fields="x")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir(tmp_path) == []
    built[0].export(tmp_path / f"a{ending}", fields="x")
    assert os.listdir(tmp_path) == [f"a{ending}"]


def test_slabs_go_by_the_sizes_of_their_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "SLAB_BYTES", 10_000)
    tokens = [np.ones(1, "i4")] * 3000 + [np.ones(1000, "i4")] * 20
    repo = zl.write({"tokens": tokens}, tmp_path / "repo")
    chosen = selection.ExportedRows.of(find_manifest(repo._in_use, "default"), None, "tokens")
    slabs = list(chosen.rows_of(repo.fields["tokens"]))
    assert sum(map(len, slabs)) == 3020
    assert max(slab.nbytes for slab in slabs) <= 10_008


# A file for each row


def test_each_sample_gets_its_file(tmp_path):
    repo = zl.write({name: values[:4] for name, values in of_every_kind().items()}, tmp_path / "repo")
    expected = repo.read(slice(None))
    for name in ("planes", "photo", "wide", "float"):
        repo.export(tmp_path / name / "{day}" / "{id}.npy", fields=name)
        np.testing.assert_array_equal(np.load(tmp_path / name / "2020-02-21T000000" / "row 3.npy"), expected[name][3])
    repo.export(tmp_path / "{_row:03d}.npz")
    with np.load(tmp_path / "001.npz") as found:
        assert (found["_row"], found["label"], found["text_missing"], found["tokens"].tolist()) == (1, "dog", True, [1])
        assert found["blob"].tobytes() == expected["blob"][1]


def test_values_stay_inside_the_folder(tmp_path):
    names = ["../up", "/root", "..", ".", "a/b", "a%2Fb", "a\\b", "~", "n\0l", "{x}", "dot.", "*"]
    repo = zl.write({"id": names, "y": np.arange(12)}, tmp_path / "repo")
    repo.export(tmp_path / "out" / "{id}" / "{id}.npy")
    assert sorted(os.listdir(tmp_path)) == ["out", "repo"]
    assert sorted(int(np.load(path)) for path in (tmp_path / "out").glob("*/*.npy")) == list(range(12))
    assert np.load(tmp_path / "out" / "%2E.%2Fup" / "%2E.%2Fup.npy") == 0


@pytest.mark.parametrize(
    ("names", "pattern", "words"),
    [
        (["a", "b", "a"], "{id}.npy", "rows 0 and 2 would both"),
        (["a", "b", "B"], "{id}.npy", "rows 1 and 2 would both"),
        (["a", "é", "e\u0301"], "{id}.npy", "rows 1 and 2 would both"),
        (["a", "b", None], "{id}.npy", "Row 2 has no id"),
        (["a", "b", ""], "{id}/y.npy", "Row 2 has no id"),
        (["a", "b", "c" * 300], "{id}.npy", "row 2's file is longer"),
        (["a", "b", "c"], "{id}/../y.npy", "a folder after"),
        (["a", "b", "c"], "{ids}.npy", "Did you mean 'id'"),
        (["a", "b", "c"], "{id.upper}.npy", "names no field"),
        (["a", "b", "c"], "{id:>999999}.npy", "only whole numbers"),
        (["a", "b", "c"], "{id.npy", "do not pair up"),
        (["a", "b", "c"], "{id}.txt", "does not tell the format"),
    ],
)
def test_bad_names_stop_the_export_before_its_first_file(tmp_path, names, pattern, words):
    repo = zl.write({"id": names, "y": [1, 2, 3]}, tmp_path / "repo")
    with pytest.raises(zl.ZarrloaderError, match=words):
        repo.export(f"{tmp_path}/out/{pattern}", fields="y")
    assert not (tmp_path / "out").exists()


def test_one_file_in_the_way_stops_all(small, tmp_path):
    (tmp_path / "9.npy").write_text("mine")
    with pytest.raises(zl.ZarrloaderError, match="9.npy exists"):
        small.export(tmp_path / "{_row}.npy", fields="x")
    assert os.listdir(tmp_path) == ["9.npy"]


def test_the_command(small, tmp_path):
    small.split({"train": 0.8, "test": 0.2}, ordered=True)
    (path := tmp_path / "a.csv").write_text("mine")
    words = ["export", small.path, str(path), "--split", "test", "--field", "who,y", "--field", "x", "--json"]
    assert "--force" in str(CliRunner().invoke(app, words).exception)
    assert json.loads(CliRunner().invoke(app, [*words, "--force"]).stdout) == {"out": str(path)}
    assert path.read_text() == '_row,who,y,x_0,x_1\n8,"e",80,16.0,17.0\n9,"e",90,18.0,19.0\n'


# Results that only some rows have


def _classify(batch):
    y = batch["y"]
    return {"whole": (y // 10).astype("u1"), "flag": y > 40, "hot": np.eye(100, dtype="i2")[y]}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_export_is_the_same_before_and_after_other_rows_are_filled(small, tmp_path, ending):
    small.split({"train": 0.6, "test": 0.4})
    files = []
    for split in ("test", "train"):
        small = small.map(_classify, split)
        for name in ("whole", "flag", "hot"):
            small.export(tmp_path / split / f"{name}{ending}", "test", name)
        small.export(f"{tmp_path}/{split}/{{whole:02d}}{ending}", "test", "flag")
        files.append({path.name: path.read_bytes() for path in (tmp_path / split).iterdir()})
    assert small.fields["whole"].dtype == "u1"
    assert files[0] == files[1]


def test_results_have_their_own_type_only_where_it_holds_every_exported_row(small, tmp_path):
    small.split({"train": 0.6, "test": 0.4})
    repo = small.map(_classify, "test")
    for each in (repo, zl.ingest(repo.path, tmp_path / "copy")):
        assert each.to_anndata("test").obs.dtypes[["whole", "flag"]].tolist() == ["u1", bool]
    assert repo.to_anndata().obs["whole"].isna().sum() == 6
    repo = repo.map(lambda batch: {"whole": batch["y"] * 1.0}, "test", replace=True)
    assert repo.to_anndata("test").obs["whole"].dtype == "f8"
