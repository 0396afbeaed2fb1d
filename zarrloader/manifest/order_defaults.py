"""Chooses the block size, window size and lanes of a manifest's order, from the store's row size and location."""

from __future__ import annotations

import math
import shlex
from typing import Any

import numpy as np

from zarrloader.manifest.labels import LABEL_NAMES, likeliest_label, read_labels
from zarrloader.manifest.model import Order
from zarrloader.manifest.parsing import from_options
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.order.epochs import SPREAD_2
from zarrloader.order.rowset import RowSet
from zarrloader.order.shuffle_score import POOR_DRIFT, drift_score
from zarrloader.store.store import Store
from zarrloader.text import notice, parse_size

_WINDOW_BYTES = 256 << 20
#: The most rows in a window. Planning takes some tens of bytes for each row, which would dwarf very small rows.
_WINDOW_ROWS = 1 << 21
_FEWEST_BLOCKS = 4
_LONG_TEXT_BYTES = 512

#: Each block is one request to a bucket, so there a block joins chunks up to this size.
_REMOTE_BLOCK_BYTES = 1 << 20
_MOST_CHUNKS_IN_BLOCK = 16
#: Larger blocks mix worse, so on a bucket the default window grows towards `_REMOTE_BLOCKS` blocks, by at most this
#: factor.
_REMOTE_GROWTH = 4
_REMOTE_BLOCKS = 512
#: A window whose size the user gave cannot grow. Its blocks shrink instead, so that it has this many.
_BLOCKS_IN_ASKED_WINDOW = 256

#: Numbers that the usual world sizes divide, best first.
_LANE_COUNTS = (48, 24, 8, 4, 2)
#: Neighbouring lanes share a block, and windows can be half full. This many blocks for each lane keep the extra reads
#: under a tenth.
_BLOCKS_PER_LANE = 20

#: If the rows are sorted by class, each block is cut into the first of these numbers of parts that mixes well. A chunk
#: is then read once for each of its parts.
_PARTS_OF_A_BLOCK = (1, 2, 4, 8)
#: The score must pass by this margin, because a split of the store, or a later epoch, scores a little differently.
_DRIFT_MARGIN = 0.02
#: The labels of more rows than this would take too much memory to look at unasked.
_MOST_ROWS_SCORED = 1 << 27


def first_order(store: Store, url: str) -> Order:
    """The order of a new repository: the defaults, with smaller blocks if rows sorted by class would mix poorly.

    ``url`` is where the store will be once it is committed, for the advice that may be printed.
    """
    usual = choose_order(store)
    is_scored = usual.block_rows * usual.window_blocks < store.rows <= _MOST_ROWS_SCORED
    label = likeliest_label(store) if is_scored else None
    # Smaller blocks are slower, which is not worth it for a field that may only number patients or episodes.
    if label is None or label.lower() not in LABEL_NAMES:
        return usual
    labels, rows = read_labels(store, label), RowSet.from_mask(np.ones(store.rows, bool))
    sizes = labels.sizes(rows)
    for parts in (parts for parts in _PARTS_OF_A_BLOCK if usual.block_rows % parts == 0):
        block_rows, blocks = usual.block_rows // parts, usual.window_blocks * parts
        order = usual.model_copy(update={"block_rows": block_rows, "window_blocks": blocks})
        if drift_score(EpochPlanner(order, rows, "").shuffled(0), labels.codes, sizes) <= POOR_DRIFT - _DRIFT_MARGIN:
            if parts > 1:
                notice(
                    f"The rows are sorted by {label}, so they are read in blocks that are {parts} times smaller, to "
                    f"mix like a true shuffle. That is slower. For the usual speed, {shuffled_copy(url)}"
                )
            return order
    notice(
        f"The rows are sorted by {label}, and batches mix worse than a true shuffle. To mend that, {shuffled_copy(url)}"
    )
    return usual


def shuffled_copy(url: str) -> str:
    """The end of a sentence of advice, with the command that writes a shuffled copy of the store."""
    command = ["zarrloader", "ingest", url, "--to", f"{url.removesuffix('.zarr')}-shuffled.zarr", "--shuffle"]
    return f"write a copy in which each split is one shuffled run:\n  {shlex.join(command)}"


def choose_order(
    store: Store,
    base: Order | None = None,
    window: int | str | None = None,
    lanes: int | None = None,
    seed: int | None = None,
) -> Order:
    """``base``, or the defaults for this store, with the given settings changed."""
    settings: dict[str, Any] = base.plain() if base else {"algorithm": SPREAD_2, "seed": 0}
    if base is None or window is not None:
        asked_bytes = None if window is None else parse_size(window, "--window")
        settings |= _block_and_window_sizes(store, asked_bytes)
    if lanes is not None:
        settings["lanes"] = lanes
    if seed is not None:
        settings["seed"] = seed
    return from_options(Order, settings)


def training_row_bytes(store: Store) -> float:
    """The average bytes that a loader reads for a row by default, plus those of long texts.

    A loader gives texts only on request, but long ones are what such a store is read for.
    """
    texts = (store.row_bytes(field) for field in store.fields.values() if field.kind == "text")
    return sum(map(store.row_bytes, store.training_fields())) + sum(size for size in texts if size > _LONG_TEXT_BYTES)


def _block_and_window_sizes(store: Store, asked_bytes: int | None) -> dict[str, int]:
    """The order's block size, window size and lanes, for a window of ``asked_bytes`` or of the default size."""
    row_bytes = max(1.0, training_row_bytes(store))
    block_rows = _block_rows(store, row_bytes, asked_bytes)
    if asked_bytes is None:
        blocks = _default_window_blocks(store, block_rows, row_bytes)
    else:
        blocks = max(1, int(asked_bytes // (block_rows * row_bytes)))
    return {"block_rows": block_rows, "window_blocks": blocks, "lanes": _lanes(block_rows, blocks)}


def _block_rows(store: Store, row_bytes: float, asked_bytes: int | None) -> int:
    chunk_rows = store.catalogue.chunk_rows
    if not store.storage.remote:
        return chunk_rows
    block_bytes = _REMOTE_BLOCK_BYTES
    if asked_bytes is not None:
        block_bytes = min(block_bytes, asked_bytes // _BLOCKS_IN_ASKED_WINDOW)
    chunks = math.ceil(block_bytes / (chunk_rows * row_bytes))
    return chunk_rows * max(1, min(_MOST_CHUNKS_IN_BLOCK, chunks))


def _default_window_blocks(store: Store, block_rows: int, row_bytes: float) -> int:
    fitting = int(_WINDOW_BYTES // (block_rows * row_bytes))
    blocks = max(_FEWEST_BLOCKS, min(fitting, _WINDOW_ROWS // block_rows))
    if not store.storage.remote:
        return blocks
    grown = min(_REMOTE_BLOCKS, _REMOTE_GROWTH * blocks, _REMOTE_GROWTH * _WINDOW_ROWS // block_rows)
    return max(blocks, grown)


def _lanes(block_rows: int, window_blocks: int) -> int:
    # A block of one row is never shared.
    most = window_blocks if block_rows == 1 else window_blocks // _BLOCKS_PER_LANE
    return next((count for count in _LANE_COUNTS if count <= most), 1)
