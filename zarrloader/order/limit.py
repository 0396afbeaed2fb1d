"""A fixed choice of some rows, for a loader's ``limit``."""

from __future__ import annotations

import numpy as np

from zarrloader.order.randomness import derive, permutation, raw_keys
from zarrloader.order.rowset import RowSet

# The numbers below decide the choice, so they never change.
#: The fewer parts, the fewer blocks are read. The more, the closer a sorted store's classes come to their shares.
_FEWEST_PARTS, _MOST_PARTS = 1 << 10, 1 << 14
#: So few blocks cost nothing to read, and then every row has its chance.
_FEW_BLOCKS = 16
#: More blocks than the rows would fill give more of the store's variety: twice as many, or one in so many,
#: but no more than so many.
_BLOCKS_FOR_ONE, _VARIED_BLOCKS = 50, 256


def choose_from_all_over(members: RowSet, block_rows: int, limit: int, seed: str) -> RowSet:
    """``limit-2``: the members are cut into equal parts, and each part gives as many, from a stretch of about a block.

    Places are random within even bounds, since an even spacing could fall in step with classes that take turns.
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
    """``limit-1``, which states of formats 1 and 2 go on with."""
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
