"""Blending patches, without a store."""

import numpy as np
import pytest

from tests.results.stitching_model import grid, stitched
from zarrloader.arrays import whole_box
from zarrloader.results.mapping.blending import Covering, bands


def random_covering(rng, dtype):
    count = rng.integers(1, 5)
    shape = tuple(rng.integers(1, 6, count + rng.integers(3)).tolist())
    axes = tuple(rng.permutation(len(shape))[:count].tolist())
    size = np.take(shape, axes)
    sizes = rng.integers(1, size + 12 // count)
    origins = grid(sizes, size, rng.integers(1, size + 1))
    return Covering.of(sizes, origins, axes, shape, np.dtype(dtype)), sizes, origins, axes


def blended(covering, patches, box):
    return covering.blend(box, ((each, patches[each.patch][each.in_patch]) for each in covering.overlaps(box)))


def in_bands(covering, patches, most):
    runs = [blended(covering, patches, box).reshape(-1) for box in bands(whole_box(covering.shape), most)]
    assert max(map(len, runs)) <= most
    return np.concatenate(runs).reshape(covering.shape)


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "bool"])
def test_rows_are_those_of_plain_numpy_in_any_bands(dtype):
    rng = np.random.default_rng(0)
    for _ in range(25):
        covering, sizes, origins, axes = random_covering(rng, dtype)
        patches = (rng.random((len(origins), *covering.patch_shape)) * 4).round(dtype[0] == "f").astype(dtype)
        row = in_bands(covering, patches, 1 << 20)
        np.testing.assert_allclose(row, stitched(sizes, origins, patches, axes), rtol=1e-6)
        assert in_bands(covering, patches, row.size // 7 + 1).tobytes() == row.tobytes()
        patch = int(rng.integers(len(origins)))
        cell = covering.cell(patch)
        assert blended(covering, patches[: patch + 1], cell).tobytes() == row[cell].tobytes()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "i8", "M8[s]"])
def test_the_identity_keeps_every_bit(dtype):
    rng = np.random.default_rng(1)
    for _ in range(15):
        covering, _, origins, axes = random_covering(rng, dtype)
        shape = np.maximum(covering.shape, covering.patch_shape)
        padded = np.frombuffer(bytearray(rng.bytes(shape.prod() * covering.dtype.itemsize)), dtype).reshape(shape)
        for odd in (np.nan, np.inf, -np.inf, -0.0) if dtype[0] in "fc" else ():
            padded[rng.random(shape) < 0.1] = odd
        starts = np.zeros((len(origins), len(shape)), int)
        starts[:, axes] = origins
        patches = [padded[tuple(map(slice, start, start + covering.patch_shape))] for start in starts]
        assert in_bands(covering, patches, 1 << 20).tobytes() == padded[tuple(map(slice, covering.shape))].tobytes()
