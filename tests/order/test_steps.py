"""How an epoch's positions are cut into steps and shared among ranks."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from zarrloader.errors import UsageError
from zarrloader.order.epochs import StoreOrderEpoch
from zarrloader.order.rowset import RowSet
from zarrloader.order.steps import Steps
from zarrloader.order.visits import EachBlockOnce


def batches(steps, window_rows=7):
    """Of an epoch whose rows equal their positions."""
    epoch = StoreOrderEpoch(EachBlockOnce.of(RowSet.from_ranges([(0, steps.total)]), 1), window_rows)
    rows = [row for share in steps.own_rows_by_window(epoch) for row in share.tolist()]
    for position in range(steps.total + 1):
        assert steps.own_before(position) == np.searchsorted(rows, position)
    assert steps.edge(steps.count) == len(rows)
    return [rows[steps.edge(step) : steps.edge(step + 1)] for step in range(steps.count)]


@given(
    total=st.integers(1, 150),
    left=st.integers(0, 150),
    batch_size=st.integers(1, 9),
    world=st.integers(1, 6),
    last=st.sampled_from(["keep", "drop", "pad"]),
    window_rows=st.integers(1, 90),
)
def test_slices_share_out_the_same_steps_in_batches_of_the_same_sizes(
    total, left, batch_size, world, last, window_rows
):
    assume(total >= world or last != "keep")
    start = max(0, total - left)

    def by_step(sliced):
        ranks = [Steps(total, start, batch_size, rank, world, last, sliced) for rank in range(world)]
        return list(zip(*(batches(steps, window_rows) for steps in ranks), strict=True))

    seen = []
    for strided, sliced in zip(by_step(False), by_step(True), strict=True):
        assert all(row % world == rank for rank, batch in enumerate(strided) for row in batch)
        assert list(map(len, sliced)) == list(map(len, strided))
        rank_after_rank = [row for batch in sliced for row in batch]
        assert rank_after_rank == sorted(row for batch in strided for row in batch)
        seen += rank_after_rank
    assert seen == list(range(start, start + len(seen) if last == "drop" else total))


@pytest.mark.parametrize("sliced", [False, True])
def test_a_resume_with_fewer_rows_than_ranks_takes_one_step(sliced):
    ranks = [Steps(42, 40, 8, rank, 4, "keep", sliced) for rank in range(4)]
    assert [batches(steps) for steps in ranks] == [[[40]], [[41]], [[]], [[]]]
    assert {(steps.count, steps.empty_batches, steps.position(1)) for steps in ranks} == {(1, 2, 42)}


@pytest.mark.parametrize(("start", "last"), [(0, "keep"), (38, "keep"), (42, "keep"), (40, "pad"), (40, "drop")])
def test_no_other_pass_has_an_empty_batch(start, last):
    assert Steps(42, start, 8, 0, 4, last).empty_batches == 0


def test_a_split_with_fewer_rows_than_ranks_is_refused():
    with pytest.raises(UsageError, match='3 rows for 4 ranks.*last="pad"'):
        _ = Steps(3, 0, 8, 0, 4, "keep").count
