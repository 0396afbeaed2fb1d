"""Samples of different sizes, from every kind of source."""

import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

import zarrloader as zl
from tests.support import digests, everything, flip, small_ingest, small_write
from tests.support.matfiles import VERSIONS, cell, save_mat
from tests.support.trees import save_tree
from tests.support.uneven import picture, same_samples, sequences

ONE_EACH = {"sample_axis": None}


def numbered(folder, samples, first=0):
    return save_tree(folder, {f"{number}.npy": sample for number, sample in enumerate(samples, first)})


@pytest.mark.parametrize("tail", [(), (1,), (3,), (2, 2)])
def test_files_of_different_lengths_with_an_empty_and_a_single_one(tmp_path, load, tail):
    samples = [*sequences(9, tail), np.zeros((0, *tail), "i4"), np.ones((1, *tail), "i4")]
    same_samples(load(numbered(tmp_path, samples), **ONE_EACH)["x"], samples)
    assert (load.repo.fields["x"].shape, load.repo.fields["x"].layout) == ((None, *tail), "ragged")
    assert load.repo.verify(sources=True) == []


def test_arrays_that_cannot_be_batches_need_no_option(tmp_path, load):
    images, masks = [picture(n) for n in range(5)], [picture(n, ()) for n in range(5)]
    numbered(tmp_path / "images", images), numbered(tmp_path / "masks", masks)
    same_samples(load(tmp_path / "images")["x"], images)
    found = load(tmp_path)
    same_samples(found["images"], images), same_samples(found["masks"], masks)


def test_signals_in_class_folders_need_no_option(tmp_path, load):
    samples = sequences(6, shortest=2)
    numbered(tmp_path / "a", samples[:3]), numbered(tmp_path / "b", samples[3:])
    same_samples(load(tmp_path)["x"], samples)


def test_what_may_be_batches_or_sequences_gets_a_command_for_each(tmp_path, ingest):
    samples = sequences(6, (4,), shortest=2)
    numbered(tmp_path / "data/a", samples[:3]), numbered(tmp_path / "data/b", samples[3:])
    status, (_, as_samples) = ingest("zarrloader ingest data --to r")
    assert status == 1 and ingest(as_samples)[0] == 0
    same_samples(everything(zl.open("r"), "x"), samples)

    status, commands = ingest("zarrloader ingest data/a --to s")
    assert status == 0 and len(zl.open("s")) == sum(map(len, samples[:3]))
    assert ingest(commands[-1])[0] == 0 and len(zl.open("s")) == 3


def test_batches_of_other_widths_are_ragged_only_when_asked(tmp_path, load, refused):
    numbered(tmp_path, [np.ones((3, 4)), np.ones((2, 6))])
    refused(tmp_path, "0.npy", "1.npy", "--dtype x=ragged")
    assert [len(row) for row in load(tmp_path, dtype={"x": "ragged"})["x"]] == [4, 4, 4, 6, 6]


@pytest.mark.parametrize("version", VERSIONS)
def test_matlab_cells_and_struct_arrays(tmp_path, load, version):
    trials = [each.T for each in sequences(5, (3,), "f4", shortest=2)]
    structs = np.array([(trial, float(n)) for n, trial in enumerate(trials)], [("eeg", "O"), ("y", "O")])[None]
    found = load(save_mat(tmp_path / "s.mat", {"s": structs}, version))
    same_samples(found["eeg"], trials)
    assert found["y"].tolist() == [0, 1, 2, 3, 4]

    variables = {"c": cell([*trials[:4], np.zeros((0, 0))], (5, 1)), "y": np.arange(5.0)}
    same_samples(load(save_mat(tmp_path / "c.mat", variables, version))["c"], [*trials[:4], np.zeros((3, 0), "f4")])
    assert load.repo.fields["c"].shape == (3, None) and load.repo.verify(sources=True) == []


def test_hdf5_rows_of_varying_length_and_digests_that_end_in_zeros(tmp_path, load):
    samples, keys = sequences(40, dtype="f4"), [bytes([255, n, 0, 1, 0, 0]) for n in range(40)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("x", (40,), h5py.vlen_dtype("f4"))
        for number, sample in enumerate(samples):
            rows[number] = sample
        file["digest"], file["y"] = np.array(keys), np.arange(40)
    found = load(tmp_path)
    same_samples(found["x"], samples)
    assert found["digest"].tolist() == keys and load.repo.fields["digest"].kind == "bytes"


def test_a_group_for_each_graph(tmp_path, load):
    nodes, edges = sequences(4, (3,), "f8", shortest=1), [each.T for each in sequences(4, (2,), seed=1)]
    groups = {f"g{n}/{key}": each[n] for n in range(4) for key, each in (("pos", nodes), ("edges", edges))}
    found = load(save_tree(tmp_path, {"a.h5": groups}), fields={"pos": "g{id}/pos", "e": "g{id}/edges"}, **ONE_EACH)
    same_samples(found["pos"], nodes), same_samples(found["e"], edges)


def save_table(path, columns):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(columns, row))) + "\n" for row in zip(*columns.values())))
    else:
        (parquet.write_table if path.suffix == ".parquet" else feather.write_feather)(pa.table(columns), path)
    return path


