"""where, limit, weights, sequence, features and dtype; and samples by number."""

import hashlib
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zarrloader as zl
from tests.loader.guarantees import check_ranks_and_resume, epoch_of
from tests.support import same_bits, small_ingest, small_write, write_parts
from zarrloader.order.rowset import RowSet
from zarrloader.order.weights import WeightedVisits, WeightTable

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")
ROWS = 900
NUMBERS = np.arange(ROWS)
DATA = {
    "x": np.random.default_rng(0).random((ROWS, 2, 4), "f4"),
    "station": np.array([f"s{number}" for number in NUMBERS // 130]),
    "flag": NUMBERS % 97 > 0,
    "w": NUMBERS % 3 * (1.0 + NUMBERS // 300),
}
TRAIN = ~np.isin(NUMBERS, [*range(200, 260), 500, 899])


@pytest.fixture(scope="module")
def stations(tmp_path_factory):
    repo = small_write(DATA, tmp_path_factory.mktemp("stations") / "r", 256, 4096)
    repo.split(window="12KB", lanes=4)
    repo.manifest().move(to="train", rows="0-899").move(to="test", rows="200-259").exclude(rows=[500, 899])
    return repo


def expected_samples(where=None, sequence=None, stride=1, series=None, **others):
    allowed = TRAIN & (DATA["flag"] if where else True)
    if sequence is None:
        return np.flatnonzero(allowed).tolist()
    samples, run = [], []
    for row in range(ROWS):
        goes_on = run and run[-1] == row - 1 and not (series and DATA[series][row] != DATA[series][row - 1])
        run = [*run, row] if goes_on and allowed[row] else [row] if allowed[row] else []
        if len(run) >= sequence and (len(run) - sequence) % stride == 0:
            samples.append(run[-sequence])
    return samples


@st.composite
def selections(draw):
    options = {
        "where": draw(st.sampled_from([None, "flag=true"])),
        "limit": draw(st.sampled_from([None, 25, 300, 5000])),
        "last": draw(st.sampled_from(["keep", "pad"])),
        "memory": draw(st.sampled_from([None, "40KB"])),
    }
    if draw(st.booleans()):
        options["sequence"] = draw(st.sampled_from([1, 3, 24]))
        options["stride"] = draw(st.sampled_from([1, 2, 30]))
        options["series"] = draw(st.sampled_from([None, "station"]))
    return options | draw(st.sampled_from([{}, {"shuffle": False}, {"weights": "w"}, {"balance": "station"}]))


@settings(max_examples=40)
@given(selections(), st.tuples(st.integers(1, 4), st.integers(1, 3)), st.sampled_from([5, 32]), st.integers(0, 9))
def test_the_guarantees_hold_for_every_selection(stations, options, worlds, batch_size, stop):
    def make(batch_size, rank, world_size):
        return stations.loader("train", batch_size, rank=rank, world_size=world_size, return_rows=True, **options)

    first, second = check_ranks_and_resume(make, worlds, batch_size, stop)
    expected = expected_samples(**options)
    assert len(first) == len(second) == min(len(expected), options["limit"] or ROWS) and set(first) <= set(expected)
    if "weights" in options:
        assert DATA["w"][first].all()
    elif "balance" not in options:
        assert len(set(first)) == len(first) and sorted(first) == sorted(second)
    for batch in make(batch_size, worlds[0] - 1, worlds[0]):
        rows = batch["_row"][batch["_row"] >= 0]
        rows = rows[:, None] + np.arange(options["sequence"]) if "sequence" in options else rows
        same_bits(batch["x"][: len(rows)], DATA["x"][rows])
        names = np.array(stations.categories("station"))[batch["station"][: len(rows)]]
        assert names.tolist() == DATA["station"][rows].tolist()


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({"weights": "w"}, "42bafa2fc070"),
        ({"limit": 50}, "282a1a94130d"),
        ({"sequence": 9, "stride": 2, "series": "station"}, "c8a39a1c73ad"),
    ],
)
def test_the_orders_never_change(stations, options, digest):
    rows = epoch_of(stations.loader("train", return_rows=True, **options))
    assert hashlib.sha256(str(rows).encode()).hexdigest()[:12] == digest


@given(
    st.lists(st.sampled_from([0, 0.01, 0.3, 1, 1, 7]), min_size=1, max_size=60).filter(any),
    st.sampled_from([1, 4, 100]),
)
@settings(max_examples=15)
def test_each_row_is_drawn_as_often_as_it_is_due(weights, block_rows):
    due = np.array(weights) * len(weights) / sum(weights)
    table = WeightTable(RowSet.from_ranges([(0, len(due))]), block_rows, np.array(weights, float))
    epochs = [WeightedVisits(table, f"{seed:x}") for seed in range(200)]
    draws = np.array([np.bincount(each.rows(np.arange(len(each.counts))), minlength=len(due)) for each in epochs])
    assert (draws.sum(axis=1) == len(due)).all() and (abs(draws - due) < 1).all()
    assert abs(draws.mean(axis=0) - due).max() < 0.15  # four standard errors


def test_light_rows_are_drawn_by_the_block():
    weights = np.where(np.arange(64_000) < 6400, 81.0, 1.0)  # a light row is due a ninth of a draw
    visits = WeightedVisits(WeightTable(RowSet.from_ranges([(0, 64_000)]), 64, weights), "1")
    light = visits.blocks >= 100
    assert abs(visits.counts[light].sum() - 6400) < 200 and light.sum() < 110


def test_weights_as_an_array_or_a_field_and_equal_ones(stations):
    by_field, by_array = (stations.loader("train", return_rows=True, weights=w) for w in ("w", DATA["w"] / 4))
    by_array.load_state_dict(by_field.state_dict())
    assert epoch_of(by_field) == epoch_of(pickle.loads(pickle.dumps(by_array)))
    assert Counter(epoch_of(stations.loader("train", return_rows=True, weights=[0.1] * ROWS))) == Counter(
        NUMBERS[TRAIN]
    )


@pytest.mark.parametrize(
    ("saved", "loaded", "words"),
    [
        ({"limit": 50}, {}, "with limit=50, and this loader has the whole split"),
        ({"sequence": 4}, {"sequence": 4, "stride": 2}, "stride=2"),
        ({"where": "flag=true"}, {"where": "w>1"}, "where=w>1"),
        ({"weights": "w"}, {}, "saved with weights"),
        ({"weights": "w"}, {"weights": "flag"}, "other weights"),
    ],
)
def test_a_state_of_other_samples_is_refused(stations, saved, loaded, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        stations.loader("train", **loaded).load_state_dict(stations.loader("train", **saved).state_dict())


def test_a_subset_resumes_on_its_version_after_an_append(tmp_path):
    repo = small_write(DATA, tmp_path / "r")
    options = {"where": "flag=true", "sequence": 3, "weights": "w", "return_rows": True}
    loader = repo.loader(batch_size=50, **options)
    whole = epoch_of(repo.loader(**options))
    next(iter(loader))
    resumed = small_write(DATA, tmp_path / "r", append=True).loader(**options)
    resumed.load_state_dict(loader.state_dict())
    assert epoch_of(resumed) == whole[50:]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": "w>99"}, "No row of 'train' meets"),
        ({"where": "station=s9"}, "matches no rows"),
        ({"where": TRAIN}, "add_fields"),
        ({"limit": 0.1}, "limit must be a whole number"),
        ({"series": "station"}, "need sequence"),
        ({"sequence": 131, "series": "station"}, "has 130 rows"),
        ({"weights": "station"}, "use balance"),
        ({"weights": np.ones(TRAIN.sum())}, "has 900 rows"),
        ({"weights": np.where(NUMBERS == 7, np.nan, 1)}, "row 7 has nan"),
        ({"weights": ~TRAIN}, "every row of 'train' has 0"),
        ({"weights": "w", "balance": "station"}, "one of them"),
        ({"weights": "w", "shuffle": False}, "shuffle=False"),
        ({"features": {"x": [0]}}, "one axis of columns"),
        ({"features": ["a"]}, "dict by field"),
        ({"dtype": {"y": "f4"}}, "not among the fields"),
        ({"dtype": {"x": "U3"}}, "type of numbers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(stations, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        stations.loader("train", **options)


def test_sequences_need_the_rows_as_their_sources_had_them(tmp_path):
    write_parts(tmp_path / "parts", 200)
    for number in range(30):
        (tmp_path / "each").mkdir(exist_ok=True)
        np.save(tmp_path / f"each/{number}.npy", np.full(3, number))
    for name, rows, options in (("parts", 200, {}), ("each", 30, {"sample_axis": "none"})):
        assert (
            len(small_ingest(tmp_path / name, tmp_path / f"{name}1", **options).dataset(sequence=4, series=False))
            == rows - 3
        )
        with pytest.raises(zl.ZarrloaderError, match="was shuffled"):
            small_ingest(tmp_path / name, tmp_path / f"{name}2", shuffle=True, **options).loader(sequence=4)
    with pytest.raises(zl.ZarrloaderError, match="was shuffled"):
        small_write(DATA, tmp_path / "written", shuffle=True).loader(sequence=4)


@pytest.mark.parametrize("memory", [None, "30KB"])
def test_series_that_alternate_give_sequences_of_their_own_rows(tmp_path, memory):
    present = np.random.default_rng(0).random(1500) < 0.97
    hour, station = (values[present] for values in np.divmod(np.arange(1500), 5))
    repo = small_write({"hour": hour, "station": station}, tmp_path / "r", 256)
    manifest = repo.split({"train": 0.8, "test": 0.2}, ordered=True, group="station", window="8KB").exclude(rows=[77])
    expected = {}
    for number in range(5):
        own = np.flatnonzero(station == number)
        samples = np.lib.stride_tricks.sliding_window_view(own, 6)
        expected |= {rows[0]: rows for rows in samples if np.isin(rows, manifest.rows("train")).all()}
    options = {"sequence": 6, "series": "station", "return_rows": True}

    def make(batch_size, rank, world_size):
        return repo.loader("train", batch_size, rank=rank, world_size=world_size, memory=memory, **options)

    assert sorted(check_ranks_and_resume(make, (2, 3), 32, 4)[0]) == sorted(expected)
    samples = [sample for batch in make(32, 0, 1) for sample in zip(batch["_row"], batch["hour"], batch["station"])]
    last = repo.dataset("train", **options)[-1]
    for first, hours, stations in [*samples, (last["_row"], last["hour"], last["station"])]:
        assert hours.tolist() == hour[expected[first]].tolist() and set(stations) == {station[first]}


def test_sequences_of_sparse_rows_and_text(built):
    repo, arrays = built
    options = {"fields": ["counts", "name"], "sequence": 2, "features": {"counts": [9, 3]}, "return_rows": True}
    options["series"] = False
    for batch in repo.loader(
        "train", 100, sample_transform=lambda sample, rng: sample, **options | {"fields": "counts"}
    ):
        same_bits(batch["counts"], arrays["counts"][batch["_row"][:, None] + [0, 1]][..., [9, 3]])
    for batch in repo.loader("train", 100, **options):
        assert batch["name"].tolist() == arrays["name"][batch["_row"][:, None] + [0, 1]].tolist()
    with pytest.raises(zl.ZarrloaderError, match="sparse=True"):
        repo.loader("train", sparse=True, **options)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 15), min_size=1, unique=True), st.booleans(), st.sampled_from(["keep", "pad"]))
