"""Finds where to centre a patch under ``Patches(prefer=...)``.

Foreground means the values that are neither zero nor missing, such as the tumour in a mask. The store records how much
foreground each tile has, so about one tile is read for each patch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.order.patches import TILE, VALUE
from zarrloader.order.randomness import split_mix
from zarrloader.samples.patch_axes import PatchCut
from zarrloader.store.box_reader import BoxReader
from zarrloader.store.boxes import tile_grids
from zarrloader.store.store import Store
from zarrloader.store.tiles import choose_tile, is_foreground, stored_foreground

#: The foreground counts of recently used rows are cached, up to this many tiles in all.
_KEPT_TILES = 1 << 23
_VALUES_AT_ONCE = 1 << 22


class _Box(NamedTuple):
    """A box within one row, given by its first corner and its size."""

    row: int
    start: tuple[int, ...]
    size: tuple[int, ...]


class Foreground:
    """Draws places of foreground values in one field."""

    def __init__(self, store: Store, reader: BoxReader, cut: PatchCut) -> None:
        self._store, self._reader, self._cut = store, reader, cut
        # A store without tiles is searched as if it had them, so that both give the same patches.
        first_shapes = reader.shapes(np.arange(store.catalogue.history[0].rows))
        self.tile = reader.tile or choose_tile(first_shapes, reader.field.dtype.itemsize)
        self._begin()

    def _begin(self) -> None:
        tiles_in_row = self._reader.mean_values / math.prod(self.tile) if self.tile else _KEPT_TILES
        self._counts = lru_cache(max(1, int(_KEPT_TILES / max(1, tiles_in_row))))(self._read_counts)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_counts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def centres(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        """The indices of the patches whose rows have any foreground, and the coordinates of one such value for each."""
        keys = zip(rows.tolist(), split_mix(ids, TILE).tolist())
        waiting = {number: self._candidates(*each) for number, each in enumerate(keys)}
        found, value_keys, count = {}, split_mix(ids, VALUE).tolist(), 1
        while waiting:
            # The first box nearly always has foreground. Doubling the boxes in each round bounds the requests where it
            # has none.
            tried = {number: list(islice(boxes, count)) for number, boxes in waiting.items()}
            picks = self._picks(tried, value_keys)
            for number, boxes in tried.items():
                if box := next((box for box in boxes if (number, box) in picks), None):
                    found[number] = picks[number, box]
                if box or len(boxes) < count:
                    del waiting[number]
            count *= 2
        return np.array(list(found), np.int64), np.array(list(found.values()), np.int64)

    def _picks(self, tried: dict[int, list[_Box]], keys: list[int]) -> dict[tuple[int, _Box], Array]:
        """Read the boxes.

        For each patch and each of its boxes with foreground, give the coordinates of one such value.
        """
        patches_by_box: dict[_Box, list[int]] = {}
        for number, boxes in tried.items():
            for box in boxes:
                patches_by_box.setdefault(box, []).append(number)
        picks = {}
        for box, values in self._read(list(patches_by_box)):
            places = np.flatnonzero(is_foreground(values))
            for number in patches_by_box[box] if len(places) else ():
                picks[number, box] = np.add(box.start, np.unravel_index(places[keys[number] % len(places)], box.size))
        return picks

    def _read(self, boxes: list[_Box]) -> Iterator[tuple[_Box, Array]]:
        boxes = sorted(boxes)
        before = offsets_of([math.prod(box.size) for box in boxes])[:-1]
        for numbers in np.split(np.arange(len(boxes)), np.flatnonzero(np.diff(before // _VALUES_AT_ONCE)) + 1):
            if some := [boxes[number] for number in numbers]:
                rows, starts, sizes = map(np.array, zip(*some))
                wanted = self._reader.boxes(rows, starts, sizes)
                yield from zip(some, np.split(self._reader.read(rows, wanted), wanted.places[1:]))

    def _candidates(self, row: int, key: int) -> Iterator[_Box]:
        """Yield the boxes of a row that may have foreground. Each box is the part of one tile.

        The first is drawn in proportion to its expected foreground. Boxes in which the patch can be centred come first.
        For the others, the patch will be moved so that it lies within the row.
        """
        (shape,) = self._reader.shapes(np.array([row]))
        if not shape.all():
            return
        tile = np.array(self.tile or shape)
        counts = self._counts(row) if self.tile else np.ones([1] * len(shape), np.int64)
        for low, high in (self._possible_centres(shape), (np.zeros_like(shape), shape)):
            edges = (np.clip(np.arange(n + 1) * edge, *ends) for n, edge, *ends in zip(counts.shape, tile, low, high))
            weights = (counts * reduce(np.multiply.outer, map(np.diff, edges))).reshape(-1)
            if len(tiles := np.flatnonzero(weights)):
                running = np.cumsum(weights[tiles])
                for number in np.roll(tiles, -np.searchsorted(running, key % running[-1], "right")):
                    corner = np.unravel_index(number, counts.shape) * tile
                    start, stop = np.maximum(corner, low), np.minimum(corner + tile, high)
                    yield _Box(row, tuple(start.tolist()), tuple((stop - start).tolist()))

    def _possible_centres(self, shape: Array) -> tuple[Array, Array]:
        """The bounds of the region in which a patch can be centred without reaching over the row's edge."""
        low, high = np.zeros_like(shape), shape.copy()
        for axis in self._cut.columns:
            size = self._cut.field.shape[axis]
            if size // 2 < shape[axis]:  # otherwise the centre is padding wherever the patch lies
                low[axis], high[axis] = size // 2, max(shape[axis] - size, 0) + size // 2 + 1
        return low, high

    def _read_counts(self, row: int) -> Array:
        """The foreground values in each tile of a row, counted by the store or else by reading the row."""
        rows, tile = np.array([row]), np.array(self.tile)
        grid = tile_grids(self._reader.shapes(rows)[0], self.tile)
        if (stored := stored_foreground(self._store, self._reader.stored, row)) is not None:
            return stored.reshape(grid)
        padded = self._reader.read(rows, self._reader.boxes(rows, np.zeros_like(grid[None]), grid * tile))
        by_tile = is_foreground(padded).reshape(np.stack([grid, tile], axis=1).reshape(-1))
        return by_tile.sum(axis=tuple(range(1, by_tile.ndim, 2)), dtype=np.uint32)
