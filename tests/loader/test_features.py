"""The option ``features``, which chooses entries along the axes of a field."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import zarrloader as zl
from tests.support import same_bits
from tests.support.weather import weather


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    data = weather()
    data["spread"] = ("time", "lead", "start"), np.random.default_rng(0).random((24, 3, 3))
    data["profile"] = data.z[:, :, 0, 0].drop_vars("lat")
    data["lead"] = pd.to_timedelta(["0h", "6h", "24h"])
    data["start"] = pd.to_datetime(["2019-01-01", "2019-01-15", "2019-02-01"])
    return zl.write(data, tmp_path_factory.mktemp("weather") / "r"), data


def whole(repo, **options):
    (batch,) = repo.loader("all", 99, shuffle=False, **options)
    return batch


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("z", {"level": [850, 500], "lat": [0.1, 0.3]}),
        ("z", {"lat": slice(0.2, 0.1), "level": 500.0, "lon": [-1, 0]}),
        ("z", {"lon": 2, "level": np.array([True, False, True])}),
        ("z", {"lon": slice(1, 4, 2), "level": slice(None, 600)}),
        ("profile", {"level": 850}),
        ("spread", {"lead": ["24h", "0h"], "start": "2019-01"}),
        ("spread", {"lead": np.timedelta64(6, "h"), "start": np.array(["2019-02-01", "2019-01-01"], "M8[ns]")}),
    ],
)
def test_labels_choose_as_in_xarray(stored, name, chosen):
    repo, data = stored
    expected, options = data[name].sel(chosen).values, {"fields": name, "features": {name: chosen}}
    same_bits(whole(repo, **options)[name], expected)
    same_bits(whole(repo, sequence=2, **options)[name][:, 1], expected[1:])
    same_bits(pickle.loads(pickle.dumps(repo.dataset(**options)))[5][name], expected[5])


def test_numbers_are_labels_in_a_dict_and_positions_in_a_plain_list(stored):
    repo, data = stored
    same_bits(whole(repo, features={"z": {0: [850]}})["z"], data.z.values[:, [2]])
    same_bits(whole(repo, features={"profile": [2, 0]})["profile"], data.profile.values[:, [2, 0]])


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ({"z": {"levle": [500]}}, "Did you mean 'level'.*level, lat, lon"),
        ({"z": {"level": [500, 1]}}, "no label 1. Its labels are: 250, 500, 850"),
        ({"z": {"level": [[500, 850]]}}, "no label"),
        ({"z": {"level": [500, 500.0]}}, "more than once"),
        ({"z": {"level": 500, 0: 850}}, "twice"),
        ({"z": {"level": {500, 850}}}, "no order"),
        ({"z": {"lat": slice(0.1, 0.3)}}, "order of the labels, which are: 0.3, 0.2, 0.1"),
        ({"z": {"lon": [0.5]}}, "positions from 0 to 4"),
        ({"z": [500]}, "{'z': {'level': "),
        ({"profile": [500]}, "For labels, give {'level': "),
        ({"spread": {"start": "2020"}}, "2019-01-01, 2019-01-15"),
    ],
)
def test_mistakes_list_what_there_is(stored, features, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        stored[0].loader(features=features)


@pytest.mark.parametrize("shape", [(None, 4, 3), (4, None, 3)])
@pytest.mark.parametrize("ragged", ["list", "pad"])
def test_ragged_fields_on_their_fixed_axes(tmp_path, shape, ragged):
    rng, axis = np.random.default_rng(0), shape.index(4)
    rows = [rng.random([size or length for size in shape]) for length in (3, 0, 1, 5)]
    repo = zl.write({"x": rows}, tmp_path / "r")
    batch = whole(repo, features={"x": {axis: 1, -1: [2, 0]}}, ragged=ragged, max_length=4)
    for row, found in zip(rows, batch["x"]):
        expected = row.take(1, axis)[:4, [2, 0]]
        same_bits(found[: len(expected)], expected)
    assert ragged == "list" or batch["x_length"].tolist() == [3, 0, 1, 4]
    with pytest.raises(zl.ZarrloaderError, match="differs from sample to sample"):
        repo.loader(features={"x": {1 - axis: [0]}})


@pytest.mark.parametrize("sparse", [False, True])
def test_one_column_of_a_sparse_field_is_a_number(tmp_path, sparse):
    matrix = scipy.sparse.random_array((30, 9), density=0.4, format="csr", random_state=0)
    repo, options = zl.write({"x": matrix}, tmp_path / "r"), {"features": {"x": {0: 4}}}
    same_bits(whole(repo, sparse=sparse, **options)["x"], matrix.toarray()[:, 4])
    mixed = zl.mix({"only": repo.loader(shuffle=False, sparse=sparse, **options)})
    same_bits(next(iter(mixed))["x"], matrix.toarray()[:, 4])
    assert repo.stats("x", **options).mean == pytest.approx(matrix.toarray()[:, 4].mean())


def test_a_mix_goes_by_labels(tmp_path):
    data = weather()[["z"]]
    variants = {
        "a": data,
        "turned": data.sortby("level", ascending=False),
        "north": data.assign_coords(lat=[9.0, 8, 7]),
    }
    variants["swapped"] = data.transpose("time", "lat", "level", "lon")
    repos = {name: zl.write(each, tmp_path / name) for name, each in variants.items()}

    def mixed(other, **chosen):
        options = {"features": {"z": chosen}, "return_rows": True}
        return next(iter(zl.mix({name: repos[name].loader(**options) for name in ("a", other)})))

    batch = mixed("turned", level=[500, 850, 250])
    same_bits(batch["z"], data.z.sel(level=[500, 850, 250]).values[batch["_row"]])
    assert len(mixed("north", lat=slice(None))["z"]) == 48
    for other, chosen, words in [
        ("turned", {}, "level of z.*250 and 850"),
        ("turned", {"level": slice(None)}, "level of z"),
        ("north", {}, r"lat of z.*slice\(None\)"),
        ("swapped", {}, "axes of z"),
    ]:
        with pytest.raises(zl.ZarrloaderError, match=words):
            mixed(other, **chosen)


def test_a_state_leads_back_to_the_labels_of_its_version(tmp_path):
    first = pd.DataFrame(np.arange(24.0).reshape(8, 3), columns=list("abc"))
    repo, options = (
        zl.write({"x": first}, tmp_path / "r"),
        {"batch_size": 4, "shuffle": False, "features": {"x": {0: ["c"]}}},
    )
    loader = repo.loader(**options)
    next(iter(loader))
    later = repo.add_fields({"x": -first[["c", "a"]]}, replace=True).loader(**options)
    later.load_state_dict(loader.state_dict())
    same_bits(next(iter(later))["x"], first[["c"]].to_numpy()[4:])


def test_a_static_variable_is_cut_only_if_it_is_named(stored):
    repo, data = stored
    options, chosen = {"fields": ["t2m", "orography"], "last": "pad"}, {"lat": [0.1, 0.2]}
    same_bits(whole(repo, features={"t2m": chosen}, **options)["orography"], data.orography.values)
    features, expected = {"t2m": chosen, "orography": chosen}, data.orography.sel(chosen).values
    same_bits(whole(repo, features=features, **options)["orography"], expected)
    stats = repo.stats(["t2m", "orography"], keep="lat")
    found = whole(repo, features=features, transform=stats.standardise, **options)["orography"]
    np.testing.assert_allclose(found.T, (expected.T - expected.mean(1)) / expected.std(1), atol=1e-5)


@pytest.mark.frameworks
def test_tensorflow_is_told_the_chosen_shape(stored):
    dataset = stored[0].loader(features={"z": {"level": 500, "lat": [0.1, 0.2]}}).to_tf("z", "t2m")
    assert dataset.element_spec[0].shape[1:] == next(iter(dataset))[0].shape[1:] == (2, 5)
