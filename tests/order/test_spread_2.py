"""The shuffle ``spread-2``, and epochs that are planned in groups of windows."""

import tracemalloc
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.order import documented
from tests.order.strategies import masks
from zarrloader.manifest.model import Order
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.order.balance import ClassTable
from zarrloader.order.epochs import lane_stride
from zarrloader.order.rowset import RowSet
from zarrloader.order.shuffle_score import mixing_score

limits = st.sampled_from([1, 3, 16, 2**19])


def planner(members, block_rows, window_blocks, lanes, algorithm="spread-2"):
    order = Order(algorithm=algorithm, seed=0, block_rows=block_rows, window_blocks=window_blocks, lanes=lanes)
    return EpochPlanner(order, members if isinstance(members, RowSet) else RowSet.from_mask(members), "train")


@contextmanager
def in_miniature(segment_limit):
    """A few hundred rows then go the ways of a very large store."""
    with (
        mock.patch("zarrloader.manifest.planner.MOST_SEGMENTS", segment_limit),
        mock.patch("zarrloader.order.segments._BLOCKS_AT_ONCE", 20),
        mock.patch("zarrloader.order.rowset._COUNTED_BLOCKS", 13),
        mock.patch("zarrloader.order.rowset._COUNTED_BYTES", 32),
    ):
        yield


@given(masks, st.integers(1, 17), st.integers(1, 30), st.integers(1, 12), st.integers(0, 3), limits)
def test_the_order_is_the_documented_permutation(mask, block_rows, window_blocks, lanes, epoch, limit):
    rows = np.flatnonzero(mask).tolist()
    with in_miniature(limit):
        order = planner(mask, block_rows, window_blocks, lanes).shuffled(epoch).rows().tolist()
        older = planner(mask, block_rows, window_blocks, lanes, "spread-1").shuffled(epoch).rows().tolist()
    assert order == documented.spread_2(rows, block_rows, window_blocks, lanes, epoch, limit)
    assert sorted(order) == rows
    assert older == documented.spread_1(rows, block_rows, window_blocks, lanes, epoch)


@given(masks, st.integers(1, 17), st.integers(1, 30), limits)
def test_every_position_is_found_in_its_window(mask, block_rows, window_blocks, limit):
    rows = np.flatnonzero(mask)
    with in_miniature(limit):
        plans = planner(mask, block_rows, window_blocks, 4)
        assert plans.blocks == len(set(rows // block_rows))
        assert plans.in_store_order().rows().tolist() == rows.tolist()
        for epoch in (plans.shuffled(0), plans.in_store_order()):
            assert (epoch.size, epoch.window_at(len(rows))) == (len(rows), epoch.windows)
            for position in range(0, len(rows), 7):
                number = epoch.window_at(position)
                assert position in range(*epoch.bounds(number))
                assert len(set(epoch.window(number) // block_rows)) <= window_blocks


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.integers(1, 16), st.integers(1, 20), limits)
def test_balance_draws_the_same_rows_on_both_orders(sizes, block_rows, window_blocks, limit):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    members = RowSet.from_mask(np.ones(len(labels), bool))
    table = ClassTable(members, block_rows, labels, len(sizes))
    with in_miniature(limit):
        older, newer = (
            planner(members, block_rows, window_blocks, 4, algorithm).balanced(table, 0, 0).rows()
            for algorithm in ("spread-1", "spread-2")
        )
    assert sorted(older) == sorted(newer)
    assert np.ptp(np.bincount(labels[newer], minlength=len(sizes))) <= 1


def test_golden_values():
    """Released algorithms never change. A failure here needs a new algorithm name, not new numbers."""
    assert [lane_stride(lanes) for lanes in (1, 2, 4, 8, 24, 48)] == [0, 1, 3, 5, 17, 29]
    assert planner(np.arange(15) % 5 > 0, 1, 8, 4).shuffled(0).rows().tolist() == [
        2,
        9,
        3,
        14,
        11,
        7,
        12,
        6,
        4,
        13,
        1,
        8,
    ]
    assert planner(np.arange(100_000) % 7 > 0, 16, 500, 24).shuffled(3).digest()[:16] == "045d3ca917703d2f"

    labels = np.arange(12) // 9
    table = ClassTable(RowSet.from_mask(labels >= 0), 1, labels, 2)
    assert planner(labels >= 0, 1, 8, 4).balanced(table, 0, 0).rows().tolist() == [
        9,
        11,
        0,
        10,
        8,
        2,
        10,
        9,
        5,
        11,
        1,
        6,
    ]


def test_golden_values_where_segments_begin():
    assert planner(np.ones(2**19, bool), 1, 1000, 48).shuffled(0).digest()[:16] == "ea44489746b0b99c"
    assert planner(np.ones(2**19 + 1, bool), 1, 1000, 48).shuffled(0).digest()[:16] == "e6fa8a733676900a"
    epoch = planner(np.arange(5_000_000) % 7 > 2, 2, 1000, 48).shuffled(1)
    assert (epoch.windows, epoch.digest()[:16]) == (1788, "d70dc7c33d226748")
    assert epoch.window(epoch.windows - 1)[:4].tolist() == [4859446, 342340, 606352, 2528257]


@pytest.mark.parametrize(("batch_size", "world"), [(16, 1), (32, 1), (64, 1), (8, 2), (32, 2), (32, 8)])
def test_batches_smaller_than_the_lane_count_mix_like_a_true_shuffle(batch_size, world):
    labels = np.arange(2048) * 20 // 2048
    plans = planner(labels >= 0, 1, 479, 48)
    orders = [plans.shuffled(epoch).rows()[::world] for epoch in range(10)]
    assert np.mean([mixing_score([labels[order]], np.bincount(labels), batch_size) for order in orders]) <= 1.02


@pytest.mark.parametrize("limit", [2048, 2**19])
@pytest.mark.parametrize("world", [2, 3, 8])
def test_sorted_classes_mix_and_ranks_together_read_little_more_than_one(world, limit):
    labels, mask = np.arange(400_000) // 20_000, np.random.default_rng(0).random(400_000) < 0.8
    with mock.patch("zarrloader.manifest.planner.MOST_SEGMENTS", limit):
        plans = planner(mask, 64, 1024, 48)
    order = plans.shuffled(0).rows()
    assert sum(len(np.unique(order[rank::world] // 64)) for rank in range(world)) <= 1.1 * plans.blocks
    assert mixing_score([labels[order]], np.bincount(labels[mask]), 256) <= 1.05


@pytest.mark.parametrize("gap", [False, True])
def test_planning_takes_less_than_a_byte_for_each_block(gap):
    blocks = 100_000_000
    bits = np.full(blocks // 8, 0b1110_1111, np.uint8)
    if gap:
        bits[100_001:-100_000] = 0
    members = RowSet(bits)
    tracemalloc.start()
    try:
        plans = planner(members, 1, 1000, 48)
        for plan in (plans.in_store_order, lambda: plans.shuffled(0)):
            epoch = plan()
            for position in (0, members.count // 2, members.count - 1):
                assert members.contains(epoch.window(epoch.window_at(position))).all()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < blocks
