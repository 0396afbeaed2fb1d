"""Divides a loader's memory among cached rows, loads and finished batches.

It works from sizes alone, for ``ReadSetup``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import NamedTuple

DEFAULT_MEMORY = 512 << 20
#: The default for patches is smaller, because they are not read a whole window at a time.
MEMORY_FOR_PATCHES = 256 << 20

#: The size of a piece, over all fields. It is also the most memory that one batch keeps alive if the caller holds on to
#: it.
_PIECE_BYTES = 8 << 20
_FEWEST_PIECES = 32
#: Collating several batches as one group saves hand-offs of the GIL.
_MOST_BATCHES_IN_GROUP = 64
#: This many bytes of groups are collated ahead, to bridge the times in which the threads cannot get the GIL.
_READY_BYTES = 128 << 20
_MOST_READY_GROUPS = 16
#: Besides the groups that are ready, the consumer holds one group and may not have dropped the one before.
_GROUPS_WITH_CONSUMER = 2

#: The largest share of the memory for a cached split, for cached small fields, for rows that were expanded (made dense,
#: decoded or padded), and for requests to a bucket.
_CACHED_SPLIT_SHARE = 1 / 2
_CACHED_FIELDS_SHARE = 1 / 8
_EXPANDED_SHARE = 1 / 3
_REQUESTS_SHARE = 1 / 4
#: If windows need not be read whole, loads are sized so that this many fit the memory.
_FREE_LOADS = 4
#: Rows that are cached need to be copied only a little ahead.
_AHEAD_OF_CACHED_BYTES = 128 << 20
#: The bytes that planning takes for each row of a window, and the bytes of one row number.
_PLANNING_BYTES = 64
NUMBER_BYTES = 8
#: The further bytes that a sample of several rows takes while its rows are looked up.
ROW_FINDING_BYTES = 24
#: Planning a load may take this share of the memory. It matters for rows of a few bytes.
_PLANNING_SHARE = 1 / 16
#: Planning memory up to this size is not held against the budget, since the interpreter alone takes more.
_SLIGHT_PLANNING_BYTES = 32 << 20


class MemoryDemand(NamedTuple):
    """The sizes that decide how much memory one rank's pass needs."""

    batch_size: int
    #: The average bytes of a row as it is read, with sparse rows still sparse.
    row_bytes: float
    #: The same average before any append, which is what the manifest's windows were sized for.
    first_row_bytes: float
    #: The further bytes that a row takes once it is made dense, decoded or padded.
    expanded_bytes: int
    split_rows: int
    #: The rows that have to be read together so that no chunk is read twice. 0 if any number will do.
    window_rows: int
    #: Whether each batch is collated by itself, because that may be slow or may fail.
    batches_apart: bool
    threads: int
    #: Whether samples share rows. A window is then one piece, which is still in use while the next is read.
    shares_rows: bool = False


@dataclass(frozen=True)
class ReadBudget:
    """The sizes of loads, pieces and groups that keep a pass within its memory."""

    #: The memory that the pass will take: what was asked for, or more if the order cannot do with that.
    memory: int
    #: The memory for rows that are being read or are waiting for the consumer.
    ahead_bytes: int
    #: The number of rows in a load. It is None if each load must be a whole window.
    load_rows: int | None
    batches_in_group: int
    piece_rows: int
    #: How many pieces one window fills. It is 0 if windows need not be read whole.
    pieces_in_window: int
    #: How many groups are collated ahead of the consumer.
    ready_groups: int

    def load_sizes(self) -> Iterator[int] | None:
        """The row counts of successive loads, or None for whole windows.

        They start small, so that the first batch comes soon, and double until they are large enough to keep the threads
        busy.
        """
        most = self.load_rows
        return (
            None
            if most is None
            else accumulate(repeat(2), lambda size, by: min(by * size, most), initial=self.piece_rows)
        )


def default_memory(window_bytes: float) -> int:
    """Room for at least two windows, since one is read while the other is handed out."""
    return max(DEFAULT_MEMORY, int(2 * window_bytes))


def for_requests(memory: int | None, most: int) -> int:
    """The memory for bytes that are on their way from a bucket."""
    return most if memory is None else min(most, int(_REQUESTS_SHARE * memory))


def caches_split(memory: int, split_rows: int, row_bytes: float) -> bool:
    """Whether a split is small enough to stay in memory from epoch to epoch."""
    return split_rows * (row_bytes + NUMBER_BYTES) <= _CACHED_SPLIT_SHARE * memory


