"""What every layout can do."""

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
    """What the first axis of an array counts."""

    ROW = auto()
    #: The values of all rows, end to end.
    VALUE = auto()
    #: Zero, then for each row where its values end.
    OFFSET = auto()


@dataclass(frozen=True)
class ArrayRole:
    """One of the arrays that hold a field."""

    path: str
    dtype: DType
    #: The axes after the first.
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    entry_kind: EntryKind


class Layout(ABC):
    """The arrays of one field, and the way from its rows to them and back."""

    #: Whether row i is entry i of a single array, so that its place is known before any row is seen.
    addressable: ClassVar[bool]

    def __init__(self, field: Field) -> None:
        self.field = field

    @property
    @abstractmethod
    def arrays(self) -> tuple[ArrayRole, ...]:
        """The array with the values comes first."""

    def group_attributes(self, rows: int) -> dict[str, Any] | None:
        """What the Zarr group around the arrays says, if there is one."""
        return None

    @abstractmethod
    def row_bytes(self, entries_per_row: float) -> float:
        """The memory of a decoded row that has so many entries in the first array."""

    @abstractmethod
    def adopt(self, rows: Rows) -> Rows:
        """Rows of the field's shape and dtype, in this layout's container."""

    @abstractmethod
    def empty(self) -> Rows:
        """No rows."""

    @abstractmethod
    def missing(self, count: int) -> Rows:
        """Rows without values: NaN, NaT or None, which integers cannot be. Sparse rows are all zeros."""

    @abstractmethod
    def to_arrays(self, rows: Rows) -> tuple[Array, ...]:
        """What rows add to each array. Offsets count from these rows' first value, and lack the leading zero."""

    @abstractmethod
    def from_arrays(self, arrays: Sequence[Array]) -> Rows:
        """The reverse of ``to_arrays``."""

    @abstractmethod
    def slice(self, readers: Mapping[str, ArrayReader], start: int, stop: int) -> Rows:
        """Read consecutive rows."""

    @abstractmethod
    def take(self, readers: Mapping[str, ArrayReader], rows: Array) -> Rows:
        """Read any rows."""
