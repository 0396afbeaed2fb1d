"""What every row container can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from zarrloader.arrays import Array, DType, Shape


class Rows(ABC):
    """Some rows of one field. No method changes them, and results may share their memory."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: slice | Array) -> Self:
        """Consecutive rows, or any rows by number."""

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
        """These rows, then blank ones up to ``count``."""

    @abstractmethod
    def columns(self, wanted: Array) -> Self:
        """Some columns of a 2-D field, by number."""

    @abstractmethod
    def converted(self, convert: Callable[[Array], Array]) -> Rows:
        """The rows after a change of dtype that leaves zero as zero."""

    @abstractmethod
    def reshaped(self, sample_shape: Shape) -> Rows:
        """The same values, with each sample in another shape."""

    @abstractmethod
    def to_dense(self, allocate: Callable[[tuple[int, ...], DType], Array] = np.empty) -> Array:
        """One array of all the rows. ``allocate`` gives C-contiguous memory, if any is needed."""

    @abstractmethod
    def native(self) -> Any:
        """The rows as users know them: a NumPy array or a SciPy matrix."""

    @abstractmethod
    def row_bytes(self) -> Iterable[Any]:
        """For each row, bytes that are equal only for rows that are equal bit for bit."""

    def runs(self) -> Iterator[Array]:
        """The values of all the rows in C order, as flat arrays of any lengths."""
        yield self.to_dense().reshape(-1)

    def runs_between(self, start: int, stop: int) -> Iterator[Array]:
        """Some of the values that ``runs`` gives, by their places."""
        (values,) = self.runs()
        yield values[start:stop]

    def in_memory(self) -> Rows:
        """The same rows with all their values in memory, as all but a ``Streamed`` row have them anyway."""
        return self

    def hashes(self) -> Array:
        """64 bits for each row."""
        return np.fromiter(map(xxh3_64_intdigest, self.row_bytes()), np.uint64, len(self))

    def cut(self, sizes: Sequence[int]) -> list[Any]:
        """Consecutive batches of these sizes, each as ``native`` gives it."""
        return [self[end - size : end].native() for size, end in zip(sizes, accumulate(sizes))]
