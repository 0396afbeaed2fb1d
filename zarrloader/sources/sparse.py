"""Sparse matrices that the formats are built from."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.rows import Csr
from zarrloader.sources.dense import read_small
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, read_dense
from zarrloader.sources.transpose import Entries, from_entries

#: Counting a transposed matrix's rows takes 16 bytes for each.
_MOST_LENGTH = 2**31 - 1


def canonical(data: Array, indices: Array, indptr: Array, width: int) -> Csr:
    """Sorted indices, repeated entries summed and zeros left out, so that equal matrices store equally."""
    rising = indices[1:] > indices[:-1]
    rising[indptr[(indptr > 0) & (indptr < len(indices))] - 1] = True
    if not rising.all():
        rows = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
        keys = rows * width + indices
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        data = np.add.reduceat(data[order], firsts, dtype=data.dtype)
        indices, indptr = indices[order][firsts], np.searchsorted(firsts, indptr)
    return Csr(data, indices.astype(np.int32, copy=False), indptr, width).without_zeros()


def _portion(reader: RowReader, start: int, stop: int, like: Data) -> Array:
    return read_dense(reader, start, stop) if stop > start else np.zeros(0, like.dtype)


def _checked(file: OpenSource, indices: Array, length: int) -> Array:
    if len(indices) and not 0 <= indices.min() <= indices.max() < length:
        raise file.damaged(f"a sparse matrix has an index outside its {length:,} rows or columns")
    return indices.astype(np.int32, copy=False)


def _check_parts(file: OpenSource, shape: tuple[int, ...], values: Data, *indices: Data) -> None:
    sound = len(shape) == 2 and all(0 <= length <= _MOST_LENGTH for length in shape)
    sound = sound and all(len(part.shape) == 1 for part in (values, *indices))
    if not (sound and values.dtype.kind in "biufc" and all(part.dtype.kind in "iu" for part in indices)):
        raise file.damaged("a sparse matrix has an impossible shape, or parts of the wrong type")


class _Offsets:
    """An ``indptr``, read well ahead so that a stream is never asked to step back."""

    def __init__(self, file: OpenSource, indptr: Data) -> None:
        self._indptr, self._reader = indptr, indptr.reader(file, 0)
        self._first, self._held = 0, np.zeros(0, np.int64)

    def __call__(self, start: int, stop: int) -> Array:
        """The bounds of the rows from ``start``: of at least one, and of none from ``stop`` on."""
        last = self._first + len(self._held) - 1
        if not self._first <= start < last:
            known = self._held[-1:] if start == last else self._held[:0]
            end = min(self._indptr.shape[0], start + (1 << 18))
            more = _portion(self._reader, start + len(known), end, self._indptr)
            self._first, self._held = start, np.concatenate([known, more.astype(np.int64)])
        return self._held[start - self._first : stop - self._first + 1]


class Compressed(Data):
    """CSR when ``major`` is 0, CSC when it is 1."""

    def __init__(
        self, file: OpenSource, shape: tuple[int, ...], major: int, values: Data, indices: Data, indptr: Data
    ) -> None:
        _check_parts(file, shape, values, indices, indptr)
        self.shape, self.major, self.dtype = shape, major, values.dtype
        self.values, self.indices, self.indptr = values, indices, indptr
        if indptr.shape[0] != shape[major] + 1:
            raise file.damaged(f"a sparse matrix's indptr has {indptr.shape[0]:,} entries for {shape[major]:,} rows")
        reader, last = indptr.reader(file, 0), 0
        for start, stop in spans(0, indptr.shape[0], 1 << 20):
            offsets = _portion(reader, start, stop, indptr).astype(np.int64)
            if (np.diff(offsets, prepend=last) < 0).any() or (start == 0 and offsets[0]):
                raise file.damaged(
                    "a sparse matrix's indptr does not rise from 0: it has overflowed or is damaged. "
                    "Save it again with 64-bit indices"
                )
            last = int(offsets[-1])
        self.nonzeros = last
        held = min(values.shape[0], indices.shape[0])
        if last > held or held - last >= 2**32:
            raise file.damaged(f"a sparse matrix's indptr ends at {last:,}, but it holds {held:,} values")

    @property
    def serial(self) -> bool:
        return self.values.serial

    def share(self) -> float:
        return self.values.share()

    def access(self, axis: int, remote: bool) -> Access:
        parts = (self.values, self.indices, self.indptr)
        return max(part.access(0, remote) for part in parts) if axis == self.major else Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        values, indices, indptr = self.values.reader(file, 0), self.indices.reader(file, 0), _Offsets(file, self.indptr)
        count, width, most = self.shape[self.major], self.shape[1 - self.major], max(1, file.budget // 48)

        def along(start: int, stop: int) -> Csr:
            offsets = indptr(start, stop)
            offsets = offsets[: max(2, int(np.searchsorted(offsets, offsets[0] + most, side="right")))]
            low, high = int(offsets[0]), int(offsets[-1])
            found = _checked(file, _portion(indices, low, high, self.indices), width)
            return canonical(_portion(values, low, high, self.values), found, offsets - low, width)

        def entries() -> Iterator[Entries]:
            start = 0
            while start < count:
                part = along(start, count)
                yield (part.indices, np.repeat(np.arange(start, start + len(part)), np.diff(part.indptr)), part.data)
                start += len(part)

        return along if axis == self.major else from_entries(file, entries(), width, partial(canonical, width=count))


class Coordinates(Data):
    """COO: a row, a column and a value for each entry, in any order."""

    def __init__(self, file: OpenSource, shape: tuple[int, ...], values: Data, rows: Data, columns: Data) -> None:
        _check_parts(file, shape, values, rows, columns)
        if not values.shape == rows.shape == columns.shape:
            raise file.damaged("a sparse matrix has unequal numbers of rows, columns and values")
        self.shape, self.dtype, self.nonzeros = shape, values.dtype, values.shape[0]
        self.values, self.places = values, (rows, columns)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        parts = self.places[axis], self.places[1 - axis], self.values
        readers = [part.reader(file, 0) for part in parts]
        count, width = self.shape[axis], self.shape[1 - axis]

        def entries() -> Iterator[Entries]:
            for start, stop in list(spans(0, self.values.shape[0], max(1, file.budget // 48))) or [(0, 0)]:
                rows, columns, values = (_portion(r, start, stop, part) for r, part in zip(readers, parts))
                yield _checked(file, rows, count), _checked(file, columns, width), values

        return from_entries(file, entries(), count, partial(canonical, width=width))


def read_shape(file: OpenSource, data: Data) -> tuple[int, ...]:
    return tuple(int(length) for length in read_small(file, data, "a sparse matrix's shape").reshape(-1)[:3])
