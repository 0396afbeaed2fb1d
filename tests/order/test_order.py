"""The properties of row sets, random keys, epochs and draws, tested without a store."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.order import documented
from tests.order.strategies import masks
from zarrloader.manifest.row_draws import quotas
from zarrloader.order.balance import BalancedVisits, ClassTable
from zarrloader.order.epochs import SPREAD_1, SpreadEpoch, StoreOrderEpoch, epoch_seed
from zarrloader.order.randomness import derive, permutation, scatter
from zarrloader.order.rowset import RowSet
from zarrloader.order.shuffle_score import mixing_score, shuffled_distance
from zarrloader.order.visits import EachBlockOnce


def spread(mask, block_rows, window_blocks, lanes, epoch=0):
    visits = EachBlockOnce.of(RowSet.from_mask(mask), block_rows)
    return SpreadEpoch.whole(visits, epoch_seed(SPREAD_1, 0, "train", epoch), window_blocks, lanes)


@given(masks, st.integers(1, 40), st.integers(1, 30), st.integers(1, 9), st.integers(0, 3))
def test_the_order_is_the_documented_permutation(mask, block_rows, window_blocks, lanes, epoch):
    rows = np.flatnonzero(mask).tolist()
    order = spread(mask, block_rows, window_blocks, lanes, epoch).rows().tolist()
    assert order == documented.spread_1(rows, block_rows, window_blocks, lanes, epoch)
    assert sorted(order) == rows
    assert StoreOrderEpoch(EachBlockOnce.of(RowSet.from_mask(mask), block_rows), window_blocks).rows().tolist() == rows


def balanced(labels, block_rows, window_blocks, seed="0"):
    table = ClassTable(RowSet.from_mask(np.ones(len(labels), bool)), block_rows, labels, int(labels.max()) + 1)
    return SpreadEpoch.whole(BalancedVisits(table, derive(seed)), derive(seed), window_blocks, 2)


def test_golden_values():
    """Released algorithms never change. A failure here needs a new algorithm name, not new numbers."""
    assert spread(np.arange(24) % 5 > 0, 2, 4, 2).rows().tolist() == [
        14,
        21,
        4,
        11,
        19,
        2,
        18,
        3,
        8,
        16,
        9,
        17,
        13,
        7,
        1,
        22,
        6,
        23,
        12,
    ]
    assert spread(np.arange(100_000) % 7 > 0, 16, 500, 24, 3).digest()[:16] == "c9d1656560a3ded4"
    assert permutation(derive("gold"), 8).tolist() == [4, 7, 3, 6, 1, 2, 5, 0]
    assert scatter(derive("gold"), np.arange(10), 10).tolist() == [5, 2, 7, 4, 9, 6, 3, 1, 0, 8]
    assert balanced(np.arange(16) // 13, 4, 2).rows().tolist() == [
        15,
        3,
        13,
        1,
        13,
        2,
        14,
        0,
        6,
        15,
        4,
        15,
        5,
        14,
        7,
        13,
    ]


@given(masks, st.integers(1, 20))
def test_row_sets(mask, block_rows):
    members, rows = RowSet.from_mask(mask), np.flatnonzero(mask)
    assert RowSet.from_ranges(members.ranges(1000)).digest == RowSet.from_mask(np.append(mask, [False] * 20)).digest
    assert members.block_counts(block_rows).tolist() == np.bincount(rows // block_rows).tolist()
    assert members.contains(np.arange(len(mask) + 30)).tolist() == [*mask, *[False] * 30]
    assert (members.count, members.end) == (len(rows), len(mask))


@given(masks, st.sampled_from([1, 2, 3, 8, 16, 24, 64, 72, 128, 640, 1001]), st.lists(st.integers(0, 90), max_size=20))
def test_the_rows_of_any_blocks(mask, block_rows, blocks):
    members, rows = RowSet.from_mask(mask), np.flatnonzero(mask)
    expected = [rows[rows // block_rows == block].tolist() for block in blocks]
    blocks = np.array(blocks, np.int64)
    assert members.rows_in(blocks, block_rows).tolist() == [row for block in expected for row in block]
    assert members.counts_in(blocks, block_rows).tolist() == [len(block) for block in expected]
    assert members.block_counts(block_rows).tolist() == np.bincount(rows // block_rows).tolist()


def test_scatter_is_an_even_permutation():
    for size in (1, 2, 3, 17, 1000, 4097):
        assert sorted(scatter(derive(size), np.arange(size), size)) == list(range(size))
    landed = scatter(derive("even"), np.tile(np.arange(5), 20_000), 5, np.repeat(np.arange(20_000), 5)).reshape(-1, 5)
    counts = np.unique(landed @ 5 ** np.arange(5), return_counts=True)[1]
    assert len(counts) == 120 and ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 200  # chi-squared, 119


@pytest.mark.parametrize("classes", [2, 20])
def test_sorted_classes_mix_like_a_true_shuffle(classes):
    rng, rows = np.random.default_rng(0), 1 << 20
    labels, mask = np.arange(rows) * classes // rows, rng.random(rows) < 0.8
    sizes = np.bincount(labels[mask])
    ours, chunked = (
        mixing_score([labels[spread(mask, 128, k, n).rows()]], sizes, 256) for k, n in ((1500, 48), (1, 1))
    )
    assert ours <= 1.1 and chunked > 5
    assert mixing_score([rng.permutation(labels[mask])], sizes, 256) == pytest.approx(1, abs=0.04)


def test_the_expected_distance_matches_a_simulation():
    sizes = np.array([1, 5, 30, 0, 64])
    draws = np.random.default_rng(0).multivariate_hypergeometric(sizes, 16, 200_000)
    assert shuffled_distance(sizes, 16) == pytest.approx(np.abs(draws / 16 - sizes / 100).sum(1).mean() / 2, rel=0.01)


@pytest.mark.parametrize("world", [2, 3, 8])
def test_ranks_together_read_little_more_than_one(world):
    epoch = spread(np.random.default_rng(0).random(400_000) < 0.8, 64, 1024, 48)
    order = epoch.rows()
    assert sum(len(np.unique(order[rank::world] // 64)) for rank in range(world)) <= 1.1 * len(epoch.blocks())


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.booleans(), st.integers(1, 32), st.integers(1, 20))
def test_balance_draws_classes_and_their_rows_equally(sizes, interleaved, block_rows, window_blocks):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.random.default_rng(0).permutation(labels) if interleaved else labels
    epoch = balanced(labels, block_rows, window_blocks)
    order = epoch.rows()
    assert len(order) == len(labels) and np.ptp(np.bincount(labels[order], minlength=len(sizes))) <= 1
    times = np.bincount(order, minlength=len(labels))
    assert all(np.ptp(times[labels == label]) <= 1 for label in range(len(sizes)))
    assert len(epoch.blocks()) <= 2 * -(-len(labels) // block_rows)


def test_balance_reaches_every_row_in_time():
    labels = np.arange(100) // 90
    assert len({row for seed in range(20) for row in balanced(labels, 1000, 4, str(seed)).rows()}) == 100


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_quotas_are_exact_in_total_and_within_one_for_each_class(sizes, weights):
    table, shares = quotas(np.array(sizes), weights, derive(0)), np.array(weights) / sum(weights)
    assert table.sum(axis=1).tolist() == sizes
    assert np.abs(table - np.outer(sizes, shares)).max() <= 1 + 1e-9
    assert table.sum(axis=0).tolist() == quotas(np.array([sum(sizes)]), weights, derive(0))[0].tolist()
    assert np.abs(table.sum(axis=0) - sum(sizes) * shares).max() < 1