def test_features_and_dtypes_of_dense_and_sparse_fields(built, columns, sparse, last):
    repo, arrays = built
    dtypes = {"x": "f8", "counts": "f4", "label": "i1"}
    options = {"features": {"x": columns, "counts": columns}, "dtype": dtypes, "sparse": sparse, "last": last}
    for batch in repo.loader("test", 100, return_rows=True, **options):
        rows = batch["_row"][batch["_row"] >= 0]
        assert batch["label"].dtype == "i1" and (not sparse or batch["counts"].has_canonical_format)
        for name, values in (("x", batch["x"]), ("counts", batch["counts"].toarray() if sparse else batch["counts"])):
            assert values.flags.c_contiguous
            same_bits(values[: len(rows)], arrays[name][rows][:, columns].astype(dtypes[name]))


def test_features_by_name_and_values_that_do_not_fit(tmp_path):
    repo = zl.write({"x": pd.DataFrame({"a": [1.5, 2], "b": [300.0, 4], "c": [5.0, 6]})}, tmp_path / "r")
    for features in (["c", "b"], np.array(["c", "b"]), pd.Index(["c", "b"]), [2, "b"], [-1, 1], slice(2, 0, -1)):
        assert repo.dataset(features={"x": features})[0]["x"].tolist() == [5, 300]
    assert repo.dataset(features={"x": np.array([True, False, True])})[1]["x"].tolist() == [2, 6]
    for features, words in (
        (["B"], "Did you mean 'b'"),
        (["a", 0], "more than once"),
        ([3], "0 to 2"),
        ([], "no column"),
    ):
        with pytest.raises(zl.ZarrloaderError, match=words):
            repo.loader(features={"x": features})
    for column, value in (("a", "1.5"), ("b", "300.0")):
        with pytest.raises(zl.ZarrloaderError, match=f"In x, the value {value} does not fit uint8"):
            list(repo.loader(features={"x": column}, dtype={"x": "u1"}))


