"""``Csr``, the container for sparse rows, which hold only their non-zero values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from zarrloader import kernel
from zarrloader.arrays import Array, DType, as_bits, nonzero_bits, offsets_of
from zarrloader.rows.base import Rows
from zarrloader.rows.dense import Dense


@dataclass(frozen=True)
class Csr(Rows):
    """Compressed sparse rows of any dtype. Within a row, the column indices are sorted and distinct.

    SciPy's own class is not used for this. It lacks float16, and it makes a dense array by adding values to zeros,
    which turns -0.0 into 0.0.
    """

    data: Array
    indices: Array
    indptr: Array
    width: int

    @classmethod
    def from_dense(cls, dense: Array) -> Csr:
        return cls(*kernel.sparsify(dense), dense.shape[1])

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, rows: slice | Array) -> Csr:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            low, high = self.indptr[start], self.indptr[stop]
            return Csr(self.data[low:high], self.indices[low:high], self.indptr[start : stop + 1] - low, self.width)
        picked = self._as_scipy(as_bits(self.data))[rows]
        return Csr(picked.data.view(self.dtype), picked.indices, picked.indptr, self.width)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.indices.nbytes + self.indptr.nbytes

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.width,)

    def copy(self) -> Csr:
        return Csr(self.data.copy(), self.indices.copy(), self.indptr.copy(), self.width)

    def followed_by(self, others: Sequence[Csr]) -> Csr:
        parts = (self, *others)
        return Csr(
            np.concatenate([part.data for part in parts]),
            np.concatenate([part.indices for part in parts]),
            offsets_of(np.concatenate([np.diff(part.indptr) for part in parts])),
            self.width,
        )

    def padded(self, count: int) -> Csr:
        if len(self) == count:
            return self
        return replace(self, indptr=np.pad(self.indptr, (0, count - len(self)), "edge"))

    def columns(self, wanted: Array) -> Csr:
        return self.transposed()[wanted].transposed()

    def transposed(self) -> Csr:
        turned = self._as_scipy(as_bits(self.data)).tocsc()
        return Csr(turned.data.view(self.dtype), turned.indices, turned.indptr, len(self))

    def converted(self, convert: Callable[[Array], Array]) -> Csr:
        return replace(self, data=convert(self.data)).without_zeros()

    def without_zeros(self) -> Csr:
        """Drop any zeros that are stored explicitly. With them, two equal rows could have different bytes."""
        kept = nonzero_bits(self.data)
        if kept.all():
            return self
        return Csr(self.data[kept], self.indices[kept], offsets_of(kept)[self.indptr], self.width)

    def reshaped(self, sample_shape: tuple[int, ...]) -> Rows:
        return self if sample_shape == (self.width,) else Dense(self.to_dense()).reshaped(sample_shape)

    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        out = allocate((len(self), self.width), self.dtype)
        kernel.expand(self.data, self.indices, self.indptr, out)
        return out

    def native(self) -> Any:
        return self._as_scipy(self.data.astype(np.float32) if self.dtype == np.float16 else self.data)

    def row_bytes(self) -> Iterable[Any]:
        indices = self.indices.astype(np.int32, copy=False)
        for start, stop in pairwise(self.indptr.tolist()):
            yield self.data[start:stop].tobytes() + indices[start:stop].tobytes()

    def _as_scipy(self, data: Array) -> Any:
        from scipy.sparse import csr_array

        # The arrays are set afterwards, because SciPy's constructor would scan them and sometimes copy them.
        matrix = csr_array((len(self), self.width), dtype=data.dtype)
        index_dtype = np.int32 if len(data) < 2**31 else np.int64
        matrix.data = data
        matrix.indices = self.indices.astype(index_dtype, copy=False)
        matrix.indptr = self.indptr.astype(index_dtype, copy=False)
        return matrix
