"""Array types and small array operations that every layer shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Array = NDArray[Any]
DType = np.dtype[Any]

#: Text is held as ``str`` objects, with None for a missing value.
TEXT: DType = np.dtype(object)


def as_bytes(array: Array) -> Array:
    """The array's bytes, flat. A view when the array is C-contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_bits(array: Array) -> Array:
    """A view that compares and adds bit for bit, so that -0.0 and NaN payloads survive."""
    size = array.dtype.itemsize
    return array.view(f"u{size}") if size <= 8 else array


def nonzero_bits(array: Array) -> Array:
    if array.dtype.itemsize > 8:
        return (as_bits(array.real) != 0) | (as_bits(array.imag) != 0)
    return as_bits(array) != 0


def text_array(values: Sequence[str | None]) -> Array:
    out = np.empty(len(values), TEXT)
    out[:] = values
    return out


def offsets_of(counts: Array | Sequence[int]) -> Array:
    """0 followed by the running total."""
    out = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=out[1:])
    return out


def expand_ranges(starts: Array, counts: Array) -> Array:
    """``arange(start, start + count)`` for each pair, concatenated."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def distinct(values: Array) -> Array:
    """Sorted distinct integers. Several times faster than ``np.unique``, which hashes."""
    if len(values) > 1024 and values.min() >= 0 and (top := int(values.max())) < 32 * len(values):
        seen = np.zeros(top + 1, bool)
        seen[values] = True
        return np.flatnonzero(seen)
    ordered = np.sort(values)
    keep = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=keep[1:])
    return ordered[keep]


def rank_within(keys: Array) -> Array:
    """For each item, how many earlier items have the same key."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.repeat(firsts, np.diff(firsts, append=len(keys)))
    return ranks


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range at the multiples of ``step``."""
    while start < stop:
        end = min(stop, (start // step + 1) * step)
        yield start, end
        start = end


@dataclass(frozen=True)
class Csr:
    """Sparse rows of any dtype, with sorted, distinct indices.

    SciPy's own class lacks float16, and adds values when it expands them, which loses -0.0.
    """

    data: Array
    indices: Array
    indptr: Array
    width: int

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @classmethod
    def from_dense(cls, dense: Array) -> Csr:
        rows, width = dense.shape
        if dense.strides[0] < dense.strides[1]:
            # Finding the values in memory order and transposing only those is much cheaper.
            return cls.from_dense(dense.T).transposed()
        found = np.flatnonzero(nonzero_bits(dense))
        starts = np.arange(rows + 1) * width
        indptr = np.searchsorted(found, starts)
        data = np.ascontiguousarray(dense).reshape(-1).take(found)
        found -= np.repeat(starts[:-1], np.diff(indptr))
        return cls(data, found.astype(np.int32), indptr, width)

    @classmethod
    def concatenate(cls, parts: Sequence[Csr]) -> Csr:
        return cls(
            np.concatenate([part.data for part in parts]),
            np.concatenate([part.indices for part in parts]),
            offsets_of(np.concatenate([np.diff(part.indptr) for part in parts])),
            parts[0].width,
        )

    def __getitem__(self, rows: slice | Array) -> Csr:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            low, high = self.indptr[start], self.indptr[stop]
            return Csr(self.data[low:high], self.indices[low:high], self.indptr[start : stop + 1] - low, self.width)
        picked = self._bits()[rows]
        return Csr(picked.data.view(self.data.dtype), picked.indices, picked.indptr, self.width)

    def columns(self, wanted: Array) -> Csr:
        return self.transposed()[wanted].transposed()

    def transposed(self) -> Csr:
        turned = self._bits().tocsc()
        return Csr(turned.data.view(self.data.dtype), turned.indices, turned.indptr, len(self))

    def to_dense(self, out: Array | None = None) -> Array:
        """``out`` must be C-contiguous."""
        if out is None:
            out = np.empty((len(self), self.width), self.data.dtype)
        # A slab that was just zeroed is still in the processor's cache when its values arrive.
        for start, stop in spans(0, len(self), max(1, (4 << 20) // max(1, self.width * out.itemsize))):
            rows, flat = self[start:stop], out[start:stop].reshape(-1)
            places = np.repeat(np.arange(len(rows)) * self.width, np.diff(rows.indptr))
            places += rows.indices
            flat.view(np.uint8).fill(0)  # only for bytes does NumPy use memset
            flat[places] = rows.data
        return out

    def to_scipy(self) -> Any:
        return self._scipy(self.data.astype(np.float32) if self.data.dtype == np.float16 else self.data)

    def _bits(self) -> Any:
        return self._scipy(as_bits(self.data))

    def _scipy(self, data: Array) -> Any:
        from scipy.sparse import csr_array

        # The constructor would scan and sometimes copy the arrays.
        matrix = csr_array((len(self), self.width), dtype=data.dtype)
        index = np.int32 if len(data) < 2**31 else np.int64
        matrix.data = data
        matrix.indices = self.indices.astype(index, copy=False)
        matrix.indptr = self.indptr.astype(index, copy=False)
        return matrix


#: Consecutive rows of one field.
Rows = Array | Csr


def join_rows(parts: Sequence[Any]) -> Any:
    """Concatenate dense or sparse rows."""
    if len(parts) == 1:
        return parts[0]
    return Csr.concatenate(parts) if isinstance(parts[0], Csr) else np.concatenate(parts)


def dense_rows(rows: Rows) -> Array:
    return rows.to_dense() if isinstance(rows, Csr) else rows


def row_hashes(rows: Rows) -> Array:
    """64 bits for each row, equal for rows that are equal bit for bit."""
    items: Any
    if isinstance(rows, Csr):
        indices = rows.indices.astype(np.int32, copy=False)
        bounds = zip(rows.indptr[:-1].tolist(), rows.indptr[1:].tolist())
        items = (rows.data[a:b].tobytes() + indices[a:b].tobytes() for a, b in bounds)
    elif rows.dtype == TEXT:
        items = (ascii(value).encode() for value in rows.tolist())
    else:
        items = as_bytes(rows).reshape(len(rows), -1)
    return np.fromiter(map(xxh3_64_intdigest, items), np.uint64, len(rows))


def power_of_two(most: float) -> int:
    """The largest power of two up to ``most``, and at least 1."""
    return 1 << max(1, int(most)).bit_length() - 1
