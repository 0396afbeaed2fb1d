"""What every format of tables gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from zarrloader.errors import SourceError

if TYPE_CHECKING:
    from zarrloader.sources.file import OpenSource

MOST_COLUMNS = 100_000


class TableOptions(NamedTuple):
    encoding: str | None = None
    #: Whether types may be taken from a large table's first rows. Every value is checked when it is read.
    hasty: bool = False


class Unsettled(SourceError):
    """A value does not fit the type that the first rows gave its column, so all rows must be surveyed."""


class Block(NamedTuple):
    """Consecutive rows of some columns, each an array or ``Ragged``."""

    start: int
    stop: int
    columns: Mapping[str, Any]


class Table(ABC):
    """One file's. Holds no open handle, so it can be pickled."""

    rows: int
    #: What the values of each column have shown, in the file's order: ``Cells`` for text, and else ``Typed``.
    columns: dict[str, Any]
    #: Whether that is from all the rows.
    is_settled: bool = True
    #: The columns that only number the rows, as a data frame's index does.
    indexes: tuple[str, ...] = ()
    notices: list[str]

    @abstractmethod
    def restart(self, row: int) -> int:
        """The nearest row up to this one at which reading can begin."""

    @abstractmethod
    def blocks(self, file: OpenSource, row: int, wanted: Mapping[str, Any]) -> Generator[Block, None, None]:
        """From a row or an earlier one. ``wanted`` has a ``Spelling`` or a ``Typed`` for each column to read."""
