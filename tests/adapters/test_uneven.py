import numpy as np
import pytest
import tensorflow as tf
import torch

import zarrloader as zl
from tests.support.uneven import encoded, picture, same_samples, sequences

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    data = {
        "x": sequences(50, (2,), "f4"),
        "ids": sequences(50, dtype="u2"),
        "image": [encoded(picture(n)) for n in range(50)],
    }
    return zl.write(data | {"y": np.arange(50)}, tmp_path_factory.mktemp("uneven") / "r")


@pytest.mark.parametrize("door", ["to_torch", "to_tf", "to_jax"])
@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (8, 8)},
        {"ragged": "flat", "pad_multiple": 16, "last": "pad"},
        {"max_tokens": 100, "group_by_length": True, "last": "pad", "pad_multiple": 8},
        {"sample_transform": lambda sample, rng: sample | {"x": sample["x"][::2]}, "last": "drop"},
    ],
)
def test_every_framework_gets_the_batches_of_numpy(uneven, door, options):
    expected = list(uneven.loader(batch_size=8, **options))
    found = list(getattr(uneven.loader(batch_size=8, **options), door)())
    assert len(found) == len(expected)
    for batch, wanted in zip(found, expected):
        assert batch.keys() == wanted.keys()
        for key, values in wanted.items():
            np.testing.assert_array_equal(np.asarray(batch[key]), values)


def test_lists_become_tensors_or_a_ragged_tensor(uneven):
    def first(door):
        return next(iter(getattr(uneven.loader(batch_size=8, ragged="list", shuffle=False), door)()))

    expected = uneven.read(range(8))
    for door in ("to_torch", "to_jax"):
        same_samples([np.asarray(each) for each in first(door)["x"]], expected["x"])
    assert torch.is_tensor(first("to_torch")["image"][0])
    batch = first("to_tf")
    assert isinstance(batch["x"], tf.RaggedTensor) and batch["x"].shape.as_list()[1:] == [None, 2]
    assert batch["image"].to_list() == [each.tolist() for each in expected["image"]]


def test_tf_data_knows_the_axes_that_do_not_vary(uneven):
    spec = uneven.loader(batch_size=8, image_size=(8, 6), last="drop").to_tf().element_spec
    assert (spec["x"].shape.as_list(), spec["image"].shape.as_list()) == ([8, None, 2], [8, 8, 6, 3])


@pytest.mark.parametrize("door", ["to_torch", "to_tf", "to_jax"])
def test_every_framework_gets_the_patches_of_numpy(uneven, door):
    options = {"batch_size": 8, "fields": ["image", "y"], "patch": (5, 4), "return_rows": True, "last": "pad"}
    expected, found = list(uneven.loader(**options)), list(getattr(uneven.loader(**options), door)())
    assert len(found) == len(expected)
    for batch, wanted in zip(found, expected):
        assert batch.keys() == {"image", "y", "_row", "_origin", "_valid"}
        for key, values in wanted.items():
            np.testing.assert_array_equal(np.asarray(batch[key]), values)
