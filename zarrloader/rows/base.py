"""``Rows``, the interface that every container in this package implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from zarrloader.arrays import Array, DType, Shape


class Rows(ABC):
    """Some rows of one field. No method changes the rows, and a method's result may share their memory."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: slice | Array) -> Self:
        """Select consecutive rows with a slice, or any rows with an array of their numbers."""

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def sample_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the rows take."""

    @abstractmethod
    def copy(self) -> Self: ...

    @abstractmethod
    def followed_by(self, others: Sequence[Self]) -> Self: ...

    @abstractmethod
    def padded(self, count: int) -> Self:
        """These rows, followed by as many blank rows as it takes to have ``count`` in all."""

    @abstractmethod
    def columns(self, wanted: Array) -> Self:
        """Some columns of a 2-D field, by number."""

    @abstractmethod
    def converted(self, convert: Callable[[Array], Array]) -> Rows:
        """Apply a change of dtype to the values. ``convert`` must leave zero as zero, since sparse rows omit zeros."""

    @abstractmethod
    def reshaped(self, sample_shape: Shape) -> Rows:
        """The same values, with each sample in another shape."""

    @abstractmethod
    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        """One array of all the rows. If new memory is needed, ``allocate`` provides it, and it must be C-contiguous."""

    @abstractmethod
    def native(self) -> Any:
        """The rows as users know them: a NumPy array or a SciPy matrix."""

    @abstractmethod
    def row_bytes(self) -> Iterable[Any]:
        """For each row, bytes that are equal only for rows that are equal bit for bit."""

    def runs(self) -> Iterator[Array]:
        """The values of all the rows in C order, as a series of flat arrays. Each such array is called a run."""
        yield self.to_dense().reshape(-1)

    def runs_between(self, start: int, stop: int) -> Iterator[Array]:
        """The values from position ``start`` to ``stop``, counted through all the values that ``runs`` gives."""
        (values,) = self.runs()
        yield values[start:stop]

    def in_memory(self) -> Rows:
        """The same rows with all their values in memory. Only a ``Streamed`` row has to read anything for this."""
        return self

    def hashes(self) -> Array:
        """A 64-bit hash of each row."""
        return np.fromiter(map(xxh3_64_intdigest, self.row_bytes()), np.uint64, len(self))

    def cut(self, sizes: Sequence[int]) -> list[Any]:
        """Cut the rows into consecutive batches of these sizes, each in the form that ``native`` gives."""
        return [self[end - size : end].native() for size, end in zip(sizes, accumulate(sizes))]
