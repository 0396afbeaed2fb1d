"""``zl.write``: a repository from what a program holds or generates."""

import datetime
import decimal

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

import zarrloader as zl
from tests.support import digests, everything, run, same_values, small_write, write_parts
from zarrloader.rows import Dense
from zarrloader.storage import open_storage
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import choose_geometry
from zarrloader.writing.in_process import InProcessStream
from zarrloader.writing.shards import write_shards
from zarrloader.writing.specs import FieldSpec, WriteSettings

ROWS = 700
RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.standard_normal((ROWS, 4, 5)).astype("f4"),
    "counts": (RNG.integers(1, 9, (ROWS, 200)) * (RNG.random((ROWS, 200)) < 0.04)).astype("i4"),
    "kind": np.array(["cat", "dog", None], object)[np.arange(ROWS) % 3],
    "name": np.array([f"row {i}" for i in range(ROWS)], object),
    "day": np.datetime64("2020-01-01") + np.arange(ROWS),
}


def part(rows):
    return {name: values[rows] for name, values in ARRAYS.items()}


def batches(size, start=0, stop=ROWS):
    return (part(slice(low, min(stop, low + size))) for low in range(start, stop, size))


def assert_holds(repo, rows):
    same_values(everything(repo), part(rows))
    assert repo.verify(sources=True) == []


def test_a_generator_of_unknown_length(place):
    repo = small_write(batches(37), place)
    assert_holds(repo, slice(None))
    kinds = [f"{repo.fields[name].layout} {repo.fields[name].kind}" for name in ARRAYS]
    assert kinds == ["dense number", "sparse number", "dense category", "dense text", "dense time"]
    order = [row for batch in repo.loader(return_rows=True) for row in batch["_row"].tolist()]
    assert sorted(order) == list(range(ROWS)) and repo.info()["shards"] > 20 and repo.info()["format"] == 3


def test_the_bytes_depend_on_the_rows_alone(tmp_path):
    def refilled(size):
        buffers = {name: values[:size].copy() for name, values in ARRAYS.items()}
        for batch in batches(size):
            for name, values in batch.items():
                buffers[name][:] = values
            yield buffers

    forms = [ARRAYS, batches(1), [part(slice(0, 0)), ARRAYS], refilled(7)]
    repos = [small_write(form, tmp_path / str(number)) for number, form in enumerate(forms)]
    assert all(digests(repo) == digests(repos[0]) for repo in repos)
    np.testing.assert_array_equal(zarr.open_group(repos[-1].path, mode="r")["x"][:], ARRAYS["x"])


def test_a_shuffle_is_the_same_for_arrays_and_generators_in_any_memory(tmp_path):
    whole = small_write(ARRAYS, tmp_path / "whole", shuffle=True, seed=3)
    origin = everything(whole, "source_row")
    assert sorted(origin) == list(range(ROWS)) != origin.tolist()
    assert_holds(whole, origin)
    for memory in (1 << 20, 1 << 30):
        streamed = small_write(batches(33), tmp_path / str(memory), shuffle=True, seed=3, memory=memory)
        assert digests(streamed) == digests(whole)


def test_append_and_overwrite(tmp_path):
    small_write(batches(50, 0, 333), tmp_path / "repo").split({"train": 0.5, "test": 0.5})
    grown = small_write(dict(reversed(part(slice(333, None)).items())), tmp_path / "repo", append=True)
    assert_holds(grown, slice(None))
    assert sum(grown.manifest().splits.values()) == ROWS
    assert grown.categories("source_file") == ["<write 1>", "<write 2>"]
    with pytest.raises(zl.ZarrloaderError, match="already exists"):
        zl.write(ARRAYS, tmp_path / "repo")
    assert_holds(small_write(batches(9, 100, 200), tmp_path / "repo", overwrite=True), slice(100, 200))