@pytest.mark.parametrize("ending", ["parquet", "feather", "jsonl"])
def test_lists_in_tables(tmp_path, load, ending):
    columns = {
        "ids": [[1, 2], [], None, [3]],
        "boxes": [[[1, 2], [3, 4]], [], [[5, 6]], None],
        "square": [[[1]], [[1, 2], [3, 4]], [], [[5]]],
        "holes": [[1, None], [2], [], [3]],
        "uneven": [[[1], [2, 3]], [], [], []],
    }
    found = load(save_table(tmp_path / f"a.{ending}", columns))
    same_samples(found["ids"], [np.array(each or [], "i8") for each in columns["ids"]])
    same_samples(found["boxes"], [np.array(each or [], "i8").reshape(-1, 2) for each in columns["boxes"]])
    assert [each.tolist() for each in found["square"]] == columns["square"] and "uneven" not in found
    np.testing.assert_array_equal(found["holes"][0], [1, np.nan])
    assert load.repo.verify(sources=True) == []


def test_lists_that_differ_only_late_or_between_files(tmp_path, load):
    late = [[1, 2]] * 5000 + [[3]]
    assert [each.tolist() for each in load(save_table(tmp_path / "a.parquet", {"x": late}))["x"]] == late
    (folder := tmp_path / "parts").mkdir()
    for number, columns in enumerate([{"x": [[1, 2]], "y": [0]}, {"x": [[3]], "y": [1]}, {"x": [[]], "y": [2]}]):
        save_table(folder / f"{number}.parquet", columns)
    assert [each.tolist() for each in load(folder)["x"]] == [[1, 2], [3], []]
    save_table(folder / "3.parquet", {"x": [[4, 5], None], "y": [3, 4]})
    appended = zl.ingest(folder, load.repo.path, append=True)
    same_samples(everything(appended, "x")[3:], [np.array([4, 5]), np.array([], "i8")])


shapes = st.sampled_from([(None,), (None, 2), (2, None), (None, None), (None, 3, None)])


@given(shapes, st.lists(st.integers(1, 30), min_size=1, max_size=4), st.sampled_from(["u1", "f8", "c8", "?"]))
def test_any_batches_come_back(tmp_path_factory, shape, sizes, dtype):
    rng = np.random.default_rng(sum(sizes))
    sizes = [2, *sizes]
    drawn = [[size or rng.integers(5) for size in shape] for _ in range(sum(sizes))]
    drawn[:2] = [[size or length for size in shape] for length in (1, 2)]
    samples = [rng.integers(0, 9, each).astype(dtype) for each in drawn]
    ends = np.cumsum(sizes)
    batches = ({"x": samples[end - size : end]} for size, end in zip(sizes, ends))
    repo = small_write(batches, tmp_path_factory.mktemp("r") / "r", 256, 1024)
    same_samples(everything(repo, "x"), samples)
    rows = rng.integers(len(samples), size=7)
    same_samples(repo.read(rows)["x"], [samples[row] for row in rows])


def test_containers_of_python_and_generators_of_single_samples(tmp_path):
    samples = [np.zeros(0, "i8"), *sequences(20, dtype="i8")]
    lists = [each.tolist() for each in samples]
    reused = np.zeros(1, "i8")

    def one_by_one():
        for number, each in enumerate(lists):
            reused[0] = number
            yield {"x": [each], "y": reused}

    ways = [{"x": lists}, pd.DataFrame({"x": samples}), pa.table({"x": lists}), one_by_one()]
    for number, data in enumerate(ways):
        found = everything(zl.write(data, tmp_path / str(number)))
        same_samples(found["x"], samples)
    assert found["y"].tolist() == list(range(21))


