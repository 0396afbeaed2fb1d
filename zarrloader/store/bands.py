"""Cuts values that arrive in C order into tiles, for the writer.

A tile is complete only once its last value has arrived, so the writer must hold all values from a tile's first to its
last. Such a part of a row is called a band. In a volume with tiles of 16 x 16 x 32, a band is 16 whole slices. The
values of a band are consecutive in C order, and so are its tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, offsets_of, spans

#: Small bands are joined up to this many values. Large bands are cut into tiles in parts of this many values, which
#: stay in the CPU's cache.
_STEP_VALUES = 1 << 18
_TRIAL_BANDS, _TRIAL_TILES_IN_BAND = 5, 8


class TileBand(NamedTuple):
    #: The corner of the band within its row.
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    #: The numbers of the band's values and of its tiles, counted through all rows.
    values: range
    tiles: range


def first_thick_axis(tile: Sequence[int]) -> int:
    """The first axis along which a tile is longer than 1. Bands end along this axis and the axes before it."""
    return next((axis for axis, edge in enumerate(tile) if edge > 1), len(tile) - 1)


def bands_of(
    shapes: Iterable[Sequence[int]], tile: tuple[int, ...], value: int = 0, number: int = 0, least: int = _STEP_VALUES
) -> Iterator[TileBand]:
    """The bands of consecutive rows of these shapes.

    ``value`` and ``number`` are the numbers of the first row's first value and first tile. Thin bands are joined until
    they have about ``least`` values.
    """
    axis = first_thick_axis(tile)
    for shape in filter(all, shapes):
        inner = tuple(shape[axis + 1 :])
        step = tile[axis] * max(1, least // (tile[axis] * math.prod(inner)))
        for outer in np.ndindex(*shape[:axis]):
            for start, stop in spans(0, shape[axis], step):
                own = (*[1] * axis, stop - start, *inner)
                values = range(value, value := value + math.prod(own))
                tiles = range(number, number := number + math.prod(_grid(own, tile)))
                yield TileBand((*outer, start, *[0] * len(inner)), own, values, tiles)


def _grid(shape: Sequence[int], tile: tuple[int, ...]) -> list[int]:
    return [-(-size // edge) for size, edge in zip(shape, tile)]


class TileCutter:
    """Takes the values of some bands in flat arrays of any length, and gives their tiles. It holds at most one band."""

    def __init__(self, bands: Iterable[TileBand], tile: tuple[int, ...]) -> None:
        self._bands, self._tile = iter(bands), tile
        self._band = next(self._bands, None)
        self._held: Array | None = None
        self._count = 0

    def add(self, values: Array) -> Iterator[Array]:
        """Take more values, and yield the tiles that are now complete. Each yielded array has several tiles."""
        while len(values):
            assert self._band is not None, "there are more values than the rows have"
            size = len(self._band.values)
            part, values = values[: size - self._count], values[size - self._count :]
            if len(part) < size:
                if self._held is None:
                    self._held = np.empty(size, part.dtype)
                self._held[self._count : self._count + len(part)] = part
                self._count += len(part)
                if self._count < size:
                    return
                part, self._held, self._count = self._held, None, 0
            yield from _tiles_of(part.reshape(self._band.shape), self._tile)
            self._band = next(self._bands, None)


def _tiles_of(box: Array, tile: tuple[int, ...]) -> Iterator[Array]:
    """Cut a band into tiles, in C order. Tiles at the edges are padded with zeros."""
    grid = _grid(box.shape, tile)
    axis = next((axis for axis, count in enumerate(grid) if count > 1), None)
    if axis is not None and box.size > _STEP_VALUES:
        step = tile[axis] * max(1, grid[axis] * _STEP_VALUES // box.size)
        for start in range(0, box.shape[axis], step):
            yield from _tiles_of(box[(*[slice(None)] * axis, slice(start, start + step))], tile)
        return
    if (whole := tuple(count * edge for count, edge in zip(grid, tile))) != box.shape:
        padded = np.zeros(whole, box.dtype)
        padded[tuple(map(slice, box.shape))] = box
        box = padded
    # Axes of size 1 are left out, because NumPy limits the number of axes.
    split = [(is_edge, size) for pair in zip(grid, tile) for is_edge, size in enumerate(pair) if size > 1]
    grid_first = sorted(range(len(split)), key=lambda axis: split[axis][0])
    yield np.ascontiguousarray(box.reshape([size for _, size in split]).transpose(grid_first)).reshape(-1, *tile)


def trial_tiles(shapes: Array, tile: tuple[int, ...], read: Callable[[int, int], Iterable[Array]]) -> list[Array]:
    """A few tiles from all over some rows, to try codecs on.

    ``read`` gives a range of the rows' values as flat arrays.
    """
    firsts = offsets_of(shapes.prod(axis=1)).tolist()
    found = []
    for place in range(_TRIAL_BANDS):
        value = firsts[-1] * (2 * place + 1) // (2 * _TRIAL_BANDS)
        row = int(np.searchsorted(firsts, value, "right")) - 1
        band = next(each for each in bands_of([shapes[row].tolist()], tile, firsts[row]) if value in each.values)
        # The tiles are chosen at random, because evenly spaced ones might all lie at one side of the row.
        wanted = set(np.random.RandomState(place).permutation(len(band.tiles))[:_TRIAL_TILES_IN_BAND].tolist())
        cutter = TileCutter([band], tile)
        tiles = (each for run in read(band.values.start, band.values.stop) for cut in cutter.add(run) for each in cut)
        found += [each.copy() for number, each in enumerate(tiles) if number in wanted]
    return found
