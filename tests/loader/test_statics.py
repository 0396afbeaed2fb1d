"""Variables without a sample axis in batches, and what each framework makes of them and of offsets."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarrloader as zl
from tests.support import same_bits

HEIGHT = np.arange(12, dtype="f4").reshape(3, 4)
T = np.random.default_rng(0).standard_normal((42, 3, 4), "f4")
OFFSETS = {"past": ("t", ["-6h", "0h"]), "target": ("t", ["6h"])}


def write(path, height=HEIGHT):
    coordinates = {"time": pd.date_range("2019-01-01", periods=len(T), freq="6h"), "lat": [10.0, 20, 30]}
    variables = {"t": (("time", "lat", "lon"), T), "height": (("lat", "lon"), height)}
    return zl.write(xr.Dataset(variables, coordinates), path)


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return write(tmp_path_factory.mktemp("statics") / "repo")


def test_a_static_variable_comes_only_when_it_is_named(repo):
    assert list(next(iter(repo.loader()))) == ["t"]
    loader = repo.loader("all", 16, fields=["height", "t", "lat"], last="pad", dtype={"height": "float64"})
    for batch in loader:
        same_bits(batch["height"], HEIGHT.astype("f8"))
        assert batch["lat"].tolist() == [10, 20, 30]
        batch["height"] += 1  # the next batch has a copy of its own
    assert "height" in repr(loader)
    same_bits(repo.dataset(fields=["t", "height"])[5]["height"], HEIGHT)
    with pytest.raises(zl.ZarrloaderError, match="nothing that has rows"):
        repo.loader(fields="height")


@pytest.mark.parametrize("processes", [0, 1])
def test_a_transform_sees_it(repo, processes):
    options = {"transform": lambda batch: batch["t"] + batch["height"], "processes": processes}
    with repo.loader(fields=["t", "height"], shuffle=False, **options) as loader:
        same_bits(next(iter(loader)), T + HEIGHT)


def test_a_sample_transform_can_flip_it_with_each_sample(repo):
    def flip(sample, rng):
        return {key: values[:, ::-1] for key, values in sample.items()} if rng.random() < 0.5 else sample

    (batch,) = repo.loader(fields=["t", "height"], shuffle=False, sample_transform=flip)
    is_flipped = batch["t"][:, 0, 0] != T[:, 0, 0]
    assert 0 < is_flipped.sum() < len(T)
    same_bits(batch["height"], np.where(is_flipped[:, None, None], HEIGHT[:, ::-1], HEIGHT))


def test_a_mix_has_it_once(repo, tmp_path):
    def mix(other, fields=("t", "height"), **options):
        return zl.mix({"a": repo.loader(fields=["t", "height"]), "b": other.loader(fields=fields, **options)})

    (batch,) = mix(repo, transform=lambda batch: batch | {"t": 0 * batch["t"] + batch["height"]})
    same_bits(batch["height"], HEIGHT)
    assert (batch["t"][batch["_source"] == 1] == HEIGHT).all()
    with pytest.raises(zl.ZarrloaderError, match="changed 'height'"):
        list(mix(repo, transform=lambda batch: batch | {"height": -batch["height"]}))
    for other, fields in ((write(tmp_path, HEIGHT + 1), ["t", "height"]), (repo, ["t"])):
        with pytest.raises(zl.ZarrloaderError, match="do not have the same height"):
            mix(other, fields)


@pytest.fixture
def loader(repo):
    return repo.loader("all", 8, offsets=OFFSETS, fields=["height"], shuffle=False)


@pytest.mark.frameworks
@pytest.mark.parametrize("adapter", ["to_torch", "to_tf", "to_jax"])
def test_frameworks_get_the_same_batches(loader, adapter):
    expected = list(loader)
    for found, wanted in zip(getattr(loader, adapter)(), expected, strict=True):
        assert found.keys() == {"past", "target", "height"}
        for key in wanted:
            same_bits(np.asarray(found[key]), wanted[key])


@pytest.mark.frameworks
def test_jax_gives_it_whole_to_every_device(loader):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["batch"])
    batch = next(iter(loader.to_jax(jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch")))))
    assert [shard.data.shape for shard in batch["height"].addressable_shards] == [(3, 4)] * 4
    assert [shard.data.shape for shard in batch["past"].addressable_shards] == [(2, 2, 3, 4)] * 4


@pytest.mark.frameworks
def test_a_keras_input_has_it_for_each_sample(loader):
    import keras

    past, height = keras.Input((2, 3, 4)), keras.Input((3, 4))
    model = keras.Model([past, height], past[:, 1] + height)
    same_bits(model.predict(loader.to_keras(["past", "height"]), verbose=0), T[1:-1] + HEIGHT)
    (_, repeated), target = next(iter(loader.to_tf(["past", "height"], "target")))
    assert (repeated.shape, target.shape) == ((8, 3, 4), (8, 1, 3, 4))
