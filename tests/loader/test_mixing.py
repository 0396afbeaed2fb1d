"""Several loaders as one."""

import hashlib
import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import zarrloader as zl
from tests.loader.guarantees import check_ranks_and_resume, epoch_of, keys_of
from tests.support import flip, our_threads, same_bits, small_write
from tests.support.uneven import same_samples, sequences

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")


def data_of(rows, labels, dtype):
    x = np.random.default_rng(rows).random((rows, 8)).astype(dtype)
    return {"x": x, "label": pd.Categorical([labels[row * len(labels) // rows] for row in range(rows)])}


DATA = {"web": data_of(500, "abc", "f4"), "books": data_of(170, "cd", "f2"), "tiny": data_of(7, ["e", None], "f4")}


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixing")
    repos = {name: small_write(data, folder / name, 256, 4096) for name, data in DATA.items()}
    for repo in repos.values():
        repo.split(window="3KB", lanes=2)
    return repos


def mixed(repos, weights, batch_size=32, own=None, **options):
    """``weights`` may be names alone."""
    loaders = {name: repos[name].loader(return_rows=True, **own or {}) for name in weights}
    return zl.mix(loaders, weights if isinstance(weights, dict) else None, batch_size, **options)


def check_each_source_keeps_its_order(repos, names, keys, own=None):
    for number, name in enumerate(names):
        rows = [row for source, row in keys if source == number]
        alone = repos[name].loader(return_rows=True, **own or {})
        expected = []
        while len(expected) < len(rows):
            expected += epoch_of(alone)
        assert rows == expected[: len(rows)]


WEIGHTS = st.lists(st.sampled_from([0, 1e-4, 0.3, 0.7, 5]), min_size=1, max_size=3).filter(any)
OWN = [{}, {"memory": "9KB"}, {"shuffle": False}, {"limit": 60, "balance": "label"}, {"sequence": 3, "memory": "9KB"}]


@settings(max_examples=20)
@given(WEIGHTS, st.sampled_from(OWN), st.tuples(st.integers(1, 4), st.integers(1, 3)), st.booleans(), st.integers(0, 9))
def test_the_guarantees_hold_for_every_mix(repos, shares, own, worlds, pads, stop):
    weights = dict(zip(DATA, shares))

    def make(batch_size, rank, world_size):
        return mixed(repos, weights, batch_size, own, rank=rank, world_size=world_size, last="pad" if pads else "keep")

    first, second = check_ranks_and_resume(make, worlds, 29, stop)
    check_each_source_keeps_its_order(repos, weights, first + second, own)
    counts = np.bincount([source for source, _ in first + second], minlength=len(shares))
    assert abs(counts - 2 * len(first) * np.array(shares) / sum(shares)).max() <= 1
    loader = make(29, 0, worlds[0])
    texts = np.array([*loader.categories("label"), "nan"])
    for batch in loader:
        for place, (source, row) in enumerate(keys_of(batch)):
            data, rows = DATA[list(DATA)[source]], row + np.arange(3) if "sequence" in own else row
            same_bits(batch["x"][place], data["x"][rows].astype("f4"))
            assert np.all(texts[batch["label"][place]] == np.array(list(map(str, data["label"])))[rows])


def test_every_batch_of_every_rank_is_mixed_and_the_order_never_changes(repos):
    weights = {"web": 1, "books": 1}
    assert {batch["_source"].sum() for batch in mixed(repos, weights, last="drop")} == {16}
    assert all(4 < batch["_source"].sum() < 28 for batch in mixed(repos, weights, rank=1, world_size=2, last="drop"))
    keys = epoch_of(mixed(repos, {"web": 0.5, "books": 0.3, "tiny": 0.2}))
    assert hashlib.sha256(str(keys).encode()).hexdigest()[:12] == "6c8b82a1e1af"


@pytest.mark.parametrize("weights", [(1, 1), (9, 1)])
def test_rows_that_are_read_straight_into_many_pieces_of_the_mix(tmp_path, monkeypatch, weights):
    monkeypatch.setattr("zarrloader.reading.mix._MEMORY", 64 << 10)
    data = {name: np.arange(24_000).reshape(-1, 8) + 10**6 * number for number, name in enumerate("ab")}
    repos = {name: small_write({"x": x}, tmp_path / name, shard_bytes=1 << 20) for name, x in data.items()}
    for repo in repos.values():
        repo.split(window="30KB")
    for rank, world_size in ((0, 1), (1, 3)):
        loader = mixed(repos, dict(zip("ab", weights)), 10, {"memory": "80KB"}, rank=rank, world_size=world_size)
        for batch in [*loader, *loader]:
            same_bits(batch["x"], data["a"][batch["_row"]] + 10**6 * batch["_source"][:, None])


def test_without_weights_every_row_comes_once_an_epoch(repos, tmp_path):
    sizes = {"a": 140_001, "b": 61_234}  # several stretches
    repos = {name: zl.write({"x": np.arange(rows)}, tmp_path / name) for name, rows in sizes.items()}
    loader = mixed(repos, list(sizes), 5000)
    for _ in range(2):
        assert sorted(epoch_of(loader)) == [
            (number, row) for number, rows in enumerate(sizes.values()) for row in range(rows)
        ]
    seen = [key for batch in itertools.islice(loader, 15) for key in keys_of(batch)]
    assert all(np.array_equal(batch["x"], batch["_row"]) for batch in pickle.loads(pickle.dumps(loader)))
    resumed = mixed(repos, {"a": 1, "b": 0.2}, 5000)
    resumed.load_state_dict(loader.state_dict())
    seen += epoch_of(resumed)
    assert len(set(seen[:160_000])) == 160_000


@settings(max_examples=12)
@given(st.lists(st.tuples(WEIGHTS, st.integers(0, 30)), min_size=2, max_size=4))
def test_no_row_repeats_when_weights_change_and_sources_join(repos, runs):
    state, keys, count = None, [], 1
    for shares, batches in runs:
        count = max(count, len(shares))
        loader = mixed(repos, dict(zip(DATA, [*shares, 0.5, 0.5][:count])))
        if state:
            loader.load_state_dict(json.loads(state))
        stream = (batch for _ in itertools.count() for batch in loader)
        keys += [key for batch in itertools.islice(stream, batches) for key in keys_of(batch)]
        state = json.dumps(loader.state_dict(), sort_keys=True)
    check_each_source_keeps_its_order(repos, DATA, keys)
    loader.set_epoch(9)
    loader.set_epoch(0)  # before a source joined
    loader.load_state_dict(loader.state_dict())
    assert len(epoch_of(loader)) == sum(len(repos[name]) for name in list(DATA)[:count])


def test_codes_stay_as_they_were_after_an_append_and_with_a_new_source_in_front(repos, tmp_path):
    own = repos | {"web": small_write(DATA["web"], tmp_path / "web")}
    before = mixed(own, ["web", "books"])
    assert before.categories("label") == list("abcd")
    own["web"] = small_write(data_of(9, "z", "f4"), tmp_path / "web", append=True)
    after = mixed(own, ["tiny", "books", "web"])
    after.load_state_dict(json.loads(json.dumps(before.state_dict())))
    assert after.categories("label") == list("abcdez")
    after = pickle.loads(pickle.dumps(after))
    assert after.categories("label") == list("abcdez")
    for batch in after:
        books = batch["_source"] == 1
        assert (batch["label"][books] == 2 + (batch["_row"][books] >= 85)).all()
    with pytest.raises(zl.ZarrloaderError, match="weight 0"):
        mixed(own, ["web"]).load_state_dict(before.state_dict())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state["sources"]["web"], "not the state of a mix"),
        (lambda state: state | {"position": 10**6}, "out of range"),
        (lambda state: state | {"epoch": 2**62}, "out of range"),
        (lambda state: state | {"sources": []}, "damaged at sources"),
        (lambda state: state | {"sources": {"web": state["sources"]["books"], "books": {}}}, "'web': .*other data"),
    ],
)
def test_a_state_from_elsewhere_is_refused(repos, change, words):
    loader = mixed(repos, ["web", "books"])
    with pytest.raises(zl.ZarrloaderError, match=words):
        loader.load_state_dict(change(loader.state_dict()))


def test_sparse_ragged_and_text_fields_and_features_in_another_order(tmp_path):
    counts = [
        (np.random.default_rng(rows).random((rows, 30)) < 0.1).astype(dtype) for rows, dtype in ((60, "i2"), (41, "f4"))
    ]
    tokens = [sequences(60), sequences(41, dtype="u1", seed=1)]
    repos = [
        small_write(
            {"c": sparse.csr_array(c), "t": t, "name": [f"{len(t)}/{row}" for row in range(len(t))]},
            tmp_path / str(len(t)),
        )
        for c, t in zip(counts, tokens)
    ]
    columns = [[3, 1, 20], [0, 1, 2]]
    for options in ({"sparse": True}, {}):
        loaders = [
            repo.loader(fields=["c", "t", "name"], features={"c": own}, ragged="list", return_rows=True, **options)
            for repo, own in zip(repos, columns)
        ]
        for batch in zl.mix(dict(zip("ab", loaders)), batch_size=16):
            keys = keys_of(batch)
            found = batch["c"].toarray() if options else batch["c"]
            same_bits(found, np.array([counts[source][row, columns[source]] for source, row in keys], "f4"))
            same_samples(batch["t"], [tokens[source][row].astype("i4") for source, row in keys])
            assert batch["name"].tolist() == [f"{len(tokens[source])}/{row}" for source, row in keys]


def test_each_source_has_its_own_sample_transform_whatever_the_ranks(repos):
    def noise(**options):
        own = {"web": lambda sample, rng: sample | {"x": np.full(8, -1 - rng.random())}, "books": None}
        loaders = {name: repos[name].loader(return_rows=True, sample_transform=own[name]) for name in own}
        loader = zl.mix(loaders, batch_size=50, transform=lambda batch: batch | {"x": batch["x"][:, 0]}, **options)
        return {key: float(x) for batch in loader for key, x in zip(keys_of(batch), batch["x"])}

    alone = noise()
    assert alone == noise(rank=0, world_size=2, last="pad") | noise(rank=1, world_size=2, last="pad")
    assert all((x < 0) == (source == 0) for (source, _), x in alone.items())


@pytest.mark.parametrize(
    ("other", "options", "words"),
    [
        ({"x": np.zeros((9, 7), "f4")}, {}, r"shape of x \(8 and 7\)"),
        ({"x": np.zeros((9, 8), "i8")}, {}, "type of x"),
        ({"x": np.zeros((9, 8)), "label": np.arange(9)}, {}, r"what label holds \(category and number\)"),
        ({"y": np.zeros((9, 8))}, {}, "not all the others have"),
        ({"x": np.zeros((9, 8))}, {"last": "pad"}, "Give last to mix"),
        ({"x": [[1], [2, 3]]}, {"max_tokens": 9}, "Give max_tokens to mix"),
    ],
)
def test_loaders_that_do_not_go_together_are_refused(repos, tmp_path, other, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        zl.mix({"web": repos["web"].loader(), "other": zl.write(other, tmp_path / "r").loader(**options)})


def test_other_feature_names_and_bad_weights_are_refused(tmp_path):
    a, b = (
        zl.write({"x": pd.DataFrame({name: [ord(name)] for name in names})}, tmp_path / names) for names in ("pq", "qp")
    )
    with pytest.raises(zl.ZarrloaderError, match=r"features of x \(p and q\)"):
        zl.mix({"a": a.loader(), "b": b.loader()})
    loaders = {"a": a.loader(), "b": b.loader(features={"x": ["p", "q"]})}
    assert next(iter(zl.mix(loaders)))["x"].tolist() == [[ord("p"), ord("q")]] * 2
    for weights in ({"a": 1}, {"a": 1, "b": -1}, {"a": 0, "b": 0}, {"a": 1, "b": np.nan}, [1, 1]):
        with pytest.raises(zl.ZarrloaderError, match="weight"):
            zl.mix(loaders, weights)


def test_damage_in_a_source_is_an_error_and_no_thread_is_left(repos, tmp_path):
    small_write(DATA["books"], tmp_path / "r")
    flip(max((tmp_path / "r/x").rglob("*0"), key=lambda path: path.is_file()), 20)
    before = set(our_threads())
    with pytest.raises(zl.ZarrloaderError, match="checksum"):
        list(mixed(repos | {"books": zl.open(tmp_path / "r")}, ["web", "books"]))
    next(iter(mixed(repos, ["web", "books"])))
    assert set(our_threads()) <= before


def test_weighted_sequences_from_a_bucket_are_mixed_in_worker_processes(repos, gcs):
    remote = small_write(DATA["web"], "gs://bucket/web", 256, 4096)
    own = {"sequence": 3, "weights": np.arange(500) % 2, "features": {"x": [7, 0]}, "memory": "9KB", "processes": 1}
    with mixed({"near": repos["web"], "far": remote}, ["near", "far"], own=own, transform=dict) as loader:
        batches = list(loader)
    assert sum(batch["_source"].sum() for batch in batches) == 498
    for batch in batches:
        assert (batch["_row"] % 2).all()
        same_bits(batch["x"], DATA["web"]["x"][batch["_row"][:, None] + np.arange(3)][..., [7, 0]])