def test_written_rows_and_files_are_appended_to_one_another(tmp_path):
    first, second = write_parts(tmp_path / "a", 40, 2), write_parts(tmp_path / "b", 40, 2, first=2)
    zl.write(first, tmp_path / "repo")
    zl.ingest(tmp_path / "b", tmp_path / "repo", append=True)
    zl.write(first, tmp_path / "repo", append=True, force=True)
    repo = zl.ingest(tmp_path / "b", tmp_path / "repo", append=True)
    np.testing.assert_array_equal(everything(repo, "x"), np.concatenate([first["x"], second["x"], first["x"]]))
    assert repo.verify(sources=True) == []
    (tmp_path / "b/part_2.npz").unlink()
    assert "part_2.npz is missing" in repo.verify(sources=True)[0]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_generator_that_raises_leaves_the_old_state(tmp_path, mode, shuffle):
    def failing():
        yield from batches(50)
        raise ZeroDivisionError

    before = digests(small_write(batches(50, 0, 333), tmp_path / "repo"))
    files = open_storage(tmp_path).list().keys()
    with pytest.raises(ZeroDivisionError):
        small_write(failing(), tmp_path / "repo", shuffle=shuffle, **{mode: True})
    assert digests(zl.open(tmp_path / "repo")) == before and open_storage(tmp_path).list().keys() == files
    assert_holds(zl.open(tmp_path / "repo"), slice(333))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": ARRAYS["x"][:9].astype("f8") / 3}, "in x, the value .* does not fit float32"),
        ({"x": ARRAYS["x"][:9, :2]}, "a sample of x is 2 x 5 float32 there, and 4 x 5 float32 in the first"),
        ({"name": np.arange(9)}, "int64 there, and scalar text"),
        ({"day": ARRAYS["day"][:8]}, "9 rows of x and 8 of day"),
        ({"other": np.arange(9)}, "has the fields"),
    ],
)
def test_a_batch_that_does_not_fit_is_named(tmp_path, change, message):
    with pytest.raises(zl.ZarrloaderError, match=f"^Batch 78 .*{message}"):
        small_write([*batches(9), next(batches(9)) | change], tmp_path / "repo")
    assert not (tmp_path / "repo").exists()