def test_samples_by_number(built):
    repo, arrays = built
    assert repo[-1]["label"] == "class 5" and repo[np.int64(3)]["counts"].tolist() == arrays["counts"][3].tolist()
    same_bits(repo[10:20]["x"], arrays["x"][10:20])
    dataset = pickle.loads(pickle.dumps(repo.dataset("test")))
    (batch,) = repo.loader("test", 500)
    samples = dataset.__getitems__([5, -1, 5])
    assert len(dataset) == len(list(dataset)) == 240 and samples[0].keys() == batch.keys()
    for name, values in batch.items():
        same_bits(np.stack([sample[name] for sample in samples]), values[[5, -1, 5]])
    for beyond in (lambda: repo[1200], lambda: dataset[240]):
        with pytest.raises(IndexError):
            beyond()
    with pytest.raises(zl.ZarrloaderError, match="repo.read"):
        repo["x"]


def test_standardising_is_safe(tmp_path):
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(5, 3, 50), np.full(50, 0.1), np.full(50, np.nan)], axis=1).astype("f4")
    ragged = [rng.integers(9, size=(length, 2)) for length in rng.integers(1, 6, 50)]
    repo = zl.write({"x": x, "seconds": 1_700_000_000 + np.arange(50), "r": ragged}, tmp_path / "r")

    def batch_with(stats, **options):
        transform = pickle.loads(pickle.dumps(stats.standardise))
        return next(iter(repo.loader(batch_size=64, last="pad", shuffle=False, transform=transform, **options)))

    found = batch_with(repo.stats("x"))["x"]
    assert found.dtype == "f4" and not found[:, 1].any() and not found[50:].any() and np.isnan(found[:50, 2]).all()
    np.testing.assert_allclose(found[:50, 0], (x[:, 0] - x[:, 0].mean()) / x[:, 0].std(), atol=1e-5)
    same_bits(batch_with(repo.stats("x", features=[1, 0]), features={"x": [1, 0]})["x"], found[:, [1, 0]])
    seconds = batch_with(repo.stats("seconds"))["seconds"][:50]
    assert seconds.dtype == "f4" and len(set(seconds)) == 50
    for form in ("pad", "flat"):
        values = batch_with(repo.stats("r"), ragged=form, pad_multiple=16)["r"].reshape(-1, 2)
        np.testing.assert_allclose((values**2).sum(axis=0), sum(map(len, ragged)), rtol=1e-4)
    with pytest.raises(zl.ZarrloaderError, match="give the same to repo.stats"):
        batch_with(repo.stats("x"), features={"x": [2, 1, 0]})
