"""``zl.write`` of arrays whose sizes come to differ only after some have been written."""

import numpy as np
import pytest
import scipy.sparse

import zarrloader as zl
from zarrloader.ingestion.objects import lookahead

SHAPES = [(4, 5, 7), (4, 5, 7), (4, 5, 9), (4, 5, 3), (4, 6, 2), (4, 5, 7)]


@pytest.fixture(autouse=True)
def _each_volume_fills_the_buffer(monkeypatch):
    monkeypatch.setattr(lookahead, "is_large", lambda size: True)


def volume(number, shape):
    return np.random.default_rng(number).integers(0, 999, shape, "int16")


def stream(shapes, first=0, as_batch=lambda one: [one]):
    for number, shape in enumerate(shapes, first):
        counts = scipy.sparse.csr_array(np.eye(40)[[number]])
        yield {"image": as_batch(volume(number, shape)), "n": [number], "site": ["ab"[number % 2]], "counts": counts}


def assert_holds(repo, shapes):
    stored = repo.read(slice(None))
    assert sorted(stored["n"]) == list(range(len(shapes)))
    for image, number, site in zip(stored["image"], stored["n"], stored["site"]):
        np.testing.assert_array_equal(image, volume(number, shapes[number]), strict=True)
        assert site == "ab"[number % 2]
    assert repo.verify() == []


@pytest.mark.parametrize("options", [{}, {"dtype": {"image": "ragged"}}, {"shuffle": True}])
def test_axes_may_turn_out_to_vary_late(tmp_path, options):
    for _ in range(2):
        repo = zl.write(stream(SHAPES), tmp_path / "r", **options)
    assert repo.fields["image"].shape == (4, None, None)
    assert_holds(repo, SHAPES)


def test_an_overwrite_and_appends_may_widen_too(tmp_path):
    zl.write({"x": [1]}, tmp_path / "r")
    zl.write(stream(SHAPES[:4]), tmp_path / "r", dtype={"image": "ragged"}, overwrite=True)
    before = zl.open(tmp_path / "r").split({"train": 0.5, "test": 0.5})
    more = [(4, 5, 1), (4, 2, 2), (3, 2, 2)]
    for _ in range(2):
        repo = zl.write(stream(more, first=4), tmp_path / "r", append=True)
    assert repo.fields["image"].shape == (None, None, None)
    assert_holds(repo, SHAPES[:4] + more)
    assert repo.to_xarray(manifest=before)["image"].values[2].shape == SHAPES[2]


def test_only_the_first_axis_varies_where_that_is_enough(tmp_path):
    shapes = [(4, 5, 7), (6, 5, 7)]
    assert zl.write(stream(shapes), tmp_path / "r", dtype={"image": "ragged"}).fields["image"].shape == (None, 5, 7)


def test_batches_of_different_widths_stop_with_the_call_to_make(tmp_path):
    with pytest.raises(zl.ZarrloaderError, match=r'Batch 2 .* dtype=\{"image": "ragged"\}'):
        zl.write(stream(SHAPES, as_batch=lambda one: one[None]), tmp_path / "r")
    assert not (tmp_path / "r").exists()
    repo = zl.write(stream(SHAPES, as_batch=lambda one: one[None]), tmp_path / "r", dtype={"image": "ragged"})
    assert_holds(repo, SHAPES)
