import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import zarrloader as zl

xgboost = pytest.importorskip("xgboost")
pytestmark = pytest.mark.frameworks
SETTINGS = {"max_depth": 3, "nthread": 1}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (500, 3)).astype("f4")
    counts = rng.poisson(0.05, (500, 40)).astype("f4")
    city = pd.Categorical.from_codes(rng.integers(-1, 3, 500), ["Oslo", "Rome", "Bern"])
    y = x[:, 0] + 3 * counts[:, 0] + (city == "Rome")
    data = {
        "x": x,
        "named": pd.DataFrame(x, columns=["age", "size<9", "age2"]),
        "counts": scipy.sparse.csr_array(counts),
    }
    data |= {"city": city, "y": y, "number": np.arange(500), "note": [f"note {n}" for n in range(500)]}
    repo = zl.write(data, tmp_path_factory.mktemp("table") / "repo")
    repo.split({"train": 0.8, "test": 0.2})
    return repo


def read(batches):
    given = []
    batches.reset()
    while batches.next(lambda **batch: given.append(batch)):
        pass
    return given


def labels(batches):
    return np.concatenate([batch["label"][:, 0] for batch in read(batches)]).tolist()


@pytest.mark.parametrize("kind", ["QuantileDMatrix", "DMatrix", "ExtMemQuantileDMatrix"])
def test_the_model_and_the_order_are_those_of_arrays_in_memory(table, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    arrays = table.read(table.manifest().rows("train"))
    dense = np.hstack([arrays["x"], arrays["counts"]])
    ours = getattr(xgboost, kind)(table.loader("train", 64, last="pad").to_xgboost(["x", "counts"], "y"), nthread=1)
    theirs = xgboost.DMatrix(dense, arrays["y"], nthread=1)
    booster = xgboost.train(SETTINGS, ours, 5)
    np.testing.assert_allclose(booster.predict(ours), xgboost.train(SETTINGS, theirs, 5).predict(theirs), atol=1e-5)
    np.testing.assert_array_equal(booster.predict(ours), booster.inplace_predict(dense))


def test_every_reading_is_the_same_and_the_loader_stays(table):
    loader = table.loader(
        "train", 64, shuffle=True, augment=lambda batch, rng: batch | {"x": rng.random((64, 2))}, last="drop"
    )
    loader.set_epoch(3)
    batches = loader.to_xgboost("x", "number")
    batches.next(lambda **_: None)
    assert labels(batches) == labels(batches) == np.concatenate(list(loader.sampler)).tolist()
    assert xgboost.QuantileDMatrix(batches).num_row() == 384
    assert (loader.epoch, loader.state_dict()["position"]) == (3, 0)


def test_a_transform_with_its_own_random_numbers_is_named(table):
    calls = itertools.count()
    loader = table.loader("train", 200, transform=lambda batch: batch | {"x": batch["x"] + next(calls)})
    with pytest.raises(zl.ZarrloaderError, match="other values"):
        xgboost.QuantileDMatrix(loader.to_xgboost("x", "y"))


def test_only_the_zeros_of_a_sparse_field_are_missing(table):
    arrays = table.read(table.manifest().rows("test"))
    matrix = xgboost.QuantileDMatrix(table.loader("test", 64, sparse=True).to_xgboost(["x", "counts"], "y"))
    assert matrix.num_nonmissing() == arrays["x"].size + np.count_nonzero(arrays["counts"])


def test_features_have_their_names_and_categories_their_type(table):
    loader = table.loader("test", 100, features={"named": ["size<9", "age"]})
    batches = loader.to_xgboost(["named", "city"], "y")
    matrix = xgboost.QuantileDMatrix(batches)
    assert (matrix.feature_names, matrix.feature_types) == (["size_9", "age", "city"], ["q", "q", "c"])
    cities = table.read(table.manifest().rows("test"))["city"]
    assert np.isnan(read(batches)[0]["data"][:, 2]).tolist() == [city is None for city in cities]
    assert "{" in "".join(xgboost.train(SETTINGS, matrix, 9).get_dump())  # a split on a set of categories
    assert xgboost.QuantileDMatrix(loader.to_xgboost("x")).feature_names is None


def test_a_missing_label_is_refused_with_the_way_on(table):
    with pytest.raises(zl.ZarrloaderError, match="no city.*where='city!='"):
        xgboost.QuantileDMatrix(table.loader("train").to_xgboost("x", "city"))
    assert set(labels(table.loader("train", where="city!=").to_xgboost("x", "city"))) == {0, 1, 2}


def test_the_label_is_no_feature(table):
    with pytest.raises(zl.ZarrloaderError, match="y is both a feature and the label"):
        table.loader("train", fields=["y", "x"]).to_xgboost(y="y")


def test_text_is_refused(table):
    with pytest.raises(zl.ZarrloaderError, match="note has something else"):
        table.loader("train", fields=["note", "y"]).to_xgboost("note", "y")


def test_ranks_share_the_rows_and_a_mix_has_those_of_all(table):
    shares = [labels(table.loader("all", 64, rank=rank, world_size=3).to_xgboost("x", "number")) for rank in range(3)]
    assert sorted(itertools.chain(*shares)) == list(range(500))
    mix = zl.mix({split: table.loader(split, fields=["x", "number"]) for split in ("train", "test")}, None, 64)
    assert sorted(xgboost.QuantileDMatrix(mix.to_xgboost("x", "number")).get_label()) == list(range(500))
