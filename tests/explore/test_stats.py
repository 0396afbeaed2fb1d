import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import zarrloader as zl
from tests.support.weather import LEVELS, weather

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def many_slabs(monkeypatch):
    monkeypatch.setattr("zarrloader.store.store.Store.slab_rows", lambda *args: 7)
    monkeypatch.setattr("zarrloader.explore.layouts.dense._VALUES_AT_A_TIME", 50)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    data = weather()
    repo = zl.write(data, tmp_path_factory.mktemp("weather") / "r")
    return repo, data, repo.split({"train": 0.75, "test": 0.25}, ordered=True).rows("train")


def same_as_xarray(stats, values, pooled):
    wide = values.astype("f8")
    for name in ("mean", "std", "min", "max"):
        expected = getattr(wide, name)(pooled).values
        assert np.shape(stats[name]) == expected.shape
        np.testing.assert_allclose(stats[name], expected, rtol=1e-9, atol=1e-12)
    assert stats.nan_count.tolist() == wide.isnull().sum(pooled).values.tolist()


@pytest.mark.parametrize("seed", range(16))
def test_any_pooling_and_choice_is_xarrays(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abc", rng.choice([2, 3, 6, 33], 3, replace=False).tolist()))
    coords = {"a": rng.permutation(sizes["a"]) * 50, "b": (np.arange(sizes["b"]) / 10).astype("f4")}
    coords["c"] = [f"c{number}" for number in range(sizes["c"])]
    data = xr.Dataset(coords=coords)
    for name, dims in {"u": "abc", "v": rng.permutation(list("abc"))[: rng.integers(3)].tolist()}.items():
        values = rng.normal(100, 9, (40, *(sizes[dim] for dim in dims))).astype(
            rng.choice(["f2", "f4", "f8", "i2", "u8"])
        )
        if values.dtype.kind == "f":
            values[rng.random(values.shape) < rng.choice([0, 0.3, 0.95])] = np.nan
        data[name] = ("sample", *dims), values
    repo = zl.write(data, tmp_path / "r")
    train = data.isel(sample=repo.split({"train": 0.7, "test": 0.3}, seed=seed).rows("train"))
    chosen = {}
    for dim in rng.permutation(list("abc"))[: rng.integers(4)].tolist():
        labels = [round(each, 1) if dim == "b" else each for each in data[dim].values.tolist()]
        forms = [labels[-1], rng.permutation(np.array(labels, object))[:2].tolist(), slice(labels[1], labels[-1])]
        chosen[dim] = forms[rng.integers(3)]
    keep = rng.permutation(list("abc"))[: rng.integers(4)].tolist()

    stats = repo.stats(["u", "v"], keep=keep, features={"u": chosen})
    options = {"batch_size": 40, "shuffle": False, "features": {"u": chosen}}
    (plain,), (batch,) = repo.loader(**options), repo.loader(transform=stats.standardise, **options)
    for name, values in {"u": train.u.sel(chosen), "v": train.v}.items():
        pooled, wide = [dim for dim in values.dims if dim not in keep], values.astype("f8")
        same_as_xarray(stats[name], values, pooled)
        np.testing.assert_array_equal(plain[name], values.values, strict=True)
        expected = (wide - wide.mean(pooled)) / wide.std(pooled).where(lambda std: std > 0, 1)
        tolerance = 5e-3 if values.dtype == "f2" else 1e-5
        np.testing.assert_allclose(batch[name], expected, atol=tolerance)
        np.testing.assert_allclose(stats.restore(batch)[name], wide, rtol=tolerance)


def test_axes_by_number_and_static_variables(stored):
    repo, data, rows = stored
    train = data.isel(time=rows)
    same_as_xarray(repo.stats("z", keep=(-1, 0)), train.z, ["time", "lat"])
    stats = repo.stats(["t2m", "orography"])
    same_as_xarray(stats["t2m"], train.t2m, ["time"])
    same_as_xarray(stats["orography"], data.orography, ["lat", "lon"])
    same_as_xarray(repo.stats("orography", keep="lat"), data.orography, ["lon"])
    same_as_xarray(repo.stats("z", "all", keep=(), features={"level": 500}), data.z.sel(level=500), None)


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        (["t2m", "z"], {"keep": "levle"}, "Did you mean 'level'"),
        ("t2m", {"keep": "level"}, "no axis of t2m.*lat, lon"),
        ("z", {"keep": 3}, "0 to 2"),
        ("z", {"keep": True}, "no axis of z"),
        ([], {}, "list of names"),
        (["z", "oro"], {}, "no field 'oro'.*orography"),
        (["t2m", "z"], {"features": {"level": [500]}}, "dict by field"),
        ("z", {"features": {"levle": [500]}}, "Did you mean 'level'"),
    ],
)
def test_mistakes_are_named(stored, fields, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        stored[0].stats(fields, **options)


def test_a_field_may_be_called_mean(tmp_path):
    repo = zl.write({"mean": np.arange(5.0), "restore": np.ones(5)}, tmp_path / "r")
    both = pickle.loads(pickle.dumps(repo.stats(["mean", "restore"])))
    assert both["mean"].mean == repo.stats("mean")["mean"] == repo.stats(["mean"]).mean == 2
    assert repo.stats("restore")["restore"].mean == 1 and both.restore({"mean": np.zeros(1)})["mean"] == 2
    with pytest.raises(AttributeError, match=r"stats\['mean'\].std"):
        both.std  # noqa: B018


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("start", "dtype"), [(2**62 + 1, "i8"), (-(2**63), "i8"), (2**64 - 99, "u8"), (2**50, "f8"), (2**23, "f4")]
)
def test_a_small_spread_about_a_large_mean_is_exact(tmp_path, start, dtype, is_sparse):
    small = np.random.default_rng(0).integers(0, 9, (60, 2))
    values = (small.astype(object) + start).astype(dtype)
    repo = zl.write({"x": scipy.sparse.csr_array(values) if is_sparse else values}, tmp_path / "r")
    stats = repo.stats("x", keep=())
    assert stats.mean == float(start + Fraction(int(small.sum()), small.size)) and stats.max == values.max()
    np.testing.assert_allclose(stats.std, small.std(), rtol=1e-10)
    np.testing.assert_allclose(stats.standardise(values), (small - small.mean()) / small.std(), atol=1e-6)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_missing_and_infinite_values_are_left_out(tmp_path, is_sparse):
    x = np.tile([[0.0, 0.1, np.nan, 0], [4, 0.1, np.nan, 0]], (10, 1))
    x[[2, 3, 18, 19], 0] = np.inf, -np.inf, np.nan, np.nan
    repo = zl.write({"x": scipy.sparse.csr_array(x) if is_sparse else x}, tmp_path / "r")
    stats, pooled = repo.stats("x"), repo.stats("x", keep=())
    np.testing.assert_array_equal([stats.mean, stats.std], [[2, 0.1, np.nan, 0], [2, 0, np.nan, 0]])
    assert stats.nan_count.tolist() == [2, 0, 20, 0] and (stats.min[0], stats.max[0]) == (-np.inf, np.inf)
    np.testing.assert_allclose([pooled.mean, pooled.std], [x[np.isfinite(x)].mean(), x[np.isfinite(x)].std()])
    np.testing.assert_array_equal(stats.standardise(x[1:3]), [[1, 0, np.nan, 0], [np.inf, 0, np.nan, 0]])


