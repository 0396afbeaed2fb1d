"""The lengths that a loader groups rows and cuts steps by."""

from __future__ import annotations

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.loader.shaping import Shaping
from zarrloader.manifest.split_view import SplitView
from zarrloader.sampling.by_length import ALGORITHM
from zarrloader.sampling.keys import derive
from zarrloader.sampling.token_steps import TokenBudget
from zarrloader.store.sizes import length_slabs
from zarrloader.text import listing

_LONGEST = np.iinfo(np.int32).max


def read_lengths(split: SplitView, shaping: Shaping) -> Array:
    """By row number: the length of the longest of the measured fields, once it is cut to ``max_length``."""
    lengths = np.zeros(split.members.end, np.int32)
    for field in split.store.pick(shaping.measured):
        for rows, slab in length_slabs(split.store, field, 0, len(lengths)):
            lengths[rows] = np.maximum(lengths[rows], np.minimum(slab, min(_LONGEST, shaping.max_length or _LONGEST)))
    return lengths


def token_budget(shaping: Shaping, batch_size: int) -> TokenBudget:
    assert shaping.max_tokens is not None
    return TokenBudget(shaping.max_tokens, batch_size, shaping.ragged == "pad", shaping.pad_multiple)


def require_rows_to_fit(split: SplitView, lengths: Array, shaping: Shaping, budget: TokenBudget) -> None:
    if budget.longest_row == 0:
        raise UsageError(f"max_tokens={budget.tokens} is less than pad_multiple={budget.multiple}, so no row fits.")
    too_long = np.flatnonzero((lengths > budget.longest_row) & split.members.mask(0, len(lengths)))
    if len(too_long):
        row = too_long[lengths[too_long].argmax()]
        raise UsageError(
            f"Row {row:,} has the length {lengths[row]:,} in {listing(shaping.measured)}, which does not fit "
            f"max_tokens={budget.tokens:,}; {len(too_long):,} in all do not. Raise max_tokens, or cut long rows "
            f"with max_length={budget.longest_row}."
        )


def grouping_identity(split: SplitView, shaping: Shaping) -> str:
    """Equal for two loaders that group the same order in the same way."""
    store = split.store
    editions = [f"{name}@{store.edition(name)}" for name in sorted(shaping.measured) if name in store.fields]
    return f"{ALGORITHM}:{derive(shaping.max_length or 0, *editions)}"
