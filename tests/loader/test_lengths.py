"""Batches of samples that differ in size."""

import hashlib
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zarrloader as zl
from tests.support import rows_of, small_write
from tests.support.uneven import same_samples, sequences

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")
SAMPLES = sequences(403, (2,))


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    repo = small_write({"x": SAMPLES, "y": np.arange(403) // 150}, tmp_path_factory.mktemp("ragged") / "r", 512)
    repo.split({"train": 1}, window="40KB", lanes=4, replace=True)
    return repo


def unpacked(batch):
    x = batch["x"]
    if "x_offsets" in batch:
        assert not x[batch["x_offsets"][-1] :].any()
        return [x[start:stop] for start, stop in itertools.pairwise(batch["x_offsets"])]
    if "x_length" in batch:
        assert not any(row[length:].any() for row, length in zip(x, batch["x_length"]))
        return [row[:length] for row, length in zip(x, batch["x_length"])]
    return x


def tokens_in(batch):
    if isinstance(batch["x"], list):
        return sum(map(len, batch["x"]))
    return batch["x"].size // 2


@st.composite
def batchings(draw):
    form = draw(st.sampled_from(["pad", "flat", "list"]))
    return {
        "batch_size": draw(st.sampled_from([1, 7, 32, 500])),
        "ragged": form,
        "max_length": draw(st.sampled_from([None, 9])),
        "pad_multiple": 1 if form == "list" else draw(st.sampled_from([1, 8])),
        "group_by_length": draw(st.booleans()),
        "max_tokens": draw(st.sampled_from([None, 40, 150, 1000])),
        "shuffle": draw(st.booleans()),
        "last": draw(st.sampled_from(["keep", "pad", "drop"])),
        "return_rows": True,
    }


def ranks(repo, world, options):
    return [repo.loader("train", rank=rank, world_size=world, **options) for rank in range(world)]


def real_rows(batches):
    return [row for row in rows_of(batches) if row >= 0]


@given(batchings(), st.integers(1, 5))
def test_every_way_gives_each_row_once_in_as_many_steps_and_within_the_budget(ragged, options, world):
    loaders = ranks(ragged, world, options)
    (length,) = set(map(len, loaders))
    for _ in range(2):
        passes = [list(loader) if length else [] for loader in loaders]
        assert [len(batches) for batches in passes] == [length] * world
        batches = list(itertools.chain(*passes))
        rows = real_rows(batches)
        most_dropped = world * (1 if options["max_tokens"] else options["batch_size"]) - 1
        assert len(set(rows)) == len(rows) >= 403 - most_dropped * (options["last"] == "drop")
        for batch in batches:
            wanted = [SAMPLES[row][: options["max_length"] if row >= 0 else 0] for row in batch["_row"]]
            same_samples(unpacked(batch), wanted)
            assert tokens_in(batch) <= (options["max_tokens"] or np.inf)
            if options["ragged"] != "list":
                assert batch["x"].shape[-2] % options["pad_multiple"] == 0


@given(batchings(), st.integers(1, 4), st.integers(1, 4), st.floats(0, 0.99))
def test_every_way_resumes_exactly_on_another_world_size(ragged, options, before, after, share):
    options["last"] = options["last"].replace("drop", "keep")
    loaders = ranks(ragged, before, options)
    steps = int(share * len(loaders[0]))
    seen = [row for loader in loaders for row in real_rows(itertools.islice(loader, steps))]
    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
    assert len(state) < 1024
    passes = []
    for loader in ranks(ragged, after, options):
        loader.load_state_dict(json.loads(state))
        passes.append(list(loader))
    assert len(set(map(len, passes))) == 1
    assert sorted(seen + real_rows(itertools.chain(*passes))) == list(range(403))
    assert all(tokens_in(batch) <= (options["max_tokens"] or np.inf) for batch in itertools.chain(*passes))
    if before == after:
        unbroken = list(ranks(ragged, before, options)[0])[steps:]
        assert [batch["_row"].tolist() for batch in passes[0]] == [batch["_row"].tolist() for batch in unbroken]


FLAT_ON_A_RANK = {"max_tokens": 200, "group_by_length": True, "ragged": "flat", "world_size": 3, "rank": 1}


@pytest.mark.parametrize(
    ("options", "algorithm", "digest"),
    [
        ({"group_by_length": True}, "length-1", "aaa164b2a2e8"),
        ({"group_by_length": True}, "length-2", "0b1280c3967e"),
        ({"max_tokens": 200}, None, "019a383e3c7e"),
        (FLAT_ON_A_RANK, "length-1", "7183d3c43f05"),
        (FLAT_ON_A_RANK, "length-2", "fddcf95adc3e"),
    ],
)
def test_the_algorithms_are_pinned(ragged, options, algorithm, digest):
    loader = ragged.loader("train", 16, return_rows=True, **options)
    if algorithm:
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict()).replace("length-2", algorithm)))
        assert loader.state_dict()["group_by_length"].startswith(algorithm)
    planned = [list(map(int, rows)) for rows in loader.sampler]
    loader.set_epoch(0)
    assert [batch["_row"].tolist() for batch in loader] == planned
    assert hashlib.sha256(json.dumps(planned).encode()).hexdigest()[:12] == digest


def test_grouping_saves_padding_and_multiples_leave_few_shapes(tmp_path):
    repo = zl.write({"x": sequences(6000, longest=200)}, tmp_path / "r")

    def padding(**options):
        batches = list(repo.loader(batch_size=32, **options))
        return 1 - sum(batch["x_length"].sum() for batch in batches) / sum(batch["x"].size for batch in batches)

    assert padding(group_by_length=True) < 0.05 and padding() > 0.4
    loader = repo.loader(group_by_length=True, max_tokens=2048, pad_multiple=64, last="pad")
    assert {batch["x"].shape for batch in loader} == {(32, 64), (16, 128), (10, 192), (8, 256)}


def test_several_axes_vary(tmp_path):
    squares = [np.full((n, n + 1), n, "f4") for n in (2, 0, 3)]
    repo = zl.write({"x": squares}, tmp_path / "r")
    (padded,), (flat,) = (repo.loader(shuffle=False, ragged=form) for form in ("pad", "flat"))
    assert padded["x"].shape == (3, 3, 4) and padded["x"].sum(axis=(1, 2)).tolist() == [12, 0, 36]
    assert padded["x_shape"].tolist() == flat["x_shape"].tolist() == [[2, 3], [0, 1], [3, 4]]
    assert flat["x_offsets"].tolist() == [0, 6, 6, 18] and flat["x"].tolist() == [2] * 6 + [3] * 12


def test_balance_goes_with_grouping(ragged):
    batches = ragged.loader("train", 16, balance="y", group_by_length=True, max_tokens=300)
    counts = np.bincount(np.concatenate([batch["y"] for batch in batches]))
    assert counts.sum() == 403 and np.ptp(counts) <= 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_tokens": 30}, "max_length=30"),
        ({"fields": "y", "group_by_length": True}, "differ in length"),
        ({"ragged": "padded"}, "flat"),
        ({"ragged": "list", "pad_multiple": 8}, "pad_multiple"),
        ({"image_size": (8, 8)}, "encoded images"),
    ],
)
def test_options_that_cannot_work(ragged, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        len(ragged.loader("train", **options))


def test_a_state_is_refused_for_another_grouping(ragged):
    state = ragged.loader("train", group_by_length=True).state_dict()
    for options in ({}, {"group_by_length": True, "max_length": 5}):
        with pytest.raises(zl.ZarrloaderError, match="group_by_length"):
            ragged.loader("train", **options).load_state_dict(state)