def test_rows_that_are_erased_or_were_never_given_do_not_count(tmp_path):
    repo = zl.write({"x": np.arange(20)}, tmp_path / "r").add_fields({"score": [1, 2, 90]}, rows=[3, 4, 5])
    stats = repo.erase(rows=[5]).stats(["x", "score"])
    assert (stats["score"].mean, stats["score"].nan_count, stats["x"].rows) == (1.5, 17, 19)


def test_times(tmp_path):
    times = pd.Series(pd.date_range("2020-01-01", periods=30, freq="h", unit="s")).mask(
        lambda each: each.index % 4 == 0
    )
    stats = zl.write({"t": times.to_numpy()}, tmp_path / "r").stats("t")
    assert (stats.min, stats.max, stats.nan_count) == (times.min(), times.max(), 8)
    assert abs(stats.mean - times.mean().to_numpy()) <= np.timedelta64(1, "s")
    assert abs(stats.std - times.std(ddof=0).to_numpy()) <= np.timedelta64(1, "s")
    np.testing.assert_array_equal(stats.restore(stats.standardise(times.to_numpy("M8[ns]"))), times.to_numpy())


@pytest.mark.parametrize("shape", [(None, 2, 3), (2, None, 3), (2, 3, None)])
def test_ragged_fields_keep_any_axis_of_one_size(tmp_path, shape):
    rng, varying = np.random.default_rng(0), shape.index(None)
    rows = [rng.normal(5, 2, [size or length for size in shape]) for length in rng.integers(0, 5, 20)]
    repo, joined, axis = zl.write({"x": rows}, tmp_path / "r"), np.concatenate(rows, varying), shape.index(2)
    stats, others = repo.stats("x", keep=axis), tuple({0, 1, 2} - {axis})
    mean, std = joined.mean(others, keepdims=True), joined.std(others, keepdims=True)
    np.testing.assert_allclose([stats.mean, stats.std], [mean.ravel(), std.ravel()])
    (batch,) = repo.loader(shuffle=False, transform=stats.standardise)
    for row, found, restored in zip(rows, batch["x"], stats.restore(batch)["x"]):
        padding = [(0, wanted - size) for wanted, size in zip(found.shape, row.shape)]
        np.testing.assert_allclose([found, restored], [np.pad((row - mean) / std, padding), np.pad(row, padding)])
    with pytest.raises(zl.ZarrloaderError, match="differs from sample to sample"):
        repo.stats("x", keep=varying)


