"""``Layout``, the interface that every layout implements, and the description of a layout's arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from zarrloader.arrays import Array, DType
from zarrloader.rows import Rows
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import Field


class EntryKind(Enum):
    """What one entry of an array stands for. An entry is one step along the array's first axis."""

    ROW = auto()
    #: One value of a sparse or ragged row. The values of all rows lie end to end.
    VALUE = auto()
    #: A position in the array of values. The first is zero, and each further one is where a row ends.
    OFFSET = auto()


@dataclass(frozen=True)
class ArrayRole:
    """One of the arrays that hold a field."""

    path: str
    dtype: DType
    #: The shape of one entry, which is that of the array without its first axis.
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    entry_kind: EntryKind


class Layout(ABC):
    """Says which arrays hold a field, and converts between the field's rows and those arrays."""

    #: Whether row i is simply entry i of a single array. The place of a row is then known without reading others.
    addressable: ClassVar[bool]

    def __init__(self, field: Field) -> None:
        self.field = field

    @property
    @abstractmethod
    def arrays(self) -> tuple[ArrayRole, ...]:
        """The field's arrays. The one that has the values comes first."""

    def group_attributes(self, rows: int) -> dict[str, Any] | None:
        """The attributes of the Zarr group around the arrays, or None if the field is a single array."""
        return None

    @abstractmethod
    def row_bytes(self, entries_per_row: float) -> float:
        """The memory that a decoded row takes if it has this many entries in the first array."""

    @abstractmethod
    def adopt(self, rows: Rows) -> Rows:
        """Convert rows that have the field's shape and dtype to this layout's container."""

    @abstractmethod
    def empty(self) -> Rows:
        """A container of this layout that has no rows."""

    @abstractmethod
    def missing(self, count: int) -> Rows:
        """Rows that stand for missing values: NaN, NaT or None, and all zeros if sparse.

        Integers have no such value.
        """

    @abstractmethod
    def to_arrays(self, rows: Rows) -> tuple[Array, ...]:
        """The entries that these rows add to each array. Offsets count from the rows' first value, and omit the 0."""

    @abstractmethod
    def from_arrays(self, arrays: Sequence[Array]) -> Rows:
        """The reverse of ``to_arrays``."""

    @abstractmethod
    def slice(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Rows:
        """Read consecutive rows."""

    @abstractmethod
    def take(self, readers: Mapping[str, ArrayReader], rows: Array) -> Rows:
        """Read any rows."""
