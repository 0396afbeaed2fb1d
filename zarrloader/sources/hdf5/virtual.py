"""Reads an HDF5 virtual dataset, which is put together from selections of other datasets.

We assemble the values ourselves, because HDF5 would silently give fill values for a file that is missing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.dense import read_whole
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.hdf5.linked import reporting_as_error_of
from zarrloader.sources.protocol import Access, Data, RowReader, read_dense
from zarrloader.sources.values import byte_count

#: Up to this many of the other files stay open from one read to the next.
_MOST_OPEN = 32
#: About this much is read from one of the other datasets at a time.
_STEP_BYTES = 16 << 20


class AxisSelection(NamedTuple):
    """Some indices along one axis: ``blocks`` runs of ``block`` consecutive indices, which begin ``stride`` apart."""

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
        """The selected indices, from the one at position ``low`` among them up to the one at position ``high``."""
        number, within = np.divmod(np.arange(low, self.length if high is None else high), self.block)
        return self.start + number * self.stride + within

    def before(self, index: int) -> int:
        """How many of the selected indices are smaller than ``index``."""
        number, within = divmod(max(0, index - self.start), max(self.stride, self.block))
        return min(self.length, number * self.block + min(within, self.block))


Hyperslab = tuple[AxisSelection, ...]


def long_axes(selection: Hyperslab) -> list[int]:
    """The axes along which more than one index is selected."""
    return [axis for axis, stripes in enumerate(selection) if stripes.length > 1]


class VirtualMapping(NamedTuple):
    """Says that the selection ``taken`` of the array ``data`` fills the selection ``place`` of the virtual dataset.

    The two selections have the same shape, apart from axes of length 1.
    """

    source: Source
    data: Data
    taken: Hyperslab
    place: Hyperslab


class VirtualDataset(Data):
    def __init__(self, shape: tuple[int, ...], dtype: DType, fill: Array, mappings: Sequence[VirtualMapping]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.fill = fill
        self.mappings = mappings

    @property
    def holds_lock(self) -> bool:
        return any(mapping.data.holds_lock for mapping in self.mappings)

    def access(self, axis: int, remote: bool) -> Access:
        along = [(mapping.data, _source_axis(mapping, axis)) for mapping in self.mappings]
        costs = [data.access(own, remote) for data, own in along if own is not None]
        return max(costs, default=Access.RANDOM)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return _VirtualReader(file, self, axis)


def _source_axis(mapping: VirtualMapping, axis: int) -> int | None:
    """The mapped array's axis that runs along an axis of the virtual dataset, or None if it fills one index."""
    return dict(zip(long_axes(mapping.place), long_axes(mapping.taken))).get(axis)


class _OpenMapping(NamedTuple):
    file: OpenSource
    readers: dict[int, RowReader]


class _VirtualReader:
    def __init__(self, file: OpenSource, data: VirtualDataset, axis: int) -> None:
        self._file = file
        self._data = data
        self._axis = axis
        self._starts = np.array([mapping.place[axis].start for mapping in data.mappings], np.int64)
        self._stops = np.array([mapping.place[axis].stop for mapping in data.mappings], np.int64)
        self._open: dict[int, _OpenMapping] = {}
        file.cleanup.callback(self._close_all_but, ())

    def __call__(self, start: int, stop: int) -> Array:
        data, axis = self._data, self._axis
        out = np.full((*data.shape[:axis], stop - start, *data.shape[axis + 1 :]), data.fill, data.dtype)
        numbers = np.flatnonzero((self._starts < stop) & (self._stops > start)).tolist()
        self._close_all_but(numbers)
        for number in numbers:  # in order, since a later mapping covers an earlier one
            mapping = data.mappings[number]
            low, high = mapping.place[axis].before(start), mapping.place[axis].before(stop)
            if low == high:
                continue
            place = [stripes.indices() for stripes in mapping.place[:axis]]
            place.append(mapping.place[axis].indices(low, high) - start)
            place += [stripes.indices() for stripes in mapping.place[axis + 1 :]]
            values = self._read_mapped(number, low, high, sharing=min(len(numbers), _MOST_OPEN))
            out[_index(place)] = self._converted(values).reshape([len(indices) for indices in place])
        return np.moveaxis(out, axis, 0)

    def _close_all_but(self, numbers: Sequence[int]) -> None:
        for number in self._open.keys() - set(numbers):
            self._open.pop(number).file.close()

    def _read_mapped(self, number: int, low: int, high: int, sharing: int) -> Array:
        mapping = self._data.mappings[number]
        with reporting_as_error_of(self._file, mapping.source), ExitStack() as briefly:
            opened = self._open.get(number)
            if opened is None:
                opened = _OpenMapping(self._file.open_other(mapping.source, self._file.budget // sharing), {})
                if len(self._open) < _MOST_OPEN:
                    self._open[number] = opened
                else:
                    briefly.enter_context(closing(opened.file))
            with opened.file.reporting_damage():
                return _read_taken(opened, mapping, _source_axis(mapping, self._axis), low, high)

    def _converted(self, values: Array) -> Array:
        """Convert values to the virtual dataset's type, and refuse if an integer type cannot hold them."""
        out = values.astype(self._data.dtype, copy=False)
        if out.dtype != values.dtype and out.dtype.kind in "biu" and (out != values).any():
            raise self._file.unread(
                f"a virtual dataset of {out.dtype} cannot hold the {values.dtype} values of its parts. "
                "Ingest the files that hold those values"
            )
        return out


def _read_taken(opened: _OpenMapping, mapping: VirtualMapping, axis: int | None, low: int, high: int) -> Array:
    """Read a mapping's selection, from position ``low`` to ``high`` along ``axis``. Without an axis, read all of it."""
    data = mapping.data
    if not data.shape:
        return read_whole(opened.file, data)
    if axis is None:
        axis, low, high = 0, 0, mapping.taken[0].length
    if axis not in opened.readers:
        opened.readers[axis] = data.reader(opened.file, axis)
    rows = mapping.taken[axis].indices(low, high)
    within_row = [stripes.indices() for other, stripes in enumerate(mapping.taken) if other != axis]
    step = max(1, _STEP_BYTES * data.shape[axis] // byte_count(data.shape, data.dtype))

    parts = []
    while len(rows):
        now, rows = np.split(rows, [np.searchsorted(rows, rows[0] + step)])
        values = read_dense(opened.readers[axis], int(now[0]), int(now[-1]) + 1)
        parts.append(values[_index([now - now[0], *within_row])])
    return np.moveaxis(np.concatenate(parts), 0, axis)


def _index(indices: Sequence[Array]) -> tuple[slice | Array, ...]:
    """Make the NumPy index for every combination of some sorted indices.

    Slices are much faster, and are used if possible.
    """
    if all(along[-1] - along[0] + 1 == len(along) for along in indices):
        return tuple(slice(along[0], along[-1] + 1) for along in indices)
    return np.ix_(*indices)


def mapped_values(mappings: Sequence[VirtualMapping]) -> int:
    """The number of values that the mappings fill. A value that two of them fill is counted twice."""
    return sum(math.prod(stripes.length for stripes in mapping.place) for mapping in mappings)
