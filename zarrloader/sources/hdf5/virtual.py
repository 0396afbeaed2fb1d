"""A virtual dataset: boxes of other datasets, put together here because HDF5 fills in for a missing one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.linked import blaming
from zarrloader.sources.protocol import Access, Data, RowReader, read_dense
from zarrloader.sources.values import byte_count

#: Parts stay open from one read to the next, up to this many.
_MOST_OPEN = 32
#: The rows that are read from a part at a time.
_STEP_BYTES = 16 << 20


class Stripes(NamedTuple):
    """Along one axis, evenly spaced blocks of consecutive indices."""

    start: int
    stride: int
    blocks: int
    block: int

    @property
    def length(self) -> int:
        return self.blocks * self.block

    @property
    def stop(self) -> int:
        return self.start + (self.blocks - 1) * self.stride + self.block

    def indices(self, low: int = 0, high: int | None = None) -> Array:
        """Some of its indices, by their places among them."""
        number, within = np.divmod(np.arange(low, self.length if high is None else high), self.block)
        return self.start + number * self.stride + within

    def before(self, index: int) -> int:
        """How many of its indices are smaller."""
        number, within = divmod(max(0, index - self.start), max(self.stride, self.block))
        return min(self.length, number * self.block + min(within, self.block))


Selection = tuple[Stripes, ...]


def long_axes(selection: Selection) -> list[int]:
    return [axis for axis, stripes in enumerate(selection) if stripes.length > 1]


class Piece(NamedTuple):
    """Part of a dataset, and its place in the virtual one. The two have the same shape but for axes of length 1."""

    source: Source
    data: Data
    taken: Selection
    place: Selection


class Virtual(Data):
    def __init__(self, shape: tuple[int, ...], dtype: DType, fill: Array, pieces: Sequence[Piece]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.fill = fill
        self.pieces = pieces

    @property
    def serial(self) -> bool:
        return any(piece.data.serial for piece in self.pieces)

    def access(self, axis: int, remote: bool) -> Access:
        along = [(piece.data, _source_axis(piece, axis)) for piece in self.pieces]
        costs = [data.access(own, remote) for data, own in along if own is not None]
        return max(costs, default=Access.RANDOM)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return _VirtualReader(file, self, axis)


def _source_axis(piece: Piece, axis: int) -> int | None:
    """The piece's own axis that runs along a virtual one. None if it fills a single index of that."""
    return dict(zip(long_axes(piece.place), long_axes(piece.taken))).get(axis)


class _OpenPiece(NamedTuple):
    file: OpenSource
    readers: dict[int, RowReader]


class _VirtualReader:
    def __init__(self, file: OpenSource, data: Virtual, axis: int) -> None:
        self._file = file
        self._data = data
        self._axis = axis
        self._starts = np.array([piece.place[axis].start for piece in data.pieces], np.int64)
        self._stops = np.array([piece.place[axis].stop for piece in data.pieces], np.int64)
        self._open: dict[int, _OpenPiece] = {}
        file.cleanup.callback(self._close_all_but, ())

    def __call__(self, start: int, stop: int) -> Array:
        data, axis = self._data, self._axis
        out = np.full((*data.shape[:axis], stop - start, *data.shape[axis + 1 :]), data.fill, data.dtype)
        numbers = np.flatnonzero((self._starts < stop) & (self._stops > start)).tolist()
        self._close_all_but(numbers)
        for number in numbers:  # in order, since a later piece covers an earlier one
            piece = data.pieces[number]
            low, high = piece.place[axis].before(start), piece.place[axis].before(stop)
            if low == high:
                continue
            place = [stripes.indices() for stripes in piece.place[:axis]]
            place.append(piece.place[axis].indices(low, high) - start)
            place += [stripes.indices() for stripes in piece.place[axis + 1 :]]
            values = self._read_piece(number, low, high, sharing=min(len(numbers), _MOST_OPEN))
            out[_index(place)] = self._converted(values).reshape([len(indices) for indices in place])
        return np.moveaxis(out, axis, 0)

    def _close_all_but(self, numbers: Sequence[int]) -> None:
        for number in self._open.keys() - set(numbers):
            self._open.pop(number).file.close()

    def _read_piece(self, number: int, low: int, high: int, sharing: int) -> Array:
        piece = self._data.pieces[number]
        with blaming(self._file, piece.source), ExitStack() as briefly:
            opened = self._open.get(number)
            if opened is None:
                opened = _OpenPiece(self._file.open_other(piece.source, self._file.budget // sharing), {})
                if len(self._open) < _MOST_OPEN:
                    self._open[number] = opened
                else:
                    briefly.enter_context(closing(opened.file))
            with opened.file.explained():
                return _read_taken(opened, piece, _source_axis(piece, self._axis), low, high)

    def _converted(self, values: Array) -> Array:
        out = values.astype(self._data.dtype, copy=False)
        if out.dtype != values.dtype and out.dtype.kind in "biu" and (out != values).any():
            raise self._file.unread(
                f"a virtual dataset of {out.dtype} cannot hold the {values.dtype} values of its parts. Ingest those"
            )
        return out


def _read_taken(opened: _OpenPiece, piece: Piece, axis: int | None, low: int, high: int) -> Array:
    """What a piece takes, from ``low`` to ``high`` of its indices along ``axis``, or without an axis all of it."""
    data = piece.data
    if not data.shape:
        return read_whole(opened.file, data)
    if axis is None:
        axis, low, high = 0, 0, piece.taken[0].length
    if axis not in opened.readers:
        opened.readers[axis] = data.reader(opened.file, axis)
    rows = piece.taken[axis].indices(low, high)
    within_row = [stripes.indices() for other, stripes in enumerate(piece.taken) if other != axis]
    step = max(1, _STEP_BYTES * data.shape[axis] // byte_count(data.shape, data.dtype))

    parts = []
    while len(rows):
        now, rows = np.split(rows, [np.searchsorted(rows, rows[0] + step)])
        values = read_dense(opened.readers[axis], int(now[0]), int(now[-1]) + 1)
        parts.append(values[_index([now - now[0], *within_row])])
    return np.moveaxis(np.concatenate(parts), 0, axis)


def _index(indices: Sequence[Array]) -> tuple[slice | Array, ...]:
    """The product of sorted indices, as slices where that is possible, which is much faster."""
    if all(along[-1] - along[0] + 1 == len(along) for along in indices):
        return tuple(slice(along[0], along[-1] + 1) for along in indices)
    return np.ix_(*indices)


def mapped_values(pieces: Sequence[Piece]) -> int:
    return sum(math.prod(stripes.length for stripes in piece.place) for piece in pieces)
