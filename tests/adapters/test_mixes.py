"""A mix of sequences of chosen features, in each framework."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import zarrloader as zl

pytestmark = pytest.mark.frameworks


@pytest.fixture
def make(built):
    def mixed(weights=None, **options):
        options |= {"fields": ["counts", "label"], "features": {"counts": [5, 2]}, "dtype": {"counts": "f4"}}
        loaders = {
            name: built[0].loader(name, 50, sequence=2, series=False, return_rows=True, **options)
            for name in ("train", "test")
        }
        return zl.mix(loaders, weights)

    return mixed


def same_batches(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        assert all(np.array_equal(np.asarray(one[name]), other[name]) for name in other)


def test_every_framework_gets_the_same_batches(make):
    expected = list(make(last="pad"))
    assert expected[0]["counts"].shape == (50, 2, 2) and expected[-1]["_source"][-1] == -1
    for convert in (zl.Loader.to_torch, zl.Loader.to_tf, zl.Loader.to_jax):
        same_batches(convert(make(last="pad")), expected)
    for (x, source, _), batch in zip(make(last="pad").to_keras("counts", "_source"), expected, strict=True):
        assert np.array_equal(x, batch["counts"]) and np.array_equal(source, batch["_source"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_follow_a_state_with_other_weights(make):
    earlier, expected, dataset = make({"train": 1, "test": 3}), make(), make().to_torch()
    list(itertools.islice(earlier, 3))
    data = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    list(data)
    for each in (expected, dataset):
        each.load_state_dict(earlier.state_dict())
    same_batches([*data, *data], [*expected, *expected])


def test_a_dataset_serves_a_data_loader_with_its_own_sampler(built):
    repo, arrays = built
    batches = list(DataLoader(repo.dataset("test", return_rows=True), 64, shuffle=True))
    rows, counts = (torch.cat([batch[name] for batch in batches]).numpy() for name in ("_row", "counts"))
    assert sorted(rows) == repo.manifest().rows("test").tolist() and np.array_equal(counts, arrays["counts"][rows])
