"""What the columns of every layout share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from zarrloader.arrays import Array, DType
from zarrloader.kernel.plan import Widening
from zarrloader.rows import Rows
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import Field


class ValueArray(NamedTuple):
    """One of the stored arrays that hold a field's values, and its type in batches."""

    reader: ArrayReader
    dtype: DType

    @property
    def widening(self) -> Widening:
        return Widening.between(self.reader.spec.dtype, self.dtype)

    @property
    def entry_bytes(self) -> int:
        """In a batch."""
        spec = self.reader.spec
        return spec.row_bytes * self.dtype.itemsize // spec.dtype.itemsize


class Extents(NamedTuple):
    """The entries that ascending rows have in a field's value arrays."""

    starts: Array
    #: None if each row is one entry.
    stops: Array | None


class Column(ABC):
    """How a field's rows lie in arrays of numbers, which is all that the kernel can copy."""

    field: Field
    #: A row has the same entries in each.
    arrays: list[ValueArray]
    #: On average.
    entries_per_row: float = 1
    #: Whether rows differ in their number of entries.
    is_uneven = False

    @property
    def row_bytes(self) -> float:
        """In a batch, on average."""
        return self.entries_per_row * sum(array.entry_bytes for array in self.arrays)

    @property
    def first_row_bytes(self) -> float:
        """The same before any append, which is what windows were sized for."""
        return self.row_bytes

    @abstractmethod
    def extents(self, ascending: Array) -> Extents: ...

    @abstractmethod
    def container(self, values: Sequence[Array], offsets: Array | None, rows: Array) -> Rows:
        """The rows with these numbers, around the bytes of each array.

        ``offsets`` has their edges, unless each is one entry.
        """