def test_padded_batches_of_other_lengths_name_the_option_that_takes_them(tmp_path):
    batches = [{"x": np.ones((2, 3))}, {"x": np.ones((2, 5))}]
    with pytest.raises(zl.ZarrloaderError, match=r'Batch 1.*dtype=\{"x": "ragged"'):
        zl.write(batches, tmp_path / "r")
    assert [len(row) for row in everything(zl.write(batches, tmp_path / "r", dtype={"x": "ragged"}), "x")] == [
        3,
        3,
        5,
        5,
    ]
    assert len(zl.write({"x": np.ones((1, 9))}, tmp_path / "r", append=True).read([4])["x"][0]) == 9
    with pytest.raises(zl.ZarrloaderError, match="does not fit"):
        zl.write({"x": np.ones((1, 9, 2))}, tmp_path / "r", append=True)


def test_append_shuffle_joining_and_workers_on_every_storage(tmp_path, place):
    samples = sequences(60, (3,), "f4")
    raw = numbered(tmp_path / "raw", samples[:45])
    first = small_ingest(raw, f"{place}/r", **ONE_EACH)
    assert digests(first) == digests(small_ingest(raw, tmp_path / "one", workers=1, memory="50MB", **ONE_EACH))
    first.split({"train": 0.8, "test": 0.2})
    grown = small_ingest(numbered(raw, samples[45:], 45), f"{place}/r", append=True)
    same_samples(everything(grown, "x"), samples), same_samples(everything(first, "x"), samples[:45])
    assert grown.verify(sources=True) == []
    for shuffled in (
        small_ingest(raw, f"{place}/s", shuffle=True, **ONE_EACH),
        zl.ingest(grown.path, f"{place}/t", shuffle=True),
    ):
        found = everything(shuffled)
        order = [int(name.partition(".")[0]) for name in found["source_file"]]
        assert order != sorted(order) == list(range(60))
        same_samples(found["x"], [samples[number] for number in order])
    np.save(raw / "3.npy", samples[3] + 1)
    assert "3.npy does not match" in grown.verify(sources=True)[0]


def test_added_and_corrected_fields(tmp_path):
    samples = sequences(30)
    repo = zl.write({"y": np.arange(30)}, tmp_path / "r").add_fields({"x": samples[10:]}, rows=range(10, 30))
    nothing = [np.zeros(0, "i4")] * 10
    same_samples(everything(repo, "x"), nothing + samples[10:])
    repo = repo.add_fields({"x": [[7, 8, 9]]}, rows=[0], replace=True)
    repo = zl.write({"y": [30]}, repo.path, append=True)
    same_samples(everything(repo, "x"), [np.array([7, 8, 9], "i4"), *nothing[1:], *samples[10:], nothing[0]])
    assert repo.verify() == []


def test_the_store_is_plain_zarr_and_works_with_every_tool(tmp_path):
    samples = sequences(200, (3,), "f4")
    repo = small_write({"x": samples, "blob": [bytes([n, 0]) * n for n in range(200)]}, tmp_path / "r")
    group, joined = zarr.open_group(repo.path, mode="r"), np.concatenate(samples)
    same_samples(np.split(group["x/values"][:], group["x/offsets"][1:-1]), samples)
    assert group.attrs["zarrloader"]["format"] == 3
    np.testing.assert_allclose(repo.stats("x").mean, joined.mean(axis=0, dtype="f8"))
    same_samples(repo.to_xarray()["x"][5:9].values, samples[5:9])
    long_rows = [row for row, sample in enumerate(samples) if len(sample) > 30]
    assert repo.manifest().move(to="long", where="x_length>30").rows("long").tolist() == long_rows
    repo.report(tmp_path / "report.html")
    assert f"{len(samples[0])} x 3" in (tmp_path / "report.html").read_text()
    flip(tmp_path / "r/x/values/c/0/0", 10)
    assert "x/values" in repo.verify()[0]
    with pytest.raises(zl.ZarrloaderError, match="x/values"):
        list(zl.open(repo.path).loader("long", shuffle=False))


def test_a_file_for_each_graph_keeps_its_edges(tmp_path, load):
    nodes = [np.full((3 + number, 4), number, "f4") for number in range(4)]
    edges = [np.full((2, 5 + 2 * number), number) for number in range(4)]
    for number in range(4):
        np.savez(tmp_path / f"graph_{number}.npz", x=nodes[number], edge_index=edges[number])
    found = load(tmp_path)
    same_samples(found["x"], nodes)
    same_samples(found["edge_index"], edges)


def test_asking_for_a_ragged_field_keeps_the_axis_that_the_first_batches_show(tmp_path):
    samples = [np.ones((80, length)) for length in (3, 4, 5)]
    repo = zl.write(({"x": [sample]} for sample in samples), tmp_path / "r", dtype={"x": "ragged"})
    same_samples(repo.read(slice(None))["x"], samples)
