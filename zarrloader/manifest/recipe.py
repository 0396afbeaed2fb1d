"""The order's default settings, and the epochs that follow from them."""

from __future__ import annotations

from typing import Any

from zarrloader.manifest.model import Order, from_options
from zarrloader.sampling.order import EachBlockOnce, Spread, epoch_seed
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import parse_size

_WINDOW_BYTES = 256 << 20
#: Planning a window takes some tens of bytes a row, which would dwarf very small rows.
_WINDOW_ROWS = 1 << 21
_REMOTE_BLOCK_BYTES, _REMOTE_BLOCKS = 1 << 20, 512
_FEWEST_BLOCKS = 4


def choose_order(
    store: Store,
    base: Order | None = None,
    window: int | str | None = None,
    lanes: int | None = None,
    seed: int | None = None,
) -> Order:
    """``base``, or the defaults for this store, with the given settings changed."""
    settings: dict[str, Any] = base.plain() if base else {"algorithm": "spread-1", "seed": 0}
    if base is None or window is not None:
        row_bytes = max(1.0, sum(map(store.row_bytes, store.training_fields())))
        size = _WINDOW_BYTES if window is None else parse_size(window, "--window")
        block_rows = store.catalogue.chunk_rows
        if store.storage.remote:
            # A window that was asked for is kept, so its blocks shrink to stay many.
            target = _REMOTE_BLOCK_BYTES if window is None else min(_REMOTE_BLOCK_BYTES, size // 256)
            block_rows *= max(1, min(16, -int(-target // (block_rows * row_bytes))))
        blocks = int(size // (block_rows * row_bytes))
        if window is None:
            blocks = max(_FEWEST_BLOCKS, min(blocks, _WINDOW_ROWS // block_rows))
            if store.storage.remote:
                blocks = max(blocks, min(_REMOTE_BLOCKS, 4 * blocks, 4 * _WINDOW_ROWS // block_rows))
        blocks = max(1, blocks)
        # Neighbouring lanes share a block, and windows can be half full: this keeps the cost under a tenth.
        most = blocks if block_rows == 1 else blocks // 20
        fitting = next((count for count in (48, 24, 8, 4, 2) if count <= most), 1)
        settings |= {"block_rows": block_rows, "window_blocks": blocks, "lanes": fitting}
    changed = {"lanes": lanes, "seed": seed}
    return from_options(Order, settings | {key: value for key, value in changed.items() if value is not None})


def spread(order: Order, members: RowSet, split: str, epoch: int, seed: int | None = None) -> Spread:
    key = epoch_seed(order.seed if seed is None else seed, split, epoch)
    return Spread(EachBlockOnce(members, order.block_rows), key, order.window_blocks, order.lanes)