def test_later_batches_may_differ_where_no_value_does(tmp_path):
    frames = [
        pd.DataFrame({"a": [0.5, None], "b": ["u", "v"]}),
        pd.DataFrame({"b": [np.nan, np.nan], "a": [1, 2]}),
    ]
    same_values(everything(zl.write(frames, tmp_path / "r")), {"a": [0.5, np.nan, 1, 2], "b": ["u", "v", None, None]})


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ([1, None, 3], [1, np.nan, 3]),
        ([2**63, 1, 2], np.array([2**63, 1, 2], "u8")),
        ([True, False, True], [True, False, True]),
        (["a", None, float("nan")], ["a", None, None]),
        (np.array(["a", "b", "é"]), ["a", "b", "é"]),
        ([decimal.Decimal("0.1"), 2, None], [0.1, 2, np.nan]),
        ([datetime.date(2021, 3, 4), None, None], np.array(["2021-03-04", "NaT", "NaT"], "M8[us]")),
        ([np.ones(2, "f4"), None, np.zeros(2, "f4")], np.array([[1, 1], [np.nan] * 2, [0, 0]], "f4")),
        ([[1, 2], [3, 4], [5, 6]], [[1, 2], [3, 4], [5, 6]]),
        ([np.ma.array([1, 2], mask=[0, 1])] * 3, [[1, np.nan]] * 3),
        (pd.cut([1, 5, 9], [0, 4, 8]), ["(0, 4]", "(4, 8]", None]),
        (np.arange(3, dtype=">i2"), np.arange(3, dtype="i2")),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), [1, np.nan, 3]),
        (pd.array([1, None, 3], "Int32"), [1, np.nan, 3]),
        (pd.array([1, 2, 3], "Int32"), np.array([1, 2, 3], "i4")),
        (pd.array(["a", None, "c"], "string"), ["a", None, "c"]),
        (pd.Categorical([7, None, 9]), [7, np.nan, 9]),
        (pd.Series(np.zeros(3, "M8[s]")).dt.tz_localize("Etc/GMT-1"), np.full(3, -3600).astype("M8[s]")),
        (pd.Series([1.5, None, 2], dtype="float32[pyarrow]"), np.array([1.5, np.nan, 2], "f4")),
        (pa.chunked_array([[[1, 2]], [[3, 4], [5, 6]]]), [[1, 2], [3, 4], [5, 6]]),
        (sp.coo_matrix(([1, 2, 5], ([0, 0, 2], [1, 1, 0])), (3, 2)), [[0, 3], [0, 0], [5, 0]]),
    ],
)
def test_values_as_programs_hold_them(tmp_path, given, stored):
    same_values(everything(zl.write({"v": given}, tmp_path / "r")), {"v": stored})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        ({"v": [np.ones(2), np.ones((3, 1))]}, "same number of axes"),
        ({"v": [1, "a"]}, "objects of int and str"),
        ({"v": [{"a": 1}]}, "objects of dict"),
        ({"v": [b"\xff", "a"]}, "objects of bytes and str"),
        ({"v": [2**60 + 1, None]}, "does not fit float64"),
        ({"v": [2**60 + 1, 0.5]}, "does not fit float64"),
        ({"a": pd.Series([1, 2]), "b": pd.Series([2, 1], [1, 0])}, "different orders"),
        ({"v": [2**70]}, "64 bits"),
        ([{"x": np.ones(3), "y": 1}], "Batch 0 .* y is a single int"),
        ([(np.ones(3), np.ones(3))], "It is a tuple"),
        (np.ones((3, 2)), "needs a name"),
        ("data.npy", "zarrloader.ingest"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(tmp_path, data, message):
    with pytest.raises(zl.ZarrloaderError, match=message):
        zl.write(data, tmp_path / "r")
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize("data", [np.ones((3, 2)), np.ones(3), {"x": np.ones(3)}, pd.DataFrame({"a": [1]}), batches(9)])
def test_ingest_points_to_write(tmp_path, data):
    with pytest.raises(zl.ZarrloaderError, match=r"zl\.write"):
        zl.ingest(data, tmp_path / "r")


def test_a_data_frame_gives_what_its_parquet_file_does(tmp_path):
    frame = pd.DataFrame(RNG.random((30, 120)), columns=[f"g{i}" for i in range(120)])
    frame = frame.assign(label=np.arange(30) % 3, size=pd.Categorical(["S", "L"] * 15, ["S", "M", "L"]))
    frame.index = pd.Index([f"s{i}" for i in range(30)], name="name")
    frame.to_parquet(tmp_path / "t.parquet")
    from_file = zl.ingest(tmp_path / "t.parquet", tmp_path / "file")
    for number, data in enumerate([frame, pa.Table.from_pandas(frame)]):
        repo = zl.write(data, tmp_path / str(number))
        assert repo.fields == from_file.fields and list(repo.fields)[:4] == ["x", "label", "size", "name"]
        assert repo.feature_names("x") == list(frame)[:120] and repo.categories("size") == ["S", "M", "L"]
        same_values(everything(repo), from_file.read(slice(None), ["x", "label", "size", "name"]))


def test_anndata_gives_what_its_file_does(tmp_path):
    obs = pd.DataFrame({"type": pd.Categorical(["T", "B"] * 20), "n": np.arange(40)}, [f"c{i}" for i in range(40)])
    cells = anndata.AnnData(sp.csr_matrix(ARRAYS["counts"][:40]), obs, obsm={"X_pca": RNG.random((40, 3))})
    cells.layers["spliced"] = sp.csc_matrix(ARRAYS["counts"][40:80])
    cells.write_h5ad(tmp_path / "c.h5ad")
    from_file = zl.ingest(tmp_path / "c.h5ad", tmp_path / "file")
    for number, data in enumerate([cells, anndata.read_h5ad(tmp_path / "c.h5ad", backed="r")]):
        repo = zl.write(data, tmp_path / str(number))
        assert repo.fields == from_file.fields and repo.feature_names("x") == list(cells.var_names)
        same_values(everything(repo), from_file.read(slice(None), list(repo.fields)[:-2]))


def test_lazy_arrays_and_xarray(tmp_path):
    grid = RNG.random((3, 20, 4))
    dataset = xr.Dataset(
        {
            "t": (("lat", "sample", "lon"), grid),
            "bands": (("sample", "band"), grid[0, :, :2]),
            "land": ("lat", [1] * 3),
        },
        {"sample": np.arange(20) * 2, "band": ["red", "blue"]},
    )
    repo = zl.write(dataset.chunk(sample=7), tmp_path / "r")
    same_values(everything(repo), {"t": grid.swapaxes(0, 1), "sample_1": np.arange(20) * 2})
    assert repo.feature_names("bands") == ["red", "blue"] and "land" not in repo.fields
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = grid
        same_values(everything(zl.write({"x": file["x"]}, tmp_path / "h")), {"x": grid})


@pytest.mark.frameworks
def test_tensors_and_polars(tmp_path):
    import polars
    import torch

    eye = torch.eye(3, requires_grad=True)
    tensors = {"grad": eye, "short": eye.bfloat16(), "sparse": eye.to_sparse(), "listed": list(eye)}
    same_values(everything(zl.write(tensors, tmp_path / "t")), dict.fromkeys(tensors, np.eye(3, dtype="f4")))
    frame = polars.DataFrame(
        {"n": [1, None], "word": ["a", None], "kind": polars.Series(["u", "v"], dtype=polars.Categorical)}
    )
    same_values(
        everything(zl.write(frame, tmp_path / "p")), {"n": [1, np.nan], "word": ["a", None], "kind": ["u", "v"]}
    )


def test_dtype_and_feature_order(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    repo = zl.write({"x": frame, "y": [7, 8]}, tmp_path / "r", dtype={"x": "float32", "y": "category"})
    assert (repo.fields["x"].dtype, repo.categories("y")) == ("f4", ["7", "8"])
    repo = zl.write({"x": frame[["b", "a"]], "y": [8, 9]}, tmp_path / "r", append=True)
    same_values(everything(repo), {"x": np.tile(frame.to_numpy("f4"), (2, 1)), "y": ["7", "8", "8", "9"]})
    with pytest.raises(zl.ZarrloaderError, match="features of x differ"):
        zl.write({"x": frame.rename(columns={"a": "c"}), "y": ["8", "9"]}, tmp_path / "r", append=True)


def test_a_stream_that_ends_early_commits_nothing(tmp_path):
    stream = InProcessStream(11, lambda start, stop: [{"x": Dense(np.arange(10)[start:stop])}])
    geometry = choose_geometry([FieldSpec("x", (), np.dtype(int))], stream, WriteSettings())
    with pytest.raises(RuntimeError, match="ended 1 rows early"):  # noqa: SIM117
        with Executors() as executors, Transaction(open_storage(tmp_path / "repo"), Mode.CREATE) as transaction:
            write_shards(transaction, geometry, stream, executors)
    assert not (tmp_path / "repo").exists()


def test_heavy_libraries_are_loaded_only_for_their_input():
    code = "import sys, zarrloader.writing.in_process, zarrloader.writing.commit; print(*sys.modules)"
    assert not {"zarrloader.sources", "zarrloader.ingestion"} & set(run("-c", code).stdout.split())
    code = "import sys, zarrloader.ingestion.job, zarrloader.ingestion.objects.write; print(*sys.modules)"
    assert not {"pyarrow", "pandas", "zarr", "xarray"} & set(run("-c", code).stdout.split())