def window_fits_beside(memory: int, cached_rows: int, row_bytes: float, window_rows: int, window_bytes: float) -> bool:
    """Whether a copy of one window and its batches still fit the memory beside a cached split."""
    planning = window_rows * (_PLANNING_BYTES + ROW_FINDING_BYTES)
    batches = _EXPANDED_SHARE * memory / 2
    return cached_rows * (row_bytes + NUMBER_BYTES) + planning + window_bytes + batches <= memory


def fitting_fields(memory: int, sizes: Sequence[float]) -> int:
    """How many of the fields, smallest first, can be cached whole."""
    room = _CACHED_FIELDS_SHARE * min(memory, DEFAULT_MEMORY)
    for count, size in enumerate(sizes):
        room -= size
        if room < 0:
            return count
    return len(sizes)


def plan_budget(memory: int, demand: MemoryDemand, split_is_cached: bool, held_bytes: float) -> ReadBudget:
    """``held_bytes`` is the part of ``memory`` that caches and requests take already."""
    # A group is whole batches, and a piece is whole groups. Each is as large as fits `piece_bytes`.
    batch_bytes = max(1, math.ceil(demand.row_bytes * demand.batch_size))
    expanded_batch = demand.expanded_bytes * demand.batch_size
    piece_bytes = min(_PIECE_BYTES, memory // _FEWEST_PIECES)
    batches_in_pass = max(1, -(-demand.split_rows // demand.batch_size))

    most_in_group = 1 if demand.batches_apart else min(_MOST_BATCHES_IN_GROUP, batches_in_pass)
    batches_in_group = max(1, min(most_in_group, piece_bytes // (batch_bytes + expanded_batch)))
    groups_in_pass = -(-batches_in_pass // batches_in_group)
    most_planned_rows = int(_PLANNING_SHARE * max(memory, _SLIGHT_PLANNING_BYTES)) // _PLANNING_BYTES
    most_piece_rows = min(most_planned_rows, piece_bytes * demand.batch_size // batch_bytes)
    groups_in_piece = max(1, min(groups_in_pass, most_piece_rows // (demand.batch_size * batches_in_group)))
    piece_rows = demand.batch_size * batches_in_group * groups_in_piece
    one_piece = math.ceil(min(piece_rows, demand.split_rows) * demand.row_bytes)

    # Decide how many groups are collated ahead. Those whose rows are expanded take memory of their own.
    expanded_group = min(demand.batch_size * batches_in_group, demand.split_rows) * demand.expanded_bytes
    group_bytes = batch_bytes * batches_in_group + expanded_group
    ready_groups = max(demand.threads + 1, min(_MOST_READY_GROUPS, _READY_BYTES // group_bytes))
    if expanded_group:
        fitting = int(_EXPANDED_SHARE * memory / expanded_group)
        ready_groups = max(1, min(ready_groups, fitting - _GROUPS_WITH_CONSUMER))
    fixed = int(held_bytes) + expanded_group * (ready_groups + _GROUPS_WITH_CONSUMER)

    # The rest of the memory is for reading ahead, but that always gets at least what one window needs.
    window_rows = 0 if split_is_cached else demand.window_rows
    # The consumer still has a piece of one window when the next is read.
    window_bytes = int(window_rows * min(demand.row_bytes, demand.first_row_bytes))
    least_ahead = window_bytes + max(2 * one_piece, window_bytes * demand.shares_rows)
    planning = demand.window_rows * _PLANNING_BYTES
    ahead = max(least_ahead, memory - fixed - planning)
    if split_is_cached:
        ahead = max(least_ahead, min(ahead, _AHEAD_OF_CACHED_BYTES))
    pieces_in_load = max(1, min(ahead // _FREE_LOADS // max(1, one_piece), most_planned_rows // piece_rows))
    return ReadBudget(
        memory=max(memory, fixed + least_ahead + max(0, planning - _SLIGHT_PLANNING_BYTES)),
        ahead_bytes=ahead,
        load_rows=None if window_rows else pieces_in_load * piece_rows,
        batches_in_group=batches_in_group,
        piece_rows=piece_rows,
        pieces_in_window=min(window_rows // piece_rows, ahead // max(1, one_piece)),
        ready_groups=ready_groups,
    )
