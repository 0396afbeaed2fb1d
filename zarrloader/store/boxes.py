"""Describes boxes, which are rectangular parts of rows, and finds the chunks or tiles that each box touches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, expand_ranges
from zarrloader.kernel.plan import BoxTable, Ranges


class RowBoxes(NamedTuple):
    """Some boxes, and where to copy each.

    The first three members have a line for each box and a column for each axis.
    """

    starts: Array
    sizes: Array
    #: Each box is copied to the first corner of a C-contiguous array of this shape. ``places`` says where in the output
    #: each of those arrays begins, counted in values.
    target_shapes: Array
    places: Array

    @classmethod
    def of_whole_rows(cls, shapes: Array, places: Array) -> RowBoxes:
        return cls(np.zeros_like(shapes), shapes, shapes, places)


class TileGrids(NamedTuple):
    """For each box, the grid of chunks that its row is stored in. A grid's chunks are numbered in C order."""

    #: The shape of a chunk.
    tile: tuple[int, ...]
    first_chunks: Array
    #: How many chunks there are along each axis.
    grids: Array


def tile_grids(shapes: Array, tile: tuple[int, ...]) -> Array:
    """How many tiles rows of these shapes have along each axis."""
    return -(-shapes // np.array(tile, np.int64))


def in_chunks(boxes: RowBoxes, stored: TileGrids, value_bytes: int) -> Ranges:
    """Pair each box with every chunk that it overlaps, in the form that the kernel takes."""
    tile = np.array(stored.tile, np.int64)
    lowest = boxes.starts // tile
    counts = (boxes.starts + boxes.sizes - 1) // tile + 1 - lowest
    owners = np.flatnonzero(boxes.sizes.all(axis=1))
    numbers = np.zeros(len(owners), np.int64)
    for axis in range(len(tile)):
        along = counts[owners, axis]
        numbers = expand_ranges(numbers * stored.grids[owners, axis] + lowest[owners, axis], along)
        owners = owners.repeat(along)
    ascending, pairs = kernel.sort_with_places(numbers + stored.first_chunks[owners])

    in_bytes = np.append(np.ones(len(tile) - 1, np.int64), value_bytes)
    extents = (each * in_bytes for each in (boxes.starts, boxes.sizes, boxes.target_shapes))
    table = np.column_stack([stored.first_chunks, boxes.places * value_bytes, stored.grids, *extents])
    return Ranges(ascending, None, owners[pairs], BoxTable(tile * in_bytes, np.ascontiguousarray(table, np.int64)))
