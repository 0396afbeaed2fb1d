"""Mixes and groups by length that keep each rank to its own blocks: ``mix-2`` and ``length-2``."""

import hashlib
import json
import pickle
from itertools import count, islice

import numpy as np
import pytest

import zarrloader as zl
from tests.loader.guarantees import check_ranks_and_resume, epoch_of, keys_of
from tests.support import small_write

pytestmark = pytest.mark.filterwarnings("ignore::zarrloader.ZarrloaderWarning")
SIZES = {"a": 20_011, "b": 9_000, "c": 5_003}
LENGTHS = {name: np.random.default_rng(rows).integers(1, 60, rows) for name, rows in SIZES.items()}
BLOCK_ROWS = 16


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    folder, repos = tmp_path_factory.mktemp("lanes"), {}
    for name, rows in SIZES.items():
        data = {"x": np.arange(rows).repeat(32).reshape(-1, 32), "tokens": [np.ones(n, "u1") for n in LENGTHS[name]]}
        repos[name] = repo = small_write(data, folder / name, 4096, 1 << 22)
        edited = {key: value for key, value in json.loads(repo.split(epochs=0).export()).items() if key != "splits"}
        repo.commit(edited | {"order": edited["order"] | {"block_rows": BLOCK_ROWS, "window_blocks": 200, "lanes": 8}})
    return repos


def mixed(repos, weights, batch_size=500, memory=None, **options):
    """``weights`` may be names alone."""
    loaders = {name: repos[name].loader(return_rows=True, memory=memory) for name in weights}
    return zl.mix(loaders, weights if isinstance(weights, dict) else None, batch_size, **options)


def as_mix_1(loader):
    state = {key: value for key, value in loader.state_dict().items() if key != "plan"}
    loader.load_state_dict(state | {"mix": "mix-1"})
    return loader


def blocks_for_each_block_of_rows(keys):
    return len({(source, row // BLOCK_ROWS) for source, row in keys}) / (len(keys) / BLOCK_ROWS)


@pytest.mark.parametrize("options", [{}, {"group_by_length": True}, {"group_by_length": True, "max_tokens": 2000}])
def test_one_of_eight_ranks_has_few_blocks_but_its_own(repos, options):
    ranks = {"rank": 5, "world_size": 8}
    assert blocks_for_each_block_of_rows(epoch_of(mixed(repos, "abc", **ranks, **options))) < 1.3
    alone = repos["a"].loader(return_rows=True, **ranks, **options)
    assert blocks_for_each_block_of_rows([(0, row) for row in epoch_of(alone)]) < 1.3


def test_a_state_of_mix_1_goes_on_with_each_source_in_its_own_order(repos):
    loader = as_mix_1(mixed(repos, "ab"))
    keys = epoch_of(loader)
    assert [row for source, row in keys if source == 1] == repos["b"].manifest().order("all", 0).tolist()
    assert loader.state_dict()["mix"] == "mix-1"
    assert blocks_for_each_block_of_rows(epoch_of(as_mix_1(mixed(repos, "ab", rank=5, world_size=8)))) > 4


@pytest.mark.parametrize(("options", "digest"), [({}, "6d9935401e4a"), ({"group_by_length": True}, "2ccb1da34414")])
def test_the_order_never_changes(repos, options, digest):
    loader = mixed(repos, {"a": 0.5, "b": 0.3, "c": 0.2}, **options)
    assert loader.state_dict()["mix"] == "mix-2"
    assert hashlib.sha256(str(epoch_of(loader)).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize("options", [{}, {"memory": "1MB"}, {"group_by_length": True, "memory": "1MB"}])
def test_every_row_comes_once_with_its_values_on_any_ranks(repos, options):
    def make(batch_size, rank, world_size):
        return mixed(repos, "bc", batch_size, rank=rank, world_size=world_size, **options)

    for keys in check_ranks_and_resume(make, (2, 3), 700, 3):
        assert sorted(keys) == [(number, row) for number, name in enumerate("bc") for row in range(SIZES[name])]
    assert all((batch["x"] == batch["_row"][:, None]).all() for batch in make(100, 1, 2))


def test_small_batches_of_every_rank_have_the_shares(repos):
    for ranks in ({}, {"rank": 3, "world_size": 8}):
        batches = list(mixed(repos, {"a": 3, "b": 1}, 32, last="drop", **ranks))[:-1]
        assert {int(batch["_source"].sum()) for batch in batches} <= {7, 8, 9}


def test_grouping_by_lanes_pads_about_as_little_as_sorting_whole_windows(repos):
    def padded_tokens(loader):
        return sum(batch["tokens"].size for batch in loader) / LENGTHS["a"].sum()

    assert padded_tokens(repos["a"].loader(batch_size=32, group_by_length=True)) < 1.15
    assert padded_tokens(mixed(repos, "a", 32, group_by_length=True)) < 1.15


@pytest.mark.parametrize("seed", range(8))
def test_no_row_repeats_or_is_lost_when_weights_change_and_sources_join(repos, seed):
    rng = np.random.default_rng(seed)
    options = {"group_by_length": bool(seed % 2)}
    state, keys, names = None, [], "c"

    def resumed_from(state):
        loader = mixed(repos, dict(reversed(weights.items())) if seed > 3 else weights, 333, **options)
        if state:
            loader.load_state_dict(json.loads(state))
        return pickle.loads(pickle.dumps(loader))

    for _ in range(6):
        names = "cba"[: len(names) + int(rng.random() < 0.4)]
        weights = dict(zip(names, [4, *rng.choice([0, 0.01, 1, 5], 2).tolist()]))
        loader = resumed_from(state)
        batches = islice((batch for _ in count() for batch in loader), int(rng.choice([0, 1, 2, 15, 42])))
        numbers = range(len(names))[:: -1 if seed > 3 else 1]
        keys += [(numbers[source], row) for batch in batches for source, row in keys_of(batch)]
        state = json.dumps(loader.state_dict(), sort_keys=True)
    keys += [(numbers[source], row) for source, row in epoch_of(resumed_from(state))]
    for number, name in enumerate(names):
        rows, size = [row for source, row in keys if source == number], SIZES[name]
        own = np.concatenate([repos[name].manifest().order("all", epoch) for epoch in range(len(rows) // size + 1)])
        assert sorted(rows) == sorted(own[: len(rows)])
        # A window that is sorted by length may have rows of two of a source's epochs.
        epochs = [] if seed % 2 else np.split(np.array(rows), range(size, len(rows), size))
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


def test_new_weights_hold_from_the_end_of_the_cycle_that_is_under_way(repos):
    before = mixed(repos, {"a": 1, "b": 1}, 100)
    next(iter(before))
    after = mixed(repos, {"a": 1, "b": 0}, 100)
    after.load_state_dict(before.state_dict())
    keys = epoch_of(after)
    assert keys[:284] == epoch_of(before)[100:384]
    assert {source for source, _ in keys[284:]} == {0}


@pytest.mark.parametrize("plan", [None, {"weights": []}, {"lanes": 0}, {"weights": [["a", 0], ["b", 0]]}])
def test_a_damaged_plan_is_refused(repos, plan):
    loader = mixed(repos, "ab")
    state = loader.state_dict()
    with pytest.raises(zl.ZarrloaderError, match="damaged at plan"):
        loader.load_state_dict(state | {"plan": plan and state["plan"] | plan})
