"""Added values land on the rows that they are for, or the call is refused."""

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import zarrloader as zl
from tests.support import everything

ROWS = 60
ORDER = np.random.default_rng(0).permutation(ROWS)
FRAME = pd.DataFrame(
    {
        "id": np.random.default_rng(1).permutation(ROWS) + 1000,
        "name": [f"cell {number}" for number in range(ROWS)],
        "patient": np.repeat(list("abcdef"), 10),
        "visit": np.tile(np.arange(10), 6),
        "time": pd.date_range("2024-01-01", periods=ROWS),
        "v": np.random.default_rng(2).normal(size=ROWS),
    }
)
#: The right value for each row is its number.
RESULTS = FRAME.assign(result=np.arange(ROWS, dtype=float))
SORTED = RESULTS.iloc[ORDER]
RESET = SORTED.reset_index(drop=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A repository that the tests leave as it is, since it is only given data that it refuses."""
    return zl.write(FRAME, tmp_path_factory.mktemp("joining") / "r")


@pytest.fixture
def table(tmp_path):
    return zl.write(FRAME, tmp_path / "r")


def in_halves(frame):
    return ({name: part[name].to_numpy() for name in frame} for part in (frame[:25], frame[25:]))


NAMED = {
    "a frame with all the columns": lambda: RESET,
    "a merged frame": lambda: FRAME[["id"]].sort_values("id").merge(RESULTS[["id", "result"]]),
    "a grouped frame": lambda: RESULTS.groupby("id")[["result"]].mean(),
    "two columns": lambda: RESET[["patient", "visit", "result"]],
    "two levels": lambda: SORTED.set_index(["visit", "patient"])[["result"]],
    "a level and a column": lambda: SORTED.set_index("patient")[["visit", "result"]],
    "times": lambda: {"result": SORTED.set_index("time")["result"].rename_axis("day").tz_localize("UTC")},
    "ids as text": lambda: RESET[["id", "result"]].astype({"id": str}).set_index("id"),
    "floats": lambda: SORTED.set_index("v")[["result"]],
    "row numbers": lambda: {"result": SORTED["result"].rename_axis("_row")},
    "provenance": lambda: {"source_row": ORDER, "result": ORDER * 1.0},
    "a dict": lambda: {"id": RESET["id"].tolist(), "result": RESET["result"]},
    "batches": lambda: in_halves(RESET[["name", "result"]]),
    "polars": lambda: pl.from_pandas(RESET[["id", "result"]]),
    "arrow": lambda: pa.Table.from_pandas(RESET[["name", "result"]]),
    "a coordinate": lambda: xr.Dataset({"result": ("time", RESET["result"])}, {"time": RESET["time"].to_numpy()}),
    "no index coordinate": lambda: {"result": xr.DataArray(ORDER * 1.0, {"id": ("n", RESET["id"].to_numpy())}, "n")},
    "anndata": lambda: anndata.AnnData(obs=SORTED.set_index("name").rename_axis(None)[["result"]]),
}


@pytest.mark.parametrize("form", NAMED)
@pytest.mark.parametrize("replace", [False, True])
def test_labels_that_identify_rows_are_matched(table, form, replace):
    found = everything(table.add_fields(NAMED[form](), replace=replace))
    assert found["result"].tolist() == list(range(ROWS))
    assert found["id"].tolist() == FRAME["id"].tolist()


UNCLEAR = {
    "sorted": (lambda: SORTED[["result"]], "out of order"),
    "filtered": (lambda: RESULTS[RESULTS.v > 0][["result"]], "rows=data.index"),
    "batches in another order": (lambda: [RESULTS[30:][["result"]], RESULTS[:30][["result"]]], "out of order"),
    "sorted batches": (lambda: [RESULTS[:30][["result"]][::-1], RESULTS[30:][["result"]]], "out of order"),
    "grouped by something else": (lambda: RESULTS.assign(k=ORDER * 2).groupby("k")[["result"]].sum(), "no stored"),
    "ids without a name": (lambda: RESULTS.set_index("id").sort_index().rename_axis(None)[["result"]], "line up"),
    "unknown names": (lambda: RESULTS[["result"]].set_axis([f"n{i:02}" for i in range(ROWS)]), "no stored field"),
    "other times": (lambda: RESULTS.set_index("time")[["result"]].shift(999, freq="D").rename_axis(None), "no stored"),
    "an index with repeats": (lambda: SORTED.set_index("patient")[["result"]], "line up"),
    "a column with repeats": (lambda: RESET[["patient", "result"]], "has the field patient|another order"),
    "such a column in batches": (lambda: in_halves(RESET[["visit", "result"]]), "has the field visit|another order"),
    "ids under another name": (lambda: RESET[["id", "result"]].rename(columns={"id": "subject"}), "another order"),
    "names under another name": (lambda: {"cell": RESET["name"].tolist(), "result": ORDER}, "another order"),
    "ids as text": (lambda: RESET[["id", "result"]].astype({"id": str}), "has the field id|another order"),
    "a former index": (lambda: pl.from_pandas(SORTED[["result"]].reset_index()), "rename it to _row"),
    "a repeated key": (lambda: RESULTS[["id", "result"]].iloc[[0, *range(ROWS - 1)]], r"id \d+ a second time"),
    "a key repeated later": (lambda: in_halves(RESULTS[["name", "result"]].iloc[[*range(59), 0]]), "'cell 0' a second"),
    "an unknown key": (lambda: RESET[["id", "result"]].replace({"id": {1007: 7}}), "id 7, which no row has"),
    "numbers against ids": (lambda: RESET[["id", "result"]].assign(_row=range(ROWS)), "has the field id|line up"),
}


@pytest.mark.parametrize("form", UNCLEAR)
@pytest.mark.parametrize("replace", [False, True])
def test_labels_that_do_not_match_are_refused(written, form, replace):
    make, message = UNCLEAR[form]
    with pytest.raises(zl.ZarrloaderError, match=message):
        written.add_fields(make(), replace=replace)
    assert "result" not in zl.open(written.path).fields


IN_ORDER = {
    "a default index": lambda: RESULTS[["result"]],
    "an index with gaps": lambda: RESULTS[["result"]].set_axis(np.arange(ROWS) * 2),
    "an index for each batch": lambda: [part.reset_index()[["result"]] for part in (RESULTS[:7], RESULTS[7:])],
    "a matching index with repeats": lambda: RESULTS.set_index("patient")[["result"]],
    "a matching column with repeats": lambda: RESULTS[["patient", "result"]],
    "ranks and a copy of the names": lambda: {"rank": ORDER, "cell": FRAME["name"], "result": RESULTS["result"]},
    "an AnnData without names": lambda: anndata.AnnData(obsm={"result": np.arange(ROWS)[:, None]}, shape=(ROWS, 0)),
}


@pytest.mark.parametrize("form", IN_ORDER)
def test_labels_that_agree_with_the_positions_are_taken(table, form):
    assert everything(table.add_fields(IN_ORDER[form]()), "result").ravel().tolist() == list(range(ROWS))


def test_position_can_be_asked_for(table):
    found = everything(table.add_fields(SORTED.set_index("name")[["result"]], rows=slice(None)), "result")
    assert found.tolist() == ORDER.tolist()


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (SORTED.set_index("name")[["result"]], np.arange(ROWS)),
        (SORTED[["result"]], np.ones(ROWS, bool)),
        ({"result": [1.0]}, SORTED.set_index("name")["result"] == 0),
        (SORTED[["result"]], pd.Series(np.arange(ROWS))),
    ],
)
def test_rows_that_contradict_the_labels_are_refused(written, data, rows):
    with pytest.raises(zl.ZarrloaderError, match="order|line up"):
        written.add_fields(data, rows=rows)


def test_new_ranks_are_never_joined_by_the_old_ones(table, tmp_path):
    table = table.add_fields({"rank": ORDER, "result": np.zeros(ROWS)})
    again = pd.DataFrame({"rank": ORDER[::-1], "result": RESULTS["result"]})
    with pytest.raises(zl.ZarrloaderError, match=r"rows=slice\(None\)"):
        table.add_fields(again, replace=True)
    again.assign(id=FRAME["id"]).to_csv(tmp_path / "again.csv")
    found = everything(table.add_fields(tmp_path / "again.csv", replace=True))
    assert found["rank"].tolist() == ORDER[::-1].tolist()
    assert found["result"].tolist() == list(range(ROWS))


@pytest.mark.parametrize("key", [["patient", "visit"], ["time"]])
def test_a_table_is_joined_by_the_keys_of_a_frame(table, tmp_path, key):
    RESET[[*key, "result"]].to_csv(tmp_path / "results.csv", index=False)
    for _ in range(2):
        table = table.add_fields(tmp_path / "results.csv")
        assert everything(table, "result").tolist() == list(range(ROWS))
    RESET[[*key, "result"]].iloc[[0, 1, 2, 0]].to_csv(tmp_path / "results.csv", index=False)
    with pytest.raises(zl.ZarrloaderError, match="a second time"):
        table.add_fields(tmp_path / "results.csv", replace=True)


def test_a_table_without_a_key_never_goes_by_position(written, tmp_path):
    RESULTS[["patient", "result"]].to_csv(tmp_path / "results.csv")
    with pytest.raises(zl.ZarrloaderError, match="No column of .* names stored rows"):
        written.add_fields(tmp_path / "results.csv")


def test_several_fields_can_be_replaced_by_position(table):
    ids = FRAME["id"].to_numpy().copy()
    ids[3] = 5
    found = everything(table.add_fields({"id": ids, "visit": np.zeros(ROWS, int)}, replace=True))
    assert found["id"].tolist() == ids.tolist()
    assert not found["visit"].any()


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_barcodes_that_repeat_between_files(tmp_path):
    parts = [anndata.AnnData(np.ones((3, 2)), pd.DataFrame({"run": run}, list("ACG"))) for run in ("one", "two")]
    repo = zl.write(parts, tmp_path / "r")
    obs = anndata.concat(parts).obs.assign(result=range(6)).iloc[[4, 2, 5, 0, 3, 1]]
    with pytest.raises(zl.ZarrloaderError, match="line up"):
        repo.add_fields(obs[["result"]])
    assert everything(repo.add_fields(obs), "result").tolist() == list(range(6))


def test_a_written_sample_coordinate_is_not_taken_for_row_numbers(tmp_path):
    dataset = xr.Dataset({"v": ("sample", np.arange(9.0))}, {"sample": np.arange(9)})
    repo = zl.write(dataset, tmp_path / "r", shuffle=True)
    twice = (dataset * 2).rename(v="twice")
    with pytest.raises(zl.ZarrloaderError, match="Rename it to _row or to sample_1"):
        repo.add_fields(twice)
    found = everything(repo.add_fields(twice.rename(sample="sample_1")))
    assert found["twice"].tolist() == (2 * found["v"]).tolist()


# Stores that were shuffled


@pytest.mark.parametrize("files", [1, 3, 12])
def test_position_is_refused_in_a_shuffled_store(tmp_path, files):
    values = np.arange(12.0)
    for number, part in enumerate(np.split(values, files)):
        np.savez(tmp_path / f"{number}.npz", v=part[:, None] * [1, 1])
    repo = zl.ingest(tmp_path / "*.npz", tmp_path / "r", shuffle=True, sample_axis=0)
    with pytest.raises(zl.ZarrloaderError, match="was shuffled.*source_row"):
        repo.add_fields({"again": values})
    origin = {"source_file": [f"{n * files // 12}.npz" for n in range(12)], "source_row": np.arange(12) % (12 // files)}
    found = everything(repo.add_fields({"again": values} | origin))
    assert found["again"].tolist() == found["v"][:, 0].tolist()


@pytest.mark.parametrize("layout", ["variables", "folders"])
def test_splits_in_the_sources_do_not_look_like_a_shuffle(tmp_path, layout):
    for number, split in enumerate(["train", "val", "test", "train", "test"]):
        (folder := tmp_path / "in" / (split if layout == "folders" else "")).mkdir(parents=True, exist_ok=True)
        names = ["x"] if layout == "folders" else ["x_test", "x_train"]
        np.savez(folder / f"{9 - number}.npz", **{name: np.random.rand(4, 2) for name in names})
    repo = zl.ingest(tmp_path / "in", tmp_path / "r", sample_axis=0)
    assert everything(repo.add_fields({"n": np.arange(len(repo))}), "n").tolist() == list(range(len(repo)))


# Loaders

X = np.random.default_rng(3).normal(size=(400, 6))


def model(x):
    return np.tanh(x @ np.arange(6.0) / 4)


@pytest.fixture
def samples(tmp_path):
    return zl.write({"x": X, "label": np.arange(400) // 100}, tmp_path / "samples")


def test_batches_from_a_shuffled_loader_are_refused_at_once(samples):
    loader = samples.loader(batch_size=10)
    with pytest.raises(zl.ZarrloaderError, match="shuffled loader.*return_rows=True"):
        samples.add_fields({"p": model(batch["x"])} for batch in loader)
    assert loader.epoch == 0


def test_batches_from_one_split_after_another_are_refused(samples):
    samples.split({"train": 0.5, "test": 0.5})
    loaders = [samples.loader(split, shuffle=False) for split in ("train", "test")]
    with pytest.raises(zl.ZarrloaderError, match="comes from a loader of 'train'"):
        samples.add_fields({"p": model(batch["x"])} for loader in loaders for batch in loader)


def test_batches_from_a_mix_are_refused(samples):
    mix = zl.mix({"a": samples.loader(), "b": samples.loader()})
    with pytest.raises(zl.ZarrloaderError, match="shuffled loader"):
        samples.add_fields({"p": model(batch["x"])} for batch in mix)


def test_a_list_of_a_shuffled_loaders_batches_is_refused(samples):
    batches = [{"p": np.zeros(len(batch["x"]))} for batch in samples.loader(batch_size=64)]
    with pytest.raises(zl.ZarrloaderError, match="cut into the batches of a shuffled loader"):
        samples.add_fields(batches)


@pytest.mark.parametrize(
    "predict",
    [
        lambda batch: model(batch["x"]),
        lambda batch: (batch["x"] ** 2).sum(axis=1),
        lambda batch: np.maximum(batch["x"], 0),
        lambda batch: np.array(list("abcd"))[batch["label"]],
    ],
)
def test_joined_predictions_from_a_shuffled_loader_are_refused(samples, predict):
    predictions = np.concatenate([predict(batch) for batch in samples.loader()])
    with pytest.raises(zl.ZarrloaderError, match="values of p go with the rows in the order of a shuffled loader"):
        samples.add_fields({"p": predictions})


def test_joined_predictions_for_splits_are_refused(samples):
    manifest = samples.split({"train": 0.5, "test": 0.5})
    train, test = (np.concatenate([model(b["x"]) for b in samples.loader(split)]) for split in ("train", "test"))
    with pytest.raises(zl.ZarrloaderError, match="loader of 'test'"):
        samples.add_fields({"p": np.concatenate([test, train])})
    with pytest.raises(zl.ZarrloaderError, match="loader of 'train'"):
        samples.add_fields({"p": train}, rows=manifest.rows("train"))
    repo = samples.add_fields({"p": train}, rows=manifest.order("train"))
    repo = repo.add_fields({"p": test}, rows=manifest.rows("test"), replace=True)
    np.testing.assert_allclose(everything(repo, "p"), model(X))


def test_values_in_store_order_are_taken_after_training(samples):
    samples.split({"train": 0.8, "test": 0.2})
    size = 64
    for split in ("train", "test", "all"):
        list(samples.loader(split, size, shuffle=split != "test"))
    values = {"p": model(X), "n": np.arange(400), "same": np.ones(400), "noise": np.random.default_rng(4).random(400)}
    repo = samples.add_fields(values | {"word": ["a", "b"] * 200, "tokens": [[1] * (n % 5) for n in range(400)]})
    repo = repo.add_fields({"cut": model(X[start : start + size])} for start in range(0, 400, size))
    repo = repo.add_fields({"q": batch["x"]} for batch in repo.loader("all", shuffle=False))
    repo = repo.add_fields([{"r": batch["x"]} for batch in repo.loader("all", shuffle=False)])
    found = everything(repo)
    np.testing.assert_allclose(found["cut"], model(X))
    for name, expected in (values | {"q": X, "r": X}).items():
        np.testing.assert_array_equal(found[name], expected)


def test_a_loader_of_another_repository_does_not_count(samples, tmp_path):
    other = zl.write({"x": X}, tmp_path / "other")
    assert "p" in samples.add_fields({"p": batch["x"]} for batch in other.loader()).fields


# Several labelled objects in one dict


def test_write_aligns_entries_by_their_index(tmp_path):
    by_time = xr.DataArray(RESET["result"].to_numpy(), {"time": RESET["time"].to_numpy()})
    found = everything(zl.write({"v": FRAME.set_index("time")["v"], "result": by_time}, tmp_path / "a"))
    assert found["result"].tolist() == list(range(ROWS))
    entries = {"v": FRAME.set_index("name")["v"], "result": SORTED.set_index("name")[["result"]]}
    assert everything(zl.write(entries, tmp_path / "b"), "result").ravel().tolist() == list(range(ROWS))


def test_arrays_may_have_different_coordinates(tmp_path):
    first = xr.DataArray([1, 2], {"id": ("n", [7, 5]), "lat": ("n", [0.5, 0.2])}, "n")
    assert len(zl.write({"a": first, "b": first.drop_vars("lat")}, tmp_path / "a")) == 2
    with pytest.raises(zl.ZarrloaderError, match="a and b have"):
        zl.write({"a": first, "b": first.drop_vars("lat")[::-1]}, tmp_path / "b")


@pytest.mark.parametrize(
    "entries",
    [
        {"a": FRAME["v"], "b": SORTED["result"]},
        {"a": FRAME["v"][1:], "b": FRAME["v"][:-1]},
        {"a": FRAME.set_index("time")["v"][1:], "b": FRAME.set_index("time")["v"][:-1]},
        {"a": FRAME.set_index("patient")["v"], "b": SORTED.set_index("patient")["v"]},
        {"a": FRAME.set_index("name")["v"], "b": SORTED.set_index("name")["v"], "c": ORDER},
        {"a": xr.DataArray([1, 2], {"t": [0.5, 1.5]}), "b": xr.DataArray([1, 2], {"t": [0.0, 1.0]})},
    ],
)
def test_write_refuses_entries_that_it_cannot_align(tmp_path, entries):
    with pytest.raises(zl.ZarrloaderError, match="a and b have .* index"):
        zl.write(entries, tmp_path / "r")
