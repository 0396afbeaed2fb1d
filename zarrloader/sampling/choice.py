"""``limit-1``: a fixed choice of rows that lies in few blocks, from all over the store."""

from __future__ import annotations

import numpy as np

from zarrloader.sampling.keys import derive, permutation
from zarrloader.sampling.rowset import RowSet

ALGORITHM = "limit-1"
# The numbers below decide the choice, so they never change.
#: So few blocks cost nothing to read, and then every row has its chance.
_FEW_BLOCKS = 16
#: More blocks than the rows would fill give more of the store's variety: twice as many, or one in so many,
#: but no more than so many.
_BLOCKS_FOR_ONE, _VARIED_BLOCKS = 50, 256


def limited(members: RowSet, block_rows: int, limit: int, seed: str) -> RowSet:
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
    mask[rows[permutation(derive(ALGORITHM, seed), len(rows))[:limit]]] = True
    return RowSet.from_mask(mask)
