"""Chooses the rows that a loader with ``limit`` keeps. The choice is the same in every epoch."""

from __future__ import annotations

import numpy as np

from zarrloader.order.randomness import derive, permutation, raw_keys
from zarrloader.order.rowset import RowSet

# The numbers below decide the choice, so they never change.
#: Fewer parts mean fewer blocks to read. More parts keep the class shares of a sorted store more exactly.
_FEWEST_PARTS, _MOST_PARTS = 1 << 10, 1 << 14
#: A split of at most this many blocks is cheap to read whole, so the choice is made among all its rows.
_FEW_BLOCKS = 16
#: For variety, `limit-1` takes more blocks than the rows would fill: twice as many, or one of every `_BLOCKS_FOR_ONE`
#: if that is more, but at most `_VARIED_BLOCKS`.
_BLOCKS_FOR_ONE, _VARIED_BLOCKS = 50, 256


def choose_from_all_over(members: RowSet, block_rows: int, limit: int, seed: str) -> RowSet:
    """The algorithm ``limit-2``: cut the members into equal parts, and take equally many rows from each part.

    A part's rows come from a range of about one block, which keeps reading cheap. Each row lies at a random place
    within its own interval, because even spacing could pick a single class from a store whose classes alternate.
    """
    if limit >= members.count:
        return members
    parts = min(limit, _MOST_PARTS, max(_FEWEST_PARTS, limit // block_rows))
    spare = members.count - limit
    chosen = np.zeros(members.count, bool)
    start = 0
    for part in range(parts):
        taken = limit * (part + 1) // parts - limit * part // parts
        size = taken + spare * (part + 1) // parts - spare * part // parts
        stretch = min(size, max(taken, block_rows))
        keys = (raw_keys(derive("limit-2", seed, part), taken + 1) >> np.uint64(1)).view(np.int64)
        edges = start + keys[-1] % (size - stretch + 1) + np.arange(taken + 1) * stretch // taken
        chosen[edges[:-1] + keys[:-1] % np.diff(edges)] = True
        start += size
    mask = members.mask(0, members.end)
    mask[mask.copy()] = chosen
    return RowSet.from_mask(mask)


def choose_from_few_blocks(members: RowSet, block_rows: int, limit: int, seed: str) -> RowSet:
    """The algorithm ``limit-1``: random rows of some evenly spaced blocks.

    Runs from states of formats 1 and 2 use it.
    """
    if limit >= members.count:
        return members
    counts = members.block_counts(block_rows)
    blocks = chosen = np.flatnonzero(counts)
    filled = -(-limit * len(blocks) // members.count)
    varied = max(2 * limit * len(blocks) // members.count, len(blocks) // _BLOCKS_FOR_ONE)
    wanted = max(filled, min(_VARIED_BLOCKS, varied))
    while len(blocks) > max(wanted, _FEW_BLOCKS):
        spaced = blocks[(2 * np.arange(wanted) + 1) * len(blocks) // (2 * wanted)]
        if counts[spaced].sum() >= limit:
            chosen = spaced
            break
        wanted += 1 + wanted // 16
    rows = members.rows_in(chosen, block_rows)
    mask = np.zeros(members.end, bool)
    mask[rows[permutation(derive("limit-1", seed), len(rows))[:limit]]] = True
    return RowSet.from_mask(mask)