def test_images_by_channel_or_pooled(tmp_path):
    from PIL import Image

    pictures = [np.random.default_rng(size).integers(0, 256, (size, 5, 3), "u1") for size in (3, 4, 6)]
    (tmp_path / "raw").mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"raw/{number}.png")
    repo, pixels = zl.ingest(tmp_path / "raw", tmp_path / "r", workers=1), np.concatenate(pictures)
    np.testing.assert_allclose(repo.stats("image", keep="channel").std, pixels.std((0, 1)))
    np.testing.assert_allclose(repo.stats("image", keep=()).std, pixels.std())


# Standardising


@pytest.fixture(scope="module")
def standardised(stored):
    repo, data, rows = stored
    train = data.isel(time=rows).astype("f8")
    pooled = ["time", "lat", "lon"]
    return repo, repo.stats(["t2m", "z"], keep="level"), (data - train.mean(pooled)) / train.std(pooled)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def ways_to_standardise(repo, stats, **options):
    """Each returns a batch of every sample."""

    def batch(**function):
        return next(iter(repo.loader("all", 99, shuffle=False, **options, **function)))

    def of_copies(values, rng=None):
        return stats.standardise({key: each.copy() for key, each in values.items()})

    def of_dataset():
        samples = list(map(stats.standardise, repo.dataset("all", **options)))
        return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}

    def of_mix():
        loader = repo.loader("all", 99, shuffle=False, **options)
        return next(iter(zl.mix({"only": loader}, transform=of_copies)))

    def within_mix():
        loader = repo.loader("all", 99, shuffle=False, transform=of_copies, **options)
        return next(iter(zl.mix({"only": loader}, transform=dict)))

    return [
        lambda: batch(transform=pickle.loads(pickle.dumps(stats.standardise))),
        lambda: batch(sample_transform=stats.standardise),
        lambda: batch(augment=of_copies),
        lambda: stats.standardise(batch()),
        *(of_dataset, of_mix, within_mix),
    ]


def test_every_key_of_a_field_is_standardised(standardised):
    repo, stats, expected = standardised
    offsets = {"z": ("z", [-1, 0]), "target": ("z", [2])}
    for way in ways_to_standardise(repo, stats, offsets=offsets, features={"target": {"level": [850, 250]}}):
        batch = way()
        close(batch["z"][:, 1], expected.z[1:-2])
        close(batch["target"][:, 0], expected.z.sel(level=[850, 250])[3:])
        close(batch["t2m"], expected.t2m[1:-2])


def test_a_copy_of_a_batch_is_refused_rather_than_half_standardised(standardised):
    repo, stats, _ = standardised
    batch = next(iter(repo.loader(offsets={"z": ("z", [-1, 0]), "target": ("z", [2])})))
    with pytest.raises(zl.ZarrloaderError, match="'target' has the shape of z at some offsets"):
        stats.standardise({key: values.copy() for key, values in batch.items()})


