"""Decides whether a field's samples are cut into tiles, and chooses the shape of a tile.

A tile is a box of a large sample that is stored as a chunk of its own, so that a patch can be read without decoding the
whole sample. For each tile, the store also counts the foreground: the values that are neither zero nor missing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from zarrloader.arrays import Array
from zarrloader.store.bands import first_thick_axis
from zarrloader.store.boxes import tile_grids
from zarrloader.store.schema import Field
from zarrloader.store.store import Store
from zarrloader.store.tiled_reader import TiledReader

#: Smaller samples are quick enough to decode whole.
LEAST_SAMPLE_BYTES = 2 << 20
#: An axis of up to this size is taken to hold channels or levels, which patches seldom cut.
_SHORT = 16
#: A tile's edges along the long axes, for samples with one, two, and three or more of those. With the last, a patch of
#: 96 x 96 x 96 decodes 1.77 times its own bytes.
_EDGES = (16384,), (64, 128), (16, 16, 32)
#: Tiles are not made smaller than this, because each costs a checksum, a call of the codec and an entry in the index.
_LEAST_VALUES = 4096
_MOST_VALUES, _MOST_VALUES_WITH_ONE_LONG_AXIS = 32768, 16384
#: The writer has to hold a band: all values from a tile's first to its last, in C order. This limits a band's size.
_MOST_BAND_VALUES = 16 << 20
#: This limits the size of a shard's index, which is read whole. A dense sample is never split between shards.
_MOST_TILES_IN_SAMPLE = 1 << 20
_MOST_PADDED_SHARE = 2
#: Along an axis with more tiles than this, the padding of the last tile hardly matters.
_FEW_TILES = 4


def choose_tile(shapes: Array | Sequence[int], value_bytes: int) -> tuple[int, ...]:
    """The shape of a tile for rows of these shapes, or ``()`` if they are better left whole.

    The result for a given input must never change, unless the algorithm ``patches-1`` gets a new name.
    ``samples/foreground.py`` also searches fields that have no tiles by this shape, so another shape would move the
    patches of saved states. That covers the constants above and the functions below too.
    """
    shapes = np.atleast_2d(np.asarray(shapes, np.int64))
    shapes = shapes[shapes.all(axis=1)]
    values = int(shapes.prod(axis=1).sum())
    if not shapes.size or values * value_bytes < LEAST_SAMPLE_BYTES * len(shapes):
        return ()
    sizes: list[int] = shapes.max(axis=0).tolist()
    edges = _usual_edges(sizes)
    while _band_values(edges, sizes) > _MOST_BAND_VALUES:
        edges[first_thick_axis(edges)] //= 2
    _grow(edges, sizes)

    is_fixed = (shapes == sizes).all(axis=0)
    tile = tuple(
        _evened(edge, size) if fixed or size <= _FEW_TILES * edge else edge
        for edge, size, fixed in zip(edges, sizes, is_fixed)
    )
    # If the rows are thin along different axes, any tile would be mostly padding, so they get none.
    padded = int(tile_grids(shapes, tile).prod(axis=1).sum()) * math.prod(tile)
    return tile if padded <= _MOST_PADDED_SHARE * values else ()


def _usual_edges(sizes: list[int]) -> list[int]:
    long = [axis for axis, size in enumerate(sizes) if size > _SHORT]
    edges = list(sizes)
    if len(long) > 1:
        edges[: long[0]] = [1] * long[0]
    usual = (1,) * len(long) + _EDGES[min(len(long), len(_EDGES)) - 1]
    for axis, edge in zip(reversed(long), reversed(usual)):
        edges[axis] = min(edge, sizes[axis])
    while math.prod(edges) > (_MOST_VALUES if len(long) > 1 else _MOST_VALUES_WITH_ONE_LONG_AXIS):
        edges[edges.index(max(edges))] //= 2
    return edges


def _band_values(edges: list[int], sizes: list[int]) -> int:
    axis = first_thick_axis(edges)
    return edges[axis] * math.prod(sizes[axis + 1 :])


def _grow(edges: list[int], sizes: list[int]) -> None:
    """Keep doubling the shortest edge that can be doubled, until the tiles are neither too small nor too many."""

    def doubled(axis: int) -> list[int]:
        return [min(2 * edge, size) if at == axis else edge for at, (edge, size) in enumerate(zip(edges, sizes))]

    while math.prod(edges) <= max(_LEAST_VALUES, (math.prod(sizes) - 1) // _MOST_TILES_IN_SAMPLE):
        possible = [
            axis
            for axis in reversed(range(len(edges)))
            if edges[axis] < sizes[axis] and _band_values(doubled(axis), sizes) <= _MOST_BAND_VALUES
        ]
        if not possible:
            return
        edges[:] = doubled(min(possible, key=lambda axis: (edges[axis] == 1, edges[axis])))


def _evened(edge: int, size: int) -> int:
    """The shortest edge that covers ``size`` with the same number of tiles, which leaves the least padding."""
    return math.ceil(size / math.ceil(size / edge))


def is_foreground(values: Array) -> Array:
    """Which values are neither zero nor missing."""
    not_zero = values != np.zeros((), values.dtype)
    return not_zero & (values == values) if values.dtype.kind in "fcmM" else not_zero


def stored_foreground(store: Store, field: Field, row: int) -> Array | None:
    """For each tile of a row in C order, how many of its values are foreground. None if the field has no tiles."""
    reader = store.arrays[store.specs(field)[0].path]
    return reader.foreground(row) if isinstance(reader, TiledReader) else None
