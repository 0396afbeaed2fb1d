"""The kinds of ``Data`` that formats use for sparse matrices: ``CompressedSparse`` for CSR and CSC, and ``CooSparse``.

Both check the matrix, and give ``Csr`` rows along either axis within the memory budget.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.rows import Csr
from zarrloader.sources.dense import read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, read_dense
from zarrloader.sources.transpose import Entries, entries_in_budget, rows_from_entries

#: The longest axis of a sparse matrix, because indices are held as int32.
MOST_LENGTH = 2**31 - 1
#: How many entries of an ``indptr`` are in memory at a time while rows are read, and while it is checked.
_OFFSETS_AHEAD = 1 << 18
_OFFSETS_CHECKED = 1 << 20
#: A file may hold more values than its ``indptr`` uses. But this many more means that a 32-bit ``indptr`` has
#: overflowed.
_WRAPPED = 2**32

#: The axis that a compressed matrix's ``indptr`` runs along.
BY_ROW, BY_COLUMN = 0, 1


def canonical(data: Array, indices: Array, indptr: Array, width: int) -> Csr:
    """Make rows with sorted indices, repeated entries summed and no zeros, so that equal matrices are stored alike."""
    if not _rise_in_each_row(indices, indptr):
        rows = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
        keys = rows * width + indices
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        data = np.add.reduceat(data[order], firsts, dtype=data.dtype)
        indices = indices[order][firsts]
        indptr = np.searchsorted(firsts, indptr)
    return Csr(data, indices.astype(np.int32, copy=False), indptr, width).without_zeros()


def _rise_in_each_row(indices: Array, indptr: Array) -> bool:
    rising = indices[1:] > indices[:-1]
    row_starts = indptr[(indptr > 0) & (indptr < len(indices))]
    rising[row_starts - 1] = True  # a new row may start anywhere
    return bool(rising.all())


def _read_range(reader: RowReader, start: int, stop: int, like: Data) -> Array:
    """Do what ``read_dense`` does, but allow an empty range."""
    return read_dense(reader, start, stop) if stop > start else np.zeros(0, like.dtype)


def index_problem(indices: Array, length: int) -> str | None:
    """Say what is wrong with the indices along an axis of this length, or return None."""
    if not len(indices) or 0 <= indices.min() <= indices.max() < length:
        return None
    odd = indices.min() if indices.min() < 0 else indices.max()
    return f"it has an index outside its {length:,} rows or columns ({odd})"


def compressed_problem(indices: Array, indptr: Array, values: int, count: int, width: int) -> str | None:
    """Say what is wrong with a CSR or CSC matrix in memory, or return None.

    The matrix holds so many ``values``, in ``count`` rows (or columns, for CSC) of the length ``width``.
    """
    if len(indptr) != count + 1 or indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        return f"its indptr does not rise from 0 in {count + 1:,} entries"
    if indptr[-1] > min(values, len(indices)):
        return f"its indptr ends at {indptr[-1]:,}, but it holds {min(values, len(indices)):,} values"
    return index_problem(indices[: indptr[-1]], width)


def _checked(file: OpenSource, indices: Array, length: int) -> Array:
    if problem := index_problem(indices, length):
        raise file.damaged(f"a sparse matrix is not valid: {problem}")
    return indices.astype(np.int32, copy=False)


def _check_parts(file: OpenSource, shape: tuple[int, ...], values: Data, *indices: Data) -> None:
    is_matrix = len(shape) == 2 and all(0 <= length <= MOST_LENGTH for length in shape)
    parts_are_flat = all(len(part.shape) == 1 for part in (values, *indices))
    values_are_numbers = values.dtype.kind in "biufc"
    indices_are_integers = all(part.dtype.kind in "iu" for part in indices)
    if not (is_matrix and parts_are_flat and values_are_numbers and indices_are_integers):
        raise file.damaged("a sparse matrix has an impossible shape, or parts of the wrong type")


def _checked_end(file: OpenSource, indptr: Data) -> int:
    """Check that an ``indptr`` starts at 0 and never falls, and return its last entry."""
    reader = indptr.reader(file, 0)
    last = 0
    for start, stop in spans(0, indptr.shape[0], _OFFSETS_CHECKED):
        offsets = _read_range(reader, start, stop, indptr).astype(np.int64)
        falls = (np.diff(offsets, prepend=last) < 0).any()
        if falls or (start == 0 and offsets[0] != 0):
            raise file.damaged(
                "a sparse matrix's indptr does not rise from 0: it has overflowed or is damaged. "
                "Save it again with 64-bit indices"
            )
        last = int(offsets[-1])
    return last


class _IndptrReader:
    """Reads an ``indptr`` well ahead and keeps the result, so that a compressed stream never has to go back."""

    def __init__(self, file: OpenSource, indptr: Data) -> None:
        self._indptr = indptr
        self._reader = indptr.reader(file, 0)
        self._first = 0
        self._held = np.zeros(0, np.int64)

    def __call__(self, start: int, stop: int) -> Array:
        """Return the bounds of the rows from ``start`` on. They cover at least one row, and none from ``stop`` on."""
        last = self._first + len(self._held) - 1
        if not self._first <= start < last:
            # The last bound that was read is the first of the next row.
            known = self._held[-1:] if start == last else self._held[:0]
            end = min(self._indptr.shape[0], start + _OFFSETS_AHEAD)
            more = _read_range(self._reader, start + len(known), end, self._indptr)
            self._first = start
            self._held = np.concatenate([known, more.astype(np.int64)])
        return self._held[start - self._first : stop - self._first + 1]


class CompressedSparse(Data):
    """A CSR matrix if ``major`` is ``BY_ROW``, or a CSC matrix if it is ``BY_COLUMN``."""

    def __init__(
        self, file: OpenSource, shape: tuple[int, ...], major: int, values: Data, indices: Data, indptr: Data
    ) -> None:
        _check_parts(file, shape, values, indices, indptr)
        self.shape = shape
        self.dtype = values.dtype
        self.major = major
        self.values = values
        self.indices = indices
        self.indptr = indptr
        if indptr.shape[0] != shape[major] + 1:
            raise file.damaged(f"a sparse matrix's indptr has {indptr.shape[0]:,} entries for {shape[major]:,} rows")
        last = _checked_end(file, indptr)
        self.nonzeros = last
        held = min(values.shape[0], indices.shape[0])
        if last > held or held - last >= _WRAPPED:
            raise file.damaged(f"a sparse matrix's indptr ends at {last:,}, but it holds {held:,} values")

    @property
    def holds_lock(self) -> bool:
        return self.values.holds_lock

    def stored_fraction(self) -> float:
        return self.values.stored_fraction()

    def access(self, axis: int, remote: bool) -> Access:
        if axis != self.major:
            return Access.WHOLE
        return max(part.access(0, remote) for part in (self.values, self.indices, self.indptr))

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        along = self._major_reader(file)
        if axis == self.major:
            return along
        count, width = self.shape[axis], self.shape[self.major]
        return rows_from_entries(file, self._transposed_entries(along), count, partial(canonical, width=width))

    def _major_reader(self, file: OpenSource) -> Callable[[int, int], Csr]:
        read_values = self.values.reader(file, 0)
        read_indices = self.indices.reader(file, 0)
        read_offsets = _IndptrReader(file, self.indptr)
        width = self.shape[1 - self.major]
        most_entries = entries_in_budget(file)

        def read(start: int, stop: int) -> Csr:
            offsets = read_offsets(start, stop)
            fitting = int(np.searchsorted(offsets, offsets[0] + most_entries, side="right"))
            offsets = offsets[: max(2, fitting)]  # at least one row, however long
            low, high = int(offsets[0]), int(offsets[-1])
            indices = _checked(file, _read_range(read_indices, low, high, self.indices), width)
            values = _read_range(read_values, low, high, self.values)
            return canonical(values, indices, offsets - low, width)

        return read

    def _transposed_entries(self, along: Callable[[int, int], Csr]) -> Iterator[Entries]:
        start, count = 0, self.shape[self.major]
        while start < count:
            part = along(start, count)
            columns = np.repeat(np.arange(start, start + len(part)), np.diff(part.indptr))
            yield part.indices, columns, part.data
            start += len(part)


class CooSparse(Data):
    """A COO matrix, which has a row, a column and a value for each entry, in any order."""

    def __init__(self, file: OpenSource, shape: tuple[int, ...], values: Data, rows: Data, columns: Data) -> None:
        _check_parts(file, shape, values, rows, columns)
        if not values.shape == rows.shape == columns.shape:
            raise file.damaged("a sparse matrix has unequal numbers of rows, columns and values")
        self.shape = shape
        self.dtype = values.dtype
        self.nonzeros = values.shape[0]
        self.values = values
        self.places = (rows, columns)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        parts = self.places[axis], self.places[1 - axis], self.values
        readers = [part.reader(file, 0) for part in parts]
        count, width = self.shape[axis], self.shape[1 - axis]

        def entries() -> Iterator[Entries]:
            # A matrix without entries still gives one portion, which carries its types.
            portions = list(spans(0, self.values.shape[0], entries_in_budget(file))) or [(0, 0)]
            for start, stop in portions:
                rows, columns, values = (_read_range(reader, start, stop, part) for reader, part in zip(readers, parts))
                yield _checked(file, rows, count), _checked(file, columns, width), values

        return rows_from_entries(file, entries(), count, partial(canonical, width=width))


def read_shape(file: OpenSource, data: Data) -> tuple[int, ...]:
    lengths = read_small(file, data, "a sparse matrix's shape").reshape(-1)
    # A third length is enough to have the shape refused.
    return tuple(int(length) for length in lengths[:3])