def test_an_array_is_not_taken_for_that_of_another_key(standardised):
    repo, stats, expected = standardised
    features = {"a": {"level": [250, 500]}, "b": {"level": [850, 250]}}
    options = {"offsets": {"a": ("z", [0]), "b": ("z", [0])}, "features": features, "shuffle": False}
    (found,) = repo.loader("all", transform=lambda batch: stats["z"].standardise(batch["b"]), **options)
    close(found[:, 0], expected.z.sel(features["b"]))
    with pytest.raises(zl.ZarrloaderError, match="cannot tell which key"):
        list(repo.loader(transform=lambda batch: stats["z"].standardise(batch["b"] + 0), **options))


@pytest.mark.parametrize("levels", [LEVELS[::-1], 500])
def test_levels_that_a_shape_would_not_tell_are_refused(standardised, levels):
    repo, stats, expected = standardised
    features = {"z": {"level": levels}}
    for way in ways_to_standardise(repo, stats, features=features):
        with pytest.raises(zl.ZarrloaderError, match="250, 500, 850 along level.*give the same to repo.stats"):
            way()
    with pytest.raises(zl.ZarrloaderError, match="along level"):
        stats["z"].standardise(next(iter(repo.loader(batch_size=3, features=features)))["z"])
    for way in ways_to_standardise(repo, repo.stats(["t2m", "z"], keep="level", features=features), features=features):
        close(way()["z"], expected.z.sel(level=levels))


def test_nothing_is_passed_over_or_guessed(stored, standardised):
    (repo, data, _), stats, z = stored, standardised[1], stored[1].z.values
    of_one_level = repo.stats("z", keep=(), features={"level": [500]})
    for call, words in [
        (lambda: repo.loader(fields="z", transform=stats.standardise), "field 't2m', which the batch lacks"),
        (lambda: stats.restore({"z": z, "target": z}), r"stats\['t2m'\].restore"),
        (lambda: stats.standardise(z), "takes a dict"),
        (lambda: stats["z"].restore(z[:, :2]), "3 x 3 x 5"),
        (lambda: stats["z"].restore(z.transpose(0, 1, 3, 2)), "order of the axes"),
        (lambda: stats.standardise(data.sortby("level", ascending=False)), "850, 500, 250"),
        (lambda: stats["z"].standardise(data.z.transpose("time", "lat", "level", "lon")), "along level"),
        (lambda: repo.loader(transform=of_one_level.standardise), "are for 500 along level"),
    ]:
        with pytest.raises(zl.ZarrloaderError, match=words):
            call()


def test_the_function_of_a_map_knows_the_keys(tmp_path, standardised):
    _, stats, expected = standardised

    def function(batch):
        return {"next": stats["z"].standardise({"target": batch["target"][:, 0]})["target"]}

    repo = zl.write(weather(), tmp_path / "r").map(function, offsets={"target": ("z", [1])})
    close(repo.read(slice(0, 23), "next")["next"], expected.z[1:])


def test_worker_processes_know_the_keys(standardised):
    repo, stats, expected = standardised
    options = {"offsets": {"target": ("z", [0])}, "processes": 1, "transform": stats.standardise}
    with repo.loader("all", 99, shuffle=False, **options) as loader:
        close(next(iter(loader))["target"][:, 0], expected.z)


@pytest.mark.frameworks
def test_torch_keeps_its_gradients(stored, standardised):
    import torch

    z, stats, expected = stored[1].z.values, standardised[1]["z"], standardised[2].z.values
    output = torch.tensor(expected, dtype=torch.float32, requires_grad=True)
    restored = stats.restore(output)
    restored.sum().backward()
    np.testing.assert_allclose(restored.detach(), z, rtol=1e-6)
    np.testing.assert_allclose(output.grad[0, :, 0, 0], stats.std, rtol=1e-6)
    assert stats.restore(output.half()).isfinite().all()
    batch = stats.standardise({"z": torch.tensor(z[:2]), "_valid": torch.tensor([True, False])})
    close(batch["z"], [expected[0], 0 * expected[1]])


@pytest.mark.frameworks
def test_jax_can_compile_them(stored, standardised):
    import jax

    z, stats, expected = stored[1].z.values, standardised[1]["z"], standardised[2].z.values
    close(found := jax.jit(stats.standardise)(z), expected)
    assert isinstance(restored := stats.restore(found), jax.Array)
    np.testing.assert_allclose(restored, z, rtol=1e-6)
